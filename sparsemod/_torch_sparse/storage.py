"""The stand-in for ``torch_sparse.SparseStorage``."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from sparsemod._pattern import Pattern
from sparsemod._pattern.core import exported
from sparsemod._torch_sparse import origins


class Storage:
    """What ``W.storage`` gives: the accessors of ``torch_sparse.SparseStorage``, as copies."""

    # Caches that torch_sparse may find empty.
    _row = _rowcount = _colptr = _colcount = _csr2csc = _csc2csr = None

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __call__(self) -> Any:
        """``Tensor.storage()``, which this object hides."""
        return self.value().storage()

    @property
    def _pattern(self) -> Pattern:
        return self._tensor._by_rows("storage")  # type: ignore[no-any-return]

    @property
    def _value(self) -> Tensor:
        return self._tensor.values()  # type: ignore[no-any-return]

    @property
    def _col(self) -> Tensor:
        return self.col()

    @property
    def _rowptr(self) -> Tensor:
        return self.rowptr()

    def value(self) -> Tensor:
        return self._tensor._share_values()  # type: ignore[no-any-return]

    def has_value(self) -> bool:
        return True

    def sparse_sizes(self) -> tuple[int, int]:
        return self._pattern.shape[0], self._pattern.shape[1]

    def col(self) -> Tensor:
        return exported(self._pattern.along(1))

    def rowptr(self) -> Tensor:
        return exported(self._pattern.row_pointers())

    def colcount(self) -> Tensor:
        origins.note_counting(self._tensor, "colcount")
        return self.colptr().diff()

    def row(self) -> Tensor:
        return exported(self._pattern.along(0))

    def rowcount(self) -> Tensor:
        origins.note_counting(self._tensor, "rowcount")
        return self.rowptr().diff()

    def colptr(self) -> Tensor:
        return exported(self._pattern.transposed()[0].row_pointers())

    def csr2csc(self) -> Tensor:
        return exported(self._pattern.transposed()[1])

    def csc2csr(self) -> Tensor:
        return exported(self._pattern.transposed()[0].transposed()[1])

    def sparse_size(self, dim: int) -> int:
        return self.sparse_sizes()[dim]

    def set_value_(self, value: Tensor | None, layout: str | None = None) -> Storage:
        self._tensor.set_value_(value, layout)
        return self
