"""What the shared suite does not cover: worked values, errors, masks and streams."""

import keras
import numpy as np
import pytest

import kerasops
from kerasops.layers import TemporalShift
from tests import harness
from tests.cases import floats
from tests.cases.temporal_shift import oracle
from tests.harness import to_numpy


def test_worked_value():
    x = np.tile(np.float32([1, 2, 3])[None, :, None], (1, 1, 4))
    assert (x + to_numpy(TemporalShift()(x)))[0, :, 1].tolist() == [3, 5, 3]


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"shift_ratio": 0.6}, None, r"\[0, 0.5\].*0.6"),
        ({"convention": "caffe"}, None, "'paddle' or 'tsm'.*'caffe'"),
        ({"num_segments": 0}, None, "num_segments=0"),
        ({"data_format": "NCHW"}, None, "'channels_first'.*'NCHW'"),
        ({"stateful": True}, None, "Pass `causal=True`"),
        ({"num_segments": 3}, (5, 2, 2, 4), "5 frames and num_segments=3. Pass whole clips"),
        ({}, (6, 2, 2, 4), r"\(6, 2, 2, 4\).*Set `num_segments`"),
        ({"num_segments": 3}, (2, 4, 2, 2, 4), "num_segments=3.*4 frames"),
        ({}, (6, 4), r"rank 3.*\(6, 4\)"),
        ({"convention": "tsm"}, (2, 4, 3), "0.25 moves none of the 3 channels.*Raise"),
        ({"causal": True}, (2, 4, 2), "moves none of the 2 channels"),
        ({}, (2, 4, None), "number of channels"),
        ({"causal": True, "stateful": True}, (None, 4, 4), "batch_size"),
    ],
)
def test_bad_arguments(options, shape, message):
    with pytest.raises(ValueError, match=message):
        TemporalShift(**options)(keras.Input(batch_shape=shape))


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("interface", ["graph-unsized", "xla-unsized"])
def test_frames_of_unknown_number_must_still_make_whole_clips(interface):
    arrays = {"x": np.zeros((5, 2, 2, 4), "f")}
    with pytest.raises(harness.tf.errors.OpError):
        harness.evaluate(lambda x: kerasops.ops.temporal_shift(x, 0.25, 3), arrays, interface)


@pytest.mark.backend("torch")
def test_compiles_with_dynamic_sizes():
    torch = harness.torch
    shift = torch.compile(
        lambda x: kerasops.ops.temporal_shift(x), backend="eager", dynamic=True, fullgraph=True
    )
    for shape, offsets in [((2, 3, 4), [-1, 1]), ((3, 5, 8), [-1, -1, 1, 1])]:
        x = floats(np.random.default_rng(0), shape)
        np.testing.assert_array_equal(to_numpy(shift(harness.tensor(x))), oracle(x, offsets)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_auto_leaves_the_shift_to_the_compiler(data_format):
    x, first = floats(np.random.default_rng(0), (2, 3, 4, 2, 4)), data_format == "channels_first"
    with kerasops.kernel_mode("auto"), harness.expect_launches(False):
        y = harness.evaluate(
            lambda x: kerasops.ops.temporal_shift(x, data_format=data_format),
            {"x": x},
            harness.TRACED[-1],
        )
    np.testing.assert_array_equal(y, oracle(x, [-1, 1], channels_first=first)[0])


@pytest.mark.gpu
def test_auto_calls_the_kernel_where_nothing_compiles():
    x = floats(np.random.default_rng(0), (2, 3, 4))
    with kerasops.kernel_mode("auto"), harness.expect_launches():
        y = harness.evaluate(kerasops.ops.temporal_shift, {"x": x}, "eager")
    np.testing.assert_array_equal(y, oracle(x, [-1, 1])[0])


@pytest.mark.backend("torch")
@pytest.mark.parametrize("way", ["eager", "stateful", "compile"])
def test_shifted_frames_may_be_changed_in_place(way):
    layer = TemporalShift(num_segments=2, causal=True, stateful=way == "stateful")
    x = floats(np.random.default_rng(0), (4, 1, 1, 4))
    layer.build(x.shape)
    with harness.expect_launches():
        y, found = harness.differentiate(
            lambda x: layer.call(x).mul_(2), {"x": x}, ["x"], x, way.replace("stateful", "eager")
        )
    expected, gradients = oracle(x, [-1], 2)
    np.testing.assert_array_equal(y, 2 * expected)
    np.testing.assert_array_equal(found["x"], 2 * gradients(x)["x"])


def test_options_are_attributes():
    layer = TemporalShift(0.125, 8, "tsm")
    assert (layer.shift_ratio, layer.num_segments, layer.convention) == (0.125, 8, "tsm")


def test_padded_clip_equals_the_clip_alone():
    x = floats(np.random.default_rng(0), (1, 5, 4))
    x[:, 3:] = 9
    padded = TemporalShift()(keras.layers.Masking(9)(x), mask=np.arange(5)[None] < 3)
    np.testing.assert_array_equal(to_numpy(padded)[:, :3], oracle(x[:, :3], [-1, 1])[0])
    unzeroed = TemporalShift()(x, mask=np.arange(5)[None] < 3)
    np.testing.assert_array_equal(to_numpy(unzeroed), to_numpy(padded))


def test_mask_reaches_the_next_layer():
    x = np.float32([[[1] * 4, [3] * 4, [0] * 4]])
    layers = [keras.layers.Masking(), TemporalShift(), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((None, 4)), *layers])
    assert model.predict(x, verbose=0).tolist() == [[0.5, 1.5, 2, 2]]


@pytest.mark.parametrize(
    ("shape", "data_format", "dtype"),
    [((2, 7, 8), None, "float32"), ((2, 7, 8, 3, 3), "channels_first", "mixed_bfloat16")],
)
def test_stream_in_pieces_equals_the_whole_clip(shape, data_format, dtype):
    x = np.random.default_rng(0).integers(1, 99, shape).astype("f")
    expected = oracle(x, [-1, -1], channels_first=bool(data_format))[0]
    layer = TemporalShift(causal=True, stateful=True, data_format=data_format, dtype=dtype)
    model = keras.Sequential([keras.Input((None, *shape[2:]), batch_size=2), layer])
    for run, cuts in [(layer, [1, 1, 4]), (model.predict_on_batch, [3, 6])]:
        layer.reset_state()
        with harness.expect_launches():
            pieces = [run(piece) for piece in np.split(x, cuts, 1)]
        pieces = [p if isinstance(p, np.ndarray) else to_numpy(p) for p in pieces]
        np.testing.assert_array_equal(np.concatenate(pieces, 1).astype("f"), expected)


def test_stream_of_frames_is_saved_with_the_model(tmp_path):
    x = floats(np.random.default_rng(0), (2, 4, 1, 1, 4))
    layer = TemporalShift(num_segments=2, causal=True, stateful=True)
    model = keras.Sequential([keras.Input((1, 1, 4), batch_size=4), layer])
    model(x[:, :2].reshape(4, 1, 1, 4))
    model.save(tmp_path / "model.keras")
    y = keras.saving.load_model(tmp_path / "model.keras")(x[:, 2:].reshape(4, 1, 1, 4))
    np.testing.assert_array_equal(to_numpy(y).reshape(2, 2, 1, 1, 4), oracle(x, [-1])[0][:, 2:])
    with pytest.raises(ValueError, match=r"built for 2 streams.*\(6, 1, 1, 4\)"):
        layer(np.zeros((6, 1, 1, 4)))


def test_state_carries_no_gradient():
    layer = TemporalShift(causal=True, stateful=True)
    model = keras.Sequential(
        [keras.Input((1, 4), batch_size=1), keras.layers.Dense(4, use_bias=False), layer]
    )
    model.compile(keras.optimizers.SGD(0.1), "mse")
    before = model.get_weights()[0]
    with harness.expect_launches():
        model.fit(np.ones((3, 1, 4)), np.full((3, 1, 4), 9), batch_size=1, verbose=0)
    # In clips of one frame, the first channel reaches the loss through the state alone.
    assert (model.get_weights()[0] != before).any(0).tolist() == [False, True, True, True]


@pytest.mark.backend("tensorflow")
def test_eager_fallback_has_every_derivative():
    tf, x = harness.tf, harness.tensor(np.arange(24, dtype="float32").reshape(2, 3, 4))
    shift, ones = kerasops.ops.temporal_shift, tf.ones_like(x)
    with kerasops.kernel_mode("off"):
        with tf.autodiff.ForwardAccumulator(x, x + 1) as forward:
            y = shift(x)
        np.testing.assert_array_equal(forward.jvp(y), shift(x + 1))
        with tf.GradientTape() as outer, tf.GradientTape() as inner:
            outer.watch(x), inner.watch(x)
            slopes = inner.gradient(shift(x) ** 2, x)
        # Each entry that stays in its clip is squared once.
        np.testing.assert_array_equal(outer.gradient(slopes, x), 2 * shift(ones)[:, ::-1])
