"""Memory and traffic of one matrix on several ranks, and what sharded indices cost under FSDP."""

from __future__ import annotations

import gc
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the group and gloo's threads alive.
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

import sparsemod
from benchmarks import report
from benchmarks.jobs import pruned
from benchmarks.measure import peak_bytes, time_once
from sparsemod import Sparse, SparseParameter

NODES, ENTRIES, WIDTH = 500_000, 10_000_000, 16
_PARTS = 4


def _edges(part: int, reach: int) -> Tensor:
    """A quarter of the edges. Nine in ten end within `reach` nodes of their start."""
    generator, count = torch.Generator().manual_seed(part), ENTRIES // _PARTS
    starts, steps = (torch.randint(size, (count,), generator=generator) for size in (NODES, reach))
    steps[: count // 10] = torch.randint(NODES, (count // 10,), generator=generator)
    return torch.stack([starts, (starts + steps) % NODES]).int()


def _held_bytes(W: Any, optimizer: torch.optim.Optimizer) -> int:
    state = (each.values() if each.dim() else each for each in optimizer.state[W].values())
    tensors = W.values(), W.grad.values(), *state, *W._pattern.tensors()
    local = (each.to_local() if hasattr(each, "device_mesh") else each for each in tensors)
    storages = [each.untyped_storage() for each in local]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


class _Traffic(TorchDispatchMode):
    received = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.c10d.alltoall_base_.default:
            self.received += args[0].nbytes
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def _one_matrix(mesh: DeviceMesh, reach: int) -> list[float]:
    """On one rank, with an ordinary `SparseParameter`."""
    from torch.distributed.tensor import DTensor, Shard

    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cpu", (ranks,))
    x = torch.randn(NODES // ranks, WIDTH)
    x = (DTensor.from_local(x, mesh, [Shard(0)]) if ranks > 1 else x).requires_grad_()
    edges = torch.cat([_edges(part, reach) for part in range(rank, _PARTS, ranks)], dim=1)
    entries, made = (edges, torch.ones(edges.shape[1]), (NODES, NODES)), []

    def step() -> None:
        W, optimizer = made
        optimizer.zero_grad()
        x.grad, result = None, W @ x
        (result.to_local() if ranks > 1 else result).square().sum().backward()
        optimizer.step()

    def build_and_train() -> None:
        if ranks > 1:
            W = nn.Parameter(sparsemod.distributed.from_local(*entries, mesh))
        else:
            W = SparseParameter(torch.sparse_coo_tensor(*entries, check_invariants=False))
        made.extend([W, torch.optim.Adam([W])])
        step(), step()

    peak = peak_bytes(build_and_train, "cpu")
    held, seconds = _held_bytes(*made), time_once(step, "cpu")
    with torch.no_grad(), _Traffic() as traffic:
        made[0] @ x
    return [peak, held, traffic.received, seconds]


def _fsdp(mesh: DeviceMesh, density: float) -> list[float]:
    """Against the same layers with a dense vector of values under FSDP, and whole indices."""
    from torch.distributed.fsdp import fully_shard

    class WholeIndices(nn.Module):
        def __init__(self, W: Sparse) -> None:
            super().__init__()
            self.pattern, self.values = W, nn.Parameter(W.values().clone())

        def forward(self, x: Tensor) -> Tensor:
            return nn.functional.linear(x, self.pattern.with_values(self.values))

    def linear(W: Sparse) -> nn.Module:
        layer = nn.Linear(2048, 2048, bias=False, device="meta")
        layer.weight = SparseParameter(W.clone())
        return layer

    def stepper(make: Callable[[Sparse], nn.Module], is_sharded: bool = True) -> tuple[Any, ...]:
        torch.manual_seed(0)
        model = nn.Sequential(*(make(Sparse(pruned(2048, 2048, density) / 20)) for _ in range(3)))
        for module in (*model, model) if is_sharded else ():
            fully_shard(module, mesh=mesh)
        optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(64, 2048)

        def step() -> None:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        step()
        return step, model[1], optimizer

    ours, theirs, alone = stepper(linear), stepper(WholeIndices), stepper(linear, False)
    times = [[time_once(each[0], "cpu") for each in (ours, theirs)] for _ in range(15)]
    held = (_held_bytes(layer.weight, optimizer) for _, layer, optimizer in (ours, alone))
    return [*held, *map(statistics.median, zip(*times, strict=True))]


def _work(
    rank: int, ranks: int, folder: str, job: Callable[..., list[float]], argument: Any
) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    figures = torch.tensor(job(mesh, argument), dtype=torch.float64)
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    if rank == 0:
        Path(folder, "figures").write_text(json.dumps(figures.tolist()))
    dist.barrier()
    getattr(mesh, "_pg_registry", {}).clear()  # DTensor's caches keep the mesh, and it the group.
    gc.collect()  # A wrapper that outlives the group keeps its threads, which can abort the exit.
    dist.destroy_process_group()


def _on_ranks(ranks: int, job: Callable[..., list[float]], argument: Any) -> list[float]:
    """The largest of each figure over the ranks, in fresh processes."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_work, (ranks, folder, job, argument), nprocs=ranks)
        return json.loads(Path(folder, "figures").read_text())


def one_matrix() -> None:
    rows = []
    for name, reach in {"local": 5_000, "random": NODES}.items():
        figures = {ranks: _on_ranks(ranks, _one_matrix, reach) for ranks in (1, 2, 4)}
        for ranks, (peak, held, received, seconds) in figures.items():
            gathered = 4 * NODES * WIDTH * (ranks - 1) / ranks
            sizes = [
                f"{size / 1e6:.0f} ({size / whole:.2f})"
                for size, whole in zip((peak, held), figures[1], strict=False)
            ]
            traffic = f"{received / 1e6:.1f}", f"{gathered / 1e6:.1f}"
            rows.append([name, ranks, *sizes, *traffic, f"{1e3 * seconds:.0f}"])
    header = ["edges", "ranks", "peak, MB", "between steps, MB", "received, MB", "all-gather, MB"]
    report.table([*header, "step, ms"], rows)


def fsdp() -> None:
    rows = []
    for density in (0.02, 0.1, 0.5):
        held, alone, ours, theirs = _on_ranks(2, _fsdp, density)
        times = f"{1e3 * ours:.0f}", f"{1e3 * theirs:.0f}", f"{ours / theirs:.2f}x"
        rows.append([f"{density:.0%}", f"{held / alone:.2f}", *times])
    report.table(
        ["density", "held, share of one process", "step, ms", "whole indices, ms", "cost"], rows
    )
