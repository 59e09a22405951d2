"""The fields of `Sparse`, each declared once. Its group says how long it lasts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from torch import Tensor

from sparsemod._pattern import Pattern
from sparsemod._tensor.changes import Change
from sparsemod._torch_sparse import sources


class _OfMatrix:
    """These go into copies and pickles, so their names are part of the stored format."""

    _source: sources.Source | None = None  # Pickles call it "_origin".
    _is_registered = False  # Whether a module holds it as a buffer.
    _is_converted = False  # Whether `register_sparse` made it, and not the user.


class _OfValues:
    """These refer to the memory of the values, and end when the tensor gets other memory."""

    _digests: Any = None  # The `SharedDigests` of its state dicts.
    _shared_values: Tensor | None = None  # What `storage.value()` gave, which may be made to train.
    _was_written = False  # Whether a graph without values was last seen with others than its ones.
    _seen_version: int | None = None  # The version counter of the values at that time.
    _has_silent_alias = False  # Whether `data` was taken, whose writes that counter misses.
    _cuda_graphs: WeakSet[Any] | None = None  # Those that were captured with these addresses.


class _OfObject:
    """These stay with this very object. A copy, a move or a cast starts from the defaults."""

    _stands_for_view = False  # Whether a dense tensor would be a view here; see `read_only`.
    _acts_as_state = False  # Whether it is a gradient, or shares the values of state.

    # See Note [Gradients are matrices].
    _gradient: Any = None  # What `grad` last gave.
    _accumulated: Tensor | None = None  # If it is a `grad`: the vector that autograd adds to.

    # See Note [Changing a pattern].
    _change: Change | None = None  # When it last took another pattern.
    _rewirings = 0  # How often that was by pruning or rewiring.
    _observers: WeakSet[Any] | None = None

    # See Note [Inside an optimizer's step].
    _absent: Tensor | None = None
    _alias_of: Any = None


class Fields(_OfMatrix, _OfValues, _OfObject):
    """A base class of `Sparse`."""

    _pattern: Pattern


def _defaults(*groups: type) -> dict[str, Any]:
    items = (item for group in groups for item in vars(group).items())
    return {name: value for name, value in items if not name.startswith("__")}


DEFAULTS = _defaults(_OfMatrix, _OfValues, _OfObject)
FOR_NEW_VALUES = _defaults(_OfValues)
_LOCAL = {"_pattern", *_defaults(_OfValues, _OfObject)}


def portable(state: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a tensor's attributes that a copy gets: its role, its source and the user's own."""
    names = (name for name in state if name not in _LOCAL and not name.startswith("_dynamo"))
    found = {name: state[name] for name in names}
    if (stored := found.pop("_origin", None)) is not None:
        found["_source"] = sources.from_stored(stored)
    return found


def storable(state: Mapping[str, Any]) -> dict[str, Any]:
    """`portable`, in types that load with ``weights_only``. `portable` undoes that."""
    found = portable(state)
    if (source := found.pop("_source", None)) is not None:
        found["_origin"] = source._asdict()
    return found
