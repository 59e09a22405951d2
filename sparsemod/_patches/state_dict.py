"""``state_dict`` and ``load_state_dict``."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sparsemod._patches import patch
from sparsemod._pattern.indices import is_backed
from sparsemod._state.modules import has_own_sparse, own_sparse
from sparsemod._state.stock_layers import is_stock_weight
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import is_dtensor, is_plain
from sparsemod.serialization import _format1

feature = patch.Feature(
    "State dicts", "torch.nn", ["torch.nn:Module.state_dict", "torch.nn:Module.load_state_dict"]
)


def _persistent(module: nn.Module) -> Iterator[tuple[str, Sparse]]:
    for name, tensor in own_sparse(module):
        if name not in module._non_persistent_buffers_set:
            yield name, tensor


def _has_sparse_state(arguments: Sequence[Any]) -> bool:
    return has_own_sparse(arguments[0])


@feature.wrap("torch.nn:Module._save_to_state_dict", _has_sparse_state)
def save(
    original: Callable[..., None],
    module: nn.Module,
    destination: dict[str, Any],
    prefix: str,
    keep_vars: bool,
) -> None:
    """Writes the pattern beside the values. The public hook is per module, so it would miss a
    tensor that was written into `_parameters`."""
    original(module, destination, prefix, keep_vars)
    for name, tensor in _persistent(module):
        key = prefix + name
        destination.update(_format1.entries(tensor, key, keep_vars))
        note_owner(destination[key], module, name)


@feature.wrap("torch.nn:Module._load_from_state_dict", _has_sparse_state)
def load(original: Callable[..., None], module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Adopts the checkpoint's pattern. The public hook would load into the wrong module after
    `copy.copy`."""
    with contextlib.ExitStack() as afterwards:
        # As the last hook, so that it sees the keys that the user's hooks have renamed.
        hook = functools.partial(_load_sparse, module, afterwards)
        afterwards.enter_context(module._register_load_state_dict_pre_hook(hook))
        original(module, *args, **kwargs)


def _load_sparse(
    module: nn.Module,
    afterwards: contextlib.ExitStack,
    state_dict: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    errors: list[str],
) -> None:
    """Load each sparse tensor. PyTorch gets to see only those that it has to assign."""
    assign = metadata.get("assign_to_params_buffers", False)
    for name, tensor in _persistent(module):
        key = prefix + name
        _take_masked(state_dict, key, tensor)
        if _was_left_dense(module, name, tensor):
            _take_grown(state_dict, key, tensor)
        if key in state_dict:
            try:
                values, pattern = _format1.read(tensor._pattern, state_dict, key)
                state_dict[key] = _format1.load(tensor, values, pattern, key, assign)
            except (ValueError, TypeError, RuntimeError) as error:
                errors.append(f'While loading the sparse tensor named "{key}": {error}')
                state_dict[key] = tensor
            # Under the swap-tensors flag, PyTorch would refuse one that an old graph still holds.
            if state_dict[key] is tensor:
                afterwards.callback(state_dict.update, {key: state_dict.pop(key)})
                afterwards.callback(_unlist, missing_keys, key)
        for suffix in _format1.ALL_SUFFIXES:
            state_dict.pop(f"{key}.{suffix}", None)


def _unlist(keys: list[str], key: str) -> None:
    keys[:] = [each for each in keys if each != key]


def _take_masked(state_dict: dict[str, Any], key: str, tensor: Sparse) -> None:
    """Read a weight that was saved under a mask of ``torch.nn.utils.prune`` as sparse."""
    dense, mask = (state_dict.get(f"{key}_{part}") for part in ("orig", "mask"))
    if _is_whole(dense, tensor) and _is_whole(mask, tensor) and key not in state_dict:
        del state_dict[f"{key}_orig"], state_dict[f"{key}_mask"]
        state_dict[key] = (dense * mask).sparse_mask(Sparse(mask))


def _was_left_dense(module: nn.Module, name: str, tensor: Sparse) -> bool:
    """Whether the first release's `sparsify` passed over it, so that training filled its zeros."""
    is_linear = isinstance(module, nn.Linear | nn.MultiheadAttention)
    return not is_linear and is_stock_weight(module, name, tensor)


def _take_grown(state_dict: dict[str, Any], key: str, tensor: Sparse) -> None:
    """Read a dense weight with the model's pattern, and whatever it needs beyond that."""
    dense, pattern = state_dict.get(key), tensor._pattern
    if _is_whole(dense, tensor) and pattern.is_known and not pattern.is_sharded:
        mask = dense != 0
        mask[tuple(pattern.coordinates().to(dense.device))] = True
        state_dict[key] = dense.sparse_mask(Sparse(mask))


def _is_whole(stored: Any, tensor: Sparse) -> TypeGuard[Tensor]:
    is_dense = is_plain(stored) and not is_dtensor(stored) and not stored.is_meta
    fits = is_dense and stored.shape == tensor.shape
    return fits and is_backed(stored, allowance=_format1.MOST_UNBACKED)


_owners = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]


def note_owner(values: Tensor, module: nn.Module, name: str) -> None:
    # A weak reference to a parameter itself would keep `Module.to` from swapping it.
    if not isinstance(values, Sparse) and not values.is_meta:
        _owners[values] = weakref.ref(module), name


def owner_of(values: Tensor) -> tuple[nn.Module, str] | None:
    """The module and the name of the sparse tensor whose `values` these are."""
    reference, name = _owners.get(values, (lambda: None, ""))  # type: ignore[no-untyped-call]
    module = reference()
    return None if module is None else (module, name)
