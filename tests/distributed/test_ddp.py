"""DistributedDataParallel over gloo. The reference is one process with a masked dense matrix."""

import copy
import datetime
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sparsemod import (
    PatternMismatchError,
    Sparse,
    SparseBuffer,
    SparseParameter,
    UnregisteredSparseWarning,
    set_pattern_,
)
from tests.distributed.launch import on_ranks
from tests.helpers import Layer, assert_holds, cube, holder, masked, ring, scattered, vector_valued

# What each rank draws.
DRAWS = {
    "other_nnz": lambda rank: scattered(density=0.3 + 0.2 * rank, seed=rank),
    "rings": lambda rank: ring(shift=1 + rank),
    "same_pattern": lambda rank: ring() * (1 + rank),
    "first_is_empty": lambda rank: ring() * rank,
}
each_draw = pytest.mark.parametrize("draw", DRAWS)


def batch(step, width):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(6, width, dtype=torch.float64, generator=generator)


def my_part(whole):
    return whole.chunk(dist.get_world_size())[dist.get_rank()]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def pair(draw="rings", **options):
    """This rank's wrapped sparse model, and the dense model that all ranks should follow."""
    model = Layer(SparseParameter(DRAWS[draw](dist.get_rank())))
    return DDP(model, **options), Layer(masked(DRAWS[draw](0)))


def assert_trains_alike(ddp, reference, optimizer=None, theirs=None, forward=None, **tolerance):
    optimizers = optimizer or sgd(ddp.parameters()), theirs or sgd(reference.parameters())
    for number in range(4):
        x = batch(number, reference.W.shape[1])
        step(ddp if forward is None else forward, optimizers[0], my_part(x))
        step(reference, optimizers[1], x)
    assert_close(ddp.module.W.to_dense(), reference.W.data, **tolerance)
    assert_close(ddp.module.bias, reference.bias, **tolerance)


class Traffic(TorchDispatchMode):
    """Records the tensors that reach a collective."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():  # Pass the call on as C++ made it.
            if func.namespace == "c10d":
                self.tensors += [
                    torch.empty_like(t) for t in tree_leaves(args) if torch.is_tensor(t)
                ]
            return func(*args, **kwargs or {})


@each_draw
@on_ranks(2)
def test_two_ranks_equal_one_process(draw):
    assert_trains_alike(*pair(draw))


@each_draw
@on_ranks(3)
def test_three_ranks_equal_one_process(draw):
    assert_trains_alike(*pair(draw))


@each_draw
@on_ranks(2)
def test_every_role_adopts_rank_zero_pattern(draw):
    mine, first = DRAWS[draw](dist.get_rank()), DRAWS[draw](0)
    model = holder(
        trained=SparseParameter(mine),
        frozen=SparseParameter(mine, requires_grad=False),
        buffer=SparseBuffer(mine),
        counts=SparseBuffer((mine * 8).long(), persistent=False),
    )
    trained = model.trained
    DDP(model)
    assert model.trained is trained
    for tensor in (model.trained, model.frozen, model.buffer):
        assert_holds(tensor, first)
    assert_holds(model.counts, (first * 8).long())


@on_ranks(2)
def test_tensors_that_are_no_matrices_are_adopted():
    def mine(source):
        return source.to_dense().roll(dist.get_rank(), 1).to_sparse(source.sparse_dim())

    model = holder(a=SparseParameter(mine(cube())), b=SparseBuffer(mine(vector_valued())))
    DDP(model)
    assert_holds(model.a, cube())
    assert_holds(model.b, vector_valued())


@on_ranks(2)
def test_ignore_list_is_honoured():
    mine = DRAWS["other_nnz"](dist.get_rank())
    model = nn.Sequential(
        holder(own=SparseParameter(mine), shared=SparseParameter(mine), buffer=SparseBuffer(mine))
    )
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["0.own", "0.buffer"])
    DDP(model)
    assert_holds(model[0].own, mine)
    assert_holds(model[0].buffer, mine)
    assert_holds(model[0].shared, DRAWS["other_nnz"](0))


@on_ranks(3)
def test_subgroup_follows_its_own_first_rank():
    group, rank = dist.new_group([1, 2]), dist.get_rank()
    model = Layer(SparseParameter(DRAWS["other_nnz"](rank)))
    if rank:
        DDP(model, process_group=group)
    assert_holds(model.W, DRAWS["other_nnz"](min(rank, 1)))


@pytest.mark.parametrize("role", [SparseParameter, SparseBuffer])
@on_ranks(2)
def test_shapes_that_differ_raise_on_every_rank(role):
    wide = torch.cat([ring(), torch.zeros(5, dist.get_rank())], dim=1)
    with pytest.raises(RuntimeError, match=r"`W`.*\(5, 5\).*\(5, 6\)"):
        DDP(Layer(role(wide)))


@on_ranks(2, fresh=True)
def test_dense_on_one_rank_raises_on_every_rank():
    with pytest.raises(RuntimeError, match="`W` is sparse here|same model"):
        DDP(Layer(nn.Parameter(ring()) if dist.get_rank() else SparseParameter(ring())))


@on_ranks(2)
def test_buffer_replaced_later_must_agree():
    ddp = DDP(Layer(SparseBuffer(ring())))
    ddp.module.W = SparseBuffer(ring(shift=2) * (1 + dist.get_rank()))
    ddp(batch(0, 5)).sum().backward()
    assert_holds(ddp.module.W, ring(shift=2))
    ddp.module.W = SparseBuffer(ring(shift=dist.get_rank()))
    with pytest.raises(PatternMismatchError, match="disagree on `W`"):
        ddp(batch(0, 5))


@on_ranks(2)
def test_without_init_sync_nothing_is_adopted():
    ddp, _ = pair(init_sync=False)
    assert_holds(ddp.module.W, DRAWS["rings"](dist.get_rank()))


@on_ranks(2)
def test_a_step_moves_values_and_no_indices():
    with Traffic() as construction:
        ddp, _ = pair("other_nnz")
    assert {(type(t), t.layout) for t in construction.tensors} == {(torch.Tensor, torch.strided)}
    optimizer = sgd(ddp.parameters())
    for _ in range(2):  # DDP rebuilds its buckets once.
        step(ddp, optimizer, batch(0, 7))
    with Traffic() as traffic:
        step(ddp, optimizer, batch(0, 7))
    assert {(t.dtype, t.layout) for t in traffic.tensors} == {(torch.float64, torch.strided)}
    assert sum(t.nbytes for t in traffic.tensors) == 8 * (ddp.module.W.nnz() + 5)


@pytest.mark.parametrize(
    "option", ["gradient_as_bucket_view", "static_graph", "find_unused_parameters"]
)
@on_ranks(2)
def test_option(option):
    assert_trains_alike(*pair(**{option: True}))


@on_ranks(2)
def test_unused_sparse_parameter_gets_no_gradient():
    model = Layer(SparseParameter(ring()))
    model.unused = SparseParameter(scattered())
    assert_trains_alike(DDP(model, find_unused_parameters=True), Layer(masked(ring())))
    assert model.unused.grad is None


@on_ranks(2)
def test_no_sync_accumulates():
    ddp, reference = pair()
    with ddp.no_sync():
        ddp(my_part(batch(0, 5))).mean().backward()
    ddp(my_part(batch(1, 5))).mean().backward()
    for number in range(2):
        reference(batch(number, 5)).mean().backward()
    assert_close(ddp.module.W.grad.values(), reference.W.grad[ring() != 0])


@on_ranks(2)
def test_join_with_uneven_inputs():
    sparse = Layer(SparseParameter(DRAWS["rings"](dist.get_rank())))
    sparse.mask = SparseBuffer(scattered())
    models = DDP(sparse), DDP(Layer(masked(ring())))
    for model in models:
        optimizer = sgd(model.parameters())
        with Join([model]):
            for number in range(2 + 2 * dist.get_rank()):
                step(model, optimizer, my_part(batch(number, 5)))
    assert_close(models[0].module.W.to_dense(), models[1].module.W.data)


@on_ranks(2)
def test_fp16_compression_hook():
    ddp, reference = pair()
    ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    assert_trains_alike(ddp, reference, atol=1e-3, rtol=0)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers break the graph")
@on_ranks(2)
def test_compiled():
    ddp, reference = pair()
    assert_trains_alike(ddp, reference, forward=torch.compile(ddp, backend="aot_eager"))
    ddp, reference = pair()
    ddp.module.compile(backend="aot_eager", fullgraph=True)
    assert_trains_alike(ddp, reference)


class Bags(Layer):
    def __init__(self, weight):
        super().__init__(weight)
        table = torch.arange(40.0, dtype=torch.float64).view(8, 5).sin()
        self.bags = nn.EmbeddingBag.from_pretrained(table, freeze=False, sparse=True)

    def forward(self, x):
        return super().forward(self.bags(x.argsort(dim=1)[:, :2]))


@on_ranks(2)
def test_beside_sparse_gradients():
    ddp, reference = DDP(Bags(SparseParameter(ring()))), Bags(masked(ring()))
    assert_trains_alike(ddp, reference)
    assert_close(ddp.module.bags.weight, reference.bags.weight)


@on_ranks(2)
def test_state_dict_does_not_communicate():
    ddp, _ = pair()
    if dist.get_rank() == 0:
        with Traffic() as traffic:
            torch.save(ddp.cpu().state_dict(), io.BytesIO())
        assert not traffic.tensors


@on_ranks(2)
def test_copied_wrapper_trains():
    ddp, reference = pair()
    assert_trains_alike(copy.deepcopy(ddp), reference)


@on_ranks(2)
def test_rewiring_follows_rank_zero():
    ddp, reference = pair(gradient_as_bucket_view=True)
    assert_trains_alike(ddp, reference)
    W, optimizer = ddp.module.W, sgd(ddp.parameters())
    target = ring(shift=2 + dist.get_rank())
    set_pattern_(W, Sparse(target).indices(), fill=0.5, optimizer=optimizer)
    reference.W = masked((ring(shift=2) != 0).double() / 2)
    assert_trains_alike(ddp, reference, optimizer)


@on_ranks(2)
def test_rewiring_fails_on_every_rank():
    W = (ddp := pair()[0]).module.W
    with pytest.raises(TypeError, match="`fill` must be a number"):
        set_pattern_(W, W.indices(), fill=[0.0, "zero"][dist.get_rank()])
    with pytest.raises(ValueError, match="9"):
        set_pattern_(W, W.indices().clamp(min=9 * (dist.get_rank() == 0)))
    assert_trains_alike(ddp, Layer(masked(ring())))


@on_ranks(2)
def test_unregistered_tensor_warns():
    with pytest.warns(UnregisteredSparseWarning, match="across ranks: W"):
        DDP(Layer(ring().to_sparse()))


@on_ranks(2)
def test_gradient_of_the_old_pattern_is_refused():
    ddp, _ = pair()
    loss = ddp(batch(0, 5)).sum()
    set_pattern_(ddp.module.W, Sparse(ring(shift=2)).indices())
    with pytest.raises(PatternMismatchError, match="Run the forward pass again"):
        loss.backward()


@on_ranks(2)
def test_rewired_buffer_and_fill_follow_rank_zero():
    ddp, rank = DDP(Layer(SparseBuffer(ring()))), dist.get_rank()
    set_pattern_(ddp.module.W, Sparse(ring(shift=2 + rank)).indices(), fill=1 + rank)
    assert_holds(ddp.module.W, ring(shift=2) != 0)


@on_ranks(2)
def test_patterns_that_ranks_adopt_by_themselves_are_compared():
    ddp, reference = pair()
    ddp.module.W.data, reference.W = Sparse(ring(shift=3)), masked(ring(shift=3))
    assert_trains_alike(ddp, reference)
    ddp.module.W.data = Sparse(ring(shift=dist.get_rank()))
    with pytest.raises(PatternMismatchError, match="disagree on `W`"):
        ddp.forward(batch(0, 5))


@on_ranks(2)
def test_frozen_parameter_may_change_on_one_rank():
    model = Layer(SparseParameter(ring()))
    model.mask = SparseParameter(ring(), requires_grad=False)
    ddp = DDP(model)
    model.mask.data = Sparse(ring(shift=1 + dist.get_rank()))
    assert_trains_alike(ddp, Layer(masked(ring())))


@on_ranks(2)
def test_one_rank_may_evaluate_another_pattern():
    ddp, reference = pair()
    if dist.get_rank():
        ddp.module.W.data = Sparse(ring(shift=3))
        with torch.no_grad():
            assert_close(ddp(batch(0, 5)), Layer(ring(shift=3))(batch(0, 5)))
        ddp.module.W.data = Sparse(ring())
    assert_trains_alike(ddp, reference)


@on_ranks(2, fresh=True)
def test_change_on_one_rank_raises_within_the_timeout():
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    ddp, _ = pair(process_group=group)
    if dist.get_rank():
        ddp.module.W.data = Sparse(ring(shift=3))
    with pytest.raises(RuntimeError, match="On this rank" if dist.get_rank() else "[Tt]imed out"):
        ddp(batch(0, 5)).sum().backward()
