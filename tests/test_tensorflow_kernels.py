"""The real kernels in eager TensorFlow, where calls of one shape share a prepared op."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kerasops
from tests import harness

pytestmark = [pytest.mark.gpu, pytest.mark.backend("tensorflow")]
LOSS = kerasops.losses.SoftmaxCrossEntropy(ignore_class=0, class_weight={1: 2.0})


def batch(rng):
    return {"x": rng.standard_normal((64, 10), "float32"), "y": rng.integers(3, size=64)}


def test_repeated_calls_follow_their_inputs():
    rng = np.random.default_rng(0)
    for head in [harness.tf.identity, kerasops.ops.softmax] * 2:
        for varied in (["x"], ["x", "weights"], []):
            arrays, results = batch(rng), []
            if "weights" in varied:
                arrays["weights"] = rng.random(64, "float32")

            def call(x, y, weights=None, head=head):
                return LOSS(y, head(x), weights)

            for mode in ("require", "off"):
                with kerasops.kernel_mode(mode), harness.expect_launches(mode == "require"):
                    total, gradients = harness.differentiate(call, arrays, varied, np.float32(3))
                results.append([total, *gradients.values()])
            for found, expected in zip(*results, strict=True):
                np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_a_repeated_call_still_heeds_the_device():
    x, y = map(harness.tensor, batch(np.random.default_rng(0)).values())
    with kerasops.kernel_mode("auto"):
        with harness.expect_launches(True):
            expected = LOSS(y, x)
        with harness.tf.device("CPU"):
            on_host = y + 10
            with harness.expect_launches(False):
                np.testing.assert_allclose(LOSS(y, x), expected, rtol=1e-5)
        with pytest.raises(ValueError, match="whole numbers"):
            LOSS(on_host, x)


def test_threads_keep_their_own_int32_labels():
    x = harness.tensor(np.log(np.float32([[0.1, 0.2, 0.3, 0.4]])))

    def losses(label):
        y = harness.tensor(np.int32([label]))
        return {kerasops.ops.softmax_cross_entropy(y, x).numpy()[0] for _ in range(500)}

    with harness.expect_launches(), ThreadPoolExecutor(4) as pool:
        found = [[*each] for each in pool.map(losses, range(4))]
    assert found == [[pytest.approx(-np.log(p))] for p in (0.1, 0.2, 0.3, 0.4)]
