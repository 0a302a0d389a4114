"""Every loss against its oracle on drawn shapes and options, and on extreme values."""

import dataclasses
import math

import hypothesis
import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from kerasops import losses
from tests import harness, test_suite
from tests.cases import (
    cross_entropy,
    gaussian_focal,
    half_squared_error,
    list_hinge,
    margin_ranking,
    multi_margin,
)
from tests.cases.losses import REDUCTIONS

one_of = st.sampled_from
INTERFACES = [name for name in harness.INTERFACES if name not in ("compile", "xla-unsized")]
INTERFACES = ["jit"] if harness.BACKEND == "jax" else INTERFACES
MARGINS = one_of([1.0, 0.0, 0.25, -0.5])


def check_drawn(draw_case, draw):
    case = draw_case(draw)
    hypothesis.note(case.name)
    with harness.counted("drawn cases"):
        test_suite.test_value_and_gradients(case, draw(one_of(INTERFACES)))


def draw_shape(draw, longest=20_000, last=False):
    """A shape and an axis of it, whose length is often at or beside a power of two."""
    edges = [2**n + step for n in range(1, 15) for step in (-1, 0, 1) if 2**n < longest]
    length = draw(st.integers(1, 40) | one_of(edges) | st.integers(1, longest))
    others = []
    for _ in range(draw(st.integers(0, 3))):
        others.append(draw(st.integers(1, max(min(longest // length // math.prod(others), 24), 1))))
    axis = len(others) if last else draw(st.integers(0, len(others)))
    return (*others[:axis], length, *others[axis:]), axis


def draw_lists(draw, longest):
    shape, _ = draw_shape(draw, longest, last=True)
    return shape if shape[-1] > 1 else (1,)  # Else the last axis would count as a spare one.


def draw_shared(draw, rank):
    """What all cases take, for per-sample losses of this rank."""
    return {
        "dtype": draw(one_of([*harness.TYPES])),
        "weights": draw(st.none() | st.integers(0, rank)),
        "mask": draw(st.none() | st.integers(1, rank)) if rank else None,
        "reduction": draw(one_of(REDUCTIONS)),
        "upstream": draw(one_of([1.0, 3.0, -0.5])),
    }


def draw_classes(draw):
    shape, axis = draw_shape(draw)
    return {
        **draw_shared(draw, len(shape) - 1),
        "shape": shape,
        "axis": axis - draw(one_of([0, len(shape)])),
        "labels": draw(one_of(["int32", "int64", "int16", "float32"])),
        "class_weight": draw(one_of([None, True])),
        "ignore_class": draw(one_of([None, -100, 0])),
    }


def draw_cross_entropy(draw):
    options = draw_classes(draw)
    if options["ignore_class"] is None and options["shape"][options["axis"]] > 1:
        options["labels"] = draw(one_of([options["labels"], "soft-float32"]))
    case = cross_entropy.case(
        **options,
        label_smoothing=draw(one_of([0.0, 0.1])),
        softcap=draw(one_of([None, 8.0])),
        z_loss=draw(one_of([0.0, 0.01])),
    )
    # The gradient of a few confident rows is what float32 leaves of 1 less a probability.
    rows = math.prod(options["shape"]) / options["shape"][options["axis"]]
    return dataclasses.replace(case, absolute_error=4e-6 / rows)


def draw_multi_margin(draw):
    return multi_margin.case(**draw_classes(draw), p=draw(one_of([1, 2])), margin=draw(MARGINS))


def draw_margin_ranking(draw):
    rows, _ = draw_shape(draw)
    labels = draw(one_of(["float32", "bfloat16", "int8", "int32", "int64"]))
    shared = draw_shared(draw, len(rows))
    return margin_ranking.case(rows, labels=labels, margin=draw(MARGINS), **shared)


def draw_half_squared_error(draw):
    shape, _ = draw_shape(draw)
    axis = draw(st.none() | st.lists(one_of(range(len(shape))), unique=True).map(tuple))
    shared = draw_shared(draw, len(shape) - len(half_squared_error.summed_axes(axis, len(shape))))
    shared["mask"] = draw(st.none() | st.integers(1, len(shape))) if shape[0] > 1 else None
    targets = draw(one_of([None, "float32"]))
    return half_squared_error.case(shape, targets=targets, axis=axis, **shared)


def draw_gaussian_focal(draw):
    shape, _ = draw_shape(draw)
    shared = draw_shared(draw, len(shape))
    alpha, beta = draw(one_of([(2.0, 4.0), (0.0, 0.0), (0.5, 1.0), (3.0, 4.0)]))
    targets, filled = draw(one_of(["float32", shared["dtype"]])), draw(one_of([1, 0.1, 0.002]))
    return gaussian_focal.case(
        shape, targets=targets, filled=filled, alpha=alpha, beta=beta, **shared
    )


def draw_multi_label_margin(draw):
    shape = draw_lists(draw, 1100)
    labels = draw(one_of(["float32", "float16", "bool", "uint8", "int64"]))
    filled, shared = draw(one_of([0.3, 0.01, 0.95])), draw_shared(draw, len(shape) - 1)
    return list_hinge.set_case(shape, labels=labels, filled=filled, margin=draw(MARGINS), **shared)


def draw_pairwise_hinge(draw):
    shape = draw_lists(draw, 600)
    labels = draw(one_of(["float32", "bfloat16", "uint8", "int32", "int64"]))
    shared = draw_shared(draw, len(shape))
    return list_hinge.grade_case(shape, labels=labels, margin=draw(MARGINS), **shared)


@pytest.mark.parametrize(
    "draw_case",
    [
        draw_cross_entropy,
        draw_multi_margin,
        draw_margin_ranking,
        draw_half_squared_error,
        draw_gaussian_focal,
        draw_multi_label_margin,
        draw_pairwise_hinge,
    ],
)
@hypothesis.given(data=st.data())
def test_drawn_case(draw_case, data):
    check_drawn(draw_case, data.draw)


# From a shape and what all cases take to a case of each loss.
MAKERS = {
    "cross_entropy": cross_entropy.case,
    "multi_margin": multi_margin.case,
    "margin_ranking": margin_ranking.case,
    "half_squared_error": half_squared_error.case,
    "gaussian_focal": gaussian_focal.case,
    "multi_label_margin": list_hinge.set_case,
    "pairwise_hinge": list_hinge.grade_case,
}
each_loss = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
# On the fallback the other backends would take too long over their compilations.
where_quick = pytest.mark.skipif(
    harness.BACKEND != "torch" and not harness.ON_KERNELS, reason="slow on this fallback"
)


def edited(case, edit):
    def inputs(rng):
        made = case.inputs(rng)
        scores = made["predictions"]
        return {**made, "predictions": edit(scores.astype(np.float64)).astype(scores.dtype)}

    return dataclasses.replace(case, inputs=inputs)


@where_quick
@each_loss
@pytest.mark.parametrize("dtype", harness.TYPES)
def test_denormal_scores(make, dtype):
    tiny = float(ml_dtypes.finfo(harness.TYPES[dtype]).smallest_normal) / 8
    case = edited(make((9, 40), dtype), lambda scores: scores * tiny)
    test_suite.test_value_and_gradients(case, harness.INTERFACES[0])


@where_quick
@each_loss
def test_float16_maximum(make):
    def saturate(scores):
        return np.where(np.abs(scores) > 2, np.sign(scores) * 65504, scores)

    test_suite.test_value_and_gradients(
        edited(make((9, 40), "float16"), saturate), harness.INTERFACES[0]
    )


@where_quick
@each_loss
@pytest.mark.parametrize("shape", [(70_000, 3), (8, 70_000)])
def test_float16_beyond_its_range_of_counts_with_a_loss_scale(make, shape):
    options = {"upstream": 65536.0}
    if make is list_hinge.set_case:
        options["filled"] = 10 / shape[1] if shape[1] > 10 else 0.3
    elif shape[1] > 3 and make is list_hinge.grade_case:
        shape = (700, 100)  # As many items; the oracle could not hold the pairs of one such list.
    elif shape[1] > 3 and make is half_squared_error.case:
        shape = (32, 70_000)  # With fewer rows, the scaled gradient would overflow.
    test_suite.test_value_and_gradients(make(shape, "float16", **options), harness.INTERFACES[0])


@where_quick
@pytest.mark.parametrize("dtype", harness.TYPES)
@pytest.mark.parametrize("finite", [True, False])
@pytest.mark.parametrize(
    ("loss", "labels", "value"),
    [
        (losses.SoftmaxCrossEntropy(), [0], math.log(2)),
        (losses.MultiMargin(p=2), [0], 1 / 40),
        (losses.MultiLabelMargin(), np.eye(1, 40), 1 / 40),
        (losses.PairwiseHinge(), np.eye(1, 40), 1 / 40),
        (losses.GaussianFocal(), np.eye(1, 40), math.log(2) / 2),
    ],
)
def test_lowest_score_rules_a_class_out(loss, labels, value, dtype, finite):
    lowest = ml_dtypes.finfo(harness.TYPES[dtype]).min if finite else -np.inf
    arrays = {"x": np.array([[0, 0] + [lowest] * 38], harness.TYPES[dtype])}
    with harness.expect_launches():
        found, gradients = harness.differentiate(
            lambda x: loss(labels, x), arrays, ["x"], np.float32(1)
        )
    assert found == pytest.approx(value, rel=1e-6)
    assert np.sign(gradients["x"].astype("f")).tolist() == [[-1, 1] + [0] * 38]
