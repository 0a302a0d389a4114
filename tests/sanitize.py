"""Runs every kernel regime, bad labels and malformed raw calls under NVIDIA's compute-sanitizer.

    python -m tests.sanitize memcheck|racecheck|initcheck|synccheck [pytest's arguments]

It needs a GPU and PyTorch. `KERASOPS_CUDA_ARCHS=compute_75` checks the code without clusters.
"""

import argparse
import os
import sys

OURS = ["--kernel-name", "kernel_substring=kerasops"]
TOOLS = {
    "memcheck": [*OURS, "--padding", "4096"],  # Else an overrun might land in the next tensor.
    "racecheck": OURS,
    "initcheck": [],  # It must see PyTorch's kernels fill our inputs.
    "synccheck": OURS,
}
# On Hopper, initcheck does not see its bulk stores, and racecheck aborts beside its kernels.
WITHOUT_CUBLAS = ("initcheck", "racecheck")
TESTS = [
    "tests/test_regimes.py",
    "tests/test_raw_ops.py",
    # No shared case has a frame before its clip.
    "tests/test_temporal_shift.py::test_stream_in_pieces_equals_the_whole_clip",
]
ENVIRONMENT = {
    "KERAS_BACKEND": "torch",
    "KERASOPS_KERNELS": "require",
    # A tensor in PyTorch's pool has no bounds, and holds old values, as far as the tools can see.
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
}


def pytest_configure():
    """As a plugin, it moves the fused head's matmuls to the host, to keep cuBLAS from the tools."""
    import torch

    def on_host(multiply):
        def call(*operands, out=None, out_dtype=None):
            product = multiply(*[x.cpu().float() for x in operands])
            if out is None:
                return product.to(out_dtype or operands[-1].dtype).to(operands[-1].device)
            return out.copy_(product)

        return call

    torch.mm, torch.addmm = on_host(torch.mm), on_host(torch.addmm)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=TOOLS)
    parser.add_argument("rest", nargs=argparse.REMAINDER, help="for pytest")
    given = parser.parse_args()
    command = ["compute-sanitizer", "--tool", given.tool, *TOOLS[given.tool]]
    command += ["--error-exitcode", "1", "--print-limit", "20", "--show-backtrace", "device"]
    command += [sys.executable, "-m", "pytest", *TESTS, *given.rest]
    command += ["-p", "tests.sanitize"] if given.tool in WITHOUT_CUBLAS else []
    os.execvpe(command[0], command, {**os.environ, **ENVIRONMENT})


if __name__ == "__main__":
    main()
