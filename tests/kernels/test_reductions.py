"""Mean, min and max over each row's stored entries."""

import math

import pytest
import torch
from torch.autograd import gradgradcheck

from sparsemod import _kernels
from sparsemod._kernels.portable import csr, gather
from tests.kernels.oracle import (
    FLOATING,
    PATTERNS,
    assert_like_dense,
    dense_reduce,
    draw,
    from_mask,
    ring,
    scattered,
)

pytestmark = pytest.mark.usefixtures("backend")
each_reduction = pytest.mark.parametrize("reduce", ["mean", "min", "max"])


@pytest.fixture(params=["csr", "gather"])
def routines(request, monkeypatch):
    if request.param == "gather":
        monkeypatch.setattr(csr, "covers", lambda *arguments: False)
        monkeypatch.setattr(gather, "CHUNK_ELEMENTS", 8)


def assert_reduces_like_dense(pattern, reduce, dtype):
    size, values = pattern.shape[1], draw(pattern.nnz, dtype=dtype)
    for shape in [(size, 1), (size, 0), (2, 2, size, 17)]:
        x = draw(*shape, dtype=dtype)
        assert_like_dense(
            lambda v, x: _kernels.reduce_matmul(pattern, v, x, reduce).mul_(2),
            lambda v, x: dense_reduce(pattern, v, x, reduce) * 2,
            values,
            x,
        )
        with torch.inference_mode():
            result = _kernels.reduce_matmul(pattern, values.clone(), x.clone(), reduce)
        expected = dense_reduce(pattern, values.double(), x.double(), reduce)
        torch.testing.assert_close(result, expected.to(dtype))


@each_reduction
@pytest.mark.parametrize("name", PATTERNS)
def test_every_kind_of_pattern(routines, name, reduce):
    assert_reduces_like_dense(PATTERNS[name](), reduce, torch.float32)


@each_reduction
@pytest.mark.parametrize("dtype", FLOATING)
def test_every_dtype(dtype, reduce):
    assert_reduces_like_dense(scattered(7, 5), reduce, dtype)


@each_reduction
def test_integers(reduce):
    pattern = scattered(7, 5)
    values, x = draw(pattern.nnz, dtype=torch.int8), draw(5, 4, dtype=torch.int8)
    expected = dense_reduce(pattern, values.double(), x.double(), reduce).to(torch.int8)
    torch.testing.assert_close(_kernels.reduce_matmul(pattern, values, x, reduce), expected)


@pytest.mark.parametrize(("dtype", "term"), [(torch.float16, 60_000), (torch.int8, 100)])
def test_mean_survives_a_sum_that_overflows(dtype, term):
    values, x = torch.ones(3, dtype=dtype), torch.full((3, 1), term, dtype=dtype)
    assert _kernels.reduce_matmul(from_mask(torch.ones(1, 3)), values, x, "mean").item() == term


def test_half_gradients_of_max_accumulate_in_float32():
    values, x = (torch.ones(shape).bfloat16().requires_grad_() for shape in [(1024,), (1, 1)])
    _kernels.reduce_matmul(from_mask(torch.ones(1024, 1)), values, x, "max").sum().backward()
    assert x.grad.item() == 1024


@pytest.mark.parametrize("requires_grad", [False, True])
def test_inf_and_nan_count_only_where_they_are_stored(routines, requires_grad):
    pattern = from_mask(torch.tensor([[1, 0, 0], [1, 1, 1], [1, 0, 1], [0, 0, 0]]))
    x = torch.tensor([[-math.inf], [math.nan], [1.0]], requires_grad=requires_grad)
    result = _kernels.reduce_matmul(pattern, torch.ones(6), x, "max")
    expected = torch.tensor([[-math.inf], [math.nan], [1], [0]])
    torch.testing.assert_close(result, expected, equal_nan=True)


@each_reduction
def test_second_derivatives(reduce):
    pattern = scattered(4, 4)
    operands = [draw(*s, dtype=torch.float64).requires_grad_() for s in [(pattern.nnz,), (4, 2)]]
    assert gradgradcheck(lambda v, x: _kernels.reduce_matmul(pattern, v, x, reduce), operands)


def test_complex_numbers_have_a_mean_but_no_maximum():
    operands = draw(5, dtype=torch.complex64), draw(5, 2, dtype=torch.complex64)
    assert_like_dense(
        lambda v, x: _kernels.reduce_matmul(ring(), v, x, "mean"),
        lambda v, x: dense_reduce(ring(), v, x, "mean"),
        *operands,
    )
    with pytest.raises(RuntimeError, match="real operands"):
        _kernels.reduce_matmul(ring(), *operands, "max")


def test_an_unknown_reduction_is_named():
    with pytest.raises(ValueError, match="'median'"):
        _kernels.reduce_matmul(ring(), draw(5), draw(5, 2), "median")


@pytest.mark.torch_sparse
@each_reduction
@pytest.mark.parametrize("pattern", [scattered(20, 9), ring(9)], ids=["scattered", "ring"])
def test_ties_go_where_torch_sparse_sends_them(routines, pattern, reduce):
    import torch_sparse

    def theirs(values, x):
        rows, columns = pattern.indices.long()
        matrix = torch_sparse.SparseTensor(rows, None, columns, values, tuple(pattern.shape))
        return torch_sparse.matmul(matrix, x, reduce)

    values, x = (torch.randint(-1, 2, shape).float() for shape in [(pattern.nnz,), (2, 9, 5)])
    assert_like_dense(lambda v, x: _kernels.reduce_matmul(pattern, v, x, reduce), theirs, values, x)
