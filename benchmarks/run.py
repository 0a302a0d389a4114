"""Times the jobs on the current backend and prints a table."""

import argparse
import contextlib
import importlib
import json
import pkgutil
import re
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

import kerasops
from benchmarks import jobs
from benchmarks.interfaces import BACKEND, INTERFACES, Step, forget_compiled, make_step
from benchmarks.sampled import sampled_jobs
from benchmarks.timing import CALLS, copy_bandwidth, on_one_core, seconds_per_call

LOSS_SCALE = 2.0**15  # Without one, a mean's gradient underflows in float16.
MAX_ERROR = 0.01  # Two roundings to bfloat16.
MOST_PROBES = 1 << 22
PROBE_STRIDE = 1021  # A prime, so that it meets every column.
ROUND_SECONDS = 0.04  # Long enough to hide the wait at its end.


def listed_jobs(more: bool) -> Iterator[jobs.Job]:
    for found in pkgutil.iter_modules(jobs.__path__):
        module = importlib.import_module(f"benchmarks.jobs.{found.name}")
        yield from [*module.JOBS, *(getattr(module, "MORE_JOBS", []) if more else [])]


def probes(results: list[Any]) -> list[np.ndarray]:
    """Evenly spread elements of each tensor, on the host."""

    def probe(tensor: Any) -> np.ndarray:
        flat = ops.reshape(ops.stop_gradient(tensor), [-1])
        stride = 1 if flat.shape[0] <= MOST_PROBES else PROBE_STRIDE
        return ops.convert_to_numpy(ops.cast(flat[::stride], "float32"))

    return list(map(probe, results))


def relative_error(results: list[Any], expected: list[Any]) -> float:
    return _distance(probes(results), probes(expected))


def _distance(found: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """In the 1-norm: in the 2-norm, the labels' entries would hide the rest of a gradient."""
    pairs = zip(found, expected, strict=True)
    return float(np.max([np.abs(x - y).sum() / np.abs(y).sum() for x, y in pairs]))


def draw(job: jobs.Job) -> tuple[dict[str, Any], Any]:
    """The inputs and the upstream gradient."""
    inputs = jobs.make_all(job.inputs)
    upstream = job.upstream.make(len(inputs)) if job.upstream else None
    if upstream is None and job.varied and job.inputs[job.varied[0]].dtype == "float16":
        upstream = ops.convert_to_tensor(LOSS_SCALE)
    return inputs, upstream


def peers_of(job: jobs.Job) -> dict[str, Any]:
    return {
        name.removeprefix(f"{BACKEND}:"): peer
        for name, peer in job.peers.items()
        if ":" not in name or name.startswith(f"{BACKEND}:")
    }


class Trial:
    """One job, compiled for each interface and peer."""

    def __init__(self, job: jobs.Job, arguments: argparse.Namespace) -> None:
        self.job, self.arguments = job, arguments
        inputs, upstream = draw(job)
        forget_compiled()
        with kerasops.kernel_mode("off"):
            self.fallback = make_step(
                job.ours, inputs, job.varied, upstream, INTERFACES[BACKEND][0]
            )
        peers = peers_of(job) if arguments.peers else {}
        self.steps = {
            (interface, name): make_step(function, inputs, job.varied, upstream, interface)
            for interface in INTERFACES[BACKEND]
            if interface in (arguments.interfaces or [interface])
            for name, function in {"kerasops": job.ours, **peers}.items()
            # That one is slow to compile, and no faster than PyTorch's own function.
            if (interface, name) != ("compile", "Keras") or len(peers) == 1
        }

    def expected(self) -> list[np.ndarray]:
        with kerasops.kernel_mode("off"):
            return probes(self.fallback.run())

    def measure(self, expected: list[np.ndarray], bandwidth: float) -> None:
        job, floor = self.job, self.job.floor_bytes / bandwidth
        target = f", target {job.target}x" if job.target else ""
        print(f"{job.name}: floor {floor * 1e6:.0f} us{target}")
        for (interface, name), step in self.steps.items():
            error = _distance(probes(step.run()), expected)
            seconds, peak_bytes = self.seconds(step), step.peak_bytes()
            print(
                f"  {interface:8}{name:20}{seconds * 1e6:8.0f} us{seconds / floor:8.2f}x"
                f"{peak_bytes / 2**20:8.0f} MiB  error {error:.0e}",
                flush=True,
            )
            if name == "kerasops" and not error < MAX_ERROR:
                raise SystemExit(f"{job.name}: the kernels disagree with the fallback.")
            if self.arguments.save:
                result = {"job": job.name, "floor": floor, "target": job.target, "name": name}
                result.update(
                    interface=f"{BACKEND} {interface}", seconds=seconds, peak_bytes=peak_bytes
                )
                with open(self.arguments.save, "a") as file:
                    print(json.dumps(result), file=file)

    def seconds(self, step: Step) -> float:
        with on_one_core() if self.arguments.one_core else contextlib.nullcontext():
            start = time.perf_counter()
            step.wait(step.run())
            calls = min(CALLS, 1 + int(ROUND_SECONDS / (time.perf_counter() - start)))
            return seconds_per_call(step.run, step.wait, calls)


def chosen_jobs(arguments: argparse.Namespace) -> list[jobs.Job]:
    found = (
        sampled_jobs(arguments.sample, arguments.seed, arguments.mebibytes)
        if arguments.sample
        else listed_jobs(arguments.more)
    )
    # Only torch has views.
    usable = [j for j in found if BACKEND == "torch" or not any(x.view for x in j.inputs.values())]
    return [job for job in usable if re.search(arguments.match, job.name)]


def run(arguments: argparse.Namespace) -> None:
    bandwidth = copy_bandwidth()
    version = importlib.import_module(BACKEND).__version__
    print(f"== {BACKEND} {version}, Keras {keras.__version__}, copy {bandwidth / 1e12:.2f} TB/s")
    with kerasops.kernel_mode("require"):
        for job in chosen_jobs(arguments):
            trial = Trial(job, arguments)
            trial.measure(trial.expected(), bandwidth)
            del trial  # The next job needs its memory.
