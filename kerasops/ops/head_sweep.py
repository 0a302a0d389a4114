"""The fused head's work: a pass over the rows that holds one chunk of logits at a time.

Each chunk takes one matmul for its logits, one pass that turns them into losses and their own
gradient, and one matmul each for the gradients of the hidden states and of the kernel.
"""

import functools
from typing import NamedTuple

from kerasops.backends import backend
from kerasops.backends.base import REUSE, Tensor, Tensors
from kerasops.backends.primitives import primitives
from kerasops.backends.primitives.base import Output, RowProgram
from kerasops.ops.common import arguments
from kerasops.ops.common.chunks import Chunks
from kerasops.ops.common.labels import ClassIds
from kerasops.ops.common.layout import select
from kerasops.ops.common.loss import Batch
from kerasops.ops.cross_entropy import CrossEntropy
from kerasops.ops.token_scores import SCORES, score

# `slopes` are the derivatives by each row's loss. Rows that are not `live` give zeros.
BY_ROW = ("hidden", "labels", "live", "slopes")


class Sweep(NamedTuple):
    classes: int  # The kernel and the bias may have zeros beyond these.
    transpose_kernel: bool
    label_smoothing: float
    softcap: float | None
    z_loss: float
    chunk_rows: int
    excludes: bool  # Whether rows that are not live may hold NaN.
    skips: bool  # Whether to spare the work on them.
    on_kernels: bool
    scored: bool
    gradients: tuple[tuple[str, str], ...] = ()  # The inputs that get one, and its type.


def run(sweep: Sweep, inputs: Tensors) -> Tensors:
    """Each row's unweighted `losses`, its scores and the gradients, as far as they are wanted."""
    outputs = _outputs(sweep, inputs["hidden"])
    return primitives.run(RowProgram(_program, sweep, BY_ROW, outputs), inputs)


def _outputs(sweep: Sweep, hidden: Tensor) -> tuple[Output, ...]:
    names = ("losses", *SCORES) if sweep.scored else ("losses",)
    return (
        *[Output(name, "labels", arguments.sum_type(hidden)) for name in names],
        *[Output(name, name, dtype) for name, dtype in sweep.gradients],
    )


def _program(sweep: Sweep, inputs: Tensors) -> Tensors:
    rows = {name: inputs[name] for name in BY_ROW if name in inputs}
    outputs = _outputs(sweep, inputs["hidden"])
    chunks = Chunks(
        functools.partial(_step, sweep, inputs),
        {name: (rows[like].shape[1:], dtype) for name, like, dtype in outputs if like in rows},
        {name: (inputs[like].shape, dtype) for name, like, dtype in outputs if like not in rows},
        sweep.chunk_rows,
    )
    with arguments.keeping(backend.dtype(inputs["hidden"])):
        return chunks.over_live(rows, sweep.skips) if sweep.excludes else chunks.over_all(rows)


def _step(sweep: Sweep, shared: Tensors, rows: Tensors, sums: Tensors) -> Tensors:
    hidden, kernel, flip = rows["hidden"], shared["kernel"], primitives.transposed
    to_logits, from_logits = (kernel, flip(kernel))[:: -1 if sweep.transpose_kernel else 1]
    inputs = {name: x for name, x in rows.items() if name != "hidden"}
    inputs["logits"] = primitives.affine(hidden, to_logits, shared.get("bias"))
    if "class_weight" in shared:
        inputs["class_weight"] = shared["class_weight"]
    fallback = functools.partial(_rows_in_keras, sweep)
    if sweep.on_kernels:
        results = primitives.on_cuda(inputs, functools.partial(_rows_in_kernel, sweep), fallback)
    else:
        results = fallback(inputs)

    gradient, types = results.pop("gradient", None), dict(sweep.gradients)
    if dtype := types.get("hidden"):
        results["hidden"] = primitives.matmul(gradient, from_logits, dtype)
    if dtype := types.get("kernel"):
        left, right = (gradient, hidden) if sweep.transpose_kernel else (hidden, gradient)
        results["kernel"] = primitives.matmul(flip(left), right, dtype, sums.get("kernel"))
    if dtype := types.get("bias"):
        results["bias"] = sums.get("bias", 0) + primitives.column_sums(gradient, dtype)
    return results


def _criterion(sweep: Sweep) -> CrossEntropy:
    return CrossEntropy(sweep.label_smoothing, None, None, sweep.softcap, sweep.z_loss, -1)


def _rows_in_keras(sweep: Sweep, inputs: Tensors) -> Tensors:
    labels, live, logits = inputs["labels"], inputs["live"], inputs["logits"]
    criterion, dtype = _criterion(sweep), arguments.sum_type(logits)
    batch = Batch(criterion.source, {}, {}, (None,), (1,), ClassIds(sweep.classes, None))

    def real(logits: Tensor) -> Tensor:
        padded = logits.shape[1] != sweep.classes
        return arguments.as_type(logits[:, : sweep.classes] if padded else logits, dtype)

    def losses(logits: Tensor) -> Tensor:
        return select(live, criterion.per_sample({**inputs, "predictions": real(logits)}, batch), 0)

    results = score(labels, real(logits), sweep.softcap) if sweep.scored else {}
    if "slopes" not in inputs:
        return {**results, "losses": losses(logits)}
    values, gradient = primitives.value_and_gradient(losses, logits, inputs["slopes"])
    return {**results, "losses": values, "gradient": select(live[:, None], gradient, 0)}


def _rows_in_kernel(sweep: Sweep, inputs: Tensors) -> Tensors:
    training = "slopes" in inputs
    names = {"live": "mask", "slopes": "upstream", "logits": REUSE if training else "logits"}
    options = {
        **_criterion(sweep).kernel_options(),
        **dict.fromkeys(("count_weights", "axis", "has_ignore_class", "ignore_class"), 0),
        "scale": 1.0,
        "divisor": 1,
        "classes": sweep.classes,
    }
    outputs = ["losses", *(["gradient"] if training else []), *(SCORES if sweep.scored else [])]
    renamed = {names.get(name, name): x for name, x in inputs.items()}
    return backend.launch("head_rows", renamed, outputs, options)
