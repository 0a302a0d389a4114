"""Puts the shared cases of every op through further checks, so that a new op needs no entry."""

import collections
import contextlib
import dataclasses
import functools
import random

import numpy as np
import pytest

from tests import harness, test_suite

# The inputs that take part in a loss without being predictions.
NOT_VARIED = ("labels", "weights", "mask")


class Unsuitable(Exception):
    """The check does not apply to this case."""


def _by_op():
    """A module may hold several ops, each with its own function that makes cases."""
    ops = collections.defaultdict(list)
    for module, case in test_suite.shared_cases():
        maker = case.inputs.__qualname__.partition(".")[0].removesuffix("case")
        ops[f"{module}-{maker}".rstrip("-_")].append(case)
    for cases in ops.values():
        random.Random(0).shuffle(cases)  # So that the first few differ in kind.
    return ops


OPS = _by_op()
each_op = pytest.mark.parametrize("op", OPS)
# TensorFlow has one inside XLA and one outside.
_TWO_BINDINGS = harness.BACKEND == "tensorflow" and harness.ON_KERNELS
each_binding = pytest.mark.parametrize(
    "interface", ["eager", "xla"] if _TWO_BINDINGS else harness.INTERFACES[:1]
)


def suited(op, check, tries=None):
    """What `check(trial)` returns for each of the op's small cases that suits it."""
    for case in [case for case in OPS[op] if not case.kernels_only][:tries]:
        with contextlib.suppress(Unsuitable):
            yield check(Trial.of(case))


def check_cases(op, check, config, what, most=None, required=True):
    """Calls `check(trial)` until `most` of the op's cases, or `--cases`, have suited it."""
    checked, failures = 0, []
    shortest, longest = config.option.lengths
    for case in OPS[op]:
        if checked == (most or config.option.cases):
            break
        try:
            trial = Trial.of(case)
            need(shortest <= max(trial.first.shape, default=1) <= longest)
            with harness.counted(what):
                check(trial)
        except Unsuitable:
            continue
        except AssertionError as failure:
            failures.append(f"{case.name}: {failure}")
        checked += 1
    assert not failures, "\n".join(failures)
    if not checked:
        (pytest.fail if required and not shortest else pytest.skip)("No case suits this check.")


def need(condition):
    if not condition:
        raise Unsuitable


@dataclasses.dataclass
class Trial:
    """A case with its inputs."""

    case: object
    arrays: dict

    @classmethod
    def of(cls, case, seed=0):
        trial = cls(case, case.inputs(test_suite.seeded(case, seed)))
        need(trial.first.size)
        return trial

    @property
    def first_name(self):
        return next(iter(self.arrays))

    @property
    def first(self):
        return self.arrays[self.first_name]

    @property
    def varied(self):
        floats = [name for name, x in self.arrays.items() if "float" in x.dtype.name]
        return [name for name in floats if name not in NOT_VARIED]

    @property
    def batched(self):
        """The inputs that have the first one's first axis."""
        return [name for name, x in self.arrays.items() if x.shape[:1] == self.first.shape[:1]]

    def changed(self, **arrays):
        return Trial(self.case, {**self.arrays, **arrays})

    def tensors(self):
        return {name: harness.tensor(x) for name, x in self.arrays.items()}

    def step(self, interface=harness.INTERFACES[0]):
        return harness.make_step(self.case.call, self.varied, interface)

    def upstream(self, shape):
        dtype = self.case.result_type or self.first.dtype.name
        return test_suite.draw_upstream(self.case, test_suite.seeded(self.case, 9), shape, dtype)

    def arguments(self, interface=harness.INTERFACES[0]):
        """For a step. It runs the op once without a gradient, in place of the oracle."""
        inputs = self.tensors()
        value, _ = harness.make_step(self.case.call, [], interface)(inputs, ())
        return inputs, harness.tensor(self.upstream(harness.to_numpy(value).shape))

    def named(self, value, gradients):
        """What a step returned, as NumPy arrays by name."""
        results = {"value": value, **dict(zip(self.varied, gradients, strict=True))}
        return {name: harness.to_numpy(x) for name, x in results.items()}

    def oracle(self, upstream=None):
        """The results by name. A gradient that the oracle lacks is left out."""
        with np.errstate(all="ignore"):
            value, gradients = self.case.oracle(**test_suite.widened(self.arrays))
            upstream = self.upstream(np.shape(value)) if upstream is None else upstream
            found = gradients(upstream.astype(np.float64))
        return {"value": np.asarray(value), **{n: found[n] for n in self.varied if n in found}}

    @functools.cached_property
    def expected(self):
        return self.oracle()

    def need_samples(self):
        """Suits only a case that treats each entry of its first axis on its own.

        Returns whether it divides by their number.
        """
        value = self.expected["value"]
        need(self.first.ndim and value.shape[:1] in ((), self.first.shape[:1]))
        twice = self.changed(**{name: _twice(self.arrays[name]) for name in self.batched})
        upstream = self.upstream(value.shape)
        try:
            found = twice.oracle(_twice(upstream) if value.ndim else upstream)
        except ValueError as mismatch:
            raise Unsuitable from mismatch
        mean = not value.ndim and bool(np.isclose(found["value"], value))
        for name, once in self.expected.items():
            if name in self.batched or name == "value":
                wanted = _twice(once) if once.ndim else 2 * once
                wanted = wanted / 2 if mean else wanted
                need(found[name].shape == np.shape(wanted))
                need(np.allclose(found[name], wanted, atol=1e-12, equal_nan=True))
        return mean


def _twice(array):
    return np.concatenate([array, array])
