"""ZeroRedundancyOptimizer, which keeps each parameter's state on one rank."""

import pytest
import torch
import torch.distributed as dist

from sparsemod import Sparse, set_pattern_
from tests.distributed.launch import on_ranks
from tests.distributed.test_ddp import assert_trains_alike, pair, sgd
from tests.helpers import masked, ring

each_storage = pytest.mark.parametrize("as_view", [False, True])


def zero(ddp, as_view):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    options = {"parameters_as_bucket_view": as_view, "lr": 0.1, "momentum": 0.9}
    return ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.SGD, **options)


def consolidated(optimizer):
    optimizer.consolidate_state_dict()
    dist.broadcast_object_list(state := [None if dist.get_rank() else optimizer.state_dict()])
    return state[0]


@each_storage
@on_ranks(2)
def test_training_equals_one_process(as_view):
    ddp, reference = pair("other_nnz")
    assert_trains_alike(ddp, reference, zero(ddp, as_view))


@each_storage
@on_ranks(2)
def test_resuming_and_then_rewiring(as_view):
    ddp, reference = pair()
    first, theirs = zero(ddp, as_view), sgd(reference.parameters())
    assert_trains_alike(ddp, reference, first, theirs)
    (optimizer := zero(ddp, as_view)).load_state_dict(consolidated(first))
    assert_trains_alike(ddp, reference, optimizer, theirs)

    set_pattern_(ddp.module.W, Sparse(ring(shift=2)).indices(), fill=0.5, optimizer=optimizer)
    reference.W = masked((ring(shift=2) != 0).double() / 2)
    theirs.param_groups[0]["params"][0] = reference.W  # With no momentum yet, as new entries have.
    assert_trains_alike(ddp, reference, optimizer, theirs)
