"""Long sums are about as accurate as dense ones, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter, _native
from tests.helpers import coo, densify

LENGTHS = {torch.bfloat16: 5000, torch.float16: 5000, torch.float32: 300_000}


def ones(W, *shape):
    return torch.ones(shape, dtype=W.dtype)


# Each takes a tall matrix and a row, and sums along the long dimension one way or the other.
OPERATIONS = {
    "sum": lambda W, v: W.sum(0),
    "mean": lambda W, v: W.t().mean(1),
    "norm": lambda W, v: W.norm(dim=0),
    "scale": lambda W, v: W * v,
    "divide": lambda W, v: W.t() / v.T,
    "prelu": lambda W, v: F.prelu(-W, v[0]),
    "vector": lambda W, v: W @ v[0],
    "vector from the left": lambda W, v: ones(W, len(W)) @ W,
    "matrix": lambda W, v: W @ v.T.expand(2, 5),
    "long rows": lambda W, v: W.t() @ ones(W, len(W), 3),
    "linear": lambda W, v: F.linear(ones(W, 9, len(W)), W.t()),
    "repeated row": lambda W, v: W.index_select(0, torch.zeros(len(W), dtype=torch.int64)),
    "gram": lambda W, v: W.t() @ W,
}


@pytest.fixture(params=["portable", "native"])
def backend(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(_native, "library", None)


def assert_accurate(operation, reference, W, v):
    outcomes = []
    for function, leaves in (
        (operation, (SparseParameter(W), v.requires_grad_())),
        (reference, (W.double().requires_grad_(), v.detach().double().requires_grad_())),
    ):
        result = densify(function(*leaves))
        seed = torch.full_like(result, 0.1, dtype=W.dtype).to(result.dtype)
        gradients = torch.autograd.grad(result, leaves, seed, materialize_grads=True)
        outcomes.append([densify(each).double().flatten() for each in (result, *gradients)])
    assert_close(*outcomes, rtol=max(3 * torch.finfo(W.dtype).eps, 2e-5), atol=1e-6)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dtype", LENGTHS)
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_long_sum(operation, dtype):
    W = torch.full((LENGTHS[dtype], 2), 0.1, dtype=dtype)
    assert_accurate(operation, operation, W, torch.tensor([[1.0, 2]], dtype=dtype))


@pytest.mark.parametrize("dtype", LENGTHS)
def test_softmax_and_maximum(dtype):
    W, v = torch.full((LENGTHS[dtype], 2), 0.1, dtype=dtype), torch.tensor([[1.0, 2]], dtype=dtype)
    assert_accurate(
        lambda W, v: torch.sparse.log_softmax(W, 0).to_dense() * v,
        lambda W, v: W.log_softmax(0) * v,
        W,
        v,
    )
    assert_accurate(
        lambda W, v: torch.sparse.mm(W, v.T, "amax"), lambda W, v: (W * v).amax(1, True), W, v
    )


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("dtype", LENGTHS)
def test_duplicates(dtype, requires_grad):
    values = torch.full((LENGTHS[dtype],), 0.1, dtype=dtype, requires_grad=requires_grad)
    W = Sparse(coo(torch.zeros(2, len(values), dtype=torch.int64), values, (1, 1)))
    assert_close(W.values()[0], values.double().sum().to(dtype))


BIG = torch.full((2, 2), 200.0).half()  # Its square overflows.
SCALED = {
    "addmm": lambda W: torch.addmm(BIG, W, BIG, alpha=0.01),
    "addmm from the right": lambda W: torch.addmm(BIG, BIG, W, alpha=0.01),
    "addmm of sparse ones": lambda W: torch.addmm(W, W, W, alpha=0.01),
    "addmv": lambda W: torch.addmv(BIG[0], W, BIG[0], alpha=0.01),
    "sampled": lambda W: (torch.sparse.sampled_addmm if isinstance(W, Sparse) else torch.addmm)(
        W, BIG, BIG, alpha=0.01
    ),
}


@pytest.mark.parametrize("operation", SCALED.values(), ids=SCALED)
def test_half_product_is_scaled_before_it_is_rounded(operation):
    result = densify(operation(Sparse(BIG)))
    assert result.dtype == torch.float16 and (result == 1000).all()


def test_half_bias_is_added_before_rounding():
    result = F.linear(BIG, Sparse(BIG), -BIG[0] * 160)
    assert result.dtype == torch.float16 and (result == 48000).all()
