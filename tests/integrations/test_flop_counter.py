"""``FlopCounterMode`` counts for a sparse weight its share of what it counts for the dense one."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from sparsemod import SparseParameter
from tests.helpers import ring, run_python, scattered

FILTERS = scattered(6, 24).view(6, 4, 3, 2)
CASES = {
    "ring": (ring(), (5, 5), torch.matmul),
    "linear": (scattered(130, 150, 0.5), (2, 3, 150), lambda W, x: F.linear(x, W)),
    "from the right": (scattered(7, 4), (3, 7), lambda W, x: x @ W),
    "experts": (scattered(300, 128, 0.6).view(2, 150, 128), (2, 128, 3), torch.bmm),
    "convolution": (FILTERS, (2, 4, 7, 6), lambda W, x: F.conv2d(x, W, None, 2, 1)),
    "transposed": (FILTERS, (2, 6, 4, 5), lambda W, x: F.conv_transpose2d(x, W, None, 2)),
}


def flops(function, W, x):
    with FlopCounterMode(display=False) as counter:
        y = function(W, x)
        forward = counter.get_total_flops()
        y.sum().backward()
    return forward, counter.get_total_flops() - forward


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_forward_and_backward(name, is_frozen):
    dense, shape, function = CASES[name]
    x, W = torch.randn(shape, dtype=dense.dtype, requires_grad=True), SparseParameter(dense)
    ours, theirs = (flops(function, A.requires_grad_(not is_frozen), x) for A in (W, dense.clone()))
    assert [each * dense.numel() for each in ours] == [each * W.nnz() for each in theirs]


@pytest.mark.slow
def test_a_counter_that_is_older_than_the_first_pattern():
    code = """if True:
        import sparsemod, torch
        from torch.utils.flop_counter import FlopCounterMode
        with FlopCounterMode(display=False) as counter:
            sparsemod.Sparse(torch.eye(5)) @ torch.ones(5, 3)
        print(counter.get_total_flops())"""
    assert int(run_python("-c", code)) == 30
