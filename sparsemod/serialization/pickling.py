"""Pickling and copying.

Pickles name `rebuild` and pass its arguments by position, so both are part of the stored format.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemod.pattern import Pattern
from sparsemod.pattern.checks import check_backed, check_sizes
from sparsemod.pattern.core import UnknownPattern, from_stored
from sparsemod.tensor import Sparse
from sparsemod.tensor.handlers import implements
from sparsemod.tensor.sparse import is_plain, own

# Attributes that describe this very object, and not the matrix.
_LOCAL = (
    *("_pattern", "_holders", "_stands_for_view", "_rewirings"),
    *("_change", "_digests", "_lent_values"),
    *("_acts_as_state", "_gradient", "_accumulated", "_absent", "_alias_of"),
)


def attributes(tensor: Sparse) -> dict[str, Any]:
    """What travels beside the matrix: its role as a parameter or buffer, and users' attributes."""
    names = (name for name in vars(tensor) if name not in _LOCAL)
    state = {name: vars(tensor)[name] for name in names if not name.startswith("_dynamo")}
    if tensor._origin is not None:  # Whoever gets the copy has not been warned.
        state["_origin"] = {**tensor._origin, "warned": []}
    return state


def received_pattern(
    values: Tensor, indices: Tensor, shape: Sequence[int], *, copy: bool = True
) -> Pattern:
    """Check indices that came from a file or another process, and put them beside `values`."""
    check_sizes(shape)
    check_backed(indices, "The index tensor", copies=len(shape))
    if indices.is_meta:
        pattern: Pattern = UnknownPattern(shape, *indices.shape)
    else:
        pattern = from_stored(indices, shape, copy=copy).to(values.device)
    if not is_plain(values) or values.shape != pattern.values_shape:
        raise ValueError(
            f"A stored sparse tensor of {pattern.describe()} needs dense values of shape "
            f"{pattern.values_shape}, but has {tuple(values.shape)}. It is damaged."
        )
    return pattern


def rebuild(
    values: Tensor,
    indices: Tensor,
    shape: Sequence[int],
    digest: str | None,
    requires_grad: bool,
    state: dict[str, Any],
) -> Sparse:
    """Unpickle a sparse tensor."""
    hint = (
        "It is damaged, or it was saved with `_use_new_zipfile_serialization=False`, which "
        "delivers indices too late to check them: use that format with a `state_dict()` only."
    )
    try:
        pattern = received_pattern(values, indices, shape)
    except ValueError as error:
        raise ValueError(f"A pickled sparse tensor does not load: {error} {hint}") from error
    if digest is not None and pattern.is_known and digest != pattern.digest().hex():
        raise ValueError(f"The indices of a pickled sparse tensor do not match its digest. {hint}")
    tensor = own(values.detach().requires_grad_(requires_grad), pattern)
    vars(tensor).update({name: value for name, value in state.items() if name not in _LOCAL})
    return tensor


rebuild.__module__ = "sparsemod.serialization"
torch.serialization.add_safe_globals([rebuild])


@implements(Tensor.__reduce_ex__)
def reduce(tensor: Sparse, protocol: int) -> tuple[Any, ...]:
    pattern = tensor._pattern
    indices = pattern.copy_of_indices()
    digest = pattern.digest().hex() if pattern.is_known else None
    values, shape = tensor.values().detach(), tuple(pattern.shape)
    return rebuild, (values, indices, shape, digest, tensor.requires_grad, attributes(tensor))


@implements(Tensor.__deepcopy__)
def deepcopy(tensor: Sparse, memo: dict[int, Any]) -> Sparse:
    """The copy shares the pattern, which nobody can change."""
    if not tensor.is_leaf:
        raise RuntimeError(
            "Only a leaf can be deep-copied, but this sparse tensor is the result of an operation "
            "that autograd recorded. Use `clone()`, or `detach()` it first."
        )
    values = tensor.values().detach().clone().requires_grad_(tensor.requires_grad)
    result = memo[id(tensor)] = own(values, tensor._pattern)
    vars(result).update(copy.deepcopy(attributes(tensor), memo))
    if tensor.grad is not None and not isinstance(tensor, torch.nn.Parameter):
        result.grad = copy.deepcopy(tensor.grad, memo)
    return result
