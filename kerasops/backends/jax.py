"""Kernels on JAX, as XLA custom calls."""

import contextlib
import ctypes
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jaxlib
import keras
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from kerasops import settings
from kerasops.backends import base, internals, jax_sharding
from kerasops.backends.base import Op, Options, Tensor, Tensors
from kerasops.native import targets
from kerasops.native.loader import signatures
from kerasops.native.signature import Signature, select

_settings_in_jit_key = jax.make_user_context(dataclasses.astuple(settings.current))


def _let_tracers_carry_logits() -> None:
    """Keras's softmax tries to leave its logits on its output, but tracers take no attributes."""
    by_id: dict[int, Tensor] = {}

    def read(tracer: Tensor) -> Tensor:
        if id(tracer) not in by_id:
            raise AttributeError(internals.LOGITS)
        return by_id[id(tracer)]

    def write(tracer: Tensor, logits: Tensor) -> None:
        by_id[id(tracer)] = logits
        weakref.finalize(tracer, by_id.pop, id(tracer), None)

    setattr(jax.core.Tracer, internals.LOGITS, property(read, write))


_let_tracers_carry_logits()


def _is_traced(tensor: Tensor) -> bool:
    return isinstance(tensor, jax.core.Tracer)


@functools.cache
def _has_cuda() -> bool:
    device = jax.devices()[0]
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _custom_call(
    kernel: str, inputs: Tensors, outputs: tuple[str, ...], options: tuple[tuple[str, Any], ...]
) -> Tensors:
    signature = signatures[kernel]
    input_names, given = select(signature.inputs, inputs)
    output_names, wanted = select(signature.outputs, outputs)
    axis = dict(options).get("axis", 0)
    attributes = {
        name: (np.int64 if signature.integer_options[name] else np.float32)(value)
        for name, value in options
    }

    def run(*operands: Tensor) -> list[Tensor]:
        described = {n: (x.dtype.name, x.shape) for n, x in zip(input_names, operands, strict=True)}
        results = signature.infer(described, output_names, axis)
        if signature.workspace_bytes:
            results.append(("uint8", [signature.workspace_bytes]))
        call = jax.ffi.ffi_call(
            f"kerasops_{kernel}",
            # Inside `shard_map`, these types say that the results vary as the first input does.
            [jax.typeof(jax.lax.full_like(operands[0], 0, *result)) for result in results],
            input_output_aliases=signature.aliases(input_names, output_names),
            vmap_method="sequential",
        )
        bits = {"given": np.int64(given), "wanted": np.int64(wanted)}
        return list(call(*operands, kernel=kernel, **bits, **attributes)[: len(output_names)])

    call: jax_sharding.Kernel = run
    if jax_sharding.may_be_sharded():
        shapes = {name: inputs[name].shape for name in input_names}
        call = jax_sharding.per_shard(run, *signature.splits(shapes, output_names, axis))
    return dict(zip(output_names, call(*[inputs[name] for name in input_names]), strict=True))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Names:
    """Carries names from a forward pass to its backward pass."""

    inputs: tuple[str, ...]
    needed: tuple[str, ...]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attached(op: base.Passes, extras: Sequence[str], inputs: Tensors) -> Sequence[Tensor]:
    return base.forward_pass(op, inputs, (), extras)[0]


def _forward(
    op: base.Passes, extras: Sequence[str], primals: dict[str, CustomVJPPrimal]
) -> tuple[Sequence[Tensor], tuple[Tensors, _Names]]:
    inputs = {name: primal.value for name, primal in primals.items()}
    needed = tuple(name for name, primal in primals.items() if primal.perturbed)
    results, saved = base.forward_pass(op, inputs, needed, extras)
    return results, (saved, _Names(tuple(primals), needed))


def _backward(
    op: base.Passes, _: Any, residuals: tuple[Tensors, _Names], upstreams: Sequence[Tensor]
) -> tuple[Tensors]:
    saved, names = residuals
    zero = isinstance(upstreams[0], SymbolicZero)
    gradients = {} if zero else op.backward(saved, upstreams[0], names.needed)
    return ({name: gradients.get(name) for name in names.inputs},)


_attached.defvjp(_forward, _backward, symbolic_zeros=True)


class JaxBackend(base.Backend):
    def is_dense_tensor(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def convert(self, value: Any, like: Tensor = None) -> Tensor:
        if isinstance(value, np.ndarray) and value.dtype.name in ("int64", "uint64"):
            # JAX would wrap these into 32 bits, and so could turn a bad label into a good one.
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
            value = value.clip(limits.min, limits.max)
        return keras.ops.convert_to_tensor(value, sparse=False)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        if dtype == "int64" and tensor.dtype.itemsize < 8:
            dtype = jax.dtypes.canonicalize_dtype(dtype).name  # JAX may have no 64-bit types.
        return tensor.astype(dtype)

    @contextlib.contextmanager
    def keep_float64(self) -> Iterator[None]:
        if not jax.config.jax_enable_x64:  # Then any float64 is there by Keras's own leave.
            yield
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*x64_mode")
            with base.explicit_x64():
                yield

    def shape(self, tensor: Tensor) -> tuple[Any, ...]:
        return tuple(size if isinstance(size, int) else None for size in tensor.shape)

    def to_host(self, tensor: Tensor, wait: bool = False) -> np.ndarray | None:
        if _is_traced(tensor) or not tensor.is_fully_addressable:
            return None
        return np.asarray(tensor) if wait or _platform(tensor) == "cpu" else None

    def fuses(self) -> bool:
        return True

    def fuses_ops_on(self, tensor: Tensor) -> bool:
        return _is_traced(tensor)

    def outdate_traces(self) -> None:
        # JAX 0.9 has no public way to set it for all threads.
        _settings_in_jit_key._obj.set_global(dataclasses.astuple(settings.current))

    def raise_on_bad_labels(self, labels: Tensor, bad: Tensor, message: str) -> Tensor:
        def checked(labels: Tensor, bad: Tensor) -> Tensor:
            base.raise_first_bad_label(np.asarray(labels), np.asarray(bad), message)
            return labels

        if not _is_traced(bad):
            return checked(labels, bad)
        labels = jax.lax.stop_gradient(labels)
        result = jax.ShapeDtypeStruct(labels.shape, labels.dtype)
        return jax.pure_callback(checked, result, labels, bad, vmap_method="sequential")

    def obstacle(self, tensor: Tensor) -> str | None:
        if _is_traced(tensor) and internals.needs_standard_ops():
            return base.PORTABLE
        if not _has_cuda() or (not _is_traced(tensor) and _platform(tensor) != "gpu"):
            return base.NO_GPU
        return None

    def binding(self) -> targets.Target:
        return targets.binding(
            "jax",
            jaxlib.__version__,
            ["bindings/jax.cc", "bindings/xla.cc"],
            lambda: [f"-I{jax.ffi.include_dir()}"],
        )

    def register(self, signature: Signature, binding: ctypes.CDLL) -> None:
        handler = binding.kerasops_xla_host if signature.on_host else binding.kerasops_xla_cuda
        jax.ffi.register_ffi_target(
            f"kerasops_{signature.name}",
            jax.ffi.pycapsule(
                binding.kerasops_xla_cuda_waiting if signature.waits_for_device else handler
            ),
            platform="cpu" if signature.on_host else "CUDA",
        )

    def launch(
        self, kernel: str, inputs: Tensors, outputs: Sequence[str], options: Options
    ) -> Tensors:
        declared = tuple((name, options[name]) for name in signatures[kernel].integer_options)
        return _custom_call(kernel, inputs, tuple(outputs), declared)

    def enclose(self, function: Callable[[Tensors], Tensor], inputs: Tensors) -> Tensor:
        return jax_sharding.with_automatic_sharding(function, inputs)

    def attach(
        self, op: base.Passes, inputs: Tensors, extras: Sequence[str] = ()
    ) -> Sequence[Tensor]:
        # Inside `shard_map` all inputs must vary alike, so that JAX sums a shared one's gradient.
        if jax.sharding.get_abstract_mesh().manual_axes:
            zero = sum([jax.numpy.zeros_like(x, "int8", ()) for x in inputs.values()], np.int8(0))
            inputs = {name: x + zero.astype(x.dtype) for name, x in inputs.items()}
        return _attached(op, extras, inputs)

    def apply(self, op: Op, inputs: Tensors, on_host: bool = False) -> Tensor:
        # A trace does not know its device, so the choice is left to the compiler.
        kernels = {"cpu" if on_host else "cuda": lambda inputs: self.attach(op, inputs)[0]}
        return jax.lax.platform_dependent(inputs, default=op.fallback, **kernels)

    def gradients(
        self,
        function: Callable[[Tensors], Tensor],
        inputs: Tensors,
        upstream: Tensor,
        needed: Collection[str],
    ) -> Tensors:
        varied = {name: inputs[name] for name in needed}
        return jax.vjp(lambda varied: function({**inputs, **varied}), varied)[1](upstream)[0]


def _platform(array: Tensor) -> str:
    return next(iter(array.devices())).platform
