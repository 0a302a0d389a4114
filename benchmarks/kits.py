"""Times the features that have neither a peer nor a kernel of their own, on each interface.

KERAS_BACKEND=torch python -m benchmarks.kits
"""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

import kerasops
from benchmarks.interfaces import BACKEND, INTERFACES, make_step
from benchmarks.jobs import Input, class_ids, make_all
from benchmarks.jobs.margin_ranking import signs
from benchmarks.timing import seconds_per_call

IMAGES, SIDE, CLASSES, BOXES = 8, 128, 80, 100
MAPS = (IMAGES, SIDE, SIDE)
FRAME = (1, 1, 56, 56, 256)
# A function, its inputs, and those whose gradients are taken.
Feature = tuple[Callable[..., Any], dict[str, Input], tuple[str, ...]]


def as_boxes(uniform: Any) -> Any:
    starts = uniform[..., :2] * SIDE / 2
    return ops.concatenate([starts, starts + uniform[..., 2:] * SIDE / 2], -1)


RANDOM_BOXES = Input((IMAGES, BOXES, 4), draw=as_boxes)


def loss_at_corners(loss: keras.Loss, channels: int) -> Feature:
    inputs = {"boxes": RANDOM_BOXES, "maps": Input((*MAPS, channels))}
    return lambda boxes, maps: loss(boxes, maps), inputs, ("maps",)


def update_of(metric: keras.Metric, labels: Input, scores: Input) -> Feature:
    def update(labels: Any, scores: Any) -> Any:
        if BACKEND != "jax":
            return metric.update_state(labels, scores)
        return metric.stateless_update_state([x.value for x in metric.variables], labels, scores)

    return update, {"labels": labels, "scores": scores}, ()


def streamed_frame() -> Feature:
    layer = kerasops.layers.TemporalShift(causal=True, stateful=True)
    layer.build(FRAME)

    def shift(x: Any, last_frame: Any) -> Any:
        return layer.stateless_call([], [last_frame], x) if BACKEND == "jax" else layer(x)

    return shift, {"x": Input(FRAME), "last_frame": Input(FRAME)}, ()


def features() -> dict[str, Feature]:
    return {
        "CornerEmbedding": loss_at_corners(kerasops.losses.CornerEmbedding(), 2),
        "CornerOffset": loss_at_corners(kerasops.losses.CornerOffset(), 4),
        "corner_heatmaps": (
            lambda boxes, labels: kerasops.ops.corner_heatmaps(boxes, labels, CLASSES, SIDE),
            {"boxes": RANDOM_BOXES, "labels": class_ids((IMAGES, BOXES), CLASSES)},
            (),
        ),
        "decode_corners": (
            lambda logits, embeddings: kerasops.ops.decode_corners(logits, embeddings),
            {"logits": Input((*MAPS, 2 * CLASSES)), "embeddings": Input((*MAPS, 2))},
            (),
        ),
        "PairwiseAccuracy": update_of(
            kerasops.metrics.PairwiseAccuracy(), signs(4096), Input((4096, 2))
        ),
        "Perplexity": update_of(
            kerasops.metrics.Perplexity(from_logits=True),
            class_ids((8192,), 32000),
            Input((8192, 32000), "bfloat16"),
        ),
        "streamed shift": streamed_frame(),
    }


def main() -> None:
    for name, (function, specs, varied) in features().items():
        inputs = make_all(specs)
        for interface in INTERFACES[BACKEND]:
            step = make_step(function, inputs, varied, None, interface)
            seconds = seconds_per_call(step.run, step.wait, calls=5)
            print(f"{name:20}{interface:8}{seconds * 1e6:8.0f} us", flush=True)


if __name__ == "__main__":
    main()
