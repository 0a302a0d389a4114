"""No extreme value makes an op give a wrong finite number, or reaches another sample."""

import ml_dtypes
import numpy as np
import pytest

import kerasops
from tests import harness, test_suite, trials

# Stands for infinity where an oracle is to give the limit, and not what IEEE arithmetic does.
HUGE = 1e60
# Beyond this, a sum or a square may overflow float32 on the way to a result that would fit.
NEAR_OVERFLOW = 1e30


def extremes(trial):
    """Versions of the first input in float64, each with the samples in which it is extreme."""
    rng, limits = test_suite.seeded(trial.case), ml_dtypes.finfo(trial.first.dtype)
    x = trial.first.astype(np.float64)
    samples = np.arange(len(x)) % 2 == 0
    chance = rng.random((len(x), x[0].size))
    # An item of weight 0 leaves its list if it is not finite, which is no limit of an oracle.
    weights = trial.arrays.get("weights", np.ones(()))
    open_places = np.isfinite(x) & (weights != 0 if weights.shape == x.shape else True)
    one, most = (
        (places & samples[:, None]).reshape(x.shape) & open_places
        for places in (chance == chance.max(1, keepdims=True), chance < 0.9)
    )
    for value in (np.nan, np.inf, -np.inf):
        yield f"one {value:g}", np.where(one, value, x), samples
    yield "mostly -inf", np.where(most, -np.inf, x), samples
    # A matmul with weights would round these; test_properties_head.py sets such logits directly.
    if set(trial.varied) <= set(trial.batched):
        for value in (float(limits.max), float(limits.min)):
            yield f"one {value:g}", np.where(one, value, x), samples
        yield "very confident", x * 32, np.ones_like(samples)
    if harness.BACKEND == "torch" or harness.ON_KERNELS:  # XLA and TensorFlow flush them on a CPU.
        yield "denormal", x * float(limits.smallest_normal) / 16, np.ones_like(samples)


def by_sample(array):
    return array.reshape(len(array) if array.ndim else 1, -1)


def check_extreme(trial, step, x, extreme):
    """`extreme` has a flag for each sample."""
    changed = trial.changed(**{trial.first_name: x.astype(trial.first.dtype)})
    x = changed.first.astype(np.float64)
    exact = changed.expected
    planted = np.isinf(x) & ~np.isinf(trial.first)
    upstream = trial.upstream(exact["value"].shape)
    # Two infinities have no order, so they get one and then the other.
    ramp = np.linspace(1, 2, x.size).reshape(x.shape)
    limit, other_limit = (
        changed.changed(**{trial.first_name: np.where(planted, np.sign(x) * huge, x)}).oracle(
            upstream
        )
        if planted.any()
        else exact
        for huge in (HUGE * ramp, HUGE / ramp)
    )
    found = trial.named(*step(changed.tensors(), harness.tensor(upstream)))
    has_nan = (np.isnan(x) & ~np.isnan(trial.first)).any()
    failed = ~np.isfinite(by_sample(found["value"])).all(1)

    for name in exact:
        if name != "value" and name not in trial.batched:
            continue
        dtype = found[name].dtype
        actual, wanted, other, ieee = (
            by_sample(np.asarray(each[name], np.float64))
            for each in (found, limit, other_limit, exact)
        )
        error = test_suite.RELATIVE_ERROR[dtype.name]
        rounded = name != "value" and trial.case.gradient_from_output
        usual = np.abs(trial.expected[name][np.isfinite(trial.expected[name])]).max(initial=0)
        scale = np.abs(np.where(np.isfinite(wanted), wanted, 0)).max(1, keepdims=True) + usual
        allowed = (test_suite.ABSOLUTE_ERROR + 4 * error * rounded) * scale + 2**-24
        allowed += trial.case.absolute_error
        right = np.isclose(actual, wanted, error, allowed, equal_nan=True)
        right |= np.isclose(actual, ieee, error, allowed, equal_nan=True)

        # Where the limit and IEEE arithmetic agree on an ordinary number, only that will do.
        ordinary = np.abs(wanted) < min(NEAR_OVERFLOW, float(ml_dtypes.finfo(dtype).max))
        undefined = has_nan | (np.isnan(ieee) | (np.maximum(wanted, other) > NEAR_OVERFLOW)).any(
            1, keepdims=True
        )
        ordinary &= np.isclose(ieee, wanted) & ~undefined
        affected = extreme[:, None] if found[name].ndim else True
        right |= affected & ~np.isfinite(actual) & ~ordinary
        # Where a sample's result shows that it failed, its gradient and the rest are left open.
        right |= affected & failed[:, None] & (np.isnan(ieee) | (name != "value"))
        if "mask" in trial.arrays and not has_nan:  # A masked softmax with nothing left is 0.
            right |= affected & np.isnan(ieee) & (actual == 0)
        place = np.unravel_index(right.argmin(), right.shape)
        assert right.all(), f"{name}{list(map(int, place))} is {actual[place]}, not {wanted[place]}"


@trials.each_op
def test_extreme_values(op, pytestconfig):
    def check(trial):
        trials.need(trial.varied and trial.first.ndim > 1 and trial.first.size > 4)
        trials.need(all(x.size < 300_000 for x in trial.arrays.values()))
        trial.need_samples()
        step, failures = trial.step(), []
        with np.errstate(all="ignore"), harness.expect_launches():
            for kind, x, extreme in extremes(trial):
                try:
                    check_extreme(trial, step, x, extreme)
                except AssertionError as failure:
                    failures.append(f"{kind}: {str(failure).splitlines()[0]}")
        assert not failures, "; ".join(failures)

    trials.check_cases(op, check, pytestconfig, "cases with extreme values")


def test_focal_gradient_at_the_largest_logit():
    heat, largest = np.float32([0, 1, 1, 0]), np.finfo("float32").max
    arrays = {"x": np.float32([largest, -largest, largest, -largest])}
    with harness.expect_launches():
        losses, found = harness.differentiate(
            lambda x: kerasops.ops.gaussian_focal(heat, x), arrays, ["x"], np.ones(4, "float32")
        )
    assert losses.tolist() == [largest, largest, 0, 0]
    assert found["x"].tolist() == [1, -1, 0, 0]


@pytest.mark.parametrize(
    ("loss", "channels"), [(kerasops.ops.corner_embedding, 2), (kerasops.ops.corner_offset, 4)]
)
def test_a_nan_reaches_a_corner_loss_only_from_a_corner(loss, channels):
    boxes = np.tile(np.float32([[0.5, 1, 4, 5], [3, 0, 7, 3.5]]), (3, 1, 1))
    maps = np.ones((3, 8, 8, channels), "float16")
    maps[0, 1, 0] = maps[1, 0, 0] = np.nan
    losses, found = harness.differentiate(
        lambda x: loss(boxes, x), {"x": maps}, ["x"], np.ones(3, "float32")
    )
    assert np.isnan(losses[0]) and losses[1] == losses[2] > 0
    assert np.isfinite(found["x"][1]).all() and np.array_equal(found["x"][1], found["x"][2])
