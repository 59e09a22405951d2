import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from sparsemod import (
    Sparse,
    SparseParameter,
    compact_state_dict,
    dense_state_dict,
    densify,
    prune_,
    sparsify,
)
from sparsemod._pruning.conversion import convertible
from tests.distributed.launch import ON_LOOPBACK
from tests.helpers import assert_holds, holder, ring, run_python

pytestmark = pytest.mark.filterwarnings("error:These pruned weights")


def mlp():
    return nn.Sequential(nn.Linear(5, 5), nn.ReLU(), nn.Linear(5, 8)).double()


def pruned_mlp():
    model = mlp()
    prune.custom_from_mask(model[0], "weight", ring() != 0)
    prune.l1_unstructured(model[2], "weight", 0.7)
    return model


def sparse_names(model):
    return [name for name, each in model.named_parameters() if isinstance(each, SparseParameter)]


def test_masks_become_patterns():
    model = pruned_mlp()
    model[0].weight_orig.data[0] = 0
    expected = model(ring())
    expected.sum().backward()
    gradient = model[0].weight_orig.grad[ring() != 0]
    assert sparsify(model) is model
    assert model[0].weight.nnz() == 5 and not model[0]._forward_pre_hooks
    assert list(dict(model.named_parameters())) == list(dict(mlp().named_parameters()))
    assert not list(model.buffers())
    model(ring()).sum().backward()  # It adds to the gradient from before.
    assert_close((model(ring()), model[0].weight.grad.values()), (expected, 2 * gradient))


def test_default_takes_linear_weights_with_enough_zeros():
    model = holder(mlp=mlp(), table=nn.Embedding.from_pretrained(ring()))
    model.mlp[0].weight.data, model.mlp[2].weight.data[:3] = ring(), 0
    with pytest.warns(UserWarning, match="table.weight: .* only if `filter` picks it"):
        assert sparse_names(sparsify(copy.deepcopy(model))) == ["mlp.0.weight"]
    chosen = sparsify(model, filter=lambda name, weight: name in ("mlp.2.weight", "table.weight"))
    assert sparse_names(chosen) == ["mlp.2.weight", "table.weight"]
    assert not chosen.table.weight.requires_grad
    assert_close(chosen.table(torch.tensor([4, 1])), ring()[[4, 1]])


def test_tied_weights_stay_tied():
    def tied():
        model = nn.Sequential(nn.Embedding(5, 5), nn.Linear(5, 5))
        model[0].weight = model[1].weight = nn.Parameter(ring().float())
        return model

    model = sparsify(tied())
    for each in (model, sparsify(tied(), checkpoint=model.state_dict())):
        assert each[0].weight is each[1].weight and isinstance(each[0].weight, Sparse)
        assert_close(each(torch.arange(5)) - each[1].bias, (ring() @ ring().T).float())


def test_one_warning_lists_what_stays_dense():
    model = holder(conv=nn.Conv3d(2, 2, 3), both=nn.Bilinear(3, 3, 3), linear=nn.Linear(4, 4))
    names = ["conv.weight", "both.weight", "linear.weight", "linear.bias"]
    for module, name in (name.split(".") for name in names):
        prune.l1_unstructured(getattr(model, module), name, 0.5)
    reasons = "(?s)conv.weight: nn.Conv3d.*both.weight: nn.Bilinear.*linear.bias: a vector"
    with pytest.warns(UserWarning, match=reasons) as caught:
        sparsify(model)
    assert len(caught) == 1 and sparse_names(model) == ["linear.weight"]
    assert prune.is_pruned(model.conv)


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_transformer_gives_the_same_outputs(training, stacked):
    def build():
        return nn.TransformerEncoder(encoder_layer(), 2) if stacked else encoder_layer()

    model, reference = build(), build()
    for module in model.modules():
        if isinstance(module, (nn.Linear, nn.MultiheadAttention)):
            name = "weight" if isinstance(module, nn.Linear) else "in_proj_weight"
            prune.l1_unstructured(module, name, 0.8)
    sparsify(model)
    assert len(sparse_names(model)) == 4 * (1 + stacked)
    assert list(dict(model.named_parameters())) == list(dict(reference.named_parameters()))
    reference.load_state_dict(dense_state_dict(model))
    x, padding = torch.randn(3, 4, 8), torch.arange(4) >= torch.tensor([[4], [2], [3]])
    with torch.set_grad_enabled(training):
        outputs = [m.train(training)(x, src_key_padding_mask=padding) for m in (model, reference)]
    assert_close(*(output[~padding] for output in outputs))
    if training:
        sum(outputs)[..., 0].sum().backward()
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            mask = theirs != 0 if isinstance(ours, Sparse) else 1
            assert_close(ours.grad.to_dense(), theirs.grad * mask)


@pytest.mark.parametrize("key_size", [8, 6])
def test_cross_attention(key_size):
    reference = nn.MultiheadAttention(8, 2, kdim=key_size, vdim=key_size)
    for weight in reference.parameters():
        weight.data = torch.randn_like(weight) * (torch.rand_like(weight) < 0.3)
    model, query = sparsify(copy.deepcopy(reference)), torch.randn(3, 2, 8)
    key, value = torch.randn(2, 4, 2, key_size)
    assert len(sparse_names(model)) == (2 if key_size == 8 else 4)
    for inputs in ((query, key, key), (query, key, value)):
        assert_close(model(*inputs), reference(*inputs))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_checkpoint_opens_in_a_fresh_model(device):
    saved = mlp()
    saved[0].weight = SparseParameter(ring())
    model = sparsify(mlp().to(device), checkpoint=saved.state_dict())
    assert sparse_names(model) == ["0.weight"]
    assert_close(model(ring()), saved(ring()))


def test_damaged_checkpoint_converts_nothing():
    state, model = sparsify(pruned_mlp()).state_dict(), mlp()
    state["2.weight.indices"][0, 0] = 99
    with pytest.raises(RuntimeError, match='"2.weight".*Index 99'):
        sparsify(model, checkpoint=state)
    assert not sparse_names(model)


def test_dense_state_dict_loads_strictly():
    model, dense = sparsify(pruned_mlp()), mlp()
    dense.load_state_dict(dense_state_dict(model), strict=True)
    assert_close(dense(ring()), model(ring()))
    assert_holds(model[0].weight, dense[0].weight.detach())


def test_round_trips_with_a_wrapper_and_weights_that_stay_dense():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def build():
        return nn.Sequential(nn.ConvTranspose1d(2, 2, 1), checkpoint_wrapper(nn.Linear(5, 5)))

    model, x = build(), torch.randn(3, 2, 5)
    linear = model[1]._checkpoint_wrapped_module
    for layer, name in ((model[0], "weight"), (linear, "weight"), (linear, "bias")):
        prune.random_unstructured(layer, name, 0.5)
    expected = model(x)
    with pytest.warns(UserWarning, match="stay dense"):
        sparsify(model)
    (dense := build()).load_state_dict(dense_state_dict(model))
    assert_close([dense(x), sparsify(build(), checkpoint=model.state_dict())(x)], [expected] * 2)


def test_opening_on_meta_keeps_dense_ties_and_the_checkpoint():
    def build():
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        model[1].weight = model[0].weight
        return model

    prune.random_unstructured((saved := build())[2], "weight", 0.5)
    state = sparsify(saved).state_dict()
    with torch.device("meta"):
        model = build()
    sparsify(model, checkpoint=state)
    assert model[0].weight is model[1].weight
    assert_close(model(torch.ones(4)), saved(torch.ones(4)))
    bias = saved[0].bias
    saved.load_state_dict(state)
    assert saved[0].bias is bias


def test_layer_that_starts_at_zero_stays_dense():
    nn.init.zeros_((layer := nn.Linear(4, 4)).weight)
    assert type(sparsify(layer).weight) is nn.Parameter


def test_a_tied_weight_is_converted_once_and_a_refusal_converts_nothing():
    model = holder(mlp=mlp(), table=nn.Embedding(5, 5), norm=nn.LayerNorm(5), rnn=nn.GRUCell(2, 2))
    model.table.weight = model.mlp[0].weight
    weights = convertible(model)
    assert list(weights) == ["mlp.0.weight", "mlp.2.weight", "rnn.weight_ih", "rnn.weight_hh"]
    old = weights["mlp.0.weight"]
    model.volume, before = nn.Conv3d(2, 2, 2), old.detach().clone()
    with pytest.raises(ValueError, match="volume.weight.*cannot be sparse"):
        prune_(model, 0.8, filter=lambda *_: True)
    assert not sparse_names(model)
    prune_(model, 0.8, filter=lambda name, _: name != "volume.weight")
    assert old is model.table.weight is convertible(model)["mlp.0.weight"]
    assert_holds(old, before * (before.abs() >= before.abs().flatten().topk(5).values[-1]))


def test_a_model_that_was_built_in_inference_mode():
    with torch.inference_mode():
        model, x = prune_(mlp(), 0.6), ring()
        assert model[0].weight.nnz() == 10
        assert_close(model(x), densify(model)(x))


@pytest.mark.parametrize("convert", [lambda lstm: prune_(lstm, 0.9), sparsify])
def test_a_recurrent_layer_lets_go_of_its_one_buffer(convert):
    """On CUDA, all its parameters are views of that."""
    lstm = nn.LSTM(64, 64)
    flat = nn.utils.parameters_to_vector(lstm.parameters()).detach()
    nn.utils.vector_to_parameters(flat.mul_(torch.arange(len(flat)) % 10 == 0), lstm.parameters())
    state = convert(lstm).state_dict()
    assert max(each.untyped_storage().nbytes() for each in state.values()) < flat.nbytes / 4


def test_densify_is_the_inverse():
    model = holder(mlp=mlp(), table=nn.Embedding(5, 5))
    model.table.weight = model.mlp[0].weight = nn.Parameter(ring(), requires_grad=False)
    model.table.weight.group = "no decay"
    prune.l1_unstructured(model.mlp[2], "weight", 1.0)
    expected = dense_state_dict(model)
    assert sparsify(model).table.weight.group == "no decay" and model.mlp[2].weight.nnz() == 0
    order = list(dict(model.named_parameters()))
    assert densify(model) is model and order == list(dict(model.named_parameters()))
    assert all(type(each) is nn.Parameter for each in model.parameters())
    assert model.table.weight is model.mlp[0].weight and not model.table.weight.requires_grad
    assert vars(model.table.weight) == {"group": "no decay"}
    assert_close(dict(model.state_dict()), dict(expected))


def test_masks_of_ao_pruning_become_patterns():
    from torch.ao.pruning import WeightNormSparsifier

    model, sparsifier = mlp(), WeightNormSparsifier(0.3, (1, 1), 1)
    sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}, {"tensor_fqn": "2.weight"}])
    sparsifier.step()
    twin, mask = copy.deepcopy(model), model[2].parametrizations.weight[0].mask
    (dense := mlp()).load_state_dict(dense_state_dict(model))
    sparsify(model)
    assert type(model[2]) is nn.Linear and model[2].weight.nnz() == mask.sum() == 28
    assert list(model.state_dict(keep_vars=True))[:2] == ["0.weight", "0.bias"]
    assert_close([model(ring()), dense(ring())], [twin(ring())] * 2)


LAYERS = {
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, groups=2), (2, 4, 7)),
    "conv2d": (lambda: nn.Conv2d(3, 4, 3, padding=1, padding_mode="circular"), (2, 3, 5, 5)),
    "lstm": (lambda: nn.LSTM(5, 6, 2, bidirectional=True, proj_size=3), (4, 2, 5)),
    "gru": (lambda: nn.GRU(5, 5), (4, 2, 5)),
    "cell": (lambda: nn.LSTMCell(5, 5), (2, 5)),
}


@pytest.mark.parametrize("keeps_masks", [True, False])
@pytest.mark.parametrize(("build", "size"), LAYERS.values(), ids=LAYERS)
def test_stock_layers_go_sparse_and_back(build, size, keeps_masks):
    layer, x = build(), torch.randn(size)
    order = list(dict(layer.named_parameters()))
    weights = [name for name in order if "weight" in name]
    for name in weights:
        if keeps_masks:
            prune.l1_unstructured(layer, name, 0.6)
        else:
            getattr(layer, name).data.view(-1)[::2] = 0
    expected = layer(x)
    assert sparse_names(sparsify(layer)) == weights
    assert list(dict(layer.named_parameters())) == order
    assert_close(layer(x), expected)
    assert_close(sparsify(build(), checkpoint=compact_state_dict(layer))(x), expected)
    assert_close(densify(layer)(x), expected)
    assert not sparse_names(layer) and list(dict(layer.named_parameters())) == order


def test_layer_with_a_forward_of_its_own_waits_for_the_filter():
    class Doubling(nn.Conv1d):
        def forward(self, x):
            return 2 * super().forward(x)

    prune.l1_unstructured(layer := Doubling(2, 2, 3), "weight", 0.5)
    with pytest.warns(UserWarning, match="weight: a weight of Doubling .* `filter` picks it"):
        assert not sparse_names(sparsify(layer))
    assert sparse_names(sparsify(layer, filter=lambda name, _: name == "weight")) == ["weight"]


SHARDED = """
import pytest, torch, torch.distributed as dist, sparsemod
from tests.helpers import holder, ring
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
W = sparsemod.distributed.distribute(sparsemod.Sparse(ring()), dist.init_device_mesh("cpu", (1,)))
model = holder(whole=sparsemod.SparseParameter(ring()), W=torch.nn.Parameter(W))
for function in (sparsemod.densify, sparsemod.compact_state_dict, sparsemod.dense_state_dict):
    with pytest.raises(NotImplementedError, match=f'{function.__name__}.*a shard of "W"'):
        function(model)
print("still", model.whole.nnz())
dist.destroy_process_group()
"""


def test_shards_are_refused():
    assert run_python("-c", SHARDED, **ON_LOOPBACK).endswith("still 5\n")


@pytest.mark.parametrize("keeps_mask", [True, False])
def test_checkpoint_in_which_a_pruned_convolution_stayed_dense_loads(keeps_mask):
    def build(seed):
        torch.manual_seed(seed)
        layer = prune.l1_unstructured(nn.Conv2d(3, 4, 3), "weight", 0.7)
        return layer if keeps_mask else prune.remove(layer, "weight")

    saved, x = build(0), torch.randn(2, 3, 5, 5)
    saved(x).sum().backward()
    torch.optim.SGD(saved.parameters(), 0.1).step()
    (model := sparsify(build(1))).load_state_dict(saved.state_dict())
    assert model.weight.nnz() == (32 if keeps_mask else 108)
    torch.testing.assert_close(model(x), saved(x))
