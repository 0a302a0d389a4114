"""Every op gives the same bits on each run, stream and thread, and holds on to no memory."""

import ctypes
import gc
import itertools
import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kerasops
from kerasops.ops.common import dispatch
from tests import harness, trials

THREADS = 4


def bits(trial, results):
    return {name: x.tobytes() for name, x in trial.named(*results).items()}


def assert_same(found, expected, where):
    different = [name for name in expected if found[name] != expected[name]]
    assert not different, f"{different} changed {where}."


@trials.each_op
@trials.each_binding
def test_same_bits_on_every_run_and_thread(op, interface, pytestconfig):
    def check(trial):
        trials.need(trial.first.size < 4e6)
        # One step and one shape, so that the threads share all that is cached, but not the data.
        step = trial.step(interface)
        arguments = [trials.Trial.of(trial.case, seed).arguments() for seed in range(2)]
        barrier = threading.Barrier(THREADS)

        def run(thread):
            barrier.wait()
            return [step(*arguments[thread % 2]) for _ in range(2)]

        # The threads go first, and so meet in whatever is done once.
        with harness.expect_launches(), ThreadPoolExecutor(THREADS) as pool:
            runs = list(pool.map(run, range(THREADS)))
            expected = [bits(trial, step(*each)) for each in arguments]
        for thread, of_thread in enumerate(runs):
            for results in of_thread:
                assert_same(bits(trial, results), expected[thread % 2], "between runs")

    if not harness.ON_KERNELS and harness.BACKEND == "jax":
        pytest.skip("A compiled fallback runs none of our code.")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        trials.check_cases(op, check, pytestconfig, "cases repeated in threads")
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.gpu
@pytest.mark.backend("torch")  # The other frameworks choose their streams themselves.
@trials.each_op
def test_same_bits_on_side_streams(op, pytestconfig):
    torch, streams = harness.torch, [harness.torch.cuda.Stream() for _ in range(2)]

    def check(trial):
        step, (inputs, upstream) = trial.step(), trial.arguments()
        expected, found = bits(trial, step(inputs, upstream)), []
        blanks = [{name: torch.zeros_like(x) for name, x in inputs.items()} for _ in streams]
        torch.cuda.synchronize()
        with harness.expect_launches():
            for stream, late in zip(streams, blanks, strict=True):
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(4_000_000)  # A kernel on another stream would read zeros.
                    found.append(step({n: late[n].copy_(inputs[n]) for n in late}, upstream))
        torch.cuda.synchronize()
        for results in found:
            assert_same(bits(trial, results), expected, "on a side stream")

    trials.check_cases(op, check, pytestconfig, "cases on side streams")


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def memory_in_use():
    gc.collect()
    read = ctypes.CDLL(None).mallinfo2
    read.restype = MallocInfo
    counts, mapped, from_heap = read().counts, 4, 7
    return {
        "Python objects": sys.getallocatedblocks(),
        "host bytes": counts[mapped] + counts[from_heap],
        "device bytes": device_bytes() if harness.ON_KERNELS else 0,
    }


def assert_no_growth(before, after, steps):
    # Half of the least that a leak in each step would take.
    allowed = {"Python objects": steps / 2, "host bytes": 16 * steps, "device bytes": 128 * steps}
    if harness.BACKEND == "jax" and harness.ON_KERNELS:
        allowed["host bytes"] += 100 * steps  # What XLA keeps for a while of any step on a GPU.
    growth = {name: after[name] - before[name] for name in allowed}
    assert all(growth[name] < allowed[name] for name in allowed), growth


def device_bytes():
    if harness.BACKEND == "torch":
        return harness.torch.cuda.memory_allocated()
    if harness.BACKEND == "jax":
        return harness.jax.devices()[0].memory_stats()["bytes_in_use"]
    return harness.tf.config.experimental.get_memory_info("GPU:0")["current"]


@trials.each_op
@trials.each_binding
def test_memory_does_not_grow(op, interface, pytestconfig):
    steps = pytestconfig.option.steps
    if not steps:
        pytest.skip("Slow on the fallback: pass --steps.")

    def check(trial):
        trials.need(trial.varied and not trial.case.kernels_only)
        step, arguments = trial.step(interface), trial.arguments()

        def memory_after(count):
            for index in range(count):
                value, _ = step(*arguments)
                if index % 250 == 0 or index == count - 1:  # Queued work holds memory too.
                    harness.to_numpy(value)
            return memory_in_use()

        with harness.expect_launches():
            assert_no_growth(memory_after(steps // 10), memory_after(steps), steps)

    trials.check_cases(op, check, pytestconfig, f"runs of {steps} steps", most=1)


@pytest.mark.gpu
@pytest.mark.backend("torch", "tensorflow")
def test_class_weights_of_one_call_are_not_kept(monkeypatch):
    monkeypatch.setattr(dispatch, "_prepared", {})
    x, y = harness.tensor(np.zeros((4, 3), "float32")), harness.tensor(np.zeros(4, "float32"))
    with harness.expect_launches():
        for weight in (1.0, 2.0, 3.0):
            kerasops.ops.softmax_cross_entropy(y, x, class_weight={0: weight})
    assert not dispatch._prepared


@pytest.mark.gpu
@pytest.mark.backend("torch")  # The others keep a program for each shape themselves.
def test_memory_does_not_grow_with_new_shapes(pytestconfig):
    torch, loss = harness.torch, kerasops.losses.SoftmaxCrossEntropy(class_weight={1: 2.0})
    sizes, kept = itertools.count(1), dispatch._MAX_PREPARED

    def memory_after(count):
        for rows in itertools.islice(sizes, count):
            x = torch.zeros(rows, 3, device="cuda", requires_grad=True)
            loss(x.new_zeros(rows, dtype=torch.int32), x).backward()
        del x
        return memory_in_use()

    # Both readings find the cache of recorded calls equally full.
    steps = math.ceil(pytestconfig.option.steps / kept) * kept
    with harness.expect_launches():
        assert_no_growth(memory_after(2 * kept), memory_after(steps), steps)
