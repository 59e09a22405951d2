"""PyG's loaders on a sparse `adj_t`. Only the tests that compare with it need torch-sparse."""

import copy
import pickle
import warnings

import pytest
import torch
from torch.testing import assert_close

from sparsemod import (
    PatternMismatchError,
    Sparse,
    SparseBuffer,
    SparseParameter,
    _native,
    set_pattern_,
)
from tests.helpers import ring, run_python, scattered

pyg = pytest.importorskip("torch_geometric.nn")
from torch_geometric import EdgeIndex  # noqa: E402
from torch_geometric.data import Data, HeteroData  # noqa: E402
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader, NeighborSampler  # noqa: E402
from torch_geometric.utils import trim_to_layer  # noqa: E402

GRAPHS = {"ring": ring().float(), "scattered": scattered(14, 14, 0.2).float()}
each_graph = pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)


@pytest.fixture(params=["native", "portable"])
def backend(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(_native, "library", None)


def data_of(graph, kind=Sparse):
    W = kind(graph)
    return Data(x=torch.randn(len(graph), 3), adj_t=W, edge_attr=W.values().detach()[:, None] * 2)


def assert_edges_are_those_of(W, store, targets, sources):
    rows, columns = store.adj_t.indices()
    assert_close(torch.stack([targets[rows], sources[columns]]), W.indices()[:, store.e_id])
    assert_close(store.adj_t.values(), W.values()[store.e_id])


@each_graph
@pytest.mark.parametrize(
    "options",
    [{}, {"disjoint": True}, {"subgraph_type": "induced"}, {"disjoint": True, "directed": False}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:The usage of the 'directed'")
def test_whole_neighborhoods_give_the_result_of_the_whole_graph(backend, graph, options):
    data = data_of(graph)
    for batch in NeighborLoader(data, [-1, -1], batch_size=3, shuffle=True, **options):
        seeds, A = batch.input_id, batch.adj_t
        assert_close((A @ (A @ batch.x))[: len(seeds)], (graph @ graph @ data.x)[seeds])
        assert_edges_are_those_of(data.adj_t, batch, batch.n_id, batch.n_id)
        assert_close(batch.edge_attr[:, 0], 2 * A.values())
        expected = graph[batch.n_id][:, batch.n_id]
        if options.get("disjoint"):
            assert batch.batch[: len(seeds)].tolist() == [*range(len(seeds))]
            assert torch.equal(*batch.batch[A.indices()])
            expected = expected * (batch.batch == batch.batch[:, None])
        if options.keys() - {"disjoint"}:
            assert_close(A.to_dense(), expected)


def test_each_hop_draws_its_number_and_says_so(backend):
    data = data_of(scattered(60, 60, 0.3).float())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loader = NeighborLoader(data, [3, 2], batch_size=4)
    batch = next(iter(loader))
    seeds, first, second = batch.num_sampled_nodes
    degrees = batch.adj_t.crow_indices().diff().tolist()
    assert seeds == 4 and degrees == [3] * seeds + [2] * first + [0] * second
    assert batch.num_sampled_edges == [3 * seeds, 2 * first]
    assert_edges_are_those_of(data.adj_t, batch, batch.n_id, batch.n_id)
    counts = batch.num_sampled_nodes, batch.num_sampled_edges
    x, trimmed, _ = trim_to_layer(1, *counts, batch.x, batch.adj_t)
    assert_close((trimmed @ x)[:seeds], (batch.adj_t @ batch.x)[:seeds])


def test_batches_follow_the_seed_also_in_a_copy_and_in_workers():
    data = data_of(scattered(30, 30).float())

    def drawn(loader, seed):
        torch.manual_seed(seed)
        return torch.cat([batch.e_id for batch in loader]).tolist()

    for workers in (0, 1):
        loader = NeighborLoader(data, [2], batch_size=15, num_workers=workers)
        twin = copy.copy(loader)
        twin.node_sampler = pickle.loads(pickle.dumps(loader.node_sampler))
        assert drawn(loader, 1) == drawn(loader, 1) != drawn(loader, 2)
        assert_close(twin([0])["n_id"][0], torch.tensor(0))


@pytest.mark.parametrize("disjoint", [False, True])
def test_several_types_of_node(backend, disjoint):
    writes, cites = scattered(9, 6, seed=1).float(), scattered(9, 9, 0.3, seed=2).float()
    data = HeteroData(paper={"x": torch.randn(9, 2)}, author={"x": torch.randn(6, 2)})
    data["author", "writes", "paper"].adj_t = Sparse(writes)
    data["paper", "cites", "paper"].adj_t = Sparse(cites)
    data["paper", "by", "author"].edge_index = writes.nonzero().t()
    limits = dict.fromkeys(data.edge_types, (-1, -1)) | {("paper", "by", "author"): (0, 1)}
    for batch in NeighborLoader(data, limits, "paper", batch_size=4, disjoint=disjoint):
        papers, authors, seeds = batch["paper"].n_id, batch["author"].n_id, batch["paper"].input_id
        actual = batch["cites"].adj_t @ (batch["writes"].adj_t @ batch["author"].x)
        assert_close(actual[: len(seeds)], (cites @ writes @ data["author"].x)[seeds])
        assert_edges_are_those_of(data["writes"].adj_t, batch["writes"], papers, authors)
        sources, targets = batch["by"].edge_index
        assert targets.tolist() == [*range(batch["author"].num_sampled_nodes[1])]
        edges = torch.stack([papers[sources], authors[targets]])
        assert_close(edges, data["by"].edge_index[:, batch["by"].e_id])


@each_graph
@pytest.mark.parametrize("disjoint", [False, True])
def test_links(graph, disjoint):
    data, links = data_of(graph), torch.tensor([[0, 4, 0], [2, 2, 1]])
    loader = LinkNeighborLoader(data, [-1], edge_label_index=links, batch_size=3, disjoint=disjoint)
    (batch,) = loader
    assert_close((batch.adj_t @ batch.x)[batch.edge_label_index], (graph @ data.x)[links])


def test_last_nodes_may_lack_rows(backend):
    data = Data(x=torch.randn(6, 2), adj_t=Sparse(row=torch.tensor([0]), col=torch.tensor([4])))
    (batch,) = NeighborLoader(data, [2, 2], torch.tensor([5, 0]), batch_size=2)
    assert batch.n_id.tolist() == [5, 0, 4] and batch.adj_t.indices().tolist() == [[1], [2]]


def test_refusals():
    data = data_of(GRAPHS["ring"], SparseBuffer)
    with pytest.raises(ValueError, match="Index 5 is out of range"):
        next(iter(NeighborLoader(data, [1], torch.tensor([5]))))
    loader = NeighborLoader(data, [1])
    set_pattern_(data.adj_t, ring(shift=2).nonzero().t())
    with pytest.raises(PatternMismatchError, match="new loader"):
        next(iter(loader))
    data.adj_t = Sparse(row=torch.tensor([0, 0, 4]), col=torch.tensor([4, 4, 1]))
    with pytest.raises(NotImplementedError, match="duplicate"):
        NeighborLoader(data, [1])


@each_graph
@pytest.mark.parametrize("return_e_id", [True, False])
def test_older_sampler_gives_blocks_that_train_the_graph(graph, return_e_id):
    W, x = SparseParameter(graph), torch.randn(len(graph), 3)
    for count, nodes, blocks in NeighborSampler(W, [-1, -1], batch_size=3, return_e_id=return_e_id):
        first, second = (block.adj_t for block in blocks)
        assert isinstance(first, Sparse) and blocks[0].size == first.shape[::-1]
        assert_close(first.mean(1), first.to_dense().mean(1))  # It is a matrix still.
        results = second @ (first @ x[nodes]), (W @ (W @ x))[nodes[:count]]
        assert_close(*results)
        gradients = (torch.autograd.grad(y.sum(), W, retain_graph=True)[0] for y in results)
        assert_close(*(each.values() for each in gradients))
        if return_e_id:
            assert_close(W.values()[blocks[0].e_id], first.values())
    with pytest.raises(RuntimeError, match="does not cross processes"):
        NeighborSampler(W, [1], num_workers=1)


def test_older_sampler_gives_an_edge_index_no_weights():
    edges, x, layer = GRAPHS["scattered"].nonzero().t(), torch.randn(14, 3), pyg.GraphConv(3, 2)
    W = Sparse(EdgeIndex(edges, sparse_size=(14, 14)))
    for count, nodes, block in NeighborSampler(W, [-1], batch_size=5):
        actual = layer((x[nodes], x[nodes[:count]]), block.adj_t)
        assert_close(actual, layer(x, edges.flip(0))[nodes[:count]])


@pytest.mark.torch_sparse
@each_graph
@pytest.mark.parametrize("has_value", [True, False])
@pytest.mark.parametrize("workers", [0, 1])
def test_older_sampler_gives_the_numbers_of_a_sparse_tensor(graph, has_value, workers):
    from torch_sparse import SparseTensor

    original, x = SparseTensor.from_dense(graph, has_value), torch.randn(len(graph), 3)
    layers, results = (pyg.SAGEConv(3, 2), pyg.GraphConv(3, 2)), []
    for W in (SparseBuffer(original), original):
        results.append([])
        for count, nodes, block in NeighborSampler(W, [-1], batch_size=4, num_workers=workers):
            outputs = [layer((x[nodes], x[nodes[:count]]), block.adj_t) for layer in layers]
            results[-1].append((nodes, block.e_id, block.size, block.adj_t.coo(), outputs))
    assert_close(*results)


@pytest.mark.slow
def test_without_any_compiled_companion():
    program = """if True:
        import sys
        sys.modules.update(torch_sparse=None, torch_scatter=None, pyg_lib=None)
        import torch
        from sparsemod import Sparse
        from torch_geometric.data import Data
        from torch_geometric.loader import NeighborLoader, NeighborSampler

        dense, x = torch.eye(5).roll(1, 1), torch.randn(5, 2)
        data = Data(x=x, adj_t=Sparse.from_dense(dense, has_value=False))
        options = {"num_workers": 1, "multiprocessing_context": "spawn"}
        for batch in NeighborLoader(data, [2], batch_size=5, **options):
            torch.testing.assert_close(batch.adj_t @ batch.x, dense @ x)
        for _, nodes, block in NeighborSampler(data.adj_t, [2], batch_size=5, return_e_id=False):
            torch.testing.assert_close(block.adj_t @ x[nodes], dense @ x)
        print("finished")
    """
    assert run_python("-c", program).endswith("finished\n")
