"""The one place where sparsemod changes PyTorch. docs/internals.md lists every target."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from sparsemod.modules import own_sparse
from sparsemod.tensor import Sparse, leaves
from sparsemod.tracing import never_compile_alone

W = TypeVar("W", bound=Callable[..., Any])

WRAPPED: list[str] = []
MISSING: list[str] = []


def wrap(owner: Any, name: str, *, entry: tuple[Any, str] | None = None) -> Callable[[W], W]:
    """Replace ``owner.name`` with the decorated function, which gets the original first.

    The function must leave calls without sparse tensors as they were. If this PyTorch has no such
    name, the public `entry` of the feature refuses sparse tensors, and dense ones still work.
    """

    def install(wrapper: W) -> W:
        label = f"{getattr(owner, '__name__', owner)}.{name}"
        if not hasattr(owner, name):
            MISSING.append(label)
            if entry is not None:
                _replace(*entry, functools.partial(_refuse_sparse, label), key=label)
        elif _replace(owner, name, wrapper, key=f"{wrapper.__module__}.{wrapper.__name__}"):
            WRAPPED.append(label)
        return wrapper

    return install


def _replace(owner: Any, name: str, wrapper: Callable[..., Any], key: str) -> bool:
    original = getattr(owner, name)
    keys = getattr(original, "_sparsemod_wrappers", ())
    if key in keys:
        return False

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    for function in (wrapped, wrapper):
        never_compile_alone(function, nor_callees=False)
    wrapped._sparsemod_wrappers = (*keys, key)  # type: ignore[attr-defined]
    is_static = isinstance(inspect.getattr_static(owner, name), (staticmethod, classmethod))
    setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)
    return True


def holds_sparse(*values: Any) -> bool:
    """Whether a sparse tensor is among `values`, in their containers or in their modules."""
    return any(
        any(any(own_sparse(module)) for module in leaf.modules())
        if isinstance(leaf, nn.Module) and hasattr(leaf, "_modules")
        else isinstance(leaf, Sparse)
        for leaf in leaves(values)
    )


def _refuse_sparse(missing: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if holds_sparse(args, kwargs):
        raise NotImplementedError(
            f"`{original.__qualname__}` cannot take sparse tensors on PyTorch {torch.__version__}, "
            f"which lacks `{missing}`. Upgrade sparsemod, or use a PyTorch that it supports."
        )
    return original(*args, **kwargs)


def extend(owner: Any, name: str, item: Any) -> None:
    """Add `item` to one of PyTorch's lists, where being absent from it costs only speed."""
    items = getattr(owner, name, None)
    if items is not None and item not in items:
        items.append(item)
        WRAPPED.append(f"{owner.__name__}.{name}")


def supply(owner: Any, name: str, value: Any) -> None:
    """Set a name outright: a descriptor, or a primitive of the simulated devices."""
    setattr(owner, name, value)
