"""Convolutions that visit each entry of the weight in turn, and unfold nothing.

Images are laid out so that each tap reads the same numbers, shifted. All images of a channel lie in
one line, with zeros between their rows. With a stride, a channel has a line for each phase: the
pixels that are a whole number of strides apart.

Some places in a line of y belong to no window. They hold zeros on the way back, so the values and
x must then be finite. The caller checks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemod import _native
from sparsemod._kernels.long_rows import LONG, long_rows
from sparsemod._kernels.native.sweeps import with_columns
from sparsemod._kernels.windows import (
    VALUES,
    Operands,
    Windows,
    X,
    Y,
    as_matrix,
    chunks,
    new_results,
)
from sparsemod._pattern import Pattern
from sparsemod._pattern.core import compact
from sparsemod._pattern.indices import index_dtype
from sparsemod._precision import widened

_CACHE_LINE = 16  # In float32.

Index = tuple[Any, ...]

_TILE_LINES = 24  # A panel of so many fits the first-level cache.
_SHORTEST_RUN = 24  # Of entries in one row and tile, for the tile to pay.


class Grid(NamedTuple):
    """The part of a line that one item takes."""

    size: list[int]
    of_x: list[tuple[Index, Index]]  # For each phase, the pixels that it has and their places.
    of_y: Index  # The places of the windows.
    skips_pixels: bool  # Whether some pixels of x have no place.
    phases: tuple[int, ...]  # Of each tap.
    shifts: list[int]  # Of each tap.


@functools.lru_cache(maxsize=256)
def grid_for(weight: Sequence[int], windows: Windows) -> Grid:
    taps, counts, dims = (
        list(windows.taps(weight)),
        windows.counts(weight),
        range(len(windows.size)),
    )
    remainders = [tuple(tap[dim] % windows.stride[dim] for dim in dims) for tap in taps]
    phases = sorted(set(remainders))
    reads = [counts[dim] + taps[-1][dim] // windows.stride[dim] for dim in dims]
    size, of_x, placed = counts.copy(), [], 0
    for phase in phases:
        pixels, places = zip(
            *(_along(windows, dim, phase[dim], reads[dim]) for dim in dims), strict=True
        )
        # A read may run over into the zeros with which the next row starts.
        size = [max(size[dim], places[dim].stop, reads[dim] - places[dim].start) for dim in dims]
        of_x.append(((..., *pixels), (..., *places)))
        placed += math.prod(each.stop - each.start for each in places)
    steps = [math.prod(size[dim + 1 :]) for dim in dims]
    shifts = [sum(tap[dim] // windows.stride[dim] * steps[dim] for dim in dims) for tap in taps]
    of_y, skips_pixels = (..., *map(slice, counts)), placed < math.prod(windows.size)
    return Grid(size, of_x, of_y, skips_pixels, tuple(map(phases.index, remainders)), shifts)


def _along(windows: Windows, dim: int, phase: int, reads: int) -> tuple[slice, slice]:
    """The pixels of a phase and their places, as far as the `reads` of the windows go."""
    step, padding = windows.stride[dim], windows.padding[dim]
    first = (phase - padding) % step
    start = min(reads, (first + padding) // step)
    count = min(len(range(first, windows.size[dim], step)), reads - start)
    return slice(first, first + step * count, step), slice(start, start + count)


class Lines:
    """Uninitialised scratch for some items, with room for any shift before and after each line."""

    def __init__(self, grid: Grid, lines: Sequence[int], items: int, dtype: torch.dtype) -> None:
        used, margin = items * math.prod(grid.size), _in_cache_lines(max(grid.shifts))
        self.width = _in_cache_lines(used)
        # An odd number of cache lines apart, they do not compete for one set of the cache.
        self.stride = (self.width + margin) | _CACHE_LINE
        self.memory = torch.empty(
            margin + math.prod(lines) * self.stride, dtype=dtype, device="cpu"
        )
        rows = self.memory[margin:].view(*lines, self.stride)
        self.address = rows.data_ptr()
        #: Of shape ``(items, *lines, *grid.size)``.
        self.places = rows[..., :used].unflatten(-1, (items, *grid.size)).movedim(len(lines), 0)


def _in_cache_lines(count: int) -> int:
    return -(-count // _CACHE_LINE) * _CACHE_LINE


def convolve(weight: Pattern, windows: Windows, given: Operands, roles: Sequence[int]) -> Operands:
    wanted = new_results(weight.shape, weight.nnz, windows, given, roles)
    way = _forward if Y in wanted else _backward
    way(weight, windows.groups, grid_for(weight.shape, windows), given, wanted)
    return wanted


def has_long_rows(weight: Pattern, windows: Windows, roles: Sequence[int]) -> bool:
    """Whether a result would have too many terms to add them one after the other."""
    if Y in roles:
        return long_rows(as_matrix(weight, windows.groups), False) is not None
    if X not in roles or math.prod(weight.shape) <= LONG * weight.shape[1]:
        return False
    matrix, _ = _backward_matrix(weight, windows.groups, grid_for(weight.shape, windows).phases)
    return long_rows(matrix, False) is not None


def _forward(weight: Pattern, groups: int, grid: Grid, given: Operands, wanted: Operands) -> None:
    values, x, y = widened(given[VALUES]), given[X], wanted[Y]
    sweep = _sweep(
        as_matrix(weight, groups), values.dtype, len(grid.of_x), grid.phases, grid.shifts
    )
    for items in _chunks(weight, groups, grid, x):
        source = _lines_of_x(grid, x[items], values.dtype)
        result = Lines(grid, y.shape[1:2], len(source.places), values.dtype)
        sweep(source, values.data_ptr(), result.address, 0, 0)
        y[items].copy_(result.places[grid.of_y])


def _backward(weight: Pattern, groups: int, grid: Grid, given: Operands, wanted: Operands) -> None:
    y, (matrix, order) = given[Y], _backward_matrix(weight, groups, grid.phases)
    dtype = widened(y[:0]).dtype
    values = given[VALUES].index_select(0, order).to(dtype) if X in wanted else None
    dots = y.new_zeros(weight.nnz, dtype=torch.float64) if VALUES in wanted else None
    shifts = [-shift for shift in grid.shifts]
    sweep = _sweep(matrix, dtype, 1, [0] * len(shifts), shifts, is_training=True)
    if X in wanted and grid.skips_pixels:
        wanted[X].zero_()
    for items in _chunks(weight, groups, grid, y):
        source = Lines(grid, y.shape[1:2], items.stop - items.start, dtype)
        source.memory.zero_()
        source.places[grid.of_y].copy_(y[items])
        product = sampled = 0, 0
        if values is not None:
            result = Lines(
                grid, (weight.shape[1] * groups, len(grid.of_x)), len(source.places), dtype
            )
            product = values.data_ptr(), result.address
        if dots is not None:
            partner = _lines_of_x(grid, given[X][items], dtype)
            sampled = partner.address, dots.data_ptr()
        sweep(source, *product, *sampled)
        for phase, (pixels, places) in enumerate(grid.of_x) if X in wanted else ():
            wanted[X][items][pixels].copy_(result.places[:, :, phase][places])
    if dots is not None:
        wanted[VALUES][order] = dots.to(y.dtype)


def _chunks(weight: Pattern, groups: int, grid: Grid, batch: Tensor) -> list[slice]:
    lines = weight.shape[0] + weight.shape[1] * groups * len(grid.of_x)
    return chunks(batch, lines * math.prod(grid.size))


def _lines_of_x(grid: Grid, x: Tensor, dtype: torch.dtype) -> Lines:
    lines = Lines(grid, (x.shape[1], len(grid.of_x)), len(x), dtype)
    lines.memory.zero_()
    for phase, (pixels, places) in enumerate(grid.of_x):
        lines.places[:, :, phase][places].copy_(x[pixels])
    return lines


def _sweep(
    matrix: Pattern,
    dtype: torch.dtype,
    lines_per_channel: int,
    phases: Sequence[int],
    shifts: Sequence[int],
    is_training: bool = False,
) -> Callable[..., None]:
    """A pass over `matrix`, given lines and the addresses of values, result, partner and dots."""
    pointers, columns, column_bytes = with_columns(matrix, is_training)
    channels = torch.arange(matrix.shape[1] // len(shifts), device="cpu")
    lines = channels[:, None] * lines_per_channel + channels.new_tensor(phases)
    tile = max(_TILE_LINES * len(shifts), _SHORTEST_RUN * math.prod(matrix.shape) // matrix.nnz)

    def sweep(source: Lines, *addresses: int) -> None:
        starts = lines * source.stride + lines.new_tensor(shifts)
        rows = *matrix.shape, pointers.data_ptr(), columns.data_ptr(), column_bytes
        runs = starts.data_ptr(), source.width, source.stride, tile, source.address
        _native.call("sweep_runs", dtype, *_native.pool(), *rows, *runs, *addresses)

    return sweep


def _backward_matrix(weight: Pattern, groups: int, phases: Sequence[int]) -> tuple[Pattern, Tensor]:
    """A row for each line of x, a column for each tap of each line of y; and the entries' order."""

    def build() -> tuple[Pattern, Tensor]:
        outputs, columns = as_matrix(weight, groups).coordinates().long()
        channels, taps, count = columns // len(phases), columns % len(phases), max(phases) + 1
        rows, order = (channels * count + taps.new_tensor(phases)[taps]).sort(stable=True)
        indices = torch.stack([rows, (outputs * len(phases) + taps)[order]])
        shape = weight.shape[1] * groups * count, weight.shape[0] * len(phases)
        return compact(indices, shape), order.to(index_dtype(weight.nnz))

    return weight.cached(("backward_matrix", groups, phases), build)
