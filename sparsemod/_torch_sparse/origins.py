"""Matrices that were made from a ``torch_sparse.SparseTensor``, and where they part from it.

Such a tensor has an `Origin`, which its results inherit. A call that the original would have
answered with other numbers warns, once for the tensor and all that is derived from it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypedDict, TypeVar

import torch
from torch import Tensor

from sparsemod._errors import PortWarning, name_of, warn_caller
from sparsemod._pattern.caches import is_capturing

P = ParamSpec("P")
T = TypeVar("T")

#: Gets the result and then the arguments of a call. Says how the original differs, if it does.
Check = Callable[..., str | None]

WAY_OUT = "For the original's numbers, use `W.to_torch_sparse()`."
NO_VALUES = (
    "The original had no values, and neither has its result, so that every entry counts as 1; "
    "here it is a matrix of ones, and the result holds other numbers. For the original's, use "
    "`W.to_torch_sparse().set_value(None)`, or call `set_value(None)` on the result."
)
DUPLICATES = (
    "The original held some positions more than once, and treats each as an entry of its own; "
    "here they are summed into one. `W.to_torch_sparse()` cannot part them again: keep the "
    "original for this call, or `coalesce()` it before converting it."
)


class Origin(TypedDict):
    """What the original was like. A dict, so that it loads with ``weights_only``."""

    has_value: bool
    has_duplicates: bool
    warned: list[str]  # Shared by all that come from one original.


def origin_of(storage: Any, nnz: int) -> Origin:
    """For a ``SparseStorage`` that has become `nnz` entries."""
    has_value, has_duplicates = storage._value is not None, len(storage._col) != nnz
    return Origin(has_value=has_value, has_duplicates=has_duplicates, warned=[])


def has_origin(value: object) -> bool:
    return getattr(value, "_origin", None) is not None


def amend(tensor: Any, **facts: bool) -> None:
    """Note what has become of the original, if there is one."""
    if not torch.compiler.is_dynamo_compiling() and has_origin(tensor):
        tensor._origin = {**tensor._origin, **facts}


def has_duplicates(tensor: Any) -> bool:
    return has_origin(tensor) and tensor._origin["has_duplicates"]


def is_all_ones(tensor: Any) -> bool:
    return bool((tensor.values() == 1).all())


def lacks_values(tensor: Any) -> bool:
    """Whether the original has no values, and nothing has written any here since."""
    if not has_origin(tensor) or tensor._origin["has_value"]:
        return False
    return has_duplicates(tensor) or is_all_ones(tensor)


def compare(tensor: Any, subject: str, find_difference: Callable[[], str | None]) -> None:
    """Warn if `subject` would treat the origin of `tensor` otherwise, unless that has been said."""
    if not has_origin(tensor) or subject in tensor._origin["warned"]:
        return
    with torch.no_grad():
        difference = find_difference() if _can_be_read(tensor.values()) else None
    if difference is not None:
        warn_caller(
            f"`{subject}` gives other numbers for this sparse tensor than for the SparseTensor "
            f"that it was made from. {difference}",
            PortWarning,
        )
        tensor._origin["warned"].append(subject)


def note_counting(tensor: Any, subject: str) -> None:
    """For a call whose result depends on how often the original held each position."""
    if not torch.compiler.is_dynamo_compiling():
        compare(tensor, subject, lambda: _counts_entries(None, tensor))


def _can_be_read(values: Tensor) -> bool:
    if type(values) is not Tensor or torch._C._functorch.is_functorch_wrapped_tensor(values):
        return False
    return not values.is_meta and not is_capturing(values.device)


def inherit(result: Any, sources: Sequence[Any]) -> None:
    """Give the sparse `result` the origin of those `sources` that have one."""
    origins = [source._origin for source in sources if has_origin(source)]
    if origins:
        result._origin = Origin(
            has_value=any(origin["has_value"] for origin in origins),
            has_duplicates=any(origin["has_duplicates"] for origin in origins),
            warned=origins[0]["warned"],
        )


def follow(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, result: Any) -> None:
    """After a call: compare it with the original's, and hand the origin on to a sparse result."""
    operands = args[0] if args and type(args[0]) in (list, tuple) else args[:2]
    tracked = [operand for operand in operands if getattr(operand, "_origin", None) is not None]
    if not tracked:
        return
    name = name_of(func).strip("_")
    name = _SYNONYMS.get(name, name)
    if name in _CHECKS:
        compare(tracked[0], name, lambda: _CHECKS[name](result, *args, **(kwargs or {})))
    if _is_sparse(result):
        if not any(result is operand for operand in operands):
            inherit(result, tracked)
        if name in ("with_values", "fill_value", "mul"):
            amend(result, has_value=True)
        elif name == "matmul":
            amend(result, has_duplicates=False)
        elif name == "add" and any(map(lacks_values, tracked)):
            amend(result, has_value=not all(map(_is_sparse, operands)))


def followed(method: Callable[P, T]) -> Callable[P, T]:
    """Decorate a method of `Sparse`, whose calls ``__torch_function__`` does not see."""

    @functools.wraps(method)
    def decorated(*args: P.args, **kwargs: P.kwargs) -> T:
        result = method(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            follow(method, args, kwargs, result)
        return result

    return decorated


def _is_sparse(value: object) -> bool:
    return hasattr(value, "_pattern")


def _counts_entries(result: Any, tensor: Any, *args: Any, **kwargs: Any) -> str | None:
    return DUPLICATES if has_duplicates(tensor) else None


def _stays_without_values(result: Any, *, applies: bool) -> str | None:
    return NO_VALUES if applies and not is_all_ones(result) else None


def _to_symmetric(result: Any, tensor: Any, reduce: str = "sum") -> str | None:
    if has_duplicates(tensor) and reduce not in ("sum", "add"):
        return DUPLICATES
    return _stays_without_values(result, applies=lacks_values(tensor))


def _coalesce(result: Any, tensor: Any, reduce: str = "sum") -> str | None:
    return _to_symmetric(result, tensor, reduce) if has_duplicates(tensor) else None


def _set_diag(result: Any, tensor: Any, values: Any = None, k: int = 0) -> str | None:
    sets_others = values is not None and bool((torch.as_tensor(values) != 1).any())
    return NO_VALUES if sets_others and lacks_values(tensor) else None


def _get_diag(result: Any, tensor: Any) -> str | None:
    return DUPLICATES if has_duplicates(tensor) and result.any() else None


def _from_storage(result: Any, tensor: Any, storage: Any) -> str | None:
    """How torch_sparse's free functions, such as `fill_diag` and `cat`, build their results."""
    if has_duplicates(tensor):
        return DUPLICATES if lacks_values(tensor) else None
    return _stays_without_values(result, applies=lacks_values(tensor))


def _matmul(result: Any, left: Any, right: Any = None, reduce: str = "sum", **_: Any) -> str | None:
    if _is_sparse(result):
        return _stays_without_values(result, applies=lacks_values(left) and lacks_values(right))
    return DUPLICATES if has_duplicates(left) and reduce not in ("sum", "add") else None


def _add(result: Any, left: Any, right: Any = None, *_: Any, **options: Any) -> str | None:
    if _is_sparse(left) and _is_sparse(right):
        return _stays_without_values(result, applies=lacks_values(left) or lacks_values(right))
    sparse, dense = (left, right) if _is_sparse(left) else (right, left)
    if not isinstance(dense, Tensor) or dense.dim() != 2 or 1 not in dense.shape:
        return None
    if _is_sparse(result) or result.shape != sparse.shape:
        return _counts_entries(result, sparse)
    is_added = (dense != 0).expand(sparse.shape)
    if is_added.count_nonzero() == is_added[tuple(sparse.indices().to(dense.device))].sum():
        return _counts_entries(result, sparse)
    return (
        "The original adds a row or a column to its stored entries; here the sum is the dense "
        f"matrix's. `torch_sparse.add(W, v)` keeps its meaning. {WAY_OUT}"
    )


def _mul(result: Any, left: Any, right: Any = None, *_: Any, **options: Any) -> str | None:
    sparse = left if _is_sparse(left) else right
    values = sparse.values()
    is_integer = not (values.is_floating_point() or values.is_complex())
    if is_integer and result.is_floating_point() and not lacks_values(sparse):
        return f"The original casts the factor to its integer dtype; here it is not. {WAY_OUT}"
    return None


def _getitem(result: Any, tensor: Any, key: Any) -> str | None:
    keys = key if isinstance(key, tuple) else (key,)
    lists = [each for each in keys if isinstance(each, list) or len(getattr(each, "shape", ()))]
    if len(lists) < 2 or result.numel() < 2:
        return None
    return (
        "For two lists of indices, the original gives the submatrix; here they name pairs, as in "
        f"a dense matrix, and the submatrix is `W[rows][:, columns]`. {WAY_OUT}"
    )


def _reduction(
    reduce: str, result: Any, tensor: Any, dim: Any = None, *more: Any, **options: Any
) -> str | None:
    values, pattern = tensor.values(), tensor._pattern
    is_spelled_alike = not (more or options) and isinstance(dim, int | None)
    if not is_spelled_alike or not pattern.is_matrix or values.is_complex():
        return None
    if has_duplicates(tensor):
        return DUPLICATES
    ours = (result if isinstance(result, Tensor) else result.values).reshape(-1)
    groups = torch.zeros_like(pattern.along(0)) if dim is None else pattern.along(1 - dim % 2)
    theirs = torch.full_like(ours, lacks_values(tensor), dtype=torch.float32)
    theirs.scatter_reduce_(0, groups.long(), values.float(), reduce, include_self=False)
    is_full = pattern.nnz == pattern.shape.numel()
    if is_full or torch.allclose(ours.float(), theirs, atol=0, equal_nan=True):
        return None
    return f"The original reduces its stored entries; here absent ones count as zeros. {WAY_OUT}"


_SYNONYMS = {"radd": "add", "rmul": "mul", "imul": "mul", "mm": "matmul", "sparse_mm": "matmul"}
_CHECKS: dict[str, Check] = {
    "add": _add,
    "coalesce": _coalesce,
    **dict.fromkeys(("coo", "csc", "csr", "density"), _counts_entries),
    "fill_value": _counts_entries,
    "from_storage": _from_storage,
    "get_diag": _get_diag,
    "getitem": _getitem,
    "matmul": _matmul,
    "max": functools.partial(_reduction, "amax"),
    "mean": functools.partial(_reduction, "mean"),
    "min": functools.partial(_reduction, "amin"),
    "mul": _mul,
    "nnz": _counts_entries,
    "set_diag": _set_diag,
    "to_dense": _counts_entries,
    "to_symmetric": _to_symmetric,
}

#: The functions to `follow` even if their result is dense. Products with a sum are not among them.
COMPARED = frozenset(
    {torch.sparse.mm, Tensor.__getitem__, Tensor.to_dense, Tensor.mean, Tensor.min, Tensor.max}
    | {Tensor.add, Tensor.__add__, Tensor.__radd__}
)
