"""Several tensors, or several copies of one, put together."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemod.pattern.axes import checked_size
from sparsemod.pattern.derived import coalesce
from sparsemod.tensor import Sparse
from sparsemod.tensor.broadcasting import alike, expanded, require_dense_room, tiled, with_dims
from sparsemod.tensor.dimensions import sparse_through
from sparsemod.tensor.handlers import implements, implements_unary, spellings
from sparsemod.tensor.operands import (
    broadcasts_to,
    colocate,
    densified,
    listed,
    stored_whole,
    wrap_dim,
)
from sparsemod.tensor.read_only import mark_read_only
from sparsemod.tensor.sparse import describe, is_plain, wrap


def _joined(name: str, tensors: Sequence[Tensor], dim: int, new_dim: bool) -> Tensor:
    if any(map(is_plain, tensors)):
        tensors = colocate(*tensors)
        require_dense_room(name, max(each.numel() for each in tensors), tensors)
        return getattr(torch, name)([*map(densified, tensors)], dim)  # type: ignore[no-any-return]
    parts = alike(colocate(*tensors))
    dim = wrap_dim(dim, len(parts[0]._pattern.shape) + new_dim)
    parts = [wrap(*sparse_through(part.values(), part._pattern, dim - new_dim)) for part in parts]
    blocks, others, length = [], None, 0
    for part in parts:
        indices, shape = part.indices(), list(part._pattern.shape)
        if new_dim:
            indices = torch.cat([indices[:dim], torch.zeros_like(indices[:1]), indices[dim:]])
            shape.insert(dim, 1)
        before, after = shape[:dim], shape[dim + 1 :]
        others = others or (before, after, len(indices))
        if (before, after, len(indices)) != others:
            raise RuntimeError(
                f"`{name}` along dimension {dim} needs the other sizes to be equal, but got "
                f"{describe(parts[0])} and {describe(part)}."
            )
        indices[dim] += length
        length = checked_size(length + shape[dim])
        blocks.append(indices)
    values = torch.cat([part.values() for part in parts])
    return wrap(*coalesce(torch.cat(blocks, dim=1), values, (*before, length, *after)))


@implements(*spellings("cat", "concat", "concatenate"))
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _joined("cat", tensors, dim, new_dim=False)


@implements(*spellings("stack"))
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _joined("stack", tensors, dim, new_dim=True)


@implements(torch.hstack)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(tensors, int(tensors[0].dim() > 1))


@implements(torch.vstack, torch.row_stack)
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(torch.atleast_2d(tensors))


@implements(torch.dstack)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(torch.atleast_3d(tensors), 2)


@implements(torch.column_stack)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([each.unsqueeze(1) if each.dim() == 1 else each for each in tensors], 1)


@implements(torch.block_diag)
def block_diag(*tensors: Tensor) -> Sparse:
    indices, values, shape = [], [], [0, 0]
    for tensor in colocate(*tensors):
        if tensor.dim() > 2:
            raise RuntimeError(f"`block_diag` takes matrices or vectors, not {describe(tensor)}.")
        sparse = tensor if isinstance(tensor, Sparse) else stored_whole(torch.atleast_2d(tensor))
        block, pattern = with_dims(sparse, 2)
        indices.append(pattern.coordinates() + torch.tensor(shape, device=pattern.device)[:, None])
        values.append(block)
        shape = [checked_size(a + b) for a, b in zip(shape, pattern.shape, strict=True)]
    return wrap(*coalesce(torch.cat(indices, dim=1), torch.cat(values), shape, may_share=True))


def _sizes(arguments: tuple[Any, ...], named: dict[str, Any]) -> list[int]:
    return [operator.index(size) for size in listed([*arguments, *named.values()])]


@implements_unary(Tensor.repeat)
def repeat(input: Sparse, *repeats: Any, **named: Any) -> Sparse:
    counts = _sizes(repeats, named)
    if len(counts) < input.dim() or min(counts) < 0:
        raise RuntimeError(
            f"`repeat` needs a count of 0 or more for each dimension of {describe(input)}, but "
            f"got {counts}."
        )
    return tiled("repeat", input, counts)


@implements_unary(*spellings("tile"))
def tile(input: Sparse, *dims: Any, **named: Any) -> Sparse:
    counts = _sizes(dims, named)
    return repeat(input, [1] * (input.dim() - len(counts)) + counts)


@implements_unary(*spellings("expand", "broadcast_to"))
def expand(input: Sparse, *size: Any, **named: Any) -> Tensor:
    shape, old = _sizes(size, named), input._pattern.shape
    for dim in range(-min(len(shape), len(old)), 0):
        shape[dim] = old[dim] if shape[dim] == -1 else shape[dim]
    if not broadcasts_to(old, shape) or min(shape) < 0:
        raise RuntimeError(f"`expand` cannot broadcast {describe(input)} to {tuple(shape)}.")
    result = expanded("expand", input, shape)
    return input if result is input else mark_read_only(result)
