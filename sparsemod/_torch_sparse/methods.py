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
from sparsemod._pattern.derived import by_diagonal, diagonal_length, symmetric, with_diagonal
from sparsemod._pattern.indices import INTEGER_DTYPES, check_range
from sparsemod._precision import summed
from sparsemod._torch_sparse import origins
from sparsemod._torch_sparse.origins import followed
from sparsemod._torch_sparse.storage import Storage

if TYPE_CHECKING:
    from typing_extensions import Self

_SYMMETRIC_REDUCTIONS = {"sum": "sum", "add": "sum", "mean": "mean", "min": "amin", "max": "amax"}


class TorchSparseMethods:
    """A base class of `Sparse`. Each method means what it does in torch_sparse."""

    if TYPE_CHECKING:
        _pattern: Pattern
        requires_grad: bool

        def values(self) -> Tensor: ...
        def nnz(self) -> int: ...
        def density(self) -> float: ...
        def with_values(self, values: Tensor) -> Self: ...
        def keep(self, mask: Tensor) -> Self: ...
        def to_sparse_coo(self) -> Tensor: ...
        @classmethod
        def _from_parts(cls, values: Tensor, pattern: Pattern) -> Self: ...

    def _by_rows(self, operation: str) -> Pattern:
        pattern = self._pattern
        if pattern.sparse_dim != 2:
            raise NotImplementedError(
                f"`{operation}` needs two sparse dimensions, but this sparse tensor of "
                f"{pattern.describe()} has {pattern.sparse_dim}. Use `indices()` and `values()`."
            )
        return pattern

    def is_quadratic(self) -> bool:
        """Whether there are as many rows as columns."""
        rows, columns = self._by_rows("is_quadratic").shape[:2]
        return rows == columns

    def is_symmetric(self) -> bool:
        """Whether the transpose has the same entries, with the same values."""
        if not self.is_quadratic():
            return False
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

    @followed
    def from_storage(self, storage: Any) -> Self:
        """A `Sparse` with the entries of a ``torch_sparse.SparseStorage``."""
        return self._from_parts(*formats.from_storage(storage))

    @followed
    def coo(self) -> tuple[Tensor, Tensor, Tensor]:
        """Rows, columns and values."""
        return self.storage.row(), self.storage.col(), self.values()

    @followed
    def csr(self) -> tuple[Tensor, Tensor, Tensor]:
        """Row pointer, columns and values."""
        return self.storage.rowptr(), self.storage.col(), self.values()

    @followed
    def csc(self) -> tuple[Tensor, Tensor, Tensor]:
        """Column pointer, rows and values, in column order."""
        transpose, order = self._by_rows("csc").transposed()
        values = self.values().index_select(0, order)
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
        """Always true: a source without values gets ones."""
        return True

    def set_value(self, value: Tensor | None, layout: str | None = None) -> Self:
        """`with_values`, for values in row order ("coo", "csr") or in column order ("csc")."""
        formats.check_layout(layout)
        if value is None:
            ones = self.fill_value(1.0)
            origins.amend(ones, has_value=False)
            return ones
        result = self.with_values(value)
        if layout != "csc":
            return result
        transpose, _ = result._by_rows("set_value").transposed()
        return result.with_values(value.index_select(0, transpose.transposed()[1]))

    def set_value_(self: Any, value: Tensor | None, layout: str | None = None) -> Any:
        """`set_value`, in place. The old values are let go, and gradients reach `value`."""
        result = self.set_value(value, layout)
        values = result.values().contiguous()
        has_history = values.requires_grad and torch.is_grad_enabled()
        if self.requires_grad and (has_history or not self.is_leaf):
            problem = "cannot give another history to a sparse tensor that requires gradients"
            raise unsupported("set_value_", problem, "Use the result of `W.set_value(value)`.")
        shared = result.with_values(values.detach())
        self.data = shared.clone() if self.requires_grad else shared
        self._shared_values = None if self.requires_grad else values
        self._stands_for_view, self._origin = False, result._origin
        return self

    @followed
    def fill_value(self, fill_value: float, dtype: torch.dtype | None = None) -> Self:
        """This pattern with `fill_value` in every entry."""
        size, device = (self._pattern.nnz,), self.values().device
        return self.with_values(torch.full(size, fill_value, dtype=dtype, device=device))

    def fill_value_(self, fill_value: float, dtype: torch.dtype | None = None) -> Self:
        """`fill_value`, in place."""
        return self.set_value_(self.fill_value(fill_value, dtype).values())  # type: ignore[no-any-return]

    def add_nnz(self, other: Tensor, layout: str | None = None) -> Self:
        """With `other` added to the values."""
        return self.set_value(self.values() + other.to(self.values().dtype), layout)

    def mul_nnz(self, other: Tensor, layout: str | None = None) -> Self:
        """With the values multiplied by `other`."""
        return self.set_value(self.values() * other.to(self.values().dtype), layout)

    def add_nnz_(self, other: Tensor, layout: str | None = None) -> Self:
        """`add_nnz`, in place."""
        return self._overwrite(self.add_nnz(other, layout))

    def mul_nnz_(self: Any, other: Tensor, layout: str | None = None) -> Any:
        """`mul_nnz`, in place."""
        return self._overwrite(self.clone().mul_nnz(other, layout))  # Backward needs the old ones.

    def _overwrite(self, result: Self) -> Self:
        origins.amend(self.copy_(result), has_value=True)  # type: ignore[attr-defined]
        return self

    @followed
    def masked_select_nnz(self, mask: Tensor, layout: str | None = None) -> Self:
        """The entries for which `mask`, in row order or in column order ("csc"), holds."""
        formats.check_layout(layout)
        pattern = self._by_rows("masked_select_nnz")
        _check_mask(mask, pattern.nnz, "stored entry")
        mask = mask.to(pattern.device)
        return self.keep(mask[self.storage.csc2csr()] if layout == "csc" else mask)

    def index_select_nnz(self, idx: Tensor, layout: str | None = None) -> Self:
        """The entries with these numbers, sorted by row. One that is named twice is doubled."""
        formats.check_layout(layout)
        pattern = self._by_rows("index_select_nnz")
        if idx.dim() != 1 or idx.dtype not in INTEGER_DTYPES:
            came = f"the dtype {idx.dtype} and the shape {tuple(idx.shape)}"
            raise ValueError(f"`idx` must be a vector of integers, but has {came}.")
        idx = idx.to(pattern.device, torch.int64)
        idx = torch.where(idx < 0, idx + pattern.nnz, idx)
        check_range(idx, pattern.nnz, f"the {pattern.nnz} stored entries")
        entries = self.storage.csc2csr()[idx] if layout == "csc" else idx
        indices, values = pattern.coordinates()[:, entries], self.values().index_select(0, entries)
        result = self._from_parts(*formats.from_entries(indices, values, pattern.shape))
        origins.inherit(result, [self])
        origins.note_counting(self, "index_select_nnz")
        if result._pattern.nnz < len(idx):
            origins.amend(result, has_duplicates=True)
        return result

    def masked_select(self: Any, *args: Any, **kwargs: Any) -> Any:
        """With `(dim, mask)`, the rows or columns where `mask` holds. Else PyTorch's method."""
        if len(args) + len(kwargs) < 2:
            return Tensor.masked_select(self, *args, **kwargs)
        return self._slices_where(*args, **kwargs)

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

    @followed
    def sparse_resize(self, sparse_sizes: tuple[int, int]) -> Self:
        """The same entries in a matrix of other sizes, which must hold them all."""
        pattern, (rows, columns) = self._by_rows("sparse_resize"), sparse_sizes
        shape = (rows, columns, *pattern.shape[2:])
        return self._from_parts(*formats.from_entries(pattern.coordinates(), self.values(), shape))

    @followed
    def sparse_reshape(self, num_rows: int, num_cols: int) -> Self:
        """The same entries in row-major order, in a matrix of other sizes. One may be -1."""
        pattern = self._by_rows("sparse_reshape")
        sizes = torch.empty(pattern.shape[:2], dtype=torch.bool, device="meta")
        rows, columns = sizes.view(num_rows, num_cols).shape
        flat = pattern.along(0).long() * pattern.shape[1] + pattern.along(1)
        indices = torch.stack([flat // columns, flat % columns])
        return self._from_parts(
            self.values(), compact(indices, (rows, columns, *pattern.shape[2:]))
        )

    @followed
    def get_diag(self) -> Tensor:
        """The main diagonal, as a dense tensor."""
        return formats.diagonal(self.values(), self._by_rows("get_diag"))

    @followed
    def remove_diag(self, k: int = 0) -> Self:
        """Without the entries on diagonal `k`."""
        rest, entries = by_diagonal(self._by_rows("remove_diag"), torch.ne, operator.index(k))
        return self._from_parts(self.values().index_select(0, entries), rest)

    @followed
    def set_diag(self, values: Tensor | None = None, k: int = 0) -> Self:
        """With `values` (default: ones) in place of diagonal `k`."""
        pattern, stored = self._by_rows("set_diag"), self.values()
        result, sources = with_diagonal(pattern, operator.index(k))
        diagonal = stored.new_ones(diagonal_length(pattern, k), *stored.shape[1:])
        if values is not None:
            diagonal[:] = values
        return self._from_parts(torch.cat([stored, diagonal]).index_select(0, sources), result)

    def fill_diag(self, fill_value: float, k: int = 0) -> Self:
        """With `fill_value` in place of diagonal `k`."""
        return self.set_diag(self.values().new_full((), fill_value), k)

    @followed
    def to_symmetric(self, reduce: str = "sum") -> Self:
        """The union with the transpose; where both have an entry, `reduce` joins the two."""
        if reduce not in _SYMMETRIC_REDUCTIONS:
            raise ValueError(f"`reduce` must be one of {[*_SYMMETRIC_REDUCTIONS]}, not {reduce!r}.")
        union, slots = symmetric(self._by_rows("to_symmetric"))
        values = torch.cat([self.values(), self.values()])
        slots = slots.to(values.device)
        merged = summed(values, slots, union.nnz)
        if _SYMMETRIC_REDUCTIONS[reduce] != "sum":
            slots = slots.long().view(-1, *[1] * (values.dim() - 1)).expand_as(values)
            # A start that ties with the result would take a share of its gradient.
            start = torch.full_like(merged, torch.nan if merged.is_floating_point() else 0)
            reduction = _SYMMETRIC_REDUCTIONS[reduce]
            merged = start.scatter_reduce(0, slots, values, reduction, include_self=False)
        return self._from_parts(merged, union)

    def matmul(self, other: Any, reduce: str = "sum") -> Tensor:
        """The product with `other`; "mean", "min" and "max" reduce over the stored entries."""
        if formats.is_torch_sparse(other):
            other = type(self)(other)  # type: ignore[call-arg]
        if reduce in ("sum", "add"):
            return torch.matmul(self, other)  # type: ignore[arg-type]
        return torch.sparse.mm(self, other, reduce)  # type: ignore[no-any-return]

    spmm = spspmm = matmul

    def _exported_values(self, dtype: torch.dtype | None) -> Tensor:
        """As in torch_sparse, `dtype` is only for the ones that stand in for missing values."""
        is_cast = dtype is not None and origins.lacks_values(self)
        return self.values().to(dtype) if is_cast else self.values()

    def to_torch_sparse_coo_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        """`to_sparse_coo`. As in torch_sparse, stored values keep their own dtype."""
        return self.to_sparse_coo()

    def to_torch_sparse_csr_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        """`to_sparse_csr`. Stored values keep their own dtype."""
        pattern = self._by_rows("to_torch_sparse_csr_tensor")
        return formats.to_native(self._exported_values(dtype), pattern, torch.sparse_csr)

    def to_torch_sparse_csc_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        """`to_sparse_csc`. Stored values keep their own dtype."""
        return self.with_values(self._exported_values(dtype)).to_sparse_coo().to_sparse_csc()

    def coalesce(self, reduce: str = "sum") -> Self:
        """This matrix, whose duplicates were summed when it was made."""
        if not origins.has_duplicates(self):
            return self
        # A copy can forget the duplicates, but could not stand in for what trains or is registered.
        is_state = self.requires_grad or isinstance(self, torch.nn.Parameter | torch.nn.Buffer)
        result = self if is_state else self.copy()
        origins.follow("coalesce", (self, reduce), None, result)
        if not is_state:
            origins.amend(result, has_duplicates=False)
        return result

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


def _check_mask(mask: Tensor, length: int, item: str) -> None:
    if mask.dtype != torch.bool or mask.shape != (length,):
        raise ValueError(
            f"`mask` needs one bool for each {item}, {length} in all, but has the dtype "
            f"{mask.dtype} and the shape {tuple(mask.shape)}."
        )
