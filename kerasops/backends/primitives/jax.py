"""The primitives on JAX, where every program is traced."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from kerasops.backends import jax_sharding
from kerasops.backends.base import Tensor, Tensors
from kerasops.backends.primitives.base import Primitives, RowProgram, Size


@functools.partial(jax.jit, static_argnums=0)
def _run(program: RowProgram, inputs: Tensors) -> Tensors:
    if not jax_sharding.may_be_sharded():
        return program.function(program.options, inputs)
    names = list(inputs)

    def on_a_shard(*shards: Tensor) -> list[Tensor]:
        results = program.function(program.options, dict(zip(names, shards, strict=True)))
        return [results[output.name] for output in program.outputs]

    splits = {
        name: ["rows" if name in program.by_row else None, *[None] * (x.ndim - 1)]
        for name, x in inputs.items()
    }
    of_outputs = [splits[output.like] for output in program.outputs]
    results = jax_sharding.per_shard(on_a_shard, [*splits.values()], of_outputs)(*inputs.values())
    return {output.name: result for output, result in zip(program.outputs, results, strict=True)}


class JaxPrimitives(Primitives):
    def is_tracing(self) -> bool:
        return True

    def take_rows(self, tensor: Tensor, indices: Tensor) -> Tensor:
        return tensor.at[indices].get(mode="promise_in_bounds")

    def row_reader(self, size: Size) -> Callable[[Tensor, Size], Tensor]:
        return lambda tensor, start: jax.lax.dynamic_slice_in_dim(tensor, start, size)

    def write_rows(self, tensor: Tensor, start: Size, rows: Tensor) -> Tensor:
        return jax.lax.dynamic_update_slice_in_dim(tensor, rows, start, 0)

    def zeros(self, shape: Sequence[Size], dtype: str, like: Tensor) -> Tensor:
        return jnp.zeros_like(like, dtype, shape)

    def matmul(self, left: Tensor, right: Tensor, dtype: str, total: Tensor = None) -> Tensor:
        product = jnp.matmul(left, right, preferred_element_type=dtype)
        return product if total is None else total + product

    def loop(
        self,
        body: Callable[[Size, Tensors], Tensors],
        state: Tensors,
        start: Size,
        stop: Size,
        step: Size,
    ) -> Tensors:
        trips = (stop - start + step - 1) // step
        return jax.lax.fori_loop(0, trips, lambda i, state: body(start + i * step, state), state)

    def on_cuda(
        self, inputs: Tensors, there: Callable[..., Tensors], elsewhere: Callable[..., Tensors]
    ) -> Tensors:
        return jax.lax.platform_dependent(inputs, cuda=there, default=elsewhere)

    def run(self, program: RowProgram, inputs: Tensors) -> Tensors:
        return _run(program, inputs)

    def value_and_gradient(
        self, function: Callable[[Tensor], Tensor], tensor: Tensor, upstream: Tensor
    ) -> tuple[Tensor, Tensor]:
        value, pull_back = jax.vjp(function, tensor)
        return value, pull_back(upstream)[0]
