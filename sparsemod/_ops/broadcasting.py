"""Values and pattern under another shape, and elementwise work on operands of different ones.

Dense dimensions stay dense while they are left alone. Otherwise they become sparse ones, with an
entry for each stored number, so that no operation needs a case for them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemod._errors import PER_ENTRY_HINT, unsupported
from sparsemod._ops.operands import is_scalar, placed, sample, shape_of
from sparsemod._pattern import Pattern, axes
from sparsemod._pattern.derived import coalesce, union
from sparsemod._pattern.formats import Parts
from sparsemod._pattern.indices import equal_runs, runs, sort_keys
from sparsemod._pattern.products import memory_bytes
from sparsemod._precision import gathered
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import is_plain, wrap

_BYTES_PER_INDEX = 40  # Indices in int64, and the copies that sorting them takes.


def all_sparse(values: Tensor, pattern: Pattern) -> Parts:
    if pattern.sparse_dim == len(pattern.shape):
        return values, pattern
    return values.flatten(), axes.without_dense_dims(pattern)


def sparse_through(values: Tensor, pattern: Pattern, dim: int) -> Parts:
    """In a form in which `dim` is a sparse dimension."""
    return (values, pattern) if dim < pattern.sparse_dim else all_sparse(values, pattern)


def regrouped(values: Tensor, pattern: Pattern, groups: Sequence[Sequence[int]]) -> Parts:
    """`axes.regrouped`, with `groups` for all dimensions."""
    wanted = tuple(map(tuple, groups))
    dense = tuple((dim,) for dim in range(pattern.sparse_dim, len(pattern.shape)))
    if dense and len(wanted) > len(dense) and wanted[-len(dense) :] == dense:
        wanted = wanted[: -len(dense)]
    else:
        values, pattern = all_sparse(values, pattern)
    pattern, order = axes.regrouped(pattern, wanted)
    return values if order is None else values.index_select(0, order.to(values.device)), pattern


def permuted(values: Tensor, pattern: Pattern, dims: Sequence[int]) -> Parts:
    return regrouped(values, pattern, [(dim,) for dim in dims])


def reshaped(values: Tensor, pattern: Pattern, shape: Sequence[int]) -> Parts:
    """In a `shape` of as many positions, and of one dimension at least."""
    dense = pattern.values_shape[1:]
    count = len(shape) - len(dense)
    if count < 1 or tuple(shape[count:]) != dense or not math.prod(dense):
        (values, pattern), count = all_sparse(values, pattern), len(shape)
    return values, axes.with_sizes(pattern, tuple(map(axes.checked_size, shape[:count])))


def broadcast_shape(name: str, *operands: Any) -> list[int]:
    shapes = [tuple(shape_of(each)) for each in operands if isinstance(each, Tensor)]
    result = []
    for dim in range(-max(map(len, shapes)), 0):
        sizes = {shape[dim] for shape in shapes if len(shape) >= -dim} - {1}
        if len(sizes) > 1:
            raise RuntimeError(
                f"`{name}` cannot broadcast the shapes {shapes}: sizes must be equal, or 1. "
                f"{PER_ENTRY_HINT}"
            )
        result.append(sizes.pop() if sizes else 1)
    return result


def require_room(name: str, entries: int, pattern: Pattern) -> None:
    """Refuse a result with so many entries that building it would end the process."""
    if entries * _BYTES_PER_INDEX * pattern.sparse_dim > memory_bytes(pattern.device):
        raise MemoryError(
            f"`{name}` would make {entries:,} entries of a sparse tensor of {pattern.describe()}, "
            f"which is too many for the memory of {pattern.device}. Work on a slice at a time."
        )


def with_dims(tensor: Sparse, ndim: int) -> Parts:
    """With `ndim` sparse dimensions, of which the new ones come first."""
    values, pattern = all_sparse(tensor.values(), tensor._pattern)
    return reshaped(values, pattern, [*[1] * (ndim - len(pattern.shape)), *pattern.shape])


def blocks(indices: Tensor, grid: Sequence[int], values: Tensor, pattern: Pattern) -> Parts:
    """A block with `pattern` at each of `indices` in a `grid`. `values` has those of all blocks."""
    shape = [axes.checked_size(a * b) for a, b in zip(grid, pattern.shape, strict=True)]
    corners = indices.long() * indices.new_tensor(pattern.shape, dtype=torch.int64)[:, None]
    positions = corners[:, :, None] + pattern.coordinates()[:, None, :]
    return coalesce(positions.flatten(1), values, shape, may_share=True)


def tiled(name: str, tensor: Sparse, counts: Sequence[int]) -> Sparse:
    """As `Tensor.repeat`."""
    values, pattern = with_dims(tensor, len(counts))
    copies = math.prod(counts) if pattern.nnz else 0
    require_room(name, copies * pattern.nnz, pattern)
    grid = counts if copies else [0] * len(counts)
    indices = torch.ones(grid, dtype=torch.bool, device=pattern.device).nonzero().t()
    return wrap(*blocks(indices, counts, values.repeat(copies), pattern))


def expanded(name: str, tensor: Sparse, shape: Sequence[int]) -> Sparse:
    """In a `shape` to which it broadcasts."""
    old = tensor._pattern.shape
    if tuple(shape) == old:
        return tensor
    sizes = zip([*[1] * (len(shape) - len(old)), *old], shape, strict=True)
    return tiled(name, tensor, [1 if size == wanted else wanted for size, wanted in sizes])


def alike(tensors: Sequence[Sparse]) -> list[Sparse]:
    """With the same number of sparse dimensions."""
    if len({tensor._pattern.sparse_dim for tensor in tensors}) == 1:
        return list(tensors)
    return [wrap(*all_sparse(tensor.values(), tensor._pattern)) for tensor in tensors]


def on_entries(name: str, func: Callable[..., Tensor], *operands: Any) -> Sparse:
    """An elementwise `func`, at the positions where any of the sparse operands has an entry."""
    shape = broadcast_shape(name, *operands)
    sparse = alike([expanded(name, each, shape) for each in operands if isinstance(each, Sparse)])
    pattern, columns = sparse[0]._pattern, [sparse[0].values()]
    for other in sparse[1:]:
        values = other.values()
        if not pattern.matches(other._pattern):
            split = pattern.nnz
            pattern, slots = union(pattern, other._pattern)
            columns = [placed(each, slots[:split], pattern) for each in columns]
            values = placed(values, slots[split:], pattern)
        columns.append(values)

    def at_entries(operand: Any) -> Any:
        if isinstance(operand, Sparse):
            return columns.pop(0)
        return operand if is_scalar(operand) else sample(operand, pattern)

    return wrap(func(*map(at_entries, operands)), pattern)


def pairwise_product(name: str, left: Sparse, right: Sparse) -> Sparse:
    """``left * right`` for shapes that broadcast, at the cost of the entries that coincide."""
    shape = broadcast_shape(name, left, right)
    (values, ours), (others, theirs) = with_dims(left, len(shape)), with_dims(right, len(shape))
    shared = [dim for dim, size in enumerate(ours.shape) if size == theirs.shape[dim]]
    first, second = ours.coordinates().long(), theirs.coordinates().long()
    both = torch.cat([first[shared], second[shared]], dim=1)
    keys = sort_keys(both, [shape[dim] for dim in shared]) if shared else both.sum(0)
    ordered, order = keys[ours.nnz :].sort()
    starts, counts = equal_runs(keys[: ours.nnz], ordered)
    require_room(name, int(counts.sum()), ours)
    entries, matches = runs(starts, counts)
    matches = order[matches]
    products = gathered(values, entries) * gathered(others, matches)
    return wrap(*coalesce(torch.maximum(first[:, entries], second[:, matches]), products, shape))


def has_dense_peer(positions: int, operands: Sequence[Any]) -> bool:
    """Whether a dense operand is this large, so that one more dense tensor costs little."""
    return any(is_plain(each) and each.numel() >= positions for each in operands)


def require_dense_room(
    name: str, positions: int, operands: Sequence[Any], way_out: str | None = None
) -> None:
    """Refuse to make the sparse `operands` dense, and a result like them, if that cannot fit."""
    sparse = [each for each in operands if isinstance(each, Sparse)]
    needed = positions * sum(each.itemsize for each in sparse) * 2
    if not has_dense_peer(positions, operands) and needed > memory_bytes(sparse[0].device):
        problem = f"fills in the zeros here, and {positions:,} numbers are too many for the memory"
        raise unsupported(name, problem, way_out)


def on_dense(name: str, func: Callable[..., Tensor], *operands: Any) -> Tensor:
    """An elementwise `func` whose result is dense by nature."""
    require_dense_room(name, math.prod(broadcast_shape(name, *operands)), operands)
    return func(*(each.to_dense() if isinstance(each, Sparse) else each for each in operands))
