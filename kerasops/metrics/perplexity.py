"""Perplexity over the real tokens."""

import math
from typing import Any

import keras
from keras import ops

from kerasops.backends import backend, internals
from kerasops.backends.base import Tensor
from kerasops.metrics.base import WideMean
from kerasops.ops import token_scores
from kerasops.ops.common import arguments, dispatch
from kerasops.ops.common.layout import select
from kerasops.ops.common.logits import carried_logits
from kerasops.ops.cross_entropy import CrossEntropy


@keras.saving.register_keras_serializable("kerasops")
class Perplexity(WideMean):
    """`exp` of the mean over tokens of `-log softmax(logits)[label]`.

    The mean leaves out tokens that are ignored, masked or of weight 0, and spans all batches, so
    it does not depend on the batch size. In a `FusedHead` it comes from the loss's own pass, and
    also leaves out what the loss ignores. On JAX, `fit` needs a `FusedHead` for it.

    Args:
        ignore_class: A class id that marks padding.
        from_logits: Whether `y_pred` is logits or probabilities. None means logits, or the output
            of a softmax layer; other probabilities then raise, or in a graph give NaN.
        name: The metric's name.
        dtype: `"float64"` makes the sums and the result float64. They are otherwise float32.

    Example:

    >>> metric = kerasops.metrics.Perplexity(ignore_class=-100)
    >>> round(float(metric([1, -100], np.zeros((2, 8), "float32"))), 3)
    8.0
    """

    def __init__(
        self,
        ignore_class: int | None = None,
        from_logits: bool | None = None,
        name: str = "perplexity",
        dtype: Any = None,
    ) -> None:
        super().__init__(name, dtype, better="down")
        self._criterion = CrossEntropy(0.0, ignore_class, None, None, 0.0, -1)
        self.ignore_class = self._criterion.ignore_class
        self.from_logits = None if from_logits is None else bool(from_logits)

    @backend.entry_point
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        if keras.backend.backend() == "jax" and internals.in_jax_train_step():
            raise ValueError(
                "On JAX, `fit` hands a metric no mask, so `Perplexity` would count padding. "
                "Compile `kerasops.models.FusedHead.from_model(model)` with it instead."
            )
        output = y_pred if backend.is_dense_tensor(y_pred) else arguments.float_tensor(y_pred)
        op, inputs = token_scores.prepare_tokens(
            self._criterion, y_true, output, sample_weight, self.from_logits is False
        )
        logits = inputs["predictions"] = ops.stop_gradient(inputs["predictions"])
        total = ops.sum(dispatch.run(op, inputs))
        if self.from_logits is None and carried_logits(output) is None:
            total = _unless_probabilities(total, logits)
        _, weights = token_scores.labels_and_weights(op.sort_rows(inputs), logits)
        self.add_sums(total, ops.sum(weights))

    def result(self) -> Tensor:
        with arguments.keeping(self.dtype):
            return ops.exp(super().result())

    def get_config(self) -> dict[str, Any]:
        options = {"ignore_class": self.ignore_class, "from_logits": self.from_logits}
        return {**super().get_config(), **options}


def _unless_probabilities(total: Tensor, logits: Tensor) -> Tensor:
    """The first row tells: those of logits are all but never positive with a sum of 1."""
    row = arguments.as_type(logits[(slice(1),) * (len(logits.shape) - 1)], backend.dtype(total))
    probabilities = ops.all(row >= 0) & (ops.abs(ops.sum(row) - 1) < 0.01)
    if backend.to_host(probabilities):
        raise ValueError(
            "`y_pred` looks like probabilities: its first row is not negative and sums to 1. "
            "Give `Perplexity` `from_logits=False` if it is, and `from_logits=True` if not."
        )
    return select(~probabilities, total, math.nan)
