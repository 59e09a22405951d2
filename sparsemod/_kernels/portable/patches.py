"""Convolutions as products with the unfolded input, a few items of the batch at a time.

The slowest way, and the only one that covers every dtype and multiplies by no zero of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from sparsemod._kernels import backends
from sparsemod._kernels.windows import (
    VALUES,
    Operands,
    Windows,
    X,
    Y,
    as_matrix,
    batch_in,
    chunks,
    new_results,
)
from sparsemod._pattern import Pattern
from sparsemod._precision import accumulable, widened


def convolve(weight: Pattern, windows: Windows, given: Operands, roles: Sequence[int]) -> Operands:
    wanted = new_results(weight.shape, weight.nnz, windows, given, roles)
    matrix, counts = as_matrix(weight, windows.groups), windows.counts(weight.shape)
    taps = [_under_tap(tap, windows.stride, counts) for tap in windows.taps(weight.shape)]
    margins = [margin for margin in reversed(windows.padding) for _ in range(2)]
    dots = accumulable(wanted[VALUES]).zero_() if VALUES in wanted else None
    for items in chunks(batch_in(given), max(matrix.shape) * math.prod(counts)):
        # With channels first, the batch joins the positions in the width of one product.
        if X in given:
            padded = F.pad(widened(given[X][items].transpose(0, 1)), margins)
            patches = torch.stack([padded[tap] for tap in taps], 1).reshape(matrix.shape[1], -1)
        if Y in given:
            rows = widened(given[Y][items].transpose(0, 1)).reshape(matrix.shape[0], -1)
        if dots is not None:
            dots += backends.sampled(matrix, rows, patches, -2)
        if Y in wanted:
            target = wanted[Y][items].transpose(0, 1)
            rows = backends.product(matrix, given[VALUES], patches, -2, False)
            target.copy_(rows.view_as(target))
        if X in wanted:
            target = wanted[X][items].transpose(0, 1)
            patches = backends.product(matrix, given[VALUES], rows, -2, True)
            padded = F.pad(patches.new_zeros(target.shape), margins)
            patches = patches.view(len(target), len(taps), -1, *counts)
            for tap, patch in zip(taps, patches.unbind(1), strict=True):
                padded[tap].add_(patch)
            target.copy_(F.pad(padded, [-margin for margin in margins]))
    if dots is not None:
        wanted[VALUES].copy_(dots)
    return wanted


def _under_tap(tap: Sequence[int], stride: Sequence[int], counts: Sequence[int]) -> tuple[Any, ...]:
    dimensions = zip(tap, stride, counts, strict=True)
    return ..., *(slice(start, start + step * count, step) for start, step, count in dimensions)
