"""The compact forms of a matrix's pattern on the CPU, and the choice between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod import _native
from sparsemod._pattern.indices import INT32_MAX, check_backed, expand_pointers, row_starts, runs

#: With fewer entries a bitmap saves next to nothing, and decoding it would take most of a product.
FEWEST_IN_BITMAP = 1 << 13

BITMAP = 0

#: How many bits each byte has set.
BITS_SET = np.array([byte.bit_count() for byte in range(256)], dtype=np.uint8)


class Rows(NamedTuple):
    """Where each row's entries start, in int32, and which columns they are in."""

    pointers: Tensor
    #: Columns in 4 bytes; or in 2, unsigned and followed by one spare, since kernels read 4. For
    #: a bitmap, uint8 of shape ``(rows, 8 * words)``, with the lowest bit first.
    data: Tensor
    column_bytes: int  # 2, 4 or BITMAP

    def words(self) -> tuple[int, int, int]:
        """For one call of the native library: sharing a tensor between processes moves it."""
        return self.pointers.data_ptr(), self.data.data_ptr(), self.column_bytes


def column_bytes(columns: int) -> int:
    return 2 if columns <= 1 << 16 else 4


def is_countable(nnz: int, *sizes: int) -> bool:
    """Whether int32 holds these numbers, and a counter for each row or column costs little."""
    return max(nnz, *sizes) < INT32_MAX and sum(sizes) <= 16 * nnz + (1 << 12)


def suits_bitmap(shape: Sequence[int], nnz: int) -> bool:
    return FEWEST_IN_BITMAP <= nnz < INT32_MAX and shape[0] * _row_bytes(shape[1]) <= 2 * nnz


def _row_bytes(columns: int) -> int:
    return -(-columns // 64) * 8


def encode(indices: Tensor, shape: Sequence[int], may_be_bitmap: bool = True) -> Rows | None:
    """The smallest form of these sorted indices; None if they are that themselves."""
    nnz, size = indices.shape[1], column_bytes(shape[1])
    if max(nnz, *shape) >= INT32_MAX or 4 * (shape[0] + 1) + size * nnz >= 8 * nnz:
        return None
    pointers = row_starts(indices[0], shape[0])
    if not (may_be_bitmap and suits_bitmap(shape, nnz)):
        data = new_columns(nnz, size)
        data[:nnz] = indices[1]
        return Rows(pointers, data, size)
    mask = np.zeros((shape[0], 8 * _row_bytes(shape[1])), dtype=bool)
    mask[tuple(indices.numpy())] = True
    return Rows(pointers, torch.from_numpy(np.packbits(mask, axis=1, bitorder="little")), BITMAP)


def new_columns(nnz: int, size: int) -> Tensor:
    """Room for the columns of `nnz` entries, in `size` bytes each."""
    if size == 4:
        return new_indices(nnz)
    columns = torch.empty(nnz + 1, dtype=torch.int16, device="cpu")
    columns[nnz] = 0
    return columns


def new_indices(*shape: int) -> Tensor:
    """Room for indices that the native library writes."""
    return torch.empty(shape, dtype=torch.int32, device="cpu")


def decode(rows: Rows, shape: Sequence[int], nnz: int, dims: Sequence[int]) -> Tensor:
    """New int32 indices, with a row for each of `dims`: (0,), (1,) or (0, 1)."""
    if _native.library is None or not nnz:
        return portable_indices(rows, nnz, dims)
    indices = new_indices(len(dims), nnz)
    targets = (indices[dims.index(dim)].data_ptr() if dim in dims else 0 for dim in (0, 1))
    _native.call("decode", None, *_native.pool(), *shape, *rows.words(), *targets, 4)
    return indices


def portable_indices(rows: Rows, nnz: int, dims: Sequence[int] = (0, 1)) -> Tensor:
    """`decode` with PyTorch's operators. But for a bitmap, it serves any device without waiting."""
    return torch.stack(
        [
            _columns(rows, nnz)
            if dim
            else torch.repeat_interleave(rows.pointers.diff(), output_size=nnz)
            for dim in dims
        ]
    )


def untrusted_indices(rows: Rows, shape: Sequence[int], nnz: int) -> Tensor:
    """`decode` for `rows` that may be damaged. The result has yet to be checked."""
    check_backed(rows.pointers, "The row pointer of a sparse tensor")
    check_backed(rows.data, "The column index of a sparse tensor")
    is_bitmap, data = rows.column_bytes == BITMAP, rows.data
    if data.dim() != 1 + is_bitmap or nnz > data.numel() * (8 if is_bitmap else 1):
        raise ValueError(
            f"A sparse tensor has {nnz} values, but its columns come in a tensor of shape "
            f"{tuple(data.shape)}. It is damaged."
        )
    if not nnz:
        return torch.empty(2, 0, dtype=torch.int32, device="cpu")
    rows = Rows(rows.pointers.cpu(), data.cpu(), rows.column_bytes)  # A device map may move them.
    return torch.stack([expand_pointers(rows.pointers, shape[0], nnz).int(), _columns(rows, nnz)])


def _columns(rows: Rows, nnz: int) -> Tensor:
    if rows.column_bytes != BITMAP:
        return rows.data[:nnz].int() & (0xFFFF if rows.column_bytes == 2 else -1)
    mask = np.unpackbits(rows.data.numpy(), axis=1, bitorder="little").view(bool)
    return torch.from_numpy(
        np.broadcast_to(np.arange(mask.shape[1], dtype=np.int32), mask.shape)[mask]
    )


def take_rows(rows: Rows, index: Tensor) -> tuple[Rows, Tensor] | None:
    """The rows at `index`, and where their entries were; None if int32 cannot count those."""
    starts = rows.pointers[index].long()
    counts = rows.pointers[index + 1] - starts
    pointers = F.pad(counts.cumsum(0), (1, 0))
    if pointers[-1] >= INT32_MAX:
        return None
    entries = runs(starts, counts)[1]
    data = rows.data.index_select(0, index if rows.column_bytes == BITMAP else entries)
    data = F.pad(data, (0, 1)) if rows.column_bytes == 2 else data
    return Rows(pointers.int(), data, rows.column_bytes), entries
