"""Every method of a real SparseTensor: ours gives the same, or names the way out."""

import inspect
import itertools

import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

from sparsemod import Sparse, SparseBuffer, SparseParameter
from tests.helpers import assert_holds, ring, scattered, with_gaps

pytestmark = [pytest.mark.torch_sparse, pytest.mark.filterwarnings("ignore:`layout` argument")]

MATRICES = {
    "ring": ring,
    "scattered": lambda: scattered(6, 6),
    "symmetric": lambda: ring() + ring().T,
    "gaps": with_gaps,
    "no_entries": lambda: torch.zeros(4, 4).double(),
}
LAYOUTS = "coo", "csr", "csc"
EDGES = torch.tensor([[2, 0, 2], [3, 1, 0]])


@pytest.fixture
def ts():
    import torch_sparse

    return torch_sparse


def counting(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).double().sin().view(shape)


def per_entry(A):
    return [(counting(A.nnz()), layout) for layout in LAYOUTS]


def lines(A):
    return [(counting(A.size(0), 1),), (counting(1, A.size(1)),)]


WITHOUT_ARGUMENTS = """
    avg_bandwidth avg_col_length avg_row_length bandwidth bfloat16 bool byte char clear_cache_ clone
    coalesce coo copy cpu csc csr density detach detach_ dim double fill_cache_ float get_diag half
    has_value int is_coalesced is_floating_point is_pinned is_quadratic is_shared is_symmetric long
    nnz remove_diag requires_grad_ set_diag share_memory_ short sizes sparse_sizes sparsity t
    to_dense to_symmetric to_torch_sparse_coo_tensor to_torch_sparse_csc_tensor
    to_torch_sparse_csr_tensor
""".split()
# For each method, the arguments of some calls.
CALLS = dict.fromkeys(WITHOUT_ARGUMENTS, lambda A: [()]) | {
    **dict.fromkeys(["add_nnz", "add_nnz_", "mul_nnz", "mul_nnz_"], per_entry),
    **dict.fromkeys(
        ["set_value", "set_value_"], lambda A: [*per_entry(A), (counting(A.nnz(), 2),)]
    ),
    **dict.fromkeys(["mul", "mul_"], lines),
    **dict.fromkeys(["fill_value", "fill_value_"], lambda A: [(2.0,), (3, torch.int32)]),
    **dict.fromkeys(["size", "sparse_size", "sum"], lambda A: [(0,), (1,)]),
    **dict.fromkeys(["device_as", "type_as"], lambda A: [(torch.ones(1),)]),
    **dict.fromkeys(["to", "type"], lambda A: [(torch.float32,)]),
    **dict.fromkeys(["matmul", "spmm"], lambda A: [(counting(A.size(1), 2), "max")]),
    **dict.fromkeys(["max", "mean", "min"], lambda A: [(0,), (1,), (-1,), *[()] * (A.nnz() > 0)]),
    "add_": lines,
    "add": lambda A: [(A,), *lines(A)],
    "select": lambda A: [(0, 1), (1, -1)],
    "spspmm": lambda A: [(A.t(),)],
    "bandwidth_proportion": lambda A: [(1,)],
    "fill_diag": lambda A: [(2.0, 1)],
    "from_storage": lambda A: [(A.t().storage,)],
    "index_select": lambda A: [(dim, torch.tensor([2, 0, 2])) for dim in (0, 1)],
    "index_select_nnz": lambda A: [(torch.arange(A.nnz())[::2], layout) for layout in LAYOUTS],
    "masked_select": lambda A: [(dim, counting(A.size(dim)) > 0) for dim in (0, 1, -1)],
    "masked_select_nnz": lambda A: [(values > 0, layout) for values, layout in per_entry(A)],
    "narrow": lambda A: [(0, 1, 2), (1, 2, 2)],
    "permute": lambda A: [(torch.arange(A.size(0)).roll(2),)] * A.is_quadratic(),
    "sparse_reshape": lambda A: [(-1, A.size(0)), (1, -1)],
    "sparse_resize": lambda A: [((9, 8),)],
    "to_device": lambda A: [(torch.device("cpu"),)],
    "to_scipy": lambda A: [(), *((layout,) for layout in LAYOUTS)],
    "eye": lambda A: [(3,), (2, 4, False), (4, 2, True, torch.int32, None, True)],
    "from_dense": lambda A: [(ring(),), (ring(), False), (torch.stack([ring(), ring().T], 2),)],
    "from_edge_index": lambda A: [
        (EDGES,),
        (EDGES, counting(3, 2), (None, 6)),
        (EDGES[:, :0], None, (2, None)),
    ],
    "from_scipy": lambda A: [
        (A.to_scipy(layout), has_value) for layout in LAYOUTS for has_value in (True, False)
    ],
    "from_torch_sparse_coo_tensor": lambda A: [
        (ring().to_sparse(), each) for each in (True, False)
    ],
    "from_torch_sparse_csr_tensor": lambda A: [(ring().to_sparse_csr(),)],
}
LEFT_TO_TORCH_SPARSE = ["partition", "reverse_cuthill_mckee"]
SAMPLERS = ["random_walk", "saint_subgraph", "sample", "sample_adj"]  # They have their own tests.
PROPERTIES = ["device", "dtype", "is_cuda", "requires_grad"]
AS_FOR_DENSE = ["numel"]
NEED_A_GPU = ["cuda", "pin_memory"]
ON_PLAIN_INDICES = "coalesce eye from_scipy spmm spspmm to_scipy".split()


def test_every_method_is_accounted_for(ts):
    names = {name for name in dir(ts.SparseTensor) if not name.startswith("_")}
    assert names == {
        *CALLS,
        *LEFT_TO_TORCH_SPARSE,
        *SAMPLERS,
        *PROPERTIES,
        *AS_FOR_DENSE,
        *NEED_A_GPU,
    }


def comparable(result):
    if scipy.sparse.issparse(result):
        return result.toarray(), LAYOUTS.index(result.format), scipy.sparse.isspmatrix(result)
    if hasattr(result, "nnz"):
        return result.coo(), result.sizes(), result.has_value()
    return result


@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize("name", CALLS)
def test_method_gives_the_same(ts, name, matrix):
    dense = MATRICES[matrix]()
    calls = range(len(CALLS[name](Sparse(dense))))
    # By the method, and by the function of that name.
    ways = [lambda A, *rest: getattr(type(A) if name == "from_scipy" else A, name)(*rest)]
    if inspect.isfunction(getattr(ts, name, None)) and name not in ON_PLAIN_INDICES:
        ways.append(getattr(ts, name))
    for call, has_value, way in itertools.product(calls, (True, False), ways):
        theirs = ts.SparseTensor.from_dense(dense, has_value)
        ours = SparseBuffer(theirs)
        actual = way(ours, *CALLS[name](ours)[call])
        if matrix == "no_entries" and "bandwidth" in name:  # torch_sparse has no answer.
            assert actual == 0
            continue
        expected = way(theirs, *CALLS[name](theirs)[call])
        if name == "index_select_nnz":  # There, the entries stay in the order of the index.
            actual, expected = actual.to_dense(), expected.to_dense()
        assert_close(comparable(actual), comparable(expected))
        assert_close(comparable(ours), comparable(theirs))
        assert actual is ours or not name.endswith("_")


DIFFERENTIABLE = """
    add_nnz copy index_select_nnz masked_select masked_select_nnz mul_nnz permute sparse_reshape
    sparse_resize to_torch_sparse_csr_tensor
""".split()


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_method_gives_the_same_gradient(ts, name):
    theirs = ts.SparseTensor.from_dense(scattered(6, 6)).requires_grad_()
    ours, gradients = SparseParameter(theirs), []
    for A, leaf in ((ours, ours), (theirs, theirs.storage.value())):
        results = [getattr(A, name)(*arguments).to_dense() for arguments in CALLS[name](A)]
        gradients.append(torch.autograd.grad(sum(each.sin().sum() for each in results), leaf))
    assert_close(gradients[0][0].values(), gradients[1][0])


def test_values_that_are_set_in_place_train_step_after_step(ts):
    theirs = ts.SparseTensor.from_dense(ring())
    outcomes = []
    for A in (SparseBuffer(theirs), theirs):
        weights, old, twin = counting(5).requires_grad_(), A.storage.value(), A.copy()
        for _ in range(2):
            (A.set_value_(weights.exp(), layout="coo") @ ring()).square().sum().backward()
        transpose = twin.t().set_value_(old, "coo")
        outcomes.append((weights.grad, old, twin.to_dense(), transpose.coo()))
    assert_close(*outcomes)


def test_parameter_takes_new_values_but_no_history():
    W, values = SparseParameter(ring()), counting(5)
    with pytest.raises(NotImplementedError, match=r"W.set_value\(value\)"):
        W.set_value_(counting(5).requires_grad_())
    with pytest.raises(NotImplementedError, match=r"W.set_value\(value\)"):
        W.set_diag().fill_value_(1.0)
    assert_holds(W, ring())
    (W.set_value_(values) @ ring()).sum().backward()
    torch.optim.SGD([W], 1).step()
    assert_close((W.values(), values), (counting(5) - ring().sum(1).roll(-1), counting(5)))


def test_pytorchs_own_permute_stays():
    assert_holds(Sparse(ring()).permute(1, 0), ring().T)
    assert_holds(Sparse(ring()).permute(dims=(1, 0)), ring().T)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda W: W.masked_select_nnz(torch.ones(W.nnz())), "one bool for each stored entry"),
        (lambda W: W.masked_select(1, torch.ones(5).bool()), "7 in all"),
        (lambda W: W.index_select_nnz(torch.tensor([99])), "Index 99"),
        (lambda W: W.index_select_nnz(torch.tensor([0.5])), "vector of integers"),
        (lambda W: W.permute(torch.arange(5)), "square matrix"),
        (lambda W: W.sparse_resize((2, 2)), "out of range"),
        (lambda W: W.sparse_reshape(4, -1), "invalid"),
        (lambda W: W.set_value_(torch.ones(2)), "one value per entry"),
        (lambda W: W.to_scipy(layout="lil"), "`layout` must be"),
    ],
)
def test_bad_argument_is_named(call, message):
    W = Sparse(scattered())
    with pytest.raises((ValueError, RuntimeError), match=message):
        call(W)
    assert_holds(W, scattered())
