"""Kernels on PyTorch, as ops of a stable-ABI extension."""

import contextlib
import ctypes
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import torch

from kerasops.backends import base, torch_replay, torch_tickets, torch_views
from kerasops.backends.base import Op, Options, Tensor, Tensors
from kerasops.native import targets
from kerasops.native.loader import signatures
from kerasops.native.signature import Signature, select

_STABLE_ABI = "0x020A000000000000"  # 2.10. One binary serves that release and all later ones.
_CLOSE_STEPS = 16  # The floats in a cache line.
# `is_compiling` is also true while another thread compiles.
_in_dynamo = torch.compiler.is_dynamo_compiling
_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        op, names, needed, extras = call
        # A gradient that is written ahead would hold the memory that a checkpoint is to free.
        ahead = () if not _in_dynamo() and torch_replay.is_checkpointed() else needed
        results, saved = base.forward_pass(
            op, dict(zip(names, tensors, strict=True)), ahead, extras
        )
        # A compiled backward pass is traced once, so it cannot tell the first call from others.
        ctx.reusable = {} if _in_dynamo() else base.take_reusable(saved)
        ctx.op, ctx.names, ctx.needed, ctx.saved_names = op, names, needed, tuple(saved)
        ctx.save_for_backward(*saved.values())
        if extras:
            ctx.mark_non_differentiable(*results[1:])
        return results

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *unused: Tensor) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled() and not _in_dynamo():
            raise RuntimeError(base.NO_SECOND_DERIVATIVE)
        saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        if not _in_dynamo():
            base.take_reusable(saved)  # Left by a forward pass that was compiled on its own.
        if ctx.reusable:
            saved.update(ctx.reusable)
            ctx.reusable = {}
        gradients = ctx.op.backward(saved, upstream, ctx.needed)
        return None, *[gradients.get(name) for name in ctx.names]


# Skips a wrapper that serves only `torch.func`.
_attach_eagerly = super(torch.autograd.Function, _Attached).apply


class _Route:
    """How to call a kernel with certain inputs and outputs; slow to work out for each launch."""

    def __init__(
        self, kernel: str, inputs: Collection[str], outputs: Sequence[str], overload: str = ""
    ) -> None:
        signature = signatures[kernel]
        outputs, self.wanted = select(signature.outputs, outputs)
        # The overloads for tickets return every output.
        sources = {n: "" if overload else signature.outputs[n].overwrites or "" for n in outputs}
        self.reused = [(name, source) for name, source in sources.items() if source in inputs]
        self.fresh = [name for name, source in sources.items() if source not in inputs]
        self.inputs, self.options = list(signature.inputs), list(signature.integer_options)
        overload = overload or ("overwrite" if self.reused else "default")
        self.op = getattr(getattr(torch.ops.kerasops, kernel), overload)

    def launch(self, inputs: Tensors, options: Options) -> Tensors:
        fresh = self.op(
            *[inputs.get(name) for name in self.inputs],
            *[options[name] for name in self.options],
            self.wanted,
        )
        results = dict(zip(self.fresh, fresh, strict=True))
        for name, source in self.reused:
            results[name] = inputs[source]
        return results


_routes: dict[tuple[str, ...], _Route] = {}


def _raise_on_bad_labels(labels: torch.Tensor, bad: torch.Tensor, message: str) -> torch.Tensor:
    base.raise_first_bad_label(_to_numpy(labels), _to_numpy(bad), message)
    return labels.clone()


# An op, so that `torch.compile` keeps the check in its graph.
_check_op = torch.library.custom_op(
    "kerasops::raise_on_bad_labels",
    _raise_on_bad_labels,
    mutates_args=(),
    tags=[torch.Tag.cudagraph_unsafe],
)
_check_op.register_fake(lambda labels, bad, message: torch.empty_like(labels))


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _as_int64(array: np.ndarray) -> np.ndarray:
    """Keras has no uint64 on torch."""
    if (largest := int(array.max(initial=0))) >> 63:
        raise ValueError(
            f"On this backend uint64 becomes int64. Received: the value {largest}, which does not "
            "fit. Subtract an offset first."
        )
    return array.astype(np.int64)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


# What `torch.compiler.assume_constant_result` does, without its two seconds of imports.
_call._dynamo_marked_constant = True  # type: ignore[attr-defined]


class TorchBackend(base.Backend):
    fuses_log_softmax = True

    def is_dense_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def convert(self, value: Any, like: Tensor = None) -> Tensor:
        if isinstance(value, keras.Variable):
            value = value.value
        if not isinstance(value, torch.Tensor):
            if isinstance(value, np.ndarray) and value.dtype == np.uint64:
                value = _as_int64(value)
            wide = isinstance(value, np.ndarray) and value.dtype.itemsize == 8
            if isinstance(value, np.ndarray):
                value = np.require(value, requirements="C")  # torch has no negative strides.
            value = keras.ops.convert_to_tensor(value, value.dtype.name if wide else None)
        if value.is_sparse:
            value = value.to_dense()
        if like is not None:
            return value if value.device == like.device else value.to(like.device)
        # As in Keras, a tensor on the host moves to the default device.
        return keras.ops.convert_to_tensor(value, self.dtype(value)) if value.is_cpu else value

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.to(getattr(torch, dtype))

    def dtype(self, tensor: Tensor) -> str:
        return _DTYPE_NAMES[tensor.dtype]

    def is_small(self, tensor: Tensor) -> bool:
        small = tensor.numel() < base.LARGE
        if _in_dynamo():  # A guard would compile the step again.
            return torch.fx.experimental.symbolic_shapes.statically_known_true(small)
        return small

    def reshape(self, tensor: Tensor, shape: Sequence[Any]) -> Tensor:
        return tensor.reshape(shape)

    def take_along_axis(self, tensor: Tensor, indices: Tensor, axis: int) -> Tensor:
        return tensor.gather(axis, indices.long())  # Keras's does not export to ONNX.

    def split(self, tensor: Tensor, sizes: Sequence[int], axis: int) -> Sequence[Tensor]:
        return tensor.split(sizes, axis)  # Keras's waits for the device.

    def squeeze(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor.squeeze(axis)

    def own_cummax(self, tensor: Tensor, axis: int) -> Tensor | None:
        # It does not export, and is faster only on a CPU where a line's steps are close.
        if not tensor.is_cpu or _call(_is_exporting) or tensor.stride(axis) >= _CLOSE_STEPS:
            return None
        values = tensor.detach().cummax(axis).values
        if not tensor.is_floating_point():
            return values
        # Its indices are those of the last tie, so a second scan finds the first.
        earlier, later = (values.narrow(axis, at, values.shape[axis] - 1) for at in (0, 1))
        first = torch.ones_like(values.narrow(axis, 0, 1), dtype=torch.bool)
        records = torch.cat([first, (later != earlier) & (earlier == earlier)], axis)
        return tensor.gather(axis, records.cummax(axis).indices)  # Each place's latest record.

    def constant(self, values: np.ndarray, like: Tensor, cache: dict[Any, Tensor]) -> Tensor:
        if torch.compiler.is_compiling() or type(like) not in (torch.Tensor, torch.nn.Parameter):
            return torch.as_tensor(values, device=like.device)
        if like.device not in cache:
            with torch.inference_mode(False):  # Else a later training step could not save it.
                cache[like.device] = torch.as_tensor(values, device=like.device)
        return cache[like.device]

    def to_host(self, tensor: Tensor, wait: bool = False) -> np.ndarray | None:
        at_hand = tensor.is_cpu or (wait and not tensor.is_meta)
        if not at_hand or _is_traced() or _is_sharded(tensor):
            return None
        return _to_numpy(tensor)

    def keep_float64(self) -> contextlib.AbstractContextManager[None]:
        if _in_dynamo():  # It cannot trace a lock.
            return base.explicit_x64(contextlib.nullcontext())
        return base.explicit_x64()

    def fuses(self) -> bool:
        return torch.compiler.is_compiling()

    def raise_on_bad_labels(self, labels: Tensor, bad: Tensor, message: str) -> Tensor:
        given = {"labels": labels.detach(), "bad": bad}
        return self.enclose(lambda given: _check_op(**given, message=message), given)

    def obstacle(self, tensor: Tensor) -> str | None:
        if _call(_is_exporting) or tensor.is_meta:
            return base.PORTABLE
        if not tensor.is_cuda or torch.version.cuda is None:
            return base.NO_GPU
        if not _in_dynamo() and torch._C._are_functorch_transforms_active():
            return "`torch.func` transforms do not support the kernels"
        if torch.autograd.forward_ad._current_level >= 0:
            return "the kernels have no forward-mode derivative"
        return None

    call_untraced = staticmethod(_call)  # type: ignore[assignment]

    def binding(self) -> targets.Target:
        root = Path(torch.__file__).parent
        flags = [f"-DTORCH_TARGET_VERSION={_STABLE_ABI}", f"-I{root}/include", f"-L{root}/lib"]
        return targets.binding(
            "torch", _STABLE_ABI, ["bindings/torch.cc"], lambda: [*flags, "-ltorch_cpu", "-ldl"]
        )

    def register(self, signature: Signature, binding: ctypes.CDLL) -> None:
        torch_replay.connect(binding)

        def fake(*arguments: Any) -> list[Tensor]:
            named = dict(
                zip(
                    [*signature.inputs, *signature.integer_options, "wanted"],
                    arguments,
                    strict=True,
                )
            )
            inputs = {name: named[name] for name in signature.inputs if named[name] is not None}
            outputs = [
                name
                for bit, (name, spec) in enumerate(signature.outputs.items())
                if named["wanted"] >> bit & 1 and spec.overwrites not in inputs
            ]
            described = {name: (self.dtype(x), x.shape) for name, x in inputs.items()}
            return [
                arguments[0].new_empty(shape, dtype=getattr(torch, dtype))
                for dtype, shape in signature.infer(described, outputs, int(named.get("axis", 0)))
            ]

        for overload in ("", ".overwrite"):
            torch.library.register_fake(f"kerasops::{signature.name}{overload}", fake)
        if base.REUSE in signature.inputs:
            torch_tickets.register(signature, fake)

    def launch(
        self, kernel: str, inputs: Tensors, outputs: Sequence[str], options: Options
    ) -> Tensors:
        if _in_dynamo():
            overload = "redeem" if base.REUSE in inputs else ""
            return _Route(kernel, inputs, outputs, overload).launch(inputs, options)
        key = (kernel, *inputs, *outputs)
        route = _routes.get(key) or _routes.setdefault(key, _Route(kernel, inputs, outputs))
        results = route.launch(inputs, options)
        torch_replay.note_launch(kernel, inputs, results)
        return results

    def launch_ahead(
        self, kernel: str, inputs: Tensors, outputs: Sequence[str], options: Options
    ) -> Tensors:
        if not _in_dynamo():
            return super().launch_ahead(kernel, inputs, outputs, options)
        if self.is_small(next(iter(inputs.values()))):  # A ticket would split a CUDA graph.
            return self.launch(kernel, inputs, outputs[:1], options)
        results = _Route(kernel, inputs, outputs, "deposit").launch(inputs, options)
        results[base.REUSE] = results.pop(outputs[-1])
        return results

    def enclose(self, function: Callable[[Tensors], Tensor], inputs: Tensors) -> Tensor:
        sharded = {name: x for name, x in inputs.items() if _is_sharded(x)}
        if not sharded:
            return function(inputs)
        # torch has no sharding rule for the kernels, nor for some ops of the fallbacks.
        results = function({**inputs, **{name: x.full_tensor() for name, x in sharded.items()}})
        first = next(iter(sharded.values()))
        return keras.tree.map_structure(lambda y: first.from_local(y, first.device_mesh), results)

    replay_key = staticmethod(torch_replay.describe)  # type: ignore[assignment]

    def replayed(self, op: Op, inputs: Tensors) -> base.Replay:
        return torch_replay.ReplayedOp(op, inputs)

    def attach(
        self, op: base.Passes, inputs: Tensors, extras: Sequence[str] = ()
    ) -> Sequence[Tensor]:
        needed = tuple([name for name, tensor in inputs.items() if tensor.requires_grad])
        compiling = _in_dynamo()
        # `torch.func` differentiates the forward pass itself, which then calls no kernel.
        functional = not compiling and torch._C._are_functorch_transforms_active()
        if needed and torch.is_grad_enabled() and not functional:
            attach = _Attached.apply if compiling else _attach_eagerly
            results = attach((op, tuple(inputs), needed, extras), *inputs.values())
        else:
            results = base.forward_pass(op, inputs, (), extras)[0]
        # The tracer of torch 2.11 cannot set a mask or logits on a custom op's own result. This
        # gives it another handle on the tensor, where a view would cost an op at each call.
        return [x.contiguous() for x in results] if compiling else results

    def apply(self, op: Op, inputs: Tensors, on_host: bool = False) -> Tensor:
        # The binding would copy a view again for each launch.
        return self.attach(op, {name: torch_views.contiguous(x) for name, x in inputs.items()})[0]

    def gradients(
        self,
        function: Callable[[Tensors], Tensor],
        inputs: Tensors,
        upstream: Tensor,
        needed: Collection[str],
    ) -> Tensors:
        varied = {name: inputs[name] for name in needed}
        return torch.func.vjp(lambda varied: function({**inputs, **varied}), varied)[1](upstream)[0]


def _is_exporting() -> bool:
    """Must run untraced: to torch 2.11's tracer, `is_exporting()` is always true."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # A `DTensor`, as under `ModelParallel`.


def _is_traced() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
    )
