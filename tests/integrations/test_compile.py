import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from sparsemod import SparseBuffer, SparseParameter, set_pattern_
from tests.helpers import Layer, assert_like_dense, masked, ring, scattered, train

FULLGRAPH = torch.__version__ >= "2.13"
X = torch.arange(25.0, dtype=torch.float64).sin().view(5, 5)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def normalized(W, x):
    scale = (W.abs().sum(dim=1) + 1).rsqrt()
    return (scale[:, None] * W * scale[None, :]) @ x


IN_ONE_GRAPH = {
    "matmul": lambda W, x: (W @ x).tanh() @ W,
    "linear": lambda W, x: F.linear(x, W, x[0]),
    "transposed": lambda W, x: W.t() @ x + x @ (2 * W.T),
    "addmm": lambda W, x: torch.addmm(x, W, x) + torch.sparse.mm(W, x) + torch.mv(W, x[0]),
    "normalized": normalized,
    "shape": lambda W, x: W.relu() @ x * W.shape[0] * W.size(1) * W.dim() * len(W),
}
WITH_GRAPH_BREAKS = {
    "index": lambda W, x: W[1:3] @ x + W[0] * W[2, 3],
    "union": lambda W, x: (W + W.t()) @ (W @ W) @ x,
    "builtins": lambda W, x: abs(-W) @ x * W.norm(),
    "sparse result": lambda W, x: W * x,
}


@pytest.mark.parametrize("name", IN_ONE_GRAPH | WITH_GRAPH_BREAKS)
def test_compiled_function_is_like_dense(name):
    function = (IN_ONE_GRAPH | WITH_GRAPH_BREAKS)[name]
    fullgraph = FULLGRAPH and name in IN_ONE_GRAPH
    compiled = torch.compile(function, backend="aot_eager", fullgraph=fullgraph)
    for matrix in (ring(), ring(shift=2), scattered(5, 5)):
        assert_like_dense(compiled, matrix, X, reference=function)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_training_compiles_once_and_follows_the_pattern(backend):
    model, counter = Layer(SparseParameter(ring())), CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter, fullgraph=FULLGRAPH)
    for matrix in (ring(), ring(shift=2)):
        set_pattern_(model.W, matrix.nonzero().T, fill=0.5)
        reference = Layer(masked(model.W.detach().to_dense()))
        reference.bias.data.copy_(model.bias)
        for each in (compiled, reference):
            train(each, torch.optim.Adam(each.parameters(), 0.1), 3)
        assert_close(model.W.to_dense(), reference.W)
    assert counter.frame_count == 1 or not FULLGRAPH


def test_buffer_with_dynamic_batches():
    model, reference = Layer(SparseBuffer(ring())), Layer(ring())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=FULLGRAPH, dynamic=True)
    for matrix in (ring(), scattered(5, 5)):
        model.W.data, reference.W = SparseBuffer(matrix), matrix
        for batch in (5, 3):
            assert_close(compiled(X[:batch]), reference(X[:batch]))


class Block(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.conv, self.linear = nn.Conv1d(5, 5, 3, padding=1).double(), nn.Linear(5, 5).double()
        self.conv.weight = masked(scattered(5, 15, 0.1 * seed, seed).view(5, 5, 3))
        self.linear.weight = masked(ring() if seed == 2 else scattered(5, 5, 0.15 * seed, seed))

    def forward(self, x):
        return self.linear(self.conv(x)).tanh() @ self.linear.weight.t()


@pytest.mark.skipif(not FULLGRAPH, reason="older compilers break their graph at sparse tensors")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_blocks_with_other_nnz_share_one_graph(backend):
    dense, sparse = (nn.Sequential(*map(Block, range(2, 7))) for _ in range(2))
    sparse.load_state_dict(dense.state_dict())
    counter = CompileCounterWithBackend(backend)
    for block in sparse:
        block.conv.weight = SparseParameter(block.conv.weight)
        block.linear.weight = SparseParameter(block.linear.weight)
        block.compile(backend=counter, fullgraph=True)
    assert len({block.linear.weight.nnz() for block in sparse}) > 3
    actual, expected = (model(X.clone().requires_grad_()) for model in (sparse, dense))
    assert_close(actual, expected)
    (actual + expected).sum().backward()
    for ours, theirs in zip(sparse.parameters(), dense.parameters(), strict=True):
        assert_close(ours.grad.to_dense(), theirs.grad * (theirs != 0))
    assert counter.frame_count == 1


@pytest.mark.skipif(not FULLGRAPH, reason="older compilers break their graph at sparse tensors")
def test_one_graph_serves_every_encoding():
    counter, x = CompileCounterWithBackend("aot_eager"), scattered(140, 3, density=2)
    compiled = torch.compile(normalized, backend=counter, fullgraph=True)
    for density in (0.6, 0.05, 0.001):
        matrix = scattered(140, 140, density)
        assert_close(compiled(SparseParameter(matrix), x), normalized(matrix, x))
    assert counter.frame_count == 1


def test_compiled_code_reads_the_present_nnz():
    def program(W):
        return W.with_values(W.values() / W.nnz()) @ X * W.nnz() + W.values().mean()

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(program, backend=counter, fullgraph=FULLGRAPH)
    for matrix in (ring(), scattered(5, 5), scattered(5, 5, 2)):
        assert_close(compiled(SparseParameter(matrix)), matrix @ X + matrix[matrix != 0].mean())
    assert counter.frame_count == 1 or not FULLGRAPH
    for matrix in (F.pad(X[1:2, 1:2], (0, 4, 0, 4)), 0 * X):
        W = SparseParameter(matrix)
        assert_close(compiled(W), program(W), equal_nan=True)


def test_compiled_optimizer_step():
    models = Layer(SparseParameter(ring())), Layer(masked(ring()))
    ours, theirs = (torch.optim.Adam(model.parameters(), 0.1) for model in models)
    steps = torch.compile(ours.step, backend="aot_eager"), theirs.step
    for _ in range(3):
        for model, step in zip(models, steps, strict=True):
            model.zero_grad()
            model(X).square().sum().backward()
            step()
    assert_close(models[0].W.to_dense(), models[1].W)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient + 0 * ctx.saved_tensors[0]


def assign_data(model, x):
    x.data = x.data * 1
    return x + model.weight.data


DENSE_PROGRAMS = {
    "data": assign_data,
    "function": lambda model, x: Doubled.apply(model(x)),
    "grad": lambda model, x: torch.func.grad(lambda x: x.sin().sum())(x),
    "vmap": lambda model, x: torch.vmap(lambda row: model(row))(x),
    "functional_call": lambda model, x: torch.func.functional_call(model, {"weight": x}, (x,)),
    "checkpoint": lambda m, x: torch.utils.checkpoint.checkpoint(m, x, use_reentrant=False),
}


@pytest.mark.parametrize("program", DENSE_PROGRAMS.values(), ids=DENSE_PROGRAMS)
def test_dense_program_still_compiles_whole(program):
    model = nn.Linear(5, 5).double()
    compiled = torch.compile(program, backend="eager", fullgraph=True)
    assert_close(compiled(model, X.clone()), program(model, X.clone()))
