"""Starting a kernel."""

from __future__ import annotations

from typing import Any

import torch
import triton.language as tl
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], like: Tensor, *arguments: Any, warps: int) -> None:
    """Triton uses the current device, which need not be that of the operands."""
    with torch.cuda.device_of(like):
        kernel[grid](*arguments, num_warps=warps, enable_fp_fusion=True)


def wide_type(x: Tensor) -> Any:
    """The type in which a kernel adds up the products of `x`."""
    return tl.float64 if x.dtype is torch.float64 else tl.float32


def new_wide(x: Tensor, *shape: int) -> Tensor:
    """Room for partial results in the `wide_type`."""
    return x.new_empty(shape, dtype=x.dtype if x.dtype is torch.float64 else torch.float32)


def power_of_two(number: int) -> int:
    """The least that holds `number`."""
    return 1 << max(number - 1, 0).bit_length()


def blocks(count: int, size: int) -> int:
    return -(-count // size)
