"""CornerNet's corner pooling."""

from collections.abc import Collection, Sequence
from typing import Any

import keras

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.ops.common import arguments, dispatch, maps
from kerasops.ops.common.symbolic import symbolic
from kerasops.ops.cummax import RunningMax

CORNERS = ("top_left", "bottom_right")
_DIRECTIONS = ("top", "bottom", "left", "right", *CORNERS)


def _output_spec(x: Any, direction: str, data_format: str | None = None) -> keras.KerasTensor:
    maps.height_axis(data_format)
    return maps.output_spec(listed_maps(x, checked_direction(direction)))


@symbolic(_output_spec)
def corner_pool(x: Any, direction: str, data_format: str | None = None) -> Tensor:
    """At each pixel, the maximum from there to one edge of the map.

    `kerasops.layers.CornerPooling2D` describes the options.

    Args:
        x: Maps, `(N, H, W, C)` or `(N, C, H, W)`. For `"top_left"` and `"bottom_right"`, a list
            of two: the first is pooled along the height and the second along the width.

    Example:

    >>> x = np.array([1.0, 3.0, 2.0]).reshape(1, 1, 3, 1)
    >>> keras.ops.convert_to_numpy(kerasops.ops.corner_pool(x, "left")).ravel().tolist()
    [3.0, 3.0, 2.0]
    """
    given = listed_maps(x, checked_direction(direction))
    axis = maps.height_axis(data_format) + (direction in ("left", "right"))
    reverse = direction in ("top", "left", "top_left")
    if direction in CORNERS:
        return dispatch.run_keyed(
            (axis, reverse), _CornerPair(axis, reverse), maps.pair_inputs(*given)
        )
    x = arguments.float_tensor(x)
    maps.shared_shape([backend.shape(x)])
    return RunningMax(axis, reverse).run(x)


def checked_direction(direction: str) -> str:
    if direction not in _DIRECTIONS:
        raise ValueError(
            f"`direction` must be one of {_DIRECTIONS}. Received: direction={direction!r}."
        )
    return direction


def listed_maps(x: Any, direction: str) -> Sequence[Any]:
    """The one or two inputs that the direction takes, which may also be their shapes."""
    if direction in CORNERS:
        return maps.listed_pair(x, f"The direction {direction!r}")
    if isinstance(x, list | tuple) and x and len(getattr(x[0], "shape", ())) == 4:
        raise ValueError(
            f"The direction {direction!r} takes one map. Received: a list of {len(x)}. "
            f"The directions for two maps are {CORNERS}."
        )
    return [x]


class _CornerPair:
    source = "corner_pair"

    def __init__(self, axis: int, reverse: bool) -> None:
        self.down, self.across = RunningMax(axis, reverse), RunningMax(axis + 1, reverse)

    def fallback(self, inputs: Tensors) -> Tensor:
        a, b = maps.widened_pair(inputs)
        y = self.down.fallback({"x": a}) + self.across.fallback({"x": b})
        return arguments.as_type(y, backend.dtype(inputs["a"]))

    def forward(self, inputs: Tensors, needed: Collection[str]) -> tuple[Tensor, Tensors]:
        wanted = ["y", "a_records", "b_records"]
        results = backend.launch("corner_pair", inputs, wanted, self.down.options)
        return results.pop("y"), results

    def backward(self, saved: Tensors, upstream: Tensor, needed: Collection[str]) -> Tensors:
        inputs = {"upstream": upstream, **saved}
        gradients = backend.launch("corner_pair_gradient", inputs, ["a", "b"], self.down.options)
        return {name: gradients[name] for name in needed}
