"""Tensors past 2^31 elements, checked where they end, and the sizes that are refused.

Each test takes up to 24 GiB of GPU memory.
"""

import gc
import math
import sys

import numpy as np
import pytest
from keras import ops

import kerasops
from tests import harness, test_suite, trials

PAST_INT32 = 2**31 + 2**20
MOST_BYTES = 21 << 30  # Of inputs and results.
LONGEST_AXIS = 2**30


@pytest.fixture(autouse=harness.ON_KERNELS)
def release_memory():
    sys.last_traceback = sys.last_value = sys.last_exc = None  # A failed test's tensors.
    gc.collect()
    yield
    empty_cache()


def empty_cache():
    if harness.BACKEND == "torch":
        harness.torch.cuda.empty_cache()


def repeated(block, times):
    """Ends in the block. Before it the samples come in another order, which a mean does not see."""
    period = np.roll(block, 1, 0)
    filler = ops.broadcast_to(harness.tensor(period.reshape(1, -1)), (times - 1, block.size))
    whole = ops.concatenate([filler, harness.tensor(block.reshape(1, -1))])
    return ops.reshape(whole, (times * len(block), *block.shape[1:]))


@pytest.mark.gpu
@trials.each_op
@trials.each_binding
def test_last_samples_past_2_to_the_31(op, interface, pytestconfig):
    def check(trial):
        trials.need(trial.varied and 4 < trial.first.size < 700_000)
        trials.need("chunk_size" not in trial.case.name)  # It would mean millions of chunks.
        if "b" in trial.arrays:  # Two maps fit only if they are one.
            trial = trial.changed(b=trial.arrays["a"])
        arrays, times = trial.arrays, -(-PAST_INT32 // trial.first.size)
        stored = [name for name in trial.batched if name != "b"]
        written = [name for name in trial.batched if name in trial.varied]
        size = sum(arrays[name].nbytes for name in [*stored, *written])
        # Weights make the work grow with their size, and matmuls widen all types but bfloat16.
        for name in set(trial.varied) - set(trial.batched):
            trials.need(arrays[name].size < 1000 and arrays[name].dtype.name == "bfloat16")
        trials.need(times * size < MOST_BYTES)
        if (
            harness.BACKEND != "torch"
        ):  # Their pools would be in pieces after building a larger one.
            trials.need(all(times * arrays[name].nbytes < 5 << 30 for name in stored))
        upstream = trial.upstream(trial.expected["value"].shape)
        trials.need(times * (size + 2 * upstream.nbytes * bool(upstream.ndim)) < MOST_BYTES)
        mean = trial.need_samples()

        empty_cache()
        inputs = {**trial.tensors(), **{name: repeated(arrays[name], times) for name in stored}}
        if "b" in inputs:  # The same memory, under another identity for a gradient tape.
            inputs["b"] = ops.reshape(inputs["a"], inputs["a"].shape)
        # This scale keeps a mean's gradients as they are for one block.
        scale = np.float32(times if mean else 1)
        whole = repeated(upstream, times) if upstream.ndim else harness.tensor(upstream * scale)
        with harness.expect_launches():
            value, gradients = trial.step(interface)(inputs, whole)
        results = {"value": value, **dict(zip(trial.varied, gradients, strict=True))}
        for name, expected in trial.expected.items():
            if name == "value" and not upstream.ndim:
                found = harness.to_numpy(value) * scale / times
                np.testing.assert_allclose(found, expected, 1e-4, 1e-6)
            elif name == "value" or name in written:
                last = harness.to_numpy(results[name][-len(expected) :])
                rounded = name != "value" and trial.case.gradient_from_output
                error = trial.case.absolute_error
                test_suite.assert_close(last, expected, last.dtype.name, name, rounded, error)

    # An op with three inputs and a loss for each element cannot fit.
    trials.check_cases(op, check, pytestconfig, "cases past 2^31 elements", required=False)


@pytest.mark.backend("tensorflow")
@trials.each_op
def test_xla_lowers_a_step_past_2_to_the_31(op):
    """It lowers the fallback beside the kernel, and much of TensorFlow counts in 32 bits."""
    tf = harness.tf

    def lowered(trial):
        trials.need(trial.varied and trial.first.ndim > 1 and trial.first.size > 4)
        trial.need_samples()
        times, upstream = (
            PAST_INT32 // trial.first.size,
            trial.upstream(trial.expected["value"].shape),
        )

        def spec(x, batched):
            return tf.TensorSpec([times * len(x), *x.shape[1:]] if batched else x.shape, x.dtype)

        def step(upstream, *inputs):
            return trial.step("eager")(dict(zip(trial.arrays, inputs, strict=True)), upstream)

        specs = [spec(x, name in trial.batched) for name, x in trial.arrays.items()]
        traced = tf.function(step, autograph=False, jit_compile=True)
        program = traced.experimental_get_compiler_ir(spec(upstream, upstream.ndim), *specs)("hlo")
        return f"[{specs[0].shape[0]}," in program

    assert next(trials.suited(op, lowered))


def row_ending_in(last, length, dtype="bfloat16"):
    """Zeros but for the last entry."""
    return ops.concatenate([ops.zeros((1, length - 1), dtype), ops.full((1, 1), last, dtype)], 1)


def as_map(x):
    return ops.reshape(x, (1, 1, x.shape[1], 1))


def class_0(x):
    return ops.zeros((1,), "int32")


# The odds of the last class, if its logit is 20 and the others' are 0.
LAST = math.exp(20) / (math.exp(20) + LONGEST_AXIS - 1)
OTHER = (1 - LAST) / (LONGEST_AXIS - 1)


@pytest.mark.gpu
@trials.each_binding
@pytest.mark.parametrize(
    ("call", "length", "value", "gradient"),
    [
        (
            lambda x: kerasops.ops.log_softmax(x)[:, -1],
            LONGEST_AXIS,
            math.log(LAST),
            [-OTHER, 1 - LAST],
        ),
        (
            lambda x: kerasops.ops.softmax_cross_entropy(class_0(x), x),
            LONGEST_AXIS,
            -math.log(OTHER),
            [-1, LAST],
        ),
        (
            lambda x: kerasops.ops.multi_margin(class_0(x), x),
            LONGEST_AXIS,
            1,
            [-1, 1 / LONGEST_AXIS],
        ),
        (lambda x: kerasops.ops.cummax(x, 1)[:, -1], PAST_INT32, 20, [0, 1]),
        (lambda x: kerasops.ops.cummax(x, 1, reverse=True)[:, 0], PAST_INT32, 20, [0, 1]),
        (lambda x: kerasops.ops.half_squared_error(ops.zeros_like(x), x), PAST_INT32, 200, [0, 20]),
    ],
    ids=["softmax", "cross_entropy", "multi_margin", "cummax", "reversed", "half_squared_error"],
)
def test_one_very_long_row(call, length, value, gradient, interface):
    if length > LONGEST_AXIS and harness.BACKEND == "tensorflow":
        pytest.skip("TensorFlow's sizes are int32.")
    step = harness.make_step(lambda x: ops.cast(call(x), "float32"), ["x"], interface)
    with harness.expect_launches():
        found, (slopes,) = step({"x": row_ending_in(20, length)}, ops.ones((1,)))
    assert harness.to_numpy(found)[0] == pytest.approx(value, 2**-7)
    # In a step, since eager JAX would hold the last index in 32 bits.
    ends, _ = harness.make_step(lambda x: [x[0, 0], x[0, -1]], [])({"x": slopes}, ())
    ends = [float(harness.to_numpy(end)) for end in ends]
    assert ends == pytest.approx(gradient, 2**-7, 0)


@pytest.mark.gpu
@trials.each_binding
@pytest.mark.parametrize(
    "call",
    [
        kerasops.ops.softmax,
        lambda x: kerasops.ops.softmax_cross_entropy(class_0(x), x),
        lambda x: kerasops.ops.multi_margin(class_0(x), x),
        lambda x: kerasops.ops.multi_label_margin(x, x),
        lambda x: kerasops.ops.pairwise_hinge(x, x),
        lambda x: kerasops.ops.center_pool(as_map(x), as_map(x), "channels_last"),
    ],
    ids=["softmax", "cross_entropy", "multi_margin", "multi_label", "pairwise", "center_pool"],
)
def test_a_longer_axis_is_refused(call, interface):
    step = harness.make_step(lambda x: call(x), [], interface)
    with pytest.raises(Exception, match=r"at most 2\^30"):
        harness.to_numpy(step({"x": ops.zeros((1, LONGEST_AXIS + 1), "bfloat16")}, ())[0])


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize(
    "call", [lambda x: kerasops.ops.cummax(x, 0), lambda x: kerasops.ops.half_squared_error(x, x)]
)
def test_tensorflow_refuses_an_axis_past_int32(call):
    with pytest.raises(ValueError, match=r"at most 2\^31 - 1.*2147483648"):
        harness.tf.function(call).get_concrete_function(harness.tf.TensorSpec([2**31]))
