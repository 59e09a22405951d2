"""Which way to multiply a matrix that is fairly full.

Each way has a cost in nanoseconds a position, for reading the matrix and then for each token,
measured with two threads in float32. Only their ratios matter.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from sparsemod.kernels import native
from sparsemod.kernels.extent import Extent
from sparsemod.kernels.native import bitmaps, sweeps
from sparsemod.pattern import Pattern
from sparsemod.pattern.encodings import FEWEST_IN_BITMAP
from sparsemod.pattern.streams import is_capturing

SWEEP, FEW_TOKENS, DENSE = "sweep", "few_tokens", "dense"

_MOST_SCATTERED = 32  # Up to here at least, a transposed sweep needs no transposed pattern.


def way_for(pattern: Pattern, x: Tensor, extent: Extent, transpose: bool, dots: bool) -> str:
    """The quickest way to a product with `x`. With `dots`, the gradient of the values is wanted."""
    if pattern.nnz < FEWEST_IN_BITMAP:
        return SWEEP
    density, tokens = pattern.nnz / math.prod(pattern.shape), extent[0] * extent[1]
    if not bitmaps.covers(pattern, x):
        least = 0.4 if native.covers(pattern, x) else 0.25
        return DENSE if density >= least and tokens >= 64 and x.is_floating_point() else SWEEP
    is_kept, products = dots or sweeps.keeps_caches(pattern), 2 if dots else 1
    per_entry = 0.5 if is_kept else 1.2
    if transpose and not (1 in extent and tokens <= _MOST_SCATTERED):
        per_entry = 4.0 if is_kept else 10.0
    costs = {
        SWEEP: density * (per_entry + (0.044 if dots else 0.026) * tokens),
        DENSE: products * (0.45 + 0.009 * tokens),
    }
    if not dots and 1 in extent:
        # Without wide vectors, a bitmap is expanded lane by lane.
        costs[FEW_TOKENS] = (0.04 + 0.015 * tokens) * (6 if native.build == "generic" else 1)
    return min(costs, key=costs.__getitem__)


def may_meet_zeros(x: Tensor) -> bool:
    """Whether `x` is finite. Asking waits for the device, which a CUDA graph cannot record."""
    if is_capturing(x.device):
        return False
    if x.dtype is torch.float16 and x.numel():  # Its sum would soon overflow.
        return all(map(math.isfinite, x.aminmax()))
    return math.isfinite(x.sum())
