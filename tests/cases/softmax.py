import numpy as np

import kerasops
from tests.cases import Case, floats, without_first_sample
from tests.cases.cross_entropy import MIDDLE_SHAPES, ROW_SHAPES, VIEW_SHAPES


def oracle(x, mask=True, axis=-1, logarithm=False):
    mask = np.broadcast_to(mask, x.shape)
    log_partition = np.logaddexp.reduce(np.where(mask, x, -np.inf), axis, keepdims=True)
    log_p = np.where(mask, x - log_partition, -np.inf)
    p = np.exp(log_p)

    def gradients(upstream):
        flow = np.where(mask, upstream, 0) * (1 if logarithm else p)
        return {"x": flow - p * flow.sum(axis, keepdims=True)}

    return log_p if logarithm else p, gradients


def case(shape, dtype="float32", axis=-1, mask=None, logarithm=False, everywhere=False):
    def inputs(rng):
        made = {"x": floats(rng, shape, dtype)}
        if mask is not None:
            made["mask"] = rng.random(mask) > 0.4
            if len(mask) > 1:
                made["mask"][0] = False
            made["x"][~np.broadcast_to(made["mask"], shape)] = np.nan
        return made

    function = kerasops.ops.log_softmax if logarithm else kerasops.ops.softmax
    return Case(
        f"{function.__name__}-{'x'.join(map(str, shape))}-{dtype}-axis={axis}-mask={mask}",
        inputs,
        lambda x, mask=None: function(x, axis, mask),
        lambda **arrays: oracle(**arrays, axis=axis, logarithm=logarithm),
        everywhere=everywhere,
        kernels_only=np.prod(shape) > 10_000,
        gradient_from_output=not logarithm,
    )


CASES = [
    *[case(shape) for shape in ROW_SHAPES],
    *[case(shape, "bfloat16", logarithm=True) for shape in ROW_SHAPES],
    *[case(shape, "float16", mask=shape) for shape in ROW_SHAPES[::2]],
    *[case(shape, "float16", axis=1) for shape in [(3, 20_001), (2, 40_001, 3), (1, 17_000, 40)]],
    *[case(shape, mask=shape[1:], logarithm=True) for shape in ROW_SHAPES[1::2]],
    *[
        case(shape, axis=1, mask=(shape[0], shape[1], *[1] * (len(shape) - 2)))
        for shape in MIDDLE_SHAPES
    ],
    *[case(shape, "bfloat16", axis=1, logarithm=True) for shape in MIDDLE_SHAPES],
    *[
        case((3, 4, 5, 16), mask=mask)
        for mask in [(3, 1, 5, 16), (3, 1, 1, 16), (5, 16), (3, 4, 5, 1)]
    ],
    *[case((3, 4, 5, 6), axis=axis, mask=(3, 1, 5, 6)) for axis in [(1, 2), (-1, 1), (1, 2, 3), 0]],
    *[without_first_sample(case(shape, axis=1)) for shape in VIEW_SHAPES],
    *[case(shape) for shape in [(1,), (4, 1), (0, 5), (3, 0)]],
    case((3, 0), "bfloat16", logarithm=True),
    case((6, 40), "bfloat16", everywhere=True),
    case((4, 3, 8), mask=(4, 1, 8), logarithm=True, everywhere=True),
    case((4, 3, 5), axis=(1, 2), everywhere=True),
]
