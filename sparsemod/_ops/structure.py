"""Operations that rearrange entries: diagonals, triangles, shifts and masks."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod._errors import unsupported
from sparsemod._ops.broadcasting import all_sparse
from sparsemod._ops.operands import (
    cast_like,
    colocate,
    listed,
    matrix_parts,
    sample,
    shape_of,
    wrap_dims,
)
from sparsemod._ops.read_only import mark_read_only
from sparsemod._pattern import formats
from sparsemod._pattern.axes import checked_size
from sparsemod._pattern.core import exported
from sparsemod._pattern.derived import by_diagonal, coalesce, diagonal_indices
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import functions_named, implements, implements_unary
from sparsemod._tensor.sparse import describe, wrap


@implements_unary(*functions_named("diag"))
def diag(input: Sparse, diagonal: int = 0) -> Tensor:
    if len(input._pattern.shape) == 1:
        shift = torch.tensor(
            [[max(-diagonal, 0)], [max(diagonal, 0)]], device=input._pattern.device
        )
        size = checked_size(len(input) + abs(diagonal))
        return wrap(*coalesce(input.indices() + shift, input.values(), (size, size)))
    values, pattern = matrix_parts(input, "diagonal")
    return formats.values_at(values, pattern, diagonal_indices(pattern, diagonal))


@implements_unary(*functions_named("diagonal"))
def diagonal(input: Sparse, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    dims = wrap_dims("diagonal", (dim1, dim2), len(input._pattern.shape))
    if input._pattern.is_matrix:
        return mark_read_only(diag(input, offset if dims[0] == 0 else -offset))
    values, pattern = all_sparse(input.values(), input._pattern)
    indices, others = pattern.coordinates().long(), [d for d in range(input.dim()) if d not in dims]
    (rows, columns), (height, width) = indices[dims], (pattern.shape[dim] for dim in dims)
    length = max(0, min(height + min(offset, 0), width - max(offset, 0)))
    is_on_it = columns - rows == offset
    indices = torch.cat([indices[others], torch.minimum(rows, columns)[None]])[:, is_on_it]
    result = wrap(*coalesce(indices, values[is_on_it], [*map(input.size, others), length]))
    return mark_read_only(result if others else result.to_dense())


@implements_unary(*functions_named("trace"))
def trace(input: Sparse) -> Tensor:
    values, pattern = matrix_parts(input, "trace")
    is_diagonal = torch.eq(*pattern.coordinates())
    return cast_like(torch.trace, lambda column: column[is_diagonal].sum(), values[:, None])


def _triangle(name: str, keeps: Any) -> None:
    @implements_unary(*functions_named(name))
    def triangle(input: Sparse, diagonal: int = 0) -> Sparse:
        values, pattern = all_sparse(input.values(), input._pattern)
        if pattern.sparse_dim < 2:
            raise RuntimeError(
                f"`{name}` takes a matrix or a batch of them, not {describe(input)}."
            )
        result, entries = by_diagonal(pattern, keeps, operator.index(diagonal))
        return wrap(values.index_select(0, entries), result)


_triangle("triu", torch.ge)
_triangle("tril", torch.le)


@implements_unary(*functions_named("flip"))
def flip(input: Sparse, *order: Any, dims: Any = None) -> Sparse:
    values, pattern = all_sparse(input.values(), input._pattern)
    indices = exported(pattern.coordinates())
    for dim in wrap_dims("flip", listed(order) if dims is None else dims, len(indices)):
        indices[dim] = pattern.shape[dim] - 1 - indices[dim]
    return wrap(*coalesce(indices, values, pattern.shape))


@implements_unary(*functions_named("roll"))
def roll(input: Sparse, shifts: Any, dims: Any = ()) -> Tensor:
    shifts, dims = listed([shifts]), listed([dims])
    if not dims:
        return input.reshape(math.prod(input.shape)).roll(shifts, 0).reshape(input.shape).clone()
    if len(shifts) != len(dims):
        raise RuntimeError(f"`roll` needs a dimension for each of {shifts}, but got {dims}.")
    values, pattern = all_sparse(input.values(), input._pattern)
    indices = exported(pattern.coordinates())
    for shift, dim in zip(shifts, dims, strict=True):
        size = max(1, input.size(dim))
        indices[dim] = (indices[dim] - -operator.index(shift) % size) % size
    return wrap(*coalesce(indices, values, pattern.shape))


@implements_unary(F.pad)
def pad(input: Sparse, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Sparse:
    if mode != "constant" or value:
        raise unsupported("pad", "pads a sparse tensor with zeros only")
    values, pattern = all_sparse(input.values(), input._pattern)
    margins = [*map(operator.index, pad), *[0] * (2 * input.dim() - len(pad))][::-1]
    before, after = margins[1::2], margins[::2]
    shape = [checked_size(sum(sizes)) for sizes in zip(before, pattern.shape, after, strict=False)]
    if len(pad) % 2 or len(before) != input.dim() or min(shape) < 0:
        raise RuntimeError(f"`pad` needs pairs of margins that fit {describe(input)}, not {pad}.")
    shift, end = torch.tensor([before, shape], device=pattern.device)[..., None]
    indices = pattern.coordinates() + shift
    is_inside = ((indices >= 0) & (indices < end)).all(0)  # Negative margins cut.
    return wrap(*coalesce(indices[:, is_inside], values[is_inside], shape, may_share=True))


@implements(Tensor.sparse_mask)
def sparse_mask(input: Tensor, mask: Tensor) -> Sparse:
    input, mask = colocate(input, mask)
    if not isinstance(mask, Sparse) or shape_of(input) != shape_of(mask):
        raise RuntimeError(
            f"`sparse_mask` needs a sparse mask in the shape of {describe(input)}, but got "
            f"{describe(mask)}."
        )
    pattern = mask._pattern
    if not isinstance(input, Sparse):
        return wrap(sample(input, pattern).clone(), pattern)
    if input._pattern.sparse_dim != pattern.sparse_dim:
        raise unsupported("sparse_mask", "needs the same sparse dimensions on both sides")
    return wrap(formats.values_at(input.values(), input._pattern, pattern.coordinates()), pattern)
