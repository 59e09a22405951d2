"""Reductions and extremes. Absent entries count as the zeros that they are."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemod._errors import unsupported
from sparsemod._kernels.reductions import line_sums, spread
from sparsemod._ops.operands import cast_like, wrap_dim, wrap_dims
from sparsemod._pattern import Pattern, axes
from sparsemod._pattern.derived import coalesce
from sparsemod._pattern.indices import index_dtype
from sparsemod._precision import (
    HALF_DTYPES,
    accumulable,
    gathered,
    summed,
    widened,
    without_autocast,
)
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import functions_named, implements, implements_unary
from sparsemod._tensor.sparse import describe, wrap

Dims = int | Sequence[int] | None


_MOST_DENSE = 1 << 24

_SMALL = 1 << 14


class Groups:
    """The entries of a sparse tensor, grouped by the element of the result that they reduce to.

    If the result `is_sparse`, only the groups that have an entry are counted. By default it is
    dense, unless it is a sum of whole matrices, or has several dimensions and is very large.
    """

    def __init__(
        self,
        name: str,
        pattern: Pattern,
        dim: Dims,
        keepdim: bool = False,
        is_sparse: bool | None = None,
    ) -> None:
        shape, dims = pattern.shape, list(range(len(pattern.shape)))
        reduced = dims if dim is None else wrap_dims(name, dim, len(dims)) or dims
        self.pattern, self.dim, self._reduced = pattern, reduced[0], sorted(reduced)
        self._kept = [each for each in dims if each not in reduced]
        self.is_whole = not self._kept
        self.size = math.prod([shape[each] for each in reduced])
        self.count = math.prod([shape[each] for each in self._kept])
        result_dims = dims if keepdim else self._kept
        self.result_shape = [1 if each in reduced else shape[each] for each in result_dims]
        if is_sparse is None:
            is_sparse = len(self._kept) > 1 and self.size > 0 and self._is_like_a_matrix()
        self.is_sparse = is_sparse and not self.is_whole
        self._are_lines = pattern.is_matrix and not (self.is_whole or self.is_sparse)
        if self.is_sparse:
            grouping = tuple(() if each in reduced else (each,) for each in result_dims)
            self._result, self._slots = axes.projected(axes.without_dense_dims(pattern), grouping)
            self.count = self._result.nnz

    def _is_like_a_matrix(self) -> bool:
        last = self.pattern.sparse_dim - 1
        are_kept = last in self._kept and last - 1 in self._kept
        return are_kept or self.count > max(_MOST_DENSE, self.pattern.nnz)

    def _linear(self, dims: list[int]) -> Tensor:
        pattern = axes.without_dense_dims(self.pattern)
        indices, sizes = [pattern.along(dim) for dim in dims], [pattern.shape[dim] for dim in dims]
        return axes.linear_index(indices, sizes)

    def index(self, values: Tensor) -> Tensor:
        """The group of each element of the flattened `values`."""
        if self.is_whole:
            return torch.zeros(values.numel(), dtype=torch.int64, device=values.device)
        index = self._slots if self.is_sparse else self._linear(self._kept)
        return index.to(values.device, torch.int64)

    def places(self) -> Tensor:
        """Where in its group each element of the flattened values is."""
        return self._linear(self._reduced)

    def ranks(self, index: Tensor, order: Tensor | None) -> Tensor:
        """How many of its group come before each element, in the `order` that sorts `index`."""
        counts = torch.bincount(index, minlength=self.count)
        numbers = torch.arange(len(index), device=index.device)
        if order is not None:
            numbers = torch.empty_like(index).index_put_((order,), numbers)
        return numbers - (counts.cumsum(0) - counts).index_select(0, index)

    def gaps(self, index: Tensor, places: Tensor, count: int) -> Tensor:
        """The first `count` places of each group at which nothing is stored, or beyond its end."""
        if self._reduced[0] == len(self._kept):  # The groups follow one another already.
            order = None
        else:
            order = self.pattern.transposed()[1] if self._are_lines else index.argsort(stable=True)
        gaps_before = (places - self.ranks(index, order)).clamp(max=count)
        entries = torch.bincount(
            index * (count + 1) + gaps_before, minlength=self.count * (count + 1)
        )
        entries_before = entries.reshape(self.count, count + 1)[:, :count].cumsum(1)
        return entries_before + torch.arange(count, device=index.device)

    def sum(self, values: Tensor) -> Tensor:
        if self.is_whole:
            return values.sum().reshape(1)
        if values.dtype is torch.bool:  # MPS cannot scatter int64.
            counts = values.flatten().to(index_dtype(values.numel()))
            return summed(counts, self.index(values), self.count).long()
        if not (values.is_floating_point() or values.is_complex()):
            values = values.long()
        if self._are_lines:
            return line_sums(self.pattern, values, 1 - self.dim)
        return summed(values.flatten(), self.index(values), self.count)

    def spread(self, result: Tensor, values: Tensor) -> Tensor:
        """For each of `values`, the element of `result` that is its group's."""
        if self.is_whole:
            return result
        if self._are_lines:
            return spread(self.pattern, result, 1 - self.dim)
        return gathered(result, self.index(values)).reshape(values.shape)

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
        present = self.sum(torch.ones_like(values, dtype=torch.bool))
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
        return wrap(result, self._result) if self.is_sparse else result.reshape(self.result_shape)


def power(base: Tensor, exponent: float) -> Tensor:
    """A power whose gradient at zero is zero, as that of a dense norm is."""
    is_zero = base == 0
    return base.masked_fill(is_zero, 1).pow(exponent).masked_fill(is_zero, 0)


@implements_unary(*functions_named("sum"))
def sum_(
    input: Sparse, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    groups, values = Groups("sum", input._pattern, dim, keepdim), input.values()
    if dtype is None:
        return groups.finish(cast_like(torch.sum, groups.sum, values))
    return groups.finish(groups.sum(values.to(dtype)).to(dtype))


@implements_unary(*functions_named("mean"))
def mean(
    input: Sparse, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    groups, values = Groups("mean", input._pattern, dim, keepdim), input.values()
    values = values if dtype is None else values.to(dtype)
    if not (values.is_floating_point() or values.is_complex()):
        raise RuntimeError(f"`mean` needs floating or complex values, not {values.dtype}.")
    return groups.finish(groups.sum(widened(values)) / float(groups.size)).to(values.dtype)


@implements_unary(*functions_named("count_nonzero"))
def count_nonzero(input: Sparse, dim: Any = None, *more: int) -> Tensor:
    groups = Groups("count_nonzero", input._pattern, (dim, *more) if more else dim)
    return groups.finish(groups.sum(input.values() != 0))


@implements_unary(*functions_named("any"))
def any_(input: Sparse, dim: Dims = None, keepdim: bool = False) -> Tensor:
    groups = _explicit_groups("any", input, dim, keepdim)
    return groups.finish(groups.sum(input.values() != 0) > 0)


@implements_unary(*functions_named("all"))
def all_(input: Sparse, dim: Dims = None, keepdim: bool = False) -> Tensor:
    groups, values = _explicit_groups("all", input, dim, keepdim), input.values()
    return groups.finish(groups.sum(values != 0) == min(groups.size, values.numel() + 1))


def _explicit_groups(name: str, input: Sparse, dim: Dims, keepdim: bool) -> Groups:
    if isinstance(dim, (list, tuple)) and not dim:  # To `any` and `all`, that means no dimension.
        raise unsupported(name, "takes no empty `dim` with a sparse tensor")
    return Groups(name, input._pattern, dim, keepdim)


@implements_unary(*functions_named("nansum"))
def nansum(input: Sparse, *args: Any, **kwargs: Any) -> Tensor:
    values = input.values()
    with without_autocast(values):  # It has a rule for `sum` alone.
        return sum_(wrap(values.masked_fill(values.isnan(), 0), input._pattern), *args, **kwargs)


def _moments(name: str) -> None:
    @implements_unary(*functions_named(name))
    def moments(
        input: Sparse,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        dims, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        groups, values = Groups(name, input._pattern, dims, keepdim), input.values()
        if not (values.is_floating_point() or values.is_complex()):
            raise RuntimeError(f"`{name}` needs floating or complex values, not {values.dtype}.")
        freedom = max(0.0, float(groups.size) - (unbiased if correction is None else correction))
        if groups.is_sparse and not freedom:
            raise unsupported(name, "has no degrees of freedom here, so it is NaN everywhere")
        wide = accumulable(values)
        mean = groups.sum(wide) / float(groups.size)
        absent = float(groups.size) - groups.sum(torch.ones_like(wide.real))
        squares = groups.sum(_squared(wide - groups.spread(mean, wide))) + absent * _squared(mean)
        result = squares / freedom
        result = power(result, 0.5) if name.startswith("std") else result
        result = groups.finish(result.to(values.real.dtype))
        return (result, groups.finish(mean.to(values.dtype))) if name.endswith("mean") else result


def _squared(values: Tensor) -> Tensor:
    return (values * values.conj()).real


for _name in ("var", "std", "var_mean", "std_mean"):
    _moments(_name)


@implements_unary(torch._sparse_sum)
def sparse_sum(input: Sparse, dim: Dims = None, *, dtype: torch.dtype | None = None) -> Tensor:
    """``torch.sparse.sum``, whose result stays sparse while a sparse dimension is left."""
    values, pattern = input.values(), input._pattern
    dims = [] if dim is None else wrap_dims("torch.sparse.sum", dim, len(pattern.shape))
    if len(dims) in (0, len(pattern.shape)):
        return values.sum(dtype=dtype)
    kept = [each for each in range(len(pattern.shape)) if each not in dims]
    sparse = [each for each in kept if each < pattern.sparse_dim]
    within = [each - pattern.sparse_dim + 1 for each in dims if each >= pattern.sparse_dim]
    if not sparse:
        return values.sum([0, *within], dtype=dtype)
    values = values if dtype is None else values.to(dtype)
    if values.dtype in HALF_DTYPES and within:  # It is rounded after both sums.
        return sparse_sum(wrap(widened(values), pattern), dim).to(values.dtype)
    values = values.sum(within, dtype=dtype) if within else values
    shape = [pattern.shape[each] for each in kept]
    return wrap(*coalesce(pattern.coordinates()[sparse], values, shape))


def _extremes(name: str, of_two: Any) -> None:
    reduction, returns = f"a{name}", getattr(torch.return_types, name)

    @implements_unary(*functions_named(reduction))
    def extreme(input: Sparse, dim: Dims = None, keepdim: bool = False) -> Tensor:
        groups = Groups(reduction, input._pattern, dim, keepdim)
        return groups.finish(groups.extreme(input.values(), reduction))

    @implements_unary(*functions_named(f"arg{name}"))
    def place_of_extreme(input: Sparse, dim: int | None = None, keepdim: bool = False) -> Tensor:
        groups = Groups(f"arg{name}", input._pattern, dim if dim is None else [dim], keepdim)
        return groups.finish(_first_extreme(groups, input.values().flatten(), reduction)[1])

    @implements(*functions_named(name))
    def with_places(
        input: Sparse, dim: Any = None, keepdim: bool = False, other: Any = None
    ) -> Any:
        if other is not None or isinstance(dim, Tensor):
            return of_two(input, dim if other is None else other)
        if dim is None:
            return extreme(input)
        groups = Groups(name, input._pattern, [dim], keepdim)
        found = _first_extreme(groups, input.values().flatten(), reduction)
        return returns([groups.finish(each) for each in found])


def _first_extreme(groups: Groups, values: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    """Each group's extreme, and the first place at which it is reached."""
    extreme = groups.extreme(values.detach(), reduction)
    index, places = groups.index(values), groups.places()
    reaches = ((values == extreme.index_select(0, index)) | values.isnan()).nonzero()[:, 0]
    first = torch.full_like(extreme, groups.size, dtype=index_dtype(groups.size))
    first.scatter_reduce_(0, index[reaches], places[reaches].to(first.dtype), "amin")
    first_gap = groups.gaps(index, places, 1)[:, 0]
    first = torch.where(extreme == 0, torch.minimum(first, first_gap), first)
    wins = reaches[places[reaches] == first[index[reaches]]]
    return torch.zeros_like(extreme).index_put((index[wins],), values[wins]), first


_extremes("max", torch.maximum)
_extremes("min", torch.minimum)


@implements_unary(*functions_named("aminmax"))
def aminmax(input: Sparse, *, dim: int | None = None, keepdim: bool = False) -> Any:
    dims = () if dim is None else dim
    return torch.return_types.aminmax((input.amin(dims, keepdim), input.amax(dims, keepdim)))


@implements_unary(*functions_named("topk"))
def topk(input: Sparse, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    dim, k = wrap_dim(dim, input.dim()), operator.index(k)
    groups, values = Groups("topk", input._pattern, dim, is_sparse=False), input.values().flatten()
    if not 0 <= k <= groups.size:
        raise RuntimeError(f"`topk` cannot take {k} along dimension {dim} of {describe(input)}.")
    if groups.count * groups.size <= _SMALL + 4 * len(values):  # Quicker than sorting twice.
        return input.to_dense().topk(k, dim, largest, sorted)
    index, places = groups.index(values), groups.places()
    order = values.argsort(descending=largest, stable=True)
    order = order[index[order].argsort(stable=True)]
    # The absent zeros of a group rank between the entries that lose to zero and the others.
    loses = values < 0 if largest else ~(values <= 0)
    absent = groups.size - groups.sum(torch.ones_like(index, dtype=torch.bool))
    ranks = groups.ranks(index, order) + loses * absent[index]
    is_taken = ranks < k
    slots = index[is_taken], ranks[is_taken]
    nth_gap = torch.arange(k, device=index.device) - groups.sum(~loses)[:, None]
    found = groups.gaps(index, places, k).gather(1, nth_gap.clamp(min=0))
    best = values.new_zeros(groups.count, k).index_put(slots, values[is_taken])
    best, found = (
        each.reshape(*groups.result_shape, k).movedim(-1, dim).contiguous()
        for each in (best, found.index_put(slots, places[is_taken]))
    )
    return torch.return_types.topk((best, found))
