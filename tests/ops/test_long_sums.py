"""A long sum is accurate along either dimension, in each encoding and by each kernel.

Equal terms are the worst case for adding one after the other: their errors do not cancel.
"""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sparsemod import Sparse, _native
from sparsemod._kernels import convolutions
from sparsemod._kernels.native import unfolding
from sparsemod._kernels.portable import patches
from tests.helpers import assert_like_dense, densify, ring
from tests.kernels.conftest import cpu_backend  # noqa: F401

pytestmark = pytest.mark.usefixtures("cpu_backend")

LENGTH = 1 << 17
# Rows, columns, and how far apart the entries of a row are.
LAYOUTS = {
    "full rows": (2, 2 * LENGTH, 1),
    "full columns": (LENGTH // 4, 16, 1),
    "thin rows": (2, 4 * LENGTH, 20),
    "thin columns": (LENGTH, 3, 2),
}
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.complex64)


def tokens(W, dim, count):
    ones = torch.ones(count, W.shape[dim], dtype=W.dtype)
    return F.linear(ones, W) if dim else ones @ W


OPERATIONS = {
    "sum": lambda W, dim: W.sum(dim),
    "mean": lambda W, dim: W.mean(dim),
    "norm": lambda W, dim: W.norm(dim=dim),
    "whole norm": lambda W, dim: W.norm(1 + dim),
    "var": lambda W, dim: W.var(dim, correction=0) + 1,
    "normalize": lambda W, dim: F.normalize(W, dim=dim),
    "scale": lambda W, dim: W * W.mean(dim, keepdim=True),
    "amax": lambda W, dim: W.abs().amax(dim),
    **{f"{count} tokens": functools.partial(tokens, count=count) for count in (1, 3, 64)},
}


@functools.cache
def matrix(layout):
    rows, columns, step = LAYOUTS[layout]
    return Sparse(0.1 * (torch.arange(columns) % step == 0).expand(rows, -1))


def assert_accurate(function, reference, *operands):
    outcomes, dtype = [], operands[0].dtype
    wide = torch.complex128 if dtype.is_complex else torch.float64
    for call, kind in ((function, dtype), (reference, wide)):
        leaves = [each.to(kind, copy=True).requires_grad_() for each in operands]
        result = densify(call(*leaves))
        seed = torch.full_like(result, torch.tensor(0.1, dtype=dtype.to_real()).item())
        outcomes.append([result, *torch.autograd.grad(result, leaves, seed)])
    info = torch.finfo(dtype)
    for actual, expected in zip(*outcomes, strict=True):
        expected = expected.to(actual.dtype)
        assert_close(actual, expected, rtol=max(3 * info.eps, 2e-5), atol=max(1e-6, info.tiny))


@pytest.mark.parametrize(
    ("name", "layout", "dtype"),
    [
        (name, layout, dtype)
        for name, layout, dtype in itertools.product(OPERATIONS, LAYOUTS, DTYPES)
        # Many tokens take long, and have a way of their own only for a full, real matrix.
        if name != "64 tokens" or (layout != "thin rows" and dtype is torch.float32)
    ],
    ids=str,
)
def test_along_the_long_dimension(name, layout, dtype):
    W, dim, operation = matrix(layout), int("rows" in layout), OPERATIONS[name]
    assert_accurate(
        lambda values: operation(W.with_values(values), dim),
        lambda values: operation(W.with_values(values).to_dense(), dim),
        W.values().to(dtype),
    )


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", OPERATIONS)
def test_short_sums(name, dim):
    assert_like_dense(lambda W: OPERATIONS[name](W, dim), ring())


@pytest.mark.parametrize("shape", [(1, 10**6), (10**6, 1), (16, 10**5), (10**5, 16), (4000, 64)])
def test_sum_is_as_accurate_as_the_dense_one(shape):
    dense, dim = torch.full(shape, 0.1), shape.index(max(shape))
    assert_close(Sparse(dense).sum(dim), dense.double().sum(dim).float(), rtol=5e-6, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_softmax(layout):
    W, dim = matrix(layout), int("rows" in layout)
    lengths = W.count_nonzero(dim)[W.indices()[1 - dim]]
    assert_close(torch.sparse.softmax(W, dim).values(), 1 / lengths, rtol=1e-5, atol=0)


def test_infinity_in_another_token_costs_no_digits():
    W, x = matrix("full rows"), torch.ones(2, 2 * LENGTH)
    x[1, 0] = torch.inf
    assert_close(F.linear(x, W)[0], torch.full((2,), 0.2 * LENGTH), rtol=1e-5, atol=0)


BATCHES = {
    "tokens": (lambda W, x: F.linear(x, W), (8 * LENGTH, 5)),
    "columns": (lambda W, x: W @ x, (5, 8 * LENGTH)),
    "items": (lambda W, x: W @ x, (LENGTH // 4, 5, 8)),
    "pixels": (lambda W, x: F.conv1d(x, W[..., None]), (1, 5, 8 * LENGTH)),
}


@pytest.mark.parametrize("trains_input", [False, True])
@pytest.mark.parametrize("name", BATCHES)
def test_gradient_over_a_long_batch(name, trains_input, monkeypatch):
    # So small a weight would go to PyTorch's own convolution.
    monkeypatch.setattr(
        convolutions, "_quickest", lambda *_: unfolding if _native.library else patches
    )
    (product, shape), W = BATCHES[name], Sparse(ring().float())
    values, x = W.values().requires_grad_(), torch.ones(shape, requires_grad=trains_input)
    result = product(W.with_values(values), x)
    result.backward(torch.full_like(result, 0.1))
    assert_close(values.grad, torch.full((5,), 0.1 * x.numel() / 5), rtol=2e-5, atol=0)
    if trains_input:
        sums = 0.1 * ring().float().sum(0)
        assert_close(x.grad, (sums if name == "tokens" else sums[:, None]).expand(shape))


@pytest.mark.parametrize("transposed", [False, True])
def test_convolution_over_many_channels(transposed):
    weight = 0.1 * (torch.arange(LENGTH) % 4 == 0).expand(8, 1, -1).transpose(1, 2)
    convolve = F.conv_transpose1d if transposed else F.conv1d
    W = Sparse(weight.transpose(0, 1) if transposed else weight)
    result = convolve(torch.ones(1, LENGTH, 16), W)
    assert_close(result, torch.full((1, 8, 16), 0.1 * LENGTH / 4), rtol=2e-5, atol=0)
