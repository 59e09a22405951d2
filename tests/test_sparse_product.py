"""Sparse times sparse."""

import pytest
import torch
from torch.testing import assert_close

from sparsemod import Sparse, _native
from sparsemod._pattern import products


@pytest.fixture(autouse=True, params=["portable", "native"])
def backend(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(_native, "library", None)


def sparse(*shape, density=0.4, dtype=torch.float64):
    return Sparse(torch.randn(shape, dtype=dtype) * (torch.rand(shape) < density))


@pytest.mark.parametrize("chunk", [1, 50, 10_000])
def test_agrees_with_scipy_in_chunks_of_any_size(monkeypatch, chunk):
    monkeypatch.setattr(products, "CHUNK_PAIRS", chunk)
    A, B = sparse(30, 20, density=0.2), sparse(20, 40, density=0.2)
    got, expected = (A @ B).to_scipy(), (A.to_scipy() @ B.to_scipy()).sorted_indices()
    assert_close(
        (got.indptr, got.indices, got.data),
        (expected.indptr, expected.indices, expected.data),
        check_dtype=False,
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_derivatives_of_every_kind(dtype):
    A, B = sparse(4, 5, dtype=dtype), sparse(5, 3, dtype=dtype)
    values = [each.values().clone().requires_grad_() for each in (A, B)]

    def product(a, b):
        return (A.with_values(a) @ B.with_values(b)).values()

    assert torch.autograd.gradcheck(product, values, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(product, values)
    batch = torch.stack([values[0], 2 * values[0]])
    assert_close(torch.vmap(product, (0, None))(batch, values[1])[1], 2 * product(*values))
    if not dtype.is_complex:
        assert_close(torch.func.jacrev(product)(*values), torch.func.jacfwd(product)(*values))


def test_hypersparse_operands_need_nothing_by_row():
    size = 2**40
    A = Sparse(torch.sparse_coo_tensor([[0, size - 1], [5, 5]], [2.0, 3.0], (size, 9)))
    C = A @ sparse(9, 4, density=1, dtype=torch.float32)
    assert C.nnz() == 8 and C.indices()[0].unique().tolist() == [0, size - 1]


def test_result_that_cannot_fit_is_refused_before_it_is_counted():
    column = Sparse(torch.ones(2_000_000, 1))
    with pytest.raises(MemoryError, match="at least 4,000,000,000,000 entries"):
        column @ column.T


def test_memory_follows_the_result_and_not_the_pairs():
    W = sparse(600, 100, density=0.5)  # 1.5 million pairs, and a result of 10,000.
    with torch.profiler.profile(profile_memory=True) as profiler:
        gram = W.T @ W
    assert_close(gram.to_dense(), W.to_dense().T @ W.to_dense())
    assert max(event.self_cpu_memory_usage for event in profiler.events()) < 4e6
