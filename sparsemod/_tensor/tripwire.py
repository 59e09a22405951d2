"""What stops code that gets around the handlers; see Note [A vector that is a matrix]."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass, DispatchKey, _DisableTorchDispatch
from torch.utils._python_dispatch import TorchDispatchMode

from sparsemod._errors import unsupported
from sparsemod._tensor.tracing import uncompiled

#: For the few operators that may get a `Sparse` itself. The tripwire refuses all others.
BYPASS_HANDLERS: dict[Any, Callable[..., Any]] = {}


_SHALLOW_COPY_CHECK = torch.ops.aten._has_compatible_shallow_copy_type.default


def _trip(_: object, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    handler = BYPASS_HANDLERS.get(func)
    if handler is None:
        raise bypassed(func)
    return handler(*args, **(kwargs or {}))


def bypassed(func: Any) -> NotImplementedError:
    return unsupported(
        str(func),
        "got a sparse tensor from code that would see its values alone, such as C++, TorchScript "
        "or another tensor subclass",
    )


class Tripwire:
    """A ``__torch_dispatch__`` that exists on instances only.

    C++ looks the method up on the instance. The compiler looks it up on the class, and would
    refuse to trace any class that had one.
    """

    _on_instances = MethodType(_trip, object)  # C++ accepts nothing but a bound method.

    @uncompiled  # C++ calls it on a tensor that is half built, and takes any error for a no.
    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        return Tensor.__torch_dispatch__ if tensor is None else self._on_instances


@contextlib.contextmanager
def disarmed() -> Iterator[None]:
    """Let PyTorch's machinery, which is meant to move the stored values, get at them."""
    with DisableTorchFunctionSubclass(), _DisableTorchDispatch():
        yield


def escaped() -> NotImplementedError:
    return unsupported(
        "torch.func",
        "has let a sparse tensor out of a transform without its pattern",
        "Return `W.values()`, and use `W.with_values(...)` outside the function.",
    )


class Concealed(Tensor):
    """The values inside a ``torch.func`` wrapper, which is taken off before it could trip."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise escaped()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise bypassed(func)


class _Concealing(TorchDispatchMode):
    """A mode gets an operator after every transform has taken off its wrapper."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with disarmed():
            result = func(*args, **(kwargs or {}))
            is_alias = func is torch.ops.aten.alias.default and type(result) is Tensor
            return Tensor._make_subclass(Concealed, result) if is_alias else result


def concealed(values: Tensor) -> Tensor:
    """An alias of a tensor that ``torch.func`` has wrapped, on which operators trip."""
    with _Concealing():
        return torch.ops.aten.alias.default(values)  # type: ignore[no-any-return]


@functools.cache
def extend_to_data_assignment() -> torch.library.Library:
    """Make ``dense.data = W`` trip. The registration lasts as long as the cached result.

    The one operator in that assignment is answered before ``__torch_dispatch__`` would be asked.
    The dispatch key used here comes earlier, and plain tensors do not have it.
    """

    def check(target: Tensor, source: Tensor) -> bool:
        if isinstance(inspect.getattr_static(source, "__torch_dispatch__"), Tripwire):
            raise unsupported(
                "dense.data = W",
                "would keep only the values of a sparse tensor",
                "Assign `W.to_dense()`, or replace the parameter with `SparseParameter(W)`.",
            )
        with DisableTorchFunctionSubclass():
            return _SHALLOW_COPY_CHECK._op_dk(DispatchKey.CompositeImplicitAutograd, target, source)  # type: ignore[no-any-return]

    library = torch.library.Library("aten", "IMPL")
    library.impl(_SHALLOW_COPY_CHECK, check, "PythonTLSSnapshot")
    return library
