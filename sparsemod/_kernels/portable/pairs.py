"""Products of two sparse matrices, from a chunk of their matching pairs of entries at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsemod._pattern import Pattern
from sparsemod._pattern.indices import find_sorted
from sparsemod._pattern.products import matching_pairs
from sparsemod._precision import accumulable, add_at_, widened


def contraction(
    patterns: tuple[Pattern, ...], first: Tensor, second: Tensor, wanted: int
) -> Tensor:
    """As `backends.contraction`, in operators that autograd and tracers can follow."""
    a, b, c = patterns
    stored, wide_first, wide_second = c.coordinates(), widened(first), widened(second)
    # Made from both, so that it is batched if either is.
    sums = accumulable(first[:0] * second[:0]).new_zeros(patterns[wanted].nnz)
    for ours, theirs, positions in matching_pairs(a, b):
        start = int(torch.searchsorted(stored[0], positions[0, 0]))
        end = int(torch.searchsorted(stored[0], positions[0, -1], right=True))
        entries = [ours, theirs, find_sorted(stored[:, start:end], positions, c.shape) + start]
        targets = entries.pop(wanted)
        terms = wide_first.index_select(0, entries[0]) * wide_second.index_select(0, entries[1])
        add_at_(sums, targets, terms.to(sums.dtype))
    return sums.to(first.dtype)
