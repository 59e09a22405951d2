"""Pickling and copying, and patterns between running processes.

Pickles name `rebuild` and pass its arguments by position, so both are part of the stored format.
"""

from __future__ import annotations

import copy
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemod._pattern import Pattern
from sparsemod._pattern.caches import lock
from sparsemod._pattern.core import UnknownPattern, from_stored
from sparsemod._pattern.encodings import Rows, untrusted_indices
from sparsemod._pattern.indices import check_backed, check_sizes
from sparsemod._tensor import Sparse
from sparsemod._tensor.fields import portable, storable
from sparsemod._tensor.handlers import implements
from sparsemod._tensor.sparse import is_plain, own

_MOST_PATTERNS, _MOST_ENTRIES = 256, 1 << 24
_by_token: weakref.WeakValueDictionary[bytes, Pattern] = weakref.WeakValueDictionary()
_recent: dict[bytes, Pattern] = {}  # A callee holds no other reference between calls.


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
    vars(tensor).update(portable(state))
    return tensor


rebuild.__module__ = "sparsemod.serialization"
torch.serialization.add_safe_globals([rebuild])


@implements(Tensor.__reduce_ex__)
def reduce(tensor: Sparse, protocol: int) -> tuple[Any, ...]:
    pattern = tensor._pattern
    indices = pattern.copy_of_indices()
    digest = pattern.digest().hex() if pattern.is_known else None
    values, shape = tensor.values().detach(), tuple(pattern.shape)
    return rebuild, (values, indices, shape, digest, tensor.requires_grad, storable(vars(tensor)))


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
    vars(result).update(copy.deepcopy(portable(vars(tensor)), memo))
    if tensor.grad is not None and not isinstance(tensor, torch.nn.Parameter):
        result.grad = copy.deepcopy(tensor.grad, memo)
    return result


def pack(pattern: Pattern, is_private: bool) -> tuple[Any, ...]:
    """Arguments for `unpack`. With `is_private`, nothing on the way writes or moves a tensor.

    A pattern travels in its compact form, with a token that it keeps in every process. One that
    comes again, as in each training step, is not read twice, and keeps its caches.
    """
    token = pattern.cached("token", lambda: uuid.uuid4().bytes)
    _by_token.setdefault(token, pattern)
    positions: Tensor | tuple[Any, ...]
    if not (is_private and pattern.is_known):
        positions, is_private = pattern.copy_of_indices(), False
    else:
        positions = tuple(pattern.compact_form) if pattern.compact_form else pattern.coordinates()
    return positions, tuple(pattern.shape), token, is_private


def unpack(
    values: Tensor, positions: Any, shape: Sequence[int], token: bytes, is_private: bool
) -> Pattern:
    """The pattern for `values`, on their device."""
    check_sizes(shape)
    pattern = _by_token.get(token)
    if pattern is None or pattern.shape != shape or pattern.values_shape != values.shape:
        if isinstance(positions, tuple):
            positions = untrusted_indices(Rows(*positions), shape, len(values))
        pattern = received_pattern(values, positions, shape, copy=not is_private)
        pattern.cached("token", lambda: token)
        _by_token.setdefault(token, pattern)
        with lock:
            _recent[token] = pattern
            _forget_oldest()
    elif token in _recent:
        with lock:
            _recent[token] = _recent.pop(token, pattern)
    return pattern.to(values.device)


def _forget_oldest() -> None:
    entries = sum(pattern.nnz for pattern in _recent.values())
    while len(_recent) > 1 and (len(_recent) > _MOST_PATTERNS or entries > _MOST_ENTRIES):
        entries -= _recent.pop(next(iter(_recent))).nnz
