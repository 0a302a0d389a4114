"""Corner and center pooling."""

from collections.abc import Sequence
from typing import Any

import keras

from kerasops.backends import internals
from kerasops.backends.base import Tensor
from kerasops.layers.inputs import float_input
from kerasops.ops.center_pool import center_pool
from kerasops.ops.common import maps
from kerasops.ops.common.layout import checked_data_format
from kerasops.ops.corner_pool import checked_direction, corner_pool, listed_maps


class _Pooling(keras.layers.Layer):
    def __init__(self, data_format: str | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.data_format = checked_data_format(data_format)
        self.supports_masking = True
        internals.build_at_init(self)

    def _listed(self, inputs: Any) -> Sequence[Any]:
        raise NotImplementedError

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return maps.shared_shape(self._listed(input_shape))

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        shape = maps.shared_shape([x.shape for x in self._listed(inputs)])
        return keras.KerasTensor(shape, self.compute_dtype)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Tensor:
        return next((mask for mask in keras.tree.flatten(previous_mask) if mask is not None), None)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "data_format": self.data_format}


@keras.saving.register_keras_serializable("kerasops")
class CornerPooling2D(_Pooling):
    """CornerNet's pooling: at each pixel, the maximum from there to one edge of the map.

    It takes `(N, H, W, C)` or `(N, C, H, W)`, and keeps the shape. Of equal maxima, the one
    nearest that edge gets the gradient. A mask passes through.

    Args:
        direction: The side of an object that the output helps to find. `"top"` takes the maximum
            over this row and those below, `"bottom"` and those above. `"left"` takes it over this
            column and those to its right, `"right"` and those to its left. `"top_left"` takes two
            maps `[a, b]` and gives `top(a) + left(b)`; `"bottom_right"` `bottom(a) + right(b)`.
        data_format: `"channels_last"`, `"channels_first"`, or None for Keras's setting.

    Example:

    >>> x = np.array([1.0, 3.0, 2.0]).reshape(1, 3, 1, 1)
    >>> keras.ops.convert_to_numpy(kerasops.layers.CornerPooling2D("top")(x)).ravel().tolist()
    [3.0, 3.0, 2.0]
    """

    def __init__(self, direction: str, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)
        self.direction = checked_direction(direction)

    def _listed(self, inputs: Any) -> Sequence[Any]:
        return listed_maps(inputs, self.direction)

    def call(self, inputs: Any) -> Tensor:
        given = [float_input(self, x) for x in self._listed(inputs)]
        return corner_pool(given if len(given) > 1 else given[0], self.direction, self.data_format)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "direction": self.direction}


@keras.saving.register_keras_serializable("kerasops")
class CenterPooling2D(_Pooling):
    """CenterNet's pooling: at each pixel, its column's maximum in `a` plus its row's in `b`.

    It takes two maps `[a, b]`, each `(N, H, W, C)` or `(N, C, H, W)`, and keeps the shape. Of
    equal maxima, the one with the lowest index gets the gradient. A mask passes through.

    Args:
        data_format: `"channels_last"`, `"channels_first"`, or None for Keras's setting.

    Example:

    >>> x = np.array([[1.0, 2.0], [3.0, 0.0]]).reshape(1, 2, 2, 1)
    >>> y = kerasops.layers.CenterPooling2D()([x, 10 * x])
    >>> keras.ops.convert_to_numpy(y)[0, :, :, 0].tolist()
    [[23.0, 22.0], [33.0, 32.0]]
    """

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(data_format, **kwargs)

    def _listed(self, inputs: Any) -> Sequence[Any]:
        return maps.listed_pair(inputs, "Center pooling")

    def call(self, inputs: Any) -> Tensor:
        a, b = (float_input(self, x) for x in self._listed(inputs))
        return center_pool(a, b, self.data_format)
