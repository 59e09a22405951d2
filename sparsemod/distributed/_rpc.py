"""``torch.distributed.rpc``. Whatever skips Python's pickler would deliver the values alone."""

from __future__ import annotations

import contextvars
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import autograd as dist_autograd
from torch.distributed import rpc

from sparsemod._errors import unsupported
from sparsemod._ops.autograd import for_python, pattern_of
from sparsemod._ops.read_only import DenseCopy
from sparsemod._patches import patch
from sparsemod._tensor import Sparse
from sparsemod._tensor.fields import portable
from sparsemod._tensor.handlers import instances
from sparsemod._tensor.sparse import HANDLERS, own, wrap
from sparsemod.serialization._pickling import pack, unpack

_RPC = "torch.distributed.rpc"

feature = patch.Feature(
    "RPC",
    _RPC,
    [
        *(f"{_RPC}:{name}" for name in ("remote", "api._invoke_rpc", "RRef.__init__")),
        *(f"{_RPC}.api:_invoke_rpc_{kind}" for kind in ("builtin", "torchscript")),
    ],
)


class _Message:
    """What one call of a pickler is sending."""

    def __init__(self, pickler: Any, content: Any) -> None:
        self.pickler = pickler
        self.content = content.value if isinstance(content, _Opaque) else content

    @functools.cached_property
    def operands(self) -> set[int]:
        """What was passed as such or in containers, and not as a part of a module."""
        return set(map(id, instances(Sparse, self.content)))


_message: contextvars.ContextVar[_Message] = contextvars.ContextVar("rpc_message")


@feature.wrap(f"{_RPC}.internal:_InternalRPCPickler.serialize", patch.always)
def serialize(original: Callable[..., Any], pickler: Any, *args: Any, **kwargs: Any) -> Any:
    """Puts values and indices in RPC's table of tensors, where distributed autograd and device
    maps find them. A subclass may have replaced its reducers, so ours is added on each use."""
    pickler._dispatch_table.setdefault(Sparse, _reduce)
    pickler._dispatch_table.setdefault(DenseCopy, _reduce_row)
    token = _message.set(_Message(pickler, args[0] if args else kwargs))
    try:
        return original(pickler, *args, **kwargs)
    finally:
        _message.reset(token)


def _reduce(tensor: Sparse) -> tuple[Any, ...]:
    message, pattern = _message.get(), tensor._pattern
    # TensorPipe only reads what it sends, and delivers memory that nobody else has.
    is_private = type(message.pickler) is rpc.internal._InternalRPCPickler
    # A module's parameter arrives as a leaf, as its dense siblings do.
    is_operand = not isinstance(tensor, nn.Parameter) or id(tensor) in message.operands
    joins_graph = is_operand and tensor.requires_grad and _has_context()
    parts = _reduce_values(tensor, message, is_operand), pack(pattern, is_private)
    return receive, (*parts, joins_graph, portable(vars(tensor)))


def _has_context() -> bool:
    """Whether this thread is inside a ``dist_autograd.context()``. It can only be tried."""
    try:
        return dist_autograd._current_context() is not None
    except RuntimeError:
        return False


def _tensor_reducer(message: _Message) -> Any:
    return message.pickler._dispatch_table.get(Tensor, operator.methodcaller("__reduce_ex__", 2))


def _reduce_row(row: DenseCopy) -> Any:
    """Reducers go by exact type, and distributed autograd follows only the tensor table."""
    with torch.enable_grad():
        return _tensor_reducer(_message.get())(row.as_subclass(Tensor))


def _reduce_values(tensor: Sparse, message: _Message, is_operand: bool) -> Any:
    """What the pickler makes of the values: by default, a place in RPC's tensor table."""
    reduce = _tensor_reducer(message)
    if is_operand:
        try:
            with torch.enable_grad():
                return reduce(tensor.values())
        except RuntimeError:  # Shared memory takes only leaves, and `values()` is a view of one.
            if not tensor.is_leaf:
                raise
    return reduce(tensor.values().detach().requires_grad_(tensor.requires_grad))


def receive(
    reduced_values: Any,
    parcel: tuple[Any, ...],
    joins_graph: bool,
    state: dict[str, Any],
) -> Sparse:
    """Unpickle a sparse tensor that came over RPC."""
    rebuild, arguments = reduced_values
    values = rebuild(*arguments)
    pattern = unpack(values, *parcel)
    if joins_graph and values.is_leaf:
        # Distributed autograd attaches its graph to `values` only after unpickling. A view whose
        # base has changed since it was made looks for that base's place in the graph again.
        with torch.enable_grad():
            tensor = wrap(values, pattern)
        torch.autograd.graph.increment_version(values)
    else:
        tensor = own(values, pattern)
    vars(tensor).update(state)
    return tensor


@feature.wrap("torch.distributed.autograd:get_gradients", patch.always)
def as_matrices(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Gives the gradients of a distributed backward pass their patterns."""
    found = original(*args, **kwargs)
    return {tensor: for_python(values, pattern_of(tensor)) for tensor, values in found.items()}


def call_builtin(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a builtin through Python, where it sees matrices."""
    return _builtin(name)(*args, **kwargs)


# A worker may first import sparsemod while unpickling, on many threads at once. They queue up at
# the package, whereas entering through a submodule can deadlock with another import.
for _func in (receive, call_builtin):
    _func.__module__, _func.__qualname__ = "sparsemod", f"distributed._rpc.{_func.__name__}"


@functools.cache
def _builtin(name: str) -> Any:
    """The function that RPC knows by a name such as ``aten::add``."""
    from torch.jit import _builtins  # Here, so that only RPC depends on TorchScript.

    _builtins._get_builtin_table()  # Fills the list.
    for func, known_as in _builtins._builtin_ops:
        if known_as == name and func in HANDLERS:
            return func
    raise unsupported(name.partition("::")[2])


def _skips_pickler(arguments: Sequence[Any]) -> bool:
    function = getattr(arguments[1], "_wrapped_async_rpc_function", arguments[1])
    is_native = isinstance(function, torch.jit.ScriptFunction) or _name_of_builtin(arguments[1])
    return bool(is_native) and patch.has_sparse_leaves(arguments)


def _name_of_builtin(function: Any) -> str | None:
    return torch.jit._builtins._find_builtin(function)  # type: ignore[attr-defined, no-any-return]


@feature.wrap(f"{_RPC}.api:_invoke_rpc", _skips_pickler)
def reroute_call(
    original: Any, to: Any, func: Any, kind: Any, args: Any = None, kwargs: Any = None, *rest: Any
) -> Any:
    """Sends a builtin such as `torch.matmul` as a Python call, and refuses a TorchScript function.
    C++ would send raw values, past the tripwire."""
    if (name := _name_of_builtin(func)) is None:
        raise _script_refusal(getattr(func, "qualified_name", func))
    _builtin(name)  # Refuse here what the callee would refuse.
    return original(to, call_builtin, kind, (name, args or (), kwargs or {}), None, *rest)


@feature.wrap(f"{_RPC}.api:_invoke_remote_builtin", patch.has_sparse_leaves)
def reroute_remote(
    original: Any, to: Any, name: str, timeout: float, /, *args: Any, **kw: Any
) -> Any:
    """Does the first for `remote`."""
    _builtin(name)
    return rpc.remote(to, call_builtin, (name, args, kw), timeout=timeout)


@feature.wrap(f"{_RPC}.api:_invoke_remote_torchscript", patch.has_sparse_leaves)
def refuse_remote_script(original: Any, to: str, name: str, /, *args: Any, **kwargs: Any) -> None:
    """Does the second for `remote`."""
    raise _script_refusal(name)


def _script_refusal(name: Any) -> NotImplementedError:
    problem = "is a TorchScript function, which would get a sparse tensor's values alone"
    return unsupported(name, problem, "Call a Python function, or pass `W.to_sparse_coo()`.")


class _Opaque:
    """Hides a value from TorchScript, so that an `RRef` to it is fetched through the pickler."""

    _torchscript_modifier: Any  # Set on use, so that only RPC depends on TorchScript.

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.value], 0)


@feature.wrap(f"{_RPC}.api:PyRRef.__init__", patch.has_sparse_leaves)
def hide(original: Callable[..., None], rref: Any, value: Any, *args: Any, **kwargs: Any) -> None:
    """Keeps a sparse value in a Python object. C++ would send a tensor's raw values."""
    _Opaque._torchscript_modifier = torch._jit_internal.FunctionModifiers.IGNORE
    original(rref, _Opaque(value), *args, **kwargs)


@feature.wrap(f"{_RPC}.api:PyRRef.local_value", patch.always)
@feature.wrap(f"{_RPC}.api:PyRRef.to_here", patch.always)
def reveal(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Takes a sparse value out of that object again."""
    value = original(*args, **kwargs)
    return value.value if isinstance(value, _Opaque) else value
