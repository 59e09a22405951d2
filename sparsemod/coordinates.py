"""Checking and ordering raw indices, before they become a pattern."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

INT32_MAX = torch.iinfo(torch.int32).max
_INT64_MAX = torch.iinfo(torch.int64).max
_CACHED_ENTRIES = 1 << 17
INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def index_dtype(*sizes: int) -> torch.dtype:
    """The narrowest index type that holds every one of `sizes`."""
    return torch.int32 if max(sizes) <= INT32_MAX else torch.int64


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
    for dim, index in enumerate(indices):
        check_range(index, shape[dim], f"dimension {dim} of the shape {tuple(shape)}")


def check_range(index: Tensor, size: int, where: str) -> None:
    """Raise unless every element of `index` lies in ``[0, size)``."""
    for extreme in map(int, index.aminmax() if index.numel() else ()):
        if not 0 <= extreme < size:
            raise ValueError(
                f"Index {extreme} is out of range for {where}: it must be at least 0 and below "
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
    return len(keys) < 2 or bool(keys.diff().amin() > 0)


def are_ordered(indices: Tensor, shape: Sequence[int]) -> bool:
    """`is_ordered` for indices that are in range. On the CPU, it stays within the cache."""
    step = _CACHED_ENTRIES if indices.is_cpu else max(1, indices.shape[1])
    runs = (indices[:, start : start + step + 1] for start in range(0, indices.shape[1], step))
    return all(is_ordered(sort_keys(run, shape)) for run in runs)


def join(keys: Tensor, sorted_keys: Tensor) -> tuple[Tensor, Tensor]:
    """Every pair ``(i, j)`` with ``keys[i] == sorted_keys[j]``, ordered by i and then j."""
    first = torch.searchsorted(sorted_keys, keys)
    counts = torch.searchsorted(sorted_keys, keys, right=True) - first
    left = torch.repeat_interleave(counts)
    shift = first - (counts.cumsum(0) - counts)
    return left, torch.arange(len(left), device=keys.device) + shift[left]
