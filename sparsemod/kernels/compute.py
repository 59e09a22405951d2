"""Check the operands, bring them to one form and pick a backend. No autograd here.

`dim` is the dimension of a dense operand that meets the matrix: -2 in ``A @ x``, and -1 in
``x @ A.T``. Either way a backend sees ``(batch, rows, width)``, the latter with a width of 1.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from sparsemod.kernels import portable
from sparsemod.kernels.checks import check_product, check_sampled, resized
from sparsemod.pattern import Pattern

HALF_DTYPES = (torch.float16, torch.bfloat16)

# Autograd forbids in-place changes to a view that a custom function returns, so results are
# reshaped without being recorded as views.
_reshape = torch.ops.aten._unsafe_view.default


def product(pattern: Pattern, values: Tensor, x: Tensor, dim: int, transpose: bool) -> Tensor:
    """``op(A)`` applied along `dim` of `x`."""
    check_product(pattern, values, x, dim, transpose)
    shape = resized(x.shape, dim, pattern.shape[transpose])
    if not pattern.nnz or not x.numel():
        return x.new_zeros(shape)
    with torch._C._DisableAutocast():
        result = portable.product(pattern, _plain(values), _batched(x, dim), transpose)
    return _reshape(result.to(x.dtype), shape)


def sampled(pattern: Pattern, a: Tensor, b: Tensor, dim: int) -> Tensor:
    """For each entry, the dot product of the slices of `a` at its row and `b` at its column."""
    check_sampled(pattern, a, b, dim)
    if not pattern.nnz or not a.numel():
        return a.new_zeros(pattern.nnz)
    with torch._C._DisableAutocast():
        result = portable.sampled(pattern, _batched(a, dim), _batched(b, dim))
    return _reshape(result.to(a.dtype), [pattern.nnz])


def extremes(pattern: Pattern, values: Tensor, x: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """``A @ x`` with max or min for the sum, and the entry that won; nnz in an empty row."""
    check_product(pattern, values, x, -2, False)
    if x.is_complex():
        raise RuntimeError(f"min and max need real operands, but got {x.dtype}. Use sum or mean.")
    shape = resized(x.shape, -2, pattern.shape[0])
    if not pattern.nnz or not x.numel():
        return x.new_zeros(shape), x.new_full(shape, pattern.nnz, dtype=torch.int64)
    with torch._C._DisableAutocast():
        best, winners = portable.extremes(pattern, _plain(values), _batched(x, -2), largest)
    return _reshape(best.to(x.dtype), shape), _reshape(winners, shape)


def _plain(tensor: Tensor) -> Tensor:
    """`tensor` with its numbers laid out in memory as they read, and at least 32 bits wide."""
    if tensor.dtype in HALF_DTYPES:
        tensor = tensor.to(torch.float32, memory_format=torch.contiguous_format)
    return tensor.contiguous().resolve_conj().resolve_neg()


def _batched(x: Tensor, dim: int) -> Tensor:
    return _plain(x).view(math.prod(x.shape[:dim]), x.shape[dim], -1)
