"""Which GPU architectures to build for."""

import ctypes
import functools
import os
import re
import sys

from kerasops.native import BuildError

# Code for sm_XY also runs on later GPUs with the same X.
SUPPORTED = ("sm_75", "sm_80", "sm_90", "sm_100", "sm_120")
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # Values of CUdevice_attribute.


def _number(architecture: str) -> int:
    return int(architecture.partition("_")[2])


def parse(text: str) -> tuple[str, ...]:
    """Reads a list such as `sm_80,9.0,compute_75`; `compute_` means PTX."""
    architectures = set()
    for word in re.split(r"[,;\s]+", text.strip().lower()):
        match = re.fullmatch(r"(sm_|compute_)?(\d+)\.?(\d)", word)
        if not match:
            raise BuildError(f"a GPU architecture must look like sm_90. Received: {word!r}.")
        architectures.add(_supported(f"{match[1] or 'sm_'}{match[2]}{match[3]}"))
    return tuple(sorted(architectures))


def _supported(architecture: str) -> str:
    if _number(architecture) < _number(SUPPORTED[0]):
        raise BuildError(
            f"{architecture} is older than {SUPPORTED[0]}, the oldest GPU that the kernels "
            "support. Hide it with CUDA_VISIBLE_DEVICES, or set KERASOPS_KERNELS=off."
        )
    return architecture


@functools.cache
def installed() -> tuple[str, ...]:
    """The architectures of the visible GPUs."""
    if sys.platform != "linux":
        raise BuildError(f"the kernels need Linux, and this is {sys.platform}.")
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise BuildError("no NVIDIA driver was found.") from error

    def query(function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(result), *arguments)
        return result.value

    if driver.cuInit(0) or not (count := query("cuDeviceGetCount")):
        raise BuildError("the NVIDIA driver sees no GPU.")
    devices = [query("cuDeviceGet", index) for index in range(count)]
    names = {
        f"sm_{query('cuDeviceGetAttribute', _CAPABILITY_MAJOR, device)}"
        f"{query('cuDeviceGetAttribute', _CAPABILITY_MINOR, device)}"
        for device in devices
    }
    return tuple(sorted(names))


def chosen() -> tuple[str, ...]:
    """Those in `KERASOPS_CUDA_ARCHS`, or else the visible GPUs'."""
    requested = os.environ.get("KERASOPS_CUDA_ARCHS")
    return parse(requested) if requested else tuple(map(_supported, installed()))


def for_building_ahead() -> tuple[str, ...]:
    if not os.environ.get("KERASOPS_CUDA_ARCHS"):
        try:
            installed()
        except BuildError:
            return SUPPORTED
    return chosen()


def check_chosen() -> None:
    """Raises if no visible GPU could run the code, which CUDA would tell only at a launch."""

    def runs(built: str, gpu: str) -> bool:
        return covers(built, gpu) or ("compute_" in built and _number(built) <= _number(gpu))

    if not any(runs(built, gpu) for built in chosen() for gpu in installed()):
        raise BuildError(
            f"KERASOPS_CUDA_ARCHS names {', '.join(chosen())}, but this machine has "
            f"{', '.join(installed())}. Add that to the variable, or unset it."
        )


def covers(built: str, needed: str) -> bool:
    """Whether code built for one architecture serves another."""
    if "compute_" in built + needed:
        return built == needed
    return _number(built) // 10 == _number(needed) // 10 and _number(built) <= _number(needed)
