"""`prune_`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsemod._errors import PatternMismatchError, unsupported
from sparsemod._pattern.caches import lasting
from sparsemod._pruning import rewiring
from sparsemod._pruning.conversion import convertible, sparse_forms
from sparsemod._pruning.rewiring import change_pattern
from sparsemod._pruning.uses import (
    Use,
    find_uses,
    is_under_fsdp,
    refuse_step_in_backward,
    turn_into,
)
from sparsemod._state.optimizer_state import (
    check_can_follow,
    converting,
    following_to_sparse,
    stateful,
)
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import is_dtensor
from sparsemod.distributed._ddp import Replica, find_replicas, replicas_of

M = TypeVar("M", bound=nn.Module)


@converting()
def prune_(
    model: M,
    sparsity: float,
    *,
    filter: Callable[[str, Tensor], bool] | None = None,
    optimizer: Optimizer | None = None,
) -> M:
    """Keep each weight's largest entries, in place, and return `model`.

    A dense weight becomes sparse, and stays the object that optimizers and DDP hold. One that is
    all zeros, as LoRA's start, is left alone. Entries that survive keep their gradient. Under DDP
    every rank must call this, and gets the patterns of rank 0.

    Args:
        model: The model to prune.
        sparsity: The share of each whole weight that is absent afterwards, at the least. Rising
            values prune gradually.
        filter: Given the name and the tensor of a parameter with two or more dimensions, whether to
            prune it. By default: the sparse ones, and those of the layers that `sparsify` takes.
        optimizer: The optimizer whose state is to follow.
    """
    rewiring.check_call("prune_", model, "sparsity", sparsity, optimizer)
    uses = find_uses(model)
    weights = _chosen(model, uses, filter)
    sparse = [each for each in weights if isinstance(each, Sparse)]
    dense = [each for each in weights if not isinstance(each, Sparse) and each.any()]
    of_dense = find_replicas(model, weights)
    of_dense = {each: of_dense[each] for each in dense if each in of_dense}
    replicas = [*of_dense.values(), *(replica for W in sparse for replica in replicas_of(W))]

    def check() -> None:
        for W in sparse:
            rewiring.check_weight("prune_", W, optimizer)
        for weight in dense:
            _check_dense(uses[weight][0].key, weight, optimizer)

    _check_replicas(replicas)  # Ranks that have left a `Join` would not come to the rendezvous.
    rewiring.on_all_ranks("prune_", check, replicas, weights[0].device)
    with lasting():
        masks = {weight: _mask(weight, uses[weight][0], sparsity) for weight in dense}
        for weight, replica in of_dense.items():
            dist.broadcast(masks[weight].view(torch.uint8), group=replica.group, group_src=0)
        _convert_in_place(model, masks, optimizer)
        for replica in dict.fromkeys(of_dense.values()):
            replica.observe()
            replica.after_change()
        for W in sparse:
            kept = rewiring.positions(W) - round(sparsity * rewiring.positions(W))
            if kept < W._pattern.nnz:
                stays = rewiring.without_smallest(
                    rewiring.magnitudes(W.values()), W._pattern.nnz - kept
                )
                trainer = rewiring.trainer_of(W, optimizer)
                change_pattern(W, W.indices()[:, stays], 0.0, trainer, keeps_gradient=True)
    return model


def _chosen(
    model: nn.Module, uses: dict[Tensor, list[Use]], filter: Callable[[str, Tensor], bool] | None
) -> list[Tensor]:
    matrices = [each for each in uses if isinstance(each, nn.Parameter) and each.dim() > 1]
    if filter is None:
        stock = set(convertible(model).values())
        chosen = [each for each in matrices if isinstance(each, Sparse) or each in stock]
    else:
        chosen = [each for each in matrices if any(filter(use.key, each) for use in uses[each])]
    for weight in chosen or matrices:
        if is_dtensor(weight) or any(is_under_fsdp(use.module) for use in uses[weight]):
            raise unsupported(
                "prune_",
                f'cannot change "{uses[weight][0].key}", which is sharded over ranks',
                "Prune before sharding.",
            )
    if not chosen:
        raise ValueError(
            f"`prune_` found no weight to prune in this {type(model).__name__}. By default it "
            "takes those of stock layers, unless they are quantized or on the meta "
            "device. Pick others with `filter`."
        )
    return chosen  # type: ignore[return-value]


def _check_replicas(replicas: list[Replica]) -> None:
    for replica in replicas:
        if objection := replica.objection(is_resize=True):
            raise PatternMismatchError(f"`prune_` cannot change the number of entries {objection}")


def _check_dense(key: str, weight: Tensor, optimizer: Optimizer | None) -> None:
    refuse_step_in_backward(key, weight)
    if weight.is_cpu and weight.is_shared():
        raise PatternMismatchError(
            f'"{key}" cannot become sparse while it is in shared memory. Prune before that.'
        )
    if inner := stateful(rewiring.trainer_of(weight, optimizer)):
        check_can_follow(inner, weight)


def _mask(weight: Tensor, use: Use, sparsity: float) -> Tensor:
    effective = (weight if use.mask is None else weight * use.mask).reshape(-1)
    stays = rewiring.without_smallest(effective.abs(), round(sparsity * len(effective)))
    return stays.logical_and_(effective != 0).view(weight.shape)


def _convert_in_place(
    model: nn.Module, masks: dict[Tensor, Tensor], optimizer: Optimizer | None
) -> None:
    uses = find_uses(model)
    for weight, sparse in sparse_forms(uses, masks).items():
        inner = stateful(rewiring.trainer_of(weight, optimizer))
        sparse._rewirings = 1  # An optimizer that was not passed is to notice.
        follow = tuple if inner is None else following_to_sparse(inner, weight, sparse._pattern)
        turn_into(weight, sparse, uses[weight], follow)
