"""The inputs of pooling: one batch of maps, or two of one shape."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.ops.common import arguments
from kerasops.ops.common.arguments import Shape
from kerasops.ops.common.layout import checked_data_format, float_spec


def height_axis(data_format: str | None) -> int:
    """The width's axis follows it."""
    return 1 if checked_data_format(data_format) == "channels_last" else 2


def shared_shape(shapes: Sequence[Shape]) -> tuple[int | None, ...]:
    first, last = shapes[0], shapes[-1]
    if len(first) != 4 or not arguments.shapes_agree(first, last):
        raise ValueError(
            "Pooling takes maps of rank 4, (N, H, W, C) or (N, C, H, W)"
            f"{', both of one shape' if len(shapes) > 1 else ''}. "
            f"Received: {' and '.join(f'shape {tuple(shape)}' for shape in shapes)}."
        )
    return tuple([b if a is None else a for a, b in zip(first, last, strict=True)])


def output_spec(maps: Sequence[Any]) -> keras.KerasTensor:
    dtypes = [float_spec((), keras.backend.standardize_dtype(x.dtype)).dtype for x in maps]
    return keras.KerasTensor(
        shared_shape([x.shape for x in maps]), arguments.shared_type(dtypes[0], dtypes[-1])
    )


def listed_pair(value: Any, user: str) -> Sequence[Any]:
    """A list of two tensors, or of their shapes."""
    if not isinstance(value, list | tuple) or len(value) != 2:
        listed = isinstance(value, list) or (isinstance(value, tuple) and len(value) != 4)
        received = f"a list of {len(value)}" if listed else "a single tensor"
        raise ValueError(f"{user} takes a list of two maps, `[a, b]`. Received: {received}.")
    return value


def pair_inputs(a: Any, b: Any) -> Tensors:
    a = arguments.float_tensor(a)
    b = arguments.float_tensor(b, a)
    shared_shape([backend.shape(a), backend.shape(b)])
    dtype = arguments.shared_type(backend.dtype(a), backend.dtype(b))
    return {"a": arguments.as_type(a, dtype), "b": arguments.as_type(b, dtype)}


def widened_pair(inputs: Tensors) -> tuple[Tensor, Tensor]:
    """For a fallback, so that it rounds only once."""
    a, b = (arguments.as_type(inputs[name], arguments.sum_type(inputs[name])) for name in "ab")
    if None in backend.shape(a) or None in backend.shape(b):
        b = backend.reshape(b, ops.shape(a))  # Fails where it would else broadcast.
    return a, b
