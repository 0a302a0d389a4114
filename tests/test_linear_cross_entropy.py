"""`linear_cross_entropy` against a float64 NumPy oracle, on the path that the mode chooses."""

import functools
import mmap
from pathlib import Path

import keras
import numpy as np
import pytest

import kerasops
from kerasops.backends.primitives import primitives
from tests import harness

linear_cross_entropy = kerasops.ops.linear_cross_entropy
# Of a whole tensor, by norm. On a GPU, float32 matmuls may round their operands to 10 bits.
TOLERANCE = {"float32": 2e-3 if harness.ON_KERNELS else 1e-5, "bfloat16": 1e-2, "float16": 2e-3}


def problem(rows=(3, 7), width=8, classes=13, dtype="float32", ignored=0.0, bias=True):
    rng = np.random.default_rng(classes)
    drawn = {
        "hidden": rng.standard_normal((*rows, width)),
        "kernel": rng.standard_normal((width, classes)) / width**0.5,
        **({"bias": rng.standard_normal(classes)} if bias else {}),
    }
    labels = np.where(rng.random(rows) < ignored, -100, rng.integers(classes, size=rows))
    arrays = {name: x.astype(harness.TYPES[dtype]) for name, x in drawn.items()}
    return {**arrays, "labels": labels.astype("int32")}


def oracle(
    upstream,
    labels,
    hidden,
    kernel,
    bias=0,
    sample_weight=1,
    mask=True,
    reduction="mean",
    transpose_kernel=False,
    label_smoothing=0,
    ignore_class=None,
    class_weight=None,
    softcap=None,
    z_loss=0,
    chunk_size=None,
):
    hidden, kernel, bias = (np.asarray(x, np.float64) for x in (hidden, kernel, bias))
    kernel = kernel.T if transpose_kernel else kernel
    classes = kernel.shape[1]
    weights, mask = (
        np.broadcast_to(np.transpose(x), labels.T.shape).T for x in (sample_weight, mask)
    )
    counted = mask & (labels != ignore_class)
    live = counted & (weights != 0)
    labels, hidden = np.where(counted, labels, 0), np.where(live[..., None], hidden, 0)
    by_class = np.ones(classes) if class_weight is None else np.asarray(class_weight)

    logits = hidden @ kernel + bias
    capped = softcap * np.tanh(logits / softcap) if softcap else logits
    log_sum = np.log(np.exp(capped).sum(-1, keepdims=True))
    one_hot = labels[..., None] == np.arange(classes)
    targets = by_class * ((1 - label_smoothing) * one_hot + label_smoothing / classes)
    losses = live * ((targets * (log_sum - capped)).sum(-1) + z_loss * log_sum[..., 0] ** 2)
    slope = np.exp(capped - log_sum) * (targets.sum(-1, keepdims=True) + 2 * z_loss * log_sum)
    slope = (slope - targets) * (1 - (capped / softcap) ** 2 if softcap else 1)

    count = {
        "mean": counted.sum(),
        "mean_with_sample_weight": (counted * weights * by_class[labels]).sum(),
    }.get(reduction, 1) or np.inf
    value = weights * losses / count
    slope = slope * (live * weights * upstream / count)[..., None]
    of_kernel = hidden.reshape(-1, len(kernel)).T @ slope.reshape(-1, classes)
    return value.sum() if reduction else value, {
        "hidden": slope @ kernel.T,
        "kernel": of_kernel.T if transpose_kernel else of_kernel,
        "bias": slope.reshape(-1, classes).sum(0),
        "sample_weight": losses * upstream / count,
        "losses": live * weights * upstream / count,
    }


def error(actual, expected):
    assert actual.shape == np.shape(expected)
    return np.linalg.norm(actual.astype(np.float64) - expected) / (np.linalg.norm(expected) or 1)


def check(arrays, interface=harness.INTERFACES[0], upstream=3.0, names=None, **options):
    """Compares the loss and the gradients with the oracle's, and returns their errors."""
    names = [n for n in ("hidden", "kernel", "bias") if n in arrays] if names is None else names
    upstream = np.asarray(upstream, "float32")
    value, gradients = oracle(upstream, **arrays, **options)
    if interface.endswith("unsized"):  # The layer's sizes have to be known.
        call = functools.partial(with_sized_layer, arrays, **options)
    else:
        call = functools.partial(linear_cross_entropy, **options)
    with harness.expect_launches():
        actual, found = harness.differentiate(call, arrays, names, upstream, interface)
    assert actual.dtype == np.float32
    assert {n: x.dtype for n, x in found.items()} == {n: arrays[n].dtype for n in names}
    errors = {"value": error(actual, value), **{n: error(found[n], gradients[n]) for n in names}}
    assert all(e < TOLERANCE[arrays["hidden"].dtype.name] for e in errors.values()), errors
    return errors


def with_sized_layer(arrays, kernel, **arguments):
    kernel = harness.tf.ensure_shape(kernel, arrays["kernel"].shape)
    return linear_cross_entropy(kernel=kernel, **arguments)


@pytest.mark.parametrize("interface", harness.INTERFACES)
def test_every_interface(interface):
    arrays = problem((5, 9), ignored=0.4)
    arrays["hidden"][arrays["labels"] == -100] = np.nan
    check(arrays, interface, ignore_class=-100, chunk_size=16)


@pytest.mark.parametrize("dtype", harness.TYPES)
@pytest.mark.parametrize("tied", [False, True])
def test_types_and_layouts(dtype, tied):
    arrays = problem(dtype=dtype, bias=not tied)
    if tied:
        arrays["kernel"] = arrays["kernel"].T.copy()
    check(arrays, transpose_kernel=tied, chunk_size=11 if tied else 5)


@pytest.mark.parametrize("reduction", ["mean", "mean_with_sample_weight", "sum", None])
def test_options(reduction):
    arrays, rng = problem(ignored=0.2), np.random.default_rng(0)
    arrays["sample_weight"] = np.array([0.5, 0, 2], "float32")
    arrays["mask"] = rng.random((3, 7)) < 0.8
    arrays["hidden"][1] = arrays["hidden"][~arrays["mask"]] = np.nan
    check(
        arrays,
        upstream=3.0 if reduction else rng.standard_normal((3, 7)),
        reduction=reduction,
        label_smoothing=0.1,
        ignore_class=-100,
        class_weight=rng.random(13).tolist(),
        softcap=2.0,
        z_loss=0.01,
        chunk_size=4 if reduction in ("sum", None) else None,
    )


@pytest.mark.parametrize("names", [[], ["hidden"], ["kernel"], ["sample_weight"]])
def test_some_gradients(names):
    weights = np.random.default_rng(0).random((3, 7), "float32")
    check({**problem(), "sample_weight": weights}, names=names)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("classes", "dtype", "options"),
    [
        (2, "float32", {}),
        (1001, "bfloat16", {"label_smoothing": 0.1}),
        (50257, "float32", {"label_smoothing": 0.1}),
        (8192, "bfloat16", {}),
        (50257, "float16", {"z_loss": 0.01}),
        (140001, "bfloat16", {"softcap": 2.0, "class_weight": np.linspace(0, 3, 140001)}),
        (600000, "bfloat16", {}),
    ],
)
def test_kernel_regimes(classes, dtype, options):
    arrays = problem((40,), 16, classes, dtype, ignored=0.1)
    arrays["labels"][:3] = 0, classes // 2, classes - 1
    arrays["kernel"], arrays["bias"] = (arrays[n].astype("float32") for n in ("kernel", "bias"))
    check(arrays, ignore_class=-100, **options)


@pytest.mark.parametrize("classes", [13, *([50257] if harness.ON_KERNELS else [])])
def test_logits_far_from_zero(classes):
    # Padding would outweigh these logits, which bfloat16 holds exactly.
    arrays = problem((4,), 8, classes, "bfloat16")
    arrays["kernel"][:], arrays["labels"][:] = 0, [0, 1, 2, classes - 1]
    arrays["bias"][:] = -200 + np.arange(classes) % 5
    arrays["bias"][3 : classes // 2] = -1e9
    check(arrays, names=["kernel", "bias"])


def test_the_error_does_not_grow_with_the_chunks():
    arrays = problem((256,), classes=64, dtype="bfloat16", bias=False)
    one, *more = (check(arrays, upstream=1, chunk_size=size)["kernel"] for size in (256, 64, 4))
    assert more[1] < 1.1 * more[0] < 1.4 * one


def test_float32_weights_with_narrow_states():
    arrays = problem()
    arrays["hidden"] = arrays["hidden"].astype(harness.TYPES["bfloat16"])
    check(arrays, chunk_size=8)


def test_float16_gradients_do_not_underflow():
    # A logit's gradient is about 1e-9 here, as at 16,384 x 50,257, and 0 in float16.
    arrays = problem((8,), classes=1000, dtype="float16")
    arrays["kernel"], arrays["bias"] = (arrays[n].astype("float32") for n in ("kernel", "bias"))
    upstream = np.float32(1e-5)
    expected = oracle(upstream, **arrays)[1]["kernel"]
    found = harness.differentiate(linear_cross_entropy, arrays, ["kernel"], upstream)[1]["kernel"]
    unlabelled = np.setdiff1d(np.arange(1000), arrays["labels"])
    assert error(found[:, unlabelled], expected[:, unlabelled]) < TOLERANCE["float16"]


@pytest.mark.parametrize("rows", [(0,), (9,)])
def test_no_rows_left(rows):
    arrays = problem(rows, ignored=1.0)
    call = functools.partial(linear_cross_entropy, ignore_class=-100, chunk_size=4)
    value, found = harness.differentiate(call, arrays, ["hidden", "kernel"], np.float32(1))
    assert value == 0 and not any(gradient.any() for gradient in found.values())


@pytest.fixture
def matmuls(monkeypatch):
    """The rows of logits that each matmul makes or reads. Only for interfaces that do not trace."""
    rows, matmul, affine = [], primitives.matmul, primitives.affine

    def counted(function):
        def call(left, right, *args):
            if not rows or function is affine:
                rows.append([])
            rows[-1].append(len(left) if function is affine else rows[-1][0])
            return function(left, right, *args)

        return call

    monkeypatch.setattr(primitives, "matmul", counted(matmul))
    monkeypatch.setattr(primitives, "affine", counted(affine))
    return rows


@pytest.mark.backend("torch")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("names", [[], ["hidden"], ["hidden", "kernel"]])
def test_no_work_on_ignored_rows_or_unwanted_gradients(matmuls, dtype, names):
    arrays = problem((24,), dtype=dtype)
    arrays["labels"][::2] = -100
    check(arrays, names=names, ignore_class=-100, chunk_size=8)
    assert matmuls == [[6] * (1 + len(names))] * 2


@pytest.mark.backend("jax", "tensorflow")
@pytest.mark.skipif(harness.ON_KERNELS, reason="a GPU's compiler rewrites its matmuls")
def test_a_trace_takes_two_matmuls_for_a_frozen_kernel():
    arrays = problem((24,), bias=False)
    hidden = harness.tensor(arrays.pop("hidden"))
    loss = functools.partial(linear_cross_entropy, **arrays, chunk_size=8)
    if harness.BACKEND == "jax":
        step = harness.jax.jit(harness.jax.grad(lambda hidden: loss(hidden=hidden)))
        program = step.lower(hidden).compile().as_text()
    else:

        @harness.tf.function(jit_compile=True, autograph=False)
        def step(hidden):
            with harness.tf.GradientTape() as tape:
                tape.watch(hidden)
                value = loss(hidden=hidden)
            return tape.gradient(value, hidden)

        program = step.experimental_get_compiler_ir(hidden)("optimized_hlo")
    assert program.count(" dot(") == 2 * 2  # In the first chunk, and in the loop over the others.


@pytest.mark.backend("jax")
def test_compiled_memory_does_not_grow_with_the_rows():
    jax, rows, classes = harness.jax, 2**17, 50257
    shapes = [((rows,), "int32"), ((rows, 8), "bfloat16"), ((8, classes), "bfloat16")]
    step = jax.jit(jax.value_and_grad(linear_cross_entropy, (1, 2)))
    compiled = step.lower(*[jax.ShapeDtypeStruct(*each) for each in shapes]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.05 * 2**30  # The logits are 12 GiB.


@pytest.mark.backend("torch", "tensorflow")
@pytest.mark.skipif(harness.ON_KERNELS, reason="watches the host's memory")
def test_the_fallback_holds_no_chunk_beyond_its_turn(monkeypatch):
    resident, affine = [], primitives.affine

    def watched(*args):
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
        return affine(*args)

    monkeypatch.setattr(primitives, "affine", watched)
    arrays = problem((2048,), 2, 16384, bias=False)
    call = functools.partial(linear_cross_entropy, chunk_size=32)
    harness.differentiate(call, arrays, ["hidden", "kernel"], np.float32(1))
    assert len(resident) == 64 and max(resident) - resident[0] < 2048 * 16384 * 4 / 2


@pytest.mark.backend("torch", "tensorflow")
def test_later_backward_passes_and_second_derivatives():
    arrays = problem(bias=False)
    expected = oracle(1, **arrays)[1]["kernel"]
    inputs = {name: harness.tensor(x) for name, x in arrays.items()}
    kernel, upstreams = inputs["kernel"], [harness.tensor(np.float32(x)) for x in (1, 3, 1)]
    if harness.BACKEND == "torch":
        grad = functools.partial(harness.torch.autograd.grad, inputs=kernel.requires_grad_())
        loss = linear_cross_entropy(**inputs)
        found = [grad(loss, grad_outputs=x, retain_graph=True)[0] for x in upstreams]
        with pytest.raises(RuntimeError, match="second derivative"):
            grad(loss, create_graph=True)
    else:
        with harness.tf.GradientTape() as outer, harness.tf.GradientTape(persistent=True) as tape:
            outer.watch(kernel), tape.watch(kernel)
            loss = linear_cross_entropy(**inputs)
            found = [tape.gradient(loss, kernel, x) for x in upstreams]
        with pytest.raises(LookupError, match="second derivative"):
            outer.gradient(found[0], kernel)
    for gradient, factor in zip(found, (1, 3, 1), strict=True):
        assert error(harness.to_numpy(gradient), factor * expected) < TOLERANCE["float32"]


@pytest.mark.backend("tensorflow")
def test_a_second_derivative_through_a_function_raises():
    tf, inputs = harness.tf, {name: harness.tensor(x) for name, x in problem().items()}

    @tf.function(autograph=False)
    def slope(kernel):
        return tf.gradients(linear_cross_entropy(**{**inputs, "kernel": kernel}), kernel)[0]

    with pytest.raises(LookupError, match="second derivative"), tf.GradientTape() as tape:
        tape.watch(inputs["kernel"])
        slope(inputs["kernel"])


@pytest.mark.backend("tensorflow")
def test_vectorized_map_and_forward_mode():
    tf, arrays = harness.tf, problem(bias=False)
    expected = oracle(1, **arrays, reduction="sum")[1]["kernel"]
    call = functools.partial(linear_cross_entropy, reduction="sum", chunk_size=4)
    labels, hidden, kernel = (harness.tensor(arrays[n]) for n in ("labels", "hidden", "kernel"))
    with tf.GradientTape() as tape:
        tape.watch(kernel)
        losses = tf.vectorized_map(lambda pair: call(*pair, kernel), (labels, hidden))
    assert error(harness.to_numpy(tape.gradient(losses, kernel)), expected) < TOLERANCE["float32"]
    with kerasops.kernel_mode("off"), tf.autodiff.ForwardAccumulator(kernel, kernel) as forward:
        loss = call(labels, hidden, kernel)
    slope = (expected * arrays["kernel"]).sum()
    assert error(harness.to_numpy(forward.jvp(loss)), slope) < TOLERANCE["float32"]


@pytest.mark.backend("torch")
def test_compiled_with_dynamic_shapes():
    call = functools.partial(linear_cross_entropy, ignore_class=-100, z_loss=0.1, chunk_size=8)
    compiled = harness.torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (19, 30):
        arrays = problem((rows,), ignored=0.3)
        value, found = harness.differentiate(compiled, arrays, ["kernel"], np.float32(1))
        expected = oracle(1, **arrays, **call.keywords)
        assert error(value, expected[0]) < TOLERANCE["float32"]
        assert error(found["kernel"], expected[1]["kernel"]) < TOLERANCE["float32"]


@pytest.mark.gpu
@pytest.mark.backend("torch")
def test_in_a_cuda_graph():
    torch, arrays = harness.torch, problem((40,), ignored=0.3)
    inputs = {name: harness.tensor(x) for name, x in arrays.items()}
    call = functools.partial(linear_cross_entropy, **inputs, ignore_class=-100, chunk_size=16)
    call()  # Loads the kernels.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = call()
    inputs["labels"][:20] = arrays["labels"][:20] = 1
    graph.replay()
    assert error(harness.to_numpy(loss), oracle(1, **arrays, ignore_class=-100)[0]) < 2e-3


@pytest.mark.gpu
def test_float16_at_full_size():
    # Rows that are all alike have the gradient of one, and each logit's share is 1e-9.
    one = problem((1,), 16, 50257, "float16", bias=False)
    one["kernel"] = one["kernel"].astype("float32")
    arrays = {**one, **{name: one[name].repeat(16384, 0) for name in ("hidden", "labels")}}
    found = harness.differentiate(linear_cross_entropy, arrays, ["kernel"], np.float32(1))[1]
    others = np.arange(50257) != one["labels"]
    expected = oracle(1, **one)[1]["kernel"]
    assert error(found["kernel"][:, others], expected[:, others]) < TOLERANCE["float16"]


@pytest.mark.backend("jax")
def test_vmap_and_remat():
    jax, arrays = harness.jax, problem((2, 9), ignored=0.4, bias=False)

    def loss(kernel, hidden, labels):
        options = {"ignore_class": -100, "chunk_size": 4, "reduction": "sum"}
        return linear_cross_entropy(labels, hidden, kernel, **options)

    each = jax.jit(jax.vmap(jax.grad(jax.remat(loss)), (None, 0, 0)))
    found = each(arrays["kernel"], arrays["hidden"], arrays["labels"]).sum(0)
    expected = oracle(1, **arrays, ignore_class=-100, reduction="sum")[1]["kernel"]
    assert error(np.asarray(found), expected) < TOLERANCE["float32"]


@pytest.mark.backend("tensorflow")
def test_a_graph_starts_sums_of_over_2_gib():
    """As for the gradient of a kernel of 2,304 by 256,000."""
    tf, size = harness.tf, 2**29 + 1
    last = tf.function(lambda at: primitives.zeros([size], "float32", at)[at], autograph=False)
    assert last(tf.constant(size - 1)) == 0


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("ignore_class", [None, 5])
def test_rows_whose_number_depends_on_the_data(ignore_class):
    arrays = problem((21,), ignored=0.4)

    def call(labels, hidden, **layer):
        labels, hidden = (harness.tf.boolean_mask(x, labels >= 0) for x in (labels, hidden))
        return linear_cross_entropy(
            labels, hidden, **layer, ignore_class=ignore_class, chunk_size=8
        )

    value, found = harness.differentiate(call, arrays, ["kernel"], np.float32(1), "xla")
    expected = oracle(1, **arrays, mask=arrays["labels"] >= 0, ignore_class=ignore_class)
    assert error(value, expected[0]) < TOLERANCE["float32"]
    assert error(found["kernel"], expected[1]["kernel"]) < TOLERANCE["float32"]


@pytest.mark.backend("torch", "tensorflow")
def test_float64():
    arrays = {
        n: x if n == "labels" else x.astype(np.float64) for n, x in problem(ignored=0.3).items()
    }
    call = functools.partial(linear_cross_entropy, ignore_class=-100, chunk_size=4)
    value, found = harness.differentiate(call, arrays, ["kernel"], np.float64(1))
    expected = oracle(1, **arrays, ignore_class=-100)
    assert error(value, expected[0]) < 1e-13 > error(found["kernel"], expected[1]["kernel"])


def test_a_bad_label():
    arrays = problem((5,))
    arrays["labels"][3] = 13
    with pytest.raises(ValueError, match=r"Received: 13 at position \(3\)"):
        linear_cross_entropy(**arrays)
    call = functools.partial(linear_cross_entropy, reduction="sum")
    value, found = harness.differentiate(
        call, arrays, ["kernel"], np.float32(1), harness.TRACED[-1]
    )
    expected = oracle(1, **arrays, reduction="sum", ignore_class=13)[1]["kernel"]
    assert np.isnan(value) and error(found["kernel"], expected) < TOLERANCE["float32"]


def test_in_a_functional_model(tmp_path):
    arrays = problem(bias=False)
    labels, hidden = keras.Input((7,), dtype="int32"), keras.Input((7, 8))
    losses = linear_cross_entropy(labels, hidden, arrays["kernel"], reduction=None)
    assert losses.shape == (None, 7)
    keras.Model([labels, hidden], losses).save(tmp_path / "model.keras")
    found = keras.saving.load_model(tmp_path / "model.keras")([arrays["labels"], arrays["hidden"]])
    assert (
        error(harness.to_numpy(found), oracle(1, **arrays, reduction=None)[0])
        < TOLERANCE["float32"]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel": np.zeros((13, 8))}, "Pass `transpose_kernel=True`"),
        ({"kernel": np.zeros(8)}, "must be a matrix"),
        ({"bias": np.zeros(12)}, "13 classes"),
        ({"labels": np.zeros((3, 7, 13))}, "`argmax`"),
        ({"labels": np.zeros(21)}, "one class id for each"),
        ({"kernel": None}, "dense.kernel"),
        ({"sample_weight": np.ones(7)}, "sample_weight"),
        ({"reduction": "max"}, "'max'"),
        ({"chunk_size": 0}, "chunk_size=0"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        linear_cross_entropy(**{**problem(), **change})
