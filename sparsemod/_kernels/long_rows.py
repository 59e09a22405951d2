"""Rows with so many entries that a float32 sum of them would lose digits.

The kernels add a row's terms one after the other, where a dense product adds them in blocks. So
such a row is multiplied again in pieces, and those are added in double precision.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sparsemod._pattern import Pattern
from sparsemod._pattern.indices import index_dtype

LONG = 8192
_PIECE = 512


class LongRows(NamedTuple):
    rows: Tensor  # Which they are.
    entries: Tensor  # Where their values are.
    pieces: Pattern  # A row for each piece.
    owners: Tensor  # For each piece, the place of its row in `rows`.


def long_rows(pattern: Pattern, transpose: bool) -> LongRows | None:
    """The long rows of the matrix or of its transpose, if there are any."""
    if min(pattern.nnz, pattern.shape[not transpose]) <= LONG:
        return None
    return pattern.cached(("long_rows", transpose), lambda: _find(pattern, transpose))


def _find(pattern: Pattern, transpose: bool) -> LongRows | None:
    has_pointers = pattern.encoding is not None and not transpose
    lengths = (
        pattern.row_pointers().diff() if has_pointers else pattern.along(int(transpose)).bincount()
    )
    if not (is_long := lengths > LONG).any():
        return None
    major, minor = pattern.along(int(transpose)), pattern.along(int(not transpose))
    entries = is_long[major].nonzero()[:, 0]
    entries = entries[major[entries].argsort(stable=True)]
    rows, owner, counts = major[entries].unique_consecutive(return_inverse=True, return_counts=True)
    ranks = torch.arange(len(entries), device=entries.device) - (counts.cumsum(0) - counts)[owner]
    starts = ranks % _PIECE == 0
    indices = torch.stack([starts.cumsum(0) - 1, minor[entries]])
    pieces = Pattern(indices, (int(starts.sum()), pattern.shape[not transpose]))
    return LongRows(rows.long(), entries.to(index_dtype(pattern.nnz)), pieces, owner[starts])
