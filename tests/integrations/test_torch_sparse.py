"""The same code runs on a real SparseTensor and on a SparseParameter made from it."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from sparsemod import Sparse, SparseParameter
from tests.helpers import assert_holds, ring, scattered, with_gaps

pytestmark = pytest.mark.torch_sparse
each_matrix = pytest.mark.parametrize("matrix", [ring, scattered, with_gaps])


@pytest.fixture
def ts():
    import torch_sparse

    return torch_sparse


def counting(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).double().sin().view(shape)


def gcn_idiom(ts, A):
    A = A[: min(A.sparse_sizes()), : min(A.sparse_sizes())].set_diag()
    scale = (A.sum(dim=1).abs() + 1).pow(-0.5)
    return (scale.view(-1, 1) * A * scale.view(1, -1)) @ counting(A.size(1), 3)


def free_function_idiom(ts, A):
    A = ts.fill_diag(A, 3.0)
    A = ts.mul(ts.mul(A, ts.sum(A, dim=1).view(-1, 1)), ts.sum(A, dim=0).view(1, -1))
    return ts.matmul(A, counting(A.size(1), 3))


CODE = {
    "formats": lambda ts, A: (A.coo(), A.csr(), A.csc()),
    "storage": lambda ts, A: [
        getattr(A.storage, name)()
        for name in "row col value rowptr rowcount colptr colcount csr2csc".split()
    ],
    "sizes": lambda ts, A: (A.sparse_sizes(), A.sparse_size(1), A.sizes(), A.nnz(), A.has_value()),
    "set_value": lambda ts, A: [A.set_value(counting(A.nnz()), to) for to in ("coo", "csc")],
    "fill_value": lambda ts, A: A.fill_value(2.0),
    "set_diag": lambda ts, A: (A.set_diag(), A.set_diag(counting(min(A.sizes())))),
    "fill_diag": lambda ts, A: [A.fill_diag(2.0, k) for k in (0, 1, -2)],
    "remove_diag": lambda ts, A: [A.remove_diag(k) for k in (0, 1)],
    "get_diag": lambda ts, A: A.fill_diag(2.0).get_diag() + A.get_diag(),
    "to_symmetric": lambda ts, A: [A.to_symmetric(how) for how in ("sum", "mean", "max")],
    "coo_tensor": lambda ts, A: A.to_torch_sparse_coo_tensor().to_dense(),
    "sum": lambda ts, A: (ts.sum(A), ts.sum(A, 0), ts.sum(A, dim=1)),
    "mul": lambda ts, A: [ts.mul(A, counting(*s)) for s in ((A.size(0), 1), (1, A.size(1)))],
    "sparse product": lambda ts, A: A.matmul(A.t()).to_dense().detach(),
    "free sparse product": lambda ts, A: ts.matmul(A, A.t()).to_dense().detach(),
    "cat": lambda ts, A: [ts.cat([A, A], dim) for dim in (0, 1, (0, 1))],
    "gcn idiom": gcn_idiom,
    "free function idiom": free_function_idiom,
}


def per_entry(gradient):
    return gradient.values() if isinstance(gradient, Sparse) else gradient


def compare(ts, code, dense):
    theirs = ts.SparseTensor.from_dense(dense).requires_grad_()
    ours, outcomes = SparseParameter(theirs), []
    for A, leaf in ((ours, ours), (theirs, theirs.storage.value())):
        results = tree_leaves(
            [
                result.coo() if isinstance(result, (Sparse, ts.SparseTensor)) else result
                for result in tree_leaves(code(ts, A))
            ]
        )
        trained = [result.sin().sum() for result in results if getattr(result, "requires_grad", 0)]
        outcomes.append((results, trained and per_entry(*torch.autograd.grad(sum(trained), leaf))))
    assert_close(*outcomes)


@each_matrix
@pytest.mark.parametrize("code", CODE.values(), ids=CODE)
def test_code_ports_unchanged(ts, matrix, code):
    compare(ts, code, matrix())


@each_matrix
@pytest.mark.parametrize("reduce", ["sum", "add", "mean", "min", "max"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_matmul(ts, matrix, reduce, batch):
    def code(ts, A):
        x = counting(*batch, A.size(1), 3).requires_grad_()
        free = ts.matmul(A, x, reduce)
        return free, A.matmul(x, reduce), torch.autograd.grad(free.sum(), x, retain_graph=True)

    compare(ts, code, matrix())


def test_source_with_duplicates_and_without_values(ts):
    row, col = torch.tensor([1, 0, 1]), torch.tensor([0, 1, 0])
    for is_sorted in (False, True):
        source = ts.SparseTensor(row=row, col=col, is_sorted=is_sorted)
        assert (SparseParameter(source) @ torch.eye(2)).tolist() == [[0, 1], [2, 0]]


def test_bad_source_is_named(ts):
    index, options = torch.tensor([0, 1]), {"sparse_sizes": (2, 2), "trust_data": True}
    with pytest.raises(ValueError, match="Index -1"):
        Sparse(ts.SparseTensor(row=index, col=index - 1, **options))
    with pytest.raises(ValueError, match="falls from 99"):
        Sparse(
            ts.SparseTensor(rowptr=torch.tensor([0, 99, 2]), col=index, is_sorted=True, **options)
        )


def test_way_back_is_differentiable(ts):
    W = SparseParameter(ring())
    converted = W.to_torch_sparse()
    assert isinstance(converted, ts.SparseTensor) and not isinstance(W, ts.SparseTensor)
    assert_holds(Sparse(converted), ring())
    (converted @ ring()).sum().backward()
    assert_close(W.grad.values(), ring().sum(1).roll(-1))


def test_sparse_tensor_on_the_left_compares_with_a_graph(ts):
    source = ts.SparseTensor.from_dense(ring())
    assert source == Sparse(source) and source != Sparse(source).t()
    assert source == source.clone() and source != source.t()
    with pytest.raises(NotImplementedError, match="to_torch_sparse"):
        source == Sparse(ring())  # noqa: B015


@pytest.mark.torchscript
def test_scripted_function_gets_the_source_where_it_asks_for_a_sparse_tensor(ts):
    def product(A: ts.SparseTensor, B: ts.SparseTensor, x: torch.Tensor):
        return ts.matmul(ts.add(A, B), x, "sum")

    W, x = SparseParameter.from_dense(ring()), counting(5, 3)
    scripted = torch.jit.script(product)
    y = scripted(W, B=Sparse.from_dense(ring().T), x=x)
    assert_close(y, (ring() + ring().T) @ x)
    y.sum().backward()
    assert_close(W.grad.to_dense(), (ring() != 0) * x.sum(1))
    for arguments in ((W, W, W), (Sparse(ring()), W, x)):
        with pytest.raises(NotImplementedError, match="TorchScript"):
            scripted(*arguments)
