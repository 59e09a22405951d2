"""A sparse model's state dict in other forms than that of ``state_dict()``."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from sparsemod._pattern.core import UnknownPattern
from sparsemod._pruning.uses import find_uses, refuse_shards, unmasked_key
from sparsemod._state.modules import own_sparse
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import is_dtensor
from sparsemod.serialization import _format1


def compact_state_dict(model: nn.Module) -> dict[str, Any]:
    """The state dict in format 2, for shipping: each pattern takes the least room that it can.

    ``load_state_dict`` and ``sparsify(model, checkpoint=...)`` read it as they read format 1.
    """
    with _format1.compactly():
        state = model.state_dict(keep_vars=True)
    for key, value in state.items():
        if isinstance(value, Sparse):
            refuse_shards("compact_state_dict", key, value)
            state[key] = value.values().detach().contiguous()
        elif isinstance(value, Tensor):
            state[key] = value.detach()
    return state


def dense_state_dict(model: nn.Module) -> dict[str, Any]:
    """The state dict that the original dense model loads: no sparse tensors, and no masks."""
    state, uses = model.state_dict(keep_vars=True), find_uses(model)
    dense: dict[Tensor, Tensor] = {}  # Tied weights share one matrix.
    for key, value in list(state.items()):
        if key not in state or not isinstance(value, Tensor):
            continue
        masked = [use for use in uses.get(value, ()) if use.mask is not None]
        base = unmasked_key(key, state)
        if isinstance(value, Sparse):
            refuse_shards("dense_state_dict", key, value)
            if value not in dense:
                dense[value] = value.detach().to_dense()
            state[key] = dense[value]
            for suffix in _format1.SUFFIXES:
                del state[f"{key}.{suffix}"]
        elif masked and base != key:
            state[base] = state.pop(key).detach() * state.pop(f"{base}_mask")
        elif masked and key.endswith(ending := f"parametrizations.{masked[0].name}.original"):
            base = key.removesuffix(ending) + masked[0].name
            use = next((use for use in masked if use.key == base), masked[0])
            state[base] = state.pop(key).detach() * use.mask
        else:
            state[key] = value.detach()
    return state


def compacted(state_dict: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """A whole state dict of `model`, perhaps gathered from shards, in format 2."""
    state = dict(state_dict)
    for key, tensor in _sparse_tensors(model):
        if key in state and (parts := _format1.parts_of(state, key)):
            if is_dtensor(state[key]):
                refuse_shards("save_pretrained", key, tensor)
            unknown = UnknownPattern(tensor.shape, tensor.sparse_dim(), nnz=0)
            state[key], pattern = _format1.read(unknown, state, key)
            for suffix in parts:
                del state[f"{key}.{suffix}"]
            for suffix, part in _format1.compact_parts(pattern, state[key].device).items():
                state[f"{key}.{suffix}"] = part
    return state


def _sparse_tensors(model: nn.Module) -> Iterator[tuple[str, Sparse]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in own_sparse(module):
            yield f"{prefix}.{name}".lstrip("."), tensor


def masked_weights(state_dict: Mapping[str, Any], model: nn.Module) -> dict[str, Tensor]:
    """The weights that are still dense and under a mask, as their layers see them."""
    weights = {}
    for use in itertools.chain.from_iterable(find_uses(model).values()):
        moved = f"{use.key.removesuffix(use.name)}parametrizations.{use.name}.original"
        stored = state_dict.get(f"{use.key}_orig", state_dict.get(moved))
        if use.mask is not None and stored is not None:
            weights[use.key] = stored * use.mask.to(stored)
    return weights
