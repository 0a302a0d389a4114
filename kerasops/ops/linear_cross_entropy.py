"""A linear layer and softmax cross-entropy in one op, which never holds all the logits."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import keras
from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import REUSE, Tensor, Tensors
from kerasops.backends.primitives import primitives
from kerasops.ops import head_sweep
from kerasops.ops.common import arguments, dispatch
from kerasops.ops.common.chunks import chunk_count
from kerasops.ops.common.labels import ClassIds, fitted
from kerasops.ops.common.layout import select
from kerasops.ops.common.loss import REDUCTIONS, Batch, Criterion, LossOp, prepare
from kerasops.ops.common.symbolic import symbolic
from kerasops.ops.cross_entropy import CrossEntropy
from kerasops.ops.head_sweep import Sweep
from kerasops.ops.token_scores import SCORES, flaws, labels_and_weights

_SOURCE = "linear_cross_entropy"
_SHARED: tuple[str, ...] = ("kernel", "bias", "class_weight")  # The inputs that have no rows.
_VARIED = ("hidden", "kernel", "bias")  # Those whose gradients take a matmul or a sum.
_CHUNK_BYTES = 1 << 30
# The fallback makes several float32 copies of its chunk, so that is small, yet not so small that
# reading the kernel outweighs multiplying by it.
_FALLBACK_CHUNK_LOGITS = 1 << 22
_FALLBACK_LEAST_ROWS = 128
_LOGITS_WORTH_A_WAIT = 1 << 26  # Fewer take less time than finding the live rows does.
_FAST_CLASSES = 8  # Other widths slow the matmuls several times, so they are padded to:
_PADDED_CLASSES = 64
# A bfloat16 kernel's gradient is summed in its own type over at most this many chunks, since a
# float32 sum takes twice the memory. Beyond, its error would grow with the chunks.
_NARROW_SUM_CHUNKS = 2
# In float16 the largest gradient of a logit is scaled to this, which keeps the smallest from
# underflowing and leaves room for the z-loss.
_FLOAT16_PEAK = 256.0


def _output_spec(labels: Any, hidden: Any, *args: Any, **kwargs: Any) -> keras.KerasTensor:
    # After `hidden` come `kernel`, `bias`, `sample_weight` and `reduction`.
    reduction = args[3] if len(args) > 3 else kwargs.get("reduction", "sum_over_batch_size")
    dtype = "float64" if keras.backend.standardize_dtype(hidden.dtype) == "float64" else "float32"
    return keras.KerasTensor(hidden.shape[:-1] if reduction in (None, "none") else (), dtype)


@symbolic(_output_spec)
def linear_cross_entropy(
    labels: Any,
    hidden: Any,
    kernel: Any,
    bias: Any = None,
    sample_weight: Any = None,
    reduction: str | None = "sum_over_batch_size",
    transpose_kernel: bool = False,
    label_smoothing: float = 0.0,
    ignore_class: int | None = None,
    class_weight: Any = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    mask: Any = None,
    chunk_size: int | None = None,
) -> Tensor:
    """`SoftmaxCrossEntropy` of `hidden @ kernel + bias`, without holding all the logits.

    The matmuls run in the type of `hidden`, as under mixed precision, and each gradient has the
    type of its input. Rows that are ignored, masked or of weight 0 cost next to nothing.
    `kerasops.losses.SoftmaxCrossEntropy` describes the options that are not listed here.

    Args:
        labels: Class ids with the shape of `hidden` less its last axis.
        hidden: The states before the last layer, of shape `(..., width)`.
        kernel: Of shape `(width, classes)`.
        bias: Of shape `(classes,)`, or None.
        sample_weight: Of the labels' shape, or that of their leading axes.
        reduction: As in Keras's losses.
        transpose_kernel: Says that `kernel` is `(classes, width)`, as an embedding is.
        mask: False for rows that count neither in the loss nor in a mean's denominator.
        chunk_size: The most rows whose logits exist at once. By default those fill 1 GiB on the
            kernels, and much less in the fallback.

    Returns:
        The loss in float32 (float64 for float64 states): a scalar, or unreduced one per label.

    Example:

    >>> hidden, kernel = np.ones((2, 3), "float32"), np.zeros((3, 4), "float32")
    >>> round(float(kerasops.ops.linear_cross_entropy([0, 2], hidden, kernel)), 3)
    1.386
    """
    criterion = CrossEntropy(label_smoothing, ignore_class, class_weight, softcap, z_loss, -1)
    head = HeadLoss(criterion, reduction, transpose_kernel, chunk_size)
    return head(labels, hidden, kernel, bias, sample_weight, mask)["value"]


class HeadLoss:
    """The op with its options, which are checked once."""

    def __init__(
        self,
        criterion: CrossEntropy,
        reduction: str | None,
        transpose_kernel: bool,
        chunk_size: int | None,
    ) -> None:
        if reduction not in REDUCTIONS:
            raise ValueError(f"`reduction` must be one of {REDUCTIONS}. Received: {reduction!r}.")
        self.criterion = criterion
        self.reduction = reduction
        self.transpose_kernel = bool(transpose_kernel)
        self.chunk_size = (
            None if chunk_size is None else arguments.integer("chunk_size", chunk_size, 1)
        )

    @backend.entry_point
    def __call__(
        self,
        labels: Any,
        hidden: Any,
        kernel: Any,
        bias: Any,
        sample_weight: Any,
        mask: Any,
        scored: bool = False,
    ) -> Tensors:
        """The loss as `value`. If `scored`, also what `token_scores.of_logits` gives."""
        if kernel is None or isinstance(kernel, keras.Layer):
            raise TypeError(
                "`kernel` must be a matrix of weights, such as `dense.kernel`, or "
                f"`embedding.embeddings` with `transpose_kernel=True`. Received: {kernel!r}."
            )
        hidden = arguments.float_tensor(hidden)
        layer = {"kernel": arguments.float_tensor(kernel, hidden)}
        if bias is not None:
            layer["bias"] = arguments.float_tensor(bias, hidden)
        classes, width = _sizes(hidden, layer, self.transpose_kernel)
        if bias is not None:
            layer["bias"] = backend.reshape(layer["bias"], [classes])  # A trace may not know it.
        rules = _OnHiddenStates(self.criterion, classes)
        op, inputs = prepare(rules, labels, hidden, sample_weight, mask, self.reduction)
        with arguments.keeping(backend.dtype(hidden)):
            evaluate = functools.partial(self._evaluate, op, classes, width, scored)
            return backend.enclose(evaluate, {**inputs, **layer})

    def _evaluate(
        self, op: LossOp, classes: int, width: int, scored: bool, inputs: Tensors
    ) -> Tensors:
        hidden, rows = inputs["predictions"], op.sort_rows(inputs)
        labels, weights = labels_and_weights(rows, hidden)
        live = rows.valid if rows.live is None else rows.valid & rows.live
        shared = {name: inputs[name] for name in _SHARED if name in inputs}
        factors = weights
        if op.mean:
            count = op.denominator({**shared, "labels": labels}, rows, weights)
            factors = weights * op.mean_factor(count)

        by_row = {"labels": labels, "live": live, **({"factors": factors} if op.reduced else {})}
        flat = {name: backend.reshape(x, [-1]) for name, x in by_row.items()}
        flat["hidden"] = backend.reshape(hidden, [ops.shape(flat["live"])[0], width])
        sweep = self._sweep(flat["hidden"], classes, rows.live is not None, scored)
        extras = SCORES if scored else ()
        value, *scores = backend.attach(_HeadOp(sweep, op.reduced), {**flat, **shared}, extras)

        shape = ops.shape(labels)
        results = {n: backend.reshape(x, shape) for n, x in zip(extras, scores, strict=True)}
        value = value if op.reduced else backend.reshape(value, shape) * weights
        if not op.labels_are_valid:
            # Added, so that the other rows keep their gradients.
            flaw = flaws(rows, weights)
            value = value + (ops.sum(flaw) if op.reduced else flaw)
            results = {name: scores + flaw for name, scores in results.items()}
        return {**results, "value": value, "labels": labels, "weights": weights}

    def _sweep(self, hidden: Tensor, classes: int, excludes: bool, scored: bool) -> Sweep:
        on_kernels = dispatch.use_kernels(_SOURCE, hidden)
        narrow = on_kernels and backend.dtype(hidden) != "float32"
        most = max(_CHUNK_BYTES // (_padded(classes, on_kernels) * (2 if narrow else 4)), 1)
        if not on_kernels:
            most = min(most, max(_FALLBACK_CHUNK_LOGITS // classes, _FALLBACK_LEAST_ROWS))
        chunk_rows = self.chunk_size or most
        count = backend.shape(hidden)[0]
        large = count is None or count > chunk_rows or count * classes >= _LOGITS_WORTH_A_WAIT
        criterion = self.criterion
        return Sweep(
            classes,
            self.transpose_kernel,
            criterion.label_smoothing,
            criterion.softcap,
            criterion.z_loss,
            chunk_rows,
            excludes,
            excludes and large,
            on_kernels,
            scored,
        )


def _sizes(hidden: Tensor, layer: Tensors, transpose_kernel: bool) -> tuple[int, int]:
    """The number of classes and the width, once all shapes are found to agree."""
    states, shape = backend.shape(hidden), backend.shape(layer["kernel"])
    expected = "(classes, width)" if transpose_kernel else "(width, classes)"
    if len(shape) != 2 or any(size is None or size == 0 for size in shape):
        raise ValueError(
            f"`kernel` must be a matrix {expected} of known sizes, both above 0. "
            f"Received: shape {shape}."
        )
    classes, width = shape if transpose_kernel else shape[::-1]
    if not arguments.shapes_agree(states[-1:], [width]):
        turned = len(states) > 0 and states[-1] == classes
        remedy = f" Pass `transpose_kernel={not transpose_kernel}`." if turned else ""
        raise ValueError(
            f"`hidden` must have shape (..., width) and `kernel` shape {expected}. "
            f"Received: shapes {states} and {shape}.{remedy}"
        )
    if "bias" in layer and not arguments.shapes_agree(backend.shape(layer["bias"]), [classes]):
        raise ValueError(
            f"`bias` must have one entry for each of the {classes} classes. "
            f"Received: shape {backend.shape(layer['bias'])}."
        )
    return classes, width


def _padded(classes: int, on_kernels: bool) -> int:
    return classes + (-classes % _PADDED_CLASSES if on_kernels and classes % _FAST_CLASSES else 0)


class _OnHiddenStates(Criterion):
    """Applies the rules that all losses share, with the hidden states in place of the logits."""

    source = _SOURCE

    def __init__(self, criterion: CrossEntropy, classes: int) -> None:
        self.criterion, self.classes = criterion, classes

    def arrange(self, labels: Any, predictions: Any) -> Batch:
        rows = backend.shape(predictions)[:-1]
        if self.classes > 1 and arguments.shape_of(labels)[len(rows) :] == (self.classes,):
            raise ValueError(
                f"The fused head takes class ids, of shape {rows}. Received: `labels` of shape "
                f"{arguments.shape_of(labels)}. Take the `argmax` of one-hot labels; for soft "
                "targets, use `SoftmaxCrossEntropy` on the logits."
            )
        labels = fitted("labels", labels, rows, "one class id for each hidden state")
        inputs = {"predictions": predictions, "labels": labels}
        if self.criterion.class_weight:
            inputs["class_weight"] = self.criterion.class_weight.tensor(self.classes, predictions)
        rule = ClassIds(self.classes, self.criterion.ignore_class)
        return Batch(self.source, inputs, {}, rows, (len(rows),), rule)


class _HeadOp:
    """The rows' losses or, if `reduced`, their sum with the weights `factors`.

    A sum knows each row's weight beforehand, so its forward pass takes the gradients too, and the
    backward pass only scales them.
    """

    def __init__(self, sweep: Sweep, reduced: bool) -> None:
        self.sweep, self.reduced = sweep, reduced

    def forward(self, inputs: Tensors, needed: Collection[str]) -> tuple[Tensor, Tensors]:
        results = self.run(
            self.sweep, inputs, inputs.get("factors"), needed if self.reduced else ()
        )
        losses = results["losses"] if self.reduced else results.pop("losses")
        ahead = {REUSE + name: results.pop(name) for name in _VARIED if name in results}
        value = ops.sum(inputs["factors"] * losses) if self.reduced else losses
        return value, {**inputs, **results, **ahead}

    def backward(self, saved: Tensors, upstream: Tensor, needed: Collection[str]) -> Tensors:
        slopes, factor = (saved["factors"], upstream) if self.reduced else (upstream, None)
        names = [name for name in _VARIED if name in needed]
        ahead = {name: saved[REUSE + name] for name in names if REUSE + name in saved}
        gradients = self.finish(ahead, saved, factor, saved.get("unit"))
        if missing := [name for name in names if name not in ahead]:
            results = self.run(self.sweep._replace(scored=False), saved, slopes, missing)
            late = {name: results[name] for name in missing}
            gradients.update(self.finish(late, saved, factor, results.get("unit")))
        if "factors" in needed:
            gradients["factors"] = upstream * saved["losses"]
        return gradients

    def run(
        self, sweep: Sweep, inputs: Tensors, slopes: Tensor, needed: Collection[str]
    ) -> Tensors:
        """The sweep's results. The gradients are padded, and in units of `unit` if there is one."""
        hidden, results = inputs["hidden"], {}
        dtype, columns = backend.dtype(hidden), _padded(sweep.classes, sweep.on_kernels)
        given = {name: inputs[name] for name in (*head_sweep.BY_ROW, *_SHARED) if name in inputs}
        shape = (hidden.shape[1], columns)[:: -1 if sweep.transpose_kernel else 1]
        given["kernel"] = self.refit(inputs["kernel"], shape, dtype)
        if "bias" in inputs:
            given["bias"] = self.refit(inputs["bias"], [columns], dtype)
        types = tuple([pair for pair in self.gradient_types(inputs).items() if pair[0] in needed])
        if types:
            given["slopes"] = slopes
            if dtype == "float16":
                live = select(inputs["live"], ops.abs(slopes), 0)
                unit = ops.max(primitives.pad(live, [1]))  # The batch may be empty.
                if "class_weight" in inputs:
                    unit = unit * ops.max(inputs["class_weight"])
                results["unit"] = select(unit != 0, unit, 1) / _FLOAT16_PEAK
                given["slopes"] = slopes / results["unit"]
        return {**results, **head_sweep.run(sweep._replace(gradients=types), given)}

    def gradient_types(self, inputs: Tensors) -> dict[str, str]:
        hidden, sweep = inputs["hidden"], self.sweep
        dtype, wide = backend.dtype(hidden), arguments.sum_type(hidden)
        count = backend.shape(hidden)[0]
        # A trace that skips rows ends in many small chunks.
        few = count is not None and not (sweep.skips and primitives.is_tracing())
        few = few and chunk_count(count, sweep.chunk_rows) <= _NARROW_SUM_CHUNKS
        narrow = dtype == backend.dtype(inputs["kernel"]) == "bfloat16" and few
        return {
            "hidden": wide if dtype == "float16" else dtype,
            "kernel": dtype if narrow else wide,
            "bias": wide,
        }

    def finish(self, raw: Tensors, inputs: Tensors, factor: Tensor, unit: Tensor) -> Tensors:
        """The gradients times `factor` and `unit`, in their inputs' shapes and types."""
        if unit is not None:
            factor = unit if factor is None else unit * factor
        likes = {name: (ops.shape(inputs[name]), backend.dtype(inputs[name])) for name in raw}
        return {name: self.refit(raw[name], *like, factor) for name, like in likes.items()}

    def refit(
        self,
        tensor: Tensor,
        shape: Sequence[Any],
        dtype: str,
        factor: Tensor = None,
    ) -> Tensor:
        """`tensor * factor` in `dtype`, trimmed to `shape` or padded to it with zeros.

        With a factor it may overwrite the tensor.
        """
        old_type = backend.dtype(tensor)
        extra = [
            0 if old is None or backend.is_dense_tensor(new) else new - old
            for old, new in zip(backend.shape(tensor), shape, strict=True)
        ]
        if factor is None and not any(extra) and old_type == dtype:
            return tensor
        narrow_matrix = len(extra) == 2 and "float64" not in (old_type, dtype)
        if self.sweep.on_kernels and narrow_matrix and not backend.fuses():
            if factor is not None and old_type == dtype and not extra[1]:
                tensor = blank = tensor[: shape[0]]
            else:
                blank = primitives.blank(shape, dtype, tensor)
            inputs = {
                "values": tensor,
                "blank": blank,
                **({} if factor is None else {"factor": factor}),
            }
            return backend.launch("refit", inputs, ["result"], {})["result"]
        if min(extra) < 0:
            tensor = tensor[tuple([slice(count or None) for count in extra])]
        if factor is not None:
            tensor = arguments.as_type(tensor, backend.dtype(factor)) * factor
        tensor = arguments.as_type(tensor, dtype)
        return primitives.pad(tensor, extra) if max(extra) > 0 else tensor
