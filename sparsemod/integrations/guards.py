"""Side doors: places where PyTorch would take a sparse tensor for the vector of its values."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from sparsemod.integrations import patch
from sparsemod.integrations.imports import import_after
from sparsemod.modules import own_sparse
from sparsemod.ops.copies import make_writable
from sparsemod.tensor import Sparse, describe, sparse_leaves, unsupported
from sparsemod.tracing import never_compile_alone

_SCRIPT_WAY_OUT = (
    "Use torch.compile, or give TorchScript `W.to_dense()` or `W.to_sparse_csr()`; for a whole "
    "model, load `sparsemod.dense_state_dict(model)` into the dense one."
)


@patch.wrap(
    importlib.import_module("torch.jit._recursive"),
    "infer_concrete_type_builder",
    entry=(torch.jit, "script"),
)
def refuse_scripted_owner(
    original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    for name, value in (*own_sparse(module), *vars(module).items()):
        for leaf in sparse_leaves(value):
            owner = f"{type(module).__name__}.{name}"
            problem = f"would see only the values of `{owner}`, {describe(leaf)}"
            raise unsupported("TorchScript", problem, _SCRIPT_WAY_OUT)
    return original(module, *args, **kwargs)


def refuse_scripted_call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for value in (*args, *kwargs.values()):
        # Most arguments are plain tensors, which need no walk.
        if isinstance(value, (Sparse, list, tuple, dict)):
            for leaf in sparse_leaves(value):
                problem = f"would see only the values of its argument, {describe(leaf)}"
                raise unsupported("TorchScript", problem, _SCRIPT_WAY_OUT)
    return original(*args, **kwargs)


patch.wrap(torch._C.ScriptFunction, "__call__")(refuse_scripted_call)
patch.wrap(torch._C.ScriptMethod, "__call__")(refuse_scripted_call)


class _GuardedData:
    """``Tensor.data``, whose setter consults __torch_function__ of the target but not the value.

    On the class it still yields PyTorch's own descriptor, which other libraries compare with.
    """

    def __init__(self, original: Any) -> None:
        self._original = original

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        return self._original.__get__(tensor, owner)

    def __set__(self, tensor: Tensor, value: Any) -> None:
        if isinstance(value, Sparse) and not isinstance(tensor, Sparse):
            raise unsupported(
                "dense.data = W",
                f"would keep only the values of {describe(value)}",
                "Assign `W.to_dense()`, or replace the parameter with `SparseParameter(W)`.",
            )
        self._original.__set__(tensor, value)

    def __delete__(self, tensor: Tensor) -> None:
        self._original.__delete__(tensor)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)


never_compile_alone(_GuardedData.__get__, nor_callees=False)
never_compile_alone(_GuardedData.__set__, nor_callees=False)
patch.supply(Tensor, "data", _GuardedData(Tensor.data))


def _own_copy(module: nn.Module, name: str, tensor: Any) -> None:
    """A transpose or a row that a module registers is state: loading and training write to it."""
    make_writable(tensor)


register_module_buffer_registration_hook(_own_copy)
register_module_parameter_registration_hook(_own_copy)

import_after("torch.export._trace", "sparsemod.integrations.export")
