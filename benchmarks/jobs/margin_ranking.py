from typing import Any

from keras import ops

import kerasops
from benchmarks.jobs import Input, Job


def signs(pairs: int) -> Input:
    return Input((pairs,), "float32", lambda u: ops.where(u < 0.5, -1.0, 1.0))


def with_torch(x1: Any, x2: Any, labels: Any, reduction: str = "none") -> Any:
    import torch

    return torch.nn.functional.margin_ranking_loss(x1, x2, labels, 1.0, reduction=reduction)


def with_keras(x1: Any, x2: Any, labels: Any) -> Any:
    return ops.relu(1 - labels * ops.cast(x1 - x2, "float32"))


def job(pairs: int, dtype: str, target: float | None) -> Job:
    inputs = {"scores": Input((pairs, 2), dtype), "labels": signs(pairs)}
    ours = kerasops.losses.MarginRanking()
    return Job(
        f"margin-ranking {dtype} {pairs}",
        inputs,
        ("scores",),
        2 * inputs["scores"].bytes + inputs["labels"].bytes,
        target,
        lambda scores, labels: ours(labels, scores),
        {
            "torch:F.margin_ranking": lambda scores, labels: with_torch(
                *scores.unbind(-1), labels, "mean"
            ),
            "keras.ops": lambda scores, labels: ops.mean(
                with_keras(*ops.unstack(scores, axis=-1), labels)
            ),
        },
    )


def function_job(pairs: int, target: float | None) -> Job:
    scores = Input((pairs,))
    return Job(
        f"margin-ranking float32 {pairs} unreduced",
        {"x1": scores, "x2": scores, "labels": signs(pairs)},
        ("x1", "x2"),
        7 * scores.bytes,  # With the losses and their upstream gradients.
        target,
        lambda x1, x2, labels: kerasops.ops.margin_ranking(labels, x1, x2),
        {"torch:F.margin_ranking": with_torch, "keras.ops": with_keras},
        upstream=scores,
    )


JOBS = [job(2**26, "float32", 1.10), job(4096, "float32", None)]

MORE_JOBS = [job(2**26 + 1, "bfloat16", 1.5), function_job(2**26, 1.65), function_job(4096, None)]
