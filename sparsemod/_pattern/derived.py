"""Patterns that are made from other patterns, or from entries in any order.

Those that an unchanged pattern is asked for again and again come from `Pattern.derived`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from sparsemod import _native
from sparsemod._pattern.caches import UNCAPTURABLE, lasting
from sparsemod._pattern.core import Family, Pattern, compact, exported, from_rows, unwrapped
from sparsemod._pattern.encodings import is_countable, matrix_shape, new_indices, take_rows
from sparsemod._pattern.indices import index_dtype, is_ordered, join, sort_keys
from sparsemod._pattern.packing import pattern_of, shape_and_nnz
from sparsemod._precision import summed


def coalesce(
    indices: Tensor, values: Tensor, shape: Sequence[int], *, may_share: bool = False
) -> tuple[Tensor, Pattern]:
    """Sort entries whose indices are in range, and sum duplicates. Gradients reach `values`.

    With `may_share`, values that are in order already are returned as they are.
    """
    if is_ordered(sort_keys(indices, shape)):
        pattern = compact(indices.to(index_dtype(*shape), copy=True), shape)
        return values if may_share else values.clone(), pattern
    pattern, order, slots = _merged(indices, shape)
    values = values.index_select(0, order.to(values.device))
    if slots is not None:
        values = summed(values, slots.to(values.device), pattern.nnz)
    return values, pattern


def _merged(indices: Tensor, shape: Sequence[int]) -> tuple[Pattern, Tensor, Tensor | None]:
    """The pattern, the order that sorts `indices`, and, if some are equal, the entry of each."""
    indices, order = sort_entries(indices, shape)
    keys = sort_keys(indices, shape)
    if is_ordered(keys):
        return compact(indices, shape), order, None
    _, slots, counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
    return compact(indices[:, counts.cumsum(0) - 1], shape), order, slots


def with_slots(parts: Sequence[Tensor], shape: Sequence[int]) -> tuple[Pattern, Tensor]:
    """The pattern of all these indices, and the entry that each has become."""
    pattern, order, slots = _merged(torch.cat(list(parts), dim=1), shape)
    dtype = index_dtype(len(order))
    slots = torch.arange(len(order), device=order.device) if slots is None else slots
    return pattern, torch.empty_like(order, dtype=dtype).index_put_((order,), slots.to(dtype))


def union(left: Pattern, right: Pattern) -> tuple[Pattern, Tensor]:
    """The positions of both, and where among them the entries of `left` and then `right` are."""
    return left.derived(
        ("union", right._family.serial),
        lambda: with_slots([left.coordinates(), right.coordinates()], left.shape),
    )


def symmetric(pattern: Pattern) -> tuple[Pattern, Tensor]:
    """The square union with the transpose, and where each entry and then its mirror image is."""

    def build() -> tuple[Pattern, Tensor]:
        indices, size = pattern.coordinates(), max(pattern.shape[:2])
        return with_slots([indices, indices.flip(0)], (size, size, *pattern.shape[2:]))

    return pattern.derived("symmetric", build)


def with_diagonal(pattern: Pattern, offset: int) -> tuple[Pattern, Tensor]:
    """With a whole diagonal, and the source of each entry among the old ones and then its own."""

    def build() -> tuple[Pattern, Tensor]:
        parts = pattern.coordinates(), diagonal_indices(pattern, offset)
        result, slots = with_slots(parts, pattern.shape)
        numbers = torch.arange(len(slots), dtype=slots.dtype, device=slots.device)
        sources = numbers.new_empty(result.nnz)
        for part in (slice(pattern.nnz), slice(pattern.nnz, None)):
            sources[slots[part]] = numbers[part]
        return result, sources

    return pattern.derived(("diagonal", offset), build)


def by_diagonal(
    pattern: Pattern, keeps: Callable[[Tensor, int], Tensor], offset: int
) -> tuple[Pattern, Tensor]:
    """The entries for which ``keeps(column - row, offset)`` holds, and where they were."""

    def choose(indices: Tensor) -> tuple[Tensor, Tensor]:
        entries = keeps(indices[-1].long() - indices[-2], offset).nonzero()[:, 0]
        return indices[:, entries], entries

    return _subset(pattern, (keeps, offset), choose, pattern.shape)


def sliced(pattern: Pattern, dim: int, wanted: range) -> tuple[Pattern, Tensor]:
    """The slices of `dim` in the rising range `wanted`, and where their entries were."""

    def choose(indices: Tensor) -> tuple[Tensor, Tensor]:
        offsets = indices[dim].long() - wanted.start
        is_inside = (offsets >= 0) & (offsets < wanted.stop - wanted.start)
        entries = (is_inside & (offsets % wanted.step == 0)).nonzero()[:, 0]
        indices = indices[:, entries]
        indices[dim] = offsets[entries] // wanted.step
        return indices, entries

    def take() -> tuple[Pattern, Tensor]:
        index = torch.arange(len(wanted), device=pattern.device) * wanted.step + wanted.start
        result, entries = rows_at(pattern, index)
        return result, entries.to(index_dtype(pattern.nnz))

    if dim == 0 and (pattern.compact_form is not None or len(wanted) <= pattern.nnz):
        return pattern.derived((dim, wanted), take)
    return _subset(pattern, (dim, wanted), choose, resized(pattern.shape, dim, len(wanted)))


def _subset(
    pattern: Pattern,
    key: Hashable,
    choose: Callable[[Tensor], tuple[Tensor, Tensor]],
    shape: Sequence[int],
) -> tuple[Pattern, Tensor]:
    def build() -> tuple[Pattern, Tensor]:
        indices, entries = choose(pattern.coordinates())
        return compact(indices, shape), entries.to(index_dtype(pattern.nnz))

    return pattern.derived(key, build)


def rows_at(pattern: Pattern, index: Tensor) -> tuple[Pattern, Tensor]:
    """The rows at the int64 `index`, and where their entries were. No other entry is looked at."""
    shape, index = resized(pattern.shape, 0, len(index)), unwrapped(index)
    with lasting():
        if pattern.compact_form is not None:
            within = torch.arange(matrix_shape(resized(shape, 0, 1))[0], device=index.device)
            rows = (index[:, None] * len(within) + within).flatten()
            if taken := take_rows(pattern.compact_form, rows):
                return from_rows(taken[0], shape, len(taken[1])), taken[1]
        indices = pattern.coordinates()
        rows, entries = join(index, indices[0])
        return compact(torch.cat([rows[None], indices[1:, entries]]), shape), entries


def diagonal_indices(pattern: Pattern, offset: int) -> Tensor:
    """The positions of a whole diagonal, stored or not."""
    first_row = max(-offset, 0)
    end_row = first_row + diagonal_length(pattern, offset)
    rows = torch.arange(first_row, end_row, device=pattern.device)
    return torch.stack([rows, rows + offset])


def diagonal_length(pattern: Pattern, offset: int) -> int:
    return max(0, min(pattern.shape[0] + min(offset, 0), pattern.shape[1] - max(offset, 0)))


def resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    sizes = list(shape)
    sizes[dim] = size
    return sizes


class TracedTranspose(Pattern):
    """A transposed pattern whose indices a compiled graph computes, since its origin may change.

    Products use `origin`, whose caches outlive the step, with ``values[order_back]``.
    """

    def __init__(self, origin: Pattern) -> None:
        rows, columns = origin.shape
        indices, self.order, self.order_back = torch.ops.sparsemod.transposed(
            *origin.as_arguments()
        )
        self.indices = self.packed = indices
        self.origin, self.shape, self.device = origin, torch.Size((columns, rows)), origin.device
        self.sparse_dim, self.nnz, self.is_matrix = 2, origin.nnz, True
        self._caches, self._fences, self._derived, self.prepared = {}, {}, {}, {}

    @functools.cached_property
    def _family(self) -> Family:  # type: ignore[override]
        return Family()


@torch.library.custom_op("sparsemod::transposed", mutates_args=(), tags=UNCAPTURABLE)
def _transposed(packed: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    transpose, order = pattern_of(packed, sizes).transposed()
    order_back = transpose.transposed()[1]
    return transpose.copy_of_indices(), exported(order), exported(order_back)


@_transposed.register_fake
def _fake_transposed(packed: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    shape, nnz = shape_and_nnz(packed, sizes)
    order = packed.new_empty(nnz, dtype=torch.int64)
    return packed.new_empty(2, nnz, dtype=index_dtype(*shape)), order, torch.empty_like(order)


# The schema of an operator that a release has had is stored data.
torch.library.define(
    "sparsemod::transposed_indices",
    "(Tensor indices, SymInt rows, SymInt columns) -> (Tensor, Tensor, Tensor)",
    tags=UNCAPTURABLE,
)
torch.library.impl(
    "sparsemod::transposed_indices",
    "CompositeImplicitAutograd",
    lambda indices, *shape: _transposed(indices, shape),
)


def traceable_transpose(pattern: Pattern) -> tuple[Pattern, Tensor]:
    """`Pattern.transposed`, as a step of the graph if there is one."""
    if not torch.compiler.is_dynamo_compiling():
        return pattern.transposed()
    transpose = TracedTranspose(pattern)
    return transpose, transpose.order


def sort_entries(indices: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The indices by row, and where each was. Equal positions keep their order."""
    dims, nnz = indices.shape
    if not (_native.library and dims == 2 and indices.is_cpu and is_countable(nnz, *shape[:2])):
        order = sort_keys(indices, shape).argsort(stable=True)
        return indices[:, order], order
    with lasting():
        # A copy, so that no other thread can change what is counted and then placed.
        indices = new_indices(2, nnz).copy_(unwrapped(indices))
        tensors = indices, new_indices(2, nnz), new_indices(nnz)
    _native.call("sort", None, *shape[:2], nnz, *map(Tensor.data_ptr, tensors), *_native.pool())
    return tensors[1:]
