"""``torch_sparse.matmul`` and its reductions. Its other functions need only `Sparse`'s methods."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparsemod._errors import unsupported
from sparsemod._patches import patch
from sparsemod._tensor import Sparse
from sparsemod._torch_sparse import origins

# Without the wrap, torch_sparse's own kernels give the same result from copies of the indices.
feature = patch.Feature("torch_sparse", "torch_sparse")


@feature.wrap("torch_sparse.matmul:spmm")
def spmm(original: Any, src: Any, other: Tensor, reduce: str = "sum") -> Tensor:
    """Runs `torch_sparse.matmul` on our kernels, without three int64 copies of the indices."""
    if not isinstance(src, Sparse):
        raise unsupported(
            "torch_sparse.matmul",
            "cannot multiply a SparseTensor by a sparsemod tensor",
            "Convert the first with `Sparse(...)`, or the second with `to_torch_sparse()`.",
        )
    kind = other.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):  # torch_sparse computes in the dtype of `other`.
            return spmm(original, src, other, reduce)
    matrix = src if src.dtype == other.dtype else src.to(other.dtype)
    return torch.sparse.mm(matrix, other, reduce)  # type: ignore[no-any-return]


@feature.wrap("torch_sparse.reduce:reduction", lambda arguments: origins.has_origin(arguments[0]))
def reduction(original: Any, src: Sparse, dim: int | None = None, reduce: str = "sum") -> Tensor:
    """Warns where `torch_sparse.mean`, `min` or `max` of a former `SparseTensor` differs."""
    result = original(src, dim, reduce)

    def find_difference() -> str | None:
        if origins.has_duplicates(src):
            return origins.DUPLICATES
        return origins.NO_VALUES if origins.lacks_values(src) and (result != 1).any() else None

    if reduce not in ("sum", "add"):
        origins.compare(src, f"torch_sparse.{reduce}", find_difference)
    return result  # type: ignore[no-any-return]
