"""``DistributedDataParallel``. Its reducer sees the values; here ranks agree on the patterns."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Container, Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel, distributed

from sparsemod.errors import UnregisteredSparseWarning, warn_caller
from sparsemod.integrations import patch, ranks
from sparsemod.modules import find_unregistered
from sparsemod.ops.collectives import require_agreement
from sparsemod.parameter import hold
from sparsemod.tensor import Sparse, contains_sparse, unsupported
from sparsemod.tracing import never_compile_alone

_ENTRY = (DistributedDataParallel, "__init__")

# The functions that the constructor calls to sync the ranks are not told who is calling.
_under_construction: contextvars.ContextVar[DistributedDataParallel | None]
_under_construction = contextvars.ContextVar("ddp_under_construction", default=None)


def _sparse(named: Iterable[tuple[str, Tensor]], ignored: Container[str] = ()) -> dict[str, Sparse]:
    return {name: each for name, each in named if isinstance(each, Sparse) and name not in ignored}


def _synced(module: nn.Module, ignored: Container[str], with_buffers: bool) -> dict[str, Sparse]:
    """The sparse tensors whose values DDP copies from one rank to the others."""
    buffers = module.named_buffers() if with_buffers else ()
    return _sparse([*module.named_parameters(), *buffers], ignored)


def _trained(module: nn.Module, parameters: list[Tensor]) -> dict[str, Sparse]:
    """The sparse ones among the reducer's `parameters`, which the ignore list can disagree with."""
    trained = set(map(id, parameters))
    return _sparse((name, each) for name, each in module.named_parameters() if id(each) in trained)


@patch.wrap(DistributedDataParallel, "__init__")
def construct(
    original: Callable[..., None],
    ddp: DistributedDataParallel,
    module: nn.Module,
    *args: Any,
    **kwargs: Any,
) -> None:
    if isinstance(module, nn.Module):
        _warn_of_unregistered(module)
    token = _under_construction.set(ddp)
    try:
        original(ddp, module, *args, **kwargs)
    finally:
        _under_construction.reset(token)


def _warn_of_unregistered(module: nn.Module) -> None:
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    names = [name for name in find_unregistered(module) if name not in ignored]
    if names:
        warn_caller(
            f"{type(module).__name__} holds sparse tensors that DistributedDataParallel cannot "
            f"keep equal across ranks: {', '.join(names)}. Wrap each in `SparseParameter` or "
            "`SparseBuffer`, or call `sparsemod.register_sparse(model)` before wrapping.",
            UnregisteredSparseWarning,
        )


@patch.wrap(distributed, "_verify_param_shape_across_processes", entry=_ENTRY)
def adopt_before_verifying(
    original: Callable[..., Any], group: Any, parameters: list[Tensor], *args: Any, **kwargs: Any
) -> Any:
    """To DDP's own check, another nnz is another shape, and another ``(M, N)`` is none."""
    ddp = _under_construction.get()
    if ddp is not None:
        synced = _synced(ddp.module, ddp.parameters_to_ignore, ddp.broadcast_buffers)
        unsynced = _sparse(_trained(ddp.module, parameters).items(), ignored=synced)
        if synced or unsynced:
            ranks.require_sparse_everywhere(next(iter(synced | unsynced)), group, ddp.device)
        way_out = (
            "DDP averages its gradient although it is on the ignore list: list a tied parameter "
            "under each of its names, and one of the outermost module as both 'W' and '.W'."
        )
        ranks.adopt_from_rank_zero(synced, group)
        require_agreement(unsynced, group, way_out)
    return original(group, parameters, *args, **kwargs)


@patch.wrap(distributed, "_sync_module_states", entry=_ENTRY)
def sync_states(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """DDP copies all values here: once when it is built, and again at the end of a `Join`."""
    ignored, group = kwargs["params_and_buffers_to_ignore"], kwargs["process_group"]
    tensors = _synced(kwargs["module"], ignored, kwargs.get("broadcast_buffers", True))
    if _under_construction.get() is None:
        require_agreement(tensors, group, "Change a pattern on all ranks at once.")
    else:  # Only now is it known whether buffers that no forward pass syncs are synced once.
        ranks.adopt_from_rank_zero(tensors, group)
    original(*args, **kwargs)


@patch.wrap(DistributedDataParallel, "_distributed_broadcast_coalesced", entry=_ENTRY)
def check_buffers(
    original: Callable[..., None],
    ddp: DistributedDataParallel,
    tensors: list[Tensor],
    *args: Any,
    **kwargs: Any,
) -> None:
    """No rank can know that another has replaced a buffer, so they compare on every sync."""
    if contains_sparse(tensors):
        way_out = (
            "Give the buffer one pattern everywhere, or keep it local to each rank with "
            "`broadcast_buffers=False` or DDP's ignore list."
        )
        require_agreement(_sparse(ddp.named_module_buffers.items()), ddp.process_group, way_out)
    original(ddp, tensors, *args, **kwargs)


never_compile_alone(check_buffers, nor_callees=True)


@patch.wrap(DistributedDataParallel, "_ddp_init_helper", entry=_ENTRY)
def hold_parameters(
    original: Callable[..., None],
    ddp: DistributedDataParallel,
    parameters: list[Tensor],
    *args: Any,
    **kwargs: Any,
) -> None:
    """The reducer is built here, also for a wrapper that is unpickled or copied."""
    held = _synced(ddp.module, ddp.parameters_to_ignore, False) | _trained(ddp.module, parameters)
    if held and ddp.mixed_precision is not None:
        problem = f"cannot serve the sparse parameter `{next(iter(held))}`"
        raise unsupported("mixed_precision", problem, "Use `torch.autocast` instead.")
    original(ddp, parameters, *args, **kwargs)
    buffers = _synced(ddp.module, ddp.parameters_to_ignore, ddp.broadcast_buffers)
    for tensor in (held | buffers).values():
        hold(tensor, ddp)


@patch.wrap(DistributedDataParallel, "_register_delay_all_reduce_hook")
def refuse_delay(
    original: Callable[..., None], ddp: DistributedDataParallel, *args: Any, **kwargs: Any
) -> None:
    if contains_sparse(ddp._delay_all_reduce_params):
        way_out = "Leave it out of that list: DDP then reduces it with the other parameters."
        raise unsupported("delay_all_reduce_named_params", "takes no sparse parameter", way_out)
    original(ddp, *args, **kwargs)
