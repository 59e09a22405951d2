"""Other libraries' sparse tensors, to and from ``(values, Pattern)``."""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsemod._pattern import Pattern, search
from sparsemod._pattern.core import UnknownPattern, compact, exported
from sparsemod._pattern.derived import coalesce, diagonal_indices
from sparsemod._pattern.indices import check_coordinates, check_range, expand_pointers
from sparsemod._precision import accumulable, gathered

Parts = tuple[Tensor, Pattern]

_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)
NATIVE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, *_BLOCKED)


def torch_sparse_class() -> type | None:
    # Nobody can hold a SparseTensor before its package is imported, so we need not import it.
    return getattr(sys.modules.get("torch_sparse"), "SparseTensor", None)


def is_torch_sparse(data: object) -> bool:
    return isinstance(data, torch_sparse_class() or ())


def is_edge_index(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("torch_geometric"), "EdgeIndex", ()))


def is_scipy(data: object) -> bool:
    return (
        not isinstance(data, Tensor) and "scipy.sparse" in sys.modules and _scipy().issparse(data)
    )


def check_layout(layout: str | None) -> None:
    if layout not in (None, "coo", "csr", "csc"):
        raise ValueError(f"`layout` must be 'coo', 'csr' or 'csc', but got {layout!r}.")


def parse(data: Any) -> Parts:
    """Check, sort and merge the entries of `data`. The values may share its memory and graph."""
    if is_torch_sparse(data):
        return from_storage(data.storage)
    if is_edge_index(data):
        ones = torch.ones(data.size(1), device=data.device)
        return from_entries(data.as_tensor(), ones, data.get_sparse_size())
    if is_scipy(data):
        return _from_scipy(data)
    if isinstance(data, np.ndarray):
        data = from_numpy(data)
    if not isinstance(data, Tensor) or data.layout not in (torch.strided, *NATIVE_LAYOUTS):
        came = data.layout if isinstance(data, Tensor) else type(data).__name__
        raise TypeError(
            f"A sparse tensor cannot be made from {came}. Pass a torch_sparse.SparseTensor, a "
            "SciPy sparse matrix, a NumPy array, or a dense or sparse torch.Tensor."
        )
    if data.is_nested or data.is_quantized:
        raise TypeError("A nested or quantized tensor cannot be made sparse. Pass a plain one.")
    if data.dim() == 0:
        raise ValueError("A sparse tensor needs a dimension, but got the shape (). Reshape it.")
    if data.is_meta:
        sparse_dim = data.dim() - (0 if data.layout == torch.strided else data.dense_dim())
        pattern = UnknownPattern(data.shape, sparse_dim, nnz=0)
        return torch.empty(pattern.values_shape, dtype=data.dtype, device="meta"), pattern
    if data.layout == torch.strided:
        indices = data.nonzero().t()
        return data[tuple(indices)], compact(indices, data.shape)
    return _from_coo(data) if data.is_sparse else _from_native_compressed(data)


def from_entries(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Parts:
    """Check, sort and merge raw COO entries."""
    _check_entries(indices, values, shape)
    return coalesce(indices, values, shape, may_share=True)


def from_storage(storage: Any) -> Parts:
    """The entries of a ``torch_sparse.SparseStorage``, whose own methods trust its indices."""
    rows, pointers, columns, values = storage._row, storage._rowptr, storage._col, storage._value
    sizes = storage.sparse_sizes()
    # A pointer that torch_sparse derived from unsorted rows is wrong through no fault of the rows.
    if pointers is not None and (rows is None or (rows[1:] >= rows[:-1]).all()):
        expanded = expand_pointers(pointers, sizes[0], len(columns))
        rows = expanded if rows is None else rows
    if values is None:
        values = torch.ones(len(columns), device=columns.device)
    return from_entries(stacked([rows, columns]), values, (*sizes, *values.shape[1:]))


def stacked(coordinates: Sequence[Tensor]) -> Tensor:
    shapes = [tuple(index.shape) for index in coordinates]
    if len(set(shapes)) > 1:
        raise ValueError(f"Every dimension needs one index per entry, but got the shapes {shapes}.")
    return torch.stack(list(coordinates))


def _check_entries(indices: Tensor, values: Tensor, shape: Sequence[int]) -> None:
    check_coordinates(indices, shape)
    expected = (indices.shape[1], *shape[len(indices) :])
    if values.shape != expected:
        raise ValueError(
            f"{indices.shape[1]} indices into the shape {tuple(shape)} need values of shape "
            f"{expected}, but got {tuple(values.shape)}."
        )


def _from_coo(data: Tensor) -> Parts:
    indices, values = data._indices(), data._values()
    _check_entries(indices, values, data.shape)
    if data.requires_grad and torch.is_grad_enabled():  # Only this route carries gradients.
        merged = (data if data.is_coalesced() else accumulable(data)).coalesce()
        indices, values = merged.indices(), merged.values().to(data.dtype)
    return coalesce(indices, values, data.shape, may_share=True)


def native_indices(data: Tensor) -> tuple[Tensor, ...]:
    """The unchecked index tensors of a native sparse tensor, with any pointers first."""
    if data.is_sparse:
        return (data._indices(),)
    if data.layout in _BY_ROW:
        return data.crow_indices(), data.col_indices()
    return data.ccol_indices(), data.row_indices()


def _from_native_compressed(data: Tensor) -> Parts:
    pointers, plain = native_indices(data)
    by_row, blocked = data.layout in _BY_ROW, data.layout in _BLOCKED
    return _from_compressed(pointers, plain, data.values(), data.shape, by_row, blocked)


def _from_compressed(
    pointers: Tensor,
    plain: Tensor,
    values: Tensor,
    shape: Sequence[int],
    by_row: bool,
    blocked: bool,
) -> Parts:
    """CSR, CSC, BSR or BSC, with any batch dimensions in front."""
    batch = tuple(pointers.shape[:-1])
    sizes = tuple(shape[len(batch) : len(batch) + 2])
    if tuple(shape[: len(batch)]) != batch or plain.shape[:-1] != batch or len(sizes) != 2:
        raise ValueError(
            f"Pointers of shape {tuple(pointers.shape)} and indices of shape {tuple(plain.shape)} "
            f"do not have the batch dimensions of the shape {tuple(shape)}."
        )
    if values.shape[: plain.dim()] != plain.shape:
        raise ValueError(
            f"Indices of shape {tuple(plain.shape)} need one value each, but the values have the "
            f"shape {tuple(values.shape)}."
        )
    values, count, items = values.flatten(0, len(batch)), plain.shape[-1], math.prod(batch)
    block = tuple(values.shape[1:3]) if blocked else (1, 1)
    if len(block) != 2 or 0 in block or sizes[0] % block[0] or sizes[1] % block[1]:
        raise ValueError(f"Blocks of shape {block} do not tile a matrix of shape {sizes}.")
    grid = (sizes[0] // block[0], sizes[1] // block[1])
    name, major, minor = ("row", 0, 1) if by_row else ("column", 1, 0)
    check_range(plain, grid[minor], f"dimension {minor} of the shape {grid}")

    plain = plain.flatten().long()
    expanded = [
        expand_pointers(item, grid[major], count, name)
        for item in pointers.reshape(items, pointers.shape[-1])
    ]
    compressed = torch.cat(expanded) if expanded else plain
    rows, columns = (compressed, plain) if by_row else (plain, compressed)
    if blocked:
        within = torch.arange(math.prod(block), device=plain.device)
        rows = (rows[:, None] * block[0] + within // block[1]).flatten()
        columns = (columns[:, None] * block[1] + within % block[1]).flatten()
        values, count = values.flatten(0, 2), count * len(within)
    leading: Sequence[Tensor] = ()
    if batch:
        item = torch.arange(items, device=plain.device).repeat_interleave(count)
        leading = torch.unravel_index(item, batch)
    return from_entries(stacked([*leading, rows, columns]), values, shape)


def from_numpy(array: np.ndarray) -> Tensor:
    """A copy, since PyTorch takes no negative strides, foreign byte order or read-only memory."""
    if np.ma.is_masked(array):
        raise TypeError(
            "A sparse tensor cannot be made from an array with masked elements, which have no "
            "value. To leave them out, pass `array.filled(0)`."
        )
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("=")))


def _from_scipy(data: Any) -> Parts:
    # SciPy's own conversion trusts the pointers.
    if data.format in ("csr", "csc", "bsr") and data.ndim == 2:
        pointers, plain, values = map(from_numpy, (data.indptr, data.indices, data.data))
        by_row, blocked = data.format != "csc", data.format == "bsr"
        return _from_compressed(pointers, plain, values, data.shape, by_row, blocked)
    data = data.tocoo()
    coordinates = data.coords if hasattr(data, "coords") else (data.row, data.col)
    return from_entries(stacked([*map(from_numpy, coordinates)]), from_numpy(data.data), data.shape)


def to_dense(values: Tensor, pattern: Pattern) -> Tensor:
    dense = values.new_zeros(pattern.shape)
    return dense if values.is_meta else dense.index_put_(tuple(pattern.coordinates()), values)


def values_at(values: Tensor, pattern: Pattern, indices: Tensor) -> Tensor:
    """The elements at `indices`, which are in range; zero where none is stored."""
    entries = pattern.find(indices)
    if search.is_quicker(pattern.nnz, pattern.encoding, indices):
        # Only these values are copied, and widened for the gradient.
        distinct, slots = entries.unique(return_inverse=True)
        values, entries = values[distinct], slots.masked_fill(entries < 0, -1)
    padded = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
    return gathered(padded, (entries,))


def diagonal(values: Tensor, pattern: Pattern) -> Tensor:
    return values_at(values, pattern, diagonal_indices(pattern, 0))


def to_native(values: Tensor, pattern: Pattern, layout: torch.layout) -> Tensor:
    return _ToNative.apply(values, pattern, layout)  # type: ignore[no-any-return]


class _ToNative(torch.autograd.Function):
    """PyTorch's own backward through its CSR constructor builds the dense matrix."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, pattern: Pattern, layout: torch.layout) -> Tensor:
        ctx.pattern = pattern
        # The public constructors of PyTorch 2.11 warn of unchecked indices, and these are checked.
        aten, rest = torch.ops.aten, (values.clone(), pattern.shape)
        options: dict[str, Any] = {"dtype": values.dtype, "layout": layout, "device": values.device}
        if layout == torch.sparse_coo:
            return aten._sparse_coo_tensor_unsafe(
                exported(pattern.coordinates()), *rest, **options, is_coalesced=True
            )
        pointers, columns = exported(pattern.row_pointers()), exported(pattern.along(1))
        return aten._sparse_csr_tensor_unsafe(pointers, columns, *rest, **options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if grad.layout == torch.strided:
            return grad[tuple(ctx.pattern.coordinates())], None, None
        return values_at(*parse(grad), ctx.pattern.coordinates()), None, None


def to_torch_sparse(values: Tensor | None, pattern: Pattern) -> Any:
    rows, columns = exported(pattern.coordinates())
    return require("torch_sparse", "torch-sparse").SparseTensor(
        row=rows,
        col=columns,
        value=None if values is None else values.clone(),
        sparse_sizes=tuple(pattern.shape[:2]),
        is_sorted=True,
        trust_data=True,
    )


def to_scipy(values: Tensor, pattern: Pattern, layout: str | None = None) -> Any:
    check_layout(layout)
    if values.dtype in (torch.float16, torch.bfloat16):  # SciPy has neither.
        values = values.float()
    rows, columns = pattern.coordinates().numpy(force=True)
    entries = values.numpy(force=True), (rows, columns)
    kind = _scipy().coo_array if layout is None else _scipy().coo_matrix
    return kind(entries, shape=tuple(pattern.shape), copy=True).asformat(layout or "csr")


def _scipy() -> ModuleType:
    return require("scipy.sparse", "scipy")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, which may be absent or built for another PyTorch."""
    try:
        return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        raise ImportError(
            f"This needs {module}, which could not be imported: {error}. Install sparsemod's "
            f"`{extra}` extra, built for this version of PyTorch where that applies."
        ) from error
