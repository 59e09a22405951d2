"""Checkpoint format 1 for a sharded tensor: its values and its indices are DTensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from sparsemod._pattern import formats
from sparsemod._pattern.caches import lasting
from sparsemod._pattern.core import UNKNOWN_DIGEST, UnknownPattern
from sparsemod._pattern.indices import check_backed, index_dtype
from sparsemod._tensor.sparse import describe, is_dtensor
from sparsemod.distributed import _meshes
from sparsemod.distributed._ranks import jointly
from sparsemod.distributed._sharded import ShardedPattern, ShardedSparse, from_shares, from_whole
from sparsemod.serialization import _format1


@_format1.entries.register(ShardedSparse)
def entries(tensor: ShardedSparse, key: str, keep_vars: bool = False) -> dict[str, Tensor]:
    """What a state dict holds for `tensor`. It does not communicate."""
    pattern, device = tensor._pattern, tensor.device
    if pattern.is_known:
        indices = pattern.local_indices().to(device)
    else:
        size = pattern.sparse_dim, len(_meshes.share(pattern.nnz, pattern.mesh))
        indices = torch.zeros(size, dtype=index_dtype(*pattern.shape), device=device)
    return {
        key: tensor if keep_vars else tensor.values().detach(),
        f"{key}.indices": _meshes.as_dtensor(indices, pattern.mesh, 1, pattern.nnz),
        f"{key}.shape": torch.tensor(pattern.shape, device=device),
        f"{key}.digest": _format1.shared_digest(key, tensor),
    }


@_format1.read.register(ShardedPattern)
def read(live: ShardedPattern, state_dict: Mapping[str, Any], key: str) -> formats.Parts:
    """Check what `state_dict` holds under `key`, whole or in shards. All ranks must call this."""
    stored, mesh = state_dict[key], live.mesh
    if isinstance(stored, ShardedSparse):
        state_dict = entries(stored, key)
    with lasting():
        values, pattern = (_read_shards if is_dtensor(stored) else _read_whole)(
            state_dict, key, live
        )
        return _meshes.as_dtensor(values.detach(), mesh, 0, pattern.nnz), pattern


def _read_whole(state_dict: Mapping[str, Any], key: str, live: ShardedPattern) -> formats.Parts:
    unknown = UnknownPattern(live.shape, live.sparse_dim, live.nnz)
    values, whole = jointly(
        "Loading", lambda: _format1.read(unknown, state_dict, key), *_meshes.exchanges(live.mesh)
    )
    return _meshes.my_part(values, live.mesh).clone(), from_whole(whole, live.mesh)


def _read_shards(state_dict: Mapping[str, Any], key: str, live: ShardedPattern) -> formats.Parts:
    mesh, digest = live.mesh, state_dict.get(f"{key}.digest")
    values, indices = state_dict[key], state_dict.get(f"{key}.indices")
    jointly("Loading", lambda: _check_parts(state_dict, key, live), *_meshes.exchanges(mesh))
    nnz, values, indices = len(values), values.to_local(), indices.to_local()  # type: ignore[union-attr]
    if indices.is_meta or (digest is not None and digest.tolist() == UNKNOWN_DIGEST):
        if nnz == live.nnz and (values.is_meta or not live.is_known):
            return values, live
        raise ValueError("It comes from a model on the meta device, so it has no pattern.")
    is_live = live.is_known and nnz == live.nnz
    is_live = is_live and torch.equal(indices, live.local_indices().to(indices.device))
    if _meshes.distinct(str(is_live), mesh) == {"True"}:
        pattern = live
    else:
        pattern = from_shares(indices, live.shape, nnz, mesh)
    is_intact = digest is None or pattern.has_digest(digest)
    if _meshes.distinct(str(is_intact), mesh) != {"True"}:
        raise ValueError(_format1.WRONG_DIGEST)
    return values, pattern


def _check_parts(state_dict: Mapping[str, Any], key: str, live: ShardedPattern) -> None:
    values, indices, shape = (state_dict.get(key + end) for end in ("", ".indices", ".shape"))
    for name, part, dim in ((key, values, 0), (f"{key}.indices", indices, 1)):
        wanted = live.mesh, _meshes.placements(live.mesh, dim)
        if not isinstance(part, DTensor) or (part.device_mesh, part.placements) != wanted:
            raise TypeError(
                f'"{name}" must be a DTensor on {wanted[0]} with the placements {wanted[1]}, but '
                f"is {describe(part)}. Keep all the keys that `state_dict()` gave, and change the "
                "mesh through `torch.distributed.checkpoint`."
            )
    assert values is not None and indices is not None
    check_backed(indices.to_local(), f'"{key}.indices"', live.sparse_dim)
    for name in (f"{key}.shape", f"{key}.digest"):
        if isinstance(part := state_dict.get(name), Tensor) and part.numel() > len(UNKNOWN_DIGEST):
            raise ValueError(f'"{name}" is {describe(part)}, which is too long. It is damaged.')
    if not isinstance(shape, Tensor) or not (shape.is_meta or shape.tolist() == list(live.shape)):
        found = tuple(shape.tolist()) if isinstance(shape, Tensor) else "none"
        raise ValueError(
            f"size mismatch: the checkpoint has the shape {found}, and the model "
            f"{tuple(live.shape)}."
        )
    if (indices.shape, values.shape[1:]) != ((live.sparse_dim, len(values)), live.values_shape[1:]):
        raise ValueError(
            f"Its indices are {describe(indices)}, and its values {describe(values)}. One of the "
            "two is truncated, or has been replaced."
        )
