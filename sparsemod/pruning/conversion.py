"""`sparsify` and `densify`."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparsemod.errors import warn_caller
from sparsemod.parameter.adoption import note_replaced
from sparsemod.parameter.optimizer_state import following_to_dense
from sparsemod.parameter.running_steps import converting
from sparsemod.pattern.caches import lasting
from sparsemod.pattern.core import compact
from sparsemod.pruning import stock_layers
from sparsemod.pruning.opening import open_checkpoint
from sparsemod.pruning.uses import (
    Use,
    find_uses,
    in_role_of,
    is_under_fsdp,
    refuse_shards,
    refuse_step_in_backward,
    turn_into,
)
from sparsemod.tensor import Sparse
from sparsemod.tensor.broadcasting import require_dense_room
from sparsemod.tensor.sparse import describe, is_dtensor, own

M = TypeVar("M", bound=nn.Module)
Filter = Callable[[str, Tensor], bool]


@converting()
def sparsify(
    model: M,
    *,
    filter: Filter | None = None,
    checkpoint: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    prefix: str = "",
) -> M:
    """Turn the pruned weights of `model` into sparse parameters, in place, and return it.

    A weight under a mask of ``torch.nn.utils.prune`` or ``torch.ao.pruning`` takes the pattern of
    that mask. One warning lists the pruned or mostly zero weights that stay dense, and why. Each
    parameter stays the same object, so an optimizer goes on training it. Wrap the model in DDP
    afterwards.

    Args:
        model: The model to convert.
        filter: Given the name and the tensor of a weight without a mask, whether to keep just its
            nonzeros. By default: the weights of linear, attention, convolutional and recurrent
            layers and of stacked experts, if half or more are zero.
        checkpoint: A state dict in either format, or a file or folder of safetensors. Just what it
            holds as sparse is converted, and all of it loaded. The folder of a distributed
            checkpoint only prepares the model, for ``torch.distributed.checkpoint.load``.
        prefix: What the checkpoint has in front of the model's keys, such as ``"model."``.
    """
    _check_model("sparsify", model)
    if checkpoint is not None:
        if filter is not None:
            raise ValueError("`checkpoint` decides what is sparse, so it takes no `filter` too.")
        open_checkpoint(model, checkpoint, prefix)
        return model
    if prefix:
        raise ValueError("`prefix` is for the keys of a `checkpoint`, but none was given.")
    all_uses, masks = find_uses(model), dict[Tensor, Tensor]()
    left_dense, any_asked_for = defaultdict[str, list[str]](list), False
    for weight, uses in all_uses.items():
        if isinstance(weight, Sparse) or not isinstance(weight, nn.Parameter):
            continue
        is_masked = any(use.mask is not None for use in uses)
        doubt, is_chosen = _doubt(weight, uses), False
        if filter is not None and not weight.is_meta and (doubt or not is_masked):
            is_chosen = any(filter(use.key, weight) for use in uses)
        if not (is_masked or is_chosen or (filter is None and _is_mostly_zero(weight))):
            continue
        reason = _obstacle(weight, uses) or (None if is_chosen else doubt)
        if reason is None:
            masks[weight] = weight if uses[0].mask is None else uses[0].mask
        else:
            left_dense[reason] += [use.key for use in uses]
            any_asked_for |= is_masked or is_chosen
    note_replaced("`sparsify`", list(masks))
    for weight, sparse in sparse_forms(all_uses, masks).items():
        turn_into(weight, sparse, all_uses[weight])
    if left_dense:
        lines = (f"\n  {', '.join(keys)}: {reason}." for reason, keys in left_dense.items())
        kind = "pruned" if any_asked_for else "mostly zero"
        warn_caller(f"These {kind} weights stay dense:{''.join(lines)}")
    return model


def densify(model: M) -> M:
    """Turn every sparse parameter and buffer of `model` into a dense one, in place, and return it.

    This is the inverse of `sparsify`: each parameter stays the same object, and its optimizer's
    state follows. No mask is left, so training fills the zeros. Wrap the model in DDP afterwards.
    """
    _check_model("densify", model)
    found = {each: uses for each, uses in find_uses(model).items() if isinstance(each, Sparse)}
    for tensor, uses in found.items():
        refuse_shards("densify", uses[0].key, tensor)
        refuse_step_in_backward(uses[0].key, tensor)
    if found:
        require_dense_room("densify", sum(each.numel() for each in found) // 2, [*found][:1])
    note_replaced("`densify`", list(found))
    with lasting():
        dense = [in_role_of(old, old.detach().to_dense(), uses[0]) for old, uses in found.items()]
        following = [following_to_dense(old) for old in found]
    for (old, uses), new, changes in zip(found.items(), dense, following, strict=True):
        turn_into(old, new, uses, changes)
    return model


def convertible(model: nn.Module) -> dict[str, Tensor]:
    """The weights that `sparsify` takes by default, whatever their zeros, dense or sparse.

    A tied weight has its first name, as in ``named_parameters()``.
    """
    return {
        uses[0].key: weight
        for weight, uses in find_uses(model).items()
        if isinstance(weight, nn.Parameter)
        and any(stock_layers.is_stock_weight(use.module, use.name, weight) for use in uses)
        and (isinstance(weight, Sparse) or not (_obstacle(weight, uses) or _doubt(weight, uses)))
    }


def sparse_forms(
    uses: Mapping[Tensor, list[Use]], masks: Mapping[Tensor, Tensor]
) -> dict[Tensor, Sparse]:
    """For each of these dense weights, a sparse parameter with the entries of its mask."""
    for weight in masks:
        key = uses[weight][0].key
        refuse_step_in_backward(key, weight)
        if reason := _obstacle(weight, uses[weight]):
            raise ValueError(f'"{key}" cannot be sparse: {reason}.')
    with lasting():
        return {old: _from_dense(old, mask, uses[old][0]) for old, mask in masks.items()}


def _from_dense(weight: Tensor, mask: Tensor, use: Use) -> Sparse:
    indices = mask.nonzero().t().to(weight.device)
    values = weight.detach()[tuple(indices)]
    if use.mask is not None:
        values = values * use.mask[tuple(indices)].to(values.dtype)
    return in_role_of(weight, own(values, compact(indices, weight.shape)), use)  # type: ignore[return-value]


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"`{function}` takes an nn.Module, but got {describe(model)}. For one tensor, use "
            "`SparseParameter(dense)` or `W.to_dense()`."
        )


def _is_mostly_zero(weight: Tensor) -> bool:
    weight = weight.to_local() if is_dtensor(weight) else weight  # type: ignore[attr-defined]
    if weight.dim() < 2 or weight.is_meta or _is_packed(weight):
        return False
    # A matrix of nothing but zeros is more likely a start, such as LoRA's, than pruned.
    return 0 < 2 * int(weight.count_nonzero()) <= weight.numel()


def _is_packed(weight: Tensor) -> bool:
    """Whether its memory holds something else than its elements, as when it is quantized."""
    has_own_operators = torch._C._dispatch_keys(weight).has(torch._C.DispatchKey.Python)
    is_float8 = weight.is_floating_point() and weight.element_size() == 1
    return has_own_operators or is_float8 or weight.is_quantized


def _obstacle(weight: Tensor, uses: list[Use]) -> str | None:
    """Why `weight` cannot be sparse, if it cannot."""
    if is_dtensor(weight) or any(is_under_fsdp(use.module) for use in uses):
        return "it is sharded already; convert the model before sharding it"
    if weight.is_meta or _is_packed(weight):
        return "it is quantized, offloaded or on the meta device"
    first, *others = (use.mask for use in uses)
    for mask in others:
        if (mask is None) != (first is None) or not (mask is None or mask.equal(first)):  # type: ignore[arg-type]
            return "tied weights under different masks are different matrices"
    reasons = (stock_layers.obstacle(use.module, use.name, weight) for use in uses)
    return next((reason for reason in reasons if reason), None)


def _doubt(weight: Tensor, uses: list[Use]) -> str | None:
    """Why a weight that may well work in sparse form is converted only if `filter` picks it."""
    is_known = any(stock_layers.is_stock_weight(use.module, use.name, weight) for use in uses)
    for use in uses:
        if stock_layers.has_foreign_forward(use.module) or not (is_known or use.mask is not None):
            return f"a weight of {type(use.module).__name__} is taken only if `filter` picks it"
    return None
