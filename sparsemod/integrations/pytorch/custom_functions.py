"""Custom autograd functions with sparse inputs or outputs, and the backward hooks of modules.

Autograd sums a gradient down to the shape of its input. If nnz equals the number of columns, it
would silently do so with a matrix that was meant for a sparse one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.autograd.function import BackwardCFunction

from sparsemod.integrations import patch
from sparsemod.pattern import Pattern
from sparsemod.tensor import Sparse
from sparsemod.tensor.backward import for_autograd, for_python, pattern_at, pattern_of
from sparsemod.tensor.sparse import ON_CUSTOM_FUNCTION, is_plain, note_in_graph

feature = patch.Feature("Custom autograd functions", "torch.autograd")


def note_pattern(tensor: Sparse) -> None:
    """For an input, or an output, whose node autograd has replaced."""
    if tensor.requires_grad:
        if not feature.install():
            raise feature.refusal()
        note_in_graph(tensor)


ON_CUSTOM_FUNCTION.append(note_pattern)


def _input_edges(ctx: Any) -> list[tuple[Any, int]]:
    return [edge for edge in ctx.next_functions if edge[0] is not None]


def _output_patterns(ctx: Any, count: int) -> list[Pattern | None]:
    return [pattern_at(ctx, output) for output in range(count)]


def _meets_sparse(arguments: Sequence[Any]) -> bool:
    ctx = arguments[0]
    if ctx._forward_cls.__module__.startswith("sparsemod.kernels"):  # These get plain values.
        return False
    inputs = (pattern_at(*edge) for edge in _input_edges(ctx))
    return any(inputs) or any(_output_patterns(ctx, len(arguments) - 1))


@feature.wrap("torch.autograd.function:BackwardCFunction.apply", _meets_sparse)
def with_sparse_gradients(original: Callable[..., Any], ctx: Any, *args: Any) -> Any:
    """Gives `backward` the gradient of a sparse output as a matrix, and takes that of a sparse
    input at its entries. Autograd would sum an M x N gradient down to nnz numbers."""
    result = original(ctx, *map(for_python, args, _output_patterns(ctx, len(args))))
    gradients = list(result) if isinstance(result, tuple) else [result]
    wanted = [at for at, is_needed in enumerate(ctx.needs_input_grad) if is_needed]
    for at, edge in zip(wanted, _input_edges(ctx), strict=True):
        if at < len(gradients):
            gradients[at] = _for_input(ctx.name(), gradients[at], *edge)
    return tuple(gradients)


def _meets_sparse_in_list(arguments: Sequence[Any]) -> bool:
    return _meets_sparse([arguments[0], *arguments[1]])


def with_list_of_gradients(
    original: Callable[..., Any], ctx: Any, gradients: list[Any], **options: Any
) -> Any:
    """The same for a function with `boxed_grads_call`, whose `backward` takes a list."""
    return with_sparse_gradients(
        lambda ctx, *given: original(ctx, [*given], **options), ctx, *gradients
    )


if hasattr(BackwardCFunction, "apply_boxed"):
    feature.wrap("torch.autograd.function:BackwardCFunction.apply_boxed", _meets_sparse_in_list)(
        with_list_of_gradients
    )


def _for_input(name: str, gradient: Any, node: Any, output: int) -> Any:
    pattern = pattern_at(node, output)
    if pattern and is_plain(gradient) and gradient.dim() > len(pattern.shape):
        gradient = gradient.sum_to_size(pattern.shape)  # As autograd does for a batch.
    return for_autograd(name, gradient, pattern, may_drop=True)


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
