"""Runs of consecutive entries as compact bytes, which ranks keep and send, and their whole."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod._pattern.caches import Caches, lock
from sparsemod._pattern.core import Family, Pattern, compact, from_rows
from sparsemod._pattern.encodings import (
    BITMAP,
    Rows,
    column_bytes,
    decode,
    encode,
    from_matrix,
    in_matrix,
    matrix_shape,
)
from sparsemod._pattern.indices import INT32_MAX, index_dtype
from sparsemod._pattern.layouts import as_bytes

_COORDINATES = -1


class Header(NamedTuple):
    """What it takes to read a piece, beside the shape of the whole."""

    nnz: int
    nbytes: int
    first_row: int = 0
    rows: int = 0
    column_bytes: int = _COORDINATES


class Piece(NamedTuple):
    header: Header
    data: Tensor  # Bytes, on any device: the row pointers and then the columns, or coordinates.


def cut(indices: Tensor, shape: Sequence[int], device: torch.device) -> Piece:
    """The piece of these checked indices, on `device`."""
    indices, nnz = indices.to("cpu", index_dtype(*shape), copy=True).contiguous(), indices.shape[1]
    if nnz and len(indices) == len(shape) >= 2 and max(matrix_shape(shape)) < INT32_MAX:
        row, column = in_matrix(indices, shape)
        first, count = int(row[0]), int(row[-1] - row[0]) + 1
        if rows := encode(torch.stack([row - first, column]), (count, matrix_shape(shape)[1])):
            data = torch.cat([as_bytes(rows.pointers), as_bytes(rows.data)])
            return Piece(Header(nnz, len(data), first, count, rows.column_bytes), data.to(device))
    return Piece(Header(nnz, indices.nbytes), as_bytes(indices).to(device))


def _rows(piece: Piece) -> Rows:
    header, split = piece.header, 4 * (piece.header.rows + 1)
    pointers, data = piece.data[:split].view(torch.int32), piece.data[split:]
    if header.column_bytes == BITMAP:
        return Rows(pointers, data.view(header.rows, -1), BITMAP)
    dtype = torch.int16 if header.column_bytes == 2 else torch.int32
    return Rows(pointers, data.view(dtype), header.column_bytes)


def indices_of(piece: Piece, shape: Sequence[int], sparse_dim: int) -> Tensor:
    """New indices, on the device of the piece."""
    header, dtype = piece.header, index_dtype(*shape)
    if not header.nnz:
        return piece.data.new_empty(sparse_dim, 0, dtype=dtype)
    if header.column_bytes == _COORDINATES:
        return piece.data.view(dtype).view(sparse_dim, -1).clone()
    indices = decode(_rows(piece), (header.rows, matrix_shape(shape)[1]), header.nnz, (0, 1))
    indices[0] += header.first_row
    return from_matrix(indices, shape)


def joined(pieces: Sequence[Piece], shape: Sequence[int], sparse_dim: int) -> Pattern:
    """The pattern of all `pieces`. Compact ones are joined without being decoded."""
    full = [piece for piece in pieces if piece.header.nnz] or pieces[:1]
    nnz, kinds = sum(each.header.nnz for each in full), {each.header.column_bytes for each in full}
    height, width = matrix_shape(shape)
    if _COORDINATES in kinds or not height <= nnz < INT32_MAX:
        indices = torch.cat([indices_of(piece, shape, sparse_dim) for piece in full], dim=1)
        return compact(indices, shape)
    parts = [(piece.header, _rows(piece)) for piece in full]
    counts = parts[0][1].pointers.new_zeros(height)
    for header, rows in parts:
        counts.narrow(0, header.first_row, header.rows).add_(rows.pointers.diff())
    pointers = F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    if kinds == {BITMAP}:
        data = parts[0][1].data.new_zeros(height, parts[0][1].data.shape[1])
        for header, rows in parts:  # Neighbours may share a row.
            data.narrow(0, header.first_row, header.rows).bitwise_or_(rows.data)
        return from_rows(Rows(pointers, data, BITMAP), shape, nnz)
    size = column_bytes(width)
    columns = [_columns(header, rows, width) for header, rows in parts]
    spare = columns[0].new_zeros(1 if size == 2 else 0)
    return from_rows(Rows(pointers, torch.cat([*columns, spare]), size), shape, nnz)


def _columns(header: Header, rows: Rows, width: int) -> Tensor:
    if rows.column_bytes != BITMAP:
        return rows.data[: header.nnz]
    columns = decode(rows, (header.rows, width), header.nnz, (1,))[0]
    return columns.short() if column_bytes(width) == 2 else columns


class TransientPattern(Pattern):
    """A pattern that holds its positions only between `fill` and `clear`.

    It stays one object, since autograd keeps it from the forward pass to the backward pass.
    """

    is_gathered = True

    def __init__(self, like: Pattern, device: torch.device) -> None:
        family = Family()
        family.digest = like.digest()
        self._start(like.shape, like.sparse_dim, like.nnz, device=device, family=family)

    @functools.cached_property
    def indices(self) -> Tensor:
        if self.compact_form is None:
            raise RuntimeError(
                f"FSDP has freed this sparse parameter of {self.describe()}, as it does after each "
                "pass. Take it from its module anew, inside `forward` or after `unshard()`."
            )
        return self.coordinates()

    def fill(self, whole: Pattern) -> None:
        self.compact_form = whole.compact_form
        if whole.compact_form is None:
            self.indices = whole.indices

    def clear(self) -> None:
        with lock:
            self.compact_form = None
            for name in ("indices", "packed"):
                vars(self).pop(name, None)
            Caches.__init__(self, self.device)
