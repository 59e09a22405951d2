"""The fixed tables that pick a way to a product. Nothing is timed at run time."""

from __future__ import annotations

import math

from torch import Tensor

from sparsemod import _native
from sparsemod._kernels import native, triton
from sparsemod._kernels.extent import Extent
from sparsemod._kernels.native import sweeps
from sparsemod._pattern import Pattern
from sparsemod._pattern.caches import is_warm_up
from sparsemod._pattern.encodings import FEWEST_IN_BITMAP

SWEEP, FEW_TOKENS, DENSE = "sweep", "few_tokens", "dense"

_MOST_SCATTERED = 32  # Up to here at least, a transposed sweep needs no transposed pattern.
_MOST_FEW_TOKENS = 4
# Beside AVX2. NEON's is an estimate from its vectors' width; "generic" goes lane by lane.
_EXPANSION_COSTS = {"neon": 2, "generic": 6}


def way_for(pattern: Pattern, x: Tensor, extent: Extent, transpose: bool, dots: bool) -> str:
    """The quickest way to a product with `x`. With `dots`, the gradient of the values is wanted."""
    if pattern.nnz < FEWEST_IN_BITMAP or not x.is_floating_point():
        return SWEEP
    if x.is_cpu and not triton.covers(pattern, x):
        return _on_cpu(pattern, x, extent, transpose, dots)
    return _on_accelerator(pattern, x, extent[0] * extent[1], dots)


def _on_accelerator(pattern: Pattern, x: Tensor, tokens: int, dots: bool) -> str:
    """A sweep would need a bitmap's columns, which take more memory than the dense matrix saves."""
    if not pattern.is_bitmap:
        return SWEEP
    if triton.covers(pattern, x):
        return FEW_TOKENS if tokens <= _MOST_FEW_TOKENS and not dots else DENSE
    return SWEEP if is_warm_up(x.device) else DENSE  # A capture cannot ask what is finite.


def _on_cpu(pattern: Pattern, x: Tensor, extent: Extent, transpose: bool, dots: bool) -> str:
    """Each way has a cost in nanoseconds a position, for reading the matrix and then for each
    token, measured with two threads in float32. Only their ratios matter.
    """
    density, tokens = pattern.nnz / math.prod(pattern.shape), extent[0] * extent[1]
    if not sweeps.covers_bitmap(pattern, x):
        least = 0.4 if native.covers(pattern, x) else 0.25
        return DENSE if density >= least and tokens >= 64 else SWEEP
    is_kept, products = dots or sweeps.keeps_caches(pattern), 2 if dots else 1
    per_entry = 0.5 if is_kept else 1.2
    if transpose and not (1 in extent and tokens <= _MOST_SCATTERED):
        per_entry = 4.0 if is_kept else 10.0
    costs = {
        SWEEP: density * (per_entry + (0.044 if dots else 0.026) * tokens),
        DENSE: products * (0.45 + 0.009 * tokens),
    }
    if not dots and 1 in extent:
        costs[FEW_TOKENS] = (0.04 + 0.015 * tokens) * _EXPANSION_COSTS.get(_native.build, 1)
    return min(costs, key=costs.__getitem__)
