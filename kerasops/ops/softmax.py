"""Softmax and log-softmax, over one axis or several, with a mask."""

import math
from collections.abc import Collection
from typing import Any

import keras
from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.ops.common import arguments, dispatch
from kerasops.ops.common.arguments import Axes, checked_axes
from kerasops.ops.common.layout import float_spec, select
from kerasops.ops.common.logits import attach_logits
from kerasops.ops.common.symbolic import symbolic

_LONGEST_FLOAT16_ROW = 2**14  # Beyond, the mean probability is subnormal.


def _output_spec(x: Any, axis: Axes = -1, mask: Any = None) -> keras.KerasTensor:
    resolve_axes(checked_axes(axis), x.shape)
    return float_spec(x.shape, x.dtype)


@symbolic(_output_spec)
def softmax(x: Any, axis: Axes = -1, mask: Any = None) -> Tensor:
    """`exp(x) / sum(exp(x))`, in the shape and type of `x`.

    Args:
        x: The logits.
        axis: The axis to normalise over, several to take together, or None for all.
        mask: Broadcasts to `x`. Entries where it is false get 0, as does a row with none left.

    Example:

    >>> y = kerasops.ops.softmax([1.0, 1.0, 9.0], mask=[True, True, False])
    >>> keras.ops.convert_to_numpy(y)
    array([0.5, 0.5, 0. ], dtype=float32)
    """
    inputs = _inputs(x, mask)
    probabilities = _over_axes(inputs, checked_axes(axis), logarithm=False)
    attach_logits(probabilities, inputs["x"], inputs.get("mask"), one_axis=isinstance(axis, int))
    return probabilities


@symbolic(_output_spec)
def log_softmax(x: Any, axis: Axes = -1, mask: Any = None) -> Tensor:
    """The logarithm of `softmax`, with the same arguments. Masked entries are -inf.

    Example:

    >>> y = kerasops.ops.log_softmax([5.0, 9.0], mask=[True, False])
    >>> keras.ops.convert_to_numpy(y)
    array([  0., -inf], dtype=float32)
    """
    return _over_axes(_inputs(x, mask), checked_axes(axis), logarithm=True)


def resolve_axes(axis: Axes, shape: arguments.Shape) -> list[int]:
    axes = arguments.resolve_axes(range(len(shape)) if axis is None else axis, "x", shape)
    if not axes:
        raise ValueError(
            f"`axis` must name one or more axes of shape {tuple(shape)}. Received: axis={axis}."
        )
    return axes


def _inputs(x: Any, mask: Any) -> Tensors:
    x = arguments.float_tensor(x)
    if mask is None:
        return {"x": x}
    mask = backend.convert(mask, x)
    if backend.dtype(mask) != "bool":
        mask = arguments.as_type(mask, "float32") > 0.5  # As in Keras's layer.
    shape, own = backend.shape(x), backend.shape(mask)
    added = len(shape) - len(own)
    if added < 0 or not all(
        size == 1 or arguments.shapes_agree([size], [full])
        for size, full in zip(own, shape[added:], strict=True)
    ):
        raise ValueError(
            f"`mask` must broadcast to the shape of `x`, {shape}. Received: shape {own}."
        )
    return {"x": x, "mask": mask[(None,) * added] if added else mask}


def _over_axes(inputs: Tensors, axis: Axes, logarithm: bool) -> Tensor:
    """The kernels take one axis, so several are merged; they are moved only if they lie apart."""
    axes = resolve_axes(axis, backend.shape(inputs["x"]))
    first, end = axes[0], axes[0] + len(axes)
    op = _Softmax(first, logarithm, logarithm or _may_be_subnormal(inputs["x"], axes))
    if len(axes) == 1:
        return dispatch.run_keyed(tuple(op.options.values()), op, inputs)
    if "mask" in inputs:
        inputs = {**inputs, "mask": ops.broadcast_to(inputs["mask"], ops.shape(inputs["x"]))}
    together = list(range(first, end))
    with backend.keep_float64():
        if axes != together:
            inputs = {name: ops.moveaxis(x, axes, together) for name, x in inputs.items()}
        shape = ops.shape(inputs["x"])
        merged = [*shape[:first], math.prod(shape[first:end]), *shape[end:]]
        y = dispatch.run(op, {name: backend.reshape(x, merged) for name, x in inputs.items()})
        y = backend.reshape(y, shape)
        return y if axes == together else ops.moveaxis(y, together, axes)


def _may_be_subnormal(x: Tensor, axes: list[int]) -> bool:
    if backend.dtype(x) != "float16":
        return False
    sizes = [backend.shape(x)[axis] for axis in axes]
    return any(size is None for size in sizes) or math.prod(sizes) > _LONGEST_FLOAT16_ROW


class _Softmax:
    """The gradient comes from the output, which the next layer keeps anyway, unless `from_input`.

    That is for where rounding would take most digits of the probabilities.
    """

    source = "softmax"

    def __init__(self, axis: int, logarithm: bool, from_input: bool) -> None:
        self.axis, self.logarithm, self.from_input = axis, logarithm, from_input
        self.options = {"axis": axis, "logarithm": int(logarithm), "from_input": int(from_input)}

    def fallback(self, inputs: Tensors) -> Tensor:
        x, mask = inputs["x"], inputs.get("mask")
        if 0 in backend.shape(x):
            return x * 1
        wide = arguments.as_type(x, arguments.sum_type(x))
        if mask is not None:
            wide = select(mask, wide, -math.inf)
            # A row with nothing left would give NaN, and pass it to the gradient.
            filled = ops.any(wide != -math.inf, self.axis, keepdims=True)
            wide, mask = select(filled, wide, 0), mask & filled
        y = (ops.log_softmax if self.logarithm else ops.softmax)(wide, self.axis)
        if mask is not None:
            y = select(mask, y, -math.inf if self.logarithm else 0)
        return arguments.as_type(y, backend.dtype(x))

    def forward(self, inputs: Tensors, needed: Collection[str]) -> tuple[Tensor, Tensors]:
        y = backend.launch("softmax", inputs, ["y"], self.options)["y"]
        return y, dict(inputs) if self.from_input else {**inputs, "x": y}

    def backward(self, saved: Tensors, upstream: Tensor, needed: Collection[str]) -> Tensors:
        inputs = {**saved, "upstream": upstream}
        return {
            "x": backend.launch("softmax_gradient", inputs, ["gradient"], self.options)["gradient"]
        }
