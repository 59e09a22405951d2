"""Differentiation, and the choice between calling a kernel and calling its operator.

`product` and `sampled` are bilinear, and the derivatives of each are made of the two again, so
they can be differentiated any number of times.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from sparsemod.kernels import compute, operators
from sparsemod.pattern import Pattern

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_BREAKS_LOSE_GRADIENTS = torch.__version__ < "2.13"
_is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor


def product(pattern: Pattern, values: Tensor, x: Tensor, dim: int, transpose: bool) -> Tensor:
    if is_transformed():
        return _apply(_TransformedProduct, pattern, values, x, dim, transpose)
    if is_traced(values, x):
        return operators.product(values, pattern.indices, pattern.shape, x, dim, transpose)
    if needs_grad(values, x):
        return _Product.apply(pattern, values, x, dim, transpose)
    return compute.product(pattern, values, x, dim, transpose)


def sampled(pattern: Pattern, a: Tensor, b: Tensor, dim: int) -> Tensor:
    if is_transformed():
        return _apply(_TransformedSampled, pattern, a, b, dim)
    if is_traced(a, b):
        return operators.sampled(pattern.indices, pattern.shape, a, b, dim)
    if needs_grad(a, b):
        return _Sampled.apply(pattern, a, b, dim)
    return compute.sampled(pattern, a, b, dim)


def extremes(pattern: Pattern, values: Tensor, x: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """`compute.extremes`, which has no derivative."""
    values, x = values.detach(), x.detach()
    if is_transformed():
        return _apply(_TransformedExtremes, pattern, values, x, largest)
    return _run_extremes(pattern, values, x, largest)


def needs_grad(a: Tensor, b: Tensor) -> bool:
    return (a.requires_grad or b.requires_grad) and torch.is_grad_enabled()


def is_eager(a: Tensor, b: Tensor) -> bool:
    return not (is_transformed() or is_traced(a, b))


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced(a: Tensor, b: Tensor) -> bool:
    """Whether something must see the product as one operator, or the operands lack memory."""
    return (
        torch.compiler.is_dynamo_compiling()
        or type(a) not in _PLAIN_TYPES
        or type(b) not in _PLAIN_TYPES
        or is_in_torch_dispatch_mode()
        or torch._C._is_tracing()
        or _is_legacy_batched(a)
        or _is_legacy_batched(b)
    )


class _Product(Function):
    @staticmethod
    def forward(
        ctx: Any, pattern: Pattern, values: Tensor, x: Tensor, dim: int, transpose: bool
    ) -> Tensor:
        ctx.pattern, ctx.dim, ctx.transpose = pattern, dim, transpose
        save_partners(ctx, values, x)
        return compute.product(pattern, values, x, dim, transpose)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, x = ctx.saved_tensors
        return product_gradients(ctx, values, x, grad)


def product_gradients(ctx: Any, values: Any, x: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Both gradients in one pass, where both are wanted and nothing differentiates them."""
    if values is None or x is None or torch.is_grad_enabled() or not is_eager(grad, x):
        return _product_backward(ctx, values, x, grad)
    both = compute.gradients(ctx.pattern, values, x, grad, ctx.dim, ctx.transpose)
    return None, *both, None, None


def _product_backward(ctx: Any, values: Any, x: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """One gradient at a time, each differentiable in turn."""
    grad_values = grad_x = None
    if ctx.needs_input_grad[2]:
        grad_x = product(ctx.pattern, values.conj(), grad, ctx.dim, not ctx.transpose)
    if ctx.needs_input_grad[1]:
        a, b = (x.conj(), grad) if ctx.transpose else (grad, x.conj())
        grad_values = sampled(ctx.pattern, a, b, ctx.dim)
    return None, grad_values, grad_x, None, None


class _Sampled(Function):
    @staticmethod
    def forward(ctx: Any, pattern: Pattern, a: Tensor, b: Tensor, dim: int) -> Tensor:
        ctx.pattern, ctx.dim = pattern, dim
        save_partners(ctx, a, b)
        return compute.sampled(pattern, a, b, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        grad_a = grad_b = None
        if ctx.needs_input_grad[1]:
            grad_a = product(ctx.pattern, grad, b.conj(), ctx.dim, False)
        if ctx.needs_input_grad[2]:
            grad_b = product(ctx.pattern, grad, a.conj(), ctx.dim, True)
        return None, grad_a, grad_b, None


def save_partners(ctx: Any, a: Tensor, b: Tensor) -> None:
    """Each operand is needed only for the gradient of the other."""
    needs = ctx.needs_input_grad
    ctx.save_for_backward(a if needs[2] else None, b if needs[1] else None)


# `torch.func` asks for `setup_context`, whose mere presence makes `apply` bind a signature on
# every call. Hence a second set of functions, which ordinary training never pays for.


def _apply(function: type[Function], *inputs: Any) -> Any:
    if _BREAKS_LOSE_GRADIENTS and torch._C._dynamo.eval_frame.get_eval_frame_callback():  # type: ignore[attr-defined]
        raise NotImplementedError(
            f"On PyTorch {torch.__version__}, torch.compile can lose gradients of a torch.func "
            "transform around a sparse product. Leave it uncompiled, or use PyTorch 2.13 or later."
        )
    return _apply_eagerly(function, *inputs)


@torch._disable_dynamo  # It would trace `forward` alone, and lose the other rules.
def _apply_eagerly(function: type[Function], *inputs: Any) -> Any:
    return function.apply(*inputs)


class _TransformedProduct(Function):
    @staticmethod
    def forward(pattern: Pattern, values: Tensor, x: Tensor, dim: int, transpose: bool) -> Tensor:  # type: ignore[override]
        if is_traced(values, x):
            return operators.product(values, pattern.indices, pattern.shape, x, dim, transpose)
        return compute.product(pattern, values, x, dim, transpose)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.pattern, values, x, ctx.dim, ctx.transpose = inputs
        ctx.save_for_backward(values, x)
        ctx.save_for_forward(values, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, x = ctx.saved_tensors
        return _product_backward(ctx, values, x, grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _tangent(ctx, product, tangents, ctx.dim, ctx.transpose)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        pattern, values, x, dim, transpose = inputs
        if in_dims[1] is None:
            return product(pattern, values, x.movedim(in_dims[2], 0), dim, transpose), 0
        return torch.stack(_each(product, info, in_dims, inputs))[: info.batch_size], 0


class _TransformedSampled(_Sampled):
    @staticmethod
    def forward(pattern: Pattern, a: Tensor, b: Tensor, dim: int) -> Tensor:  # type: ignore[override]
        if is_traced(a, b):
            return operators.sampled(pattern.indices, pattern.shape, a, b, dim)
        return compute.sampled(pattern, a, b, dim)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.pattern, a, b, ctx.dim = inputs
        ctx.save_for_backward(a, b)
        ctx.save_for_forward(a, b)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _tangent(ctx, sampled, tangents, ctx.dim)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        return torch.stack(_each(sampled, info, in_dims, inputs))[: info.batch_size], 0


def _run_extremes(
    pattern: Pattern, values: Tensor, x: Tensor, largest: bool
) -> tuple[Tensor, Tensor]:
    if is_traced(values, x):
        return operators.extremes(values, pattern.indices, pattern.shape, x, largest)
    return compute.extremes(pattern, values, x, largest)


class _TransformedExtremes(Function):
    forward = staticmethod(_run_extremes)  # type: ignore[assignment]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *inputs: Any) -> tuple[Any, Any]:
        results = zip(*_each(extremes, info, in_dims, inputs), strict=True)
        return tuple(torch.stack(items)[: info.batch_size] for items in results), (0, 0)


def _tangent(
    ctx: Any, bilinear: Callable[..., Tensor], tangents: tuple[Tensor, ...], *options: Any
) -> Tensor:
    # PyTorch turns forward mode off here, which would zero the outer derivative of a nested `jvp`.
    with forward_ad._set_fwd_grad_enabled(True):
        a, b = (forward_ad.unpack_dual(saved).primal for saved in ctx.saved_tensors)
        along_a = bilinear(ctx.pattern, tangents[1], b, *options)
        return along_a + bilinear(ctx.pattern, a, tangents[2], *options)


def _each(
    function: Callable[..., Any], info: Any, in_dims: tuple[int | None, ...], inputs: Any
) -> list[Any]:
    """`function` of each item of a `vmap` batch; of zeros if there is none, for the shape."""

    def item(value: Any, dim: int | None, index: int) -> Any:
        if dim is None:
            return value
        return value.select(dim, index) if info.batch_size else value.sum(dim, dtype=value.dtype)

    return [
        function(*(item(value, dim, index) for value, dim in zip(inputs, in_dims, strict=True)))
        for index in range(max(1, info.batch_size))
    ]
