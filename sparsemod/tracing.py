"""What sparse tensors need in order to pass through ``torch.compile``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._guards import TracingContext

from sparsemod.formats import exported
from sparsemod.pattern import Family, Pattern

_installers: list[Callable[[], bool]] = []


def on_first_compile(install: Callable[[], bool]) -> None:
    """Have `install` prepare the compiler for sparse tensors, and say whether it could."""
    _installers.append(install)


@functools.cache
def _compiler_is_prepared() -> bool:
    return torch.__version__ >= "2.13" and all(install() for install in _installers)


def compiler_is_inspecting() -> bool:
    """Whether the compiler itself is asking about a sparse tensor, and not the code it traces.

    It builds its graph over what C++ sees, so it must be told of the values. An older one is
    told of the matrix, and breaks its graph as it does at any sparse tensor.
    """
    if torch.compiler.is_dynamo_compiling() or TracingContext.try_get() is None:
        return False
    return _compiler_is_prepared()


def refuse_recording(recorder: str) -> NotImplementedError:
    return NotImplementedError(
        f"{recorder} cannot record a sparse tensor: the program would keep its values without "
        "their indices. Use torch.compile, or load `sparsemod.dense_state_dict(model)` into the "
        "dense model and record that."
    )


def never_compile_alone(function: Any, *, nor_callees: bool) -> None:
    """Let the compiler inline `function`, but not start a graph of its own there."""
    if hasattr(function, "__code__") and hasattr(eval_frame, "set_code_exec_strategy"):
        action = eval_frame._FrameAction
        strategy = eval_frame._FrameExecStrategy(
            action.SKIP, action.SKIP if nor_callees else action.DEFAULT
        )
        eval_frame.set_code_exec_strategy(function.__code__, strategy)


class TracedTranspose(Pattern):
    """A transposed pattern whose indices a compiled graph computes, since its origin may change.

    Products use `origin`, whose caches outlive the step, with ``values[order_back]``.
    """

    def __init__(self, origin: Pattern) -> None:
        rows, columns = origin.shape
        self.indices, self.order, self.order_back = torch.ops.sparsemod.transposed_indices(
            origin.indices, rows, columns
        )
        self.origin, self.shape, self.device = origin, torch.Size((columns, rows)), origin.device
        self.sparse_dim, self.nnz = 2, origin.nnz
        self._caches = {}

    @functools.cached_property
    def _family(self) -> Family:  # type: ignore[override]
        return Family()


@torch.library.custom_op("sparsemod::transposed_indices", mutates_args=())
def _transposed_indices(indices: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    pattern = Pattern.owning(indices, (rows, columns))
    transpose, order = pattern.transposed()
    order_back = transpose.transposed()[1]
    return transpose.copy_of_indices(), exported(order), exported(order_back)


@_transposed_indices.register_fake
def _(indices: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    order = indices.new_empty(indices.shape[1], dtype=torch.int64)
    return torch.empty_like(indices), order, torch.empty_like(order)


def transposed(pattern: Pattern) -> tuple[Pattern, Tensor]:
    """`Pattern.transposed`, as a step of the graph if there is one."""
    if not torch.compiler.is_dynamo_compiling():
        return pattern.transposed()
    transpose = TracedTranspose(pattern)
    return transpose, transpose.order
