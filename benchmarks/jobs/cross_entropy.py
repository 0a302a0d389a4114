from typing import Any

import keras

import kerasops
from benchmarks.jobs import Input, Job, class_ids, sized


def job(
    shape: tuple[int, ...], dtype: str, target: float | None, axis: int = -1, **options: Any
) -> Job:
    rows = tuple(size for index, size in enumerate(shape) if index != axis % len(shape))
    inputs = {"logits": Input(shape, dtype), "labels": class_ids(rows, shape[axis])}
    ours = kerasops.losses.SoftmaxCrossEntropy(axis=axis, **options)
    ignore_class = options.get("ignore_class")
    stock = keras.losses.SparseCategoricalCrossentropy(True, ignore_class, axis=axis)

    def with_torch(logits: Any, labels: Any) -> Any:
        import torch

        return torch.nn.functional.cross_entropy(
            logits,
            labels,
            ignore_index=-100 if ignore_class is None else ignore_class,
            label_smoothing=options.get("label_smoothing", 0.0),
        )

    peers = {"torch:F.cross_entropy": with_torch}
    if "label_smoothing" in options:  # Keras smooths only one-hot labels, which XLA never builds.
        smooth = keras.losses.CategoricalCrossentropy(True, options["label_smoothing"], axis)
        peers["jax:Keras"] = lambda logits, labels: smooth(
            keras.ops.one_hot(labels, shape[axis], axis), logits
        )
    elif axis == -1 or ignore_class is None:  # Keras ignores a class only on the last axis.
        peers["Keras"] = lambda logits, labels: stock(labels, logits)
    upstream = None if ours.reduction else Input(rows)
    return Job(
        " ".join(["cross-entropy", dtype, sized(shape, axis), *options]),
        inputs,
        ("logits",),
        2 * inputs["logits"].bytes
        + inputs["labels"].bytes
        + (2 * upstream.bytes if upstream else 0),
        target,
        lambda logits, labels: ours(labels, logits),
        peers if options.keys() <= {"ignore_class", "label_smoothing"} else {},
        upstream=upstream,
    )


def weighted_job(shape: tuple[int, ...], dtype: str, target: float, soft: bool) -> Job:
    """With sample weights, and if `soft` with probabilities for labels."""
    *rows, classes = shape
    soft_labels = Input(shape, dtype, lambda u: u * (2 / classes))
    inputs = {
        "logits": Input(shape, dtype),
        "labels": soft_labels if soft else class_ids(tuple(rows), classes),
        "weights": Input(tuple(rows), draw=lambda u: u + 0.5),
    }
    ours = kerasops.losses.SoftmaxCrossEntropy()
    kind = (
        keras.losses.CategoricalCrossentropy if soft else keras.losses.SparseCategoricalCrossentropy
    )
    stock = kind(from_logits=True)

    def with_torch(logits: Any, labels: Any, weights: Any) -> Any:
        import torch

        return (
            torch.nn.functional.cross_entropy(logits, labels, reduction="none") * weights
        ).mean()

    return Job(
        f"cross-entropy {dtype} {sized(shape)} weights{' probabilities' * soft}",
        inputs,
        ("logits",),
        inputs["logits"].bytes + sum(x.bytes for x in inputs.values()),
        target,
        lambda logits, labels, weights: ours(labels, logits, weights),
        {
            "torch:F.cross_entropy": with_torch,
            "Keras": lambda logits, labels, weights: stock(labels, logits, weights),
        },
    )


JOBS = [
    job((16384, 32000), "bfloat16", 1.10),
    job((8192, 128256), "bfloat16", 1.10),
    job((8192, 50257), "float32", 1.10),
    job((4194304, 21), "float32", 1.30),
    job((256, 1000), "float32", None),
    job((256, 1000), "float32", None, ignore_class=0),
]

MORE_JOBS = [
    job((16384, 32000), "bfloat16", 1.21, ignore_class=0, label_smoothing=0.1),
    job((16384, 32000), "float16", 1.65),
    job((16384, 50257), "bfloat16", 1.5),
    job((128, 1000003), "bfloat16", 1.65),
    job((131072, 1000), "bfloat16", 1.5),
    job((131072, 1001), "float32", 1.5),
    job((2097152, 100), "bfloat16", 1.5),
    job((2097152, 64), "float32", 1.5),
    job((33554432, 2), "float32", 1.5),
    job((16, 21, 512, 512), "float32", 1.5, axis=1),
    job((16, 150, 256, 256), "bfloat16", 1.5, axis=1),
    job((200, 1000, 1001), "bfloat16", 1.5, axis=1),
    job((6, 27000001), "bfloat16", 1.65),
    job((8192, 32000), "bfloat16", 1.21, softcap=30.0),
    job((8192, 32000), "bfloat16", 1.21, label_smoothing=0.1, class_weight=[1.5] * 32000),
    job((8388608, 21), "bfloat16", 1.65, reduction=None),
    weighted_job((16777216, 21), "bfloat16", 1.5, soft=False).for_inference(),
    *[job((8192, 32000), "bfloat16", 1.5).on_view(view) for view in ("strided", "sliced")],
]
