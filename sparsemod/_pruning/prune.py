"""`prune_`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsemod._errors import PatternMismatchError
from sparsemod._pattern.caches import lasting
from sparsemod._pruning import rewiring
from sparsemod._pruning.calibration import calibrate, read_batches
from sparsemod._pruning.conversion import sparse_forms
from sparsemod._pruning.replay import Batch
from sparsemod._pruning.rewiring import change_pattern
from sparsemod._pruning.selection import chosen_weights
from sparsemod._pruning.uses import Use, find_uses, in_role_of, refuse_step_in_backward, turn_into
from sparsemod._state.change import check_can_adopt
from sparsemod._state.optimizer_state import (
    check_can_follow,
    converting,
    following_to_sparse,
    stateful,
)
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import own
from sparsemod.distributed._ddp import Replica, find_replicas, replicas_of
from sparsemod.distributed._ranks import broadcast_pattern, gather_numbers

M = TypeVar("M", bound=nn.Module)


@converting()
def prune_(
    model: M,
    sparsity: float,
    *,
    calibration: Iterable[Any] | None = None,
    filter: Callable[[str, Tensor], bool] | None = None,
    optimizer: Optimizer | None = None,
) -> M:
    """Drop a share of each weight's entries, in place, and return `model`.

    A dense weight becomes sparse, and stays the object that optimizers and DDP hold. One that is
    all zeros, as LoRA's start, is left alone. Entries that survive keep their gradient. Under DDP
    every rank must call this, and gets the patterns of rank 0, and its calibrated values.

    Args:
        model: The model to prune.
        sparsity: The share of each whole weight that is absent afterwards, at the least. Rising
            values prune gradually.
        calibration: An iterable of the model's inputs: each a tensor, a tuple of arguments or a
            dict of keywords. With it, the entries go that each layer's output misses least, and
            the others move to make up for them. Without it, the smallest go.
        filter: Given the name and the tensor of a parameter with two or more dimensions, whether to
            prune it. It has to accept a tied weight under each of its names. By default: the sparse
            ones, and those of the layers that `sparsify` takes, but for the output head that the
            model declares, adapters, and weights that are tied to an embedding.
        optimizer: The optimizer whose state is to follow.
    """
    rewiring.check_call("prune_", model, "sparsity", sparsity, optimizer)
    uses = find_uses(model)
    weights = chosen_weights(model, uses, filter)
    sparse = [each for each in weights if isinstance(each, Sparse)]
    dense = [each for each in weights if not isinstance(each, Sparse) and each.any()]
    replicated = find_replicas(model, weights)
    of_dense = {each: replicated[each] for each in dense if each in replicated}
    replicas = [*of_dense.values(), *(replica for W in sparse for replica in replicas_of(W))]

    def check() -> list[Batch]:
        for W in sparse:
            rewiring.check_weight("prune_", W, optimizer)
        for weight in dense:
            _check_dense(uses[weight][0].key, weight, optimizer)
        return [] if calibration is None else read_batches(calibration)

    def propose() -> dict[Tensor, Sparse]:
        taken = {weight: uses[weight] for weight in (*dense, *sparse)}
        proposed = calibrate(model, taken, sparsity, batches) if batches else {}
        for W in sparse:
            if rewiring.surplus(W, sparsity):
                check_can_adopt(W, proposed.get(W, W)._pattern)
        return proposed

    _check_replicas(replicas)  # Ranks that have left a `Join` would not come to the rendezvous.
    call = "prune_" if calibration is None else "prune_(calibration=...)"
    batches = rewiring.on_all_ranks(call, check, replicas, weights[0].device)
    with lasting():
        calibrated = rewiring.on_all_ranks(call, propose, replicas, weights[0].device)
        masks = {w: _mask(w, uses[w][0], sparsity) for w in dense if w not in calibrated}
        for weight in (each for each in weights if each in replicated):
            group = replicated[weight].group
            if weight in calibrated:
                calibrated[weight] = _of_rank_zero(calibrated[weight], group)
            elif weight in masks:
                dist.broadcast(masks[weight].view(torch.uint8), group=group, group_src=0)
        forms: dict[Tensor, Any] = sparse_forms(uses, masks)
        forms |= {w: in_role_of(w, calibrated[w], uses[w][0]) for w in dense if w in calibrated}
        for weight in dense:
            _convert_in_place(weight, forms.pop(weight), uses[weight], optimizer)
        for replica in dict.fromkeys(of_dense.values()):
            replica.observe()
            replica.after_change()
        for W in sparse:
            if W in calibrated:
                rewiring.shrink_to(W, calibrated.pop(W), rewiring.trainer_of(W, optimizer))
            else:
                _drop_smallest(W, sparsity, rewiring.trainer_of(W, optimizer))
    return model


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


def _of_rank_zero(new: Sparse, group: Any) -> Sparse:
    nnz, *_ = gather_numbers(new._pattern.nnz, group, new.device)
    pattern = broadcast_pattern(new._pattern, nnz, group, new.device)
    values = new.values() if group.rank() == 0 else new.values().new_empty(nnz)
    dist.broadcast(values, group=group, group_src=0)
    return own(values, pattern)


def _convert_in_place(
    weight: Tensor, sparse: Sparse, uses: list[Use], optimizer: Optimizer | None
) -> None:
    inner = stateful(rewiring.trainer_of(weight, optimizer))
    sparse._rewirings = 1  # An optimizer that was not passed is to notice.
    follow = tuple if inner is None else following_to_sparse(inner, weight, sparse._pattern)
    turn_into(weight, sparse, uses, follow)


def _drop_smallest(W: Sparse, sparsity: float, optimizer: Optimizer | None) -> None:
    if count := rewiring.surplus(W, sparsity):
        stays = rewiring.without_smallest(rewiring.magnitudes(W.values()), count)
        change_pattern(W, W.indices()[:, stays], 0.0, optimizer, keeps_gradient=True)
