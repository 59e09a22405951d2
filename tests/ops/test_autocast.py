"""Under autocast, a function has the dtype and the numbers of the dense one, or raises as it."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter
from tests.helpers import densify, ring

M, V, B = ring().float(), torch.arange(1.0, 6), torch.stack([ring(), ring(shift=2)]).float()


def einsum(equation):
    return functools.partial(torch.einsum, equation)


def tensordot(dims):
    return functools.partial(torch.tensordot, dims=dims)


# The function, and its operands. Each of the last two is sparse in turn, and then both are.
PRODUCTS = {
    "matmul": (torch.matmul, M, M),
    "matmul with a vector": (torch.matmul, M, V),
    "matmul of vectors": (torch.matmul, V, V),
    "matmul of batches": (torch.matmul, B, M),
    "linalg.matmul": (torch.linalg.matmul, M, V),
    "mm": (torch.mm, M, M),
    "mv": (torch.mv, M, V),
    "bmm": (torch.bmm, B, B),
    "addmm": (torch.addmm, V, M, M),
    "addmv": (functools.partial(torch.addmv, alpha=2), V, M, V),
    "baddbmm": (torch.baddbmm, V, B, B),
    "linear": (lambda bias, x, W: F.linear(x, W, bias), V, M, M),
    "dot": (torch.dot, V, V),
    "vdot": (torch.vdot, V, V),
    "inner": (torch.inner, M, M),
    "inner of vectors": (torch.inner, V, V),
    "inner with a vector": (torch.inner, M, V),
    "outer": (torch.outer, V, V),
    "kron": (torch.kron, M, M),
    **{f"tensordot {dims}": (tensordot(dims), M, M) for dims in (0, 1, 2)},
    **{each: (einsum(each), M, M) for each in ("ij,jk", "ij,ij", "ij,ij->ij", "ij,kl->ik")},
    **{each: (einsum(each), M, V) for each in ("ij,j", "ij,j->ij", "ij,j->j", "ii,i->i")},
    "bij,b->ij": (einsum("bij,b->ij"), B, V[:2]),
    "einsum over one element": (einsum("ij,jk"), V[:, None], V[None]),
}


def outcome(function, operands):
    try:
        return densify(function(*operands))
    except RuntimeError as error:
        assert not isinstance(error, NotImplementedError)
        return None


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_product_follows_the_dense_policy(name, low):
    function, *sources = PRODUCTS[name]
    mixes = (torch.float32, torch.float32), (low, low), (torch.float32, low), (low, torch.float32)
    for dtypes, sparse in itertools.product(
        [*mixes, (torch.float64, torch.float64)], [(-2,), (-1,), (-2, -1)]
    ):
        dense = [each.to(dtypes[0]) for each in sources[:-1]] + [sources[-1].to(dtypes[1])]
        ours = list(dense)
        for at in sparse:
            ours[at] = Sparse(dense[at])
        with torch.autocast("cpu", low):
            actual, expected = outcome(function, ours), outcome(function, dense)
        if name == "tensordot 0" and expected is None:  # We promote, as `outer` does.
            continue
        if name in ("mv", "addmv") and expected is None and torch.__version__ < "2.13":
            # It refuses mixed dtypes only if there are elements. We give the vector's dtype.
            operands = [each.to(dtypes[1]) for each in dense]
            expected = None if actual is None else function(*operands)
        assert_close(actual, expected, msg=lambda text: f"{dtypes}, {sparse}: {text}")  # noqa: B023


@pytest.mark.parametrize("power", [1, 2, 5])
def test_matrix_power(power):
    with torch.autocast("cpu"):
        assert_close(densify(Sparse(M).matrix_power(power)), M.matrix_power(power))


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_convolution(name, dims):
    convolve, W = getattr(F, f"{name}{dims}d"), M.view(5, 5, *[1] * dims)
    with torch.autocast("cpu"):
        assert_close(convolve(W, Sparse(W), V), convolve(W, W, V))


def test_what_stays_in_float32_does_not_overflow():
    v = torch.full((1000,), 30.0)
    with torch.autocast("cpu", torch.float16):
        assert torch.mv(Sparse(v[None]), v) == torch.dot(Sparse(v), v) == 900_000


def scaled(W, x):
    return W.sum(1) * x / W.norm() * W.trace()


@pytest.mark.parametrize(
    "product", [torch.mv, einsum("ij,j"), scaled], ids=["mv", "einsum", "reductions"]
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradient_and_compiler(product, is_compiled):
    def run(W, compiled):
        x = V.clone().requires_grad_()
        call = torch.compile(lambda x: product(W, x), backend="aot_eager", disable=not compiled)
        with torch.autocast("cpu"):
            result = call(x)
        return result, torch.autograd.grad(result.sum(), x)

    assert_close(run(SparseParameter(M), is_compiled), run(M, False))


WIDENED = {
    "trace": lambda W: W.trace(),
    "sum": lambda W: W.sum(1),
    "norm": lambda W: W.norm(1),
    **{
        f"{loss.__name__} {reduction}": lambda W, loss=loss, reduction=reduction: loss(
            W, -W, reduction=reduction
        )
        for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
        for reduction in ("sum", "mean", "none")
    },
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", WIDENED)
def test_reduction_follows_the_dense_policy(name, dtype):
    """In float16 most of these overflow, unless autocast takes them in float32."""
    dense = 20000 * torch.eye(5, dtype=dtype)
    with torch.autocast("cpu", torch.float16):
        assert_close(densify(WIDENED[name](Sparse(dense))), WIDENED[name](dense))
