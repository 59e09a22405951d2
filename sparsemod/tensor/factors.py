"""The dtype in which two factors are multiplied."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from sparsemod.errors import unsupported
from sparsemod.kernels import derivatives
from sparsemod.pattern.caches import lasting
from sparsemod.precision import HALF_DTYPES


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


def cast_like(
    dense: Callable[..., Tensor], ours: Callable[..., Tensor], *operands: Tensor
) -> Tensor:
    """``ours(*operands)``, in the dtype that autocast gives to ``dense(*operands)``.

    Which functions it lowers or widens depends on the device and on the version, and for some also
    on what they contract. So `dense` is asked, with operands that have no elements.
    """
    if not torch._C._is_any_autocast_enabled():
        return ours(*operands)
    # A sparse operand moves to the device of a dense one.
    placed = next((each for each in operands if not hasattr(each, "_pattern")), operands[0])
    if not is_autocast(placed):
        return ours(*operands)
    dtype = _result_dtype(dense, operands, placed.device)
    with without_autocast(placed):
        if dtype is None or not dtype.is_floating_point:
            return ours(*operands)
        return ours(*[each.to(dtype) if each.is_floating_point() else each for each in operands])


def _result_dtype(
    dense: Callable[..., Tensor], operands: tuple[Tensor, ...], device: torch.device
) -> torch.dtype | None:
    """None if `dense` refuses. Our own error then names the real sizes."""
    shapes = [[1 if size == 1 else 0 for size in each.shape] for each in operands]
    with contextlib.nullcontext() if torch.compiler.is_dynamo_compiling() else lasting():
        samples = [
            torch.zeros(shape, dtype=each.dtype, device=device)
            for shape, each in zip(shapes, operands, strict=True)
        ]
        try:
            return dense(*samples).dtype
        except (RuntimeError, IndexError):
            return None


def unrounded(factor: Tensor) -> Tensor:
    """A dense factor for a product that is added to: in half precision, it would round first."""
    return derivatives.converted(factor, torch.float32) if factor.dtype in HALF_DTYPES else factor


def in_one_dtype(name: str, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both after autocast. Like a dense product, this refuses to promote them."""
    if torch._C._is_any_autocast_enabled():
        first, second = as_autocast(first), as_autocast(second)
    if (dtype := first.dtype) is not second.dtype:
        raise RuntimeError(
            f"`{name}` needs operands of the same dtype, but got {first.dtype} and {second.dtype}. "
            "Convert one of them with `.to(dtype)`."
        )
    if dtype is torch.bool:
        raise unsupported(name, "does not cover torch.bool", "Convert it with `.float()` first.")
    return first, second
