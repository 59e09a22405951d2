"""Tensors that become the state of a module, and their initialization."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as hooks

from sparsemod._ops.inplace import check_random_fill
from sparsemod._ops.read_only import make_writable
from sparsemod._patches import patch
from sparsemod._state.modules import note_new_buffer
from sparsemod._tensor import Sparse
from sparsemod._tensor.changes import note_replacement
from sparsemod._tensor.handlers import contains_sparse, instances
from sparsemod._tensor.sparse import describe
from sparsemod._tensor.tripwire import extend_to_data_assignment

feature = patch.Feature("Parameters and buffers", "torch.nn", ["torch.nn:Module.to"])


def _on_registration(module: nn.Module, name: str, tensor: Any) -> None:
    make_writable(tensor)
    if isinstance(tensor, Sparse) and isinstance(tensor, nn.Parameter | nn.Buffer):
        note_replacement(module._parameters.get(name, module._buffers.get(name)), tensor)


def _on_buffer(module: nn.Module, name: str, tensor: Any) -> None:
    _on_registration(module, name, tensor)
    if isinstance(tensor, Sparse):
        tensor._is_registered = True
        note_new_buffer(module, name, tensor)


@patch.hook
def register_hooks() -> None:
    """The registration hooks of modules: a transpose or a row that becomes a parameter or buffer
    is state, which loading and training write to. One that replaces another pattern is a change."""
    hooks.register_module_buffer_registration_hook(_on_buffer)
    hooks.register_module_parameter_registration_hook(_on_registration)


def _has_sparse_buffers(arguments: Sequence[Any]) -> bool:
    return contains_sparse(arguments[0]._buffers.values())


@feature.wrap("torch.nn:Module._apply", _has_sparse_buffers)
def keep_buffers(original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Notes that a moved or cast buffer is still one. No registration hook sees it go in."""
    result = original(module, *args, **kwargs)
    for buffer in instances(Sparse, module._buffers):
        buffer._is_registered = True
    return result


def _sets_sparse_gradient(arguments: Sequence[Any]) -> bool:
    return arguments[1] == "grad" and isinstance(arguments[2], Sparse)


@feature.wrap("torch.nn:Parameter.__setattr__", _sets_sparse_gradient)
def set_dense_gradient(original: Any, dense: Tensor, name: str, gradient: Sparse) -> None:
    """Gives a dense parameter the dense form of a sparse gradient. C++ compares its size with nnz,
    and calls no operator that could trip."""
    if gradient.shape != dense.shape:
        raise RuntimeError(
            f"The gradient of {describe(dense)} needs that shape, but got {describe(gradient)}. "
            "For its stored numbers, assign its `values()`."
        )
    original(dense, name, gradient.to_dense())


initializers = patch.Feature("nn.init", "torch.nn.init", ["torch.nn.init:trunc_normal_"])


@initializers.wrap("torch.nn.init:_no_grad_trunc_normal_")
def trunc_normal_(
    original: Callable[..., Tensor], tensor: Sparse, *args: Any, **kwargs: Any
) -> Tensor:
    """Draws the values. On the matrix, its rejection sampling would include the zeros."""
    check_random_fill("trunc_normal", tensor)
    original(tensor.values(), *args, **kwargs)
    return tensor


@patch.hook
def guard_data_assignment() -> None:
    """`torch.library`: a kernel through which `dense.data = W` reaches the tripwire. Plain tensors
    do not have its dispatch key."""
    extend_to_data_assignment()
