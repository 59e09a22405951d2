"""TorchScript, whose programs hold tensors and no patterns."""

from __future__ import annotations

from typing import Any

from torch import nn

from sparsemod._errors import unsupported
from sparsemod._patches import patch
from sparsemod._state.modules import own_sparse
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import instances
from sparsemod._tensor.sparse import describe

_RECURSIVE = "torch.jit._recursive"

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
def refuse_scripted_call(original: Any, /, *args: Any, **kwargs: Any) -> None:
    """Refuses a sparse argument. The interpreter reads sizes without an operator, and drops the
    tripwire's message."""
    raise _refusal("its argument", instances(Sparse, (args, kwargs))[0])
