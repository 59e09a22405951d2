"""What sparse tensors need in order to pass through ``torch.compile`` and ``torch.export``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._guards import TracingContext

from sparsemod._pattern import Pattern
from sparsemod._pattern.caches import lasting

Function = TypeVar("Function", bound=Callable[..., Any])
Kind = TypeVar("Kind", bound=Tensor)


#: Whether the wraps are in with which the compiler can trace sparse tensors.
can_be_traced = False


def compiler_is_inspecting() -> bool:
    """Whether the compiler itself is asking about a sparse tensor, and not the code it traces.

    It builds its graph over what C++ sees, so it must be told of the values. An older one is
    told of the matrix, and breaks its graph as it does at any sparse tensor.
    """
    if torch.compiler.is_dynamo_compiling() or TracingContext.try_get() is None:
        return False
    # Export runs the traced code itself, under a fake mode, which it leaves to look at a tensor.
    if torch.compiler.is_exporting():
        return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is None
    return can_be_traced


def stand_in(cls: type[Kind], values: Tensor, pattern: Pattern) -> Kind:
    """A sparse tensor for the fake `values` of ``torch.export``, which take no other class.

    Its own storage is one number that nothing reads: handlers ask for `values()`.
    """
    with lasting():
        storage = torch.empty((), dtype=values.dtype, device=values.device)
        tensor = Tensor._make_subclass(
            cls, storage.expand(pattern.values_shape), values.requires_grad
        )
    vars(tensor).update(_pattern=pattern, _unchecked_values=lambda: values)
    return tensor


def never_compile_alone(function: Any, *, nor_callees: bool) -> None:
    """Let the compiler inline `function`, but not start a graph of its own there."""
    if hasattr(function, "__code__") and hasattr(eval_frame, "set_code_exec_strategy"):
        action = eval_frame._FrameAction
        strategy = eval_frame._FrameExecStrategy(
            action.SKIP, action.SKIP if nor_callees else action.DEFAULT
        )
        eval_frame.set_code_exec_strategy(function.__code__, strategy)


def uncompiled(function: Function) -> Function:
    """Decorate a function that the compiler is to start no graph in, nor in what it calls."""
    never_compile_alone(function, nor_callees=True)
    return function
