"""ONNX Runtime gives an exported sparse model's numbers."""

import sys

import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from sparsemod import Sparse, SparseBuffer, SparseParameter, prune_
from tests.helpers import ring, run_python, scattered
from tests.test_stored import FIXTURES

pytest.importorskip("onnxscript")
onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes? .* assigned during export")


class Program(nn.Module):
    def __init__(self, function, W):
        super().__init__()
        self.function, self.W = function, W

    def forward(self, *inputs):
        return self.function(self.W, *inputs)


def exported(model, inputs, path, **options):
    """A function that runs the file."""
    options |= {"dynamo": True, "external_data": False, "verbose": False}
    torch.onnx.export(model.eval(), inputs, path, **options)
    session = runtime.InferenceSession(path)

    def run(*inputs):
        feed = {name.name: x.numpy() for name, x in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(each) for each in session.run(None, feed)]

    return run


def products(W, x, ids):
    """`x` has the shape ``(batch, columns, 3)``."""
    y = W @ x
    dots = torch.sparse.sampled_addmm(W, y[0], x[0].T, beta=0)
    results = y, F.linear(x.mT, W), y.mT @ W, W.t() @ y[0], W @ x[0, :, 0], dots @ x[0]
    return [*results, F.embedding(ids, W), y / (W.abs().sum(1, keepdim=True) + 1)]


def dense_products(W, x, ids):
    y = W @ x
    dots = (y[0] @ x[0].T) * (W != 0)
    results = y, x.mT @ W.T, y.mT @ W, W.T @ y[0], W @ x[0, :, 0], dots @ x[0]
    return [*results, W[ids], y / (W.abs().sum(1, keepdim=True) + 1)]


slow = pytest.mark.slow
MATRICES = [
    pytest.param(ring, id="ring"),
    pytest.param(lambda: scattered(130, 150, 0.5), id="bitmap", marks=slow),
    pytest.param(lambda: scattered(40, 40_000, 0.001), id="16 bits"),
    pytest.param(lambda: scattered(5, 70_000, 0.001), id="32 bits", marks=slow),
    pytest.param(lambda: scattered(300, 100, 0.001), id="indices", marks=slow),
    pytest.param(lambda: 0 * ring(), id="nothing", marks=slow),
]


@pytest.mark.parametrize("matrix", MATRICES)
def test_products_take_any_batch(matrix, tmp_path):
    dense = matrix().float()
    x, ids = torch.randn(4, dense.shape[1], 3), torch.tensor([[4, 1, 4], [0, 2, 3]])
    model, shapes = Program(products, SparseParameter(dense)), (({0: Dim("x")}, {0: Dim("i")}),)
    run = exported(model, (x[:2], ids), tmp_path / "model.onnx", dynamic_shapes=shapes)
    for inputs in ((x, ids.repeat(2, 1)), (x[:1], ids[:1])):
        assert_close(run(*inputs), dense_products(dense, *inputs), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("matrix", [ring, pytest.param(scattered, marks=slow)])
def test_reductions(matrix, tmp_path):
    def reductions(W, x):
        return [torch.sparse.mm(W, x, reduce) for reduce in ("max", "min", "mean")]

    W = SparseBuffer(matrix().float())
    x = torch.randn(W.shape[1], 4)
    run = exported(Program(reductions, W), (x,), tmp_path / "model.onnx")
    x[0, 0], x[1, 1] = torch.nan, torch.inf
    assert_close(run(x)[:2], reductions(W, x)[:2], equal_nan=True)
    assert_close(run(x)[2][:, 2:], reductions(W, x)[2][:, 2:])


def test_exporting_a_dense_model_logs_nothing_of_ours(caplog):
    torch.onnx.export(nn.Linear(2, 2).eval(), (torch.ones(1, 2),), dynamo=True)
    assert "sparsemod._patches.onnx" in sys.modules
    assert "Unsupported feature" not in caplog.text


def test_convolutions_take_any_size_and_the_file_is_small(tmp_path):
    model = nn.Sequential(
        nn.Conv2d(4, 64, (3, 2), (2, 1), 1, groups=2),
        nn.Conv2d(64, 256, 3, padding="same", dilation=2),
        nn.ConvTranspose2d(256, 32, 3, (2, 3), 1, output_padding=1),
    )
    size, path = sum(each.nbytes for each in model.parameters()), tmp_path / "model.onnx"
    model[2].weight = SparseParameter(model[2].weight * (model[2].weight > 0))
    shapes = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC},)
    run = exported(prune_(model, 0.5), (torch.randn(2, 4, 9, 5),), path, dynamic_shapes=shapes)
    assert_close(run(x := torch.randn(3, 4, 12, 5)), [model(x)])
    assert path.stat().st_size < 0.65 * size
    options = runtime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    runtime.InferenceSession(path, options)
    steps = {node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node}
    assert not steps & {"CumSum", "ScatterElements"}  # The weights were decoded once.


def test_a_large_graph_stays_sparse_and_its_hub_accurate(tmp_path):
    nodes = 200_000  # Dense, it would take 160 GB.
    edges = torch.randint(nodes, (2, 2 * nodes))
    edges[0, :nodes] = 7
    graph = scipy.sparse.coo_array((torch.rand(2 * nodes), tuple(edges)), (nodes, nodes)).tocsr()
    model = Program(lambda W, x: [W @ x, W.sum(1)], SparseBuffer(Sparse(graph)))
    x, graph = torch.rand(nodes, 4), graph.astype(float)
    run = exported(model, (x,), tmp_path / "model.onnx")
    assert_close(run(x), [torch.tensor(each).float() for each in (graph @ x.numpy(), graph.sum(1))])
    assert (tmp_path / "model.onnx").stat().st_size < 12 * graph.nnz


def test_row_pointers_become_rows_without_a_table_of_nodes_by_edges(tmp_path):
    def segments(W, x):
        pointers, messages = W.crow_indices(), x[W.col_indices()]
        kinds = {"sum": None, "amax": None, "min": 0.5, "mean": 0}
        reduced = [
            torch.segment_reduce(messages, kind, offsets=pointers, initial=initial)
            for kind, initial in kinds.items()
        ]
        return [*reduced, x.repeat_interleave(pointers.diff(), dim=0)]

    W = SparseBuffer(scattered(40, 40, 0.05).float())
    x, path = torch.randn(40, 2, 3), tmp_path / "model.onnx"
    assert_close(exported(Program(segments, W), (x,), path)(x), segments(W, x))
    assert "Less" not in {node.op_type for node in onnx.load(path).graph.node}
    module, x = torch.export.export(Program(segments, W), (x,)).module(), x.requires_grad_()
    assert_close(*(torch.autograd.grad(y[-1].sum(), x) for y in (module(x), segments(W, x))))


@slow
@pytest.mark.parametrize("name", ["GCNConv", "GATConv", "SAGEConv"])
def test_layers_of_pyg(name, tmp_path):
    layer = getattr(pytest.importorskip("torch_geometric.nn"), name)(4, 3)
    graph = scattered(300, 300, 0.003).abs().float()
    model = Program(lambda A, x: [layer(x, A)], SparseBuffer(graph))
    model.layer, x = layer, torch.randn(300, 4)
    assert_close(exported(model, (x,), tmp_path / "model.onnx")(x), model(x))


@slow
def test_a_program_that_a_release_stored_converts_in_a_new_process():
    code = f"""if True:
        import torch, sparsemod
        program = torch.export.load({str(FIXTURES / "format2_program.pt2")!r})
        graph = torch.onnx.export(program, dynamo=True, verbose=False).model.graph
        print({{node.domain for node in graph}})"""
    assert run_python("-c", code).strip() == "{''}"
