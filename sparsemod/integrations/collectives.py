"""Older PyTorch consults ``__torch_function__`` in only some of its collectives."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from sparsemod.integrations import patch
from sparsemod.ops.collectives import COLLECTIVES, refuse_unchecked
from sparsemod.tensor import HANDLERS, contains_sparse


def dispatch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_sparse = contains_sparse([*args, *kwargs.values()])
    handler = HANDLERS[getattr(distributed_c10d, original.__name__)] if is_sparse else original
    return handler(*args, **kwargs)


def refuse(original: Callable[..., None], param: Any, param_name: str) -> None:
    """Handlers pass plain values, so a sparse tensor that gets here has bypassed them."""
    if contains_sparse([param]):
        refuse_unchecked()
    original(param, param_name)


def _dispatches(name: str) -> bool:
    names = inspect.unwrap(getattr(distributed_c10d, name)).__code__.co_names
    # A deprecated name only calls its successor.
    return "has_torch_function" in names or name.endswith("_tensor")


_UNDISPATCHED = [name for name in COLLECTIVES if hasattr(dist, name) and not _dispatches(name)]

for _name in _UNDISPATCHED:
    patch.wrap(dist, _name)(dispatch)
for _name in ("_check_single_tensor", "_check_tensor_list") if _UNDISPATCHED else ():
    patch.wrap(distributed_c10d, _name)(refuse)
