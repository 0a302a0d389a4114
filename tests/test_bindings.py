"""Drives the real binding of each backend on the CPU, through tests/host_kernel.cu."""

from pathlib import Path

import keras
import numpy as np
import pytest

from kerasops.backends import backend, internals
from kerasops.native import gpus, loader
from tests import harness

pytestmark = [pytest.mark.skipif(harness.ON_KERNELS, reason="the real kernels drive the bindings")]
if harness.BACKEND != "torch":  # Its one binding serves every release.
    pytestmark.append(pytest.mark.touches_keras)
X = np.arange(30, dtype="float32").reshape(2, 5, 3)
OPTIONS = {"factor": 3.0, "axis": 1}


def load_host_kernel():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERASOPS_CUDA_ARCHS", gpus.SUPPORTED[0])
        loader.load(Path(__file__).with_name("host_kernel.cu"), backend)


@pytest.fixture(scope="module", autouse=True)
def host_kernel():
    load_host_kernel()


def launch(outputs, options=OPTIONS, **inputs):
    return backend.launch("host_affine", inputs, outputs, options)


class SumOfTriples:
    """Like a loss, it saves a buffer that its first backward pass overwrites."""

    source = "host_kernel"

    def fallback(self, inputs):
        return keras.ops.sum(3 * inputs["x"], 1)

    def forward(self, inputs, needed):
        if not needed:
            return launch(["sums"], **inputs)["sums"], dict(inputs)
        results = backend.launch_ahead("host_affine", inputs, ["sums", "y"], OPTIONS)
        return results.pop("sums"), {**inputs, **results}

    def backward(self, saved, upstream, needed):
        spread = keras.ops.tile(upstream[:, None], (1, saved["x"].shape[1], 1))
        return {"x": launch(["y"], **{**saved, "x": spread})["y"]}


def sum_of_triples(x):
    return backend.apply(SumOfTriples(), {"x": x}, on_host=True)


@pytest.mark.parametrize("interface", harness.INTERFACES)
def test_value_and_gradient(interface):
    upstream = X[:, 0] + 1
    with harness.expect_launches(True):
        value, found = harness.differentiate(sum_of_triples, {"x": X}, ["x"], upstream, interface)
    np.testing.assert_array_equal(value, 3 * X.sum(1))
    np.testing.assert_array_equal(found["x"], 3 * upstream[:, None].repeat(5, 1))


@pytest.mark.parametrize("interface", harness.INTERFACES)
def test_optional_input_and_derived_shape(interface):
    def call(x):
        results = launch(["blocks", "y"], x=x, bias=x[0, :, 0])
        assert tuple(results["blocks"].shape)[1:] == (3, 3)
        return results["y"] + keras.ops.cast(keras.ops.sum(results["blocks"]), "float32")

    expected = 3 * X + X[0, :, :1] + 7 * 2 * 3 * 3
    np.testing.assert_array_equal(harness.evaluate(call, {"x": X}, interface), expected)


@pytest.mark.parametrize(
    "interface", [i for i in harness.INTERFACES if i in ("eager", "graph", "xla", "jit")]
)
def test_output_takes_the_memory_of_an_input(interface):
    def call(x):
        return launch(["y", "reused"], x=x, reuse=launch(["y"], x=x)["y"])["reused"]

    assert harness.evaluate(call, {"x": X}, interface)


@pytest.mark.parametrize("interface", [harness.INTERFACES[0], *harness.TRACED])
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "bias": X[0, 0]}, r"`bias` must have shape \[5\]. Received: \[3\]"),
        ({"x": X, "bias": np.arange(5, dtype="int32")}, "`bias` must be float32. Received: int32"),
        ({"x": X.astype("float16")}, "`x` must be float32"),
    ],
)
def test_wrong_input_raises(arrays, message, interface):
    with pytest.raises(Exception, match=message):
        harness.evaluate(lambda **inputs: launch(["y"], **inputs)["y"], arrays, interface)


@pytest.mark.backend("torch")
class TestTorch:
    def test_opcheck(self):
        import torch

        x = harness.tensor(X)
        torch.library.opcheck(torch.ops.kerasops.host_affine.default, (x, None, None, 3.0, 1, 7))

    @pytest.mark.parametrize(
        "part", [np.s_[:, :-1], np.s_[..., 2:6], np.s_[..., 1:5], np.s_[..., :5], np.s_[..., ::2]]
    )
    def test_large_view_is_copied_whole(self, part, monkeypatch):
        monkeypatch.setattr("kerasops.backends.base.LARGE", 1)
        values = np.arange(80, dtype="float32").reshape(2, 5, 8)
        with harness.expect_launches(True):
            value, found = harness.differentiate(
                lambda x: sum_of_triples(x[part]), {"x": values}, ["x"], values[part].sum(1)
            )
        slopes = np.zeros_like(values)
        slopes[part] = 3 * values[part].sum(1, keepdims=True)
        np.testing.assert_array_equal(value, 3 * values[part].sum(1))
        np.testing.assert_array_equal(found["x"], slopes)

    def test_replay_skips_the_dispatcher(self):
        import torch

        op = SumOfTriples()
        op.backward = lambda saved, upstream, needed: {"x": launch(["y"], **saved)["y"]}
        replay = backend.replayed(op, {"x": harness.tensor(X).requires_grad_()})

        def step(scale):
            x = harness.tensor(scale * X).requires_grad_()
            with torch.profiler.profile() as profile, harness.expect_launches(True):
                y = replay([x])
                passes = [torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for _ in range(2)]
            np.testing.assert_array_equal(y.detach(), 3 * scale * X.sum(1))
            np.testing.assert_array_equal(torch.stack(passes), [3 * scale * X] * 2)
            return sum(event.name == "kerasops::host_affine" for event in profile.events())

        assert [step(scale) for scale in (1, 2, 5)] == [3, 0, 0]

    def test_replay_leaves_other_work_alone(self):
        import torch

        x = harness.tensor(X).requires_grad_()
        replay = backend.replayed(SumOfTriples(), {"x": x})
        for scale in (1, 2):  # The backward pass has a torch op before its kernel.
            (gradient,) = torch.autograd.grad(scale * replay([x]).sum(), x)
            assert gradient.unique().item() == 3 * scale

    def test_replay_takes_only_tensors_whose_memory_holds_their_values(self):
        import torch

        assert backend.replay_key([torch.ones(1)]) is not None
        for odd in (torch.tensor([1j]).conj().imag, torch._efficientzerotensor(1)):
            assert backend.replay_key([odd]) is None
        with torch.autograd.forward_ad.dual_level():
            assert backend.replay_key([torch.ones(1)]) is None

    def test_replay_tells_training_from_evaluation(self):
        import torch

        plain, varied = torch.ones(1), torch.ones(1, requires_grad=True)
        with torch.no_grad():
            evaluating = backend.replay_key([varied])
        assert len({evaluating, backend.replay_key([varied]), backend.replay_key([plain])}) == 3

    def test_missing_axis_raises(self):
        with pytest.raises(Exception, match="`x` lacks an axis"):
            launch(["y"], {"factor": 1.0, "axis": 3}, x=harness.tensor(X))

    def test_second_derivative_raises(self):
        import torch

        x = harness.tensor(X).requires_grad_()
        for y in (sum_of_triples(x), backend.replayed(SumOfTriples(), {"x": x})([x])):
            with pytest.raises(RuntimeError, match="no second derivative"):
                torch.autograd.grad(y.sum(), x, create_graph=True)

    def test_earlier_gradients_survive_later_passes(self):
        import torch

        x = harness.tensor(X).requires_grad_()
        y = sum_of_triples(x).sum()
        passes = [torch.autograd.grad(k * y, x, retain_graph=True)[0] for k in (1, 3, 1)]
        assert [gradient.unique().item() for gradient in passes] == [3, 9, 3]

    def test_checkpoint_keeps_no_gradient_buffer(self):
        x = harness.tensor(X).requires_grad_()
        with harness.expect_launches(True):
            y = keras.remat(sum_of_triples)(x)
        assert not y.grad_fn.reusable
        assert sum_of_triples(x).grad_fn.reusable
        assert harness.torch.autograd.grad(y.sum(), x)[0].unique().item() == 3

    def test_compiled_backward_pass_takes_the_buffer_over_once(self, monkeypatch):
        import torch

        class Watched(SumOfTriples):
            def backward(self, saved, upstream, needed):
                results = launch(["y", "reused"], **{**saved, "x": saved["x"] * upstream[:, None]})
                return {"x": results["y"] * results["reused"]}

        monkeypatch.setattr("kerasops.backends.base.LARGE", X.size)
        step = torch.compile(backend.apply, fullgraph=True, backend="aot_eager")
        x = harness.tensor(X).requires_grad_()
        with torch._functorch.config.patch(donated_buffer=False):
            y = step(Watched(), {"x": x}).sum()
            passes = [torch.autograd.grad(y, x, retain_graph=True)[0] for _ in range(2)]
        np.testing.assert_array_equal(torch.stack(passes), [3 * X, 0 * X])

    @pytest.mark.parametrize("kind", ["one tensor twice", "selected rows", "another thread"])
    def test_no_ticket_goes_astray(self, kind, monkeypatch):
        import torch

        class Doubled(SumOfTriples):
            def forward(self, inputs, needed):
                return super().forward({"x": inputs["x"]}, needed)

        def step(x):
            if kind == "one tensor twice":  # Then only the forward pass is compiled.
                return backend.apply(Doubled(), {"x": x, "again": x})
            return sum_of_triples(x[x[:, 0, 0] >= 0])

        monkeypatch.setattr("kerasops.backends.base.LARGE", 1)
        if kind == "another thread":
            monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
        else:
            step = torch.compile(step, fullgraph=kind == "selected rows", backend="aot_eager")
        x = harness.tensor(X).requires_grad_()
        assert torch.autograd.grad(step(x).sum(), x)[0].unique().item() == 3

    def test_compiled_result_takes_a_mask(self):
        import torch

        def masked(x):
            y = sum_of_triples(x)
            internals.set_keras_mask(y, y > 0)
            return internals.get_keras_mask(y)

        assert torch.compile(masked, fullgraph=True, backend="eager")(torch.ones(2, 5, 3)).all()

    def test_compiles_once_for_all_batch_sizes(self):
        import torch

        compiled = torch.compile(sum_of_triples, fullgraph=True, dynamic=True, backend="aot_eager")
        compiled(torch.ones(2, 5, 3, requires_grad=True))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert compiled(torch.ones(7, 5, 3, requires_grad=True)).shape == (7, 3)


@pytest.mark.backend("tensorflow")
class TestTensorFlow:
    def test_eager_launches_follow_their_options_and_types(self):
        x = harness.tensor(X)
        for factor, axis in [(3.0, 1), (2.0, 1), (2.0, 2), (3.0, 1)]:
            sums = launch(["sums"], {"factor": factor, "axis": axis}, x=x)["sums"]
            np.testing.assert_array_equal(sums, factor * X.sum(axis))
        with pytest.raises(Exception, match="`x` must be float32"):
            launch(["sums"], x=harness.tensor(X.astype("float16")))

    def test_replay_key_tells_apart_what_a_call_depends_on(self, monkeypatch):
        import tensorflow as tf

        x = harness.tensor(X)
        assert backend.replay_key([x]) is None, "labels on the host must be checked at each call"
        monkeypatch.setattr("kerasops.backends.tensorflow._is_on_gpu", lambda tensor: True)
        keys = [backend.replay_key([each]) for each in (x, x[0], tf.cast(x, "float16"), None)]
        assert backend.replay_key([x + 1]) == keys[0]
        with tf.device("CPU"):
            keys.append(backend.replay_key([x]))
        with tf.Graph().as_default():
            assert backend.replay_key([x]) is None
        monkeypatch.setattr(backend, "replicas", lambda: 2)
        assert len({*keys, backend.replay_key([x]), None}) == 7

    def test_size_that_depends_on_data(self):
        def call(x):
            return keras.ops.sum(sum_of_triples(x[x[:, 0, 0] > 0]) + 1)

        value, found = harness.differentiate(call, {"x": X}, ["x"], np.float32(1), "xla")
        assert value == 3 * X[1].sum() + 3
        np.testing.assert_array_equal(found["x"], np.stack([0 * X[0], 0 * X[0] + 3]))

    @pytest.mark.parametrize("sized", [True, False])
    def test_xla_drops_the_fallback(self, sized):
        import tensorflow as tf

        spec = tf.TensorSpec([2 if sized else None, 5, 3])
        function = tf.function(sum_of_triples, [spec], jit_compile=True)
        program = function.experimental_get_compiler_ir(tf.constant(X))("optimized_hlo")
        assert "kerasops_host_affine" in program
        assert " conditional(" not in program

    def test_xla_on_another_platform_takes_the_fallback(self):
        def call(x):
            return backend.apply(SumOfTriples(), {"x": x}, on_host=False)

        with harness.expect_launches(False):
            value, found = harness.differentiate(call, {"x": X}, ["x"], X[:, 0], "xla")
        np.testing.assert_array_equal(value, 3 * X.sum(1))
        np.testing.assert_array_equal(found["x"], 3 * X[:, :1].repeat(5, 1))

    @pytest.mark.parametrize("jit_compile", [None, False, True])
    def test_tape_outside_the_function(self, jit_compile):
        import tensorflow as tf

        x = tf.constant(X)
        traced = tf.function(sum_of_triples, jit_compile=jit_compile)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = (sum_of_triples if jit_compile is None else traced)(x)
        passes = [tape.gradient(y, x, k * tf.ones_like(y)) for k in (1, 3, 1)]
        assert [np.unique(gradient).item() for gradient in passes] == [3, 9, 3]

    @pytest.mark.parametrize("interface", ["eager", "graph", "xla"])
    def test_second_derivative_raises(self, interface):
        import tensorflow as tf

        def slope(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = sum_of_triples(x) ** 2
            return tape.gradient(y, x)

        with pytest.raises(LookupError):
            harness.differentiate(slope, {"x": X}, ["x"], X, interface)


@pytest.mark.backend("jax")
class TestJax:
    def test_vmap(self):
        import jax

        with harness.expect_launches(True):
            found = np.asarray(
                jax.vmap(jax.grad(lambda x: sum_of_triples(x).sum()))(np.stack([X, X]))
            )
        np.testing.assert_array_equal(found, np.full((2, *X.shape), 3))

    def test_earlier_gradients_survive_later_passes(self):
        import jax

        y, pull_back = jax.vjp(sum_of_triples, harness.tensor(X))
        passes = [pull_back(y * 0 + k)[0] for k in (1, 3, 1)]
        assert [np.unique(gradient).item() for gradient in passes] == [3, 9, 3]

    def test_second_derivative_raises(self):
        import jax

        slope = jax.grad(lambda x: (sum_of_triples(x) ** 2).sum())
        with pytest.raises(ValueError, match="cannot be differentiated"):
            jax.grad(lambda x: slope(x).sum())(harness.tensor(X))


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_persistent_tape_over_a_conditional(jit_compile):
    tf = harness.tf

    @tf.function(jit_compile=jit_compile, autograph=False)
    def step(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = tf.cond(x[0, 0, 1] > 0, lambda: tf.reduce_sum(sum_of_triples(x)), lambda: 0.0)
        return [tape.gradient(y, x, tf.constant(k)) for k in (1.0, 3.0)]

    with harness.expect_launches(True):
        assert [np.unique(x).item() for x in step(harness.tensor(X))] == [3, 9]
