"""The backend of the C++ kernels, for real floating types on the CPU."""

from __future__ import annotations

from torch import Tensor

from sparsemod import _native
from sparsemod._pattern import Pattern
from sparsemod._pattern.indices import INT32_MAX


def covers(pattern: Pattern, x: Tensor) -> bool:
    return (
        _native.library is not None
        and x.dtype in _native.DTYPES
        and x.is_cpu
        and (pattern.encoding is not None or max(pattern.nnz, *pattern.shape) < INT32_MAX)
    )
