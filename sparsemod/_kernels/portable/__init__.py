"""The backend of PyTorch's own operators, for any device and dtype."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _DisableAutocast

from sparsemod._kernels.extent import Extent
from sparsemod._kernels.portable import panels
from sparsemod._pattern import Pattern
from sparsemod._pattern.core import with_plain_columns
from sparsemod._precision import widened


def product(
    pattern: Pattern, values: Tensor, x: Tensor, extent: Extent, transpose: bool, shape: list[int]
) -> Tensor:
    values, x = widened(values), widened(x)
    with _DisableAutocast():
        return shaped(panels.product(_readable(pattern), values, x, extent, transpose), shape)


def prepared_product(
    pattern: Pattern, dtype: torch.dtype, extent: Extent, transpose: bool, shape: list[int]
) -> Callable[[Tensor, Tensor], Tensor]:
    """`product` of any values and x of this kind, for as long as `pattern` lives."""
    reference: Callable[[], Any] = weakref.ref(pattern)

    def multiply(values: Tensor, x: Tensor) -> Tensor:
        result = product(reference(), values, x, extent, transpose, shape)
        return result if result.dtype is dtype else result.to(dtype)

    return multiply


def sampled(pattern: Pattern, a: Tensor, b: Tensor, extent: Extent) -> Tensor:
    a, b = widened(a), widened(b)
    with _DisableAutocast():
        return shaped(panels.sampled(_readable(pattern), a, b, extent), [pattern.nnz])


def gradients(
    pattern: Pattern, values: Tensor, x: Tensor, grad: Tensor, extent: Extent, transpose: bool
) -> tuple[Tensor, Tensor]:
    pattern, values, x, grad = _readable(pattern), widened(values), widened(x), widened(grad)
    with _DisableAutocast():
        grad_values, grad_x = panels.gradients(pattern, values, x, grad, extent, transpose)
    return shaped(grad_values, [pattern.nnz]), shaped(grad_x, x.shape)


def extremes(
    pattern: Pattern, values: Tensor, x: Tensor, extent: Extent, largest: bool, shape: list[int]
) -> tuple[Tensor, Tensor]:
    with _DisableAutocast():
        best, winners = panels.extremes(pattern, widened(values), widened(x), extent, largest)
    return shaped(best, shape), shaped(winners.long(), shape)


def _readable(pattern: Pattern) -> Pattern:
    """On an accelerator, a bitmap comes this way so seldom that it keeps no other form."""
    is_rare = pattern.is_bitmap and pattern.device.type != "cpu"
    return with_plain_columns(pattern) if is_rare else pattern


def shaped(result: Tensor, shape: Sequence[int]) -> Tensor:
    # Autograd forbids in-place changes to a view that a custom function returns.
    if result.shape != tuple(shape) or result._is_view():
        return torch.ops.aten._unsafe_view.default(result, shape)  # type: ignore[no-any-return]
    return result
