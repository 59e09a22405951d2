"""Products by gathering and scattering, a chunk of entries at a time.

The slowest backend, and the only one that covers every dtype and device. Operands are 2-D.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from sparsemod._pattern import Pattern
from sparsemod._pattern.indices import index_dtype
from sparsemod._precision import add_at_

CHUNK_ELEMENTS = 1 << 20
_ACCELERATOR_CHUNKS = 32  # There, a chunk costs a dozen launches and need not fit a cache.


def product(pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
    result = x.new_zeros(pattern.shape[0], x.shape[1])
    for chunk, rows, columns in _chunks(pattern, x.shape[1]):
        add_at_(result, rows, x.index_select(0, columns).mul_(values[chunk, None]))
    return result


def sampled(pattern: Pattern, a: Tensor, b: Tensor) -> Tensor:
    result = a.new_empty(pattern.nnz)
    for chunk, rows, columns in _chunks(pattern, a.shape[1]):
        terms = a.index_select(0, rows).mul_(b.index_select(0, columns))
        result[chunk] = terms.sum(1, dtype=a.dtype)
    return result


def vector_gradients(
    pattern: Pattern, values: Tensor, grad: Tensor, x: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradients of ``A @ x`` for a vector; that of the values is empty without `x`."""
    grad_values = values.new_empty(0 if x is None else pattern.nnz)
    grad_x = grad.new_zeros(pattern.shape[1])
    all_rows = pattern.cached("row_of_each", lambda: pattern.along(0))
    for start in range(0, pattern.nnz, CHUNK_ELEMENTS // 4):  # Small enough to stay in the cache.
        chunk = slice(start, start + CHUNK_ELEMENTS // 4)
        rows, columns = all_rows[chunk], pattern.columns()[chunk]
        scales = grad.index_select(0, rows)
        if x is not None:
            torch.index_select(x, 0, columns, out=grad_values[chunk]).mul_(scales)
        grad_x.scatter_add_(0, columns.long(), scales.mul_(values[chunk]))
    return grad_values, grad_x


def extremes(pattern: Pattern, values: Tensor, x: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """Each row's largest or smallest term, and the first entry that attains it."""
    size, width = pattern.shape[0], x.shape[1]

    def terms() -> Iterator[tuple[slice, Tensor, Tensor]]:
        for chunk, rows, columns in _chunks(pattern, width):
            yield chunk, rows, x.index_select(0, columns).mul_(values[chunk, None])

    if x.is_floating_point():
        worst = -torch.inf if largest else torch.inf
    else:
        worst = torch.iinfo(x.dtype).min if largest else torch.iinfo(x.dtype).max
    best = x.new_full((size, width), worst)
    for _, rows, term in terms():
        best.scatter_reduce_(0, rows[:, None].expand_as(term), term, "amax" if largest else "amin")

    dtype = index_dtype(pattern.nnz)  # MPS cannot scatter the least of int64.
    winners = torch.full_like(best, pattern.nnz, dtype=dtype)
    for chunk, rows, term in terms():
        entries = torch.arange(chunk.start, chunk.stop, dtype=dtype, device=x.device)
        attains = (term == best.index_select(0, rows)) | term.isnan()
        candidates = torch.where(attains, entries[:, None], pattern.nnz)
        winners.scatter_reduce_(0, rows[:, None].expand_as(term), candidates, "amin")
    return best.masked_fill_(winners == pattern.nnz, 0), winners


def _chunks(pattern: Pattern, width: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    elements = CHUNK_ELEMENTS * (1 if pattern.device.type == "cpu" else _ACCELERATOR_CHUNKS)
    step, indices = max(1, elements // width), pattern.coordinates()
    for start in range(0, pattern.nnz, step):
        chunk = slice(start, min(start + step, pattern.nnz))
        rows, columns = indices[:, chunk].long()
        yield chunk, rows, columns
