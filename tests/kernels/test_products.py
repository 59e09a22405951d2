"""The products and their gradients equal the dense ones, on both paths."""

import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from sparsemod import _kernels
from sparsemod._kernels.portable import csr, cusparse, gather, panels
from tests.kernels.oracle import (
    COMPLEX,
    FLOATING,
    INTEGERS,
    PATTERNS,
    assert_like_dense,
    at_entries,
    dense,
    draw,
    from_mask,
    linear,
    ring,
    scattered,
)

pytestmark = pytest.mark.usefixtures("backend")


def assert_products_like_dense(pattern, dtype, transpose, device="cpu"):
    size = pattern.shape[0 if transpose else 1]
    placed, values = pattern.to(torch.device(device)), draw(pattern.nnz, dtype=dtype).to(device)

    def matrix(values):
        return dense(pattern, values).T if transpose else dense(pattern, values)

    for shape in [(size,), (size, 1), (size, 5), (size, 0), (2, 3, size, 9), (0, size, 2)]:
        assert_like_dense(
            lambda v, x: _kernels.matmul(placed, v, x, transpose),
            lambda v, x: matrix(v) @ x,
            values,
            draw(*shape, dtype=dtype).to(device),
        )
    for shape in [(size,), (5, size), (2, 35, size), (0, size)]:
        assert_like_dense(
            lambda v, x: linear(placed, v, x, transpose),
            lambda v, x: x @ matrix(v).T,
            values,
            draw(*shape, dtype=dtype).to(device),
        )


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("name", PATTERNS)
def test_every_kind_of_pattern(name, transpose):
    assert_products_like_dense(PATTERNS[name](), torch.float32, transpose)


@pytest.mark.parametrize("dtype", FLOATING + COMPLEX)
def test_every_dtype(dtype):
    assert_products_like_dense(scattered(7, 5), dtype, False)
    assert_products_like_dense(ring(), dtype, True)


@pytest.mark.parametrize("transpose", [False, True])
def test_several_padded_panels(monkeypatch, transpose):
    monkeypatch.setattr(panels, "_PANEL_WORK", 1)
    assert_products_like_dense(scattered(30, 40, 0.8), torch.float32, transpose)


@pytest.mark.parametrize("pattern", [scattered(7, 5), ring()], ids=["scattered", "ring"])
def test_the_route_that_cuda_takes(monkeypatch, pattern):
    monkeypatch.setitem(panels.PREFERRED, "cpu", cusparse)
    monkeypatch.setattr(panels, "_is_cpu_vector", lambda x, extent: False)
    assert_products_like_dense(pattern, torch.float32, False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_the_route_that_other_devices_take(monkeypatch, dtype):
    monkeypatch.setattr(csr, "covers", lambda *arguments: False)
    monkeypatch.setattr(gather, "CHUNK_ELEMENTS", 16)
    assert_products_like_dense(scattered(7, 5), dtype, False)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("dtype", FLOATING + COMPLEX)
def test_on_cuda(dtype):
    assert_products_like_dense(scattered(7, 5), dtype, False, "cuda:0")
    assert_products_like_dense(ring(), dtype, True, "cuda:0")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128])
@pytest.mark.parametrize("name", PATTERNS)
def test_sampled(name, dtype):
    pattern = PATTERNS[name]()
    for width in (0, 1, 5):
        assert_like_dense(
            lambda a, b: _kernels.sampled(pattern, a, b),
            lambda a, b: at_entries(pattern, a @ b.T),
            *(draw(size, width, dtype=dtype) for size in pattern.shape),
        )


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("pattern", [scattered(7, 5), ring()], ids=["scattered", "ring"])
def test_integers_are_exact_and_wrap_as_dense_ones_do(pattern, dtype):
    values = draw(pattern.nnz, dtype=dtype) + torch.iinfo(dtype).max // 3
    a, b = (draw(size, 3, dtype=dtype) for size in pattern.shape)
    matrix = dense(pattern, values)
    torch.testing.assert_close(_kernels.matmul(pattern, values, b), matrix @ b)
    torch.testing.assert_close(linear(pattern, values, a.T, True), a.T @ matrix)
    torch.testing.assert_close(linear(pattern, values, a[:, 0], True), a[:, 0] @ matrix)
    torch.testing.assert_close(_kernels.sampled(pattern, a, b), at_entries(pattern, a @ b.T))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_accumulate_in_float32(dtype):
    ones = torch.ones(4096, dtype=dtype)  # In either type, 2048 + 1 is 2048.
    assert _kernels.matmul(from_mask(torch.ones(1, 4096)), ones, ones).item() == 4096


LAYOUTS = {
    "strided": lambda t: torch.stack([t, t], -1)[..., 0],
    "expanded": lambda t: t[:1].expand_as(t),
    "conjugated": lambda t: t.conj(),
    "negated": torch._neg_view,
    "known zero": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("name", LAYOUTS)
def test_operands_that_do_not_lie_in_memory_as_they_read(name, dtype):
    pattern = ring()
    odd = [LAYOUTS[name](draw(*shape, dtype=dtype)) for shape in [(5,), (5, 5), (5, 5)]]
    values, x, y = (torch.empty(t.shape, dtype=dtype).copy_(t) for t in odd)
    torch.testing.assert_close(_kernels.matmul(pattern, *odd[:2]), dense(pattern, values) @ x)
    torch.testing.assert_close(_kernels.sampled(pattern, *odd[1:]), at_entries(pattern, x @ y.T))
    leaves = values.requires_grad_(), x.requires_grad_()
    torch.testing.assert_close(
        torch.autograd.grad(linear(pattern, *leaves), leaves, odd[2]),
        torch.autograd.grad(x @ dense(pattern, values).T, leaves, y),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [1, 3, 20])
@pytest.mark.parametrize("transpose", [False, True])
def test_only_stored_entries_meet_inf_and_nan(transpose, width, dtype):
    pattern = from_mask(torch.eye(4))
    values = torch.tensor([0, 2, 2, 2], dtype=dtype, requires_grad=True)
    x = torch.tensor([math.inf, math.inf, math.nan, 1], dtype=dtype)[:, None].repeat(1, width)
    result = _kernels.matmul(pattern, values, x.requires_grad_(), transpose)
    result.backward(x.detach())
    for got in (result, x.grad):
        torch.testing.assert_close(got, values[:, None] * x, equal_nan=True)
    torch.testing.assert_close(values.grad, (x * x).sum(1), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("pattern", [scattered(3, 4), ring(3)], ids=["scattered", "ring"])
def test_second_derivatives(pattern, dtype):
    values = draw(pattern.nnz, dtype=dtype).requires_grad_()
    a, b = (draw(size, 2, dtype=dtype).requires_grad_() for size in pattern.shape)
    for function, operands in [
        (lambda v, x: _kernels.matmul(pattern, v, x), (values, b)),
        (lambda v, x: linear(pattern, v, x.T, True), (values, a)),
        (lambda a, b: _kernels.sampled(pattern, a, b), (a, b)),
    ]:
        assert gradcheck(function, operands, fast_mode=True)
        assert gradgradcheck(function, operands, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(5,), (5, 5), (1, 5, 1), (2, 5, 5)])
def test_results_can_be_changed_in_place(shape, dtype):
    pattern = ring()
    assert_like_dense(
        lambda v, x: _kernels.matmul(pattern, v, x).mul_(2),
        lambda v, x: 2 * dense(pattern, v) @ x,
        draw(5, dtype=dtype),
        draw(*shape, dtype=dtype),
    )
    assert_like_dense(
        lambda a, b: _kernels.sampled(pattern, a, b).mul_(2),
        lambda a, b: 2 * at_entries(pattern, a @ b.T),
        *draw(2, 5, 3, dtype=dtype),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_autocast_changes_nothing(dtype):
    with torch.autocast("cpu", torch.bfloat16):
        assert_products_like_dense(scattered(7, 5), dtype, False)
