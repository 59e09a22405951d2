"""The rows of a matrix as segments of bounded length, so that a hub keeps no program waiting.

A row that is cut leaves a partial result for each segment. Those are the entries of the next
level, and so on until each row has one. So sums need no atomics, always come in the same order,
and are taken in blocks, which keeps long ones accurate.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod._pattern import Pattern
from sparsemod._pattern.caches import refuse_capture
from sparsemod._pattern.indices import runs

SHORTEST_LIMIT, _LONGEST_LIMIT = 64, 4096
_ENOUGH_SEGMENTS = 1 << 15  # To keep a GPU busy. More would only need more scratch.


class Level(NamedTuple):
    #: For each segment, longest first: its start, its length, its row, and the slot of its partial
    #: result, or -1 if it is all of the row.
    table: Tensor
    slots: int
    entries: int


def levels_of(pattern: Pattern) -> tuple[Level, ...]:
    return pattern.cached("levels", lambda: _cut(pattern))


def _cut(pattern: Pattern) -> tuple[Level, ...]:
    refuse_capture(pattern.device)
    pointers, entries, levels = pattern.row_pointers(), pattern.nnz, []
    dtype, pointers = pointers.dtype, pointers.long()
    rows = torch.arange(pattern.shape[0], device=pattern.device)
    while entries:
        limit = min(max(SHORTEST_LIMIT, entries // _ENOUGH_SEGMENTS), _LONGEST_LIMIT)
        sizes = pointers.diff()
        counts = ((sizes + (limit - 1)) // limit).clamp_(min=1)
        owners, ranks = runs(torch.zeros_like(counts), counts)
        offsets, is_cut = ranks * limit, counts[owners] > 1
        lengths = (sizes[owners] - offsets).clamp_(max=limit)
        slots = torch.where(is_cut, is_cut.cumsum(0) - 1, -1)
        table = torch.stack([pointers[owners] + offsets, lengths, rows[owners], slots], 1).to(dtype)
        cut = (counts > 1).nonzero()[:, 0]
        partials = len(table) - len(rows) + len(cut)
        by_length = table[:, 1].argsort(descending=True, stable=True)
        levels.append(Level(table[by_length], partials, entries))
        rows, pointers, entries = rows[cut], F.pad(counts[cut].cumsum(0), (1, 0)), partials
    return tuple(levels)
