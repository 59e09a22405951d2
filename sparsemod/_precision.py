"""The dtypes in which factors are multiplied, and in which many numbers are added up."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from sparsemod._errors import (
    unsupported,
)

HALF_DTYPES = (torch.float16, torch.bfloat16)

_DOUBLE = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def widened(values: Tensor) -> Tensor:
    """Half-precision values in float32, for arithmetic that must not overflow on the way."""
    return values.float() if values.dtype in HALF_DTYPES else values


def accumulable(values: Tensor) -> Tensor:
    """`values` in a type that stays accurate when they are added one after the other.

    Scattering adds in that way, and so does the gradient of gathering, whereas a dense sum adds in
    pairs. One by one, bfloat16 stalls at 256, and float32 is off by 1% after a million terms.
    """
    values = widened(values)
    has_double = values.device.type != "mps"
    return values.to(_DOUBLE[values.dtype]) if has_double and values.dtype in _DOUBLE else values


def gathered(source: Tensor, index: Any) -> Tensor:
    """``source[index]``, with a gradient that is accurate however often an element is taken."""
    wide = accumulable(source) if source.requires_grad and torch.is_grad_enabled() else source
    taken = wide.index_select(0, index) if isinstance(index, Tensor) else wide[index]
    return taken.to(source.dtype)


def summed(values: Tensor, index: Tensor, count: int) -> Tensor:
    """The `count` sums of the `values` that have each `index`."""
    wide = accumulable(values)
    return add_at_(wide.new_zeros(count, *wide.shape[1:]), index, wide).to(values.dtype)


def add_at_(sums: Tensor, index: Tensor, terms: Tensor) -> Tensor:
    """``index_add_`` along the rows. On MPS, that of PyTorch 2.8 drops imaginary parts."""
    if sums.is_complex() and not sums.is_cpu:
        torch.view_as_real(sums).index_add_(0, index, torch.view_as_real(terms.resolve_conj()))
        return sums
    return sums.index_add_(0, index, terms)


def is_any_autocast() -> bool:
    """A quick test before `is_autocast`. PyTorch's own leaves MPS out."""
    return torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")


def is_autocast(tensor: Tensor) -> bool:
    """Whether autocast is on for the device of `tensor`."""
    kind = tensor.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    if not is_autocast(tensor):
        return contextlib.nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def as_autocast(tensor: Tensor) -> Tensor:
    """The operand of a product that autocast lowers on every device, such as ``matmul``."""
    if tensor.is_floating_point() and tensor.dtype != torch.float64 and is_autocast(tensor):
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor


def in_one_dtype(name: str, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both after autocast. Like a dense product, this refuses to promote them."""
    if is_any_autocast():
        first, second = as_autocast(first), as_autocast(second)
    if (dtype := first.dtype) is not second.dtype:
        raise RuntimeError(
            f"`{name}` needs operands of the same dtype, but got {first.dtype} and {second.dtype}. "
            "Convert one of them with `.to(dtype)`."
        )
    if dtype is torch.bool:
        raise unsupported(name, "does not cover torch.bool", "Convert it with `.float()` first.")
    return first, second
