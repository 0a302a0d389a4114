import numpy as np

import kerasops
from tests.cases import without_first_sample
from tests.cases.cross_entropy import MIDDLE_SHAPES, ROW_SHAPES, VIEW_SHAPES
from tests.cases.losses import (
    REDUCTIONS,
    add_exclusions,
    call_loss,
    loss_case,
    on_grid,
    reduce_rows,
    scale_rows,
)


def oracle(
    predictions,
    labels,
    weights=None,
    mask=None,
    p=1,
    margin=1.0,
    class_weight=None,
    ignore_class=None,
    axis=-1,
    reduction="sum_over_batch_size",
):
    x = np.moveaxis(predictions, axis, -1)
    classes = x.shape[-1]
    target = labels[..., None] == np.arange(classes)
    row_weights = (target * (1.0 if class_weight is None else class_weight)).sum(-1)
    hinges = np.maximum(0, margin - (target * x).sum(-1, keepdims=True) + x) * ~target
    losses = row_weights * (hinges**p).sum(-1) / classes
    slope = np.where(hinges > 0, p * hinges ** (p - 1), 0) * row_weights[..., None] / classes
    slope = slope - target * slope.sum(-1, keepdims=True)
    ignored = labels == ignore_class
    value, factors = reduce_rows(np.asarray(losses), reduction, weights, mask, ignored, row_weights)
    return value, lambda upstream: {
        "predictions": np.moveaxis(scale_rows(slope, factors, upstream), -1, axis)
    }


def case(
    shape,
    dtype="float32",
    labels="int32",
    weights=None,
    mask=None,
    upstream=1.0,
    everywhere=False,
    **options,
):
    axis = options.get("axis", -1) % len(shape)
    rows, classes = shape[:axis] + shape[axis + 1 :], shape[axis]
    described = {"type": dtype, "labels": labels, "weights": weights, "mask": mask, **options}
    if options.get("class_weight"):
        options["class_weight"] = np.random.default_rng(0).uniform(0.5, 2, classes)

    def inputs(rng):
        ids = np.asarray(rng.integers(0, classes, rows)).astype(labels)
        ids.reshape(-1)[:2] = [classes - 1, 0][: ids.size]
        made = {"predictions": on_grid(rng, shape, dtype), "labels": ids}
        return add_exclusions(rng, made, rows, axis, weights, mask, options.get("ignore_class"))

    return loss_case(
        shape,
        described,
        inputs,
        call_loss(lambda: kerasops.losses.MultiMargin(**options)),
        lambda **arrays: oracle(**arrays, **options),
        upstream,
        everywhere,
    )


ALL_OPTIONS = {"p": 2, "margin": 0.5, "class_weight": True, "ignore_class": -1}

CASES = [
    *[case(shape) for shape in ROW_SHAPES],
    *[case(shape, "bfloat16", upstream=3.0, **ALL_OPTIONS) for shape in ROW_SHAPES],
    *[case(shape, "float16", upstream=1024.0) for shape in ROW_SHAPES[1::3]],
    *[case(shape, axis=1, reduction=None, **ALL_OPTIONS) for shape in MIDDLE_SHAPES],
    *[
        case((6, 5, 12), weights=1, mask=2, ignore_class=3, class_weight=True, reduction=r)
        for r in REDUCTIONS
    ],
    *[case(s, reduction=r) for s in [(7,), (0, 5), (4, 1)] for r in ("mean", None)],
    *[without_first_sample(case(shape, axis=1)) for shape in VIEW_SHAPES],
    case((9, 100), labels="float32", margin=0.0),
    case((7, 4, 3), "float16", axis=0),
    case((8, 33), everywhere=True),
    case((4, 7, 3), "bfloat16", "int64", 1, axis=1, reduction=None, everywhere=True, **ALL_OPTIONS),
]
