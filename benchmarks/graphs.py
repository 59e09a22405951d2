"""The samplers beside torch-sparse's, and masked attention beside PyTorch's dense kernel.

Run it as ``python -m benchmarks.graphs``. The samplers need torch-sparse and PyG.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.measure import time_in_turns
from sparsemod import Sparse

_NODES, _EDGES = 100_000, 1_000_000


def _row(name: str, job: Callable[[Any], object], ours: Any, theirs: Any) -> None:
    calls = {"ours": functools.partial(job, ours), "theirs": functools.partial(job, theirs)}
    timings = time_in_turns(calls, "cpu", budget=0.5).values()
    cells = (f"{1e3 * each.seconds:.3g}{' (disturbed)' * each.is_disturbed}" for each in timings)
    print("|", " | ".join([name, *cells]), "|")


def attention() -> None:
    print("| A step of 4 heads of width 64 on 2,048 tokens | sparse mask, ms | dense mask, ms |")
    print("|---|--:|--:|")
    q, k, v = (torch.randn(1, 4, 2048, 64, requires_grad=True) for _ in range(3))

    def step(mask: torch.Tensor) -> object:
        return torch.autograd.grad(F.scaled_dot_product_attention(q, k, v, mask).sum(), (q, k, v))

    for window in (16, 64, 256):
        dense = torch.ones(2048, 2048, dtype=torch.bool).tril().triu(1 - window)
        _row(f"A window of {window}", step, Sparse(dense), dense)


def samplers() -> None:
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader
    from torch_sparse import SparseTensor

    print("| 100,000 nodes, a million edges | sparsemod, ms | torch-sparse, ms |\n|---|--:|--:|")
    rows, columns = torch.arange(_EDGES) % _NODES, torch.randint(_NODES, (_EDGES,))
    original = SparseTensor(row=rows, col=columns, value=torch.rand(_EDGES)).coalesce()
    graphs, nodes = (Sparse(original), original), torch.randperm(_NODES)
    jobs: dict[str, Callable[[Any], object]] = {
        "`sample_adj`, 10 for each of 16 nodes": lambda A: A.sample_adj(nodes[:16], 10),
        "`sample_adj`, 10 for each of 1,024 nodes": lambda A: A.sample_adj(nodes[:1024], 10),
        "`sample_adj`, all of 1,024 nodes": lambda A: A.sample_adj(nodes[:1024], -1),
        "`sample`, 10 for each of 1,024 nodes": lambda A: A.sample(10, nodes[:1024]),
        "`sample`, 10 for each node": lambda A: A.sample(10),
        "`random_walk`, 20 steps from 10,000 nodes": lambda A: A.random_walk(nodes[:10_000], 20),
        "`saint_subgraph` of 1,000 nodes": lambda A: A.saint_subgraph(nodes[:1000]),
        "`saint_subgraph` of 20,000 nodes": lambda A: A.saint_subgraph(nodes[:20_000]),
    }
    for name, job in jobs.items():
        _row(name, job, *graphs)
    warnings.filterwarnings("ignore", "Using 'NeighborSampler' without")
    loaders = [NeighborLoader(Data(x=torch.randn(_NODES, 8), adj_t=A), [15, 10]) for A in graphs]
    _row("`NeighborLoader`, [15, 10] from 1,024 nodes", lambda draw: draw(nodes[:1024]), *loaders)


if __name__ == "__main__":
    torch.manual_seed(0)
    attention()
    print()
    samplers()
