"""The compact forms of a pattern, and the choice between them.

They are the same on every device, and neither encoding nor decoding waits for one. A pattern of
more than two dimensions is encoded as a matrix, that of `matrix_shape`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod import _native
from sparsemod._pattern.indices import (
    INT32_MAX,
    check_backed,
    expand_pointers,
    row_starts,
    runs,
    sort_keys,
)

#: With fewer entries a bitmap saves next to nothing, and decoding it would take most of a product.
FEWEST_IN_BITMAP = 1 << 13

BITMAP = 0

_WORD_BITS = 64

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

    def map(self, function: Callable[[Tensor], Tensor]) -> Rows:
        return Rows(function(self.pointers), function(self.data), self.column_bytes)


def _row_dims(shape: Sequence[int]) -> int:
    """How many dimensions count the rows. Exported programs rely on this rule.

    A stack of matrices keeps their rows, and a convolution's weight has one for each filter.
    """
    return len(shape) - 1 if shape[-1] >= _WORD_BITS else 1


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """The matrix that has the entries of a tensor of this shape, in their order."""
    split = _row_dims(shape)
    return math.prod(shape[:split]), math.prod(shape[split:])


def in_matrix(indices: Tensor, shape: Sequence[int]) -> Tensor:
    """Where these positions are in the matrix of `matrix_shape`."""
    if len(shape) == 2:
        return indices
    parts = slice(_row_dims(shape)), slice(_row_dims(shape), None)
    return torch.stack([sort_keys(indices[part], shape[part]) for part in parts])


def from_matrix(indices: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `in_matrix`. What is out of range stays so."""
    if len(shape) == 2:
        return indices
    result, split = indices.new_empty(len(shape), indices.shape[1]), _row_dims(shape)
    for index, first, end in zip(indices, (0, split), (split, len(shape)), strict=True):
        result[end - 1] = index
        for dim in range(end - 1, first, -1):
            torch.div(result[dim], shape[dim], rounding_mode="floor", out=result[dim - 1])
            result[dim].sub_(result[dim - 1], alpha=shape[dim])
    return result


def column_bytes(columns: int) -> int:
    return 2 if columns <= 1 << 16 else 4


def is_countable(nnz: int, *sizes: int) -> bool:
    """Whether int32 holds these numbers, and a counter for each row or column costs little."""
    return max(nnz, *sizes) < INT32_MAX and sum(sizes) <= 16 * nnz + (1 << 12)


def suits_bitmap(shape: Sequence[int], nnz: int) -> bool:
    return FEWEST_IN_BITMAP <= nnz < INT32_MAX and shape[0] * row_bytes(shape[1]) <= 2 * nnz


def row_bytes(columns: int) -> int:
    return -(-columns // _WORD_BITS) * 8


def encode(indices: Tensor, shape: Sequence[int]) -> Rows | None:
    """The smallest form of these sorted indices; None if they are that themselves."""
    nnz, (height, width) = indices.shape[1], matrix_shape(shape)
    size = column_bytes(width)
    if max(nnz, height, width) >= INT32_MAX or 4 * (height + 1) + size * nnz >= 8 * nnz:
        return None
    rows, columns = in_matrix(indices, shape).int().contiguous()
    pointers = row_starts(rows, height)
    if not suits_bitmap((height, width), nnz):
        return Rows(
            pointers, F.pad(columns.short(), (0, 1)) if size == 2 else columns.clone(), size
        )
    # Each bit is added once, so a sum sets it. Only 16 to a word: MPS may scatter in float32.
    words = columns.new_zeros(height, row_bytes(width) // 2)
    places = (columns >> 4).add_(rows, alpha=words.shape[1])
    words.view(-1).index_add_(0, places, torch.ones_like(columns) << (columns & 15))
    return Rows(pointers, words.short().view(torch.uint8), BITMAP)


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
    """New int32 indices, with a row for each of `dims`: a single dimension, or all of them."""
    if len(shape) > 2:
        indices = from_matrix(decode(rows, matrix_shape(shape), nnz, (0, 1)), shape)
        return indices if len(dims) > 1 else indices.narrow(0, dims[0], 1).clone()
    if _native.library is None or not (nnz and rows.data.is_cpu):
        return _portable_indices(rows, nnz, dims)
    indices = new_indices(len(dims), nnz)
    targets = (indices[dims.index(dim)].data_ptr() if dim in dims else 0 for dim in (0, 1))
    _native.call("decode", None, *_native.pool(), *shape, *rows.words(), *targets, 4)
    return indices


def _portable_indices(rows: Rows, nnz: int, dims: Sequence[int]) -> Tensor:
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
        return torch.empty(len(shape), 0, dtype=torch.int32, device="cpu")
    rows = rows.map(Tensor.cpu)  # A device map may move them.
    expanded = expand_pointers(rows.pointers, matrix_shape(shape)[0], nnz).int()
    return from_matrix(torch.stack([expanded, _columns(rows, nnz)]), shape)


def _columns(rows: Rows, nnz: int) -> Tensor:
    if rows.column_bytes != BITMAP:
        return rows.data[:nnz].int() & (0xFFFF if rows.column_bytes == 2 else -1)
    if not rows.data.is_cpu:
        return _set_bits(rows.data, nnz)
    mask = np.unpackbits(rows.data.numpy(), axis=1, bitorder="little").view(bool)
    return torch.from_numpy(
        np.broadcast_to(np.arange(mask.shape[1], dtype=np.int32), mask.shape)[mask]
    )


def _set_bits(bitmap: Tensor, nnz: int) -> Tensor:
    """The column of each bit that is set. Unlike `nonzero`, it does not wait for the device."""
    octets, numbers = (
        bitmap.flatten(),
        partial(torch.arange, dtype=torch.int32, device=bitmap.device),
    )
    ends = count_bits(octets).cumsum(0, dtype=torch.int32)
    entries = numbers(nnz)
    at = torch.searchsorted(ends, entries, right=True, out_int32=len(octets) < INT32_MAX)
    # For each byte, its set bits from the highest down.
    is_set = (numbers(256)[:, None] >> numbers(8)) & 1
    bits = ((is_set * 8 + numbers(8)).sort(descending=True).values - 8).flatten()
    later = ends.index_select(0, at).sub_(entries).sub_(1)
    bit = bits.index_select(0, later.add_(octets.index_select(0, at), alpha=8))
    return bit.add_(at % bitmap.shape[1], alpha=8)


def count_bits(octets: Tensor) -> Tensor:
    """How many bits each uint8 has set."""
    pairs = octets - ((octets >> 1) & 0x55)
    nibbles = (pairs & 0x33) + ((pairs >> 2) & 0x33)
    return (nibbles + (nibbles >> 4)) & 0x0F


def slice_rows(rows: Rows, first: int, end: int) -> tuple[Rows, slice]:
    """Consecutive rows, which share the memory of their columns, and where their entries were."""
    pointers = rows.pointers[first : end + 1]
    start, stop = int(pointers[0]), int(pointers[-1])
    spare = 1 if rows.column_bytes == 2 else 0
    data = rows.data[first:end] if rows.column_bytes == BITMAP else rows.data[start : stop + spare]
    return Rows(pointers - start, data, rows.column_bytes), slice(start, stop)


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
