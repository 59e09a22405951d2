"""Raw indices: their checks, and their order, which is by row and then by column.

The checks run on every way in, before anything sorts, merges or converts. All else trusts them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod._pattern.caches import refuse_capture

INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
MOST_DIMS = 64  # PyTorch's kernels take no more.

INT32_MAX = torch.iinfo(torch.int32).max
_INT64_MAX = torch.iinfo(torch.int64).max
_CACHED_ENTRIES = 1 << 17


def is_backed(tensor: Tensor, copies: int = 1, allowance: int = MOST_DIMS) -> bool:
    """Whether reading `tensor` takes about as much memory as came with it.

    With strides that are zero or overlap, a file of a few bytes can claim any number of elements.
    A stored element may stand for `copies` of them, and an `allowance` need not be stored at all.
    """
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        return True
    return tensor.numel() <= max(copies * _stored(tensor), allowance)


def _stored(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize


def check_backed(tensor: Tensor, what: str, copies: int = 1, allowance: int = MOST_DIMS) -> None:
    """Raise unless `is_backed`."""
    if not is_backed(tensor, copies, allowance):
        raise ValueError(
            f"{what} claims the shape {tuple(tensor.shape)}, but stores {_stored(tensor)} "
            "element(s), repeated. It is damaged; if it was expanded on purpose, save its "
            "`contiguous()`."
        )


def check_sizes(shape: object) -> None:
    """Raise unless a `shape` that came from outside is one."""
    is_short = isinstance(shape, (tuple, list)) and len(shape) <= MOST_DIMS
    if not (is_short and all(isinstance(size, int) for size in shape)):  # type: ignore[attr-defined]
        raise ValueError(
            f"The shape of a sparse tensor must be a tuple of up to {MOST_DIMS} integers, but this "
            f"{type(shape).__name__} is not. It is damaged."
        )


def check_coordinates(indices: Tensor, shape: Sequence[int]) -> None:
    """Raise unless each column of `indices` names a position in a tensor of this shape."""
    if not isinstance(indices, Tensor) or indices.dtype not in INTEGER_DTYPES:
        came = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
        raise TypeError(f"Indices must be a tensor of integers, but got {came}.")
    if any(size < 0 for size in shape):
        raise ValueError(f"Sizes cannot be negative, but the shape is {tuple(shape)}.")
    if indices.layout != torch.strided:
        raise TypeError(f"Indices must be a dense tensor, but got the layout {indices.layout}.")
    if indices.dim() != 2 or not 1 <= len(indices) <= len(shape):
        raise ValueError(
            f"Indices for the shape {tuple(shape)} need one row per sparse dimension and one "
            f"column per entry, but have the shape {tuple(indices.shape)}."
        )
    if not indices.numel():
        return
    # All extremes are read at once, since each read waits for the device.
    extremes = torch.stack([extreme for index in indices for extreme in index.aminmax()]).tolist()
    for at, extreme in enumerate(extremes):
        _check_index(extreme, shape[at // 2], f"dimension {at // 2} of the shape {tuple(shape)}")


def check_range(index: Tensor, size: int, where: str) -> None:
    """Raise unless every element of `index` lies in ``[0, size)``."""
    for extreme in torch.stack(index.aminmax()).tolist() if index.numel() else ():
        _check_index(extreme, size, where)


def _check_index(index: int, size: int, where: str) -> None:
    if not 0 <= index < size:
        raise ValueError(
            f"Index {index} is out of range for {where}: it must be at least 0 and below "
            f"{size}. Indices count from zero; correct them, or give a larger shape."
        )


def expand_pointers(pointers: Tensor, size: int, nnz: int, name: str = "row") -> Tensor:
    """Check the pointers of a compressed dimension, and return one index per entry."""
    rule = f"A {name} pointer has {size + 1} elements here, and rises from 0 to nnz = {nnz}"
    if pointers.shape != (size + 1,):
        raise ValueError(f"{rule}, but this one has the shape {tuple(pointers.shape)}.")
    first, last = int(pointers[0]), int(pointers[-1])
    if (first, last) != (0, nnz):
        raise ValueError(f"{rule}, but this one runs from {first} to {last}.")
    falls = (pointers[1:] < pointers[:-1]).nonzero()
    if len(falls):
        at = int(falls[0])
        high, low = pointers[at : at + 2].tolist()
        raise ValueError(f"{rule}, but this one falls from {high} to {low} at {name} {at}.")
    return torch.repeat_interleave(pointers.long().diff(), output_size=nnz)


def index_dtype(*sizes: int) -> torch.dtype:
    """The narrowest index type that holds every one of `sizes`."""
    return torch.int32 if max(sizes) <= INT32_MAX else torch.int64


def sort_keys(indices: Tensor, shape: Sequence[int]) -> Tensor:
    """One integer per entry that orders entries by row, and is equal for equal positions.

    Keys from different calls are not comparable.
    """
    sizes = shape[: len(indices)]
    if math.prod(sizes) > _INT64_MAX and indices.shape[1]:
        return torch.unique(indices, dim=1, return_inverse=True)[1]
    dtype = index_dtype(math.prod(sizes), *sizes)
    keys = indices[0].to(dtype)
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        keys = torch.add(index.to(dtype), keys, alpha=size)
    return keys


def is_ordered(keys: Tensor) -> bool:
    """Whether the entries with these keys are sorted and free of duplicates."""
    refuse_capture(keys.device)
    return len(keys) < 2 or bool(keys.diff().amin() > 0)


def are_ordered(indices: Tensor, shape: Sequence[int]) -> bool:
    """`is_ordered` for indices that are in range. On the CPU, it stays within the cache."""
    step = _CACHED_ENTRIES if indices.is_cpu else max(1, indices.shape[1])
    runs = (indices[:, start : start + step + 1] for start in range(0, indices.shape[1], step))
    return all(is_ordered(sort_keys(run, shape)) for run in runs)


def find_sorted(stored: Tensor, wanted: Tensor, shape: Sequence[int]) -> Tensor:
    """The position of each column of `wanted` in the sorted `stored`; -1 where it is absent."""
    count = stored.shape[1]
    if not count:
        return torch.full_like(wanted[0], -1, dtype=torch.int64)
    keys = sort_keys(torch.cat([stored, wanted], dim=1), shape)
    positions = torch.searchsorted(keys[:count], keys[count:]).clamp_(max=count - 1)
    return positions.masked_fill_(keys[positions] != keys[count:], -1)


def row_starts(rows: Tensor, size: int) -> Tensor:
    """Where each of `size` rows starts in the sorted `rows`, and where the last one ends."""
    dtype = index_dtype(len(rows), size)
    if not rows.is_cpu:  # Counting would wait for the device.
        bounds = torch.arange(size + 1, dtype=rows.dtype, device=rows.device)
        return torch.searchsorted(rows, bounds, out_int32=dtype is torch.int32)
    return F.pad(torch.bincount(rows, minlength=size).cumsum(0, dtype=dtype), (1, 0))


def runs(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """For every element of the runs with these int64 starts and lengths, its run and itself."""
    owners = torch.repeat_interleave(counts)
    shift = starts - (counts.cumsum(0) - counts)
    return owners, torch.arange(len(owners), device=starts.device) + shift[owners]


def equal_runs(keys: Tensor, sorted_keys: Tensor) -> tuple[Tensor, Tensor]:
    """Where the run of each of `keys` starts in `sorted_keys`, and its length."""
    keys = keys.to(sorted_keys.dtype).contiguous()
    starts = torch.searchsorted(sorted_keys, keys)
    return starts, torch.searchsorted(sorted_keys, keys, right=True) - starts


def join(keys: Tensor, sorted_keys: Tensor) -> tuple[Tensor, Tensor]:
    """Every pair ``(i, j)`` with ``keys[i] == sorted_keys[j]``, ordered by i and then j."""
    return runs(*equal_runs(keys, sorted_keys))
