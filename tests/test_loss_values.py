"""Worked values, unusual input and errors of the hinge, squared-error and heatmap losses."""

import keras
import numpy as np
import pytest

import kerasops
from kerasops import losses
from kerasops.backends import internals
from tests import harness, test_suite
from tests.cases import cross_entropy, multi_margin
from tests.harness import tensor, to_numpy

NAN, INF = np.nan, np.inf
# TensorFlow rewrites the comparisons in a graph.
GRAPH = "graph" if harness.BACKEND == "tensorflow" else harness.INTERFACES[0]


def floats(values):
    return np.array(values, np.float32)


def value_and_gradient(loss, labels, predictions, interface=harness.INTERFACES[0]):
    arrays = {"x": floats(predictions), "y": np.asarray(labels)}
    upstream = np.ones(() if loss.reduction else np.shape(labels)[:1], np.float32)
    with harness.expect_launches():
        value, found = harness.differentiate(
            lambda x, y: loss(y, x), arrays, ["x"], upstream, interface
        )
    return value, found["x"]


@pytest.mark.parametrize(
    ("loss", "labels", "predictions", "value", "gradient"),
    [
        (losses.MultiMargin(p=2), 3, [0.1, 0.2, 0.4, 0.8], 0.1525, [0.15, 0.2, 0.3, -0.65]),
        # Exactly at the hinge, only the ranking loss has a gradient.
        (losses.MultiMargin(), [0], [[1, 0]], 0, [[0, 0]]),
        (losses.MarginRanking(), [1], [[1, 0]], 0, [[-1, 1]]),
        (losses.MultiLabelMargin(), [[0, 1, 0]], [[0, 1, 0]], 0, [[0, 0, 0]]),
        (losses.PairwiseHinge(), [[1, 0]], [[1, 0]], 0, [[0, 0]]),
        # A score of -inf rules an item out.
        (losses.MultiMargin(), [0], [[0, 0, -INF]], 1 / 3, [[-1 / 3, 1 / 3, 0]]),
        (losses.MultiLabelMargin(), [[1, 0, 0]], [[0, 0, -INF]], 1 / 3, [[-1 / 3, 1 / 3, 0]]),
        (losses.PairwiseHinge(), [[1, 0, 0]], [[0, 0, -INF]], 1 / 3, [[-1 / 3, 1 / 3, 0]]),
        (losses.GaussianFocal(), [1, 0, 1, 0], [-200, 200, INF, -INF], 200, [-0.5, 0.5, 0, 0]),
        # Large scores must not cancel.
        (losses.MultiLabelMargin(), [[1, 0]], [[4e6, 4e6 - 0.5]], 0.25, [[-0.5, 0.5]]),
        # These two grades are one number in float32.
        (losses.PairwiseHinge(), np.int32([[2**24, 2**24 + 1]]), [[0, 0]], 0.5, [[0.5, -0.5]]),
        (losses.PairwiseHinge(), floats([[-0.0, 1]]), [[0, 0]], 0.5, [[0.5, -0.5]]),
        # A `Dense(1)` leaves a spare axis.
        (losses.MultiLabelMargin(), [[0, 1]], [[[0], [0]]], 0.5, [[[0.5], [-0.5]]]),
        (losses.PairwiseHinge(), [[[0], [1]]], [[[0], [0]]], 0.5, [[[0.5], [-0.5]]]),
        (losses.PairwiseHinge(), [[0, 1]], [[[0], [0]]], 0.5, [[[0.5], [-0.5]]]),
    ],
)
def test_worked_values(loss, labels, predictions, value, gradient):
    found, found_gradient = value_and_gradient(loss, labels, predictions)
    np.testing.assert_allclose(found, value, rtol=1e-6)
    np.testing.assert_allclose(found_gradient, gradient, rtol=1e-6)


def test_ranking_does_not_broadcast_columns():
    found = kerasops.ops.margin_ranking([1, -1], [[2.0], [0.0]], [[0.0], [2.0]])
    assert to_numpy(found).tolist() == [0, 0]


def test_rank_1_squared_errors_are_samples():
    assert float(losses.HalfSquaredError()([0.0, 0.0], [1.0, 3.0], [1.0, 0.0])) == 0.25


@pytest.mark.parametrize("grades", [[2**60 - 1, 2**60, -1], [0.1, 0.1 + 1e-12, -1e-300]])
def test_64_bit_grades_stay_apart(grades):
    forms = [grades] if harness.BACKEND == "jax" else [grades, tensor(grades)]
    for labels in forms:
        assert to_numpy(kerasops.ops.pairwise_hinge(labels, [0.0, 0.0, 0.0])).tolist() == [0, 1, 0]


def test_focal_loss_takes_the_logits_behind_a_sigmoid():
    logits, loss = tensor(floats([[-3, 1]])), losses.GaussianFocal()
    assert float(loss([[1, 0]], keras.activations.sigmoid(logits))) == float(loss([[1, 0]], logits))


def test_focal_loss_refuses_a_softmax():
    logits = tensor(floats([[-3, 1]]))
    outputs = [kerasops.ops.softmax(logits, mask=tensor([[True, True]]))]
    outputs += [] if harness.ON_KERNELS else [keras.activations.softmax(logits)]  # On the host.
    for output in outputs:
        with pytest.raises(ValueError, match="drop the softmax"):
            losses.GaussianFocal()([[1, 0]], output)


def test_labels_with_a_mask_in_a_dict_get_a_remedy():
    with pytest.raises(TypeError, match=r"\['labels', 'mask'\].*-1"):
        losses.PairwiseHinge()({"labels": [[1, 0]], "mask": [[True, True]]}, [[0.0, 0.0]])


@pytest.mark.parametrize(
    ("pair", "credit"), [([INF, INF], 0.5), ([INF, 0], 1), ([NAN, 0], NAN), ([0, NAN], NAN)]
)
def test_pairwise_accuracy_of_scores_that_are_not_finite(pair, credit):
    np.testing.assert_equal(float(kerasops.metrics.PairwiseAccuracy()([1], floats([pair]))), credit)


# Each loss with labels for these scores, with a bad one in the second row, and with its error.
SCORES = [[0.5, 0.25], [1.0, 3.0]]
LABELLED = [
    (losses.MultiMargin, [1, 0], [1, 2], r"2 at position \(1\).*ignore_class=2"),
    (losses.MarginRanking, [-1, 1], [-1, 0], r"0 at position \(1\).*2 \* labels - 1"),
    (losses.MultiLabelMargin, [[0, 1], [1, 0]], [[0, 1], [1, -1]], r"-1.* \(1, 1\).*multi_hot"),
    (losses.PairwiseHinge, [[0, 1], [1, 0]], [[0, 1], [NAN, 0]], r"(?i)nan.* \(1, 0\).*with -1"),
    (losses.GaussianFocal, [[0, 1], [1, 0]], [[0, 1], [1.5, 2]], r"1.5.* \(1, 0\).*maximum"),
]
each_labelled = pytest.mark.parametrize(
    ("make", "good", "bad", "message"), LABELLED, ids=[row[0].__name__ for row in LABELLED]
)


@pytest.mark.backend("torch", "tensorflow")  # The check is NumPy's, and eager JAX is slow.
@each_labelled
def test_bad_label_on_the_host_raises_unless_its_row_is_excluded(make, good, bad, message):
    with pytest.raises(ValueError, match=message):
        make()(bad, SCORES)
    loss = make(reduction="sum")
    assert float(loss(bad, SCORES, [1.0, 0.0])) == float(loss(good, SCORES, [1.0, 0.0])) > 0


@each_labelled
def test_bad_label_in_a_trace_spoils_only_its_row(make, good, bad, message):
    interface = "eager" if harness.BACKEND == "torch" and harness.ON_KERNELS else harness.TRACED[-1]
    value, gradient = value_and_gradient(make(reduction="sum"), floats(bad), SCORES, interface)
    _, expected = value_and_gradient(make(reduction="sum"), floats(good), SCORES)
    assert np.isnan(value)
    np.testing.assert_allclose(gradient, [expected[0], [0, 0]], rtol=1e-6)


@pytest.mark.backend("tensorflow", "jax")
@each_labelled
def test_check_labels_raises_in_a_trace(make, good, bad, message):
    loss, arrays = make(), {"x": floats(SCORES), "y": np.array(bad)}
    with kerasops.check_labels(), pytest.raises(Exception, match=message):
        harness.evaluate(lambda x, y: loss(y, x), arrays, harness.TRACED[0])


@each_labelled
def test_nan_score_shows(make, good, bad, message):
    for place in range(2):
        scores = floats(SCORES)
        scores[0, place] = NAN
        arrays = {"x": scores, "y": np.array(good)}
        assert np.isnan(harness.evaluate(lambda x, y: make()(y, x), arrays, GRAPH))


@each_labelled
def test_every_form_of_labels_gives_the_same_loss(make, good, bad, message):
    array, loss = np.array(good), make()
    forms = [array[..., None], array.astype("float16"), tensor(array.astype("int8"))]
    forms += [array.astype(bool), tensor(array.astype("uint8"))] if array.min() == 0 else []
    assert {float(loss(labels, SCORES)) for labels in forms} == {float(loss(good, SCORES))}


@pytest.mark.backend("torch", "tensorflow")
@each_labelled
def test_float64_stays_float64(make, good, bad, message):
    scores = np.array(SCORES)
    first, second = (to_numpy(make()(good, tensor(x))) for x in (scores, scores * (1 + 1e-11)))
    assert first.dtype == np.float64
    assert 0 < abs(first - second) < 1e-9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.MultiMargin(p=3), "1 .* or 2 .*p=3"),
        (lambda: losses.MarginRanking(margin=NAN), "margin=nan"),
        (lambda: losses.PairwiseHinge(margin="1"), "margin='1'"),
        (lambda: losses.GaussianFocal(alpha=-1), r"\[0, inf\].*alpha=-1"),
        (lambda: losses.HalfSquaredError(axis=1.5), "axis=1.5"),
        (lambda: losses.HalfSquaredError(axis=(1, -1))(SCORES, SCORES), "each axis once"),
        (lambda: losses.HalfSquaredError(axis=2)(SCORES, SCORES), r"no axis 2.*\(2, 2\)"),
        (lambda: losses.HalfSquaredError()([1.0, 2.0], SCORES), r"\(2, 2\).*shape \(2,\)"),
        (lambda: losses.MultiMargin()([[0, 1], [1, 0]], SCORES), r"class ids of shape \(2,\)"),
        (lambda: losses.MarginRanking()([1], [[1.0, 2.0, 3.0]]), r"\(1, 3\).*Concatenate"),
        (lambda: losses.MarginRanking()([1, 1], [tensor(floats([1, 2]))] * 2), "2 tensors"),
        (lambda: kerasops.ops.margin_ranking([1, 1], [1.0, 2.0], [1.0]), r"`x2`.*\(1,\)"),
        (lambda: losses.MultiLabelMargin()([0, 1], SCORES), r"\(2, 2\).*shape \(2,\)"),
        (lambda: losses.PairwiseHinge()([0, 1, 2], np.ones((3, 1))), r"no pairs.*\(3, 1\)"),
        (lambda: losses.PairwiseHinge()(*[np.ones((3, 1))] * 2), r"no pairs.*\(3, 1\)"),
        (lambda: losses.MultiLabelMargin()(*[np.ones((3, 1))] * 2), r"no pairs.*\(3, 1\)"),
        (lambda: losses.GaussianFocal()([[1.0, 0.0]], SCORES), r"`heatmaps`.*\(1, 2\)"),
        (lambda: kerasops.metrics.PairwiseAccuracy()([1, 0], SCORES), r"2 \* labels - 1"),
    ],
)
def test_errors_name_the_value(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_pairwise_accuracy_weighs_masks_and_accumulates():
    metric = kerasops.metrics.PairwiseAccuracy()
    assert float(metric.result()) == 0
    scores = tensor(floats([[2, 1], [2, 1], [1, 1], [NAN, 0]]))
    internals.set_keras_mask(scores, tensor([True, True, True, False]))
    metric.update_state([1, -1, 1, 1], scores, [3.0, 1.0, 2.0, 5.0])
    assert float(metric.result()) == pytest.approx((3 + 0 + 1) / 6)
    metric.update_state([-1, -1], [[0.0, 1.0], [0.0, 1.0]])
    assert float(metric.result()) == 6 / 8
    metric.reset_state()
    metric.update_state([1], [[0.0, 1.0]])
    assert float(metric.result()) == 0


@pytest.mark.parametrize(
    "case",
    [
        multi_margin.case((200_000, 3), axis=0, class_weight=True),
        cross_entropy.case((200_000, 3), axis=0, label_smoothing=0.1),
    ],
    ids=["multi_margin", "cross_entropy"],
)
def test_a_long_class_axis_that_is_not_the_last_keeps_its_digits(case):
    test_suite.test_value_and_gradients(case, harness.INTERFACES[0])


def test_focal_gradient_at_the_largest_logit():
    arrays = {"x": np.array([3.4e38, -3.4e38], np.float32)}
    _, found = harness.differentiate(
        lambda x: kerasops.ops.gaussian_focal([0.0, 1.0], x), arrays, ["x"], np.ones(2, np.float32)
    )
    assert found["x"].tolist() == [1, -1]
