import numpy as np

import kerasops
from tests.cases import Case, cummax

# The axis of (N, H, W, C) that each direction scans, and whether from its last index.
SCANS = {"top": (1, True), "bottom": (1, False), "left": (2, True), "right": (2, False)}


def scan_of(direction, data_format):
    axis, reverse = SCANS[direction]
    return axis + (data_format == "channels_first"), reverse


def case(shape, direction, data_format, dtype="float32", everywhere=False):
    scan = scan_of(direction, data_format)
    return Case(
        f"{direction}-{'x'.join(map(str, shape))}-{dtype}-{data_format}",
        lambda rng: {"x": cummax.awkward_floats(rng, shape, dtype, *scan)},
        lambda x: kerasops.ops.corner_pool(x, direction, data_format),
        lambda x: cummax.oracle(x, *scan),
        everywhere=everywhere,
        kernels_only=np.prod(shape) > 1000,
    )


def pair_case(shape, corner, data_format, dtype="float32", everywhere=False):
    scans = [scan_of(direction, data_format) for direction in corner.split("_")]

    def oracle(a, b):
        (down, of_a), (across, of_b) = cummax.oracle(a, *scans[0]), cummax.oracle(b, *scans[1])
        return down + across, lambda upstream: {"a": of_a(upstream)["x"], "b": of_b(upstream)["x"]}

    return Case(
        f"{corner}-{'x'.join(map(str, shape))}-{dtype}-{data_format}",
        lambda rng: {
            name: cummax.awkward_floats(rng, shape, dtype, *scan)
            for name, scan in zip("ab", scans, strict=True)
        },
        lambda a, b: kerasops.ops.corner_pool([a, b], corner, data_format),
        oracle,
        everywhere=everywhere,
        kernels_only=np.prod(shape) > 1000,
    )


CORNERS = ["top_left", "bottom_right"]
FORMATS = ["channels_last", "channels_first"]

CASES = [
    *[case((2, 5, 6, 3), direction, form) for direction in SCANS for form in FORMATS],
    *[case((2, 32, 40, 64), "left", form, "bfloat16") for form in FORMATS],
    *[case(shape, "top", FORMATS[0]) for shape in [(0, 3, 3, 2), (1, 1, 1, 1)]],
    case((3, 4, 4, 8), "top", FORMATS[1], "float16"),
    *[pair_case((2, 3, 4, 5), corner, form) for corner in CORNERS for form in FORMATS],
    *[pair_case(shape, CORNERS[0], FORMATS[0]) for shape in [(2, 0, 3, 2), (1, 1, 1, 1)]],
    pair_case((3, 2, 2, 4), CORNERS[1], FORMATS[0], "bfloat16", everywhere=True),
    *[pair_case((40, 64, 2, 2), corner, FORMATS[1]) for corner in CORNERS],
    # The last three take two launches. The others are large enough for one, packed or staged.
    *[
        pair_case(shape, corner, form, dtype)
        for shape, form in [
            ((45, 12, 13, 296), FORMATS[0]),
            ((3, 70, 128, 128), FORMATS[0]),
            ((13, 130, 12, 128), FORMATS[1]),
            ((50, 130, 19, 32), FORMATS[1]),
            ((60, 70, 21, 24), FORMATS[1]),
            ((4, 73, 71, 101), FORMATS[0]),
            ((6, 301, 449, 3), FORMATS[0]),
            ((2, 20, 24, 32), FORMATS[0]),
            ((2, 3, 31, 33), FORMATS[1]),
            ((1, 9, 45, 3), FORMATS[0]),
        ]
        for corner, dtype in zip(CORNERS, ["float32", "bfloat16"], strict=True)
    ],
]
