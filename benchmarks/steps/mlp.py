from dataclasses import dataclass, field
from typing import Any, ClassVar

import keras
from keras import layers, ops

import kerasops
from benchmarks.jobs import Input, class_ids, margin_ranking, multi_margin

FEATURES, WIDTH, CLASSES = 784, 256, 10


def multi_margin_with_keras(labels: Any, scores: Any) -> Any:
    return multi_margin.with_keras(scores, ops.cast(ops.reshape(labels, (-1,)), "int32"))


def ranking_with_keras(labels: Any, scores: Any) -> Any:
    return margin_ranking.with_keras(scores[:, 0], scores[:, 1], ops.reshape(labels, (-1,)))


# The width of the output, our loss and the stock one. Half the sum of two squares is their mean.
LOSSES: dict[str, tuple[int, Any, Any]] = {
    "cross-entropy": (
        CLASSES,
        kerasops.losses.SoftmaxCrossEntropy(),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    ),
    "multi-margin": (CLASSES, kerasops.losses.MultiMargin(), multi_margin_with_keras),
    "squared-error": (2, kerasops.losses.HalfSquaredError(), keras.losses.MeanSquaredError()),
    "margin-ranking": (2, kerasops.losses.MarginRanking(), ranking_with_keras),
}


@dataclass
class Mlp:
    """Two hidden layers and a cheap loss."""

    policy: ClassVar[str] = "float32"
    batch: int = 256
    loss: str = field(default="cross-entropy", metadata={"choices": list(LOSSES)})

    def data(self) -> tuple[Any, Any]:
        others = {
            "squared-error": Input((self.batch, 2)),
            "margin-ranking": margin_ranking.signs(self.batch),
        }
        targets = others.get(self.loss, class_ids((self.batch,), CLASSES))
        return Input((self.batch, FEATURES)).make(0), targets.make(1)

    def model(self, stock: bool) -> tuple[keras.Model, dict[str, Any]]:
        outputs, ours, theirs = LOSSES[self.loss]
        hidden = [layers.Dense(WIDTH, "relu") for _ in range(2)]
        model = keras.Sequential([keras.Input((FEATURES,)), *hidden, layers.Dense(outputs)])
        return model, {"optimizer": keras.optimizers.Adam(1e-4), "loss": theirs if stock else ours}
