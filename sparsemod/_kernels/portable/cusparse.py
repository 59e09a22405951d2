"""PyTorch's CSR routines on CUDA, within what cuSPARSE takes. Operands are contiguous matrices."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsemod._kernels.portable import csr
from sparsemod._pattern import Pattern

_ALIGNMENT = 16  # Bytes, for its vector loads.

# Beyond 65535 blocks of 16 columns, some versions overflow their grid and give zeros.
MOST_COLUMNS = 1 << 19


def covers(pattern: Pattern, x: Tensor, width: int) -> bool:
    # The algorithm that PyTorch asks it for may add in another order on each run.
    is_allowed = not torch.are_deterministic_algorithms_enabled()
    return is_allowed and csr.covers(pattern, x, min(width, MOST_COLUMNS))


def product(pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
    values, columns = _aligned(values), _columns(pattern)
    parts = [csr.addmm_product(pattern, values, _aligned(part), columns) for part in _split(x)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def sampled(pattern: Pattern, a: Tensor, b: Tensor) -> Tensor:
    pairs = zip(map(_aligned, _split(a)), map(_aligned, _split(b)), strict=True)
    return functools.reduce(
        Tensor.add_, (csr.sampled(pattern, *pair, _columns(pattern)) for pair in pairs)
    )


def build_caches(pattern: Pattern) -> None:
    """All that products in both directions will ask of `pattern`."""
    for each in (pattern, pattern.transposed()[0]):
        each.row_pointers()
        _columns(each)


def _split(x: Tensor) -> Sequence[Tensor]:
    return (x,) if x.shape[1] <= MOST_COLUMNS else x.split(MOST_COLUMNS, dim=1)


def _columns(pattern: Pattern) -> Tensor:
    return pattern.cached("aligned_columns", lambda: _aligned(pattern.columns()))


def _aligned(tensor: Tensor) -> Tensor:
    """A view, such as a replica of DataParallel, may start anywhere in its buffer."""
    if tensor.data_ptr() % _ALIGNMENT or not tensor.is_contiguous():
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    # A dimension of size 1 may have any stride, and PyTorch passes strides on as they are.
    return tensor.view(-1).view(tensor.shape) if 1 in tensor.shape else tensor
