"""Runs one function, and its gradient, through each interface of the current backend."""

import collections
import contextlib
import os
import subprocess
import sys

import keras
import ml_dtypes
import numpy as np

import kerasops
from kerasops import settings

BACKEND = keras.backend.backend()
ON_KERNELS = settings.current.mode == "require"
# The first is the usual one. "unsized" hides the first axis's size from the trace.
INTERFACES = {
    "torch": ["eager", "strided", "unaligned", "compile"],
    "tensorflow": ["eager", "graph", "graph-unsized", "xla", "xla-unsized"],
    "jax": ["jit", "eager"],
}.get(BACKEND, ["eager"])
TRACED = {"torch": ["compile"], "tensorflow": ["graph", "xla"], "jax": ["jit"]}.get(BACKEND, [])
TYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
# What the running test has checked, and how often. conftest.py reports the sums.
tally = collections.Counter()

if BACKEND == "torch":
    import torch
elif BACKEND == "tensorflow":
    import tensorflow as tf
elif BACKEND == "jax":
    import jax


def tensor(array):
    """On the default device, with the array's own type where the backend has it."""
    array = np.asarray(array)
    if BACKEND == "jax":
        return jax.numpy.asarray(array)
    if BACKEND == "torch" and array.dtype.name == "bfloat16":  # Spares a cast on the GPU.
        return tensor(array.view("int16")).view(torch.bfloat16)
    converted = keras.ops.convert_to_tensor(array, array.dtype.name)
    return tf.identity(converted) if BACKEND == "tensorflow" else converted


def to_numpy(value):
    if BACKEND == "torch" and value.dtype == torch.bfloat16:
        return to_numpy(value.cpu().float()).astype(ml_dtypes.bfloat16)
    if BACKEND == "torch":
        return value.numpy(force=True)
    return np.asarray(keras.ops.convert_to_numpy(value))


@contextlib.contextmanager
def expect_launches(expected=ON_KERNELS):
    """Asserts that kernels ran, or that none did."""
    before = kerasops.kernel_launches()
    yield
    assert (kerasops.kernel_launches() > before) == expected


@contextlib.contextmanager
def counted(what):
    """Tallies one success, under the path that it took."""
    before = kerasops.kernel_launches()
    yield
    tally[f"{what} on {'kernels' if kerasops.kernel_launches() > before else 'the fallback'}"] += 1


def evaluate(function, arrays, interface=INTERFACES[0]):
    """`function(**arrays)`, with no gradient."""
    return differentiate(function, arrays, (), None, interface)[0]


def differentiate(function, arrays, names, upstream, interface=INTERFACES[0]):
    """`function(**arrays)` and the gradients of the named inputs, as NumPy arrays."""
    inputs = {name: tensor(array) for name, array in arrays.items()}
    upstream = tensor(upstream) if names else ()
    value, gradients = make_step(function, names, interface)(inputs, upstream)
    for name, array in arrays.items():
        if array.dtype.name in TYPES:
            after, before = to_numpy(inputs[name]).astype("f"), array.astype("f")
            assert np.array_equal(after, before, equal_nan=True), f"{name} was overwritten"
    return to_numpy(value), dict(zip(names, map(to_numpy, gradients), strict=True))


def make_step(function, names, interface=INTERFACES[0]):
    """From a dict of tensors and an upstream gradient to the value and a list of gradients."""
    make = {"torch": _on_torch, "tensorflow": _on_tensorflow, "jax": _on_jax}[BACKEND]
    return make(function, names, interface)


def _on_torch(function, names, interface):
    def relaid(x):
        if interface == "strided":
            return torch.stack([x, x], -1)[..., 1]
        if interface == "unaligned":
            return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
        return x

    if interface == "compile":
        torch.compiler.reset()
        # Inductor would spend minutes on C++ for the fallbacks.
        function = torch.compile(
            function, fullgraph=True, backend="inductor" if ON_KERNELS else "aot_eager"
        )

    def step(inputs, upstream):
        inputs = {n: relaid(x).detach().requires_grad_(n in names) for n, x in inputs.items()}
        value = function(**inputs)
        varied = [inputs[name] for name in names]
        return value, torch.autograd.grad(value, varied, relaid(upstream)) if names else []

    return step


def _on_tensorflow(function, names, interface):
    def step(inputs, upstream):
        varied = [inputs[name] for name in names]
        with tf.GradientTape() as tape:
            tape.watch(varied)
            value = function(**inputs)
        gradients = tape.gradient(value, varied, upstream) if names else []
        return value, [tf.convert_to_tensor(gradient) for gradient in gradients]

    def spec(x):
        return tf.TensorSpec([None, *x.shape[1:]] if x.shape.rank else [], x.dtype)

    traced = tf.function(step, autograph=False, jit_compile=interface.startswith("xla"))

    def unsized(*arguments):
        return traced.get_concrete_function(*tf.nest.map_structure(spec, arguments))(*arguments)

    return step if interface == "eager" else unsized if interface.endswith("unsized") else traced


def _on_jax(function, names, interface):
    def step(inputs, upstream):
        if not names:
            return function(**inputs), []
        value, pull_back = jax.vjp(
            lambda *varied: function(**{**inputs, **dict(zip(names, varied, strict=True))}),
            *[inputs[name] for name in names],
        )
        return value, pull_back(upstream)

    return jax.jit(step) if interface == "jit" else step


def python(*arguments, check=True, **environment):
    """Runs a fresh interpreter, with changes to the environment; None removes a variable."""
    merged = {**os.environ, **environment}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={name: str(value) for name, value in merged.items() if value is not None},
        capture_output=True,
        text=True,
    )
    assert not (check and result.returncode), result.stdout + result.stderr
    return result
