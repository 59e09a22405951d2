"""Indexing and assigning. A row, a column or an element is dense; all that is larger is sparse.

``W[key] = value`` writes to stored entries, and can put nothing but zeros elsewhere.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod._errors import PatternMismatchError, unsupported
from sparsemod._kernels import operators
from sparsemod._ops import broadcasting
from sparsemod._ops.broadcasting import all_sparse, reshaped
from sparsemod._ops.operands import (
    as_operand,
    broadcasts_to,
    densified,
    matrix_parts,
    parts_on,
    sample,
    wrap_dim,
)
from sparsemod._ops.read_only import check_writable, mark_read_only
from sparsemod._pattern import Pattern, axes, derived, formats
from sparsemod._pattern.axes import without_dense_dims
from sparsemod._pattern.caches import refuse_capture
from sparsemod._pattern.derived import coalesce, resized
from sparsemod._pattern.indices import join
from sparsemod._precision import gathered
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import (
    contains_sparse,
    functions_named,
    implements,
    implements_unary,
)
from sparsemod._tensor.sparse import describe, is_plain, wrap

#: An index tensor is in range and not negative. None adds a dimension.
Key = slice | Tensor | None

_MOST_UNBOUND = 1 << 20


def sliced(values: Tensor, pattern: Pattern, dim: int, key: slice) -> formats.Parts:
    wanted = range(*key.indices(pattern.shape[dim]))
    if wanted.step < 0:
        raise ValueError(f"A slice needs a positive step, but got {wanted.step}.")
    if len(wanted) == pattern.shape[dim]:
        return values, pattern
    values, pattern = broadcasting.sparse_through(values, pattern, dim)
    result, entries = derived.sliced(pattern, dim, wanted)
    return values.index_select(0, entries.to(values.device)), result


def selected(values: Tensor, pattern: Pattern, dim: int, index: Tensor) -> formats.Parts:
    """The slices at `index`, a vector that is in range and may repeat itself."""
    if dim == 0:
        return _rows(values, pattern, index)
    values, pattern = broadcasting.sparse_through(values, pattern, dim)
    ordered, order = index.sort()
    indices = pattern.coordinates()
    entries, matches = join(indices[dim], ordered)
    indices = indices[:, entries].long()
    indices[dim], values = order[matches], gathered(values, entries.to(values.device))
    return coalesce(indices, values, resized(pattern.shape, dim, len(index)))


def _rows(values: Tensor, pattern: Pattern, index: Tensor) -> formats.Parts:
    distinct, slots = index.unique(return_inverse=True)
    has_repeats = len(distinct) < len(index)
    pattern, entries = derived.rows_at(pattern, distinct if has_repeats else index)
    values = values.index_select(0, entries.to(values.device))
    if has_repeats:  # A second step, so that only the rows that are taken are widened for it.
        pattern, entries = derived.rows_at(pattern, slots)
        values = gathered(values, entries.to(values.device))
    return values, pattern


def in_range(index: Tensor, pattern: Pattern, dim: int, negative: bool = True) -> Tensor:
    if not is_plain(index) or index.dtype not in (torch.int32, torch.int64):
        raise IndexError(f"An index must hold int32, int64 or bool, but got {index.dtype}.")
    refuse_capture(pattern.device)
    size, index = pattern.shape[dim], index.to(pattern.device, torch.int64)
    if not index.dim() and 0 <= int(index) < size:  # As quick as can be, for `W[expert]`.
        return index
    for extreme in map(int, index.aminmax() if index.numel() else ()):
        if not -size * negative <= extreme < size:
            raise IndexError(f"Index {extreme} is out of range for dimension {dim} of size {size}.")
    return torch.where(index < 0, index + size, index)


def parse_key(key: Any, pattern: Pattern) -> list[Key]:
    """One slice or checked index tensor for each dimension, and a None for each new one."""
    keys: list[Any] = []
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, bool) or _is_unusable(item):
            raise unsupported("W[key]", f"does not index a sparse tensor by {describe(item)}")
        if isinstance(item, (list, tuple, range, np.ndarray)):
            item = torch.as_tensor(item, dtype=None if len(item) else torch.int64, device="cpu")
        elif not isinstance(item, (Tensor, slice, EllipsisType, NoneType)):
            item = torch.tensor(operator.index(item), device="cpu")
        is_mask = isinstance(item, Tensor) and item.dtype == torch.bool
        # A mask covers as many dimensions as it has.
        keys += zip(item.shape, item.nonzero().t(), strict=True) if is_mask else [item]
    ellipses = [at for at, item in enumerate(keys) if item is Ellipsis] or [len(keys)]
    before, after = keys[: ellipses[0]], keys[ellipses[0] + 1 :]
    missing = len(pattern.shape) - sum(item is not None for item in before + after)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"Too many indices for a sparse tensor of shape {tuple(pattern.shape)}.")
    keys, dims = [*before, *[slice(None)] * missing, *after], itertools.count()
    return [None if item is None else _resolved(item, pattern, next(dims)) for item in keys]


def _is_unusable(item: Any) -> bool:
    if not isinstance(item, Tensor):
        return False
    if item.dtype == torch.bool:
        return not item.dim() or not (is_plain(item) or isinstance(item, Sparse))
    return not is_plain(item)


def _resolved(key: Any, pattern: Pattern, dim: int) -> slice | Tensor:
    if isinstance(key, slice):
        return key
    if isinstance(key, tuple):
        size, key = key
        if size != pattern.shape[dim]:
            raise IndexError(
                f"A mask of size {size} does not fit dimension {dim} of a sparse tensor of shape "
                f"{tuple(pattern.shape)}."
            )
    return in_range(key, pattern, dim)


def with_dense_masks(key: Any) -> tuple[Any, ...]:
    """A key for a dense tensor, beside which a dense mask costs little."""
    keys: list[Any] = []
    for item in key if isinstance(key, tuple) else (key,):
        if contains_sparse([item]) and getattr(item, "dtype", None) != torch.bool:
            raise unsupported("x[key]", "takes a sparse tensor as a mask of torch.bool only")
        keys.append(item.to_dense() if isinstance(item, Sparse) else item)
    return tuple(keys)


def block(
    values: Tensor, pattern: Pattern, keys: Sequence[Key]
) -> tuple[Tensor, Pattern, list[int]]:
    """The entries that `keys` select, and the shape to which they have yet to be reshaped."""
    given = [key for key in keys if key is not None]
    if _is_single(given[0]) and pattern.sparse_dim > 1 and not pattern.is_matrix:
        pattern, entries = axes.item(pattern, int(given[0]))  # type: ignore[arg-type]
        at = next(at for at, key in enumerate(keys) if key is not None)
        values, keys, given = values[entries], [*keys[:at], *keys[at + 1 :]], given[1:]
    lookups = {dim: key for dim, key in enumerate(given) if isinstance(key, Tensor) and key.dim()}
    for dim, key in enumerate(given):
        if isinstance(key, slice):
            values, pattern = sliced(values, pattern, dim, key)
        elif dim not in lookups:
            values, pattern = selected(values, pattern, dim, key.reshape(1))
        elif len(lookups) == 1:
            values, pattern = selected(values, pattern, dim, key.reshape(-1))
    sizes = iter(pattern.shape)
    kept = [(key, 1 if key is None else next(sizes)) for key in keys]
    kept = [(key, size) for key, size in kept if not _is_single(key)]
    shape = [size for key, size in kept if not isinstance(key, Tensor)]
    if not lookups:
        return values, pattern, shape
    # As for a dense tensor, what several index tensors select comes first, unless they adjoin.
    places = [at for at, (key, _) in enumerate(kept) if isinstance(key, Tensor)]
    do_adjoin = places[-1] - places[0] < len(places)
    indices = torch.broadcast_tensors(*lookups.values())
    if len(lookups) > 1:
        index = axes.linear_index(indices, [pattern.shape[dim] for dim in lookups]).reshape(-1)
        dim = min(lookups) if do_adjoin else 0
        groups = [[each] for each in range(len(given)) if each not in lookups]
        groups.insert(dim, list(lookups))
        values, pattern = selected(*broadcasting.regrouped(values, pattern, groups), dim, index)
    place = places[0] if do_adjoin else 0
    return values, pattern, [*shape[:place], *indices[0].shape, *shape[place:]]


def _is_single(key: Key) -> bool:
    return isinstance(key, Tensor) and not key.dim()


def elements(keys: Sequence[Key]) -> tuple[Tensor, torch.Size] | None:
    """If there are only index tensors, the positions that they name and the shape of the result."""
    if not all(isinstance(key, Tensor) for key in keys):
        return None
    positions = torch.stack(torch.broadcast_tensors(*keys))
    return positions.reshape(len(keys), positions[0].numel()), positions.shape[1:]


@implements(Tensor.__getitem__)
def getitem(input: Tensor, key: Any) -> Tensor:
    if not isinstance(input, Sparse):
        return input[with_dense_masks(key)]
    values, pattern = input.values(), input._pattern
    keys = parse_key(key, pattern)
    is_copy = any(isinstance(each, Tensor) and each.dim() for each in keys)
    if found := elements(keys):
        result = formats.values_at(*all_sparse(values, pattern), found[0]).reshape(found[1])
    else:
        is_dense = _selects_a_line(keys, pattern.sparse_dim)
        values, pattern, shape = block(values, pattern, keys)
        if is_dense:
            result = formats.to_dense(values, pattern).reshape(shape)
        else:
            result = wrap(*reshaped(values, pattern, shape))
    return result if is_copy else mark_read_only(result)


def _selects_a_line(keys: list[Key], sparse_dim: int) -> bool:
    """Whether no sparse dimension is left, or a single dimension of several."""
    given = [key for key in keys if key is not None]
    left = sum(key.dim() if isinstance(key, Tensor) else 1 for key in given)
    are_sliced = [isinstance(key, slice) for key in given]
    if sparse_dim == 1 < len(given) and left > 1:  # Some of its rows are a matrix again.
        return False
    return not any(are_sliced[:sparse_dim]) or left == 1 < len(given)


@implements_unary(*functions_named("index_select"))
def index_select(input: Sparse, dim: int, index: Tensor) -> Sparse:
    values, pattern = input.values(), input._pattern
    if index.device.type != "cpu":
        values, pattern = parts_on(input, index.device)
    dim = wrap_dim(dim, len(pattern.shape))
    if index.dim() > 1:
        raise IndexError(f"`index_select` needs a vector of indices, but got {describe(index)}.")
    index = in_range(index.reshape(-1), pattern, dim, negative=False)
    return wrap(*selected(values, pattern, dim, index))


@implements_unary(*functions_named("gather"))
def gather(input: Sparse, dim: int, index: Tensor) -> Tensor:
    pattern, dim = input._pattern, wrap_dim(dim, input.dim())
    sizes = zip(index.shape, resized(pattern.shape, dim, index.size(dim)), strict=False)
    if index.dim() != input.dim() or any(size > most for size, most in sizes):
        raise RuntimeError(
            f"`gather` needs an index within {describe(input)}, not {describe(index)}."
        )
    ranges = (torch.arange(size, device=pattern.device) for size in index.shape)
    keys = list(torch.meshgrid(*ranges, indexing="ij"))
    keys[dim] = in_range(index, pattern, dim, negative=False)
    return getitem(input, tuple(keys))


@implements_unary(*functions_named("select"))
def select(input: Sparse, dim: int, index: int) -> Tensor:
    return getitem(input, (*[slice(None)] * wrap_dim(dim, input.dim()), index))


@implements_unary(*functions_named("narrow"))
def narrow(input: Sparse, dim: int, start: int, length: int) -> Tensor:
    dim, size = wrap_dim(dim, input.dim()), input.size(dim)
    first = start + size if start < 0 else start
    if not 0 <= first <= first + length <= size:
        raise IndexError(f"`narrow` cannot take {length} from {start} in a size of {size}.")
    return getitem(input, (*[slice(None)] * dim, slice(first, first + length)))


@implements_unary(*functions_named("split", "split_with_sizes"))
def split(input: Sparse, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    size, lengths = input.size(dim), split_size_or_sections
    if isinstance(lengths, int) and lengths > 0:
        lengths = [min(lengths, size - start) for start in range(0, max(size, 1), lengths)]
    if isinstance(lengths, int) or sum(lengths) != size:
        raise RuntimeError(f"`split` cannot cut a size of {size} into pieces of {lengths}.")
    starts = itertools.accumulate([0, *lengths])
    return tuple(narrow(input, dim, *piece) for piece in zip(starts, lengths, strict=False))


@implements_unary(*functions_named("chunk"))
def chunk(input: Sparse, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    if chunks < 1:
        raise RuntimeError(f"`chunk` needs at least one chunk, but got {chunks}.")
    return split(input, -(-input.size(dim) // chunks) or [0] * chunks, dim)


@implements_unary(*functions_named("unbind"))
def unbind(input: Sparse, dim: int = 0) -> tuple[Tensor, ...]:
    # The rows of a matrix are dense, so together they would be the dense matrix.
    if input.dim() < 3 or input.size(dim) > _MOST_UNBOUND:
        problem = f"takes apart a batch of up to {_MOST_UNBOUND:,} matrices, not {describe(input)}"
        raise unsupported("unbind", problem, "Take one `W[i]` at a time, or use `W.to_dense()`.")
    batch = input.movedim(dim, 0)
    return tuple(getitem(batch, index) for index in range(len(batch)))


@implements(F.embedding)
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Look up in a dense table of just the rows that are asked for."""
    if not is_plain(input) or not isinstance(weight, Sparse) or max_norm is not None:
        raise unsupported("embedding", "takes dense indices, a sparse table and no `max_norm`")
    matrix_parts(weight, "embedding")
    values, pattern = parts_on(weight, input.device)
    if torch.compiler.is_compiling() and not scale_grad_by_freq:
        rows = input.reshape(-1)
        table = operators.rows(values, *pattern.as_arguments(), rows)
        if padding_idx is not None:
            is_padding = rows == padding_idx % pattern.shape[0]
            table = torch.where(is_padding[:, None], table.detach(), table)
        return table.view(*input.shape, pattern.shape[1])
    rows, slots = in_range(input, pattern, 0, negative=False).unique(return_inverse=True)
    table = formats.to_dense(*selected(values, pattern, 0, rows))
    if padding_idx is not None:
        padding = in_range(torch.tensor(padding_idx, device="cpu"), pattern, 0)
        table = torch.where((rows == padding)[:, None], table.detach(), table)
    return F.embedding(slots, table, scale_grad_by_freq=scale_grad_by_freq)


@implements(Tensor.__setitem__)
def setitem(input: Tensor, key: Any, value: Any) -> None:
    if not isinstance(input, Sparse):
        input[with_dense_masks(key)] = value.to_dense() if isinstance(value, Sparse) else value
        return
    check_writable("__setitem__", input)
    values, pattern = input.values(), without_dense_dims(input._pattern)
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=values.dtype)
    value = as_operand(value).to(values.device, values.dtype)
    keys = parse_key(key, pattern)
    found = elements(keys)
    entries, written, nonzeros = (
        _by_element(pattern, *found, value) if found else _by_block(pattern, keys, value)
    )
    if lost := nonzeros - int(written.count_nonzero()):
        raise PatternMismatchError(
            f"This assignment would put {lost} nonzero(s) where {describe(input)} stores nothing. "
            "Add those positions with `set_pattern_` first, or assign into `W.to_dense()`."
        )
    values[torch.unravel_index(entries, values.shape) if values.dim() > 1 else entries] = written


def _by_element(
    pattern: Pattern, positions: Tensor, shape: torch.Size, value: Tensor
) -> tuple[Tensor, Tensor, int]:
    """The entries that index tensors name, their new values, and the nonzeros assigned."""
    value = _fitted(densified(value), shape).expand(shape).reshape(-1)
    entries = pattern.find(positions)
    return entries[entries >= 0], value[entries >= 0], int(value.count_nonzero())


def _by_block(pattern: Pattern, keys: Any, value: Tensor) -> tuple[Tensor, Tensor, int]:
    """The same for a block, in O(nnz) however many positions it has."""
    entries, chosen, shape = block(torch.arange(pattern.nnz, device=pattern.device), pattern, keys)
    entries, chosen = reshaped(entries, chosen, shape)
    if isinstance(value, Sparse) and value.shape == chosen.shape:
        parts = all_sparse(value.values(), value._pattern)
        return entries, formats.values_at(*parts, chosen.coordinates()), int(value.count_nonzero())
    value = _fitted(densified(value), shape)
    repeats = math.prod(shape) // max(1, value.numel())
    return entries, sample(value, chosen), int(value.count_nonzero()) * repeats


def _fitted(value: Tensor, shape: Sequence[int]) -> Tensor:
    while value.dim() > len(shape) and len(value) == 1:  # As for a dense tensor.
        value = value[0]
    if not broadcasts_to(value.shape, shape):
        raise RuntimeError(
            f"Cannot assign {describe(value)} to a selection of shape {tuple(shape)} of a sparse "
            "tensor: it must broadcast to that shape."
        )
    return value
