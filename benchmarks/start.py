"""Times the first build, and what kerasops adds to the start of a process once it is built.

KERAS_BACKEND=torch python -m benchmarks.start [--build]
"""

import argparse
import importlib
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any


def seconds_of(run: Callable[[], object], clock: Callable[[], float]) -> float:
    start = clock()
    run()
    return clock() - start


def first_calls(stock: bool, clock: Callable[[], float]) -> tuple[float, float]:
    """The import and the first loss with its gradient, in a process whose device is awake."""
    import keras
    import numpy as np

    from benchmarks.interfaces import BACKEND, INTERFACES, make_step

    inputs = {
        "labels": keras.ops.convert_to_tensor(np.zeros(256, "int32")),
        "logits": keras.ops.convert_to_tensor(np.zeros((256, 1000), "float32")),
    }

    def call(loss: Any) -> None:
        def function(labels: Any, logits: Any) -> Any:
            return loss(labels, logits)

        step = make_step(function, inputs, ["logits"], None, INTERFACES[BACKEND][0])
        float(keras.ops.stop_gradient(step.run()[0]))

    call(lambda labels, logits: keras.ops.sum(logits * logits))
    if stock:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return 0.0, seconds_of(lambda: call(loss), clock)
    importing = seconds_of(lambda: importlib.import_module("kerasops"), clock)
    loss = sys.modules["kerasops"].losses.SoftmaxCrossEntropy()
    return importing, seconds_of(lambda: call(loss), clock)


def time_warm_start(repeats: int, clock: Callable[[], float]) -> None:
    """With an empty cache the first process builds, which the median of three leaves out."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes:
        for name in ("kerasops", "stock"):
            runs = processes.map(first_calls, [name == "stock"] * repeats, [clock] * repeats)
            importing, calling = map(statistics.median, zip(*runs, strict=True))
            print(f"{name:10}import {importing:.3f} s, first call {calling:.3f} s", flush=True)


def cpu_time_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_build(architecture: str, in_turn: bool) -> None:
    """In turn, the slowest library says how long all would take with a core for each."""
    from kerasops.backends import backend
    from kerasops.native import cache, targets

    with tempfile.TemporaryDirectory() as empty:
        os.environ["KERASOPS_CACHE"] = empty
        kernels = [targets.kernels(source, [architecture]) for source in targets.kernel_sources()]
        libraries = [*kernels, backend.binding()]
        if in_turn:
            for library in libraries:
                seconds = seconds_of(partial(cache.build, [library]), cpu_time_of_children)
                print(f"{seconds:5.1f} s of CPU time for {library.title}", flush=True)
        else:
            seconds = seconds_of(partial(cache.build, libraries), time.time)
            print(f"{seconds:.0f} s on {len(os.sched_getaffinity(0))} cores")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start", description=__doc__)
    parser.add_argument(
        "--build", nargs="?", const="sm_90", metavar="ARCH", help="time the first build instead"
    )
    parser.add_argument("--repeats", type=int, default=3, help="of the warm start")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    if options.build:
        time_build(options.build, in_turn=options.cpu_time)
    else:
        time_warm_start(options.repeats, time.process_time if options.cpu_time else time.time)


if __name__ == "__main__":
    main()
