"""A DDP step, an RPC round trip, and saving plus loading, against the same on plain tensors."""

from __future__ import annotations

import gc
import io
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the group and gloo's threads alive.
from torch import Tensor, nn
from torch.distributed import rpc

from benchmarks.measure import Call, time_once
from benchmarks.workloads import uniform
from sparsemod import SparseParameter

_ROUNDS = 9


class _Sparse(nn.Module):
    def __init__(self, W: Tensor) -> None:
        super().__init__()
        self.W = W

    def forward(self, scale: Tensor) -> Tensor:
        return self.W.values().dot(scale)  # Next to no arithmetic, which would hide the traffic.


class _Plain(nn.Module):
    def __init__(self, W: Tensor) -> None:
        super().__init__()
        self.values = nn.Parameter(W.values().detach().clone())
        self.register_buffer("indices", W.indices().int())

    def forward(self, scale: Tensor) -> Tensor:
        return self.values.dot(scale)


def milliseconds(sizes: tuple[int, ...]) -> dict[str, tuple[float, float]]:
    """The time of each job with a sparse parameter and with plain tensors, on two processes."""
    for variable in ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_work, (folder, sizes), nprocs=2)
        return json.loads(Path(folder, "results").read_text())


def _work(rank: int, folder: str, sizes: tuple[int, ...]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/rpc")
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    _measure(rank, folder, sizes)
    rpc.shutdown()
    gc.collect()  # A wrapper that outlives the group keeps its threads, which can abort the exit.
    dist.destroy_process_group()


def _measure(rank: int, folder: str, sizes: tuple[int, ...]) -> None:
    results = {}
    for nnz in sizes:
        W = SparseParameter(uniform(nnz // 200, 20_000, 0.01))
        jobs: dict[str, Callable[[nn.Module], Call]] = {"DDP step": _ddp_step}
        if rank == 0:
            jobs |= {"RPC round trip": _round_trip, "save and load": _save_and_load}
        calls = {name: (job(_Sparse(W)), job(_Plain(W))) for name, job in jobs.items()}
        if rank == 0:
            calls["save and load, another pattern"] = _swap(W), _save_and_load(_Plain(W))
        for name, pair in calls.items():
            results[f"{name}, {nnz:,} entries"] = _medians(pair)
        dist.barrier()
    if rank == 0:
        Path(folder, "results").write_text(json.dumps(dict(sorted(results.items()))))


def _medians(calls: tuple[Call, Call]) -> list[float]:
    """Calls take turns in a fixed order, since both ranks must take the same steps."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, own in zip(calls, times, strict=True):
            call()
            own += [1e3 * time_once(call, "cpu") for _ in range(3)]
    return [statistics.median(own) for own in times]


def _ddp_step(model: nn.Module) -> Call:
    # Without this, DDP would send the plain model's indices on every step.
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, ["indices"]
    )
    ddp = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=1e-3)
    weight = next(model.parameters())
    scale = torch.ones(weight.nnz() if isinstance(weight, SparseParameter) else len(weight))

    def step() -> None:
        optimizer.zero_grad()
        ddp(scale).backward()
        optimizer.step()

    return step


def _echo(value: object) -> object:
    return value


def _round_trip(model: nn.Module) -> Call:
    tensors = [tensor.detach() for tensor in (*model.parameters(), *model.buffers())]
    return lambda: rpc.rpc_sync("w1", _echo, (tensors,))


def _save_and_load(model: nn.Module, target: nn.Module | None = None) -> Call:
    def call() -> None:
        torch.save(model.state_dict(), file := io.BytesIO())
        file.seek(0)
        (model if target is None else target).load_state_dict(torch.load(file))

    return call


def _swap(W: Tensor) -> Call:
    """Load into a fresh model each time, which has to check and hash the indices."""
    empty = torch.zeros(W.shape, layout=torch.sparse_coo)
    return lambda: _save_and_load(_Sparse(W), _Sparse(SparseParameter(empty)))()
