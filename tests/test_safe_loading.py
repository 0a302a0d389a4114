"""Nothing in a `.keras` file reaches a compiler, a loaded library or a shell."""

import contextlib
import copy
import json
import re
import sys
import zipfile

import keras
import numpy as np
import pytest

import kerasops
from kerasops.backends import backend
from kerasops.native import BuildError, loader, targets
from kerasops.ops.common import dispatch
from tests import harness
from tests.test_released_files import FILES, config_of

MARKER = "../marker $(true) -Dmarker"
# Keras refuses a slash in a name, and TensorFlow most other signs.
NAME_MARKER = "..-Dmarker" if harness.BACKEND == "tensorflow" else MARKER.partition("/")[2]
STARTS_CODE = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "ctypes.dlopen")


@pytest.fixture
def reached(monkeypatch):
    """The programs and libraries that were started, and the sources asked for as on a GPU."""
    started, sources, listening = [], [], [True]

    def listen(event, arguments):
        if listening and event in STARTS_CODE:
            started.append((event, arguments))

    def load(source, framework):
        sources.append(source)
        raise BuildError("this is a test.")

    monkeypatch.setattr(backend, "obstacle", lambda tensor: None)
    monkeypatch.setattr(loader, "load", load)
    monkeypatch.setattr(dispatch, "_load_failures", {})
    monkeypatch.setattr(dispatch, "_prepared", {})
    monkeypatch.setattr(dispatch, "_warned", True)
    sys.addaudithook(listen)
    with kerasops.kernel_mode("auto"):
        yield started, sources
    listening.clear()  # An audit hook cannot be removed.


def nodes(tree):
    if isinstance(tree, dict | list):
        yield tree
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from nodes(child)


def ours(config):
    def is_ours(node):
        return isinstance(node, dict) and str(node.get("registered_name")).startswith("kerasops>")

    return [node for node in nodes(config) if is_ours(node) and isinstance(node["config"], dict)]


def saved_with(config, path):
    with zipfile.ZipFile(FILES[-1]) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    return path


def test_a_model_asks_only_for_our_sources_whatever_its_names(reached, tmp_path):
    text = config_of(FILES[-1])
    for name in {node["config"]["name"] for node in ours(json.loads(text))}:
        text = re.sub(f'"{name}"(?!:)', json.dumps(name + NAME_MARKER), text)
    model = keras.saving.load_model(saved_with(json.loads(text), tmp_path / "named.keras"))
    model.jit_compile = False
    saved = np.load(FILES[-1].with_suffix(".npz"))
    model.test_on_batch(saved["x"], [saved[f"labels{i}"] for i in range(len(model.outputs))])
    started, sources = reached
    assert "marker" not in repr(started)
    assert len(sources) > 5
    assert set(sources) <= set(targets.kernel_sources())


def test_an_option_takes_no_text_but_its_own_words(reached):
    """A kernel's options are numbers, so any other text must be refused or be only a name."""
    taken = set()
    for node in ours(json.loads(config_of(FILES[-1]))):
        if node["module"] == "kerasops.models.temporal_shift":
            continue  # These layers only reshape and average.
        for option in [*node["config"], "source", "kernel"]:
            changed = copy.deepcopy(node)
            changed["config"][option] = MARKER
            with contextlib.suppress(TypeError, ValueError, KeyError):
                loaded = keras.saving.deserialize_keras_object(changed)
                if MARKER in repr(loaded.get_config()):
                    taken.add(option)
    assert taken <= {"name"}
    assert "marker" not in repr(reached)


def test_safe_mode_holds_inside_a_fused_head(tmp_path):
    config = json.loads(config_of(FILES[-1]))
    head = next(node for node in ours(config) if node["class_name"] == "FusedHead")
    code = keras.saving.serialize_keras_object(keras.layers.Lambda(lambda x: x))
    head["config"]["activation"] = code
    with pytest.raises((ValueError, TypeError), match="safe_mode=False"):
        keras.saving.load_model(saved_with(config, tmp_path / "lambda.keras"))
