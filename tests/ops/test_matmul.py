import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter
from tests.helpers import assert_like_dense, cube, each_matrix, ring, run_python, scattered


def dense(*shape):
    return torch.randn(shape, dtype=torch.float64)


# Each takes the sparse matrix, then dense operands whose shapes are spelled with M and N.
PRODUCTS = {
    "W @ x": (lambda W, x: W @ x, "N3"),
    "W @ vector": (lambda W, x: W @ x, "N"),
    "W @ batch": (torch.matmul, "23N2"),
    "x @ W": (lambda W, x: x @ W, "3M"),
    "vector @ W": (lambda W, x: x @ W, "M"),
    "batch @ W": (lambda W, x: x.matmul(W), "23M"),
    "t": (lambda W, x: W.t() @ x, "M3"),
    "T": (lambda W, x: x @ W.T, "3N"),
    "strided": (lambda W, x: W @ x.T[:, ::2], "5N"),
    "mm": (torch.mm, "N3"),
    "mm right": (lambda W, x: torch.mm(x, W), "3M"),
    "mv": (torch.mv, "N"),
    "sparse.mm": (torch.sparse.mm, "N3"),
    "addmm": (lambda W, x, b: torch.addmm(b, W, x, beta=2, alpha=3), "N3", "3"),
    "addmm right": (lambda W, x, b: b.addmm(x, W), "3M", "3N"),
    "addmm onto W": (lambda W, a, b: torch.addmm(W, a, b), "M2", "2N"),
    "addmv": (lambda W, x, b: torch.addmv(b, W, x), "N", "M"),
    "linear": (lambda W, x, b: F.linear(x, W, b), "23N", "M"),
    "linear vector": (lambda W, x: F.linear(x, weight=W), "N"),
    "linear input": (F.linear, "3N", "3"),
}


@each_matrix
@pytest.mark.parametrize("name", PRODUCTS)
def test_product_is_like_dense(matrix, name):
    product, *shapes = PRODUCTS[name]
    sizes = dict(zip("MN", matrix().shape, strict=True))
    operands = [dense(*[sizes.get(size) or int(size) for size in shape]) for shape in shapes]
    assert_like_dense(product, matrix(), *operands, stays_sparse=False)
    assert product(Sparse(matrix()), *operands).is_contiguous()


@given(*[st.integers(0, 9)] * 3, st.floats(0, 1), st.integers(0, 99))
def test_random_product_is_like_dense(rows, columns, width, density, seed):
    matrix = scattered(rows, columns, density, seed)
    assert_like_dense(torch.matmul, matrix, dense(columns, width))
    assert_like_dense(lambda W, x: F.linear(x, W), matrix, dense(width, columns))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
@pytest.mark.parametrize("product", [torch.matmul, lambda W, x: x @ W, lambda W, x: W.H @ x])
def test_dtypes(dtype, product):
    unit = 1 + 2j if dtype.is_complex else 1
    assert_like_dense(product, (ring() * unit).to(dtype), torch.randn(5, 5, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integers(dtype):
    matrix, x = ring(dtype=dtype), torch.arange(10, dtype=dtype).view(5, 2)
    assert_close(SparseParameter(matrix) @ x, matrix @ x)


def test_autocast():
    layer, reference, x = nn.Linear(5, 5), nn.Linear(5, 5), torch.randn(3, 5)
    layer.weight, reference.weight = SparseParameter(ring().float()), nn.Parameter(ring().float())
    reference.bias = layer.bias
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = layer(x), reference(x)
    (actual.sum() + expected.sum()).backward()
    assert_close(actual, expected, rtol=0.02, atol=0.01)
    assert_close(
        layer.weight.grad.values(), reference.weight.grad[ring() != 0], rtol=0.02, atol=0.01
    )


@pytest.mark.parametrize("product", [torch.matmul, lambda W, x: F.linear(x, W), torch.sparse.mm])
def test_double_backward(product):
    W = Sparse(ring())
    inputs = W.values().clone().requires_grad_(), dense(5, 5).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda v, x: product(W.with_values(v), x), inputs)


def test_absent_entry_stays_zero_against_inf():
    x = torch.tensor([torch.inf, 1, 1, 1, 1], dtype=torch.float64)
    assert (Sparse(ring()) @ x).isinf().tolist() == [False] * 4 + [True]
    assert not (Sparse(ring()) * x[None, :]).to_dense().isnan().any()


@each_matrix
def test_sparse_times_sparse_stays_sparse(matrix):
    other = scattered(matrix().shape[1], 4, seed=5)
    assert_like_dense(torch.matmul, matrix(), other, sparse=(0, 1), stays_sparse=True)
    assert_like_dense(lambda W: W @ W.t(), matrix(), stays_sparse=True)
    assert_close((Sparse(matrix()) @ other.to_sparse_csr()).to_dense(), matrix() @ other)


@each_matrix
def test_sampled_addmm(matrix):
    rows, columns = matrix().shape
    assert_like_dense(
        lambda W, a, b: torch.sparse.sampled_addmm(W, a, b, beta=2, alpha=3),
        *(matrix(), dense(rows, 3), dense(3, columns)),
        reference=lambda W, a, b: 2 * W + 3 * (a @ b) * (W != 0),
        stays_sparse=True,
    )


@pytest.mark.parametrize(
    ("product", "error", "message"),
    [
        (lambda W: W @ dense(4, 2), RuntimeError, r"\(5, 5\) and \(4, 2\)"),
        (lambda W: dense(2, 4) @ W, RuntimeError, r"\(2, 4\) and \(5, 5\)"),
        (lambda W: W @ torch.ones(5), RuntimeError, "float64 and torch.float32"),
        (lambda W: W.mm(dense(5)), RuntimeError, "dimensions"),
        (lambda W: torch.dot(W, dense(5)), NotImplementedError, "to_dense"),
        (lambda W: Sparse(cube()) @ dense(3, 5, 2), RuntimeError, r"\(2,\) and \(3,\)"),
        (lambda W: Sparse(cube()).bmm(dense(1, 5, 2)), RuntimeError, "one length"),
    ],
)
def test_bad_product_is_named(product, error, message):
    with pytest.raises(error, match=message):
        product(Sparse(ring()))


MEMORY = """
import pathlib, torch, sparsemod
def peak():  # Not `ru_maxrss`, which starts from the peak of the parent.
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
def train(size, nnz, steps):
    entries = torch.randint(size, (2, nnz)), torch.randn(nnz)
    W = sparsemod.SparseParameter(torch.sparse_coo_tensor(*entries, (size, size)))
    x = torch.randn(size, 16, requires_grad=True)
    for _ in range(steps):
        (W.t() @ (W @ x)).sum().backward()
        yield peak()
small = list(train(2_000, 20_000, 1_100))
print(small[-1] - small[100], max(train(110_000, 860_000, 2)) - small[-1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
@pytest.mark.parametrize("portable", ["0", "1"])
def test_memory_is_small_and_flat(portable):
    output = run_python("-c", MEMORY, SPARSEMOD_PORTABLE=portable, OMP_NUM_THREADS="1")
    growth_over_1000_steps, large_step = map(float, output.split())
    assert growth_over_1000_steps < 8 and large_step < 400
