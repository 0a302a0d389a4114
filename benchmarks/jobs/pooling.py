from collections.abc import Callable
from typing import Any

import keras

import kerasops
from benchmarks.jobs import Input, Job

FIRST, LAST = "channels_first", "channels_last"
HEIGHT_AXIS = {FIRST: 2, LAST: 1}
MAPS = (32, 128, 128, 128)
Scan = Callable[[Any, int], Any]


def scan_with_torch(x: Any, axis: int) -> Any:
    return x.flip(axis).cummax(axis).values.flip(axis)


def scan_with_jax(x: Any, axis: int) -> Any:
    import jax

    return jax.lax.cummax(x, axis, reverse=True)


def scan_with_keras(x: Any, axis: int) -> Any:
    with kerasops.kernel_mode("off"):
        return kerasops.ops.cummax(x, axis, reverse=True)


SCANS = {
    "torch:torch.cummax": scan_with_torch,
    "jax:lax.cummax": scan_with_jax,
    "tensorflow:keras.ops": scan_with_keras,
}


def corner_job(
    shape: tuple[int, ...], dtype: str, direction: str, data_format: str, target: float | None
) -> Job:
    x = Input(shape, dtype)
    axis = HEIGHT_AXIS[data_format] + (direction == "left")
    ours = kerasops.layers.CornerPooling2D(direction, data_format, dtype=dtype)

    def peer(scan: Scan) -> Callable[[Any], Any]:
        layer = keras.layers.Lambda(lambda x: scan(x, axis), shape[1:], dtype=dtype)
        return lambda x: scan(x, axis) if target else layer(x)

    return Job(
        f"corner pool {direction} {dtype} {'x'.join(map(str, shape))} {data_format}",
        {"x": x},
        ("x",),
        4 * x.bytes,
        target,
        lambda x: ours(x),
        {name: peer(scan) for name, scan in SCANS.items()},
        upstream=x,
    )


def pair_job(
    name: str,
    x: Input,
    layer: keras.Layer,
    target: float,
    peers: dict[str, Callable[[Any, Any], Any]],
) -> Job:
    return Job(
        f"{name} {x.dtype} {'x'.join(map(str, x.shape))} {layer.data_format}",
        {"a": x, "b": x},
        ("a", "b"),
        6 * x.bytes,
        target,
        lambda a, b: layer([a, b]),
        peers,
        upstream=x,
    )


def top_left_job(
    dtype: str, data_format: str, shape: tuple[int, ...] = MAPS, target: float = 1.25
) -> Job:
    axis = HEIGHT_AXIS[data_format]

    def peer(scan: Scan) -> Callable[[Any, Any], Any]:
        return lambda a, b: scan(a, axis) + scan(b, axis + 1)

    layer = kerasops.layers.CornerPooling2D("top_left", data_format, dtype=dtype)
    peers = {name: peer(scan) for name, scan in SCANS.items()}
    return pair_job("corner pool top_left", Input(shape, dtype), layer, target, peers)


def center_job(
    dtype: str, data_format: str, shape: tuple[int, ...] = MAPS, target: float = 1.25
) -> Job:
    axis = HEIGHT_AXIS[data_format]

    def with_keras(a: Any, b: Any) -> Any:
        return keras.ops.max(a, axis, keepdims=True) + keras.ops.max(b, axis + 1, keepdims=True)

    layer = kerasops.layers.CenterPooling2D(data_format, dtype=dtype)
    return pair_job("center pool", Input(shape, dtype), layer, target, {"keras.ops": with_keras})


JOBS = [
    corner_job(MAPS, "float32", "top", FIRST, 1.25),
    corner_job(MAPS, "float32", "left", FIRST, 1.25),
    corner_job(MAPS, "bfloat16", "top", LAST, 1.25),
    corner_job((2, 32, 32, 32), "float32", "top", LAST, None),
    top_left_job("float32", FIRST),
    top_left_job("bfloat16", LAST),
    center_job("float32", FIRST),
    center_job("bfloat16", LAST),
]

MORE_JOBS = [
    corner_job((64, 128, 128, 128), "bfloat16", "left", FIRST, 1.5),
    corner_job((64, 128, 128, 128), "bfloat16", "left", LAST, 1.5),
    corner_job((36, 128, 127, 127), "float32", "top", FIRST, 1.5),
    corner_job((36, 128, 127, 127), "float32", "left", FIRST, 1.5),
    top_left_job("bfloat16", FIRST),
    top_left_job("float32", LAST),
    center_job("bfloat16", FIRST),
    center_job("float32", LAST),
    corner_job((4096, 128, 19, 19), "bfloat16", "top", FIRST, 1.5),
    corner_job((160, 479, 641, 3), "bfloat16", "top", LAST, 1.5),
    corner_job((2**19, 512, 1, 1), "bfloat16", "top", FIRST, 1.5),
    corner_job((2**17, 512, 2, 2), "bfloat16", "top", FIRST, 1.5),
    corner_job((2**17, 512, 2, 2), "bfloat16", "left", FIRST, 1.5),
    corner_job((2**17, 2, 2, 512), "bfloat16", "top", LAST, 1.5),
    top_left_job("bfloat16", FIRST, (4096, 128, 19, 19), 1.5),
    top_left_job("bfloat16", LAST, (160, 479, 641, 3), 1.5),
    center_job("bfloat16", FIRST, (8192, 512, 7, 7), 1.5),
]
