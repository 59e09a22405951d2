"""The autograd functions of the products. Eager mode, ``torch.func`` and the compiler share them.

`product` and `sampled` are bilinear, and the derivatives of each are made of the two again, so
they can be differentiated any number of times.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch._C._functorch import (
    TransformType,
    get_interpreter_stack,
    is_legacy_batchedtensor,
    unwrap_if_dead,
)
from torch.autograd import Function, forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from sparsemod._kernels import backends, convolutions, operators
from sparsemod._kernels.backends import check_memory
from sparsemod._kernels.portable import pairs
from sparsemod._kernels.windows import Y, others
from sparsemod._pattern import Pattern

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_BREAKS_LOSE_GRADIENTS = torch.__version__ < "2.13"


class _Positions(NamedTuple):
    """All that an operator knows of a pattern. It stands in for one in the operator's backward."""

    indices: Tensor
    shape: Sequence[int]

    def as_arguments(self) -> tuple[Tensor, Sequence[int]]:
        return self.indices, self.shape


def product(pattern: Any, values: Tensor, x: Tensor, dim: int, transpose: bool) -> Tensor:
    """``op(A)`` applied along `dim` of `x`."""
    return _run(_Product, pattern, values, x, dim, transpose)


def sampled(pattern: Any, a: Tensor, b: Tensor, dim: int) -> Tensor:
    """For each entry, the dot product of the slices of `a` at its row and `b` at its column."""
    return _run(_Sampled, pattern, a, b, dim)


def extremes(pattern: Pattern, values: Tensor, x: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """`backends.extremes`, which has no derivative."""
    return _run(_Extremes, pattern, values.detach(), x.detach(), largest)


def contraction(abc: tuple[Pattern, ...], first: Tensor, second: Tensor, wanted: int) -> Tensor:
    """`backends.contraction`: the values of a product of sparse matrices, or their gradients."""
    if not takes_functions(first):
        return pairs.contraction(abc, first, second, wanted)
    if is_in_torch_dispatch_mode():  # Checkpointing needs the same graph with and without a mode.
        return _apply_uncompiled(_Contraction, abc, first, second, wanted)
    return _run(_Contraction, abc, first, second, wanted)


def convolution(weight: Any, first: Tensor, second: Tensor, wanted: int, *windows: Any) -> Tensor:
    """`convolutions.convolution`: a convolution, or one of its gradients."""
    return _run(_Convolution, weight, first, second, wanted, *windows)


def takes_functions(operand: Tensor) -> bool:
    """Whether nothing is at work that needs PyTorch's own operators in place of these functions."""
    if is_dynamo_compiling() or type(operand) not in _PLAIN_TYPES:
        return False
    return all(each.key() != TransformType.Functionalize for each in get_interpreter_stack() or ())


def converted(operand: Tensor, dtype: torch.dtype) -> Tensor:
    """An operand in another dtype. Converting reads it, so it must have its memory."""
    if not (is_transformed() or is_traced(operand, operand)):
        check_memory(operand)
    return operand.to(dtype)


def is_differentiated(a: Tensor, b: Tensor) -> bool:
    return is_transformed() or ((a.requires_grad or b.requires_grad) and torch.is_grad_enabled())


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced(a: Tensor, b: Tensor) -> bool:
    """Whether something must see the product as one operator, or the operands lack memory."""
    return (
        is_dynamo_compiling()
        or type(a) not in _PLAIN_TYPES
        or type(b) not in _PLAIN_TYPES
        or is_in_torch_dispatch_mode()
        or torch._C._is_tracing()
        or is_legacy_batchedtensor(a)
        or is_legacy_batchedtensor(b)
    )


def is_any_watching() -> bool:
    """Whether a transform, a mode or a tracer is at work, on whatever operands."""
    return is_transformed() or is_in_torch_dispatch_mode() or torch._C._is_tracing()


def is_unobserved(a: Tensor, b: Tensor) -> bool:
    """Whether this is plain eager code, which may look at numbers to choose its way."""
    return not (is_transformed() or is_traced(a, b))


def _run(function: Any, pattern: Any, a: Tensor, b: Tensor, *options: Any) -> Any:
    if is_transformed():
        return _run_transformed(function, pattern, a, b, *options)
    if is_traced(a, b) or type(pattern) is _Positions:
        return function.operator(pattern, a, b, *options)
    if (a.requires_grad or b.requires_grad) and torch.is_grad_enabled():
        return _record(function, pattern, unwrap_if_dead(a), unwrap_if_dead(b), options)
    return function.kernel(pattern, a, b, *options)


def needed(a: Tensor, b: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Each operand is needed only for the gradient of the other."""
    return a if b.requires_grad else None, b if a.requires_grad else None


class _SparseKernel(Function):
    """Any `_Kernel`, outside transforms. What those need costs more than a small product."""

    @staticmethod
    def forward(ctx: Any, function: Any, pattern: Any, a: Tensor, b: Tensor, options: Any) -> Any:
        # Not `function` itself: the compiler of PyTorch 2.8 fails on a call of its `backward`.
        ctx.derive, ctx.pattern, ctx.options = function.backward, pattern, options
        ctx.to_save = needed(a, b)  # All that `save_for_backward` does, without our wrap of it.
        return function.kernel(pattern, a, b, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.derive(ctx, grad)[:3], None


_record = super(Function, _SparseKernel).apply  # type: ignore[misc]


def _run_transformed(function: type[Function], *inputs: Any) -> Any:
    if _BREAKS_LOSE_GRADIENTS and torch._C._dynamo.eval_frame.get_eval_frame_callback():  # type: ignore[attr-defined]
        raise NotImplementedError(
            f"On PyTorch {torch.__version__}, torch.compile can lose gradients of a torch.func "
            "transform around a sparse product. Leave it uncompiled, or use PyTorch 2.13 or later."
        )
    return _apply_uncompiled(function, *inputs)


@torch._disable_dynamo  # The compiler would trace `forward` alone, and lose the other rules.
def _apply_uncompiled(function: type[Function], *inputs: Any) -> Any:
    return function.apply(*inputs)


class _Kernel(Function):
    """A function of a pattern, two dense operands and some options."""

    kernel: Callable[..., Any]
    operator: Callable[..., Any]

    @classmethod
    def forward(cls, pattern: Any, a: Tensor, b: Tensor, *options: Any) -> Any:  # type: ignore[override]
        is_operator = is_traced(a, b) or type(pattern) is _Positions
        return (cls.operator if is_operator else cls.kernel)(pattern, a, b, *options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.pattern, a, b, *ctx.options = inputs
        ctx.save_for_backward(*needed(a, b))
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(a, b)


class _Product(_Kernel):
    kernel = staticmethod(backends.product)

    @staticmethod
    def operator(pattern: Any, values: Tensor, x: Tensor, dim: int, transpose: bool) -> Tensor:
        return operators.product(values, *pattern.as_arguments(), x, dim, transpose)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pattern, (values, x), (dim, transpose) = ctx.pattern, ctx.saved_tensors, ctx.options
        if _takes_one_pass(pattern, values, x, grad):
            return None, *backends.gradients(pattern, values, x, grad, dim, transpose), None, None
        grad_values = grad_x = None
        if values is not None:
            grad_x = product(pattern, values.conj(), grad, dim, not transpose)
        if x is not None:
            a, b = (x.conj(), grad) if transpose else (grad, x.conj())
            grad_values = sampled(pattern, a, b, dim)
        return None, grad_values, grad_x, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _tangent(ctx, product, tangents)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        pattern, values, x, dim, transpose = inputs
        if in_dims[1] is None:
            return product(pattern, values, x.movedim(in_dims[2], 0), dim, transpose), 0
        return torch.stack(_each(product, info, in_dims, inputs))[: info.batch_size], 0


class _Sampled(_Kernel):
    kernel = staticmethod(backends.sampled)

    @staticmethod
    def operator(pattern: Any, a: Tensor, b: Tensor, dim: int) -> Tensor:
        return operators.sampled(*pattern.as_arguments(), a, b, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (dim,) = ctx.saved_tensors, ctx.options
        grad_a = None if b is None else product(ctx.pattern, grad, b.conj(), dim, False)
        grad_b = None if a is None else product(ctx.pattern, grad, a.conj(), dim, True)
        return None, grad_a, grad_b, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _tangent(ctx, sampled, tangents)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        return torch.stack(_each(sampled, info, in_dims, inputs))[: info.batch_size], 0


class _Contraction(_Kernel):
    kernel = staticmethod(backends.contraction)
    operator = staticmethod(pairs.contraction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _other_two(ctx, contraction, grad, *ctx.saved_tensors)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _tangent(ctx, contraction, tangents)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        in_dims = None, *in_dims[1:]  # It has one for each of the three patterns.
        return torch.stack(_each(contraction, info, in_dims, inputs))[: info.batch_size], 0


class _Convolution(_Kernel):
    kernel = staticmethod(convolutions.convolution)

    @staticmethod
    def operator(weight: Any, *operands: Any) -> Tensor:
        return operators.convolution(*weight.as_arguments(), *operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (first, second), (wanted, *windows) = ctx.saved_tensors, ctx.options
        if wanted == Y and _takes_one_pass(ctx.pattern, first, second, grad):
            both = convolutions.gradients(ctx.pattern, first, second, grad, *windows)
            return None, *both, *[None] * len(ctx.options)
        return _other_two(ctx, convolution, grad, first, second)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _tangent(ctx, convolution, tangents)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        in_dims = *in_dims[:3], *[None] * len(inputs[3:])  # It has one for each number of a list.
        return torch.stack(_each(convolution, info, in_dims, inputs))[: info.batch_size], 0


class _Extremes(_Kernel):
    kernel = staticmethod(backends.extremes)

    @staticmethod
    def operator(pattern: Any, values: Tensor, x: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
        return operators.extremes(values, *pattern.as_arguments(), x, largest)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *inputs: Any) -> tuple[Any, Any]:
        results = zip(*_each(extremes, info, in_dims, inputs), strict=True)
        return tuple(torch.stack(items)[: info.batch_size] for items in results), (0, 0)


def _takes_one_pass(pattern: Any, values: Tensor | None, x: Tensor | None, grad: Tensor) -> bool:
    """Whether both gradients are needed, and nothing has to see how they are computed."""
    if values is None or x is None or type(pattern) is _Positions:
        return False
    return not torch.is_grad_enabled() and is_unobserved(grad, x)


def _other_two(
    ctx: Any, trilinear: Callable[..., Tensor], grad: Tensor, first: Any, second: Any
) -> tuple[Tensor | None, ...]:
    """The backward pass of a function that gives any one of three operands from the other two."""
    wanted, *options = ctx.options
    low, high = others(wanted)

    def along(target: int, at: int, other: Tensor | None) -> Tensor | None:
        if other is None:
            return None
        operands = (grad, other.conj()) if wanted < at else (other.conj(), grad)
        return trilinear(ctx.pattern, *operands, target, *options)

    return None, along(low, high, second), along(high, low, first), *[None] * len(ctx.options)


def _tangent(ctx: Any, bilinear: Callable[..., Tensor], tangents: tuple[Tensor, ...]) -> Tensor:
    # PyTorch turns forward mode off here, which would zero the outer derivative of a nested `jvp`.
    with forward_ad._set_fwd_grad_enabled(True):
        a, b = (forward_ad.unpack_dual(saved).primal for saved in ctx.saved_tensors)
        along_a = bilinear(ctx.pattern, tangents[1], b, *ctx.options)
        return along_a + bilinear(ctx.pattern, a, tangents[2], *ctx.options)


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


def _differentiate_like(function: Any, operator: Any, at: int) -> None:
    """Give `operator` the rules of `function`. Its arguments `at` and `at + 1` are the pattern."""

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        rest = (*inputs[:at], *inputs[at + 2 :])
        function.setup_context(ctx, (_Positions(*inputs[at : at + 2]), *rest), output)

    derive = function.backward  # Called on `function`, the compiler takes it for compiled autograd.

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, *rest = derive(ctx, grad)
        return *rest[:at], None, None, *rest[at:]

    operator.register_autograd(backward, setup_context=setup_context)


_differentiate_like(_Product, operators.product, at=1)
_differentiate_like(_Sampled, operators.sampled, at=0)
_differentiate_like(_Convolution, operators.convolution, at=0)
