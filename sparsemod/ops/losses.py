"""Losses and distances. Beside a dense prediction, a dense target costs nothing to speak of."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod.errors import name_of, unsupported
from sparsemod.precision import HALF_DTYPES, widened
from sparsemod.tensor import Sparse
from sparsemod.tensor.broadcasting import has_dense_peer, on_entries
from sparsemod.tensor.containers import by_position
from sparsemod.tensor.factors import cast_like
from sparsemod.tensor.handlers import implements
from sparsemod.tensor.operands import colocate
from sparsemod.tensor.table import Handler

_ZERO_BETWEEN_ZEROS = [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss]
_OTHERS = """
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cosine_similarity
    cross_entropy gaussian_nll_loss hinge_embedding_loss kl_div margin_ranking_loss
    multilabel_soft_margin_loss nll_loss pairwise_distance poisson_nll_loss soft_margin_loss
    triplet_margin_loss
""".split()


def _loss(func: Any) -> Handler:
    def handler(*args: Any, **kwargs: Any) -> Tensor:
        call, operands = by_position(func, args, kwargs)
        operands = colocate(*operands)
        largest = max(math.prod(each.shape) for each in operands if isinstance(each, Sparse))
        if has_dense_peer(largest, operands):
            dense = [each.to_dense() if isinstance(each, Sparse) else each for each in operands]
            return call(*dense)  # type: ignore[no-any-return]
        if func in _ZERO_BETWEEN_ZEROS and all(isinstance(each, Sparse) for each in operands[:2]):
            if all(kwargs.get(name) is None for name in ("weight", "size_average", "reduce")):
                return cast_like(func, partial(_between_sparse, func, **kwargs), *operands[:2])
        raise unsupported(func, "takes a sparse tensor only beside a dense one that is as large")

    return handler


def _between_sparse(
    func: Any, input: Sparse, target: Sparse, *, reduction: str, **options: Any
) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"`reduction` must be 'none', 'sum' or 'mean', but got {reduction!r}.")

    def each_loss(*pair: Tensor) -> Tensor:
        return func(*map(widened, pair), reduction="none", **options)  # type: ignore[no-any-return]

    losses = on_entries(name_of(func), each_loss, input, target)
    result = losses if reduction == "none" else getattr(losses, reduction)()
    is_half = input.dtype in HALF_DTYPES
    return result.to(torch.promote_types(input.dtype, target.dtype)) if is_half else result


for _func in (*_ZERO_BETWEEN_ZEROS, *(getattr(F, name) for name in _OTHERS)):
    implements(_func)(_loss(_func))
