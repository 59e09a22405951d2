"""Products, sums and scaling of a sharded matrix. Ranks exchange only the rows that they need.

A rank numbers the rows and columns that its entries use, which gives it a small ordinary matrix.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from sparsemod.distributed import meshes
from sparsemod.distributed.sharded import ShardedSparse
from sparsemod.distributed.shares import ShardedPattern
from sparsemod.errors import unsupported
from sparsemod.pattern import Pattern
from sparsemod.pattern.core import compact
from sparsemod.pattern.encodings import is_countable
from sparsemod.pattern.ordering import index_dtype
from sparsemod.precision import widened
from sparsemod.tensor import Sparse
from sparsemod.tensor.factors import in_one_dtype, without_autocast
from sparsemod.tensor.sparse import describe, require_matrix, wrap


class Halo(NamedTuple):
    """The rows or columns that a rank's entries use, and the ranks that hold their numbers."""

    size: int  # Of the whole dimension.
    used: Tensor  # In rising order.
    asked: list[int]  # How many of those each rank holds.
    lent: Tensor  # What each rank in turn uses of this rank's share, counted from its start.
    served: list[int]  # How many that is for each.
    mesh: DeviceMesh

    def fetch(self, x: DTensor, dim: int) -> Tensor:
        """The slices of `x` along `dim` that this rank uses, along the first dimension."""
        if x.placements[0].is_replicate():
            # Each rank has a part of the gradient, which the first step adds up on the way back.
            whole = x.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
            return whole.movedim(dim, 0).index_select(0, self.used)
        mine = x.redistribute(placements=[Shard(dim)]).to_local().movedim(dim, 0)
        return meshes.swap(mine.index_select(0, self.lent), self.served, self.asked, self.mesh)

    def deliver(self, parts: Tensor, dim: int) -> DTensor:
        """The sum of all ranks' `parts`, one for each of `used`, sharded along `dim`."""
        arrived = widened(meshes.swap(parts, self.asked, self.served, self.mesh))
        mine = arrived.new_zeros(len(meshes.share(self.size, self.mesh)), *parts.shape[1:])
        mine = mine.index_add_(0, self.lent, arrived).to(parts.dtype)
        return meshes.as_dtensor(mine.movedim(0, dim), self.mesh, dim, self.size)


def _halo(used: Tensor, size: int, mesh: DeviceMesh) -> Halo:
    owners = used // meshes.chunk_size(size, mesh)
    asked = torch.bincount(owners, minlength=mesh.size()).tolist()
    served = meshes.counts_from_others(asked, mesh)
    lent = meshes.swap(used, asked, served, mesh) - meshes.share(size, mesh).start
    return Halo(size, used, asked, lent, served, mesh)


def _renumber(index: Tensor, size: int) -> Tensor:
    """Count only the numbers that are in `index`, in place, and return those."""
    if not is_countable(len(index), size):
        used, numbers = index.unique(return_inverse=True)
        index.copy_(numbers)
        return used.clone()  # type: ignore[no-any-return]
    is_used = index.new_zeros(size, dtype=torch.bool).index_put_(
        (index,), index.new_ones((), dtype=torch.bool)
    )
    index.copy_(is_used.cumsum(0, dtype=index.dtype).index_select(0, index)).sub_(1)
    return is_used.nonzero()[:, 0].to(index.dtype)


def _plan(pattern: ShardedPattern) -> tuple[Pattern, Halo, Halo]:
    indices = pattern.local_indices().to(meshes.device_of(pattern.mesh))
    halos = []
    for index, size in zip(indices, pattern.shape, strict=True):
        halos.append(_halo(_renumber(index, size), size, pattern.mesh))
    shape = [len(halo.used) for halo in halos]
    return compact(indices.to(index_dtype(*shape)), shape), *halos  # type: ignore[return-value]


def local_matrix(
    name: str, W: ShardedSparse, operand: Tensor | None = None
) -> tuple[Sparse, Halo, Halo]:
    """This rank's matrix, and the halos of its rows and columns. The first call communicates."""
    pattern, mesh = W._pattern, W.device_mesh
    require_matrix(pattern, name)
    if mesh.ndim != 1:
        problem = f"takes a sparse matrix on a mesh of one dimension, but this one is on {mesh}"
        raise unsupported(name, problem, "Under FSDP, use it inside its module's `forward`.")
    if operand is not None and not (type(operand) is DTensor and operand.device_mesh == mesh):
        raise unsupported(
            name,
            f"needs a dense DTensor on {mesh} beside a sharded matrix, but got {describe(operand)}",
            "If all ranks hold that, pass `DTensor.from_local(x, mesh, [Replicate()])`.",
        )
    local, rows, columns = pattern.cached("plan", lambda: _plan(pattern))
    values: DTensor = W.values()  # type: ignore[assignment]
    return wrap(values.to_local().view(-1), local), rows, columns


def product(
    name: str, W: ShardedSparse, x: DTensor, dim: int, transpose: bool, bias: Tensor | None = None
) -> DTensor:
    """The matrix or its transpose, applied along `dim` of `x`, and sharded along it."""
    local, rows, columns = local_matrix(name, W, x)
    source, target = (rows, columns) if transpose else (columns, rows)
    if x.dim() < -dim or x.shape[dim] != source.size:
        raise RuntimeError(
            f"`{name}` cannot multiply {describe(W)} and {describe(x)}: the contracted sizes must "
            "be equal."
        )
    dim += x.dim()
    halo = source.fetch(x, dim)
    flat = halo.reshape(len(halo), math.prod(halo.shape[1:]))
    values, flat = in_one_dtype(name, local.values(), flat)
    local, flat = wrap(widened(values), local._pattern), widened(flat)  # Rounded after all sums.
    with without_autocast(flat):
        parts = (flat.t() @ local).t() if transpose else local @ flat
    result = target.deliver(parts.reshape(len(parts), *halo.shape[1:]), dim)
    return (result if bias is None else result + bias.to(values.dtype)).to(values.dtype)  # type: ignore[return-value]
