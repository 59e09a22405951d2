"""FSDP. `fully_shard` shards the values, and the pattern follows them. FSDP1 refuses."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from sparsemod._errors import unsupported
from sparsemod._patches import patch
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import instances

_FSDP = "torch.distributed.fsdp"
_PARAM = f"{_FSDP}._fully_shard._fsdp_param:FSDPParam"

feature = patch.Feature(
    "FSDP",
    _FSDP,
    [
        f"{_FSDP}:FullyShardedDataParallel.__init__",
        f"{_FSDP}:fully_shard",
        f"{_PARAM}.__init__",
    ],
)
feature.override(
    _PARAM,
    *("init_unsharded_param", "free_unsharded_param"),
    *("_get_grad_inner_tensor", "reset_sharded_param"),
)


@feature.wrap(f"{_FSDP}._init_utils:_verify_managed_params")
def refuse_to_flatten(original: Any, module: nn.Module, params: list[Tensor]) -> None:
    """FSDP1 would flatten the parameter into a dense buffer, and hand back a view of that."""
    managed = set(map(id, instances(Sparse, params)))
    name = next(name for name, each in module.named_parameters() if id(each) in managed)
    raise unsupported(
        "FullyShardedDataParallel",
        f"cannot shard the sparse parameter `{name}`",
        "Use `fully_shard`, or make it an ignored parameter with `ignored_states=[W]`. It then "
        "stays whole on every rank, and averaging its gradient is up to you: `all_reduce(W.grad)`.",
    )


@feature.wrap(f"{_PARAM}.__init__")
def shard_values(original: Any, fsdp_param: Any, *args: Any, **kwargs: Any) -> None:
    """Gives `fully_shard` the values of rank 0's pattern, which it would cut by rows, and has the
    indices gathered and freed with them."""
    from sparsemod.distributed._fsdp_param import SparseParam  # It imports DTensor.

    patch.specialize(fsdp_param, SparseParam)
    fsdp_param.shard_values(original, *args, **kwargs)
