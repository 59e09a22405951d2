"""``DistributedOptimizer``, whose functional optimizers run no step hooks.

Before PyTorch 2.14 they are scripted. TorchScript reads the annotations here, so those cannot be
postponed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import rpc
from torch.distributed.optim import optimizer as remote

from sparsemod.errors import PatternMismatchError
from sparsemod.integrations import patch
from sparsemod.tensor import Sparse, contains_sparse, describe


class _Checked(nn.Module):
    """PyTorch's local optimizer, which rightly sees only values, behind a look at the patterns."""

    def __init__(self, local: Any, params: list[Tensor]) -> None:
        super().__init__()
        self.local = local
        self.digests = [_digest(param) for param in params]

    @torch.jit.export
    def step(self, autograd_ctx_id: int) -> None:
        self.check(self.local._local_params, self.digests)
        self.local.step(autograd_ctx_id)

    @torch.jit.ignore
    def check(self, params: list[Tensor], digests: list[str]) -> None:
        for param, digest in zip(params, digests, strict=True):
            if _digest(param) != digest:
                raise PatternMismatchError(
                    "DistributedOptimizer was made for another sparsity pattern than that of "
                    f"{describe(param)}. Make a new optimizer after loading or rewiring."
                )


def _digest(param: Tensor) -> str:
    return param._pattern.digest().hex() if isinstance(param, Sparse) else ""


def new_optimizer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    rref = original(*args, **kwargs)
    local = rref.local_value()
    params = local._local_params
    return rpc.RRef(_Checked(local, params)) if contains_sparse(params) else rref


def new_scripted_optimizer(
    original: Callable[..., Any], kind: type, rrefs: list[Any], /, *args: Any, **kwargs: Any
) -> Any:
    params = [rref.local_value() for rref in rrefs]
    if not contains_sparse(params):
        return original(kind, rrefs, *args, **kwargs)
    local = remote._ScriptLocalOptimizer(kind, rrefs, *args, **kwargs)
    local._local_params = [torch.empty(0)]  # Until it is scripted, which sparse tensors forbid.
    with local.compile_lock:
        checked = torch.jit.script(_Checked(local, params))
        checked.local._local_params = params
        return rpc.RRef(checked, remote._ScriptLocalOptimizerInterface)


if hasattr(remote, "_new_script_local_optimizer"):
    patch.wrap(remote, "_new_script_local_optimizer")(new_scripted_optimizer)
else:
    patch.wrap(remote, "_new_functional_local_optimizer")(new_optimizer)
