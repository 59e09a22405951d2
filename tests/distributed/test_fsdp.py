"""`fully_shard`. The reference is the same sparse model in one process."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from sparsemod import PatternMismatchError, Sparse, SparseParameter, prune_, rewire_, set_pattern_
from tests.distributed.launch import on_ranks
from tests.distributed.models import (
    adam,
    assert_same_state,
    drawn,
    mesh_of,
    network,
    shard,
    train,
    whole_of,
)
from tests.helpers import Layer, cube, holder, masked, ring, scattered, vector_valued


def assert_trains_alike(model, twin, make=adam):
    ours, theirs = make(model), make(twin)
    for step in range(3):
        train(model, ours, [step], clip=0.1), train(twin, theirs, [step], whole=True, clip=0.1)
    # On PyTorch 2.8, a dense model in float64 drifts as far.
    assert_same_state(model, twin, **{"atol": 1e-5, "rtol": 0} if torch.__version__ < "2.9" else {})


each_nnz = pytest.mark.parametrize("nnz", [(17, 6, 1), (0, 1, 36), (2, 0, 0)], ids=str)


@each_nnz
@on_ranks(2)
def test_two_ranks_equal_one_process(nnz):
    assert_trains_alike(shard(network(nnz)), network(nnz))


@each_nnz
@on_ranks(3)
def test_three_ranks_follow_the_pattern_of_rank_zero(nnz):
    model = network(nnz)
    for at in (0, 2, 3) if dist.get_rank() else ():
        model[at].weight.data = drawn(4 + dist.get_rank(), seed=8)
    assert_trains_alike(shard(model), network(nnz))


@on_ranks(2)
def test_equals_the_masked_dense_model():
    model, dense = shard(Layer(SparseParameter(ring())), ()), Layer(masked(ring()))
    x = torch.randn(4, 5, dtype=torch.float64)
    model(x.chunk(2)[dist.get_rank()]).square().mean().backward()
    dense(x).square().mean().backward()
    assert isinstance(model.W, SparseParameter) and model.W.shape == (5, 5)
    assert_close(model.W.grad.full_tensor().values(), dense.W.grad[ring() != 0])


@on_ranks(2)
def test_tied_weights():
    model = shard(network(tied=True), (2,))
    assert_trains_alike(model, network(tied=True))
    assert model[0].weight is model[5].weight


@pytest.mark.parametrize("reshard", [False, True, 2])
@on_ranks(4)
def test_resharding_after_forward(reshard):
    assert_trains_alike(shard(network(), reshard_after_forward=reshard), network())


@pytest.mark.parametrize("shape", [(2, 2), (4, 1)], ids=str)
@on_ranks(4)
def test_mesh_of_two_dimensions(shape):
    model = network()
    if dist.get_rank():
        model[0].weight.data = drawn(3 + dist.get_rank())
    assert_trains_alike(shard(model, mesh=mesh_of(*shape)), network())


OPTIMIZERS = {
    "foreach": functools.partial(torch.optim.Adam, lr=0.03, foreach=True, weight_decay=0.1),
    "fused": functools.partial(torch.optim.AdamW, lr=0.03, fused=True),
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "rmsprop": functools.partial(torch.optim.RMSprop, weight_decay=0.1),
    "adagrad": torch.optim.Adagrad,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(2)
def test_optimizer(name):
    assert_trains_alike(shard(network()), network(), lambda m: OPTIMIZERS[name](m.parameters()))


@on_ranks(2)
def test_cpu_offload():
    from torch.distributed.fsdp import CPUOffloadPolicy

    assert_trains_alike(shard(network(), offload_policy=CPUOffloadPolicy(False)), network())


@on_ranks(2)
def test_mixed_precision():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    model, seen = Layer(SparseParameter(ring().float())), []
    model.register_forward_hook(lambda module, *_: seen.append(module.W.dtype))
    shard(model, (), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    x, dense = torch.randn(4, 5), Layer(masked(ring().float()))
    model(x).float().sum().backward(), dense(x).sum().backward()
    assert seen == [torch.bfloat16]
    assert_close(
        model.W.grad.full_tensor().values(), dense.W.grad[ring() != 0], atol=0.05, rtol=0.05
    )


@pytest.mark.parametrize("how", ["plain", "recomputed", "compiled"])
@on_ranks(2)
def test_accumulating_two_passes(how):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model, twin = network(), network()
    if how == "recomputed":
        model[2] = checkpoint_wrapper(model[2])
    if how == "compiled":
        model[2] = nn.Sequential(model[2])
        model[2].compile(backend="aot_eager")
    shard(model)
    for step, x in enumerate(torch.randn(3, 2, 4, 6, dtype=torch.float64)):
        with torch.no_grad():
            assert_close(model(x[0]), twin(x[0]))
        model.set_requires_gradient_sync(step == 2)
        for each in (model, twin):
            (each(x[0]).square().mean() + each(x[1]).mean()).backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(whole_of(ours.grad), theirs.grad)


@on_ranks(3)
def test_meta_initialisation():
    model, twin = shard(network().to("meta")).to_empty(device="cpu"), network()
    for each in (model, twin):
        for tensor in (*each.parameters(), *each.buffers()):
            nn.init.constant_(tensor, 0.25)
    assert_trains_alike(model, twin)


@on_ranks(2)
def test_model_without_a_pattern_asks_for_a_checkpoint():
    model = shard(Layer(SparseParameter(ring().to("meta"))).to("meta", torch.float32), ()).to_empty(
        device="cpu"
    )
    with pytest.raises(RuntimeError, match="Load a checkpoint"):
        model(torch.ones(2, 5))


@on_ranks(3)
def test_every_encoding_and_kind_is_gathered():
    skewed = scattered(300, 400, 0.01)
    skewed[:30] = scattered(30, 400, 0.9)
    sources = [
        scattered(200, 300, 0.6),
        skewed,
        scattered(40, 70_000, 0.001),
        cube(),
        vector_valued(),
    ]
    for source in (*sources, drawn(50, shape=(1000, 1000))):
        W = shard(holder(W=SparseParameter(source)), ()).W.full_tensor()
        assert torch.equal(W.indices(), Sparse(source).indices())
        assert torch.equal(W.values(), Sparse(source).values())


def held_bytes(model, optimizer):
    W = model.W
    tensors = [W, W.grad, *optimizer.state[W].values(), *W._pattern.tensors()]
    tensors = [each.values() if isinstance(each, Sparse) else each for each in tensors]
    if hasattr(model, "unshard"):
        tensors += model.seen._pattern.tensors()
    local = (each.to_local() if hasattr(each, "device_mesh") else each for each in tensors)
    return sum(each.nbytes for each in local)


@pytest.mark.parametrize("density", [0.02, 0.5])
@on_ranks(3)
def test_a_rank_holds_its_share_between_steps(density):
    models = [Layer(SparseParameter(scattered(600, 900, density).float())) for _ in range(2)]
    models[0].register_forward_hook(lambda module, *_: vars(module).update(seen=module.W))
    held = []
    for model in (shard(models[0], ()), models[1]):
        optimizer = adam(model)
        model(torch.ones(64, 900, requires_grad=True)).sum().backward()
        optimizer.step()
        held.append(held_bytes(model, optimizer))
    assert held[0] <= 1.3 / 3 * held[1]
    with pytest.raises(RuntimeError, match="FSDP has freed"):
        models[0].seen.indices()


@on_ranks(2)
def test_rewiring_is_refused():
    W = shard(network())[0].weight
    with pytest.raises(NotImplementedError, match="sharded over ranks.*checkpoint"):
        set_pattern_(W, drawn(3).indices())


@pytest.mark.filterwarnings("ignore:DTensor random")
@on_ranks(2)
def test_layers_initialize_themselves_after_to_empty():
    layer = shard(network().to("meta")).to_empty(device="cpu")[0]
    layer.reset_parameters()
    values = layer.weight.full_tensor().values()
    assert len(values) == 17 and values.abs().min() > 0 and values.abs().max() <= 6**-0.5


@on_ranks(2)
def test_changes_are_refused_while_an_evaluation_has_left_weights_whole():
    for model in (shard(network(), ()), shard(network(None), ())):
        with torch.no_grad():
            model(torch.ones(6, dtype=torch.float64))
        with pytest.raises(NotImplementedError, match="sharded over ranks"):
            prune_(model, 0.9)
    W = (model := shard(network(), ())).unshard() or model[0].weight
    for change in (lambda: rewire_(model, 0.5), lambda: set_pattern_(W, drawn(3).indices())):
        with pytest.raises(NotImplementedError, match="sharded over ranks"):
            change()
    with pytest.raises(PatternMismatchError, match="gathered copy"):
        W.data = drawn(17, seed=1)
    model.reshard()
    assert_trains_alike(model, network())


@pytest.mark.skipif(
    not hasattr(torch.Tensor, "_has_grad_dtype_override"), reason="FSDP ignores grad_dtype here"
)
@pytest.mark.parametrize("matrix", [ring(), torch.zeros(5, 5)], ids=["ring", "no_entries"])
@on_ranks(2)
def test_gradient_has_the_dtype_that_was_asked_for(matrix):
    model, dense = Layer(SparseParameter(matrix.float())), Layer(masked(matrix.float()))
    model.W.grad_dtype = dense.W.grad_dtype = torch.float64
    for each in (shard(model, ()), dense):
        each(torch.arange(10.0).view(2, 5).sin()).sum().backward()
    gradient = model.W.grad.full_tensor()
    values = gradient.values() if isinstance(gradient, Sparse) else gradient
    assert_close(values, dense.W.grad[matrix != 0], rtol=1e-5, atol=1e-6)
