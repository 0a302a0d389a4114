"""Jobs of random shape, type and options, which no kernel was tuned to."""

import math
import random
from collections.abc import Iterator

from benchmarks.jobs import (
    VIEWS,
    Job,
    cross_entropy,
    gaussian_focal,
    half_squared_error,
    margin_ranking,
    multi_margin,
    pooling,
    softmax,
    temporal_shift,
)

TARGET = 1.5
TWO_READS_TARGET = 1.65
CHIP_ROW_BYTES = 1 << 20  # No cluster of blocks holds a longer row.
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
MOST_CLASSES = 1_000_000
MOST_FLOAT16_CLASSES = 100_000  # Beyond, a softmax's results are too small to check.
LEAST_FLOAT16_ROWS = 8  # With fewer, the scaled gradient of a squared error overflows.
INFERENCE_SHARE, VIEW_SHARE = 0.15, 0.12


class Draw:
    """The choices for one job. Sizes are uniform in their logarithm."""

    def __init__(self, rng: random.Random, mebibytes: tuple[float, float]) -> None:
        self.rng = rng
        self.dtype = rng.choice(list(ITEM_BYTES))
        self.elements = (
            self.between(*(size * 2**20 for size in mebibytes)) // ITEM_BYTES[self.dtype]
        )
        self.loss_target = TWO_READS_TARGET if self.dtype == "float16" else TARGET

    def between(self, low: float, high: float) -> int:
        return round(math.exp(self.rng.uniform(math.log(low), math.log(high))))

    def filled(self, *sizes: int, multiple: int = 1) -> tuple[int, ...]:
        """With a first axis that brings the tensor to its size."""
        return (multiple * max(1, self.elements // (multiple * math.prod(sizes))), *sizes)

    def matrix(self) -> tuple[int, ...]:
        if self.rng.random() < 0.1:  # A few very long rows.
            return self.filled(self.elements // self.between(2, 30))
        return self.filled(self.between(2, min(MOST_CLASSES, self.elements)))

    def rows(self) -> tuple[tuple[int, ...], int]:
        """A shape and its class axis."""
        if self.rng.random() < 0.25:
            return self.filled(self.between(2, 200), self.between(7, 256), self.between(7, 256)), 1
        return self.matrix(), -1

    def maps(self, least_channels: int = 3, multiple: int = 1) -> tuple[tuple[int, ...], str]:
        side = self.rng.choice([7, *[self.between(7, 160)] * 4])
        widths = [least_channels, *[self.between(4, 512), 8 * self.between(1, 128)] * 2]
        channels = self.rng.choice(widths)
        if self.rng.random() < 0.5:
            return self.filled(channels, side, side, multiple=multiple), pooling.FIRST
        return self.filled(side, side, channels, multiple=multiple), pooling.LAST

    def row_target(self, length: int, target: float) -> float:
        return TWO_READS_TARGET if length * ITEM_BYTES[self.dtype] > CHIP_ROW_BYTES else target

    def job(self, kind: int) -> Job:
        rng, dtype, target = self.rng, self.dtype, self.loss_target
        match kind % 10:
            case 0:
                shape, axis = self.rows()
                options = rng.choice([{}, {"ignore_class": 0}, {"label_smoothing": 0.1}])
                target = self.row_target(shape[axis], target)
                return cross_entropy.job(shape, dtype, target, axis, **options)
            case 1:
                shape, soft = self.matrix(), rng.random() < 0.5
                target = self.row_target(shape[-1] * (1 + soft), target)
                return cross_entropy.weighted_job(shape, dtype, target, soft)
            case 2:
                shape, axis = self.rows()
                target = self.row_target(shape[axis], target)
                return multi_margin.job(shape, dtype, target, axis, p=rng.choice([1, 2]))
            case 3:
                shape, axis = self.rows()
                if dtype == "float16" and shape[axis] > MOST_FLOAT16_CLASSES:
                    dtype = "bfloat16"
                target = self.row_target(shape[axis], TARGET)
                return softmax.job(shape, dtype, target, axis, rng.choice([(), (), shape]))
            case 4:
                shape = self.matrix()
                if dtype == "float16" and shape[0] < LEAST_FLOAT16_ROWS:
                    dtype, target = "bfloat16", TARGET
                return half_squared_error.job(shape, dtype, target, rng.random() < 0.5)
            case 5:
                return margin_ranking.job(self.elements // 2, dtype, target)
            case 6:
                shape, data_format = self.maps(4, temporal_shift.SEGMENTS)
                return temporal_shift.job(shape, dtype, data_format, TARGET)
            case 7:
                shape, data_format = self.maps()
                direction = rng.choice(["top", "left"])
                return pooling.corner_job(shape, dtype, direction, data_format, TARGET)
            case 8:
                shape, data_format = self.maps()
                of_two_maps = rng.choice([pooling.top_left_job, pooling.center_job])
                return of_two_maps(dtype, data_format, shape, TARGET)
            case _:
                side = self.between(32, 160)
                return gaussian_focal.job(
                    self.filled(side, side, self.between(2, 100)), dtype, target
                )


def sampled_jobs(count: int, seed: int, mebibytes: tuple[float, float]) -> Iterator[Job]:
    """The ops take turns."""
    rng = random.Random(seed)
    for index in range(count):
        job = Draw(rng, mebibytes).job(index)
        if rng.random() < VIEW_SHARE:
            job = job.on_view(rng.choice(list(VIEWS)))
        yield job.for_inference() if rng.random() < INFERENCE_SHARE else job
