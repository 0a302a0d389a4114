"""Every layer's function against its oracle, on drawn shapes and options."""

import math

import hypothesis
import ml_dtypes
import pytest
from hypothesis import strategies as st

from tests import harness, test_suite
from tests.cases import center_pool, corner_pool, cummax, softmax, temporal_shift
from tests.test_loss_properties import check_drawn, draw_shape, one_of, where_quick

TYPES = one_of([*harness.TYPES])
# Often whole 16-byte packs, which take other kernels.
SIZES = st.integers(1, 20) | one_of([8, 16, 32, 40])


def draw_softmax(draw):
    shape, axis = draw_shape(draw)
    mask = draw(st.none() | st.tuples(*[one_of([size, 1]) for size in shape]))
    dtype = draw(TYPES)
    case = softmax.case(shape, dtype, axis, mask, draw(st.booleans()))
    if math.prod(shape) < 64:  # Every row may be confident, and its gradient then cancels.
        case.absolute_error = 2 * float(ml_dtypes.finfo(harness.TYPES[dtype]).eps)
    return case


def draw_cummax(draw):
    shape, axis = draw_shape(draw)
    return cummax.case(shape, axis, draw(TYPES | one_of(["int32", "uint8"])), draw(st.booleans()))


def draw_maps(draw):
    return draw(st.tuples(st.integers(1, 3), SIZES, SIZES, SIZES))


def draw_corner_pool(draw):
    direction = draw(one_of(["top", "bottom", "left", "right", *corner_pool.CORNERS]))
    make = corner_pool.pair_case if direction in corner_pool.CORNERS else corner_pool.case
    return make(draw_maps(draw), direction, draw(one_of(corner_pool.FORMATS)), draw(TYPES))


def draw_center_pool(draw):
    return center_pool.case(draw_maps(draw), draw(st.booleans()), draw(TYPES))


def draw_temporal_shift(draw):
    clips, *pixels, fewer = draw_maps(draw)
    frames, channels, first = draw(st.integers(1, 5)), fewer + 8, draw(st.booleans())
    frame = (channels, *pixels) if first else (*pixels, channels)
    parts, causal = draw(one_of([2, 4, 8])), draw(st.booleans())
    options = {"shift_ratio": 1 / parts, "convention": draw(one_of(["paddle", "tsm"]))}
    moved = channels // parts
    if causal:
        offsets = temporal_shift.paddle(moved, 0)
    elif options["convention"] == "tsm":
        offsets = temporal_shift.tsm(moved)
    else:
        offsets = temporal_shift.paddle(moved, 2 * channels // parts - moved)
    shape = (clips, frames, *frame)
    if draw(st.booleans()):
        shape, options["num_segments"] = (clips * frames, *frame), frames
    return temporal_shift.case(shape, offsets, draw(TYPES), first, causal=causal, **options)


@pytest.mark.parametrize(
    "draw_case",
    [draw_softmax, draw_cummax, draw_corner_pool, draw_center_pool, draw_temporal_shift],
)
@hypothesis.given(data=st.data())
def test_drawn_cases(draw_case, data):
    check_drawn(draw_case, data.draw)


@where_quick
@pytest.mark.parametrize(
    "case",
    [
        softmax.case((2, 70_000), "float16"),
        softmax.case((70_000, 2), "float16", axis=0, logarithm=True),
        cummax.case((2, 70_000), 1, "float16"),
        corner_pool.pair_case((1, 70_000, 2, 1), "top_left", "channels_last", "float16"),
        center_pool.case((1, 70_000, 2, 1), dtype="float16"),
        center_pool.case((1, 1, 2, 70_000), True, "float16"),
    ],
    ids=lambda case: case.name,
)
def test_float16_beyond_its_range_of_counts(case):
    test_suite.test_value_and_gradients(case, harness.INTERFACES[0])
