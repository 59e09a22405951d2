"""Add, subtract, multiply and divide, out of place."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsemod._errors import fills_zeros
from sparsemod._ops.broadcasting import on_dense, on_entries, pairwise_product
from sparsemod._ops.operands import broadcasts_to, colocate, is_scalar, on_union, sample
from sparsemod._pattern import Pattern
from sparsemod._pattern.core import compact
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import functions_named, implements
from sparsemod._tensor.sparse import wrap

Operation = Callable[..., Tensor]


def _sparse_first(left: Any, right: Any) -> tuple[Sparse, Any]:
    return (left, right) if isinstance(left, Sparse) else (right, left)


def _on_values(operation: Operation, left: Any, right: Any, **options: Any) -> Sparse:
    pattern = _sparse_first(left, right)[0]._pattern
    operands = [side.values() if isinstance(side, Sparse) else side for side in (left, right)]
    return wrap(operation(*operands, **options), pattern)


def _have_one_layout(left: Pattern, right: Pattern) -> bool:
    return left.shape == right.shape and left.sparse_dim == right.sparse_dim


def _add_or_subtract(name: str, operation: Operation, left: Any, right: Any, **options: Any) -> Any:
    left, right = colocate(left, right)
    sparse, other = _sparse_first(left, right)
    pattern = sparse._pattern
    if isinstance(other, Sparse):
        if not _have_one_layout(pattern, other._pattern):
            return on_entries(name, partial(operation, **options), left, right)
        return _on_values(operation, *on_union(left, right), **options)
    if is_scalar(other):
        if (isinstance(other, Tensor) and other.requires_grad) or other != 0:
            raise fills_zeros(name, "nonzeros with a scalar", f"{{}}.{name}(...)")
        return _on_values(operation, left, right, **options)
    return on_dense(name, partial(operation, **options), left, right)


def _on_intersection(left: Sparse, right: Sparse) -> tuple[Sparse, Sparse]:
    if left._pattern.matches(right._pattern):
        return left, right
    indices = left._pattern.coordinates()
    positions = right._pattern.find(indices)
    shared = positions >= 0
    pattern = compact(indices[:, shared], left._pattern.shape)
    return wrap(left.values()[shared], pattern), wrap(right.values()[positions[shared]], pattern)


def _scale(name: str, operation: Operation, left: Any, right: Any, **options: Any) -> Sparse:
    """Multiply or divide, where one operand is not sparse."""
    sparse, other = _sparse_first(left, right)
    if not is_scalar(other):
        if not broadcasts_to(other.shape, sparse._pattern.shape):
            return on_entries(name, partial(operation, **options), left, right)
        other = sample(other, sparse._pattern)
    return _on_values(
        operation, *((sparse, other) if sparse is left else (other, sparse)), **options
    )


@implements(*functions_named("add"), Tensor.__add__, Tensor.__radd__)
def add(input: Any, other: Any, *rest: Any, **options: Any) -> Tensor:
    if rest:  # The deprecated order: input, alpha, other.
        return add(input, *rest, alpha=other)
    return _add_or_subtract("add", torch.add, input, other, **options)  # type: ignore[no-any-return]


@implements(*functions_named("sub", "subtract"), Tensor.__sub__)
def subtract(input: Any, other: Any, *rest: Any, **options: Any) -> Tensor:
    if rest:  # The deprecated order: input, alpha, other.
        return subtract(input, *rest, alpha=other)
    return _add_or_subtract("sub", torch.sub, input, other, **options)  # type: ignore[no-any-return]


@implements(torch.rsub, Tensor.__rsub__)
def subtract_from(input: Any, other: Any, alpha: Any = 1) -> Tensor:
    return subtract(other, input, alpha=alpha)


@implements(*functions_named("mul", "multiply"), Tensor.__mul__, Tensor.__rmul__)
def multiply(input: Any, other: Any) -> Sparse:
    left, right = colocate(input, other)
    if not (isinstance(left, Sparse) and isinstance(right, Sparse)):
        return _scale("mul", torch.mul, left, right)
    if not _have_one_layout(left._pattern, right._pattern):
        return pairwise_product("mul", left, right)
    return _on_values(torch.mul, *_on_intersection(left, right))


@implements(*functions_named("div", "divide", "true_divide"), Tensor.__truediv__)
def divide(input: Any, other: Any, **options: Any) -> Sparse:
    left, right = colocate(input, other)
    if isinstance(right, Sparse):
        raise fills_zeros("div", "inf or NaN in a divisor", "x / {}")
    return _scale("div", torch.div, left, right, **options)


@implements(Tensor.__rtruediv__, Tensor.__rdiv__)
def divide_into(input: Any, other: Any) -> Sparse:
    return divide(other, input)
