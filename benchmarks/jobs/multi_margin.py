from typing import Any

from keras import ops

import kerasops
from benchmarks.jobs import Input, Job, class_ids, sized


def with_keras(scores: Any, labels: Any, axis: int = -1, p: int = 1) -> Any:
    scores = ops.cast(scores, "float32")
    picked = ops.take_along_axis(scores, ops.expand_dims(labels, axis), axis)
    hinges = ops.relu(1 - picked + scores)
    # The label's own hinge is always 1.
    return ops.mean(hinges if p == 1 else hinges * hinges) - 1 / scores.shape[axis]


def job(
    shape: tuple[int, ...], dtype: str, target: float | None, axis: int = -1, **options: Any
) -> Job:
    rows = tuple(size for index, size in enumerate(shape) if index != axis % len(shape))
    inputs = {"scores": Input(shape, dtype), "labels": class_ids(rows, shape[axis])}
    ours = kerasops.losses.MultiMargin(axis=axis, **options)
    p = options.get("p", 1)

    def with_torch(scores: Any, labels: Any) -> Any:
        import torch

        return torch.nn.functional.multi_margin_loss(scores, labels, p)

    peers = {"torch:F.multi_margin_loss": with_torch} if len(shape) == 2 else {}
    return Job(
        " ".join(["multi-margin", dtype, sized(shape, axis), *options]),
        inputs,
        ("scores",),
        2 * inputs["scores"].bytes + inputs["labels"].bytes,
        target,
        lambda scores, labels: ours(labels, scores),
        {**peers, "keras.ops": lambda scores, labels: with_keras(scores, labels, axis, p)},
    )


JOBS = [
    job((16384, 32000), "float32", 1.10),
    job((4194304, 10), "float32", 1.30),
    job((256, 1000), "float32", None),
]

MORE_JOBS = [
    job((16384, 32000), "bfloat16", 1.5, p=2),
    job((131072, 1001), "float32", 1.5),
    job((2097152, 100), "bfloat16", 1.5),
    job((33554432, 2), "float32", 1.5),
    job((64, 1000003), "float32", 1.65),
    job((16, 21, 512, 512), "float32", 1.5, axis=1),
]
