"""Custom autograd functions with sparse inputs.

Autograd sums a gradient down to the shape of its input. If nnz equals the number of columns, it
would silently do so with a matrix that was meant for a sparse one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from sparsemod.integrations import patch
from sparsemod.ops.operands import as_operand, require_same_pattern, sample
from sparsemod.pattern import Pattern
from sparsemod.tensor import ON_READ_IN_FUNCTION, Sparse, describe


def note_sparse_input(tensor: Sparse) -> None:
    """Let the backward pass find the pattern. A leaf can be asked for it then."""
    if tensor.requires_grad:
        _check_backward_passes()
        node: Any = tensor.grad_fn
        if node is not None:
            node.metadata["sparsemod", tensor.output_nr] = tensor._pattern


ON_READ_IN_FUNCTION.append(note_sparse_input)


@functools.cache
def _check_backward_passes() -> None:
    patch.wrap(BackwardCFunction, "apply")(align_gradients)


def align_gradients(original: Callable[..., Any], ctx: Any, *args: Any) -> Any:
    result = original(ctx, *args)
    patterns = [_pattern_at(*edge) for edge in ctx.next_functions if edge[0] is not None]
    if not any(patterns):
        return result
    gradients = list(result) if isinstance(result, tuple) else [result]
    wanted = [at for at, is_needed in enumerate(ctx.needs_input_grad) if is_needed]
    for at, pattern in zip(wanted, patterns, strict=True):
        if pattern and at < len(gradients) and isinstance(gradients[at], Tensor):
            gradients[at] = _aligned(ctx, as_operand(gradients[at]), pattern)
    return tuple(gradients)


def _pattern_at(node: Any, output: int) -> Pattern | None:
    leaf = getattr(node, "variable", None)
    return leaf._pattern if isinstance(leaf, Sparse) else node.metadata.get(("sparsemod", output))


def _aligned(ctx: Any, gradient: Tensor, pattern: Pattern) -> Tensor:
    if isinstance(gradient, Sparse):
        require_same_pattern(ctx.name(), pattern, gradient._pattern)
        return gradient.values()
    if gradient.shape == pattern.values_shape:
        return gradient
    if gradient.shape[-len(pattern.shape) :] == pattern.shape:
        return sample(gradient.sum_to_size(pattern.shape), pattern.replica(gradient.device))
    raise RuntimeError(
        f"{ctx.name()} returned {describe(gradient)} as the gradient of a sparse tensor of "
        f"{pattern.describe()}. Return one number per entry, or the whole matrix."
    )
