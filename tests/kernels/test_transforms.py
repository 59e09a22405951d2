"""torch.func and forward-mode differentiation agree with the dense matrix."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from sparsemod import _kernels
from tests.kernels.oracle import at_entries, dense, dense_reduce, draw, linear, ring, scattered


@pytest.fixture(params=[lambda: scattered(3, 2, 0.6), lambda: ring(3)], ids=["scattered", "ring"])
def pattern(request):
    return request.param()


@pytest.fixture(params=["matmul", "vector", "linear", "sampled", "mean", "max"])
def case(request, pattern):
    """A function of two tensors, its dense twin, and the two tensors."""
    rows, columns = pattern.shape
    values, x, name = draw(pattern.nnz), draw(columns, 2), request.param
    if name == "sampled":
        return (
            lambda a, b: _kernels.sampled(pattern, a, b),
            lambda a, b: at_entries(pattern, a @ b.T),
            (draw(rows, 2), x),
        )
    if name == "linear":
        return (
            lambda v, x: linear(pattern, v, x, transpose=True),
            lambda v, x: x @ dense(pattern, v),
            (values, draw(2, rows)),
        )
    if name in ("mean", "max"):
        return (
            lambda v, x: _kernels.reduce_matmul(pattern, v, x, name),
            lambda v, x: dense_reduce(pattern, v, x, name),
            (values, x),
        )
    return (
        lambda v, x: _kernels.matmul(pattern, v, x),
        lambda v, x: dense(pattern, v) @ x,
        (values, x if name == "matmul" else x[:, 0]),
    )


def scalar(function):
    return lambda a, b: function(a, b).sin().sum()


BOTH = (0, 1)
TRANSFORMS = {
    "grad": lambda f: func.grad(scalar(f), BOTH),
    "jacrev": lambda f: func.jacrev(f, BOTH),
    "jacfwd": lambda f: func.jacfwd(f, BOTH),
    "jacfwd of one": lambda f: func.jacfwd(f, 1),
    "hessian": lambda f: func.hessian(scalar(f), BOTH),
    "forward over forward": lambda f: func.jacfwd(func.jacfwd(scalar(f), BOTH), BOTH),
    "reverse over forward": lambda f: func.jacrev(func.jacfwd(scalar(f), BOTH), BOTH),
    "vectorized jacobian": lambda f: (
        lambda *operands: torch.autograd.functional.jacobian(f, operands, vectorize=True)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives(case, name):
    function, reference, operands = case
    transform = TRANSFORMS[name]
    torch.testing.assert_close(transform(function)(*operands), transform(reference)(*operands))


@pytest.mark.parametrize("in_dims", [(None, 0), (None, 1), (1, None), (0, 1)])
def test_vmap_and_per_sample_gradients(case, in_dims):
    function, reference, operands = case
    batches = [
        operand if dim is None else draw(3, *operand.shape).movedim(0, dim)
        for operand, dim in zip(operands, in_dims, strict=True)
    ]
    for transform in (lambda f: f, TRANSFORMS["grad"]):
        got, expected = (func.vmap(transform(f), in_dims)(*batches) for f in (function, reference))
        torch.testing.assert_close(got, expected)


def test_vmap_over_an_empty_batch(case):
    function, reference, (a, b) = case
    result = func.vmap(function, (0, None))(draw(0, *a.shape), b)
    assert result.shape == (0, *reference(a, b).shape)


def test_vjp_called_later_without_grad_mode(case):
    function, reference, operands = case
    (result, ours), (_, theirs) = (func.vjp(f, *operands) for f in (function, reference))
    with torch.no_grad():
        torch.testing.assert_close(ours(result), theirs(result))


def test_dual_tensors_without_grad_mode(case):
    function, reference, operands = case
    with torch.no_grad(), forward_ad.dual_level():
        duals = [forward_ad.make_dual(operand, torch.randn_like(operand)) for operand in operands]
        got, expected = (tuple(forward_ad.unpack_dual(f(*duals))) for f in (function, reference))
    torch.testing.assert_close(got, expected)


def test_caches_built_under_a_transform_serve_training(case):
    function, reference, operands = case
    TRANSFORMS["jacrev"](function)(*operands)
    leaves = [operand.clone().requires_grad_() for operand in operands]
    got, expected = (torch.autograd.grad(scalar(f)(*leaves), leaves) for f in (function, reference))
    torch.testing.assert_close(got, expected)
