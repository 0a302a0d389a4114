"""Times `linear_cross_entropy` beside its three bare matmuls and its peers, on a GPU.

KERAS_BACKEND=torch python -m benchmarks.fused_head
"""

import argparse
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

import kerasops
from benchmarks.interfaces import BACKEND, INTERFACES, forget_compiled, make_step
from benchmarks.jobs import Input, class_ids
from benchmarks.run import relative_error
from benchmarks.timing import seconds_per_call

# Rows, width, classes, and the target as a multiple of the bare matmuls.
SHAPES = [(16384, 768, 50257, 1.30), (8192, 2304, 256000, 1.15), (8192, 4096, 128256, 1.15)]
IGNORED = -100
MAX_ERROR = 0.02  # Either side rounds its logits, their gradient and its results to bfloat16.
VARIED = ("hidden", "kernel")


def logits_of(hidden: Any, kernel: Any, tied: bool) -> Any:
    return ops.matmul(hidden, ops.transpose(kernel) if tied else kernel)


def stock_keras(labels: Any, hidden: Any, kernel: Any, tied: bool) -> Any:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return loss(labels, logits_of(hidden, kernel, tied))


def unfused(labels: Any, hidden: Any, kernel: Any, tied: bool) -> Any:
    loss = kerasops.losses.SoftmaxCrossEntropy(ignore_class=IGNORED)
    return loss(labels, logits_of(hidden, kernel, tied))


def plain_torch(labels: Any, hidden: Any, kernel: Any, tied: bool) -> Any:
    import torch

    logits = hidden @ (kernel.T if tied else kernel)
    return torch.nn.functional.cross_entropy(logits.float(), labels)


def liger(labels: Any, hidden: Any, kernel: Any, tied: bool) -> Any:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(kernel if tied else kernel.T, hidden, labels)


def cut_cross_entropy(labels: Any, hidden: Any, kernel: Any, tied: bool) -> Any:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, kernel if tied else kernel.T.contiguous(), labels)


def peers() -> dict[str, tuple[Callable[..., Any], str]]:
    """Each one's function and interface."""
    if BACKEND != "torch":
        return {"Keras": (stock_keras, INTERFACES[BACKEND][0])}
    found = {"PyTorch": (plain_torch, "eager"), "torch.compile": (plain_torch, "compile")}
    if importlib.util.find_spec("liger_kernel"):
        found["Liger"] = (liger, "eager")
    if importlib.util.find_spec("cut_cross_entropy"):
        found["Cut Cross-Entropy"] = (cut_cross_entropy, "eager")
    return found


def kernel_of(width: int, classes: int, tied: bool, dtype: str) -> Any:
    shape = (classes, width) if tied else (width, classes)
    return ops.cast(keras.random.normal(shape, stddev=width**-0.5, seed=1), dtype)


def time_shape(rows: int, width: int, classes: int, target: float, options: Any) -> None:
    tied, dtype, usual = not options.dense, options.dtype, INTERFACES[BACKEND][0]
    forget_compiled()
    calls = 8 if rows * width * classes < 1e12 else 2
    hidden = Input((rows, width), dtype).make(0)
    labels = class_ids((rows,), classes).make(2)
    dropped = keras.random.uniform((rows,), seed=3) < 0.5
    halved = ops.where(dropped, ops.full_like(labels, IGNORED), labels)

    # The gradient of the logits is as small as a real one: its values sway the power drawn.
    aligned = classes + -classes % 64
    inputs = {"hidden": hidden, "kernel": kernel_of(width, aligned, tied, dtype)}
    upstream = ops.cast(keras.random.uniform((rows, aligned), 0, 2 / classes, dtype, 4), dtype)
    step = make_step(functools.partial(logits_of, tied=tied), inputs, VARIED, upstream, usual)
    bare = seconds_per_call(step.run, step.wait, calls)
    del step, upstream
    print(f"{rows}x{width}x{classes} {dtype}: bare matmuls {bare * 1e3:.2f} ms, target {target}x")
    inputs["kernel"] = kernel_of(width, classes, tied, dtype)

    def measure(name: str, function: Any, interface: str, labels: Any, checked: bool) -> float:
        given = {**inputs, "labels": labels}
        step = make_step(function, given, VARIED, None, interface)
        seconds = seconds_per_call(step.run, step.wait, calls)
        line = f"  {interface:8}{name:20}{seconds * 1e3:8.2f} ms{seconds / bare:6.2f}x"
        print(f"{line}{step.peak_bytes() / 2**20:8.0f} MiB", end="", flush=True)
        if checked and options.check:
            reference = make_step(functools.partial(unfused, tied=tied), given, VARIED, None, usual)
            error = relative_error(step.run(), reference.run())
            print(f"  error {error:.0e}", end="")
            if dtype != "float16" and not error < MAX_ERROR:  # Unfused, float16 underflows.
                raise SystemExit("\nThe fused head disagrees with the unfused loss.")
        return seconds

    ours = functools.partial(kerasops.ops.linear_cross_entropy, transpose_kernel=tied)
    for interface in options.interfaces or [usual]:
        whole = measure("kerasops", ours, interface, labels, True)
        print()
        ignoring = functools.partial(ours, ignore_class=IGNORED)
        half = measure("half ignored", ignoring, interface, halved, True)
        print(f"  {half / whole:.2f} of the time", flush=True)
    for name, (function, interface) in peers().items() if options.peers else ():
        measure(name, functools.partial(function, tied=tied), interface, labels, False)
        print()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fused_head", description=__doc__)
    parser.add_argument("--shapes", nargs="+", type=int, default=range(len(SHAPES)))
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES[BACKEND])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--dense", action="store_true", help="a (width, classes) kernel")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--no-check", dest="check", action="store_false")
    options = parser.parse_args()
    with kerasops.kernel_mode("require"):
        for index in options.shapes:
            time_shape(*SHAPES[index], options)


if __name__ == "__main__":
    main()
