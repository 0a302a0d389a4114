"""Softmax cross-entropy from logits."""

from typing import Any

import numpy as np
from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.ops.common import arguments
from kerasops.ops.common.class_loss import ClassCriterion, along, at_labels, summable
from kerasops.ops.common.layout import select
from kerasops.ops.common.logits import recover_logits
from kerasops.ops.common.loss import Batch, evaluate
from kerasops.ops.common.symbolic import symbolic


@symbolic()
def softmax_cross_entropy(
    labels: Any,
    logits: Any,
    label_smoothing: float = 0.0,
    ignore_class: int | None = None,
    class_weight: Any = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    axis: int = -1,
) -> Tensor:
    """Per-sample softmax cross-entropy; `kerasops.losses.SoftmaxCrossEntropy` has the options.

    Args:
        labels: Class ids with the shape of `logits` less `axis`, or probabilities with its shape.
        logits: Scores before the softmax.

    Returns:
        Losses in float32 (float64 for float64 logits), with the shape of `logits` less `axis`.

    Example:

    >>> losses = kerasops.ops.softmax_cross_entropy([0, 1], [[0.0, 0.0], [0.0, 30.0]])
    >>> keras.ops.convert_to_numpy(losses).round(3)
    array([0.693, 0.   ], dtype=float32)
    """
    criterion = CrossEntropy(label_smoothing, ignore_class, class_weight, softcap, z_loss, axis)
    return evaluate(criterion, labels, logits)


class CrossEntropy(ClassCriterion):
    source = "cross_entropy"
    probabilities_kernel = "soft_cross_entropy"
    predictions_name = "logits"

    def __init__(
        self,
        label_smoothing: float,
        ignore_class: int | None,
        class_weight: Any,
        softcap: float | None,
        z_loss: float,
        axis: int,
    ) -> None:
        super().__init__(ignore_class, class_weight, axis)
        self.label_smoothing = arguments.number("label_smoothing", label_smoothing, 0, 1)
        self.z_loss = arguments.number("z_loss", z_loss, low=0)
        self.softcap = None if softcap is None else arguments.number("softcap", softcap)
        if self.softcap is not None and self.softcap <= 0:
            raise ValueError(f"`softcap` must be positive or None. Received: softcap={softcap!r}.")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self.kernel_options(), "softcap": self.softcap}

    def kernel_options(self) -> dict[str, Any]:
        return {
            "label_smoothing": self.label_smoothing,
            "softcap": self.softcap or 0.0,
            "z_loss": self.z_loss,
        }

    def arrange(self, labels: Any, predictions: Any) -> Batch:
        return super().arrange(labels, recover_logits(predictions))

    def per_sample(self, inputs: Tensors, batch: Batch) -> Tensor:
        (logits, labels), axis = summable(inputs, batch)
        class_weight = inputs.get("class_weight")
        if 0 in batch.rows:  # `ops.max` would raise.
            return ops.sum(logits, axis)
        if self.softcap:
            logits = self.softcap * ops.tanh(logits / self.softcap)
        plain = batch.rule and class_weight is None and not (self.label_smoothing or self.z_loss)
        if plain and backend.fuses_log_softmax:
            return 0 - at_labels(ops.log_softmax(logits, axis), labels, axis)  # Never -0.
        # Measured from the maximum, so that large logits do not cancel. It stays finite, so that
        # -inf minus it is not NaN.
        top = ops.stop_gradient(ops.max(logits, axis, keepdims=True))
        top = select(top != -np.inf, top, 0)
        shifted = logits - top

        # The loss is `mass * log(sum(exp(shifted))) - overlap`.
        smoothing, mass, overlap = self.label_smoothing, 0.0, 0.0
        if batch.rule:
            picked = at_labels(shifted, labels, axis)
            mass = ops.full_like(picked, 1 - smoothing)
            if class_weight is not None:
                mass = mass * ops.take(class_weight, labels)
            overlap = _product(mass, picked)
        if smoothing or not batch.rule:
            classes = ops.cast(ops.shape(logits)[axis], backend.dtype(logits))
            rank = len(logits.shape)
            targets = smoothing / classes + (
                along(
                    ops.zeros(ops.shape(logits)[axis : axis + 1], backend.dtype(logits)), axis, rank
                )
                if batch.rule
                else (1 - smoothing) * labels
            )
            if class_weight is not None:
                targets = targets * along(class_weight, axis, rank)
            mass = mass + ops.sum(targets, axis)
            overlap = overlap + ops.sum(_product(targets, shifted), axis)

        total = ops.sum(ops.exp(shifted), axis)
        log_total = ops.log(select((total != 0) | (mass != 0), total, 1))
        losses = mass * log_total - overlap
        if self.z_loss:
            losses = losses + self.z_loss * (backend.squeeze(top, axis) + log_total) ** 2
        return losses


def _product(weight: Tensor, logit: Tensor) -> Tensor:
    """`0 * -inf` counts as 0."""
    return weight * select((weight != 0) | (logit != -np.inf), logit, 0)
