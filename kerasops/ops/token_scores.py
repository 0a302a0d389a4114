"""What accuracy and perplexity need to know of each token."""

import functools
import math
from typing import Any

from keras import ops

from kerasops.backends import backend, internals
from kerasops.backends.base import Tensor, Tensors
from kerasops.ops.common import arguments
from kerasops.ops.common.class_loss import at_labels
from kerasops.ops.common.layout import select
from kerasops.ops.common.logits import carried_logits
from kerasops.ops.common.loss import LossOp, Rows, prepare
from kerasops.ops.cross_entropy import CrossEntropy

# What metrics need of each row: -log(probability of the label), the number of classes with a
# larger logit than the label's, and the number with the same logit and a lower id.
SCORES = ("surprise", "ahead", "tied")


def score(labels: Tensor, logits: Tensor, softcap: float | None) -> Tensors:
    """The `SCORES` of a matrix of logits, for valid labels."""
    own, dtype = at_labels(logits, labels, 1)[:, None], backend.dtype(logits)
    earlier = ops.arange(logits.shape[1], dtype="int32")[None] < labels[:, None]
    capped = softcap * ops.tanh(logits / softcap) if softcap else logits
    return {
        "surprise": -at_labels(ops.log_softmax(capped, 1), labels, 1),
        "ahead": ops.sum(backend.cast(logits > own, dtype), 1),
        "tied": ops.sum(backend.cast((logits == own) & earlier, dtype), 1),
    }


def of_logits(
    criterion: CrossEntropy, labels: Any, output: Tensor, sample_weight: Any, softmax: bool
) -> Tensors:
    """Each token's `SCORES`, and its `labels` and `weights` as in `labels_and_weights`."""
    op, inputs = prepare_tokens(criterion, labels, output, sample_weight, softmax)
    return backend.enclose(functools.partial(_scored_tokens, op, criterion.softcap), inputs)


def _scored_tokens(op: LossOp, softcap: float | None, inputs: Tensors) -> Tensors:
    logits, rows = inputs["predictions"], op.sort_rows(inputs)
    labels, weights = labels_and_weights(rows, logits)
    matrix = backend.reshape(logits, [-1, ops.shape(logits)[-1]])
    matrix = arguments.as_type(matrix, backend.dtype(weights))
    scores = score(backend.reshape(labels, [-1]), matrix, softcap)
    flaw = flaws(rows, weights)
    scores = {name: backend.reshape(x, ops.shape(labels)) + flaw for name, x in scores.items()}
    return {**scores, "labels": labels, "weights": weights}


def prepare_tokens(
    criterion: CrossEntropy, labels: Any, output: Tensor, sample_weight: Any, softmax: bool
) -> tuple[LossOp, Tensors]:
    """An unreduced loss on class ids. `output` is logits or, if `softmax`, their softmax."""
    mask = internals.get_keras_mask(output)
    if softmax and carried_logits(output) is None:
        output = ops.log(arguments.as_type(output, arguments.sum_type(output)))
    op, inputs = prepare(criterion, labels, output, sample_weight, mask, None)
    if not op.batch.rule:
        raise ValueError(
            "Token metrics need class ids. Received: labels of the logits' shape, "
            f"{backend.shape(inputs['labels'])}. Take the `argmax` of one-hot labels."
        )
    return op, inputs


def labels_and_weights(rows: Rows, like: Tensor) -> tuple[Tensor, Tensor]:
    """Labels that are safe to index with, and weights that are 0 where a row is excluded."""
    labels = backend.cast(select(rows.valid, rows.labels, 0), "int32")
    if rows.weights is not None:
        return labels, select(rows.live, rows.weights, 0)
    live = rows.valid | rows.bad if rows.live is None else rows.live
    # Not a cast: XLA fails on a product with one when the number of rows depends on data.
    return labels, select(live, ops.ones_like(labels, arguments.sum_type(like)), 0)


def flaws(rows: Rows, like: Tensor) -> Tensor:
    """NaN for each row with a bad label, and 0 for the others."""
    return select(~rows.bad, ops.zeros_like(like), math.nan)
