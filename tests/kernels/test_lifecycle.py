"""What the kernels keep, what they allocate, and the settings that they must survive."""

import gc
import weakref

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from sparsemod import _kernels
from sparsemod._kernels.portable import gather
from tests.kernels.oracle import (
    assert_like_dense,
    dense,
    dense_reduce,
    draw,
    linear,
    ring,
    scattered,
)

pytestmark = pytest.mark.usefixtures("backend")


def everything(pattern, values, x):
    reduced = sum(_kernels.reduce_matmul(pattern, values, x, name) for name in ("mean", "max"))
    return _kernels.matmul(pattern, values, x) + linear(pattern, values, x.T).T + reduced


def assert_trains(pattern, function=everything):
    assert_like_dense(
        lambda v, x: function(pattern, v, x).contiguous(),
        lambda v, x: (
            2 * dense(pattern, v) @ x + sum(dense_reduce(pattern, v, x, r) for r in ("mean", "max"))
        ),
        draw(pattern.nnz),
        draw(pattern.shape[1], 5),
    )


def test_training_after_inference_mode():
    pattern = ring()
    with torch.inference_mode():
        everything(pattern, draw(5), draw(5, 5))
        _kernels.matmul(pattern, draw(5), draw(5, 5), transpose=True)
    assert_trains(pattern)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(use_reentrant):
    pattern, leaves = ring(), (draw(5).requires_grad_(), draw(5, 5).requires_grad_())
    expected = torch.autograd.grad(everything(pattern, *leaves).square().sum(), leaves)
    checkpoint(everything, pattern, *leaves, use_reentrant=use_reentrant).square().sum().backward()
    torch.testing.assert_close(tuple(leaf.grad for leaf in leaves), expected)


def test_another_default_device_and_dtype():
    pattern, values, x = ring(), draw(5), draw(5, 5)
    expected = everything(ring(), values, x)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            result = everything(pattern, values, x)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(result, expected)


def test_indices_may_move_to_shared_memory():
    pattern = scattered(7, 5)
    assert_trains(pattern)
    pattern.indices.share_memory_()
    assert_trains(pattern)


def test_saved_tensor_hooks_see_only_what_is_needed():
    pattern, values, x, saved = ring(), draw(5), draw(5, 2), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda t: t):
        _kernels.matmul(pattern, values, x.clone().requires_grad_())
        _kernels.matmul(pattern, values.requires_grad_(), x)
    assert saved == [values.shape, x.shape]


def test_the_gradient_of_the_values_alone_builds_no_transpose():
    pattern = scattered(7, 5)
    result = _kernels.matmul(pattern, draw(pattern.nnz).requires_grad_(), draw(5, 3))
    before = len(pattern.tensors())
    result.sum().backward()
    assert len(pattern.tensors()) == before


def test_values_swapped_before_backward_raise():
    values, x = draw(5).requires_grad_(), draw(5, 5).requires_grad_()
    result = _kernels.matmul(ring(), values, x)
    values.data = draw(2)
    with pytest.raises(RuntimeError, match="one value per entry"):
        result.sum().backward()


def test_dropping_the_pattern_frees_its_caches_without_gc():
    pattern = ring()
    gc.disable()
    try:
        assert_trains(pattern)
        held = [weakref.ref(tensor) for tensor in pattern.tensors()]
        del pattern
        assert len(held) > 3
        assert all(reference() is None for reference in held)
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.complex64, torch.int32])
def test_no_allocation_is_as_large_as_m_by_n_or_nnz_by_k(monkeypatch, backend, dtype):
    if backend == "triton" and dtype is not torch.float32:
        pytest.skip("the interpreter is slow, and allocates alike in each dtype")
    monkeypatch.setattr(gather, "CHUNK_ELEMENTS", 1 << 16)
    size, width, is_trained = 2000, 32, dtype != torch.int32
    pattern = scattered(size, size, 0.02)
    values, x = (
        draw(*shape, dtype=dtype).requires_grad_(is_trained)
        for shape in [(pattern.nnz,), (size, width)]
    )
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = _kernels.matmul(pattern, values, x) + linear(pattern, values, x.T).T
        result += _kernels.reduce_matmul(pattern, values, x, "mean" if dtype.is_complex else "max")
        if is_trained:
            result.backward(result.detach())
    largest = max(event.self_cpu_memory_usage for event in profiler.events())
    assert 0 < largest < min(size * size, pattern.nnz * width)  # Even at one byte an element.


@pytest.mark.parametrize("left", [0, 8])
@pytest.mark.parametrize(
    "layout", [torch.clone, lambda x: x.T, lambda x: x.half(), lambda x: torch.cat([x, x])[5:]]
)
@pytest.mark.parametrize("freed", [0, 1])
def test_operand_without_its_memory_raises(freed, layout, left):
    x = layout(draw(5, 5)).requires_grad_()
    operands = draw(5, dtype=x.dtype).requires_grad_(), x
    result = _kernels.matmul(ring(), *operands)
    operands[freed].untyped_storage().resize_(left)
    for call in (
        lambda: _kernels.matmul(ring(), *operands),
        lambda: _kernels.reduce_matmul(ring(), *operands, "max"),
        lambda: _kernels.reduce_matmul(ring(), *operands, "mean"),
        lambda: result.sum().backward(),
    ):
        with pytest.raises(RuntimeError, match=f"resized to {left}"):
            call()
