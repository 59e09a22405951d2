"""Stand-ins for the copies between devices that only CUDA builds have (torch/csrc/cuda/comm.cpp).

C++ sees neither __torch_function__ nor the methods and properties a subclass overrides, so
arguments are only ever touched through TensorBase.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import TensorBase

from sparsemod._patches import patch
from sparsemod.testing._backend import sim


def install() -> None:
    for primitive in (_broadcast, _broadcast_coalesced, _scatter, _gather):
        patch.supply(torch._C, primitive.__name__, primitive)
    if not hasattr(torch._C, "_nccl_all_reduce"):
        # Never called; reduce_add warns if it is missing.
        patch.supply(torch._C, "_nccl_all_reduce", None)


def _attr(tensor: Tensor, name: str) -> Any:
    return getattr(TensorBase, name).__get__(tensor)


def _buckets(tensors: Sequence[Tensor], limit: int) -> Iterator[list[int]]:
    """Group positions by layout and dtype; a bucket closes once it holds `limit` bytes."""
    pending: dict[tuple[torch.layout, torch.dtype], tuple[list[int], int]] = {}
    for position, t in enumerate(tensors):
        key = _attr(t, "layout"), _attr(t, "dtype")
        parts = (TensorBase._indices(t), TensorBase._values(t)) if _attr(t, "is_sparse") else (t,)
        bucket, nbytes = pending.pop(key, ([], 0))
        bucket.append(position)
        nbytes += sum(TensorBase.numel(p) * TensorBase.element_size(p) for p in parts)
        if nbytes >= limit:
            yield bucket
        else:
            pending[key] = bucket, nbytes
    yield from (bucket for bucket, _ in pending.values())


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    with torch._C.DisableTorchFunction():
        shape, dtype = _attr(tensor, "shape"), _attr(tensor, "dtype")
        return [
            tensor
            if index == TensorBase.get_device(tensor)
            else torch.empty(shape, dtype=dtype, device=sim(index)).copy_(tensor)
            for index in devices
        ]


def _broadcast_flat(tensors: list[Tensor], devices: Sequence[int]) -> list[Sequence[Tensor]]:
    """Send `tensors` as one buffer, and return its pieces on each of ``devices[1:]``."""
    if not _attr(tensors[0], "is_sparse"):
        flats = _broadcast(torch._C._nn.flatten_dense_tensors(tensors), devices)
        return [torch._C._nn.unflatten_dense_tensors(flat, tensors) for flat in flats[1:]]
    indices = _broadcast_flat([TensorBase._indices(t) for t in tensors], devices)
    values = _broadcast_flat([TensorBase._values(t) for t in tensors], devices)

    def rebuild(like: Tensor, i: Tensor, v: Tensor) -> Tensor:
        shape, coalesced = _attr(like, "shape"), TensorBase.is_coalesced(like)
        i = i.view(TensorBase.sparse_dim(like), TensorBase._nnz(like))
        return torch.sparse_coo_tensor(i, v, shape, is_coalesced=coalesced, check_invariants=False)

    return [list(map(rebuild, tensors, i, v)) for i, v in zip(indices, values, strict=True)]


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int
) -> list[list[Tensor]]:
    with torch._C.DisableTorchFunction():
        if any(TensorBase.get_device(t) != devices[0] for t in tensors):
            raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
        outputs = [list(tensors) for _ in devices]  # The first row keeps the originals.
        for bucket in _buckets(tensors, buffer_size):
            copies = _broadcast_flat([tensors[position] for position in bucket], devices)
            for row, pieces in zip(outputs[1:], copies, strict=True):
                for position, piece in zip(bucket, pieces, strict=True):
                    row[position] = _attr(piece, "data")  # No history, own version counter.
        return outputs


def _scatter(
    tensor: Tensor,
    devices: Sequence[int],
    chunk_sizes: Sequence[int] | None,
    dim: int,
    streams: Sequence[torch.Stream | None] | None,
) -> list[Tensor]:
    with torch._C.DisableTorchFunction():
        if chunk_sizes is None:
            chunks = TensorBase.chunk(tensor, len(devices), dim)
        elif len(chunk_sizes) == len(devices):
            chunks = TensorBase.split_with_sizes(tensor, chunk_sizes, dim)
        else:
            raise RuntimeError("Expected devices and chunk_sizes to be of same length")
        return [
            TensorBase.to(chunk, sim(index)) for chunk, index in zip(chunks, devices, strict=False)
        ]


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    if destination is None:
        destination = torch.accelerator.current_device_index()
    with torch._C.DisableTorchFunction():
        if any(_attr(t, "device").type != "sim" for t in tensors):
            raise RuntimeError("Expected all input tensors to be sim tensors")
        shapes = [list(_attr(t, "shape")) for t in tensors]
        sizes = [shape.pop(dim) for shape in shapes]
        if any(shape != shapes[0] for shape in shapes):
            raise RuntimeError(f"Input tensors may differ in shape only along dimension {dim}")
        shape = list(_attr(tensors[0], "shape"))
        shape[dim] = sum(sizes)
        channels_last = all(
            TensorBase.is_contiguous(t, memory_format=torch.channels_last)
            and not TensorBase.is_contiguous(t)
            for t in tensors
        )
        result = torch.empty(
            shape,
            dtype=_attr(tensors[0], "dtype"),
            device="cpu" if destination == -1 else sim(destination),
            memory_format=torch.channels_last if channels_last else torch.contiguous_format,
        )
        for chunk, tensor in zip(result.split_with_sizes(sizes, dim), tensors, strict=True):
            chunk.copy_(tensor)
        return result
