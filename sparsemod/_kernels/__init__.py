"""Differentiable products of a sparse matrix with plain dense tensors.

``A`` stands for the M x N matrix of `pattern` and `values`, and ``op(A)`` for it or, with
`transpose`, for its plain transpose. Operands share one dtype and one device. Results are
contiguous, autocast is ignored, and no scratch grows with M x N or nnz x K.

Every product takes one way down: `derivatives` records it for autograd, `operators` shows it to a
compiler if one is watching, `backends` checks it and picks one of `native` or `portable` for it.
"""

from __future__ import annotations

from torch import Tensor

from sparsemod._kernels import derivatives
from sparsemod._kernels.reductions import reduce_matmul
from sparsemod._pattern import Pattern

__all__ = ["matmul", "reduce_matmul", "sampled"]


def matmul(pattern: Pattern, values: Tensor, x: Tensor, transpose: bool = False) -> Tensor:
    """``op(A) @ x``, for `x` of shape ``(N,)``, ``(N, K)`` or ``(..., N, K)``."""
    return derivatives.product(pattern, values, x, -1 if x.dim() == 1 else -2, transpose)


def sampled(pattern: Pattern, a: Tensor, b: Tensor) -> Tensor:
    """``a @ b.T`` at the entries of `pattern`, for `a` of shape ``(M, K)`` and `b` ``(N, K)``."""
    return derivatives.sampled(pattern, a, b, -2)
