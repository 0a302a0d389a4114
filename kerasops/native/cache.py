"""Compiles the libraries that the cache lacks."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from kerasops.native import BuildError
from kerasops.native.targets import Target

_OUTPUT_SHOWN = 4000
_CHECKSUM_BYTES = 32


def holds(target: Target) -> bool:
    """Whether the library is there and whole. Loading a damaged one could crash the process."""
    try:
        content = target.path.read_bytes()
    except OSError:
        return False
    return content[-_CHECKSUM_BYTES:] == _checksum(content[:-_CHECKSUM_BYTES])


def _checksum(library: bytes) -> bytes:
    """Follows the library in its file, where the dynamic loader does not look."""
    return hashlib.sha256(library).digest()


def build(targets: Sequence[Target]) -> None:
    missing = [(target, target.command()) for target in targets if not holds(target)]
    if not missing:
        return
    from rich import console, progress  # Slow to import, and a warm start does not need it.

    stderr = console.Console(stderr=True)
    titles = ", ".join(target.title for target, _ in missing)
    stderr.print(f"kerasops: building {titles}. This happens once.", soft_wrap=True)
    display = progress.Progress(
        progress.SpinnerColumn(finished_text="✓"),
        progress.TextColumn("{task.description}"),
        progress.TimeElapsedColumn(),
        console=stderr,
    )

    def build_one(target: Target, command: list[str]) -> None:
        task = display.add_task(target.title, total=1)
        _compile(target, command)
        display.advance(task)

    with display, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for job in [pool.submit(build_one, *item) for item in missing]:
            job.result()


def _compile(target: Target, command: list[str]) -> None:
    """Only a finished library gets its final name, and only one process builds it."""
    folder = target.path.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target.path}.lock"):
            if holds(target):
                return
            prefix = f"{target.path.name}.building-"
            for left_by_killed_build in folder.glob(f"{prefix}*"):
                shutil.rmtree(left_by_killed_build, ignore_errors=True)
            with tempfile.TemporaryDirectory(dir=folder, prefix=prefix) as scratch:
                output = Path(scratch) / target.path.name
                subprocess.run(
                    [*command, "-o", output],
                    check=True,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    errors="replace",
                )
                library = output.read_bytes()
                output.write_bytes(library + _checksum(library))
                output.replace(target.path)
    except subprocess.CalledProcessError as error:
        raise BuildError(
            f"{target.title} did not compile. It needs g++ 11 or later, and nvcc 12.1 or later "
            "(12.8 for Blackwell): run `pip install 'kerasops[cuda]'` and unset CUDA_HOME, or "
            "set CUDA_HOME and CXX.\n"
            f"$ {shlex.join(command)}\n{error.stdout[:_OUTPUT_SHOWN]}"
        ) from None
    except (OSError, NotImplementedError) as error:  # The latter: a file system without locks.
        raise BuildError(
            f"{target.title} could not be written to {folder} ({error}). Set KERASOPS_CACHE to a "
            "folder that you can write to."
        ) from error
