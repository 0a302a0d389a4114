"""CornerNet's focal loss on heatmaps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.ops.common import arguments
from kerasops.ops.common.labels import LabelRule, fitted, real_targets
from kerasops.ops.common.layout import select
from kerasops.ops.common.logits import carried_logits
from kerasops.ops.common.loss import Batch, Criterion, evaluate
from kerasops.ops.common.symbolic import symbolic


@symbolic()
def gaussian_focal(heatmaps: Any, logits: Any, alpha: float = 2.0, beta: float = 4.0) -> Tensor:
    """Per-element heatmap loss; `kerasops.losses.GaussianFocal` has the options.

    Args:
        heatmaps: Targets in [0, 1] that are exactly 1 at the peaks, with the shape of `logits`.
        logits: Scores before the sigmoid.

    Returns:
        Losses in float32 (float64 for float64 logits), with the shape of `logits`.

    Example:

    >>> losses = kerasops.ops.gaussian_focal([1.0, 0.5, 0.0], [0.0, 0.0, 0.0])
    >>> keras.ops.convert_to_numpy(losses).round(3)
    array([0.173, 0.011, 0.173], dtype=float32)
    """
    return evaluate(HeatmapFocal(alpha, beta), heatmaps, logits)


class Heat(LabelRule):
    small_integers = False

    def convert(self, labels: Any, predictions: Tensor) -> Tensor:
        return real_targets(labels, predictions)

    def invalid(self, labels: Tensor, whole: bool) -> Tensor:
        return ~((labels >= 0) & (labels <= 1))

    def message(self) -> str:
        return (
            "`heatmaps` must lie in [0, 1], with exactly 1 at the peaks. Received: {value} at "
            "position {place}. Join overlapping bumps with a maximum, not a sum, and leave "
            "positions out with a `sample_weight` of 0."
        )


def _sigmoid_logits(predictions: Any) -> Any:
    """The logits behind a sigmoid's output; any other value as it is."""
    logits = carried_logits(predictions)
    if logits is None:
        return predictions
    if isinstance(logits, tuple) or _is_not_sigmoid(predictions, logits):
        raise ValueError(
            "`logits` must be logits or the output of a sigmoid. Received: the output of a "
            "softmax. Each heatmap is judged on its own, so drop the softmax."
        )
    return logits


def _is_not_sigmoid(outputs: Tensor, logits: Tensor) -> bool:
    """Keras marks a softmax's output as it does a sigmoid's. Values on the host tell them apart."""
    given, behind = backend.to_host(outputs), backend.to_host(backend.convert(logits))
    if given is None or behind is None:
        return False
    given, behind = (x.flat[:64].astype(np.float32) for x in (given, behind))
    return bool((np.abs(given - (1 + np.tanh(behind / 2)) / 2) > 0.02).any())  # bfloat16 passes.


class HeatmapFocal(Criterion):
    source = "gaussian_focal"
    has_shares = True
    least_count = 1.0
    count_outputs: Mapping[str, str] = {**Criterion.count_outputs, "occupancy": "occupied"}

    def __init__(self, alpha: float, beta: float) -> None:
        self.alpha = arguments.number("alpha", alpha, low=0)
        self.beta = arguments.number("beta", beta, low=0)

    def get_config(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "beta": self.beta}

    def arrange(self, labels: Any, predictions: Any) -> Batch:
        logits = arguments.float_tensor(_sigmoid_logits(predictions))
        shape = backend.shape(logits)
        inputs = {"predictions": logits, "labels": fitted("heatmaps", labels, shape, "the logits")}
        options = {**self.get_config(), "axis": int(len(shape) > 1)}  # Where an image begins.
        return Batch(self.source, inputs, options, shape, (), Heat())

    def shares(self, inputs: Tensors) -> Tensor:
        return inputs["labels"] == 1

    def per_sample(self, inputs: Tensors, batch: Batch) -> Tensor:
        logits, peaks = inputs["predictions"], self.shares(inputs)
        # Its sigmoid is the probability of the wrong answer.
        wrong = ops.where(peaks, -logits, logits)
        heat = ops.stop_gradient(inputs["labels"])
        distance = select((heat >= 0) & (heat < 1), 1 - heat, 1)  # Bad labels are still in there.
        losses = -ops.log_sigmoid(-wrong) * distance**self.beta
        if not self.alpha:
            return losses
        # From 100 on the factor is 1, and its slope of 0 could meet an overflow.
        return losses * ops.exp(self.alpha * ops.log_sigmoid(select(wrong < 100, wrong, 100)))
