import gc
import weakref

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from sparsemod import Sparse, SparseBuffer, SparseParameter
from tests.helpers import (
    DATA,
    STAND_INS,
    coo,
    each_matrix,
    matrix_market_file,
    ring,
    run_python,
    scattered,
)

SOURCES = {
    "dense": lambda dense: dense,
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda dense: dense.to_sparse_bsr((1, dense.shape[1])),
    "bsc": lambda dense: dense.to_sparse_bsc((dense.shape[0], 1)),
    "ours": Sparse,
    **{
        f"scipy_{kind}": lambda dense, kind=kind: getattr(scipy.sparse, kind)(dense.numpy())
        for kind in "coo_matrix csr_array csc_array bsr_array lil_array dok_array dia_array".split()
    },
}


@each_matrix
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_every_source_gives_the_same_matrix(matrix, source):
    W = SparseParameter(source(matrix()))
    assert_close(W.to_dense(), matrix())
    assert (W.shape, W.dim(), W.layout) == (matrix().shape, 2, torch.sparse_csr)
    assert (W.numel(), W.nnz()) == (matrix().numel(), len(W.values()))
    assert W.indices().T.tolist() == sorted(W.indices().T.tolist())


@given(st.data(), st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_entries_are_sorted_and_duplicates_summed(data, shape):
    sparse_dim = data.draw(st.integers(1, len(shape)))
    position = st.tuples(*[st.integers(0, size - 1) for size in shape[:sparse_dim]])
    positions = data.draw(st.lists(position, max_size=20))
    indices = torch.tensor(positions, dtype=torch.int64).reshape(-1, sparse_dim).T
    values = torch.randn(len(positions), *shape[sparse_dim:], dtype=torch.float64)
    W = Sparse(coo(indices, values, shape))
    assert W.indices().T.tolist() == sorted(map(list, set(positions)))
    assert_close(W.to_dense(), values.new_zeros(shape).index_put(tuple(indices), values, True))
    assert W.layout == (torch.sparse_csr if len(shape) == sparse_dim == 2 else torch.sparse_coo)


def test_explicit_zeros_stay():
    assert Sparse(coo([[0, 0, 1], [1, 1, 0]], [1.0, -1.0, 0.0], (2, 2))).nnz() == 2


def test_coalesced_flag_is_not_trusted():
    lying = coo([[1, 0, 1], [0, 0, 0]], [1.0, 2.0, 3.0], (2, 2))._coalesced_(True)
    assert Sparse(lying).to_dense().tolist() == [[2, 0], [4, 0]]


def test_batched_csr_is_held_as_three_dimensions():
    dense = torch.stack([ring(), ring(shift=2)])
    assert_close(Sparse(dense.to_sparse_csr()).to_dense(), dense)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0)])
def test_matrix_without_rows_or_columns(shape):
    W, x = SparseParameter(torch.zeros(shape)), torch.ones(shape[1], 2, requires_grad=True)
    (W @ x).sum().backward()
    assert_close(W @ x, torch.zeros(shape[0], 2))
    assert (W.grad.shape, W.density(), x.grad.count_nonzero()) == (shape, 0, 0)


@pytest.mark.parametrize("shape", [(10**9, 10**9), (2**40, 2**22), (10**6,) * 3])
def test_huge_shape_costs_nothing(shape):
    last = torch.tensor([[size - 1, 0] for size in shape])
    module = nn.ParameterDict({"W": SparseParameter(coo(last, [1.0, 2.0], shape))}).double()
    module.load_state_dict(module.state_dict())
    assert module.W.values().tolist() == [2, 1]
    assert module.W.index_of(last).tolist() == [1, 0]


def csr(pointers, columns, count=None):
    values = torch.ones(len(columns) if count is None else count)
    arrays = torch.tensor(pointers), torch.tensor(columns), values
    return torch.sparse_csr_tensor(*arrays, (3, 3), check_invariants=False)


def scipy_with_bad_pointer():
    matrix = scipy.sparse.csr_array(np.eye(3))
    matrix.indptr[1] = 10**9
    return matrix


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: coo([[0], [4]], [1.0], (3, 3)), "Index 4 is out of range"),
        (lambda: coo([[-1], [0]], [1.0], (3, 3)), "Index -1 is out of range"),
        (lambda: coo([[2**32], [0]], [1.0], (3, 3)), "Index 4294967296 is out of range"),
        (lambda: csr([0, 1, 2, 3], [0, 1, 7]), "Index 7"),
        (lambda: csr([0, 900, 2, 3], [0, 1, 2]), "falls from 900 to 2"),
        (lambda: csr([0, 1, 2, 9], [0, 1, 2]), "from 0 to 9"),
        (lambda: csr([1, 1, 2, 3], [0, 1, 2]), "from 1 to 3"),
        (scipy_with_bad_pointer, "falls from 1000000000"),
        (lambda: torch.tensor(1.0), r"shape \(\)"),
    ],
)
def test_bad_indices_are_named(source, message):
    with pytest.raises(ValueError, match=message):
        SparseParameter(source())


def test_lengths_that_differ_are_named():
    matrix = scipy.sparse.coo_array(np.eye(3))
    matrix.data = matrix.data[:2]
    with pytest.raises(ValueError, match=r"\(3,\), but got \(2,\)"):
        Sparse(matrix)
    with pytest.raises(ValueError, match=r"5 entries.*\(4,\)"):
        Sparse(ring()).with_values(torch.ones(4))


@pytest.mark.parametrize("source", [None, [[1.0]], "W"], ids=type)
def test_wrong_type_is_named(source):
    with pytest.raises(TypeError, match=type(source).__name__):
        SparseParameter(source)


def test_only_floating_and_complex_values_train():
    assert SparseParameter(ring(dtype=torch.complex64)).requires_grad
    assert not SparseParameter(ring(), requires_grad=False).requires_grad
    assert not SparseParameter(ring(dtype=torch.int32)).requires_grad
    with pytest.raises(ValueError, match="torch.int32"):
        SparseParameter(ring(dtype=torch.int32), requires_grad=True)


def test_assignment_registers_by_role():
    module = nn.Module()
    module.W, module.A = SparseParameter(ring()), SparseBuffer(ring())
    module.temporary = module.W.t()
    assert [name for name, _ in module.named_parameters()] == ["W"]
    assert [name for name, _ in module.named_buffers()] == ["A"]
    assert isinstance(module.W, SparseParameter) and isinstance(module.W, nn.Parameter)
    assert isinstance(module.A, SparseBuffer) and not isinstance(module.A, SparseParameter)
    assert not isinstance(nn.Parameter(ring()), SparseParameter)


def test_repr():
    assert repr(SparseParameter(ring())) == (
        "SparseParameter(shape=(5, 5), nnz=5, dtype=torch.float64, device='cpu', "
        "requires_grad=True)"
    )
    assert f"{SparseBuffer(ring())}".startswith("SparseBuffer(shape=(5, 5), nnz=5")


@each_matrix
def test_accessors_agree_with_scipy(matrix):
    W, expected = Sparse(matrix()), scipy.sparse.csr_array(matrix().numpy())
    assert W.crow_indices().tolist() == expected.indptr.tolist()
    assert W.col_indices().tolist() == expected.indices.tolist()
    assert W.values().tolist() == expected.data.tolist()
    assert W.density() == expected.nnz / matrix().numel()
    assert np.array_equal(W.to_scipy().toarray(), expected.toarray())


def test_index_of():
    assert Sparse(ring()).index_of(torch.tensor([[4, 0, 0], [0, 0, 1]])).tolist() == [4, -1, 0]
    with pytest.raises(ValueError, match="Index 5"):
        Sparse(ring()).index_of(torch.tensor([[0], [5]]))


def test_no_caller_reaches_the_indices_that_kernels_read():
    source = ring().to_sparse()
    W = SparseParameter(source)
    state = nn.ParameterDict({"W": W}).state_dict()
    for index in (
        *(source._indices(), W.indices(), W._indices(), W.crow_indices(), W.col_indices()),
        *(*W.coo()[:2], *W.csr()[:2], *W.csc()[:2], state["W.indices"]),
        *(W.to_sparse_coo()._indices(), W.to_sparse_csr().col_indices()),
    ):
        index.fill_(10**6)
    W.to_scipy().indices[:] = 10**6
    assert_close(W @ ring(), ring() @ ring())


@each_matrix
@pytest.mark.parametrize("conversion", ["to_dense", "to_sparse_coo", "to_sparse_csr"])
def test_conversions_are_differentiable(matrix, conversion):
    W, weights = SparseParameter(matrix()), torch.randn_like(matrix())
    (getattr(W, conversion)().to_dense() * weights).sum().backward()
    assert_close(W.grad.values(), weights[matrix() != 0])


def test_gradients_flow_back_to_the_source():
    values = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    W = Sparse(coo([[1, 0, 1], [0, 1, 0]], values, (2, 2)))
    (W @ torch.tensor([5.0, 7.0])).sum().backward()
    assert values.grad.tolist() == [5, 7, 5]


def test_indices_are_freed_without_the_garbage_collector():
    W = SparseParameter(scattered())
    (W.t().t() @ scattered(7, 2)).sum().backward()
    indices = weakref.ref(W._pattern.indices)
    gc.disable()
    try:
        del W
        assert indices() is None
    finally:
        gc.enable()


def test_broken_torch_sparse_does_not_stop_the_import(tmp_path):
    (tmp_path / "torch_sparse.py").write_text("raise OSError('undefined symbol: _ZN3c10')")
    program = """
import sys, torch, sparsemod
assert not {"torch_sparse", "scipy", "matplotlib", "torch._dynamo"} & set(sys.modules)
try:
    sparsemod.Sparse(torch.eye(2)).to_torch_sparse()
except ImportError as error:
    print(error)
"""
    assert "undefined symbol" in run_python("-c", program, cwd=tmp_path)


@pytest.mark.parametrize("name", [*STAND_INS, *sorted(p.stem for p in DATA.glob("mtx/*.mtx"))])
def test_matrix_from_a_file_multiplies_as_in_scipy(name, tmp_path):
    matrix = scipy.io.mmread(matrix_market_file(name, tmp_path))
    W = SparseParameter(matrix)
    x = torch.randint(-9, 9, (matrix.shape[1], 3)).to(W.dtype)
    assert W.nnz() == matrix.nnz
    expected = torch.from_numpy(matrix @ x.numpy())
    assert_close(W @ x, expected, rtol=0, atol=1e-13 * float(expected.abs().max()))


def read_only(array):
    array.flags.writeable = False
    return array


ARRAYS = {
    "plain": lambda array: array,
    "reversed": lambda array: array[::-1].copy()[::-1],
    "column order": np.asfortranarray,
    "foreign byte order": lambda array: array.astype(array.dtype.newbyteorder("S")),
    "read-only": read_only,
    "matrix": lambda array: array.view(np.matrix),
    "nothing masked": np.ma.masked_invalid,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.int32, torch.complex64])
@pytest.mark.parametrize("variant", ARRAYS.values(), ids=ARRAYS)
def test_numpy_array_is_a_dense_matrix(variant, dtype):
    dense = ring(dtype=dtype)
    for kind in (Sparse, SparseParameter, SparseBuffer):
        W = kind(variant(dense.numpy().copy()))
        assert W.nnz() == 5 and W.dtype is dtype and torch.equal(W.to_dense(), dense)


def test_numpy_array_without_numbers_is_refused():
    with pytest.raises(TypeError, match="filled"):
        Sparse(np.ma.masked_less(ring().numpy(), 0))
    with pytest.raises(TypeError, match="str"):
        Sparse(np.array([["a"]]))
