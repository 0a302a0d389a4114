"""The share of pairs in the right order."""

from typing import Any

import keras
from keras import ops

from kerasops.backends import backend, internals
from kerasops.metrics.base import WideMean
from kerasops.ops.common.loss import prepare
from kerasops.ops.margin_ranking import PairOrder


@keras.saving.register_keras_serializable("kerasops")
class PairwiseAccuracy(WideMean):
    """The share of pairs whose scores are in the order that the label asks for.

    It takes the inputs of `kerasops.losses.MarginRanking`: `y_pred` of shape `(..., 2)`, and labels
    of 1 or -1. A tie counts as half, so that a constant model scores 0.5. Weights, masks, bad
    labels and NaN scores are treated as in the losses.

    Args:
        name: The metric's name.
        dtype: `"float64"` makes the sums and the result float64. They are otherwise float32.

    Example:

    >>> metric = kerasops.metrics.PairwiseAccuracy()
    >>> metric.update_state([1, -1, 1, 1], [[2.0, 0.0], [0.0, 2.0], [0.0, 1.0], [5.0, 4.0]])
    >>> float(metric.result())
    0.75
    """

    def __init__(self, name: str | None = "pairwise_accuracy", dtype: Any = None) -> None:
        super().__init__(name, dtype, better="up")

    @backend.entry_point
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        mask = internals.get_keras_mask(y_pred)
        op, inputs = prepare(
            PairOrder(), y_true, y_pred, sample_weight, mask, "mean_with_sample_weight"
        )
        credits, count = backend.enclose(op.losses_and_count, inputs)
        self.add_sums(ops.sum(credits), count)
