"""Products and dense panels straight from a bitmap."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsemod._kernels.extent import Extent
from sparsemod._kernels.portable import shaped
from sparsemod._kernels.triton import bitmap_kernels as kernels
from sparsemod._kernels.triton.launch import blocks, launch, new_wide, power_of_two, wide_type
from sparsemod._pattern import Pattern
from sparsemod._pattern.encodings import count_bits

ROWS, WARPS, BITS = 4, 4, 8
ENOUGH_PROGRAMS = 1024  # To keep a GPU busy.
_MENDED = 16, 128  # The tokens and the outputs of a program.


def few_tokens(
    pattern: Pattern, values: Tensor, x: Tensor, extent: Extent, transpose: bool, shape: list[int]
) -> Tensor:
    (height, width), tokens = pattern.shape, extent[0] * extent[1]
    if extent[1] > 1:
        x = x.view(extent[0], -1, extent[1]).transpose(1, 2).contiguous()
    lanes, sources = _lanes(width), (*_positions(pattern), values, x)
    warps = lanes // 32
    sizes = width, wide_type(x), tokens, power_of_two(tokens), ROWS, lanes, BITS
    if transpose:
        across = blocks(width, lanes * BITS)
        run = ROWS * blocks(height, ROWS * blocks(ENOUGH_PROGRAMS, across))
        grid = across, blocks(height, run)
        partials = new_wide(x, grid[1], tokens, width)
        kernel, targets = kernels.few_tokens_transposed, (partials, height, run)
        launch(kernel, grid, x, *sources, *targets, *sizes, warps=warps)
        result = partials.sum(0)
    else:
        result = x.new_empty(shape)
        kernel, count = kernels.few_tokens, blocks(height, ROWS)
        launch(kernel, (count,), x, *sources, result, height, *sizes, warps=warps)
    if extent[1] > 1:
        result = result.view(*extent, -1).transpose(1, 2).contiguous()
    return shaped(result, shape)


def to_dense_rows(pattern: Pattern, values: Tensor, rows: slice, panel: Tensor) -> None:
    _exchange(pattern, values, rows, panel, collects=False)


def from_dense_rows(pattern: Pattern, values: Tensor, rows: slice, panel: Tensor) -> None:
    _exchange(pattern, values, rows, panel, collects=True)


def _exchange(pattern: Pattern, values: Tensor, rows: slice, panel: Tensor, collects: bool) -> None:
    width = pattern.shape[1]
    lanes = _lanes(width)
    grid = (len(panel) * blocks(width, lanes * BITS),)
    operands = *_positions(pattern), values, panel, rows.start, width, collects, lanes, BITS
    launch(kernels.exchange, grid, panel, *operands, warps=lanes // 32)


def mend(pattern: Pattern, values: Tensor, x: Tensor, result: Tensor, transpose: bool) -> None:
    """Right a dense product of these rows of tokens, where absent entries have met inf or NaN.

    The kernel itself finds out whether they have, so nothing waits for the device.
    """
    (height, width), (tokens, outputs) = pattern.shape, result.shape
    grid = (blocks(tokens, _MENDED[0]) * blocks(outputs, _MENDED[1]),)
    operands = (
        *_positions(pattern),
        values,
        x,
        result,
        height,
        tokens,
        *x.stride(),
        *result.stride(),
    )
    launch(kernels.mend, grid, x, *operands, width, wide_type(x), transpose, *_MENDED, warps=4)


def _lanes(width: int) -> int:
    return min(max(32, power_of_two(width // BITS)), 32 * WARPS)


def _positions(pattern: Pattern) -> tuple[Tensor, Tensor, Tensor]:
    """The row pointers, the bitmap in words, and where in its row each word's entries start."""
    pointers, bitmap, _ = pattern.rows()

    def find_starts() -> Tensor:
        counts = count_bits(bitmap).view(len(bitmap), -1, 4).sum(2, dtype=torch.int32)
        starts = counts.cumsum(1, dtype=torch.int32).sub_(counts)
        return starts.short() if pattern.shape[1] <= 1 << 15 else starts

    return pointers, bitmap.view(torch.int32), pattern.cached("word_starts", find_starts)
