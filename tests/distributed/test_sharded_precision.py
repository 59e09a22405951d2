"""A sharded matrix rounds after the sum over the ranks, and loads either kind of digest."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.testing import assert_close

from sparsemod import Sparse
from sparsemod.distributed import distribute
from tests.distributed.launch import on_ranks
from tests.helpers import holder, ring


def sharded(dense):
    return distribute(Sparse(dense), init_device_mesh("cpu", (dist.get_world_size(),)))


@on_ranks(2)
def test_half_precision_is_rounded_last():
    W = sharded(torch.tensor([[40000, 40000, -32000, -32000]]).half())
    ones, bias = (
        DTensor.from_local(each.half(), W.device_mesh, [Replicate()])
        for each in (torch.ones(4), torch.tensor([-60000]))
    )
    for result, expected in (
        (W @ ones, 16000),
        (W.sum(1), 16000),
        (F.linear(5 * ones, W, bias), 20000),
    ):
        assert_close(result.full_tensor(), torch.tensor([expected]).half())


@on_ranks(2)
def test_averages_and_integer_digests():
    def model(dense):
        return holder(W=nn.Parameter(sharded(dense.bfloat16())))

    def mean(first, second):
        return {
            key: (part.bfloat16() + second[key].bfloat16()) / 2
            if part.is_floating_point()
            else part
            for key, part in first.items()
        }

    first, same, other = (model(each).state_dict() for each in (ring(), 3 * ring(), ring(shift=2)))
    target = model(ring(shift=3))
    target.load_state_dict(mean(first, same))
    assert_close(target.W.full_tensor().to_dense(), 2 * ring().bfloat16())
    with pytest.raises(RuntimeError, match="different patterns"):
        target.load_state_dict(mean(first, other))
    target.load_state_dict(other | {"W.digest": other["W.digest"].long()})
    assert_close(target.W.full_tensor().to_dense(), ring(shift=2).bfloat16())
