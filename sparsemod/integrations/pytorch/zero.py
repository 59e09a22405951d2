"""``ZeroRedundancyOptimizer``, which shares out the parameters and sends their memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer

from sparsemod.integrations import patch
from sparsemod.parameter.agreement import gather_notes
from sparsemod.parameter.meetings import jointly
from sparsemod.parameter.optimizer_state import (
    check_and_claim,
    claim,
    group_of,
    is_claimed,
    stateful,
)
from sparsemod.tensor import Sparse
from sparsemod.tensor.containers import contains_sparse
from sparsemod.tensor.tripwire import disarmed

_ZERO = "torch.distributed.optim:ZeroRedundancyOptimizer"
_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook"
feature = patch.Feature("ZeRO", "torch.distributed.optim", [f"{_ZERO}.__init__"])
overlap = patch.Feature("ZeRO inside DDP's hook", _HOOKS, [f"{_HOOKS}:hook_with_zero_step"])


def is_zero_redundancy(optimizer: Optimizer) -> bool:
    """ZeRO steps through an inner optimizer, which has the state and runs the hooks too."""
    return hasattr(optimizer, "parameters_as_bucket_view")


def check(zero: Any, parameters: list[Sparse]) -> None:
    """Only the rank that has a parameter's state can check it, and the others would wait for it."""
    if zero._overlap_with_ddp:
        return
    if not all(is_claimed(zero, each, if_new=True) for each in parameters):
        inner, group = stateful(zero), zero.process_group
        jointly(
            "ZeroRedundancyOptimizer's step",
            lambda: check_and_claim(inner, [each for each in parameters if group_of(inner, each)]),
            functools.partial(gather_notes, group=group, device=parameters[0].device),
        )
    for parameter in parameters:
        claim(zero, parameter)
    if zero.parameters_as_bucket_view:
        # ZeRO broadcasts buckets that parameters are views of. A new pattern has left its bucket.
        storages = {each.untyped_storage().data_ptr() for row in zero._buckets for each in row}
        trained = (each for each in parameters if each.requires_grad)
        if any(each.untyped_storage().data_ptr() not in storages for each in trained):
            zero._build_param_buckets()


def _has_sparse(arguments: Sequence[Any]) -> bool:
    return any(contains_sparse(getattr(each, "_all_params", ())) for each in arguments)


@feature.wrap(f"{_ZERO}._partition_parameters", _has_sparse)
@feature.wrap(f"{_ZERO}._build_param_buckets", _has_sparse)
@feature.wrap(f"{_ZERO}._build_ddp_param_buckets", _has_sparse)
@overlap.wrap(f"{_HOOKS}:_perform_local_step", _has_sparse)
def on_values(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Shows it the stored values, which are what ranks hold and buckets carry."""
    with disarmed():
        return original(*args, **kwargs)
