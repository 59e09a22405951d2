"""TorchScript, whose programs hold tensors and no patterns."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from sparsemod._errors import unsupported
from sparsemod._patches import patch
from sparsemod._state.modules import own_sparse
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import instances
from sparsemod._tensor.sparse import describe
from sparsemod._torch_sparse import sources

_RECURSIVE = "torch.jit._recursive"
_SPARSE_TENSOR = "__torch__.torch_sparse.tensor.SparseTensor"

_FUNCTION_CALL, _METHOD_CALL = (
    f"torch._C:Script{kind}.__call__" for kind in ("Function", "Method")
)

feature = patch.Feature(
    "TorchScript",
    _RECURSIVE,
    ["torch.jit:script", f"{_RECURSIVE}:create_script_module", _FUNCTION_CALL, _METHOD_CALL],
)


def _sparse_attributes(module: Any) -> list[tuple[str, Sparse]]:
    named = (*own_sparse(module), *vars(module).items())
    return [(name, found) for name, value in named for found in instances(Sparse, value)]


def _refusal(what: str, tensor: Sparse) -> NotImplementedError:
    return unsupported(
        "TorchScript",
        f"would see only the values of {what}, {describe(tensor)}",
        "Use torch.compile, or give TorchScript `W.to_dense()` or `W.to_sparse_csr()`; for a whole "
        "model, load `sparsemod.dense_state_dict(model)` into the dense one.",
    )


@feature.wrap(
    f"{_RECURSIVE}:infer_concrete_type_builder",
    lambda arguments: bool(_sparse_attributes(arguments[0])),
)
def refuse_scripted_owner(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Refuses to script a module that holds a sparse tensor: `torch.jit.save` would write its raw
    values."""
    name, tensor = _sparse_attributes(module)[0]
    raise _refusal(f"`{type(module).__name__}.{name}`", tensor)


@feature.wrap(_FUNCTION_CALL, patch.has_sparse_leaves)
@feature.wrap(_METHOD_CALL, patch.has_sparse_leaves)
def scripted_call(original: Any, scripted: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Gives a parameter of the type `SparseTensor` the source of a graph, and refuses any other
    sparse argument. The interpreter reads sizes without an operator, and drops the tripwire's
    message."""
    types = {each.name: str(each.type) for each in scripted.schema.arguments}
    positional = [*types.values()][isinstance(scripted, torch.ScriptMethod) :]
    args = (*map(_as_declared, args, positional), *args[len(positional) :])
    kwargs = {name: _as_declared(value, types.get(name)) for name, value in kwargs.items()}
    if found := instances(Sparse, (args, kwargs)):
        raise _refusal("its argument", found[0])
    return original(scripted, *args, **kwargs)


def _as_declared(value: Any, declared: str | None) -> Any:
    if declared != _SPARSE_TENSOR or sources.form_of(value) != sources.SPARSE_TENSOR:
        return value
    # Unlike a copy, it lets the program write to the values.
    return value.to_torch_sparse().set_value(value.coo()[2], "coo")
