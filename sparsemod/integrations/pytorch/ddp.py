"""``DistributedDataParallel``. Its reducer sees the values; here ranks agree on the patterns."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sparsemod.errors import UnregisteredSparseWarning, unsupported, warn_caller
from sparsemod.integrations import patch
from sparsemod.integrations.pytorch import ddp_agreement
from sparsemod.modules import find_unregistered, has_sparse
from sparsemod.parameter.adoption import hold
from sparsemod.parameter.agreement import (
    adopt_from_rank_zero,
    require_agreement,
    require_sparse_everywhere,
)
from sparsemod.tensor import Sparse
from sparsemod.tensor.containers import as_values, instances
from sparsemod.tensor.tracing import uncompiled
from sparsemod.tensor.tripwire import disarmed

_MODULE = "torch.nn.parallel.distributed"
_DDP = f"{_MODULE}:DistributedDataParallel"
_JOIN = "torch.distributed.algorithms.join:Join"

feature = patch.Feature("DistributedDataParallel", _MODULE, [f"{_DDP}.__init__"])

# The functions that the constructor calls to sync the ranks are not told who is calling.
_under_construction: contextvars.ContextVar[DistributedDataParallel | None]
_under_construction = contextvars.ContextVar("ddp_under_construction", default=None)


def _sparse(named: Iterable[tuple[str, Tensor]], ignored: Container[str] = ()) -> dict[str, Sparse]:
    return {name: each for name, each in named if isinstance(each, Sparse) and name not in ignored}


def _synced(module: nn.Module, ignored: Container[str], with_buffers: bool) -> dict[str, Sparse]:
    """The sparse tensors whose values DDP copies from one rank to the others."""
    buffers = module.named_buffers() if with_buffers else ()
    return _sparse([*module.named_parameters(), *buffers], ignored)


def _wraps_any_kind_of_sparse(arguments: Sequence[Any]) -> bool:
    modules = [each for each in arguments[1:] if isinstance(each, nn.Module)]
    return any(has_sparse(module) or find_unregistered(module) for module in modules)


def _is_constructing(arguments: Sequence[Any]) -> bool:
    return _under_construction.get() is not None


@feature.wrap(f"{_DDP}.__init__", _wraps_any_kind_of_sparse)
def construct(
    original: Callable[..., None],
    ddp: DistributedDataParallel,
    module: nn.Module,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Warns of unregistered tensors, and tells the next two wraps which wrapper is being built."""
    _warn_of_unregistered(module)
    if instances(Sparse, kwargs.get("delay_all_reduce_named_params")):
        way_out = "Leave it out of that list: DDP then reduces it with the other parameters."
        raise unsupported("delay_all_reduce_named_params", "takes no sparse parameter", way_out)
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


@feature.wrap(f"{_MODULE}:_verify_param_shape_across_processes", _is_constructing)
def adopt_before_verifying(
    original: Callable[..., Any], group: Any, parameters: list[Tensor], *args: Any, **kwargs: Any
) -> Any:
    """Gives every rank the patterns of rank 0 first. This check compares only the numbers of
    values, so it would refuse another nnz and let another shape pass."""
    ddp = _under_construction.get()
    assert ddp is not None
    synced = _synced(ddp.module, ddp.parameters_to_ignore, ddp.broadcast_buffers)
    unsynced = _sparse(ddp_agreement.trained_sparse(ddp.module, parameters).items(), ignored=synced)
    if synced or unsynced:
        require_sparse_everywhere(next(iter(synced | unsynced)), group, ddp.device)
    way_out = (
        "DDP averages its gradient although it is on the ignore list: list a tied parameter "
        "under each of its names, and one of the outermost module as both 'W' and '.W'."
    )
    adopt_from_rank_zero(synced, group)
    require_agreement(unsynced, group, way_out)
    return original(group, parameters, *args, **kwargs)


def _holds_sparse_state(arguments: Sequence[Any]) -> bool:
    return any(has_sparse(each) for each in arguments if isinstance(each, nn.Module))


@feature.wrap(f"{_MODULE}:_sync_module_states", _is_constructing)
def adopt_before_syncing(original: Callable[..., None], **options: Any) -> None:
    """Does the same for buffers that only the constructor syncs. Not before this call does it show
    whether it will."""
    ignored, with_buffers = (
        options["params_and_buffers_to_ignore"],
        options.get("broadcast_buffers", True),
    )
    adopt_from_rank_zero(
        _synced(options["module"], ignored, with_buffers), options["process_group"]
    )
    original(**options)


@uncompiled
@feature.wrap(f"{_DDP}._distributed_broadcast_coalesced")
def check_buffers(
    original: Callable[..., None],
    ddp: DistributedDataParallel,
    tensors: list[Tensor],
    *args: Any,
    **kwargs: Any,
) -> None:
    """Compares the patterns of buffers before their values are synced. No rank can know that
    another has replaced a buffer."""
    ddp_agreement.check_buffers(ddp, _sparse(ddp.named_module_buffers.items()))
    original(ddp, as_values(tensors), *args, **kwargs)


@feature.wrap(f"{_DDP}._ddp_init_helper", _holds_sparse_state)
def hold_parameters(
    original: Callable[..., None],
    ddp: DistributedDataParallel,
    parameters: list[Tensor],
    *args: Any,
    **kwargs: Any,
) -> None:
    """Notes which tensors have a bucket, and how to make the buckets again. It also sees a wrapper
    that is unpickled or copied."""
    held = _synced(ddp.module, ddp.parameters_to_ignore, False) | ddp_agreement.trained_sparse(
        ddp.module, parameters
    )
    if held and ddp.mixed_precision is not None:
        problem = f"cannot serve the sparse parameter `{next(iter(held))}`"
        raise unsupported("mixed_precision", problem, "Use `torch.autocast` instead.")

    def build(ddp: DistributedDataParallel) -> None:
        original(ddp, parameters, *args, **kwargs)

    build(ddp)
    agreement = ddp_agreement.Agreement(ddp, parameters, build)
    buffers = _synced(ddp.module, ddp.parameters_to_ignore, ddp.broadcast_buffers)
    for tensor in (held | buffers).values():
        hold(tensor, agreement)


@uncompiled
@feature.wrap(f"{_DDP}._pre_forward", ddp_agreement.is_watched)
def follow_parameters(
    original: Callable[..., Any], ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any
) -> Any:
    """Compares the patterns of parameters if one has changed, and makes new buckets for another
    nnz. A forward hook would miss a direct call of `forward`."""
    ddp_agreement.agreements[ddp].before_forward()
    return original(ddp, *args, **kwargs)


@uncompiled
@feature.wrap(f"{_DDP}._post_forward", ddp_agreement.is_watched)
def check_parameters(
    original: Callable[..., Any], ddp: DistributedDataParallel, *args: Any, **kwargs: Any
) -> Any:
    """Does the same for a change during the forward pass."""
    ddp_agreement.agreements[ddp].after_forward()
    return original(ddp, *args, **kwargs)


def _joining(arguments: Sequence[Any]) -> list[ddp_agreement.Agreement]:
    wrappers = instances(DistributedDataParallel, getattr(arguments[0], "_joinables", ()))
    return [ddp_agreement.agreements[ddp] for ddp in wrappers if ddp in ddp_agreement.agreements]


def _noting_join(is_inside: bool) -> Callable[..., Any]:
    def note_join(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Notes whether nnz has to stay. A wrapper shows no sign that its `Join` has ended."""
        for agreement in _joining(args):
            agreement.is_joining = is_inside and args[0]._enable
        return original(*args, **kwargs)

    return note_join


for _name, _is_inside in {"__enter__": True, "__exit__": False}.items():
    feature.wrap(f"{_JOIN}.{_name}", lambda arguments: bool(_joining(arguments)))(
        _noting_join(_is_inside)
    )


_OVERLAP = "torch.distributed.algorithms.ddp_comm_hooks.optimizer_overlap_hooks"
overlap = patch.Feature("Optimizers inside DDP's hook", _OVERLAP)


@overlap.wrap(f"{_OVERLAP}:_OptimizerHookState.__init__", patch.always)
def step_values(original: Callable[..., None], state: Any, *args: Any, **kwargs: Any) -> None:
    """Shows its functional optimizer the values, which is what a bucket has gradients for."""
    original(state, *args, **kwargs)
    step = state.functional_optimizer.step_param

    def step_param(parameter: Tensor, gradient: Tensor | None) -> None:
        with disarmed() if isinstance(parameter, Sparse) else contextlib.nullcontext():
            step(parameter, gradient)

    state.functional_optimizer.step_param = step_param
