"""What `FusedHead.compile` makes of a loss and of metrics, in terms of one pass over the tokens."""

from typing import Any

import keras
from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.losses import SoftmaxCrossEntropy
from kerasops.metrics import Perplexity
from kerasops.ops.common import arguments
from kerasops.ops.common.layout import select
from kerasops.ops.cross_entropy import CrossEntropy

_Accuracy = keras.metrics.SparseCategoricalAccuracy
_TopK = keras.metrics.SparseTopKCategoricalAccuracy
_METRICS_BY_NAME = {
    "acc": _Accuracy,
    "accuracy": _Accuracy,
    "sparse_categorical_accuracy": _Accuracy,
    "sparse_top_k_categorical_accuracy": _TopK,
    "perplexity": Perplexity,
}


class Objective:
    def __init__(
        self, loss: Any, loss_weights: Any, metrics: Any, weighted_metrics: Any, softmax: bool
    ) -> None:
        """`softmax` says that the model's output is probabilities."""
        self.loss = _fusable_loss(only("loss", loss), softmax)
        weight = 1.0 if loss_weights is None else only("loss_weights", loss_weights)
        self.loss_weight = arguments.number("loss_weights", weight)
        self.plain, self.weighted = (
            [_fusable_metric(each) for each in keras.tree.flatten(given) if each is not None]
            for given in (metrics, weighted_metrics)
        )
        self.metrics = [*self.plain, *self.weighted]

    def criterion(self, softcap: float | None) -> CrossEntropy:
        """The loss on the logits before the head's own `softcap`."""
        criterion = self.loss.criterion
        assert isinstance(criterion, CrossEntropy)
        if softcap is None:
            return criterion
        if criterion.softcap is not None:
            raise ValueError(
                f"The head caps its logits at {softcap} already. Received: a loss with "
                f"softcap={criterion.softcap}. Leave one of the two out."
            )
        return CrossEntropy(**{**criterion.get_config(), "softcap": softcap})

    def update_metrics(self, tokens: Tensors) -> None:
        """`tokens` is what `token_scores.of_logits` gives."""
        tokens = {name: backend.reshape(ops.stop_gradient(x), [-1]) for name, x in tokens.items()}
        weights = tokens["weights"]
        for metric in self.metrics:
            counted = weights != 0
            if getattr(metric, "ignore_class", None) is not None:
                counted = counted & (tokens["labels"] != metric.ignore_class)
            shares = select(
                counted, weights if metric in self.weighted else ops.ones_like(weights), 0
            )
            # Each is a mean of values that its own `update_state` would take from the logits.
            values = select(counted, _values(metric, tokens), 0)
            keras.metrics.Mean.update_state(metric, values, shares)


def only(name: str, structure: Any) -> Any:
    """The one item of what Keras would take for a model with one output."""
    items = keras.tree.flatten(structure)
    if len(items) != 1:
        raise ValueError(
            f"A `FusedHead` has one output, so `{name}` must be one item. Received: {len(items)}."
        )
    return items[0]


def _values(metric: keras.Metric, tokens: Tensors) -> Tensor:
    if isinstance(metric, Perplexity):
        return tokens["surprise"]
    # As in Keras: of equal logits the first is the prediction, but all are among the top k.
    if isinstance(metric, _TopK):
        hit = tokens["ahead"] < metric.k
    else:
        hit = tokens["ahead"] + tokens["tied"] == 0
    return backend.cast(hit & ~ops.isnan(tokens["surprise"]), backend.dtype(tokens["surprise"]))


def _fusable_metric(given: Any) -> keras.Metric:
    name = given if isinstance(given, str) else getattr(given, "__name__", "")
    ours = isinstance(given, str) or given is getattr(keras.metrics, name, None)
    if ours and name.lower() in _METRICS_BY_NAME:
        return _METRICS_BY_NAME[name.lower()](name=name)
    metric = keras.metrics.get(given) if isinstance(given, str | dict) else given
    if type(metric) in _METRICS_BY_NAME.values() and not getattr(metric, "from_sorted_ids", False):
        return metric
    raise ValueError(
        "A `FusedHead` never holds the logits, so its metrics can be only 'accuracy', "
        "'perplexity', `SparseCategoricalAccuracy`, `SparseTopKCategoricalAccuracy` and "
        f"`kerasops.metrics.Perplexity`. Received: {given!r}. Compute others from `predict`."
    )


def _fusable_loss(given: Any, softmax: bool) -> SoftmaxCrossEntropy:
    loss = keras.losses.get(given)
    if loss is keras.losses.sparse_categorical_crossentropy:
        loss = keras.losses.SparseCategoricalCrossentropy()
    if type(loss) is keras.losses.SparseCategoricalCrossentropy:
        config = loss.get_config()
        if not (config["from_logits"] or softmax):
            raise ValueError(
                f"The model gives logits. Received: loss={given!r}, which takes probabilities. "
                "Use `kerasops.losses.SoftmaxCrossEntropy()`, or pass `from_logits=True`."
            )
        loss = SoftmaxCrossEntropy(
            ignore_class=config["ignore_class"],
            axis=config.get("axis", -1),
            reduction=config["reduction"],
        )
    if type(loss) is not SoftmaxCrossEntropy:
        raise ValueError(
            "A `FusedHead` can fuse only `kerasops.losses.SoftmaxCrossEntropy` and "
            f"`keras.losses.SparseCategoricalCrossentropy`. Received: loss={given!r}."
        )
    if (axis := loss.get_config()["axis"]) != -1:
        raise ValueError(f"A head has its classes on axis -1. Received: a loss with axis={axis}.")
    return loss
