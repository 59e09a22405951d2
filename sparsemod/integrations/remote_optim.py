"""``DistributedOptimizer``, which compiles its optimizers with TorchScript on the owner.

TorchScript reads the annotations here, so they cannot be postponed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed import rpc
from torch.distributed.optim import optimizer as remote

from sparsemod.errors import PatternMismatchError
from sparsemod.integrations import patch
from sparsemod.parameter import is_same_pattern
from sparsemod.tensor import Sparse, contains_sparse, describe


class _Checked:
    """PyTorch's own local optimizer, run by Python, which knows the patterns."""

    def __init__(self, local: Any) -> None:
        self.local = local
        self.patterns = {W: W._pattern for W in local._local_params if isinstance(W, Sparse)}

    def step(self, context_id: int) -> None:
        for W, pattern in self.patterns.items():
            if self.local.optim.state.get(W) and not is_same_pattern(pattern, W._pattern):
                raise PatternMismatchError(
                    f"DistributedOptimizer has state from another sparsity pattern for "
                    f"{describe(W)}. Make a new optimizer after loading or rewiring."
                )
            self.patterns[W] = W._pattern
        self.local.step(context_id)


class _ScriptFacade(nn.Module):
    """The caller invokes `step` from TorchScript, which cannot hold a Python object."""

    def __init__(self, optimizer: _Checked) -> None:
        super().__init__()
        self.carrier = torch.empty(0)  # But a tensor keeps its Python attributes.
        vars(self.carrier)["optimizer"] = optimizer

    @torch.jit.export
    def step(self, autograd_ctx_id: int) -> None:
        self.step_in_python(autograd_ctx_id)

    @torch.jit.ignore
    def step_in_python(self, context_id: int) -> None:
        vars(self.carrier)["optimizer"].step(context_id)


@patch.wrap(remote, "_new_script_local_optimizer")
def new_optimizer(
    original: Callable[..., Any], kind: type, rrefs: list[Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not contains_sparse([rref.local_value() for rref in rrefs]):
        return original(kind, rrefs, *args, **kwargs)
    local = remote._ScriptLocalOptimizer(kind, rrefs, *args, **kwargs)
    with local.compile_lock:
        facade = torch.jit.script(_ScriptFacade(_Checked(local)))
        return rpc.RRef(facade, remote._ScriptLocalOptimizerInterface)
