"""`prune_`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsemod.errors import PatternMismatchError, unsupported
from sparsemod.parameter.adoption import Holder, dense_holders, holders
from sparsemod.parameter.optimizer_state import (
    check_can_follow,
    claim,
    following_to_sparse,
    stateful,
)
from sparsemod.parameter.running_steps import converting
from sparsemod.pattern.caches import lasting
from sparsemod.pruning.conversion import convertible, sparse_forms
from sparsemod.pruning.uses import Use, find_uses, is_under_fsdp, refuse_step_in_backward, turn_into
from sparsemod.rewiring import change_pattern
from sparsemod.sparse_training import common
from sparsemod.tensor import Sparse
from sparsemod.tensor.sparse import is_dtensor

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
    common.check_call("prune_", model, "sparsity", sparsity, optimizer)
    uses = find_uses(model)
    weights = _chosen(model, uses, filter)
    sparse = [each for each in weights if isinstance(each, Sparse)]
    dense = [each for each in weights if not isinstance(each, Sparse) and each.any()]
    of_dense = dense_holders(dense)
    held = [*of_dense.values(), *(holder for W in sparse for holder in holders(W))]

    def check() -> None:
        for W in sparse:
            common.check_weight("prune_", W, optimizer)
        for weight in dense:
            _check_dense(uses[weight][0].key, weight, optimizer)

    _check_holders(held)  # Ranks that have left a `Join` would not come to the meeting.
    common.on_all_ranks("prune_", check, held, weights[0].device)
    with lasting():
        masks = {weight: _mask(weight, uses[weight][0], sparsity) for weight in dense}
        for weight, holder in of_dense.items():
            dist.broadcast(masks[weight].view(torch.uint8), group=holder.group, group_src=0)
        _convert_in_place(model, masks, optimizer)
        for holder in dict.fromkeys(of_dense.values()):
            holder.include([each for each in dense if of_dense.get(each) is holder])  # type: ignore[misc]
        for W in sparse:
            kept = common.positions(W) - round(sparsity * common.positions(W))
            if kept < W._pattern.nnz:
                stays = common.without_smallest(
                    common.magnitudes(W.values()), W._pattern.nnz - kept
                )
                trainer = common.trainer_of(W, optimizer)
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


def _check_holders(held: list[Holder]) -> None:
    for holder in held:
        if objection := holder.objection():
            raise PatternMismatchError(f"`prune_` cannot change the number of entries {objection}")


def _check_dense(key: str, weight: Tensor, optimizer: Optimizer | None) -> None:
    refuse_step_in_backward(key, weight)
    if weight.is_cpu and weight.is_shared():
        raise PatternMismatchError(
            f'"{key}" cannot become sparse while it is in shared memory. Prune before that.'
        )
    if inner := stateful(common.trainer_of(weight, optimizer)):
        check_can_follow(inner, weight)


def _mask(weight: Tensor, use: Use, sparsity: float) -> Tensor:
    effective = (weight if use.mask is None else weight * use.mask).reshape(-1)
    stays = common.without_smallest(effective.abs(), round(sparsity * len(effective)))
    return stays.logical_and_(effective != 0).view(weight.shape)


def _convert_in_place(
    model: nn.Module, masks: dict[Tensor, Tensor], optimizer: Optimizer | None
) -> None:
    uses = find_uses(model)
    for weight, sparse in sparse_forms(uses, masks).items():
        inner = stateful(common.trainer_of(weight, optimizer))
        sparse._rewirings = 1  # An optimizer that was not passed is to notice.
        following = [] if inner is None else following_to_sparse(inner, weight, sparse._pattern)
        turn_into(weight, sparse, uses[weight], following)
        if inner is not None:
            claim(inner, weight)  # type: ignore[arg-type]
