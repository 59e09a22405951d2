"""PyG with a matrix as `adj_t`, against the same graph as an `edge_index`."""

import copy

import pytest
import torch
from torch.testing import assert_close

from sparsemod import Sparse, SparseBuffer, SparseParameter
from tests.helpers import assert_holds, coo, ring, run_python, scattered
from tests.integrations import convolutions

pyg = pytest.importorskip("torch_geometric.nn")
from torch_geometric import EdgeIndex, utils  # noqa: E402
from torch_geometric.data import Batch, Data, HeteroData  # noqa: E402
from torch_geometric.loader import DataLoader, LinkNeighborLoader, NeighborLoader  # noqa: E402
from torch_geometric.nn.conv.gcn_conv import gcn_norm  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Using 'NeighborSampler' without")

DIRECTED = scattered(7, 7, 0.45, seed=1).abs().float().fill_diagonal_(0)
LOOPED = DIRECTED + torch.diag(torch.arange(7.0) % 2)
GRAPHS = {"ring": ring().abs().float(), "no_edges": torch.zeros(5, 5), "looped": LOOPED}
each_graph = pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)


# What PyG does with a native CSR tensor, and so with a matrix. A variant may avoid it.
USE_THE_VALUES = {"SAGEConv", "GINConv", "SignedConv", "EGConv", "FAConv", "PANConv"}
ADD_TO_LOOPS = set("GCNConv GCN2Conv SGConv SSGConv APPNP MixHopConv DNAConv EGConv FAConv".split())


def both_forms(case, matrix, is_weighted):
    """Features, and the gradients for x and for the values, from `adj_t` and from `edge_index`."""
    indices = matrix.nonzero().T
    count, x = indices.shape[1], torch.randn(len(matrix), convolutions.WIDTH, requires_grad=True)
    values, argument = convolutions.edge_values(case, count, is_weighted)
    adj_t = SparseParameter(coo(indices, values, (*matrix.shape, *values.shape[1:])))
    values.requires_grad_(values.is_floating_point())
    outcomes = []
    for leaf, graph, more in ((adj_t, adj_t, {}), (values, indices.flip(0), {argument: values})):
        y = convolutions.call(convolutions.build(pyg, case).train(), x, graph, count, **more)
        leaves = [x, leaf] if leaf.requires_grad and is_weighted else [x]
        gradients = y.requires_grad and torch.autograd.grad(
            y.sin().sum(), leaves, materialize_grads=True
        )
        gradients = gradients and [g.values() if isinstance(g, Sparse) else g for g in gradients]
        outcomes.append((y, gradients))
    return outcomes


def agree(case, matrix, is_weighted=False):
    # On older PyTorch, this layer's gradient is NaN for a list of edges too.
    has_nan = case == "PPFConv" and torch.__version__ < "2.13"
    try:
        forms = both_forms(case, matrix, is_weighted)
        assert_close(*forms, atol=1e-4, rtol=1e-4, equal_nan=has_nan)
    except AssertionError as error:
        assert "not close" in str(error)
        return False
    return True


# PANConv turns even a list of edges into a SparseTensor.
CASES = [
    pytest.param(case, marks=[pytest.mark.torch_sparse] * (case == "PANConv"))
    for case in convolutions.cases(pyg)
]


@pytest.mark.parametrize("case", CASES)
def test_convolution_on_a_matrix_matches_edge_index_but_for_weights_and_loops(case):
    name = case.partition("/")[0]
    if name in ("HypergraphConv", "MeshCNNConv"):
        with pytest.raises(NotImplementedError, match="takes no sparse tensor as its graph"):
            both_forms(case, DIRECTED, False)
        return
    assert agree(case, DIRECTED) and agree(case, ring())
    # Without an edge or a `num_nodes`, PyG adds no self-loops to a list.
    assert agree(case, torch.zeros(5, 5)) or case == "EGConv/sum"
    # A layer that holds others does as they do, and a variant may avoid what its layer does.
    for row, agrees in (
        (USE_THE_VALUES, agree(case, DIRECTED, True)),
        (ADD_TO_LOOPS, agree(case, LOOPED)),
    ):
        if case == name and name not in ("HeteroConv", "GPSConv", "AntiSymmetricConv"):
            assert agrees == (name not in row)
        elif case != name:
            assert agrees or name in row


@each_graph
@pytest.mark.parametrize("fill_value", [None, 2.0, "mean", torch.tensor(3.0)], ids=str)
def test_self_loops_stay_sparse_and_match_native_csr(graph, fill_value):
    W = SparseParameter(graph)
    for change in (
        lambda adj: utils.add_self_loops(adj, fill_value=fill_value),
        utils.remove_self_loops,
        lambda adj: gcn_norm(adj, num_nodes=len(graph)),
    ):
        (ours, nothing), (theirs, _) = change(W), change(graph.to_sparse_csr())
        assert_holds(ours, theirs)
        assert nothing is None and ours.requires_grad
    indices, weights = utils.add_remaining_self_loops(
        W.indices().flip(0), W.values(), fill_value, len(graph)
    )
    ours, _ = utils.add_remaining_self_loops(W, fill_value=fill_value)
    assert_holds(ours, coo(indices.flip(0), weights, graph.shape))


NORMALIZING = {
    "GCNConv": lambda: pyg.GCNConv(4, 4),
    "LGConv": pyg.LGConv,
    "APPNP": lambda: pyg.APPNP(2, 0.1),
    "SSGConv": lambda: pyg.SSGConv(4, 4, 0.1),
    "ARMAConv": lambda: pyg.ARMAConv(4, 4, 2),
    "GCN": lambda: pyg.GCN(4, 4, 2),
}


@pytest.mark.parametrize("make", NORMALIZING.values(), ids=NORMALIZING)
@pytest.mark.parametrize("batch", [(), (3,)], ids=["plain", "batched"])
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_batched_features_and_autocast(make, batch, autocast):
    layer, W, x = make(), SparseParameter(DIRECTED), torch.randn(*batch, 7, 4)
    with torch.autocast("cpu", enabled=autocast):
        actual = layer(x, W)
    expected = layer(x, W.indices().flip(0), W.values())
    tolerance = {"atol": 0.1 if autocast else 1e-5, "rtol": 0.05 if autocast else 1e-4}
    assert_close(actual.float(), expected, **tolerance)
    assert_close(
        *(torch.autograd.grad(y.square().mean(), W) for y in (actual, expected)), **tolerance
    )


LARGE_GRAPH = """
import resource, torch, sparsemod
from torch_geometric import nn
from torch_geometric.utils import add_self_loops
nodes, edges = 170_000, 1_200_000
entries = torch.randint(nodes, (2, edges)), torch.rand(edges) + 0.5
W = sparsemod.SparseParameter(torch.sparse_coo_tensor(*entries, (nodes, nodes)))
x = torch.randn(nodes, 8)
for layer in (
    nn.GCNConv(8, 8), nn.LGConv(), nn.APPNP(3, 0.1, dropout=0.2), nn.SSGConv(8, 8, 0.1),
    nn.GCN(8, 8, 2), lambda x, W: add_self_loops(W)[0] @ x,
):
    assert torch.autograd.grad(layer(x, W).square().mean(), W)[0].any()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
"""


@pytest.mark.slow
def test_edge_weights_of_a_large_graph_train_in_little_memory():
    assert float(run_python("-c", LARGE_GRAPH)) < 4


@pytest.mark.parametrize("make", [*NORMALIZING.values(), pyg.AGNNConv, lambda: pyg.MFConv(4, 4)])
@pytest.mark.torchscript
def test_dense_model_still_scripts(make):
    edge_index, layer, x = Sparse(DIRECTED).indices(), make(), torch.randn(7, 4)
    assert_close(torch.jit.script(layer)(x, edge_index), layer(x, edge_index))


UNSERVED = """
import pytest, torch, torch_geometric
from torch_geometric.utils import add_remaining_self_loops
{}
import sparsemod
W, x, layer = sparsemod.Sparse(torch.eye(2).flip(0)), torch.eye(2), torch_geometric.nn.LGConv()
assert layer(x, W.indices()).equal(x.flip(0))
assert add_remaining_self_loops(W.indices())[0].shape == (2, 4)
for call in (lambda: layer(x, W), lambda: add_remaining_self_loops(W)):
    with pytest.raises(NotImplementedError, match=r"PyG .* cannot take sparse.*PyG 2.7 or later"):
        call()
"""


@pytest.mark.parametrize(
    "change", ["torch_geometric.__version__ = '2.6.1'", "del torch_geometric.utils.sparse.cat"]
)
def test_version_that_is_not_served_refuses(change):
    run_python("-c", UNSERVED.format(change))


def test_layers_still_compile_whole_and_trace_with_fx():
    W, x, model = SparseBuffer(DIRECTED.sign()), torch.randn(7, 4), pyg.GraphSAGE(4, 4, 2)
    edge_index = W.indices().flip(0)
    for graph in (W, edge_index):
        is_whole = graph is edge_index or torch.__version__ >= "2.13"
        compiled = torch.compile(model.convs[0], fullgraph=is_whole, backend="eager")
        assert_close(compiled(x, graph), model.convs[0](x, edge_index))
    kind = "a", "to", "a"
    hetero = pyg.to_hetero(model, (["a"], [kind]))
    assert_close(hetero({"a": x}, {kind: W}), hetero({"a": x}, {kind: edge_index}))


@pytest.mark.parametrize("make", [lambda: pyg.MFConv((4, 4), 3), pyg.WLConvContinuous])
def test_layer_that_needs_a_list_takes_a_bipartite_graph(make):
    layer, W = make(), Sparse(scattered(5, 7).abs().float())
    x, weights = (torch.randn(7, 4), None), [W.values()] * (make is pyg.WLConvContinuous)
    assert_close(layer(x, edge_index=W), layer(x, W.indices().flip(0), *weights, size=(7, 5)))
    with pytest.raises(ValueError, match="a column for each source"):
        layer(torch.randn(7, 4), W)


def test_weights_beside_a_matrix_are_refused_where_loops_are_added():
    W = Sparse(DIRECTED)
    with pytest.raises(ValueError, match="with_values"):
        pyg.GATConv(4, 4, edge_dim=1)(torch.randn(7, 4), W, W.values())


def test_batch_joins_and_parts_graphs_and_sparse_features():
    graphs = [Data(x=Sparse(m[:, :4]), adj_t=SparseParameter(m)) for m in GRAPHS.values()]
    batch = Batch.from_data_list(graphs)
    assert_holds(batch.adj_t, torch.block_diag(*GRAPHS.values()))
    assert_holds(batch.x, torch.cat([matrix[:, :4] for matrix in GRAPHS.values()]))
    for data, matrix in zip(batch.to_data_list(), GRAPHS.values(), strict=True):
        assert_holds(data.adj_t, matrix)
        assert_holds(data.x, matrix[:, :4])
    (batch[2].adj_t.mul_(2) @ torch.ones(7)).sum().backward()
    assert graphs[2].adj_t.grad.values().tolist() == [2] * graphs[2].adj_t.nnz()


def test_batch_parts_graphs_inside_a_dict():
    graphs = [Data(more={"adj": Sparse(m)}, num_nodes=7) for m in (LOOPED,) * 2]
    assert_holds(Batch.from_data_list(graphs)[1].more["adj"], LOOPED)


def test_data_loader_with_a_worker():
    graphs = [Data(x=matrix[:, :4], adj_t=Sparse(matrix)) for matrix in GRAPHS.values()]
    (batch,) = DataLoader(graphs, batch_size=3, num_workers=1)
    assert_holds(batch.adj_t, torch.block_diag(*GRAPHS.values()))
    assert batch.num_edges == batch.adj_t.nnz() and batch.coalesce().is_directed()


@pytest.mark.torch_sparse
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [NeighborLoader, LinkNeighborLoader])
@pytest.mark.parametrize("graph", [GRAPHS["ring"], LOOPED], ids=["ring", "looped"])
def test_sampled_batches_match_those_of_a_sparse_tensor(graph, kind, workers):
    W = SparseBuffer(graph)
    ours = Data(x=graph[:, :4], adj_t=W, edge_attr=W.values()[:, None] * 2)
    theirs = copy.copy(ours)
    theirs.adj_t = W.to_torch_sparse()
    seeds = {"edge_label_index": W.indices()[:, :3]} if kind is LinkNeighborLoader else {}
    loaders = (
        kind(d, [-1, -1], batch_size=2, num_workers=workers, **seeds) for d in (ours, theirs)
    )
    for actual, expected in zip(*loaders, strict=True):
        assert_holds(actual.adj_t, expected.adj_t.to_dense())
        # torch-sparse leaves data per edge in the order of its draws, and not in that of `adj_t`.
        order = (expected.e_id == actual.e_id[:, None]).nonzero()[:, 1]
        expected.e_id, expected.edge_attr = expected.e_id[order], expected.edge_attr[order]
        assert_close(actual.edge_attr[:, 0], actual.adj_t.values() * 2)
        del actual.num_sampled_nodes, actual.num_sampled_edges  # Only pyg-lib has them too.
        assert_close(*({**batch.to_dict(), "adj_t": 0} for batch in (actual, expected)))


def test_sampled_batch_trains_the_weights_of_the_whole_graph():
    W, layer = SparseParameter(LOOPED), pyg.GraphConv(4, 3)
    data = HeteroData(a={"x": torch.randn(7, 4)}, a__to__a={"adj_t": W})
    (batch,) = NeighborLoader(data, [-1], input_nodes=("a", torch.tensor([3, 1])), batch_size=2)
    actual, expected = layer(batch["a"].x, batch["to"].adj_t)[:2], layer(data["a"].x, W)[[3, 1]]
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.sum(), W) for y in (actual, expected)))


def test_worker_refuses_weights_that_train_and_does_not_hang():
    data, options = Data(x=torch.randn(5, 4), adj_t=SparseParameter(ring())), {"num_workers": 1}
    for loader in (NeighborLoader(data, [1], **options), DataLoader([data], **options)):
        with pytest.raises(RuntimeError, match="does not cross processes"):
            next(iter(loader))
    batch = next(iter(NeighborLoader(data, [1], filter_per_worker=False, **options)))
    batch.adj_t.sum().backward()
    assert data.adj_t.grad.values().tolist() == [1, 0, 0, 0, 0]


def test_edge_of_a_matrix_that_is_drawn_twice_is_refused():
    data = Data(x=torch.randn(5, 4), adj_t=Sparse(ring()))
    with pytest.raises(NotImplementedError, match="replace=False"):
        next(iter(NeighborLoader(data, [3], replace=True)))


@each_graph
def test_edge_index_becomes_its_graph(graph):
    indices = graph.nonzero().T.flip(1)
    assert_holds(SparseBuffer(EdgeIndex(indices, sparse_size=graph.shape)), graph.sign())


def test_edge_index_without_sizes_with_duplicates_or_out_of_range():
    indices = torch.tensor([[1, 0, 1], [2, 0, 2]], dtype=torch.int32)
    assert SparseParameter(EdgeIndex(indices)).to_dense().tolist() == [[1, 0, 0], [0, 0, 2]]
    with pytest.raises(ValueError, match="Index 2 is out of range"):
        Sparse(EdgeIndex(indices, sparse_size=(2, 2)))
