"""Where autograd hands a tensor back through C++, a sparse one gets its pattern again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.utils.hooks import BackwardHook

from sparsemod.integrations import patch
from sparsemod.pattern import Pattern
from sparsemod.tensor import Sparse, describe, wrap

_saved_tensors = torch._C._FunctionBase.saved_tensors


def _patterns(values: Sequence[Any]) -> dict[int, Pattern]:
    return {at: value._pattern for at, value in enumerate(values) if isinstance(value, Sparse)}


def _restored(values: Sequence[Any], patterns: dict[int, Pattern]) -> list[Any]:
    restored = list(values)
    for at, pattern in patterns.items():
        value = restored[at]
        if isinstance(value, Sparse):
            continue
        if value.shape != pattern.values_shape:
            raise RuntimeError(
                f"A saved-tensor hook turned a sparse tensor of {pattern.describe()} into "
                f"{describe(value)}. It must give back that sparse tensor, or its values."
            )
        with torch.enable_grad():
            restored[at] = wrap(value, pattern.to(value.device))
    return restored


@patch.wrap(
    BackwardHook, "_apply_on_tensors", entry=(torch.nn.Module, "register_full_backward_hook")
)
def backward_hook(original: Callable[..., Any], hook: Any, fn: Any, args: Any) -> Any:
    patterns = _patterns(args)
    result, positions = original(hook, fn, args)
    if not patterns or result is args:
        return result, positions
    restored = _restored(result, patterns)
    return tuple(restored) if type(result) is tuple else type(result)(*restored), positions


@patch.wrap(FunctionCtx, "save_for_backward")
def save_for_backward(original: Callable[..., None], ctx: Any, *tensors: Any) -> None:
    if Sparse in map(type, tensors) and isinstance(ctx, torch._C._FunctionBase):
        ctx._sparse_patterns = _patterns(tensors)  # type: ignore[attr-defined]
        # Each autograd function has a context class of its own, so no other is affected.
        patch.supply(type(ctx), "saved_tensors", property(_saved_sparse))
    return original(ctx, *tensors)


def _saved_sparse(ctx: Any) -> tuple[Tensor, ...]:
    saved = _saved_tensors.__get__(ctx)  # type: ignore[attr-defined]
    return tuple(_restored(saved, getattr(ctx, "_sparse_patterns", {})))


# Older versions of non-reentrant checkpointing save their inputs with `save_for_backward`.
_Frame = getattr(torch.utils.checkpoint, "_CheckpointFrame", None)
if hasattr(_Frame, "save_inputs"):

    @patch.wrap(_Frame, "save_inputs")
    def save_inputs(original: Callable[..., None], frame: Any, *args: Any) -> None:
        frame._sparse_patterns = _patterns(args)
        original(frame, *args)

    @patch.wrap(_Frame, "get_inputs")
    def get_inputs(original: Callable[..., Any], frame: Any) -> list[Any]:
        return _restored(original(frame), frame._sparse_patterns)
