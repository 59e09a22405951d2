"""After a warm-up, a step waits for the device nowhere, so a CUDA graph can record it."""

import contextlib
import copy
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.testing import assert_close

from sparsemod import PatternMismatchError, Sparse, _kernels, densify, prune_, testing
from sparsemod._pattern import caches
from tests.helpers import ring, scattered

MATRICES = {
    "ring": lambda: ring(192),
    "columns": lambda: scattered(192, 192, 0.05),
    "bitmap": lambda: scattered(192, 192, 0.5),
}


STEPS = {
    "product": lambda W, x: W @ x,
    "one token": lambda W, x: F.linear(x[0], W),
    "many tokens": lambda W, x: F.linear(x, W) + x @ W,
    "mean": lambda W, x: _kernels.reduce_matmul(W._pattern, W.values(), x, "mean"),
    "max": lambda W, x: _kernels.reduce_matmul(W._pattern, W.values(), x, "max"),
    "convolution": lambda W, x: F.conv2d(x.view(3, 48, 16, 16), W.reshape(192, 48, 2, 2)),
    "filters": lambda W, x: (W.reshape(192, 48, 2, 2) * x[0].view(-1, 1, 1, 1)).sum((1, 2, 3)),
    "many slices": lambda W, x: sum(each @ x for each in W.chunk(24)),
    "large unions": lambda W, x: (W + W.T) @ x + W.fill_diag(1.0) @ x + W.triu() @ x,
    "long chain": lambda W, x: (W + W.T).fill_diag(1.0)[:100, :100] @ x[:100],
    "slice": lambda W, x: W[3:90] @ x,
    "diagonal": lambda W, x: W.fill_diag(1.0) @ x,
    "union": lambda W, x: (W + W.T) @ x,
    "scaled": lambda W, x: (W * W.sum(1, keepdim=True)) @ x,
    "softmax": lambda W, x: torch.sparse.softmax(W, 1) @ x,
    "sampled": lambda W, x: torch.sparse.sampled_addmm(W, x, x.T, beta=0).values(),
}


WAITS = "item nonzero bincount _unique2 unique_consecutive masked_select equal".split()


def assert_replays(step, x):
    (assert_graph_replays if x.is_cuda else assert_never_waits)(step, x)


def assert_never_waits(step, x):
    """A simulated device has no graphs, but shows what would keep a step out of one."""
    expected = step()
    testing.reset_transfers()
    with mock.patch.dict(caches.CAPTURING, sim=lambda: True), profile() as profiler:
        results = step()
    assert not testing.transfers()
    assert not {event.name for event in profiler.events()} & {f"aten::{name}" for name in WAITS}
    assert_close(results, expected, rtol=1e-3, atol=1e-3 * expected[0].abs().max().item())


@pytest.fixture(autouse=True)
def has_graphs(monkeypatch):
    monkeypatch.setitem(caches.CAPTURING, "sim", lambda: False)


def assert_graph_replays(step, x):
    """A graph of `step` gives what `step` gives, after `x` has changed."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph):
        results = step()
    with torch.no_grad():
        x.neg_().add_(0.25)
    graph.replay()
    for result, expected in zip(results, step(), strict=True):
        assert_close(result, expected, rtol=0, atol=2e-3 * expected.abs().max().item())


@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize("name", STEPS)
def test_training_step_is_captured_after_a_warm_up(device, route, name, matrix):
    W = Sparse(MATRICES[matrix]().float()).to(device)
    values, x = (
        W.values().requires_grad_(),
        torch.randn(192, 192, device=device, requires_grad=True),
    )

    def step():
        result = STEPS[name](W.with_values(values), x)
        return result.detach(), *torch.autograd.grad(
            result.square().sum(), (values, x), materialize_grads=True
        )

    assert_replays(step, x)


@pytest.mark.parametrize("matrix", MATRICES)
def test_graph_convolution_is_captured_after_a_warm_up(device, route, matrix):
    layer = pytest.importorskip("torch_geometric.nn").GCNConv(8, 8).to(device)
    A, x = Sparse(MATRICES[matrix]().abs().float()).to(device), torch.randn(192, 8, device=device)
    assert_replays(lambda: torch.autograd.grad(layer(x, A).square().sum(), layer.lin.weight), x)


def test_capture_without_a_warm_up_names_the_way_out(cuda, route):
    W, x = Sparse(scattered(64, 64, 0.1)).to(cuda), torch.randn(64, 8).double().to(cuda)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x + 1
        with pytest.raises(RuntimeError, match="Run the same step once before"):
            W.triu() @ x


def test_derived_pattern_that_a_graph_reads_is_never_dropped(device):
    W = Sparse(MATRICES["columns"]()).to(device)
    W[3:90]
    with mock.patch.dict(caches.CAPTURING, {device.type: lambda: True}):
        read = weakref.ref(W[3:90]._pattern)
    for start in range(150):
        W[start:]
    assert W[3:90]._pattern is read()


@contextlib.contextmanager
def capture(device):
    if device.type != "cuda":
        with mock.patch.dict(caches.CAPTURING, sim=lambda: True):
            yield None
    else:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph


@pytest.mark.parametrize("change", ["load", "prune", "densify"])
def test_weight_that_a_graph_reads_keeps_its_pattern(device, change):
    model, other = (prune_(torch.nn.Linear(20, 20), 0.5).to(device) for _ in range(2))
    apply = {
        "load": lambda model: model.load_state_dict(other.state_dict()),
        "prune": lambda model: prune_(model, 0.7),
        "densify": densify,
    }[change]
    x = torch.randn(3, 20, device=device)
    model(x)
    expected = model.weight.detach().to_dense()
    with torch.no_grad(), capture(device) as graph:
        model(x)
    with pytest.raises((PatternMismatchError, RuntimeError), match="Delete that graph"):
        apply(model)
    model.load_state_dict(model.state_dict())
    assert torch.equal(model.weight.to_dense(), expected)
    apply(copy.deepcopy(model))
    if graph is not None and hasattr(graph, "get_currently_capturing_graph"):
        del graph
        apply(model)


def test_transpose_keeps_what_a_graph_reads_of_its_origin(device):
    A = Sparse(MATRICES["columns"]()).to(device)
    T, read = A.t(), weakref.ref(A._pattern.row_pointers())
    T._pattern.transposed()
    with mock.patch.dict(caches.CAPTURING, {device.type: lambda: True}):
        T._pattern.transposed()
    del A
    assert read() is not None


@pytest.mark.parametrize(
    "step", [lambda W, ids: F.embedding(ids, W), lambda W, _: torch.cat([W, W]), lambda W, _: W @ W]
)
def test_step_that_has_to_wait_for_the_device_says_so(device, step):
    W, ids = Sparse(ring()).to(device), torch.arange(3, device=device)
    step(W, ids)
    with (
        mock.patch.dict(caches.CAPTURING, {device.type: lambda: True}),
        pytest.raises(RuntimeError, match="outside the graph"),
    ):
        step(W, ids)
