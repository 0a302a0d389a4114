"""Times whole `model.fit` steps on a GPU, with kerasops and with stock Keras.

KERAS_BACKEND=torch python -m benchmarks.steps [gpt2 --batch 8]
"""

import argparse
import dataclasses
import gc
import math
import warnings
from typing import Any

import kerasops
from benchmarks.interfaces import forget_compiled
from benchmarks.steps import Workload
from benchmarks.steps.fit import Fit
from benchmarks.steps.gpt2 import Gpt2
from benchmarks.steps.heads import CornerNet, Segmentation
from benchmarks.steps.mlp import Mlp
from benchmarks.steps.tsm import Tsm

WORKLOADS: dict[str, Any] = {
    kind.__name__.lower(): kind for kind in (Gpt2, Tsm, CornerNet, Segmentation, Mlp)
}
VARIANTS = ["kerasops", "stock"]
LOSS_TOLERANCE = 0.01  # The variants round to bfloat16 in different places.


def parse(arguments: list[str] | None = None) -> tuple[list[Workload], argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("--only", choices=VARIANTS)
    parser.add_argument("--seconds", type=float, default=2, help="to time each model for")
    parser.add_argument(
        "--jit-compile", action="store_true", default="auto", help="torch.compile the step"
    )
    commands = parser.add_subparsers(dest="workload", help="all of them by default")
    for name, kind in WORKLOADS.items():
        command = commands.add_parser(name, help=kind.__doc__)
        for field in dataclasses.fields(kind):
            command.add_argument(
                f"--{field.name}", type=type(field.default), default=field.default, **field.metadata
            )
    options = parser.parse_args(arguments)
    if options.workload is None:
        return [kind() for kind in WORKLOADS.values()], options
    kind = WORKLOADS[options.workload]
    return [kind(*[getattr(options, field.name) for field in dataclasses.fields(kind)])], options


def figures(fit: Fit, seconds: float) -> str:
    step, peak = fit.seconds_per_step(seconds), fit.peak_bytes()
    return f"{step * 1e3:9.3f} ms{peak / 2**20:8.0f} MiB  first loss {fit.first_loss:.4f}"


def compare(workload: Workload, options: argparse.Namespace) -> None:
    print(workload)
    losses = []
    for variant in [options.only] if options.only else VARIANTS:
        forget_compiled()
        try:
            fit = Fit(workload, variant == "stock", options.jit_compile)
            outcome = figures(fit, options.seconds)
            losses.append(fit.first_loss)
            del fit
        except Exception as error:  # Each framework has a class of its own for this.
            if not any(sign in str(error).lower() for sign in ("out of memory", "exhausted")):
                raise
            outcome = "out of memory"
        print(f"  {variant:10}{outcome}", flush=True)
        gc.collect()
    if not all(math.isclose(loss, losses[0], rel_tol=LOSS_TOLERANCE) for loss in losses):
        raise SystemExit("The two models disagree on their first loss.")


def main() -> None:
    workloads, options = parse()
    # Users run under "auto", which may leave an op to the compiler. A failed build must not pass.
    warnings.filterwarnings("error", "kerasops falls back")
    with kerasops.kernel_mode("auto"):
        for workload in workloads:
            compare(workload, options)


if __name__ == "__main__":
    main()
