"""Heatmap targets, the losses at corners, and decoding, against loops over boxes."""

import itertools

import keras
import numpy as np
import pytest

import kerasops
from kerasops.losses import CornerEmbedding, CornerOffset
from kerasops.ops import corner_heatmaps, decode_corners
from kerasops.ops.decode_corners import _survivors
from tests import harness, models
from tests.cases import floats
from tests.harness import to_numpy

SIZE, STRIDE = (12, 16), 2
# The last image has nothing. Both kinds of padding occur, and one box reaches off the map.
BOXES = np.float32(
    [
        [[1, 2.5, 22, 21], [5, 3, 30.5, 17], [-3, 9, 9, 40]],
        [[0, 0, 0, 0], [7, 1, 12, 8], [-1, -1, -1, -1]],
        [[0, 0, 0, 0]] * 3,
    ]
)
LABELS = np.int32([[1, 1, 0], [7, 0, -1], [0, 0, 0]])
COMPILED = {"tensorflow": "xla-unsized", "jax": "jit"}.get(harness.BACKEND, "eager")


def objects(image):
    """The index, box and two (row, column) cells of each box with an area."""
    for index, box in enumerate(BOXES[image].astype(float)):
        if box[2] > box[0]:
            cells = np.clip(box.reshape(2, 2)[:, ::-1] // STRIDE, 0, np.subtract(SIZE, 1))
            yield index, box, [tuple(cell) for cell in cells.astype(int)]


def iou(a, b):
    common = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return common / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - common)


def expected_heatmaps():
    maps = np.zeros((3, *SIZE, 4))
    moves = np.array(list(itertools.product([-STRIDE, STRIDE], repeat=4)))
    for image in range(3):
        for index, box, cells in objects(image):
            radius = 0
            while min(iou(box, box + move * (radius + 1)) for move in moves) >= 0.3:
                radius += 1
            for corner, cell in enumerate(cells):
                away = np.abs(np.indices(SIZE) - np.reshape(cell, (2, 1, 1)))
                bump = np.exp(-(away**2).sum(0) / (2 * ((2 * radius + 1) / 6) ** 2))
                plane = maps[image, :, :, 2 * corner + LABELS[image, index]]
                np.maximum(plane, bump * (away.max(0) <= radius), out=plane)
    return maps


def expected_embedding_loss(maps, image):
    tags = [[maps[image, *cell, k] for k, cell in enumerate(o[2])] for o in objects(image)]
    pull = [(a - b) ** 2 / 2 for a, b in tags]
    push = [max(0, 2 - abs(sum(a) - sum(b)) / 2) for a, b in itertools.combinations(tags, 2)]
    return 0.3 * np.mean(pull or 0) + 0.7 * np.mean(push or 0)


def expected_offset_loss(maps, image):
    losses = []
    for _, box, (start, end) in objects(image):
        found = np.array([*maps[image, *start, :2], *maps[image, *end, 2:]])
        errors = np.abs(found - (box / STRIDE - [*start[::-1], *end[::-1]]))
        losses.append(np.where(errors < 1, errors**2 / 2, errors - 0.5).sum())
    return np.mean(losses or 0)


def test_heatmaps():
    expected = expected_heatmaps()
    maps = harness.evaluate(
        lambda boxes, labels: corner_heatmaps(boxes, labels, 2, SIZE, STRIDE),
        {"boxes": BOXES, "labels": LABELS},
        COMPILED,
    )
    np.testing.assert_allclose(maps, expected, atol=1e-6)
    assert (maps == 1).sum() == 8 and ((maps > 0) & (maps < 1)).any()


@pytest.mark.backend("tensorflow", "torch")  # Eager JAX compiles each op.
def test_heatmaps_from_lists_with_channels_first_or_with_no_boxes():
    maps = corner_heatmaps(
        BOXES.tolist(), LABELS[..., None], 2, SIZE, STRIDE, 0.3, "channels_first"
    )
    np.testing.assert_allclose(to_numpy(maps), np.moveaxis(expected_heatmaps(), 3, 1), atol=1e-6)
    empty = corner_heatmaps(BOXES[:, :0], LABELS[:, :0], 1, 4)
    np.testing.assert_array_equal(to_numpy(empty), np.zeros((3, 4, 4, 2), "f"), strict=True)
    assert corner_heatmaps(BOXES[:0], LABELS[:0], 1, 4).shape == (0, 4, 4, 2)


@pytest.mark.parametrize(
    ("loss", "oracle", "channels", "dtype"),
    [
        (CornerEmbedding(STRIDE, 0.3, 0.7, 2), expected_embedding_loss, 2, "float32"),
        (CornerOffset(STRIDE, "channels_first"), expected_offset_loss, 4, "float16"),
    ],
)
def test_losses_and_their_gradients(loss, oracle, channels, dtype):
    loss = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(loss))
    rng = np.random.default_rng(0)
    maps, direction = floats(rng, (2, 3, *SIZE, channels), dtype, scale=1)
    maps[1:, 0, 0] = np.nan  # Where the padding points.
    weights, axis = np.float32([1, 2, 1]), 1 if channels == 4 else 3
    value, gradients = harness.differentiate(
        lambda boxes, maps, weights: loss(boxes, maps, weights),
        {"boxes": BOXES, "maps": np.moveaxis(maps, 3, axis).copy(), "weights": weights},
        ["maps"],
        np.float32(1),
        COMPILED,
    )

    def expected(step):
        moved = maps.astype(float) + step * direction.astype(float)
        return np.mean([weights[image] * oracle(moved, image) for image in range(3)])

    assert value == pytest.approx(expected(0), rel=1e-5)
    slope = (np.moveaxis(gradients["maps"], axis, 3).astype(float) * direction).sum()
    assert slope == pytest.approx((expected(1e-6) - expected(-1e-6)) / 2e-6, rel=5e-3)


def decode(options, **arrays):
    def packed(**tensors):
        found = decode_corners(**tensors, **options)
        rest = [keras.ops.cast(found[name], "float32")[..., None] for name in ("scores", "labels")]
        return keras.ops.concatenate([found["boxes"], *rest], -1)

    return harness.evaluate(packed, arrays, COMPILED)


def test_decoding_undoes_the_targets():
    logits = np.float32(expected_heatmaps() * 20 - 15)
    embeddings, offsets = np.zeros((3, *SIZE, 2), "f"), np.zeros((3, *SIZE, 4), "f")
    expected = np.tile(np.float32([-1, -1, -1, -1, 0, -1]), (3, 4, 1))
    for image in range(3):
        for rank, (index, box, (start, end)) in enumerate(objects(image)):
            logits[image, *start] -= rank
            embeddings[image, *start, 0] = embeddings[image, *end, 1] = index + 1
            offsets[image, *start, :2] = box[:2] / STRIDE - start[::-1]
            offsets[image, *end, 2:] = box[2:] / STRIDE - end[::-1]
            score = np.mean(1 / (1 + np.exp([rank - 5, -5])))
            expected[image, rank] = [*box, score, LABELS[image, index]]
    options = {
        "stride": STRIDE,
        "max_corners": 5,
        "max_boxes": 4,
        "min_score": 0.6,
        "max_overlap": 1,
    }
    found = decode(options, logits=logits, embeddings=embeddings, offsets=offsets)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_dropped_box_drops_no_other():
    """Each of three boxes overlaps the next by 8/12, and the first the last by 6/14."""
    logits, embeddings = np.full((1, 2, 3, 16), -200, "f"), np.zeros((1, 2, 3, 16), "f")
    for rank, left in enumerate([0, 2, 4]):
        logits[0, 0, 0, left] = logits[0, 1, 2, left + 10] = 3 - rank
        embeddings[0, 0, 0, left] = embeddings[0, 1, 2, left + 10] = rank
    options = {"max_boxes": 3, "data_format": "channels_first"}  # More corners than cells.
    found = decode(options, logits=logits, embeddings=embeddings)
    assert found[0, :, 0].tolist() == [0.5, 4.5, -1]


@pytest.mark.backend("torch")
def test_decoding_compiles_whole_and_once():
    step = harness.make_step(models.decoded, [], "compile")
    for boxes, stance in [(1, "default"), (5, "fail_on_recompile")]:
        with harness.torch.compiler.set_stance(stance):
            found, _ = step({"maps": harness.tensor(models.chained_boxes(boxes)[None])}, ())
    assert to_numpy(found)[0, :, 0].tolist() == [0.5, 4.5, 8.5, -1, -1, -1]


@pytest.mark.backend("torch")
@pytest.mark.touches_keras
def test_suppression_compiles_where_keras_breaks_the_graph():
    boxes = harness.tensor(np.float32([[[left, 0, left + 10, 2] for left in (0, 2, 4)]]))
    survivors = harness.torch.compile(_survivors, backend="eager")
    assert to_numpy(survivors(boxes, 0 * boxes[..., :1], 0.5)).tolist() == [[True, False, True]]


def test_functions_take_symbolic_tensors():
    boxes, labels, maps = keras.Input((3, 4)), keras.Input((3,)), keras.Input((*SIZE, 2))
    assert corner_heatmaps(boxes, labels, 3, SIZE).shape == (None, *SIZE, 6)
    assert kerasops.ops.corner_embedding(boxes, maps).shape == (None,)
    assert decode_corners(maps, maps, max_boxes=7)["boxes"].shape == (None, 7, 4)


INVERTED = BOXES * np.float32([1, 1, 0.1, 1])
MAPS = np.zeros((3, *SIZE, 2), "f")


@pytest.mark.backend("tensorflow", "jax")
def test_bad_box_in_a_traced_step_spoils_only_its_image():
    boxes = np.concatenate([INVERTED[:1], BOXES[1:]])
    for function in [
        lambda boxes: corner_heatmaps(boxes, LABELS, 2, SIZE)[:, 0, 0, 0],
        lambda boxes: kerasops.ops.corner_embedding(boxes, MAPS),
    ]:
        result = harness.evaluate(function, {"boxes": boxes}, harness.TRACED[0])
        assert np.isnan(result).tolist() == [True, False, False]


@pytest.mark.backend("tensorflow", "torch")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: corner_heatmaps(INVERTED, LABELS, 2, SIZE), r"-1.9.*\(0, 1\).*width, height"),
        (lambda: CornerEmbedding()(INVERTED, MAPS), r"x1 <= x2.*\(0, 1\)"),
        (lambda: corner_heatmaps(BOXES, LABELS, 1, SIZE), r"\[0, 1\).*1 at position \(0, 0\)"),
        (lambda: corner_heatmaps(BOXES, LABELS[:2], 2, SIZE), r"\(3, 3\).*\(2, 3\)"),
        (lambda: corner_heatmaps(BOXES[0], LABELS[0], 2, SIZE), r"\(images, boxes, 4\)"),
        (lambda: corner_heatmaps(BOXES, LABELS, 2, (4, 4, 3)), "height, width"),
        (lambda: corner_heatmaps([BOXES[0], BOXES[1, :1]], LABELS, 2, SIZE), r"\[1, 3\]. Pad"),
        (lambda: corner_heatmaps(BOXES, [[0], [0, 1], []], 2, SIZE), r"`labels`.*2\]. Pad"),
        (lambda: CornerEmbedding()([[[1, 1, 3, 3]], [], []], MAPS), r"\[0, 1\]. Pad"),
        (lambda: CornerOffset(stride=0), "positive.*0"),
        (lambda: CornerOffset()(BOXES, MAPS), r"\(N, H, W, 4\).*\(3, 12, 16, 2\)"),
        (lambda: CornerEmbedding()(BOXES[:2], MAPS), r"\(3,\).*\(2,\)"),
        (lambda: decode_corners(MAPS[..., :1], MAPS), r"2 \* classes"),
        (lambda: decode_corners(MAPS, MAPS[:, 1:]), r"\(3, 12, 16\).*\(3, 11, 16\)"),
    ],
)
def test_bad_arguments(call, message):
    with kerasops.check_labels(harness.ON_KERNELS), pytest.raises(ValueError, match=message):
        call()


def test_heatmaps_in_tf_data_work_or_name_a_route():
    tf = pytest.importorskip("tensorflow")
    batches = tf.data.Dataset.from_tensors((BOXES, LABELS))

    def targets(boxes, labels):
        return corner_heatmaps(boxes, labels, 2, SIZE, STRIDE)

    if harness.BACKEND == "tensorflow":
        maps = next(iter(batches.map(targets)))
    else:
        with pytest.raises(TypeError, match=r"tf\.data.*PyDataset"):
            batches.map(targets)
        maps = targets(*next(batches.as_numpy_iterator()))
    np.testing.assert_allclose(to_numpy(maps), expected_heatmaps(), atol=1e-5)


def test_decoding_within_a_model_applies_no_second_sigmoid():
    logits, maps = np.full((1, 2, 2, 2), -9, "f"), keras.Input((2, 2, 2))
    logits[0, 0, 0, 0] = logits[0, 1, 1, 1] = np.log(9)
    found = decode_corners(keras.layers.Activation("sigmoid")(maps), 0 * maps, None, 1, 1, 1)
    np.testing.assert_allclose(to_numpy(keras.Model(maps, found["scores"])(logits)), 0.9, 1e-5)
