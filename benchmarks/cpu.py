"""Times the fallbacks and their peers on the CPU, at two sizes ten times apart.

KERAS_BACKEND=torch python -m benchmarks.cpu
"""

import argparse
import ctypes
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kerasops
from benchmarks.interfaces import BACKEND, Step, make_step
from benchmarks.jobs import (
    Job,
    cross_entropy,
    gaussian_focal,
    half_squared_error,
    list_hinge,
    margin_ranking,
    multi_margin,
    pooling,
    softmax,
    temporal_shift,
)
from benchmarks.jobs.pooling import FIRST, LAST
from benchmarks.run import MAX_ERROR, draw, peers_of, relative_error
from benchmarks.timing import seconds_per_call

# What `model.fit` uses without a GPU.
INTERFACE = {"torch": "eager", "tensorflow": "graph", "jax": "jit"}[BACKEND]
GROWTH = 10
# One heap that keeps its pages. Else only the large size would pay for fresh ones in each call.
ENVIRONMENT = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
}
# From a scale to a job. Where the cost could outgrow one axis, that is the axis that grows.
SCALED_JOBS: list[Callable[[int], Job]] = [
    lambda n: cross_entropy.job((1024, 1000 * n), "float32", None),
    lambda n: cross_entropy.job((1024, 1000 * n), "float32", None, ignore_class=0),
    lambda n: cross_entropy.job((50_000 * n, 21), "float32", None),
    lambda n: softmax.job((1024, 1000 * n), "float32", None),
    lambda n: half_squared_error.job((1024, 1000 * n), "float32", None),
    lambda n: multi_margin.job((1024, 1000 * n), "float32", None),
    lambda n: margin_ranking.job(500_000 * n, "float32", None),
    lambda n: gaussian_focal.job((n, 128, 128, 80), "float32", None),
    lambda n: list_hinge.pairwise_job(1024 * n, 32),
    lambda n: list_hinge.multi_label_job(32, 100 * n, 4),
    lambda n: temporal_shift.job((8 * n, 28, 28, 128), "float32", LAST, None),
    lambda n: temporal_shift.job((8 * n, 128, 28, 28), "float32", FIRST, None),
    lambda n: pooling.corner_job((2, 64 * n, 64, 128), "float32", "top", LAST, None),
    lambda n: pooling.corner_job((2, 128, 64, 64 * n), "float32", "left", FIRST, None),
    lambda n: pooling.center_job("float32", LAST, (2, 64 * n, 64, 128)),
]


def resident_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def measure(step: Step) -> tuple[float, int]:
    """The process's CPU time, which other work disturbs least, and the peak above the inputs."""
    wait = step.wait if BACKEND == "jax" else lambda _: None  # The others do not run ahead.
    seconds = seconds_per_call(step.run, wait, calls=3, clock=time.process_time)
    return seconds, step.peak_bytes() if BACKEND == "jax" else peak_resident_bytes(step.run)


def peak_resident_bytes(run: Callable[[], object]) -> int:
    """Above those before. torch keeps no count of its memory here, nor TensorFlow on all CPUs."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident_bytes("VmRSS")
    run()
    return resident_bytes("VmHWM") - before


def measure_all(job: Job) -> dict[str, tuple[float, int]]:
    inputs, upstream = draw(job)
    results: dict[str, tuple[float, int]] = {}
    expected: list[Any] = []
    for name, function in {"kerasops": job.ours, **peers_of(job)}.items():
        step = make_step(function, inputs, job.varied, upstream, INTERFACE)
        expected = expected or step.run()
        if not relative_error(step.run(), expected) < MAX_ERROR:
            raise SystemExit(f"{job.name}: kerasops and {name} disagree.")
        results[name] = measure(step)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--match", default="", help="a regular expression for job names")
    pattern = parser.parse_args().match
    if not ENVIRONMENT.items() <= os.environ.items():  # These are read when a process starts.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **ENVIRONMENT})
    print(f"== {BACKEND} {INTERFACE}, one core. In brackets, kerasops's time over the peer's.")
    with kerasops.kernel_mode("off"):
        for scaled in SCALED_JOBS:
            if not re.search(pattern, scaled(1).name):
                continue
            print(f"{scaled(1).name}, then {scaled(GROWTH).name}")
            sizes = [measure_all(scaled(scale)) for scale in (1, GROWTH)]
            for name in sizes[0]:
                cells = [
                    f"{size[name][0] * 1e3:9.2f} ms ({size['kerasops'][0] / size[name][0]:5.2f})"
                    f"{size[name][1] / 2**20:6.0f} MiB"
                    for size in sizes
                ]
                growth = sizes[1][name][0] / sizes[0][name][0]
                print(f"  {name:20}{''.join(cells)}  time x{growth:.0f}", flush=True)


if __name__ == "__main__":
    main()
