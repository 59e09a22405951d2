"""Autograd. It works on the stored values, and all that it takes or gives is the matrix."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sparsemod.pattern import Pattern
from sparsemod.tensor import Sparse
from sparsemod.tensor.accumulators import check_graph
from sparsemod.tensor.backward import batch_of, for_autograd, for_python, pattern_of, with_matrices
from sparsemod.tensor.containers import contains_sparse, instances
from sparsemod.tensor.handlers import (
    getter,
    implements,
    implements_unary,
    on_storage,
    spellings,
    without_dispatch,
)
from sparsemod.tensor.operands import refuse_window
from sparsemod.tensor.sparse import is_dtensor, is_plain
from sparsemod.tensor.table import HANDLERS

_READABLE = """
    grad_fn _grad_fn grad_dtype requires_grad retains_grad is_leaf output_nr _version
    _base _backward_hooks _post_accumulate_grad_hooks _has_grad_dtype_override
""".split()
_WRITABLE = ["grad_dtype", "_backward_hooks", "_post_accumulate_grad_hooks"]
_METHODS = ["register_post_accumulate_grad_hook", "retain_grad"]

for _func in (
    *(getter(name) for name in _READABLE if hasattr(Tensor, name)),
    *(getattr(Tensor, name).__set__ for name in _WRITABLE if hasattr(Tensor, name)),
    *spellings(*_METHODS),
):
    HANDLERS[_func] = on_storage(_func)

_requires_grad_ = on_storage(Tensor.requires_grad_)
_detach_ = on_storage(Tensor.detach_)
_register_hook = on_storage(Tensor.register_hook)
_set_grad = on_storage(Tensor.grad.__set__)  # type: ignore[union-attr]
# Not `on_storage`: hooks and recomputation run inside these two, and must still see matrices.
_backward = without_dispatch(torch.autograd.backward)
_grad = without_dispatch(torch.autograd.grad)


def _check_trainable(tensor: Sparse, requires_grad: bool) -> None:
    if requires_grad and not (tensor.is_floating_point() or tensor.is_complex()):
        raise ValueError(
            f"requires_grad=True needs floating or complex values, but these are {tensor.dtype}. "
            "Convert them with `.float()` first, or leave the tensor frozen."
        )


@implements_unary(Tensor.requires_grad_)
def requires_grad_(input: Sparse, requires_grad: bool = True) -> Sparse:
    _check_trainable(input, requires_grad)
    if input._accumulated is not None and input._accumulated.requires_grad != requires_grad:
        input._accumulated.requires_grad_(requires_grad)
        input._accumulated = None
        return input
    lent = input._lent_values
    if lent is not None and lent.requires_grad:  # They are what trains; see `storage.value()`.
        lent.requires_grad_(requires_grad) if lent.is_leaf or requires_grad else detach_(input)
    else:
        _requires_grad_(input, requires_grad)
    return input


@implements_unary(*spellings("detach_"))
def detach_(input: Sparse) -> Sparse:
    if input._accumulated is not None and input._accumulated.requires_grad:
        input._accumulated.detach_()  # As `zero_grad` does after `create_graph=True`.
        input._accumulated = None
        return input
    if input._lent_values is not None and input._lent_values.requires_grad:
        input._lent_values = None
    return _detach_(input)  # type: ignore[no-any-return]


@implements(Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def set_requires_grad(input: Sparse, requires_grad: bool) -> None:
    requires_grad_(input, requires_grad)


for _name in ("grad", "_grad"):
    HANDLERS[getter(_name)] = vars(Sparse)["grad"].fget


@implements(Tensor.grad.__set__, Tensor._grad.__set__)  # type: ignore[union-attr, attr-defined]
def set_grad(input: Sparse, gradient: Tensor | None = None) -> None:
    if gradient is not None and gradient is input.grad:  # As in `W.grad *= 2`.
        return
    pattern = input._pattern
    # FSDP hands over the values that it has reduced. So does DDP, for a step in the backward pass.
    is_from_ddp = input._holders and "_in_backward_optimizers" in vars(input)
    is_reduced = is_from_ddp or (pattern.is_sharded and is_dtensor(gradient))
    if not (is_reduced and is_plain(gradient)):
        refuse_window("W.grad", gradient, pattern)
        gradient = for_autograd("W.grad = x", gradient, pattern, may_drop=False)
    _set_grad(input, gradient if gradient is None or gradient.requires_grad else gradient.detach())
    input._gradient = None


HANDLERS[Tensor.grad.__delete__] = set_grad  # type: ignore[union-attr]


@implements_unary(Tensor.register_hook)
def register_hook(input: Sparse, hook: Callable[[Tensor], Any]) -> Any:
    return _register_hook(input, with_matrices(hook, input))


def _seeds(outputs: Any, gradients: Any, is_batch: bool = False) -> Any:
    """Gradients for `outputs`. Autograd's own check would let a row pass for a matrix."""
    outputs = outputs if isinstance(outputs, (list, tuple)) else [outputs]
    if not contains_sparse([outputs, gradients]):
        return gradients
    if gradients is None:
        gradients = [None] * len(outputs)
    gradients = gradients if isinstance(gradients, (list, tuple)) else [gradients]

    def seed(output: Any, gradient: Any) -> Any:
        pattern = pattern_of(output)
        if pattern is not None and gradient is None and output.numel() > 1:
            raise RuntimeError("A sparse output is no scalar: reduce it, or pass its gradient.")
        if pattern is not None and is_batch:
            items = (gradient[at] for at in range(len(gradient)))
            return torch.stack(
                [for_autograd("grad", each, pattern, may_drop=True) for each in items]
            )
        return for_autograd("backward", gradient, pattern, may_drop=True)

    return [seed(*pair) for pair in zip(outputs, gradients, strict=True)]


def _values_of(outputs: Any) -> list[Any]:
    outputs = outputs if isinstance(outputs, (list, tuple)) else [outputs]
    with torch.enable_grad():
        return [_root(output) if isinstance(output, Sparse) else output for output in outputs]


def _root(output: Sparse) -> Any:
    # A result of `vjp`, whose graph no operator sees any more.
    if torch._C._functorch.is_dead_tensor_wrapper(output):  # type: ignore[attr-defined]
        return GradientEdge(output.grad_fn, output.output_nr)  # type: ignore[arg-type]
    return output.values()


@implements(torch.autograd.backward)
def backward(tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
    check_graph(_values_of(tensors), instances(Sparse, options.get("inputs")))
    _backward(_values_of(tensors), _seeds(tensors, grad_tensors), **options)


@implements(Tensor.backward)
def tensor_backward(input: Tensor, gradient: Any = None, **options: Any) -> None:
    backward(input, gradient, **options)


@implements(torch.autograd.grad)
def grad(outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    check_graph(_values_of(outputs), instances(Sparse, inputs))
    is_batch = options.get("is_grads_batched", False)
    seeds = _seeds(outputs, grad_outputs, is_batch)
    found = _grad(_values_of(outputs), inputs, seeds, **options)

    def result(values: Tensor | None, pattern: Pattern | None) -> Tensor | None:
        if is_batch and pattern is not None and is_plain(values):
            return batch_of(values, pattern)  # type: ignore[arg-type]
        return for_python(values, pattern)

    inputs = [inputs] if isinstance(inputs, (Tensor, GradientEdge)) else inputs
    return tuple(map(result, found, map(pattern_of, inputs)))
