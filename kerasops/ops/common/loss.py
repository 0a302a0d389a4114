"""The rules that all losses share: weights, masks, bad labels and reductions.

A loss adds a `Criterion`. custom_ops/kernels/common/loss.cuh is the kernels' side of this file.
"""

import functools
import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from kerasops import settings
from kerasops.backends import backend
from kerasops.backends.base import REUSE, Tensor, Tensors, raise_first_bad_label
from kerasops.ops.common import arguments, dispatch
from kerasops.ops.common.arguments import Shape
from kerasops.ops.common.labels import LabelRule
from kerasops.ops.common.layout import select
from kerasops.ops.common.logits import carried_logits

REDUCTIONS = ("sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none", None)
# From inputs to kernel outputs. `rivals` is a second tensor of predictions.
_GRADIENTS = {"predictions": "gradient", "rivals": "rivals_gradient"}


@dataclass
class Batch:
    """A loss's inputs after its own checks. A row is what has one per-sample loss."""

    kernel: str
    inputs: Tensors  # `predictions` first. `labels` may still be a NumPy array.
    options: dict[str, Any]
    rows: Shape
    feature_axes: tuple[int, ...]  # The axes of `predictions` that lie within a row.
    rule: LabelRule | None = None  # If set, `labels` has the shape `rows`; see `per_feature`.


class Criterion:
    """One loss with its options, which are checked once."""

    source: str
    # Whether its kernel has the output `labels_gradient`.
    has_labels_gradient = False
    # Whether a mean counts only what `shares` says, and the least that it then divides by.
    has_shares = False
    least_count: float | None = None
    # From what the kernel's counting pass puts out to the inputs of the passes after it.
    count_outputs: Mapping[str, str] = {"count": "denominator"}

    def get_config(self) -> dict[str, Any]:
        raise NotImplementedError

    @functools.cached_property
    def _identity(self) -> tuple[type, str]:
        return type(self), repr(self.get_config())

    def key(self, reduction: str | None) -> Hashable:
        """Equal for calls that compute the same. None if the call's op is not worth keeping."""
        return (*self._identity, reduction)

    def arrange(self, labels: Any, predictions: Any) -> Batch:
        raise NotImplementedError

    def mask_inputs(self, mask: Tensor, predictions: Any, batch: Batch) -> Tensors:
        """`mask`, over the rows. A loss may add an `inner_mask`, over positions within them."""
        return {"mask": left_aligned("mask", mask, batch.rows)}

    def rows_read(self, inputs: Tensors, rows: "Rows") -> Tensor:
        """The rows whose values the loss depends on."""
        return rows.live

    def per_sample(self, inputs: Tensors, batch: Batch) -> Tensor:
        """The fallback. Inputs are in the type for sums, with zeros where `usable` is false."""
        raise NotImplementedError

    def shares(self, inputs: Tensors) -> Tensor:
        """Which rows a mean counts. Called only if `has_shares`."""
        raise NotImplementedError


def evaluate(
    criterion: Criterion,
    labels: Any,
    predictions: Any,
    sample_weight: Any = None,
    mask: Tensor = None,
    reduction: str | None = None,
) -> Tensor:
    given = (labels, predictions, sample_weight, mask)
    return dispatch.prepare_and_run(
        lambda: criterion.key(reduction),
        (*given, carried_logits(predictions)),
        lambda: prepare(criterion, *given, reduction),
    )


def prepare(
    criterion: Criterion,
    labels: Any,
    predictions: Any,
    sample_weight: Any,
    mask: Tensor,
    reduction: str | None,
) -> tuple["LossOp", Tensors]:
    """Checks everything that can be checked before the op runs."""
    batch = criterion.arrange(arguments.array_or_tensor("labels", labels), predictions)
    inputs, batch.inputs = batch.inputs, {}
    first = inputs["predictions"]
    if sample_weight is not None:
        weights = arguments.as_type(
            backend.convert(sample_weight, first), arguments.sum_type(first)
        )
        inputs["weights"] = left_aligned("sample_weight", weights, batch.rows)
    if mask is not None:
        mask = arguments.as_type(backend.convert(mask, first), "bool")
        inputs.update(criterion.mask_inputs(mask, predictions, batch))

    op = LossOp(criterion, batch, reduction)
    if batch.rule:
        op.labels_are_valid = _check_on_host(batch.rule, inputs)
    inputs["labels"] = (batch.rule or backend).convert(inputs["labels"], first)
    if batch.rule and settings.current.check_labels and not op.labels_are_valid:
        rows = op.sort_rows(inputs)
        bad = rows.bad
        if batch.rule.per_feature:
            bad = bad[..., None] & batch.rule.invalid(*_widened(rows.labels))
        checked = backend.raise_on_bad_labels(rows.labels, bad, batch.rule.message())
        inputs["labels"] = batch.rule.convert(checked, first)
    return op, inputs


def left_aligned(
    name: str, tensor: Tensor, rows: Shape, owner: str = "the per-sample losses"
) -> Tensor:
    """Without trailing axes of size 1, the tensor must match the leading axes of the rows."""
    received = shape = backend.shape(tensor)
    while shape and (shape[-1] == 1 or (shape[-1] is None and len(shape) > len(rows))):
        if len(shape) == 1 and rows and rows[0] not in (1, None):
            break  # One weight for several samples is more likely a mistake than a scalar.
        tensor, shape = backend.squeeze(tensor, -1), shape[:-1]
    if not arguments.shapes_agree(shape, rows[: len(shape)]):
        raise ValueError(
            f"`{name}` must have the shape of {owner}, {tuple(rows)}, or of their leading axes. "
            f"Received: shape {received}."
        )
    return tensor


def _check_on_host(rule: LabelRule, inputs: Tensors) -> bool:
    """Raises on a bad label if that costs no wait. Returns whether all are known to be valid."""
    given = inputs["labels"]
    labels = given if isinstance(given, np.ndarray) else backend.to_host(given)
    if labels is None:
        return False
    whole = labels.dtype.kind in "biu"
    # NumPy would otherwise round the number of classes to the labels' type.
    labels = labels if whole else labels.astype(np.float64)
    with np.errstate(invalid="ignore"):
        bad = rule.invalid(labels, whole)
    if rule.ignores:
        bad = bad & ~rule.ignored(labels)
    if not bad.any():
        if isinstance(given, np.ndarray) and rule.small_integers:
            inputs["labels"] = np.asarray(labels, np.int32)  # Every backend holds these exactly.
        return True
    for name in ("mask", "weights"):
        if name in inputs:
            factor = backend.to_host(inputs[name], wait=True)
            if factor is None:
                return False
            bad = bad & (factor != 0).reshape(factor.shape + (1,) * (bad.ndim - factor.ndim))
    raise_first_bad_label(labels, bad, rule.message())
    return False


@dataclass
class Rows:
    """How each row takes part. Each tensor has the rows' shape; None means all or no rows."""

    labels: Tensor
    weights: Tensor
    counted: Tensor  # Neither masked nor ignored.
    live: Tensor  # Counted, with a weight other than 0.
    bad: Tensor  # Live, with an invalid label.
    valid: Tensor  # Has a valid label.


class LossOp:
    """One call of a loss, on either path."""

    def __init__(self, criterion: Criterion, batch: Batch, reduction: str | None) -> None:
        self.source = criterion.source
        self.criterion = criterion
        self.batch = batch
        self.reduced = reduction not in (None, "none")
        self.mean = self.reduced and reduction != "sum"
        self.weighted_mean = reduction == "mean_with_sample_weight"
        self.scale = 1 / backend.replicas() if self.mean else 1.0
        self.labels_are_valid = False

    def sort_rows(self, inputs: Tensors) -> Rows:
        sizes = ops.shape(inputs["predictions"])
        shape = [size for axis, size in enumerate(sizes) if axis not in self.batch.feature_axes]
        weights, counted = (spread(inputs.get(name), shape) for name in ("weights", "mask"))
        labels, rule = inputs["labels"], self.batch.rule
        valid: Tensor = None
        if rule:
            labels, whole = _widened(labels)
            if None in self.batch.rows:
                labels = backend.confirm_shape(
                    labels, [*shape, sizes[-1]] if rule.per_feature else shape
                )
            valid = ~rule.invalid(labels, whole)
            if rule.per_feature:
                valid = ops.all(valid, -1)
            if rule.ignores:
                counted = _both(counted, ~rule.ignored(labels))
        live = counted if weights is None else _both(counted, weights != 0)
        return Rows(labels, weights, counted, live, _both(live, ~valid) if rule else None, valid)

    def fallback(self, inputs: Tensors) -> Tensor:
        losses, count = self.losses_and_count(inputs)
        if not self.mean:
            return ops.sum(losses) if self.reduced else losses
        return ops.sum(losses) * self.mean_factor(count)

    def mean_factor(self, count: Tensor) -> Tensor:
        return select(count != 0, self.scale / select(count != 0, count, 1), 0)

    def losses_and_count(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        """The weighted per-sample losses in `keras.ops` and, for a mean, its denominator."""
        rows = self.sort_rows(inputs)
        cleaned = self.clean(inputs, rows)
        losses = self.criterion.per_sample(cleaned, self.batch)
        if rows.weights is not None:
            losses = losses * rows.weights
        if rows.live is not None:
            losses = select(rows.live, losses, 0)
        if rows.bad is not None and not self.labels_are_valid:
            losses = select(~rows.bad, losses, math.nan)
        return losses, self.denominator(cleaned, rows, losses) if self.mean else None

    def clean(self, inputs: Tensors, rows: Rows) -> Tensors:
        """The criterion's inputs, with zeros in the rows that must not reach the gradient."""
        dtype = arguments.sum_type(inputs["predictions"])
        rule, usable = self.batch.rule, self.criterion.rows_read(inputs, rows)
        if not self.labels_are_valid:
            usable = _both(usable, rows.valid)
        if usable is not None:
            for axis in self.batch.feature_axes:
                usable = ops.expand_dims(usable, axis)
        cleaned = {"usable": usable}
        for name, tensor in inputs.items():
            if name == "labels" and rule and rule.small_integers:
                valid = rows.valid[..., None] if rule.per_feature else rows.valid
                cleaned[name] = ops.cast(select(valid, rows.labels, 0), "int32")
            elif name == "labels" and rule:  # On torch, `select` would narrow 64 bits.
                cleaned[name] = rows.labels
            elif name == "class_weight" and None in backend.shape(inputs["predictions"]):
                classes = ops.shape(inputs["predictions"])[self.batch.feature_axes[0]]
                cleaned[name] = backend.confirm_shape(tensor, [classes])
            elif name in ("class_weight", "inner_mask"):
                cleaned[name] = tensor
            elif name not in ("weights", "mask"):
                if None in backend.shape(tensor):
                    tensor = backend.confirm_shape(tensor, ops.shape(inputs["predictions"]))
                tensor = arguments.as_type(tensor, dtype)
                cleaned[name] = tensor if usable is None else select(usable, tensor, 0)
        return cleaned

    def denominator(self, cleaned: Tensors, rows: Rows, losses: Tensor) -> Tensor:
        shares = ops.full_like(losses, 1)  # `ones_like` would count XLA's padding.
        if self.weighted_mean and rows.weights is not None:
            shares = rows.weights
        if self.weighted_mean and self.batch.rule and "class_weight" in cleaned:
            by_class = ops.take(cleaned["class_weight"], cleaned["labels"])
            shares = shares * select(rows.valid, by_class, 1)
        counted = rows.counted
        if self.criterion.has_shares:
            counted = _both(counted, self.criterion.shares(cleaned))
        count = ops.sum(shares if counted is None else select(counted, shares, 0))
        least = self.criterion.least_count
        return count if least is None else select(count > least, count, least)

    def counts_on_device(self, inputs: Tensors) -> bool:
        """Whether a mean's denominator depends on the data, or on sizes not yet known."""
        rule = self.batch.rule
        weighted = self.weighted_mean and ("weights" in inputs or "class_weight" in inputs)
        unknown = any(size is None for size in self.batch.rows)
        selective = self.criterion.has_shares or (rule is not None and rule.ignores)
        return weighted or unknown or selective or "mask" in inputs

    def launch(self, inputs: Tensors, outputs: list[str], ahead: bool = False) -> Tensors:
        static_mean = self.mean and "denominator" not in inputs and "count" not in outputs
        options = {
            **self.batch.options,
            "scale": self.scale,
            "divisor": math.prod(self.batch.rows) if static_mean else 1,  # type: ignore[arg-type]
            "count_weights": int(self.weighted_mean),
        }
        launch = backend.launch_ahead if ahead else backend.launch
        return launch(self.batch.kernel, inputs, outputs, options)

    def forward(self, inputs: Tensors, needed: Collection[str]) -> tuple[Tensor, Tensors]:
        saved = dict(inputs)
        if not self.reduced:
            return self.launch(saved, ["losses"])["losses"], saved
        if self.mean and self.counts_on_device(inputs):
            names = self.criterion.count_outputs
            counted = self.launch(saved, list(names))
            saved.update({name: counted[output] for output, name in names.items()})
        if "predictions" not in needed:
            return self.launch(saved, ["total"])["total"], saved
        # To foresee the upstream gradient takes a launch, which a small input does not repay.
        # But a float16 loss usually has a loss scale.
        first = inputs["predictions"]
        foresees = not backend.is_small(first) or backend.dtype(first) == "float16"
        results = self.launch(saved, ["total", *["expectation"] * foresees, "gradient"], ahead=True)
        if "expectation" in results:
            # It must stay with the buffer, where other saved tensors may be made anew.
            results[f"{REUSE}_expected"] = results.pop("expectation")
        return results.pop("total"), {**saved, **results}

    def backward(self, saved: Tensors, upstream: Tensor, needed: Collection[str]) -> Tensors:
        gradients = {}
        inputs = {**saved, "upstream": upstream}
        if outputs := {name: _GRADIENTS[name] for name in needed if name in _GRADIENTS}:
            results = self.launch(inputs, list(outputs.values()))
            gradients = {name: results[output] for name, output in outputs.items()}
        if "labels" in needed and self.criterion.has_labels_gradient:
            # A launch of its own, which a graph can drop: it asks for every gradient.
            inputs.pop(REUSE, None)
            gradients["labels"] = self.launch(inputs, ["labels_gradient"])["labels_gradient"]
        rest = [name for name in needed if name not in gradients]
        return {**gradients, **self.rare_gradients(saved, upstream, rest)}

    def rare_gradients(self, saved: Tensors, upstream: Tensor, needed: Collection[str]) -> Tensors:
        """Those of learned sample weights and soft targets, for which there is no kernel."""
        rare = [n for n in needed if n == "weights" or (n == "labels" and not self.batch.rule)]
        if not rare:
            return {}
        of_kernels = (REUSE, *self.criterion.count_outputs.values())
        inputs = {name: x for name, x in saved.items() if not name.startswith(of_kernels)}
        return backend.gradients(self.fallback, inputs, upstream, rare)


def _widened(labels: Tensor) -> tuple[Tensor, bool]:
    """Labels in a type that also holds any class count, and whether that is an integer type."""
    dtype = backend.dtype(labels)
    if dtype in arguments.FLOATS:
        return arguments.as_type(labels, arguments.sum_type(labels)), False
    return (labels if dtype == "int32" else backend.cast(labels, "int64")), True


def spread(tensor: Tensor, shape: list[Any]) -> Tensor:
    """Repeats a tensor over the leading axes to the whole shape."""
    if tensor is None:
        return None
    rank = len(tensor.shape)
    if None in backend.shape(tensor):
        tensor = backend.confirm_shape(tensor, shape[:rank])
    leading = backend.reshape(tensor, [*shape[:rank], *[1] * (len(shape) - rank)])
    return leading if rank == len(shape) else ops.broadcast_to(leading, shape)


def _both(first: Tensor, second: Tensor) -> Tensor:
    if first is None or second is None:
        return second if first is None else first
    return first & second
