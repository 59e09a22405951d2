"""``ZeroRedundancyOptimizer``, which shares out the parameters and sends their memory."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

from sparsemod._patches import patch
from sparsemod._state.optimizer_state import check_and_claim, claim, group_of, is_claimed, stateful
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import contains_sparse
from sparsemod._tensor.tripwire import disarmed
from sparsemod.distributed._ranks import gather_notes, jointly

_ZERO = "torch.distributed.optim:ZeroRedundancyOptimizer"
feature = patch.Feature("ZeRO", "torch.distributed.optim", [f"{_ZERO}.__init__"])
feature.override(_ZERO, "_build_param_buckets", "_build_ddp_param_buckets", "_local_step")


@feature.setup
def _register_check() -> None:
    check_and_claim.register(pkgutil.resolve_name(_ZERO), _check)


def _check(zero: Any, parameters: list[Sparse]) -> None:
    """Only the rank that has a parameter's state can check it, and the others would wait for it."""
    patch.specialize(zero, _OnValues)  # Its model may have been dense when it was built.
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
def partition_values(original: Callable[..., Any], zero: Any, *args: Any, **kwargs: Any) -> Any:
    """Shows it the stored values, which are what ranks hold and buckets carry."""
    patch.specialize(zero, _OnValues)
    with disarmed():
        return original(zero, *args, **kwargs)


class _OnValues:
    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        """A copy is of the class that pickle can find."""
        return object.__new__, type(self).__bases__[1:], self.__getstate__()

    def _build_param_buckets(self: Any, **options: Any) -> None:
        with disarmed():
            super()._build_param_buckets(**options)  # type: ignore[misc]

    def _build_ddp_param_buckets(self: Any, **options: Any) -> None:
        with disarmed():
            super()._build_ddp_param_buckets(**options)  # type: ignore[misc]

    def _local_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Inside DDP's hook, a functional optimizer gets the gradients of a bucket.
        with disarmed() if self._overlap_with_ddp else contextlib.nullcontext():
            return super()._local_step(*args, **kwargs)  # type: ignore[misc]
