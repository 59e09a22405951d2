"""A matrix that was made from a SparseTensor warns once where the two differ, and nowhere else."""

import copy
import io
import warnings

import pytest
import torch

from sparsemod import PortWarning, Sparse, SparseBuffer, SparseParameter
from tests.helpers import holder, ring, scattered
from tests.integrations import convolutions

pytestmark = pytest.mark.torch_sparse

DIRECTED = scattered(7, 7, 0.45, seed=1).abs().float().fill_diagonal_(0)
# The matrix, and whether the original has values.
SOURCES = {
    "weights": (DIRECTED, True),
    "ones": (DIRECTED.sign(), True),
    "no_values": (DIRECTED, False),
    "loops": (DIRECTED + torch.diag(torch.arange(7.0) % 2), False),
    "ring": (ring().abs().float(), True),
    "bare_ring": (ring().float(), False),
    "full": (torch.arange(1.0, 17).view(4, 4), True),
    "no_entries": (torch.zeros(4, 4), False),
}
each_source = pytest.mark.parametrize("source", SOURCES)


@pytest.fixture
def ts():
    import torch_sparse

    return torch_sparse


@pytest.fixture
def pyg():
    return pytest.importorskip("torch_geometric.nn")


def original(ts, source):
    return ts.SparseTensor.from_dense(*SOURCES[source])


def port_warnings(job, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = job(*arguments)
    return result, [each for each in caught if each.category is PortWarning]


def numbers(result):
    result = result[0] if isinstance(result, tuple) else result
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PortWarning)
        return (result.to_dense() if hasattr(result, "nnz") else torch.as_tensor(result)).flatten()


def assert_warns_just_if_different(job, source):
    expected, port = numbers(job(source)), SparseBuffer(source)
    result, caught = port_warnings(job, port)
    actual = numbers(result).to(expected.dtype)
    agrees = actual.shape == expected.shape and torch.allclose(actual, expected, atol=1e-5)
    assert len(caught) == (not agrees), [str(each.message) for each in caught]
    for warning in caught:
        assert "to_torch_sparse()" in str(warning.message) and "/tests/" in warning.filename
    assert not port_warnings(job, port)[1]


def column(A):
    return torch.arange(1.0, A.size(0) + 1)[:, None]


INDEX = torch.tensor([2, 0])
JOBS = {
    "product": lambda ts, A: A @ column(A),
    "product with a mean": lambda ts, A: ts.matmul(A, column(A), "mean"),
    "to_symmetric": lambda ts, A: A.to_symmetric(),
    "to_symmetric max": lambda ts, A: A.to_symmetric("max"),
    "derived": lambda ts, A: A.t().clone().float().remove_diag()[:4, :4].to_symmetric(),
    "filled": lambda ts, A: A.fill_value(1.0).to_symmetric(),
    "scaled by ones": lambda ts, A: (A * column(A).sign()).to_symmetric(),
    "values dropped": lambda ts, A: A.set_value(None).to_symmetric(),
    "values dropped in place": lambda ts, A: A.clone().set_value_(None).to_symmetric(),
    "square": lambda ts, A: A @ A,
    "square by method": lambda ts, A: A.matmul(A.t()),
    "square by function": lambda ts, A: ts.matmul(A, A),
    "square with values": lambda ts, A: A @ A.fill_value(1.0),
    "sum of two": lambda ts, A: A + A.t(),
    "sum with a column": lambda ts, A: A + column(A),
    "sum from the left": lambda ts, A: column(A).T + A,
    "sum with zeros": lambda ts, A: A + 0 * column(A),
    "free sum": lambda ts, A: ts.add(A, column(A)),
    "set_diag": lambda ts, A: A.set_diag(),
    "fill_diag": lambda ts, A: A.fill_diag(2.0),
    "free fill_diag": lambda ts, A: ts.fill_diag(A, 2.0),
    "row sums": lambda ts, A: A.sum(dim=1),
    "mean": lambda ts, A: A.mean(),
    "row means": lambda ts, A: A.mean(1),
    "column maxima": lambda ts, A: A.max(dim=0),
    "minimum": lambda ts, A: A.min(),
    "row": lambda ts, A: A[2],
    "rows": lambda ts, A: A[INDEX],
    "submatrix": lambda ts, A: A[INDEX, INDEX],
}


@each_source
@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_operation(ts, source, job):
    assert_warns_just_if_different(lambda A: job(ts, A), original(ts, source))


@pytest.mark.parametrize("value", [None, torch.tensor([1.0, 2, 4, 8])], ids=["bare", "weights"])
@pytest.mark.parametrize(
    "job",
    [
        lambda A: A @ column(A),
        lambda A: A.sum(1),
        lambda A: A.matmul(column(A), "max"),
        lambda A: A.nnz(),
        lambda A: A.to_dense(),
        lambda A: A.coalesce().sum(1),
        lambda A: A.set_value(None) @ column(A),
    ],
)
def test_duplicates(ts, job, value):
    row, col = torch.tensor([0, 1, 1, 1]), torch.tensor([1, 0, 1, 1])
    assert_warns_just_if_different(job, ts.SparseTensor(row=row, col=col, value=value))


@pytest.mark.parametrize("source", ["weights", "no_values", "loops", "ring"])
def test_every_convolution(ts, pyg, source):
    compared = 0
    for case in convolutions.cases(pyg):
        graph = original(ts, source)
        x, layer = torch.randn(graph.size(0), convolutions.WIDTH), convolutions.build(pyg, case)
        if case in convolutions.TAKE_VECTORS + convolutions.TAKE_TYPES:
            graph = graph.set_value(convolutions.edge_values(case, graph.nnz(), True)[0], "coo")

        def job(adj_t, x=x, layer=layer):
            return convolutions.call(layer, x, adj_t, adj_t.nnz())

        try:
            job(graph)
        except Exception:  # PyG itself takes no SparseTensor here.
            continue
        assert_warns_just_if_different(job, graph)
        compared += 1
    assert compared > 55


@pytest.mark.parametrize("source", ["weights", "no_values"])
def test_label_propagation_and_a_layer_without_source(ts, pyg, source):
    namespace = {"MessagePassing": pyg.MessagePassing, "__name__": __name__}
    definition = """class Layer(MessagePassing):
        def forward(self, x, adj_t): return self.propagate(adj_t, x=x, edge_attr=None)
        def message(self, x_j, edge_attr):
            return x_j if edge_attr is None else x_j * edge_attr[:, None]
    """
    exec(definition, namespace)
    x = torch.rand(7, 3)
    for layer in (pyg.LabelPropagation(2, 0.5), namespace["Layer"]()):
        assert_warns_just_if_different(lambda A, layer=layer: layer(x, A), original(ts, source))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers break the graph")
def test_compiled_layer_warns_without_a_graph_break(ts, pyg):
    layer = torch.compile(pyg.SAGEConv(4, 2), fullgraph=True, backend="eager")
    with pytest.warns(PortWarning, match="ignores the values"):
        layer(torch.randn(7, 4), SparseBuffer(original(ts, "weights")))


def saved_and_loaded(W):
    file = io.BytesIO()
    torch.save(W, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "move",
    [Sparse, SparseParameter, copy.deepcopy, saved_and_loaded, lambda W: holder(W=W).double().W],
)
def test_origin_travels(ts, move):
    with pytest.warns(PortWarning, match="had no values"):
        move(SparseBuffer(original(ts, "no_values"))).to_symmetric()


def test_other_matrices_and_trained_ones_do_not_warn(ts):
    trained = SparseBuffer(original(ts, "no_values")).uniform_(2, 3)
    for W in (trained, Sparse(DIRECTED.sign()), Sparse(DIRECTED).set_value(None)):
        assert not port_warnings(lambda W=W: (W.to_symmetric(), W @ W, ts.fill_diag(W, 2.0)))[1]


def test_warning_that_is_an_error_is_raised_each_time(ts):
    W = SparseBuffer(original(ts, "no_values"))
    for _ in range(2):
        with warnings.catch_warnings(), pytest.raises(PortWarning):
            warnings.simplefilter("error", PortWarning)
            W.to_symmetric()


def twice(ts, values=None):
    rows, columns = torch.tensor([[0, 0, 1], [1, 1, 0]])
    return ts.SparseTensor(row=rows, col=columns, value=values, sparse_sizes=(3, 3))


COUNTING = {
    "mean": lambda ts, A: ts.mean(A, 1),
    "rowcount": lambda ts, A: A.storage.rowcount(),
    "density": lambda ts, A: A.density(),
    "coo": lambda ts, A: A.coo()[0],
    "add": lambda ts, A: ts.add(A, torch.full((3, 1), 5.0)) @ torch.ones(3, 1),
    "fill_diag": lambda ts, A: ts.fill_diag(A, 2.0) @ torch.ones(3, 1),
    "index_select_nnz": lambda ts, A: A.index_select_nnz(torch.arange(2), "coo") @ torch.ones(3, 1),
}


@pytest.mark.parametrize("name", COUNTING)
def test_what_counts_duplicates_warns(ts, name):
    result, caught = port_warnings(COUNTING[name], ts, Sparse(twice(ts)))
    assert caught and numbers(result).tolist() != numbers(COUNTING[name](ts, twice(ts))).tolist()


def test_duplicates_are_forgotten_where_the_original_merges_them(ts):
    A = twice(ts, torch.tensor([1.0, 2, 3]))
    for job in (lambda A: A.coalesce().nnz(), lambda A: (A @ A).to_dense(), lambda A: ts.sum(A, 1)):
        result, caught = port_warnings(job, Sparse(A))
        assert not caught and numbers(result).tolist() == numbers(job(A)).tolist()


@pytest.mark.parametrize(
    "make", [SparseParameter, SparseBuffer, lambda A: Sparse(A).requires_grad_()]
)
def test_coalescing_keeps_what_trains_or_is_registered(ts, make):
    W = make(twice(ts, torch.tensor([1.0, 2, 3])))
    assert W.coalesce() is W


def test_extreme_of_an_empty_row_and_a_factor_of_integers_warn(ts):
    bare, counts = twice(ts).coalesce(), twice(ts, torch.tensor([1, 2, 3])).coalesce()
    for job, A in ((lambda A: ts.max(A, 1), bare), (lambda A: A * torch.full((1, 3), 0.5), counts)):
        result, caught = port_warnings(job, Sparse(A))
        assert len(caught) == 1 and numbers(result).tolist() != numbers(job(A)).tolist()


def test_detaching_after_set_value(ts):
    for detach in (lambda A: A.detach_(), lambda A: A.requires_grad_(False)):
        A = Sparse(original(ts, "ring"))
        detach(A.set_value_(torch.ones(5, requires_grad=True) * 2, "coo"))
        assert not (A @ torch.ones(5)).requires_grad and (A @ torch.ones(5)).tolist() == [2] * 5


def test_sampled_graphs_relations_and_transforms_equal_the_original(ts, pyg):
    from torch_geometric.data import Data
    from torch_geometric.transforms import GCNNorm

    rows, columns, kinds = torch.tensor([[2, 0, 0, 1], [4, 1, 2, 3], [0, 1, 2, 1]])
    tree = ts.SparseTensor(row=rows, col=columns, sparse_sizes=(5, 5))
    typed = ts.SparseTensor(row=rows, col=columns, value=kinds, sparse_sizes=(5, 5))
    x, sage, relational = torch.randn(5, 3), pyg.GraphSAGE(3, 4, 2), pyg.RGCNConv(3, 2, 3)
    hops = {"num_sampled_nodes_per_hop": [1, 2, 2], "num_sampled_edges_per_hop": [2, 2]}
    for job, A in (
        (lambda A: sage(x, A, **hops), tree),
        (lambda A: relational(x, A, kinds), typed),
        (lambda A: GCNNorm()(Data(adj_t=A, num_nodes=5)).adj_t.to_dense(), tree),
    ):
        result, caught = port_warnings(job, Sparse(A))
        torch.testing.assert_close(result, job(A))
        assert not caught
