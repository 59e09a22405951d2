"""A graph keeps the meaning of its source on every rank."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter
from sparsemod.distributed import distribute
from tests.distributed.launch import on_ranks
from tests.distributed.models import mesh_of
from tests.helpers import ring


class Means(nn.Module):
    def __init__(self, trains):
        super().__init__()
        self.graph = SparseParameter(Sparse.from_dense(ring(), has_value=False), trains)
        self.scale = nn.Parameter(torch.ones(5))

    def forward(self):
        return self.graph.fill_diag(3.0).mean(1) * self.scale


@pytest.mark.parametrize("trains", [False, True])
@on_ranks(2)
def test_fully_sharded_graph_keeps_its_record(trains):
    twin = Means(trains)
    model, expected = fully_shard(copy.deepcopy(twin), mesh=mesh_of()), [2 if trains else 1] * 5
    for assign in (False, True):
        model.load_state_dict(model.state_dict(), assign=assign)
        assert model().tolist() == twin().tolist() == expected
        model().sum().backward()
    assert model.graph.has_value() == model.graph.full_tensor().has_value() == trains
    assert_close(model.graph.detach().full_tensor().mean(), torch.tensor(1.0))
    assert not distribute(Sparse.from_dense(ring(), False), mesh_of()).full_tensor().has_value()
