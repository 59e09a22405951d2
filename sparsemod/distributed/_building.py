"""Making a sharded tensor, from a whole one or from entries that lie anywhere."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from sparsemod._pattern import Pattern, formats
from sparsemod._pattern.caches import lasting
from sparsemod._pattern.derived import coalesce
from sparsemod._pattern.indices import sort_keys
from sparsemod._pattern.pieces import as_bytes
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import describe, is_dtensor, is_plain, own, wrap
from sparsemod.distributed import _meshes, _sharded_format, _sharded_ops  # noqa: F401
from sparsemod.distributed._ranks import adopt_from_rank_zero, jointly, with_notes
from sparsemod.distributed._sharded import as_leaf, from_shares, from_whole

_SAMPLES_PER_RANK = 256


def distribute(W: Any, mesh: DeviceMesh) -> Sparse:
    """The matrix of the mesh's first rank, with its entries shared out evenly.

    All ranks must call this. The result is a leaf, and a ``DTensor`` that ``nn.Parameter`` takes.

    Args:
        W: Anything that `Sparse` takes, in the same shape and dtype on all ranks.
        mesh: A ``DeviceMesh`` of one dimension.
    """
    _check_mesh(mesh)

    def convert() -> Sparse:
        if is_dtensor(W):
            raise TypeError(f"`distribute` takes a whole matrix, but got {describe(W)}.")
        if getattr(W, "grad_fn", None) is not None:
            raise RuntimeError(
                "`distribute` makes a new leaf, so no gradient would reach what its argument was "
                "computed from. Call `detach()` first, or use `from_local`."
            )
        return Sparse(W)

    whole = jointly("`distribute`", convert, *_meshes.exchanges(mesh))
    values, pattern = of_first_rank("W", whole, mesh)
    with lasting():
        values = values.clone(memory_format=torch.contiguous_format)
        dist.broadcast(as_bytes(values), group=mesh.get_group(), group_src=0)
        mine = _meshes.my_part(values, mesh).to(
            "meta" if whole.is_meta else values.device, copy=True
        )
        shards = _meshes.as_dtensor(mine, mesh, 0, pattern.nnz)
        sharded = as_leaf(shards.requires_grad_(whole.requires_grad), from_whole(pattern, mesh))
    sharded._source = whole._source
    return sharded


def of_first_rank(name: str, W: Sparse, mesh: DeviceMesh) -> tuple[Tensor, Pattern]:
    """The first rank's pattern, with its values if ranks differ in that. `W` stays as it is."""
    device = _meshes.device_of(mesh)
    with lasting():
        values = W.values().detach()
        values = torch.zeros_like(values, device=device) if W.is_meta else values.to(device)
        copy = own(values.detach(), W._pattern.to(device))
        for dim in range(mesh.ndim):
            adopt_from_rank_zero({name: copy}, mesh.get_group(dim), may_be_unknown=True)
        return copy.values().detach(), copy._pattern


def from_local(indices: Tensor, values: Tensor, shape: Sequence[int], mesh: DeviceMesh) -> Sparse:
    """Like `distribute`, from any entries on any rank. No rank sees the whole.

    Repeated positions are summed, also across ranks. Gradients reach `values`.

    Args:
        indices: This rank's positions in the whole matrix, ``(2, n)``, in any order.
        values: One for each of them.
        shape: That of the whole matrix.
        mesh: A ``DeviceMesh`` of one dimension.
    """
    _check_mesh(mesh)
    device = _meshes.device_of(mesh)

    def sort() -> tuple[formats.Parts, Any]:
        if not is_plain(values) or is_dtensor(values) or is_dtensor(indices):
            raise TypeError(
                f"`from_local` takes this rank's plain tensors, not {describe(values)}."
            )
        merged, pattern = formats.from_entries(indices, values, tuple(map(int, shape)))
        trains = values.requires_grad and torch.is_grad_enabled()
        kind = f"the shape {tuple(pattern.shape)}, {pattern.sparse_dim} rows of indices"
        kind += f" and values of {values.dtype}"
        return (merged.to(device), pattern.to(device)), [pattern.nnz, kind + " that train" * trains]

    (values, pattern), notes = with_notes("`from_local`", sort, *_meshes.exchanges(mesh))
    counts, kinds = zip(*notes, strict=True)
    for rank, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise ValueError(
                f"Only the entries may differ between ranks, but rank 0 has {kinds[0]}, and rank "
                f"{rank} has {kind}."
            )
    shape, indices = pattern.shape, pattern.coordinates()
    cuts = _cuts_by_sample(indices, shape, sum(counts), mesh)
    indices, values = _sent(indices, values, cuts, mesh)
    del pattern
    values, pattern = coalesce(indices, values, shape, may_share=True)

    merged = _meshes.exchanges(mesh)[0](pattern.nnz)
    nnz, first = sum(merged), sum(merged[: mesh.get_local_rank()])
    starts = (_meshes.share(nnz, mesh, rank).start - first for rank in range(1, mesh.size()))
    cuts = [min(max(start, 0), pattern.nnz) for start in starts]
    indices, values = _sent(pattern.coordinates(), values, cuts, mesh)
    del pattern
    sharded = from_shares(indices, shape, nnz, mesh)
    return wrap(_meshes.as_dtensor(values, mesh, 0, nnz), sharded)


def _check_mesh(mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"`mesh` must be a DeviceMesh, but got {describe(mesh)}.")
    if mesh.ndim != 1 or mesh.get_coordinate() is None:
        raise ValueError(
            f"A sparse matrix is shared out over a mesh of one dimension that has this rank, but "
            f"got {mesh}. Pick a dimension, as in `mesh['tp']`."
        )


def _cuts_by_sample(
    indices: Tensor, shape: Sequence[int], total: int, mesh: DeviceMesh
) -> list[int]:
    """Where to cut these sorted indices, so that each rank gets a range of about as many.

    Ranges of rows would not do: one row may hold most entries.
    """
    ranks = mesh.size()
    step = max(1, total // (_SAMPLES_PER_RANK * ranks))
    offset = step * mesh.get_local_rank() // ranks  # Lest ranks with like entries sample alike.
    samples = sorted(
        itertools.chain(*_meshes.exchanges(mesh)[0](indices[:, offset::step].t().tolist()))
    )
    if not samples or ranks == 1:
        return [0] * (ranks - 1)
    borders = indices.new_tensor([samples[len(samples) * at // ranks] for at in range(1, ranks)])
    keys = sort_keys(torch.cat([borders.t(), indices], dim=1), shape)
    return torch.searchsorted(keys[ranks - 1 :], keys[: ranks - 1]).tolist()


def _sent(
    indices: Tensor, values: Tensor, cuts: list[int], mesh: DeviceMesh
) -> tuple[Tensor, Tensor]:
    """Send the runs between `cuts` to the ranks in turn, and return the entries that arrive."""
    sent = [end - start for start, end in itertools.pairwise([0, *cuts, len(values)])]
    route = sent, _meshes.counts_from_others(sent, mesh), mesh
    return torch.stack([_meshes.swap(index, *route) for index in indices]), _meshes.swap(
        values, *route
    )
