"""Ranks in a rendezvous notice a dead one, wait for a slow one, and leave no litter."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from sparsemod import PatternMismatchError, Sparse, SparseParameter, prune_, rewire_, set_pattern_
from tests.distributed.launch import World, on_ranks
from tests.helpers import Layer, ring


def wrapped():
    return DDP(nn.Sequential(Layer(SparseParameter(ring()))))


def load_and_step(ddp):
    ddp.module[0].W.data = Sparse(ring(shift=2))
    ddp(ring())


CHANGES = {
    "rewire_": lambda ddp: rewire_(ddp, 0.4),
    "prune_": lambda ddp: prune_(ddp, 0.9),
    "set_pattern_": lambda ddp: set_pattern_(ddp.module[0].W, ring(shift=2).nonzero().T),
    "load": load_and_step,
}


@on_ranks(3)
def lose_the_last_rank(has_met):
    ddp = wrapped()
    if has_met:
        rewire_(ddp, 0.4)
    dist.barrier()
    if dist.get_rank() == 2:
        os._exit(0)
    for change in CHANGES.values() if dist.get_rank() == 0 else ():
        began = time.monotonic()
        with pytest.raises(PatternMismatchError, match="another rank has died"):
            change(ddp)
        assert time.monotonic() - began < 20  # The group's timeout is 180 s.


@pytest.mark.parametrize("has_met", [False, True])
def test_dead_rank_is_noticed_while_another_is_still_awaited(has_met):
    world = World(3, with_rpc=False)
    try:
        for pipe in world.pipes:
            pipe.send((__name__, "lose_the_last_rank", {"has_met": has_met}))
        assert world.pipes[0].poll(90) and world.pipes[0].recv() is None
    finally:
        world.close()


@on_ranks(2)
def test_slow_rank_is_awaited_and_messages_still_arrive():
    ddp, message = wrapped(), torch.tensor([float(dist.get_rank())])
    time.sleep(2.5 * dist.get_rank())
    rewire_(ddp, 0.4)
    dist.send(message, 0) if dist.get_rank() else dist.recv(message, 1)
    assert message == 1
    ddp(ring()).sum().backward()


@on_ranks(2)
def test_rewiring_does_not_fill_the_store():
    ddp, store, counts = wrapped(), dist.distributed_c10d._get_default_store(), []
    for _ in range(2):
        for _ in range(10):
            rewire_(ddp, 0.4)
            ddp(ring()).sum().backward()
        dist.barrier()
        counts.append(store.num_keys())
        dist.barrier()
    assert counts[1] == counts[0]
