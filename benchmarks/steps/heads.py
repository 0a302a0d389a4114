"""The heads of a detector and of a segmenter, on the feature maps of a backbone."""

from dataclasses import dataclass
from typing import Any, ClassVar

import keras
from keras import layers, ops

import kerasops
from benchmarks.interfaces import BACKEND
from benchmarks.jobs import Input, class_ids, gaussian_focal

FEATURES = 256
STRIDE = 4  # From the features to the pixels.
UNLABELLED = 255


def convolved(x: Any, filters: int, size: int, relu: bool = True) -> Any:
    x = layers.Conv2D(filters, size, padding="same", use_bias=False)(x)
    x = layers.BatchNormalization()(x)
    return layers.ReLU()(x) if relu else x


def max_to_the_end(x: Any, axis: int) -> Any:
    if BACKEND == "jax":  # It fails under TensorFlow's XLA, and takes many more calls on torch.
        return ops.associative_scan(ops.maximum, x, reverse=True, axis=axis)
    before, reach = [slice(None)] * axis, 1
    while reach < x.shape[axis]:
        ahead, edge = x[(*before, slice(reach, None))], x[(*before, slice(-reach, None))]
        x, reach = ops.maximum(x, ops.concatenate([ahead, edge], axis)), 2 * reach
    return x


def top_left_with_keras(maps: list[Any]) -> Any:
    return max_to_the_end(maps[0], 1) + max_to_the_end(maps[1], 2)


def focal_with_keras(heatmaps: Any, logits: Any) -> Any:
    return gaussian_focal.with_keras(logits, heatmaps, alpha=2, beta=4)


@dataclass
class CornerNet:
    """CornerNet's head for the heatmaps of top left corners: pooling and the focal loss."""

    policy: ClassVar[str] = "mixed_bfloat16"
    batch: int = 8
    side: int = 128
    classes: int = 80

    def data(self) -> tuple[Any, Any]:
        maps = (self.batch, self.side, self.side)
        heatmaps = Input((*maps, self.classes), draw=gaussian_focal.bumps)
        return Input((*maps, FEATURES), "bfloat16").make(0), heatmaps.make(1)

    def model(self, stock: bool) -> tuple[keras.Model, dict[str, Any]]:
        if stock:
            pooling = layers.Lambda(top_left_with_keras, lambda shapes: shapes[0])
        else:
            pooling = kerasops.layers.CornerPooling2D("top_left")
        features = keras.Input((self.side, self.side, FEATURES), dtype="bfloat16")
        pooled = pooling([convolved(features, FEATURES // 2, 3) for _ in range(2)])
        x = convolved(pooled, FEATURES, 3, False) + convolved(features, FEATURES, 1, False)
        x = convolved(layers.ReLU()(x), FEATURES, 3)
        x = layers.Conv2D(FEATURES, 3, padding="same", activation="relu")(x)
        model = keras.Model(features, layers.Conv2D(self.classes, 1)(x))
        loss = focal_with_keras if stock else kerasops.losses.GaussianFocal()
        return model, {"optimizer": keras.optimizers.Adam(1e-4), "loss": loss}


@dataclass
class Segmentation:
    """A head whose logits are upsampled to the pixels, of which a tenth have no label."""

    policy: ClassVar[str] = "mixed_bfloat16"
    batch: int = 8
    side: int = 128
    classes: int = 21
    # In bfloat16, the upsampling's gradient does not compile under TensorFlow's XLA.
    logits: str = "float32" if BACKEND == "tensorflow" else "bfloat16"

    def data(self) -> tuple[Any, Any]:
        pixels = (self.batch, STRIDE * self.side, STRIDE * self.side)
        labels = class_ids(pixels, self.classes).make(1)
        labels = ops.where(keras.random.uniform(pixels, seed=2) < 0.1, UNLABELLED, labels)
        return Input((self.batch, self.side, self.side, FEATURES), "bfloat16").make(0), labels

    def model(self, stock: bool) -> tuple[keras.Model, dict[str, Any]]:
        features = keras.Input((self.side, self.side, FEATURES), dtype="bfloat16")
        logits = layers.Conv2D(self.classes, 1)(convolved(features, FEATURES, 3))
        upsampling = layers.UpSampling2D(STRIDE, interpolation="bilinear", dtype=self.logits)
        model = keras.Model(features, upsampling(logits))
        if stock:
            loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=UNLABELLED)
        else:
            loss = kerasops.losses.SoftmaxCrossEntropy(ignore_class=UNLABELLED)
        return model, {"optimizer": keras.optimizers.Adam(1e-4), "loss": loss}
