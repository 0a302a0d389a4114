"""Every kernel regime off its alignment and with bad labels. No oracle runs, so that
`python -m tests.sanitize` can afford these tests."""

import numpy as np
import pytest

from tests import harness, test_suite, trials


@pytest.mark.gpu
@pytest.mark.backend("torch")
@trials.each_op
def test_alignment_changes_only_rounding(op, pytestconfig):
    def check(trial):
        arguments = trial.arguments()
        with harness.expect_launches():
            aligned, unaligned = (
                trial.named(*trial.step(interface)(*arguments))
                for interface in ("eager", "unaligned")
            )
        for name, x in aligned.items():
            if x.tobytes() != unaligned[name].tobytes():
                wide, error = x.astype(np.float32), trial.case.absolute_error
                test_suite.assert_close(unaligned[name], wide, x.dtype.name, name, True, error)

    trials.check_cases(op, check, pytestconfig, "regimes at two alignments")


def spoiled(labels):
    """Every other label leads far out of any tensor, or just out of it."""
    if labels.dtype.kind in "iu":
        limits = np.iinfo("int32" if labels.dtype.itemsize > 4 else labels.dtype)
        bad = [limits.max, limits.min, min(int(labels.max()) + 1, limits.max)]
    else:
        bad = [np.nan, 60_000, -np.inf, labels.max() + 1, -2.5, np.inf]
    result = labels.copy()
    places = result.reshape(-1)[::2]
    places[:] = np.array(bad).astype(labels.dtype)[np.arange(len(places)) % len(bad)]
    return result


def with_bad_labels(trial):
    """Suits a case only if the check on the host finds fault with the new labels."""
    trials.need("labels" in trial.arrays)
    # An ignored row holds NaN, and may now get a label that happens to be valid.
    scores = np.where(np.isnan(trial.first), trial.first.dtype.type(0), trial.first)
    trial = trial.changed(labels=spoiled(trial.arrays["labels"]), **{trial.first_name: scores})
    try:
        trial.case.call(**{**trial.tensors(), "labels": trial.arrays["labels"]})
    except ValueError:
        return trial
    raise trials.Unsuitable


@pytest.mark.gpu
@trials.each_op
def test_bad_labels_spoil_the_loss_and_spare_the_weights(op, pytestconfig):
    def check(trial):
        trial = with_bad_labels(trial)
        # Eager TensorFlow keeps int32 on the host, where a bad label raises.
        interface = "graph" if harness.BACKEND == "tensorflow" else harness.INTERFACES[0]
        with harness.expect_launches():
            found = trial.named(*trial.step(interface)(*trial.arguments(interface)))
        assert np.isnan(found.pop("value")).any(), "The loss hides the bad labels."
        for name, gradient in found.items():
            assert np.isfinite(gradient).all(), f"The gradient of {name} is spoiled."

    if not any(trials.suited(op, with_bad_labels, tries=4)):
        pytest.skip("No label is bad for this op.")
    trials.check_cases(op, check, pytestconfig, "cases with bad labels")
