"""A graph remembers the form that it was made from, and gives the numbers of that form."""

import copy
import io
import operator

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from sparsemod import Sparse, SparseBuffer, SparseParameter
from sparsemod.serialization import rebuild
from tests.helpers import assert_holds, holder, ring, scattered, with_gaps

DIRECTED = scattered(7, 7, 0.45, seed=1).abs().float().fill_diagonal_(0)
# The matrix, and whether the source has values.
SOURCES = {
    "weights": (DIRECTED, True),
    "ones": (DIRECTED.sign(), True),
    "no_values": (DIRECTED, False),
    "loops": (DIRECTED + torch.diag(torch.arange(7.0) % 2), False),
    "ring": (ring().float(), True),
    "bare_ring": (ring().float(), False),
    "gaps": (with_gaps()[:, :5].float(), True),
    "integers": ((DIRECTED * 9).int(), True),
}


@pytest.fixture
def ts():
    import torch_sparse

    return torch_sparse


def bare(role=SparseBuffer):
    return role.from_dense(ring(), has_value=False)


def column(A):
    return torch.arange(1.5, A.size(0) + 1)[:, None]


def comparable(result):
    return (result.coo(), result.sizes()) if hasattr(result, "nnz") else result


INDEX = torch.tensor([2, 0, 2])
JOBS = {
    "product": lambda ts, A: A @ column(A).double(),
    "product with a mean": lambda ts, A: ts.matmul(A, column(A), "mean"),
    "to_symmetric": lambda ts, A: A.to_symmetric(),
    "derived": lambda ts, A: A.t().clone().cpu().remove_diag()[:4, :4].to_symmetric(),
    "filled": lambda ts, A: A.fill_value(1.0).to_symmetric(),
    "scaled by ones": lambda ts, A: (A * column(A).sign()).to_symmetric(),
    "scaled in place": lambda ts, A: A.t().mul_(column(A).sign()).to_symmetric(),
    "scaled from the left": lambda ts, A: column(A).T * A,
    "values dropped": lambda ts, A: A.set_value(None).to_symmetric(),
    "values dropped in place": lambda ts, A: A.clone().set_value_(None).to_symmetric(),
    "square": lambda ts, A: A.float() @ A.float(),
    "square by function": lambda ts, A: ts.matmul(A.float(), A.float().t()),
    "square with values": lambda ts, A: A.float() @ A.fill_value(1.0),
    "sum of two": lambda ts, A: A + A.t(),
    "sum of two sizes": lambda ts, A: ts.add(A[:1], A[:, :1]),
    "sum with one that has none": lambda ts, A: A + A.t().set_value(None),
    "sum with a column": lambda ts, A: A + column(A),
    "sum from the left": lambda ts, A: column(A).T + A,
    "shared positions": lambda ts, A: A.fill_value(2.0)[:1] * A.fill_value(3.0)[:, :1],
    "free product of two": lambda ts, A: ts.mul(A.fill_value(2.0), A.t().fill_value(3.0)),
    "fill_diag": lambda ts, A: A.fill_diag(2.0),
    "free fill_diag": lambda ts, A: ts.fill_diag(A, 2.0),
    "cat": lambda ts, A: ts.cat([A, A.t()], (0, 1)).to_symmetric(),
    "row means": lambda ts, A: A.mean(1),
    "column means": lambda ts, A: A.mean(dim=0),
    "column maxima": lambda ts, A: A.max(dim=0),
    "minimum": lambda ts, A: A.min(),
    "keywords": lambda ts, A: A.index_select(dim=1, idx=INDEX).select(0, idx=1),
    "row": lambda ts, A: A[2],
    "column": lambda ts, A: A[..., -1],
    "element": lambda ts, A: A[1, 2],
    "submatrix": lambda ts, A: A[INDEX, INDEX],
    "submatrix by lists": lambda ts, A: A[INDEX.numpy(), INDEX.tolist()],
    "submatrix by masks": lambda ts, A: A[(column(A)[:, 0] > 2).tolist(), column(A)[:, 0] < 4],
    "equal": lambda ts, A: (A.clone() == A, A.clone() != A, A.t() == A, A.set_value(None) == A),
}


@pytest.mark.torch_sparse
@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_call_gives_the_result_of_the_sparse_tensor(ts, job):
    for name, arguments in SOURCES.items():
        source = ts.SparseTensor.from_dense(*arguments)
        expected = comparable(job(ts, source))
        for graph in (SparseBuffer(source), SparseParameter(source, requires_grad=False)):
            assert_close(comparable(job(ts, graph)), expected, msg=lambda text, n=name: n + text)


@pytest.mark.torch_sparse
@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_parameter_that_trains_has_ones(ts, job):
    if job in (JOBS["values dropped in place"], JOBS["scaled in place"]):
        return
    source = ts.SparseTensor.from_dense(*SOURCES["loops"])
    graph, expected = SparseParameter(source), comparable(job(ts, source.fill_value(1.0)))
    assert_close(comparable(job(ts, graph)), expected)
    with torch.no_grad():
        assert_close(comparable(job(ts, graph)), expected)


@pytest.mark.torch_sparse
@pytest.mark.parametrize("name", ["sum", "mean", "min", "max"])
@pytest.mark.parametrize("dim", [None, 0, 1, 2])
def test_reduction_of_vectors_and_its_gradient(ts, name, dim):
    dense = torch.stack([with_gaps(), with_gaps().sign()], 2)  # The second has ties.
    source = ts.SparseTensor.from_dense(dense).t().requires_grad_()
    graph, outcomes = SparseParameter(Sparse.from_dense(dense).t()), []
    for A in (graph, source):
        values = A.coo()[2]
        (result := getattr(A, name)(dim)).sin().sum().backward()
        outcomes.append((result, values.grad))
    assert_close(*outcomes)


CUTS = {
    "narrow": lambda A: A.narrow(2, 1, 2),
    "index_select": lambda A: A.index_select(-1, INDEX),
    "masked_select": lambda A: A.masked_select(2, INDEX > 0),
    "slices": lambda A: A[1:3, 2, :2],
    "last": lambda A: A[..., 1],
    "scaled": lambda A: A * column(A)[..., None].expand(-1, 1, 3),
}


@pytest.mark.torch_sparse
@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_vectors_stay_vectors(ts, cut):
    source = ts.SparseTensor.from_dense(torch.stack([ring(), ring(shift=2), -ring()], 2))
    assert_close(comparable(cut(Sparse(source))), comparable(cut(source)))


@pytest.mark.torch_sparse
@pytest.mark.parametrize("apply", [operator.matmul, operator.add, operator.mul])
def test_beside_a_sparse_tensor(ts, apply):
    source = ts.SparseTensor.from_dense(DIRECTED)
    for left, right in ((Sparse(source), source.t()), (source, Sparse(source.t()))):
        assert_close(apply(left, right).coo(), apply(source, source.t()).coo())
    assert Sparse(source) == source
    name = apply.__name__
    assert_close(getattr(Sparse(source), name)(source).coo(), getattr(source, name)(source).coo())


def test_gradient_shows_on_the_values_from_coo():
    graph = Sparse.from_dense(ring()).requires_grad_()
    values = graph.coo()[2]
    (values * 3).sum().backward()
    assert values.grad.tolist() == graph.grad.values().tolist() == [3] * 5
    values.grad = None
    (graph @ ring()).sum().backward()
    assert_close(values.grad, ring().sum(1).roll(-1))
    assert type(values * 2) is torch.Tensor


@pytest.mark.parametrize(
    "call",
    [torch.mean, lambda W: torch.max(W, 1), lambda W: W.mean(1, keepdim=True)],
    ids=["function", "function with dim", "keepdim"],
)
def test_call_that_torch_sparse_lacks_names_both_meanings(call):
    graph = Sparse.from_dense(ring())
    with pytest.raises(NotImplementedError, match=r"W.m\w+\(dim\).*Sparse\(W.to_sparse_coo\(\)\)"):
        call(graph)
    assert_close(call(Sparse(graph.to_sparse_coo())), call(ring()))


TWICE = {"row": torch.tensor([1, 0, 1, 1, 2]), "col": torch.tensor([1, 1, 0, 1, 2])}
COUNTING = {
    "product": lambda ts, A: A @ column(A),
    "sum": lambda ts, A: (A.sum(1), ts.sum(A, 0), A.sum()),
    "normalized": lambda ts, A: (A.t().fill_diag(2.0) * column(A)) @ column(A),
    "coalesce": lambda ts, A: A.coalesce(),
    "is_coalesced": lambda ts, A: A.is_coalesced(),
    "to_symmetric": lambda ts, A: A.to_symmetric(),
    "square": lambda ts, A: A @ A,
    "sum of two": lambda ts, A: A + A.t(),
    # Those above have to work.
    "coalesce by maximum": lambda ts, A: A.coalesce("max"),
    "symmetric by mean": lambda ts, A: A.to_symmetric("mean"),
    "product with a mean": lambda ts, A: A.matmul(column(A), "mean"),
    "product with a maximum": lambda ts, A: ts.matmul(A, column(A), "max"),
    "nnz": lambda ts, A: A.nnz(),
    "density": lambda ts, A: A.density(),
    "bandwidth": lambda ts, A: A.avg_bandwidth(),
    "to_dense": lambda ts, A: A.to_dense(),
    "get_diag": lambda ts, A: A.get_diag(),
    "mean": lambda ts, A: ts.mean(A, 1),
    "max": lambda ts, A: A.max(),
    "rowcount": lambda ts, A: A.storage.rowcount(),
    "coo": lambda ts, A: A.coo(),
    "without values": lambda ts, A: A.set_value(None) @ column(A),
    "fill_value": lambda ts, A: A.fill_value(2.0) @ column(A),
    "add": lambda ts, A: (A + column(A)) @ column(A),
    "free add": lambda ts, A: ts.add(A, column(A)) @ column(A),
    "index_select_nnz": lambda ts, A: A.index_select_nnz(torch.arange(3), "coo") @ column(A),
}


@pytest.mark.torch_sparse
@pytest.mark.parametrize("value", [None, torch.arange(1.0, 6)], ids=["bare", "weights"])
@pytest.mark.parametrize("name", COUNTING)
def test_call_on_duplicates_is_right_or_raises(ts, name, value):
    source = ts.SparseTensor(**TWICE, value=value)
    for graph in (SparseBuffer(source), Sparse(**TWICE, value=value)):
        try:
            actual = comparable(COUNTING[name](ts, graph))
        except NotImplementedError as error:
            assert "W.coalesce()" in str(error) and [*COUNTING].index(name) > 7
        else:
            assert_close(actual, comparable(COUNTING[name](ts, source)))


def saved_and_loaded(W):
    torch.save(W, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


MOVES = {
    "alias": Sparse,
    "frozen": lambda W: SparseParameter(W).requires_grad_(False),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "saved": saved_and_loaded,
    "cast": lambda W: holder(W=W).double().W,
    "data": lambda W: W.data,
    "cat": lambda W: torch.cat([W[:2], W[2:]]),
    "chunk": lambda W: W.chunk(1)[0],
    "keep": lambda W: W.keep(W.values() > 0),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_record_travels(move):
    moved = move(bare())
    assert not moved.has_value() and moved.fill_diag(2.0).sum() == 10


def test_pickle_of_an_earlier_release_keeps_its_record():
    state = {"_origin": {"has_value": False, "has_duplicates": False, "warned": []}}
    for values, has_value in ((torch.ones(5), False), (torch.full((5,), 0.5), True)):
        graph = rebuild(values, Sparse(ring()).indices(), (5, 5), None, False, state)
        assert graph.has_value() == has_value and graph.mean() == values[0]


@pytest.mark.parametrize(
    "write",
    [lambda W: W.mul_(2), lambda W: W.data.mul_(2), lambda W: W.values().data.mul_(2)],
    ids=["in place", "data", "values"],
)
def test_any_write_gives_values(write):
    graph = bare()
    assert graph.storage.value() is None
    write(graph)
    assert graph.has_value() and graph.to_symmetric().sum() == 20


def test_values_that_look_like_counts_of_duplicates_are_values():
    graph = SparseBuffer(**TWICE)
    assert not graph.has_value() and graph.mul_(2).has_value()


def test_gradients_and_optimizer_state_are_matrices():
    graph, matrix = SparseParameter.from_dense(ring()), SparseParameter(ring())
    for W in (graph, matrix):
        optimizer = torch.optim.Adafactor([W])
        for each in (
            optimizer,
            momentum := torch.optim.SGD([W], 0.1, momentum=0.9, weight_decay=1),
        ):
            (W @ ring()).square().sum().backward()
            each.step()
        for tensor in (W.grad, momentum.state[W]["momentum_buffer"], torch.zeros_like(W).add_(W)):
            assert_close(tensor.mean(1), tensor.to_dense().mean(1))
    assert_close(graph.values(), matrix.values())


class Degrees(torch.nn.Module):
    def __init__(self, graph):
        super().__init__()
        self.adj = graph

    def forward(self):
        return self.adj.fill_diag(3.0) @ torch.ones(5, 1)


@pytest.mark.parametrize("scale", [1.0, 2.0])
@pytest.mark.parametrize("shift", [1, 2])
@pytest.mark.parametrize("way", ["load", "assign", "meta", "functional_call", "whole"])
def test_replaced_tensor_keeps_its_record(way, shift, scale):
    model, arriving = Degrees(bare()), SparseBuffer(ring(shift=shift).abs().sign().float() * scale)
    state = Degrees(arriving).state_dict()
    if way == "meta":
        model.to("meta").to_empty(device="cpu")
    if way in ("load", "assign", "meta"):
        model.load_state_dict(state, assign=way == "assign")
        degrees = model()
    else:
        degrees = functional_call(model, {"adj": arriving} if way == "whole" else state)
    assert degrees.flatten().tolist() == [2 if scale == 1 else 5] * 5


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers break the graph")
def test_compiled_code_notices_that_values_have_come():
    model = Degrees(bare())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert compiled().flatten().tolist() == [2] * 5
    model.adj.values().mul_(2)
    with pytest.raises(RuntimeError, match=r"Call `has_value\(\)`"):
        compiled()
    assert model.adj.has_value() and compiled().flatten().tolist() == [5] * 5


@pytest.mark.parametrize("scale", [1, 2])
def test_exported_program_gives_the_numbers_of_the_source(scale):
    model = Degrees(bare())
    model.adj.values().mul_(scale)
    assert_close(torch.export.export(model, ()).module()(), model())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputation_gets_the_graph_through_hooks_that_save_its_values(use_reentrant):
    graph, x = Sparse.from_dense(ring()), torch.ones(5, dtype=torch.float64, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: each.values() if isinstance(each, Sparse) else each, lambda each: each
    ):
        y = checkpoint(lambda W, x: W.mean(1) * x, graph, x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert_close(x.grad, graph.values())


@pytest.mark.parametrize("role", [Sparse, SparseParameter, SparseBuffer])
def test_constructors_need_no_torch_sparse(role):
    (row, col), matrix = ring().nonzero().T.flip(1), ring()
    value, pointers = matrix[row, col], torch.arange(6)
    for graph in (
        role(row=row, col=col, value=value),
        role(rowptr=pointers, col=col.flip(0), value=value.flip(0), sparse_sizes=(None, 5)),
        role.from_edge_index(torch.stack([row, col]).int(), value, (5, 5), is_sorted=True),
        role.from_dense(matrix),
        role.from_scipy(scipy.sparse.csc_array(matrix.numpy())),
        role.from_scipy(scipy.sparse.lil_matrix(matrix.numpy())),
    ):
        assert_holds(graph, matrix)
        assert isinstance(graph, role) and graph.requires_grad == (role is SparseParameter)
        assert_close(graph.mean(), value.mean())
    assert_holds(role.eye(2, 3), torch.eye(2, 3))


def test_keyword_constructor_follows_values_that_train():
    weights, (row, col) = torch.nn.Parameter(torch.ones(5)), ring().nonzero().T
    graph, buffer = (role(row=row, col=col, value=weights) for role in (Sparse, SparseBuffer))
    for _ in range(2):
        weights.grad = None
        (graph @ torch.ones(5)).square().sum().backward()
        torch.optim.SGD([weights], 0.25).step()
    assert graph.values().tolist() == weights.tolist() == [0.25] * 5
    assert buffer.values().tolist() == [1] * 5


def test_scipy_sums_the_duplicates_of_a_list():
    twice = scipy.sparse.coo_array((np.ones(2), ([0, 0], [1, 1])), shape=(2, 2))
    assert Sparse.from_scipy(twice).coo()[2].tolist() == [2]
    assert Sparse.from_scipy(twice, has_value=False).sum() == 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Sparse(row=INDEX), "`col` with `row` or `rowptr`"),
        (lambda: Sparse(ring(), row=INDEX, col=INDEX), "either `data` or the keywords"),
        (lambda: Sparse(rows=INDEX, col=INDEX), "either `data` or the keywords"),
        (lambda: Sparse(row=INDEX.float(), col=INDEX), "`row` must be a vector of integers"),
        (lambda: Sparse(row=INDEX, col=INDEX[:2]), "one index per entry"),
        (lambda: Sparse(row=INDEX - 1, col=INDEX, trust_data=True), "Index -1"),
        (lambda: Sparse(row=INDEX, col=INDEX, sparse_sizes=(2, 3)), "Index 2"),
        (lambda: Sparse(row=INDEX, col=INDEX, sparse_sizes=(3,)), "must be a pair"),
        (lambda: Sparse(row=INDEX, col=INDEX, value=torch.ones(2)), "need values of shape"),
        (lambda: Sparse(row=INDEX, col=INDEX, value=[1, 2, 3]), "dense tensor or None"),
        (lambda: Sparse(rowptr=torch.tensor([0, 9, 3]), col=INDEX), "falls from 9"),
        (lambda: Sparse.from_edge_index(INDEX), r"shape \(2, E\)"),
        (lambda: Sparse.from_dense(ring().to_sparse()), "takes a dense tensor"),
        (lambda: Sparse.from_scipy(ring()), "takes a SciPy sparse matrix"),
        (lambda: Sparse.eye(-1), "cannot be negative"),
    ],
)
def test_bad_argument_of_a_constructor_is_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.parametrize(
    "cut",
    [
        lambda A: A.remove_diag(),
        lambda A: A[1:, 1:],
        lambda A: A.keep(A.values() < 2),
        lambda A: A.saint_subgraph(torch.tensor([1, 2]))[0],
    ],
)
def test_ones_that_are_cut_from_loaded_values_are_values(cut):
    weights = torch.tensor([[5.0, 0, 0], [0, 0, 1], [0, 1, 0]])
    module = torch.nn.Module()
    module.A = SparseBuffer.from_dense(weights, has_value=False)
    assert not cut(module.A).has_value()
    saved = torch.nn.Module()
    saved.A = SparseBuffer.from_dense(weights)
    module.load_state_dict(saved.state_dict())
    part = cut(module.A)
    assert_close(part.to_symmetric().to_dense(), part.to_dense() + part.to_dense().T)
    module.A.data.fill_(1)
    assert not cut(module.A).has_value()


@pytest.mark.parametrize("is_inference", [False, True])
def test_ones_that_are_cut_after_a_write_without_a_version_are_values(is_inference):
    with torch.inference_mode(is_inference):
        graph = bare()
        values = graph.values() if is_inference else graph.data.values()
        assert not graph[1:].has_value()
        values[0] = 5
        assert graph[1:].has_value() and graph.sample_adj(INDEX[:1], -1)[0].has_value()


@pytest.mark.parametrize(
    "call",
    [
        lambda A: A.coo(),
        lambda A: A.csr(),
        lambda A: A.csc(),
        lambda A: A.storage.rowcount(),
        lambda A: A.mul_nnz(torch.ones(2)),
        lambda A: A.add_nnz(torch.zeros(2)),
        lambda A: A.index_select_nnz(torch.arange(2)),
    ],
)
def test_duplicates_of_an_edge_index_are_not_dropped(call):
    edges = pytest.importorskip("torch_geometric").EdgeIndex(torch.tensor([[0, 0, 1], [1, 1, 0]]))
    with pytest.raises(NotImplementedError, match="duplicate"):
        call(Sparse(edges))
    call(Sparse(edges).coalesce())


def test_from_edge_index_takes_no_matrix_for_a_list():
    with pytest.raises(TypeError, match=r"indices\(\)"):
        Sparse.from_edge_index(Sparse(torch.tensor([[0, 1, 2], [1, 2, 0]])))


@pytest.mark.torch_sparse
def test_autograd_takes_the_values_from_coo_as_those_of_the_source(ts):
    source, outcomes = ts.SparseTensor.from_dense(ring()).requires_grad_(), []
    for A in (SparseParameter(source), source):
        values, seen, seeds = A.coo()[2], [], torch.eye(5).double()
        loss = (A @ ring()).sin().sum() + values.square().sum()
        found = torch.autograd.grad(loss, A.coo()[2], retain_graph=True)
        batched = torch.autograd.grad(values.square(), values, seeds, is_grads_batched=True)
        values.register_hook(lambda gradient, seen=seen: seen.append(gradient) or 2 * gradient)
        loss.backward(inputs=[values])
        gradient, values.data = values.grad, 3 * values.data
        outcomes.append((found, batched, seen, gradient, A @ ring()))
    assert_close(*outcomes)


def test_write_to_a_coalesced_graph_spares_the_original():
    graph = SparseBuffer.from_dense(ring())
    graph.coalesce().fill_value_(1.0), graph.coalesce().set_value_(None)
    assert_holds(graph, ring())


@pytest.mark.parametrize(
    "call", [lambda A: A.bool(), lambda A: A.fill_value(0.5).long(), lambda A: A + (A - A)]
)
def test_counts_of_duplicates_are_not_rounded_or_averaged_away(call):
    with pytest.raises(NotImplementedError, match="duplicate"):
        call(SparseBuffer(**TWICE))
    assert SparseBuffer(**TWICE).long().sum() == 5


@pytest.mark.parametrize("assign", [False, True])
def test_whole_numbers_that_are_loaded_over_counts_are_values(assign):
    model = holder(A=SparseBuffer(**TWICE))
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=assign)
    assert not model.A.has_value()
    other = holder(A=SparseBuffer(model.A.coalesce().fill_value(7.0)))
    model.load_state_dict(other.state_dict(), assign=assign)
    assert model.A.has_value()
