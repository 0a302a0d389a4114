import numpy as np

import kerasops
from tests.cases import Case, floats
from tests.harness import BACKEND, TYPES


def oracle(x, axis, reverse=False):
    lines = np.moveaxis(x, axis, 0)
    order = range(len(lines))[:: -1 if reverse else 1]
    value = np.maximum.accumulate(lines[order], 0)[order]
    # The winner changes wherever the value does, which a tie or a second NaN does not cause.
    scanned = value[order]
    changes = np.ones(lines.shape, bool)
    changes[1:] = (scanned[1:] != scanned[:-1]) & ~np.isnan(scanned[:-1])
    steps = np.arange(len(lines)).reshape(-1, *[1] * (x.ndim - 1))
    winners = np.maximum.accumulate(np.where(changes, steps, 0), 0)

    def gradients(upstream):
        if x.dtype.kind != "f":
            return {}
        sums = np.zeros(lines.shape)
        places = (winners, *np.indices(lines.shape, sparse=True)[1:])
        np.add.at(sums, places, np.moveaxis(upstream, axis, 0)[order])
        return {"x": np.moveaxis(sums[order], 0, axis)}

    return np.moveaxis(value, 0, axis), gradients


def awkward_floats(rng, shape, dtype, axis, reverse=False):
    """Many ties, a few NaNs and infinities, and a drift that sets new maxima all along a line."""
    length = shape[axis]
    drift = np.linspace(0, min(length / 2, 100), length)[:: -1 if reverse else 1]
    x = np.moveaxis(np.moveaxis(floats(rng, shape), axis, -1) + drift, -1, axis).round()
    chance = rng.random(shape)
    x[chance > 0.9] = -np.inf
    x[chance < 0.2 / max(length, 4)] = np.inf
    x[chance < 0.15 / max(length, 4)] = np.nan
    return np.ascontiguousarray(x).astype(TYPES[dtype])


def case(shape, axis, dtype="float32", reverse=False, everywhere=False):
    def inputs(rng):
        if "float" in dtype:
            return {"x": awkward_floats(rng, shape, dtype, axis, reverse)}
        if dtype == "bool":
            return {"x": rng.random(shape) > 0.8}
        limits = np.iinfo(dtype)
        x = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        return {"x": np.where(rng.random(shape) > 0.7, limits.min, x).astype(dtype)}

    return Case(
        f"{'x'.join(map(str, shape))}-{dtype}-axis={axis}{'-reverse' * reverse}",
        inputs,
        lambda x: kerasops.ops.cummax(x, axis, reverse),
        lambda x: oracle(x, axis, reverse),
        everywhere=everywhere,
        kernels_only=np.prod(shape) > 1000,
    )


# Each way of loading, with lines that are short, that span several chunks, and that are split.
REGIMES = [
    *[(3, 21, 64), (40, 7, 4096), (2, 1100, 32), (1, 9000, 32)],
    (40, 5, 4096),  # In 16 bits this is packed forward and staged backward.
    *[(70, 128, 1), (300, 8, 1), (33, 200, 1), (3, 5000, 1), (1, 80_000, 1)],
    # Staged: several lines for each thread, in one piece, in padded slabs, and in windows.
    *[(700, 7, 7), (70, 127, 1), (500, 3, 2), (5, 43, 21), (90, 64, 3), (2, 5, 5003)],
    # The other lengths that a staged line's last segment may have.
    *[(200, 9, 1), (90, 10, 1), (50, 14, 5)],
    # One line for each thread, in chunks: whole rows, windows, and parts.
    *[(3, 21, 259), (2, 900, 31), (2, 900, 257), (1, 5000, 67)],
    # Several threads for each line: whole slabs, padded ones, chunks, and parts.
    *[(23, 401, 1), (9, 448, 3), (2, 3001, 1), (2, 9001, 3), (1, 60_001, 3)],
    # One or two steps. Integers stage these.
    *[(4500, 2, 1), (4500, 1, 1), (3, 1, 1500), (1500, 2, 3), (3, 2, 1500)],
]
# JAX has no 64-bit types by default, and Keras on torch no wide unsigned ones.
WIDE_INTEGERS = {"jax": ["int32", "uint32"], "torch": ["int32", "int64"]}.get(
    BACKEND, ["int32", "int64", "uint32", "uint64"]
)

CASES = [
    *[case(shape, 1, reverse=bool(i % 2)) for i, shape in enumerate(REGIMES)],
    *[case(shape, 1, "bfloat16", reverse=not i % 2) for i, shape in enumerate(REGIMES)],
    *[case(shape, 1, "float16") for shape in REGIMES[::4]],
    *[case(shape, 1, dtype, True) for shape in REGIMES[::5] for dtype in WIDE_INTEGERS],
    case((4500, 2, 1), 1, "int32"),
    *[case((3, 9), -1, dtype) for dtype in [*WIDE_INTEGERS, "int8", "uint8", "bool"]],
    *[case(shape, axis) for shape, axis in [((1,), 0), ((0, 3), 0), ((0, 3), 1), ((4, 1), 1)]],
    case((13,), 0, "float16"),
    case((2, 2, 3, 2, 2, 2), 2, reverse=True),
    case((5, 6), 0, "bfloat16", reverse=True, everywhere=True),
    # As unaligned views these are staged, as packed rows and in windows.
    case((150, 40), 1, "bfloat16", reverse=True, everywhere=True),
    case((50, 520), 0, everywhere=True),
    case((5, 3), 0, "int32", everywhere=True),
]
