"""The same entries in other dimensions: transposed, reshaped, repeated or joined."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemod._errors import unsupported
from sparsemod._ops import broadcasting
from sparsemod._ops.broadcasting import (
    alike,
    expanded,
    require_dense_room,
    require_room,
    sparse_through,
    tiled,
    with_dims,
)
from sparsemod._ops.operands import (
    broadcasts_to,
    colocate,
    densified,
    listed,
    matrix_parts,
    shape_of,
    stored_whole,
    wrap_dim,
    wrap_dims,
)
from sparsemod._ops.read_only import as_alias_of, mark_read_only
from sparsemod._pattern import formats
from sparsemod._pattern.axes import checked_size, with_vectors
from sparsemod._pattern.derived import coalesce, traceable_transpose
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import functions_named, getter, implements, implements_unary
from sparsemod._tensor.sparse import describe, is_plain, note_in_graph, wrap, wrap_result
from sparsemod._tensor.tripwire import disarmed


def _permuted(input: Sparse, dims: list[int]) -> Tensor:
    if dims == list(range(len(dims))):
        return input
    if input._pattern.is_matrix:
        return transposed(input)
    return mark_read_only(wrap(*broadcasting.permuted(input.values(), input._pattern, dims)))


@implements_unary(*functions_named("t"))
def t(input: Sparse) -> Tensor:
    """As in torch_sparse, a vector in each entry stays with it."""
    if input._pattern.sparse_dim == 2 < len(input._pattern.shape):
        return transpose(input, 0, 1)
    return transposed(input)


@implements_unary(getter("T"))
def transposed(input: Sparse) -> Tensor:
    if len(input._pattern.shape) == 1:
        return input
    if len(input._pattern.shape) == 2 and not input._pattern.is_matrix:
        return _permuted(input, [1, 0])
    values, pattern = matrix_parts(input, "t")
    transpose, order = traceable_transpose(pattern)
    return mark_read_only(
        wrap_result(values if values.is_meta else values.index_select(0, order), transpose)
    )


@implements_unary(*functions_named("transpose", "swapdims"))
def transpose(input: Sparse, dim0: int, dim1: int) -> Tensor:
    dims = list(range(len(input._pattern.shape)))
    dim0, dim1 = wrap_dim(dim0, len(dims)), wrap_dim(dim1, len(dims))
    dims[dim0], dims[dim1] = dim1, dim0
    return _permuted(input, dims)


@implements_unary(*functions_named("swapaxes"))
def swapaxes(input: Sparse, axis0: int, axis1: int) -> Tensor:
    return transpose(input, axis0, axis1)


@implements_unary(getter("mT"))
def matrices_transposed(input: Sparse) -> Tensor:
    return transpose(input, -2, -1)


@implements_unary(*functions_named("adjoint"), getter("mH"))
def adjoint(input: Sparse) -> Tensor:
    return transpose(wrap(input.values().conj(), input._pattern), -2, -1)


@implements_unary(getter("H"))
def hermitian(input: Sparse) -> Tensor:
    matrix_parts(input, "H")
    return adjoint(input)


@implements_unary(*functions_named("permute"))
def permute(input: Sparse, *order: Any, dims: Any = None) -> Tensor:
    dims, ndim = listed(order if dims is None else [dims]), len(input._pattern.shape)
    if len(dims) != ndim:
        raise RuntimeError(f"`permute` needs each dimension of {describe(input)}, but got {dims}.")
    return _permuted(input, wrap_dims("permute", dims, ndim))


@implements_unary(*functions_named("movedim", "moveaxis"))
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
    return mark_read_only(wrap(*broadcasting.reshaped(values, pattern, shape)))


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
    @implements_unary(*functions_named(name))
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
        note_in_graph(input)  # type: ignore[arg-type]
    # PyTorch finds a leaf's gradient accumulator one node behind this result, so going through
    # `values()` would be a node too many.
    with disarmed():
        return as_alias_of(input, wrap(input, input._pattern))  # type: ignore[arg-type, attr-defined]


@implements_unary(*functions_named("view_as_real"))
def view_as_real(input: Sparse) -> Tensor:
    pairs = torch.view_as_real(input.values())
    return as_alias_of(input, wrap(pairs, with_vectors(input._pattern, pairs.shape[1:])))


@implements_unary(*functions_named("view_as_complex"))
def view_as_complex(input: Sparse) -> Tensor:
    if input._pattern.sparse_dim == len(input._pattern.shape):
        raise unsupported("view_as_complex", "needs both parts of a number in one entry")
    numbers = torch.view_as_complex(input.values())
    return as_alias_of(input, wrap(numbers, with_vectors(input._pattern, numbers.shape[1:])))


@implements_unary(*functions_named("ravel"))
def ravel(input: Sparse) -> Tensor:
    return flatten(input)


@implements_unary(*functions_named("flatten"))
def flatten(input: Sparse, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = input._pattern.shape
    start, stop = wrap_dim(start_dim, len(shape)), wrap_dim(end_dim, len(shape)) + 1
    if start >= stop:
        raise RuntimeError(f"`flatten` cannot start at {start_dim} and end before, at {end_dim}.")
    return _reshaped(input, [*shape[:start], math.prod(shape[start:stop]), *shape[stop:]])


@implements_unary(*functions_named("as_strided"))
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


@implements_unary(*functions_named("unflatten"))
def unflatten(input: Sparse, dim: int, sizes: Sequence[int]) -> Tensor:
    shape = list(input._pattern.shape)
    dim = wrap_dim(dim, len(shape))
    shape[dim : dim + 1] = _inferred("unflatten", sizes, [shape[dim]])
    return _reshaped(input, shape)


@implements_unary(*functions_named("unsqueeze"))
def unsqueeze(input: Sparse, dim: int) -> Tensor:
    shape = list(input._pattern.shape)
    shape.insert(wrap_dim(dim, len(shape) + 1), 1)
    return _reshaped(input, shape)


@implements_unary(*functions_named("squeeze"))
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

    @implements(*functions_named(name))
    def at_least(*tensors: Any) -> Any:
        results = tuple(map(padded, listed(tensors)))
        return results[0] if isinstance(tensors[0], Tensor) and len(tensors) == 1 else results


_at_least("atleast_1d")
_at_least("atleast_2d", (1, 0))
_at_least("atleast_3d", (1, 1), (0, 1))


def _joined(name: str, tensors: Sequence[Tensor], dim: int, new_dim: bool) -> Tensor:
    if any(map(is_plain, tensors)):
        tensors = colocate(*tensors)
        require_dense_room(name, max(each.numel() for each in tensors), tensors)
        return getattr(torch, name)([*map(densified, tensors)], dim)  # type: ignore[no-any-return]
    parts = alike(colocate(*tensors))
    dim = wrap_dim(dim, len(parts[0]._pattern.shape) + new_dim)
    parts = [wrap(*sparse_through(part.values(), part._pattern, dim - new_dim)) for part in parts]
    blocks, others, length = [], None, 0
    for part in parts:
        indices, shape = part.indices(), list(part._pattern.shape)
        if new_dim:
            indices = torch.cat([indices[:dim], torch.zeros_like(indices[:1]), indices[dim:]])
            shape.insert(dim, 1)
        before, after = shape[:dim], shape[dim + 1 :]
        others = others or (before, after, len(indices))
        if (before, after, len(indices)) != others:
            raise RuntimeError(
                f"`{name}` along dimension {dim} needs the other sizes to be equal, but got "
                f"{describe(parts[0])} and {describe(part)}."
            )
        indices[dim] += length
        length = checked_size(length + shape[dim])
        blocks.append(indices)
    values = torch.cat([part.values() for part in parts])
    return wrap(*coalesce(torch.cat(blocks, dim=1), values, (*before, length, *after)))


@implements(*functions_named("cat", "concat", "concatenate"))
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _joined("cat", tensors, dim, new_dim=False)


@implements(*functions_named("stack"))
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _joined("stack", tensors, dim, new_dim=True)


@implements(torch.hstack)
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(tensors, int(tensors[0].dim() > 1))


@implements(torch.vstack, torch.row_stack)
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(torch.atleast_2d(tensors))


@implements(torch.dstack)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(torch.atleast_3d(tensors), 2)


@implements(torch.column_stack)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([each.unsqueeze(1) if each.dim() == 1 else each for each in tensors], 1)


@implements(torch.block_diag)
def block_diag(*tensors: Tensor) -> Sparse:
    indices, values, shape = [], [], [0, 0]
    for tensor in colocate(*tensors):
        if tensor.dim() > 2:
            raise RuntimeError(f"`block_diag` takes matrices or vectors, not {describe(tensor)}.")
        sparse = tensor if isinstance(tensor, Sparse) else stored_whole(torch.atleast_2d(tensor))
        block, pattern = with_dims(sparse, 2)
        indices.append(pattern.coordinates() + torch.tensor(shape, device=pattern.device)[:, None])
        values.append(block)
        shape = [checked_size(a + b) for a, b in zip(shape, pattern.shape, strict=True)]
    return wrap(*coalesce(torch.cat(indices, dim=1), torch.cat(values), shape, may_share=True))


def _sizes(arguments: tuple[Any, ...], named: dict[str, Any]) -> list[int]:
    return [operator.index(size) for size in listed([*arguments, *named.values()])]


@implements_unary(Tensor.repeat)
def repeat(input: Sparse, *repeats: Any, **named: Any) -> Sparse:
    counts = _sizes(repeats, named)
    if len(counts) < input.dim() or min(counts) < 0:
        raise RuntimeError(
            f"`repeat` needs a count of 0 or more for each dimension of {describe(input)}, but "
            f"got {counts}."
        )
    return tiled("repeat", input, counts)


@implements_unary(*functions_named("tile"))
def tile(input: Sparse, *dims: Any, **named: Any) -> Sparse:
    counts = _sizes(dims, named)
    return repeat(input, [1] * (input.dim() - len(counts)) + counts)


@implements_unary(*functions_named("expand", "broadcast_to"))
def expand(input: Sparse, *size: Any, **named: Any) -> Tensor:
    shape, old = _sizes(size, named), input._pattern.shape
    for dim in range(-min(len(shape), len(old)), 0):
        shape[dim] = old[dim] if shape[dim] == -1 else shape[dim]
    if not broadcasts_to(old, shape) or min(shape) < 0:
        raise RuntimeError(f"`expand` cannot broadcast {describe(input)} to {tuple(shape)}.")
    result = expanded("expand", input, shape)
    return input if result is input else mark_read_only(result)
