"""Custom autograd functions, and what a backward pass keeps from its forward pass.

See Note [Gradients are matrices]. Autograd sums a gradient down to the shape of its input, and if
nnz equals the number of columns, it would silently do so with a matrix meant for a sparse one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_map_only

from sparsemod._ops.autograd import check_graph, for_autograd, for_python, pattern_of
from sparsemod._patches import patch
from sparsemod._pattern import Pattern
from sparsemod._tensor import Sparse
from sparsemod._tensor.changes import RECOMPUTING, clock
from sparsemod._tensor.handlers import instances
from sparsemod._tensor.sparse import describe, is_plain, note_in_graph, pattern_at, wrap
from sparsemod._torch_sparse.sources import Source
from sparsemod._torch_sparse.storage import ValuesOfLeaf

_CONTEXT = "torch.autograd.function:BackwardCFunction"
_FRAME = "torch.utils.checkpoint:_CheckpointFrame"

# PyTorch 2.13 gave the frame a method that saves its inputs, and lets handlers see `inputs=`.
_IS_OLD = torch.__version__ < "2.13"

# Newer versions have a second way into `backward`, with a list. Both look it up in one method.
_CAN_BOX = hasattr(BackwardCFunction, "apply_boxed")

feature = patch.Feature(
    "Custom autograd functions", "torch.autograd", ["torch.autograd:Function.apply"]
)


def _input_edges(ctx: Any) -> list[tuple[Any, int]]:
    return [edge for edge in ctx.next_functions if edge[0] is not None]


def _has_sparse_edge(arguments: Sequence[Any]) -> bool:
    ctx = arguments[0]
    if ctx._forward_cls.__module__.startswith("sparsemod._kernels"):  # These get plain values.
        return False
    inputs = (pattern_at(*edge) for edge in _input_edges(ctx))
    return any(inputs) or any(type(key) is tuple and key[0] == "sparsemod" for key in ctx.metadata)


def _run_on_matrices(backward: Callable[..., Any], ctx: Any, *given: Any) -> Any:
    is_boxed = _CAN_BOX and getattr(ctx._forward_cls, "boxed_grads_call", False)
    vectors = given[0] if is_boxed else given
    matrices = [for_python(vector, pattern_at(ctx, at)) for at, vector in enumerate(vectors)]
    result = backward(ctx, matrices) if is_boxed else backward(ctx, *matrices)
    gradients = list(result) if isinstance(result, tuple) else [result]
    wanted = [at for at, is_needed in enumerate(ctx.needs_input_grad) if is_needed]
    for at, edge in zip(wanted, _input_edges(ctx), strict=True):
        if at < len(gradients):
            gradients[at] = _for_input(ctx.name(), gradients[at], pattern_at(*edge))
    return tuple(gradients)


def _for_input(name: str, gradient: Any, pattern: Pattern | None) -> Any:
    if pattern and is_plain(gradient) and gradient.dim() > len(pattern.shape):
        gradient = gradient.sum_to_size(pattern.shape)  # As autograd does for a batch.
    return for_autograd(name, gradient, pattern, may_drop=True)


# Only the backward pass is sure to come through Python: `Function.apply` may be C++.
@feature.wrap(f"{_CONTEXT}.{'_get_user_fn' if _CAN_BOX else 'apply'}", _has_sparse_edge)
def with_sparse_gradients(original: Callable[..., Any], ctx: Any, *gradients: Any) -> Any:
    """Gives `backward` the gradient of a sparse output as a matrix, and takes that of a sparse
    input at its entries."""
    if _CAN_BOX:
        return functools.partial(_run_on_matrices, original(ctx))
    return _run_on_matrices(original, ctx, *gradients)


@feature.wrap("torch.autograd.function:FunctionCtx.mark_dirty")
def note_dirty(original: Callable[..., None], ctx: Any, *tensors: Any) -> None:
    """Notes the pattern of a view that is changed in place. It is the only output, and its history
    will hide the function's node."""
    original(ctx, *tensors)
    for tensor in tensors:
        if isinstance(tensor, Sparse) and tensor._is_view():
            ctx.metadata["sparsemod", 0] = tensor._pattern


module_hooks = patch.Feature(
    "Backward hooks of modules",
    "torch.utils.hooks",
    ["torch.utils.hooks:BackwardHook.setup_input_hook"],
)


@module_hooks.wrap("torch.utils.hooks:BackwardHook._apply_on_tensors")
def hook_with_matrices(original: Callable[..., Any], hooks: Any, add: Any, tensors: Any) -> Any:
    """Gives the hooks the gradients of sparse inputs and outputs as matrices."""
    patterns, are_inputs = [*map(pattern_of, tensors)], hooks.n_inputs < 0

    def adapted(hook: Callable[..., Any], at: int, is_returned: bool) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            given = tuple(map(for_python, args[at], patterns))
            result = hook(*args[:at], given, *args[at + 1 :])
            if result is None or not is_returned or len(result) != len(patterns):
                return result
            pairs = zip(result, patterns, strict=True)
            return tuple(for_autograd("A hook", *pair, may_drop=False) for pair in pairs)

        return call

    hooks.user_hooks = [adapted(each, 2 - are_inputs, are_inputs) for each in hooks.user_hooks]
    if not are_inputs:
        hooks.user_pre_hooks = [adapted(each, 1, True) for each in hooks.user_pre_hooks]
    return original(hooks, add, tensors)


# By the place of each sparse tensor, what its values lack: its pattern, and a graph's source.
Patterns = dict[int, tuple[Pattern, Source | None]]


def _patterns(values: Sequence[Any]) -> Patterns:
    found = ((at, value) for at, value in enumerate(values) if isinstance(value, Sparse))
    return {at: (value._pattern, value._source) for at, value in found}


def _restored(values: Sequence[Any], patterns: Patterns) -> tuple[Any, ...]:
    """A saved-tensor hook may give back the values in place of a sparse tensor."""
    restored = list(values)
    for at, (pattern, source) in patterns.items():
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
        restored[at]._source = source
    return tuple(restored)


def _recomputing(function: Callable[..., Any], patterns: Patterns) -> Callable[..., Any]:
    """`function`, in which a tensor refuses to be read if its pattern changes from now on."""
    moment = clock.now

    def recompute(*args: Any, **kwargs: Any) -> Any:
        token = RECOMPUTING.set(range(moment + 1, clock.now + 1))
        try:
            return function(*_restored(args, patterns), **kwargs)
        finally:
            RECOMPUTING.reset(token)

    return recompute


def _saves_sparse_or_recomputes(arguments: Sequence[Any]) -> bool:
    ctx = arguments[0]
    is_of_use = Sparse in map(type, arguments) or hasattr(ctx, "run_function")
    return is_of_use and isinstance(ctx, BackwardCFunction)


@feature.wrap("torch.autograd.function:FunctionCtx.save_for_backward", _saves_sparse_or_recomputes)
def save_for_backward(
    original: Callable[..., None], ctx: Any, *tensors: Any, **kwargs: Any
) -> None:
    """Keeps the pattern of a saved tensor through saved-tensor hooks, and lets reentrant
    checkpointing notice a change of pattern."""
    if hasattr(ctx, "run_function"):
        ctx.run_function = _recomputing(ctx.run_function, {})
    if patterns := _patterns(tensors):
        patch.specialize(ctx, _SavesSparse)
        ctx._sparse_patterns = patterns
        for at in patterns:
            note_in_graph(tensors[at])
    original(ctx, *tensors, **kwargs)


class _SavesSparse:
    @property
    def saved_tensors(self: Any) -> tuple[Tensor, ...]:
        return _restored(super().saved_tensors, self._sparse_patterns)  # type: ignore[misc]


checkpointing = patch.Feature(
    "Activation checkpointing", "torch.utils.checkpoint", ["torch.utils.checkpoint:checkpoint"]
)


@checkpointing.wrap(f"{_FRAME}.__init__" if _IS_OLD else f"{_FRAME}.save_inputs", patch.always)
def save_inputs(original: Callable[..., None], frame: Any, *args: Any, **kwargs: Any) -> None:
    """Keeps the patterns of its inputs, and lets the recomputation notice a change of pattern."""
    original(frame, *args, **kwargs)
    frame.recompute_fn = _recomputing(frame.recompute_fn, _patterns(args))


def run_backward(original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Does for `backward(inputs=...)` what its handler does on later versions."""
    args, kwargs = tree_map_only(ValuesOfLeaf, lambda each: each._graph, (args, kwargs))
    check_graph(outputs, instances(Sparse, (args, kwargs)))
    return original(outputs, *args, **kwargs)


def _has_sparse_inputs(arguments: Sequence[Any]) -> bool:
    return bool(instances(Sparse | ValuesOfLeaf, arguments))  # type: ignore[arg-type]


if _IS_OLD:
    feature.wrap("torch.autograd:_engine_run_backward", _has_sparse_inputs)(run_backward)
