"""Repeats an op's launches without its Python or torch's dispatcher.

On a small input those two take several times as long as the kernels.
"""

import ctypes
import functools
import struct
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch

from kerasops.backends import base
from kerasops.backends.base import Op, Tensor, Tensors
from kerasops.native.loader import signatures

_Pass = Callable[[Sequence[Tensor]], list[Tensor]]
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_recording = threading.local()
_binding: Any = None


@functools.cache
def connect(binding: ctypes.CDLL) -> None:
    global _binding
    _binding = ctypes.PyDLL(binding._name)  # Keeps the GIL, which guards each kept call.
    _binding.kerasops_keep_last_call.restype = ctypes.c_void_p
    _binding.kerasops_repeat_call.restype = ctypes.c_char_p


def describe(arguments: Collection[Any]) -> Hashable:
    """All that launches depend on, or None unless each argument is None or a plain tensor."""
    if torch.compiler.is_compiling() or _is_watched() or is_checkpointed():
        return None
    parts: list[Hashable] = [torch.is_grad_enabled()]
    for x in arguments:
        if x is None:
            parts.append(None)
        elif _is_plain(x) and x.is_contiguous():
            parts.append((x.shape, x.dtype, x.device, x.requires_grad))
        else:
            return None
    return tuple(parts)


def _is_plain(x: Any) -> bool:
    """Whether its memory holds its values."""
    if type(x) not in _PLAIN:
        return False
    return x.layout is torch.strided and not (x.is_nested or x.is_neg() or x._is_zerotensor())


def _is_watched() -> bool:
    """Whether something needs to see each op."""
    return (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_function_stack()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_checkpointed() -> bool:
    """Whether something drops or offloads the tensors that are saved for the backward pass."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def note_launch(kernel: str, inputs: Tensors, results: Tensors) -> None:
    if tape := getattr(_recording, "tape", None):
        tape.add(kernel, inputs, results)


class _Tape:
    """The launches of one call of a function. Tensors go by their place in a growing list."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        self.steps: list[tuple[Any, ...]] = []
        self.returned: list[int] = []
        self.seen = [*arguments, None]
        # Not if the function does anything but launch kernels.
        self.repeatable = len(set(map(id, self.seen))) == len(self.seen)

    def place(self, tensor: Tensor) -> int:
        found = [index for index, seen in enumerate(self.seen) if seen is tensor]
        self.repeatable &= bool(found) and (tensor is None or tensor.is_contiguous())
        return found[0] if found else -1

    def add(self, kernel: str, inputs: Tensors, results: Tensors) -> None:
        signature = signatures[kernel]
        given = [inputs[name] for name in signature.inputs if inputs.get(name) is not None]
        places = list(map(self.place, given))
        outputs = [results[name] for name in signature.outputs if name in results]
        fresh = [x for x in outputs if not any(x is y for y in given)]
        self.seen += fresh
        places += map(self.place, outputs)
        allocations = [(tuple(x.shape), x.dtype) for x in fresh]
        call = ctypes.c_void_p(_binding.kerasops_keep_last_call())
        weakref.finalize(self, _binding.kerasops_drop_call, call)
        self.steps.append((allocations, call, struct.Struct(f"{len(places)}P").pack, places))

    def record(self, function: _Pass, arguments: Sequence[Tensor]) -> list[Tensor]:
        _recording.tape = self
        try:
            results = function(arguments)
        finally:
            _recording.tape = None
        self.returned = list(map(self.place, results))
        self.seen = []
        return results

    def play(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        values = [*arguments, None]
        for allocations, call, pack, places in self.steps:
            for shape, dtype in allocations:
                values.append(arguments[0].new_empty(shape, dtype=dtype))
            pointers = pack(*[values[place].data_ptr() for place in places])
            if error := _binding.kerasops_repeat_call(call, pointers):
                raise RuntimeError(error.decode())
        return [values[place] for place in self.returned]


class ReplayedOp:
    """An op with its gradient, for tensors that `describe` finds equal to these inputs."""

    def __init__(self, op: Op, inputs: Tensors) -> None:
        self.op, self.names = op, list(inputs)
        self.needed = [n for n, x in inputs.items() if x.requires_grad and torch.is_grad_enabled()]
        self.saved_names: list[str] = []  # Those that only one backward pass may have come last.
        self.lasting = 0  # The number of the others.
        # By the number of arguments for a backward pass, which is less once a buffer is used up.
        self.tapes: dict[int | None, _Tape] = {}

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        return _attach(self, *tensors) if self.needed else self.run(None, self.forward, tensors)[0]

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The result, then the saved tensors."""
        output, saved = self.op.forward(dict(zip(self.names, tensors, strict=True)), self.needed)
        reusable = base.take_reusable(saved)
        self.saved_names, self.lasting = [*saved, *reusable], len(saved)
        return [output, *saved.values(), *reusable.values()]

    def backward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """From the upstream gradient and the saved tensors to each input's gradient, or None."""
        saved = dict(zip(self.saved_names, tensors[1:], strict=False))
        gradients = self.op.backward(saved, tensors[0], self.needed)
        return [gradients.get(name) for name in self.names]

    def run(self, key: int | None, function: _Pass, tensors: Sequence[Tensor]) -> list[Tensor]:
        if tape := self.tapes.get(key):
            return tape.play(tensors) if tape.repeatable else function(tensors)
        tape = _Tape(tensors)
        results = tape.record(function, tensors)
        self.tapes[key] = tape
        return results


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: ReplayedOp, *tensors: Tensor) -> Tensor:
        output, *saved = op.run(None, op.forward, tensors)
        ctx.save_for_backward(*saved[: op.lasting])
        ctx.op, ctx.reusable = op, saved[op.lasting :]
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(base.NO_SECOND_DERIVATIVE)
        op, tensors = ctx.op, [upstream, *ctx.saved_tensors, *ctx.reusable]
        ctx.reusable = ()
        if torch.compiler.is_compiling() or not _is_plain(upstream) or _is_watched():
            return None, *op.backward(tensors)
        return None, *op.run(len(tensors), op.backward, [x.contiguous() for x in tensors])


# Skips a wrapper that serves only `torch.func`.
_attach = super(torch.autograd.Function, _Replayed).apply
