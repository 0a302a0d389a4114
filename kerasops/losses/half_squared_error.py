"""Half the sum of squared errors."""

from typing import Any

import keras

from kerasops.losses.base import CriterionLoss
from kerasops.ops.common.arguments import Axes
from kerasops.ops.half_squared_error import SquaredError


@keras.saving.register_keras_serializable("kerasops")
class HalfSquaredError(CriterionLoss):
    """Half the sum of a sample's squared errors, whose gradient is the error itself.

    ```
    loss = 0.5 * sum((y_pred - y_true) ** 2, axis)
    ```

    Both inputs have one shape, and both get gradients. Masked positions leave the sum, and a sample
    leaves a mean's denominator only when it is wholly masked.

    Args:
        axis: The axis or axes to sum over. By default all but the first, so that rank 1 is a batch
            of single values.
        reduction: As in Keras.
        name: The loss's name.
        dtype: Saved, but narrows nothing: the loss is float32, or float64 for float64 predictions.

    Example:

    >>> loss = kerasops.losses.HalfSquaredError()
    >>> float(loss([[0.0, 0.0], [1.0, 1.0]], [[1.0, 3.0], [1.0, 1.0]]))
    2.5
    """

    def __init__(
        self,
        axis: Axes = None,
        reduction: str | None = "sum_over_batch_size",
        name: str | None = "half_squared_error",
        dtype: Any = None,
    ) -> None:
        super().__init__(SquaredError(axis), reduction, name, dtype)
