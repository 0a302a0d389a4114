"""Boxes `(x1, y1, x2, y2)`, and the maps that describe their two corners."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor
from kerasops.ops.common import arguments
from kerasops.ops.common.arguments import Shape
from kerasops.ops.common.labels import LabelRule, real_targets
from kerasops.ops.common.layout import checked_data_format, select


class ShorterSides(LabelRule):
    """Judges each box by its shorter side, which is 0 for padding."""

    small_integers = False
    per_feature = True

    def convert(self, labels: Any, predictions: Tensor) -> Tensor:
        return real_targets(labels, predictions)

    def invalid(self, labels: Tensor, whole: bool) -> Tensor:
        return ~(labels >= 0)

    def message(self) -> str:
        return (
            "`boxes` must be finite (x1, y1, x2, y2) with x1 <= x2 and y1 <= y2. Received: a side "
            "of {value} in the box at position {place}. If they are (x, y, width, height), "
            "convert them; pad with boxes of no area."
        )


def checked_stride(stride: float) -> float:
    if arguments.number("stride", stride) <= 0:
        raise ValueError(
            f"`stride`, the pixels per cell of the map, must be positive. Received: {stride}."
        )
    return float(stride)


def per_box(name: str, value: Any) -> Any:
    """An array or tensor with an entry for each box of each image."""
    if backend.is_dense_tensor(value):
        return value
    tf, own = sys.modules.get("tensorflow"), keras.backend.backend()
    if own != "tensorflow" and tf and tf.is_symbolic_tensor(value):
        raise TypeError(
            f"On the {own} backend, kerasops cannot run in a TensorFlow graph such as that of "
            f"`tf.data.Dataset.map`. Received: a graph tensor as `{name}`. Make the targets in a "
            "generator or a `keras.utils.PyDataset`, which may read the dataset's NumPy batches."
        )
    return arguments.array_or_tensor(name, value)


def box_tensor(boxes: Any, like: Tensor = None) -> Tensor:
    boxes = backend.convert(per_box("boxes", boxes), like)
    if not arguments.shapes_agree(backend.shape(boxes), (None, None, 4)):
        raise ValueError(
            "`boxes` must have shape (images, boxes, 4), padded with boxes of no area. "
            f"Received: shape {backend.shape(boxes)}."
        )
    return arguments.as_type(boxes, "float32")


def shorter_sides(boxes: Tensor) -> Tensor:
    sides = ops.minimum(boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1])
    return select(ops.all(ops.isfinite(boxes), -1), sides, math.nan)


def corner_cells(boxes: Tensor, size: Sequence[Any], stride: float) -> tuple[Tensor, Tensor]:
    """The columns and rows, `(N, M, 2)`, of the two corners on a map of `(height, width)`."""
    cells = ops.floor(select(boxes > 0, boxes, 0) / stride)
    last_row, last_column = (ops.cast(length - 1, "float32") for length in size)
    columns = ops.minimum(cells[..., 0::2], last_column)
    return ops.cast(columns, "int32"), ops.cast(ops.minimum(cells[..., 1::2], last_row), "int32")


def corner_maps(
    name: str, maps: Any, channels: int | None, data_format: str | None, like: Tensor = None
) -> Tensor:
    """As `(N, H, W, 2, channels / 2)`, top-left corner first. None allows any even number."""
    maps = arguments.float_tensor(maps, like)
    shape, last = backend.shape(maps), checked_data_format(data_format) == "channels_last"
    found = shape[-1 if last else 1] if len(shape) == 4 else None
    if not found or found % 2 or found != (channels or found):
        wanted = channels or "2 * classes"
        form = f"(N, H, W, {wanted})" if last else f"(N, {wanted}, H, W)"
        raise ValueError(
            f"`{name}` must have shape {form}: the top-left corner's channels, then the "
            f"bottom-right's. Received: shape {shape}."
        )
    maps = maps if last else ops.transpose(maps, (0, 2, 3, 1))
    return backend.reshape(maps, [*ops.shape(maps)[:3], 2, found // 2])


def at_cells(maps: Tensor, columns: Tensor, rows: Tensor) -> Tensor:
    """From `corner_maps` and cells `(N, M, 2)` to their entries, `(N, M, 2, channels / 2)`."""
    images, height, width, _, depth = ops.shape(maps)
    first_rows = ops.arange(0, images, dtype="int32")[:, None, None] * height
    places = ((first_rows + rows) * width + columns) * 2 + ops.arange(0, 2, dtype="int32")
    entries = ops.take(backend.reshape(maps, [images * height * width * 2, depth]), places, 0)
    return arguments.as_type(entries, arguments.sum_type(maps))


def check_sizes(name: str, shape: Shape, owner: str, expected: Shape) -> None:
    if not arguments.shapes_agree(shape, expected):
        raise ValueError(
            f"`{name}` must have the sizes {tuple(expected)} of {owner}. Received: {tuple(shape)}."
        )
