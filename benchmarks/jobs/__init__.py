"""Each module here has `JOBS` for one op."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import ml_dtypes
import numpy as np

# From a torch tensor to a blank view of its shape.
VIEWS = {
    "unaligned": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape),
    "strided": lambda x: x.new_empty((*x.shape[:-1], x.shape[-1] + 1))[..., :-1],
    "sliced": lambda x: x.new_empty((2 * len(x), *x.shape[1:]))[::2],
}


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: str = "float32"
    # From a tensor that is uniform in [0, 1) to the values. By default they are normal.
    draw: Callable[[Any], Any] | None = None
    view: str = ""  # A key of `VIEWS`.

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(getattr(ml_dtypes, self.dtype, self.dtype)).itemsize

    def make(self, seed: int) -> Any:
        if self.draw:
            values = self.draw(keras.random.uniform(self.shape, seed=seed))
        else:
            values = keras.random.normal(self.shape, seed=seed)
        values = keras.ops.cast(values, self.dtype)
        return VIEWS[self.view](values).copy_(values) if self.view else values


def make_all(specs: Mapping[str, Input]) -> dict[str, Any]:
    return {name: spec.make(seed) for seed, (name, spec) in enumerate(specs.items())}


def class_ids(shape: tuple[int, ...], classes: int) -> Input:
    # PyTorch's own losses insist on int64, and TensorFlow keeps int32 on the host.
    dtype = "int32" if keras.backend.backend() == "jax" else "int64"
    return Input(
        shape, dtype, lambda u: keras.ops.minimum(keras.ops.floor(u * classes), classes - 1)
    )


@dataclass(frozen=True)
class Job:
    name: str
    inputs: Mapping[str, Input]
    varied: tuple[str, ...]  # The inputs whose gradients are taken.
    floor_bytes: int
    target: float | None  # Times the floor. None for a small input, where the peers are the target.
    ours: Callable[..., Any]
    # By name. Those that start with a backend's name, as in "torch:", run only on it.
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    upstream: Input | None = None  # For a result that is not a scalar.

    def for_inference(self) -> "Job":
        """Without the backward pass. The result has the upstream gradient's size."""
        moved = sum(x.bytes for x in (*self.inputs.values(), self.upstream) if x)
        name = f"{self.name} inference"
        return replace(self, name=name, varied=(), floor_bytes=moved, upstream=None)

    def on_view(self, view: str) -> "Job":
        name, first = next(iter(self.inputs.items()))
        inputs = {**self.inputs, name: replace(first, view=view)}
        return replace(self, name=f"{self.name} {view}", inputs=inputs)


def sized(shape: tuple[int, ...], axis: int = -1) -> str:
    return "x".join(map(str, shape)) + ("" if axis == -1 else f" axis {axis}")
