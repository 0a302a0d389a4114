"""The multi-class hinge loss of Torch."""

from typing import Any

from keras import ops

from kerasops.backends import backend
from kerasops.backends.base import Tensor, Tensors
from kerasops.ops.common import arguments
from kerasops.ops.common.class_loss import ClassCriterion, along, at_labels, summable
from kerasops.ops.common.layout import select
from kerasops.ops.common.loss import Batch, evaluate
from kerasops.ops.common.symbolic import symbolic


@symbolic()
def multi_margin(
    labels: Any,
    scores: Any,
    p: int = 1,
    margin: float = 1.0,
    class_weight: Any = None,
    ignore_class: int | None = None,
    axis: int = -1,
) -> Tensor:
    """Per-sample multi-class hinge loss; `kerasops.losses.MultiMargin` has the options.

    Args:
        labels: Class ids with the shape of `scores` less `axis`.
        scores: One for each class, of any rank from 1.

    Returns:
        Losses in float32 (float64 for float64 scores), with the shape of `scores` less `axis`.

    Example:

    >>> losses = kerasops.ops.multi_margin([0, 1], [[3.0, 1.0], [3.0, 1.0]])
    >>> keras.ops.convert_to_numpy(losses)
    array([0. , 1.5], dtype=float32)
    """
    return evaluate(ClassHinge(p, margin, class_weight, ignore_class, axis), labels, scores)


class ClassHinge(ClassCriterion):
    source = "multi_margin"
    predictions_name = "scores"

    def __init__(
        self, p: int, margin: float, class_weight: Any, ignore_class: int | None, axis: int
    ) -> None:
        super().__init__(ignore_class, class_weight, axis)
        if isinstance(p, bool) or p not in (1, 2):
            raise ValueError(
                f"`p` must be 1 (the hinge) or 2 (the squared hinge). Received: p={p!r}."
            )
        self.p = int(p)
        self.margin = arguments.number("margin", margin)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self.kernel_options()}

    def kernel_options(self) -> dict[str, Any]:
        return {"p": self.p, "margin": self.margin}

    def per_sample(self, inputs: Tensors, batch: Batch) -> Tensor:
        (scores, labels), axis = summable(inputs, batch)
        classes = ops.shape(scores)[axis]
        ids = along(ops.arange(classes, dtype="int32"), axis, len(scores.shape))
        at_label = ids == ops.expand_dims(labels, axis)
        excess = ops.expand_dims(self.margin - at_labels(scores, labels, axis), axis) + scores
        # The test is written so that NaN passes.
        hinges = select(~(at_label | (excess <= 0)), excess, 0)
        losses = ops.sum(hinges if self.p == 1 else hinges * hinges, axis)
        if "class_weight" in inputs:
            losses = losses * ops.take(inputs["class_weight"], labels)
        return losses / ops.cast(classes, backend.dtype(scores))
