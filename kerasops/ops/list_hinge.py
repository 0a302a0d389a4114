"""The hinge losses over the pairs of a list: with multi-hot labels, and with graded ones."""

import math
from typing import Any

import numpy as np
from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.ops.common import arguments
from kerasops.ops.common.labels import LabelRule, fitted
from kerasops.ops.common.layout import select
from kerasops.ops.common.loss import Batch, Criterion, Rows, evaluate
from kerasops.ops.common.symbolic import symbolic


@symbolic()
def multi_label_margin(labels: Any, scores: Any, margin: float = 1.0) -> Tensor:
    """Per-sample multi-label hinge loss; `kerasops.losses.MultiLabelMargin` has the formula.

    Args:
        labels: 1 for each class that applies and 0 for the others, with the shape of `scores`.
        scores: With the classes on the last axis.
        margin: The lead from which a pair costs nothing.

    Returns:
        Losses in float32 (float64 for float64 scores), with the shape of `scores` less its last
        axis.

    Example:

    >>> losses = kerasops.ops.multi_label_margin([[1, 0, 0, 1]], [[0.1, 0.2, 0.4, 0.8]])
    >>> keras.ops.convert_to_numpy(losses).round(2)
    array([0.85], dtype=float32)
    """
    return evaluate(SetHinge(margin), labels, scores)


@symbolic()
def pairwise_hinge(labels: Any, scores: Any, margin: float = 1.0) -> Tensor:
    """Per-item ranking loss; `kerasops.losses.PairwiseHinge` has the formula.

    Args:
        labels: Each item's relevance, with the shape of `scores`. A negative one marks padding.
        scores: With the items of a list on the last axis.
        margin: The lead from which a pair costs nothing.

    Returns:
        Losses in float32 (float64 for float64 scores), with the shape of `scores`.

    Example:

    >>> losses = kerasops.ops.pairwise_hinge([[2, 1, 0, -1]], [[1.0, 3.0, 2.5, 9.0]])
    >>> keras.ops.convert_to_numpy(losses)
    array([[5.5, 0.5, 0. , 0. ]], dtype=float32)
    """
    return evaluate(GradeHinge(margin), labels, scores)


class MultiHot(LabelRule):
    per_feature = True

    def invalid(self, labels: Tensor, whole: bool) -> Tensor:
        return (labels != 0) & (labels != 1)

    def message(self) -> str:
        return (
            "`labels` must be 1 for each class that applies and 0 for the others. "
            "Received: {value} at position {place}. For lists of class ids, pass "
            "`keras.ops.multi_hot(ids, classes)`."
        )


class Grades(LabelRule):
    ignores = True
    small_integers = False

    def convert(self, labels: Any, predictions: Tensor) -> Tensor:
        if isinstance(labels, np.ndarray) and labels.dtype.itemsize == 8:
            labels = _in_same_order(labels)
        return super().convert(labels, predictions)

    def ignored(self, labels: Tensor) -> Tensor:
        # TensorFlow's graphs would turn a negated `<` into `>=`, and so ignore NaN.
        return (labels <= 0) & (labels != 0)

    def invalid(self, labels: Tensor, whole: bool) -> Tensor:
        return labels != labels

    def message(self) -> str:
        return (
            "`labels` must be numbers. Received: {value} at position {place}. "
            "Mark padding and unjudged items with -1."
        )


def _in_same_order(labels: np.ndarray) -> np.ndarray:
    """Grades in 32 bits, which JAX would else round them to: by rank, if they do not fit."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = labels.astype(np.float32)
        if np.array_equal(narrow.astype(labels.dtype), labels, equal_nan=True):
            return narrow
    # Positive floats have the order of their bits, and all from these up are normal numbers.
    ranks = np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
    ordered = np.asarray(ranks + np.float32(1).view(np.int32), np.int32).view(np.float32)
    return np.where(labels > 0, ordered, np.sign(labels).astype(np.float32))


class ListCriterion(Criterion):
    source = "list_hinge"

    def __init__(self, margin: float) -> None:
        self.margin = arguments.number("margin", margin)

    def get_config(self) -> dict[str, Any]:
        return {"margin": self.margin}

    def lists(self, labels: Any, predictions: Any) -> tuple[Tensors, arguments.Shape]:
        scores = arguments.float_tensor(predictions)
        shape = backend.shape(scores)
        arguments.resolve_axis(-1, "scores", shape)
        if len(shape) > 2 and shape[-1] == 1:  # As a `Dense(1)` leaves it on lists.
            scores, shape = backend.squeeze(scores, -1), shape[:-1]
        elif len(shape) == 2 and shape[1] == 1 and shape[0] != 1:
            raise ValueError(
                "`scores` must have more than one entry on the last axis, or there are no pairs "
                f"and the loss is always 0. Received: shape {shape}. If the whole batch is one "
                "list, reshape scores and labels to (1, -1)."
            )
        labels = fitted("labels", labels, shape, "the scores")
        return {"predictions": scores, "labels": labels}, shape


class SetHinge(ListCriterion):
    def arrange(self, labels: Any, predictions: Any) -> Batch:
        inputs, shape = self.lists(labels, predictions)
        if shape[-1] == 0:
            raise ValueError(f"`scores` must have a class on axis -1. Received: shape {shape}.")
        last = (len(shape) - 1,)
        return Batch("multi_label_margin", inputs, self.get_config(), shape[:-1], last, MultiHot())

    def per_sample(self, inputs: Tensors, batch: Batch) -> Tensor:
        """By sorting, since all pairs of thousands of classes would not fit in memory.

        A pair costs by how much the negative's score passes the positive's bar, its score less the
        margin. So a level counts once for each pair that it is in: a bar against, a score for.
        """
        scores, positive = inputs["predictions"], inputs["labels"]
        if 0 in batch.rows:
            return ops.sum(scores, -1)
        dtype = backend.dtype(scores)
        levels = ops.where(positive == 1, scores - self.margin, scores)
        # A NaN goes where it is in every pair, so that it shows.
        keys = ops.where(ops.isnan(levels), ops.cast(2 * positive - 1, dtype) * math.inf, -levels)
        # The sorts are stable, so a bar stays before a score that only equals it.
        bars_first = ops.argsort(1 - positive, -1)
        keys = backend.take_along_axis(ops.stop_gradient(keys), bars_first, -1)
        order = backend.take_along_axis(bars_first, ops.argsort(keys, -1), -1)
        levels, positive = (backend.take_along_axis(x, order, -1) for x in (levels, positive))

        bars_so_far = ops.cumsum(positive, -1)
        scores_above, bars_below = ops.cumsum(1 - positive, -1), bars_so_far[..., -1:] - bars_so_far
        counts = ops.cast(ops.where(positive == 1, -scores_above, bars_below), dtype)
        levels = select(counts != 0, levels, 0)
        # The counts add up to 0, so any centre will do. One among the levels avoids cancellation.
        sizes = ops.abs(counts)
        centre = ops.sum(sizes * levels, -1, keepdims=True) / ops.sum(sizes, -1, keepdims=True)
        centre = ops.stop_gradient(select(ops.isfinite(centre), centre, 0))
        return ops.sum(counts * (levels - centre), -1) / ops.cast(ops.shape(scores)[-1], dtype)


class GradeHinge(ListCriterion):
    def arrange(self, labels: Any, predictions: Any) -> Batch:
        inputs, rows = self.lists(labels, predictions)
        return Batch("pairwise_hinge", inputs, self.get_config(), rows, (), Grades())

    def rows_read(self, inputs: Tensors, rows: Rows) -> Tensor:
        """An item of weight 0 has no loss of its own, but others must still beat it."""
        if rows.weights is None:
            return rows.live
        return rows.live | (rows.counted & ops.isfinite(inputs["predictions"]))

    def per_sample(self, inputs: Tensors, batch: Batch) -> Tensor:
        scores, grades = inputs["predictions"], inputs["labels"]
        hinges = (self.margin - scores)[..., None] + scores[..., None, :]
        paired = (grades[..., None] > grades[..., None, :]) & inputs["usable"][..., None, :]
        # The test is written so that NaN passes.
        return ops.sum(select(~(~paired | (hinges <= 0)), hinges, 0), -1)
