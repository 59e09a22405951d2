"""Choosing by a condition, which may be sparse itself."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparsemod.tensor import Sparse
from sparsemod.tensor.broadcasting import broadcast_shape, expanded, on_dense, on_entries
from sparsemod.tensor.handlers import implements, implements_unary, spellings
from sparsemod.tensor.operands import colocate, is_scalar, may_have_derivative
from sparsemod.tensor.sparse import describe


def _is_mostly_zero(operand: Any) -> bool:
    if isinstance(operand, Sparse):
        return True
    is_trained = isinstance(operand, Tensor) and may_have_derivative(operand)
    return is_scalar(operand) and not is_trained and bool(operand == 0)


def _chosen(name: str, func: Any, condition: Tensor, chosen: Any, other: Any) -> Tensor:
    """Sparse if the result is zero wherever no operand has an entry, and else dense."""
    condition, chosen, other = colocate(condition, chosen, other)
    is_rarely_chosen = isinstance(condition, Sparse)
    is_sparse = _is_mostly_zero(other) and (is_rarely_chosen or _is_mostly_zero(chosen))
    return (on_entries if is_sparse else on_dense)(name, func, condition, chosen, other)


@implements(torch.where)
def where(condition: Tensor, input: Any = None, other: Any = None, **named: Any) -> Any:
    input = named.pop("self", input)  # PyTorch's name for it, if it is a number.
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return _chosen("where", torch.where, condition, input, other)


@implements(Tensor.where)
def where_method(input: Tensor, condition: Tensor, other: Any) -> Tensor:
    return _chosen("where", torch.where, condition, input, other)


@implements(*spellings("masked_fill"))
def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    if not is_scalar(value):
        raise RuntimeError(f"`masked_fill` takes one value, not {describe(value)}. Use `where`.")
    return _chosen("masked_fill", lambda m, v, x: x.masked_fill(m, v), mask, value, input)


@implements(*spellings("masked_select"))
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"`masked_select` needs a mask of torch.bool, not {mask.dtype}.")
    shape = broadcast_shape("masked_select", input, mask)
    input, mask = (
        expanded("masked_select", each, shape) if isinstance(each, Sparse) else each.expand(shape)
        for each in colocate(input, mask)
    )
    return input[mask.nonzero(as_tuple=True)]


@implements_unary(*spellings("nonzero", "argwhere"))
def nonzero(input: Sparse, *, as_tuple: bool = False) -> Any:
    found = input.values().nonzero()
    indices = input._pattern.coordinates().t().index_select(0, found[:, 0])
    indices = torch.cat([indices.long(), found[:, 1:]], dim=1)
    return indices.unbind(1) if as_tuple else indices
