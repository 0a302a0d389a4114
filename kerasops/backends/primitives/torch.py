"""The primitives on PyTorch, where a loop is Python's and `torch.compile` sees it as one op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.backends.primitives.base import Output, Primitives, RowProgram, Size

# A compiled graph names its program by a key, which says all about it: graphs are cached on disk.
_programs: dict[str, tuple[RowProgram, tuple[str, ...]]] = {}


def _register(function: Any, kind: type, options: tuple, outputs: tuple, names: tuple) -> str:
    program = RowProgram(function, kind(*options), (), tuple(Output(*each) for each in outputs))
    key = repr((function.__module__, function.__qualname__, options, outputs, names))
    _programs[key] = program, names
    return key


def _run_program(key: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    program, names = _programs[key]
    results = _run(program, dict(zip(names, tensors, strict=True)))
    return [results[output.name].contiguous() for output in program.outputs]


def _fake_program(key: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    program, names = _programs[key]
    return list(_blank_outputs(program, dict(zip(names, tensors, strict=True))).values())


def _blank_outputs(program: RowProgram, inputs: Tensors) -> Tensors:
    return {
        name: inputs[like].new_empty(inputs[like].shape, dtype=getattr(torch, dtype))
        for name, like, dtype in program.outputs
    }


_program_op = torch.library.custom_op("kerasops::run_program", _run_program, mutates_args=())
_program_op.register_fake(_fake_program)


def _run(program: RowProgram, inputs: Tensors) -> Tensors:
    # Autocast would change the types that the program has promised.
    with torch.autocast(next(iter(inputs.values())).device.type, enabled=False):
        return program.function(program.options, inputs)


class TorchPrimitives(Primitives):
    def can_wait(self, tensor: Tensor) -> bool:
        return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())

    def zeros(self, shape: Sequence[Size], dtype: str, like: Tensor) -> Tensor:
        return like.new_zeros(shape, dtype=getattr(torch, dtype))

    def blank(self, shape: Sequence[Size], dtype: str, like: Tensor) -> Tensor:
        return like.new_empty(shape, dtype=getattr(torch, dtype))

    def pad(self, tensor: Tensor, extra: Sequence[Size]) -> Tensor:
        return torch.nn.functional.pad(tensor, [n for count in extra[::-1] for n in (0, count)])

    def take_rows(self, tensor: Tensor, indices: Tensor) -> Tensor:
        return tensor.index_select(0, indices)

    def any(self, flags: Tensor, axis: int) -> Tensor:
        return flags.any(axis)

    def max_of_neighbours(self, maps: Tensor) -> Tensor:
        # Keras's padding does not export to ONNX.
        return torch.nn.functional.max_pool2d(maps.permute(0, 3, 1, 2), 3, 1, 1).permute(0, 2, 3, 1)

    def top_k(self, matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if torch.onnx.is_in_onnx_export():  # Keras's sort does not export. There this is stable.
            return matrix.topk(count)
        return super().top_k(matrix, count)

    def affine(self, left: Tensor, right: Tensor, bias: Tensor) -> Tensor:
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)

    def matmul(self, left: Tensor, right: Tensor, dtype: str, total: Tensor = None) -> Tensor:
        wide = getattr(torch, dtype)
        if not left.is_cuda:  # Only cuBLAS widens as it goes.
            left, right = left.to(wide), right.to(wide)
        options = {} if left.dtype == wide else {"out_dtype": wide}
        if total is None:
            return torch.mm(left, right, **options)
        return torch.addmm(total, left, right, **options, out=total)

    def column_sums(self, matrix: Tensor, dtype: str) -> Tensor:
        return matrix.sum(0, dtype=getattr(torch, dtype))

    def fixed_point(self, step: Callable[[Tensor], Tensor], start: Tensor, rounds: int) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.while_loop(
                lambda new, old: (new != old).any(),
                lambda new, _: (step(new), new.clone()),  # A result may not be an input.
                (step(start), start),
            )[0]
        if not torch.jit.is_tracing():
            return super().fixed_point(step, start, rounds)
        for _ in range(rounds):  # This tracer would record only the rounds that its example takes.
            start = step(start)
        return start

    def run(self, program: RowProgram, inputs: Tensors) -> Tensors:
        if any([tensor.is_meta for tensor in inputs.values()]):
            return _blank_outputs(program, inputs)
        if not torch.compiler.is_compiling():
            return _run(program, inputs)
        # With dynamic shapes a number may be symbolic, and the key needs its value.
        guard = torch.fx.experimental.symbolic_shapes.guard_scalar
        options = tuple([guard(x) if isinstance(x, int | float) else x for x in program.options])
        outputs = tuple([tuple(each) for each in program.outputs])
        key = backend.call_untraced(
            _register, program.function, type(program.options), options, outputs, tuple(inputs)
        )
        results = _program_op(key, list(inputs.values()))
        return {name: result for (name, _, _), result in zip(outputs, results, strict=True)}

    def value_and_gradient(
        self, function: Callable[[Tensor], Tensor], tensor: Tensor, upstream: Tensor
    ) -> tuple[Tensor, Tensor]:
        # A custom op runs with autograd shut out, and activation checkpointing must not take
        # this small graph for a part of its own.
        with (
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
            torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda saved: saved),
            torch.enable_grad(),
        ):
            leaf = tensor.detach().requires_grad_()
            value = function(leaf)
            return value.detach(), torch.autograd.grad(value, leaf, upstream)[0]
