"""The fixed tables that pick a way to a product. Nothing is timed at run time."""

from __future__ import annotations

import math

from torch import Tensor

from sparsemod._kernels import costs, native, triton
from sparsemod._kernels.extent import Extent
from sparsemod._kernels.native import sweeps
from sparsemod._pattern import Pattern
from sparsemod._pattern.caches import is_warm_up
from sparsemod._pattern.encodings import FEWEST_IN_BITMAP, column_bytes

#: The two in the middle read a bitmap as it is, and are the names of their native kernels.
SWEEP, FEW_TOKENS, TILES, DENSE = "sweep", "few_tokens", "tiles", "dense"

_MOST_SCATTERED = 32  # Up to here at least, a transposed sweep needs no transposed pattern.
_MOST_FEW_TOKENS = 4
_WORTH_ITS_CACHES = 1.25  # A sweep for gradients keeps 8 bytes an entry, so it has to gain.
_MOST_OF_DENSE = 0.35  # The share of the dense bytes that a matrix may take in order to be quicker.
MOST_TILED_TERMS = 1 << 17  # The sums of the tiles are added one after the other.


def way_for(pattern: Pattern, x: Tensor, extent: Extent, transpose: bool, dots: bool) -> str:
    """The quickest way to a product with `x`. With `dots`, the gradient of the values is wanted."""
    if pattern.nnz < FEWEST_IN_BITMAP or not x.is_floating_point():
        return SWEEP
    if x.is_cpu and not triton.covers(pattern, x):
        return _on_cpu(pattern, x, extent, transpose, dots)
    return _on_accelerator(pattern, x, extent[0] * extent[1], dots)


def is_worth_columns(pattern: Pattern, values: Tensor, extent: Extent, transpose: bool) -> bool:
    """Whether one token should go by a bitmap's columns, which it then keeps, and not its bits.

    Bits cost the same however few are set. Half precision expands quickly, and has no room.
    """
    if extent != (1, 1) or transpose or values.itemsize < 4:
        return False
    density, table = pattern.nnz / math.prod(pattern.shape), costs.current()
    share = density + (density * column_bytes(pattern.shape[1]) + 1 / 8) / values.itemsize
    return share <= _MOST_OF_DENSE and table.matvec.of(density, 1) < table.one_token.of(density, 1)


def _on_accelerator(pattern: Pattern, x: Tensor, tokens: int, dots: bool) -> str:
    """A sweep would need a bitmap's columns, which take more memory than the dense matrix saves."""
    if not pattern.is_bitmap:
        return SWEEP
    if triton.covers(pattern, x):
        return FEW_TOKENS if tokens <= _MOST_FEW_TOKENS and not dots else DENSE
    return SWEEP if is_warm_up(x.device) else DENSE  # A capture cannot ask what is finite.


def _on_cpu(pattern: Pattern, x: Tensor, extent: Extent, transpose: bool, dots: bool) -> str:
    density, tokens = pattern.nnz / math.prod(pattern.shape), extent[0] * extent[1]
    if not sweeps.covers_bitmap(pattern, x):
        least = 0.4 if native.covers(pattern, x) else 0.25
        return DENSE if density >= least and tokens >= 64 else SWEEP
    table = costs.current()
    if dots:
        sweep = _WORTH_ITS_CACHES * table.sweep_for_gradients.of(density, tokens)
        return SWEEP if sweep < 2 * table.dense.of(density, tokens) else DENSE
    turns = transpose and not (1 in extent and tokens <= _MOST_SCATTERED)
    steps = {
        SWEEP: [table.sweep_transposed if transpose else table.sweep],
        DENSE: [table.dense],
    }
    if not sweeps.keeps_caches(pattern):
        steps[SWEEP].append(table.transposing if turns else table.decoding)
    if pattern.shape[not transpose] <= MOST_TILED_TERMS:
        steps[TILES] = [table.tiles_transposed if transpose else table.tiles]
    if 1 in extent:
        steps[FEW_TOKENS] = [table.few_tokens_transposed if transpose else table.few_tokens]
    return min(steps, key=lambda way: sum(cost.of(density, tokens) for cost in steps[way]))
