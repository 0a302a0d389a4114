"""The real kernels under PyTorch's own tools."""

import functools

import keras
import numpy as np
import pytest

import kerasops
from tests import harness

pytestmark = [pytest.mark.gpu, pytest.mark.backend("torch")]
LOSS = kerasops.losses.SoftmaxCrossEntropy(ignore_class=0, class_weight={1: 2.0})


@pytest.fixture
def torch():
    return harness.torch


def batch(torch, classes=70_000):
    x = torch.randn(64, classes, device="cuda", requires_grad=True)
    return x, torch.randint(3, (64,), device="cuda")


def step(torch, x, y):
    total = LOSS(y, x)
    return total.detach(), torch.autograd.grad(total, x)[0]


def test_opcheck(torch):
    x, y = batch(torch, 10)
    step(torch, x, y)
    x, options = x.detach(), (1.0, 64, 0, 0.1, 0.0, 0.0, 1, 0, 0)
    op, total_and_gradient, gradient = torch.ops.kerasops.cross_entropy, 0b1010, 0b1000
    torch.library.opcheck(op.default, (x, y, *[None] * 7, *options, total_and_gradient))
    inputs = (x, y, None, None, None, x.new_full((), 3), None, None, torch.zeros_like(x))
    eager_only = ("test_schema", "test_faketensor")
    torch.library.opcheck(op.overwrite, (*inputs, *options, gradient), test_utils=eager_only)


def test_cuda_graph(torch):
    x, y = batch(torch)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(torch, x, y)
    graph = torch.cuda.CUDAGraph()
    with harness.expect_launches(), torch.cuda.graph(graph, stream=side):
        results = step(torch, x, y)
    x.data.normal_(), y.random_(3)
    graph.replay()
    torch.testing.assert_close(results, step(torch, x, y), rtol=0, atol=0)


def test_replayed_calls_follow_their_inputs(torch):
    """Calls of one shape share a recording, whatever the tensors carry."""
    loss = kerasops.losses.SoftmaxCrossEntropy(ignore_class=0, class_weight={1: 2.0})
    masked = functools.partial(kerasops.ops.softmax, mask=np.arange(10) < 8)
    for head in [torch.clone, kerasops.ops.softmax, masked, torch.clone] * 2:
        for weights in (None, torch.rand(64, device="cuda", requires_grad=True)):
            x, y = batch(torch, 10)
            varied, results = [x] if weights is None else [x, weights], []
            for mode in ("require", "off"):
                with kerasops.kernel_mode(mode), harness.expect_launches(mode == "require"):
                    total = loss(y, head(x), weights)
                    results.append([total, *torch.autograd.grad(3 * total, varied)])
            torch.testing.assert_close(*results)


def test_replayed_functions_follow_their_options(torch):
    x, y = batch(torch, 10)
    options = [{}, {"label_smoothing": 0.1}, {"class_weight": {1: 2.0}}, {"class_weight": {1: 3.0}}]
    for chosen in options * 2:
        with harness.expect_launches():
            found = kerasops.ops.softmax_cross_entropy(y, x, **chosen)
        with kerasops.kernel_mode("off"):
            torch.testing.assert_close(found, kerasops.ops.softmax_cross_entropy(y, x, **chosen))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_loss_hands_its_gradient_over(torch, mode):
    compiled, (x, y) = torch.compile(LOSS, mode=mode, fullgraph=True), batch(torch)
    torch._C._cuda_clearCublasWorkspaces()  # Else a CUDA graph's warm-up would, between readings.
    for upstream in (1, 3, 1, 2):
        x.data.normal_()
        expected = step(torch, x, y)[1]
        before = torch.cuda.memory_allocated()
        with harness.expect_launches():
            total = compiled(y, x)
        assert torch.cuda.memory_allocated() - before >= x.nbytes
        (found,) = torch.autograd.grad(upstream * total, x)
        torch.testing.assert_close(found, upstream * expected)
        del found, total
    before = torch.cuda.memory_allocated()
    compiled(y, x)
    assert torch.cuda.memory_allocated() - before < x.nbytes, "an unused buffer must be freed"


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("part", [np.s_[::2], np.s_[:, 2:-2], np.s_[:, 1:]])
def test_large_view_equals_its_copy(torch, dtype, part):
    x, y = batch(torch, 140_000)
    view = x.to(getattr(torch, dtype))[part]
    with harness.expect_launches():
        found, expected = (step(torch, x, y[: len(x)]) for x in (view, view.contiguous()))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_no_host_sync(torch):
    x, y = batch(torch)
    step(torch, x, y)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with harness.expect_launches():
            step(torch, x, y)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_memory_is_the_gradient_and_little_more(torch):
    x, y = batch(torch)
    step(torch, x, y)
    for gradient, call in [(x.nbytes, lambda: step(torch, x, y)), (0, lambda: LOSS(y, x.detach()))]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        # Two workspaces of a fixed size, and the allocator's rounding.
        assert torch.cuda.max_memory_allocated() - before < gradient + 2**22


@pytest.mark.parametrize("fused", [False, True])
def test_checkpoint_frees_the_gradient_too(torch, fused):
    kernel, y = batch(torch)
    hidden = torch.randn(64, 64, device="cuda")

    def call(kernel):
        head = functools.partial(kerasops.ops.linear_cross_entropy, y, hidden)
        return head(kernel) if fused else LOSS(y, hidden @ kernel)

    expected = torch.autograd.grad(3 * call(kernel), kernel)
    before = torch.cuda.memory_allocated()
    with harness.expect_launches():
        total = keras.remat(call)(kernel)
    assert torch.cuda.memory_allocated() - before < kernel.nbytes / 8
    torch.testing.assert_close(torch.autograd.grad(3 * total, kernel), expected, atol=1e-3, rtol=0)


def test_kernels_follow_the_current_stream(torch):
    x, y = batch(torch)
    expected = step(torch, x, y)
    late, side = torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(20_000_000)
        found = step(torch, late.copy_(x.detach()).requires_grad_(), y)
    side.synchronize()
    np.testing.assert_equal(*[list(map(harness.to_numpy, pair)) for pair in (found, expected)])
