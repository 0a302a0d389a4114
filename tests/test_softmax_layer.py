"""The ways in which a mask reaches the softmax layer, and its precision on long rows."""

import keras
import numpy as np
import pytest

from kerasops.layers import Softmax
from kerasops.losses import SoftmaxCrossEntropy
from tests import harness
from tests.cases.softmax import oracle
from tests.harness import tensor, to_numpy

SCORES, MASK = np.float32([[1, 1, 9]]), np.array([[True, True, False]])


def test_every_kind_of_call_takes_a_mask():
    layer, x, mask = Softmax(), tensor(SCORES), tensor(MASK)
    inputs = [keras.Input((3,)), keras.Input((3,), dtype="bool")]
    model = keras.Model(inputs, layer(inputs[0], mask=inputs[1]))
    for y in [
        layer(x, mask),
        layer(x, mask=mask, training=True),
        layer.call(x, mask=mask),
        layer.stateless_call([], [], x, mask=mask)[0],
        model([x, mask]),
    ]:
        assert to_numpy(y).tolist() == [[0.5, 0.5, 0]]
    with pytest.raises(TypeError, match=r"Received: \['masks'\]"):
        layer.call(x, masks=mask)


def test_mask_of_the_call_does_not_reach_the_loss():
    y = Softmax()(tensor(SCORES), mask=tensor(MASK))
    for loss in (keras.losses.SparseCategoricalCrossentropy(), SoftmaxCrossEntropy()):
        assert float(loss(np.array([0]), y)) == pytest.approx(np.log(2), rel=1e-5)


def test_sequence_mask_is_not_taken_for_a_mask_of_classes():
    model = keras.Sequential([keras.Input((2, 2)), keras.layers.Masking(), Softmax()])
    assert to_numpy(model(np.float32([[[1, 1], [0, 0]]]))).tolist() == [[[0.5, 0.5]] * 2]


def test_float16_gradient_keeps_its_digits_where_the_output_is_subnormal():
    x, slopes = np.random.default_rng(0).standard_normal((2, 2, 600_001)).astype("float16")
    layer, upstream = Softmax(dtype="float16"), 4096 * slopes
    with harness.expect_launches():
        _, found = harness.differentiate(lambda x: layer(x), {"x": x}, ["x"], upstream)
    expected = oracle(x.astype("float64"))[1](upstream.astype("float64"))["x"]
    np.testing.assert_allclose(found["x"], expected, rtol=2**-10, atol=2**-23)
