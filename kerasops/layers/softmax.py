"""Softmax."""

from typing import Any

import keras

from kerasops.backends import internals
from kerasops.backends.base import Tensor
from kerasops.layers.inputs import float_input
from kerasops.ops.common.arguments import Axes, checked_axes
from kerasops.ops.softmax import resolve_axes, softmax


@keras.saving.register_keras_serializable("kerasops")
class Softmax(keras.layers.Layer):
    """A drop-in for `keras.layers.Softmax`.

    Call it with `mask=` to give 0 to the entries where the mask is false; the mask broadcasts to
    the input, and a row with nothing left gives zeros. A mask from an earlier layer passes
    through. If it has the input's rank it is applied too, as in Keras. Unlike in Keras, a mask
    given to the call is not attached to the output, where it would make a loss fail.

    Args:
        axis: The axis to normalise over, or several to take together.

    Example:

    >>> y = kerasops.layers.Softmax(axis=(1, 2))(np.zeros((1, 2, 2)))
    >>> keras.ops.convert_to_numpy(y).tolist()
    [[[0.25, 0.25], [0.25, 0.25]]]
    """

    def __init__(self, axis: Axes = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = checked_axes(axis)
        self.supports_masking = True
        internals.build_at_init(self)

    # Keras would fill an argument named `mask` with the sequence mask, so `call` has another name.
    def __call__(self, inputs: Any, mask: Any = None, **kwargs: Any) -> Tensor:
        return super().__call__(inputs, **kwargs, **({} if mask is None else {"kept": mask}))

    def call(self, inputs: Tensor, kept: Tensor = None, **kwargs: Any) -> Tensor:
        kept = kwargs.pop("mask", kept)  # From a direct call, or `stateless_call`.
        if kwargs:
            raise TypeError(f"`Softmax` takes only `inputs` and `mask`. Received: {list(kwargs)}.")
        carried = internals.get_keras_mask(inputs)
        if kept is None and carried is not None and len(carried.shape) == len(inputs.shape):
            kept = carried
        return softmax(float_input(self, inputs), self.axis, kept)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        resolve_axes(self.axis, input_shape)
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "axis": self.axis}
