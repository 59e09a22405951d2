"""The pattern of a product of two sparse matrices."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod import _native
from sparsemod._pattern.caches import lasting, refuse_capture
from sparsemod._pattern.core import Pattern, compact, counts_cheaply, from_rows
from sparsemod._pattern.encodings import Rows, column_bytes, new_columns
from sparsemod._pattern.indices import INT32_MAX, equal_runs, index_dtype, runs, sort_keys

CHUNK_PAIRS = 1 << 17
_ACCELERATOR_CHUNKS = 64  # There, a chunk costs a dozen launches and need not fit a cache.
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_INDEX_BYTES = 4


def product_pattern(a: Pattern, b: Pattern, value_bytes: int) -> Pattern:
    """The positions of the entries of ``a @ b``, if memory can hold their values."""
    most = memory_bytes(a.device) // (value_bytes + _INDEX_BYTES)
    with lasting():
        return _native_product(a, b, most) or _portable_product(a, b, most)


def _check_fits(a: Pattern, b: Pattern, entries: int, most: int) -> None:
    if entries > most:
        raise MemoryError(
            f"The product of sparse matrices of {a.describe()} and of {b.describe()} has at least "
            f"{entries:,} entries, but the memory of {a.device} holds no more than {most:,}. "
            "Multiply some rows at a time, or write `A @ (B @ x)` for `(A @ B) @ x`."
        )


def _check_may_fit(a: Pattern, b: Pattern, most: int) -> None:
    """Refuse at once what counting would take long over.

    Each row of the product has at least the entries of the longest row of `b` that goes into it.
    """
    if a.shape[0] * b.shape[1] > most and a.nnz * b.nnz > most:
        rows, columns = a.coordinates()
        lengths = equal_runs(columns, b.along(0))[1].to(index_dtype(b.nnz))
        groups = rows.unique_consecutive(return_inverse=True)[1]
        longest = torch.zeros_like(lengths).scatter_reduce_(0, groups, lengths, "amax")
        _check_fits(a, b, int(longest.sum()), most)


def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory  # type: ignore[no-any-return]
    if not hasattr(os, "sysconf"):
        return 1 << 62
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return installed if limit == "max" else min(installed, int(limit))


def matching_pairs(a: Pattern, b: Pattern) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The pairs of entries to multiply and their positions, by row of `a`, a chunk at a time."""
    refuse_capture(a.device)
    (rows, inner), (other_inner, columns) = a.coordinates(), b.coordinates()
    starts, counts = equal_runs(inner, other_inner)
    step = CHUNK_PAIRS * (1 if rows.is_cpu else _ACCELERATOR_CHUNKS)
    matching = counts.nonzero()[:, 0]
    chunks = ((counts[matching].cumsum(0) - 1) // step).unique_consecutive(return_counts=True)[1]
    dtype = index_dtype(a.shape[0], b.shape[1])
    for chunk in matching.split(chunks.tolist()) if len(matching) else ():
        owners, theirs = runs(starts[chunk], counts[chunk])
        ours = chunk[owners]
        yield ours, theirs, torch.stack([rows[ours].to(dtype), columns[theirs].to(dtype)])


def _portable_product(a: Pattern, b: Pattern, most: int) -> Pattern:
    most //= 4  # Coordinates, a second copy of them while they are joined, and wider sums.
    _check_may_fit(a, b, most)
    shape, finished, count = (a.shape[0], b.shape[1]), [], 0
    last_row = torch.empty(2, 0, dtype=index_dtype(*shape), device=a.device)
    for _, _, positions in matching_pairs(a, b):
        positions = torch.cat([last_row, positions], dim=1)  # The next chunk may go on with it.
        keys, order = sort_keys(positions, shape).sort()
        lasts = keys.unique_consecutive(return_counts=True)[1].cumsum(0) - 1
        positions = positions[:, order[lasts]]
        split = int(torch.searchsorted(positions[0], positions[0, -1]))
        finished.append(positions[:, :split].clone())
        last_row, count = positions[:, split:], count + split
        _check_fits(a, b, count, most)
    return compact(torch.cat([*finished, last_row], dim=1), shape)


def _native_product(a: Pattern, b: Pattern, most: int) -> Pattern | None:
    if not (a.nnz and b.nnz and counts_cheaply(a, b)):
        return None
    # Unless even every entry of `a` times the longest row of `b` is too few to take long over.
    if a.nnz * int(b.row_pointers().diff().max()) > most:
        _check_may_fit(a, b, most)
    operands = *_native.pool(), *a.words(), *b.words()
    counts = torch.empty(a.shape[0], dtype=torch.int64, device="cpu")
    _native.call("product_pattern", None, *operands, counts.data_ptr(), 0, 0, 0)
    nnz, size = int(counts.sum()), column_bytes(b.shape[1])
    _check_fits(a, b, nnz, most)
    if not 0 < nnz < INT32_MAX:
        return None
    pointers, data = F.pad(counts.cumsum(0), (1, 0)).int(), new_columns(nnz, size)
    _native.call("product_pattern", None, *operands, 0, pointers.data_ptr(), data.data_ptr(), size)
    return from_rows(Rows(pointers, data, size), (a.shape[0], b.shape[1]), nnz)
