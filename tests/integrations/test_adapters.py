"""An adapter that was trained on a pruned base opens on that base, and on no denser one."""

import copy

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


def test_other_methods_are_not_silent(dense, tmp_path):
    model = peft.get_peft_model(prune_(dense(), 0.5), peft.IA3Config(task_type="CAUSAL_LM"))
    model.save_pretrained(tmp_path / "adapter")
    with pytest.warns(UserWarning, match="trained_on_a_base_that_sparsemod_pruned"):
        peft.PeftModel.from_pretrained(dense(), tmp_path / "adapter")


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["peft", "peft, sparsemod"])
def test_a_new_process_refuses_the_dense_base_and_opens_the_pruned_one(dense, tmp_path, imports):
    base = prune_(dense(), 0.5)
    base.save_pretrained(tmp_path / "pruned")
    peft.get_peft_model(base, lora()).save_pretrained(tmp_path / "adapter")
    code = f"""if True:
        import os, transformers, {imports}
        os.chdir({str(tmp_path)!r})
        try:
            base = transformers.AutoModelForCausalLM.from_pretrained("dense")
            peft.PeftModel.from_pretrained(base, "adapter")
        except ValueError as error:
            print(error)
        if "sparsemod" in vars():
            peft.AutoPeftModelForCausalLM.from_pretrained("adapter")"""
    assert "needs the pruned base" in run_python("-c", code)
