import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

from sparsemod import PatternMismatchError, prune_
from tests.distributed.launch import on_ranks
from tests.test_calibration import correlated, mlp


@on_ranks(2)
def test_ranks_get_the_weights_of_rank_zero_and_fail_together():
    model, rank = nn.Sequential(mlp(), nn.BatchNorm1d(16)), dist.get_rank()
    ddp, twin, batches = DDP(model), copy.deepcopy(model), correlated(3, 20, 16)
    optimizer = torch.optim.SGD(ddp.parameters(), 0.1, momentum=0.9)
    with pytest.raises(ValueError, match="inf or NaN"):
        prune_(ddp, 0.5, calibration=batches / (1 - rank))
    with pytest.raises(PatternMismatchError, match="calibration"):
        prune_(ddp, 0.5, calibration=None if rank else batches)
    for sparsity, target in ((0.4, ddp), (0.7, model)):
        twin.load_state_dict(model.state_dict())
        prune_(target, sparsity, calibration=batches[2 * rank :], optimizer=optimizer)
        prune_(twin, sparsity, calibration=batches)
        assert_close(model[0].state_dict(), twin[0].state_dict())
        ddp(batches[rank]).pow(3).sum().backward()
        optimizer.step()
        mean = model[0][0].weight.values().detach() / 2
        dist.all_reduce(mean)
        assert_close(model[0][0].weight.values(), mean)
