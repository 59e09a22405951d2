"""The usual product, of float32 matrices on the CPU, with as little Python as it can have.

On a graph of some thousand nodes, the general route takes longer than the kernel does. Whatever is
in any way unusual, wrong shapes included, is left to that route.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._C import _dispatch_keys
from torch.autograd import Function
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from sparsemod.kernels import autograd, csr, native, portable
from sparsemod.pattern import Pattern, lasting

with lasting():  # Any other layout, device, wrapper or lazy negation adds a key.
    _USUAL_KEYS = _dispatch_keys(torch.empty(0, device="cpu"))


def matmul(pattern: Pattern, values: Tensor, x: Tensor) -> Tensor | None:
    """``A @ x``, or None if the general route has to compute it."""
    if not (_nothing_intercepts() and _is_usual(x) and x.dim() == 2 and pattern.is_matrix):
        return None
    rows, width = x.shape
    if not (rows == pattern.shape[1] and pattern.nnz and _fits(values, (pattern.nnz,))):
        return None
    if not (width > 1 and pattern.device == x.device and _has_kernel(pattern, x, width)):
        return None
    if autograd.needs_grad(values, x):
        return _apply(pattern, values, x)
    return _multiply(pattern, values, x)


def _nothing_intercepts() -> bool:
    return not (
        torch.compiler.is_dynamo_compiling()
        or autograd.is_transformed()
        or is_in_torch_dispatch_mode()
        or torch._C._is_tracing()
        or torch._C._is_any_autocast_enabled()
    )


def _is_usual(tensor: Tensor | None) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.dtype is torch.float32
        and _dispatch_keys(tensor) == _USUAL_KEYS
        and tensor.is_contiguous()
    )


def _fits(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    return _is_usual(tensor) and tensor.shape == shape


def _has_kernel(pattern: Pattern, x: Tensor, width: int) -> bool:
    return native.covers(pattern, x) or portable.is_one_panel(pattern, x, (1, width))


def _multiply(pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
    if native.library is None:
        return csr.product(pattern, values, x)
    width = x.shape[1]
    return native.product(pattern, values, x, (1, width), False, [pattern.shape[0], width])


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
        ctx.pattern, ctx.dim, ctx.transpose = pattern, -2, False
        autograd.save_partners(ctx, values, x)
        return _multiply(pattern, values, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, x = ctx.saved_tensors  # Which a hook may have exchanged for anything.
        pattern, width = ctx.pattern, grad.shape[1]
        if not (
            _nothing_intercepts()
            and not torch.is_grad_enabled()
            and _fits(grad, (pattern.shape[0], width))
            and _fits(x, (pattern.shape[1], width))
            and _fits(values, (pattern.nnz,))
        ):
            return autograd.product_gradients(ctx, values, x, grad)[:3]
        backend = native if native.covers(pattern, x) else portable
        return None, *backend.gradients(pattern, values, x, grad, (1, width), False)


# `Function.apply` only adds what `torch.func` needs.
_apply = super(Function, _Product).apply  # type: ignore[misc]
