"""Products with one matrix for each of H heads, all on one pattern. Values are ``(nnz, H)``.

Each head is a product of its own on contiguous slices, so it has all the kernels, caches and
derivatives of one, and nothing has the size nnz x H x K.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sparsemod._kernels import derivatives
from sparsemod._pattern import Pattern


def product(pattern: Pattern, values: Tensor, x: Tensor, transpose: bool) -> Tensor:
    """``op(A[h]) @ x[:, h]`` for `x` of shape ``(N, H, K)``, as ``(M, H, K)``."""
    heads = [
        derivatives.product(pattern, *operands, -2, transpose)
        for operands in zip(_split(values), _split(x), strict=True)
    ]
    return _joined(heads, x.shape[1])


def sampled(pattern: Pattern, a: Tensor, b: Tensor) -> Tensor:
    """``a[i, h] . b[j, h]`` at each entry, for `a` of shape ``(M, H, K)`` and `b` ``(N, H, K)``."""
    heads = [
        derivatives.sampled(pattern, *operands, -2)
        for operands in zip(_split(a), _split(b), strict=True)
    ]
    return _joined(heads, a.shape[1])


def _split(tensor: Tensor) -> list[Tensor]:
    """The heads, copied once for both passes. If there is none, zeros give the result its shape."""
    heads = tensor.unbind(1) if tensor.shape[1] else [tensor.sum(1, dtype=tensor.dtype)]
    return [head.contiguous() for head in heads]


def _joined(heads: list[Tensor], count: int) -> Tensor:
    joined = torch.stack(heads, dim=1)
    return joined if count else joined[:, :0]
