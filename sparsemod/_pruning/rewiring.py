"""`set_pattern_`, and what `prune_` and `rewire_` share with it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsemod._errors import unsupported
from sparsemod._ops.read_only import check_writable
from sparsemod._pattern import Pattern
from sparsemod._pattern.caches import lasting
from sparsemod._pattern.derived import coalesce
from sparsemod._precision import widened
from sparsemod._state.change import Assignments, adopt, check_can_adopt
from sparsemod._state.optimizer_state import (
    check_can_follow,
    check_state,
    following_to_pattern,
    group_of,
    stateful,
)
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import check_indices_for, describe, stored_gradient
from sparsemod.distributed._ddp import Replica, replicas_of
from sparsemod.distributed._ranks import broadcast_pattern, jointly, rendezvous, with_notes

T = TypeVar("T")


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
    replicas = replicas_of(W)
    with lasting():
        if replicas:
            pattern, fill = _agreed(W, indices, fill, optimizer, replicas[0])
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
    W: Sparse, indices: Tensor, fill: complex, optimizer: Optimizer | None, replica: Replica
) -> tuple[Pattern, complex]:
    """Rank 0's pattern and fill. If one rank fails, all do, and none is left waiting."""
    old, group, is_first = W._pattern, replica.group, replica.group.rank() == 0
    occasion = f"`set_pattern_` was called on a tensor of shape {tuple(old.shape)}"
    exchange = functools.partial(rendezvous, occasion=occasion, group=group, device=W.device)
    if replica.is_joining:  # Refuse another nnz without waiting for ranks that have left.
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


def shrink_to(W: Sparse, new: Sparse, optimizer: Optimizer | None) -> None:
    """Give `W` the values and the pattern of `new`, which has some of its entries, or all."""
    _rewire(W, new._pattern, 0.0, stateful(optimizer), keeps_gradient=True, values=new.values())


def _rewire(
    W: Sparse,
    pattern: Pattern,
    fill: complex,
    optimizer: Optimizer | None,
    keeps_gradient: bool,
    values: Tensor | None = None,
) -> None:
    old, gradient = W._pattern, stored_gradient(W) if keeps_gradient else None
    if old.matches(pattern):
        W.grad = W.grad if keeps_gradient else None
        return
    sources = old.find(pattern.coordinates())

    def carried(tensor: Tensor, start: complex) -> Tensor:
        padded = torch.cat([tensor, tensor.new_full((1, *tensor.shape[1:]), start)])
        return padded[sources.to(tensor.device)]  # An absent entry's -1 selects the padding.

    rewirings, gradient = W._rewirings + 1, None if gradient is None else carried(gradient, 0)
    follow: Assignments = tuple
    if optimizer is not None and group_of(optimizer, W):  # ZeRO keeps state on one rank only.
        follow = following_to_pattern(optimizer, W, pattern, carried)

    def assign() -> None:
        W._rewirings, W.grad = rewirings, gradient
        follow()

    adopt(W, carried(W.values(), fill) if values is None else values, pattern, also=assign)


def check_call(name: str, model: object, share_name: str, share: Any, optimizer: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"`{name}` takes an nn.Module, but got {describe(model)}. For one tensor, use "
            "`set_pattern_`."
        )
    if not isinstance(share, Real) or not 0 <= float(share) <= 1:
        raise ValueError(f"`{share_name}` must be a number from 0 to 1, but got {share!r}.")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"`optimizer` must be one optimizer, but got {describe(optimizer)}.")


def trainer_of(W: Tensor, optimizer: Optimizer | None) -> Optimizer | None:
    """`optimizer`, if it trains `W`."""
    return optimizer if optimizer is not None and group_of(optimizer, W) else None


def check_weight(name: str, W: Sparse, optimizer: Optimizer | None) -> None:
    refuse_sharded(name, W)
    check_arguments(W, 0, trainer_of(W, optimizer))


def positions(W: Sparse) -> int:
    return math.prod(W.shape[: W.sparse_dim()])


def surplus(weight: Tensor, sparsity: float) -> int:
    """How many more entries `weight` stores than it may at this `sparsity`."""
    if not isinstance(weight, Sparse):
        return round(sparsity * weight.numel())
    return max(0, weight._pattern.nnz - positions(weight) + round(sparsity * positions(weight)))


def magnitudes(values: Tensor) -> Tensor:
    """One for each entry, also if entries are vectors."""
    sizes = widened(values.detach()).abs()
    return sizes if sizes.dim() == 1 else sizes.double().flatten(1).norm(dim=1)


def without_smallest(sizes: Tensor, count: int) -> Tensor:
    """A mask for the vector `sizes`. Ties fall as in ``prune.l1_unstructured``."""
    smallest = sizes.topk(count, largest=False, sorted=False).indices
    return torch.ones_like(sizes, dtype=torch.bool).index_fill_(0, smallest, False)


def on_all_ranks(
    name: str, work: Callable[[], T], replicas: Iterable[Replica], device: torch.device
) -> T:
    """``work()``. Under DDP, it fails on all ranks or on none."""
    groups = dict.fromkeys(replica.group for replica in replicas)
    occasion = f"`{name}` was called"
    exchanges = (
        functools.partial(rendezvous, occasion=occasion, group=g, device=device) for g in groups
    )
    return jointly(f"`{name}`", work, *exchanges)
