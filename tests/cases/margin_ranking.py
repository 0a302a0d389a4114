import numpy as np

import kerasops
from tests.cases.losses import (
    REDUCTIONS,
    add_exclusions,
    call_loss,
    loss_case,
    on_grid,
    reduce_rows,
    scale_rows,
)
from tests.harness import TYPES


def oracle(predictions, labels, weights=None, mask=None, margin=1.0, reduction="mean"):
    shortfall = margin - labels * (predictions[..., 0] - predictions[..., 1])
    slope = ((shortfall >= 0) * labels)[..., None] * np.array([-1.0, 1.0])
    value, factors = reduce_rows(np.asarray(np.maximum(0, shortfall)), reduction, weights, mask)
    return value, lambda upstream: {"predictions": scale_rows(slope, factors, upstream)}


def signs(rng, shape, dtype):
    return np.asarray(rng.choice([-1, 1], shape)).astype(TYPES.get(dtype, dtype))


def case(
    rows,
    dtype="float32",
    labels="float32",
    weights=None,
    mask=None,
    upstream=1.0,
    everywhere=False,
    **options,
):
    def inputs(rng):
        made = {"predictions": on_grid(rng, (*rows, 2), dtype), "labels": signs(rng, rows, labels)}
        return add_exclusions(rng, made, rows, -1, weights, mask)

    return loss_case(
        (*rows, 2),
        {"type": dtype, "labels": labels, "weights": weights, "mask": mask, **options},
        inputs,
        call_loss(lambda: kerasops.losses.MarginRanking(**options)),
        lambda **arrays: oracle(**arrays, **options),
        upstream,
        everywhere,
    )


def function_case(shape, dtype="float32", varied=("x1", "x2"), everywhere=False):
    def apart(x1, x2, labels):
        value, gradients = oracle(np.stack([x1, x2], -1), labels, margin=0.5, reduction=None)
        return value, lambda upstream: {
            name: gradients(upstream)["predictions"][..., int(name == "x2")] for name in varied
        }

    return loss_case(
        shape,
        {"function": "+".join(varied), "type": dtype},
        lambda rng: {
            "x1": on_grid(rng, shape, dtype),
            "x2": on_grid(rng, shape, dtype),
            "labels": signs(rng, shape, "int32"),
        },
        lambda x1, x2, labels: kerasops.ops.margin_ranking(labels, x1, x2, 0.5),
        apart,
        everywhere=everywhere,
    )


CASES = [
    *[case((n,), dtype) for n in (1, 300_001) for dtype in TYPES],
    *[case((5003,), dtype, upstream=3.0, margin=0.25) for dtype in TYPES],
    *[case((1077,), labels=t) for t in ("int8", "int16", "int32", "int64", "bfloat16", "float64")],
    *[
        case((13, 7), "bfloat16", weights=weights, mask=mask, reduction=r)
        for r, (weights, mask) in zip(REDUCTIONS, [(1, 2), (2, 1)] * 3, strict=False)
    ],
    *[case(rows, reduction=r) for rows in [(), (0,)] for r in ("mean", None)],
    case((2_000_003,), upstream=0.5, weights=1),
    case((3, 5003), "bfloat16", weights=1, mask=1),
    case((5003,), "float16", weights=1, mask=1, upstream=64.0, everywhere=True),
    case((37,), everywhere=True),
    case((6, 5), "float16", "int64", weights=1, reduction=None, everywhere=True),
    *[function_case(shape, dtype) for shape in [(5003,), (1,)] for dtype in TYPES],
    function_case((0,)),
    *[function_case((6, 5), varied=(name,)) for name in ("x1", "x2")],
    function_case((37,), everywhere=True),
]
