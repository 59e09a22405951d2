"""FSDP. `fully_shard` shards the values, and the pattern follows them. FSDP1 refuses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from sparsemod.errors import unsupported
from sparsemod.integrations import patch
from sparsemod.tensor import Sparse
from sparsemod.tensor.containers import instances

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
    """Gives `fully_shard` the values of rank 0's pattern. It would cut the matrix by rows."""
    from sparsemod.integrations.pytorch.fsdp_follower import Follower  # It imports DTensor.

    fsdp_param._follower = Follower(fsdp_param, original, *args, **kwargs)


def _is_followed(arguments: Sequence[Any]) -> bool:
    return "_follower" in vars(arguments[0])


@feature.wrap(f"{_PARAM}.init_unsharded_param", _is_followed)
def gather_pattern(original: Any, fsdp_param: Any, *args: Any, **kwargs: Any) -> None:
    """Gathers the indices after the values. FSDP's own extension for that drops them on a single
    rank, and when it reshards to a smaller group."""
    original(fsdp_param, *args, **kwargs)
    fsdp_param._follower.gather(fsdp_param)


@feature.wrap(f"{_PARAM}.free_unsharded_param", _is_followed)
def free_pattern(original: Any, fsdp_param: Any, *args: Any, **kwargs: Any) -> None:
    """Frees them again."""
    original(fsdp_param, *args, **kwargs)
    fsdp_param._follower.free(fsdp_param)


@feature.wrap(f"{_PARAM}._get_grad_inner_tensor")
def reduce_values(original: Any, fsdp_param: Any, gradient: Sparse) -> Any:
    """Gives it the values of the gradient to reduce."""
    return original(fsdp_param, gradient.values())


@feature.wrap(f"{_PARAM}.reset_sharded_param", _is_followed)
def follow_load(original: Any, fsdp_param: Any, *args: Any, **kwargs: Any) -> None:
    """Has FSDP work out its sizes again, after a load has brought another pattern."""
    fsdp_param._follower.follow(fsdp_param)
    original(fsdp_param, *args, **kwargs)
