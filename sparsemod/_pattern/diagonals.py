"""Adding and removing self-loops as a step of a compiled graph, with what must follow it there."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsemod._pattern.caches import UNCAPTURABLE
from sparsemod._pattern.core import Family, Pattern, exported
from sparsemod._pattern.derived import by_diagonal, diagonal_length, with_diagonal
from sparsemod._pattern.indices import index_dtype
from sparsemod._pattern.packing import pattern_of, shape_and_nnz


class TracedPattern(Pattern):
    """A pattern whose indices a compiled graph computes. Their number is known only as it runs."""

    def __init__(self, indices: Tensor, shape: torch.Size) -> None:
        self.indices = self.packed = indices
        self.shape, self.device = shape, indices.device
        self.sparse_dim, self.nnz, self.is_matrix = 2, indices.shape[1], len(shape) == 2
        self._caches, self._fences, self._derived, self.prepared = {}, {}, {}, {}

    @functools.cached_property
    def _family(self) -> Family:  # type: ignore[override]
        return Family()


def _by_diagonal(pattern: Pattern, offset: int, is_filled: bool) -> tuple[Pattern, Tensor]:
    return with_diagonal(pattern, offset) if is_filled else by_diagonal(pattern, torch.ne, offset)


@torch.library.custom_op("sparsemod::self_loops", mutates_args=(), tags=UNCAPTURABLE)
def _self_loops(
    packed: Tensor, sizes: Sequence[int], offset: int, is_filled: bool
) -> tuple[Tensor, Tensor]:
    result, entries = _by_diagonal(pattern_of(packed, sizes), offset, is_filled)
    return result.copy_of_indices(), exported(entries)


@_self_loops.register_fake
def _fake_self_loops(
    packed: Tensor, sizes: Sequence[int], offset: int, is_filled: bool
) -> tuple[Tensor, Tensor]:
    nnz = torch.library.get_ctx().new_dynamic_size()
    dtype = index_dtype(*shape_and_nnz(packed, sizes)[0])
    return packed.new_empty(2, nnz, dtype=dtype), packed.new_empty(nnz, dtype=torch.int64)


def traceable_diagonal(pattern: Pattern, offset: int, is_filled: bool) -> tuple[Pattern, Tensor]:
    """With a whole diagonal or without any of it, as a step of the graph if there is one."""
    if not torch.compiler.is_dynamo_compiling():
        return _by_diagonal(pattern, offset, is_filled)
    indices, entries = torch.ops.sparsemod.self_loops(*pattern.as_arguments(), offset, is_filled)
    if is_filled:
        length = diagonal_length(pattern, offset)
        torch._check(indices.shape[1] >= length)
        if length > 0:  # The compiler does not conclude this from a symbolic length.
            torch._check(indices.shape[1] > 0)
    return TracedPattern(indices, pattern.shape), entries


def traceable_row_pointers(pattern: Pattern) -> Tensor:
    """`Pattern.row_pointers`, as a step of the graph if there is one."""
    if not torch.compiler.is_dynamo_compiling():
        return pattern.row_pointers()
    rows = pattern.along(0)
    bounds = torch.arange(pattern.shape[0] + 1, dtype=rows.dtype, device=rows.device)
    return torch.searchsorted(rows, bounds)
