import numpy as np

import kerasops
from tests.cases import Case, cummax


def oracle(a, b, axis):
    def credit(x, upstream, axis):
        gradient = np.zeros_like(x)
        if x.size:  # NumPy's argmax takes the first NaN, or else the first of the largest.
            winners = x.argmax(axis, keepdims=True)
            np.put_along_axis(gradient, winners, upstream.sum(axis, keepdims=True), axis)
        return gradient

    def highest(x, axis):
        return np.broadcast_to(x.max(axis, keepdims=True, initial=-np.inf), x.shape)

    return highest(a, axis) + highest(b, axis + 1), lambda upstream: {
        "a": credit(a, upstream, axis),
        "b": credit(b, upstream, axis + 1),
    }


def case(shape, first=False, dtype="float32", everywhere=False):
    data_format = "channels_first" if first else "channels_last"
    return Case(
        f"{'x'.join(map(str, shape))}-{dtype}-{data_format}",
        # Drift along the channels leaves the maximum of a line anywhere in it.
        lambda rng: {n: cummax.awkward_floats(rng, shape, dtype, 1 if first else 3) for n in "ab"},
        lambda a, b: kerasops.ops.center_pool(a, b, data_format),
        lambda a, b: oracle(a, b, 2 if first else 1),
        everywhere=everywhere,
        kernels_only=np.prod(shape) > 1000,
    )


CASES = [
    case((2, 5, 6, 3)),
    case((2, 3, 9, 4), True, "float16"),
    *[case(shape) for shape in [(0, 3, 3, 2), (2, 3, 0, 2), (1, 1, 1, 1)]],
    case((3, 4, 2, 8), dtype="bfloat16", everywhere=True),
    *[
        case(shape, first, dtype)
        for shape, first in [
            ((3, 21, 37, 64), False),
            ((1, 1100, 3, 32), False),
            ((2, 9, 11, 131), False),
            ((2, 9, 11, 259), False),
            ((2, 30, 700, 3), False),
            ((3, 7, 20, 40), True),
            ((2, 5, 128, 128), True),
            ((1, 2, 5, 4104), True),
            ((2, 9, 31, 33), True),
            ((20, 30, 7, 7), True),
            ((9, 40, 10, 6), True),
            ((3, 20, 16, 24), True),
            ((1, 500, 3, 43), False),
            ((1, 2, 9001, 3), False),
        ]
        for dtype in ["float32", "bfloat16"]
    ],
]
