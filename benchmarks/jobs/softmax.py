from typing import Any

import keras

import kerasops
from benchmarks.jobs import Input, Job, sized


def job(
    shape: tuple[int, ...],
    dtype: str,
    target: float | None,
    axis: int = -1,
    mask: tuple[int, ...] = (),
) -> Job:
    x = Input(shape, dtype)
    inputs = {"x": x, **({"mask": Input(mask, "bool", lambda u: u > 0.2)} if mask else {})}
    ours = kerasops.layers.Softmax(axis, dtype=dtype)
    stock = keras.layers.Softmax(axis, dtype=dtype)

    def with_torch(x: Any, mask: Any = None) -> Any:
        return (x if mask is None else x.masked_fill(~mask, float("-inf"))).softmax(axis)

    return Job(
        f"softmax {dtype} {sized(shape, axis)}{' masked' if mask else ''}",
        inputs,
        ("x",),
        4 * x.bytes + sum(each.bytes for each in inputs.values()),
        target,
        lambda x, mask=None: ours(x, mask=mask),
        {"torch:torch.softmax": with_torch, "Keras": lambda x, mask=None: stock(x, mask=mask)},
        upstream=x,
    )


JOBS = [
    job((32768, 4096), "bfloat16", 1.10),
    job((4096, 131072), "bfloat16", 1.10),
    job((256, 1000), "float32", None),
]

MORE_JOBS = [
    job((16, 12, 1024, 1024), "bfloat16", 1.5, mask=(16, 1, 1024, 1024)),
    job((4194304, 21), "float32", 1.5),
    job((16, 21, 512, 512), "float32", 1.5, axis=1),
]
