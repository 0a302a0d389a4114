import numpy as np

import kerasops
from tests.cases import floats
from tests.cases.losses import REDUCTIONS, call_loss, left_aligned, loss_case, reduce_rows
from tests.harness import TYPES


def summed_axes(axis, rank):
    return tuple(range(1, rank)) if axis is None else tuple(int(a) % rank for a in np.ravel(axis))


def oracle(predictions, labels, varied, weights=None, mask=None, axis=None, reduction="mean"):
    axes = summed_axes(axis, predictions.ndim)
    kept = left_aligned(np.array(True) if mask is None else mask, predictions.shape)
    errors = np.where(kept, predictions - labels, 0)
    counted = None if mask is None else kept.any(axes)
    value, factors = reduce_rows(np.asarray((errors**2).sum(axes) / 2), reduction, weights, counted)

    def gradients(upstream):
        gradient = np.where(np.expand_dims(factors, axes) != 0, errors, 0)
        gradient = gradient * np.expand_dims(factors * upstream, axes)
        return {name: gradient if name == "predictions" else -gradient for name in varied}

    return value, gradients


def case(
    shape,
    dtype="float32",
    targets=None,
    weights=None,
    mask=None,
    upstream=1.0,
    everywhere=False,
    varied=("predictions", "labels"),
    **options,
):
    """`weights` and `mask` are numbers of leading axes: of the rows, and of the predictions."""
    axes = summed_axes(options.get("axis"), len(shape))
    rows = tuple(size for axis, size in enumerate(shape) if axis not in axes)

    def inputs(rng):
        made = {
            "predictions": floats(rng, shape, dtype),
            "labels": floats(rng, shape, targets or dtype),
        }
        excluded = np.zeros(shape, bool)
        if weights is not None:
            kept = rng.random(rows[:weights]) > 0.2
            made["weights"] = np.asarray(rng.uniform(0.5, 2, kept.shape) * kept, np.float32)
            excluded |= np.expand_dims(left_aligned(~kept, rows), axes)
        if mask is not None:
            made["mask"] = rng.random(shape[:mask]) > 0.3
            made["mask"][1] = False
            excluded |= left_aligned(~made["mask"], shape)
        made["predictions"][excluded] = made["labels"][excluded] = np.nan
        return made

    described = {"type": dtype, "targets": targets, "weights": weights, "mask": mask, **options}
    return loss_case(
        shape,
        {**described, "varied": "+".join(varied)},
        inputs,
        call_loss(lambda: kerasops.losses.HalfSquaredError(**options)),
        lambda **arrays: oracle(**arrays, varied=varied, **options),
        upstream,
        everywhere,
    )


# Rows of one term, tiles, warps, blocks, clusters, and pieces.
SHAPES = [(1003,), (301, 3), (37, 257), (20, 4096), (600, 9001), (3, 15001), (3, 500_003)]
# With the axes to sum over: last, first, middle, adjacent and apart.
LAYOUTS = [((5, 6, 7), -1), ((5, 6, 7), 0), ((5, 6, 19), 1), ((5, 4, 3, 7), (1, 2))]
LAYOUTS += [((5, 4, 3, 7), (-1, 1)), ((5, 6), (0, 1)), ((5, 6), ())]

CASES = [
    *[case(shape, dtype) for shape in SHAPES[::3] for dtype in TYPES],
    *[case(shape, reduction=None) for shape in SHAPES],
    *[case(shape, "bfloat16", "float32", weights=1, reduction=None) for shape in SHAPES],
    *[case((37, 257), dtype, "float32", upstream=3.0) for dtype in TYPES],
    *[
        case(shape, weights=1 if axis != (0, 1) else None, mask=2, axis=axis, reduction=r)
        for shape, axis in LAYOUTS
        for r in ("mean", None)
    ],
    *[case((6, 5, 12), "bfloat16", weights=1, mask=2, reduction=r) for r in REDUCTIONS],
    *[case((6, 5, 3), mask=mask, reduction=r) for mask in (1, 3) for r in ("mean", None)],
    *[
        case(shape, mask=2, reduction=None)
        for shape in [(4, 301, 100), (9, 100, 33), (3, 3001, 101)]
    ],
    *[case((700, 9, 5), "bfloat16", mask=2, axis=a, weights=w) for a, w in [(-1, 2), (1, 1)]],
    case((300, 4, 3), "bfloat16", axis=1, weights=2, mask=3, reduction=None),
    *[case((7, 9001), dtype, weights=1, mask=1, upstream=3.0) for dtype in TYPES],
    # Runs that weigh the same: of one pack, of several, and ending within a pack.
    *[case((900, n), t, weights=1, mask=1) for n in (8, 13, 100) for t in ("float32", "bfloat16")],
    *[case((30, 40, n), "float16", weights=1, mask=2, upstream=3.0) for n in (9, 16)],
    case((30, 40, 11), axis=-1, weights=1, mask=2, reduction=None),
    case((5, 3, 4099), "bfloat16", axis=-1, weights=1, mask=2),
    case((3, 40_001, 3), mask=2, axis=1, reduction=None),
    case((2, 21, 5000), "float16", axis=1, weights=2, reduction=None),
    *[case(s, reduction=r) for s in [(), (1,), (0, 5), (3, 0), (4, 1)] for r in ("mean", None)],
    case((9, 7), "float16", varied=("labels",)),
    case((8, 33), varied=("predictions",), everywhere=True),
    case((4, 6, 5), "bfloat16", "float32", weights=1, mask=2, upstream=3.0, everywhere=True),
    case((4, 6, 3, 5), axis=(1, 2), reduction=None, everywhere=True),
]
