from dataclasses import dataclass
from typing import Any, ClassVar

import keras
from keras import layers, ops

import kerasops
from benchmarks.jobs import Input, class_ids

SEGMENTS, CLASSES = 8, 400


def shift_with_keras(x: Any) -> Any:
    # Given indices, `split` would wait for the device on torch.
    future, past, *rest = ops.split(ops.reshape(x, (-1, SEGMENTS, *x.shape[1:])), 8, -1)
    zeros = ops.zeros_like(past[:, :1])
    moved = [ops.concatenate([future[:, 1:], zeros], 1), ops.concatenate([zeros, past[:, :-1]], 1)]
    return ops.reshape(ops.concatenate(moved + rest, -1), (-1, *x.shape[1:]))


def without_kerasops(layer: keras.Layer) -> keras.Layer:
    if isinstance(layer, kerasops.layers.TemporalShift):
        return layers.Lambda(shift_with_keras, lambda shape: shape)
    return layer


@dataclass
class Tsm:
    """ResNet-50 on clips of 8 frames, with `add_temporal_shift` or with shifts in `keras.ops`."""

    policy: ClassVar[str] = "mixed_bfloat16"
    batch: int = 8
    side: int = 224
    blocks: int = 16

    def data(self) -> tuple[Any, Any]:
        clips = Input((self.batch, SEGMENTS, self.side, self.side, 3))
        return clips.make(0), class_ids((self.batch,), CLASSES).make(1)

    def model(self, stock: bool) -> tuple[keras.Model, dict[str, Any]]:
        shape = (self.side, self.side, 3)
        resnet = keras.applications.ResNet50(include_top=False, weights=None, input_shape=shape)
        ends = [layer.output for layer in resnet.layers if layer.name.endswith("_out")]
        logits = layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(ends[self.blocks - 1]))
        video = kerasops.models.add_temporal_shift(keras.Model(resnet.input, logits), SEGMENTS)
        if stock:
            video = keras.models.clone_model(video, clone_function=without_kerasops, recursive=True)
        return video, {
            "optimizer": keras.optimizers.SGD(1e-3, momentum=0.9),
            "loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        }
