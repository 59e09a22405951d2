"""``nn.init``. All but one of its functions consult the handlers or work through them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sparsemod.integrations import patch
from sparsemod.tensor import Sparse
from sparsemod.tensor.writes import check_random_fill

feature = patch.Feature("nn.init", "torch.nn.init", ["torch.nn.init:trunc_normal_"])


@feature.wrap("torch.nn.init:_no_grad_trunc_normal_")
def trunc_normal_(
    original: Callable[..., Tensor], tensor: Sparse, *args: Any, **kwargs: Any
) -> Tensor:
    """Draws the values. On the matrix, its rejection sampling would include the zeros."""
    check_random_fill("trunc_normal", tensor)
    original(tensor.values(), *args, **kwargs)
    return tensor
