"""``DistributedOptimizer``, whose functional optimizers run no step hooks.

Before PyTorch 2.14 they are scripted. TorchScript reads the annotations here, so those cannot be
postponed.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import rpc

from sparsemod._errors import PatternMismatchError
from sparsemod._patches import patch
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import contains_sparse, instances
from sparsemod._tensor.sparse import describe
from sparsemod._tensor.tripwire import disarmed

_MODULE = "torch.distributed.optim.optimizer"


def _has_sparse_parameters(arguments: Sequence[Any]) -> bool:
    return contains_sparse(rref.local_value() for rref in instances(rpc.PyRRef, arguments))


feature = patch.Feature(
    "DistributedOptimizer",
    "torch.distributed.optim",
    [
        f"{_MODULE}:_ScriptLocalOptimizer.__init__",
        f"{_MODULE}:_FunctionalLocalOptimizer.__init__",
    ],
    _has_sparse_parameters,
)


class _Checked(nn.Module):
    """PyTorch's local optimizer, which rightly sees only values, behind a look at the patterns."""

    def __init__(self, local: Any, params: list[Tensor]) -> None:
        super().__init__()
        self.local = local
        self.digests = [_digest(param) for param in params]

    def step(self, autograd_ctx_id: int) -> None:
        self.checked_step(autograd_ctx_id)

    def checked_step(self, autograd_ctx_id: int) -> None:
        for param, digest in zip(self.local._local_params, self.digests, strict=True):
            if _digest(param) != digest:
                raise PatternMismatchError(
                    "DistributedOptimizer was made for another sparsity pattern than that of "
                    f"{describe(param)}. Make a new optimizer after loading or rewiring."
                )
        with disarmed():
            self.local.step(autograd_ctx_id)


def _digest(param: Tensor) -> str:
    return param._pattern.digest().hex() if isinstance(param, Sparse) else ""


def new_optimizer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Checks the patterns before each step, since functional optimizers run no step hooks."""
    with disarmed():
        local = original(*args, **kwargs).local_value()
    return rpc.RRef(_Checked(local, local._local_params))


def new_scripted_optimizer(
    original: Any, kind: type, rrefs: list[Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Checks the patterns before each step, and lets the scripted optimizer at the values."""
    remote: Any = sys.modules[_MODULE]
    params = [rref.local_value() for rref in rrefs]
    with disarmed():
        local = remote._ScriptLocalOptimizer(kind, rrefs, *args, **kwargs)
    local._local_params = [torch.empty(0)]  # Until it is scripted, which sparse tensors forbid.
    with local.compile_lock:
        checked = torch.jit.script(_Checked(local, params))
        checked.local._local_params = params
        return rpc.RRef(checked, remote._ScriptLocalOptimizerInterface)


if torch.__version__ < "2.14":
    torch.jit.export(_Checked.step)
    torch.jit.ignore(_Checked.checked_step)
    feature.wrap(f"{_MODULE}:_new_script_local_optimizer", _has_sparse_parameters)(
        new_scripted_optimizer
    )
else:
    feature.wrap(f"{_MODULE}:_new_functional_local_optimizer", _has_sparse_parameters)(
        new_optimizer
    )
