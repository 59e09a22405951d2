"""Patterns between running processes.

A pattern travels in its compact form, with a token that it keeps in every process. One that comes
again, as it does in each training step, is recognized: it is not read twice, and keeps its caches.
"""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparsemod.pattern import Pattern
from sparsemod.pattern.caches import lock
from sparsemod.pattern.checks import check_sizes
from sparsemod.pattern.encodings import Rows, untrusted_indices
from sparsemod.serialization.pickling import received_pattern

_MOST_PATTERNS, _MOST_ENTRIES = 256, 1 << 24

_by_token: weakref.WeakValueDictionary[bytes, Pattern] = weakref.WeakValueDictionary()
_recent: dict[bytes, Pattern] = {}  # A callee holds no other reference between calls.


def pack(pattern: Pattern, is_private: bool) -> tuple[Any, ...]:
    """Arguments for `unpack`. With `is_private`, nothing on the way writes or moves a tensor."""
    token = pattern.cached("token", lambda: uuid.uuid4().bytes)
    _by_token.setdefault(token, pattern)
    positions: Tensor | tuple[Any, ...]
    if not (is_private and pattern.is_known):
        positions, is_private = pattern.copy_of_indices(), False
    else:
        positions = tuple(pattern.encoding) if pattern.encoding else pattern.coordinates()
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
