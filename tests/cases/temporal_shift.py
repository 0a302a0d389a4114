import numpy as np

import kerasops
from tests.cases import Case, floats


def oracle(x, offsets, num_segments=None, channels_first=False):
    """Channel c of frame t comes from frame `t + offsets[c]`. Channels beyond the list stay."""
    shape = x.shape if x.ndim != 4 else (len(x) // num_segments, num_segments, *x.shape[1:])

    def moved(array, sign):
        source = np.moveaxis(array.reshape(shape), 2 if channels_first else -1, 2)
        result = source.copy()
        for channel, offset in enumerate(offsets):
            for t in range(shape[1]):
                inside = 0 <= t + sign * offset < shape[1]
                result[:, t, channel] = source[:, t + sign * offset, channel] if inside else 0
        return np.moveaxis(result, 2, 2 if channels_first else -1).reshape(x.shape)

    return moved(x, 1), lambda upstream: {"x": moved(upstream, -1)}


def case(shape, offsets, dtype="float32", first=False, everywhere=False, **options):
    def inputs(rng):
        x = floats(rng, shape, dtype)
        x[rng.random(shape) > 0.95] = np.nan  # It must move, and not spread.
        return {"x": x}

    data_format = "channels_first" if first else "channels_last"
    named = [f"{name}={value}" for name, value in options.items()]
    return Case(
        "-".join(["x".join(map(str, shape)), dtype, data_format, *named]),
        inputs,
        lambda x: kerasops.ops.temporal_shift(x, data_format=data_format, **options),
        lambda x: oracle(x, offsets, options.get("num_segments"), first),
        everywhere=everywhere,
        kernels_only=np.prod(shape) > 5000,
    )


def paddle(first, second):
    return [-1] * first + [1] * second


def tsm(each):
    return [1] * each + [-1] * each


CASES = [
    case((2, 3, 2, 3, 8), paddle(2, 2)),
    case((2, 3, 8, 2, 3), paddle(2, 2), "float16", first=True),
    case((2, 5, 9), paddle(2, 2), first=True),
    case((6, 10, 3, 3), tsm(1), first=True, num_segments=3, convention="tsm", shift_ratio=0.125),
    case((2, 4, 7), paddle(1, 2), num_segments=4),
    case((2, 4, 7), tsm(1), convention="tsm"),
    case((2, 4, 7), [-1], convention="tsm", causal=True),
    case((4, 2, 2, 8), [-1, -1], "bfloat16", num_segments=2, causal=True),
    # The ratio times 100 is just under 29 in float64, and rounds to 29 in float32.
    case((1, 3, 100), paddle(29, 29), shift_ratio=0.29),
    case((1, 3, 100), tsm(28), shift_ratio=0.29, convention="tsm"),
    case((2, 3, 5), paddle(2, 3), shift_ratio=0.5),
    case((2, 3, 2), paddle(0, 1)),
    case((2, 3, 4), [], shift_ratio=0),
    *[case(shape, paddle(1, 1)) for shape in [(3, 1, 4), (0, 3, 4), (2, 0, 4), (1, 2, 0, 3, 4)]],
    case((0, 2, 2, 4), paddle(1, 1), num_segments=3),
    case((3, 1, 1, 4), paddle(1, 1), num_segments=1),
    # Odd frames, and words of 4, 8 and 16 bytes that straddle groups, in short and long clips.
    *[
        case((clips, frames, 23, width, 3), paddle(1, 1), "bfloat16", shift_ratio=0.34)
        for clips, frames in [(41, 3), (3, 37)]
        for width in (1, 2, 4, 8)
    ],
    # Small frames are gathered, here in several blocks and with a partial last pack.
    case((301, 3, 7), paddle(1, 2), "bfloat16"),
    case((16, 40, 7, 7), paddle(10, 10), "bfloat16", first=True, num_segments=8),
    case((3, 8, 14, 14, 64), tsm(8), convention="tsm", shift_ratio=0.125),
    case((3, 4, 2, 2, 8), paddle(2, 2), "bfloat16", everywhere=True),
    case((6, 4, 3, 3), paddle(1, 1), first=True, num_segments=3, everywhere=True),
]
