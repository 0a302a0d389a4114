"""Everything private to Keras or TensorFlow that kerasops uses. tests/test_internals.py pins it."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.backend.common.tensor_attributes import get_tensor_attr, set_tensor_attr
from keras.src.utils.python_utils import default as counts_as_default

# Keras's softmax and sigmoid activations leave their input on their output, under this name.
LOGITS = "_keras_logits"
_VECTORIZED_MAP = "tensorflow.python.ops.parallel_for."

__all__ = [
    "LOGITS",
    "counts_as_default",
    "get_keras_mask",
    "get_tensor_attr",
    "in_symbolic_scope",
    "set_keras_mask",
    "set_tensor_attr",
]


def nested_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and all within it, in an order that its construction fixes."""
    return layer._flatten_layers()


def build_at_init(layer: keras.Layer) -> None:
    """Marks a layer without weights as built, unless a subclass has given it a `build`."""
    layer._build_at_init()


def set_direction(metric: keras.Metric, better: str) -> None:
    """Tells callbacks such as `EarlyStopping` whether "up" or "down" is better."""
    metric._direction = better


def producer(tensor: keras.KerasTensor) -> tuple[keras.Operation, tuple, dict]:
    """The operation that made a tensor of a functional model, and that call's arguments."""
    operation, index, _ = tensor._keras_history
    given = operation._inbound_nodes[index].arguments
    return operation, given.args, given.kwargs


def forget_compiled_metrics(model: keras.Model) -> None:
    """Keras's `compile` keeps the last call's metrics if it is given none."""
    model._compile_metrics = None


def build_compiled_metrics(model: keras.Model) -> None:
    """For a model with one output whose metrics are objects, which Keras will not update."""
    unused = keras.KerasTensor(())
    model._compile_metrics.build(unused, unused)


def callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def in_jax_train_step() -> bool:
    """There, metrics get the model's output without its mask and without a softmax's logits."""
    places = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in callers())
    return ("keras.src.backend.jax.trainer", "train_step") in places


def _called_from(*modules: str) -> bool:
    return any(frame.f_globals.get("__name__", "").startswith(modules) for frame in callers())


def needs_standard_ops() -> bool:
    """Whether `model.export`, `tf.data` or `tf.vectorized_map` is tracing. None sets a flag."""
    return _called_from(
        "keras.src.export.", "tensorflow.python.data.ops.structured_function", _VECTORIZED_MAP
    )


if keras.backend.backend() == "tensorflow":
    import tensorflow as tf
    from tensorflow.compiler.tf2xla.ops import gen_xla_ops
    from tensorflow.python.eager import context, execute, forwardprop_util, record
    from tensorflow.python.framework import op_def_library
    from tensorflow.python.ops import control_flow_util
    from tensorflow.python.saved_model import save_context

    EagerTensor = tf.__internal__.EagerTensor
    xla_call_module = gen_xla_ops.xla_call_module
    xla_padded = gen_xla_ops.xla_remove_dynamic_dimension_size
    tape_watches = record.should_record_backprop
    record_operation = record.record_operation
    stop_recording = record.stop_recording
    is_saving = save_context.in_save_context

    def in_xla() -> bool:
        return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(
            tf.compat.v1.get_default_graph()
        )

    def ignores_custom_gradients(inputs: list) -> bool:
        """`tf.vectorized_map` drops them, and forward mode has no use for them."""
        return bool(forwardprop_util.pack_tangents(inputs).tangents) or _called_from(
            _VECTORIZED_MAP
        )

    def eager_device() -> tf.DeviceSpec:
        """That of the enclosing `tf.device` scope."""
        return context.context().device_spec

    def trace_op(name: str, inputs: list, attributes: dict) -> list:
        """Adds an op that was registered too late to get a generated wrapper."""
        return op_def_library._apply_op_helper(name, inputs=inputs, **attributes)[3]

    def eager_op(
        name: str, input_types: list, output_types: list, attributes: dict
    ) -> Callable[[list], list]:
        """A function that runs such an op."""
        types = {"Tin": input_types, "Tout": output_types}
        numbered = {key: [t.as_datatype_enum for t in value] for key, value in types.items()}
        flat = tuple(item for pair in {**attributes, **numbered}.items() for item in pair)
        op, count = name.encode(), len(output_types)
        return lambda inputs: execute.execute(op, count, inputs, flat, context.context())

    def functions_being_traced() -> list:
        owners = (
            frame.f_locals.get("self")
            for frame in callers()
            if frame.f_globals.get("__name__", "").endswith(".polymorphic_function")
        )
        return [owner for owner in owners if hasattr(owner, "_function_cache")]

    def forget_traces(function: tf.types.experimental.PolymorphicFunction) -> None:
        function._function_cache.clear()
