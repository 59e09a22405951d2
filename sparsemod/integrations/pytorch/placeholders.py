"""The tensors of a state dict that a distributed checkpoint is read into.

They change in place, since planners may work on a copy of the dict that the caller will load.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsemod.integrations.pytorch.state_owners import owner_of
from sparsemod.parameter.adoption import replacing_data, take_at_once
from sparsemod.parameter.saved_state import DIGEST, PACKED, is_mark
from sparsemod.pattern.caches import lasting
from sparsemod.serialization.format1 import SUFFIXES
from sparsemod.tensor import Sparse
from sparsemod.tensor.sparse import is_dtensor

ENDS = ("", *(f".{suffix}" for suffix in SUFFIXES))
_FOR_INDICES = "_sparsemod_for_indices"


def like(old: Any, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor of another size, which is placed as `old` is."""
    with lasting():
        if not is_dtensor(old):
            return torch.empty(size, dtype=dtype, device=old.device)
        from sparsemod.distributed import meshes  # It imports DTensor, which is slow.

        mesh, dim, local = old.device_mesh, old.placements[-1].dim, list(size)
        local[dim] = len(meshes.share(size[dim], mesh))
        return meshes.as_dtensor(
            torch.empty(local, dtype=dtype, device=old.device), mesh, dim, size[dim]
        )


def for_indices(W: Any) -> Tensor:
    """Something without entries that is sharded as the indices of `W` are."""
    from sparsemod.distributed import meshes

    empty = torch.empty(W.sparse_dim(), 0, dtype=torch.int64, device=W.device)
    result = meshes.as_dtensor(empty, W.device_mesh, 1, 0)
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


def _set(tensor: Tensor, data: Tensor) -> None:
    take_at_once(replacing_data(tensor, data), keeping=tensor.detach())


class Refit:
    """What one call of ``load`` has changed."""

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
                    _set(parts[3], parts[3].clone())
        for key, size in sizes.items():
            tensor = tensors[key]
            is_resized = tensor.shape[:1] != size[:1] and tensor.dim() == len(size)
            if is_mark(key) or (
                is_resized and (tensor in PACKED or _is_state_of_sparse(key, size, saved))
            ):
                self._refit(tensor, size, tensor.dtype)

    def _refit(self, tensor: Tensor, size: Sequence[int], dtype: torch.dtype) -> None:
        self._originals.setdefault(tensor, tensor.detach())
        _set(tensor, like(tensor, size, dtype))

    def adopt(self) -> None:
        """Load each sparse tensor into its module. Its part of the state dict aliases it again."""
        owned = {key: parts for key, parts in self._parts.items() if owner_of(parts[0])}
        loaded = {key: [part.detach() for part in parts] for key, parts in owned.items()}
        for *_, digest in owned.values():  # A foreign one would tell its tensor that it is spoiled.
            _set(digest, self._originals[digest])
        for key, parts in owned.items():
            module, name = owner_of(parts[0])  # type: ignore[misc]
            state = {name + end: part for end, part in zip(ENDS, loaded[key], strict=True)}
            try:
                nn.Module.load_state_dict(module, state, strict=False)
            except RuntimeError as error:
                raise RuntimeError(f'"{key}" does not load. {error}') from error
            _set(parts[0], getattr(module, name)._unchecked_values().detach())
            _set(parts[3], loaded.pop(key)[3])
            for part in parts:
                self._originals.pop(part, None)

    def undo(self) -> None:
        for tensor, original in self._originals.items():
            _set(tensor, original)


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
