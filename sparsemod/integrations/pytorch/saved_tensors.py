"""What a backward pass keeps from its forward pass, and whether the patterns are still those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemod.integrations import patch
from sparsemod.integrations.pytorch.custom_functions import note_pattern
from sparsemod.pattern import Pattern
from sparsemod.tensor import Sparse
from sparsemod.tensor.accumulators import check_graph
from sparsemod.tensor.changes import LATEST, RECOMPUTING
from sparsemod.tensor.containers import instances
from sparsemod.tensor.sparse import describe, wrap

_FRAME = "torch.utils.checkpoint:_CheckpointFrame"
_saved_tensors: Any = torch._C._FunctionBase.saved_tensors

# PyTorch 2.13 gave the frame a method that saves its inputs, and lets handlers see `inputs=`.
_IS_OLD = torch.__version__ < "2.13"

feature = patch.Feature(
    "Saved tensors",
    "torch.utils.checkpoint",
    ["torch.utils.checkpoint:checkpoint", "torch.autograd:Function.apply"],
)


def _patterns(values: Sequence[Any]) -> dict[int, Pattern]:
    return {at: value._pattern for at, value in enumerate(values) if isinstance(value, Sparse)}


def _restored(values: Sequence[Any], patterns: dict[int, Pattern]) -> tuple[Any, ...]:
    """A saved-tensor hook may give back the values in place of a sparse tensor."""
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
    return tuple(restored)


def _recomputing(function: Callable[..., Any], patterns: dict[int, Pattern]) -> Callable[..., Any]:
    """`function`, in which a tensor refuses to be read if its pattern changes from now on."""
    moment = LATEST[0]

    def recompute(*args: Any, **kwargs: Any) -> Any:
        token = RECOMPUTING.set(range(moment + 1, LATEST[0] + 1))
        try:
            return function(*_restored(args, patterns), **kwargs)
        finally:
            RECOMPUTING.reset(token)

    return recompute


def _saves_sparse_or_recomputes(arguments: Sequence[Any]) -> bool:
    ctx = arguments[0]
    is_of_use = Sparse in map(type, arguments) or hasattr(ctx, "run_function")
    return is_of_use and isinstance(ctx, torch._C._FunctionBase)


@feature.wrap("torch.autograd.function:FunctionCtx.save_for_backward", _saves_sparse_or_recomputes)
def save_for_backward(
    original: Callable[..., None], ctx: Any, *tensors: Any, **kwargs: Any
) -> None:
    """Keeps the pattern of a saved tensor through saved-tensor hooks, and lets reentrant
    checkpointing notice a change of pattern."""
    if hasattr(ctx, "run_function"):
        ctx.run_function = _recomputing(ctx.run_function, {})
    if patterns := _patterns(tensors):
        ctx._sparse_patterns = patterns
        # Each autograd function has a context class of its own, so no other is affected.
        patch.supply(type(ctx), "saved_tensors", property(_saved_sparse))
        for at in patterns:
            note_pattern(tensors[at])
    original(ctx, *tensors, **kwargs)


def _saved_sparse(ctx: Any) -> tuple[Tensor, ...]:
    return _restored(_saved_tensors.__get__(ctx), getattr(ctx, "_sparse_patterns", {}))


@feature.wrap(f"{_FRAME}.__init__" if _IS_OLD else f"{_FRAME}.save_inputs", patch.always)
def save_inputs(original: Callable[..., None], frame: Any, *args: Any, **kwargs: Any) -> None:
    """Does both for checkpointing that is not reentrant."""
    original(frame, *args, **kwargs)
    frame.recompute_fn = _recomputing(frame.recompute_fn, _patterns(args))


def run_backward(original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Does for `backward(inputs=...)` what its handler does on later versions."""
    check_graph(outputs, instances(Sparse, (args, kwargs)))
    return original(outputs, *args, **kwargs)


if _IS_OLD:
    feature.wrap("torch.autograd:_engine_run_backward")(run_backward)
