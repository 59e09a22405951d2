"""The kernels as ``torch.library`` operators, for compilers, tracers and tensor subclasses.

An operator cannot take a `Pattern`, so it takes the indices and the shape, and finds the live
pattern with its caches again. Indices that belong to none are validated on every call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sparsemod.kernels import compute
from sparsemod.kernels.checks import resized
from sparsemod.pattern import Pattern


@torch.library.custom_op("sparsemod::product", mutates_args=())
def product(
    values: Tensor, indices: Tensor, shape: Sequence[int], x: Tensor, dim: int, transpose: bool
) -> Tensor:
    return compute.product(_enter(indices, shape), values, x, dim, transpose)


@torch.library.custom_op("sparsemod::sampled", mutates_args=())
def sampled(indices: Tensor, shape: Sequence[int], a: Tensor, b: Tensor, dim: int) -> Tensor:
    return compute.sampled(_enter(indices, shape), a, b, dim)


@torch.library.custom_op("sparsemod::extremes", mutates_args=())
def extremes(
    values: Tensor, indices: Tensor, shape: Sequence[int], x: Tensor, largest: bool
) -> tuple[Tensor, Tensor]:
    return compute.extremes(_enter(indices, shape), values, x, largest)


def _enter(indices: Tensor, shape: Sequence[int]) -> Pattern:
    # PyTorch would silently take the derivative of an operator in forward mode to be zero.
    if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        raise NotImplementedError(
            "Forward-mode differentiation cannot pass through a traced or exported sparse "
            "product. Apply it to the original module, or use reverse mode."
        )
    return Pattern.owning(indices, shape)


@product.register_fake
def _fake_product(
    values: Tensor, indices: Tensor, shape: Sequence[int], x: Tensor, dim: int, transpose: bool
) -> Tensor:
    return x.new_empty(resized(x.shape, dim, shape[transpose]))


@sampled.register_fake
def _fake_sampled(indices: Tensor, shape: Sequence[int], a: Tensor, b: Tensor, dim: int) -> Tensor:
    return a.new_empty(indices.shape[1])


@extremes.register_fake
def _fake_extremes(
    values: Tensor, indices: Tensor, shape: Sequence[int], x: Tensor, largest: bool
) -> tuple[Tensor, Tensor]:
    sizes = resized(x.shape, -2, shape[0])
    return x.new_empty(sizes), x.new_empty(sizes, dtype=torch.int64)


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, indices, ctx.shape, x, ctx.dim, ctx.transpose = inputs
    ctx.save_for_backward(
        indices, values if x.requires_grad else None, x if values.requires_grad else None
    )


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    indices, values, x = ctx.saved_tensors
    grad_values = grad_x = None
    if x is not None:
        a, b = (x.conj(), grad) if ctx.transpose else (grad, x.conj())
        grad_values = sampled(indices, ctx.shape, a, b, ctx.dim)
    if values is not None:
        grad_x = product(values.conj(), indices, ctx.shape, grad, ctx.dim, not ctx.transpose)
    return grad_values, None, None, grad_x, None, None


def _save_sampled(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    indices, ctx.shape, a, b, ctx.dim = inputs
    ctx.save_for_backward(indices, a if b.requires_grad else None, b if a.requires_grad else None)


def _sampled_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    indices, a, b = ctx.saved_tensors
    grad_a = None if b is None else product(grad, indices, ctx.shape, b.conj(), ctx.dim, False)
    grad_b = None if a is None else product(grad, indices, ctx.shape, a.conj(), ctx.dim, True)
    return None, None, grad_a, grad_b, None


product.register_autograd(_product_backward, setup_context=_save_product)
sampled.register_autograd(_sampled_backward, setup_context=_save_sampled)
