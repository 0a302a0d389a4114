"""The primitives in `keras.ops`, for a backend that has no gradients and traces nothing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors

# An int, or a scalar tensor where a trace does not know the number.
Size = Any


class Output(NamedTuple):
    name: str
    like: str  # The input whose shape it has.
    dtype: str


class RowProgram(NamedTuple):
    """`function(options, inputs)`, which may be given the rows in parts.

    An output shaped like one of `by_row` is then the parts joined; any other is their sum.
    """

    function: Callable[[Any, Tensors], Tensors]
    options: Any  # A named tuple of constants.
    by_row: tuple[str, ...]  # The inputs whose first axis is the rows.
    outputs: tuple[Output, ...]


class Primitives:
    def is_tracing(self) -> bool:
        """Whether a `RowProgram` is traced, so that its sizes cannot depend on the data."""
        return False

    def can_wait(self, tensor: Tensor) -> bool:
        """Whether a `RowProgram` may wait for the device, or loop as often as the data says."""
        return True

    def row_count(self, tensor: Tensor) -> Size:
        """The size of the first axis; its upper bound, if it depends on the data."""
        return tensor.shape[0]

    def zeros(self, shape: Sequence[Size], dtype: str, like: Tensor) -> Tensor:
        return ops.zeros(shape, dtype)

    def blank(self, shape: Sequence[Size], dtype: str, like: Tensor) -> Tensor:
        """A tensor that is about to be overwritten."""
        return self.zeros(shape, dtype, like)

    def pad(self, tensor: Tensor, extra: Sequence[Size]) -> Tensor:
        """Appends this many zeros along each axis."""
        return ops.pad(tensor, [(0, count) for count in extra])

    def take_rows(self, tensor: Tensor, indices: Tensor) -> Tensor:
        """All indices must be in range."""
        return ops.take(tensor, indices, axis=0)

    def any(self, flags: Tensor, axis: int) -> Tensor:
        return ops.any(flags, axis)

    def max_of_neighbours(self, maps: Tensor) -> Tensor:
        """The maximum of the 3 by 3 cells around each one of `(N, H, W, C)`."""
        return ops.max_pool(maps, 3, 1, "same", "channels_last")

    def top_k(self, matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each row's highest values and their indices. At a tie, the lower index comes first."""
        return ops.top_k(matrix, count)

    def row_reader(self, size: Size) -> Callable[[Tensor, Size], Tensor]:
        """From a tensor and a start to `size` rows. Only untraced may they reach past the end."""
        return lambda tensor, start: tensor[start : start + size]

    def write_rows(self, tensor: Tensor, start: Size, rows: Tensor) -> Tensor:
        """Returns the tensor with these rows in it, and may do so in place."""
        tensor[start : start + rows.shape[0]] = rows
        return tensor

    def affine(self, left: Tensor, right: Tensor, bias: Tensor) -> Tensor:
        """`left @ right + bias` in their one type. `bias` is a vector, or None."""
        product = self.matmul(left, right, backend.dtype(left))
        return product if bias is None else product + bias

    def matmul(self, left: Tensor, right: Tensor, dtype: str, total: Tensor = None) -> Tensor:
        """`total + left @ right` in `dtype`, which may be wider. It may overwrite `total`."""
        product = ops.matmul(backend.cast(left, dtype), backend.cast(right, dtype))
        return product if total is None else total + product

    def transposed(self, matrix: Tensor) -> Any:
        """An operand for `matmul` and `affine`, made without a copy."""
        return matrix.T

    def column_sums(self, matrix: Tensor, dtype: str) -> Tensor:
        return ops.sum(backend.cast(matrix, dtype), axis=0)

    def loop(
        self,
        body: Callable[[Size, Tensors], Tensors],
        state: Tensors,
        start: Size,
        stop: Size,
        step: Size,
    ) -> Tensors:
        """`state = body(at, state)` over a range. If traced, the state must keep its shapes."""
        for at in range(start, stop, step):
            state = body(at, state)
        return state

    def fixed_point(self, step: Callable[[Tensor], Tensor], start: Tensor, rounds: int) -> Tensor:
        """Applies `step` until it changes nothing, which so many rounds must bring about.

        `step` may not call `keras.ops`: torch must trace it whole, and cannot on Keras 3.12.
        """

        def changed(new: Tensor, old: Tensor) -> Tensor:
            return ops.any(new != old)

        first = step(start), start
        return ops.while_loop(changed, lambda new, _: (step(new), new), first, rounds)[0]

    def on_cuda(
        self, inputs: Tensors, there: Callable[..., Tensors], elsewhere: Callable[..., Tensors]
    ) -> Tensors:
        """Calls `there(inputs)`, unless the trace turns out to be compiled for another device."""
        return there(inputs)

    def run(self, program: RowProgram, inputs: Tensors) -> Tensors:
        """Runs the program, with no gradient, on the rows that each device holds."""
        return program.function(program.options, inputs)

    def value_and_gradient(
        self, function: Callable[[Tensor], Tensor], tensor: Tensor, upstream: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Differentiates a function in `keras.ops`, for use inside a `RowProgram`."""
        raise NotImplementedError
