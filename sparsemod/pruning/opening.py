"""Making a dense model sparse where a checkpoint is."""

from __future__ import annotations

import copy
import math
import os
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from sparsemod.parameter.adoption import note_replaced
from sparsemod.pattern.caches import lasting
from sparsemod.pattern.core import UnknownPattern
from sparsemod.pruning.uses import Use, find_uses, in_role_of, keyed_tensors, replace, turn_into
from sparsemod.serialization import files, format1
from sparsemod.tensor import Sparse
from sparsemod.tensor.sparse import describe, is_dtensor, is_plain, own


def open_checkpoint(model: nn.Module, checkpoint: Any, prefix: str) -> None:
    """Convert what `checkpoint` holds as sparse, after checking all of that, and load it."""
    if isinstance(checkpoint, (str, os.PathLike)):
        if files.is_distributed(Path(checkpoint)):
            return _prepare(model, files.distributed_sizes(Path(checkpoint)), prefix)
        checkpoint = files.read_safetensors(Path(checkpoint))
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
    converted = {
        tensor: in_role_of(tensor, read_like(state, key, tensor), uses[tensor][0])
        for key, tensor in keys.items()
        if _is_sparse_in(state, key) and _is_dense(key, tensor, uses)
    }
    on_meta = any(tensor.is_meta for tensor in model.parameters())
    note_replaced("`sparsify`", list(converted))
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


def _is_sparse_in(checkpoint: Mapping[str, Any], key: str) -> bool:
    stored = checkpoint.get(key)
    return isinstance(stored, Tensor) and bool(
        format1.parts_of(checkpoint, key) or not is_plain(stored)
    )


def read_like(checkpoint: Mapping[str, Any], key: str, like: Tensor, copy: bool = True) -> Sparse:
    """The stored tensor, which must have the shape of `like`, in its dtype and place."""
    unknown = UnknownPattern(like.shape, like.dim(), nnz=0)
    try:
        values, pattern = format1.read(checkpoint, key, unknown)
        device = values.device if like.is_meta else like.device
        with lasting():
            return own(values.detach().to(device, like.dtype, copy=copy), pattern.to(device))
    except (ValueError, TypeError, RuntimeError) as error:
        raise RuntimeError(f'The sparse tensor "{key}" does not load: {error}') from error


def _add_aliases(state: dict[str, Any], keys: Mapping[str, Tensor]) -> None:
    """safetensors holds a tied weight under only one of its keys."""
    aliases = defaultdict(list)
    for key, tensor in keys.items():
        aliases[tensor].append(key)
    for names in aliases.values():
        stored = next((key for key in names if key in state), None)
        for key in names:
            if stored is not None and key not in state and f"{key}_orig" not in state:
                for ending in ("", *(f".{suffix}" for suffix in format1.ALL_SUFFIXES)):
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
