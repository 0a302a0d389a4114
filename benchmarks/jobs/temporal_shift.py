from typing import Any

import keras
from keras import ops

import kerasops
from benchmarks.jobs import Input, Job
from kerasops.backends import backend

SEGMENTS = 8


def job(shape: tuple[int, ...], dtype: str, data_format: str, target: float | None) -> Job:
    x = Input(shape, dtype)
    axis = 2 if data_format == "channels_first" else 4
    channels = shape[axis - 1]
    sizes = [channels // 4, channels // 2 - channels // 4, channels - channels // 2]

    def with_torch(x: Any) -> Any:
        import torch

        clips = x.view(-1, SEGMENTS, *shape[1:])
        past, future, rest = clips.split(sizes, axis)
        past = torch.cat([torch.zeros_like(past[:, :1]), past[:, :-1]], 1)
        future = torch.cat([future[:, 1:], torch.zeros_like(future[:, :1])], 1)
        return torch.cat([past, future, rest], axis).view(shape)

    def with_keras(x: Any) -> Any:
        clips = ops.reshape(x, (-1, SEGMENTS, *shape[1:]))
        past, future, rest = backend.split(clips, sizes, axis)
        past = ops.concatenate([ops.zeros_like(past[:, :1]), past[:, :-1]], 1)
        future = ops.concatenate([future[:, 1:], ops.zeros_like(future[:, :1])], 1)
        return ops.reshape(ops.concatenate([past, future, rest], axis), shape)

    ours = kerasops.layers.TemporalShift(0.25, SEGMENTS, data_format=data_format, dtype=dtype)
    stock = keras.layers.Lambda(with_keras, shape[1:], dtype=dtype)
    return Job(
        f"temporal shift {dtype} {'x'.join(map(str, shape))} {data_format}",
        {"x": x},
        ("x",),
        4 * x.bytes,
        target,
        lambda x: ours(x),
        {"torch:PyTorch": with_torch, "Keras": lambda x: stock(x)},
        upstream=x,
    )


JOBS = [
    job((256, 256, 56, 56), "float32", "channels_first", 1.05),
    job((256, 56, 56, 256), "bfloat16", "channels_last", 1.05),
    job((512, 2048, 7, 7), "bfloat16", "channels_first", 1.30),
    job((16, 14, 14, 64), "float32", "channels_last", None),
]

MORE_JOBS = [
    job((1024, 111, 111, 13), "bfloat16", "channels_last", 1.5),
    job((1024, 29, 55, 55), "float32", "channels_first", 1.5),
]
