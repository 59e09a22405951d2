"""PyTorch's CSR routines on CUDA, within what cuSPARSE takes. Operands are contiguous matrices."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsemod._kernels.portable import csr
from sparsemod._pattern import Pattern
from sparsemod._pattern.indices import INT32_MAX

_ALIGNMENT = 16  # Bytes, for its vector loads.

# Beyond 65535 blocks of 16 columns, some versions overflow their grid and give zeros.
MOST_COLUMNS = 1 << 19


def covers(pattern: Pattern, x: Tensor, width: int) -> bool:
    # The algorithm that PyTorch asks it for may add in another order on each run.
    is_allowed = not torch.are_deterministic_algorithms_enabled()
    return is_allowed and csr.covers(pattern, x, 1)


def product(pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
    values, columns = _aligned(values), _columns(pattern)
    if len(parts := _split(pattern, x)) == 1:
        return csr.addmm_product(pattern, values, _aligned(x), columns)
    result = x.new_empty(pattern.shape[0], x.shape[1])
    for target, part in zip(_split(pattern, result), parts, strict=True):
        target.copy_(csr.addmm_product(pattern, values, _aligned(part), columns))
    return result


def sampled(pattern: Pattern, a: Tensor, b: Tensor) -> Tensor:
    pairs = zip(map(_aligned, _split(pattern, a)), map(_aligned, _split(pattern, b)), strict=True)
    return functools.reduce(
        Tensor.add_, (csr.sampled(pattern, *pair, _columns(pattern)) for pair in pairs)
    )


def _split(pattern: Pattern, x: Tensor) -> Sequence[Tensor]:
    """In runs of columns that fit its grid, and whose elements it can count in int32."""
    most = min(MOST_COLUMNS, (INT32_MAX - 1) // max(pattern.shape))
    return (x,) if x.shape[1] <= most else x.split(most, dim=1)


def _columns(pattern: Pattern) -> Tensor:
    return pattern.cached("aligned_columns", lambda: _aligned(pattern.columns()))


def _aligned(tensor: Tensor) -> Tensor:
    """A view, such as a replica of DataParallel, may start anywhere in its buffer."""
    if tensor.data_ptr() % _ALIGNMENT or not tensor.is_contiguous():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    # A dimension of size 1 may have any stride, and PyTorch passes strides on as they are.
    return tensor.view(-1).view(tensor.shape) if 1 in tensor.shape else tensor
