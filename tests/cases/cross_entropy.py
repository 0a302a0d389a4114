import numpy as np

import kerasops
from tests.cases import Case, floats, without_first_sample
from tests.cases.losses import REDUCTIONS, add_exclusions, call_loss, reduce_rows, scale_rows
from tests.harness import TYPES


def oracle(
    predictions,
    labels,
    weights=None,
    mask=None,
    label_smoothing=0.0,
    ignore_class=None,
    class_weight=None,
    softcap=None,
    z_loss=0.0,
    axis=-1,
    reduction="sum_over_batch_size",
    all_gradients=False,
):
    x = np.moveaxis(predictions, axis, -1)
    classes = x.shape[-1]
    by_class = np.ones(classes) if class_weight is None else np.asarray(class_weight)
    soft = labels.ndim == x.ndim
    target = np.moveaxis(labels, axis, -1) if soft else labels[..., None] == np.arange(classes)
    target_weight = by_class * ((1 - label_smoothing) * target + label_smoothing / classes)
    z = softcap * np.tanh(x / softcap) if softcap else x
    log_partition = np.logaddexp.reduce(z, -1, keepdims=True)
    log_p = z - log_partition
    losses = -(target_weight * np.where(target_weight == 0, 0, log_p)).sum(-1)
    losses = losses + z_loss * log_partition[..., 0] ** 2
    pull = target_weight.sum(-1, keepdims=True) + 2 * z_loss * log_partition
    slope = (pull * np.exp(log_p) - target_weight) * (1 - (z / softcap) ** 2 if softcap else 1)

    ignored = False if soft or ignore_class is None else labels == ignore_class
    row_weights = 1.0 if soft else (target * by_class).sum(-1)
    value, factors = reduce_rows(np.asarray(losses), reduction, weights, mask, ignored, row_weights)

    def gradients(upstream):
        found = {"predictions": np.moveaxis(scale_rows(slope, factors, upstream), -1, axis)}
        if all_gradients:
            assert reduction == "sum"
            to_targets = scale_rows(-log_p * by_class * (1 - label_smoothing), factors, upstream)
            found["labels"] = np.moveaxis(to_targets, -1, axis)
            found["weights"] = np.where(factors != 0, losses, 0) * upstream
        return found

    return value, gradients


def case(
    shape,
    dtype="float32",
    labels="int32",
    weights=None,
    mask=None,
    edit=None,
    upstream=1.0,
    everywhere=False,
    all_gradients=False,
    **options,
):
    """`labels` is the type of class ids, or "soft-" and the type of probabilities."""
    axis = options.get("axis", -1) % len(shape)
    rows, classes = shape[:axis] + shape[axis + 1 :], shape[axis]
    described = {"weights": weights, "mask": mask, "edit": edit and edit.__name__, **options}
    name = "-".join(
        ["x".join(map(str, shape)), dtype, labels, f"up{upstream:g}"]
        + [f"{key}={value}" for key, value in described.items() if value is not None]
    )
    if options.get("class_weight"):
        options["class_weight"] = np.random.default_rng(0).uniform(0.5, 2, classes)

    def inputs(rng):
        logits = floats(rng, shape, dtype)
        # Outliers at both ends, where the kernels treat elements apart.
        ends = np.moveaxis(logits, axis, -1)
        ends[..., 0] += floats(rng, rows, dtype, 6)
        ends[..., -1] += floats(rng, rows, dtype, 6)
        if labels.startswith("soft-"):
            targets = rng.random(shape) ** 4
            targets = (targets / targets.sum(axis, keepdims=True)).astype(TYPES[labels[5:]])
        else:
            targets = np.asarray(rng.integers(0, classes, rows)).astype(labels)
            targets.reshape(-1)[:2] = [classes - 1, 0][: targets.size]
        made = {"predictions": logits, "labels": targets}
        if edit:
            edit(made)
        return add_exclusions(rng, made, rows, axis, weights, mask, options.get("ignore_class"))

    return Case(
        name,
        inputs,
        call_loss(lambda: kerasops.losses.SoftmaxCrossEntropy(**options)),
        lambda **arrays: oracle(**arrays, **options, all_gradients=all_gradients),
        upstream,
        everywhere,
        kernels_only=np.prod(shape) > 100_000,
        result_type="float32",
    )


def offset(inputs):
    inputs["predictions"] += 10_000


def mostly_minus_infinity(inputs):
    logits = inputs["predictions"]
    other = np.arange(logits.shape[-1]) != inputs["labels"][..., None]
    logits[other & (np.arange(logits.shape[-1]) % 50 != 3)] = -np.inf


def zero_targets_at_minus_infinity(inputs):
    inputs["predictions"][..., 1::2] = -np.inf
    inputs["labels"][..., 1::2] = 0


ALL_OPTIONS = {"label_smoothing": 0.1, "class_weight": True, "softcap": 8.0, "z_loss": 0.01}
# One or more for each kernel regime: tiles, lanes, warps, a block, clusters, and beyond the chip.
ROW_SHAPES = [
    *[(5000, 2), (700, 21), (300, 101), (90, 255), (1000, 8), (333, 24), (70, 64), (37, 257)],
    *[(19, 1000), (11, 4099), (5, 32000), (600, 9001), (3, 50257), (2, 128256), (2, 1_000_003)],
    *[(150, 200), (9, 601)],
]
# A tile is whole slabs, padded slabs, or some columns. A row has one thread, several, or several
# blocks, and fits or passes through in parts.
MIDDLE_SHAPES = [
    *[(2, 21, 9, 33), (50, 3, 2), (70, 16, 4), (3, 21, 8, 25), (900, 7, 1024), (2, 3, 4099)],
    *[(3, 1000, 70), (5, 150, 72), (2, 1500, 24), (1, 300, 20000), (2, 9001, 3)],
    *[(2, 40_001, 3), (1, 5000, 131)],
]
# Less their first sample, these start within a pack.
VIEW_SHAPES = [(701, 21), (12, 4099), (3, 300_001), (3, 21, 1025), (3, 4001, 33)]

CASES = [
    *[case(shape, dtype) for shape in ROW_SHAPES for dtype in ("float32", "bfloat16")],
    *[case(shape, "float16", upstream=1024.0) for shape in ROW_SHAPES[1::3]],
    *[
        case(shape, "bfloat16", upstream=3.0, ignore_class=-1, **ALL_OPTIONS)
        for shape in ROW_SHAPES
    ],
    *[case(shape, "bfloat16", "soft-float32", mask=1) for shape in ROW_SHAPES[::2]],
    *[
        case(shape, labels="soft-float32", reduction=None, **ALL_OPTIONS)
        for shape in ROW_SHAPES[1::2]
    ],
    *[case(shape, axis=1, ignore_class=-1, label_smoothing=0.1) for shape in MIDDLE_SHAPES],
    *[case(shape, "float16", "soft-float16", axis=1, reduction=None) for shape in MIDDLE_SHAPES],
    *[
        case((6, 5, 12), weights=weights, mask=mask, ignore_class=3, class_weight=True, reduction=r)
        for r in REDUCTIONS
        for weights, mask in [(1, 2), (2, None), (0, 1)]
    ],
    *[case((9, 100), labels=t) for t in ("uint8", "int8", "int16", "int64", "float32", "float16")],
    *[case((9, 7), **{key: value}) for key, value in ALL_OPTIONS.items()],
    *[
        case(shape, reduction=r)
        for shape in [(7,), (0, 5), (3, 0, 5), (4, 1)]
        for r in ("mean", None)
    ],
    *[case(shape, edit=offset, label_smoothing=0.1) for shape in [(9, 21), (3, 4099)]],
    *[case(shape, edit=mostly_minus_infinity) for shape in [(9, 21), (3, 4099), (3, 70000)]],
    case((9, 300), labels="soft-float32", edit=zero_targets_at_minus_infinity),
    case((7, 4, 3), axis=0),
    *[without_first_sample(case(shape, "bfloat16", axis=1)) for shape in VIEW_SHAPES],
    *[without_first_sample(case(s, "float16", "soft-float32", axis=1)) for s in VIEW_SHAPES[::2]],
    *[case((700, 21), "float16", softcap=cap, upstream=64.0) for cap in (50.0, 1000.0)],
    *[case((2001, 3), "bfloat16", t, weights=1, mask=1) for t in ("int64", "uint8", "float16")],
    case((3, 1_100_001), "float16", upstream=512.0),
    case((3_000_000, 5), ignore_class=2, upstream=0.5),
    case((300_000, 64), "bfloat16", weights=1, reduction="mean_with_sample_weight"),
    case((8, 33), everywhere=True),
    case((8, 1024), "bfloat16", "int64", upstream=3.0, everywhere=True),
    case((4, 6, 40), weights=1, ignore_class=-100, everywhere=True, **ALL_OPTIONS),
    case((4, 7, 3, 5), "float16", axis=1, reduction=None, everywhere=True),
    case(
        (8, 9),
        labels="soft-float32",
        weights=1,
        reduction="sum",
        all_gradients=True,
        everywhere=True,
    ),
]
