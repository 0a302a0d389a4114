"""The primitives on TensorFlow: eager, in a graph, and under XLA."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from kerasops.backends import tensorflow_xla
from kerasops.backends.base import Tensor, Tensors
from kerasops.backends.primitives.base import Primitives, Size
from kerasops.backends.tensorflow import is_in_xla


class _Transposed(NamedTuple):
    matrix: Tensor


class TensorFlowPrimitives(Primitives):
    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def row_count(self, tensor: Tensor) -> Size:
        if tensor.shape[0] is not None:
            return tensor.shape[0]
        return tf.shape(tensorflow_xla.padded(tensor) if is_in_xla() else tensor)[0]

    def zeros(self, shape: Sequence[Size], dtype: str, like: Tensor) -> Tensor:
        if tf.executing_eagerly() or is_in_xla():
            return tf.zeros(shape, dtype)
        # A graph would fold those into a constant, which it then refuses beyond 2 GiB.
        return tf.raw_ops.Empty(shape=shape, dtype=dtype, init=True)

    def pad(self, tensor: Tensor, extra: Sequence[Size]) -> Tensor:
        return tf.pad(
            tensor, [(0, count) for count in extra], constant_values=tf.zeros([], tensor.dtype)
        )

    def take_rows(self, tensor: Tensor, indices: Tensor) -> Tensor:
        return tf.gather(tensor, indices)

    def row_reader(self, size: Size) -> Callable[[Tensor, Size], Tensor]:
        if tf.executing_eagerly():
            return super().row_reader(size)
        # Inside a loop XLA knows the shape of this, where it may not know the value of `size`.
        offsets = tf.range(size)
        return lambda tensor, start: tf.gather(tensor, start + offsets)

    def write_rows(self, tensor: Tensor, start: Size, rows: Tensor) -> Tensor:
        if is_in_xla():
            corner = tf.stack([start, *[0] * (tensor.shape.rank - 1)])
            return tf.ensure_shape(keras.ops.slice_update(tensor, corner, rows), tensor.shape)
        indices = start + tf.range(tf.shape(rows)[0])
        return tf.tensor_scatter_nd_update(tensor, indices[:, None], rows)

    def transposed(self, matrix: Tensor) -> Any:
        return _Transposed(matrix)

    def matmul(self, left: Tensor, right: Tensor, dtype: str, total: Tensor = None) -> Tensor:
        flipped = [isinstance(operand, _Transposed) for operand in (left, right)]
        left, right = (x.matrix if isinstance(x, _Transposed) else x for x in (left, right))
        if is_in_xla():
            product = tf.matmul(left, right, *flipped, output_type=tf.as_dtype(dtype))
        elif left.dtype == tf.float16:  # A product rounded to float16 could overflow.
            product = tf.matmul(tf.cast(left, dtype), tf.cast(right, dtype), *flipped)
        else:
            product = tf.cast(tf.matmul(left, right, *flipped), dtype)
        return product if total is None else total + product

    def column_sums(self, matrix: Tensor, dtype: str) -> Tensor:
        if is_in_xla() or matrix.dtype == tf.float16:
            return super().column_sums(matrix, dtype)
        # A cast would be a second, wider chunk, and `reduce_sum` adds in the matrix's own type.
        return self.matmul(tf.ones([1, tf.shape(matrix)[0]], matrix.dtype), matrix, dtype)[0]

    def loop(
        self,
        body: Callable[[Size, Tensors], Tensors],
        state: Tensors,
        start: Size,
        stop: Size,
        step: Size,
    ) -> Tensors:
        if tf.executing_eagerly():
            return super().loop(body, state, start, stop, step)

        def trip(at: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
            results = body(at, dict(state))
            return at + step, {n: tf.ensure_shape(results[n], x.shape) for n, x in state.items()}

        # Trips that overlap would each hold their temporaries.
        return tf.while_loop(lambda at, _: at < stop, trip, (start, state), parallel_iterations=1)[
            1
        ]

    def on_cuda(
        self, inputs: Tensors, there: Callable[..., Tensors], elsewhere: Callable[..., Tensors]
    ) -> Tensors:
        results = there(inputs)
        if not is_in_xla():
            return results
        usable = tensorflow_xla.kernels_apply([], on_host=False)
        return tf.cond(usable, lambda: results, lambda: elsewhere(inputs))

    def value_and_gradient(
        self, function: Callable[[Tensor], Tensor], tensor: Tensor, upstream: Tensor
    ) -> tuple[Tensor, Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(tensor)
            value = function(tensor)
        return value, tf.convert_to_tensor(tape.gradient(value, tensor, upstream))
