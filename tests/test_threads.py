"""What one call changes for its own sake does not reach the calls of other threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import kerasops
from kerasops import settings
from kerasops.ops.cross_entropy import CrossEntropy
from tests import harness

pytestmark = pytest.mark.skipif(
    harness.BACKEND == "tensorflow" and harness.ON_KERNELS, reason="threads take turns there"
)
LONG_ENOUGH = 60  # Seconds, so that a failure does not hang.


@pytest.fixture
def overlap(monkeypatch):
    """Runs a call in two threads. The first to enter the fallback is the first to leave it.

    Returns the results, and what `observe` saw in this thread while both were inside.
    """

    def run(call, observe):
        per_sample, turns = CrossEntropy.per_sample, {}
        entered = threading.Semaphore(0)

        def waiting(*arguments):
            entered.release()
            assert turns[threading.get_ident()].wait(LONG_ENOUGH)
            return per_sample(*arguments)

        def in_thread(turn):
            turns[threading.get_ident()] = turn
            return call()

        monkeypatch.setattr(CrossEntropy, "per_sample", waiting)
        with ThreadPoolExecutor(2) as pool:
            jobs = []
            for turn in (threading.Event(), threading.Event()):
                jobs.append((turn, pool.submit(in_thread, turn)))
                assert entered.acquire(timeout=LONG_ENOUGH)
            seen = observe()
            return [turn.set() or job.result() for turn, job in jobs], seen

    return run


def test_building_a_model_leaves_the_kernel_mode_alone(overlap):
    mode = settings.current.mode
    _, seen = overlap(
        lambda: kerasops.ops.softmax_cross_entropy(
            keras.Input((), dtype="int32"), keras.Input((3,))
        ),
        lambda: settings.current.mode,
    )
    assert (seen, settings.current.mode) == (mode, mode)


@pytest.mark.backend("torch", "tensorflow")
def test_float64_stays_float64_and_keras_as_it_was(overlap):
    def default_type():
        return keras.ops.sum(harness.tensor(np.ones(1))).dtype

    before, logits = default_type(), harness.tensor(np.array([[0.0, 1e-10]]))
    losses, _ = overlap(lambda: kerasops.ops.softmax_cross_entropy([0], logits), default_type)
    np.testing.assert_allclose(list(map(harness.to_numpy, losses)), np.log(2) + 5e-11, 1e-14)
    assert default_type() == before
