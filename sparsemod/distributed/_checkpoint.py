"""``torch.distributed.checkpoint``, which takes each size from the state dict that it fills."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sparsemod._patches import patch
from sparsemod._patches.state_dict import owner_of
from sparsemod._pattern.caches import lasting
from sparsemod._state.change import set_raw_data
from sparsemod._state.saved_state import DIGEST, PACKED, is_mark
from sparsemod._tensor import Sparse
from sparsemod._tensor.sparse import is_dtensor
from sparsemod.serialization._format1 import SUFFIXES

_PACKAGE = "torch.distributed.checkpoint"
_MODULE = f"{_PACKAGE}.state_dict"

feature = patch.Feature(
    "Distributed checkpoints",
    _MODULE,
    [f"{_MODULE}:{name}" for name in ("set_model_state_dict", "set_state_dict", "_verify_options")],
)

ENDS = ("", *(f".{suffix}" for suffix in SUFFIXES))
_FOR_INDICES = "_sparsemod_for_indices"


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
            yield f"{key}.{suffix}", for_indices(value) if is_sharded else object()


def _has_misfit(arguments: Sequence[Any]) -> bool:
    """Whether a whole tensor is about to be copied into a shard of ours."""
    pairs = (each for each in arguments[0].values() if type(each) is tuple)
    return any(is_ours(pair[0]) for pair in pairs)


@feature.wrap("torch.distributed._state_dict_utils:_distribute_tensors", _has_misfit)
def cut_whole(
    original: Callable[..., None], state: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    """With `broadcast_from_rank0`, has the whole tensor cut into fresh shards. It would be copied
    into those of the old pattern, before any check."""
    for key, value in state.items():
        if type(value) is tuple and is_ours(value[0]):
            shards, whole = value
            shards = shards.values() if isinstance(shards, Sparse) else shards
            state[key] = like(shards, whole.shape, whole.dtype), whole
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
        for end in ENDS
    }
    plans = [
        replace(
            plan, items=[each for each in plan.items if writers.get(each.index.fqn, rank) == rank]
        )
        for rank, plan in enumerate(plans)
    ]
    return original(plans, *args, **kwargs)


def _may_hold_ours(arguments: Sequence[Any]) -> bool:
    keys = (key for key, _ in tensors_in(list(arguments)))
    return bool(PACKED) or any(is_mark(key) or key.endswith(".indices") for key in keys)


def _has_indices(arguments: Sequence[Any]) -> bool:
    return any(key.endswith(".indices") for key, _ in tensors_in(list(arguments)))


loading = patch.Feature(
    "Loading distributed checkpoints", _PACKAGE, [f"{_PACKAGE}:load"], _has_indices
)


_refits: ContextVar[Refit | None] = ContextVar("refit", default=None)


@loading.wrap(f"{_PACKAGE}.state_dict_loader:_load_state_dict", _may_hold_ours)
def load(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Checks and adopts what has been read. Dense parameters are loaded in place by this call, so
    sparse ones must be too."""
    token = _refits.set(refit := Refit())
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


def like(old: Any, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor of another size, which is placed as `old` is."""
    with lasting():
        if not is_dtensor(old):
            return torch.empty(size, dtype=dtype, device=old.device)
        from sparsemod.distributed import _meshes

        mesh, dim, local = old.device_mesh, old.placements[-1].dim, list(size)
        local[dim] = len(_meshes.share(size[dim], mesh))
        return _meshes.as_dtensor(
            torch.empty(local, dtype=dtype, device=old.device), mesh, dim, size[dim]
        )


def for_indices(W: Any) -> Tensor:
    """Something without entries that is sharded as the indices of `W` are."""
    from sparsemod.distributed import _meshes

    empty = torch.empty(W.sparse_dim(), 0, dtype=torch.int64, device=W.device)
    result = _meshes.as_dtensor(empty, W.device_mesh, 1, 0)
    setattr(result, _FOR_INDICES, True)
    return result


def is_ours(tensor: Any) -> bool:
    """Whether the size of this DTensor depends on a pattern."""
    return isinstance(tensor, Sparse) or hasattr(tensor, _FOR_INDICES) or tensor in PACKED


def tensors_in(tree: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Under the keys that a checkpoint gives them."""
    for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, (Mapping, list)):
            yield from tensors_in(value, f"{prefix}{key}.")


class Refit:
    """What one call of ``load`` has changed in the state dict that it reads into.

    Its tensors change in place, since planners may work on a copy of the dict.
    """

    def __init__(self) -> None:
        self._originals: dict[Tensor, Tensor] = {}
        self._parts: dict[str, list[Tensor]] = {}

    def fit(self, state_dict: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        _expect_saved_state(state_dict, saved)
        tensors = dict(tensors_in(state_dict))
        sizes = {key: saved[key].size for key in tensors if hasattr(saved.get(key), "size")}
        for key in sorted(sizes):
            if all(key + end in tensors for end in ENDS) and f"{key}.indices" in sizes:
                self._parts[key] = parts = [tensors[key + end] for end in ENDS]
                _check_sizes(key, parts, sizes[key], sizes[f"{key}.indices"])
                # Fresh even for the same size, so that nothing unchecked reaches the model.
                self._refit(parts[0], sizes[key], parts[0].dtype)
                self._refit(
                    parts[1], sizes[f"{key}.indices"], saved[f"{key}.indices"].properties.dtype
                )
                self._originals.setdefault(parts[3], parts[3].detach())
                with lasting():
                    set_raw_data(parts[3], parts[3].clone())
        for key, size in sizes.items():
            tensor = tensors[key]
            is_resized = tensor.shape[:1] != size[:1] and tensor.dim() == len(size)
            if is_mark(key) or (
                is_resized and (tensor in PACKED or _is_state_of_sparse(key, size, saved))
            ):
                self._refit(tensor, size, tensor.dtype)

    def _refit(self, tensor: Tensor, size: Sequence[int], dtype: torch.dtype) -> None:
        self._originals.setdefault(tensor, tensor.detach())
        set_raw_data(tensor, like(tensor, size, dtype))

    def adopt(self) -> None:
        """Load each sparse tensor into its module. Its part of the state dict aliases it again."""
        owned = {key: parts for key, parts in self._parts.items() if owner_of(parts[0])}
        loaded = {key: [part.detach() for part in parts] for key, parts in owned.items()}
        for *_, digest in owned.values():  # A foreign one would tell its tensor that it is spoiled.
            set_raw_data(digest, self._originals[digest])
        for key, parts in owned.items():
            module, name = owner_of(parts[0])  # type: ignore[misc]
            state = {name + end: part for end, part in zip(ENDS, loaded[key], strict=True)}
            try:
                nn.Module.load_state_dict(module, state, strict=False)
            except RuntimeError as error:
                raise RuntimeError(f'"{key}" does not load. {error}') from error
            set_raw_data(parts[0], getattr(module, name)._unchecked_values().detach())
            set_raw_data(parts[3], loaded.pop(key)[3])
            for part in parts:
                self._originals.pop(part, None)

    def undo(self) -> None:
        for tensor, original in self._originals.items():
            set_raw_data(tensor, original)


def _expect_saved_state(tree: Any, saved: Mapping[str, Any], prefix: str = "") -> None:
    """Make room for an optimizer's state as earlier releases saved it: without the digest of its
    pattern, so that it loads unchecked, and for Adafactor with a variance for each entry."""
    if isinstance(tree, dict) and DIGEST in tree and f"{prefix}variance" in saved:
        if "row_var" in tree and "col_var" in tree:
            del tree["col_var"]
            tree["variance"] = tree.pop("row_var").new_empty(saved[f"{prefix}variance"].size)
    for key, value in [*(tree.items() if isinstance(tree, Mapping) else enumerate(tree))]:
        if isinstance(value, (Mapping, list)):
            _expect_saved_state(value, saved, f"{prefix}{key}.")
        elif saved and is_mark(key) and f"{prefix}{key}" not in saved:
            del tree[key]


def _check_sizes(key: str, parts: list[Tensor], values: torch.Size, indices: torch.Size) -> None:
    """Before any memory is taken for them."""
    old_values, old_indices, shape, _ = parts
    fits = len(values) == old_values.dim() and indices == (len(old_indices), *values[:1])
    fits = fits and values[1:] == old_values.shape[1:]
    if not fits or not (shape.is_meta or math.prod(values) <= math.prod(shape.tolist())):
        raise ValueError(
            f'The checkpoint has values of shape {tuple(values)} for "{key}", and indices of shape '
            f"{tuple(indices)}. They do not fit each other or the model: it is damaged, or of "
            "another model."
        )


def _is_state_of_sparse(key: str, size: torch.Size, saved: Mapping[str, Any]) -> bool:
    """For copies of an optimizer's state, which are called ``...state.<parameter>.<name>``."""
    _, is_state, name = f".{key}".rpartition(".state.")
    wanted = f".{name.rpartition('.')[0]}.indices"
    return bool(is_state) and any(
        f".{other}".endswith(wanted) and getattr(entry, "size", ())[1:] == size[:1]
        for other, entry in saved.items()
    )
