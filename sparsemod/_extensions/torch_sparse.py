"""The functions of torch_sparse that need more than `Sparse`'s methods.

They tell a sparse operand from a dense one by its class, or call `dtype()` and `device()`.
"""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparsemod._errors import unsupported
from sparsemod._ops import graphs
from sparsemod._patches import patch
from sparsemod._precision import without_autocast
from sparsemod._tensor import Sparse
from sparsemod._torch_sparse import sources, views
from sparsemod._torch_sparse.views import View

# Without the wraps, torch_sparse gives the same results from copies of the indices, or raises.
feature = patch.Feature("torch_sparse", "torch_sparse")


def _has_ours(arguments: Sequence[Any]) -> bool:
    return any(isinstance(each, (Sparse, View)) for each in arguments)


def _as_ours(value: Any) -> Any:
    value = views.unviewed(value)
    return value if isinstance(value, Tensor) else Sparse(value)


def _like(operands: Sequence[Any], result: Any) -> Any:
    """What came as a view goes back as one."""
    kinds = [type(each) for each in operands if isinstance(each, View)]
    return views.viewed(kinds[0], result) if kinds else result


def matmul(src: Any, other: Any, reduce: str = "sum") -> Any:
    matrix, factor = _as_ours(src), _as_ours(other)
    if not isinstance(factor, Sparse) and matrix.dtype != factor.dtype:
        matrix = matrix.to(factor.dtype)
    with without_autocast(factor):  # torch_sparse computes in the dtype of `other`.
        return _like((src, other), torch.sparse.mm(matrix, factor, reduce))


def _elementwise(combine: Callable[[Any, Any], Any], src: Any, other: Any) -> Any:
    left, right = _as_ours(src), _as_ours(other)
    if not isinstance(right, Sparse):
        return _like((src,), graphs.with_line(combine, left, right))
    return _like((src, other), combine(left, right))


@feature.wrap("torch_sparse.matmul:spmm", _has_ours)
def spmm(original: Any, src: Any, other: Any, reduce: str = "sum") -> Any:
    """Runs `torch_sparse.matmul` on our kernels, without three int64 copies of the indices."""
    return matmul(src, other, reduce)


@feature.wrap("torch_sparse.add:add", _has_ours)
def add(original: Any, src: Any, other: Any) -> Any:
    """Adds two sparse tensors. It would take ours for a dense row or column."""
    return _elementwise(operator.add, src, other)


@feature.wrap("torch_sparse.mul:mul", _has_ours)
def mul(original: Any, src: Any, other: Any) -> Any:
    """Multiplies two sparse tensors. It would take ours for a dense row or column."""
    return _elementwise(operator.mul, src, other)


@feature.wrap("torch_sparse.reduce:reduction", _has_ours)
def reduction(original: Any, src: Any, dim: int | None = None, reduce: str = "sum") -> Tensor:
    """Serves `sum`, `mean`, `min` and `max`, which call `dtype()` on a graph without values."""
    if reduce not in ("sum", "add", "mean", "min", "max"):
        raise ValueError(f"`reduce` must be 'sum', 'mean', 'min' or 'max', but got {reduce!r}.")
    return graphs.reduction(_as_ours(src), dim, "sum" if reduce == "add" else reduce)


@feature.wrap("torch_sparse.diag:set_diag", _has_ours)
def set_diag(original: Any, src: Any, values: Tensor | None = None, k: int = 0) -> Any:
    """Adds self-loops for PyG's layers from a pattern that is built once, in a step that the
    compiler can trace."""
    return src.set_diag(values, k)


@feature.wrap("torch_sparse.tensor:SparseTensor.__eq__", _has_ours)
def equal(original: Any, src: Any, other: Any) -> Any:
    """Compares with a graph, where it would call anything of another class unequal."""
    if sources.form_of(graph := views.unviewed(other)) != sources.SPARSE_TENSOR:
        raise unsupported(
            "==",
            "got a SparseTensor, which compares as a whole, and a matrix, which does by elements",
            "Write `source == W.to_torch_sparse()` or `source.to_dense() == W.to_dense()`.",
        )
    return graph == src


def _multiply_from_the_right(right: Any, left: Any) -> Any:
    return left.matmul(right) if isinstance(left, Sparse) else NotImplemented


@feature.setup
def _allow_products() -> None:
    kind = importlib.import_module("torch_sparse").SparseTensor
    if not hasattr(kind, "__rmatmul__"):
        patch.supply(kind, "__rmatmul__", _multiply_from_the_right)
