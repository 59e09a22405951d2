"""Checks of raw indices. They run before anything sorts, merges or converts them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
MOST_DIMS = 64  # PyTorch's kernels take no more.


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
