"""Collectives, FSDP and distributed checkpoints."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from sparsemod import PatternMismatchError, Sparse, SparseParameter
from tests.distributed.launch import on_ranks
from tests.helpers import Layer, assert_holds, masked, ring


@on_ranks(2)
def test_collectives_move_the_values():
    def mine():
        return Sparse(ring() * (1 + dist.get_rank()))

    dist.all_reduce(total := mine())
    assert_holds(total, 3 * ring())
    dist.broadcast(second := mine(), src=1)
    assert_holds(second, 2 * ring())
    dist.all_gather(both := [mine(), mine()], mine())
    assert_holds(both[0], ring())
    assert_holds(both[1], 2 * ring())


@pytest.mark.parametrize("more", [0, 1])
@on_ranks(2)
def test_other_patterns_raise_on_every_rank(more):
    mine = ring(shift=2) + more * ring() if dist.get_rank() else ring()
    for collective in (dist.all_reduce, lambda tensor: dist.broadcast(tensor, 0)):
        with pytest.raises(PatternMismatchError, match="ranks disagree"):
            collective(Sparse(mine))


@on_ranks(2)
def test_objects_arrive_whole():
    dist.all_gather_object(both := [None, None], Sparse(ring(shift=dist.get_rank())))
    for shift, tensor in enumerate(both):
        assert_holds(tensor, ring(shift=shift))


@on_ranks(2)
def test_point_to_point_is_refused():
    for call in (dist.send, dist.recv):
        with pytest.raises(NotImplementedError, match="send_object_list"):
            call(Sparse(ring()), 1 - dist.get_rank())


def shard(api, model, ignored):
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    if api == "fully_shard":
        mesh = init_device_mesh("cpu", (2,))
        return fsdp.fully_shard(model, mesh=mesh, ignored_params=set(ignored))
    cpu = torch.device("cpu")
    return fsdp.FullyShardedDataParallel(model, ignored_states=ignored or None, device_id=cpu)


@on_ranks(2)
def test_fsdp1_refuses():
    with pytest.raises(NotImplementedError, match="`W`.*ignored parameter"):
        shard("FullyShardedDataParallel", Layer(SparseParameter(ring())), [])


@pytest.mark.parametrize("api", ["fully_shard", "FullyShardedDataParallel"])
@on_ranks(2)
def test_fsdp_leaves_an_ignored_sparse_parameter(api):
    W, reference = SparseParameter(ring()), Layer(masked(ring()))
    x = torch.randn(3, 5, dtype=torch.float64)
    output = shard(api, Layer(W), [W])(x)
    output.sum().backward()
    reference(x).sum().backward()
    assert_close(output, reference(x))
    assert_close(W.grad.values(), reference.W.grad[ring() != 0])


@on_ranks(2)
def test_distributed_checkpoint_of_a_wrapped_model(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    saved, fresh = (
        torch.nn.parallel.DistributedDataParallel(Layer(SparseParameter(ring(shift=shift))))
        for shift in (1, 2)
    )
    checkpoint.save(get_model_state_dict(saved), checkpoint_id=tmp_path)
    checkpoint.load(state := get_model_state_dict(fresh), checkpoint_id=tmp_path)
    set_model_state_dict(fresh, state)
    assert_holds(fresh.module.W, ring())


@on_ranks(2)
def test_full_state_dict_is_broadcast_whole():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    model, source = Layer(SparseParameter(ring())), ring(shift=2) + ring(shift=3)
    state = {} if dist.get_rank() else Layer(SparseParameter(source)).state_dict()
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, state, options=options)
    assert_holds(model.W, source)
    state = model.state_dict()
    del state["W.indices"]
    with pytest.raises(RuntimeError, match="W.indices"):
        set_model_state_dict(model, state, options=StateDictOptions(full_state_dict=True))


@on_ranks(2)
def test_calls_below_the_public_collectives():
    group, W = dist.group.WORLD, Sparse(ring() * (1 + dist.get_rank()))
    group.allreduce([W]).wait()
    assert_holds(W, 3 * ring())
    dist._broadcast_coalesced(group, [W.mul_(dist.get_rank() + 1)], 1024, 1)
    assert_holds(W, 6 * ring())
    with pytest.raises(PatternMismatchError, match="ranks disagree"):
        dist._broadcast_coalesced(group, [Sparse(ring(shift=dist.get_rank()))], 1024, 0)


@on_ranks(2)
def test_dtensor_refuses_a_sparse_local_tensor():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor

    with pytest.raises(NotImplementedError, match="from_local.*values"):
        DTensor.from_local(Sparse(ring()), init_device_mesh("cpu", (2,)))


@on_ranks(2)
def test_model_averaging_takes_one_pattern_only():
    from torch.distributed.algorithms.model_averaging.utils import (
        average_parameters_or_parameter_groups as average,
    )

    def trained(matrix):
        model = Layer(SparseParameter(matrix))
        model(ring()).sum().backward()  # Only what has a gradient is averaged.
        return model

    model = trained(ring() * (1 + 2 * dist.get_rank()))
    model.bias.data.fill_(dist.get_rank())
    average(model.parameters(), None)
    assert_holds(model.W, 2 * ring())
    assert model.bias.tolist() == [0.5] * 5
    with pytest.raises(PatternMismatchError):
        average(trained(ring(shift=1 + dist.get_rank())).parameters(), None)
