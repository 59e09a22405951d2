"""Tools for writing handlers: entering them in the table, and finding sparse arguments."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MethodWrapperType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

from sparsemod._errors import name_of, unsupported
from sparsemod._tensor.sparse import HANDLERS, Handler, Sparse

H = TypeVar("H", bound=Handler)


# PyTorch reports a call of its own function, even where a library such as PyG has put another
# under that name in `torch`.
_NAMESPACES = (torch, torch._C._VariableFunctions, Tensor)

T = TypeVar("T")
# What most arguments are. Dense programs pay for these searches, so they pass over them first.
_ATOMS = frozenset({Tensor, torch.nn.Parameter, int, float, str, bool, type(None)})
_AUGMENTED = "setitem iadd isub imul itruediv idiv ifloordiv imod ipow iand ior ixor".split()
_WRITING_OPERATORS = {f"__{name}__" for name in _AUGMENTED}


def functions_named(*names: str) -> list[Any]:
    """The ``torch.*`` functions and `Tensor` methods of these names that this PyTorch has."""
    found = dict.fromkeys(getattr(owner, name, None) for name in names for owner in _NAMESPACES)
    # Neither a class of that name, nor the `__eq__` that compares the module `torch` itself.
    return [f for f in found if callable(f) and not isinstance(f, (type, MethodWrapperType))]


def getter(name: str) -> Any:
    """The function that PyTorch reports when the attribute `name` is read."""
    return getattr(Tensor, name).__get__


def implements(*funcs: Any) -> Callable[[H], H]:
    """Register a handler that looks at each of its arguments: any of them may be sparse."""

    def register(handler: H) -> H:
        HANDLERS.update(dict.fromkeys(funcs, handler))
        return handler

    return register


def implements_unary(*funcs: Any) -> Callable[[H], H]:
    """Register a handler whose first argument is sparse. Any other sparse one is refused."""

    def register(handler: H) -> H:
        for func in funcs:
            HANDLERS[func] = _first_argument_only(func, handler)
        return handler

    return register


def _first_argument_only(func: Any, handler: Handler) -> Handler:
    def checked(*args: Any, **kwargs: Any) -> Any:
        for name in () if args else ("input", "tensor", "x", "A"):
            if name in kwargs:
                args = (kwargs.pop(name),)
        if not args or not isinstance(args[0], Sparse):
            raise unsupported(func, "takes a sparse tensor as its first argument only")
        if (len(args) > 1 or kwargs) and contains_sparse([*args[1:], *kwargs.values()]):
            raise unsupported(func, "takes a sparse tensor as its first argument only")
        return handler(*args, **kwargs)

    return checked


def on_storage(func: Any) -> Handler:
    """A handler for what only asks about the tensor itself, such as its dtype or its hooks."""

    def handler(*args: Any, **kwargs: Any) -> Any:
        with DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    return handler


def on_values(func: Any) -> Handler:
    """A handler that runs `func` with each sparse argument replaced by its values."""

    def handler(*args: Any, **kwargs: Any) -> Any:
        return func(*map(as_values, args), **{name: as_values(v) for name, v in kwargs.items()})

    return handler


def without_dispatch(func: Any) -> Handler:
    """PyTorch's Python function `func`, as if its own check for __torch_function__ said no.

    Unlike under `on_storage`, whatever it calls still sees matrices.
    """
    redispatch = getattr(torch.overrides, "redispatch_function", _redispatch)

    def handler(*args: Any, **kwargs: Any) -> Any:
        return redispatch(func, (), args, kwargs)

    return handler


# For each thread that is on its way to a check that it is to pass, the module of that check.
_passing: dict[int, dict[str, Any]] = {}
_passing_lock = threading.RLock()


def _redispatch(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """``redispatch_function`` for the releases that lack it.

    They have no switch for one check. So `_check` stands in for it in the module of `func`, from
    here until `func` has asked, which it does before any work.
    """
    try:
        with _passing_lock:
            _passing[threading.get_ident()] = func.__globals__
            func.__globals__["has_torch_function"] = _check
        return func(*args, **kwargs)
    finally:
        _pass()


def _check(arguments: Any) -> bool:
    return not _pass() and torch.overrides.has_torch_function(arguments)


def _pass() -> bool:
    """Whether this thread was to pass a check. The last one to do so puts PyTorch's back."""
    with _passing_lock:
        module = _passing.pop(threading.get_ident(), None)
        if module is not None and all(other is not module for other in _passing.values()):
            module["has_torch_function"] = torch.overrides.has_torch_function
    return module is not None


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


def writes(func: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether this call changes its first argument."""
    name = name_of(func)
    is_in_place = name.endswith("_") and not name.endswith("__")
    return is_in_place or name in _WRITING_OPERATORS or bool(kwargs.get("inplace"))
