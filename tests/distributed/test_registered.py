"""What `register_sparse` has converted never gives way to rank 0's under DDP."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

from sparsemod import (
    PatternMismatchError,
    Sparse,
    SparseBuffer,
    SparseParameter,
    UnregisteredSparseWarning,
    register_sparse,
)
from tests.distributed.launch import on_ranks
from tests.helpers import Layer, assert_holds, holder, ring

GRAPHS = {
    "other_pattern": lambda rank: ring(shift=1 + rank),
    "other_values": lambda rank: ring() * (1 + rank),
    "other_shape": lambda rank: ring(5 + rank),
}
each_difference = pytest.mark.parametrize("difference", GRAPHS)


class Network(nn.Module):
    def __init__(self, graph):
        super().__init__()
        self.graph, self.inner = graph, holder(graphs=[graph, 2 * graph])
        self.linear = nn.Linear(2, 1, dtype=torch.float64)
        self.register_buffer("rank", torch.tensor(dist.get_rank()))  # DDP syncs it in each pass.

    def forward(self):
        x = torch.arange(2.0 * self.graph.shape[0], dtype=torch.float64).view(-1, 2)
        return (self.inner.graphs[1] @ (self.graph @ self.linear(x))).square().sum()


def assert_trains_on_own_graphs(ddp, graph_of):
    rank, model = dist.get_rank(), ddp.module
    references = [Network(graph_of(each)) for each in range(2)]
    for reference in references:
        reference.linear.load_state_dict(model.linear.state_dict())
        reference().backward()
    for _ in range(2):
        model.zero_grad()
        ddp().backward()
    assert_close(model.linear.weight.grad, sum(each.linear.weight.grad for each in references) / 2)
    assert_holds(model.graph, graph_of(rank))
    assert model.rank == 0 and not hasattr(model, "_ddp_params_and_buffers_to_ignore")


@each_difference
@on_ranks(2)
def test_each_rank_keeps_its_graph(difference):
    def assigned(model):
        model.load_state_dict(model.state_dict(), assign=True)
        return model

    def swapped(model):
        kept, model.graph = model.graph, Sparse(ring())
        model.graph = kept
        return model

    def pickled(model):
        return pickle.loads(pickle.dumps(model))

    def cast(model):
        return copy.deepcopy(model).float().double()

    for treat in (register_sparse, assigned, swapped, cast, lambda m: swapped(pickled(m))):
        model = register_sparse(Network(GRAPHS[difference](dist.get_rank()).to_sparse()))
        assert_trains_on_own_graphs(DDP(treat(model)), GRAPHS[difference])


@each_difference
@on_ranks(2)
def test_each_rank_keeps_a_graph_that_is_converted_after_wrapping(difference):
    with pytest.warns(UnregisteredSparseWarning, match="persistent=False"):
        ddp = DDP(Network(GRAPHS[difference](dist.get_rank()).to_sparse()))
    ddp().backward()
    assert_trains_on_own_graphs(register_sparse(ddp), GRAPHS[difference])


@on_ranks(2)
def test_graphs_may_part_later():
    ddp = DDP(register_sparse(Network(ring().to_sparse()), persistent=False))
    ddp().backward()
    ddp.module.graph.mul_(1 + dist.get_rank())
    ddp.module.inner.graphs[1].mul_(1 + dist.get_rank())
    assert_trains_on_own_graphs(ddp, GRAPHS["other_values"])


@on_ranks(2)
def test_buffers_of_the_user_are_synced_and_the_ignore_list_holds():
    mine = ring(shift=1 + dist.get_rank())
    model = Network(mine.to_sparse())
    model.own, model.ignored = SparseBuffer(mine), SparseBuffer(mine)
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["ignored"])
    register_sparse(model).graph = SparseBuffer(mine)
    DDP(model.float())
    for tensor in (model.own, model.graph):
        assert_holds(tensor, ring())
    for tensor in (model.ignored, model.inner.graphs[0]):
        assert_holds(tensor, mine)
    assert model._ddp_params_and_buffers_to_ignore == ["ignored"]


@each_difference
@on_ranks(2)
def test_parameter_that_differs_is_refused(difference):
    mine = GRAPHS[difference](dist.get_rank())
    model = register_sparse(holder(layer=Layer(mine.to_sparse().requires_grad_())))
    with pytest.raises(PatternMismatchError, match=r"`layer\.W`.*SparseParameter.*ignore list"):
        DDP(model)
    assert_holds(model.layer.W, mine)


@on_ranks(2)
def test_ways_out_for_a_parameter():
    mine = ring(shift=1 + dist.get_rank())
    assert_holds(DDP(register_sparse(Layer(SparseParameter(mine)))).module.W, ring())
    model = register_sparse(holder(layer=Layer(mine.to_sparse().requires_grad_())))
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["layer.W"])
    assert_holds(DDP(model).module.layer.W, mine)


@on_ranks(2)
def test_parameter_that_agrees_has_its_gradients_averaged():
    ddp, dense = DDP(register_sparse(Layer(ring().to_sparse().requires_grad_()))), ring()
    x = torch.randn(2, 5, dtype=torch.float64)
    ddp(x[dist.get_rank()]).sum().backward()
    (Layer(dense.requires_grad_())(x).sum() / 2).backward()
    assert_close(ddp.module.W.grad.to_dense(), dense.grad * (dense != 0))
