"""Patterns cross to a device in their compact form, stay in it, and give what dense gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter, prune_, testing
from sparsemod._kernels.portable import dense as dense_route
from tests.devices.profiling import calls_with_dtypes
from tests.helpers import assert_holds, assert_like_dense, ring, scattered
from tests.test_compact import pattern_bytes

each_share = pytest.mark.parametrize(("density", "most"), [(0.5, 0.65), (0.2, 0.35)])
ENCODINGS = {
    "ring": ring,
    "bitmap": lambda: scattered(130, 150, 0.5),
    "wide bitmap": lambda: scattered(5, 40_000, 0.1),
    "16 bits": lambda: scattered(5, 65_536, 0.001),
    "32 bits": lambda: scattered(5, 70_000, 0.002),
    "coordinates": lambda: scattered(3000, 5, 0.01),
}
each_encoding = pytest.mark.parametrize("source", ENCODINGS.values(), ids=ENCODINGS)


@each_share
def test_bytes_in_transit(device, simulated, density, most):
    dense = scattered(512, 512, density, dtype=torch.bfloat16)
    W = SparseParameter(dense)
    testing.reset_transfers()
    W.to(device)
    assert 0 < sum(testing.transfers().values()) <= most * dense.nbytes


@each_share
@pytest.mark.parametrize("is_made_there", [False, True])
def test_bytes_after_inference(device, route, density, most, is_made_there):
    dense = scattered(512, 512, density, dtype=torch.bfloat16)
    W = SparseParameter(dense.to(device) if is_made_there else dense).to(device)
    with torch.inference_mode():
        for x in (torch.randn(tokens, 512).bfloat16() for tokens in (1, 3, 16, 100)):
            for product in (F.linear, torch.matmul):
                expected = product(x.float(), dense.float()).bfloat16()
                assert_close(product(x.to(device), W).cpu(), expected, rtol=0.016, atol=0.1)
        F.linear(torch.full((9, 512), torch.nan).to(W.values()), W)
    assert W.values().nbytes + pattern_bytes(W) <= most * dense.nbytes


def test_model_that_is_pruned_there_is_compact(device):
    layer = prune_(nn.Linear(256, 256).to(device, torch.bfloat16), 0.5)
    assert pattern_bytes(layer.weight) < 0.15 * 256 * 256 * 2


LAYERS = {
    "plain": lambda x, W, bias: F.linear(x, W),
    "linear": F.linear,
    "addmm": lambda x, W, bias: torch.addmm(bias, x, W),
    "convolution": lambda x, W, bias: F.conv1d(x.T, W.reshape(150, 150, 1), bias),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_dense_route_multiplies_in_half_precision(device, route, layer):
    dense = scattered(150, 150, 0.5, dtype=torch.bfloat16)
    W, x, bias = Sparse(dense).to(device), *(torch.randn(s).to(dense) for s in ((70, 150), 150))
    expected, x, bias = layer(x.float(), dense.float(), bias.float()), x.to(device), bias.to(device)
    assert_close(layer(x, W, bias).cpu(), expected.to(dense), rtol=0.016, atol=0.03)
    calls = calls_with_dtypes(lambda: layer(x, W, bias))
    products = [dtypes for name, dtypes in calls if name in ("aten::addmm_", "aten::convolution")]
    assert {dtype for dtypes in products for dtype in dtypes[:2]} == {"c10::BFloat16"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_dense_route_in_several_panels(device, route, monkeypatch, dtype):
    monkeypatch.setattr(dense_route, "PANEL_ELEMENTS", 200)
    dense, x = scattered(300, 150, 0.5).to(dtype), torch.randn(9, 150).to(dtype)
    ours = SparseParameter(dense.to(device)), x.to(device).requires_grad_()
    theirs = dense.double().requires_grad_(), x.double().requires_grad_()
    grad, got = torch.randn(9, 300).to(dtype), F.linear(*ours[::-1])
    got.backward(grad.to(device))
    (expected := F.linear(*theirs[::-1])).backward(grad.double())
    pairs = (
        (got, expected),
        (ours[1].grad, theirs[1].grad),
        (ours[0].grad.values(), theirs[0].grad[dense != 0]),
    )
    for result, truth in pairs:
        error = (result.cpu() - truth).abs().max() / truth.abs().max()
        assert result.dtype is dtype and error <= 4 * torch.finfo(dtype).eps


def test_sum_over_panels_survives_shares_that_overflow(device, route, monkeypatch):
    monkeypatch.setattr(dense_route, "PANEL_ELEMENTS", 200)
    dense = torch.ones(512, 64).half()
    dense[256:] = -1
    result = torch.full((9, 512), 2000.0).to(device, dense.dtype) @ Sparse(dense).to(device)
    assert_close(result.cpu(), torch.zeros(9, 64).half())


@each_share
@pytest.mark.parametrize("groups", [1, 4, 32])
def test_bytes_of_a_convolution(device, route, groups, density, most):
    dense = scattered(512, 9 * 512 // groups, density, dtype=torch.bfloat16).view(512, -1, 3, 3)
    W = SparseParameter(dense).to(device)
    with torch.inference_mode():
        F.conv2d(torch.randn(1, 512, 3, 3).to(W.values()), W, groups=groups)
    assert W.values().nbytes + pattern_bytes(W) <= most * dense.nbytes


@pytest.mark.parametrize("tokens", [1, 3, 70])
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_absent_entries_stay_zero_against_what_is_not_finite(device, route, tokens, poison):
    dense, x = scattered(150, 150, 0.5), torch.randn(tokens, 150).double()
    W, x[-1, 3] = Sparse(dense).to(device), poison
    for product, weight in [(F.linear, dense), (torch.matmul, dense.T)]:
        expected = torch.where(weight != 0, weight * x[:, None], 0).sum(-1)
        assert_close(product(x.to(device), W).cpu(), expected, equal_nan=True)


@each_encoding
def test_every_encoding_holds_its_entries(devices, source):
    dense = source()
    for W in (Sparse(dense).to(devices[0]), Sparse(dense.to(devices[0])).to(devices[1])):
        assert_holds(W, dense)
        assert_holds(W.cpu(), dense)
        assert pattern_bytes(W) == pattern_bytes(Sparse(dense))


@each_encoding
@pytest.mark.parametrize(
    "operation",
    [
        lambda W: W @ W.T[:, :3].to_dense(),
        lambda W: W.T @ W[:, 0].to_dense(),
        lambda W: W[1:4] * W[[4, 0, 0]],
        lambda W: W[[1, 3], [2, 4]],
        lambda W: W.sum(0) + W.amax(0),
        lambda W: W.triu(1) - W.flip(0),
    ],
)
def test_operation_on_every_encoding(device, route, source, operation):
    assert_like_dense(operation, source().to(device))
