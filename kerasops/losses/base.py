"""The Keras side of every loss."""

from typing import Any

import keras

from kerasops.backends import backend, internals
from kerasops.backends.base import Tensor
from kerasops.ops.common.loss import Criterion, evaluate


class CriterionLoss(keras.losses.Loss):
    def __init__(
        self, criterion: Criterion, reduction: str | None, name: str | None, dtype: Any
    ) -> None:
        super().__init__(name=name, reduction=reduction, dtype=dtype)
        self.criterion = criterion
        self._saved_dtype = None if dtype is None else self.dtype

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.call is not CriterionLoss.call and cls.__call__ is CriterionLoss.__call__:
            raise TypeError(
                f"`{cls.__name__}.call` would never run, since a kerasops loss reduces within its "
                "kernel. Override `__call__`, or subclass `keras.losses.Loss` and call the "
                "function in `kerasops.ops` from there."
            )

    def __getattr__(self, name: str) -> Any:
        """The options read as attributes, as in Keras's losses."""
        options = self._options()
        return options[name] if name in options else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._options():
            raise AttributeError(f"`{name}` is fixed. Make a new loss with `{name}={value!r}`.")
        super().__setattr__(name, value)

    def _options(self) -> dict[str, Any]:
        return self.criterion.get_config() if "criterion" in vars(self) else {}

    # Keras's own `__call__` would round labels and predictions to the loss's dtype.
    @backend.entry_point
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        if isinstance(y_pred, keras.KerasTensor):
            raise TypeError(
                f"`{type(self).__name__}` needs values. Received: a KerasTensor. Within a "
                "functional model, call the loss's function in `kerasops.ops`."
            )
        mask = internals.get_keras_mask(y_pred)
        return evaluate(self.criterion, y_true, y_pred, sample_weight, mask, self.reduction)

    def call(self, y_true: Any, y_pred: Any) -> Tensor:
        """The per-sample losses, with no weights or mask."""
        return evaluate(self.criterion, y_true, y_pred)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "dtype": self._saved_dtype, **self.criterion.get_config()}
