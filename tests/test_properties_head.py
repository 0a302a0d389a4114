"""`linear_cross_entropy` on drawn, extreme and very large inputs."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import harness
from tests.test_linear_cross_entropy import (
    TOLERANCE,
    check,
    error,
    linear_cross_entropy,
    oracle,
    problem,
)

# Those that cost no more than one compilation a case.
INTERFACES = [i for i in harness.INTERFACES if i in ("strided", "unaligned", harness.INTERFACES[0])]
# From 8,192 classes on, 16-bit rows have a kernel of their own, and from 32,769 a cluster.
CLASSES = st.integers(1, 300) | st.integers(8100, 8300) | st.sampled_from([32768, 33001])


WIDE = 70000 if harness.ON_KERNELS else 20


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"] if harness.ON_KERNELS else ["float16"])
def test_extreme_logits(dtype):
    info = harness.ml_dtypes.finfo(harness.TYPES[dtype])
    # Each row's logits are one row of the kernel, plus a bias that rules out most classes.
    kernel, bias = np.zeros((4, WIDE)), np.full(WIDE, -np.inf)
    bias[[1, WIDE // 2, WIDE - 1]] = 0
    kernel[1, 1], kernel[2, WIDE // 2], kernel[3] = (
        float(info.max),
        30,
        float(info.smallest_subnormal),
    )
    arrays = {"hidden": np.eye(4), "kernel": kernel, "bias": bias}
    arrays = {name: x.astype(harness.TYPES[dtype]) for name, x in arrays.items()}
    arrays["labels"] = np.array([WIDE - 1, 1, 1, 1], "int32")
    call = functools.partial(linear_cross_entropy, reduction=None)
    losses, found = harness.differentiate(call, arrays, ["bias"], np.ones(4, "float32"))
    np.testing.assert_allclose(losses, [np.log(3), 0, 30, np.log(3)], atol=1e-5)
    expected = np.zeros(WIDE)
    expected[[1, WIDE // 2, WIDE - 1]] = -4 / 3, 5 / 3, -1 / 3
    np.testing.assert_allclose(found["bias"].astype(float), expected, rtol=TOLERANCE[dtype])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_logit_that_is_no_number_shows_in_the_loss(value):
    arrays = problem((2,), 4, WIDE, "bfloat16")
    arrays["bias"][WIDE // 3], arrays["labels"][:] = value, 0
    loss, _ = harness.differentiate(linear_cross_entropy, arrays, ["kernel"], np.float32(1))
    assert not np.isfinite(loss)


@pytest.mark.parametrize(("rows", "classes"), [(70000, 5), (16, WIDE)])
def test_float16_under_the_largest_loss_scale(rows, classes):
    check(problem((rows,), 4, classes, "float16", bias=False), upstream=65536)


@pytest.mark.gpu
def test_the_same_bits_each_time():
    arrays = problem((300,), 16, 50257, "bfloat16", ignored=0.3)
    call = functools.partial(linear_cross_entropy, ignore_class=-100, chunk_size=64)
    names, interface = ["hidden", "kernel", "bias"], "eager"
    runs = [harness.differentiate(call, arrays, names, np.float32(1), interface) for _ in range(3)]
    bits = [[x.tobytes() for x in (value, *found.values())] for value, found in runs]
    assert bits[0] == bits[1] == bits[2]


@pytest.mark.gpu
@pytest.mark.parametrize("chunk_size", [None, 70000])
def test_over_two_billion_logits(chunk_size):
    arrays = problem((70000 if chunk_size is None else 42800,), 8, 50257, "bfloat16", bias=False)
    call = functools.partial(linear_cross_entropy, reduction="sum", chunk_size=chunk_size)
    _, found = harness.differentiate(call, arrays, ["hidden"], np.float32(1))
    last = {name: x if name == "kernel" else x[-2:] for name, x in arrays.items()}
    expected = oracle(1, **last, reduction="sum")[1]["hidden"]
    assert error(found["hidden"][-2:], expected) < TOLERANCE["bfloat16"]


@pytest.mark.gpu
@pytest.mark.backend("torch")  # Only eager interfaces pad and scale a kernel with ours.
def test_a_kernel_of_over_two_billion_weights():
    torch, classes, width = harness.torch, 262145, 8192
    table = torch.zeros(classes, width, dtype=torch.bfloat16, device="cuda")
    table[-1, -1] = 8
    hidden = torch.ones(1, width, dtype=torch.bfloat16, device="cuda")
    loss = linear_cross_entropy([0], hidden, table.requires_grad_(), transpose_kernel=True)
    (gradient,) = torch.autograd.grad(3 * loss, table)
    total = classes - 1 + np.exp(8)
    assert loss.item() == pytest.approx(np.log(total), 1e-5)
    assert gradient[-1, -1].item() == pytest.approx(3 * np.exp(8) / total, 1e-2)


@st.composite
def problems(draw):
    dtype = draw(st.sampled_from(list(harness.TYPES)))
    rows = tuple(draw(st.lists(st.integers(1, 3), max_size=3)))
    classes = draw(CLASSES if harness.ON_KERNELS else st.integers(1, 40))
    ignored = draw(st.sampled_from([0, 0.5]))
    arrays = problem(rows, draw(st.integers(1, 9)), classes, dtype, ignored, draw(st.booleans()))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    options = {
        "ignore_class": -100 if ignored else None,
        "reduction": draw(st.sampled_from(["mean", "mean_with_sample_weight", "sum", None])),
        "transpose_kernel": draw(st.booleans()),
        "label_smoothing": draw(st.sampled_from([0, 0, 0.2])),
        "softcap": draw(st.sampled_from([None, 1.5])),
        "z_loss": draw(st.sampled_from([0, 0.01])),
        "chunk_size": draw(st.none() | st.integers(2, 9)),
    }
    if classes < 1000 and draw(st.booleans()):
        options["class_weight"] = rng.uniform(0.5, 2, classes)
    if options["transpose_kernel"]:
        arrays["kernel"] = arrays["kernel"].T.copy()
    if draw(st.booleans()):  # As under mixed precision.
        arrays["kernel"] = arrays["kernel"].astype("float32")
    if draw(st.booleans()):
        leading = rows[: draw(st.integers(0, len(rows)))]
        arrays["sample_weight"] = np.asarray(rng.choice([0, 0.5, 3], leading), "float32")
    if draw(st.booleans()):
        arrays["mask"] = np.asarray(rng.random(rows) < 0.7)
    arrays["labels"] = arrays["labels"].astype(draw(st.sampled_from(["int32", "int64", "float32"])))
    upstream = draw(st.sampled_from([1, -3])) if options["reduction"] else rng.normal(size=rows)
    return arrays, options, np.asarray(upstream, "float32")


@given(problems(), st.sampled_from(INTERFACES))
def test_drawn_problems(drawn, interface):
    with harness.counted("drawn cases"):
        check_drawn(*drawn, interface)


def check_drawn(arrays, options, upstream, interface):
    names = [name for name in ("hidden", "kernel", "bias") if name in arrays]
    exact = {**arrays, "labels": arrays["labels"].astype(int)}
    value, expected = oracle(upstream, **exact, **options)
    call = functools.partial(linear_cross_entropy, **options)
    with harness.expect_launches():
        actual, found = harness.differentiate(call, arrays, names, upstream, interface)

    # A few terms may cancel, so an error is also allowed in proportion to one row's term.
    tolerance = 2 * TOLERANCE[arrays["hidden"].dtype.name]
    assert np.linalg.norm(actual - value) <= tolerance * (np.linalg.norm(value) + 1)
    term = np.linalg.norm(expected["losses"])
    for name in names:
        assert (found[name].dtype, found[name].shape) == (arrays[name].dtype, arrays[name].shape)
        distance = np.linalg.norm(found[name].astype(np.float64) - expected[name])
        assert distance <= tolerance * (np.linalg.norm(expected[name]) + term), name
