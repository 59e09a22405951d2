"""Giving a parameter another pattern while it trains."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparsemod.errors import unsupported
from sparsemod.parameter.adoption import Holder, Step, adopt, check_can_adopt, holders
from sparsemod.parameter.agreement import broadcast_pattern
from sparsemod.parameter.meetings import jointly, meet, with_notes
from sparsemod.parameter.optimizer_state import (
    check_can_follow,
    check_state,
    following_to_pattern,
    group_of,
    stateful,
)
from sparsemod.pattern import Pattern
from sparsemod.pattern.caches import lasting
from sparsemod.pattern.derived import coalesce
from sparsemod.tensor import Sparse
from sparsemod.tensor.read_only import check_writable
from sparsemod.tensor.sparse import check_indices_for, describe, stored_gradient


def set_pattern_(
    W: Sparse, indices: Tensor, *, fill: complex = 0.0, optimizer: Optimizer | None = None
) -> Sparse:
    """Give `W` another sparsity pattern, in place, and return it.

    Entries in both patterns keep their values and their optimizer state. ``W.grad`` is cleared.
    Under DDP every rank must call this, and gets the arguments of rank 0.

    Args:
        W: A sparse parameter or buffer.
        indices: The new positions, ``(sparse_dim, nnz)``, in any order. Repeats count once.
        fill: The value of new entries.
        optimizer: The optimizer whose state is to follow. New entries get zero moments.
    """
    if not isinstance(W, Sparse):
        raise TypeError(f"`set_pattern_` takes a SparseParameter, but got {describe(W)}.")
    refuse_sharded("set_pattern_", W)
    change_pattern(W, indices, fill, optimizer, keeps_gradient=False)
    return W


def change_pattern(
    W: Sparse, indices: Tensor, fill: complex, optimizer: Optimizer | None, *, keeps_gradient: bool
) -> None:
    wrappers = holders(W)
    with lasting():
        if wrappers:
            pattern, fill = _agreed(W, indices, fill, optimizer, wrappers[0])
        else:
            check_arguments(W, fill, optimizer)
            pattern = _new_pattern(W, indices)
        _rewire(W, pattern, fill, stateful(optimizer), keeps_gradient)


def refuse_sharded(name: str, W: Sparse) -> None:
    if W._pattern.is_sharded or W._pattern.is_gathered:
        raise unsupported(
            name,
            f"cannot change the pattern of {describe(W)}, which is sharded over ranks",
            "Change it before sharding, or in an unsharded copy whose state dict you then load: "
            "a sharded parameter takes any pattern from a checkpoint.",
        )


def check_arguments(W: Sparse, fill: complex, optimizer: Optimizer | None) -> None:
    check_writable("set_pattern_", W)
    if not isinstance(fill, (int, float, complex)):
        raise TypeError(f"`fill` must be a number, but got {describe(fill)}.")
    W.new_full((), fill)  # Raises if the dtype cannot hold it.
    if optimizer is None:
        return
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"`optimizer` must be one optimizer, but got {describe(optimizer)}.")
    if group_of(optimizer, W) is None:
        raise ValueError(
            f"This {type(optimizer).__name__} does not train {describe(W)}. Pass the optimizer "
            "that does, or none."
        )
    inner = stateful(optimizer)
    check_state(inner, W)
    check_can_follow(inner, W)


def _new_pattern(W: Sparse, indices: Tensor) -> Pattern:
    old = W._pattern
    check_indices_for(old, indices)
    indices = indices.to(old.coordinates().device, torch.int64)
    _, pattern = coalesce(indices, indices[0], old.shape)
    if old.matches(pattern):
        return old
    check_can_adopt(W, pattern)
    return pattern


def _agreed(
    W: Sparse, indices: Tensor, fill: complex, optimizer: Optimizer | None, holder: Holder
) -> tuple[Pattern, complex]:
    """Rank 0's pattern and fill. If one rank fails, all do, and none is left waiting."""
    old, group, is_first = W._pattern, holder.group, holder.group.rank() == 0
    occasion = f"`set_pattern_` was called on a tensor of shape {tuple(old.shape)}"
    exchange = functools.partial(meet, occasion=occasion, group=group, device=W.device)
    if holder.is_joining:  # Refuse another nnz without waiting for ranks that have left.
        _new_pattern(W, indices)

    def propose() -> tuple[Pattern, Any]:
        check_arguments(W, fill, optimizer)
        pattern = _new_pattern(W, indices) if is_first else old
        return pattern, [pattern.nnz, [fill.real, fill.imag] if isinstance(fill, complex) else fill]

    pattern, ((nnz, first_fill), *_) = with_notes("`set_pattern_`", propose, exchange)
    pattern = broadcast_pattern(pattern, nnz, group, W.device)
    jointly(
        "`set_pattern_`",
        lambda: None if old.matches(pattern) else check_can_adopt(W, pattern),
        exchange,
    )
    return pattern, complex(*first_fill) if isinstance(first_fill, list) else first_fill


def _rewire(
    W: Sparse, pattern: Pattern, fill: complex, optimizer: Optimizer | None, keeps_gradient: bool
) -> None:
    old, gradient = W._pattern, stored_gradient(W) if keeps_gradient else None
    if old.matches(pattern):
        W.grad = W.grad if keeps_gradient else None
        return
    sources = old.find(pattern.coordinates())

    def carried(tensor: Tensor, start: complex) -> Tensor:
        padded = torch.cat([tensor, tensor.new_full((1, *tensor.shape[1:]), start)])
        return padded[sources.to(tensor.device)]  # An absent entry's -1 selects the padding.

    steps = [Step(vars(W).update, _rewirings=W._rewirings + 1)]
    if optimizer is not None and group_of(optimizer, W):  # ZeRO keeps state on one rank only.
        steps += following_to_pattern(optimizer, W, pattern, carried)
    if gradient is not None:
        steps.append(Step(Tensor.grad.__set__, W, carried(gradient, 0)))  # type: ignore[union-attr]
    adopt(W, carried(W.values(), fill), pattern, also=steps)
