"""What `prune_` and `rewire_` share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsemod.parameter.adoption import Holder
from sparsemod.parameter.meetings import jointly, meet
from sparsemod.parameter.optimizer_state import group_of
from sparsemod.precision import widened
from sparsemod.rewiring import check_arguments, refuse_sharded
from sparsemod.tensor import Sparse
from sparsemod.tensor.sparse import describe

T = TypeVar("T")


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


def magnitudes(values: Tensor) -> Tensor:
    """One for each entry, also if entries are vectors."""
    sizes = widened(values.detach()).abs()
    return sizes if sizes.dim() == 1 else sizes.double().flatten(1).norm(dim=1)


def without_smallest(sizes: Tensor, count: int) -> Tensor:
    """A mask for the vector `sizes`. Ties fall as in ``prune.l1_unstructured``."""
    smallest = sizes.topk(count, largest=False, sorted=False).indices
    return torch.ones_like(sizes, dtype=torch.bool).index_fill_(0, smallest, False)


def on_all_ranks(
    name: str, work: Callable[[], T], holders: Iterable[Holder], device: torch.device
) -> T:
    """``work()``. Under DDP, it fails on all ranks or on none."""
    groups = dict.fromkeys(holder.group for holder in holders)
    occasion = f"`{name}` was called"
    meetings = (functools.partial(meet, occasion=occasion, group=g, device=device) for g in groups)
    return jointly(f"`{name}`", work, *meetings)
