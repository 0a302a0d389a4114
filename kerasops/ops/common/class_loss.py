"""What the losses over a class axis share: `axis`, `ignore_class` and `class_weight`."""

from collections.abc import Hashable
from typing import Any

from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.ops.common import arguments
from kerasops.ops.common.labels import ClassIds, ClassWeights, class_id_axis, real_targets
from kerasops.ops.common.loss import Batch, Criterion

# On a CPU, TensorFlow sums all axes but the last one term by term, and the error grows in step.
_SHORT_AXIS = 512


class ClassCriterion(Criterion):
    predictions_name: str
    # The kernel for labels of the predictions' shape, if the loss takes those.
    probabilities_kernel: str | None = None

    def __init__(self, ignore_class: int | None, class_weight: Any, axis: int) -> None:
        self.ignore_class = (
            None if ignore_class is None else arguments.integer("ignore_class", ignore_class)
        )
        self.class_weight = None if class_weight is None else ClassWeights(class_weight)
        self.axis = arguments.integer("axis", axis)
        self._called = False

    def get_config(self) -> dict[str, Any]:
        return {
            "ignore_class": self.ignore_class,
            "class_weight": self.class_weight.config if self.class_weight else None,
            "axis": self.axis,
        }

    def key(self, reduction: str | None) -> Hashable:
        # Class weights are large, and those of a criterion that serves one call may never recur.
        first_call, self._called = not self._called, True
        return None if first_call and self.class_weight else super().key(reduction)

    def kernel_options(self) -> dict[str, Any]:
        """The loss's own."""
        raise NotImplementedError

    def arrange(self, labels: Any, predictions: Any) -> Batch:
        predictions = arguments.float_tensor(predictions)
        shape, label_shape = backend.shape(predictions), arguments.shape_of(labels)
        axis = arguments.resolve_axis(self.axis, self.predictions_name, shape)
        rows, classes = (*shape[:axis], *shape[axis + 1 :]), shape[axis]
        if classes == 0:
            raise ValueError(
                f"`{self.predictions_name}` must have a class on axis {self.axis}. "
                f"Received: shape {shape}."
            )
        inputs = {"predictions": predictions, "labels": labels}
        if self.class_weight:
            inputs["class_weight"] = self.class_weight.tensor(classes, predictions)
        options = {
            **self.kernel_options(),
            "axis": axis,
            "has_ignore_class": int(self.ignore_class is not None),
            "ignore_class": self.ignore_class or 0,
        }

        if not arguments.shapes_agree(label_shape, rows):
            spare = class_id_axis(label_shape, shape, axis)
            if spare is not None:
                inputs["labels"] = arguments.drop_axis(labels, spare)
            elif self.probabilities_kernel and arguments.shapes_agree(label_shape, shape):
                inputs["labels"] = real_targets(labels, predictions)
                return Batch(self.probabilities_kernel, inputs, options, rows, (axis,))
            else:
                soft = f", or probabilities of shape {shape}" if self.probabilities_kernel else ""
                raise ValueError(
                    f"For `{self.predictions_name}` of shape {shape} with classes on axis "
                    f"{self.axis}, `labels` must be class ids of shape {rows}{soft}. "
                    f"Received: shape {label_shape}."
                )
        count = ops.shape(predictions)[axis] if classes is None else classes
        return Batch(
            self.source, inputs, options, rows, (axis,), ClassIds(count, self.ignore_class)
        )


def summable(inputs: Tensors, batch: Batch) -> tuple[list[Tensor], int]:
    """Predictions, labels and the class axis, which goes last if sums would else lose digits."""
    tensors, (axis,) = [inputs["predictions"], inputs["labels"]], batch.feature_axes
    shape = backend.shape(tensors[0])
    last = len(shape) - 1
    if axis == last or (shape[axis] is not None and shape[axis] <= _SHORT_AXIS):
        return tensors, axis
    order = [*range(axis), *range(axis + 1, len(shape)), axis]
    return [ops.transpose(x, order) if len(x.shape) > last else x for x in tensors], last


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector over the classes, shaped to broadcast against the predictions."""
    return backend.reshape(vector, [-1 if index == axis else 1 for index in range(rank)])


def at_labels(tensor: Tensor, labels: Tensor, axis: int) -> Tensor:
    """Each row's entry for its label."""
    return backend.squeeze(
        backend.take_along_axis(tensor, ops.expand_dims(labels, axis), axis), axis
    )
