"""One small model with every layer, compiled with every loss."""

import keras
import numpy as np

import kerasops
from kerasops import layers, losses, metrics

CLASSES = 4


def network():
    keras.utils.set_random_seed(0)
    clips = keras.Input((2, 3, 5, 3))
    x = layers.TemporalShift(0.25, convention="tsm")(keras.layers.Dense(CLASSES)(clips))
    x = layers.CornerPooling2D("left")(keras.ops.mean(x, 1))
    x = layers.CornerPooling2D("bottom_right")([x, -x])
    x = x + layers.CenterPooling2D()([x, -x])
    return keras.Model(clips, x * layers.Softmax(axis=(1, 2))(x))


def clips(samples):
    return np.random.default_rng(0).standard_normal((samples, 2, 3, 5, 3)).astype("float32")


def tasks(samples):
    """Each loss with its labels. Each sample has as many counted rows as any other."""
    ids = np.arange(samples) % CLASSES
    hot = np.eye(CLASSES, dtype="float32")[ids]
    return [
        (losses.SoftmaxCrossEntropy(0.1, -1, {1: 2.0}, softcap=9.0, z_loss=0.01), ids),
        (losses.MultiMargin(p=2, margin=0.5), ids),
        (losses.HalfSquaredError(), hot),
        (losses.MultiLabelMargin(0.5), hot),
        (losses.PairwiseHinge(0.5), hot),
        (losses.GaussianFocal(1.5, 3.0), np.maximum(hot, 0.25)),
        (losses.MarginRanking(0.25), ids % 2 * 2 - 1),
    ]


def with_every_loss():
    base = network()
    scores = keras.ops.sum(base.output, (1, 2))
    outputs = [keras.layers.Dense(CLASSES)(scores) for _ in tasks(0)[1:]]
    model = keras.Model(base.input, [*outputs, keras.layers.Dense(2)(scores)])
    model.compile(
        keras.optimizers.SGD(0.02),
        [loss for loss, _ in tasks(0)],
        metrics=[*[None] * len(outputs), metrics.PairwiseAccuracy()],
    )
    return model


def chained_boxes(count):
    """A detector's maps. Each box that is kept drops the next, so each takes a round."""
    maps = np.zeros((3, 24, 4), "float32")
    maps[..., :2] = -200
    for rank in range(count):
        maps[0, 2 * rank, [0, 2]] = maps[2, 2 * rank + 10, [1, 3]] = 5 - rank, rank
    return maps


def decoded(maps):
    found = kerasops.ops.decode_corners(maps[..., :2], maps[..., 2:], max_corners=8, max_boxes=6)
    return found["boxes"]
