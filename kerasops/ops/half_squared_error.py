"""Half the sum of squared errors, as SINGA defines its MSE."""

import math
from typing import Any

from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.ops.common import arguments
from kerasops.ops.common.arguments import Axes
from kerasops.ops.common.labels import fitted, real_targets
from kerasops.ops.common.layout import select
from kerasops.ops.common.loss import Batch, Criterion, evaluate, left_aligned, spread
from kerasops.ops.common.symbolic import symbolic


@symbolic()
def half_squared_error(targets: Any, predictions: Any, axis: Axes = None) -> Tensor:
    """Per-sample `0.5 * sum((predictions - targets) ** 2)`. Both inputs get gradients.

    Args:
        targets: With the shape of `predictions`.
        predictions: Of any rank. Rank 1 is a batch of single values.
        axis: The axis or axes to sum over; by default all but the first.

    Returns:
        Losses in float32 (float64 for float64 predictions), with the shape of `predictions` less
        the summed axes.

    Example:

    >>> losses = kerasops.ops.half_squared_error([[0.0, 0.0], [1.0, 1.0]], [[1.0, 3.0], [1.0, 1.0]])
    >>> keras.ops.convert_to_numpy(losses)
    array([5., 0.], dtype=float32)
    """
    return evaluate(SquaredError(axis), targets, predictions)


class SquaredError(Criterion):
    source = "half_squared_error"
    has_labels_gradient = True

    def __init__(self, axis: Axes) -> None:
        self.axis = arguments.checked_axes(axis)

    def get_config(self) -> dict[str, Any]:
        return {"axis": list(self.axis) if isinstance(self.axis, tuple) else self.axis}

    def summed_axes(self, shape: arguments.Shape) -> tuple[int, ...]:
        axis = range(1, len(shape)) if self.axis is None else self.axis
        return tuple(arguments.resolve_axes(axis, "predictions", shape))

    def arrange(self, labels: Any, predictions: Any) -> Batch:
        predictions = arguments.float_tensor(predictions)
        shape = backend.shape(predictions)
        targets = real_targets(fitted("targets", labels, shape, "the predictions"), predictions)
        inputs = {"predictions": predictions, "labels": targets}
        axes = self.summed_axes(shape)
        first = axes[0] if axes else len(shape)
        if first + len(axes) == len(shape):
            return Batch(self.source, inputs, {"axis": first}, shape[:first], axes)
        rows = tuple([size for axis, size in enumerate(shape) if axis not in axes])
        inputs = {name: _merged(tensor, axes) for name, tensor in inputs.items()}
        return Batch("half_squared_error_along", inputs, {"axis": first}, rows, (first,))

    def mask_inputs(self, mask: Tensor, predictions: Any, batch: Batch) -> Tensors:
        """The mask lies over the leading axes of the predictions, and so may reach into a row."""
        predictions = arguments.float_tensor(predictions)
        shape, first = backend.shape(predictions), batch.options["axis"]
        mask = left_aligned("mask", mask, shape, "the predictions")
        rank, axes = len(mask.shape), self.summed_axes(shape)
        if rank <= first:
            return {"mask": mask}
        counted = ops.any(mask, [axis for axis in axes if axis < rank])
        if len(axes) > len(batch.feature_axes):
            covered = ops.shape(predictions)[: max(rank, axes[-1] + 1)]
            mask = _merged(spread(mask, list(covered)), axes)
        return {"mask": counted, "inner_mask": mask}

    def per_sample(self, inputs: Tensors, batch: Batch) -> Tensor:
        errors = inputs["predictions"] - inputs["labels"]
        if "inner_mask" in inputs:
            errors = select(spread(inputs["inner_mask"], list(ops.shape(errors))), errors, 0)
        squares = errors * errors
        return 0.5 * (ops.sum(squares, batch.feature_axes) if batch.feature_axes else squares)


def _merged(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Joins the axes into one, where the first was. Only axes that lie apart cost a copy."""
    if len(axes) == 1:
        return tensor
    sizes, first = ops.shape(tensor), axes[0]
    inner = [axis for axis in range(first, len(sizes)) if axis not in axes]
    if axes[-1] - first >= len(axes):
        tensor = ops.transpose(tensor, [*range(first), *axes, *inner])
    length = math.prod([sizes[axis] for axis in axes])
    return backend.reshape(tensor, [*sizes[:first], length, *[sizes[axis] for axis in inner]])
