"""A product of a kind that has run before takes a short way, which must notice all that differs."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from sparsemod import Sparse, SparseParameter, _native, set_pattern_
from tests.helpers import ring


@pytest.fixture(params=["ring", "bitmap"])
def warm(request):
    """A frozen weight that has been multiplied by x, its dense twin, and x."""
    dense = ring().float() if request.param == "ring" else torch.randn(140, 140).relu()
    W, x = SparseParameter(dense, requires_grad=False), torch.randn(2, len(dense))
    F.linear(x, W)
    return W, dense, x


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(_native.library is None, reason="needs the native kernels")
def test_it_makes_no_view_of_the_values(warm):
    W, dense, x = warm
    with torch.profiler.profile() as profiler:
        result = F.linear(x, W)
    assert_near(result, x @ dense.T)
    assert {event.name for event in profiler.events()} <= {"aten::new_empty", "aten::empty"}


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.T.contiguous().T,
        lambda x: torch.cat([x, 2 * x])[2:],
        lambda x: x[:1].expand_as(x),
        torch._neg_view,
        lambda x: torch._efficientzerotensor(x.shape),
        lambda x: x.to_sparse(),
    ],
)
def test_other_forms_of_x(warm, change):
    W, dense, x = warm
    assert_near(F.linear(change(x), W).to_dense(), change(x).to_dense().clone() @ dense.T)


@pytest.mark.parametrize(
    "change",
    [lambda v: torch.cat([v, 2 * v])[len(v) :], lambda v: v[:1].expand_as(v), torch._neg_view],
)
def test_other_forms_of_the_values(warm, change):
    W, _, x = warm
    other = W.with_values(change(W.values()))
    assert_near(F.linear(x, other), x @ other.to_dense().T)


def test_writes_and_new_patterns(warm):
    W, dense, x = warm
    W.mul_(3)
    assert_near(F.linear(x, W), 3 * x @ dense.T)
    set_pattern_(W, W.indices().flip(0), fill=1)
    assert_near(F.linear(x, W), x @ W.to_dense().T)


@pytest.mark.parametrize("freed", [0, 1])
def test_freed_memory_raises(warm, freed):
    W, _, x = warm
    (W, x)[freed].untyped_storage().resize_(4)
    with pytest.raises(RuntimeError, match="storage"):
        F.linear(x, W)


def test_half_precision_with_a_bias_lets_no_other_dtype_in(warm):
    _, dense, x = warm
    W, bias = Sparse(dense.bfloat16()), torch.randn(len(dense)).bfloat16()
    expected = F.linear(x.bfloat16().float(), W.to_dense().float(), bias.float()).bfloat16()
    for _ in range(2):
        assert_close(F.linear(x.bfloat16(), W, bias), expected)
    with pytest.raises(RuntimeError, match="same dtype"):
        F.linear(x, W, bias)


def test_whatever_records_it_still_does(warm):
    W, dense, x = warm
    with torch.autocast("cpu"):
        assert F.linear(x, W).dtype is torch.bfloat16
    with FlopCounterMode(display=False) as counter:
        F.linear(x, W)
    assert counter.get_total_flops() == 2 * len(x) * W.nnz()
    with torch.no_grad(), forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, 2 * x), W)).tangent
    assert_near(tangent, 2 * x @ dense.T)
    assert F.linear(x.clone().requires_grad_(), W).requires_grad
    assert F.linear(x, W.requires_grad_()).requires_grad
