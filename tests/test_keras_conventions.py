"""What Keras lets users do with any layer, loss or metric."""

import keras
import numpy as np
import pytest

import kerasops
from tests import harness

pytestmark = pytest.mark.touches_keras


@pytest.mark.parametrize(
    ("base", "options"),
    [(kerasops.layers.Softmax, {}), (kerasops.layers.CornerPooling2D, {"direction": "top"})],
)
def test_subclass_of_a_layer_is_built(base, options):
    class Scaled(base):
        def build(self, input_shape):
            self.scale = self.add_weight((), keras.initializers.Constant(3))

        def call(self, inputs):
            return super().call(inputs) * self.scale

    assert base(**options).built
    assert harness.to_numpy(Scaled(**options)(np.ones((1, 1, 1, 1)))).item() == 3


def test_subclass_of_a_loss_cannot_have_a_call_that_never_runs():
    with pytest.raises(TypeError, match=r"`Doubled.call` would never run.*Override `__call__`"):

        class Doubled(kerasops.losses.HalfSquaredError):
            def call(self, y_true, y_pred):
                return 2 * super().call(y_true, y_pred)


def test_loss_on_keras_tensors_names_the_function():
    x = keras.Input((4,))
    with pytest.raises(TypeError, match=r"Received: a KerasTensor.*kerasops\.ops"):
        kerasops.losses.HalfSquaredError()(x, x)


@pytest.mark.parametrize(
    ("metric", "expected"),
    [(kerasops.metrics.Perplexity, 2), (kerasops.metrics.PairwiseAccuracy, 0.5)],
)
def test_16_bit_metric_counts_every_sample(metric, expected):
    metric = metric(dtype="mixed_bfloat16")
    metric.update_state(np.ones(257), np.zeros((257, 2), "float32"))
    assert harness.to_numpy(metric.count.value) == 257
    assert float(metric.result()) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("metric", "best"), [(kerasops.metrics.Perplexity, 1), (kerasops.metrics.PairwiseAccuracy, 2)]
)
def test_callbacks_know_which_way_is_better(metric, best):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
    model.compile(loss=kerasops.losses.MultiMargin(), metrics=[metric(name="score")])
    model.test_on_batch(np.zeros((2, 2)), np.ones(2))
    stopping = keras.callbacks.EarlyStopping("score")
    stopping.set_model(model)
    for epoch in (1, 2):
        stopping.on_epoch_end(epoch, {"score": epoch})
    assert stopping.best == best


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("interface", ["eager", "xla"])
def test_vectorized_map_has_a_gradient(interface):
    """`TimeDistributed` uses it for sequences of unknown length."""

    def mapped(x):
        return keras.ops.vectorized_map(kerasops.ops.softmax, x)

    x, upstream = np.zeros((3, 2), "float32"), np.float32([[4, 0]] * 3)
    with kerasops.kernel_mode("require"):
        _, found = harness.differentiate(mapped, {"x": x}, ["x"], upstream, interface)
    assert found["x"].tolist() == [[1, -1]] * 3


@pytest.mark.backend("torch", "tensorflow")  # JAX has float64 only if it is switched on.
@pytest.mark.parametrize("kind", [kerasops.metrics.PairwiseAccuracy, kerasops.metrics.Perplexity])
def test_float64_metrics_count_past_float32(kind):
    metric = kind(dtype="float64")
    metric.count.assign(2.0**24)
    metric.update_state([1], np.float32([[3, 0]]))
    assert harness.to_numpy(metric.count.value) == 2**24 + 1
    assert harness.to_numpy(metric.result()).dtype == np.float64
