"""Data formats, parts of a tensor, and symbolic results."""

import keras
from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor
from kerasops.ops.common.arguments import FLOATS, Shape


def checked_data_format(data_format: str | None) -> str:
    """None stands for Keras's global setting."""
    if data_format is None:
        return keras.config.image_data_format()
    if str(data_format).lower() not in ("channels_last", "channels_first"):
        raise ValueError(
            "`data_format` must be 'channels_last' (NHWC), 'channels_first' (NCHW) or None. "
            f"Received: data_format={data_format!r}."
        )
    return data_format.lower()


def part(tensor: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    """`tensor[start:stop]` along a non-negative axis."""
    return tensor[(*[slice(None)] * axis, slice(start, stop))]


def select(condition: Tensor, tensor: Tensor, otherwise: float) -> Tensor:
    """`ops.where` with a constant of the tensor's own type."""
    return ops.where(condition, tensor, ops.full((), otherwise, backend.dtype(tensor)))


def float_spec(shape: Shape, dtype: str) -> keras.KerasTensor:
    """A result of an input's type, after `arguments.float_tensor`."""
    return keras.KerasTensor(shape, dtype if dtype in FLOATS else keras.config.floatx())
