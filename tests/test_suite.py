"""Every op's cases against its oracle: on the kernels in `require` mode, else on the fallback."""

import importlib
import pkgutil
import zlib

import numpy as np
import pytest

from tests import cases, harness

# One rounding to the type, with room for float32 sums.
RELATIVE_ERROR = {"float32": 2e-5, "bfloat16": 2**-8, "float16": 2**-11 + 2e-5}
# Relative to the largest entry: what float32 arithmetic leaves after cancellation.
ABSOLUTE_ERROR = 4e-6


def shared_cases():
    """Each case for the current path, after the name of its module."""
    for module in pkgutil.iter_modules(cases.__path__):
        for case in getattr(importlib.import_module(f"tests.cases.{module.name}"), "CASES", []):
            if harness.ON_KERNELS or not case.kernels_only:
                yield module.name, case


def on_their_interfaces():
    for module, case in shared_cases():
        for interface in harness.INTERFACES[: None if case.everywhere else 1]:
            yield pytest.param(case, interface, id=f"{module}-{case.name}-{interface}")


def seeded(case, seed=0):
    return np.random.default_rng(zlib.crc32(case.name.encode()) + seed)


def widened(arrays):
    """As an oracle takes them."""
    return {
        n: x.astype(np.float64) if x.dtype.name in harness.TYPES else x for n, x in arrays.items()
    }


def draw_upstream(case, rng, shape, dtype):
    upstream = rng.standard_normal(shape) if shape else np.array(case.upstream)
    return upstream.astype(harness.TYPES.get(dtype, dtype))


def assert_close(actual, expected, dtype, name, rounded_before=False, absolute_error=0.0):
    assert (actual.dtype.name, actual.shape) == (dtype, np.shape(expected)), name
    if dtype not in RELATIVE_ERROR:
        return np.testing.assert_array_equal(actual, expected, name)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    largest = max(largest, 0.1) if np.ndim(expected) == 0 else largest  # As in log(1 + tiny).
    smallest_step = 2**-24 if dtype == "float16" else 1e-37
    np.testing.assert_allclose(
        actual.astype(np.float64),
        expected,
        rtol=RELATIVE_ERROR[dtype],
        atol=(ABSOLUTE_ERROR + rounded_before * 4 * RELATIVE_ERROR[dtype]) * largest
        + smallest_step
        + absolute_error,
        err_msg=name,
    )


@pytest.mark.parametrize(("case", "interface"), list(on_their_interfaces()))
def test_value_and_gradients(case, interface):
    rng = seeded(case)
    arrays = case.inputs(rng)
    result_type = case.result_type or next(iter(arrays.values())).dtype.name
    with np.errstate(all="ignore"):
        value, gradients = case.oracle(**widened(arrays))
        value = np.asarray(value)
        upstream = draw_upstream(case, rng, value.shape, result_type)
        expected = gradients(upstream.astype(np.float64))

    # JAX drops a call whose results are all empty.
    launches = harness.ON_KERNELS and bool(value.size or harness.BACKEND != "jax")
    with harness.expect_launches(launches):
        actual, found = harness.differentiate(case.call, arrays, [*expected], upstream, interface)
    assert_close(actual, value, result_type, "value", False, case.absolute_error)
    for name, gradient in expected.items():
        dtype = arrays[name].dtype.name
        assert_close(
            found[name],
            np.asarray(gradient),
            dtype,
            name,
            case.gradient_from_output,
            case.absolute_error,
        )

    if case.everywhere or harness.ON_KERNELS:
        with harness.expect_launches(launches):
            actual = harness.evaluate(case.call, arrays, interface)
        assert_close(
            actual, value, result_type, "value without a gradient", False, case.absolute_error
        )
