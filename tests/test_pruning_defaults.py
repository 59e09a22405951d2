"""Which weights `prune_` and `sparsify` take, spare and refuse."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter, dense_state_dict, densify, prune_, sparsify
from tests.helpers import assert_holds, holder, ring
from tests.test_compact import pattern_bytes


def sparse_names(model):
    return [name for name, each in model.named_parameters() if isinstance(each, Sparse)]


def language_model(kind="llama", **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 24, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 24, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def tied():
    model = holder(table=nn.Embedding(5, 5), body=nn.Linear(5, 5), out=nn.Linear(5, 5))
    model.out.weight = model.table.weight
    return model


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_declared_head_is_spared_until_it_is_asked_for(is_tied):
    model = language_model(tie_word_embeddings=is_tied)
    head = model.lm_head.weight.detach().clone()
    prune_(holder(inner=model), 0.5)
    assert len(sparse_names(model)) == 14 and torch.equal(model.lm_head.weight, head)
    prune_(model.get_output_embeddings(), 0.5)
    assert prune_(model, 0.75).lm_head.weight.density() == 0.25
    assert (model.get_input_embeddings().weight is model.lm_head.weight) == is_tied


def test_a_classifier_is_declared_as_in_timm():
    model = holder(body=nn.Linear(5, 5), first=nn.Linear(5, 5), second=nn.Linear(5, 5))
    model.get_classifier = lambda: (model.first, model.second)
    assert sparse_names(prune_(model, 0.5)) == ["body.weight"]


def test_a_weight_that_is_tied_to_an_embedding_is_spared():
    assert sparse_names(prune_(tied(), 0.5)) == ["body.weight"]


@pytest.mark.parametrize("rejected", ["table", "out", "again"])
@pytest.mark.parametrize("convert", [sparsify, lambda *args, **kw: prune_(*args, 0.5, **kw)])
def test_a_filter_has_to_accept_every_name(convert, rejected):
    model = tied()
    model.again = model.out
    convert(model, filter=lambda name, weight: weight.dim() == 2 and rejected not in name)
    assert sparse_names(model) == ["body.weight"]


@pytest.mark.parametrize("kind", ["lora", "prefix"])
def test_adapters_are_spared(kind):
    peft = pytest.importorskip("peft")
    configs = {
        "lora": peft.LoraConfig(r=4, init_lora_weights=False, modules_to_save=["down_proj"]),
        "prefix": peft.PrefixTuningConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=2, prefix_projection=True
        ),
    }
    model = prune_(peft.get_peft_model(language_model(), configs[kind]), 0.5)
    assert len(sparse_names(model)) == 14
    assert not any(model.get_parameter(name).requires_grad for name in sparse_names(model))


def test_a_lora_of_ones_own_goes_by_its_name():
    model = holder(flora=nn.Linear(5, 5), lora_down=nn.Linear(5, 2), q_lora=nn.Linear(2, 5))
    assert sparse_names(prune_(model, 0.5)) == ["flora.weight"]


class Codes(nn.Parameter):
    """As bitsandbytes holds a weight."""


def with_codes(layer):
    layer.weight = Codes(torch.ones(5, 5, dtype=torch.uint8), requires_grad=False)
    return layer


def packed(layer):
    return pytest.importorskip("torch.ao.nn.quantized.dynamic").Linear(5, 5)


OUT_OF_REACH = {
    "meta": (lambda layer: layer.to("meta"), "offloaded"),
    "sparse on meta": (lambda layer: prune_(layer, 0.2).to("meta"), "offloaded"),
    "float8": (lambda layer: layer.to(torch.float8_e4m3fn), "quantized"),
    "codes": (with_codes, "quantized"),
    "packed": (packed, "quantized"),
    "lazy": (lambda layer: nn.LazyLinear(5), "has not run yet"),
    "weight_norm": (parametrizations.weight_norm, "parametrization"),
    "spectral_norm": (parametrizations.spectral_norm, "parametrization"),
    "weight_norm hook": (nn.utils.weight_norm, "cannot use it"),
    "spectral_norm hook": (nn.utils.spectral_norm, "cannot use it"),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*quantiz.*deprecated")
@pytest.mark.parametrize(("change", "reason"), OUT_OF_REACH.values(), ids=OUT_OF_REACH)
def test_what_cannot_be_pruned_raises_before_anything_changes(change, reason):
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), change(nn.Linear(5, 5)))
    model[1].weight = SparseParameter(ring().float())
    with pytest.raises(ValueError, match=f'"2\\..*{reason}.*`filter`'):
        prune_(model, 0.9)
    assert type(model[0].weight) is nn.Parameter and model[1].weight.nnz() == 5
    prune_(model, 0.92, filter=lambda name, _: not name.startswith("2."))
    assert model[0].weight.nnz() == model[1].weight.nnz() == 2


def test_offloaded_layers_are_refused():
    accelerate = pytest.importorskip("accelerate")
    model = language_model()
    accelerate.cpu_offload(model.model.layers[1], torch.device("cpu"))
    with pytest.raises(ValueError, match="layers.1.*offloaded"):
        prune_(model, 0.5)
    assert not sparse_names(model)


def test_nothing_to_take_raises_and_nothing_to_drop_does_not():
    model = tied()
    with pytest.raises(ValueError, match="no weight to prune.*each of its names"):
        prune_(model, 0.5, filter=lambda name, _: name == "out.weight")
    for sparsity, nnz in ((0, 25), (0.6, 10), (0.6, 10), (0, 10)):
        assert prune_(model, sparsity).body.weight.nnz() == nnz
    del model.body
    with pytest.raises(ValueError, match="no weight to prune.*tied to an embedding"):
        prune_(model, 0.5)


@pytest.mark.parametrize(("width", "amount"), [(9, 0.4), (9, 0.38), (33, 0.5), (10, 0.39), (1, 0)])
def test_sparsify_takes_a_weight_from_two_fifths_zeros(width, amount):
    layer = prune.remove(prune.l1_unstructured(nn.Linear(width, width), "weight", amount), "weight")
    assert isinstance(sparsify(layer).weight, Sparse) == (amount >= 0.4)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("keeps_masks", [True, False])
def test_a_checkpoint_of_masks_or_zeros_opens_as_sparse(keeps_masks, device):
    def build():
        model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(4)), nn.Conv1d(5, 5, 1)).double()
        model[1].weight = model[0].weight
        return model

    saved, expected = build(), {}
    for at in (0, 1, 2, 4):
        prune.custom_from_mask(saved[at], "weight", ring().view_as(saved[at].weight) != 0)
        expected[at] = saved[at].weight.detach()
    state = saved.state_dict() if keeps_masks else dense_state_dict(saved)
    before = copy.deepcopy(state)
    with torch.device(device):
        model = build()
    sparsify(model, checkpoint=state)
    assert sparse_names(model) == ["0.weight", "2.weight", "4.weight"]
    assert model[1].weight is model[0].weight and not prune.is_pruned(model)
    for at, weight in expected.items():
        assert_holds(model[at].weight, weight)
    assert_close((model(ring()), state), (saved(ring()), before))


def test_a_checkpoint_with_sparse_weights_opens_as_it_was_saved():
    def build():
        return nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)).double()

    saved = build()
    saved[0].weight, saved[1].weight = SparseParameter(ring()), nn.Parameter(ring())
    assert sparse_names(sparsify(build(), checkpoint=saved.state_dict())) == ["0.weight"]


def test_falcon_stays_small_after_inference():
    model = language_model("falcon", ffn_hidden_size=2048)
    twin, ids = densify(copy.deepcopy(prune_(model, 0.5))), torch.arange(8)[None]
    weight = model.transformer.h[0].mlp.dense_4h_to_h.weight
    with torch.no_grad():
        assert_close(model(ids).logits, twin(ids).logits)
    assert weight.values().nbytes + pattern_bytes(weight) < 0.65 * weight.to_dense().nbytes


@pytest.mark.slow
def test_export_of_sparse_experts_names_the_way_out():
    model = language_model("mixtral", num_local_experts=3, num_key_value_heads=2, use_cache=False)
    ids = torch.arange(8)[None]
    expected = prune_(model.eval(), 0.5)(ids).logits
    with pytest.raises(NotImplementedError, match=r"densify\(model\).*set_experts_implementation"):
        torch.export.export(model, (ids,))
    assert_close(model(ids).logits, expected)
