"""Products that visit each entry in turn. See `Backend`, and `levels` for how rows are shared."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemod._kernels.extent import Extent
from sparsemod._kernels.portable import shaped
from sparsemod._kernels.triton import segment_kernels as kernels
from sparsemod._kernels.triton.launch import blocks, launch, new_wide, power_of_two, wide_type
from sparsemod._kernels.triton.levels import Level, levels_of
from sparsemod._pattern import Pattern

WARPS = 4
MOST_TOKENS = 128


class Tile(NamedTuple):
    segments: int
    entries: int
    tokens: int


def tile_for(level: Level, x: Tensor, loads: int) -> Tile:
    """Each thread has so many `loads` in flight, of up to 16 bytes each."""
    tokens = min(power_of_two(x.shape[1]), MOST_TOKENS)
    vector = min(16 // x.itemsize, x.shape[1] & -x.shape[1] if x.shape[1] % 16 == 0 else 1)
    room = max(1, 32 * WARPS * loads * vector // tokens)
    entries = min(room, 4 if level.entries < 32 * len(level.table) else 16)
    return Tile(room // entries, entries, tokens)


def product(
    pattern: Pattern, values: Tensor, x: Tensor, extent: Extent, transpose: bool, shape: list[int]
) -> Tensor:
    return _unfolded(_sweep(pattern, values, _folded(x, extent), transpose), extent, shape)


def mean(pattern: Pattern, values: Tensor, x: Tensor, extent: Extent, shape: list[int]) -> Tensor:
    """`product`, divided by the number of entries in each row before it is rounded."""
    result = _sweep(pattern, values, _folded(x, extent), False, pattern.row_pointers())
    return _unfolded(result, extent, shape)


def sampled(pattern: Pattern, a: Tensor, b: Tensor, extent: Extent) -> Tensor:
    dots, a, b = a.new_empty(pattern.nnz), _folded(a, extent), _folded(b, extent)
    level = levels_of(pattern)[0]
    _run(kernels.sampled, level, b, 1, _columns(pattern), a, b, dots, b.shape[1], loads=2)
    return dots


def gradients(
    pattern: Pattern, values: Tensor, x: Tensor, grad: Tensor, extent: Extent, transpose: bool
) -> tuple[Tensor, Tensor]:
    """Both gradients of `product`; from one pass over the entries, if a tile holds all tokens."""
    shape, x, grad = list(x.shape), _folded(x, extent), _folded(grad, extent)
    if x.shape[1] <= MOST_TOKENS:
        dots = x.new_empty(pattern.nnz)
        grad_x = _sweep(pattern, values, grad, not transpose, None, x, dots)
    else:
        dots = sampled(pattern, *((x, grad) if transpose else (grad, x)), (1, x.shape[1]))
        grad_x = _sweep(pattern, values, grad, not transpose)
    return dots, _unfolded(grad_x, extent, shape)


def extremes(
    pattern: Pattern, values: Tensor, x: Tensor, extent: Extent, largest: bool, shape: list[int]
) -> tuple[Tensor, Tensor]:
    x = _folded(x, extent)
    tokens, sign = x.shape[1], 1.0 if largest else -1.0
    best = x.new_empty(pattern.shape[0], tokens)
    winners = torch.empty_like(best, dtype=torch.int64)
    sources: Any = _columns(pattern), values, x, None
    for level in levels_of(pattern):
        partials: Any = None, None
        if level.slots:
            partials = new_wide(x, level.slots, tokens), winners.new_empty(level.slots, tokens)
        operands = *sources, best, winners, *partials, tokens, pattern.nnz, sign
        _run(kernels.extremes, level, sources[2], tokens, *operands, loads=1)
        sources = None, None, *partials
    return _unfolded(best, extent, shape), _unfolded(winners, extent, shape)


def _sweep(
    pattern: Pattern,
    values: Tensor,
    x: Tensor,
    transpose: bool,
    pointers: Tensor | None = None,
    partner: Tensor | None = None,
    dots: Tensor | None = None,
) -> Tensor:
    """`kernels.product` on every level."""
    pattern, order = pattern.transposed() if transpose else (pattern, None)
    tokens = x.shape[1]
    result = x.new_empty(pattern.shape[0], tokens)
    sources: Any = _columns(pattern), order, values, x
    for level in levels_of(pattern):
        partials = new_wide(x, level.slots, tokens) if level.slots else None
        operands = *sources, result, partials, pointers, partner, dots, tokens
        # The dots need registers of their own.
        _run(kernels.product, level, sources[3], tokens, *operands, loads=4 if dots is None else 2)
        sources, partner, dots = (None, None, None, partials), None, None
    return result


def _run(kernel: Any, level: Level, x: Tensor, tokens: int, *operands: Any, loads: int) -> None:
    """Programs share out the segments of `level`, and so many `tokens` of `x`."""
    tile, count = tile_for(level, x, loads), len(level.table)
    grid = (blocks(count, tile.segments) * blocks(tokens, tile.tokens),)
    launch(kernel, grid, x, level.table, count, *operands, wide_type(x), *tile, warps=WARPS)


def _columns(pattern: Pattern) -> Tensor:
    if pattern.is_bitmap:
        return pattern.along(1)
    rows = pattern.rows()
    return rows.data.view(torch.uint16) if rows.column_bytes == 2 else rows.data


def _folded(x: Tensor, extent: Extent) -> Tensor:
    """``(batch, rows, width)`` as a contiguous ``(rows, batch * width)``."""
    batch, width = extent
    if batch == 1:
        return x if x.shape[1:] == (width,) else x.view(-1, width)
    return x.view(batch, -1, width).transpose(0, 1).contiguous().view(-1, batch * width)


def _unfolded(result: Tensor, extent: Extent, shape: list[int]) -> Tensor:
    if extent[0] > 1:
        result = result.view(-1, *extent).transpose(0, 1).contiguous()
    return shaped(result, shape)
