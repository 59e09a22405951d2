"""The samplers of ``SparseTensor``. They follow PyTorch's seed, and read only what they draw."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sparsemod._errors import unsupported
from sparsemod._pattern import Pattern, neighbors
from sparsemod._pattern.axes import with_vectors
from sparsemod._pattern.caches import lasting
from sparsemod._pattern.core import unwrapped
from sparsemod._pattern.derived import with_slots
from sparsemod._pattern.indices import check_range
from sparsemod._pattern.neighbors import Graph
from sparsemod._precision import summed
from sparsemod._torch_sparse import sources

if TYPE_CHECKING:
    from typing_extensions import Self


class Samplers:
    """A base class of `Sparse`. The neighbors of a node are the stored entries of its row."""

    if TYPE_CHECKING:

        def values(self) -> Tensor: ...
        def _by_rows(self, operation: str) -> Pattern: ...
        def _like(self, values: Tensor, pattern: Pattern) -> Self: ...

    def sample_adj(
        self, subset: Tensor, num_neighbors: int, replace: bool = False
    ) -> tuple[Self, Tensor]:
        """Up to `num_neighbors` entries of each of the rows `subset`, or with -1 all of them.

        Returns a matrix with a row for each of `subset`, and the node that each of its columns
        stands for: first `subset`, then its neighbors. An entry that is drawn twice is doubled.
        """
        limit = operator.index(num_neighbors)
        pattern = self._to_draw_from("sample_adj", counts_edges=limit >= 0)
        with lasting():
            rows = _rows(subset, pattern, "subset")
            block = neighbors.draw(Graph.of(pattern), rows, rows, limit, replace=bool(replace))
            if not (replace and limit > 1):
                drawn, slots = block.pattern(), None
            else:
                drawn, slots = with_slots([block.indices()], block.shape)
        if slots is None or drawn.nnz == len(slots):
            return self._taken(block.entries, drawn), block.nodes
        values = summed(self.values().index_select(0, block.entries), slots, drawn.nnz)
        result = self._like(values, with_vectors(drawn, values.shape[1:]))
        return sources.amend(result, has_duplicates=True), block.nodes

    def saint_subgraph(self, node_idx: Tensor) -> tuple[Self, Tensor]:
        """The subgraph of the nodes `node_idx`, and where in this matrix its entries are."""
        pattern = self._to_draw_from("saint_subgraph")
        with lasting():
            rows = _rows(node_idx, pattern, "node_idx")
            block = neighbors.draw(Graph.of(pattern), rows, rows, is_closed=True)
            drawn = block.pattern()
        subgraph = self._taken(block.entries, drawn)
        # The backward pass keeps the entries, and the caller may write to its own.
        return subgraph, block.entries.clone()

    def sample(self, num_neighbors: int, subset: Tensor | None = None) -> Tensor:
        """`num_neighbors` neighbors, with replacement, for each row or for those in `subset`."""
        pattern, count = self._to_draw_from("sample"), _count(num_neighbors, "num_neighbors")
        with lasting():
            if subset is None:
                rows = torch.arange(pattern.shape[0], device=pattern.device)
            else:
                rows = _rows(_listed(subset, pattern.shape[0]), pattern, "subset")
            if count and not neighbors.extreme_degrees(pattern)[0]:
                _refuse_empty(rows, Graph.of(pattern).spans(rows)[1])
            return neighbors.walk(pattern, rows, count, moves=False)

    def random_walk(self, start: Tensor, walk_length: int) -> Tensor:
        """For each node in `start`, itself and the next `walk_length` nodes of a random walk.

        A walk stays at a node that has no neighbors.
        """
        pattern, steps = self._to_draw_from("random_walk"), _count(walk_length, "walk_length")
        with lasting():
            return neighbors.walk(pattern, _rows(start, pattern, "start"), steps, moves=True)

    def _to_draw_from(self, operation: str, counts_edges: bool = True) -> Pattern:
        pattern = self._by_rows(operation)
        if pattern.is_sharded:
            way_out = "For the whole tensor on every rank, use `W.full_tensor()`."
            raise unsupported(operation, "does not cover a tensor that is sharded", way_out)
        if counts_edges:
            sources.require_distinct(self, operation)
        return pattern

    def _taken(self, entries: Tensor, pattern: Pattern) -> Self:
        values = self.values().index_select(0, entries)
        return self._like(values, with_vectors(pattern, values.shape[1:]))


def _rows(nodes: Tensor, pattern: Pattern, name: str) -> Tensor:
    """A checked copy in int64, which nobody can change while a kernel reads it."""
    is_dense = isinstance(nodes, Tensor) and nodes.layout == torch.strided
    if not is_dense or nodes.dtype not in (torch.int64, torch.int32, torch.int16):
        came = f"{nodes.dtype}, {nodes.layout}" if isinstance(nodes, Tensor) else type(nodes)
        raise TypeError(f"`{name}` must be a dense tensor of node numbers, but got {came}.")
    if nodes.dim() != 1:
        raise ValueError(f"`{name}` must be a vector, but has the shape {tuple(nodes.shape)}.")
    rows = torch.empty(nodes.shape, dtype=torch.int64, device=pattern.device)
    rows.copy_(unwrapped(nodes))
    # As unsigned numbers, negative ones are too large. NumPy tells that in a tenth of the time.
    if not rows.is_cpu or rows.numpy().view("u8").max(initial=0) >= pattern.shape[0]:
        check_range(rows, pattern.shape[0], f"the rows of a sparse tensor of {pattern.describe()}")
    return rows


def _listed(subset: Tensor, size: int) -> Tensor:
    """The rows that a mask stands for. torch-sparse's `sample` takes one."""
    if not isinstance(subset, Tensor) or subset.dtype != torch.bool:
        return subset
    if subset.shape != (size,):
        raise ValueError(
            f"A mask needs one bool for each of the {size} rows, but `subset` has the shape "
            f"{tuple(subset.shape)}."
        )
    return subset.nonzero()[:, 0]


def _count(number: int, name: str) -> int:
    if (number := operator.index(number)) < 0:
        raise ValueError(f"`{name}` must be at least 0, but got {number}.")
    return number


def _refuse_empty(rows: Tensor, degrees: Tensor) -> None:
    if not degrees.all():
        raise ValueError(
            f"`sample` draws neighbors of each row, but row {int(rows[degrees == 0][0])} has none. "
            "Leave it out of `subset`, add self-loops with `set_diag()`, or use `sample_adj`."
        )
