"""From CornerNet's maps to boxes, in `keras.ops` and with fixed shapes."""

from typing import Any, NamedTuple

from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.backends.primitives import primitives
from kerasops.ops.common import arguments
from kerasops.ops.common import boxes as box_ops
from kerasops.ops.common.layout import select
from kerasops.ops.common.logits import recover_logits
from kerasops.ops.common.symbolic import symbolic


class _Corners(NamedTuple):
    """Each is `(N, K, 2)`: K top-left corners beside K bottom-right ones."""

    scores: Tensor  # 0 where there is none.
    labels: Tensor
    columns: Tensor
    rows: Tensor


@symbolic()
def decode_corners(
    logits: Any,
    embeddings: Any,
    offsets: Any = None,
    stride: float = 1,
    max_corners: int = 100,
    max_boxes: int = 100,
    max_distance: float = 0.5,
    max_overlap: float = 0.5,
    min_score: float = 0.0,
    data_format: str | None = None,
) -> Tensors:
    """Pairs the peaks of the heatmaps into boxes.

    A peak is a cell that none of its eight neighbours exceeds. A top-left and a bottom-right peak
    make a box if they have one class, close embeddings and an area between them. Its score is the
    mean of their sigmoids.

    Args:
        logits: Heatmaps before the sigmoid, `(N, H, W, 2 * classes)`, as `corner_heatmaps` orders
            them. A sigmoid's output will do only as Keras's tensor, which carries its logits; the
            arrays from `predict` would get a second sigmoid.
        embeddings: `(N, H, W, 2)`, as `kerasops.losses.CornerEmbedding` trains them.
        offsets: `(N, H, W, 4)`, as `kerasops.losses.CornerOffset` trains them. Without them, a
            corner lies in the middle of its cell.
        stride: The pixels per cell.
        max_corners: How many peaks of each corner to try.
        max_boxes: How many of the best pairs to keep, before overlapping ones are dropped.
        max_distance: The most by which the embeddings of a pair may differ.
        max_overlap: A box is dropped if its IoU with a better one of its class is above this.
        min_score: Both corners of a box must score more than this.
        data_format: `"channels_last"`, `"channels_first"`, or None for Keras's setting.

    Returns:
        A dict, best box first: `"boxes"`, `(N, max_boxes, 4)` as `(x1, y1, x2, y2)` in pixels, and
        `"scores"` and `"labels"`, `(N, max_boxes)`. Padding has box -1, score 0 and label -1.

    Example:

    >>> logits = np.full((1, 4, 4, 2), -9.0)
    >>> logits[0, 0, 1, 0] = logits[0, 2, 3, 1] = 9.0
    >>> maps = keras.Input((4, 4, 2))
    >>> found = kerasops.ops.decode_corners(maps, 0 * maps, stride=4, max_boxes=1)
    >>> keras.Model(maps, found["boxes"]).predict_on_batch(logits).tolist()
    [[[6.0, 2.0, 14.0, 10.0]]]
    """
    stride = box_ops.checked_stride(stride)
    max_corners = arguments.integer("max_corners", max_corners, 1)
    max_boxes = arguments.integer("max_boxes", max_boxes, 1)
    max_distance = arguments.number("max_distance", max_distance, low=0)
    max_overlap = arguments.number("max_overlap", max_overlap, 0, 1)
    min_score = arguments.number("min_score", min_score, 0, 1)
    logits = box_ops.corner_maps("logits", recover_logits(logits), None, data_format)
    corners = _peaks(arguments.as_type(ops.stop_gradient(logits), "float32"), max_corners)

    def at_corners(name: str, given: Any, channels: int) -> Tensor:
        maps = box_ops.corner_maps(name, given, channels, data_format, logits)
        box_ops.check_sizes(name, backend.shape(maps)[:3], "`logits`", backend.shape(logits)[:3])
        entries = box_ops.at_cells(ops.stop_gradient(maps), corners.columns, corners.rows)
        return arguments.as_type(entries, "float32")

    tags = at_corners("embeddings", embeddings, 2)[..., 0]
    points = ops.cast(ops.stack([corners.columns, corners.rows], -1), "float32")
    points = (points + (0.5 if offsets is None else at_corners("offsets", offsets, 4))) * stride

    (score, other_score), (label, other_label), (tag, other_tag), (start, end) = (
        (x[:, :, None, 0], x[:, None, :, 1]) for x in (corners.scores, corners.labels, tags, points)
    )
    scores = (score + other_score) / 2
    paired = (label == other_label) & (ops.abs(tag - other_tag) <= max_distance)
    paired = paired & (score > min_score) & (other_score > min_score) & ops.all(end > start, -1)
    scores, pairs = _best(ops.reshape(select(paired, scores, 0), (-1, max_corners**2)), max_boxes)
    starts, ends = pairs // max_corners, pairs % max_corners
    boxes = backend.concatenate([_pick(points[:, :, 0], starts), _pick(points[:, :, 1], ends)], -1)
    labels = _pick(corners.labels[:, :, :1], starts)

    scores, order = _best(select(_survivors(boxes, labels, max_overlap), scores, 0), max_boxes)
    return {
        "boxes": select(scores[..., None] > 0, _pick(boxes, order), -1),
        "scores": scores,
        "labels": select(scores > 0, _pick(labels, order)[..., 0], -1),
    }


def _peaks(logits: Tensor, count: int) -> _Corners:
    images, height, width, _, classes = ops.shape(logits)
    maps = ops.reshape(logits, (images, height, width, 2 * classes))
    # On the logits, since the sigmoid would make plateaus of confident peaks.
    peaks = maps >= primitives.max_of_neighbours(maps)
    scores = select(peaks, ops.sigmoid(maps), 0)
    by_corner = [
        _best(ops.reshape(half, (images, height * width * classes)), count)
        for half in (scores[..., :classes], scores[..., classes:])
    ]
    scores, places = (ops.stack(both, -1) for both in zip(*by_corner, strict=True))
    cells = places // classes
    return _Corners(scores, places % classes, cells % width, cells // width)


def _best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's highest scores and their indices. It fills up with a score of 0 at index 0."""
    scores, indices = primitives.top_k(primitives.pad(scores, [0, count]), count)
    return scores, select(scores > 0, ops.cast(indices, "int32"), 0)


def _pick(values: Tensor, indices: Tensor) -> Tensor:
    """`values[n, indices[n, k], :]`."""
    length, depth = values.shape[1:]
    starts = ops.arange(0, ops.shape(values)[0], dtype="int32")[:, None] * length
    return ops.take(ops.reshape(values, (-1, depth)), starts + indices, 0)


def _survivors(boxes: Tensor, labels: Tensor, max_overlap: float) -> Tensor:
    """Greedy suppression of boxes that are sorted best first."""
    low, high = boxes[..., :2], boxes[..., 2:]
    common = ops.minimum(high[:, :, None], high[:, None]) - ops.maximum(
        low[:, :, None], low[:, None]
    )
    common, areas = ops.prod(ops.maximum(common, 0), -1), ops.prod(high - low, -1)
    order = ops.arange(0, boxes.shape[1], dtype="int32")
    beats = common > max_overlap * (areas[:, :, None] + areas[:, None] - common)
    beats = beats & (labels == ops.swapaxes(labels, 1, 2)) & (order[:, None] < order)

    # Each round settles at least one more box, and usually all within a few.
    def settle(kept: Tensor) -> Tensor:
        return ~primitives.any(beats & kept[:, :, None], 1)

    return primitives.fixed_point(settle, ops.ones_like(labels[..., 0], "bool"), boxes.shape[1])
