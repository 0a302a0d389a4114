from dataclasses import dataclass
from typing import Any, ClassVar

import keras
from keras import layers, ops

import kerasops
from benchmarks.jobs import class_ids

WIDTH, HEADS = 768, 12


class Positions(layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(shape=shape[1:], initializer="uniform")

    def call(self, x: Any) -> Any:
        return x + self.table


class CausalAttention(layers.Layer):
    def call(self, packed: Any) -> Any:
        shape = (-1, packed.shape[1], HEADS, WIDTH // HEADS)
        parts = [ops.reshape(part, shape) for part in ops.split(packed, 3, axis=-1)]
        mixed = ops.dot_product_attention(*parts, is_causal=True)
        return ops.reshape(mixed, (-1, packed.shape[1], WIDTH))

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], WIDTH)


@dataclass
class Gpt2:
    """GPT-2 small, with `FusedHead` or with the logits and Keras's loss."""

    policy: ClassVar[str] = "mixed_bfloat16"
    batch: int = 16
    length: int = 1024
    blocks: int = 12
    classes: int = 50257
    metric: str = ""

    def data(self) -> tuple[Any, Any]:
        tokens = class_ids((self.batch, self.length), self.classes)
        return tokens.make(0), tokens.make(1)

    def model(self, stock: bool) -> tuple[keras.Model, dict[str, Any]]:
        tokens = keras.Input((self.length,), dtype="int32")
        # Left to itself, the reversed embedding would make stock Keras's logits in float32.
        embedding = layers.ReversibleEmbedding(self.classes, WIDTH, reverse_dtype="bfloat16")
        x = Positions()(embedding(tokens))
        for _ in range(self.blocks):
            packed = layers.Dense(3 * WIDTH)(layers.LayerNormalization()(x))
            x = x + layers.Dense(WIDTH)(CausalAttention()(packed))
            wide = layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(x))
            x = x + layers.Dense(WIDTH)(wide)
        model = keras.Model(tokens, embedding(layers.LayerNormalization()(x), reverse=True))
        return model if stock else kerasops.models.FusedHead.from_model(model), {
            "optimizer": keras.optimizers.AdamW(1e-4),
            "loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            "metrics": [self.metric] if self.metric else None,
        }
