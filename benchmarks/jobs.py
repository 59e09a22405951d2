"""Whole jobs through the public API, beside the other ways in which users would do them.

A job maps each system to a call. Calls return the tensors on which the systems must agree.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import Timing, time_in_turns
from benchmarks.workloads import power_law
from sparsemod import Sparse, SparseParameter

OURS = "sparsemod"

Job = dict[str, Callable[[], Sequence[Tensor]]]
Model = Callable[[Tensor], Tensor]

if_installed = partial(contextlib.suppress, ImportError, OSError)


def timed(job: Job, only: Sequence[str] = (), budget: float = 2.0) -> dict[str, Timing]:
    """The time of each system that gives our answer. If there are peers, one of them has to."""
    expected, names = job[OURS](), only or list(job)
    agreeing = {name: job[name] for name in names if all(map(_agrees, job[name](), expected))}
    if len(agreeing) < min(2, len(names)):
        raise RuntimeError(f"no peer agrees with {OURS}")
    return time_in_turns(agreeing, "cpu", budget=budget)


def _agrees(got: Tensor, answer: Tensor) -> bool:
    tolerance = 0.1 if answer.dtype is torch.bfloat16 else 1e-3
    return bool(torch.dist(got.double(), answer.double()) <= tolerance * answer.double().norm())


def pruned(rows: int, columns: int, density: float, dtype: torch.dtype = torch.float32) -> Tensor:
    weight = F.dropout(torch.randn(rows, columns), 1 - density) * (density / columns) ** 0.5
    return weight.to(dtype)


def _edges(nodes: int, count: int) -> Tensor:
    graph = power_law(nodes, count, 2.5).tocoo()
    return torch.stack([torch.from_numpy(graph.row), torch.from_numpy(graph.col)]).long()


def inference(model: Model, x: Tensor) -> Callable[[], Sequence[Tensor]]:
    return torch.inference_mode()(lambda: [model(x)])


def training(model: Model, x: Tensor, *weights: Tensor) -> Callable[[], Sequence[Tensor]]:
    x = x.clone().requires_grad_()
    with torch.no_grad():
        grad = model(x).cos()

    def step() -> Sequence[Tensor]:
        y = model(x)
        return y.detach(), torch.autograd.grad(y, [x, *weights], grad)[0]

    return step


def linear(density: float) -> Job:
    dense, x = pruned(3072, 768, density), torch.randn(512, 768)
    weights = {OURS: SparseParameter(dense), "dense": dense.clone().requires_grad_()}
    job = {name: training(partial(F.linear, weight=W), x, W) for name, W in weights.items()}
    with if_installed():
        from sparseprop.modules import SparseLinear

        layer = SparseLinear(dense)
        job["SparseProp"] = training(layer, x, layer.W_val)
    with if_installed():
        import sparselab

        lab = sparselab.SparseLinear(768, 3072, bias=False)
        lab._csr = sparselab.layout.from_dense(dense)
        lab._values = torch.nn.Parameter(torch.as_tensor(lab._csr.values))
        job["SparseLab"] = training(lambda x: lab(x).contiguous(), x, lab._values)
    return job


def convolution(density: float) -> Job:
    dense, x = pruned(256, 256 * 9, density).view(256, 256, 3, 3), torch.randn(32, 256, 14, 14)
    weights = {OURS: SparseParameter(dense), "dense": dense.clone().requires_grad_()}
    job = {
        name: training(partial(F.conv2d, weight=W, padding=1), x, W) for name, W in weights.items()
    }
    with if_installed():
        from sparseprop.modules import SparseConv2d

        layer = SparseConv2d(dense, padding=1)
        job["SparseProp"] = training(lambda x: layer(x).contiguous(), x, layer.W_val)
    return job


def decode(density: float, dtype: torch.dtype = torch.float32, tokens: int = 1) -> Job:
    """Twelve layers, so that the weights do not stay in the cache."""
    layers = [pruned(2048, 2048, density, dtype) for _ in range(12)]
    x = torch.randn(tokens, 2048, dtype=dtype)

    @torch.inference_mode()
    def infer(multiply: Callable[..., Tensor], weights: list[Tensor]) -> Sequence[Tensor]:
        return [multiply(x, W) for W in weights]

    def narrow(A: Tensor) -> Tensor:
        indices = A.crow_indices().int(), A.col_indices().int()
        return torch.sparse_csr_tensor(*indices, A.values(), A.shape)

    job = {
        OURS: partial(infer, F.linear, [SparseParameter(W, False) for W in layers]),
        "dense": partial(infer, F.linear, layers),
    }
    if dtype is torch.float32:
        compressed = [narrow(W.to_sparse_csr()) for W in layers]
        job["CSR"] = partial(infer, lambda x, A: (A @ x.T.squeeze()).view(-1, tokens).T, compressed)
    return job


def aggregation(dtype: torch.dtype) -> Job:
    edges, x = _edges(100_000, 1_000_000), torch.randn(100_000, 64, dtype=dtype)
    values, shape = (torch.rand(1_000_000) / 8).to(dtype), (len(x), len(x))
    coo = torch.sparse_coo_tensor(edges, values, shape)
    W, csr = SparseParameter(coo), coo.to_sparse_csr().requires_grad_()
    job = {
        OURS: training(W.matmul, x, W),
        "CSR": training(lambda x: torch.sparse.mm(csr, x, "sum"), x, csr),
    }
    with if_installed():
        A = W.detach().to_torch_sparse().requires_grad_().fill_cache_()
        job["torch_sparse"] = training(A.matmul, x, A.storage.value())
    return job


def minibatch() -> Job:
    edges = _edges(30_000, 200_000)[:, torch.randperm(200_000)]
    x, shape = torch.randn(30_000, 64), (30_000, 30_000)
    coo = partial(torch.sparse_coo_tensor, edges, torch.ones(200_000), shape)

    def gather_scatter(x: Tensor) -> Tensor:
        return torch.zeros_like(x).index_add_(0, edges[0], x.index_select(0, edges[1]))

    builders = {
        OURS: lambda: Sparse(coo()).matmul,
        "CSR": lambda: partial(torch.sparse.mm, coo().to_sparse_csr(), reduce="sum"),
        "gather and scatter": lambda: gather_scatter,
    }
    with if_installed():
        from torch_sparse import SparseTensor

        builders["torch_sparse"] = lambda: SparseTensor.from_edge_index(edges, None, shape).matmul

    def network(build: Callable[[], Model], x: Tensor) -> Tensor:
        layer = build()
        return layer(layer(x).tanh())

    return {name: training(partial(network, build), x) for name, build in builders.items()}


def normalized() -> Job:
    edges, x = _edges(100_000, 1_000_000), torch.randn(100_000, 32)
    W = SparseParameter(torch.sparse_coo_tensor(edges, torch.rand(1_000_000), (len(x), len(x))))

    def convolve(A: Sparse, x: Tensor) -> Tensor:
        A = A.fill_diag(1.0)
        norms = A.sum(dim=1) ** -0.5
        return (A * norms.view(-1, 1) * norms.view(1, -1)).matmul(x)

    job = {OURS: training(partial(convolve, W), x, W)}
    with if_installed():
        A = W.detach().to_torch_sparse().requires_grad_().fill_cache_()
        job["torch_sparse"] = training(partial(convolve, A), x, A.storage.value())
    return job


def attention() -> Job:
    (targets, sources), x = (edges := _edges(50_000, 500_000)), torch.randn(3, 50_000, 32) * 0.4
    graph = Sparse(torch.sparse_coo_tensor(edges, torch.ones(500_000), (50_000, 50_000)))

    def on_matrices(x: Tensor) -> Tensor:
        queries, keys, messages = x.unbind()
        scores = torch.sparse.sampled_addmm(graph, queries, keys.T, beta=0)
        return torch.sparse.softmax(scores, dim=1) @ messages

    job = {OURS: training(on_matrices, x)}
    with if_installed():
        from torch_geometric.utils import scatter, softmax

        def on_edges(x: Tensor) -> Tensor:
            queries, keys, messages = map(
                Tensor.index_select, x, [0] * 3, (targets, sources, sources)
            )
            shares = softmax((queries * keys).sum(1, keepdim=True), targets, num_nodes=50_000)
            return scatter(shares * messages, targets, dim_size=50_000)

        job["PyG"] = training(on_edges, x)
    return job


def two_hops() -> Job:
    coo = torch.sparse_coo_tensor(_edges(20_000, 100_000), torch.rand(100_000), (20_000, 20_000))
    A, coo = Sparse(coo), coo.coalesce()
    matrix = A.to_scipy()
    return {
        OURS: lambda: [(A @ A).values()],
        "SciPy": lambda: [torch.from_numpy((matrix @ matrix).sorted_indices().data)],
        "COO": lambda: [(coo @ coo).coalesce().values()],
    }


def recurrent() -> Job:
    dense, x = 0.8 * pruned(1000, 1000, 0.02), torch.randn(8, 1000)

    def unroll(transition: Model, x: Tensor) -> Tensor:
        state = x
        for _ in range(100):
            state = (transition(state) + x).tanh()
        return state

    weights = {OURS: SparseParameter(dense), "dense": dense.clone().requires_grad_()}
    job = {
        name: training(partial(unroll, partial(F.linear, weight=W)), x, W)
        for name, W in weights.items()
    }
    with if_installed():
        A = Sparse(dense).to_torch_sparse().requires_grad_().fill_cache_()
        job["torch_sparse"] = training(
            lambda x: unroll(A.matmul, x.T.contiguous()).T, x, A.storage.value()
        )
    return job


JOBS: dict[str, Callable[[], Job]] = {
    "linear50": partial(linear, 0.5),
    "linear70": partial(linear, 0.3),
    "linear90": partial(linear, 0.1),
    "linear98": partial(linear, 0.02),
    "conv90": partial(convolution, 0.1),
    "decode50": partial(decode, 0.5),
    "decode80": partial(decode, 0.2),
    "decode50_bf16": partial(decode, 0.5, torch.bfloat16),
    "decode80_bf16": partial(decode, 0.2, torch.bfloat16),
    "decode80_4": partial(decode, 0.2, tokens=4),
    "graph_f64": partial(aggregation, torch.float64),
    "graph_bf16": partial(aggregation, torch.bfloat16),
    "minibatch": minibatch,
    "normalized": normalized,
    "attention": attention,
    "two_hops": two_hops,
    "recurrent": recurrent,
}
