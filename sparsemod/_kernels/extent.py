"""How a backend reads a dense operand: as ``(batch, rows, width)``, contiguous."""

from __future__ import annotations

import math
from collections.abc import Sequence

Extent = tuple[int, int]  # The batch and the width.


def extent_of(shape: Sequence[int], dim: int) -> Extent:
    """`dim` is contracted: -2 in ``A @ x``, and -1, for a width of 1, in ``x @ A.T``."""
    return math.prod(shape[:dim]), shape[-1] if dim == -2 else 1
