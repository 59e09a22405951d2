"""The samplers, against the dense matrix, against torch-sparse, and against a uniform draw."""

import collections
import itertools
import math

import pytest
import scipy.stats
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sparsemod import Sparse, SparseParameter, _native
from sparsemod._pattern import neighbors
from tests.helpers import cube, entries, ring, scattered, vector_valued

GRAPHS = {
    "ring": ring,
    "scattered": lambda: scattered(9, 9, 0.5),
    "wide": lambda: scattered(6, 40, 0.3),
    "tall": lambda: scattered(12, 4, 0.4),
    "bitmap": lambda: scattered(130, 130, 0.6),
    "long_rows": lambda: scattered(5, 900, 0.3),
    "no_entries": lambda: torch.zeros(5, 5, dtype=torch.float64),
}
each_graph = pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
ROWS = torch.tensor([4, 0, 3, 1])


@pytest.fixture(autouse=True, params=["native", "portable"])
def backend(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(_native, "library", None)
    elif _native.library is None:
        pytest.skip("needs the native kernels")


def star(degree, size):
    """Node 0 has the last `degree` nodes for neighbors."""
    columns = torch.arange(size - degree, size)
    indices = torch.stack([torch.zeros_like(columns), columns])
    return Sparse.from_indices(indices, columns.double(), (size, size))


def assert_uniform(outcomes, possible):
    counts = collections.Counter(outcomes)
    assert counts.keys() == set(possible)
    assert scipy.stats.chisquare([*counts.values()]).pvalue > 1e-4


def columns_at(dense, nodes):
    """A seed may be no column of a tall matrix."""
    return torch.nn.functional.pad(dense, (0, len(dense)))[:, nodes]


@each_graph
@pytest.mark.parametrize("limit", [-1, 0, 1, 3, 10**12])
def test_block_holds_entries_of_its_rows(graph, limit):
    dense, W = graph(), SparseParameter(graph())
    block, nodes = W.sample_adj(ROWS, limit)
    expected, is_drawn = columns_at(dense[ROWS], nodes), block.to_dense() != 0
    degrees = dense[ROWS].count_nonzero(1)
    assert_close(block.to_dense(), expected * is_drawn)
    assert_close(is_drawn.sum(1), degrees if limit < 0 else degrees.clamp(max=limit))
    assert_close(block.indices(), is_drawn.nonzero().t())
    assert_close(nodes[:4], ROWS)
    assert len(nodes.unique()) == len(nodes) and is_drawn[:, 4:].any(0).all()

    (gradient,) = torch.autograd.grad(block.values().square().sum(), W)
    rows, columns = block.indices()
    wanted = torch.zeros_like(dense).index_put((ROWS[rows], nodes[columns]), 2 * block.values())
    assert_close(entries(gradient, W), wanted[tuple(W.indices())])


@each_graph
def test_subgraph_and_its_entries(graph):
    dense, W = graph(), SparseParameter(graph())
    subgraph, places = W.saint_subgraph(ROWS)
    assert_close(subgraph.to_dense(), columns_at(dense[ROWS], ROWS))
    assert_close(W.indices()[:, places], ROWS[subgraph.indices()])
    assert_close(subgraph.indices(), subgraph.to_dense().nonzero().t())
    expected = torch.zeros(W.nnz(), dtype=W.dtype).index_fill(0, places, 1)
    places.zero_()
    assert_close(entries(torch.autograd.grad(subgraph.sum(), W)[0], W), expected)


@each_graph
def test_walk_follows_edges_and_stays_at_a_dead_end(graph):
    size = max(graph().shape)
    allowed = torch.zeros(size, size, dtype=torch.bool)
    allowed[tuple(graph().nonzero().t())] = True
    allowed |= torch.diag(~allowed.any(1))
    walks = Sparse(graph()).random_walk(ROWS.repeat(9), 6)
    assert walks.shape == (36, 7) and walks[:, 0].equal(ROWS.repeat(9))
    assert allowed[walks[:, :-1], walks[:, 1:]].all()


def test_sample_gives_neighbors_or_names_a_row_that_has_none():
    dense = ring() + ring(shift=3)
    assert dense.gather(1, Sparse(dense).sample(7)).all()
    dense[2] = 0
    for subset in (ROWS, ROWS.int(), dense.any(1)):
        drawn = Sparse(dense).sample(7, subset)
        assert drawn.shape == (4, 7) and dense[subset].gather(1, drawn).all()
    with pytest.raises(ValueError, match="row 2 has none.*set_diag"):
        Sparse(dense).sample(7)


@pytest.mark.parametrize(("degree", "limit"), [(2, 1), (4, 3), (6, 3), (7, 3), (9, 1)])
def test_every_choice_of_neighbors_is_as_likely(degree, limit):
    block, nodes = star(degree, 20).sample_adj(torch.zeros(4000, dtype=torch.long), limit)
    drawn = nodes[block.col_indices()].view(-1, limit).sort().values
    assert_uniform(
        map(tuple, drawn.tolist()), itertools.combinations(range(20 - degree, 20), limit)
    )


def test_draws_with_replacement_are_uniform_and_add_up():
    W, zeros = star(3, 9), torch.zeros(3000, dtype=torch.long)
    assert_uniform(W.sample(2, zeros).flatten().tolist(), [6, 7, 8])
    assert_uniform(W.random_walk(zeros, 1)[:, 1].tolist(), [6, 7, 8])
    block, nodes = W.sample_adj(torch.tensor([1, *zeros]), 2, replace=True)
    counts = (block.to_dense()[:, -3:] / nodes[-3:]).round()
    assert counts.sum(1).tolist() == [0] + [2] * 3000
    assert_uniform(nodes[-3:].repeat_interleave(counts.sum(0).long()).tolist(), [6, 7, 8])
    assert math.isclose((counts == 2).sum() / 3000, 1 / 3, abs_tol=0.04)


def test_steps_from_a_long_row_take_finer_random_numbers(monkeypatch):
    monkeypatch.setattr(neighbors, "_MOST_FOR_FLOAT32", 4)
    drawn = star(5, 9).sample(50, torch.tensor([0]))
    torch.manual_seed(0)
    assert_close(drawn, 4 + (torch.rand(1, 50, dtype=torch.float64) * 5).long())


def test_draws_follow_the_seed():
    W = Sparse(scattered(50, 50))

    def draws():
        blocks = W.sample_adj(ROWS, 3), W.sample_adj(ROWS, 3, replace=True)
        return [W.sample(3), W.random_walk(ROWS, 9), *(nodes for _, nodes in blocks)]

    torch.manual_seed(3)
    first, second = draws(), draws()
    torch.manual_seed(3)
    assert_close(draws(), first)
    assert not any(map(torch.equal, first, second))


@pytest.mark.parametrize("size", [60_000, 70_000, 1 << 30, 1 << 40])
def test_high_node_numbers(size):
    indices = torch.tensor([[0, size - 2, size - 1], [size - 1, 0, size - 2]])
    filler = torch.stack([torch.arange(60_000) % 9 + 1, torch.arange(60_000)])
    W = Sparse.from_indices(torch.cat([indices, filler], 1), torch.ones(60_003), (size, size))
    assert W.random_walk(indices[0, :1], 3).tolist() == [[0, size - 1, size - 2, 0]]
    assert W.sample(1, indices[0]).flatten().equal(indices[1])
    assert W.sample_adj(indices[0, 2:], 2)[1].tolist() == [size - 1, size - 2]
    assert W.saint_subgraph(indices[0, 1:])[0].to_dense().tolist() == [[0, 0], [1, 0]]


def test_nothing_as_large_as_the_graph_is_touched(monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            looks_up = func.is_view or "index" in func.__name__
            for each in tree_leaves(result if looks_up else (result, args)):
                if isinstance(each, torch.Tensor) and not func.is_view:
                    self.size = max(self.size, each.numel())
            return result

    W, hub, leaves = star(50_000, 50_001).fill_diag(1.0), torch.tensor([0]), torch.tensor([5, 7])
    W.sample(1, hub)
    monkeypatch.setattr("sparsemod._pattern.caches.is_in_torch_dispatch_mode", lambda: False)
    with Largest() as largest:
        W.sample_adj(hub, 5), W.sample(5, hub), W.random_walk(hub, 5), W.saint_subgraph(leaves)
    assert 5 <= largest.size < 50


def test_vectors_and_empty_subsets():
    W = Sparse(vector_valued())
    block, nodes = W.sample_adj(ROWS, 2)
    assert_close(block.to_dense(), W.to_dense()[ROWS][:, nodes])
    assert_close(W.sample_adj(ROWS, 2, replace=True)[0].to_dense(), 2 * block.to_dense())
    assert_close(W.saint_subgraph(ROWS)[0].to_dense(), W.to_dense()[ROWS][:, ROWS])
    assert W.sample_adj(ROWS[:0], 2)[0].shape == W.saint_subgraph(ROWS[:0])[0].shape == (0, 0, 3)
    assert W.sample(2, ROWS[:0]).shape == (0, 2) and W.random_walk(ROWS, 0).shape == (4, 1)


def test_sample_is_a_graph_of_the_same_kind():
    rows, columns = ring().nonzero().t()
    graph = Sparse(row=rows, col=columns)
    assert not graph.sample_adj(ROWS, 1)[0].has_value()
    assert not graph.saint_subgraph(ROWS)[0].has_value()
    doubled, _ = graph.sample_adj(ROWS, 2, replace=True)
    assert_close(doubled @ torch.ones(5), torch.full((4,), 2.0))
    for draw in (doubled.random_walk, doubled.sample_adj, lambda at, n: doubled.sample(n, at)):
        with pytest.raises(NotImplementedError, match="duplicate"):
            draw(ROWS[1:], 1)
    assert doubled.sample_adj(ROWS[1:], -1)[0].values().tolist() == [2, 2, 2]


def test_under_transforms_and_inference_mode():
    W = Sparse(ring())
    gradient = torch.func.grad(lambda v: W.with_values(v).sample_adj(ROWS + 0, 1)[0].sum())
    assert gradient(W.values()).tolist() == [1, 1, 0, 1, 1]
    with torch.inference_mode():
        block, nodes = W.sample_adj(ROWS, 1)
        assert_close(block @ ring()[nodes], ring()[ROWS] @ ring())


def test_bad_arguments():
    W = Sparse(ring())
    calls = [W.saint_subgraph, lambda at: W.sample_adj(at, 1), lambda at: W.random_walk(at, 1)]
    for call in (*calls, lambda at: W.sample(1, at)):
        for nodes in (torch.tensor([5]), torch.tensor([0, -1]), ROWS[None]):
            with pytest.raises(ValueError, match="out of range|must be a vector"):
                call(nodes)
        for nodes in ([0], ROWS.float(), Sparse(ROWS)):
            with pytest.raises(TypeError, match="node numbers"):
                call(nodes)
    with pytest.raises(ValueError, match="at least 0"):
        W.random_walk(ROWS, -1)
    with pytest.raises(MemoryError):
        W.sample_adj(ROWS, 1 << 62, replace=True)
    with pytest.raises(NotImplementedError, match="two sparse dimensions"):
        Sparse(cube()).sample(1)


@pytest.mark.torch_sparse
@pytest.mark.parametrize("has_value", [True, False])
@pytest.mark.parametrize("graph", [ring, lambda: scattered(30, 30)], ids=["ring", "scattered"])
def test_gives_the_numbers_of_torch_sparse(graph, has_value):
    from torch_sparse import SparseTensor

    results, original = [], SparseTensor.from_dense(graph(), has_value)
    for W in (Sparse(original), original):
        torch.manual_seed(1)
        walks = W.sample(9), W.sample(3, ROWS), W.random_walk(ROWS, 20)
        parts = W.sample_adj(ROWS.repeat(2), -1), W.saint_subgraph(ROWS.sort().values)
        results.append([walks, *[(part.coo(), part.sizes(), more) for part, more in parts]])
    assert_close(*results)
