"""Each real kernel, called past the checks in Python, refuses what does not fit its signature."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest

from kerasops.backends import backend
from kerasops.native import loader
from tests import harness, trials

pytestmark = pytest.mark.gpu
ENOUGH_CASES = 16  # To meet each of an op's kernels.


@dataclasses.dataclass
class RawCall:
    kernel: str
    inputs: dict  # A shape and a type for each.
    outputs: list
    options: dict

    def changed(self, **fields):
        return dataclasses.replace(self, **fields)

    def with_input(self, name, shape=None, dtype=None):
        old_shape, old_type = self.inputs[name]
        new = (old_shape if shape is None else shape, dtype or old_type)
        return self.changed(inputs={**self.inputs, name: new})

    def error(self, interface):
        """Why it is refused, or None if it runs. A fault on the device fails the test."""

        def call(**inputs):
            return list(backend.launch(self.kernel, inputs, self.outputs, self.options).values())

        inputs = {
            name: harness.tensor(np.ones(shape, harness.TYPES.get(dtype, dtype)))
            for name, (shape, dtype) in self.inputs.items()
        }
        message = None
        try:
            results, _ = harness.make_step(call, [], interface)(inputs, ())
            if harness.BACKEND != "torch":  # There a refusal may come only with the results.
                harness.to_numpy(results[0])
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
        assert "CUDA error" not in (message or ""), f"{self}: {message}"
        assert harness.to_numpy(harness.tensor(np.int32(1)) + 1) == 2
        harness.tally["raw calls refused" if message else "raw calls run"] += 1
        return message


@functools.cache
def calls_of(op, most):
    """The fullest call of each of the op's kernels, forward and backward, in its small cases."""
    calls, launch = {}, backend.launch

    def record(kernel, inputs, outputs, options):
        described = {name: (tuple(x.shape), backend.dtype(x)) for name, x in inputs.items()}
        call = RawCall(kernel, described, list(outputs), dict(options))
        key = kernel, "upstream" in inputs
        if key not in calls or len(inputs) > len(calls[key].inputs):
            calls[key] = call
        return launch(kernel, inputs, outputs, options)

    def run(trial):
        trials.need(trial.first.size > 4)
        return trial.step()(*trial.arguments())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "launch", record)
        patch.setattr(backend, "replay_key", lambda arguments: None)
        list(itertools.islice(trials.suited(op, run), min(most, ENOUGH_CASES)))
    assert calls
    return calls.values()


def is_bound(call, name):
    """Whether another input, or the signature, fixes a size of this input."""
    specs = loader.signatures[call.kernel].inputs
    others = {dim.name for other in call.inputs if other != name for dim in specs[other].dims}
    return not specs[name].dims or any(dim.name in others for dim in specs[name].dims)


@trials.each_op
@trials.each_binding
def test_wrong_shapes_and_types_raise(op, interface, pytestconfig):
    for call in calls_of(op, pytestconfig.option.cases):
        assert call.error(interface) is None, call
        signature = loader.signatures[call.kernel]
        wrong = [call.changed(options={**call.options, "axis": axis}) for axis in (-2, 9)]
        wrong *= any(sum(dim.group for dim in x.dims) > 1 for x in signature.inputs.values())
        for name, (shape, _) in call.inputs.items():
            # Labels may have any real type.
            any_type = signature.inputs[name].type == "L"
            wrong.append(call.with_input(name, dtype="complex64" if any_type else "int16"))
            if is_bound(call, name):
                wrong.append(call.with_input(name, [size + 16 for size in shape] or [977]))
        for name in signature.inputs.keys() - call.inputs.keys():
            wrong.append(call.changed(inputs={**call.inputs, name: ((3, 977), "float32")}))
        for each in wrong:
            assert each.error(interface), f"{each} ran."


@pytest.mark.backend("torch")  # What a launcher does with a planned call is the same everywhere.
@trials.each_op
def test_odd_calls_raise_or_stay_in_bounds(op, pytestconfig):
    for call in calls_of(op, pytestconfig.option.cases):
        signature = loader.signatures[call.kernel]
        odd = [call.changed(outputs=[name]) for name in signature.outputs]
        odd.append(call.changed(outputs=list(signature.outputs)))
        for name in call.inputs:
            odd.append(call.changed(inputs={n: x for n, x in call.inputs.items() if n != name}))
        for name, integer in signature.integer_options.items():
            for value in (-1, 0, 2**31, 2**40) if integer else (-1.0, np.inf, np.nan):
                odd.append(call.changed(options={**call.options, name: value}))
        for emptied in {size for shape, _ in call.inputs.values() for size in shape}:
            inputs = {
                name: ([0 if size == emptied else size for size in shape], dtype)
                for name, (shape, dtype) in call.inputs.items()
            }
            odd.append(call.changed(inputs=inputs))
        for each in odd:
            each.error("eager")
        assert call.error("eager") is None


@pytest.mark.backend("torch")
def test_head_rows_refuses_what_it_cannot_serve():
    call = next(c for c in calls_of("linear_cross_entropy", 1) if c.kernel == "head_rows")
    for classes in (0, 2**20):
        wrong = call.changed(options={**call.options, "classes": classes})
        assert "`classes` must fit" in wrong.error("eager")
    for output in ("total", "count", "expectation"):
        assert "This kernel has no" in call.changed(outputs=[output]).error("eager")


@pytest.mark.backend("torch")
def test_center_pool_refuses_unaligned_winners():
    call = next(c for c in calls_of("center_pool", 1) if c.kernel == "center_pool_gradient")

    def unaligned(shape, dtype):
        x = harness.tensor(np.zeros(shape, harness.TYPES.get(dtype, dtype)))
        return x.new_zeros(x.numel() + 1)[1:].view(shape)

    inputs = {name: unaligned(*described) for name, described in call.inputs.items()}
    with pytest.raises(Exception, match="must start at a multiple of 4 bytes"):
        backend.launch(call.kernel, inputs, call.outputs, call.options)
