"""Turns a function into a forward and backward step, on each interface of the current backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras

BACKEND = keras.backend.backend()
# The first is the one that `model.fit` uses by default.
INTERFACES = {
    "torch": ["eager", "compile"],
    "tensorflow": ["xla", "graph", "eager"],
    "jax": ["jit"],
}


@dataclass
class Step:
    run: Callable[[], list[Any]]  # Returns the value and the gradients.
    wait: Callable[[Any], object]  # For the device to finish what `run` returned.
    peak_bytes: Callable[[], int]  # Of one run, above the inputs.


def make_step(
    function: Callable[..., Any],
    inputs: dict[str, Any],
    varied: Sequence[str],
    upstream: Any,
    interface: str,
) -> Step:
    maker = {"torch": _on_torch, "tensorflow": _on_tensorflow, "jax": _on_jax}[BACKEND]
    return maker(function, inputs, varied, upstream, interface)


def forget_compiled() -> None:
    """`torch.compile` gives up on a function after a few shapes."""
    if BACKEND == "torch":
        import torch

        torch.compiler.reset()


def peak_bytes_above(run: Callable[[], object]) -> int:
    """The most that `run` adds to the memory in use, on TensorFlow or on torch's GPU."""
    if BACKEND == "torch":
        import torch

        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    import tensorflow as tf

    device = "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"
    tf.config.experimental.reset_memory_stats(device)
    before = tf.config.experimental.get_memory_info(device)["current"]
    run()
    return tf.config.experimental.get_memory_info(device)["peak"] - before


def _on_torch(function: Any, inputs: Any, varied: Any, upstream: Any, interface: str) -> Step:
    import torch

    leaves = [inputs[name].requires_grad_() for name in varied]
    if interface == "compile":
        function = torch.compile(function, dynamic=False)

    def run() -> list[Any]:
        value = function(**inputs)
        return [value, *(torch.autograd.grad(value, leaves, upstream) if leaves else ())]

    return Step(run, lambda _: torch.cuda.synchronize(), lambda: peak_bytes_above(run))


def _on_tensorflow(function: Any, inputs: Any, varied: Any, upstream: Any, interface: str) -> Step:
    import tensorflow as tf

    def step(inputs: Any, upstream: Any) -> list[Any]:
        leaves = [inputs[name] for name in varied]
        with tf.GradientTape() as tape:
            tape.watch(leaves)
            value = function(**inputs)
        return [value, *(tape.gradient(value, leaves, upstream) if leaves else ())]

    traced = step
    if interface != "eager":  # A concrete function spares each call the search for its trace.
        traced = tf.function(step, jit_compile=interface == "xla")
        traced = traced.get_concrete_function(inputs, upstream)

    def run() -> list[Any]:
        return traced(inputs, upstream)

    return Step(run, lambda _: tf.test.experimental.sync_devices(), lambda: peak_bytes_above(run))


def _on_jax(function: Any, inputs: Any, varied: Any, upstream: Any, interface: str) -> Step:
    import jax

    def step(inputs: Any, upstream: Any) -> list[Any]:
        if not varied:
            return [function(**inputs)]
        value, pull_back = jax.vjp(
            lambda *leaves: function(**{**inputs, **dict(zip(varied, leaves, strict=True))}),
            *[inputs[name] for name in varied],
        )
        return [value, *pull_back(jax.numpy.ones_like(value) if upstream is None else upstream)]

    compiled = jax.jit(step).lower(inputs, upstream).compile()
    memory = compiled.memory_analysis()
    return Step(
        lambda: compiled(inputs, upstream),
        jax.block_until_ready,
        lambda: memory.temp_size_in_bytes + memory.output_size_in_bytes,
    )
