"""Spellings that must neither build the dense matrix nor misread one number per entry."""

import pytest
import torch
import torch.nn.functional as F

from sparsemod import Sparse, SparseParameter
from tests.helpers import assert_holds, assert_like_dense, cube, ring, vector_valued

MIXING = torch.arange(6.0, dtype=torch.float64).view(3, 2).sin()


@pytest.mark.parametrize(
    "mix", [lambda S: S @ MIXING, lambda S: S @ MIXING[:, 0], lambda S: F.linear(S, MIXING.T)]
)
def test_mixing_heads_keeps_the_entries(mix):
    result = mix(Sparse(vector_valued()))
    assert result.nnz() == 5
    torch.testing.assert_close(result.to_dense(), mix(vector_valued().to_dense()))


@pytest.mark.parametrize("equation", ["bij,b->ij", "bij,b->ji", "bij,bj->ij"])
def test_weighted_sum_of_matrices_is_sparse(equation):
    weights = torch.randn(2, *[5] * (equation == "bij,bj->ij"), dtype=torch.float64)
    operation = lambda B, c: torch.einsum(equation, B, c)  # noqa: E731
    assert_like_dense(operation, cube().to_dense(), weights, stays_sparse=True)


def test_condition_of_nnz_numbers_is_a_row():
    W = Sparse(ring())
    assert torch.equal(W.masked_fill(W.values() > 0, 0), ring().masked_fill(W.values() > 0, 0))
    assert_holds(torch.where(W > 0, W, torch.zeros_like(W)).keep(W.values() > 0), ring().relu())
    assert torch.equal(W.masked_fill(W.with_values(W.values() > 0), 0), ring().clamp(max=0))


def test_worker_refuses_samples_that_require_gradients():
    loader = torch.utils.data.DataLoader(
        [SparseParameter(ring())] * 2, 2, num_workers=1, timeout=60
    )
    with pytest.raises(RuntimeError, match="autograd does not cross processes"):
        list(loader)
