import numpy as np

import kerasops
from tests.cases import floats
from tests.cases.losses import REDUCTIONS, add_exclusions, call_loss, left_aligned, loss_case
from tests.harness import TYPES


def oracle(predictions, labels, weights=None, mask=None, alpha=2.0, beta=4.0, reduction="mean"):
    log_p, log_q = -np.logaddexp(0, -predictions), -np.logaddexp(0, predictions)
    p, q = np.exp(log_p), np.exp(log_q)
    peaks, discount = labels == 1, (1 - labels) ** beta
    losses = np.where(peaks, -(q**alpha) * log_p, -discount * p**alpha * log_q)
    slopes = np.where(
        peaks,
        q**alpha * (alpha * p * log_p - q),
        discount * p**alpha * (p - alpha * q * log_q),
    )
    kept = left_aligned(np.array(True) if mask is None else mask, labels.shape)
    factors = kept * left_aligned(np.array(1.0) if weights is None else weights, labels.shape)
    if reduction not in ("sum", None):
        shares = factors if reduction == "mean_with_sample_weight" else kept
        factors = factors / max(np.sum(shares * peaks), 1)
    losses, slopes = (np.where(factors != 0, x, 0) * factors for x in (losses, slopes))
    value = losses if reduction is None else losses.sum()
    return value, lambda upstream: {"predictions": slopes * upstream}


def case(
    shape,
    dtype="float32",
    targets="float32",
    filled=0.5,
    weights=None,
    mask=None,
    upstream=1.0,
    everywhere=False,
    **options,
):
    """`filled` is the share of the heatmaps that is not 0. A fifth of that are peaks."""

    def inputs(rng):
        heat = np.minimum(rng.uniform(0, 1.25, shape), 1) * (rng.random(shape) < filled)
        made = {
            "predictions": floats(rng, shape, dtype),
            "labels": np.asarray(heat).astype(TYPES[targets]),
        }
        add_exclusions(rng, made, shape, None, weights, mask)
        made["labels"][np.isnan(made["predictions"]) & (heat != 1)] = np.nan
        return made

    described = {"type": dtype, "targets": targets, "filled": filled}
    return loss_case(
        shape,
        {**described, "weights": weights, "mask": mask, **options},
        inputs,
        call_loss(lambda: kerasops.losses.GaussianFocal(**options)),
        lambda **arrays: oracle(**arrays, **options),
        upstream,
        everywhere,
    )


# The kernel skips stretches of zeros. Its notes on them cover only a part of the rank-5 shape.
SPARSE_SHAPES = [(3, 64, 64, 16), (5, 33, 35, 7), (2, 16, 16, 16, 16), (300_001,)]

CASES = [
    *[case(shape, filled=0.003) for shape in SPARSE_SHAPES],
    *[case(shape, "bfloat16", filled=0.003, upstream=3.0, mask=1) for shape in SPARSE_SHAPES],
    *[case((4, 40, 40, 5), t, t, 0.01, alpha=1.5, beta=2.5, upstream=8.0) for t in TYPES],
    case((4, 40, 40, 5), weights=3, reduction=None),
    *[case((4, 20, 20, n), "bfloat16", filled=0.003, weights=2, mask=3) for n in (11, 16)],
    case((2, 9, 7, 3), "float16", "float16", alpha=1.5, beta=2.5, reduction=None),
    case((2, 9, 7, 3), alpha=0.0, beta=0.0),
    case((2, 9, 7, 3), filled=0.0),
    *[case((6, 5, 4, 3), weights=1, mask=3, reduction=r) for r in REDUCTIONS],
    *[case(shape) for shape in [(), (1,), (0, 4, 4, 2)]],
    case((3, 9, 16, 2), "bfloat16", weights=1, everywhere=True),
]
