"""When tensors changed their patterns, so that nothing mixes the old with the new.

This is the readers' half of Note [Changing a pattern].
"""

from __future__ import annotations

import functools
import itertools
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from sparsemod._errors import PatternMismatchError, name_of
from sparsemod._pattern.core import is_same_pattern

P = ParamSpec("P")
T = TypeVar("T")


class Change(NamedTuple):
    number: int
    thread: int


#: What a tensor has for its latest change, while that is half done.
UNDER_WAY = Change(sys.maxsize, thread=0)

#: While activation checkpointing recomputes, the numbers of the changes since the forward pass.
RECOMPUTING: ContextVar[range] = ContextVar("recomputing", default=range(0))


class _Clock:
    """Counts the changes in this process. While it stands still, no tensor needs a look."""

    def __init__(self) -> None:
        self.now = 0
        self.under_way: set[int] = set()  # The threads that are in the middle of a change.
        self._numbers = itertools.count(1)

    def tick(self) -> Change:
        self.now = number = next(self._numbers)
        return Change(number, threading.get_ident())


clock = _Clock()


def note_replacement(old: Any, new: Any) -> None:
    """To a module, a sparse tensor that takes the place of another pattern is a change too."""
    if hasattr(old, "_pattern") and not is_same_pattern(old._pattern, new._pattern):
        new._change = clock.tick()


def disturbed(func: Any) -> PatternMismatchError:
    return PatternMismatchError(
        f"A sparse tensor took another pattern during `{name_of(func)}`, in another thread or "
        "beside a signal handler. Make the call again, or keep loading and rewiring apart from it."
    )


def require_undisturbed(func: Any, arguments: Any, moment: int) -> None:
    """Raise if a call that began at `moment` may have read parts of two patterns."""
    for leaf in tree_leaves(arguments):
        change = getattr(leaf, "_change", None)
        if type(change) is Change and change.number > moment:
            if change.thread != threading.get_ident():
                raise disturbed(func)


def undisturbed(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that reads values and pattern outside ``__torch_function__``."""

    @functools.wraps(function)
    def decorated(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        moment = clock.now
        try:
            return function(*args, **kwargs)
        finally:
            if clock.under_way or clock.now != moment:
                require_undisturbed(function, (args, kwargs), moment)

    return decorated
