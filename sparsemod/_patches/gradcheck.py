"""``torch.autograd.gradcheck`` and ``gradgradcheck``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_map_only

from sparsemod._patches import patch
from sparsemod._tensor import Sparse

_MODULE = "torch.autograd.gradcheck"

feature = patch.Feature("gradcheck", _MODULE, ["torch.autograd:gradcheck"])


@feature.wrap(f"{_MODULE}:_gradcheck_helper")
def check_values(
    original: Callable[..., bool], func: Any, inputs: Any, *args: Any, **kwargs: Any
) -> bool:
    """Checks the gradient of the values. It would perturb every position of the matrix."""
    inputs = inputs if isinstance(inputs, (list, tuple)) else (inputs,)

    def of_values(*given: Any) -> Any:
        pairs = zip(inputs, given, strict=True)
        results = func(
            *(old.with_values(new) if isinstance(old, Sparse) else new for old, new in pairs)
        )
        return tree_map_only(Sparse, Sparse.values, results)  # Such as gradients.

    def leaf(input: Any) -> Any:
        if not isinstance(input, Sparse):
            return input
        return input.values().detach().requires_grad_(input.requires_grad)

    return original(of_values, tuple(map(leaf, inputs)), *args, **kwargs)
