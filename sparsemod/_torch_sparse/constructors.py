"""The constructors of ``SparseTensor``. What they make counts as made from one."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsemod._pattern import Pattern, formats
from sparsemod._pattern.indices import INTEGER_DTYPES, expand_pointers
from sparsemod._torch_sparse.sources import SPARSE_TENSOR, Source

if TYPE_CHECKING:
    from typing_extensions import Self

Sizes = Sequence[int | None] | None

KEYWORDS = ("row", "rowptr", "col", "value", "sparse_sizes", "is_sorted", "trust_data")


class Constructors:
    """A base class of `Sparse`. Indices are checked and sorted, whatever the caller vouches."""

    if TYPE_CHECKING:
        _source: Source | None

        def __init__(self, *args: Any, **kwargs: Any) -> None: ...
        @classmethod
        def _from_parts(cls, values: Tensor, pattern: Pattern) -> Self: ...
        @classmethod
        def _from_result(cls, values: Tensor, pattern: Pattern) -> Self: ...

    @classmethod
    def _from_keywords(
        cls,
        *,
        row: Tensor | None = None,
        rowptr: Tensor | None = None,
        col: Tensor | None = None,
        value: Tensor | None = None,
        sparse_sizes: Sizes = None,
        is_sorted: bool = False,
        trust_data: bool = False,
    ) -> Self:
        """As in torch_sparse, values that are in order already are shared."""
        if col is None or (row is None and rowptr is None):
            raise TypeError("`Sparse` needs `data`, or `col` with `row` or `rowptr`.")
        if sparse_sizes is not None and len(sparse_sizes) != 2:
            raise ValueError(f"`sparse_sizes` must be a pair, but got {tuple(sparse_sizes)}.")
        rows, columns = (None, None) if sparse_sizes is None else sparse_sizes
        col = _vector("col", col)
        if rowptr is not None:
            rowptr = _vector("rowptr", rowptr)
            rows = max(len(rowptr) - 1, 0) if rows is None else rows
        row = expand_pointers(rowptr, rows, len(col)) if row is None else _vector("row", row)  # type: ignore[arg-type]
        if value is not None and not (isinstance(value, Tensor) and value.layout == torch.strided):
            raise TypeError(f"`value` must be a dense tensor or None, not {type(value).__name__}.")
        values = torch.ones(len(col), device=col.device) if value is None else value.contiguous()
        indices = formats.stacked([row, col])
        shape = (_size(rows, row), _size(columns, col), *values.shape[1:])
        values, pattern = formats.from_entries(indices, values, shape)
        make = cls._from_parts if values is value else cls._from_result
        graph = make(values, pattern.to(values.device))
        graph._source = Source(SPARSE_TENSOR, value is not None, len(col) != pattern.nnz)
        return graph

    @classmethod
    def from_edge_index(
        cls,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        sparse_sizes: Sizes = None,
        is_sorted: bool = False,
        trust_data: bool = False,
    ) -> Self:
        """With the rows ``edge_index[0]`` and the columns ``edge_index[1]``."""
        if not isinstance(edge_index, Tensor) or edge_index.dim() != 2 or len(edge_index) != 2:
            came = tuple(edge_index.shape) if hasattr(edge_index, "shape") else type(edge_index)
            raise ValueError(f"`edge_index` must be a tensor of shape (2, E), but got {came}.")
        if edge_index.layout != torch.strided:
            raise TypeError(
                "`edge_index` must be a dense list of edges, such as `W.indices()`, but got a "
                "sparse tensor."
            )
        return cls(row=edge_index[0], col=edge_index[1], value=edge_attr, sparse_sizes=sparse_sizes)

    @classmethod
    def from_dense(cls, mat: Tensor, has_value: bool = True) -> Self:
        """The nonzeros of a matrix. Further dimensions become a vector in each entry."""
        if not isinstance(mat, Tensor) or mat.layout != torch.strided or mat.dim() < 2:
            raise TypeError(
                "`from_dense` takes a dense tensor with at least two dimensions. For anything "
                "else, call `Sparse(data)`."
            )
        indices = ((mat != 0).flatten(2).any(2) if mat.dim() > 2 else mat).nonzero().t()
        values = mat[tuple(indices)] if has_value else None
        return cls.from_edge_index(indices, values, mat.shape[:2])

    @classmethod
    def from_scipy(cls, mat: Any, has_value: bool = True) -> Self:
        """From a SciPy matrix. Duplicates are summed in every format but the compressed ones."""
        if not formats.is_scipy(mat):
            raise TypeError(f"`from_scipy` takes a SciPy sparse matrix, not {type(mat).__name__}.")
        if mat.format not in ("csr", "csc") or mat.ndim != 2:
            return cls._from_matrix(mat, has_value)
        formats.parse(mat)  # SciPy's own conversion trusts the pointers.
        entries = mat.tocoo()
        row, col, value = map(formats.from_numpy, (entries.row, entries.col, entries.data))
        return cls(row=row, col=col, value=value if has_value else None, sparse_sizes=mat.shape)

    @classmethod
    def from_torch_sparse_coo_tensor(cls, mat: Tensor, has_value: bool = True) -> Self:
        """From a native COO tensor, whose duplicates are summed."""
        return cls._from_matrix(mat, has_value)

    @classmethod
    def from_torch_sparse_csr_tensor(cls, mat: Tensor, has_value: bool = True) -> Self:
        """From a native CSR tensor."""
        value = mat.values() if has_value else None
        rowptr, col = mat.crow_indices(), mat.col_indices()
        return cls(rowptr=rowptr, col=col, value=value, sparse_sizes=mat.shape[:2])

    @classmethod
    def _from_matrix(cls, mat: Any, has_value: bool) -> Self:
        values, pattern = formats.parse(mat)
        sizes = pattern.shape[:2]
        return cls.from_edge_index(pattern.coordinates(), values if has_value else None, sizes)

    @classmethod
    def eye(
        cls,
        M: int,
        N: int | None = None,
        has_value: bool = True,
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        fill_cache: bool = False,
    ) -> Self:
        """Ones on the diagonal."""
        sizes = M, M if N is None else N
        nodes = torch.arange(max(0, min(sizes)), device=device)
        value = torch.ones(len(nodes), dtype=dtype, device=device) if has_value else None
        graph: Any = cls(row=nodes, col=nodes, value=value, sparse_sizes=sizes)
        return graph.fill_cache_() if fill_cache else graph  # type: ignore[no-any-return]


def _vector(name: str, index: Any) -> Tensor:
    is_dense = isinstance(index, Tensor) and index.layout == torch.strided
    if not is_dense or index.dtype not in INTEGER_DTYPES or index.dim() != 1:
        came = f"{index.dtype} of shape {tuple(index.shape)}" if is_dense else type(index).__name__
        raise TypeError(f"`{name}` must be a vector of integers, but got {came}.")
    return index.as_subclass(Tensor)  # PyG's `Index` would pass its type on to the pattern.


def _size(given: int | None, index: Tensor) -> int:
    if given is not None:
        return operator.index(given)
    return max(0, int(index.max()) + 1) if len(index) else 0
