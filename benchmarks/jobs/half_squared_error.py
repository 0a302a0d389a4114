import math
from typing import Any

import keras
from keras import ops

import kerasops
from benchmarks.jobs import Input, Job, sized
from kerasops.backends import internals


def job(
    shape: tuple[int, ...],
    dtype: str,
    target: float | None,
    weighted: bool = False,
    reduction: str | None = "sum_over_batch_size",
) -> Job:
    values, per_row = Input(shape, dtype), Input(shape[:1], draw=lambda u: u + 0.5)
    inputs = {
        "predictions": values,
        "targets": values,
        **({"weights": per_row} if weighted else {}),
    }
    ours = kerasops.losses.HalfSquaredError(reduction=reduction)
    stock = keras.losses.MeanSquaredError(reduction=reduction)
    half_row = math.prod(shape[1:]) / 2

    def with_torch(predictions: Any, targets: Any) -> Any:
        import torch

        return torch.nn.functional.mse_loss(predictions, targets) * half_row

    def with_keras(predictions: Any, targets: Any, weights: Any = None) -> Any:
        rows = [ops.reshape(x, (shape[0], -1)) for x in (targets, predictions)]
        return stock(*rows, weights) * half_row

    peers = {"torch:F.mse_loss": with_torch} if reduction and not weighted else {}
    notes = ["weights"] * weighted + ["unreduced"] * (not reduction)
    return Job(
        " ".join(["squared-error", dtype, "x".join(map(str, shape)), *notes]),
        inputs,
        ("predictions",),
        3 * values.bytes + per_row.bytes * (weighted + 2 * (not reduction)),
        target,
        lambda predictions, targets, weights=None: ours(targets, predictions, weights),
        {**peers, "Keras": with_keras},
        upstream=None if reduction else per_row,
    )


def masked_job(shape: tuple[int, ...], dtype: str, target: float) -> Job:
    """With a mask over all axes but the last, which thus reaches into each sample."""
    values, mask = Input(shape, dtype), Input(shape[:-1], "bool", lambda u: u < 0.9)
    ours = kerasops.losses.HalfSquaredError()

    def masked(predictions: Any, targets: Any, mask: Any) -> Any:
        internals.set_keras_mask(predictions, mask)
        return ours(targets, predictions)

    def with_keras(predictions: Any, targets: Any, mask: Any) -> Any:
        errors = ops.cast(predictions, "float32") - ops.cast(targets, "float32")
        return ops.sum(ops.where(mask[..., None], errors * errors, 0.0)) / (2 * shape[0])

    return Job(
        f"squared-error {dtype} {sized(shape)} mask",
        {"predictions": values, "targets": values, "mask": mask},
        ("predictions",),
        3 * values.bytes + mask.bytes,
        target,
        masked,
        {"keras.ops": with_keras},
    )


JOBS = [job((16384, 8192), "float32", 1.10), job((256, 1000), "float32", None)]

MORE_JOBS = [
    job((16384, 8192), "bfloat16", 1.5),
    job((16384, 8191), "float32", 1.21, weighted=True),
    job((16777216, 3), "bfloat16", 1.5, weighted=True),
    job((8388608, 13), "bfloat16", 1.5, weighted=True),
    job((16777216, 8), "bfloat16", 1.5, weighted=True).for_inference(),
    masked_job((4096, 512, 100), "bfloat16", 1.5),
    masked_job((4096, 512, 100), "bfloat16", 1.5).for_inference(),
    masked_job((4096, 16384, 3), "bfloat16", 1.5),
    job((2**26,), "float32", 1.5),
    job((2**26,), "float32", 1.5, weighted=True),
    job((3, 2**25 + 1), "float32", 1.5),
    job((3, 2**25 + 1), "bfloat16", 1.65, reduction=None),
    job((16384, 8192), "float32", 1.65, reduction=None),
]
