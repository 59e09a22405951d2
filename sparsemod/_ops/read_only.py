"""Results that are views of a dense tensor, but can only be copies of a sparse one.

Writing to such a result would leave the original unchanged without a word, so it is refused.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from sparsemod._errors import name_of, unsupported
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import contains_sparse, writes
from sparsemod._tensor.sparse import is_state
from sparsemod._tensor.tracing import compiler_is_inspecting, never_compile_alone

_HARMLESS = ("requires_grad_", "share_memory_", "detach_", "squeeze_", "unsqueeze_")
# The first two would keep the type. The others run hooks, for which dispatch must stay on.
_NEEDS_PLAIN = ("__reduce_ex__", "__deepcopy__", "backward", "grad")
# While it is traced, a tensor cannot be asked whether it shares memory, so views go by name.
VIEWS = frozenset(
    """
    __getitem__ T H mT mH adjoint as_strided broadcast_to chunk data detach diagonal expand
    expand_as flatten imag moveaxis movedim narrow permute ravel real reshape reshape_as select
    split split_with_sizes squeeze swapaxes swapdims t tensor_split transpose unbind unflatten
    unfold unsqueeze view view_as
    """.split()
)


def _not_a_view(func: Any) -> NotImplementedError:
    return unsupported(
        func,
        "cannot write through a transpose, slice or diagonal of a sparse tensor: those are copies",
        "Assign to the original, as in `W[i, j] = W[i, j] + 1`, or `.clone()` this copy.",
    )


class DenseCopy(Tensor):
    """A row, column or diagonal of a sparse matrix. It is a plain tensor, but for writing."""

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        target = args[0] if args else kwargs.get("tensor")
        is_written = writes(func, kwargs) and name not in _HARMLESS
        written = tree_leaves((target if is_written else None, kwargs.get("out")))
        if any(isinstance(tensor, cls) for tensor in written):
            raise _not_a_view(func)
        if torch.compiler.is_dynamo_compiling() or compiler_is_inspecting():
            with torch._C.DisableTorchFunctionSubclass():
                return _traced(func, args, kwargs)
        if any(kind is not cls for kind in types) or name in _NEEDS_PLAIN:
            args, kwargs = tree_map_only(cls, _plain, (args, kwargs))
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if not isinstance(target, cls) or name == "_base":
                return result
            if type(result) in (tuple, list):
                return type(result)(_marked_if_alias(item, target) for item in result)
            return _marked_if_alias(result, target)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return repr(_plain(self))


never_compile_alone(DenseCopy.__torch_function__.__func__, nor_callees=True)  # type: ignore[attr-defined]


def _traced(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if contains_sparse([*args, *kwargs.values()]):
        return NotImplemented
    result = func(*args, **kwargs)
    if not (torch.compiler.is_dynamo_compiling() and args and isinstance(args[0], DenseCopy)):
        return result
    if name_of(func) not in VIEWS:  # A cast that has nothing to do returns its argument.
        return args[0] if result is args[0] else result
    if name_of(func) == "__getitem__" and _is_advanced(args[1]):
        return result
    # The compiler cannot give another class to what it reads as an attribute.
    return tree_map_only(Tensor, lambda view: mark_read_only(view[...]), result)


def _is_advanced(key: Any) -> bool:
    """Whether indexing with `key` copies."""
    keys = key if isinstance(key, tuple) else (key,)
    return any(isinstance(each, list) or (isinstance(each, Tensor) and each.dim()) for each in keys)


def _marked_if_alias(result: Any, source: Tensor) -> Any:
    """A write to a view of the copy would be lost just the same."""
    is_dense = type(result) is Tensor and result.layout == torch.strided
    if is_dense and torch._C._is_alias_of(result, source):  # type: ignore[attr-defined]
        result.__class__ = DenseCopy
    return result


def _plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor)


def mark_read_only(result: Tensor) -> Tensor:
    """Mark a result whose dense counterpart is a view."""
    if isinstance(result, Sparse):
        result._stands_for_view = True
        return result
    return result.as_subclass(DenseCopy)


def as_alias_of(source: Sparse, alias: Sparse) -> Sparse:
    """Have a write to `alias`, which shares the values of `source`, act as one to `source`."""
    alias._stands_for_view, alias._acts_as_state = source._stands_for_view, is_state(source)
    return alias


def make_writable(tensor: Any) -> None:
    """Let a copy be a tensor in its own right."""
    if isinstance(tensor, Sparse):
        tensor._stands_for_view = False
    elif isinstance(tensor, DenseCopy):
        tensor.__class__ = torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else Tensor  # type: ignore[assignment]


def check_writable(func: Any, tensor: Sparse) -> None:
    if tensor._stands_for_view:
        raise _not_a_view(func)
