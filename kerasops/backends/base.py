"""What ops and backends know of each other."""

import contextlib
import ctypes
import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import keras
import numpy as np

from kerasops.native import BuildError
from kerasops.native.signature import Signature
from kerasops.native.targets import Target

Tensor = Any
Tensors = dict[str, Tensor]
Options = Mapping[str, Any]
Replay = Callable[[Sequence[Tensor]], Tensor]  # Takes an op's inputs in their order.
Function = TypeVar("Function", bound=Callable[..., Any])

# A saved tensor whose name starts so goes to the first backward pass only, which may overwrite it.
REUSE = "reuse"
# A GPU's cache holds a tensor of fewer elements, so that a second read of it costs little.
LARGE = 1 << 22
NO_GPU = "the computation is not on a CUDA GPU"
# `require` does not object to this one: exports, `tf.data` and `vectorized_map` need standard ops.
PORTABLE = "the trace must hold only standard ops"
NO_SECOND_DERIVATIVE = (
    "The kerasops kernels and the fused head have no second derivative. To get one, run the "
    "forward pass unfused, under `kerasops.kernel_mode('off')`."
)


class Passes(Protocol):
    """One call of an op with a gradient of its own. It keeps options only, never tensors."""

    def forward(self, inputs: Tensors, needed: Collection[str]) -> tuple[Tensor, Tensors]:
        """The result, and what `backward` needs.

        `needed` is a hint: the inputs whose gradients will be asked for. Others may be, too.
        """

    def backward(self, saved: Tensors, upstream: Tensor, needed: Collection[str]) -> Tensors:
        """The gradients of the `needed` inputs."""


class Op(Passes, Protocol):
    """An op whose passes call kernels."""

    source: str  # Its file in custom_ops/kernels, without the suffix; empty if it has none.

    def fallback(self, inputs: Tensors) -> Tensor:
        """The result in `keras.ops`, which the framework differentiates."""


class Backend:
    """Serves any Keras backend that has no kernels; the subclasses add them."""

    # Whether `keras.ops.log_softmax` is one pass, and so beats the same steps written out.
    fuses_log_softmax = False

    def is_dense_tensor(self, value: Any) -> bool:
        return keras.ops.is_tensor(value)

    def convert(self, value: Any, like: Tensor = None) -> Tensor:
        """A tensor, on the device of `like`. One that is a tensor already keeps its type."""
        return keras.ops.convert_to_tensor(value)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """Unlike `keras.ops.cast`, it never passes through 32 bits on the way."""
        return keras.ops.cast(tensor, dtype)

    def dtype(self, tensor: Tensor) -> str:
        return keras.backend.standardize_dtype(tensor.dtype)

    def shape(self, tensor: Tensor) -> tuple[Any, ...]:
        """The shape as far as it is known while tracing; an unknown size is None."""
        return tuple(tensor.shape)

    def is_small(self, tensor: Tensor) -> bool:
        """Whether it is known to have fewer than `LARGE` elements."""
        shape = self.shape(tensor)
        return None not in shape and math.prod(shape) < LARGE

    def reshape(self, tensor: Tensor, shape: Sequence[Any]) -> Tensor:
        return keras.ops.reshape(tensor, shape)

    def confirm_shape(self, tensor: Tensor, shape: Sequence[Any]) -> Tensor:
        """The tensor. The step fails if a size that was unknown while tracing turns out wrong."""
        return tensor

    def take_along_axis(self, tensor: Tensor, indices: Tensor, axis: int) -> Tensor:
        """For indices that are in range, and match the tensor on the other axes."""
        return keras.ops.take_along_axis(tensor, indices, axis)

    def split(self, tensor: Tensor, sizes: Sequence[int], axis: int) -> Sequence[Tensor]:
        """Its gradient is one concatenation, where each slice's would be as large as the tensor."""
        return keras.ops.split(tensor, np.cumsum(sizes[:-1]).tolist(), axis)

    def concatenate(self, tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
        return keras.ops.concatenate(tensors, axis)

    def squeeze(self, tensor: Tensor, axis: int) -> Tensor:
        """Keeps 64-bit types, as `reshape` does."""
        return keras.ops.squeeze(tensor, axis)

    def own_cummax(self, tensor: Tensor, axis: int) -> Tensor | None:
        """The framework's running maximum, if that is fast here. The first of a tie counts."""
        return None

    def constant(self, values: np.ndarray, like: Tensor, cache: dict[Any, Tensor]) -> Tensor:
        """The values on the device of `like`; `cache` may keep them there between calls."""
        return self.convert(values, like)

    def to_host(self, tensor: Tensor, wait: bool = False) -> np.ndarray | None:
        """The values, or None if they are traced, or on a device and `wait` is false."""
        return None if keras.backend.backend() != "numpy" else np.asarray(tensor)

    def keep_float64(self) -> contextlib.AbstractContextManager[None]:
        """A context in which `keras.ops` does not narrow float64."""
        return contextlib.nullcontext()

    def replicas(self) -> int:
        """The number that Keras divides a mean loss by, since it then sums over replicas."""
        return 1

    def entry_point(self, function: Function) -> Function:
        """A decorator for where a call enters kerasops."""
        return function

    def fuses(self) -> bool:
        """Whether a compiler may merge the elementwise ops that are called here."""
        return False

    def fuses_ops_on(self, tensor: Tensor) -> bool:
        """`fuses`, unless the tensor shows that this call is not being compiled."""
        return self.fuses()

    def note_trace(self) -> None:
        """Records that the step being traced, if any, depends on the settings."""

    def outdate_traces(self) -> None:
        """Makes steps that were traced under other settings trace again."""

    def raise_on_bad_labels(self, labels: Tensor, bad: Tensor, message: str) -> Tensor:
        """Returns the labels; when the step runs, it raises if any is `bad`.

        `message` has the fields `{value}` and `{place}`.
        """
        to_numpy = keras.ops.convert_to_numpy
        raise_first_bad_label(to_numpy(labels), to_numpy(bad), message)
        return labels

    def obstacle(self, tensor: Tensor) -> str | None:
        """Why kernels cannot work on this tensor here, if so."""
        return f"the {keras.backend.backend()} backend has no kernels"

    def call_untraced(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a function for real, even while the framework compiles the caller."""
        return function(*arguments)

    def binding(self) -> Target:
        raise BuildError(f"the {keras.backend.backend()} backend has no kernels.")

    def register(self, signature: Signature, binding: ctypes.CDLL) -> None:
        """Does the part of a kernel's registration that is in Python."""

    def launch(
        self, kernel: str, inputs: Tensors, outputs: Sequence[str], options: Options
    ) -> Tensors:
        """Runs a loaded kernel, with no gradient. All go by their names in its signature."""
        raise NotImplementedError

    def launch_ahead(
        self, kernel: str, inputs: Tensors, outputs: Sequence[str], options: Options
    ) -> Tensors:
        """`launch`, but the last output comes as `REUSE`: fit only to be a later launch's input.

        Where that would not pay, only the first output comes.
        """
        results = self.launch(kernel, inputs, outputs, options)
        results[REUSE] = results.pop(outputs[-1])
        return results

    def enclose(self, function: Callable[[Tensors], Tensor], inputs: Tensors) -> Tensor:
        """`function(inputs)`, on either path, shielded from how the caller shards the inputs."""
        return function(inputs)

    def replay_key(self, arguments: Collection[Any]) -> Hashable:
        """Equal for arguments that lead to the same launches. None if those cannot be replayed."""
        return None

    def replayed(self, op: Op, inputs: Tensors) -> Replay:
        """`apply` with less work on the host, for tensors with the `replay_key` of these inputs."""
        names = list(inputs)
        return lambda tensors: self.apply(op, dict(zip(names, tensors, strict=True)))

    def attach(self, op: Passes, inputs: Tensors, extras: Sequence[str] = ()) -> Sequence[Tensor]:
        """The result of `op.forward`, with `op.backward` as its gradient.

        After it come the saved tensors named in `extras`, which have no gradient.
        """
        return forward_pass(op, inputs, (), extras)[0]

    def apply(self, op: Op, inputs: Tensors, on_host: bool = False) -> Tensor:
        """The result of the op's passes; of its fallback where a trace turns out to need that.

        `on_host` says that the op's kernels are those for tests, which run on the CPU.
        """
        return self.attach(op, inputs)[0]

    def gradients(
        self,
        function: Callable[[Tensors], Tensor],
        inputs: Tensors,
        upstream: Tensor,
        needed: Collection[str],
    ) -> Tensors:
        """Differentiates a function in `keras.ops`, for use inside a backward pass."""
        raise NotImplementedError


def forward_pass(
    op: Passes, inputs: Tensors, needed: Collection[str], extras: Sequence[str]
) -> tuple[tuple[Tensor, ...], Tensors]:
    """The results of `Backend.attach`, and what is left for the backward pass."""
    output, saved = op.forward(inputs, needed)
    return (output, *[saved.pop(name) for name in extras]), saved


def take_reusable(saved: Tensors) -> Tensors:
    """Removes what only one backward pass may have, and returns it."""
    return {name: saved.pop(name) for name in list(saved) if name.startswith(REUSE)}


# Keras has one setting for all threads, so the last to leave restores what the first one found.
_x64_modes: list[str] = []
_x64_lock = threading.Lock()


@contextlib.contextmanager
def explicit_x64(lock: Any = _x64_lock) -> Iterator[None]:
    """Stops Keras from narrowing 64-bit tensors, which it does since 3.16."""
    if not hasattr(keras.config, "x64_mode"):
        yield
        return
    with lock:
        _x64_modes.append(keras.config.x64_mode())
        keras.config.set_x64_mode("explicit_x64")
    try:
        yield
    finally:
        with lock:
            keras.config.set_x64_mode(_x64_modes.pop())


def raise_first_bad_label(labels: np.ndarray, bad: np.ndarray, message: str) -> None:
    if bad.any():
        place = np.unravel_index(np.argmax(bad), bad.shape)
        value = np.asarray(labels)[place].item()
        raise ValueError(message.format(value=value, place=f"({', '.join(map(str, place))})"))
