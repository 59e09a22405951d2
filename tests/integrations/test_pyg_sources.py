"""PyG gives a graph the numbers of the SparseTensor or the EdgeIndex that it was made from."""

import copy
import inspect
import pickle

import pytest
import torch
from torch.testing import assert_close

from sparsemod import Sparse, SparseBuffer, SparseParameter
from tests.helpers import ring, run_python, scattered
from tests.integrations import convolutions

pyg = pytest.importorskip("torch_geometric.nn")
from torch_geometric import EdgeIndex, transforms, utils  # noqa: E402
from torch_geometric.data import Batch, Data, HeteroData  # noqa: E402
from torch_geometric.loader import NeighborLoader  # noqa: E402
from torch_geometric.nn.conv.gcn_conv import gcn_norm  # noqa: E402

DIRECTED = scattered(7, 7, 0.45, seed=1).abs().float().fill_diagonal_(0)
LOOPED = DIRECTED + torch.diag(torch.arange(7.0) % 2)
GRAPHS = DIRECTED, LOOPED, ring().float()
X = torch.randn(7, 4, generator=torch.Generator().manual_seed(0))
CLOSE = {"atol": 1e-4, "rtol": 1e-4, "equal_nan": True}
needs_torch_sparse = pytest.mark.torch_sparse
CASES = [
    pytest.param(case, marks=[needs_torch_sparse] * (case == "PANConv"))
    for case in convolutions.cases(pyg)
]
REFUSE = ["HypergraphConv", "MeshCNNConv"]


def sparse_tensor(indices, values=None, size=7):
    import torch_sparse

    return torch_sparse.SparseTensor.from_edge_index(indices, values, (size, size))


def from_edges(indices, size=7, role=SparseBuffer):
    return role(EdgeIndex(indices, sparse_size=(size, size)))


def outcome(case, size, graph, count, leaf=None, **per_edge):
    """The features, and the gradients for x and for `leaf`."""
    x = X[:size].clone().requires_grad_()
    y = convolutions.call(convolutions.build(pyg, case), x, graph, count, **per_edge)
    if not y.requires_grad:
        return y
    leaves = [x] if leaf is None or not leaf.requires_grad else [x, leaf]
    gradients = torch.autograd.grad(y.sin().sum(), leaves, materialize_grads=True)
    return y, [each.values() if isinstance(each, Sparse) else each for each in gradients]


def assert_like_source(case, ours, theirs):
    """Only the two layers whose edges mean more than a matrix can say may refuse by themselves."""
    if case in REFUSE:
        with pytest.raises(NotImplementedError, match=f"`{case}` takes no sparse tensor"):
            ours()
        return 1
    try:
        expected = theirs()
    except Exception:  # PyG itself does not take this.
        return 0
    assert_close(ours(), expected, **CLOSE)
    return 1


def each_setting(case):
    for matrix in GRAPHS:
        indices = matrix.nonzero().T
        count = indices.shape[1]
        values, argument = convolutions.edge_values(case, count, True)
        for each in (None, values.requires_grad_(values.is_floating_point())):
            yield len(matrix), indices, count, each, argument


@needs_torch_sparse
@pytest.mark.parametrize("case", CASES)
def test_convolution_equals_that_on_the_sparse_tensor(case):
    compared = 0
    for size, indices, count, values, _ in each_setting(case):
        source = sparse_tensor(indices, values, size)
        graph = SparseBuffer(source) if values is None else SparseParameter(source)
        # torch_sparse's product of two sparse matrices has no gradient.
        leaves = (None, None) if case == "PANConv" else (graph, values)
        compared += assert_like_source(
            case,
            lambda: outcome(case, size, graph, count, leaves[0]),  # noqa: B023
            lambda: outcome(case, size, source, count, leaves[1]),  # noqa: B023
        )
    takes_none = ("ChebConv", "DirGNNConv", "RGATConv", "GATConv/edges", "GATv2Conv/edges")
    assert compared >= 3 or case in takes_none


@pytest.mark.parametrize("case", CASES)
def test_convolution_equals_that_on_the_edge_index(case):
    compared = 0
    for size, indices, count, values, argument in each_setting(case):
        graph, more = from_edges(indices, size), {}
        if values is not None:
            graph, more = SparseParameter(graph.with_values(values.detach())), {argument: values}
        if case == "FAConv" and values is not None:  # It takes weights only with `normalize=False`.
            with pytest.raises(NotImplementedError, match="`FAConv` does not take"):
                outcome(case, size, graph, count)
            continue
        if case in ("HeteroConv", "AntiSymmetricConv", "GPSConv", "DirGNNConv"):
            graph, values = from_edges(indices, size), None  # They pass on no `edge_weight`.
        compared += assert_like_source(
            case,
            lambda: outcome(case, size, graph, count, graph),  # noqa: B023
            lambda: outcome(case, size, indices.flip(0), count, values, **more),  # noqa: B023
        )
    assert compared >= 3


@pytest.mark.parametrize("form", ["EdgeIndex", pytest.param("ts", marks=needs_torch_sparse)])
def test_convolutions_on_duplicates_are_right_or_refuse(form):
    indices = LOOPED.nonzero().T
    indices = torch.cat([indices, indices[:, ::3]], dim=1)
    count, served = indices.shape[1], set()
    source = indices.flip(0) if form == "EdgeIndex" else sparse_tensor(indices)
    graph = from_edges(indices) if form == "EdgeIndex" else SparseBuffer(source)
    for case in {*convolutions.cases(pyg)} - {"PANConv"}:
        try:
            expected = outcome(case, 7, source, count)
        except Exception:
            continue
        try:
            actual = outcome(case, 7, graph, count)
        except NotImplementedError as error:
            assert "duplicate" in str(error) or case in [*REFUSE, "HEATConv", "FastRGCNConv"]
            continue
        assert_close(actual, expected, **CLOSE, msg=lambda text, case=case: f"{case}: {text}")
        served.add(case)
    assert served >= {"GCNConv", "SAGEConv", "SAGEConv/max", "GINConv", "APPNP"}


@pytest.mark.parametrize("form", ["matrix", "EdgeIndex", "keywords"])
def test_data_beside_a_graph_is_used_or_refused(form):
    indices = DIRECTED.nonzero().T
    count, used = indices.shape[1], set()
    graph = {
        "matrix": lambda: Sparse(DIRECTED.sign()),
        "EdgeIndex": lambda: from_edges(indices),
        "keywords": lambda: Sparse.from_dense(DIRECTED, has_value=False),
    }[form]()
    for case in {*convolutions.cases(pyg)} - {"PANConv", "FAConv", "HEATConv"}:
        parameters = inspect.signature(convolutions.build(pyg, case).forward).parameters
        for argument, data in (
            ("edge_weight", torch.rand(count) + 0.5),
            ("edge_attr", torch.rand(count, convolutions.WIDTH)),
            ("edge_type", torch.arange(count) % 2),
        ):
            if argument not in parameters:
                continue
            try:
                first, second = (
                    outcome(case, 7, graph, count, **{argument: each})[0]
                    for each in (data, data.roll(1, 0))
                )
            except (NotImplementedError, ValueError, RuntimeError, AttributeError):
                continue
            assert not torch.equal(first, second), (case, argument)
            expected = outcome(case, 7, indices.flip(0), count, **{argument: data})[0]
            assert_close(first, expected, **CLOSE, msg=f"{case} with {argument}")
            used.add(case)
    assert used >= {"GINEConv", "NNConv", "ChebConv", "FastRGCNConv"}


def test_model_refuses_weights_that_its_layers_do_not_take():
    with pytest.raises(NotImplementedError, match="`GraphSAGE` would ignore `edge_weight`"):
        pyg.GraphSAGE(4, 4, 2)(X[:5], Sparse(ring().float()), edge_weight=torch.rand(5))


def test_sampled_edge_data_goes_beside_its_batch():
    indices, conv = DIRECTED.nonzero().T, pyg.GINEConv(torch.nn.Linear(4, 2))
    data = Data(x=X, adj_t=from_edges(indices), edge_attr=torch.rand(indices.shape[1], 4))
    batch = next(iter(NeighborLoader(data, [-1], batch_size=3)))
    expected = conv(X, indices.flip(0), data.edge_attr)[:3]
    assert_close(conv(batch.x, batch.adj_t, batch.edge_attr)[:3], expected)


def test_data_in_the_order_of_an_unsorted_edge_index_is_refused():
    indices = ring().nonzero().T
    for graph in (from_edges(indices.flip(1), 5), from_edges(indices, 5).t()):
        for call in (
            lambda A: pyg.GCNConv(4, 2)(X[:5], A, torch.rand(5)),
            lambda A: gcn_norm(A, torch.rand(5)),
            lambda A: pyg.GraphConv(4, 2).propagate(A, x=(X[:5], None), edge_weight=torch.rand(5)),
        ):
            with pytest.raises(NotImplementedError, match="not in the order of the EdgeIndex"):
                call(graph)


class Own(pyg.MessagePassing):
    """A user's layer, which holds its graph and chooses a branch as PyG's do."""

    def __init__(self, graph):
        super().__init__("mean")
        self.graph = graph

    def forward(self, x):
        return self.propagate(self.graph, x=x)

    def message_and_aggregate(self, adj_t, x):
        from torch_geometric.typing import SparseTensor

        assert isinstance(adj_t, SparseTensor)
        return utils.spmm(adj_t.set_value(None), x, "mean")


@pytest.mark.parametrize("form", ["EdgeIndex", "keywords"])
def test_however_a_layer_is_called(form):
    indices = LOOPED.nonzero().T
    edges, weights = indices.flip(0), LOOPED[tuple(indices)]
    graph = from_edges(indices) if form == "EdgeIndex" else SparseBuffer.from_edge_index(indices)
    weighted = SparseBuffer(graph.with_values(weights))
    gcn, sage = pyg.GCNConv(4, 4, cached=True), pyg.SAGEConv(4, 4)
    expected = copy.deepcopy(gcn)(X, edges)
    assert_close(gcn.forward(X, edge_index=graph), expected)
    for each in (gcn, copy.deepcopy(gcn), pickle.loads(pickle.dumps(gcn))):
        assert_close(each(X, graph), expected)
    assert_close(sage.forward(X, weighted), sage(X, edges))
    assert_close(sage.propagate(weighted, x=(X, X)), sage.propagate(edges, x=(X, X)))
    assert_close(Own(weighted)(X), Own(edges)(X))
    model = pyg.Sequential("x, edge_index", [(sage, "x, edge_index -> x"), torch.nn.ReLU()])
    assert_close(model(X, weighted), model(X, edges))
    kind = "a", "to", "a"
    hetero = pyg.to_hetero(pyg.GraphSAGE(4, 4, 2), (["a"], [kind]))
    assert_close(hetero({"a": X}, {kind: weighted}), hetero({"a": X}, {kind: edges}))


def test_edge_index_that_does_not_know_its_last_nodes():
    edges, conv = torch.tensor([[0, 1, 1], [1, 1, 2]]), pyg.GCNConv(4, 2)
    assert_close(conv(X, Sparse(EdgeIndex(edges.flip(0)))), conv(X, edges))


def test_functions_give_what_they_give_for_the_edge_index():
    indices, labels = LOOPED.nonzero().T, torch.arange(7) % 3
    for function in (
        gcn_norm,
        utils.add_self_loops,
        utils.add_remaining_self_loops,
        utils.remove_self_loops,
        utils.assortativity,
        lambda A: utils.homophily(A, labels, method="node"),
        lambda A: pyg.GATConv(4, 2).eval()(X * 0, A, return_attention_weights=True)[1],
    ):
        assert_close(function(from_edges(indices)), function(indices.flip(0)))
    with pytest.raises(NotImplementedError, match=r"W.indices\(\)"):
        from_edges(indices)[0]


def typed(adj_t):
    return HeteroData(a={"x": X}, b={"x": X}, a__to__b={"adj_t": adj_t})


LABELS, HOPS = torch.arange(7) % 3, ([1, 3, 3], [2, 2])
PROGRAMS = {
    "gcn_norm": lambda A: gcn_norm(A, improved=True),
    "attention": lambda A: pyg.GATConv(4, 2, 2)(X, A, return_attention_weights=True)[1],
    "homophily": lambda A: utils.homophily(A, LABELS, method="node"),
    "assortativity": utils.assortativity,
    "to_edge_index": utils.to_edge_index,
    "spmm": lambda A: utils.spmm(A, X.double(), "mean"),
    "label propagation": lambda A: pyg.LabelPropagation(2, 0.5)(LABELS, A),
    "LightGCN": lambda A: pyg.LightGCN(7, 4, 2)(A),
    "LINKX": lambda A: pyg.LINKX(7, 4, 4, 2, 1)(X, A),
    "dropout": lambda A: pyg.APPNP(2, 0.1, dropout=0.5)(X, A),
    "has_self_loops": lambda A: Data(x=X, adj_t=A).has_self_loops(),
    "has_isolated_nodes": lambda A: Data(x=X, adj_t=A).has_isolated_nodes(),
    "to_homogeneous": lambda A: typed(A).to_homogeneous().edge_index,
    "GCNNorm": lambda A: transforms.GCNNorm()(Data(x=X, adj_t=A)).adj_t,
    "FeaturePropagation": lambda A: transforms.FeaturePropagation(X > 1)(Data(x=X, adj_t=A)).x,
    "batch": lambda A: Batch.from_data_list([Data(x=X, adj_t=A)] * 2).adj_t,
    "out of a batch": lambda A: Batch.from_data_list([Data(x=X, adj_t=A)] * 2)[1].adj_t,
    "trim": lambda A: utils.trim_to_layer(1, *HOPS, X, A[:, :4].sparse_resize((7, 7)))[1],
}


@needs_torch_sparse
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
@pytest.mark.parametrize("has_value", [False, True])
def test_program_gives_what_it_gives_for_the_sparse_tensor(program, has_value):
    indices, outcomes = LOOPED.nonzero().T, []
    source = sparse_tensor(indices, LOOPED[tuple(indices)] if has_value else None)
    for graph in (SparseBuffer(source), source):
        torch.manual_seed(0)
        result = program(graph)
        if hasattr(result, "nnz"):
            assert isinstance(result, Sparse) == isinstance(graph, Sparse)
            result = result.to_dense(), result.has_value()
        outcomes.append(result)
    assert_close(*outcomes)


WITHOUT_TORCH_SPARSE = """
import sys
sys.modules.update(torch_sparse=None, torch_scatter=None, pyg_lib=None)
import torch
from torch_geometric import nn
early = nn.SAGEConv(4, 4)
from sparsemod import SparseParameter
from tests.integrations import convolutions, test_pyg_sources as here
indices = here.LOOPED.nonzero().T
for case, (values, expected) in torch.load(sys.argv[1]).items():
    graph = SparseParameter.from_edge_index(indices, values, (7, 7))
    actual = here.outcome(case, 7, graph, len(values), graph)
    torch.testing.assert_close(actual, expected, **here.CLOSE, msg=case)
graph = SparseParameter.from_dense(here.LOOPED)
torch.testing.assert_close(early.forward(here.X, graph), early(here.X, indices.flip(0)))
"""


@needs_torch_sparse
@pytest.mark.slow
def test_same_numbers_without_torch_sparse(tmp_path):
    indices, expected = LOOPED.nonzero().T, {}
    for case in {*convolutions.cases(pyg)} - {"PANConv", *REFUSE}:
        values = convolutions.edge_values(case, indices.shape[1], True)[0]
        values.requires_grad_(values.is_floating_point())
        try:
            found = outcome(case, 7, sparse_tensor(indices, values), len(values), values)
        except Exception:
            continue
        expected[case] = values, found
    assert len(expected) > 55
    torch.save(expected, tmp_path / "expected.pt")
    run_python("-c", WITHOUT_TORCH_SPARSE, tmp_path / "expected.pt")


FORMS = {
    "matrix": lambda matrix: SparseParameter(matrix),
    "EdgeIndex": lambda matrix: from_edges(matrix.nonzero().T, len(matrix), SparseParameter),
    "keywords": SparseParameter.from_dense,
    "no values": lambda matrix: SparseBuffer.from_dense(matrix, has_value=False),
}


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers break the graph")
@pytest.mark.parametrize(
    ("kind", "form", "backend"),
    [
        ("GCNConv", "keywords", "aot_eager"),
        *(
            pytest.param(kind, form, backend, marks=pytest.mark.slow)
            for kind in ("GCNConv", "GATConv")
            for form, backend in (*((form, "eager") for form in FORMS), ("no values", "inductor"))
        ),
    ],
)
def test_default_layer_compiles_whole_and_follows_the_pattern(kind, form, backend):
    torch.compiler.reset()
    layer = getattr(pyg, kind)(4, 2)
    compiled = torch.compile(lambda x, A: layer(x, A), backend=backend, fullgraph=True)
    for matrix in (LOOPED, LOOPED.roll(1, 0)):
        graph = FORMS[form](matrix)
        leaves = [layer.lin.weight, *[graph] * graph.requires_grad]
        outcomes = []
        for call in (compiled, layer):
            y = call(X, graph)
            gradients = torch.autograd.grad(y.sin().sum(), leaves, materialize_grads=True)
            outcomes.append((y, [each.to_dense() for each in gradients]))
        assert_close(*outcomes)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers break the graph")
@pytest.mark.parametrize("kind", ["GCNConv", "GATConv"])
@pytest.mark.parametrize("form", ["EdgeIndex", "keywords", "batch"])
def test_one_compiled_layer_serves_graphs_of_any_size(kind, form):
    torch.compiler.reset()
    layer = getattr(pyg, kind)(4, 2)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    for size in range(10, 21):
        indices, x = scattered(size, size, 0.3, seed=size).nonzero().T, torch.randn(size, 4)
        if form == "EdgeIndex":
            graph = from_edges(indices, size, Sparse)
        else:
            graph = Sparse.from_edge_index(indices, sparse_sizes=(size, size)).t()
        if form == "batch":
            graph = Batch.from_data_list([Data(x=x, adj_t=graph)]).adj_t
        assert_close(compiled(x, graph), layer(x, graph))


class Weighted(pyg.MessagePassing):
    """Its data for each edge has a name of its own, and its fused step does without."""

    def forward(self, x, edge_index, norm):
        return self.propagate(edge_index, x=x, norm=norm)

    def message(self, x_j, norm):
        return norm[:, None] * x_j

    def message_and_aggregate(self, adj_t, x):
        return utils.spmm(adj_t, x)


@pytest.mark.parametrize("matrix", [DIRECTED, ring()], ids=["directed", "ring"])
def test_edge_data_under_any_name_meets_its_own_edges_or_is_refused(matrix):
    indices, size = matrix.nonzero().T, len(matrix)
    x, norm = X[:size], torch.rand(indices.shape[1])

    def loaded(key, A):
        return next(iter(NeighborLoader(Data(x=x, edge_attr=norm, **{key: A}), [-1])))

    def joined(key, A):
        data = HeteroData(a={"x": x}, a__to__a={key: A, "edge_attr": norm}).to_homogeneous()
        return data.edge_index, data.edge_attr

    layers = (lambda A: Weighted()(x, A, norm), lambda A: Weighted().propagate(A, x=x, norm=norm))
    graph, unsorted = from_edges(indices, size), from_edges(indices.flip(1), size)
    for call in layers:
        assert_close(call(graph), call(indices.flip(0)))
    assert_close(joined("adj_t", graph), joined("edge_index", indices.flip(0)))
    assert_close(loaded("adj_t", graph).edge_attr, norm[indices[0] == 0])
    for call in (*layers, lambda A: joined("adj_t", A), lambda A: loaded("adj_t", A)):
        with pytest.raises(NotImplementedError, match="not in the order of the EdgeIndex"):
            call(unsorted)


class Doubling(pyg.SAGEConv):
    def message(self, x_j):
        return 2 * x_j


@pytest.mark.parametrize("role", [SparseBuffer, SparseParameter])
def test_edge_index_is_not_fused_where_that_would_differ(role):
    indices, hooked = DIRECTED.nonzero().T, pyg.GINConv(torch.nn.Identity())
    hooked.register_message_forward_hook(lambda layer, inputs, output: 5 * output)
    along_first = pyg.GINConv(torch.nn.Identity(), node_dim=0)
    for call in (
        lambda A: hooked(X, A),
        lambda A: along_first(torch.arange(49.0).view(7, 7, 1), A),
        lambda A: Doubling(4, 4).propagate(A, x=(X, X)),
    ):
        assert_close(call(from_edges(indices, role=role)), call(indices.flip(0)))


def test_data_neither_drops_weights_nor_leaves_a_graph_uncut():
    graph = from_edges(DIRECTED.nonzero().T)
    with pytest.raises(NotImplementedError, match="would ignore `edge_weight`"):
        transforms.GCNNorm()(Data(x=X, adj_t=graph, edge_weight=torch.rand(graph.nnz())))
    data, some = Data(x=X, adj_t=graph), torch.tensor([1, 0])
    for cut in (data.subgraph, data.edge_subgraph, lambda at: typed(graph).subgraph({"a": at})):
        with pytest.raises(NotImplementedError, match="Cut the data first"):
            cut(some)


class OnlyFused(pyg.MessagePassing):
    def forward(self, x, adj_t):
        return self.propagate(adj_t, x=x)

    def message_and_aggregate(self, adj_t, x):
        return 2 * utils.spmm(adj_t, x)


class Attends(pyg.MessagePassing):
    def forward(self, x, adj_t, x0):
        return x0 + self.propagate(adj_t, x=x, alpha=self.edge_updater(adj_t, x=x))

    def edge_update(self, x_i, x_j):
        return (x_i * x_j).sum(1, keepdim=True)

    def message(self, x_j, alpha):
        return alpha * x_j


class Masks(Weighted):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x, norm=self.norm)


@pytest.mark.parametrize("matrix", [DIRECTED, ring().float()], ids=["directed", "ring"])
def test_layers_of_a_user_on_an_unsorted_edge_index(matrix):
    indices, x = matrix.nonzero().T.flip(1), X[: len(matrix)]
    bare, fused, masks = from_edges(indices, len(x)), OnlyFused(node_dim=0), Masks()
    fused.register_propagate_forward_hook(lambda *arguments: None)
    for graph in (bare, bare.with_values(matrix[matrix != 0])):
        assert_close(fused(x, graph), 2 * graph.to_dense() @ x)
        assert_close(Attends()(x, graph, x), Attends()(x, indices.flip(0), x))
    masks.norm = torch.nn.Parameter(torch.rand(bare.nnz()))
    with pytest.raises(NotImplementedError, match="not in the order of the EdgeIndex"):
        masks(x, bare)
