"""``python -m sparsemod check --speed``: a few jobs on each backend, beside dense and CSR.

CSR is PyTorch's, which on CUDA is cuSPARSE, at its best: int32, and the transpose built once.
"""

from __future__ import annotations

import functools
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod._state import SparseParameter
from sparsemod._tensor import Sparse
from sparsemod.testing._switch import backends_of, using

Call = Callable[[], Sequence[Tensor]]
Job = dict[str, Call]

_OURS = "ours"
_SECONDS = 0.15


def report(device: torch.device) -> str:
    """A Markdown table. A GPU gets jobs that are large enough to fill it."""
    scale = 1 if device.type == "cuda" else 8
    graph = functools.partial(_graph_step, 170_000 // scale, 1_200_000 // scale, 128)
    layer = functools.partial(_layers, 14336 // scale, 4096 // scale, torch.bfloat16)
    jobs = {
        "graph, training step, float32": functools.partial(graph, torch.float32),
        "graph, training step, bfloat16": functools.partial(graph, torch.bfloat16),
        **{
            f"{tokens} token(s), {1 - density:.0%} zeros": functools.partial(layer, density, tokens)
            for density, tokens in ((0.5, 1), (0.2, 1), (0.5, 4), (0.5, 2048 // scale))
        },
    }
    backends, is_cuda = backends_of(device), device.type == "cuda"
    lines = [
        f"Microseconds on {device}" + ("; in brackets, as a CUDA graph" if is_cuda else ""),
        f"\n| | {' | '.join(backends)} | dense | {'cuSPARSE' if is_cuda else 'CSR'} |",
        "|---|" + "--:|" * (len(backends) + 2),
    ]
    with warnings.catch_warnings(), torch.random.fork_rng([device] if is_cuda else []):
        warnings.filterwarnings("ignore", "Sparse .* (beta|implicitly)")
        for name, build in jobs.items():
            torch.manual_seed(0)
            job = build(device)
            cells = [using(backend)(_cell)(job, _OURS, device) for backend in backends]
            cells += [_cell(job, peer, device) for peer in ("dense", "CSR")]
            lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _cell(job: Job, system: str, device: torch.device) -> str:
    if system not in job:
        return "-"
    try:
        return _times(job, system, device)
    except RuntimeError:  # PyTorch has CSR for few devices and dtypes.
        if system != "CSR":
            raise
        return "-"


def _times(job: Job, system: str, device: torch.device) -> str:
    results = job[system]()
    for result, ours in zip(results, job[_OURS](), strict=True):
        if not torch.dist(result.float(), ours.float()) <= 0.05 * ours.float().norm():
            return "differs"
    cell = f"{_microseconds(job[system], device) / len(results):,.0f}"
    if device.type == "cuda":
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(side):  # The timing has ended with a wait for the device.
            job[system]()
        with torch.cuda.graph(graph, stream=side):
            job[system]()
        cell += f" ({_microseconds(graph.replay, device) / len(results):,.0f})"
    return cell


def _microseconds(call: Callable[[], object], device: torch.device) -> float:
    """The median of runs of several calls, so that a device is kept as busy as in a model."""
    times: list[float] = []
    repeats = 1 if device.type == "cpu" else 5
    while len(times) < 3 or sum(times) < _SECONDS:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times) / repeats


def _csr(pointers: Tensor, columns: Tensor, shape: torch.Size, values: Tensor) -> Tensor:
    return torch.sparse_csr_tensor(pointers, columns, values, shape, check_invariants=False)


def _with_positions_of(W: Sparse) -> Callable[[Tensor], Tensor]:
    return functools.partial(_csr, W.crow_indices().int(), W.col_indices().int(), W.shape)


def _graph_step(
    nodes: int, edges: int, width: int, dtype: torch.dtype, device: torch.device
) -> Job:
    """``A @ x`` and both its gradients, on a graph whose degrees follow a power law."""
    ends = torch.randperm(nodes)[(torch.rand(2, edges) ** 3 * nodes).long().clamp(max=nodes - 1)]
    coo = torch.sparse_coo_tensor(ends, torch.rand(edges), (nodes, nodes), check_invariants=False)
    A: Any = Sparse(coo).to(device, dtype)
    x, grad = torch.randn(2, nodes, width).to(device, dtype)
    W, values, order = SparseParameter(A), A.values(), A._pattern.transposed()[1]
    forward, backward = _with_positions_of(A), _with_positions_of(A.t())
    leaf, zeros = x.clone().requires_grad_(), torch.zeros(A.nnz(), device=device)

    def ours() -> list[Tensor]:
        return [torch.autograd.grad(W @ leaf, (W, leaf), grad)[1]]

    def csr() -> list[Tensor]:
        torch.mm(forward(values), x)
        torch.sparse.sampled_addmm(forward(zeros), grad.float(), x.float().t(), beta=0)  # No half.
        return [torch.mm(backward(values.index_select(0, order)), grad)]

    return {_OURS: ours, "CSR": csr}


def _layers(
    outputs: int, inputs: int, dtype: torch.dtype, density: float, tokens: int, device: torch.device
) -> Job:
    """Six layers, so that none stays in the cache. The time is that of one."""
    draw = functools.partial(torch.rand, outputs, inputs, device=device)
    dense = [((draw() - 0.5) * (draw() < density)).to(dtype) for _ in range(6)]
    sparse, x = [Sparse(W) for W in dense], torch.randn(tokens, inputs).to(device, dtype)
    compressed = functools.cache(lambda: [_with_positions_of(W)(W.values()) for W in sparse])
    columns = x.t().contiguous()
    return {
        _OURS: lambda: [F.linear(x, W) for W in sparse],
        "dense": lambda: [F.linear(x, W) for W in dense],
        "CSR": lambda: [torch.mm(A, columns).t() for A in compressed()],
    }
