"""From boxes to CornerNet's heatmap targets, in `keras.ops`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from keras import ops

from kerasops import settings
from kerasops.backends import backend
from kerasops.backends.base import Tensor, raise_first_bad_label
from kerasops.ops.common import arguments
from kerasops.ops.common import boxes as box_ops
from kerasops.ops.common.labels import fitted
from kerasops.ops.common.layout import checked_data_format, select
from kerasops.ops.common.symbolic import symbolic


@symbolic()
def corner_heatmaps(
    boxes: Any,
    labels: Any,
    num_classes: int,
    map_size: int | Sequence[int],
    stride: float = 1,
    min_overlap: float = 0.3,
    data_format: str | None = None,
) -> Tensor:
    """Targets for `kerasops.losses.GaussianFocal`: a bump with a peak of 1 at each corner.

    A bump's radius `r` is the most whole cells by which both corners can move while the box keeps
    an IoU of `min_overlap`. It is a Gaussian with `sigma = (2r + 1) / 6`, cut off beyond `r` on
    either axis. Where bumps meet, the higher counts. A corner off the map goes to the nearest cell.

    Args:
        boxes: `(N, M, 4)` as `(x1, y1, x2, y2)` in pixels, padded with boxes of no area.
        labels: `(N, M)` class ids. Those of padding are not read.
        num_classes: The number of classes.
        map_size: The map's `(height, width)` in cells, or one number for both.
        stride: The pixels per cell.
        min_overlap: In [0, 1]. The higher, the narrower the bumps.
        data_format: `"channels_last"`, `"channels_first"`, or None for Keras's setting.

    Returns:
        float32 `(N, height, width, 2 * num_classes)`: each class's top-left corners, then each
        class's bottom-right ones. A bad box or label raises if it is on the host; elsewhere its
        image's heatmaps are NaN, which the loss then reports.

    Example:

    >>> maps = kerasops.ops.corner_heatmaps([[[4, 0, 9, 6]]], [[0]], 1, (2, 3), stride=4)
    >>> keras.ops.convert_to_numpy(maps)[0].sum(-1).tolist()
    [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    classes, size = arguments.integer("num_classes", num_classes, 1), _checked_size(map_size)
    stride, data_format = box_ops.checked_stride(stride), checked_data_format(data_format)
    min_overlap = arguments.number("min_overlap", min_overlap, 0, 1)
    boxes = box_ops.box_tensor(boxes)
    labels = box_ops.per_box("labels", labels)
    labels = fitted("labels", labels, backend.shape(boxes)[:2], "the boxes' leading axes")
    labels = backend.convert(labels, boxes)

    sides, ids = box_ops.shorter_sides(boxes), arguments.as_type(labels, "float32")
    rule, present = box_ops.ShorterSides(), sides > 0
    bad_boxes = rule.invalid(sides, False)
    bad_ids = present & ~((ids >= 0) & (ids < classes) & (ids == ops.floor(ids)))
    _report(sides, bad_boxes, rule.message())
    _report(
        labels,
        bad_ids,
        f"`labels` must be whole numbers in [0, {classes}). Received: {{value}} at position "
        "{place}. If {value} marks padding, give its box no area.",
    )

    present = present & ~bad_ids
    bumps = _bumps(select(present[..., None], boxes, 0), size, stride, min_overlap)
    images, count = ops.shape(boxes)[:2]
    bumps = ops.reshape(
        select(present[..., None, None, None], bumps, 0), (images * count, 2, *size)
    )
    planes = ops.cast(select(present, ids, 0), "int32")
    planes = planes + ops.arange(images, dtype="int32")[:, None] * classes
    maps = bumps
    if backend.shape(boxes)[0] != 0:  # On torch, `segment_max` needs a segment.
        maps = ops.segment_max(bumps, ops.reshape(planes, (images * count,)), images * classes)
    maps = ops.reshape(ops.maximum(maps, 0), (images, classes, 2, *size))
    maps = ops.reshape(ops.swapaxes(maps, 1, 2), (images, 2 * classes, *size))
    maps = select(~ops.any(bad_boxes | bad_ids, 1)[:, None, None, None], maps, math.nan)
    return ops.transpose(maps, (0, 2, 3, 1)) if data_format == "channels_last" else maps


def _checked_size(map_size: int | Sequence[int]) -> list[int]:
    size = list(map_size) if isinstance(map_size, Iterable) else [map_size] * 2
    if len(size) != 2:
        raise ValueError(f"`map_size` must be (height, width). Received: map_size={map_size}.")
    return [arguments.integer("map_size", length, 1) for length in size]


def _report(values: Tensor, bad: Tensor, message: str) -> None:
    known = backend.to_host(bad, wait=settings.current.check_labels)
    if known is not None and known.any():
        raise_first_bad_label(ops.convert_to_numpy(values), known, message)


def _bumps(boxes: Tensor, size: Sequence[int], stride: float, min_overlap: float) -> Tensor:
    """One map for each corner: `(N, M, 2, height, width)`."""
    width, height = ((boxes[..., 2 + axis] - boxes[..., axis]) / stride for axis in (0, 1))
    # Moving both corners inwards loses overlap fastest: (w - 2r)(h - 2r) = min_overlap * w * h.
    root = ops.sqrt(ops.square(width - height) + 4 * min_overlap * width * height)
    radius = ops.floor(ops.maximum(width + height - root, 0) / 4)[..., None, None]

    def profile(cells: Tensor, length: int) -> Tensor:
        distance = ops.abs(ops.arange(length, dtype="int32") - cells[..., None])
        distance = ops.cast(distance, "float32")
        return select(distance <= radius, ops.exp(-18 * ops.square(distance / (2 * radius + 1))), 0)

    columns, rows = box_ops.corner_cells(boxes, size, stride)
    return profile(rows, size[0])[..., None] * profile(columns, size[1])[..., None, :]
