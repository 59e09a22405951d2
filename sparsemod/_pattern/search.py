"""Finding a few positions among many entries, without reading the others."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod._pattern.caches import Caches
from sparsemod._pattern.encodings import BITMAP, Rows, count_bits

_BLOCK = 512  # The most bytes of a bitmap that are counted for one position.
# A search takes a hundred small steps, and on an accelerator each is a launch.
_FEWEST_SEARCHED, _FEWEST_ON_ACCELERATOR = 1 << 12, 1 << 24


def is_quicker(nnz: int, rows: Rows | None, wanted: Tensor) -> bool:
    """Whether to search for each column of `wanted`, and not to pass over all `nnz` entries."""
    if torch.compiler.is_compiling() or type(wanted) is not Tensor:
        return False
    steps = 16
    if rows is not None and rows.column_bytes == BITMAP:
        steps += min(_BLOCK, rows.data.shape[1])
    fewest = _FEWEST_SEARCHED if wanted.is_cpu else _FEWEST_ON_ACCELERATOR
    return wanted.shape[1] > 0 and nnz >= max(fewest, steps * wanted.shape[1])


def in_coordinates(indices: Tensor, wanted: Tensor) -> Tensor:
    """`ordering.find`. Each dimension narrows the run of entries that agree so far."""
    rows = wanted[0].to(indices.dtype).contiguous()
    start, end = (torch.searchsorted(indices[0], rows, right=side) for side in (False, True))
    for stored, index in zip(indices[1:], wanted[1:], strict=True):
        start, end = _equal_run(stored, start, end, index)
    return start.masked_fill(start == end, -1)


def in_rows(rows: Rows, wanted: Tensor, caches: Caches) -> Tensor:
    """`ordering.find`, for an encoded matrix."""
    row, column = wanted
    if rows.column_bytes == BITMAP:
        return _in_bitmap(rows, row, column, caches)
    start, end = rows.pointers[torch.stack([row, row + 1])].long()
    start, end = _equal_run(rows.data, start, end, column)
    return start.masked_fill(start == end, -1)


def _equal_run(stored: Tensor, start: Tensor, end: Tensor, index: Tensor) -> Sequence[Tensor]:
    """The part of each sorted ``stored[start:end]`` that equals `index`, by bisection."""
    longest = int((end - start).max()) if stored.is_cpu else len(stored)
    bounds = torch.stack([index, index + 1])
    below = start.expand_as(bounds)  # All before it is known to be below the bound.
    for power in reversed(range(longest.bit_length())):
        further = torch.minimum(below + (1 << power), end)
        last = stored[further - 1]
        last = last.int() & 0xFFFF if last.dtype is torch.int16 else last
        below = torch.where(last < bounds, further, below)
    return below.unbind()


def _in_bitmap(rows: Rows, row: Tensor, column: Tensor, caches: Caches) -> Tensor:
    """An entry's place is the number of bits that are set before its own."""
    width, byte, bit = rows.data.shape[1], column >> 3, column & 7
    if width <= _BLOCK:
        before = rows.pointers[row]
    else:
        before = caches.cached("block_starts", lambda: _block_starts(rows))[row, byte // _BLOCK]
    block = (byte - byte % _BLOCK)[:, None] + torch.arange(min(width, _BLOCK), device=byte.device)
    earlier = rows.data[row[:, None], block.clamp(max=width - 1)] * (block < byte[:, None])
    own = rows.data[row, byte]
    places = before + count_bits(earlier).sum(1) + count_bits(own & ((1 << bit) - 1))
    return places.masked_fill((own >> bit) & 1 == 0, -1)


def _block_starts(rows: Rows) -> Tensor:
    """Where the entries of each block of each row start."""
    whole = (rows.data.shape[1] - 1) // _BLOCK * _BLOCK
    counts = count_bits(rows.data[:, :whole]).unflatten(1, (-1, _BLOCK)).sum(2, dtype=torch.int32)
    return rows.pointers[:-1, None] + F.pad(counts.cumsum(1, dtype=torch.int32), (1, 0))
