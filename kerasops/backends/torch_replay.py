"""Repeats an op's launches without its Python or torch's dispatcher.

On a small input those two take several times as long as the kernels.
"""

import ctypes
import functools
import struct
import threading
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch

from kerasops.backends.base import Op, Tensor, Tensors
from kerasops.native.loader import signatures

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
    if torch.compiler.is_compiling() or _is_watched():
        return None
    parts: list[Hashable] = []
    for x in arguments:
        if x is None:
            parts.append(None)
        elif _is_plain(x) and x.is_contiguous():
            parts.append((x.shape, x.dtype, x.device))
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


def note_launch(kernel: str, inputs: Tensors, results: Tensors) -> None:
    if tape := getattr(_recording, "tape", None):
        tape.add(kernel, inputs, results)


class _Tape:
    """The launches of one call of a function. Tensors go by their place in a growing list."""

    def __init__(self, inputs: Tensors) -> None:
        self.steps: list[tuple[Any, ...]] = []
        self.returned: list[tuple[str, int]] = []
        self.seen: list[Tensor] = list(inputs.values())
        # Not if the function does anything but launch kernels.
        self.repeatable = len(set(map(id, self.seen))) == len(self.seen)

    def place(self, tensor: Tensor) -> int:
        found = [index for index, seen in enumerate(self.seen) if seen is tensor]
        self.repeatable &= bool(found) and tensor.is_contiguous()
        return found[0] if found else -1

    def add(self, kernel: str, inputs: Tensors, results: Tensors) -> None:
        signature = signatures[kernel]
        given = [inputs[name] for name in signature.inputs if inputs.get(name) is not None]
        places = list(map(self.place, given))
        outputs = [results[name] for name in signature.outputs if name in results]
        fresh = [x for x in outputs if not any(x is y for y in given)]
        self.seen += fresh
        places += map(self.place, outputs)
        allocations = [(x.shape, x.dtype) for x in fresh]
        if signature.workspace_bytes:
            allocations.append(((signature.workspace_bytes,), torch.uint8))
            places.append(len(self.seen))
            self.seen.append(None)
        call = ctypes.c_void_p(_binding.kerasops_keep_last_call())
        weakref.finalize(self, _binding.kerasops_drop_call, call)
        self.steps.append((allocations, call, struct.Struct(f"{len(places)}P").pack, places))

    def record(self, function: Callable[[], Tensors]) -> Tensors:
        _recording.tape = self
        try:
            results = function()
        finally:
            _recording.tape = None
        self.returned = [(name, self.place(tensor)) for name, tensor in results.items()]
        self.seen = []
        return results

    def play(self, inputs: Tensors) -> Tensors:
        values = list(inputs.values())
        new_empty = values[0].new_empty
        for allocations, call, pack, places in self.steps:
            for shape, dtype in allocations:
                values.append(new_empty(shape, dtype=dtype))
            pointers = pack(*[values[place].data_ptr() for place in places])
            if error := _binding.kerasops_repeat_call(call, pointers):
                raise RuntimeError(error.decode())
        return {name: values[place] for name, place in self.returned}


class ReplayedOp:
    """An op for inputs that `describe` finds equal."""

    def __init__(self, op: Op) -> None:
        self.op, self.source, self.fallback = op, op.source, op.fallback
        self.tapes: dict[Hashable, _Tape] = {}

    def forward(self, inputs: Tensors, needed: Collection[str]) -> tuple[Tensor, Tensors]:
        def run() -> Tensors:
            output, saved = self.op.forward(inputs, needed)
            return {**saved, "": output}

        saved = self._run(tuple(needed), inputs, run)
        return saved.pop(""), saved

    def backward(self, saved: Tensors, upstream: Tensor, needed: Collection[str]) -> Tensors:
        if torch.compiler.is_compiling() or not _is_plain(upstream) or _is_watched():
            return self.op.backward(saved, upstream, needed)
        inputs = {name: x.contiguous() for name, x in saved.items()}
        upstream = upstream.contiguous()
        return self._run(
            (*needed, None, *saved),
            {**inputs, "": upstream},
            lambda: self.op.backward(inputs, upstream, needed),
        )

    def _run(self, key: Hashable, inputs: Tensors, function: Callable[[], Tensors]) -> Tensors:
        if tape := self.tapes.get(key):
            return tape.play(inputs) if tape.repeatable else function()
        tape = _Tape(inputs)
        results = tape.record(function)
        self.tapes[key] = tape
        return results
