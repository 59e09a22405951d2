"""`sparsify`, also from a checkpoint, and `densify`."""

from __future__ import annotations

import copy
import math
import os
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from sparsemod._errors import warn_caller
from sparsemod._ops.broadcasting import require_dense_room
from sparsemod._pattern.caches import lasting
from sparsemod._pattern.core import UnknownPattern, compact
from sparsemod._pruning.uses import (
    Use,
    find_uses,
    in_role_of,
    is_under_fsdp,
    keyed_tensors,
    refuse_shards,
    refuse_step_in_backward,
    replace,
    turn_into,
)
from sparsemod._state import stock_layers
from sparsemod._state.optimizer_state import converting, following_to_dense
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import describe, is_dtensor, is_plain, own
from sparsemod.distributed._ddp import note_replaced
from sparsemod.serialization import _files, _format1

M = TypeVar("M", bound=nn.Module)
Filter = Callable[[str, Tensor], bool]

# Well under half, since pruning "to 50%" over a whole model leaves many weights short of that.
_LEAST_ZEROS = 0.4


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
    that mask. One warning lists the pruned or largely zero weights that stay dense, and why. Each
    parameter stays the same object, so an optimizer goes on training it. Wrap the model in DDP
    afterwards.

    Args:
        model: The model to convert.
        filter: Given the name and the tensor of a weight without a mask, whether to keep just its
            nonzeros. By default: the weights of linear, attention, convolutional and recurrent
            layers and of stacked experts, if 40% or more are zero. It has to accept a tied weight
            under each of its names.
        checkpoint: A state dict in either format, or a file or folder of safetensors. All of it is
            loaded, and what it holds as sparse is converted; if that is nothing, what it holds
            under a mask or with 40% zeros. The folder of a distributed checkpoint only prepares
            the model, for ``torch.distributed.checkpoint.load``.
        prefix: What the checkpoint has in front of the model's keys, such as ``"model."``.
    """
    _check_model("sparsify", model)
    if checkpoint is not None:
        if filter is not None:
            raise ValueError("`checkpoint` decides what is sparse, so it takes no `filter` too.")
        _open_checkpoint(model, checkpoint, prefix)
        return model
    if prefix:
        raise ValueError("`prefix` is for the keys of a `checkpoint`, but none was given.")
    all_uses, masks = find_uses(model), dict[Tensor, Tensor]()
    left_dense, any_asked_for = defaultdict[str, list[str]](list), False
    accepts = None if filter is None else by_every_name(filter, model)
    for weight, uses in all_uses.items():
        if isinstance(weight, Sparse) or not isinstance(weight, nn.Parameter):
            continue
        is_masked = any(use.mask is not None for use in uses)
        unusual, is_chosen = doubt(weight, uses), False
        if accepts is not None and not weight.is_meta and (unusual or not is_masked):
            is_chosen = accepts(weight, uses)
        if not (is_masked or is_chosen or (filter is None and _looks_pruned(weight))):
            continue
        reason = obstacle(weight, uses) or (None if is_chosen else unusual)
        if reason is None:
            masks[weight] = weight if uses[0].mask is None else uses[0].mask
        else:
            left_dense[reason] += [use.key for use in uses]
            any_asked_for |= is_masked or is_chosen
    note_replaced("sparsify", model, masks)
    for weight, sparse in sparse_forms(all_uses, masks).items():
        turn_into(weight, sparse, all_uses[weight])
    if left_dense:
        lines = (f"\n  {', '.join(keys)}: {reason}." for reason, keys in left_dense.items())
        kind = "pruned" if any_asked_for else "largely zero"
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
    note_replaced("densify", model, found)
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
        and (isinstance(weight, Sparse) or not (obstacle(weight, uses) or doubt(weight, uses)))
    }


def by_every_name(filter: Filter, model: nn.Module) -> Callable[[Tensor, list[Use]], bool]:
    """Whether `filter` accepts a weight under each name that leads to it from `model`."""
    prefixes = defaultdict(list)
    for prefix, module in model.named_modules(remove_duplicate=False):
        prefixes[module].append(prefix)
    return lambda weight, uses: all(
        filter(f"{prefix}.{use.name}".lstrip("."), weight)
        for use in uses
        for prefix in prefixes[use.module]
    )


def sparse_forms(
    uses: Mapping[Tensor, list[Use]], masks: Mapping[Tensor, Tensor]
) -> dict[Tensor, Sparse]:
    """For each of these dense weights, a sparse parameter with the entries of its mask."""
    for weight in masks:
        key = uses[weight][0].key
        refuse_step_in_backward(key, weight)
        if reason := obstacle(weight, uses[weight]):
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


def _looks_pruned(weight: Tensor) -> bool:
    weight = weight.to_local() if is_dtensor(weight) else weight  # type: ignore[attr-defined]
    if weight.dim() < 2 or weight.is_meta or _is_packed(weight):
        return False
    # A matrix of nothing but zeros is more likely a start, such as LoRA's, than pruned.
    zeros = weight.numel() - int(weight.count_nonzero())
    return max(1, round(_LEAST_ZEROS * weight.numel())) <= zeros < weight.numel()


def _is_packed(weight: Tensor) -> bool:
    """Whether its memory holds something else than its elements, as when it is quantized."""
    has_own_operators = torch._C._dispatch_keys(weight).has(torch._C.DispatchKey.Python)
    is_float8 = weight.is_floating_point() and weight.element_size() == 1
    holds_codes = not (type(weight) in (Tensor, nn.Parameter) or weight.is_floating_point())
    return has_own_operators or is_float8 or holds_codes or weight.is_quantized


def obstacle(weight: Tensor, uses: list[Use]) -> str | None:
    """Why `weight` cannot be sparse, if it cannot."""
    if is_dtensor(weight) or any(is_under_fsdp(use.module) for use in uses):
        return "it is sharded already; convert the model before sharding it"
    if weight.is_meta or _is_packed(weight):
        return "it is quantized, offloaded or on the meta device"
    return _obstacle_in_layers(weight, uses)


def _obstacle_in_layers(weight: Tensor, uses: list[Use]) -> str | None:
    first, *others = (use.mask for use in uses)
    for mask in others:
        if (mask is None) != (first is None) or not (mask is None or mask.equal(first)):  # type: ignore[arg-type]
            return "tied weights under different masks are different matrices"
    reasons = (stock_layers.obstacle(use.module, use.name, weight) for use in uses)
    return next((reason for reason in reasons if reason), None)


def doubt(weight: Tensor, uses: list[Use]) -> str | None:
    """Why a weight that may well work in sparse form is converted only if `filter` picks it."""
    is_known = any(stock_layers.is_stock_weight(use.module, use.name, weight) for use in uses)
    for use in uses:
        if stock_layers.has_foreign_forward(use.module) or not (is_known or use.mask is not None):
            return f"a weight of {type(use.module).__name__} is taken only if `filter` picks it"
    return None


def _open_checkpoint(model: nn.Module, checkpoint: Any, prefix: str) -> None:
    """Convert what `checkpoint` holds as sparse, after checking all of that, and load it."""
    if isinstance(checkpoint, (str, os.PathLike)):
        if _files.is_distributed(Path(checkpoint)):
            return _prepare(model, _files.distributed_sizes(Path(checkpoint)), prefix)
        checkpoint = _files.read_safetensors(Path(checkpoint))
    if not isinstance(checkpoint, Mapping):
        raise TypeError(
            f"`checkpoint` takes a state dict or a path, but got {describe(checkpoint)}."
        )
    _load(model, checkpoint, prefix)


def _under(prefix: str, checkpoint: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """The part of `checkpoint` that is for a model with these `keys`, without `prefix`."""
    part = {key.removeprefix(prefix): v for key, v in checkpoint.items() if key.startswith(prefix)}
    if keys and not any(key in part or f"{key}_orig" in part for key in keys):
        first = next(iter(keys))
        fits = [key.removesuffix(first) for key in checkpoint if f".{key}".endswith(f".{first}")]
        hint = f"Pass `prefix={fits[0]!r}`" if fits else f"Its keys begin {list(checkpoint)[:3]}"
        raise _NoKeyFits(
            f"With the prefix {prefix!r}, the checkpoint has none of the model's keys, such as "
            f'"{prefix}{first}". {hint}.'
        )
    return part


class _NoKeyFits(ValueError, RuntimeError):
    """A bad argument, and also what `load_state_dict` raises for missing keys."""


def _is_dense(key: str, tensor: Tensor, uses: Mapping[Tensor, list[Use]]) -> bool:
    """Whether `tensor`, which the checkpoint holds as sparse, has yet to be converted."""
    if is_dtensor(tensor) and not isinstance(tensor, Sparse):
        raise NotImplementedError(
            f'"{key}" is sharded already, as a dense tensor. Call `sparsify` before sharding.'
        )
    return tensor in uses and not isinstance(tensor, Sparse)


def _load(model: nn.Module, checkpoint: Mapping[str, Any], prefix: str) -> None:
    uses, keys = find_uses(model), keyed_tensors(model)
    state: Any = OrderedDict(_under(prefix, checkpoint, keys))
    # A copy, since loading with `assign` would leave that choice in the caller's metadata.
    state._metadata = None if prefix else copy.deepcopy(getattr(checkpoint, "_metadata", None))
    if not any(_is_sparse_in(state, key) for key in keys):
        _read_pruned_as_sparse(state, keys, uses)
    converted = {
        tensor: in_role_of(tensor, read_like(state, key, tensor), uses[tensor][0])
        for key, tensor in keys.items()
        if _is_sparse_in(state, key) and _is_dense(key, tensor, uses)
    }
    on_meta = any(tensor.is_meta for tensor in model.parameters())
    note_replaced("sparsify", model, converted)
    held = {old: turn_into(old, new, uses[old]) for old, new in converted.items()}
    for key, tensor in keys.items():
        if tensor in held:  # Its parts have been read, and need no second check.
            state[key] = held[tensor]
        elif f"{key}_orig" in state and f"{key}_mask" in state:
            state.pop(key, None)  # Their product, which `save_pretrained` adds.
            for use in uses.get(tensor, ()):  # What had to stay dense is still pruned.
                if use.name in use.module._parameters:
                    prune.identity(use.module, use.name)
    _add_aliases(state, keys)
    before = find_uses(model)
    model.load_state_dict(state, assign=on_meta)
    if on_meta:
        _keep_ties_and_attributes(before)


def _read_pruned_as_sparse(
    state: dict[str, Any], keys: Mapping[str, Tensor], uses: Mapping[Tensor, list[Use]]
) -> None:
    """Make sparse, in the checkpoint of a dense model, what `sparsify` would take in that model."""
    for weight, names in _aliases(keys).items():
        if not isinstance(weight, nn.Parameter) or isinstance(weight, Sparse) or weight not in uses:
            continue
        stored = [key for key in names if key in state or f"{key}_orig" in state]
        is_masked = any(f"{key}_mask" in state for key in stored)
        # The masks that count are those of the checkpoint.
        places = [use._replace(mask=weight if is_masked else None) for use in uses[weight]]
        bare = [use._replace(mask=None) for use in places]
        if not stored or doubt(weight, places) or _obstacle_in_layers(weight, bare):
            continue
        if is_dtensor(weight) or _is_packed(weight):
            continue
        first, *others = (_pruned_in(state, key, weight.shape) for key in stored)
        if first is not None and all(each is not None and each.equal(first) for each in others):
            for key in stored:
                state.pop(f"{key}_orig", None), state.pop(f"{key}_mask", None)
                state[key] = first


def _pruned_in(state: Mapping[str, Any], key: str, shape: torch.Size) -> Sparse | None:
    """The weight under `key`, if it has a mask or enough zeros. Loading reports what is damaged."""

    def whole(name: str) -> Any:
        part: Any = state.get(name)
        is_dense = is_plain(part) and not (is_dtensor(part) or part.is_meta or _is_packed(part))
        return part.detach() if is_dense and part.shape == shape else None

    dense, original, mask = (whole(key + ending) for ending in ("", "_orig", "_mask"))
    if original is not None and mask is not None:
        return (original * mask).sparse_mask(Sparse(mask))  # type: ignore[no-any-return]
    return Sparse(dense) if dense is not None and _looks_pruned(dense) else None


def _is_sparse_in(checkpoint: Mapping[str, Any], key: str) -> bool:
    stored = checkpoint.get(key)
    return isinstance(stored, Tensor) and bool(
        _format1.parts_of(checkpoint, key) or not is_plain(stored)
    )


def read_like(checkpoint: Mapping[str, Any], key: str, like: Tensor, copy: bool = True) -> Sparse:
    """The stored tensor, which must have the shape of `like`, in its dtype and place."""
    unknown = UnknownPattern(like.shape, like.dim(), nnz=0)
    try:
        values, pattern = _format1.read(unknown, checkpoint, key)
        device = values.device if like.is_meta else like.device
        with lasting():
            return own(values.detach().to(device, like.dtype, copy=copy), pattern.to(device))
    except (ValueError, TypeError, RuntimeError) as error:
        raise RuntimeError(f'The sparse tensor "{key}" does not load: {error}') from error


def _aliases(keys: Mapping[str, Tensor]) -> dict[Tensor, list[str]]:
    aliases = defaultdict(list)
    for key, tensor in keys.items():
        aliases[tensor].append(key)
    return aliases


def _add_aliases(state: dict[str, Any], keys: Mapping[str, Tensor]) -> None:
    """safetensors holds a tied weight under only one of its keys."""
    for names in _aliases(keys).values():
        stored = next((key for key in names if key in state), None)
        for key in names:
            if stored is not None and key not in state and f"{key}_orig" not in state:
                for ending in ("", *(f".{suffix}" for suffix in _format1.ALL_SUFFIXES)):
                    if stored + ending in state:
                        state[key + ending] = state[stored + ending]


def _keep_ties_and_attributes(before: Mapping[Tensor, list[Use]]) -> None:
    """Loading with `assign` has put a new tensor in each place."""
    for old, uses in before.items():
        if all(use.mask is None for use in uses):
            new = getattr(uses[0].module, uses[0].name)
            if new is not old:
                replace(uses, in_role_of(old, new, uses[0]))


def _prepare(model: nn.Module, sizes: Mapping[str, torch.Size], prefix: str) -> None:
    """Make room for the entries that a distributed checkpoint holds. Their places come later."""
    uses, keys = find_uses(model), keyed_tensors(model)
    sizes = _under(prefix, sizes, keys)
    patterns = {
        tensor: _pattern_to_come(sizes, key, tensor.shape)
        for key, tensor in keys.items()
        if f"{key}.indices" in sizes and _is_dense(key, tensor, uses)
    }
    for tensor, pattern in patterns.items():
        with lasting():
            sparse = own(tensor.detach().new_zeros(pattern.values_shape), pattern)
            turn_into(tensor, in_role_of(tensor, sparse, uses[tensor][0]), uses[tensor])


def _pattern_to_come(
    sizes: Mapping[str, torch.Size], key: str, shape: torch.Size
) -> UnknownPattern:
    values, indices, dims = (tuple(sizes.get(key + end, ())) for end in ("", ".indices", ".shape"))
    sparse_dim, nnz = indices if len(indices) == 2 else (0, 0)
    if not (
        dims == (len(shape),)
        and 1 <= sparse_dim <= len(shape)
        and 0 <= nnz <= math.prod(shape[:sparse_dim])
        and values == (nnz, *shape[sparse_dim:])
    ):
        raise RuntimeError(
            f'The sparse tensor "{key}" does not load: its values, indices and shape have the '
            f"sizes {values}, {indices} and {dims}, which do not fit the model's tensor of shape "
            f"{tuple(shape)}. The checkpoint is damaged, or belongs to another model."
        )
    return UnknownPattern(shape, sparse_dim, nnz)
