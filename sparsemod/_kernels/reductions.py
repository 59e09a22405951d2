"""Reductions through the kernels: a mean or an extreme for a product's sum, and sums of lines."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod._kernels import backends, derivatives, native, triton
from sparsemod._kernels.long_rows import long_rows
from sparsemod._pattern import Pattern
from sparsemod._pattern.encodings import FEWEST_IN_BITMAP
from sparsemod._precision import HALF_DTYPES, accumulable, gathered, summed, widened


def reduce_matmul(pattern: Pattern, values: Tensor, x: Tensor, reduce: str) -> Tensor:
    """``A @ x`` with `reduce` over each row's stored entries, for `x` of shape ``(..., N, K)``.

    An empty row gives 0, the mean of integers is truncated, a tie goes to the first entry, and
    NaN wins over any number.
    """
    if reduce == "mean":
        return _mean(pattern, values, x)
    if reduce in ("min", "max"):
        return _extreme(pattern, values, x, reduce == "max")
    raise ValueError(f"`reduce` must be 'mean', 'min' or 'max' here, but got {reduce!r}.")


def _mean(pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
    if (
        derivatives.is_unobserved(values, x)
        and pattern.nnz
        and x.numel()
        and triton.covers(pattern, x)
    ):
        return _Mean.apply(pattern, values, x)  # type: ignore[no-any-return]
    dtype = x.dtype
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    if is_integer or dtype in HALF_DTYPES:  # The sum may overflow where the mean does not.
        wide = torch.int64 if is_integer else torch.float32
        values, x = derivatives.converted(values, wide), derivatives.converted(x, wide)
    if torch.compiler.is_dynamo_compiling() or torch._C._is_tracing():
        counts = _counts(pattern)
    else:
        counts = pattern.cached("counts", lambda: _counts(pattern))
    total = derivatives.product(pattern, values, x, -2, False)
    counts = counts.to(total.dtype)  # Dividing by another type is not vectorised.
    return total.div_(counts, rounding_mode="trunc" if is_integer else None).to(dtype)


class _Mean(torch.autograd.Function):
    """The mean in one kernel, which divides before it rounds, and so reads half precision."""

    @staticmethod
    def forward(ctx: Any, pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(*derivatives.needed(values, x))
        return backends.mean(pattern, values, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pattern, (values, x) = ctx.pattern, ctx.saved_tensors
        if grad.dtype is torch.float16:  # A share of it might be too small for that.
            grad = widened(grad)
        shares = (grad / pattern.cached("counts", lambda: _counts(pattern))).to(grad.dtype)
        grad_values = grad_x = None
        if x is not None:
            grad_values = derivatives.sampled(pattern, shares, x.to(shares.dtype), -2)
        if values is not None:
            grad_x = derivatives.product(pattern, values.to(shares.dtype), shares, -2, True)
        return None, grad_values, grad_x


def _counts(pattern: Pattern) -> Tensor:
    """A column with the number of entries in each row, and 1 for none."""
    rows = pattern.along(0)
    bounds = torch.arange(pattern.shape[0] + 1, dtype=rows.dtype, device=rows.device)
    return torch.searchsorted(rows, bounds).diff().clamp(min=1)[:, None]


def _extreme(pattern: Pattern, values: Tensor, x: Tensor, largest: bool) -> Tensor:
    best, winners = derivatives.extremes(pattern, values, x, largest)
    if not (derivatives.is_differentiated(values, x) or derivatives.is_traced(values, x)):
        return best
    if not pattern.nnz:
        return derivatives.product(pattern, values, x, -2, False)
    # Multiplying the winners again leaves every kind of derivative to PyTorch.
    # Empty rows name an entry past the last, whose value is 0 and whose gradient goes nowhere.
    columns, weights = (
        gathered(F.pad(each, (0, 1)), winners.flatten()).view(winners.shape)
        for each in (pattern.long_columns(), values)
    )
    factors = (accumulable(x) if x.requires_grad and _is_long(pattern, x) else x).gather(
        -2, columns
    )
    return (weights * factors.to(x.dtype)).masked_fill_(winners[..., :1] == pattern.nnz, 0)


def _is_long(pattern: Pattern, x: Tensor) -> bool:
    """Whether an element of `x` may win so many rows that its dtype could not sum its gradient."""
    if x.dtype in HALF_DTYPES or derivatives.is_traced(x, x):
        return True
    return not x.is_cpu or long_rows(pattern, transpose=True) is not None


def line_sums(pattern: Pattern, values: Tensor, dim: int) -> Tensor:
    """The sum of the values of each row, or with a `dim` of 1 of each column."""
    if not _is_product_quicker(pattern, values):
        return summed(values, pattern.along(dim), pattern.shape[dim])
    return derivatives.product(pattern, values, _ones(pattern, values, dim), -1, dim == 1)


def spread(pattern: Pattern, vector: Tensor, dim: int) -> Tensor:
    """For each entry, the element of `vector` at its row, or with a `dim` of 1 at its column."""
    if not _is_product_quicker(pattern, vector):
        return gathered(vector, pattern.along(dim))
    ones = _ones(pattern, vector, dim)
    return derivatives.sampled(pattern, *((ones, vector) if dim else (vector, ones)), -1)


def _ones(pattern: Pattern, like: Tensor, dim: int) -> Tensor:
    return torch.ones(pattern.shape[1 - dim], dtype=like.dtype, device=like.device)


def _is_product_quicker(pattern: Pattern, operand: Tensor) -> bool:
    """As a product with a vector of ones, the native kernels need no index for each entry."""
    return (
        derivatives.takes_functions(operand)
        and pattern.encoding is not None
        and max(FEWEST_IN_BITMAP, *pattern.shape) <= pattern.nnz
        and native.covers(pattern, operand)
    )
