"""CornerNet's losses at the corners of boxes. They read few cells, and so need no kernel."""

from typing import Any

from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.ops.common import arguments
from kerasops.ops.common import boxes as box_ops
from kerasops.ops.common.layout import checked_data_format, select
from kerasops.ops.common.loss import Batch, Criterion, evaluate
from kerasops.ops.common.symbolic import symbolic


@symbolic()
def corner_embedding(
    boxes: Any,
    embeddings: Any,
    stride: float = 1,
    pull_weight: float = 0.1,
    push_weight: float = 0.1,
    margin: float = 1.0,
    data_format: str | None = None,
) -> Tensor:
    """The pull and push loss of each image; `kerasops.losses.CornerEmbedding` has the options.

    Example:

    >>> embeddings = np.ones((1, 4, 4, 2)) * [0.0, 2.0]
    >>> losses = kerasops.ops.corner_embedding([[[0, 0, 3, 3]]], embeddings, pull_weight=1)
    >>> keras.ops.convert_to_numpy(losses).tolist()
    [2.0]
    """
    criterion = PullAndPush(stride, pull_weight, push_weight, margin, data_format)
    return evaluate(criterion, boxes, embeddings)


@symbolic()
def corner_offset(
    boxes: Any, offsets: Any, stride: float = 1, data_format: str | None = None
) -> Tensor:
    """The offset loss of each image; `kerasops.losses.CornerOffset` has the options.

    Example:

    >>> losses = kerasops.ops.corner_offset([[[2, 0, 8, 8]]], np.zeros((1, 4, 4, 4)), stride=4)
    >>> keras.ops.convert_to_numpy(losses).tolist()
    [0.125]
    """
    return evaluate(OffsetError(stride, data_format), boxes, offsets)


class _AtCorners(Criterion):
    """Its predictions are `(N, 2, depth, M)`, and its labels each box's shorter side."""

    source = ""
    maps_name: str
    channels: int

    def __init__(self, stride: float, data_format: str | None) -> None:
        self.stride = box_ops.checked_stride(stride)
        self.data_format = checked_data_format(data_format)

    def get_config(self) -> dict[str, Any]:
        return {"stride": self.stride, "data_format": self.data_format}

    def arrange(self, labels: Any, predictions: Any) -> Batch:
        maps = box_ops.corner_maps(self.maps_name, predictions, self.channels, self.data_format)
        boxes, images = ops.stop_gradient(box_ops.box_tensor(labels, maps)), backend.shape(maps)[:1]
        box_ops.check_sizes("boxes", backend.shape(boxes)[:1], f"`{self.maps_name}`", images)
        cells = box_ops.corner_cells(boxes, ops.shape(maps)[1:3], self.stride)
        sides = box_ops.shorter_sides(boxes)
        with backend.keep_float64():
            entries = self.relative(box_ops.at_cells(maps, *cells), boxes, *cells)
            entries = ops.moveaxis(select((sides > 0)[..., None, None], entries, 0), 1, 3)
        inputs = {"predictions": entries, "labels": sides}
        return Batch(self.source, inputs, {}, images, (1, 2, 3), box_ops.ShorterSides())

    def relative(self, entries: Tensor, boxes: Tensor, columns: Tensor, rows: Tensor) -> Tensor:
        """The entries, less their targets if they have any."""
        return entries


class PullAndPush(_AtCorners):
    maps_name, channels = "embeddings", 2

    def __init__(
        self,
        stride: float,
        pull_weight: float,
        push_weight: float,
        margin: float,
        data_format: str | None,
    ) -> None:
        super().__init__(stride, data_format)
        self.pull_weight = arguments.number("pull_weight", pull_weight, low=0)
        self.push_weight = arguments.number("push_weight", push_weight, low=0)
        self.margin = arguments.number("margin", margin, low=0)

    def get_config(self) -> dict[str, Any]:
        weights = {"pull_weight": self.pull_weight, "push_weight": self.push_weight}
        return {**super().get_config(), **weights, "margin": self.margin}

    def per_sample(self, inputs: Tensors, batch: Batch) -> Tensor:
        tags, present = inputs["predictions"][:, :, 0], inputs["labels"] > 0
        means = ops.mean(tags, 1)
        pull = ops.sum(ops.square(tags - means[:, None]), 1)
        order = ops.arange(ops.shape(tags)[2], dtype="int32")
        pairs = present[:, :, None] & present[:, None] & (order[:, None] != order)
        shortfall = self.margin - ops.abs(means[:, :, None] - means[:, None])
        push = select(~(shortfall <= 0), shortfall, 0)
        return self.pull_weight * _mean(pull, present) + self.push_weight * _mean(push, pairs)


class OffsetError(_AtCorners):
    maps_name, channels = "offsets", 4

    def relative(self, entries: Tensor, boxes: Tensor, columns: Tensor, rows: Tensor) -> Tensor:
        corners = ops.stack([boxes[..., :2], boxes[..., 2:]], 2) / self.stride
        targets = corners - ops.cast(ops.stack([columns, rows], -1), "float32")
        return entries - arguments.as_type(targets, backend.dtype(entries))

    def per_sample(self, inputs: Tensors, batch: Batch) -> Tensor:
        errors = ops.abs(inputs["predictions"])
        smooth = ops.where(errors < 1, 0.5 * ops.square(errors), errors - 0.5)
        return _mean(ops.sum(smooth, (1, 2)), inputs["labels"] > 0)


def _mean(terms: Tensor, counted: Tensor) -> Tensor:
    """Of each image's counted terms, or 0 if it has none."""
    axes = tuple(range(1, len(terms.shape)))
    count = ops.sum(backend.cast(counted, backend.dtype(terms)), axes)
    return ops.sum(select(counted, terms, 0), axes) / select(count > 0, count, 1)
