"""``torch.sparse.softmax`` and ``log_softmax``, which range over the stored entries."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod import _kernels
from sparsemod._errors import unsupported
from sparsemod._ops.operands import as_cast_for, wrap_dim
from sparsemod._ops.reduce import Groups
from sparsemod._pattern import Pattern
from sparsemod._pattern.axes import incidence, without_vectors
from sparsemod._pattern.encodings import is_countable
from sparsemod._precision import widened
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import functions_named, implements_unary
from sparsemod._tensor.sparse import wrap

Statistic = Callable[[Tensor], Tensor]


def _normalize(input: Sparse, dim: int, dtype: torch.dtype | None, log: bool) -> Sparse:
    values, pattern = input.values(), input._pattern
    values = values.to(dtype) if dtype else as_cast_for(partial(torch.softmax, dim=0), values)
    if not values.is_floating_point():
        raise RuntimeError(f"`softmax` needs floating values, not {values.dtype}. Pass `dtype`.")
    dim = wrap_dim(dim, len(pattern.shape))
    if dim >= pattern.sparse_dim:
        normalize = torch.log_softmax if log else torch.softmax
        return wrap(normalize(values, dim - pattern.sparse_dim + 1), pattern)
    largest, total = _statistics(without_vectors(pattern), dim, has_vectors=values.dim() > 1)
    wide = widened(values)
    shifted = wide - largest(wide.detach())
    powers = shifted.exp()
    totals = total(powers)
    return wrap((shifted - totals.log() if log else powers / totals).to(values.dtype), pattern)


def _statistics(pattern: Pattern, dim: int, has_vectors: bool) -> tuple[Statistic, Statistic]:
    """Two functions that give each entry the largest and the sum of its line along `dim`."""
    if pattern.is_matrix and torch.compiler.is_dynamo_compiling():  # It cannot build a pattern.
        statistics = _by_groups(pattern, dim)
        return partial(_of_each_head, statistics[0]), partial(_of_each_head, statistics[1])
    if pattern.is_matrix and not has_vectors and is_countable(pattern.nnz, pattern.shape[1 - dim]):
        return _by_groups(pattern, dim)
    # For a vector in each entry, products are many times quicker than PyTorch's scatters.
    lines = incidence(pattern, dim)
    largest = partial(_kernels.reduce_matmul, reduce="max")
    return partial(_by_products, lines, largest), partial(_by_products, lines, _kernels.matmul)


def _by_groups(pattern: Pattern, dim: int) -> tuple[Statistic, Statistic]:
    groups = Groups("softmax", pattern, dim)
    return (
        lambda values: groups.spread(groups.stored_extreme(values, "amax"), values),
        lambda values: groups.spread(groups.sum(values), values),
    )


def _of_each_head(statistic: Statistic, values: Tensor) -> Tensor:
    heads = values[..., None].flatten(1).unbind(1)
    return torch.stack([statistic(head) for head in heads], dim=1).view(values.shape)


def _by_products(lines: Pattern, reduce: Callable[..., Tensor], values: Tensor) -> Tensor:
    ones = torch.ones(len(values), dtype=values.dtype, device=values.device)
    by_line = reduce(lines, ones, values[..., None].flatten(1))
    return _kernels.matmul(lines, ones, by_line, transpose=True).view(values.shape)


@implements_unary(torch.sparse.softmax)
def softmax(input: Sparse, dim: int, dtype: torch.dtype | None = None) -> Sparse:
    return _normalize(input, dim, dtype, log=False)


@implements_unary(torch.sparse.log_softmax)
def log_softmax(input: Sparse, dim: int, dtype: torch.dtype | None = None) -> Sparse:
    return _normalize(input, dim, dtype, log=True)


def _refuse_dense(name: str) -> None:
    @implements_unary(*functions_named(name), getattr(F, name))
    def refuse(input: Sparse, *args: Any, **kwargs: Any) -> Tensor:
        raise unsupported(
            name,
            "gives absent entries a weight, so the result would be dense",
            f"For the stored entries alone, use `torch.sparse.{name}(W, dim)`; for the whole "
            f"matrix, `W.to_dense().{name}(dim)`.",
        )


_refuse_dense("softmax")
_refuse_dense("log_softmax")
