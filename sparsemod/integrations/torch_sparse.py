"""``torch_sparse.matmul``, whose operators consult ``__torch_function__``.

It passes on what `Sparse.csr` gives it: no indices, and the sparse tensor in place of the values.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparsemod.ops.matmul import sparse_mm
from sparsemod.tensor import OPERATOR_HANDLERS, Sparse, unsupported


def _register(reduce: str, value_position: int) -> None:
    def spmm(*args: Any) -> Tensor | tuple[Tensor, None]:
        sparse, other = args[value_position], args[-1]
        if not isinstance(sparse, Sparse):
            raise unsupported(
                "torch_sparse.matmul",
                "cannot multiply a SparseTensor by a sparsemod tensor",
                "Convert the first with `Sparse(...)`, or the second with `to_torch_sparse()`.",
            )
        kind = other.device.type
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):  # torch_sparse computes in other's dtype.
                return spmm(*args)
        result = sparse_mm(sparse, other, reduce)
        # Of the positions that min and max return too, `matmul` makes no use.
        return (result, None) if reduce in ("min", "max") else result

    OPERATOR_HANDLERS[f"torch_sparse::spmm_{reduce}"] = spmm


for _reduce, _position in {"sum": 3, "mean": 3, "min": 2, "max": 2}.items():
    _register(_reduce, _position)
