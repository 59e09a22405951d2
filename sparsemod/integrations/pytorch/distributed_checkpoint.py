"""``torch.distributed.checkpoint``, which takes each size from the state dict that it fills."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from sparsemod.integrations import patch
from sparsemod.integrations.pytorch import placeholders
from sparsemod.parameter.saved_state import PACKED, is_mark
from sparsemod.serialization.format1 import SUFFIXES
from sparsemod.tensor import Sparse

_PACKAGE = "torch.distributed.checkpoint"
_MODULE = f"{_PACKAGE}.state_dict"

feature = patch.Feature(
    "Distributed checkpoints",
    _MODULE,
    [f"{_MODULE}:{name}" for name in ("set_model_state_dict", "set_state_dict", "_verify_options")],
)


@feature.wrap(f"{_MODULE}:_iterate_valid_model_state", patch.holds_sparse)
def with_suffixes(
    original: Callable[..., Iterator[tuple[str, Any]]], *args: Any, **kwargs: Any
) -> Iterator[tuple[str, Any]]:
    """Lists the keys of the pattern too. Only listed keys get the prefix of a wrapper such as
    DDP back when they are loaded."""
    for key, value in original(*args, **kwargs):
        yield key, value
        for suffix in SUFFIXES if isinstance(value, Sparse) else ():
            # Not the live part, which would silently stand in for one that a checkpoint lacks.
            is_sharded = suffix == "indices" and value._pattern.is_sharded
            yield f"{key}.{suffix}", placeholders.for_indices(value) if is_sharded else object()


def _has_misfit(arguments: Sequence[Any]) -> bool:
    """Whether a whole tensor is about to be copied into a shard of ours."""
    pairs = (each for each in arguments[0].values() if type(each) is tuple)
    return any(placeholders.is_ours(pair[0]) for pair in pairs)


@feature.wrap("torch.distributed._state_dict_utils:_distribute_tensors", _has_misfit)
def cut_whole(
    original: Callable[..., None], state: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    """With `broadcast_from_rank0`, has the whole tensor cut into fresh shards. It would be copied
    into those of the old pattern, before any check."""
    for key, value in state.items():
        if type(value) is tuple and placeholders.is_ours(value[0]):
            shards, whole = value
            shards = shards.values() if isinstance(shards, Sparse) else shards
            state[key] = placeholders.like(shards, whole.shape, whole.dtype), whole
    original(state, *args, **kwargs)


def _replicated_sparse(plan: Any) -> list[str]:
    """The keys of the sparse tensors that one rank offers whole."""
    keys = {item.index.fqn for item in plan.items if item.type.name == "TENSOR"}
    return sorted(key for key in keys if all(f"{key}.{suffix}" in keys for suffix in SUFFIXES))


@feature.wrap(
    f"{_PACKAGE}.default_planner:dedup_save_plans",
    lambda arguments: any(map(_replicated_sparse, arguments[0])),
)
def keep_parts_together(
    original: Callable[..., Any], plans: list[Any], *args: Any, **kwargs: Any
) -> Any:
    """Has one rank write all keys of a sparse tensor. If ranks differ, the values of one could
    otherwise be saved with the indices of another."""
    offers = defaultdict(list)
    for rank, plan in enumerate(plans):
        for key in _replicated_sparse(plan):
            offers[key].append(rank)
    writers = {
        key + end: ranks[turn % len(ranks)]
        for turn, (key, ranks) in enumerate(offers.items())
        for end in placeholders.ENDS
    }
    plans = [
        replace(
            plan, items=[each for each in plan.items if writers.get(each.index.fqn, rank) == rank]
        )
        for rank, plan in enumerate(plans)
    ]
    return original(plans, *args, **kwargs)


def _may_hold_ours(arguments: Sequence[Any]) -> bool:
    keys = (key for key, _ in placeholders.tensors_in(list(arguments)))
    return bool(PACKED) or any(is_mark(key) or key.endswith(".indices") for key in keys)


def _has_indices(arguments: Sequence[Any]) -> bool:
    return any(key.endswith(".indices") for key, _ in placeholders.tensors_in(list(arguments)))


loading = patch.Feature(
    "Loading distributed checkpoints", _PACKAGE, [f"{_PACKAGE}:load"], _has_indices
)

_refits: ContextVar[placeholders.Refit | None] = ContextVar("refit", default=None)


@loading.wrap(f"{_PACKAGE}.state_dict_loader:_load_state_dict", _may_hold_ours)
def load(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Checks and adopts what has been read. Dense parameters are loaded in place by this call, so
    sparse ones must be too."""
    token = _refits.set(refit := placeholders.Refit())
    try:
        original(*args, **kwargs)
        refit.adopt()
    except BaseException:
        refit.undo()
        raise
    finally:
        _refits.reset(token)


@loading.wrap(f"{_PACKAGE}:DefaultLoadPlanner.set_up_planner", lambda _: _refits.get() is not None)
def fit_placeholders(
    original: Callable[..., None], planner: Any, *args: Any, **kwargs: Any
) -> None:
    """Gives values, indices and optimizer state fresh memory in the checkpoint's sizes."""
    refit = _refits.get()
    assert refit is not None
    given = dict(zip(("state_dict", "metadata"), args, strict=False)) | kwargs
    refit.fit(given["state_dict"], getattr(given.get("metadata"), "state_dict_metadata", {}))
    original(planner, *args, **kwargs)
