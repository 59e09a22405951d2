"""The same entries under other dimensions: permuted, joined, split, left out or made vectors.

`groups` has a tuple of sparse dimensions for each new one, which counts through them in row-major
order. An empty tuple is a dimension of size 1. Dense dimensions stay at the end.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from sparsemod._pattern.core import Family, Pattern, compact, from_rows
from sparsemod._pattern.derived import sort_entries, with_slots
from sparsemod._pattern.encodings import matrix_shape, slice_rows
from sparsemod._pattern.indices import are_ordered, index_dtype, sort_keys

Grouping = tuple[tuple[int, ...], ...]

_INT64_MAX = torch.iinfo(torch.int64).max
_MOST_ITEMS_KEPT = 4096


def checked_size(size: int) -> int:
    if size > _INT64_MAX:
        raise OverflowError(
            f"This needs a dimension of {size:,} positions, but an index counts no further than "
            f"{_INT64_MAX:,}. Work on slices of the sparse tensor, or on its `indices()`."
        )
    return size


def linear_index(indices: Sequence[Tensor] | Tensor, sizes: Sequence[int]) -> Tensor:
    """Row-major positions in int64, for one index or more."""
    checked_size(math.prod(sizes))
    linear = indices[0].long()
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        linear = torch.add(index, linear, alpha=size)
    return linear


def joined(pattern: Pattern, groups: Grouping) -> tuple[Tensor, list[int]]:
    """The new indices of the entries, in their old order, and the new shape."""
    old, sizes = pattern.coordinates(), [[pattern.shape[dim] for dim in dims] for dims in groups]
    shape = [*map(checked_size, map(math.prod, sizes)), *pattern.shape[pattern.sparse_dim :]]
    indices = old.new_zeros(len(groups), pattern.nnz, dtype=index_dtype(*shape))
    for index, dims, each in zip(indices, groups, sizes, strict=True):
        if dims:
            index.copy_(linear_index([old[dim] for dim in dims], each))
    return indices, shape


def regrouped(pattern: Pattern, groups: Grouping) -> tuple[Pattern, Tensor | None]:
    """The new pattern, and where its entries were; None if they keep their order.

    Each dimension whose size is not 1 must be in a group. It may be in two, which puts the items
    of a batch on the diagonal of one matrix.
    """
    if groups == tuple((dim,) for dim in range(pattern.sparse_dim)):
        return pattern, None
    if groups == ((1,), (0,)) and pattern.sparse_dim == 2:
        return pattern.transposed()

    def build() -> tuple[Pattern, Tensor | None]:
        indices, shape = joined(pattern, groups)
        if are_ordered(indices, shape):
            return compact(indices, shape), None
        indices, order = sort_entries(indices, shape)
        return compact(indices, shape), order.to(index_dtype(pattern.nnz))

    return pattern.derived(("regrouped", groups), build)


def projected(pattern: Pattern, groups: Grouping) -> tuple[Pattern, Tensor]:
    """The pattern without the dimensions that are in no group, and where each entry has gone."""

    def build() -> tuple[Pattern, Tensor]:
        indices, shape = joined(pattern, groups)
        return with_slots([indices], shape)

    return pattern.derived(("projected", groups), build)


def with_sizes(pattern: Pattern, sizes: tuple[int, ...]) -> Pattern:
    """With the sparse dimensions reshaped to `sizes`. The entries keep their order."""
    if sizes == pattern.shape[: pattern.sparse_dim]:
        return pattern

    def build() -> tuple[Pattern]:
        shape = (*sizes, *pattern.shape[pattern.sparse_dim :])
        old = list(zip(pattern.coordinates(), pattern.shape, strict=False))
        indices = old[0][0].new_zeros(len(sizes), pattern.nnz, dtype=index_dtype(*shape))
        # From the right, joining only what the next size needs: the whole may not fit int64.
        carry, span = indices.new_zeros(pattern.nnz, dtype=torch.int64), 1
        for dim in reversed(range(len(sizes) if pattern.nnz else 0)):
            while span % sizes[dim]:
                index, size = old.pop()
                carry, span = linear_index([index, carry], [size, span]), span * size
            indices[dim] = carry % sizes[dim]
            carry, span = carry // sizes[dim], span // sizes[dim]
        return (compact(indices, shape),)

    return pattern.derived(("sizes", sizes), build)[0]


def without_dense_dims(pattern: Pattern) -> Pattern:
    """With an entry for each number of the flattened values."""
    if pattern.sparse_dim == len(pattern.shape):
        return pattern

    def build() -> tuple[Pattern]:
        within = torch.ones(pattern.values_shape[1:], dtype=torch.bool, device=pattern.device)
        outer = pattern.coordinates().repeat_interleave(within.numel(), dim=1)
        inner = within.nonzero().t().to(outer.dtype).repeat(1, pattern.nnz)
        return (compact(torch.cat([outer, inner]), pattern.shape),)

    return pattern.derived("without_dense_dims", build)[0]


def item(pattern: Pattern, index: int) -> tuple[Pattern, slice]:
    """What is at `index` of the first of several sparse dimensions, and which entries it has."""

    def build() -> tuple[Pattern, slice]:
        if pattern.compact_form is not None:
            shape = pattern.shape[1:]
            height, width = matrix_shape((1, *shape))
            rows, entries = slice_rows(pattern.compact_form, index * height, (index + 1) * height)
            nnz = entries.stop - entries.start
            if len(shape) > 1 and matrix_shape(shape) == (height, width):
                return from_rows(rows, shape, nnz), entries
            indices = from_rows(rows, (1, *shape), nnz).coordinates()
            return compact(indices[1:].clone(), shape), entries
        indices = pattern.coordinates()
        start, stop = torch.searchsorted(indices[0], indices.new_tensor([index, index + 1]))
        entries = slice(int(start), int(stop))
        return compact(indices[1:, entries].clone(), pattern.shape[1:]), entries

    # A mixture of experts asks for more items in turn than `derived` keeps. All of them together
    # are no larger than this pattern, and most share its memory.
    remember = pattern.cached if pattern.shape[0] <= _MOST_ITEMS_KEPT else pattern.derived
    return remember(("item", index), build)


class TracedVectors(Pattern):
    """`with_vectors` in a compiled graph, which can neither take a lock nor fill a cache."""

    def __init__(self, scalars: Pattern, sizes: Sequence[int]) -> None:
        self.scalars, self.packed, self.device = scalars, scalars.packed, scalars.device
        self.shape = torch.Size((*scalars.shape, *sizes))
        self.sparse_dim, self.nnz, self.is_matrix = scalars.sparse_dim, scalars.nnz, False
        self._caches, self._fences, self._derived, self.prepared = {}, {}, {}, {}

    def coordinates(self) -> Tensor:
        return self.scalars.coordinates()

    def along(self, dim: int) -> Tensor:
        return self.scalars.along(dim)

    def copy_of_indices(self) -> Tensor:
        return self.scalars.copy_of_indices()

    @functools.cached_property
    def _family(self) -> Family:  # type: ignore[override]
        return Family()


def with_vectors(pattern: Pattern, sizes: Sequence[int]) -> Pattern:
    """The same positions, with values of the shape `sizes` in each."""
    scalars = without_vectors(pattern)
    if not sizes:
        return scalars
    if torch.compiler.is_dynamo_compiling():
        return TracedVectors(scalars, sizes)

    def build() -> tuple[Pattern]:
        vectors = Pattern(scalars.coordinates(), (*scalars.shape, *sizes))
        vectors._caches["vectors_on"] = weakref.ref(scalars)
        return (vectors,)

    return scalars.derived(("vectors", *sizes), build)[0]


def without_vectors(pattern: Pattern) -> Pattern:
    """The same positions with a number in each, and with the caches of those that it came from."""
    if pattern.sparse_dim == len(pattern.shape):
        return pattern
    if isinstance(pattern, TracedVectors):
        return pattern.scalars
    origin: Pattern | None = pattern._caches.get("vectors_on", lambda: None)()
    sizes = pattern.shape[: pattern.sparse_dim]
    return origin or pattern.cached("scalars", lambda: compact(pattern.coordinates(), sizes))


def lines_along(pattern: Pattern, dim: int) -> tuple[Tensor, int]:
    """A number that entries share if they differ in `dim` alone, and a bound that is O(nnz)."""
    others = [each for each in range(pattern.sparse_dim) if each != dim]
    if not others:
        return torch.zeros_like(pattern.along(0)), 1
    sizes = [pattern.shape[each] for each in others]
    lines, count = sort_keys(pattern.coordinates()[others], sizes), math.prod(sizes)
    if count <= 2 * pattern.nnz:
        return lines, count
    distinct, lines = lines.unique(return_inverse=True)
    return lines, len(distinct)


def incidence(pattern: Pattern, dim: int) -> Pattern:
    """A row for each line along `dim` and a column for each entry, with a 1 where it lies."""

    def build() -> Pattern:
        lines, count = lines_along(pattern, dim)
        lines, entries = lines.to(index_dtype(count)).sort(stable=True)
        return compact(torch.stack([lines, entries]), (count, pattern.nnz))

    return pattern.cached(("incidence", dim), build)
