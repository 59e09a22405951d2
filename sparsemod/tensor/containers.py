"""Sparse tensors among arguments, and inside their containers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsemod.tensor.sparse import Sparse

T = TypeVar("T")

# What most arguments are. Dense programs pay for these searches, so they pass over them first.
_ATOMS = frozenset({Tensor, torch.nn.Parameter, int, float, str, bool, type(None)})


def contains_sparse(values: Iterable[Any]) -> bool:
    """Whether a `Sparse` is among `values`, or in a list or tuple among them."""
    for value in values:
        if isinstance(value, Sparse) or (
            isinstance(value, (list, tuple)) and contains_sparse(value)
        ):
            return True
    return False


def as_values(value: Any) -> Any:
    """`value`, with plain values in place of a sparse tensor, also inside a list or tuple."""
    if isinstance(value, Sparse):
        return value._unchecked_values()
    return [as_values(item) for item in value] if type(value) in (list, tuple) else value


def by_position(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """All arguments of a call in one list, and a `func` that takes them so."""

    def call(*each: Any) -> Any:
        return func(*each[: len(args)], **dict(zip(kwargs, each[len(args) :], strict=True)))

    return (call if kwargs else func), [*args, *kwargs.values()]


def instances(kind: type[T], value: Any) -> list[T]:
    """Each `kind` in nested lists, tuples and dicts, which may be huge or hold themselves."""
    found, seen = [], set()
    pending: list[Any] = [value if type(value) is tuple else (value,)]
    for items in pending:
        if len(items) > 8 and _ATOMS.issuperset(map(type, items)):
            continue
        for item in items:
            if type(item) in _ATOMS:
                continue
            if isinstance(item, kind):
                found.append(item)
            elif isinstance(item, (list, tuple, dict)) and id(item) not in seen:
                seen.add(id(item))
                pending.append(item.values() if isinstance(item, dict) else item)
    return found
