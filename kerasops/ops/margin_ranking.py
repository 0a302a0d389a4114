"""The hinge loss on pairs of scores, and the share of pairs that are in the right order."""

import math
from typing import Any

from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.ops.common import arguments
from kerasops.ops.common.labels import LabelRule, fitted
from kerasops.ops.common.layout import select
from kerasops.ops.common.loss import Batch, Criterion, evaluate
from kerasops.ops.common.symbolic import symbolic


@symbolic()
def margin_ranking(labels: Any, x1: Any, x2: Any, margin: float = 1.0) -> Tensor:
    """Per-pair ranking loss, `max(0, margin - labels * (x1 - x2))`.

    Args:
        labels: 1 where `x1` should be the higher score, and -1 where `x2` should.
        x1: The first score of each pair.
        x2: The second score, with the same shape.
        margin: The lead from which a pair costs nothing.

    Returns:
        Losses in float32 (float64 for float64 scores), with the shape of the scores less a
        trailing axis of size 1: `(N, 1)` gives `(N,)`.

    Example:

    >>> losses = kerasops.ops.margin_ranking([1, -1], [2.0, 2.0], [0.0, 0.0])
    >>> keras.ops.convert_to_numpy(losses)
    array([0., 3.], dtype=float32)
    """
    return evaluate(PairHingeApart(margin), labels, (x1, x2))


class Signs(LabelRule):
    def invalid(self, labels: Tensor, whole: bool) -> Tensor:
        # An unsigned type cannot be compared with -1.
        return (labels != 1) & ((labels >= 0) | (labels + 1 != 0))

    def message(self) -> str:
        return (
            "`labels` must be 1 (the first score should be higher) or -1 (the second should). "
            "Received: {value} at position {place}. For labels of 0 and 1, pass `2 * labels - 1`."
        )


class PairCriterion(Criterion):
    """Takes pairs of scores on the last axis, and a sign for each."""

    source = "margin_ranking"

    def arrange(self, labels: Any, predictions: Any) -> Batch:
        # Stacked on the first axis, two batches of two would pass for two pairs.
        if isinstance(predictions, list | tuple) and any(map(ops.is_tensor, predictions[:1])):
            raise ValueError(
                f"`y_pred` must be one tensor of shape (..., 2). Received: {len(predictions)} "
                "tensors. Join the two scores with `keras.layers.Concatenate()`."
            )
        scores = arguments.float_tensor(predictions)
        shape = backend.shape(scores)
        if not arguments.shapes_agree(shape[-1:], (2,)):
            raise ValueError(
                "`y_pred` must have shape (..., 2), with the two scores of a pair on the last "
                f"axis. Received: shape {shape}. Join them with `keras.layers.Concatenate()`."
            )
        inputs = {
            "predictions": scores,
            "labels": fitted("labels", labels, shape[:-1], "the pairs"),
        }
        return Batch(self.source, inputs, self.get_config(), shape[:-1], (len(shape) - 1,), Signs())

    def scores(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        """The first of each pair, and the second."""
        scores = inputs["predictions"]
        return (scores, inputs["rivals"]) if "rivals" in inputs else ops.unstack(scores, 2, axis=-1)


class PairHinge(PairCriterion):
    def __init__(self, margin: float) -> None:
        self.margin = arguments.number("margin", margin)

    def get_config(self) -> dict[str, Any]:
        return {"margin": self.margin}

    def per_sample(self, inputs: Tensors, batch: Batch) -> Tensor:
        first, second = self.scores(inputs)
        shortfall = self.margin - ops.cast(inputs["labels"], backend.dtype(first)) * (
            first - second
        )
        # NaN must pass, and TensorFlow's graphs would turn a negated `<` into `>=`.
        return ops.where(shortfall < 0, ops.zeros_like(shortfall), shortfall)


class PairHingeApart(PairHinge):
    """Takes the first scores and the second scores as two tensors."""

    def arrange(self, labels: Any, predictions: Any) -> Batch:
        first = arguments.float_tensor(predictions[0])
        shape = backend.shape(first)
        if len(shape) > 1 and shape[-1] == 1:
            first, shape = backend.squeeze(first, -1), shape[:-1]
        second = fitted("x2", arguments.float_tensor(predictions[1], first), shape, "the pairs")
        dtype = arguments.shared_type(backend.dtype(first), backend.dtype(second))
        first, second = arguments.as_type(first, dtype), arguments.as_type(second, dtype)
        labels = fitted("labels", labels, shape, "the pairs")
        inputs = {"predictions": first, "rivals": second, "labels": labels}
        return Batch("margin_ranking_apart", inputs, self.get_config(), shape, (), Signs())


class PairOrder(PairCriterion):
    """1 for a pair in the right order, 0.5 for a tie, 0 if wrong, or NaN. It has no kernel."""

    def get_config(self) -> dict[str, Any]:
        return {}

    def per_sample(self, inputs: Tensors, batch: Batch) -> Tensor:
        first, second = self.scores(inputs)
        right = ops.where(inputs["labels"] == 1, first > second, first < second)
        dtype = backend.dtype(first)
        credits = ops.cast(right, dtype) + 0.5 * ops.cast(first == second, dtype)
        return select(~(ops.isnan(first) | ops.isnan(second)), credits, math.nan)
