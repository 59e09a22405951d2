"""Products from PyTorch's own operators, for any device.

Dense operands are ``(batch, rows, width)`` and not empty. PyTorch's sparse routines take 2-D
operands, so a batch is folded into their width, a panel of several items at a time.
"""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from sparsemod.kernels import gather
from sparsemod.pattern import Pattern

_INT32_MAX = torch.iinfo(torch.int32).max
_PANEL_WIDTH = 64  # Narrow enough for the CPU to transpose and gather a panel within its cache.
_PANEL_WORK = 1 << 22  # The multiplications that make the Python around a panel negligible.

_embedding_bag = torch.ops.aten._embedding_bag_forward_only.default

with warnings.catch_warnings():  # PyTorch says once that CSR is in beta; our use is no news.
    warnings.simplefilter("ignore")
    torch.zeros(1, 1, device="cpu").to_sparse_csr()


def product(pattern: Pattern, values: Tensor, x: Tensor, transpose: bool) -> Tensor:
    if transpose:
        pattern, order = pattern.transposed()
        values = values.index_select(0, order)
    batch, _, width = x.shape
    if batch == 1:
        return _product_2d(pattern, values, x[0])
    result = x.new_empty(batch, pattern.shape[0], width)
    step = _panel_items(pattern, x)
    for items, out in zip(x.split(step), result.split(step), strict=True):
        panel = _product_2d(pattern, values, _fold(items))
        out.copy_(panel.view(-1, len(items), width).transpose(0, 1))
    return result


def sampled(pattern: Pattern, a: Tensor, b: Tensor) -> Tensor:
    step = _panel_items(pattern, a)
    total = _sampled_2d(pattern, _fold(a[:step]), _fold(b[:step]))
    for start in range(step, len(a), step):
        items = slice(start, start + step)
        total += _sampled_2d(pattern, _fold(a[items]), _fold(b[items]))
    return total


def extremes(pattern: Pattern, values: Tensor, x: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    batch, _, width = x.shape
    best, winners = (
        panel.view(-1, batch, width).transpose(0, 1).contiguous()
        for panel in gather.extremes(pattern, values, _fold(x), largest)
    )
    return best, winners


def csr_product(pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
    """The route through cuSPARSE on CUDA, and through MKL on most CPUs."""
    result = x.new_zeros(pattern.shape[0], x.shape[1])
    return torch.addmm(result, _csr(pattern, values), x, beta=0, out=result)


def csr_sampled(pattern: Pattern, a: Tensor, b: Tensor) -> Tensor:
    values = a.new_zeros(pattern.nnz)  # Not `empty`: NaN would get through in spite of `beta`.
    out = _csr(pattern, values)
    return torch.sparse.sampled_addmm(out, a, b.t(), beta=0, out=out).values()


def _product_2d(pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
    x = x.contiguous()
    if not _csr_covers(pattern, x):
        return gather.product(pattern, values, x)
    if x.is_cpu and x.dtype == torch.float32:
        columns, pointers = pattern.indices[1], pattern.row_pointers()
        return _embedding_bag(x, columns, pointers, False, 0, False, values, True)[0]
    return csr_product(pattern, values, x)


def _sampled_2d(pattern: Pattern, a: Tensor, b: Tensor) -> Tensor:
    return (csr_sampled if _csr_covers(pattern, a) else gather.sampled)(pattern, a, b)


def _csr_covers(pattern: Pattern, x: Tensor) -> bool:
    """Whether PyTorch's CSR routines, some of which count in int32, are safe for this operand."""
    return (
        (x.is_cpu or x.is_cuda)
        and (x.is_floating_point() or x.is_complex())
        and max(pattern.nnz, max(pattern.shape) * x.shape[1]) < _INT32_MAX
    )


def _csr(pattern: Pattern, values: Tensor) -> Tensor:
    return torch.sparse_csr_tensor(
        pattern.row_pointers(),
        pattern.indices[1],
        values,
        pattern.shape,
        device=values.device,
        check_invariants=False,
    )


def _panel_items(pattern: Pattern, x: Tensor) -> int:
    batch, _, width = x.shape
    if not x.is_cpu:
        return batch
    return max(1, max(_PANEL_WIDTH, _PANEL_WORK // pattern.nnz) // width)


def _fold(items: Tensor) -> Tensor:
    """``(batch, rows, width)`` as a contiguous ``(rows, batch * width)``."""
    return items.transpose(0, 1).contiguous().flatten(1)
