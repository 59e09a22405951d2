"""``torch.export`` of sparse models."""

import copy
import gc
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

from sparsemod import Sparse, SparseBuffer, SparseParameter, prune_, set_pattern_
from sparsemod._pattern import Pattern
from tests.helpers import Layer, each_matrix, ring, run_python, scattered

X = torch.arange(25.0, dtype=torch.float64).sin().view(5, 5)
BATCH = ({0: Dim("batch")},)

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes? .* assigned during export")


class Program(nn.Module):
    def __init__(self, function, W):
        super().__init__()
        self.function, self.W = function, W

    def forward(self, x):
        return self.function(self.W, x)


def reopened(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


def operators(program):
    return {str(node.target) for node in program.graph.nodes if "sparsemod" in str(node.target)}


@each_matrix
@pytest.mark.parametrize("strict", [False, True])
def test_program_keeps_the_operator_and_takes_any_batch(matrix, strict):
    model, reference = Layer(SparseParameter(matrix())), Layer(matrix())
    W, width = model.W, matrix().shape[1]
    program = export(model, (scattered(3, width),), dynamic_shapes=BATCH, strict=strict)
    assert model.W is W and not model._forward_hooks
    assert operators(program) == {"sparsemod.product.default"}
    module = reopened(program).module()
    for batch in (1, 5, 9):
        x = scattered(batch, width, density=2)
        assert_close(module(x), reference(x))


PROGRAMS = {
    "both sides": lambda W, x: (W @ x) @ W * W.shape[0] * W.dim() * len(W),
    "addmm": lambda W, x: torch.addmm(x, W, x) + torch.sparse.mm(W, x) + torch.mv(W, x[0]),
    "sums": lambda W, x: x * W.sum(0) + W.sum(1) + W.mean(),
    "derived": lambda W, x: (2 * W.t()).detach() @ x + (W.chunk(2)[1].relu() @ x).sum(0),
    "diagonal": lambda W, x: (W.fill_diag(1.0) if isinstance(W, Sparse) else W + torch.eye(5)) @ x,
    "dense": lambda W, x: W.to_dense() * x,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("kind", [SparseParameter, SparseBuffer, Sparse])
def test_operations(name, kind):
    program = export(Program(PROGRAMS[name], kind(ring())), (X,))
    assert_close(reopened(program).module()(2 * X), PROGRAMS[name](ring(), 2 * X))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older versions raise")
def test_sparse_tensor_that_no_module_holds():
    W = Sparse(ring())
    program = export(Program(lambda _, x: F.linear(x, W) * W.dim(), None), (X,))
    assert_close(reopened(program).module()(X), 2 * X @ ring().T)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gru = nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.GRU(9, 5, batch_first=True)
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, x):
        return self.second(self.first(self.gru(self.conv(x).flatten(2))[0]))


def test_layers_and_tied_weights_decompose_and_train():
    dense, x = Network().double(), torch.randn(7, 4, 5, 5, dtype=torch.float64)
    sparse = copy.deepcopy(dense)
    for name, weight in dense.named_parameters():
        if weight.dim() > 1:
            weight.data *= torch.rand_like(weight) < 0.4
            owner, name = name.split(".")
            setattr(getattr(sparse, owner), name, SparseParameter(weight))
    dense.second.weight, sparse.second.weight = dense.first.weight, sparse.first.weight
    program = export(sparse, (x[:3],), dynamic_shapes=BATCH)
    assert len(operators(program.run_decompositions())) == 2
    module = reopened(program).module()
    assert_close((module(x), sparse(x)), (dense(x), dense(x)))
    (module(x) + dense(x)).sum().backward()
    assert_close(module.conv.weight.grad, dense.conv.weight.grad[dense.conv.weight != 0])


def test_program_opens_in_another_process(tmp_path):
    torch.export.save(export(Layer(SparseParameter(ring())), (X,)), tmp_path / "model.pt2")
    code = f"""if True:
        import sparsemod, torch
        module = torch.export.load({str(tmp_path / "model.pt2")!r}).module()
        print(module(torch.eye(5).double()).sum().item())"""
    assert float(run_python("-c", code)) == pytest.approx(
        Layer(ring())(torch.eye(5).double()).sum().item()
    )


def test_program_and_model_keep_their_own_patterns():
    model = Layer(SparseParameter(ring()))
    program = export(model, (X,))
    module = program.module()
    set_pattern_(model.W, ring(shift=2).nonzero().T, fill=1.0)
    assert_close(module(X), Layer(ring())(X))
    program = export(model, (X,))
    for constant in program.constants.values():
        constant.fill_(99)
    assert_close(model(X), Layer((ring(shift=2) != 0).double())(X))
    with pytest.raises(ValueError, match="row pointer"):
        program.module()(X)


ENCODINGS = {
    "bitmap": lambda: scattered(130, 150, 0.5),
    "16 bits": ring,
    "32 bits": lambda: scattered(3, 70_000, 0.001),
    "indices": lambda: scattered(300, 100, 0.001),
    "indices as long as the bitmap": lambda: torch.tensor([[0, 2.0]]).double(),
    "nothing": lambda: 0 * ring(),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_bytes_of_each_encoding_are_read_and_checked(encoding, mode):
    dense = ENCODINGS[encoding]()
    W, x = Sparse(dense), torch.randn(dense.shape[1], 2, dtype=dense.dtype)
    packed, sizes = W._pattern.as_arguments()

    def product(packed, sizes=sizes):
        return torch.ops.sparsemod.product(W.values(), packed, sizes, x, -2, False)

    with mode():
        copy = packed.clone()
        assert_close((product(packed), product(copy), product(copy)), (dense @ x,) * 3)
        narrower = [sizes[0], sizes[1] - 1 if encoding == "bitmap" else 1, sizes[2]]
        damaged = [(copy[4:],), (copy, [*sizes[:2], sizes[2] + 1]), (packed, narrower)]
        for arguments in [*damaged, (copy.fill_(255),)] if W.nnz() else ():
            with pytest.raises(ValueError, match=r"damaged|out of range|row pointer"):
                product(*arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_program_of_half_the_weights_is_small(dtype):
    model = nn.Sequential(nn.Conv2d(64, 256, 3), nn.Flatten(), nn.Linear(256, 512)).to(dtype)
    dense, x = sum(each.nbytes for each in model.parameters()), torch.randn(2, 64, 3, 3).to(dtype)
    program = reopened(export(prune_(model, 0.5), (x,)))
    assert_close(program.module()(x), model(x))
    stored = [*program.state_dict.values(), *program.constants.values()]
    assert sum(each.untyped_storage().nbytes() for each in stored) < 0.6 * dense


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_indices_are_checked_once_and_after_each_write(mode, monkeypatch):
    checks, checked = [], Pattern.checked
    monkeypatch.setattr(Pattern, "checked", lambda *args: checks.append(args) or checked(*args))
    with mode():
        indices, ones = ring().nonzero().T.clone(), torch.ones(5).double()
        for shift in (1, 2):
            indices.copy_(ring(shift=shift).nonzero().T)
            for _ in range(3):
                result = torch.ops.sparsemod.product(ones, indices, [5, 5], X, -2, False)
                assert_close(result, X.roll(-shift, 0))
    assert len(checks) == 2


def test_what_a_program_cannot_hold_is_refused():
    model = Program(lambda W, x: W, SparseParameter(ring()))
    with pytest.raises(NotImplementedError, match="cannot return a sparse tensor"):
        export(model, (X,))
    assert isinstance(model.W, SparseParameter)
    with pytest.raises(NotImplementedError, match="pattern of an input"):
        export(Program(torch.matmul, X), (Sparse(ring()),))
    model.function = lambda W, x: torch.cond(x.sum() > 0, lambda x: W @ x, torch.neg, (x,))
    with pytest.raises(RuntimeError, match="sparse tensor"):
        export(model, (X,))
    graph = torch.fx.symbolic_trace(Program(torch.matmul, nn.Parameter(X)))
    graph.W = SparseParameter(ring())
    with pytest.raises(NotImplementedError, match="without its hooks"):
        export(graph, (X,))


@pytest.mark.parametrize("how", ["export", "compile"])
@pytest.mark.parametrize("table", [ring, scattered])
def test_sparse_embedding(table, how):
    if how == "compile" and torch.__version__ < "2.13":
        pytest.skip("older compilers break the graph")
    dense = nn.Embedding.from_pretrained(table(), freeze=False, padding_idx=1)
    model = nn.Sequential(copy.deepcopy(dense))
    model[0].weight, ids = SparseParameter(table()), torch.tensor([[4, 1], [0, 4], [2, 4]])
    if how == "export":
        shapes = ({0: torch.export.Dim("batch")},)
        traced = torch.export.export(model, (ids[:2],), dynamic_shapes=shapes).module()
    else:
        traced = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(traced(ids), dense(ids))
    for each in (traced, dense):
        each(ids).sin().sum().backward()
    gradient = next(traced.parameters()).grad  # An exported program holds plain values.
    assert_close(
        gradient if how == "export" else gradient.values(), dense.weight.grad[table() != 0]
    )
    with pytest.raises(IndexError, match="out of range"):
        traced(ids + 1)


def test_failed_export_leaves_the_model_whole():
    model, x = prune_(torch.nn.Linear(16, 16), 0.5), torch.randn(2, 16)
    weight, expected = model.weight, model(x)
    with pytest.raises(RuntimeError, match="cannot multiply"):
        torch.export.export(model, (x[:, :5],))
    gc.collect()
    assert model.weight is weight and torch.equal(model(x), expected)
