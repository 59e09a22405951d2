"""nnz changes under DDP. The reference is the same sparse model in one process."""

import copy
import datetime
import functools
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

from sparsemod import (
    PatternMismatchError,
    Sparse,
    SparseParameter,
    densify,
    prune_,
    rewire_,
    set_pattern_,
    sparsify,
)
from sparsemod.distributed import _ranks
from tests.distributed.launch import on_ranks
from tests.distributed.models import adam, assert_same_state, network, train
from tests.distributed.test_ddp import assert_trains_alike, batch, my_part, pair
from tests.helpers import Layer, masked, ring

# After which step each layer gets how many entries.
SCHEDULE = {0: (0, 20), 2: (2, 1), 3: (0, 6), 5: (2, 0), 6: (0, 36), 7: (2, 9), 8: (3, 2)}


def resize(model, optimizer, layer, nnz):
    W, order = model[layer].weight, torch.randperm(36, generator=torch.manual_seed(nnz))
    indices = torch.stack(torch.unravel_index(order[:nnz], (6, 6)))
    set_pattern_(W, indices, fill=0.25, optimizer=optimizer if W.requires_grad else None)


def assert_follows_schedule(ddp, twin, optimizer=None, forward=None, **tolerance):
    model, ours, theirs = ddp.module, optimizer or adam(ddp), adam(twin)
    for step in range(11):
        (
            train(ddp if forward is None else forward, ours, [step]),
            train(twin, theirs, [step], whole=True),
        )
        if step in SCHEDULE:
            resize(model, ours, *SCHEDULE[step]), resize(twin, theirs, *SCHEDULE[step])
        assert_same_state(model, twin, **tolerance)


def assert_ranks_are_equal(model):
    for parameter in model.parameters():
        first = parameter.detach().flatten().clone()
        dist.broadcast(first, 0)
        assert_close(first, parameter.detach().flatten(), rtol=0, atol=0)


OPTIONS = {
    "plain": {},
    "views": {"gradient_as_bucket_view": True},
    "static": {"static_graph": True},
    "unused": {"find_unused_parameters": True, "gradient_as_bucket_view": True},
    "tiny_buckets": {"bucket_cap_mb": 1e-5},
}


@pytest.mark.parametrize("options", OPTIONS)
@on_ranks(2)
def test_gradual_pruning_and_regrowth(options):
    assert_follows_schedule(DDP(network(), **OPTIONS[options]), network())


@on_ranks(3)
def test_tied_weights_on_three_ranks():
    assert_follows_schedule(DDP(network(tied=True)), network(tied=True))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers break the graph")
@on_ranks(2)
def test_compiled():
    ddp = DDP(network())
    assert_follows_schedule(ddp, network(), forward=torch.compile(ddp, backend="eager"))


@on_ranks(2)
def test_communication_hook_goes_on():
    def hook(calls, bucket):
        calls.append(bucket.index())
        return default_hooks.allreduce_hook(None, bucket)

    (ddp := DDP(network())).register_comm_hook(calls := [], hook)
    assert_follows_schedule(ddp, network())
    assert calls.count(0) == 11


@on_ranks(2)
def test_built_in_hook_goes_on():
    ddp = DDP(network())
    ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    assert_follows_schedule(ddp, network(), atol=0.05, rtol=0)
    gradient = ddp.module[0].weight.grad
    assert torch.equal(gradient, gradient.half().double())


@on_ranks(2)
def test_power_sgd_starts_afresh():
    ddp = DDP(network())
    state = powerSGD_hook.PowerSGDState(
        None, start_powerSGD_iter=2, min_compression_rate=0.5, orthogonalization_epsilon=1e-8
    )
    ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = adam(ddp)
    for layer, nnz in SCHEDULE.values():
        train(ddp, optimizer, range(4))
        assert state.error_dict
        resize(ddp.module, optimizer, layer, nnz or 3)
    assert_ranks_are_equal(ddp)


def zero(model, as_view):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    trained = [each for each in model.parameters() if each.requires_grad]
    return ZeroRedundancyOptimizer(
        trained, torch.optim.AdamW, parameters_as_bucket_view=as_view, lr=0.03
    )


@pytest.mark.parametrize("as_view", [False, True])
@on_ranks(3)
def test_zero(as_view):
    ddp = DDP(network(), gradient_as_bucket_view=as_view)
    assert_follows_schedule(ddp, network(), zero(ddp, as_view))


@on_ranks(2)
def test_zero_whose_closure_rewires():
    ddp = DDP(network())
    optimizer = zero(ddp, as_view=True)

    def closure(step):
        optimizer.zero_grad()
        resize(ddp.module, optimizer, 0, 20 - step)
        ddp(batch(step + dist.get_rank(), 6)).sum().backward()

    for step in range(3):
        optimizer.step(functools.partial(closure, step))
        assert_ranks_are_equal(ddp)


@pytest.mark.parametrize("nnz", [17, 9])
@on_ranks(3)
def test_zero_that_was_left_behind_raises_on_every_rank(nnz):
    ddp = DDP(network())
    train(ddp, optimizer := zero(ddp, as_view=False), range(2))
    resize(ddp.module, None, 0, nnz)
    with pytest.raises(PatternMismatchError, match="state from another sparsity pattern"):
        train(ddp, optimizer, [2])


@pytest.mark.parametrize("options", OPTIONS)
@on_ranks(2)
def test_change_inside_the_forward_pass(options):
    ddp, twin = DDP(network(), **OPTIONS[options]), network()
    for model, optimizer in {ddp: adam(ddp), twin: adam(twin)}.items():
        inner, plan = getattr(model, "module", model), iter([9, 30, 0, 0, 6, 6])
        inner.register_forward_pre_hook(
            lambda module, x, o=optimizer, plan=plan: resize(module, o, 0, next(plan))
        )
        train(model, optimizer, range(6), whole=model is twin)
    assert_same_state(ddp.module, twin)


@on_ranks(3)
def test_loading_after_wrapping():
    ddp, twin = DDP(network(), gradient_as_bucket_view=True), network((30, 2, 0), seed=5)
    ours, theirs = adam(ddp), adam(twin)
    train(ddp, ours, range(3)), train(twin, theirs, range(2), whole=True)
    ddp.module.load_state_dict(twin.state_dict())
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    train(ddp, ours, range(3)), train(twin, theirs, range(3), whole=True)
    assert_same_state(ddp.module, twin)


@on_ranks(2)
def test_loading_equals_the_masked_dense_model():
    ddp, _ = pair()
    for dense in (ring(shift=3), ring() + ring(shift=2)):
        ddp.module.load_state_dict(Layer(SparseParameter(dense)).state_dict())
        assert_trains_alike(ddp, Layer(masked(dense)))


@on_ranks(2)
def test_parameter_that_is_frozen_meanwhile_is_still_averaged():
    ddp = DDP(network(), find_unused_parameters=True)
    ddp.module[0].bias.requires_grad_(False)
    resize(ddp.module, None, 0, 9)
    train(ddp, adam(ddp), [0])
    ddp.module[0].bias.requires_grad_(True)
    train(ddp, adam(ddp), [1])
    assert_ranks_are_equal(ddp)


@on_ranks(2)
def test_accumulation_refuses_before_anything_changes():
    ddp, twin = DDP(network()), network()
    with ddp.no_sync():
        with pytest.raises(RuntimeError, match="no_sync"):
            ddp.module.load_state_dict(network((3, 6, 1)).state_dict())
        ddp(batch(0, 6)).sum().backward()
    with pytest.raises(PatternMismatchError, match="no_sync"):
        resize(ddp.module, None, 0, 9)
    assert_close(ddp.module[0].weight.to_dense(), twin[0].weight.to_dense())
    ddp(batch(1, 6)).sum().backward()
    ddp.module.load_state_dict(twin.state_dict())
    assert_follows_schedule(ddp, twin)


@on_ranks(2)
def test_refusal_on_one_rank_changes_none():
    ddp = DDP(network())
    ddp.require_backward_grad_sync = dist.get_rank() == 0
    with pytest.raises(PatternMismatchError, match="no_sync"):
        resize(ddp.module, None, 0, 9)
    assert ddp.module[0].weight.nnz() == 17


@on_ranks(2)
def test_join_refuses_until_it_has_ended():
    ddp = DDP(network())
    with Join([ddp]):
        train(ddp, adam(ddp), range(1 + dist.get_rank()))
        if dist.get_rank():
            with pytest.raises(PatternMismatchError, match="Join"):
                resize(ddp.module, None, 0, 9)
    ddp.module.load_state_dict(network().state_dict())
    assert_follows_schedule(ddp, network())


@on_ranks(2)
def test_a_hook_that_steps_the_optimizer_refuses_another_pattern_of_equal_nnz():
    ddp = DDP(Layer(SparseParameter(ring())))
    ddp._register_fused_optim(torch.optim.Adam, 0.1)
    ddp(ring()).sum().backward()
    with pytest.raises(PatternMismatchError, match="hook steps the optimizer"):
        set_pattern_(ddp.module.W, Sparse(ring(shift=2)).indices())
    assert torch.equal(ddp.module.W.indices(), Sparse(ring()).indices())


@on_ranks(3)
def test_different_checkpoints_raise_on_every_rank():
    ddp = DDP(network())
    ddp.module.load_state_dict(network((20, 6, 1), seed=dist.get_rank() // 2).state_dict())
    with pytest.raises(PatternMismatchError, match="disagree on `0.weight`"):
        ddp(batch(0, 6))


@pytest.mark.parametrize("how", ["load", "set_pattern_"])
@on_ranks(2)
def test_change_on_one_rank_raises_within_the_timeout(how):
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    ddp = DDP(nn.Sequential(Layer(SparseParameter(ring()))), process_group=group)
    W, other = ddp.module[0].W, Sparse(ring() + ring(shift=2))
    with pytest.raises(RuntimeError, match="On this rank" if dist.get_rank() else "[Tt]imed out"):
        if dist.get_rank():
            setattr(W, "data", other) if how == "load" else set_pattern_(W, other.indices())
        ddp(batch(0, 5)).sum().backward()


@pytest.mark.parametrize("kind", ["adam", "zero", "zero_views"])
@pytest.mark.parametrize("options", ["plain", "static", "unused"])
@on_ranks(2)
def test_pruning_a_wrapped_dense_model_and_rewiring_it(options, kind):
    ddp, twin = DDP(network(None), **OPTIONS[options]), network(None)
    ours = adam(ddp) if kind == "adam" else zero(ddp, kind == "zero_views")
    theirs, x = adam(twin), batch(9, 6)
    for step, sparsity in enumerate((0.3, 0.5, 0.6)):
        train(ddp, ours, range(2)), train(twin, theirs, range(2), whole=True)
        prune_(ddp if step else ddp.module, sparsity, optimizer=ours)
        prune_(twin, sparsity, optimizer=theirs)
    train(ddp, ours, range(2)), train(twin, theirs, range(2), whole=True)
    rewire_(ddp, 0.3, closure=lambda: ddp(my_part(x)).square().sum(), optimizer=ours)
    rewire_(twin, 0.3, closure=lambda: twin(x).square().sum(), optimizer=theirs)
    train(ddp, ours, range(2)), train(twin, theirs, range(2), whole=True)
    assert_same_state(ddp.module, twin)
    torch.manual_seed(dist.get_rank())
    train(rewire_(ddp, 0.5, optimizer=ours), ours, range(2))
    assert_ranks_are_equal(ddp)


@on_ranks(2)
def test_closure_is_not_the_pass_that_a_static_graph_learns_from():
    ddp, x = DDP(network(), static_graph=True), batch(dist.get_rank(), 6)
    for sparsity in (0.0, 0.7):
        rewire_(prune_(ddp, sparsity), 0.3, closure=lambda: ddp(x).square().mean())
        train(ddp, adam(ddp), range(3))
        assert_ranks_are_equal(ddp)


@on_ranks(2)
def test_notes_of_an_earlier_run_in_the_store_are_not_read():
    for fill in (1.0, 2.0):
        _ranks._rounds.clear()  # As a restart leaves it.
        ddp = DDP(Layer(SparseParameter(ring())))
        time.sleep(0.2 * (dist.get_rank() == 0))
        set_pattern_(ddp.module.W, Sparse(ring(shift=2)).indices()[:, int(fill) :], fill=fill)
        assert ddp.module.W.values().tolist() == [fill] * int(5 - fill)


@on_ranks(2)
def test_wrapper_whose_parameters_were_replaced_evaluates_but_does_not_train():
    for change in (sparsify, densify):
        ddp = DDP(network() if change is densify else densify(network()))
        change(ddp.module, **{"filter": lambda *_: True} if change is sparsify else {})
        with torch.no_grad():
            assert_close(ddp(batch(0, 6)), network()(batch(0, 6)))
        with pytest.raises(RuntimeError, match=f"{change.__name__}.*Wrap it anew"):
            ddp(batch(0, 6))


@pytest.mark.parametrize("is_copy", [False, True])
@on_ranks(2)
def test_first_pruning_walks_no_heap_and_keeps_what_is_frozen_meanwhile(is_copy):
    ddp, twin = DDP(network(None).requires_grad_()), prune_(network(None).requires_grad_(), 0.3)
    ddp = copy.deepcopy(ddp) if is_copy else ddp
    with mock.patch("gc.get_objects", side_effect=AssertionError):
        prune_(ddp.module, 0.3)
    ddp.requires_grad_(False)(batch(0, 6))
    ddp.requires_grad_(True)
    train(ddp, adam(ddp), range(2)), train(twin, adam(twin), range(2), whole=True)
    assert_same_state(ddp.module, twin)


@on_ranks(2)
def test_first_pruning_of_the_inner_model_follows_rank_zero():
    ddp, twin = DDP(network(None)), prune_(network(None), 0.3)
    prune_(ddp.module, 0.3 + 0.2 * dist.get_rank())
    train(ddp, adam(ddp), range(2)), train(twin, adam(twin), range(2), whole=True)
    assert_same_state(ddp.module, twin)


@on_ranks(2)
def test_one_rank_prunes_a_model_whose_wrapper_was_dropped():
    ddp = DDP(model := network(None))
    ddp.cycle = [ddp]
    del ddp
    if dist.get_rank() == 0:
        assert prune_(model, 0.5)[0].weight.nnz() == 18


@on_ranks(2)
def test_first_pruning_refuses_under_no_sync():
    ddp = DDP(network(None), find_unused_parameters=True)
    with ddp.no_sync(), pytest.raises(PatternMismatchError, match="no_sync"):
        prune_(ddp.module, 0.3)


@pytest.mark.parametrize("is_frozen", [False, True])
@on_ranks(2)
def test_copied_wrapper_compares_a_first_pruning_at_its_next_pass(is_frozen):
    model = network(None)
    model[0].requires_grad_(not is_frozen)
    ddp = copy.deepcopy(DDP(model))
    prune_(ddp.module[0], 0.3 + 0.2 * dist.get_rank())
    with pytest.raises(PatternMismatchError, match="ranks disagree"):
        ddp(batch(0, 6))


@on_ranks(2)
def test_copied_wrapper_whose_model_was_sparse_for_a_while_still_averages():
    ddp, twin = copy.deepcopy(DDP(network(None), find_unused_parameters=True)), network(None)
    densify(prune_(ddp.module, 0.5)), densify(prune_(twin, 0.5))
    train(ddp, adam(ddp), range(2)), train(twin, adam(twin), range(2), whole=True)
    assert_same_state(ddp.module, twin)


@on_ranks(2)
def test_dense_wrapper_with_sparse_gradients_ignores_the_pruning_of_another_model():
    ddp = DDP(nn.Embedding(3, 2, sparse=True))
    prune_(network(None), 0.5)
    ddp(torch.tensor([dist.get_rank()])).sum().backward()
    assert ddp.module.weight.grad.to_dense()[:, 0].tolist() == [0.5, 0.5, 0]


class PrunesItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network(None)

    def forward(self, x):
        return prune_(self.layers, 0.5)(x)


@on_ranks(2)
def test_first_pruning_inside_the_forward_pass():
    ddp, twin = DDP(PrunesItself()), PrunesItself()
    train(ddp, adam(ddp), range(3)), train(twin, adam(twin), range(3), whole=True)
    assert_same_state(ddp.module, twin)


@pytest.mark.parametrize("nnz", [network()[0].weight.nnz(), 3])
@on_ranks(2)
def test_copied_wrapper_follows_a_change_before_its_first_pass(nnz):
    ddp, twin = copy.deepcopy(DDP(network())), network()
    resize(ddp.module, None, 0, nnz), resize(twin, None, 0, nnz)
    train(ddp, adam(ddp), range(3)), train(twin, adam(twin), range(3), whole=True)
    assert_same_state(ddp.module, twin)


@on_ranks(2)
def test_composable_replicate():
    from torch.distributed._composable import replicate

    model, twin = replicate(network()), network()
    ours, theirs = adam(model), adam(twin)
    for nnz in (20, 7):
        train(model, ours, range(2)), train(twin, theirs, range(2), whole=True)
        assert_same_state(model, twin)
        resize(model, ours, 0, nnz), resize(twin, theirs, 0, nnz)
