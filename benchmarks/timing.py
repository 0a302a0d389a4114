"""Wall-clock timing, and the copy bandwidth that sets the floor."""

import contextlib
import ctypes
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

CALLS = 20


def seconds_per_call(
    run: Callable[[], Any],
    wait: Callable[[Any], object],
    calls: int = CALLS,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """The median of at least 3 rounds of calls between synchronisations, after one to warm up."""
    rounds: list[float] = []
    while len(rounds) < 4 or sum(rounds[1:]) < 0.05:
        start = clock()
        for _ in range(calls - 1):
            run()
        wait(run())
        rounds.append(clock() - start)
    return statistics.median(rounds[1:]) / calls


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """torch's backward pass has its own thread, and a virtual machine is slow to wake a core."""
    cores = os.sched_getaffinity(0)

    def allow(chosen: set[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), chosen)

    allow({max(cores)})
    try:
        yield
    finally:
        allow(cores)


def copy_bandwidth() -> float:
    """Bytes read plus bytes written per second, from the driver, so the same on every backend."""
    driver, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(1 << 30)
    context, source, target = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with status {status}. The benchmarks need a GPU.")

    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    for buffer in (source, target):
        call("cuMemAlloc_v2", ctypes.byref(buffer), size)
    seconds = seconds_per_call(
        lambda: call("cuMemcpyDtoD_v2", target, source, size), lambda _: call("cuCtxSynchronize")
    )
    for buffer in (source, target):
        call("cuMemFree_v2", buffer)
    return 2 * size.value / seconds
