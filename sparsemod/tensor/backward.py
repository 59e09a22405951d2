"""Gradients between autograd, which has one number per entry, and Python, which has matrices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsemod.errors import PER_ENTRY_HINT, unsupported
from sparsemod.pattern import Pattern
from sparsemod.tensor.operands import as_operand, require_same_pattern, sample, values_within
from sparsemod.tensor.sparse import Sparse, as_gradient, describe, is_dtensor

Hook = Callable[[Any], Any]
_ORIGINAL = "_sparsemod_hook"


def for_python(values: Tensor | None, pattern: Pattern | None) -> Tensor | None:
    """Autograd's gradient of a tensor that has `pattern`, or that is dense."""
    if values is None or pattern is None or isinstance(values, Sparse):
        return values
    return as_gradient(values, pattern.replica(values.device))


def for_autograd(name: str, gradient: Any, pattern: Pattern | None, *, may_drop: bool) -> Any:
    """The inverse of `for_python`, for whatever `name` was given as a gradient.

    With `may_drop`, it is a derivative by every position, of which only the entries can use theirs.
    """
    if not isinstance(gradient, Tensor):
        return gradient
    if pattern is None:
        return gradient.to_dense() if isinstance(gradient, Sparse) else gradient
    gradient = as_operand(gradient)
    if isinstance(gradient, Sparse):
        require_same_pattern(name, pattern, gradient._pattern)
        return gradient.values()
    if gradient.shape != pattern.shape:
        raise ValueError(
            f"The gradient of a sparse tensor of {pattern.describe()} has that shape too, but "
            f"`{name}` came with {describe(gradient)}. {PER_ENTRY_HINT}"
        )
    if is_dtensor(gradient):
        raise unsupported(name, "takes no dense DTensor as the gradient of a sparse tensor")
    return (sample if may_drop else values_within)(gradient, pattern.replica(gradient.device))


def pattern_of(value: object) -> Pattern | None:
    return value._pattern if isinstance(value, Sparse) else None


def pattern_at(node: Any, output: int) -> Pattern | None:
    """The pattern of the tensor whose gradient arrives at this place in autograd's graph."""
    leaf = getattr(node, "variable", None)
    noted = leaf._pattern if isinstance(leaf, Sparse) else node.metadata.get(("sparsemod", output))
    return noted.get("_pattern") if isinstance(noted, dict) else noted


def with_matrices(hook: Hook, tensor: Sparse) -> Hook:
    """`hook` as autograd can call it for `tensor`."""
    attributes = vars(tensor)  # The tensor itself would make a cycle, and its pattern may change.

    @functools.wraps(hook)
    def on_values(values: Tensor | None) -> Any:
        pattern = attributes["_pattern"]
        result = hook(for_python(values, pattern))
        return for_autograd("register_hook", result, pattern, may_drop=False)

    setattr(on_values, _ORIGINAL, hook)
    return on_values


def without_matrices(hook: Hook) -> Hook:
    """The inverse of `with_matrices`."""
    return getattr(hook, _ORIGINAL, hook)  # type: ignore[no-any-return]


def batch_of(values: Tensor, pattern: Pattern) -> Tensor:
    """The batch whose items all have `pattern`, with the values that `values` stacks."""
    pattern, count = pattern.replica(values.device), len(values)

    def build() -> tuple[Pattern]:
        indices = pattern.coordinates().long()
        items = torch.arange(count, device=indices.device).repeat_interleave(pattern.nnz)
        return (
            Pattern(torch.cat([items[None], indices.repeat(1, count)]), (count, *pattern.shape)),
        )

    return as_gradient(values.flatten(0, 1), pattern.derived(("batch", count), build)[0])
