"""The methods of ``torch_sparse.SparseTensor`` that `Sparse` offers too.

They are all that torch_sparse's free functions ask of their argument.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsemod._errors import unsupported
from sparsemod._pattern import Pattern, formats
from sparsemod._pattern.core import compact, exported
from sparsemod._pattern.derived import diagonal_length, symmetric
from sparsemod._pattern.diagonals import traceable_diagonal
from sparsemod._pattern.indices import INTEGER_DTYPES, check_range
from sparsemod._precision import summed
from sparsemod._torch_sparse import sources
from sparsemod._torch_sparse.sources import SPARSE_TENSOR, Source, form_of, lacks_values
from sparsemod._torch_sparse.storage import Storage, require_every_entry
from sparsemod._torch_sparse.views import unviewed

if TYPE_CHECKING:
    from typing_extensions import Self

_SYMMETRIC_REDUCTIONS = {"sum": "sum", "add": "sum", "mean": "mean", "min": "amin", "max": "amax"}


class _FromStorage:
    """A class method in torch_sparse, whose functions call it on their operand to make a result."""

    def __get__(self, operand: Any, cls: Any) -> Any:
        def from_storage(storage: Any) -> Any:
            """A `Sparse` with the entries of a ``torch_sparse.SparseStorage``."""
            result = cls._from_parts(*formats.from_storage(storage))
            if operand is None or operand._source is not None:
                form = SPARSE_TENSOR if operand is None else operand._source.form
                has_duplicates = len(storage._col) != result._pattern.nnz
                result._source = Source(form, storage._value is not None, has_duplicates)
            return cls(result) if operand is None else result

        return from_storage


class TorchSparseMethods:
    """A base class of `Sparse`. Each method means what it does in torch_sparse."""

    if TYPE_CHECKING:
        _pattern: Pattern
        _source: Source | None
        requires_grad: bool

        def values(self) -> Tensor: ...
        def nnz(self) -> int: ...
        def density(self) -> float: ...
        def with_values(self, values: Tensor) -> Self: ...
        def keep(self, mask: Tensor) -> Self: ...
        def to_sparse_coo(self) -> Tensor: ...
        @classmethod
        def _from_result(cls, values: Tensor, pattern: Pattern) -> Self: ...

    def _by_rows(self, operation: str) -> Pattern:
        pattern = self._pattern
        if pattern.sparse_dim != 2:
            raise NotImplementedError(
                f"`{operation}` needs two sparse dimensions, but this sparse tensor of "
                f"{pattern.describe()} has {pattern.sparse_dim}. Use `indices()` and `values()`."
            )
        return pattern

    def _like(self, values: Tensor, pattern: Pattern) -> Self:
        """A result that holds entries of this tensor."""
        return sources.inherit(self._from_result(values, pattern), self)

    def __eq__(self: Any, other: Any) -> Any:
        """Two that stand for a ``SparseTensor`` are equal or not as a whole, as they are there."""
        if (
            form_of(self) != SPARSE_TENSOR
            or form_of(other := self._operand(other)) != SPARSE_TENSOR
        ):
            return Tensor.__eq__(self, other)
        for each in (self, other):
            sources.require_distinct(each, "==")
        is_alike = self.has_value() == other.has_value() and self._pattern.matches(other._pattern)
        return is_alike and torch.equal(self.values(), other.values())

    def __ne__(self: Any, other: Any) -> Any:
        if (
            form_of(self) != SPARSE_TENSOR
            or form_of(other := self._operand(other)) != SPARSE_TENSOR
        ):
            return Tensor.__ne__(self, other)
        return not self == other

    __hash__ = Tensor.__hash__

    def _operand(self: Any, other: Any) -> Any:
        other = unviewed(other)
        return type(self)(other) if formats.is_torch_sparse(other) else other

    def is_quadratic(self) -> bool:
        """Whether there are as many rows as columns."""
        rows, columns = self._by_rows("is_quadratic").shape[:2]
        return rows == columns

    def is_symmetric(self) -> bool:
        """Whether the transpose has the same entries, with the same values."""
        if not self.is_quadratic():
            return False
        if not lacks_values(self):
            require_every_entry(self, "is_symmetric")
        transpose, order = self._pattern.transposed()
        values = self.values().detach()
        return transpose.matches(self._pattern) and torch.equal(values, values[order])

    def sparsity(self) -> float:
        """The share of positions without a stored entry."""
        return 1 - self.density()

    def avg_row_length(self) -> float:
        """The stored entries per row."""
        return self.nnz() / self._by_rows("avg_row_length").shape[0]

    def avg_col_length(self) -> float:
        """The stored entries per column."""
        return self.nnz() / self._by_rows("avg_col_length").shape[1]

    def bandwidth(self) -> int:
        """The largest distance of a stored entry from the diagonal."""
        return int(self._distances("bandwidth").max()) if self._pattern.nnz else 0

    def avg_bandwidth(self) -> float:
        """The mean distance of the stored entries from the diagonal."""
        return float(self._distances("avg_bandwidth").sum()) / max(self.nnz(), 1)

    def bandwidth_proportion(self, bandwidth: int) -> float:
        """The share of the stored entries that are at most this far from the diagonal."""
        is_near = self._distances("bandwidth_proportion") <= bandwidth
        return int(is_near.sum()) / max(self.nnz(), 1)

    def _distances(self, operation: str) -> Tensor:
        rows, columns = self._by_rows(operation).coordinates().long()
        return (rows - columns).abs()

    @property
    def storage(self) -> Any:
        """The accessors of ``SparseStorage``, such as `row()` and `value()`. Indices are copies."""
        return Storage(self)

    from_storage = _FromStorage()

    def coo(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Rows, columns and values."""
        storage = self.storage
        return storage.row(), storage.col(), storage.value()

    def csr(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Row pointer, columns and values."""
        storage = self.storage
        return storage.rowptr(), storage.col(), storage.value()

    def csc(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Column pointer, rows and values, in column order."""
        sources.require_distinct(self, "csc")
        transpose, order = self._by_rows("csc").transposed()
        values = None if lacks_values(self) else self.values().index_select(0, order)
        return exported(transpose.row_pointers()), exported(transpose.along(1)), values

    def sizes(self) -> list[int]:
        """The shape, as a list."""
        return list(self._pattern.shape)

    def sparse_sizes(self) -> tuple[int, ...]:
        """The sizes of the sparse dimensions."""
        return tuple(self._pattern.shape[: self._pattern.sparse_dim])

    def sparse_size(self, dim: int) -> int:
        """The size of one sparse dimension."""
        return self.sparse_sizes()[dim]

    def has_value(self) -> bool:
        """False for a graph without values, until it trains or is given some."""
        return not lacks_values(self)

    def set_value(self, value: Tensor | None, layout: str | None = None) -> Self:
        """`with_values`, for values in row order ("coo", "csr") or in column order ("csc")."""
        formats.check_layout(layout)
        if value is None:
            return sources.amend(self.fill_value(1.0), has_value=False)
        require_every_entry(self, "set_value")
        result = self.with_values(value)
        if layout != "csc":
            return result
        transpose, _ = result._by_rows("set_value").transposed()
        return result.with_values(value.index_select(0, transpose.transposed()[1]))

    def set_value_(self: Any, value: Tensor | None, layout: str | None = None) -> Any:
        """`set_value`, in place. The old values are let go, and gradients reach `value`."""
        return self._take_values(self.set_value(value, layout))

    def _take_values(self: Any, result: Any) -> Any:
        values = result.values().contiguous()
        has_history = values.requires_grad and torch.is_grad_enabled()
        if self.requires_grad and (has_history or not self.is_leaf):
            problem = "cannot give another history to a sparse tensor that requires gradients"
            raise unsupported("set_value_", problem, "Use the result of `W.set_value(value)`.")
        shared = result.with_values(values.detach())
        self.data = shared.clone() if self.requires_grad else shared
        self._shared_values = None if self.requires_grad else values
        self._stands_for_view, self._source = False, result._source
        return self

    def fill_value(self, fill_value: float, dtype: torch.dtype | None = None) -> Self:
        """This pattern with `fill_value` in every entry."""
        stored = self.values()
        values = torch.full((self._pattern.nnz,), fill_value, dtype=dtype, device=stored.device)
        if sources.has_duplicates(self):
            if not lacks_values(self):
                sources.require_distinct(self, "fill_value")
            values = values * stored.to(values.dtype)
        return self.with_values(values)

    def fill_value_(self, fill_value: float, dtype: torch.dtype | None = None) -> Self:
        """`fill_value`, in place."""
        return self._take_values(self.fill_value(fill_value, dtype))  # type: ignore[no-any-return]

    def add_nnz(self, other: Tensor, layout: str | None = None) -> Self:
        """With `other` added to the values."""
        sources.require_distinct(self, "add_nnz")
        if lacks_values(self):
            return self.set_value(other + 1, layout)
        return self.set_value(self.values() + other.to(self.values().dtype), layout)

    def mul_nnz(self, other: Tensor, layout: str | None = None) -> Self:
        """With the values multiplied by `other`."""
        sources.require_distinct(self, "mul_nnz")
        if lacks_values(self):
            return self.set_value(other, layout)
        return self.set_value(self.values() * other.to(self.values().dtype), layout)

    def add_nnz_(self, other: Tensor, layout: str | None = None) -> Self:
        """`add_nnz`, in place."""
        return self._overwrite(self.add_nnz(other, layout))  # type: ignore[no-any-return]

    def mul_nnz_(self: Any, other: Tensor, layout: str | None = None) -> Any:
        """`mul_nnz`, in place."""
        return self._overwrite(self.clone().mul_nnz(other, layout))  # Backward needs the old ones.

    def _overwrite(self: Any, result: Any) -> Any:
        return self._take_values(result) if lacks_values(self) else self.copy_(result)

    def masked_select_nnz(self, mask: Tensor, layout: str | None = None) -> Self:
        """The entries for which `mask`, in row order or in column order ("csc"), holds."""
        formats.check_layout(layout)
        require_every_entry(self, "masked_select_nnz")
        pattern = self._by_rows("masked_select_nnz")
        _check_mask(mask, pattern.nnz, "stored entry")
        mask = mask.to(pattern.device)
        return self.keep(mask[self.storage.csc2csr()] if layout == "csc" else mask)

    def index_select_nnz(self, idx: Tensor, layout: str | None = None) -> Self:
        """The entries with these numbers, sorted by row. One that is named twice is doubled."""
        formats.check_layout(layout)
        sources.require_distinct(self, "index_select_nnz")
        pattern = self._by_rows("index_select_nnz")
        if idx.dim() != 1 or idx.dtype not in INTEGER_DTYPES:
            came = f"the dtype {idx.dtype} and the shape {tuple(idx.shape)}"
            raise ValueError(f"`idx` must be a vector of integers, but has {came}.")
        idx = idx.to(pattern.device, torch.int64)
        idx = torch.where(idx < 0, idx + pattern.nnz, idx)
        check_range(idx, pattern.nnz, f"the {pattern.nnz} stored entries")
        entries = self.storage.csc2csr()[idx] if layout == "csc" else idx
        indices, values = pattern.coordinates()[:, entries], self.values().index_select(0, entries)
        result = self._like(*formats.from_entries(indices, values, pattern.shape))
        return sources.amend(result, has_duplicates=result._pattern.nnz < len(idx))

    def masked_select(self: Any, *args: Any, **kwargs: Any) -> Any:
        """With `(dim, mask)`, the rows or columns where `mask` holds. Else PyTorch's method."""
        if len(args) + len(kwargs) < 2:
            return Tensor.masked_select(self, *args, **kwargs)
        return self._slices_where(*args, **kwargs)

    # PyTorch parses arguments before any handler sees them, and would refuse those of torch_sparse.
    def add(self: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        """PyTorch's method, which here takes a ``SparseTensor`` too."""
        return Tensor.add(self, self._operand(other), *args, **kwargs)

    def mul(self: Any, other: Any, **kwargs: Any) -> Any:
        """PyTorch's method, which here takes a ``SparseTensor`` too."""
        return Tensor.mul(self, self._operand(other), **kwargs)

    def max(self: Any, *args: Any, **kwargs: Any) -> Any:
        """PyTorch's method, whose `dim` may here be None."""
        return Tensor.max(self) if _is_none(args, kwargs) else Tensor.max(self, *args, **kwargs)

    def min(self: Any, *args: Any, **kwargs: Any) -> Any:
        """PyTorch's method, whose `dim` may here be None."""
        return Tensor.min(self) if _is_none(args, kwargs) else Tensor.min(self, *args, **kwargs)

    def select(self: Any, dim: int, index: Any = None, *, idx: Any = None) -> Any:
        """PyTorch's method, whose `index` may here be called `idx`."""
        return Tensor.select(self, dim, idx if index is None else index)

    def index_select(self: Any, dim: int, index: Any = None, *, idx: Any = None) -> Any:
        """PyTorch's method, whose `index` may here be called `idx`."""
        return Tensor.index_select(self, dim, idx if index is None else index)

    def _slices_where(self: Any, dim: int, mask: Tensor) -> Any:
        _check_mask(mask, self.size(dim), f"index of dimension {dim}")
        return self.index_select(dim, mask.nonzero()[:, 0])

    def permute(self: Any, *args: Any, **kwargs: Any) -> Any:
        """With a vector of nodes, rows and columns in that order. Else PyTorch's method."""
        order = args[0] if len(args) == 1 else kwargs.get("perm")
        if not isinstance(order, Tensor) or order.dim() != 1:
            return Tensor.permute(self, *args, **kwargs)
        if not self.is_quadratic():
            raise ValueError(
                f"`permute` by an order of nodes needs a square matrix, but got the shape "
                f"{tuple(self.shape)}. Use `W[rows][:, columns]`."
            )
        return self.index_select(0, order).index_select(1, order)

    def sparse_resize(self, sparse_sizes: tuple[int, int]) -> Self:
        """The same entries in a matrix of other sizes, which must hold them all."""
        pattern, (rows, columns) = self._by_rows("sparse_resize"), sparse_sizes
        shape = (rows, columns, *pattern.shape[2:])
        return self._like(*formats.from_entries(pattern.coordinates(), self.values(), shape))

    def sparse_reshape(self, num_rows: int, num_cols: int) -> Self:
        """The same entries in row-major order, in a matrix of other sizes. One may be -1."""
        pattern = self._by_rows("sparse_reshape")
        sizes = torch.empty(pattern.shape[:2], dtype=torch.bool, device="meta")
        rows, columns = sizes.view(num_rows, num_cols).shape
        flat = pattern.along(0).long() * pattern.shape[1] + pattern.along(1)
        indices = torch.stack([flat // columns, flat % columns])
        return self._like(self.values(), compact(indices, (rows, columns, *pattern.shape[2:])))

    def get_diag(self) -> Tensor:
        """The main diagonal, as a dense tensor."""
        require_every_entry(self, "get_diag")
        return formats.diagonal(self.values(), self._by_rows("get_diag"))

    def remove_diag(self, k: int = 0) -> Self:
        """Without the entries on diagonal `k`."""
        rest, entries = traceable_diagonal(self._by_rows("remove_diag"), operator.index(k), False)
        return self._like(self.values().index_select(0, entries), rest)

    def set_diag(self, values: Tensor | None = None, k: int = 0) -> Self:
        """With `values` (default: ones) in place of diagonal `k`."""
        pattern, stored = self._by_rows("set_diag"), self.values()
        result, entries = traceable_diagonal(pattern, operator.index(k), True)
        diagonal = stored.new_ones(diagonal_length(pattern, k), *stored.shape[1:])
        has_value = values is not None and not lacks_values(self)
        if has_value:
            diagonal[:] = values  # type: ignore[assignment]
        graph = self._from_result(torch.cat([stored, diagonal]).index_select(0, entries), result)
        return sources.inherit(graph, self, has_value=has_value)

    def fill_diag(self, fill_value: float, k: int = 0) -> Self:
        """With `fill_value` in place of diagonal `k`."""
        return self.set_diag(self.values().new_full((), fill_value), k)

    def to_symmetric(self, reduce: str = "sum") -> Self:
        """The union with the transpose; where both have an entry, `reduce` joins the two."""
        if reduce not in _SYMMETRIC_REDUCTIONS:
            raise ValueError(f"`reduce` must be one of {[*_SYMMETRIC_REDUCTIONS]}, not {reduce!r}.")
        union, slots = symmetric(self._by_rows("to_symmetric"))
        if lacks_values(self):
            ones = self._like(self.values().new_ones(union.nnz), union)
            return sources.amend(ones, has_duplicates=False)
        if _SYMMETRIC_REDUCTIONS[reduce] != "sum":
            sources.require_distinct(self, f"to_symmetric({reduce!r})")
        values = torch.cat([self.values(), self.values()])
        slots = slots.to(values.device)
        merged = summed(values, slots, union.nnz)
        if _SYMMETRIC_REDUCTIONS[reduce] != "sum":
            slots = slots.long().view(-1, *[1] * (values.dim() - 1)).expand_as(values)
            # A start that ties with the result would take a share of its gradient.
            start = torch.full_like(merged, torch.nan if merged.is_floating_point() else 0)
            reduction = _SYMMETRIC_REDUCTIONS[reduce]
            merged = start.scatter_reduce(0, slots, values, reduction, include_self=False)
        return sources.amend(self._like(merged, union), has_value=True, has_duplicates=False)

    def matmul(self, other: Any, reduce: str = "sum") -> Tensor:
        """The product with `other`; "mean", "min" and "max" reduce over the stored entries."""
        other = self._operand(other)
        if reduce in ("sum", "add"):
            return torch.matmul(self, other)  # type: ignore[arg-type]
        return torch.sparse.mm(self, other, reduce)  # type: ignore[no-any-return]

    spmm = spspmm = matmul

    def _exported_values(self, dtype: torch.dtype | None) -> Tensor:
        """As in torch_sparse, `dtype` is only for the ones that stand in for missing values."""
        is_cast = dtype is not None and lacks_values(self)
        return self.values().to(dtype) if is_cast else self.values()

    def to_torch_sparse_coo_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        """`to_sparse_coo`. As in torch_sparse, stored values keep their own dtype."""
        return self.with_values(self._exported_values(dtype)).to_sparse_coo()

    def to_torch_sparse_csr_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        """`to_sparse_csr`. Stored values keep their own dtype."""
        pattern = self._by_rows("to_torch_sparse_csr_tensor")
        return formats.to_native(self._exported_values(dtype), pattern, torch.sparse_csr)

    def to_torch_sparse_csc_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        """`to_sparse_csc`. Stored values keep their own dtype."""
        return self.with_values(self._exported_values(dtype)).to_sparse_coo().to_sparse_csc()

    def coalesce(self, reduce: str = "sum") -> Self:
        """With each position once. A graph without values stays one."""
        if not sources.has_duplicates(self):  # There, `set_value_` on the result spares this one.
            return self.copy() if form_of(self) == SPARSE_TENSOR else self
        is_bare = lacks_values(self)
        if not is_bare and reduce not in ("sum", "add"):
            sources.require_distinct(self, f"coalesce({reduce!r})")
        values = torch.ones_like(self.values()) if is_bare else self.values()
        result = self._like(values, self._pattern)
        return sources.amend(result, has_value=not is_bare, has_duplicates=False)

    def copy(self) -> Self:
        """Another tensor with the same memory."""
        return type(self)(self)  # type: ignore[call-arg]

    def to_device(self: Any, device: torch.device, non_blocking: bool = False) -> Any:
        """`to(device)`."""
        return self.to(device, non_blocking=non_blocking)

    def device_as(self, tensor: Tensor, non_blocking: bool = False) -> Any:
        """`to(tensor.device)`."""
        return self.to_device(tensor.device, non_blocking)

    def fill_cache_(self) -> Self:
        """Index the rows and the transpose now, and not at their first use."""
        self._by_rows("fill_cache_").row_pointers()
        self._pattern.transposed()[0].row_pointers()
        return self

    def clear_cache_(self) -> Self:
        """Leaves the caches: they belong to the pattern, which other tensors may share."""
        return self


def _is_none(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the one argument is a `dim` of None."""
    return len(args) + len(kwargs) == 1 and (args[0] if args else kwargs.get("dim", 0)) is None


def _check_mask(mask: Tensor, length: int, item: str) -> None:
    if mask.dtype != torch.bool or mask.shape != (length,):
        raise ValueError(
            f"`mask` needs one bool for each {item}, {length} in all, but has the dtype "
            f"{mask.dtype} and the shape {tuple(mask.shape)}."
        )
