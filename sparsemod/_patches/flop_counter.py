"""``FlopCounterMode``: a multiplication and an addition for each use of a stored entry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemod._kernels.windows import Windows
from sparsemod._patches import patch
from sparsemod._pattern.packing import shape_and_nnz


def _sampled(
    packed: Tensor, sizes: Sequence[int], a: Tensor, b: Any, dim: int, **result: Any
) -> int:
    others = list(a.shape)
    del others[dim]
    return 2 * shape_and_nnz(packed, sizes)[1] * math.prod(others)


def _product(
    values: Tensor,
    packed: Tensor,
    sizes: Sequence[int],
    x: Tensor,
    dim: int,
    *_: Any,
    **result: Any,
) -> int:
    return _sampled(packed, sizes, x, None, dim)


def _extremes(
    values: Tensor, packed: Tensor, sizes: Sequence[int], x: Tensor, *_: Any, **result: Any
) -> int:
    return _sampled(packed, sizes, x, None, -2)


def _convolution(
    packed: Tensor,
    sizes: Sequence[int],
    first: Tensor,
    batch: Tensor,
    wanted: int,
    *windows: Any,
    **result: Any,
) -> int:
    shape, nnz = shape_and_nnz(packed, sizes)
    return 2 * nnz * batch.shape[0] * math.prod(Windows(*windows).counts(shape))


def _register_formulas() -> None:
    from torch.utils.flop_counter import register_flop_formula

    formulas: list[Any] = [_sampled, _product, _extremes, _convolution]
    for formula in formulas:
        operator = getattr(torch.ops.sparsemod, formula.__name__.removeprefix("_"))
        register_flop_formula(operator, get_raw=True)(formula)


# A counter copies the formulas when it is made, which may be before the first pattern is.
patch.after_import("torch.utils.flop_counter", _register_formulas)
