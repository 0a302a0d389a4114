"""CenterNet's center pooling."""

from collections.abc import Collection
from typing import Any

import keras
from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.ops.common import arguments, dispatch, maps
from kerasops.ops.common.layout import select
from kerasops.ops.common.symbolic import symbolic

_LONGEST = 2**30  # Twice an index must fit int32.


def _output_spec(a: Any, b: Any, data_format: str | None = None) -> keras.KerasTensor:
    maps.height_axis(data_format)
    return maps.output_spec([a, b])


@symbolic(_output_spec)
def center_pool(a: Any, b: Any, data_format: str | None = None) -> Tensor:
    """At each pixel, the maximum of its column in `a` plus the maximum of its row in `b`.

    Of equal maxima, the one with the lowest index gets the gradient. A NaN fills its line.

    Args:
        a: Maps, `(N, H, W, C)` or `(N, C, H, W)`.
        b: Maps of the same shape.
        data_format: `"channels_last"`, `"channels_first"`, or None for Keras's setting.

    Example:

    >>> x = np.array([[1.0, 2.0], [3.0, 0.0]]).reshape(1, 2, 2, 1)
    >>> keras.ops.convert_to_numpy(kerasops.ops.center_pool(x, 10 * x))[0, :, :, 0].tolist()
    [[23.0, 22.0], [33.0, 32.0]]
    """
    axis = maps.height_axis(data_format)
    return dispatch.run_keyed(axis, _CenterPool(axis), maps.pair_inputs(a, b))


class _CenterPool:
    source = "center_pool"

    def __init__(self, axis: int) -> None:
        self.axis = axis
        self.options = {"axis": axis}

    def fallback(self, inputs: Tensors) -> Tensor:
        sizes = backend.shape(inputs["a"])[self.axis : self.axis + 2]
        if any(isinstance(size, int) and size > _LONGEST for size in sizes):
            raise ValueError(
                "Center pooling takes maps of at most 2^30 rows and columns. "
                f"Received: {sizes[0]} by {sizes[1]}."
            )
        a, b = maps.widened_pair(inputs)
        if 0 not in backend.shape(a):
            a, b = _first_maximum(a, self.axis), _first_maximum(b, self.axis + 1)
        return arguments.as_type(a + b, backend.dtype(inputs["a"]))

    def forward(self, inputs: Tensors, needed: Collection[str]) -> tuple[Tensor, Tensors]:
        wanted = ["y", "column_max", "a_winners", "b_winners"]
        results = backend.launch("center_pool", inputs, wanted, self.options)
        return results["y"], {name: results[name] for name in ("a_winners", "b_winners")}

    def backward(self, saved: Tensors, upstream: Tensor, needed: Collection[str]) -> Tensors:
        inputs = {"upstream": upstream, **saved}
        gradients = backend.launch("center_pool_gradient", inputs, ["a", "b"], self.options)
        return {name: gradients[name] for name in needed}


def _first_maximum(x: Tensor, axis: int) -> Tensor:
    """`ops.max` would share the gradient among ties, and drops NaNs on some devices."""
    length = ops.shape(x)[axis]
    steps = ops.reshape(
        ops.arange(0, length, dtype="int32"), [-1, *[1] * (len(x.shape) - axis - 1)]
    )
    highest = x == ops.max(ops.stop_gradient(x), axis, keepdims=True)
    order = ops.where(ops.isnan(x), steps - length, ops.where(highest, steps, steps + length))
    first = order == ops.min(order, axis, keepdims=True)
    return ops.sum(select(first, x, 0), axis, keepdims=True)
