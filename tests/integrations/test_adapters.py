"""An adapter that was trained on a pruned base opens on that base, and on no denser one."""

import copy
import shutil
import socket
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from sparsemod import densify, prune_
from tests.helpers import run_python

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
CausalLM = transformers.AutoModelForCausalLM

IDS = torch.arange(3, 19).view(2, 8)


@pytest.fixture
def dense(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    CausalLM.from_config(config).save_pretrained(tmp_path / "dense")
    return lambda: CausalLM.from_pretrained(tmp_path / "dense")


def lora(**options):
    return peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False, **options)


@pytest.mark.parametrize("way", ["peft", "transformers"])
def test_adapter_names_the_folder_of_its_pruned_base(dense, tmp_path, way):
    model = prune_(dense(), 0.5)
    model.save_pretrained(tmp_path / "pruned")
    if way == "peft":
        model = peft.get_peft_model(model, lora())
    else:
        model.add_adapter(lora())
    model.save_pretrained(tmp_path / "adapter")
    for opener in (peft.AutoPeftModelForCausalLM, CausalLM):
        assert_close(opener.from_pretrained(tmp_path / "adapter")(IDS).logits, model(IDS).logits)
    with pytest.raises(ValueError, match="trained on a pruned base"):
        dense().load_adapter(str(tmp_path / "adapter"))


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": ["up_proj"], "layers_to_transform": [0]},
        {"target_modules": r".*\.[qk]_proj"},
    ],
)
def test_base_needs_as_many_zeros(dense, tmp_path, targets):
    model = prune_(peft.get_peft_model(dense(), lora(**targets), "first"), 0.5)
    model.save_pretrained(tmp_path / "adapters")
    folder, base = tmp_path / "adapters" / "first", prune_(dense(), 0.5)
    for each in (densify(copy.deepcopy(base)), base):
        reopened = peft.PeftModel.from_pretrained(each, folder)
        assert_close(reopened(IDS).logits, model(IDS).logits)
        assert reopened.peft_config["default"].target_modules == lora(**targets).target_modules
    reopened.load_adapter(str(folder), "again")
    for each in (dense(), prune_(dense(), 0.3)):
        with pytest.raises(ValueError, match="trained on a pruned base"):
            peft.PeftModel.from_pretrained(each, folder)
    with pytest.raises(ValueError, match="trained on a pruned base"):
        peft.AutoPeftModelForCausalLM.from_pretrained(folder)


def test_a_sparse_layer_that_the_adapter_saves_is_not_counted_twice(dense, tmp_path):
    model = peft.get_peft_model(prune_(dense(), 0.5), lora(modules_to_save=["o_proj"]))
    with torch.no_grad():
        next(W for name, W in model.named_parameters() if "modules_to_save" in name).mul_(3)
    model.save_pretrained(tmp_path / "adapter")
    reopened = peft.PeftModel.from_pretrained(prune_(dense(), 0.5), tmp_path / "adapter")
    assert_close(reopened(IDS).logits, model(IDS).logits)


METHODS = {
    "IA3Config": {},
    "LoHaConfig": {"r": 2, "target_modules": ["q_proj"]},
    "LNTuningConfig": {},
    "PromptTuningConfig": {"num_virtual_tokens": 2},
    "PrefixTuningConfig": {"num_virtual_tokens": 2},
    "AdaptionPromptConfig": {"adapter_len": 2, "adapter_layers": 1},
}


@pytest.mark.parametrize("method", METHODS)
def test_every_method_opens_on_its_pruned_base_alone(dense, tmp_path, method):
    def tuned(base):
        return peft.get_peft_model(
            base, getattr(peft, method)(task_type="CAUSAL_LM", **METHODS[method])
        )

    base, folder = prune_(dense(), 0.5), str(tmp_path / "adapter")
    base.save_pretrained(tmp_path / "pruned")
    model = tuned(base).eval()
    for W in (each for each in model.parameters() if each.requires_grad):
        W.detach().normal_()
    model.save_pretrained(folder)
    reopened = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    assert_close(reopened(IDS).logits, model(IDS).logits)
    with pytest.raises(ValueError, match="trained on a pruned base"):
        peft.PeftModel.from_pretrained(dense(), folder)
    with pytest.raises(ValueError, match="trained on a pruned base"):
        tuned(dense()).load_adapter(folder, "second")


def resume(base, folder):
    model = peft.get_peft_model(base, lora())
    return model, lambda: model.load_adapter(folder.parent, "default", subfolder=folder.name)


def hotswap(base, folder):
    from peft.utils.hotswap import hotswap_adapter

    model = peft.get_peft_model(base, lora())
    return model, lambda: hotswap_adapter(model, str(folder), "default")


def hotswap_in_transformers(base, folder):
    base.add_adapter(lora())
    return base, lambda: base.load_adapter(str(folder), "default", hotswap=True)


@pytest.mark.parametrize("refill", [resume, hotswap, hotswap_in_transformers])
def test_weights_that_go_into_an_existing_adapter_need_their_base(dense, tmp_path, refill):
    tuned = peft.get_peft_model(prune_(dense(), 0.5), lora())
    tuned.save_pretrained(tmp_path / "adapter")
    model, load = refill(dense(), tmp_path / "adapter")
    before = model(IDS).logits
    with pytest.raises(ValueError, match="trained on a pruned base"):
        load()
    assert torch.equal(model(IDS).logits, before)
    model, load = refill(prune_(dense(), 0.5), tmp_path / "adapter")
    load()
    assert_close(model(IDS).logits, tuned(IDS).logits)


def test_weights_without_a_config_still_go_into_an_existing_adapter(dense, tmp_path):
    tuned = peft.get_peft_model(dense(), lora())
    tuned.save_pretrained(tmp_path / "adapter")
    (tmp_path / "adapter" / "adapter_config.json").unlink()
    model, load = resume(dense(), tmp_path / "adapter")
    load()
    assert_close(model(IDS).logits, tuned(IDS).logits)


def test_patterns_in_the_config_keep_their_order(dense, tmp_path):
    """The first that matches a layer wins."""
    pytest.importorskip("peft", "0.22")  # Earlier ones sort the patterns, on a dense base too.
    config = lora(alpha_pattern={"q_proj": 64, ".*_proj": 1})
    model = peft.get_peft_model(prune_(dense(), 0.5), config)
    model.save_pretrained(tmp_path / "adapter")
    reopened = peft.PeftModel.from_pretrained(prune_(dense(), 0.5), tmp_path / "adapter")
    for each in (model, reopened):
        assert each.get_base_model().model.layers[0].self_attn.q_proj.scaling == {"default": 32}


def test_zeros_of_other_weights_do_not_count(dense, tmp_path):
    base, other = prune_(dense(), 0.5, filter=lambda name, _: "up_proj" in name), dense()
    peft.get_peft_model(base, lora()).save_pretrained(tmp_path / "adapter")
    other.get_input_embeddings().weight.detach()[16:] = 0
    with pytest.raises(ValueError, match="trained on a pruned base"):
        peft.PeftModel.from_pretrained(other, tmp_path / "adapter")


def test_adapter_stays_tied_when_it_is_saved_again_without_a_sparse_base(dense, tmp_path):
    peft.get_peft_model(prune_(dense(), 0.5), lora()).save_pretrained(tmp_path / "first")
    model = peft.PeftModel.from_pretrained(densify(prune_(dense(), 0.5)), tmp_path / "first")
    model.save_pretrained(tmp_path / "second")
    peft.PeftConfig.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "first")
    for name in ("first", "second"):
        with pytest.raises(ValueError, match="trained on a pruned base"):
            peft.PeftModel.from_pretrained(dense(), tmp_path / name)


def test_what_is_uploaded_is_tied_to_its_base(dense, tmp_path, monkeypatch):
    model, hub = prune_(dense(), 0.5), mock.MagicMock()
    model.add_adapter(lora())
    for name in ("hf_api", "create_repo", "create_and_tag_model_card"):
        monkeypatch.setattr(transformers.modeling_utils, name, hub, raising=False)

    def upload(folder, *args, **kwargs):
        shutil.copytree(folder, tmp_path / "uploaded")

    monkeypatch.setattr(model, "_upload_modified_files", upload)
    monkeypatch.setattr(socket, "socket", None)
    model.save_pretrained(str(tmp_path / "adapter"), push_to_hub=True)
    with pytest.raises(ValueError, match="trained on a pruned base"):
        peft.PeftModel.from_pretrained(dense(), tmp_path / "uploaded")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("imports", "error", "message"),
    [
        ("peft", "KeyError", "needs the pruned base"),
        ("sparsemod, peft", "ValueError", "trained on a pruned base"),
    ],
)
def test_a_new_process_refuses_the_dense_base_and_opens_the_pruned_one(
    dense, tmp_path, imports, error, message
):
    base = prune_(dense(), 0.5)
    base.save_pretrained(tmp_path / "pruned")
    peft.get_peft_model(base, lora()).save_pretrained(tmp_path / "adapter")
    code = f"""if True:
        import os, transformers, {imports}
        os.chdir({str(tmp_path)!r})
        if "sparsemod" in vars():
            base = transformers.AutoModelForCausalLM.from_pretrained("dense")
            try:
                peft.get_peft_model(base, peft.LoraConfig(r=2)).load_adapter("adapter", "default")
            except ValueError as error:
                print(error)
        for load in (transformers.PreTrainedModel.load_adapter, peft.PeftModel.from_pretrained):
            try:
                load(transformers.AutoModelForCausalLM.from_pretrained("dense"), "adapter")
            except {error} as error:
                print(error)
        if "sparsemod" in vars():
            peft.AutoPeftModelForCausalLM.from_pretrained("adapter")"""
    assert run_python("-c", code).count(message) == 2 + ("sparsemod" in imports)
