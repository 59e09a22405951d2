"""Reductions. Absent entries count as the zeros that they are, and results are dense."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemod import formats
from sparsemod.ops.operands import widened, wrap_dim
from sparsemod.pattern import Pattern, coalesce
from sparsemod.tensor import Sparse, implements_unary, spellings, unsupported, wrap

Dims = int | Sequence[int] | None


class Groups:
    """The entries of a sparse tensor, grouped by the element of the result that they reduce to."""

    def __init__(self, name: str, pattern: Pattern, dim: Dims, keepdim: bool = False) -> None:
        ndim = len(pattern.shape)
        dims = list(dim) if isinstance(dim, (list, tuple)) else [] if dim is None else [dim]
        reduced = [wrap_dim(each, ndim) for each in dims] or list(range(ndim))
        if len(set(reduced)) != len(reduced):
            raise RuntimeError(f"`{name}` got the same dimension twice in {dim}.")
        self.is_whole = len(reduced) == ndim
        if not self.is_whole and not pattern.is_matrix:
            problem = f"reduces a sparse tensor of {pattern.describe()} only as a whole"
            raise unsupported(name, problem)
        self.pattern = pattern
        self.dim = reduced[0]
        self.size = math.prod([pattern.shape[each] for each in reduced])
        self.count = 1 if self.is_whole else pattern.shape[1 - self.dim]
        self.result_shape = [
            1 if each in reduced else size
            for each, size in enumerate(pattern.shape)
            if keepdim or each not in reduced
        ]

    def index(self, values: Tensor) -> Tensor:
        """The group of each element of the flattened `values`."""
        if self.is_whole:
            return torch.zeros(values.numel(), dtype=torch.int64, device=values.device)
        return self.pattern.indices[1 - self.dim].long()

    def sum(self, values: Tensor) -> Tensor:
        if self.is_whole:
            return values.sum().reshape(1)
        if not (values.is_floating_point() or values.is_complex()):
            values = values.long()
        wide = widened(values)
        return wide.new_zeros(self.count).scatter_add(0, self.index(values), wide).to(values.dtype)

    def stored_extreme(self, values: Tensor, reduction: str) -> Tensor:
        """The "amax" or "amin" of each group's stored values; undefined where it has none."""
        # A start that ties with the result would take a share of its gradient.
        start = values.new_full((self.count,), torch.nan if values.is_floating_point() else 0)
        index = self.index(values)
        return start.scatter_reduce(0, index, values.flatten(), reduction, include_self=False)

    def extreme(self, values: Tensor, reduction: str) -> Tensor:
        """The "amax" or "amin" of each group, absent zeros included."""
        if self.size == 0:
            raise IndexError(
                f"`{reduction}` needs at least one element to reduce, but the sparse tensor has "
                f"the shape {tuple(self.pattern.shape)}."
            )
        stored = self.stored_extreme(values, reduction)
        present = self.sum(torch.ones_like(values, dtype=torch.int64))
        has_absent = present < min(self.size, values.numel() + 1)
        loses = (present == 0) | (has_absent & (stored < 0 if reduction == "amax" else stored > 0))
        result = stored.masked_fill(loses, 0)
        if not result.requires_grad:
            return result
        # Ties share the gradient evenly, and absent zeros take their share away.
        zeros = self.sum(values == 0).float()
        share = zeros / (zeros + (float(self.size) - present)).clamp(min=1)
        return result * torch.where(has_absent & (result == 0), share, 1).to(result.dtype)

    def finish(self, result: Tensor) -> Tensor:
        return result.reshape(self.result_shape)


@implements_unary(*spellings("sum"))
def sum_(
    input: Sparse, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    groups, values = Groups("sum", input._pattern, dim, keepdim), input.values()
    if dtype is None:
        return groups.finish(groups.sum(values))
    return groups.finish(groups.sum(values.to(dtype)).to(dtype))


@implements_unary(*spellings("mean"))
def mean(
    input: Sparse, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    groups, values = Groups("mean", input._pattern, dim, keepdim), input.values()
    values = values if dtype is None else values.to(dtype)
    if not (values.is_floating_point() or values.is_complex()):
        raise RuntimeError(f"`mean` needs floating or complex values, not {values.dtype}.")
    return groups.finish(groups.sum(widened(values)) / float(groups.size)).to(values.dtype)


@implements_unary(*spellings("count_nonzero"))
def count_nonzero(input: Sparse, dim: Dims = None) -> Tensor:
    groups = Groups("count_nonzero", input._pattern, dim)
    return groups.finish(groups.sum(input.values() != 0))


@implements_unary(*spellings("any"))
def any_(input: Sparse, dim: Dims = None, keepdim: bool = False) -> Tensor:
    groups = _explicit_groups("any", input, dim, keepdim)
    return groups.finish(groups.sum(input.values() != 0) > 0)


@implements_unary(*spellings("all"))
def all_(input: Sparse, dim: Dims = None, keepdim: bool = False) -> Tensor:
    groups, values = _explicit_groups("all", input, dim, keepdim), input.values()
    return groups.finish(groups.sum(values != 0) == min(groups.size, values.numel() + 1))


def _explicit_groups(name: str, input: Sparse, dim: Dims, keepdim: bool) -> Groups:
    if isinstance(dim, (list, tuple)) and not dim:  # Which here means none, not all.
        raise unsupported(name, "takes no empty `dim` with a sparse tensor")
    return Groups(name, input._pattern, dim, keepdim)


def _extremes(reduction: str, with_indices: str, returns: Any) -> None:
    @implements_unary(*spellings(reduction))
    def extreme(input: Sparse, dim: Dims = None, keepdim: bool = False) -> Tensor:
        groups = Groups(reduction, input._pattern, dim, keepdim)
        return groups.finish(groups.extreme(input.values(), reduction))

    @implements_unary(*spellings(with_indices))
    def extreme_with_indices(
        input: Sparse, dim: Any = None, keepdim: bool = False, **other: Any
    ) -> Any:
        if other or isinstance(dim, Tensor):
            raise unsupported(with_indices, "does not compare a sparse tensor with another tensor")
        if dim is None:
            return extreme(input)
        groups, values = Groups(with_indices, input._pattern, dim, keepdim), input.values()
        if groups.is_whole:
            raise unsupported(with_indices, "takes a `dim` only with a sparse matrix")
        where = _first_extreme(groups, values.detach(), reduction)
        group = torch.arange(groups.count, device=where.device)
        positions = torch.stack([where, group] if groups.dim == 0 else [group, where])
        result = formats.values_at(values, input._pattern, positions)
        return returns((groups.finish(result), groups.finish(where)))


def _first_extreme(groups: Groups, values: Tensor, reduction: str) -> Tensor:
    """Where along the reduced dimension each group first reaches its extreme."""
    extreme, pattern = groups.extreme(values, reduction), groups.pattern
    if groups.dim == 0:
        pattern, order = pattern.transposed()
        values = values[order]
    rows, columns = pattern.indices.long()
    reaches = (values == extreme[rows]) | values.isnan()
    first = torch.full_like(extreme, groups.size, dtype=torch.int64)
    first.scatter_reduce_(0, rows[reaches], columns[reaches], "amin")
    # The entries of a row that come before its first gap are those whose column is their rank.
    rank = torch.arange(pattern.nnz, device=rows.device) - pattern.row_pointers()[rows]
    first_gap = torch.zeros_like(first).scatter_add_(0, rows, (columns == rank).long())
    return torch.where(extreme == 0, torch.minimum(first, first_gap), first)


_extremes("amax", "max", torch.return_types.max)
_extremes("amin", "min", torch.return_types.min)


@implements_unary(torch._sparse_sum)
def sparse_sum(input: Sparse, dim: Dims = None, *, dtype: torch.dtype | None = None) -> Tensor:
    """``torch.sparse.sum``, whose result stays sparse while a sparse dimension is left."""
    groups, values = Groups("torch.sparse.sum", input._pattern, dim), input.values()
    if groups.is_whole:
        return values.sum(dtype=dtype)
    values = values if dtype is None else values.to(dtype)
    sums, pattern = coalesce(groups.index(values)[None], widened(values), (groups.count,))
    return wrap(sums.to(values.dtype), pattern)
