"""A trained model exports with default settings, and runs on a CPU without kerasops or Keras."""

import keras
import numpy as np
import pytest

import kerasops
from tests import harness, models

FORMATS = {
    "tensorflow": ["tf_saved_model", "onnx", "litert"],
    "torch": ["torch", "onnx", "litert"],
    "jax": ["tf_saved_model", "onnx"],
}
# Each reads `path` and `x`, and sets `y`.
READERS = {
    "tf_saved_model": """
import tensorflow as tf
model = tf.saved_model.load(path)
y = model.serve(x)""",
    "onnx": """
import onnxruntime
session = onnxruntime.InferenceSession(path)
(y,) = session.run(None, {session.get_inputs()[0].name: x})""",
    "litert": """
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(path)
runner = interpreter.get_signature_runner()
(y,) = runner(**dict.fromkeys(runner.get_input_details(), x)).values()""",
    "torch": """
import torch, torch.export.passes
program = torch.export.passes.move_to_device_pass(torch.export.load(path), "cpu")
y = program.module()(torch.tensor(x)).detach()""",
}
SUFFIXES = {"litert": ".tflite", "torch": ".pt2", "onnx": ".onnx"}
PROGRAM = """
import sys, numpy as np
sys.modules["kerasops"] = sys.modules["keras"] = None
path, x = sys.argv[1], np.load(sys.argv[2] + "/x.npy")
{}
np.save(sys.argv[2] + "/y.npy", y)"""


def run_exported(model, format, x, tmp_path):
    path = tmp_path / f"model{SUFFIXES.get(format, '')}"
    options = {}
    if (harness.BACKEND, format) == ("jax", "tf_saved_model") and harness.ON_KERNELS:
        # Else Keras exports any model for the GPU alone.
        options = {"jax2tf_kwargs": {"native_serialization_platforms": ("cpu", "cuda")}}
    model.export(str(path), format, verbose=False, **options)
    np.save(tmp_path / "x.npy", x)
    # PyTorch needs the weights' device to load them, with or without kerasops.
    devices = {} if format == "torch" else {"CUDA_VISIBLE_DEVICES": ""}
    harness.python("-c", PROGRAM.format(READERS[format]), path, tmp_path, **devices)
    return np.load(tmp_path / "y.npy")


@pytest.fixture(scope="module")
def trained():
    model = models.network()
    model.compile("sgd", "mse")
    with harness.expect_launches():
        model.fit(models.clips(4), np.ones((4, 3, 5, models.CLASSES)), verbose=0)
    return model


@pytest.mark.parametrize("format", FORMATS[harness.BACKEND])
def test_export(trained, format, tmp_path):
    if (harness.BACKEND, format) == ("torch", "litert"):
        pytest.importorskip("litert_torch", reason="too large for the dev extra")
        trained.zero_grad()  # Keras moves the weights to the CPU, but not their gradients.
    x = models.clips(
        1 if harness.BACKEND == "torch" and format != "onnx" else 2
    )  # There Keras fixes the batch size at 1.
    expected = trained.predict_on_batch(x)
    # A GPU multiplies in tf32.
    tolerance = 5e-3 if harness.ON_KERNELS else 1e-5
    np.testing.assert_allclose(run_exported(trained, format, x, tmp_path), expected, atol=tolerance)
    with harness.expect_launches():  # A new size, as XLA would replay the old one's launches.
        trained.predict_on_batch(models.clips(5 + FORMATS[harness.BACKEND].index(format)))


@pytest.mark.backend("torch")
@pytest.mark.parametrize("format", ["torch", "onnx"])
def test_decoding_exports_with_all_its_rounds(format, tmp_path):
    """The other backends' tracers record a loop by themselves."""
    maps, x = keras.Input((3, 24, 4)), np.stack([models.chained_boxes(count) for count in (5, 2)])
    model, images = keras.Model(maps, models.decoded(maps)), 2 if format == "onnx" else 1
    model(x)
    expected = [[0.5, 4.5, 8.5, -1, -1, -1], [0.5, -1, -1, -1, -1, -1]]
    assert run_exported(model, format, x[:images], tmp_path)[..., 0].tolist() == expected[:images]


@pytest.mark.backend("torch")
def test_torch_export_called_directly(trained):
    torch, x = harness.torch, harness.tensor(models.clips(3))
    program = torch.export.export(trained, (x,))
    assert "kerasops" not in {getattr(node.target, "namespace", "") for node in program.graph.nodes}
    torch.testing.assert_close(program.module()(x), trained(x))


def test_loss_function_in_a_model_exports_to_onnx(tmp_path):
    labels, scores = keras.Input((), dtype="int32"), keras.Input((3,))
    model = keras.Model([labels, scores], kerasops.ops.softmax_cross_entropy(labels, scores))
    arrays = [np.array([2, 0], "int32"), np.log([[1, 1, 2], [1, 2, 5]], dtype="float32")]
    model(arrays)
    model.export(str(tmp_path / "model.onnx"), "onnx", verbose=False)
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    names = [each.name for each in session.get_inputs()]
    np.testing.assert_allclose(
        session.run(None, dict(zip(names, arrays, strict=True)))[0], np.log([2, 8]), 1e-5
    )
