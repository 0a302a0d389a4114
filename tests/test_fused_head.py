"""`FusedHead` against the same model unfused, with Keras's own loss and metrics."""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers

from kerasops.losses import SoftmaxCrossEntropy
from kerasops.metrics import Perplexity
from kerasops.models import FusedHead
from tests import harness

CLASSES = 13
# 0 is padding. Each sequence has another length.
TOKENS = np.random.default_rng(0).integers(1, CLASSES, (8, 7)) * (
    np.arange(7) <= np.arange(8)[:, None]
)
TOKENS = TOKENS.astype("int32")
TARGETS = TOKENS * 3 % CLASSES
PADDED = np.where(TOKENS == 0, -100, TARGETS)
WEIGHTS = np.linspace(0, 2, TOKENS.size, dtype="float32").reshape(TOKENS.shape)
TOLERANCE = 3e-3 if harness.ON_KERNELS else 1e-4  # A GPU may round float32 operands to 10 bits.


def stock_loss(**options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def language_model(tied=False, mask_zero=False, last=None, **head_options):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((None,), dtype="int32")
    kind = layers.ReversibleEmbedding if tied else layers.Embedding
    options = {"embeddings_initializer": "he_normal", **(head_options if tied else {})}
    embedding = kind(CLASSES, 8, mask_zero=mask_zero, **options)
    hidden = layers.Dense(8, "tanh", kernel_regularizer="l2")(embedding(tokens))
    if tied:
        return keras.Model(tokens, embedding(hidden, reverse=True))
    logits = layers.Dense(CLASSES, **head_options)(hidden)
    return keras.Model(tokens, last(logits) if last else logits)


def curve(model, loss, targets=TARGETS, steps=3, jit_compile="auto", **options):
    model.compile(keras.optimizers.SGD(0.5), loss, jit_compile=jit_compile)
    losses = []
    for _ in range(steps):
        losses.append(model.train_on_batch(TOKENS, targets, **options))
        model.reset_metrics()
    return losses


def assert_trains_alike(make, loss=None, tolerance=TOLERANCE, chunk_size=16, **options):
    stock, split = make(), make()
    expected = curve(stock, loss or stock_loss(), **options)
    fused = FusedHead.from_model(split, chunk_size=chunk_size)
    with harness.expect_launches():
        found = curve(fused, loss or SoftmaxCrossEntropy(), **options)
    np.testing.assert_allclose(found, expected, rtol=tolerance)
    assert expected[-1] < expected[0]
    for ours, theirs in zip(split.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=10 * tolerance)
    return fused


@contextlib.contextmanager
def policy(name):
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


@pytest.mark.touches_keras
def test_200_steps_with_masks_and_weights():
    assert_trains_alike(lambda: language_model(mask_zero=True), steps=200, sample_weight=WEIGHTS)


@pytest.mark.parametrize("tie_weights", [True, False])
def test_reversible_embedding(tie_weights):
    assert_trains_alike(
        lambda: language_model(tied=True, tie_weights=tie_weights, logit_soft_cap=2.0),
        stock_loss(ignore_class=-100),
        targets=PADDED,
        jit_compile=tie_weights if harness.BACKEND == "tensorflow" else "auto",
    )


@pytest.mark.parametrize("name", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision(name):
    def make():
        with policy(name):
            return language_model(last=layers.Activation("linear", dtype="float32"))

    fused = assert_trains_alike(make, tolerance=1e-2, chunk_size=None)
    scaled = isinstance(fused.optimizer, keras.optimizers.LossScaleOptimizer)
    assert scaled == (name == "mixed_float16")
    assert fused(TOKENS).dtype == harness.tensor(WEIGHTS).dtype


def test_lora_on_the_head():
    def make():
        model = language_model()
        model.layers[-1].enable_lora(2, a_initializer=keras.initializers.HeUniform(seed=0))
        return model

    assert np.any(assert_trains_alike(make).head.lora_kernel_b.numpy())


@pytest.mark.touches_keras
def test_a_softmax_is_skipped_for_the_loss_and_kept_for_predict():
    model = language_model(activation="softmax")
    fused = FusedHead.from_model(model)
    fused.compile(loss="sparse_categorical_crossentropy")
    probabilities = fused.predict(TOKENS, verbose=0)
    np.testing.assert_allclose(probabilities.sum(-1), 1, rtol=1e-5)
    picked = np.take_along_axis(probabilities, TARGETS[..., None], -1)
    expected = -np.log(picked).mean() + float(harness.to_numpy(model.losses[0]))
    assert fused.evaluate(TOKENS, TARGETS, verbose=0) == pytest.approx(expected, TOLERANCE)


def tied_model(**options):
    """Not built, and with a plain `Embedding` as its head."""
    keras.utils.set_random_seed(0)
    embedding = layers.Embedding(CLASSES, 8, "he_normal")
    model = FusedHead(keras.Sequential([embedding, layers.Dense(8)]), embedding, **options)
    model.compile(
        "adam",
        SoftmaxCrossEntropy(label_smoothing=0.2, ignore_class=-100),
        metrics=["accuracy", "perplexity", keras.metrics.SparseTopKCategoricalAccuracy(3, "top")],
        weighted_metrics=["accuracy"],
    )
    return model


def expected_metrics(logits, labels, weights):
    real = (labels != -100) & (weights != 0)
    logits, labels = logits[real].astype(np.float64), labels[real]
    own = logits[np.arange(len(labels)), labels]
    return {
        "accuracy": np.mean(logits.argmax(-1) == labels),
        "perplexity": np.exp(np.mean(np.log(np.exp(logits).sum(-1)) - own)),
        "top": np.mean((logits > own[:, None]).sum(-1) < 3),
        "weighted_accuracy": np.average(logits.argmax(-1) == labels, weights=weights[real]),
    }


@pytest.mark.touches_keras
def test_metrics_count_real_tokens_whatever_the_batch_size():
    model = tied_model()
    logits = model(TOKENS)
    labels = np.where(TOKENS % 2, harness.to_numpy(logits).argmax(-1), PADDED)
    options = {"sample_weight": WEIGHTS, "verbose": 0, "return_dict": True}
    with harness.expect_launches():
        found = [model.evaluate(TOKENS, labels, size, **options) for size in (1, 8)]
    model.reset_metrics()
    found.append(model.compute_metrics(TOKENS, labels, logits, WEIGHTS))  # As a custom step would.
    expected = expected_metrics(harness.to_numpy(logits), labels, WEIGHTS)
    assert 0 < expected["accuracy"] < 1
    for logs in found:
        assert {name: float(logs[name]) for name in expected} == pytest.approx(expected, TOLERANCE)


@pytest.mark.parametrize("classes", [CLASSES, *([4099, 50257] if harness.ON_KERNELS else [])])
def test_ties_count_as_in_keras(classes):
    logits = np.zeros(classes, "float32")
    logits[[3, classes // 2]], logits[-1] = 2, 1
    head = layers.Dense(classes, dtype="mixed_bfloat16")
    model = FusedHead(keras.Sequential([keras.Input((1,)), layers.Identity()]), head)
    head.set_weights([np.zeros((1, classes)), logits])
    tops = [keras.metrics.SparseTopKCategoricalAccuracy(k, f"top{k}") for k in (1, 3, 4)]
    model.compile(loss=SoftmaxCrossEntropy(), metrics=["accuracy", *tops, "perplexity"])
    labels = np.array([3, classes // 2, classes - 1, 0])
    perplexity = np.exp(logits).sum() / np.exp(logits[labels].mean())
    for step in (model.test_on_batch, model.train_on_batch):
        model.reset_metrics()
        assert step(np.ones((4, 1)), labels)[1:] == pytest.approx(
            [0.25, 0.5, 0.75, 1, perplexity], 1e-4
        )


def test_perplexity_outside_a_fused_head():
    logits = np.random.default_rng(0).standard_normal((*TOKENS.shape, CLASSES), "float32")
    probabilities = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    expected = expected_metrics(logits, PADDED, np.ones(TOKENS.shape))["perplexity"]
    for output, from_logits in [(logits, None), (probabilities, False)]:
        metric = Perplexity.from_config(Perplexity(-100, from_logits).get_config())
        metric.update_state(PADDED[:4], output[:4])
        assert float(metric(PADDED[4:], output[4:])) == pytest.approx(expected, 1e-5)
    with (
        contextlib.nullcontext()
        if harness.ON_KERNELS
        else pytest.raises(ValueError, match="looks like")
    ):
        assert np.isnan(float(Perplexity()(TARGETS, probabilities)))


@pytest.mark.touches_keras
def test_perplexity_of_an_unfused_model_with_a_mask_and_a_softmax():
    model = language_model(mask_zero=True, activation="softmax")
    model.compile(keras.optimizers.SGD(0.0), SoftmaxCrossEntropy(), metrics=[Perplexity()])
    logits = np.log(harness.to_numpy(model(TOKENS)))
    expected = expected_metrics(logits, PADDED, np.ones(TOKENS.shape))["perplexity"]
    assert model.test_on_batch(TOKENS, TARGETS)[1] == pytest.approx(expected, TOLERANCE)
    with (
        pytest.raises(ValueError, match="FusedHead")
        if harness.BACKEND == "jax"
        else contextlib.nullcontext()
    ):
        assert model.train_on_batch(TOKENS, TARGETS)[1] == pytest.approx(expected, TOLERANCE)


def test_metrics_of_probabilities_that_carry_no_logits():
    model = compiled(model=language_model(activation="softmax"), metrics=["perplexity"])
    probabilities = np.random.default_rng(0).dirichlet(np.ones(CLASSES), TOKENS.shape).astype("f")
    found = model.compute_metrics(TOKENS, TARGETS, harness.tensor(probabilities))["perplexity"]
    expected = expected_metrics(np.log(probabilities), TARGETS, np.ones(TOKENS.shape))
    assert float(found) == pytest.approx(expected["perplexity"], 1e-5)


@pytest.mark.touches_keras
def test_callbacks_and_saving(tmp_path):
    model, path = tied_model(chunk_size=64), tmp_path / "best.keras"
    best = keras.callbacks.ModelCheckpoint(path, "val_perplexity", save_best_only=True)
    data = {"x": TOKENS, "y": PADDED, "verbose": 0, "shuffle": False}
    history = model.fit(
        **data, epochs=2, validation_data=(TOKENS, PADDED), callbacks=[best]
    ).history
    assert history["val_perplexity"][1] < history["val_perplexity"][0]

    loaded = keras.saving.load_model(path)
    assert loaded.head is loaded.backbone.layers[0] and loaded.chunk_size == 64
    # The second epoch depends on the optimizer's state.
    expected, found = (each.fit(**data, epochs=2).history for each in (model, loaded))
    assert list(found) == list(expected)
    np.testing.assert_allclose(list(found.values()), list(expected.values()), rtol=1e-5)


def test_a_split_model_saves(tmp_path):
    model = keras.Sequential(
        [keras.Input((7,)), layers.Dense(4), layers.Dense(3), layers.Softmax()]
    )
    FusedHead.from_model(model).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        harness.to_numpy(loaded(WEIGHTS)), harness.to_numpy(model(WEIGHTS))
    )


@pytest.mark.touches_keras
def test_weights_load_after_build(tmp_path):
    saved, fresh = tied_model(), tied_model()
    saved.build((None, 7))
    saved.set_weights([weights + 1 for weights in saved.get_weights()])
    saved.save_weights(tmp_path / "model.weights.h5")
    fresh.build((None, 7))
    fresh.load_weights(tmp_path / "model.weights.h5")
    assert len(fresh.weights) == 3
    np.testing.assert_equal(fresh.get_weights(), saved.get_weights())


def test_a_dict_output_and_a_mask_argument():
    states = keras.Input((7, 1))
    pooled = layers.GlobalAveragePooling1D()(states)
    model = keras.Model(states, {"logits": layers.Dense(CLASSES)(pooled)})
    fused = compiled({"logits": SoftmaxCrossEntropy()}, model)
    x, labels = WEIGHTS[..., None], {"logits": TARGETS[:, 0]}
    expected = float(harness.to_numpy(stock_loss()(labels["logits"], model(x)["logits"])))
    assert fused.evaluate(x, labels, verbose=0) == pytest.approx(expected, TOLERANCE)
    mask = harness.tensor(TOKENS != 0)
    ours, theirs = (harness.to_numpy(each(x, mask=mask)["logits"]) for each in (fused, model))
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.touches_keras
@pytest.mark.backend("torch")
def test_keras_makes_no_logits_to_learn_their_shape():
    class NeedsValues(layers.Layer):
        def call(self, x):
            return x if x.max() < 100 else x / 2

    head, rows = layers.Dense(CLASSES), []
    head.register_forward_hook(lambda _, inputs, logits: rows.append(logits.numel() // CLASSES))
    model = FusedHead(keras.Sequential([layers.Embedding(CLASSES, 8), NeedsValues()]), head)
    model.compile("sgd", SoftmaxCrossEntropy())
    model.fit(TOKENS, TARGETS, verbose=0)
    assert set(rows) == {1}


def test_compiling_again_drops_the_metrics():
    model = tied_model()
    model.compile(loss=SoftmaxCrossEntropy())
    assert [metric.name for metric in model.metrics] == ["loss"]


@pytest.mark.backend("tensorflow")
def test_export(tmp_path):
    model = language_model(tied=True)
    FusedHead.from_model(model).export(str(tmp_path), verbose=False)
    loaded = harness.tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(TOKENS[:3, :5]), model(TOKENS[:3, :5]), atol=TOLERANCE)


class Doubled(layers.Dense):
    def call(self, inputs):
        return 2 * super().call(inputs)


class OwnLoss(keras.Sequential):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


def ending_in(layer, kind=keras.Sequential):
    return kind([keras.Input((3, 2)), layer])


def compiled(loss=None, model=None, **options):
    fused = FusedHead.from_model(model or language_model())
    fused.compile("sgd", loss or SoftmaxCrossEntropy(), **options)
    return fused


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: compiled("mse"), "can fuse only"),
        (lambda: compiled("sparse_categorical_crossentropy"), "from_logits=True"),
        (lambda: compiled(SoftmaxCrossEntropy(axis=1)), "axis=1"),
        (lambda: compiled(metrics=["mae"]), "Received: 'mae'"),
        (lambda: compiled(metrics=[lambda y, logits: 0]), "from `predict`"),
        (lambda: compiled(model=language_model(activation="relu")), "relu"),
        (lambda: compiled(model=language_model(activity_regularizer="l2")), "activity_regularizer"),
        (lambda: compiled(model=language_model(last=layers.ReLU())), "ends in .*ReLU"),
        (lambda: compiled(model=keras.Sequential([layers.Dense(2)])), "keras.Input"),
        (lambda: compiled(model=ending_in(layers.Dense(2), OwnLoss)), "own .'compute_loss'"),
        (lambda: compiled(model=ending_in(layers.TimeDistributed(layers.Dense(2)))), "needs no"),
        (lambda: compiled(model=ending_in(ending_in(layers.Dense(2)))), "inner model"),
        (lambda: FusedHead(layers.Dense(2), Doubled(2)), "own `call`"),
        (
            lambda: compiled(
                SoftmaxCrossEntropy(softcap=9), language_model(True, logit_soft_cap=2)
            ),
            "already",
        ),
        (lambda: compiled().evaluate(TOKENS, np.eye(CLASSES)[TARGETS], verbose=0), "class id"),
    ],
)
def test_what_cannot_be_fused_raises(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.backend("torch")  # It starts two more processes, which is slow on the others.
def test_language_model_example():
    sizes = ["--steps=12", "--batch-size=4", "--length=16", "--vocabulary=500"]
    lines = harness.python("examples/language_model.py", *sizes).stdout.splitlines()
    (_, _, first, stock), (*_, fused) = (map(float, line.split()[1:]) for line in lines[1:3])
    assert fused == pytest.approx(stock, 1e-2) and fused < 0.8 * first
