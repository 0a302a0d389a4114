"""A loss's forward pass writes the gradient for the upstream gradient that it expects."""

import keras
import numpy as np
import pytest

import kerasops
from kerasops.backends import backend
from tests import harness, trials

pytestmark = pytest.mark.gpu
LOGITS = np.random.default_rng(0).standard_normal((4, 9)).astype("float16")
LABELS = np.arange(4, dtype="float32")


@pytest.fixture(autouse=True)
def every_input_is_large(monkeypatch):
    monkeypatch.setattr("kerasops.backends.base.LARGE", 0)


@trials.each_op
@trials.each_binding
def test_guess_changes_no_bit(op, interface, pytestconfig):
    def check(trial):
        trials.need("labels" in trial.arrays)
        inputs, upstream = trial.arguments(interface)
        trials.need(not len(upstream.shape))
        step, results = trial.step(interface), []
        with harness.expect_launches():
            for scale in (5, 3, 3):
                found = trial.named(*step(inputs, harness.tensor(np.float32(scale))))
                results.append({name: x.tobytes() for name, x in found.items()})
        assert results[1] == results[2]

    trials.check_cases(op, check, pytestconfig, "cases guessed wrong and right", required=False)


@pytest.mark.parametrize("interface", dict.fromkeys([harness.INTERFACES[0], *harness.TRACED]))
def test_checkpointed_losses_keep_their_own_weights(interface):
    """A pass that is run again in the backward pass guesses anew."""
    loss, weights = kerasops.losses.HalfSquaredError(reduction="sum"), {"a": 1, "b": 4, "c": 4}

    def call(zeros, **parts):
        checkpointed = keras.remat(lambda zeros, x: loss(zeros, x))
        return sum([weights[name] * checkpointed(zeros, x) for name, x in parts.items()])

    step = harness.make_step(call, list(weights), interface)
    arrays = {"zeros": np.zeros_like(LOGITS), **dict.fromkeys(weights, LOGITS)}
    with harness.expect_launches():
        for scale in (64, 64, 32):
            inputs = {name: harness.tensor(x) for name, x in arrays.items()}
            _, gradients = step(inputs, harness.tensor(np.float32(scale)))
            for weight, gradient in zip(weights.values(), gradients, strict=True):
                np.testing.assert_array_equal(harness.to_numpy(gradient), scale * weight * LOGITS)


@pytest.mark.backend("torch")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_repeated_scale_spares_the_second_read(dtype):
    loss, labels, spared = kerasops.losses.SoftmaxCrossEntropy(), harness.tensor(LABELS), []
    for scale in (7, 1024, 1024, 1024, 512, 512):
        logits = harness.tensor(LOGITS.astype(dtype)).requires_grad_()
        with harness.expect_launches():
            total = loss(labels, logits)
        logits.data.fill_(np.nan)
        (scale * total).backward()
        spared.append(bool(logits.grad.isfinite().all()))
    assert spared[1:] == [False, True, True, False, True]


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    ("guesses", "upstream", "kept"),
    [((2, 2), 2, True), ((2, 2), 4, False), ((1, 3), 2, False), ((1, 3), 1, False)],
)
def test_shards_keep_their_gradient_only_if_all_guessed_right(guesses, upstream, kept):
    """JAX adds up the shards' expectations."""
    inputs = {"predictions": harness.tensor(LOGITS), "labels": harness.tensor(LOGITS + 1)}
    kerasops.ops.half_squared_error(*inputs.values())
    options = {"scale": 1.0, "divisor": 1, "count_weights": 0, "axis": 1}

    def expectation():
        return backend.launch("half_squared_error", inputs, ["expectation", "gradient"], options)

    def backward(expected, upstream):
        blank = harness.tensor(np.zeros_like(LOGITS))
        more = {"reuse_expected": expected, "upstream": harness.tensor(np.float32(upstream))}
        backend.launch(
            "half_squared_error", inputs | more | {"reuse": blank}, ["gradient"], options
        )
        return blank

    expected = 0
    with harness.expect_launches():
        for guess in guesses:
            backward(expectation()["expectation"], guess)
            expected = expected + expectation()["expectation"]
        assert bool(backward(expected, upstream).any()) != kept
