"""Half precision is rounded once, after the last sum. Each sum here overflows on its way."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter
from tests.helpers import densify, ring
from tests.kernels.conftest import backend  # noqa: F401

pytestmark = pytest.mark.usefixtures("backend")

#: A weight and an input whose product half precision cannot hold, and a bias that cancels it.
CANCELLING = {torch.float16: (256.0, 264.0, -60000.0), torch.bfloat16: (17.0, 17.0, -288.0)}
each_half = pytest.mark.parametrize("dtype", CANCELLING)
MASKS = {"ring": lambda: (ring() != 0).double(), "full": lambda: torch.eye(64).double() + 2**-12}


@each_half
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_convolution_adds_its_bias_first(name, dims, mask, autocast, dtype):
    convolve, (weight, pixel, bias), size = (
        getattr(F, f"{name}{dims}d"),
        CANCELLING[dtype],
        len(mask()),
    )
    W = (weight * mask()).view(size, size, *[1] * dims).to(dtype)
    x, b = torch.full((2, size, *[3] * dims), pixel), torch.full((size,), bias).to(dtype)
    given = torch.float32 if autocast else dtype
    with torch.autocast("cpu", dtype, enabled=autocast):
        result = convolve(x.to(given), Sparse(W.to(given)), b.to(given))
    assert_close(result, convolve(x.double(), W.double(), b.double()).to(dtype))


def pair(first, second):
    """The ring, with a vector of these two numbers in each entry."""
    return (ring() != 0)[..., None] * torch.tensor([first, second], dtype=torch.float64)


SUMS = {
    "over heads": lambda W, x, b: torch.einsum("ijh,jh->i", W, x.expand(5, 2)),
    "of matrices": lambda W, x, b: torch.einsum("bij,b->ij", W.permute(2, 0, 1), x.expand(2)),
    "within entries": lambda W, x, b: F.linear(W, torch.cat([x, 0 * x])[None], b),
}


@each_half
@pytest.mark.parametrize("operation", SUMS.values(), ids=SUMS)
def test_products_are_added_first(operation, dtype):
    weight, pixel, bias = CANCELLING[dtype]
    operands = pair(weight, 1 - weight), torch.tensor([pixel]), torch.tensor([bias])
    W, x, b = (each.to(dtype) for each in operands)
    expected = operation(W.double(), x.double(), b.double()).to(dtype)
    assert_close(densify(operation(Sparse(W.to_sparse(2)), x, b)), expected, rtol=0, atol=0)


def test_sum_within_and_over_entries():
    W = torch.stack([pair(40000, 40000), pair(-32000, -32000)]).half()
    result = torch.sparse.sum(Sparse(W.to_sparse(3)), (0, 3))
    assert_close(result.to_dense(), (16000 * (ring() != 0)).half())


@each_half
@pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell])
def test_gates_are_added_first(kind, dtype):
    weight, pixel, _ = CANCELLING[dtype]
    dense, sparse = kind(5, 5).to(dtype).double(), kind(5, 5).to(dtype)
    with torch.no_grad():
        for name, parameter in dense.named_parameters():
            if name.startswith("weight"):
                scale = weight if "ih" in name else -weight
                parameter.copy_(scale * (ring() != 0).repeat(len(parameter) // 5, 1))
            else:  # Multiples of what float32 resolves beside those products.
                parameter.mul_(16).round_().div_(16)
            wrap = SparseParameter if name.startswith("weight") else nn.Parameter
            setattr(sparse, name, wrap(parameter.to(dtype)))

    def run(layer, dtype):
        x = torch.full((1, 5), pixel, dtype=dtype)
        result = layer(x, (x, 0 * x + 1) if "LSTM" in kind.__name__ else x)
        return result[0]

    assert_close(run(sparse, dtype), run(dense, torch.float64).to(dtype))


def test_autocast_adds_each_recurrent_bias_to_its_own_product():
    layer = nn.RNN(5, 5)
    layer.weight_hh_l0 = SparseParameter(256.0 * (ring() != 0))
    with torch.no_grad():
        layer.weight_ih_l0.copy_(-32 * torch.eye(5))
        layer.bias_ih_l0.fill_(-3584)
        layer.bias_hh_l0.fill_(-55552)
    x = torch.full((1, 5), 264.0)
    with torch.autocast("cpu", torch.float16):
        assert not layer(x, x)[0].any()
