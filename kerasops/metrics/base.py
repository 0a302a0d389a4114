"""The Keras side of every metric."""

from typing import Any, Literal

import keras
from keras import ops

from kerasops.backends import internals
from kerasops.backends.base import Tensor
from kerasops.ops.common import arguments


class WideMean(keras.metrics.Mean):
    """A mean over all batches, with sums in 32 bits or more: in 16 they would stop growing."""

    def __init__(self, name: str | None, dtype: Any, better: Literal["up", "down"]) -> None:
        asked = keras.dtype_policies.get(dtype or keras.config.floatx()).compute_dtype
        super().__init__(name=name, dtype="float64" if asked == "float64" else "float32")
        internals.set_direction(self, better)

    def add_sums(self, total: Tensor, count: Tensor) -> None:
        with arguments.keeping(self.dtype):
            self.total.assign_add(ops.cast(total, self.dtype))
            self.count.assign_add(ops.cast(count, self.dtype))

    def result(self) -> Tensor:
        with arguments.keeping(self.dtype):
            return super().result()
