"""Lets the functions in `kerasops.ops` take `KerasTensor`s, and be saved in a model."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import keras
import numpy as np

from kerasops.backends import backend
from kerasops.backends.base import Tensor
from kerasops.ops.common import dispatch
from kerasops.ops.common.layout import checked_data_format

_Parameters = ParamSpec("_Parameters")
# A saved file can name only these.
_functions: dict[str, tuple[Callable[..., Tensor], Callable[..., keras.KerasTensor] | None]] = {}


@keras.saving.register_keras_serializable("kerasops")
class Function(keras.Operation):
    """A node of a functional model that calls one function of `kerasops.ops`."""

    def __init__(self, function: str, name: str | None = None) -> None:
        super().__init__(name=name)
        if function not in _functions:
            raise ValueError(f"`kerasops.ops` has no function {function!r}.")
        self.function = function

    def call(self, *args: Any, **kwargs: Any) -> Tensor:
        return _functions[self.function][0](*args, **kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        if output_spec := _functions[self.function][1]:
            return output_spec(*args, **kwargs)
        # Keras would trace the numbers within options too, so they stay out of its sight.
        leaves = keras.tree.flatten((args, kwargs))

        def call(*tensors: Tensor) -> Tensor:
            rest = iter(tensors)
            filled = [next(rest) if _is_symbolic(leaf) else leaf for leaf in leaves]
            positional, named = keras.tree.pack_sequence_as((args, kwargs), filled)
            return self.call(*positional, **named)

        traced = keras.Operation(name=self.function)
        traced.call = call
        with dispatch.shapes_only():
            return traced.compute_output_spec(*filter(_is_symbolic, leaves))

    def get_config(self) -> dict[str, Any]:
        return {"function": self.function, "name": self.name}


def symbolic(
    output_spec: Callable[..., keras.KerasTensor] | None = None,
) -> Callable[[Callable[_Parameters, Tensor]], Callable[_Parameters, Tensor]]:
    """`output_spec` takes the function's arguments. Without it, Keras traces the fallback."""

    def decorate(function: Callable[_Parameters, Tensor]) -> Callable[_Parameters, Tensor]:
        _functions[function.__name__] = (backend.entry_point(function), output_spec)

        @keras.saving.register_keras_serializable("kerasops")
        @backend.entry_point
        @functools.wraps(function)
        def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Tensor:
            if any(map(_is_symbolic, [*args, *kwargs.values()])):
                return _node(function, list(args), dict(kwargs))
            return function(*args, **kwargs)

        return wrapper

    return decorate


def _node(function: Callable[..., Tensor], args: list[Any], kwargs: dict[str, Any]) -> Tensor:
    # Keras's global format may be another when the model runs, or is loaded.
    names = list(inspect.signature(function).parameters)
    if "data_format" in names[: len(args)]:
        place = names.index("data_format")
        args[place] = checked_data_format(args[place])
    elif "data_format" in names:
        kwargs["data_format"] = checked_data_format(kwargs.get("data_format"))
    named = {name: _savable(value) for name, value in kwargs.items()}
    return Function(function.__name__).symbolic_call(*map(_savable, args), **named)


def _savable(value: Any) -> Any:
    """JSON takes no NumPy number as a key."""
    if not hasattr(value, "items"):
        return value
    return {np.asarray(key).item(): entry for key, entry in value.items()}


def _is_symbolic(value: Any) -> bool:
    first = value[0] if isinstance(value, (list, tuple)) and value else value
    return isinstance(first, keras.KerasTensor)
