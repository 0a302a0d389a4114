"""The running maximum along an axis."""

from collections.abc import Collection
from itertools import accumulate
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.ops.common import arguments, dispatch
from kerasops.ops.common.layout import part
from kerasops.ops.common.symbolic import symbolic

_NARROW_INTEGERS = ("bool", "int8", "int16", "uint8", "uint16")
_WIDE_INTEGERS = ("int32", "int64", "uint32", "uint64")
_ROUNDS = 31  # Enough for any length that int32 can index.
_GROUP = 4  # Larger groups copy less, but make a larger graph.


def _output_spec(x: Any, axis: int, reverse: bool = False) -> keras.KerasTensor:
    arguments.resolve_axis(arguments.integer("axis", axis), "x", x.shape)
    return keras.KerasTensor(x.shape, x.dtype)


@symbolic(_output_spec)
def cummax(x: Any, axis: int, reverse: bool = False) -> Tensor:
    """The largest element so far along an axis, in the shape and type of `x`.

    At a tie the gradient goes to the element met first. A NaN is carried on from where it is met.

    Args:
        x: Floats, integers or booleans, of any rank from 1. Where the backend lacks an integer
            type, the result has another, and a value that does not fit raises.
        axis: The axis to scan.
        reverse: Whether to scan from the last index to the first.

    Example:

    >>> keras.ops.convert_to_numpy(kerasops.ops.cummax([1, 3, 2, 4], axis=0)).tolist()
    [1, 3, 3, 4]
    """
    x = _exact_tensor(x)
    axis = arguments.resolve_axis(arguments.integer("axis", axis), "x", backend.shape(x))
    op, dtype = RunningMax(axis, bool(reverse)), backend.dtype(x)
    if dtype in _NARROW_INTEGERS:
        return backend.cast(op.run(backend.cast(x, "int32")), dtype)
    if dtype in _WIDE_INTEGERS:
        with backend.keep_float64():  # It keeps 64-bit integers too.
            return op.run(x)
    return op.run(arguments.float_tensor(x))


def _exact_tensor(x: Any) -> Tensor:
    """Converts without changing the value of any integer."""
    listed = isinstance(x, list | tuple)
    if listed and (lost := _beyond([n for n in keras.tree.flatten(x) if type(n) is int], "int64")):
        raise ValueError(
            f"The integers of a list must fit int64. Received: {lost[0]}. Subtract an offset first."
        )
    array = arguments.array_or_tensor("x", x)
    if not isinstance(array, np.ndarray) or array.dtype.name not in ("int64", "uint64"):
        return backend.convert(x)
    extremes = [int(array.min(initial=0)), int(array.max(initial=0))]
    if listed and not _beyond(extremes, "int32"):
        array = array.astype("int32")  # As Keras types a list.
    tensor = backend.convert(array)
    if lost := _beyond(extremes, dtype := backend.dtype(tensor)):
        remedy = "Set JAX_ENABLE_X64=1, or subtract" if dtype.endswith("32") else "Subtract"
        raise ValueError(
            f"On this backend `x` becomes {dtype}. Received: the value {lost[0]}, which does not "
            f"fit. {remedy} an offset first."
        )
    return tensor


def _beyond(values: list[int], dtype: str) -> list[int]:
    limits = np.iinfo(dtype)
    return [value for value in values if not limits.min <= value <= limits.max]


class RunningMax:
    source = "cummax"

    def __init__(self, axis: int, reverse: bool) -> None:
        self.axis, self.reverse = axis, reverse
        self.options = {"axis": axis, "reverse": int(reverse)}

    def run(self, x: Tensor) -> Tensor:
        return dispatch.run_keyed((self.axis, self.reverse), self, {"x": x})

    def fallback(self, inputs: Tensors) -> Tensor:
        x, axis = inputs["x"], self.axis
        dtype = backend.dtype(x)
        if 0 in backend.shape(x):
            return x * 1
        if dtype in arguments.FLOATS:  # The gradient is a sum.
            x = arguments.as_type(x, arguments.sum_type(x))
        y = ops.flip(_scan(ops.flip(x, axis), axis), axis) if self.reverse else _scan(x, axis)
        return arguments.as_type(y, dtype)

    def forward(self, inputs: Tensors, needed: Collection[str]) -> tuple[Tensor, Tensors]:
        # One bit for each element is cheap, and spares a backward pass from keeping the input.
        has_gradient = backend.dtype(inputs["x"]) in arguments.FLOATS
        wanted = ["y", "records"] if has_gradient else ["y"]
        results = backend.launch("cummax", inputs, wanted, self.options)
        return results.pop("y"), results

    def backward(self, saved: Tensors, upstream: Tensor, needed: Collection[str]) -> Tensors:
        inputs = {"upstream": upstream, **saved}
        return {
            "x": backend.launch("cummax_gradient", inputs, ["gradient"], self.options)["gradient"]
        }


def _scan(x: Tensor, axis: int) -> Tensor:
    if (y := backend.own_cummax(x, axis)) is not None:
        return y
    length = backend.shape(x)[axis]
    scan = _in_groups if isinstance(length, int) else _in_loop if length is None else _unrolled
    return scan(x, axis)


def _in_groups(x: Tensor, axis: int) -> Tensor:
    """For a known length, in linear work. Slices along the first axis are the cheapest."""
    order = list(range(len(x.shape)))
    order[0], order[axis] = axis, 0
    return ops.transpose(_down_groups(ops.transpose(x, order), x.shape[axis]), order)


def _down_groups(x: Tensor, length: int) -> Tensor:
    """Scans within groups of rows, then over their maxima, and carries those into the groups."""
    if length <= _GROUP:
        return ops.stack(list(accumulate(ops.unstack(x, length), _larger)))
    if missing := -length % _GROUP:
        return _down_groups(backend.concatenate([x, x[:missing]]), length + missing)[:length]
    shape, groups = ops.shape(x), length // _GROUP
    grouped = ops.reshape(x, [groups, _GROUP, *shape[1:]])
    *rows, maxima = accumulate(ops.unstack(grouped, _GROUP, 1), _larger)
    maxima = _down_groups(maxima, groups)
    before = backend.concatenate([rows[0][:1], maxima[:-1]])
    return ops.reshape(ops.stack([*[_larger(before, row) for row in rows], maxima], 1), shape)


def _in_loop(x: Tensor, axis: int) -> Tensor:
    """For an unknown length. Each round doubles the stretch that an element is the maximum of.

    The loop only finds where each maximum lies, so that no gradient passes through it.
    """
    shape = ops.shape(x)
    length, flat = shape[axis], ops.reshape(x, [-1])
    steps = ops.arange(0, length, dtype="int32")

    def double(distance: Tensor, values: Tensor, places: Tensor) -> tuple[Tensor, ...]:
        sources = ops.maximum(steps - distance, 0)
        earlier = [ops.take(each, sources, axis) for each in (values, places)]
        holds = _holds(earlier[0], values)
        return (
            distance * 2,
            ops.reshape(ops.where(holds, earlier[0], values), shape),
            ops.reshape(ops.where(holds, earlier[1], places), shape),
        )

    places = ops.reshape(ops.arange(0, ops.shape(flat)[0], dtype="int32"), shape)
    start = (ops.ones((), "int32"), ops.reshape(ops.stop_gradient(x), shape), places)
    places = ops.while_loop(lambda distance, *_: distance < length, double, start, _ROUNDS)[2]
    return ops.take(flat, ops.stop_gradient(places), 0)


def _unrolled(x: Tensor, axis: int) -> Tensor:
    """For an export from torch, which records no loop and yet must serve any length."""
    for power in range(_ROUNDS):
        distance = 1 << power
        reached = _larger(part(x, axis, None, -distance), part(x, axis, distance, None))
        x = backend.concatenate([part(x, axis, None, distance), reached], axis)
    return x


def _larger(earlier: Tensor, later: Tensor) -> Tensor:
    return ops.where(_holds(earlier, later), earlier, later)


def _holds(earlier: Tensor, later: Tensor) -> Tensor:
    """Whether the earlier element stays the maximum, as it does at a tie and if it is NaN."""
    holds = earlier >= later
    return holds | ops.isnan(earlier) if backend.dtype(earlier) in arguments.FLOATS else holds
