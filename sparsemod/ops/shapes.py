"""Transposes, and the other ways to give the same entries other dimensions."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemod.errors import unsupported
from sparsemod.pattern.traced import traceable_transpose
from sparsemod.pattern.vectors import with_vectors
from sparsemod.tensor import Sparse, dimensions, formats
from sparsemod.tensor.broadcasting import require_room
from sparsemod.tensor.handlers import getter, implements, implements_unary, spellings
from sparsemod.tensor.operands import listed, matrix_parts, shape_of, wrap_dim, wrap_dims
from sparsemod.tensor.read_only import as_alias_of, mark_read_only
from sparsemod.tensor.sparse import describe, note_custom_function, wrap
from sparsemod.tensor.tripwire import disarmed


def _permuted(input: Sparse, dims: list[int]) -> Tensor:
    if dims == list(range(len(dims))):
        return input
    if input._pattern.is_matrix:
        return transposed(input)
    return mark_read_only(wrap(*dimensions.permuted(input.values(), input._pattern, dims)))


@implements_unary(*spellings("t"), getter("T"))
def transposed(input: Sparse) -> Tensor:
    if len(input._pattern.shape) == 1:
        return input
    if len(input._pattern.shape) == 2 and not input._pattern.is_matrix:
        return _permuted(input, [1, 0])
    values, pattern = matrix_parts(input, "t")
    transpose, order = traceable_transpose(pattern)
    return mark_read_only(
        wrap(values if values.is_meta else values.index_select(0, order), transpose)
    )


@implements_unary(*spellings("transpose", "swapdims"))
def transpose(input: Sparse, dim0: int, dim1: int) -> Tensor:
    dims = list(range(len(input._pattern.shape)))
    dim0, dim1 = wrap_dim(dim0, len(dims)), wrap_dim(dim1, len(dims))
    dims[dim0], dims[dim1] = dim1, dim0
    return _permuted(input, dims)


@implements_unary(*spellings("swapaxes"))
def swapaxes(input: Sparse, axis0: int, axis1: int) -> Tensor:
    return transpose(input, axis0, axis1)


@implements_unary(getter("mT"))
def matrices_transposed(input: Sparse) -> Tensor:
    return transpose(input, -2, -1)


@implements_unary(*spellings("adjoint"), getter("mH"))
def adjoint(input: Sparse) -> Tensor:
    return transpose(wrap(input.values().conj(), input._pattern), -2, -1)


@implements_unary(getter("H"))
def hermitian(input: Sparse) -> Tensor:
    matrix_parts(input, "H")
    return adjoint(input)


@implements_unary(*spellings("permute"))
def permute(input: Sparse, *order: Any, dims: Any = None) -> Tensor:
    dims, ndim = listed(order if dims is None else [dims]), len(input._pattern.shape)
    if len(dims) != ndim:
        raise RuntimeError(f"`permute` needs each dimension of {describe(input)}, but got {dims}.")
    return _permuted(input, wrap_dims("permute", dims, ndim))


@implements_unary(*spellings("movedim", "moveaxis"))
def movedim(input: Sparse, source: Any, destination: Any) -> Tensor:
    ndim = len(input._pattern.shape)
    sources, targets = (wrap_dims("movedim", each, ndim) for each in (source, destination))
    if len(sources) != len(targets):
        raise RuntimeError(f"`movedim` needs a place for each of {source}, but got {destination}.")
    dims = [dim for dim in range(ndim) if dim not in sources]
    for target, dim in sorted(zip(targets, sources, strict=True)):
        dims.insert(target, dim)
    return _permuted(input, dims)


def _reshaped(input: Sparse, shape: Sequence[int]) -> Tensor:
    values, pattern = input.values(), input._pattern
    if tuple(shape) == pattern.shape:
        return input
    if not shape:
        return mark_read_only(formats.to_dense(values, pattern).reshape(()))
    return mark_read_only(wrap(*dimensions.reshaped(values, pattern, shape)))


def _inferred(name: str, sizes: Sequence[Any], old: Sequence[int]) -> list[int]:
    """`sizes` without -1, which must have as many positions as `old`."""
    wanted, positions = [operator.index(size) for size in sizes], math.prod(old)
    known = math.prod([size for size in wanted if size != -1])
    shape = [positions // known if size == -1 and known else size for size in wanted]
    if wanted.count(-1) > 1 or min(shape, default=0) < 0 or math.prod(shape) != positions:
        raise RuntimeError(
            f"`{name}` cannot turn the sizes {tuple(old)} of a sparse tensor into {tuple(wanted)}: "
            "the number of positions must stay. For the stored values alone, use `W.values()`."
        )
    return shape


def _reshaping(name: str) -> None:
    @implements_unary(*spellings(name))
    def reshape(input: Sparse, *sizes: Any, **named_sizes: Any) -> Tensor:
        wanted = listed([*sizes, *named_sizes.values()])
        if any(isinstance(size, torch.dtype) for size in wanted):
            raise unsupported(name, "does not read a sparse tensor as another dtype")
        return _reshaped(input, _inferred(name, wanted, input._pattern.shape))


_reshaping("view")
_reshaping("reshape")


@implements(Tensor.reshape_as)
def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    return input.reshape(shape_of(other))


@implements(Tensor.view_as)
def view_as(input: Tensor, other: Tensor) -> Tensor:
    if input is not other:
        return input.view(shape_of(other))
    if not torch._C._is_fwd_grad_enabled():  # A custom function has returned its input.
        note_custom_function(input)  # type: ignore[arg-type]
    # PyTorch finds a leaf's gradient accumulator one node behind this result, so going through
    # `values()` would be a node too many.
    with disarmed():
        return as_alias_of(input, wrap(input, input._pattern))  # type: ignore[arg-type, attr-defined]


@implements_unary(*spellings("view_as_real"))
def view_as_real(input: Sparse) -> Tensor:
    pairs = torch.view_as_real(input.values())
    return as_alias_of(input, wrap(pairs, with_vectors(input._pattern, pairs.shape[1:])))


@implements_unary(*spellings("view_as_complex"))
def view_as_complex(input: Sparse) -> Tensor:
    if input._pattern.sparse_dim == len(input._pattern.shape):
        raise unsupported("view_as_complex", "needs both parts of a number in one entry")
    numbers = torch.view_as_complex(input.values())
    return as_alias_of(input, wrap(numbers, with_vectors(input._pattern, numbers.shape[1:])))


@implements_unary(*spellings("ravel"))
def ravel(input: Sparse) -> Tensor:
    return flatten(input)


@implements_unary(*spellings("flatten"))
def flatten(input: Sparse, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = input._pattern.shape
    start, stop = wrap_dim(start_dim, len(shape)), wrap_dim(end_dim, len(shape)) + 1
    if start >= stop:
        raise RuntimeError(f"`flatten` cannot start at {start_dim} and end before, at {end_dim}.")
    return _reshaped(input, [*shape[:start], math.prod(shape[start:stop]), *shape[stop:]])


@implements_unary(*spellings("as_strided"))
def as_strided(
    input: Sparse, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """As if the whole tensor lay in memory, row after row."""
    if len(size) != len(stride) or min([*size, *stride, storage_offset or 0]) < 0:
        raise RuntimeError(
            f"`as_strided` needs a stride for each size, and nothing negative, but got the sizes "
            f"{tuple(size)}, the strides {tuple(stride)} and the offset {storage_offset}."
        )
    require_room("as_strided", math.prod(size), input._pattern)
    places = torch.tensor(storage_offset or 0, device=input._pattern.device)
    for count, step in zip(size, stride, strict=True):
        places = places[..., None] + step * torch.arange(count, device=places.device)
    return mark_read_only(flatten(input)[places.reshape(-1)].to_dense().reshape(size))


@implements_unary(*spellings("unflatten"))
def unflatten(input: Sparse, dim: int, sizes: Sequence[int]) -> Tensor:
    shape = list(input._pattern.shape)
    dim = wrap_dim(dim, len(shape))
    shape[dim : dim + 1] = _inferred("unflatten", sizes, [shape[dim]])
    return _reshaped(input, shape)


@implements_unary(*spellings("unsqueeze"))
def unsqueeze(input: Sparse, dim: int) -> Tensor:
    shape = list(input._pattern.shape)
    shape.insert(wrap_dim(dim, len(shape) + 1), 1)
    return _reshaped(input, shape)


@implements_unary(*spellings("squeeze"))
def squeeze(input: Sparse, dim: Any = None, *more: int) -> Tensor:
    shape = input._pattern.shape
    dims = wrap_dims(
        "squeeze", range(len(shape)) if dim is None else listed([dim, *more]), len(shape)
    )
    return _reshaped(input, [size for at, size in enumerate(shape) if size != 1 or at not in dims])


def _at_least(name: str, *paddings: tuple[int, int]) -> None:
    """`paddings` has the new dimensions before and after those of a vector, a matrix and so on."""

    def padded(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Sparse):
            return getattr(torch, name)(tensor)  # type: ignore[no-any-return]
        shape = tensor._pattern.shape
        before, after = paddings[len(shape) - 1] if len(shape) <= len(paddings) else (0, 0)
        return _reshaped(tensor, [*[1] * before, *shape, *[1] * after])

    @implements(*spellings(name))
    def at_least(*tensors: Any) -> Any:
        results = tuple(map(padded, listed(tensors)))
        return results[0] if isinstance(tensors[0], Tensor) and len(tensors) == 1 else results


_at_least("atleast_1d")
_at_least("atleast_2d", (1, 0))
_at_least("atleast_3d", (1, 1), (0, 1))
