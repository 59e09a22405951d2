"""How DTensor shares a dimension out along the last dimension of a mesh, and talk over a mesh."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from sparsemod._pattern.pieces import as_bytes
from sparsemod.distributed._ranks import Exchange, gather_notes


def shard_group(mesh: DeviceMesh) -> Any:
    return mesh.get_group(mesh.ndim - 1)


def device_of(mesh: DeviceMesh) -> torch.device:
    """This rank's own device, where all that goes into a collective has to be."""
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    return torch.device(
        mesh.device_type, torch.get_device_module(mesh.device_type).current_device()
    )


def exchanges(mesh: DeviceMesh) -> list[Exchange]:
    """Arguments for `jointly`. The notes are those of the ranks that hold the other shards."""
    groups = map(mesh.get_group, range(mesh.ndim))
    return [functools.partial(gather_notes, group=each, device=device_of(mesh)) for each in groups]


def distinct(text: str, mesh: DeviceMesh) -> set[str]:
    """What all ranks of the mesh have for `text`."""
    found = {text}
    for exchange in exchanges(mesh):
        found.update(*exchange(sorted(found)))
    return found


def chunk_size(size: int, mesh: DeviceMesh) -> int:
    return max(1, -(-size // mesh.size(mesh.ndim - 1)))


def share(size: int, mesh: DeviceMesh, rank: int | None = None) -> range:
    """Which of `size` items a rank has; by default this one."""
    rank, step = (
        mesh.get_local_rank(mesh.ndim - 1) if rank is None else rank,
        chunk_size(size, mesh),
    )
    return range(min(rank * step, size), min((rank + 1) * step, size))


def my_part(whole: Tensor, mesh: DeviceMesh, dim: int = 0) -> Tensor:
    mine = share(whole.shape[dim], mesh)
    return whole.narrow(dim, mine.start, len(mine))


def placements(mesh: DeviceMesh, dim: int) -> tuple[Placement, ...]:
    return (*[Replicate()] * (mesh.ndim - 1), Shard(dim))


def as_dtensor(local: Tensor, mesh: DeviceMesh, dim: int, size: int) -> DTensor:
    """The DTensor of which `local` is this rank's share of `size` along `dim`. It stays put."""
    shape = torch.Size([*local.shape[:dim], size, *local.shape[dim + 1 :]])
    stride = tuple(math.prod(max(1, n) for n in shape[at + 1 :]) for at in range(len(shape)))
    result = DTensor.from_local(
        local.contiguous(), mesh, placements(mesh, dim), shape=shape, stride=stride
    )
    return result if result.device == local.device else result.to(local.device)  # type: ignore[return-value]


def counts_from_others(mine: list[int], mesh: DeviceMesh) -> list[int]:
    """Given how many items this rank has for each, how many each has for it."""
    sent = torch.tensor(mine, device=device_of(mesh))
    dist.all_to_all_single(received := torch.empty_like(sent), sent, group=shard_group(mesh))
    return received.tolist()


def swap(items: Tensor, sent: list[int], received: list[int], mesh: DeviceMesh) -> Tensor:
    """Send a run of `items` to each rank, and return what they sent, in their order.

    Every rank must take part, also in the backward pass.
    """
    return _Swap.apply(items, sent, received, mesh)  # type: ignore[no-any-return]


class _Swap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, items: Tensor, sent: list[int], received: list[int], mesh: Any) -> Tensor:
        ctx.way_back, rank = (received, sent, mesh), mesh.get_local_rank(mesh.ndim - 1)
        before, own, after = items.split([sum(sent[:rank]), sent[rank], sum(sent[rank + 1 :])])
        sent, received = ([*each[:rank], 0, *each[rank + 1 :]] for each in (sent, received))
        # As bytes, since backends lack some types.
        outgoing = torch.cat([before, after]).contiguous()
        incoming = items.new_empty(sum(received), *items.shape[1:])
        width = math.prod(items.shape[1:]) * items.itemsize
        incoming_bytes, outgoing_bytes = ([n * width for n in each] for each in (received, sent))
        dist.all_to_all_single(
            as_bytes(incoming),
            as_bytes(outgoing),
            incoming_bytes,
            outgoing_bytes,
            shard_group(mesh),
        )
        del outgoing
        lower = sum(received[:rank])
        return torch.cat([incoming[:lower], own, incoming[lower:]])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return swap(grad, *ctx.way_back), None, None, None
