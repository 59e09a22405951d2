"""A pattern as one vector of bytes, which exported programs store.

Its length tells which of three layouts it has, so a graph need not read it to know. All are
little-endian, and rows and columns are those of `matrix_shape`.

- `Layout.BITS`: the bitmap, without its pointers.
- `Layout.ROWS`: the pointers and the columns, and a zero that makes the length odd.
- `Layout.INDICES`: the indices, and two zeros if they would be as long as the bitmap.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod._pattern.encodings import (
    BITMAP,
    Rows,
    count_bits,
    matrix_shape,
    row_bytes,
    untrusted_indices,
)
from sparsemod._pattern.indices import INT32_MAX, check_backed, index_dtype

Layout = enum.Enum("Layout", ["BITS", "ROWS", "INDICES"])


def layout_of(length: int, shape: Sequence[int]) -> Layout:
    height, width = matrix_shape(shape)
    if length % 2:
        return Layout.ROWS
    return Layout.BITS if length == height * row_bytes(width) else Layout.INDICES


def as_bytes(tensor: Tensor) -> Tensor:
    """The memory of a contiguous tensor. It is no view to the compiler, which would seek a base."""
    flat = tensor.view(-1)
    return (flat.view(torch.uint8) if len(flat) else flat.byte()).detach()


def to_bytes(positions: Rows | Tensor, shape: Sequence[int]) -> Tensor:
    """A bitmap, and as a rule indices, share their memory with the result."""
    if isinstance(positions, Tensor):
        data = as_bytes(positions)
        return data if layout_of(len(data), shape) is Layout.INDICES else F.pad(data, (0, 2))
    pointers, data, size = positions
    if size == BITMAP:
        return as_bytes(data)
    columns = data[:-1] if size == 2 else data
    return F.pad(torch.cat([as_bytes(pointers), as_bytes(columns)]), (0, 1))


def from_bytes(data: Tensor, shape: Sequence[int], nnz: int) -> Rows | Tensor:
    """A checked bitmap, or else indices that have yet to be checked. They are on the CPU."""
    check_backed(data, "The pattern of a sparse tensor")
    if not nnz:
        return torch.empty(len(shape), 0, dtype=torch.int32, device="cpu")
    data = data.to("cpu", copy=True, memory_format=torch.contiguous_format)
    layout, (height, width) = layout_of(len(data), shape), matrix_shape(shape)
    is_counted = min(nnz, *shape) > 0 and max(nnz, height, width) < INT32_MAX
    if layout is Layout.INDICES:
        dtype = index_dtype(*shape)
        length = len(shape) * nnz * dtype.itemsize
        if len(data) in (length, length + 2):
            return data[:length].view(dtype).view(len(shape), nnz)
    elif layout is Layout.ROWS and is_counted:
        pointers, columns = data[: 4 * (height + 1)], data[4 * (height + 1) : -1]
        if len(columns) in (2 * nnz, 4 * nnz):
            columns = columns.view(torch.int16 if len(columns) == 2 * nnz else torch.int32)
            rows = Rows(pointers.view(torch.int32), columns, columns.itemsize)
            return untrusted_indices(rows, shape, nnz)
    elif is_counted:
        bitmap = data.view(height, -1)
        pointers = F.pad(count_bits(bitmap).sum(1).cumsum(0), (1, 0))
        beyond = np.unpackbits(bitmap[:, width // 8 :].numpy(), axis=1, bitorder="little")
        if pointers[-1] == nnz and not beyond[:, width % 8 :].any():
            return Rows(pointers.int(), bitmap, BITMAP)
    raise ValueError(
        f"These {len(data)} bytes are no pattern of shape {tuple(shape)} with {nnz} entries. The "
        "program that holds them is damaged."
    )
