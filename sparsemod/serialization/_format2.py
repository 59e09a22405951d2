"""Checkpoint format 2: the positions of format 1 as a bitmap or as CSR, where that is smaller."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from sparsemod._pattern import Pattern
from sparsemod._pattern.core import Family, digest_of, from_rows, from_stored
from sparsemod._pattern.encodings import BITMAP, BITS_SET, Rows, decode, suits_bitmap
from sparsemod._pattern.indices import (
    INT32_MAX,
    INTEGER_DTYPES,
    check_range,
    expand_pointers,
    index_dtype,
    row_starts,
    sort_keys,
)

#: What stands in place of ``indices``: the first, or the other two.
SUFFIXES = ("bitmap", "row_offsets", "columns")

# At each width the signed type comes first, since more tools take it.
_NARROW_FIRST = (torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64)
_INTEGERS = (*INTEGER_DTYPES, torch.uint16, torch.uint32, torch.uint64)
_RUN = 1 << 15  # How many bytes or entries to work on at once, so that scratch stays in the cache.


def positions(pattern: Pattern) -> dict[str, Tensor]:
    """The smallest parts that say where the entries are, by suffix."""
    sizes, nnz = pattern.shape[: pattern.sparse_dim], pattern.nnz
    costs = {
        "indices": len(sizes) * nnz * index_dtype(*pattern.shape).itemsize,
        "bitmap": _bitmap_bytes(sizes),
    }
    if len(sizes) == 2:
        offset_type, column_type = _narrowest(nnz), _narrowest(sizes[1] - 1)
        costs["rows"] = (sizes[0] + 1) * offset_type.itemsize + nnz * column_type.itemsize
    smallest = min(costs, key=costs.__getitem__)
    if smallest == "indices":
        return {"indices": pattern.copy_of_indices()}
    if smallest == "bitmap":
        return {"bitmap": _to_bitmap(pattern.coordinates().cpu(), sizes)}
    rows, columns = pattern.coordinates().cpu()
    return {
        "row_offsets": row_starts(rows, sizes[0]).to(offset_type),
        "columns": columns.to(column_type, copy=True),
    }


def _narrowest(largest: int) -> torch.dtype:
    return next(dtype for dtype in _NARROW_FIRST if largest <= torch.iinfo(dtype).max)


def _bitmap_bytes(sizes: Sequence[int]) -> int:
    return -(-math.prod(sizes) // 8)


def _to_bitmap(indices: Tensor, sizes: Sequence[int]) -> Tensor:
    bitmap = np.zeros(_bitmap_bytes(sizes), dtype=np.uint8)
    for run in indices.split(_RUN, dim=1) if indices.numel() else ():
        places = sort_keys(run, sizes).numpy()
        first, last = places[0] // 8, places[-1] // 8
        bits = np.zeros(8 * int(last - first + 1), dtype=bool)
        bits[places - 8 * first] = True
        bitmap[first : last + 1] |= np.packbits(bits, bitorder="little")
    return torch.from_numpy(bitmap)


def read_pattern(
    key: str, parts: Mapping[str, Tensor], values: Tensor, shape: Sequence[int]
) -> Pattern:
    """Check these `parts`, and return the pattern that they stand for, on the CPU.

    Sizes are compared first, so nothing is allocated that the parts do not have the bytes for.
    """
    sizes = tuple(shape[: len(shape) - values.dim() + 1])
    if not 1 <= values.dim() <= len(shape) or values.shape[1:] != tuple(shape[len(sizes) :]):
        raise ValueError(
            f'"{key}" must hold one value for each entry of a tensor of shape {tuple(shape)}, but '
            f"has the shape {tuple(values.shape)}. It is damaged."
        )
    if "bitmap" in parts:
        bitmap = _checked(f"{key}.bitmap", parts["bitmap"], _bitmap_bytes(sizes), [torch.uint8])
        _check_bits(key, bitmap.numpy(), sizes, len(values))
        if len(sizes) == len(shape) == 2 and max(sizes) < INT32_MAX:
            if suits_bitmap(shape, len(values)):
                return _as_bitmap(bitmap.numpy(), *sizes)
        indices = _bitmap_indices(bitmap.numpy(), sizes, len(values), index_dtype(*shape))
        return from_stored(indices, shape, copy=False)
    if len(sizes) != 2 or len(values) > math.prod(sizes):
        raise ValueError(
            f'"{key}.columns" is for a matrix with room for its values, but the shape is '
            f"{tuple(shape)}, and that of the values {tuple(values.shape)}. It is damaged."
        )
    offsets = _checked(f"{key}.row_offsets", parts["row_offsets"], sizes[0] + 1, _INTEGERS)
    columns = _checked(f"{key}.columns", parts["columns"], len(values), _INTEGERS).long()
    check_range(columns, sizes[1], f'"{key}.columns"')
    try:
        rows = expand_pointers(offsets.long(), sizes[0], len(values))
    except ValueError as error:
        raise ValueError(f'"{key}.row_offsets" is damaged. {error}') from error
    indices = torch.stack([index.to(index_dtype(*shape)) for index in (rows, columns)])
    return from_stored(indices, shape, copy=False)


def _checked(key: str, part: Tensor, length: int, dtypes: Sequence[torch.dtype]) -> Tensor:
    if part.dtype not in dtypes:
        wanted = dtypes[0] if len(dtypes) == 1 else "integers"
        raise TypeError(f'"{key}" must hold {wanted}, but holds {part.dtype}. Do not cast it.')
    if part.shape != (length,):
        raise ValueError(
            f'"{key}" must have {length} elements to fit the shape and the values, but has the '
            f"shape {tuple(part.shape)}. One of them is truncated, or has been replaced."
        )
    if part.is_meta:
        raise ValueError(f'"{key}" is on the meta device, so it holds no data.')
    return part.cpu()


def _runs(bitmap: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    return ((start, bitmap[start : start + _RUN]) for start in range(0, len(bitmap), _RUN))


def _check_bits(key: str, bitmap: np.ndarray, sizes: Sequence[int], nnz: int) -> None:
    count = sum(int(BITS_SET[run].sum()) for _, run in _runs(bitmap))
    if count != nnz:
        raise ValueError(
            f'"{key}.bitmap" marks {count} entries, but "{key}" holds {nnz} values. One of the '
            "two is truncated or damaged."
        )
    if (used := math.prod(sizes) % 8) and bitmap[-1] >> used:
        raise ValueError(
            f'"{key}.bitmap" marks a position beyond the sizes {sizes}. It is damaged.'
        )


def _as_bitmap(bitmap: np.ndarray, height: int, width: int) -> Pattern:
    """The pattern of a matrix that stays a bitmap in memory, where each row has whole words.

    It goes by blocks of rows: whole indices would take as much room as the dense matrix, and the
    allocator would keep much of that.
    """
    step = 8 * max(1, _RUN // width)  # So that each block starts at a whole byte.
    blocks = [slice(start, min(start + step, height)) for start in range(0, height, step)]
    words = np.zeros((height, -(-width // 64) * 8), dtype=np.uint8)
    starts = np.zeros(height + 1, dtype=np.int32)
    for block in blocks:
        count = (block.stop - block.start) * width
        bits = np.unpackbits(
            bitmap[block.start * width // 8 :][: count // 8 + 1], bitorder="little"
        )
        packed = np.packbits(bits[:count].reshape(-1, width), axis=1, bitorder="little")
        words[block, : packed.shape[1]], starts[1:][block] = packed, BITS_SET[packed].sum(axis=1)
    pointers, data = torch.from_numpy(starts.cumsum(dtype=np.int32)), torch.from_numpy(words)

    def along(dim: int, block: slice) -> Tensor:
        bounds = pointers[block.start : block.stop + 1]
        part, nnz = Rows(bounds - bounds[0], data[block], BITMAP), int(bounds[-1] - bounds[0])
        return decode(part, (len(part.data), width), nnz, (dim,)).add_(0 if dim else block.start)

    family, shape = Family(), (height, width)
    family.digest = digest_of((along(dim, each) for dim in (0, 1) for each in blocks), shape, 2)
    return from_rows(Rows(pointers, data, BITMAP), shape, int(pointers[-1]), family)


def _bitmap_indices(
    bitmap: np.ndarray, sizes: Sequence[int], nnz: int, dtype: torch.dtype
) -> Tensor:
    result, done = torch.empty((len(sizes), nnz), dtype=dtype, device="cpu"), 0
    for start, run in _runs(bitmap):
        places = np.flatnonzero(np.unpackbits(run, bitorder="little").view(bool)) + 8 * start
        target, done = result.numpy()[:, done : done + len(places)], done + len(places)
        for dim in range(len(sizes) - 1, 0, -1):
            outer = places // sizes[dim]  # NumPy vectorizes this, and not `divmod`.
            target[dim], places = places - outer * sizes[dim], outer
        target[0] = places
    return result
