"""Drawing from the rows of a graph, at a cost that grows with what is drawn.

Each draw has a native kernel, and a form in PyTorch's operators for all that the kernel cannot do.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod import _native
from sparsemod._pattern.axes import without_vectors
from sparsemod._pattern.core import Pattern, compact, from_rows
from sparsemod._pattern.encodings import Rows, column_bytes
from sparsemod._pattern.indices import INT32_MAX, equal_runs, index_dtype, runs

ALL = -1
_MOST_DRAWN = 1 << 48

# The 24 random bits of a float32 choose evenly among this many neighbors, to within 0.4%.
_MOST_FOR_FLOAT32 = 1 << 16


class Graph(NamedTuple):
    """Rows of neighbors, which kernels trust. A row may be in any order, and name a node twice."""

    pointers: Tensor | None  # None if there are far more rows than entries.
    columns: Tensor  # Contiguous; if int16, then as `Rows` has them.
    shape: tuple[int, int]
    rows: Tensor | None = None  # The sorted row of each entry, in place of `pointers`.

    @classmethod
    def of(cls, pattern: Pattern) -> Graph:
        pattern = without_vectors(pattern)
        shape, encoding = (pattern.shape[0], pattern.shape[1]), pattern.encoding
        if encoding is None and shape[0] > 16 * pattern.nnz + (1 << 12):
            return cls(None, pattern.columns(), shape, pattern.along(0))
        is_narrow = encoding is not None and encoding.column_bytes == 2
        columns = pattern.rows().data if is_narrow else pattern.columns()
        return cls(pattern.row_pointers(), columns, shape)

    def spans(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Where the entries of each of these rows start, and how many it has, in int64."""
        if self.pointers is None:
            assert self.rows is not None
            return equal_runs(nodes, self.rows)
        starts = self.pointers.index_select(0, nodes).long()
        return starts, self.pointers[1:].index_select(0, nodes) - starts

    def columns_at(self, entries: Tensor) -> Tensor:
        columns = self.columns[entries].long()
        return columns & 0xFFFF if self.columns.dtype is torch.int16 else columns

    def words(self) -> tuple[int, ...]:
        """For one call of the native library; none if that cannot read this graph."""
        pointers, columns = self.pointers, self.columns
        if _native.library is None or pointers is None or not pointers.is_cpu:
            return ()
        if pointers.dtype is not torch.int32 or columns.dtype is torch.int64:
            return ()
        return pointers.data_ptr(), columns.data_ptr(), columns.itemsize


class Block(NamedTuple):
    """Drawn entries, sorted, with a row for each target and a column for each of `nodes`."""

    pointers: Tensor
    columns: Tensor
    entries: Tensor  # Where they are in the graph.
    nodes: Tensor  # Those that were known, and then the new ones as they turned up.

    @property
    def shape(self) -> tuple[int, int]:
        return self.pointers.numel() - 1, self.nodes.numel()

    def indices(self) -> Tensor:
        rows = torch.repeat_interleave(self.pointers.diff(), output_size=len(self.columns))
        return torch.stack([rows, self.columns])

    def pattern(self) -> Pattern:
        """For a block that has no position twice."""
        nnz, shape = self.columns.numel(), self.shape
        if self.pointers.dtype is not torch.int32:
            return compact(self.indices(), shape)
        size = column_bytes(shape[1])
        columns = np.zeros(nnz + (size == 2), f"i{size}")
        columns[:nnz] = self.columns.numpy()
        return from_rows(Rows(self.pointers, torch.from_numpy(columns), size), shape, nnz)


def draw(
    graph: Graph,
    targets: Tensor,
    known: Tensor,
    limit: int = ALL,
    *,
    replace: bool = False,
    is_closed: bool = False,
    stride: int | None = None,
) -> Block:
    """Up to `limit` entries, drawn uniformly, of each of the rows `targets`, which are in range.

    Args:
        known: The nodes that have a number already: their place here, or the last of several.
        is_closed: Take just the entries that lead to known nodes, in place of a draw.
        stride: With it, the node ``c * stride + n`` is node n of the c-th copy of the graph.
    """
    limit = max(ALL, min(limit, _MOST_DRAWN))
    if replace and limit * targets.numel() >= _MOST_DRAWN:
        raise MemoryError(
            f"{limit:,} draws for each of {len(targets):,} nodes do not fit in memory. For all "
            "neighbors, ask for -1."
        )
    if stride is None and (
        block := _draw_natively(graph, targets, known, limit, replace, is_closed)
    ):
        return block

    rows = targets if stride is None else targets % stride
    starts, degrees = graph.spans(rows)
    counts = degrees
    if limit != ALL:
        counts = degrees.sign() * limit if replace else degrees.clamp(max=limit)
    owners, entries = runs(starts, counts)
    if limit > 0 and replace:
        entries = starts[owners] + _below(degrees[owners])
    elif limit > 0:
        is_long = degrees > limit
        if is_long.any():
            chosen = starts[is_long, None] + _distinct_below(degrees[is_long], limit)
            entries[is_long[owners]] = chosen.flatten()
    found = graph.columns_at(entries)
    columns, nodes = _renumbered(
        known, found if stride is None else found + (targets - rows)[owners]
    )
    if is_closed:
        kept = (columns < len(known)).nonzero()[:, 0]
        owners, columns, entries, nodes = owners[kept], columns[kept], entries[kept], known.clone()
        counts = torch.bincount(owners, minlength=len(targets))
    order = torch.add(columns, owners, alpha=len(nodes)).argsort(stable=True)
    return Block(F.pad(counts.cumsum(0), (1, 0)), columns[order], entries[order], nodes)


def _draw_natively(
    graph: Graph, targets: Tensor, known: Tensor, limit: int, replace: bool, is_closed: bool
) -> Block | None:
    """None if the kernel cannot. NumPy makes and cuts arrays in a fraction of PyTorch's time."""
    if not (words := graph.words()):
        return None
    seed = int(torch.randint(1 << 62, (), device="cpu")) if limit != ALL else 0
    rows, first, sizes = targets.numel(), known.numel(), (ctypes.c_int64 * 2)()
    words += (graph.shape[1], rows, targets.data_ptr(), limit, replace, seed, is_closed)
    _native.call("draw", None, *words, ctypes.addressof(sizes), *[0] * 6)
    if first + (most := sizes[0]) >= INT32_MAX:
        return None
    pointers, columns = np.empty(rows + 1, np.int32), np.empty(most, np.int32)
    nodes, entries = np.empty(first + most * (not is_closed), np.int64), np.empty(most, np.int64)
    nodes[:first] = known.numpy()
    room = [each.ctypes.data for each in (nodes, pointers, columns, entries)]
    _native.call("draw", None, *words, ctypes.addressof(sizes), first, most, *room)
    nnz, count = sizes
    entries = entries if nnz == most else entries[:nnz].copy()
    return Block(*map(torch.from_numpy, (pointers, columns[:nnz], entries, nodes[:count].copy())))


def _below(bounds: Tensor) -> Tensor:
    """A uniform integer below each bound."""
    return torch.randint(1 << 62, bounds.shape, device=bounds.device) % bounds


def _distinct_below(bounds: Tensor, count: int) -> Tensor:
    """For each bound, which exceeds `count`, a uniform choice of that many integers below it."""
    chosen, is_tight = bounds.new_empty(len(bounds), count), bounds <= 2 * count
    tight, pending = bounds[is_tight, None], (~is_tight).nonzero()[:, 0]
    keys = torch.randint(1 << 62, (len(tight), 2 * count), device=bounds.device)
    keys.masked_fill_(torch.arange(2 * count, device=bounds.device) >= tight, -1)
    chosen[is_tight] = keys.topk(count, sorted=False).indices
    # Elsewhere repeats are drawn again. That favours no integer, and each round halves them.
    drawn = _below(bounds[pending, None].expand(-1, count))
    while len(pending):
        chosen[pending] = drawn = drawn.sort().values
        is_repeat = F.pad(drawn.diff() == 0, (1, 0))
        again = is_repeat.any(1)
        pending, drawn, is_repeat = pending[again], drawn[again], is_repeat[again]
        drawn = torch.where(is_repeat, _below(bounds[pending, None].expand(-1, count)), drawn)
    return chosen


def _renumbered(known: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
    """The place of each of `found` in a list of `known` and then the new ones, and that list."""
    both = torch.cat([known.flip(0), found])
    distinct, groups = both.unique(return_inverse=True)
    # MPS cannot scatter the least of int64.
    at = torch.arange(len(both), dtype=index_dtype(len(both)), device=both.device)
    first = at.new_full(distinct.shape, len(both)).scatter_reduce_(0, groups, at, "amin")[groups]
    is_new = (first == at)[len(known) :]
    places = torch.cat([at[: len(known)].flip(0), is_new.cumsum(0) + (len(known) - 1)])
    return places[first[len(known) :]], torch.cat([known, found[is_new]])


def walk(pattern: Pattern, starts: Tensor, steps: int, *, moves: bool) -> Tensor:
    """Uniform steps from each of the rows `starts`. A node without neighbors leads to itself.

    If it `moves`, a row of the result is a path that begins with its start; otherwise, each step
    leaves from the start. The random numbers are those of torch-sparse, unless they are too coarse.
    """
    graph = Graph.of(pattern)
    is_coarse = extreme_degrees(pattern)[1] > _MOST_FOR_FLOAT32
    dtype = torch.float64 if is_coarse and starts.device.type != "mps" else torch.float32
    walks = starts.numel()
    fractions = torch.rand(walks, steps, dtype=dtype, device=starts.device)
    if words := graph.words():
        visited = starts.new_empty(walks, moves + steps)
        _native.call(
            "walk",
            None,
            *(*_native.pool(), *words, graph.shape[0], walks, steps, starts.data_ptr(), moves),
            *(fractions.data_ptr(), fractions.itemsize, visited.data_ptr()),
        )
        return visited
    if not moves:
        return _step(graph, starts, fractions)
    path = [starts[:, None]]
    for at in range(steps):
        path.append(_step(graph, path[-1][:, 0], fractions[:, at, None]))
    return torch.cat(path, dim=1)


def _step(graph: Graph, nodes: Tensor, fractions: Tensor) -> Tensor:
    """For each node, the neighbors that lie these fractions of the way through its row."""
    if not len(graph.columns):
        return nodes[:, None].repeat(1, fractions.shape[1])
    starts, degrees = graph.spans(nodes.clamp(max=graph.shape[0] - 1))
    has_any = ((degrees > 0) & (nodes < graph.shape[0]))[:, None]
    entries = starts[:, None] + (fractions * degrees[:, None]).long()
    return torch.where(has_any, graph.columns_at(entries * has_any), nodes[:, None])


def extreme_degrees(pattern: Pattern) -> Sequence[int]:
    """The fewest and the most entries that a row has."""

    def find() -> Sequence[int]:
        graph = Graph.of(pattern)
        if graph.pointers is not None:
            degrees = graph.pointers.diff()
        else:  # Most rows are empty.
            degrees = F.pad(torch.unique_consecutive(graph.rows, return_counts=True)[1], (0, 1))
        return torch.stack(degrees.aminmax()).tolist() if len(degrees) else (0, 0)

    return pattern.cached("extreme_degrees", find)
