"""What takes an `edge_index` in PyG gives the numbers of a graph's source, or raises."""

import copy
import inspect
import pickle
import random

import pytest
import torch
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter
from tests.helpers import ring, run_python, scattered

pyg = pytest.importorskip("torch_geometric.nn")
from torch_geometric import EdgeIndex, transforms, utils  # noqa: E402
from torch_geometric.data import Data  # noqa: E402
from torch_geometric.loader import NeighborLoader  # noqa: E402
from torch_geometric.nn.conv.gcn_conv import gcn_norm  # noqa: E402
from torch_geometric.utils._trim_to_layer import trim_adj  # noqa: E402
from torch_geometric.utils.num_nodes import maybe_num_nodes_dict  # noqa: E402

MATRICES = scattered(7, 7, 0.3, seed=1), ring(), scattered(2, 6, 0.5, seed=1)
NEED_OTHER_PACKAGES = {"dropout_path", "get_ppr", "to_cugraph", "to_networkit"}
READ_A_MATRIX = {
    *("add_remaining_self_loops", "add_self_loops", "remove_self_loops"),
    *("assortativity", "homophily"),
}
FUNCTIONS = [
    name
    for name in sorted({*utils.__all__} - NEED_OTHER_PACKAGES - {"trim_to_layer"})
    if "edge_index" in inspect.signature(getattr(utils, name)).parameters
]
X = torch.randn(7, 4, generator=torch.Generator().manual_seed(0))
SORTED = MATRICES[0].nonzero().T


def from_edges(indices, role=Sparse, size=(7, 7)):
    return role(EdgeIndex(indices, sparse_size=size))


def call(name, graph, nodes, function=None, **known):
    function, few = function or getattr(utils, name), torch.tensor([0, 1])
    known |= {
        "subset": (few, few) if name == "bipartite_subgraph" else few,
        "node_idx": 1,
        "num_hops": 2,
        "y": torch.arange(nodes) % 2,
        "batch": torch.zeros(nodes, dtype=torch.int64),
    }
    if name == "normalized_cut":
        known["edge_attr"] = torch.tensor(2.0)
    parameters = inspect.signature(function).parameters
    torch.manual_seed(0)
    random.seed(0)
    result = function(edge_index=graph, **{key: known[key] for key in known if key in parameters})
    if getattr(result, "layout", torch.strided) != torch.strided:
        return result.to_dense()
    return result.toarray() if hasattr(result, "toarray") else result


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_gives_the_numbers_of_the_edge_index_and_misreads_no_other_form(name):
    for matrix in MATRICES:
        indices, nodes = matrix.nonzero().T, max(matrix.shape)
        actual = call(name, from_edges(indices, size=matrix.shape), nodes)
        expected = call(name, indices.flip(0), nodes, num_nodes=nodes)
        assert_close(actual, expected, equal_nan=True)
        others = Sparse(matrix), Sparse((matrix != 0).long()), Sparse.from_dense(matrix)
        for other in others if name not in READ_A_MATRIX else ():
            with pytest.raises(NotImplementedError, match=rf"{name}.*indices\(\).flip"):
                call(name, other, nodes)


def in_every_form():
    """Among them, matrices of integers with two rows, which pass for a list of edges."""
    for matrix in MATRICES:
        marks = (matrix != 0).long()
        yield from (Sparse(matrix), Sparse(marks), Sparse.from_dense(marks))
        yield from_edges(matrix.nonzero().T, size=matrix.shape)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_reference_from_before_the_wraps_refuses_a_graph_and_takes_a_list(name):
    earlier = getattr(utils, name).__wrapped__
    for graph in in_every_form():
        if name in ("add_self_loops", "remove_self_loops") and graph._source is None:
            continue  # The next test has their numbers.
        nodes = max(graph.shape)
        for known in ({}, {"num_nodes": nodes, "size": (nodes, nodes)}, {"training": False}):
            if name in ("dropout_adj", "add_random_edge") and "training" in known:
                continue  # They hand the graph back unread.
            with pytest.raises(NotImplementedError, match=r"import sparsemod|indices\(\).flip"):
                call(name, graph, nodes, earlier, **known)
    assert_close(call(name, SORTED, 7, earlier), call(name, SORTED, 7), equal_nan=True)


@pytest.mark.parametrize("function", [utils.add_self_loops, utils.remove_self_loops, gcn_norm])
def test_earlier_reference_with_a_sparse_branch_takes_a_plain_matrix(function):
    square = ring().abs() + torch.eye(5)
    for matrix in [square] if function is gcn_norm else [square, *MATRICES]:
        actual, expected = (
            function.__wrapped__(A)[0] for A in (Sparse(matrix), matrix.to_sparse())
        )
        assert_close(actual.to_dense(), expected.to_dense())


def trim(function, graph):
    return function(graph, 1, [1, 1], [1, 1], [1])


@pytest.mark.parametrize("backend", [None, pytest.param("eager", marks=pytest.mark.slow)])
def test_earlier_references_to_functions_with_a_wrap_of_their_own(backend):
    matrix, source = Sparse(ring()), Sparse.from_dense(ring())
    calls = [
        (lambda graph: trim(trim_adj.__wrapped__, graph), [matrix, source]),
        (lambda graph: gcn_norm.__wrapped__(graph), [source]),
        (lambda graph: gcn_norm.__wrapped__(graph, num_nodes=5, add_self_loops=False), [source]),
        (lambda graph: utils.contains_self_loops.__wrapped__(graph), [matrix, source]),
    ]
    for function, graphs in calls:
        for graph in graphs:
            torch._dynamo.reset()
            # The compiler reports it as an error of its own. Both are a RuntimeError.
            with pytest.raises(RuntimeError, match="before `import sparsemod`"):
                (torch.compile(function, backend=backend) if backend else function)(graph)


STORED_FIRST = """
import functools, pytest, torch
from torch_geometric import utils
stored = functools.partial(utils.add_remaining_self_loops, num_nodes=3)
from sparsemod import Sparse
edges = torch.tensor([[0, 1, 2], [1, 2, 0]])
assert stored(edges)[0].tolist() == [[0, 1, 2, 0, 1, 2], [1, 2, 0, 0, 1, 2]]
with pytest.raises(NotImplementedError, match="add_remaining_self_loops.*import sparsemod"):
    stored(Sparse(edges))
"""


@pytest.mark.slow
def test_function_that_was_stored_before_the_import():
    run_python("-W", "ignore", "-c", STORED_FIRST)


def test_the_rest_of_pyg_takes_no_rows_for_a_list_of_edges():
    counts = torch.tensor([[0, 5, 0], [1, 0, 0], [0, 0, 2]])
    for graph in (Sparse(counts), Sparse.from_dense(counts)):
        with pytest.raises(NotImplementedError, match="maybe_num_nodes_dict.*list of edges"):
            maybe_num_nodes_dict({("a", "to", "b"): graph})
    edge_index = Sparse(counts)  # The user's own code gets its row, under any name.
    assert torch.equal(edge_index[0], counts[0])


def test_edges_are_never_matched_with_others():
    shuffled = SORTED.flip(1)
    graph = from_edges(shuffled)
    assert_close(utils.to_undirected(graph), utils.to_undirected(shuffled))
    with pytest.raises(NotImplementedError, match="order"):
        utils.dropout_edge(graph)
    with pytest.raises(NotImplementedError, match="order"):
        utils.coalesce(graph, torch.rand(SORTED.shape[1]))


def test_values_are_never_dropped():
    graph = from_edges(SORTED, SparseParameter)
    weights = torch.arange(49.0).view(7, 7)
    (utils.to_dense_adj(graph)[0] * weights).sum().backward()
    assert_close(graph.grad.values(), weights.T[tuple(SORTED)])
    assert utils.contains_self_loops(graph) == bool((SORTED[0] == SORTED[1]).any())
    for function in (utils.dropout_edge, utils.to_undirected):
        with pytest.raises(NotImplementedError, match="drop the values"):
            function(graph)


def test_pooling():
    pool, batch = pyg.TopKPooling(4), torch.zeros(7, dtype=torch.int64)
    actual, expected = (pool(X, each, batch=batch) for each in (from_edges(SORTED), SORTED.flip(0)))
    assert_close(actual, expected)
    with pytest.raises(NotImplementedError, match="list of edges"):
        pool(X, Sparse((ring(7) != 0).long()), batch=batch)


def test_data_and_transforms_neither_skip_nor_misread_a_graph():
    with pytest.raises(NotImplementedError, match="Transform the data first"):
        transforms.ToUndirected()(Data(x=X, adj_t=from_edges(SORTED)))
    data = Data(x=X[:5], edge_index=Sparse(ring()))
    with pytest.raises(NotImplementedError, match="Transform the data first"):
        transforms.TwoHop()(data)
    for method in (data.has_self_loops, data.is_sorted, data.is_coalesced):
        with pytest.raises(NotImplementedError, match="as `adj_t`"):
            method()
    assert transforms.NormalizeFeatures()(data).edge_index is data.edge_index


def test_gcn_norm_of_integers():
    counts = (MATRICES[0] != 0) * 2
    actual, expected = (gcn_norm(Sparse.from_dense(each)) for each in (counts, counts.float()))
    assert_close(actual.to_dense(), expected.to_dense())


class Sage(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.SAGEConv(4, 2)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("form", [from_edges, Sparse.from_edge_index])
def test_to_hetero_with_bases(form, count):
    indices = {("a", "x", "a"): SORTED, ("a", "y", "a"): ring(7).nonzero().T}
    indices = dict([*indices.items()][:count])
    model = pyg.to_hetero_with_bases(Sage(), (["a"], [*indices]), num_bases=2)
    expected = model({"a": X}, {key: each.flip(0) for key, each in indices.items()})
    graphs = {key: form(each) for key, each in indices.items()}
    assert_close(model({"a": X}, graphs), expected)
    assert_close(copy.deepcopy(model)({"a": X}, graphs), expected)
    with pytest.raises(NotImplementedError, match="list of edges"):
        model({"a": X}, dict.fromkeys(indices, Sparse(ring(7))))


@pytest.mark.parametrize("form", [from_edges, Sparse.from_edge_index])
def test_loader_counts_an_edge_as_often_as_it_drew_it(form):
    data = Data(x=X, adj_t=form(SORTED), edge_attr=torch.rand(SORTED.shape[1], 4))
    batch = next(iter(NeighborLoader(data, [5, 3], replace=True, batch_size=3)))
    places = torch.zeros(7, dtype=torch.int64).index_put(
        (batch.n_id,), torch.arange(len(batch.n_id))
    )
    drawn = places[SORTED[:, batch.e_id]].flip(0)
    assert len(batch.e_id.unique()) < len(batch.e_id)
    conv = pyg.SAGEConv(4, 2)
    assert_close(conv(batch.x, batch.adj_t), conv(batch.x, drawn))
    conv = pyg.GINEConv(torch.nn.Identity())
    if form is from_edges:
        actual, expected = (conv(batch.x, each, batch.edge_attr) for each in (batch.adj_t, drawn))
        assert_close(actual, expected)
    else:
        with pytest.raises(NotImplementedError):
            conv(batch.x, batch.adj_t, batch.edge_attr)


def test_data_counts_duplicate_edges():
    edges = torch.cat([SORTED, SORTED[:, :3]], dim=1)
    for form in (from_edges, Sparse.from_edge_index):
        assert Data(x=X, adj_t=form(edges)).num_edges == edges.shape[1]
    data = Data(x=X, adj_t=Sparse.from_edge_index(edges, torch.rand(edges.shape[1])))
    with pytest.raises(NotImplementedError, match="duplicate"):
        _ = data.num_edges


def test_wrapped_functions_still_pickle():
    assert pickle.loads(pickle.dumps(utils.to_undirected)) is utils.to_undirected


SCRIPTED_BEFORE_AND_AFTER = """
import torch
from torch_geometric.nn import ChebConv, GCNConv, SGConv, TopKPooling
x, edges = torch.randn(3, 4), torch.tensor([[0, 1, 2], [1, 2, 2]])
torch.jit.script(GCNConv(4, 2))
import sparsemod
for layer in SGConv(4, 2), GCNConv(4, 2), ChebConv(4, 2, 2), TopKPooling(4):
    torch.testing.assert_close(torch.jit.script(layer)(x, edges), layer(x, edges))
"""


@pytest.mark.slow
@pytest.mark.torchscript
def test_dense_layers_script_with_overloads_that_were_compiled_before_the_wraps():
    run_python("-W", "ignore", "-c", SCRIPTED_BEFORE_AND_AFTER)
