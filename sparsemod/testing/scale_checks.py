"""What each rank does in the checks that need several. Each compares with the dense matrix."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sparsemod.parameter import SparseBuffer
from sparsemod.rewiring import set_pattern_
from sparsemod.testing.device_checks import assert_near, assert_same_gradient, draw, linear_layer

#: It gets this rank's device, and a folder that all ranks share.
RankCheck = Callable[[torch.device, Path], None]


def _backward(model: nn.Module, device: torch.device) -> torch.Tensor:
    """Take this rank's part of a batch through `model` and back, and return the whole batch."""
    x = draw(4 * dist.get_world_size(), 20, seed=1)
    model.zero_grad()
    model(
        x.chunk(dist.get_world_size())[dist.get_rank()].float().to(device)
    ).square().mean().backward()
    return x


def ddp(device: torch.device, folder: Path, drops: int = 0) -> None:
    """Each rank starts from a pattern of its own, and has to end with the gradient of rank 0's."""
    layer = linear_layer(seed=dist.get_rank()).to(device)
    layer.mask = SparseBuffer(draw(5, 5, density=0.5, seed=dist.get_rank()).float().to(device))
    model = nn.parallel.DistributedDataParallel(layer)
    for _ in range(3):
        assert_same_gradient(layer, _backward(model, device))
        set_pattern_(layer.weight, layer.weight.indices()[:, drops:])  # type: ignore[arg-type]


@functools.cache
def _mesh(kind: str) -> Any:
    return dist.device_mesh.init_device_mesh(kind, (dist.get_world_size(),))


def _sharded_layer(seed: int, device: torch.device) -> Any:
    from torch.distributed.fsdp import fully_shard  # It is slow to import.

    layer: Any = fully_shard(linear_layer(seed).to(device), mesh=_mesh(device.type))
    if torch.__version__ < "2.9":  # There, gloo sums when it is asked to average.
        layer.set_force_sum_reduction_for_comms(True)
    return layer


def _assert_is_first_layer(layer: Any, device: torch.device) -> None:
    whole, x = linear_layer(0).to(device), _backward(layer, device)
    whole.weight.grad = layer.weight.grad.full_tensor()
    assert_near(layer.weight.full_tensor().to_dense(), whole.weight.to_dense().cpu().double())
    assert_same_gradient(whole, x)


def fsdp(device: torch.device, folder: Path) -> None:
    _assert_is_first_layer(_sharded_layer(dist.get_rank(), device), device)


def checkpoint(device: torch.device, folder: Path) -> None:
    from torch.distributed import checkpoint

    checkpoint.save(_sharded_layer(0, device).state_dict(), checkpoint_id=folder / "saved")
    layer = _sharded_layer(5, device)
    checkpoint.load(layer.state_dict(), checkpoint_id=folder / "saved")
    _assert_is_first_layer(layer, device)


def one_matrix(device: torch.device, folder: Path) -> None:
    from torch.distributed.tensor import Shard, distribute_tensor

    from sparsemod.distributed import from_local

    mesh, dense, x = _mesh(device.type), draw(9, 7, density=0.4), draw(7, 3, seed=1)
    mine = dense.nonzero().t()[:, dist.get_rank() :: dist.get_world_size()]
    W: Any = nn.Parameter(from_local(mine, dense[tuple(mine)].float(), dense.shape, mesh))
    shards = distribute_tensor(x.float(), mesh, [Shard(0)]).requires_grad_()
    result = (W @ shards).full_tensor()
    result.sum().backward()
    assert_near(result, dense @ x)
    assert_near(W.grad.full_tensor().values(), x.sum(1).expand(9, 7)[dense != 0])
    assert_near(shards.grad.full_tensor(), dense.sum(0)[:, None].expand(7, 3))  # type: ignore[union-attr]


CHECKS: dict[str, RankCheck] = {
    "DDP": ddp,
    "another nnz under DDP": functools.partial(ddp, drops=3),
    "FSDP2": fsdp,
    "a distributed checkpoint": checkpoint,
    "one matrix on many ranks": one_matrix,
}
