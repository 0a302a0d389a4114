"""Loads kernel libraries and hands their tables to a framework's binding."""

import ctypes
import glob
import threading
from pathlib import Path
from typing import Protocol

from kerasops.native import BuildError, cache, gpus, targets
from kerasops.native.signature import Signature

signatures: dict[str, Signature] = {}
_libraries: dict[Path, ctypes.CDLL] = {}
_lock = threading.Lock()


class Framework(Protocol):
    def binding(self) -> targets.Target:
        """The library that registers kernels with the framework."""

    def register(self, signature: Signature, binding: ctypes.CDLL) -> None:
        """Does the part of a kernel's registration that is in Python."""


def kernel_target(source: Path) -> targets.Target:
    """A cached library that serves this machine's GPUs, or else one to build for them."""
    needed, prefix = gpus.chosen(), targets.kernel_prefix(source)
    # `Path.glob` would raise on a folder that we may not enter.
    for name in sorted(glob.glob(f"{prefix}*.so", root_dir=targets.cache_directory())):
        built = name.removeprefix(prefix).removesuffix(".so").split("-")
        if all(any(gpus.covers(have, need) for have in built) for need in needed):
            return targets.kernels(source, built)
    return targets.kernels(source, needed)


def load(source: Path, framework: Framework) -> None:
    """Makes the kernels of one source file callable, building them first if need be."""
    with _lock:
        if source in _libraries:
            return
        wanted = [kernel_target(source), framework.binding()]
        cache.build(wanted)
        library, binding = map(_open, wanted)
        library.kerasops_table.restype = ctypes.c_void_p
        library.kerasops_launches.restype = ctypes.c_int64
        library.kerasops_describe.restype = ctypes.c_char_p
        library.kerasops_device_problem.restype = ctypes.c_char_p
        binding.kerasops_register.restype = ctypes.c_char_p

        described = list(map(Signature.from_json, library.kerasops_describe().splitlines()))
        if not described[0].on_host:
            _check_device(library, wanted[0])
        # TensorFlow would abort the process.
        if taken := [each.name for each in described if each.name in signatures]:
            raise BuildError(f"{source.name} uses the names {taken}, which other kernels have.")
        if problem := binding.kerasops_register(ctypes.c_void_p(library.kerasops_table())):
            raise BuildError(f"{wanted[0].title} could not be registered: {problem.decode()}.")
        for signature in described:
            framework.register(signature, binding)
            signatures[signature.name] = signature
        _libraries[source] = library


def kernel_launches() -> int:
    """How many kernel calls this process has made. A replayed CUDA graph makes none.

    Example:

    >>> before = kerasops.kernel_launches()
    >>> with kerasops.kernel_mode("off"):
    ...     y = kerasops.ops.softmax([1.0, 2.0])
    >>> kerasops.kernel_launches() - before
    0
    """
    return sum(library.kerasops_launches() for library in list(_libraries.values()))


def _check_device(library: ctypes.CDLL, target: targets.Target) -> None:
    if problem := library.kerasops_device_problem():
        raise BuildError(
            f"{target.title} cannot run here ({problem.decode()}). Update the NVIDIA driver, or "
            "set CUDA_HOME to a toolkit that it supports and empty the folder "
            f"{targets.cache_directory()}."
        )
    gpus.check_chosen()


def _open(target: targets.Target) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(target.path))
    except OSError as error:
        raise BuildError(
            f"{target.title} did not load ({error}). If it was built elsewhere, delete "
            f"{target.path} to build it here. If its file system forbids running code, set "
            "KERASOPS_CACHE. If libstdc++ is too old, update that or set CXX to an older g++."
        ) from error
