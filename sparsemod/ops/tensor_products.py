"""Products of vectors, over chosen dimensions, and of every entry with every other."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsemod.errors import unsupported
from sparsemod.tensor import Sparse
from sparsemod.tensor.broadcasting import blocks, require_room, with_dims
from sparsemod.tensor.contraction import contract
from sparsemod.tensor.factors import cast_like
from sparsemod.tensor.handlers import implements, implements_unary, spellings
from sparsemod.tensor.operands import (
    colocate,
    is_scalar,
    may_have_derivative,
    stored_whole,
    wrap_dims,
)
from sparsemod.tensor.sparse import describe, wrap


def _require_vectors(name: str, left: Tensor, right: Tensor) -> None:
    if left.dim() != 1 or right.dim() != 1:
        raise unsupported(name, f"takes two vectors, not {describe(left)} and {describe(right)}")


@implements(*spellings("dot"))
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    _require_vectors("dot", input, tensor)
    return cast_like(torch.dot, torch.matmul, input, tensor)


@implements(*spellings("vdot"))
def vdot(input: Tensor, other: Tensor) -> Tensor:
    _require_vectors("vdot", input, other)
    return cast_like(torch.vdot, torch.matmul, input.conj(), other)


@implements(*spellings("inner"))
def inner(input: Tensor, other: Tensor) -> Tensor:
    if is_scalar(input) or is_scalar(other):
        return input * other
    return tensordot(input, other, ([-1], [-1]))


@implements(torch.tensordot)
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    a, b = colocate(a, b)
    if isinstance(dims, Tensor):
        dims = dims.item() if dims.numel() == 1 else dims.tolist()
    if isinstance(dims, int):
        if dims < 0:
            raise RuntimeError(f"`tensordot` cannot contract {dims} dimensions.")
        dims = range(-dims, 0), range(dims)
    ours, theirs = (
        wrap_dims("tensordot", *pair) for pair in zip(dims, (a.ndim, b.ndim), strict=True)
    )
    if [a.shape[dim] for dim in ours] != [b.shape[dim] for dim in theirs]:
        came = f"the dimensions {ours} of {describe(a)} and {theirs} of {describe(b)}"
        raise unsupported("tensordot", f"needs equal sizes in {came}")
    dense = partial(torch.tensordot, dims=(ours, theirs))
    return cast_like(dense, partial(_tensordot, ours, theirs), a, b)


def _tensordot(ours: list[int], theirs: list[int], a: Tensor, b: Tensor) -> Tensor:
    if not ours:
        return kron(a.reshape(*a.shape, *[1] * b.ndim), b) if b.ndim else a * b
    left = list(range(a.ndim))
    right = [ours[theirs.index(dim)] if dim in theirs else a.ndim + dim for dim in range(b.ndim)]
    labels = [label for label in left + right if label not in ours]
    return contract(torch.matmul, a, b, left, right, labels)


@implements(*spellings("outer", "ger"))
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    _require_vectors("outer", input, vec2)
    return kron(input.unsqueeze(1), vec2)


@implements(*spellings("kron"))
def kron(input: Tensor, other: Tensor) -> Tensor:
    if is_scalar(input) or is_scalar(other):
        return input * other
    ndim = max(input.dim(), other.dim())
    (values, grid), (others, block) = (
        with_dims(_as_factor(each), ndim) for each in colocate(input, other)
    )
    require_room("kron", grid.nnz * block.nnz, block)
    products = torch.outer(values, others).flatten()
    return wrap(*blocks(grid.coordinates(), grid.shape, products, block))


def _as_factor(tensor: Tensor) -> Sparse:
    """A dense one without its zeros, as in ``kron(eye, W)``, unless they need a derivative."""
    if isinstance(tensor, Sparse):
        return tensor
    return stored_whole(tensor) if may_have_derivative(tensor) else Sparse(tensor)


@implements_unary(*spellings("matrix_power"), torch.linalg.matrix_power)
def matrix_power(input: Sparse, n: int) -> Tensor:
    if input.dim() < 2 or input.shape[-1] != input.shape[-2]:
        raise RuntimeError(f"`matrix_power` takes square matrices, not {describe(input)}.")
    if n < 1:
        raise unsupported("matrix_power", f"takes a positive power of a sparse tensor, not {n}")
    if n == 1:
        return input.clone()
    half = matrix_power(input, n // 2)
    return half @ half @ input if n % 2 else half @ half
