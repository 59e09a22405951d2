"""Reductions. Absent entries count as the zeros that they are."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparsemod.errors import unsupported
from sparsemod.pattern.derived import coalesce
from sparsemod.precision import HALF_DTYPES, accumulable, widened
from sparsemod.tensor import Sparse
from sparsemod.tensor.factors import cast_like, without_autocast
from sparsemod.tensor.groups import Dims, Groups, power
from sparsemod.tensor.handlers import implements_unary, spellings
from sparsemod.tensor.operands import wrap_dims
from sparsemod.tensor.sparse import wrap


@implements_unary(*spellings("sum"))
def sum_(
    input: Sparse, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    groups, values = Groups("sum", input._pattern, dim, keepdim), input.values()
    if dtype is None:
        return groups.finish(cast_like(torch.sum, groups.sum, values))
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
def count_nonzero(input: Sparse, dim: Any = None, *more: int) -> Tensor:
    groups = Groups("count_nonzero", input._pattern, (dim, *more) if more else dim)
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
    if isinstance(dim, (list, tuple)) and not dim:  # To `any` and `all`, that means no dimension.
        raise unsupported(name, "takes no empty `dim` with a sparse tensor")
    return Groups(name, input._pattern, dim, keepdim)


@implements_unary(*spellings("nansum"))
def nansum(input: Sparse, *args: Any, **kwargs: Any) -> Tensor:
    values = input.values()
    with without_autocast(values):  # It has a rule for `sum` alone.
        return sum_(wrap(values.masked_fill(values.isnan(), 0), input._pattern), *args, **kwargs)


def _moments(name: str) -> None:
    @implements_unary(*spellings(name))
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
