"""Norms that need no decomposition, distances and losses."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod._errors import name_of, unsupported
from sparsemod._kernels.long_rows import LONG
from sparsemod._ops.broadcasting import has_dense_peer, on_entries
from sparsemod._ops.operands import (
    as_cast_for,
    cast_like,
    colocate,
    densified,
    matrix_parts,
    may_have_derivative,
    sample,
    wrap_dim,
)
from sparsemod._ops.reduce import Dims, Groups, power
from sparsemod._precision import HALF_DTYPES, accumulable, widened
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import by_position, functions_named, implements, implements_unary
from sparsemod._tensor.sparse import Handler, wrap

_RUN = 512


def _floating(input: Sparse, dtype: torch.dtype | None) -> Tensor:
    values = input.values() if dtype is None else input.values().to(dtype)
    if not (values.is_floating_point() or values.is_complex()):
        raise RuntimeError(f"A norm needs floating or complex values, not {values.dtype}.")
    return values


@implements_unary(torch.linalg.vector_norm)
def vector_norm(
    x: Sparse,
    ord: Any = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    groups, values = Groups("norm", x._pattern, dim, keepdim), _floating(x, dtype)
    dense = partial(torch.linalg.vector_norm, dtype=dtype)
    return groups.finish(cast_like(dense, partial(_norms, groups, ord=ord), values))


def _norms(groups: Groups, values: Tensor, ord: Any) -> Tensor:
    if isinstance(ord, str) or -math.inf < ord < 0:
        raise unsupported("norm", f"of order {ord!r} does not cover sparse tensors")
    if groups.is_whole and 0 < ord < math.inf:
        return _whole_norm(values, ord).to(values.real.dtype)
    magnitudes = values.abs()
    if abs(ord) == math.inf:
        return groups.extreme(magnitudes, "amax" if ord > 0 else "amin")
    if ord == 0:
        return groups.sum(values != 0).to(magnitudes.dtype)
    return power(groups.sum(power(widened(magnitudes), ord)), 1 / ord).to(magnitudes.dtype)


def _whole_norm(values: Tensor, ord: float) -> Any:
    """On the CPU, PyTorch adds the terms of a norm one after the other."""
    norm = torch.linalg.vector_norm
    if torch.compiler.is_compiling() or not values.is_cpu or values.numel() <= LONG:
        return norm(values, ord)
    if torch.is_grad_enabled() and may_have_derivative(values):
        return norm(accumulable(values), ord)  # That of a run of zeros has no second derivative.
    runs, rest = widened(values).flatten().tensor_split([values.numel() // _RUN * _RUN])
    return norm(accumulable(torch.cat([norm(runs.view(-1, _RUN), ord, 1), rest.abs()])), ord)


@implements_unary(F.normalize)
def normalize(input: Sparse, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Sparse:
    values = as_cast_for(partial(F.normalize, dim=0), _floating(input, None))
    pattern = input._pattern
    has_few_lines = pattern.is_matrix and max(pattern.shape) <= pattern.nnz
    groups, wide = Groups("normalize", pattern, dim, is_sparse=not has_few_lines), widened(values)
    lengths = groups.spread(_norms(groups, wide, p).clamp_min(eps), wide)
    return wrap((wide / lengths).to(values.dtype), pattern)


@implements_unary(torch.linalg.matrix_norm)
def matrix_norm(
    input: Sparse,
    ord: Any = "fro",
    dim: Any = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    _, pattern = matrix_parts(input, "matrix_norm")
    whole = Groups("matrix_norm", pattern, dim, keepdim)
    if ord == "fro":
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    if ord not in (1, -1, math.inf, -math.inf) or not whole.is_whole:
        raise unsupported("matrix_norm", f"of order {ord!r} does not cover sparse tensors")
    sums = vector_norm(input, 1, dim[0 if abs(ord) == 1 else 1], dtype=dtype)
    return whole.finish(sums.amax() if ord > 0 else sums.amin())


@implements_unary(torch.linalg.norm)
def linalg_norm(
    input: Sparse, ord: Any = None, dim: Dims = None, keepdim: bool = False, **options: Any
) -> Tensor:
    if ord is None:
        return vector_norm(input, 2, dim, keepdim, **options)
    dims = tuple(range(len(input._pattern.shape))) if dim is None else dim
    if isinstance(dims, int) or len(dims) == 1:
        return vector_norm(input, ord, dims, keepdim, **options)
    return matrix_norm(input, ord, dims, keepdim, **options)


@implements_unary(*functions_named("norm"))
def norm(
    input: Sparse, p: Any = "fro", dim: Dims = None, keepdim: bool = False, **options: Any
) -> Tensor:
    return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, **options)


@implements_unary(torch.norm_except_dim)
def norm_except_dim(v: Sparse, pow: int = 2, dim: int = 0) -> Tensor:
    if dim == -1:  # To `weight_norm`, that means no dimension.
        return vector_norm(v, pow)
    others = [each for each in range(v.dim()) if each != wrap_dim(dim, v.dim())]
    return densified(vector_norm(v, pow, others, keepdim=True))


@implements_unary(torch._weight_norm)
def weight_norm(v: Sparse, g: Tensor, dim: int = 0) -> Sparse:
    # Dividing at the entries keeps the 0 / 0 of an empty row out of the gradient of `g`.
    values, pattern = v.values(), v._pattern
    lengths = norm_except_dim(wrap(widened(values), pattern), 2, dim)
    scaled = values * (sample(widened(g), pattern) / sample(lengths, pattern))
    return wrap(scaled.to(values.dtype), pattern)


_ZERO_BETWEEN_ZEROS = [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss]
_OTHERS = """
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cosine_similarity
    cross_entropy gaussian_nll_loss hinge_embedding_loss kl_div margin_ranking_loss
    multilabel_soft_margin_loss nll_loss pairwise_distance poisson_nll_loss soft_margin_loss
    triplet_margin_loss
""".split()


def _loss(func: Any) -> Handler:
    def handler(*args: Any, **kwargs: Any) -> Tensor:
        call, operands = by_position(func, args, kwargs)
        operands = colocate(*operands)
        largest = max(math.prod(each.shape) for each in operands if isinstance(each, Sparse))
        if has_dense_peer(largest, operands):
            dense = [each.to_dense() if isinstance(each, Sparse) else each for each in operands]
            return call(*dense)  # type: ignore[no-any-return]
        if func in _ZERO_BETWEEN_ZEROS and all(isinstance(each, Sparse) for each in operands[:2]):
            if all(kwargs.get(name) is None for name in ("weight", "size_average", "reduce")):
                return cast_like(func, partial(_between_sparse, func, **kwargs), *operands[:2])
        raise unsupported(func, "takes a sparse tensor only beside a dense one that is as large")

    return handler


def _between_sparse(
    func: Any, input: Sparse, target: Sparse, *, reduction: str, **options: Any
) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"`reduction` must be 'none', 'sum' or 'mean', but got {reduction!r}.")

    def each_loss(*pair: Tensor) -> Tensor:
        return func(*map(widened, pair), reduction="none", **options)  # type: ignore[no-any-return]

    losses = on_entries(name_of(func), each_loss, input, target)
    result = losses if reduction == "none" else getattr(losses, reduction)()
    is_half = input.dtype in HALF_DTYPES
    return result.to(torch.promote_types(input.dtype, target.dtype)) if is_half else result


for _func in (*_ZERO_BETWEEN_ZEROS, *(getattr(F, name) for name in _OTHERS)):
    implements(_func)(_loss(_func))
