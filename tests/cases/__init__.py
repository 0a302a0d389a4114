"""Each module here has `CASES` for one op, and a float64 NumPy oracle. test_suite.py runs them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tests.harness import TYPES


@dataclass
class Case:
    name: str
    # From a random generator to the named arrays that `call` and `oracle` take.
    inputs: Callable
    call: Callable
    # Takes float64 in place of each float array. Returns the value, and a function from the
    # upstream gradient to a dict of the gradients to check.
    oracle: Callable
    # For a scalar result. Others get random upstream gradients.
    upstream: float = 1.0
    # Runs on every interface, not only on the usual one.
    everywhere: bool = False
    # Its size is there to reach a kernel regime, which the fallback does not have.
    kernels_only: bool = False
    # The backward pass starts from the rounded output, so its error is that of the largest entry.
    gradient_from_output: bool = False
    # By default that of the first input.
    result_type: str | None = None
    # Allowed beside the usual error, where all of a result may be the difference of larger terms.
    absolute_error: float = 0.0


def floats(rng, shape, dtype="float32", scale=3.0):
    return np.asarray(rng.standard_normal(shape) * scale).astype(TYPES[dtype])


def without_first_sample(case):
    """The case on `x[1:]` of each input. On torch that is a view, which may start anywhere."""

    def tails(arrays):
        return {name: x[1:] for name, x in arrays.items()}

    def oracle(**arrays):
        value, gradients = case.oracle(**tails(arrays))
        return value, lambda upstream: {
            name: np.concatenate([np.zeros_like(x[:1]), x])
            for name, x in gradients(upstream).items()
        }

    return replace(
        case,
        name=f"{case.name}-view",
        call=lambda **tensors: case.call(**tails(tensors)),
        oracle=oracle,
        kernels_only=True,
    )
