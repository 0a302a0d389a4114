import numpy as np

from kerasops.ops.cross_entropy import CrossEntropy
from kerasops.ops.linear_cross_entropy import HeadLoss
from tests.cases import Case, cross_entropy
from tests.harness import ON_KERNELS, TYPES

WIDTH = 32


def oracle(hidden, kernel, labels, bias=0.0, **options):
    value, to_logits = cross_entropy.oracle(hidden @ kernel + bias, labels, **options)

    def gradients(upstream):
        slope = to_logits(upstream)["predictions"]
        found = {"hidden": slope @ kernel.T, "kernel": hidden.T @ slope, "bias": slope.sum(0)}
        return {name: x for name, x in found.items() if name != "bias" or np.ndim(bias)}

    return value, gradients


def case(
    rows,
    classes,
    dtype="bfloat16",
    upstream=1.0,
    reduction="mean",
    chunk_size=None,
    scored=False,
    label_smoothing=0.0,
    ignore_class=None,
    softcap=None,
):
    """`scored` takes the kernels that also serve metrics."""

    def inputs(rng):
        # Small whole numbers and quarters, so that every type holds the logits exactly.
        made = {
            "hidden": rng.integers(-1, 2, (rows, WIDTH)),
            "kernel": rng.integers(-4, 5, (WIDTH, classes)) / 4,
            **({"bias": rng.integers(-4, 5, classes) / 4} if classes % 2 else {}),
        }
        labels = rng.integers(0, classes, rows, "int32")
        labels[:3] = classes - 1, 0, 0 if ignore_class is None else ignore_class
        return {**{name: x.astype(TYPES[dtype]) for name, x in made.items()}, "labels": labels}

    options = {"label_smoothing": label_smoothing, "ignore_class": ignore_class, "softcap": softcap}
    criterion = CrossEntropy(**options, class_weight=None, z_loss=0.0, axis=-1)
    head = HeadLoss(criterion, reduction, False, chunk_size)

    def call(hidden, kernel, labels, bias=None):
        return head(labels, hidden, kernel, bias, None, None, scored)["value"]

    described = {**options, "chunk_size": chunk_size, "scored": scored}
    parts = [f"{name}={value}" for name, value in described.items() if value]
    return Case(
        "-".join([f"{rows}x{classes}", dtype, f"reduction={reduction}", *parts]),
        inputs,
        call,
        lambda **arrays: oracle(**arrays, **options, reduction=reduction),
        upstream,
        kernels_only=classes > 21,
        gradient_from_output=True,
        result_type="float32",
        # A GPU may round the operands of a float32 matmul to 10 bits.
        absolute_error=1e-3 if ON_KERNELS and dtype == "float32" else 0.0,
    )


# The regimes of common/rows.cuh, then the head's own: a block, clusters, and too long for those.
CLASSES = [21, 1000, 8192, 50257, 140_001, 600_000]

CASES = [
    case(7, 13, "float32", ignore_class=-1, chunk_size=4),
    *[case(5, classes, upstream=3.0) for classes in CLASSES],
    *[case(6, n, "float16", 1024.0, scored=True, ignore_class=-1) for n in CLASSES[:5]],
    *[case(5, n, reduction=None, softcap=4.0, chunk_size=2) for n in CLASSES[::3]],
    *[case(5, n, "float32", scored=True, label_smoothing=0.1) for n in CLASSES[1::2]],
]
