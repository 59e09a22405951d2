"""Check the operands, bring them to one form and pick a backend. No autograd here.

`dim` is the dimension of a dense operand that meets the matrix: -2 in ``A @ x``, and -1 in
``x @ A.T``. Either way a backend sees ``(batch, rows, width)``, the latter with a width of 1.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from sparsemod.kernels import native, portable
from sparsemod.kernels.checks import check_product, check_sampled, resized
from sparsemod.pattern import Pattern

HALF_DTYPES = (torch.float16, torch.bfloat16)


def product(pattern: Pattern, values: Tensor, x: Tensor, dim: int, transpose: bool) -> Tensor:
    """``op(A)`` applied along `dim` of `x`."""
    check_product(pattern, values, x, dim, transpose)
    shape = resized(x.shape, dim, pattern.shape[transpose])
    if not pattern.nnz or not x.numel():
        return x.new_zeros(shape)
    dtype, values, x, extent = x.dtype, _plain(values), _plain(x), _extent(x, dim)
    if native.covers(pattern, x):
        return _cast(native.product(pattern, values, x, extent, transpose, shape), dtype)
    with torch._C._DisableAutocast():
        result = portable.product(pattern, values, x, extent, transpose)
    return _finished(result, dtype, shape)


def sampled(pattern: Pattern, a: Tensor, b: Tensor, dim: int) -> Tensor:
    """For each entry, the dot product of the slices of `a` at its row and `b` at its column."""
    check_sampled(pattern, a, b, dim)
    if not pattern.nnz or not a.numel():
        return a.new_zeros(pattern.nnz)
    dtype, a, b, extent = a.dtype, _plain(a), _plain(b), _extent(a, dim)
    if native.covers(pattern, a):
        return _cast(native.sampled(pattern, a, b, extent), dtype)
    with torch._C._DisableAutocast():
        result = portable.sampled(pattern, a, b, extent)
    return _finished(result, dtype, [pattern.nnz])


def gradients(
    pattern: Pattern, values: Tensor, x: Tensor, grad: Tensor, dim: int, transpose: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of `product` for `values` and for `x`, which share much of their work."""
    check_product(pattern, values, x, dim, transpose)
    check_sampled(pattern, *((x, grad) if transpose else (grad, x)), dim)
    if not pattern.nnz or not x.numel():
        return values.new_zeros(values.shape), x.new_zeros(x.shape)
    dtype, extent = x.dtype, _extent(x, dim)
    if dtype.is_complex:
        values, x = values.conj(), x.conj()
    values, x, grad = _plain(values), _plain(x), _plain(grad)
    if native.covers(pattern, x):
        grad_values, grad_x = native.gradients(pattern, values, x, grad, extent, transpose)
        return _cast(grad_values, dtype), _cast(grad_x, dtype)
    with torch._C._DisableAutocast():
        grad_values, grad_x = portable.gradients(pattern, values, x, grad, extent, transpose)
    return _finished(grad_values, dtype, values.shape), _finished(grad_x, dtype, x.shape)


def extremes(pattern: Pattern, values: Tensor, x: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """``A @ x`` with max or min for the sum, and the entry that won; nnz in an empty row."""
    check_product(pattern, values, x, -2, False)
    if x.is_complex():
        raise RuntimeError(f"min and max need real operands, but got {x.dtype}. Use sum or mean.")
    shape = resized(x.shape, -2, pattern.shape[0])
    if not pattern.nnz or not x.numel():
        return x.new_zeros(shape), x.new_full(shape, pattern.nnz, dtype=torch.int64)
    dtype, values, x, extent = x.dtype, _plain(values), _plain(x), _extent(x, -2)
    if native.covers(pattern, x):
        best, winners = native.extremes(pattern, values, x, extent, largest, shape)
    else:
        with torch._C._DisableAutocast():
            best, winners = portable.extremes(pattern, values, x, extent, largest)
    return _finished(best, dtype, shape), _finished(winners, torch.int64, shape)


def _plain(tensor: Tensor) -> Tensor:
    """`tensor` with its numbers laid out in memory as they read, and floats of 32 bits or more."""
    tensor = torch._C._functorch.unwrap_if_dead(tensor)
    if tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    if tensor.dtype in HALF_DTYPES:
        return tensor.to(torch.float32, memory_format=torch.contiguous_format)
    return tensor.contiguous()


def _extent(x: Tensor, dim: int) -> native.Extent:
    shape = x.shape
    width = shape[-1] if dim == -2 else 1
    return x.numel() // (shape[dim] * width), width


def _cast(result: Tensor, dtype: torch.dtype) -> Tensor:
    return result if result.dtype is dtype else result.to(dtype)


def _finished(result: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    # Autograd forbids in-place changes to a view that a custom function returns.
    if result.shape != tuple(shape) or result._is_view():
        result = torch.ops.aten._unsafe_view.default(result, shape)
    return _cast(result, dtype)
