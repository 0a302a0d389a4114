"""Kernels on TensorFlow: custom ops outside XLA, custom calls inside it."""

import contextlib
import contextvars
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasops import settings
from kerasops.backends import base, internals, tensorflow_xla
from kerasops.backends.base import Op, Options, Tensor, Tensors
from kerasops.native import BuildError, loader, targets
from kerasops.native.signature import select

# A backward pass may be traced outside the XLA scope of its forward pass, yet compiled with it.
_backward_in_xla = contextvars.ContextVar("backward_in_xla", default=False)
# On a GPU, eager ops that run in several threads can swap their int32 inputs: TensorFlow sends
# those to the device through one shared table (tensorflow/tensorflow#62523).
_eager_lock = threading.RLock()


@functools.cache
def _has_cuda() -> bool:
    return tf.test.is_built_with_cuda() and bool(tf.config.get_visible_devices("GPU"))


def _one_thread_at_a_time() -> contextlib.AbstractContextManager[Any]:
    return _eager_lock if tf.executing_eagerly() and _has_cuda() else contextlib.nullcontext()


def is_in_xla() -> bool:
    return _backward_in_xla.get() or internals.in_xla()


@contextlib.contextmanager
def _backward_pass(in_xla: bool) -> Iterator[None]:
    token = _backward_in_xla.set(in_xla)
    try:
        yield
    finally:
        _backward_in_xla.reset(token)


def _sizes(tensor: Tensor) -> list[Any]:
    """Ints where known, else scalar tensors."""
    return [tf.shape(tensor)[i] if size is None else size for i, size in enumerate(tensor.shape)]


@functools.lru_cache(512)
def _shape_tensor(*sizes: int) -> Tensor:
    """Converting a list costs an eager call several times what a reshape does."""
    with tf.device("CPU"):
        return tf.constant(sizes, tf.int64)


def _is_on_gpu(tensor: Tensor) -> bool:
    return "GPU" in tensor.backing_device


class _Route:
    """How to call a kernel with certain inputs, outputs and options."""

    def __init__(
        self, kernel: str, types: dict[str, tf.DType], outputs: Sequence[str], options: Options
    ) -> None:
        self.signature = signature = loader.signatures[kernel]
        self.op = f"Kerasops_{kernel}"
        self.inputs, given = select(signature.inputs, types)
        self.outputs, wanted = select(signature.outputs, outputs)
        self.attributes: dict[str, Any] = {"given": given, "wanted": wanted}
        for name, integer in signature.integer_options.items():
            self.attributes[name] = int(options[name]) if integer else float(options[name])
        self.input_types = [types[name] for name in self.inputs]
        named = {name: dtype.name for name, dtype in types.items()}
        self.output_types = list(map(tf.as_dtype, signature.output_types(named, self.outputs)))

    @functools.cached_property
    def eager_op(self) -> Callable[[list[Tensor]], list[Tensor]]:
        attributes = {**self.attributes, "sole_owner": True}
        return internals.eager_op(self.op, self.input_types, self.output_types, attributes)

    def trace(self, operands: list[Tensor]) -> list[Tensor]:
        if in_xla := is_in_xla():
            operands = list(map(tensorflow_xla.padded, operands))
        described = {
            name: (x.dtype.name, _sizes(x)) for name, x in zip(self.inputs, operands, strict=True)
        }
        specs = self.signature.infer(described, self.outputs, self.attributes.get("axis", 0))
        if in_xla:
            blanks = [tf.zeros(shape, dtype) for dtype, shape in specs]
            aliases = self.signature.aliases(self.inputs, self.outputs)
            for operand, result in aliases.items():  # Their types must agree to the letter.
                blanks[result].set_shape(operands[operand].shape)
                operands[operand].set_shape(blanks[result].shape)
            results = tensorflow_xla.custom_call(
                self.signature, operands, blanks, aliases, self.attributes
            )
        else:
            attributes = {**self.attributes, "Tout": self.output_types, "sole_owner": False}
            results = internals.trace_op(self.op, operands, attributes)
        for result, (_, shape) in zip(results, specs, strict=True):
            result.set_shape([size if isinstance(size, int) else None for size in shape])
        return results


@functools.lru_cache(512)
def _eager_route(kernel: str, types: tuple, outputs: tuple[str, ...], options: tuple) -> _Route:
    """Working a route out takes longer than the launch."""
    return _Route(kernel, dict(types), outputs, dict(options))


class TensorFlowBackend(base.Backend):
    def __init__(self) -> None:
        self._traced: weakref.WeakSet[Any] = weakref.WeakSet()

    def is_dense_tensor(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor)

    def convert(self, value: Any, like: Tensor = None) -> Tensor:
        if isinstance(value, tf.Tensor):
            return value
        if isinstance(value, tf.RaggedTensor):
            raise TypeError(
                "kerasops takes dense tensors. Received: a RaggedTensor. Pad it with "
                "`.to_tensor()`, and mark the padding with a mask or `ignore_class`."
            )
        return tf.convert_to_tensor(keras.ops.convert_to_tensor(value, sparse=False))

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tf.cast(tensor, dtype)

    def dtype(self, tensor: Tensor) -> str:
        return tensor.dtype.name

    def shape(self, tensor: Tensor) -> tuple[Any, ...]:
        if tensor.shape.rank is None:
            raise ValueError(
                f"kerasops needs to know the rank of {tensor.name}. Set it with `tf.ensure_shape`."
            )
        shape = tuple(tensor.shape)
        if any(size and size >> 31 for size in shape):  # TensorFlow holds sizes in int32.
            raise ValueError(
                "On TensorFlow an axis may hold at most 2^31 - 1 elements. "
                f"Received: shape {shape}. Split the axis with a reshape."
            )
        return shape

    def reshape(self, tensor: Tensor, shape: Sequence[Any]) -> Tensor:
        if not (tf.executing_eagerly() and all(isinstance(size, int) for size in shape)):
            return super().reshape(tensor, shape)
        tensor = self.convert(tensor)
        original = tuple(tensor.shape)
        return _with_gradient(
            lambda: tf.reshape(tensor, _shape_tensor(*shape)),
            [tensor],
            lambda upstream: [self.reshape(upstream, original)],
        )

    def confirm_shape(self, tensor: Tensor, shape: Sequence[Any]) -> Tensor:
        # XLA would drop an assertion, and a reshape compares only the number of elements.
        stacked = tf.concat([tensor[None], tf.zeros([0, *shape], tensor.dtype)], 0)
        return tf.reshape(stacked, list(shape))

    def split(self, tensor: Tensor, sizes: Sequence[int], axis: int) -> Sequence[Tensor]:
        return tf.split(tensor, sizes, axis)  # Keras's hides the sizes from shape inference.

    def concatenate(self, tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
        if not tf.executing_eagerly():
            return super().concatenate(tensors, axis)
        sizes = [x.shape[axis] for x in tensors]
        return _with_gradient(  # TensorFlow's own record of it leaks about 150 bytes.
            lambda: tf.concat(tensors, axis),
            list(tensors),
            lambda upstream: tf.split(upstream, sizes, axis),
        )

    def take_along_axis(self, tensor: Tensor, indices: Tensor, axis: int) -> Tensor:
        if not is_in_xla():
            return super().take_along_axis(tensor, indices, axis)
        # Keras's counts all elements in 32 bits, and XLA compiles the fallback beside the kernel.
        sizes, rank = _sizes(indices), len(indices.shape)
        places = [
            tf.broadcast_to(tf.reshape(tf.range(size), [-1, *[1] * (rank - 1 - at)]), sizes)
            for at, size in enumerate(sizes)
        ]
        places[axis] = tf.cast(indices, tf.int32)
        coordinates = tf.stack(places, -1)

        @tf.custom_gradient  # TensorFlow's own fails on a size that depends on data.
        def take(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            return tf.gather_nd(x, coordinates), lambda upstream: tf.tensor_scatter_nd_add(
                tf.zeros_like(x), coordinates, upstream
            )

        return take(tensor)

    def squeeze(self, tensor: Tensor, axis: int) -> Tensor:
        return tf.squeeze(tensor, axis)  # Keras's refuses an axis of unknown size.

    def to_host(self, tensor: Tensor, wait: bool = False) -> np.ndarray | None:
        if tf.is_symbolic_tensor(tensor) or not (wait or "CPU" in tensor.backing_device):
            return None
        return np.asarray(tensor)

    def replicas(self) -> int:
        return tf.distribute.get_strategy().num_replicas_in_sync

    def entry_point(self, function: base.Function) -> base.Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with _one_thread_at_a_time():
                return function(*args, **kwargs)

        return tf.autograph.experimental.do_not_convert(call)  # Rewriting our source is slow.

    def fuses(self) -> bool:
        return is_in_xla()

    def note_trace(self) -> None:
        if not tf.executing_eagerly():
            self._traced.update(internals.functions_being_traced())

    def outdate_traces(self) -> None:
        # A change in the middle of a trace is part of that trace.
        if tf.executing_eagerly() and not internals.functions_being_traced():
            while self._traced:
                internals.forget_traces(self._traced.pop())

    def raise_on_bad_labels(self, labels: Tensor, bad: Tensor, message: str) -> Tensor:
        if tf.executing_eagerly():
            return super().raise_on_bad_labels(labels, bad, message)
        # The extra entry gives an empty batch something to point at.
        flags = tf.concat([tf.reshape(tf.cast(bad, tf.int32), [-1]), [1]], 0)
        first = tf.argmax(flags)
        found = tf.reduce_any(bad)
        value = tf.gather(tf.pad(tf.reshape(tf.cast(labels, tf.float64), [-1]), [[0, 1]]), first)
        sizes = tf.maximum(tf.shape(labels, tf.int64), 1)
        place = first // tf.math.cumprod(sizes, exclusive=True, reverse=True) % sizes
        if is_in_xla():
            report = {"found": found, "value": value, "place": place}
            return self._raise_in_xla(labels, report, message)
        indices = tf.strings.reduce_join(tf.as_string(place), separator=", ")
        text = tf.strings.regex_replace(message, r"\{place\}", "(" + indices + ")")
        text = tf.strings.regex_replace(
            text, r"\{value\}", tf.as_string(value, precision=16, shortest=True)
        )
        with tf.control_dependencies([tf.debugging.Assert(~found, [text])]):
            return tf.identity(labels)

    def _raise_in_xla(self, labels: Tensor, report: Tensors, message: str) -> Tensor:
        """XLA drops assertions, so only a kernel can raise."""
        if settings.current.mode == "off" or self.obstacle(labels):
            return labels
        try:
            loader.load(targets.kernel_source("label_error"), self)
        except BuildError:
            return labels  # The loss's own kernels fail for the same cause, and report it.
        report["message"] = tf.constant(list(message.encode()), tf.uint8)
        passed = self.launch("label_error", report, ["passed"], {})["passed"]
        # The result must depend on the kernel, or XLA would drop that too.
        checked = passed | ~tensorflow_xla.kernels_apply([], on_host=False)
        return tf.where(checked, labels, tf.zeros_like(labels))

    def obstacle(self, tensor: Tensor) -> str | None:
        if tf.executing_eagerly():
            scope = internals.eager_device().device_type
        elif internals.is_saving() or internals.needs_standard_ops():
            return base.PORTABLE
        else:
            scope = tf.DeviceSpec.from_string(tf.no_op().device).device_type
        return None if _has_cuda() and scope in (None, "GPU") else base.NO_GPU

    def binding(self) -> targets.Target:
        return targets.binding(
            "tensorflow",
            f"{tf.version.VERSION} {tf.version.GIT_VERSION}",
            ["bindings/tensorflow.cc", "bindings/xla.cc"],
            lambda: [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()],
        )

    def launch(
        self, kernel: str, inputs: Tensors, outputs: Sequence[str], options: Options
    ) -> Tensors:
        if tf.executing_eagerly():
            types = tuple([(name, x.dtype) for name, x in inputs.items()])
            declared = tuple([(n, options[n]) for n in loader.signatures[kernel].integer_options])
            route = _eager_route(kernel, types, tuple(outputs), declared)
            operands = [inputs[name] for name in route.inputs]
            with _eager_lock:
                results = route.eager_op(operands)
        else:
            route = _Route(kernel, {n: x.dtype for n, x in inputs.items()}, outputs, options)
            operands = [inputs[name] for name in route.inputs]
            results = route.trace(operands)
        # A tape that does not know of the kernel would take its derivative to be zero.
        internals.record_operation(kernel, list(results), operands, _refuse_derivative)
        return dict(zip(route.outputs, results, strict=True))

    def replay_key(self, arguments: Collection[Any]) -> Hashable:
        if not tf.executing_eagerly():
            return None
        parts: list[Hashable] = [internals.eager_device(), self.replicas()]
        for x in arguments:
            if x is None:
                parts.append(None)
            elif isinstance(x, internals.EagerTensor) and _is_on_gpu(x):  # Host labels are checked.
                parts.append((tuple(x.shape), x.dtype))
            else:
                return None
        return tuple(parts)

    def attach(
        self, op: base.Passes, inputs: Tensors, extras: Sequence[str] = ()
    ) -> Sequence[Tensor]:
        if internals.ignores_custom_gradients(list(inputs.values())):
            return super().attach(op, inputs, extras)
        floats = [name for name, tensor in inputs.items() if tensor.dtype.is_floating]
        watched = [name for name in floats if internals.tape_watches([inputs[name]])]
        # A graph may be differentiated later, for any input. What nothing uses is pruned.
        needed = watched if tf.executing_eagerly() else floats
        in_xla = is_in_xla()

        @tf.custom_gradient
        def call(*tensors: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor]]]:
            # No tape is to hold the op's temporaries, yet the op may open a tape of its own.
            named = dict(zip(inputs, map(tf.stop_gradient, tensors), strict=True))
            results, saved = base.forward_pass(op, named, watched, extras)
            # A persistent tape would look for their gradients, within a `cond` or a loop.
            saved = {name: tf.stop_gradient(x) for name, x in saved.items()}

            def backward(upstream: Tensor, *unused: Tensor) -> list[Tensor]:
                upstream = tf.ensure_shape(tf.convert_to_tensor(upstream), results[0].shape)
                passed = base.take_reusable(saved) | saved
                with _backward_pass(in_xla), _one_thread_at_a_time():
                    gradients = op.backward(passed, tf.stop_gradient(upstream), needed)
                gradients = _without_derivative(gradients, [*tensors, upstream])
                return [gradients.get(name) for name in inputs]

            return list(results), backward

        return call(*inputs.values())

    def apply(self, op: Op, inputs: Tensors, on_host: bool = False) -> Tensor:
        if tf.executing_eagerly():
            return _apply_eagerly(op, inputs)
        return self.attach(_ChosenByXla(self, op, on_host) if is_in_xla() else op, inputs)[0]

    def gradients(
        self,
        function: Callable[[Tensors], Tensor],
        inputs: Tensors,
        upstream: Tensor,
        needed: Collection[str],
    ) -> Tensors:
        varied = {name: tf.identity(inputs[name]) for name in needed}
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(varied)
            output = function({**inputs, **varied})
        found = tape.gradient(output, varied, upstream, tf.UnconnectedGradients.ZERO)
        return {name: tf.convert_to_tensor(gradient) for name, gradient in found.items()}


class _ChosenByXla:
    """An op's kernels and its fallback, since a trace does not know its device or its padding."""

    def __init__(self, backend: base.Backend, op: Op, on_host: bool) -> None:
        self.backend, self.op, self.on_host = backend, op, on_host

    def forward(self, inputs: Tensors, needed: Collection[str]) -> tuple[Tensor, Tensors]:
        self.inputs = inputs
        self.usable = tensorflow_xla.kernels_apply(inputs.values(), self.on_host)
        output, saved = self.op.forward(inputs, needed)
        return tf.cond(self.usable, lambda: output, lambda: self.op.fallback(inputs)), saved

    def backward(self, saved: Tensors, upstream: Tensor, needed: Collection[str]) -> Tensors:
        # One choice each, so that XLA can drop the gradients that nothing uses.
        def chosen(name: str, gradient: Tensor) -> Tensor:
            arguments = (self.op.fallback, self.inputs, upstream, [name])
            return tf.cond(
                self.usable, lambda: gradient, lambda: self.backend.gradients(*arguments)[name]
            )

        gradients = self.op.backward(saved, upstream, needed)
        return {name: chosen(name, gradient) for name, gradient in gradients.items()}


def _with_gradient(
    forward: Callable[[], Tensor], inputs: list[Tensor], backward: Callable[[Tensor], list[Tensor]]
) -> Tensor:
    """An eager op whose gradient takes its turn among threads.

    `tf.custom_gradient` would do, at several times the cost of a launch.
    """

    def in_turn(upstream: Tensor) -> list[Tensor]:
        with _one_thread_at_a_time():
            return backward(tf.convert_to_tensor(upstream))

    with internals.stop_recording():
        output = forward()
    internals.record_operation("Kerasops", [output], inputs, in_turn)
    return output


def _apply_eagerly(op: Op, inputs: Tensors) -> Tensor:
    needed = [name for name, tensor in inputs.items() if internals.tape_watches([tensor])]
    names = list(inputs)
    saved: Tensors = {}

    def forward() -> Tensor:
        output, kept = op.forward(inputs, needed)
        saved.update(kept)
        return output

    def backward(upstream: Tensor) -> list[Tensor]:
        reusable = base.take_reusable(saved)
        if not tf.executing_eagerly():
            reusable = {}  # As in a Jacobian, which runs this pass many times.
        gradients = op.backward(saved | reusable, upstream, needed)
        return [gradients.get(name) for name in names]

    return _with_gradient(forward, list(inputs.values()), backward)


def _without_derivative(gradients: Tensors, sources: list[Tensor]) -> Tensors:
    """Graphs and tapes would take the derivative of a backward pass to be zero."""
    if not tf.executing_eagerly():
        gradients = {
            name: tf.raw_ops.PreventGradient(input=x, message=base.NO_SECOND_DERIVATIVE)
            for name, x in gradients.items()
        }
    internals.record_operation("Kerasops", [*gradients.values()], sources, _refuse_derivative)
    return gradients


def _refuse_derivative(*upstreams: Tensor) -> None:
    raise LookupError(base.NO_SECOND_DERIVATIVE)
