"""Checks options and converts inputs."""

import contextlib
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerasops.backends import backend
from kerasops.backends.base import Tensor

FLOATS = ("float32", "bfloat16", "float16", "float64")
Shape = Sequence[int | None]
Axes = int | Sequence[int] | None


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """A finite real option within [low, high]."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and low <= value <= high and abs(value) < math.inf):
        bounds = "" if (low, high) == (-math.inf, math.inf) else f" in [{low}, {high}]"
        raise ValueError(f"`{name}` must be a finite number{bounds}. Received: {name}={value!r}.")
    return float(value)


def integer(name: str, value: Any, low: int = -(2**31), high: int = 2**31 - 1) -> int:
    """A whole-number option within [low, high]."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and low <= value <= high and value == int(value)):
        raise ValueError(
            f"`{name}` must be an integer in [{low}, {high}]. Received: {name}={value!r}."
        )
    return int(value)


def resolve_axis(axis: int, name: str, shape: Shape) -> int:
    """The non-negative form of an axis of the named tensor."""
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"`{name}` has no axis {axis}. Received: shape {tuple(shape)}.")
    return axis % len(shape)


def checked_axes(axis: Axes) -> Axes:
    if isinstance(axis, list | tuple):
        return tuple([integer("axis", each) for each in axis])
    return None if axis is None else integer("axis", axis)


def resolve_axes(axis: int | Sequence[int], name: str, shape: Shape) -> list[int]:
    """Non-negative and in order."""
    given = [axis] if isinstance(axis, int) else axis
    axes = sorted([resolve_axis(each, name, shape) for each in given])
    if len(set(axes)) < len(axes):
        raise ValueError(
            f"`axis` must name each axis once. Received: axis={axis} for shape {tuple(shape)}."
        )
    return axes


def shared_type(first: str, second: str) -> str:
    """The float type in which tensors of these two meet."""
    if first == second:
        return first
    return "float64" if "float64" in (first, second) else "float32"


def keeping(dtype: str) -> contextlib.AbstractContextManager[None]:
    """A context in which `keras.ops` does not narrow this float type."""
    return backend.keep_float64() if dtype == "float64" else contextlib.nullcontext()


def float_tensor(value: Any, like: Tensor = None) -> Tensor:
    """A tensor of its own float type; integers become Keras's default float type."""
    tensor = backend.convert(value, like)
    dtype = backend.dtype(tensor)
    if dtype in FLOATS:
        return tensor
    if dtype == "string" or dtype.startswith("complex"):
        raise TypeError(f"kerasops needs real numbers. Received: a tensor of type {dtype}.")
    return backend.cast(tensor, keras.config.floatx())


def as_type(tensor: Tensor, dtype: str) -> Tensor:
    return tensor if backend.dtype(tensor) == dtype else backend.cast(tensor, dtype)


def sum_type(tensor: Tensor) -> str:
    """The type in which sums over a tensor are taken."""
    return "float64" if backend.dtype(tensor) == "float64" else "float32"


def array_or_tensor(name: str, value: Any) -> np.ndarray | Tensor:
    """A tensor as it is, and anything else as a NumPy array of exactly its values."""
    if backend.is_dense_tensor(value):
        return value
    if isinstance(value, Mapping):
        raise TypeError(
            f"`{name}` must be one array. Received: a dict with the keys {list(value)}. Pass the "
            "labels alone, and mark what a mask would leave out as padding (-1 in a ranking list)."
        )
    parts = value if isinstance(value, list | tuple) else [value]
    if len(parts) > 1 and len(lengths := _lengths(parts)) > 1:
        raise ValueError(
            f"`{name}` must have rows of one length. Received: the lengths {lengths}. Pad "
            "them: boxes with [0, 0, 0, 0], class ids with `ignore_class` (any id for a padded "
            "box), and a ranking list with -1."
        )
    if any(isinstance(part, keras.Variable) or keras.ops.is_tensor(part) for part in parts[:1]):
        return backend.convert(value)
    array = np.asarray(value)
    if array.dtype.kind not in "biufV":  # NumPy files bfloat16 under V.
        raise TypeError(f"`{name}` must hold numbers. Received: an array of type {array.dtype}.")
    return array


def _lengths(rows: Sequence[Any]) -> list[int]:
    """The different lengths among rows, as far as they are known."""
    shapes = [[len(r)] if isinstance(r, list | tuple) else getattr(r, "shape", ()) for r in rows]
    return sorted({size for shape in shapes for size in list(shape)[:1] if isinstance(size, int)})


def shape_of(value: np.ndarray | Tensor) -> tuple[int | None, ...]:
    return value.shape if isinstance(value, np.ndarray) else backend.shape(value)


def shapes_agree(first: Shape, second: Shape) -> bool:
    """Whether two shapes can be equal, None standing for any size."""
    return len(first) == len(second) and all(
        a is None or b is None or a == b for a, b in zip(first, second, strict=True)
    )


def drop_axis(value: np.ndarray | Tensor, axis: int) -> np.ndarray | Tensor:
    """Removes an axis of size 1."""
    if isinstance(value, np.ndarray):
        return value.squeeze(axis)
    return backend.squeeze(value, axis)
