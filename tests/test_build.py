"""The compiler, the cache and the command line."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import keras
import numpy as np
import pytest

import kerasops
from kerasops.backends import backend
from kerasops.native import BuildError, cache, gpus, loader, targets
from kerasops.ops.common import dispatch
from tests import harness

pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.skipif(harness.ON_KERNELS, reason="needs a machine without a GPU"),
]
HOST_KERNEL = Path(__file__).with_name("host_kernel.cu")
# Builds with a "compiler" that logs each start and then takes a while. Keras is left unimported.
BUILDER = """
import pathlib, sys, types
sys.modules["kerasops"] = package = types.ModuleType("kerasops")
package.__path__ = [sys.argv[1]]
from kerasops.native import cache, targets
folder, script = pathlib.Path(sys.argv[2]), 'echo >>"$0"; printf a >"$3"; sleep $1; printf b >>"$3"'
command = ["sh", "-c", script, str(folder / "starts"), sys.argv[3]]
cache.build([targets.Target("it", folder / "it.so", lambda: command)])
assert (folder / "it.so").read_bytes().startswith(b"ab")
"""


def builder(folder, seconds):
    return ["-c", BUILDER, kerasops.__path__[0], str(folder), str(seconds)]


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setenv("KERASOPS_CUDA_ARCHS", "sm_90")
    monkeypatch.setattr(backend, "obstacle", lambda tensor: None)
    monkeypatch.setattr(dispatch, "_load_failures", {})
    monkeypatch.setattr(dispatch, "_warned", False)


@pytest.fixture
def unoptimised(monkeypatch, pytestconfig):
    """Such kernels compile three times as fast. They have their own cache, so that none is run."""
    monkeypatch.setenv("KERASOPS_CACHE", str(pytestconfig.cache.mkdir("unoptimised-kernels")))
    monkeypatch.delenv("CUDA_HOME", raising=False)  # An older nvcc lacks this flag.
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "--Ofast-compile=max -Xcompiler=-O0")


def assert_trains_after_one_warning(message):
    model = keras.Sequential([keras.layers.Dense(4), kerasops.layers.Softmax()])
    model.compile("sgd", kerasops.losses.SoftmaxCrossEntropy())
    with pytest.warns(RuntimeWarning, match=message) as caught:
        losses = model.fit(np.eye(4), np.arange(4), epochs=2, verbose=0).history["loss"]
    assert [warning.category for warning in caught].count(RuntimeWarning) == 1
    assert losses[1] < losses[0]
    with kerasops.kernel_mode("require"), pytest.raises(RuntimeError, match=message):
        model.train_on_batch(np.eye(4), np.arange(4))


@pytest.mark.parametrize("source", targets.kernel_sources(), ids=lambda source: source.stem)
def test_kernels_compile(source, unoptimised):
    """With clusters down to machine code, and without them to PTX."""
    target = targets.kernels(source, ["compute_75", "sm_90"])
    cache.build([target])
    assert cache.holds(target)


def test_no_compiler(as_if_on_a_gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("KERASOPS_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_trains_after_one_warning("no-such-compiler was not found. Install g")


def test_compiler_fails(as_if_on_a_gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("KERASOPS_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "false")
    assert_trains_after_one_warning("did not compile")


def test_cache_cannot_be_written(as_if_on_a_gpu, monkeypatch):
    monkeypatch.setenv("KERASOPS_CACHE", f"{__file__}/cache")
    assert_trains_after_one_warning("Set KERASOPS_CACHE")


def test_cache_cannot_be_searched(as_if_on_a_gpu, monkeypatch, tmp_path):
    """A name that is too long fails as another user's home does, and for root too."""
    monkeypatch.setenv("KERASOPS_CACHE", str(tmp_path / ("x" * 300)))
    assert_trains_after_one_warning("Set KERASOPS_CACHE")


def test_file_system_without_locks(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "FileLock", Mock(side_effect=NotImplementedError("no flock")))
    with pytest.raises(BuildError, match=r"no flock.*Set KERASOPS_CACHE"):
        cache.build([targets.Target("it", tmp_path / "it.so", list)])


@pytest.mark.parametrize(
    ("built", "fits"),
    [("sm_80", True), ("compute_75", True), ("sm_75,sm_90", False), ("compute_90", False)],
)
def test_architectures_must_suit_a_visible_gpu(built, fits, monkeypatch):
    monkeypatch.setenv("KERASOPS_CUDA_ARCHS", built)
    monkeypatch.setattr(gpus, "installed", lambda: ("sm_61", "sm_89"))
    with nullcontext() if fits else pytest.raises(BuildError, match="machine has sm_61, sm_89"):
        gpus.check_chosen()


def test_two_kernels_cannot_share_a_name(monkeypatch):
    monkeypatch.setenv("KERASOPS_CUDA_ARCHS", "sm_80")
    monkeypatch.setattr(loader, "_libraries", {})
    monkeypatch.setattr(loader, "signatures", {"host_affine": None})
    with pytest.raises(BuildError, match=r"uses the names \['host_affine'\]"):
        loader.load(HOST_KERNEL, backend)


def test_unsupported_gpu(as_if_on_a_gpu, monkeypatch):
    monkeypatch.delenv("KERASOPS_CUDA_ARCHS")
    monkeypatch.setattr(gpus, "installed", lambda: ("sm_70",))
    assert_trains_after_one_warning("sm_70 is older than sm_75")


def test_driver_too_old(as_if_on_a_gpu):
    """To the CUDA runtime, no driver and an old one are the same."""
    with pytest.raises(BuildError, match="Update the NVIDIA driver"):
        loader.load(targets.kernel_source("label_error"), backend)


def test_cache_from_elsewhere_loads_without_a_compiler(tmp_path):
    built = [targets.kernels(HOST_KERNEL, ["sm_80"]), backend.binding()]
    cache.build(built)
    for target in built:
        (tmp_path / target.path.name).write_bytes(target.path.read_bytes())
    program = f"""
from tests.test_bindings import *
loader.load(Path({str(HOST_KERNEL)!r}), backend)
print(harness.evaluate(sum_of_triples, {{"x": X}}).sum())"""
    environment = {"KERASOPS_CACHE": tmp_path, "KERASOPS_CUDA_ARCHS": "8.9", "CXX": "none"}
    assert float(harness.python("-c", program, **environment).stdout) == 3 * sum(range(30))


@pytest.mark.parametrize("damage", [lambda c: b"", lambda c: c[:-1], lambda c: b"x" + c[1:]])
def test_damaged_library_is_built_again(damage, tmp_path):
    harness.python(*builder(tmp_path, 0))
    library = tmp_path / "it.so"
    library.write_bytes(damage(library.read_bytes()))
    harness.python(*builder(tmp_path, 0))
    assert (tmp_path / "starts").read_text() == "\n\n"


def test_eight_processes_build_once(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: harness.python(*builder(tmp_path, 1)), range(8)))
    assert (tmp_path / "starts").read_text() == "\n"


def test_killed_build_leaves_nothing_behind(tmp_path):
    process = subprocess.Popen([sys.executable, *builder(tmp_path, 60)], start_new_session=True)
    while not list(tmp_path.glob("*/it.so")) and process.poll() is None:
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert not (tmp_path / "it.so").exists()
    harness.python(*builder(tmp_path, 0))
    assert {path.name for path in tmp_path.iterdir()} <= {"it.so", "it.so.lock", "starts"}


def test_names_change_with_what_was_built(tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "SOURCES", tmp_path)
    (tmp_path / "a.cc").write_text('#include "a.h"')

    def name(version, header):
        (tmp_path / "a.h").write_text(header)
        return targets.binding("jax", version, ["a.cc"], list).path.name

    assert len({name("1", "x"), name("1", "x"), name("2", "x"), name("1", "y")}) == 3


def test_spellings_of_architectures():
    assert gpus.parse("8.0; SM_90,compute_75 120") == ("compute_75", "sm_120", "sm_80", "sm_90")
    with pytest.raises(BuildError, match=r"like sm_90. Received: 'hopper'"):
        gpus.parse("hopper")


def test_info_says_why():
    output = harness.python("-m", "kerasops", "info").stdout
    assert "keras.ops, since the computation is not on a CUDA GPU" in output


def test_build_needs_no_gpu(unoptimised):
    result = harness.python("-m", "kerasops", "build", "--arch", "sm_90,compute_75")
    assert "compute_75, sm_90" in result.stdout
    for source in targets.kernel_sources():
        assert cache.holds(targets.kernels(source, ["compute_75", "sm_90"]))
