"""``state_dict`` and ``load_state_dict``.

The public hooks would have to be put on each module, so they miss a tensor that was written into
``_parameters``; and the load hook holds its module weakly, so after ``copy.copy`` it loads into
the wrong one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from sparsemod import state_dict as checkpoint
from sparsemod.integrations import patch
from sparsemod.modules import own_sparse
from sparsemod.tensor import Sparse


def _persistent(module: nn.Module) -> Iterator[tuple[str, Sparse]]:
    for name, tensor in own_sparse(module):
        if name not in module._non_persistent_buffers_set:
            yield name, tensor


@patch.wrap(nn.Module, "_save_to_state_dict", entry=(nn.Module, "state_dict"))
def save(
    original: Callable[..., None],
    module: nn.Module,
    destination: dict[str, Any],
    prefix: str,
    keep_vars: bool,
) -> None:
    original(module, destination, prefix, keep_vars)
    for name, tensor in _persistent(module):
        destination.update(checkpoint.entries(prefix + name, tensor, keep_vars))


@patch.wrap(nn.Module, "_load_from_state_dict", entry=(nn.Module, "load_state_dict"))
def load(original: Callable[..., None], module: nn.Module, *args: Any, **kwargs: Any) -> None:
    if not any(_persistent(module)):
        return original(module, *args, **kwargs)
    # As the last hook, so that it sees the keys that the user's hooks have renamed.
    with module._register_load_state_dict_pre_hook(functools.partial(_load_sparse, module)):
        return original(module, *args, **kwargs)


def _load_sparse(
    module: nn.Module,
    state_dict: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    errors: list[str],
) -> None:
    """Load each sparse tensor, and leave PyTorch the result to copy onto itself or to assign."""
    assign = metadata.get("assign_to_params_buffers", False)
    for name, tensor in _persistent(module):
        key = prefix + name
        if key in state_dict:
            try:
                values, pattern = checkpoint.read(state_dict, key, tensor._pattern)
                state_dict[key] = checkpoint.load(tensor, values, pattern, key, assign)
            except (ValueError, TypeError, RuntimeError) as error:
                errors.append(f'While loading the sparse tensor named "{key}": {error}')
                state_dict[key] = tensor
        for suffix in checkpoint.SUFFIXES:
            state_dict.pop(f"{key}.{suffix}", None)
