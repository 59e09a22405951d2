"""Pruned models of transformers: saving, opening, training, offloading and adapting them."""

import copy
import json
import shutil

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from sparsemod import (
    Sparse,
    SparseParameter,
    dense_state_dict,
    densify,
    prune_,
    rewire_,
    set_pattern_,
    sparsify,
)
from sparsemod._pruning.conversion import convertible
from tests.helpers import ring, run_python

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
AutoModel = transformers.AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("error:These .* weights stay dense")

SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0}
FEED = {"intermediate_size": 24, "num_key_value_heads": 2}
CONFIGS = {
    "gpt2": {},
    "llama": FEED,
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "mixtral": FEED | {"num_local_experts": 3},
    "llama4_text": FEED | {"num_local_experts": 3, "head_dim": 8, "intermediate_size_mlp": 24},
}
IDS = torch.arange(24).view(2, 12) * 7 % 40


def pruned(kind="gpt2", seed=0):
    """A dense model with zeros in every weight that `sparsify` takes, tied ones too."""
    torch.manual_seed(seed)
    model = AutoModel.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **CONFIGS[kind]))
    for weight in convertible(model).values():
        weight.data *= 5 * (torch.rand_like(weight) < 0.3)
    return model.eval()


def sparse_names(model):
    return [name for name, each in model.named_parameters() if isinstance(each, Sparse)]


def assert_same(model, other):
    assert sparse_names(model) == sparse_names(other)
    assert list(dict(model.named_parameters())) == list(dict(other.named_parameters()))
    assert_close(dict(model.state_dict()), dict(other.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("shard_size", ["1GB", 600])
@pytest.mark.parametrize("kind", CONFIGS)
def test_round_trip(kind, shard_size, tmp_path):
    dense = pruned(kind)
    model = sparsify(copy.deepcopy(dense))
    assert sparse_names(model) == list(convertible(dense)) and len(sparse_names(model)) > 8
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    opened, report = AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_same(opened, model)
    assert_same(sparsify(pruned(kind, seed=1), checkpoint=tmp_path), model)
    is_tied = opened.get_input_embeddings().weight is opened.get_output_embeddings().weight
    assert is_tied == model.config.tie_word_embeddings
    assert_close(opened(IDS).logits, dense(IDS).logits)
    assert opened.generate(IDS, max_new_tokens=3).equal(dense.generate(IDS, max_new_tokens=3))
    if shard_size == 600:
        files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
        assert any(files[key] != files[f"{key}.bitmap"] for key in sparse_names(model))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sparsify(pruned()).save_pretrained(folder := tmp_path_factory.mktemp("gpt2"))
    return folder


def test_dtype_casts_only_the_values(folder):
    assert_same(AutoModel.from_pretrained(folder, dtype="bfloat16"), sparsify(pruned()).bfloat16())
    assert AutoModel.from_pretrained(folder).half().dtype == torch.float16


def test_another_head_takes_the_sparse_body(folder, tmp_path):
    body = transformers.AutoModel.from_pretrained(folder)
    assert_same(body, sparsify(pruned()).transformer)
    body.save_pretrained(tmp_path)
    Classifier = transformers.AutoModelForSequenceClassification
    model = Classifier.from_pretrained(tmp_path, num_labels=16)
    assert_same(model.transformer, body)
    model.score.weight = SparseParameter(ring(16).float())
    model.save_pretrained(tmp_path)
    assert_same(Classifier.from_pretrained(tmp_path), model)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        Classifier.from_pretrained(tmp_path, num_labels=3)
    other = Classifier.from_pretrained(tmp_path, num_labels=3, ignore_mismatched_sizes=True)
    assert_same(other.transformer, body)


def test_sizes_are_those_of_what_is_stored_and_counts_those_of_the_matrices(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=128, n_head=2, vocab_size=64, n_positions=8)
    dense = transformers.GPT2LMHeadModel(config)
    model = prune_(copy.deepcopy(dense), 0.9, filter=lambda name, _: "wpe" not in name)
    assert model.num_parameters() == dense.num_parameters()
    model.save_pretrained(tmp_path, max_shard_size=dense.get_memory_footprint() // 4)
    assert len([*tmp_path.glob("*.safetensors")]) == 1
    values = sum(each.nbytes for each in model.parameters())
    nnz = sum(model.get_parameter(name).nnz() for name in sparse_names(model))
    for each in (model, AutoModel.from_pretrained(tmp_path)):
        # A column takes two bytes, and the row pointers less than one more.
        assert 2 * nnz < each.get_memory_footprint(return_buffers=False) - values < 3 * nnz
    without = model.get_memory_footprint(return_buffers=False)
    model.register_buffer("same_pattern", model.lm_head.weight.detach())
    assert model.get_memory_footprint(False) == without
    buffers = sum(each.nbytes for each in model.buffers())
    assert model.get_memory_footprint() == without + buffers


def test_loading_builds_no_dense_weight(folder):
    shapes = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if type(result) is torch.Tensor and not result.is_meta:
                shapes.add(result.shape)
            return result

    with Watching():
        model = AutoModel.from_pretrained(folder)
    assert shapes and shapes.isdisjoint(each.shape for each in convertible(model).values())


def test_opened_model_rewires_saves_again_and_densifies(folder, tmp_path):
    model = AutoModel.from_pretrained(folder)
    set_pattern_(model.lm_head.weight, torch.zeros(2, 0, dtype=torch.int64))
    model.save_pretrained(tmp_path)
    assert_same(AutoModel.from_pretrained(tmp_path), model)
    model.save_pretrained(tmp_path / "given", state_dict=dense_state_dict(model))
    densify(model).save_pretrained(tmp_path)
    for each in (tmp_path, tmp_path / "given"):
        assert "quantization_config" not in (each / "config.json").read_text()
        assert_same(AutoModel.from_pretrained(each), model)


@pytest.mark.parametrize("finish", [densify, lambda model: model])
def test_model_built_from_the_saved_config_saves_again(finish, tmp_path):
    sparsify(pruned("mixtral")).save_pretrained(tmp_path)
    model = AutoModel.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    finish(sparsify(model, checkpoint=tmp_path)).save_pretrained(tmp_path / "again")
    assert_same(AutoModel.from_pretrained(tmp_path / "again"), model)
    on_meta = AutoModel.from_pretrained(tmp_path, device_map="meta", use_kernels=False)
    assert sparse_names(on_meta) == list(convertible(model))


def test_given_state_dict_is_what_is_saved(tmp_path):
    other = sparsify(pruned(seed=1))
    sparsify(pruned()).save_pretrained(tmp_path, state_dict=other.state_dict())
    assert not [
        key for key in safetensors.load_file(tmp_path / "model.safetensors") if "ind" in key
    ]
    assert_same(AutoModel.from_pretrained(tmp_path), other)


def test_weight_that_stays_under_its_mask_is_saved_too(tmp_path):
    model = pruned()
    nn.init.normal_(model.transformer.ln_f.weight)
    prune.l1_unstructured(model.transformer.ln_f, "weight", 0.5)
    with pytest.warns(UserWarning, match="ln_f.weight: a vector"):
        sparsify(model).save_pretrained(tmp_path)
    for opened in (AutoModel.from_pretrained(tmp_path), sparsify(pruned(), checkpoint=tmp_path)):
        assert_close(opened(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("part", ["", ".bitmap", ".shape", ".digest"])
def test_damaged_file_names_the_key(part, folder, tmp_path):
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    state, key = (
        safetensors.load_file(folder / "model.safetensors"),
        "transformer.h.1.mlp.c_fc.weight",
    )
    whole = state.pop(key + part)
    faults = [{key + part: whole[:-1]}, {key + part: whole + 1}, {}]
    for fault in {"": faults[::2], ".digest": faults[:2]}.get(part, faults):
        safetensors.save_file(state | fault, tmp_path / "model.safetensors")
        with pytest.raises(RuntimeError, match=key):
            AutoModel.from_pretrained(tmp_path)


def fail_at_shard(count, fail, monkeypatch):
    write, written = transformers.modeling_utils.safe_save_file, []

    def write_some(*args, **kwargs):
        written.append(fail() if len(written) == count else write(*args, **kwargs))

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", write_some)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("variant", [None, "fp32"])
@pytest.mark.parametrize(("count", "shard_size"), [(0, 600), (1, 600), (9, 600), (0, "1GB")])
def test_failed_save_leaves_the_earlier_one(count, shard_size, variant, tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    old = sparsify(pruned())
    old.save_pretrained(tmp_path, max_shard_size=600, variant=variant)
    new, before = rewire_(copy.deepcopy(old), 0.3), contents(tmp_path)
    new.config.layer_norm_epsilon = 0.5
    with monkeypatch.context() as patching, pytest.raises(KeyboardInterrupt):
        fail_at_shard(count, interrupt, patching)
        new.save_pretrained(tmp_path, max_shard_size=shard_size, variant=variant)
    assert contents(tmp_path) == before
    new.save_pretrained(tmp_path, max_shard_size=shard_size, variant=variant)
    assert_same(AutoModel.from_pretrained(tmp_path, variant=variant), new)
    assert not any(file.is_dir() for file in tmp_path.iterdir())


@pytest.mark.parametrize("count", [0, 1, 9])
def test_killed_save_leaves_nothing_that_opens_but_the_earlier_one(count, tmp_path, monkeypatch):
    old, folder, left = sparsify(pruned()), tmp_path / "saved", tmp_path / "left"
    old.save_pretrained(folder, max_shard_size=600)
    # A process that is killed cleans nothing up, so it leaves what the folder then holds.
    fail_at_shard(count, lambda: shutil.copytree(folder, left), monkeypatch)
    rewire_(copy.deepcopy(old), 0.3).save_pretrained(folder, max_shard_size=600)
    with pytest.raises(OSError):
        AutoModel.from_pretrained(left)
    with pytest.raises((OSError, RuntimeError)):
        sparsify(pruned(), checkpoint=left)
    (earlier,) = left.glob("earlier-save-*")
    assert_same(AutoModel.from_pretrained(earlier), old)


def test_model_cannot_be_saved_over_the_shards_that_it_reads_from(tmp_path):
    sparsify(pruned()).save_pretrained(tmp_path, max_shard_size=600)
    parts = ["lm_head", *(f"transformer.{name}" for name in ("wte", "wpe", "ln_f"))]
    places, before = dict.fromkeys(parts, "cpu") | {"transformer.h": "disk"}, contents(tmp_path)
    model = AutoModel.from_pretrained(tmp_path, device_map=places)
    with pytest.raises(FileNotFoundError, match="another folder"):
        model.save_pretrained(tmp_path, max_shard_size=600)
    assert contents(tmp_path) == before
    model.save_pretrained(tmp_path / "other", max_shard_size=600)
    assert_same(AutoModel.from_pretrained(tmp_path / "other"), sparsify(pruned()))


def test_process_that_is_not_the_main_one_leaves_the_config(tmp_path):
    (model := sparsify(pruned())).save_pretrained(tmp_path, max_shard_size=600)
    model.save_pretrained(tmp_path, max_shard_size=600, is_main_process=False)
    assert_same(AutoModel.from_pretrained(tmp_path), model)


def test_dense_weights_are_cast_under_another_prefix(folder):
    body = transformers.AutoModel.from_pretrained(folder, dtype="bfloat16")
    assert_same(body, sparsify(pruned()).transformer.bfloat16())


def test_dense_weight_of_another_shape_is_refused(folder):
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        AutoModel.from_pretrained(folder, n_positions=7)


def test_version_that_loads_in_another_way_is_refused(folder, monkeypatch):
    past_the_wrap = transformers.modeling_utils.convert_and_load_state_dict_in_model.__wrapped__
    monkeypatch.setattr(transformers.modeling_utils, past_the_wrap.__name__, past_the_wrap)
    with pytest.raises(NotImplementedError, match=r"transformers \d.*sparsify\(model"):
        AutoModel.from_pretrained(folder, ignore_mismatched_sizes=True)


OPEN = """
import sys
{}
from transformers import AutoModelForCausalLM
try:
    print(AutoModelForCausalLM.from_pretrained(sys.argv[1]).lm_head.weight.nnz())
except RuntimeError:
    print("refused")
    import sparsemod
    print(AutoModelForCausalLM.from_pretrained(sys.argv[1]).lm_head.weight.nnz())
"""


@pytest.mark.parametrize(
    "first", ["import sparsemod; assert 'transformers' not in sys.modules", ""]
)
def test_another_process_needs_only_the_import(first, folder):
    expected = [str(int(pruned().lm_head.weight.count_nonzero()))]
    assert (
        run_python("-c", OPEN.format(first), folder).split() == ["refused"] * (not first) + expected
    )


def test_trainer_resumes_and_its_checkpoints_open(folder, tmp_path):
    def train(model, output, **options):
        arguments = transformers.TrainingArguments(
            output, max_steps=4, save_steps=2, learning_rate=0.01, use_cpu=True, report_to=[]
        )
        data = [{"input_ids": row, "labels": row} for row in IDS]
        transformers.Trainer(model, arguments, train_dataset=data).train(**options)
        return model

    model = train(sparsify(pruned()), tmp_path)
    assert not model.lm_head.weight.to_dense().equal(pruned().lm_head.weight)
    assert_same(AutoModel.from_pretrained(tmp_path / "checkpoint-4"), model)
    halfway = str(tmp_path / "checkpoint-2")
    for start in (AutoModel.from_pretrained(folder), sparsify(pruned(seed=1))):
        assert_same(train(start, tmp_path / "again", resume_from_checkpoint=halfway), model)
    AutoModel.from_pretrained(halfway).save_pretrained(halfway, max_shard_size=600)
    (tmp_path / "checkpoint-2" / "model.safetensors").unlink()
    start = sparsify(pruned(seed=1))
    assert_same(train(start, tmp_path / "again", resume_from_checkpoint=halfway), model)


def test_convolutions_of_a_vision_model_round_trip(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    dense, x = transformers.ResNetForImageClassification(config).eval(), torch.randn(2, 3, 16, 16)
    for weight in convertible(dense).values():
        weight.data *= torch.rand_like(weight) < 0.3
    sparsify(copy.deepcopy(dense)).save_pretrained(tmp_path)
    opened = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    assert len(sparse_names(opened)) > 6
    assert_close(opened(x).logits, dense(x).logits)


@pytest.mark.parametrize("on_disk", [None, "transformer.h", "transformer.wte", ""])
def test_device_map(on_disk, folder, tmp_path):
    parts = ["lm_head", *(f"transformer.{name}" for name in ("wte", "wpe", "h", "ln_f"))]
    places = dict.fromkeys(parts, "cpu") | {on_disk: "disk"}
    places["lm_head"] = places["transformer.wte"]
    device_map = {None: "auto", "": {"": "disk"}}.get(on_disk, places)
    pruned().save_pretrained(tmp_path)
    try:
        AutoModel.from_pretrained(tmp_path, device_map=device_map)(IDS).logits.cpu()
    except (KeyError, RuntimeError):
        pytest.skip("this transformers cannot run the dense model so either")
    model = AutoModel.from_pretrained(folder, device_map=device_map)
    assert_close(model(IDS).logits, pruned()(IDS).logits)
    assert sum(each.is_meta for each in model.parameters()) or on_disk is None


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_lora_trains_on_a_sparse_base_and_merges_after_densify(kind):
    peft = pytest.importorskip("peft")
    models = []
    for base in (sparsify(pruned(kind)), pruned(kind)):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear", fan_in_fan_out=kind == "gpt2")
        models.append(model := peft.get_peft_model(base, config))
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        for _ in range(3):
            optimizer.zero_grad()
            model(IDS, labels=IDS).loss.backward()
            optimizer.step()
    model, expected = models[0], models[1](IDS).logits
    assert (expected - pruned(kind)(IDS).logits).abs().max() > 0.01
    for merge in (model.merge_and_unload, model.merge_adapter):
        with pytest.raises(NotImplementedError, match=r"sparsemod.densify\(model\)"):
            merge()
    assert_close(model(IDS).logits, expected)
    assert_close(densify(model).merge_and_unload()(IDS).logits, expected)


TINY = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
WORDS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def test_base_model_opens_the_checkpoint_of_a_vision_language_model(tmp_path):
    config = transformers.AutoConfig.for_model(
        "qwen2_vl",
        text_config=TINY | WORDS | {"num_key_value_heads": 2},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2},
    )
    model = prune_(transformers.AutoModelForImageTextToText.from_config(config), 0.6)
    model.save_pretrained(tmp_path)
    opened = transformers.AutoModel.from_pretrained(tmp_path)
    assert_close(opened.state_dict(), model.model.state_dict())


def test_one_tower_opens_the_checkpoint_of_both(tmp_path):
    vision = TINY | {"image_size": 8, "patch_size": 4}
    config = transformers.CLIPConfig(text_config=TINY | WORDS, vision_config=vision)
    (model := prune_(transformers.CLIPModel(config), 0.6)).save_pretrained(tmp_path)
    ids, text = torch.tensor([[1, 5, 2]]), transformers.CLIPTextModel.from_pretrained(tmp_path)
    assert_close(text(ids).pooler_output, model.eval().text_model(ids).pooler_output)
    densify(transformers.CLIPModel.from_pretrained(tmp_path)).save_pretrained(tmp_path / "dense")
    assert "sparsemod" not in (tmp_path / "dense" / "config.json").read_text()


@pytest.mark.parametrize("lost", [["wte.weight"], ["c_fc.weight", "c_fc.weight.digest"]])
def test_pattern_without_its_values_names_the_key(lost, tmp_path):
    from safetensors.torch import load_file, save_file

    config = transformers.GPT2Config(n_layer=1, n_embd=24, vocab_size=64)
    model = prune_(transformers.GPT2LMHeadModel(config), 0.5, filter=lambda *_: True)
    model.save_pretrained(tmp_path)
    state = load_file(file := tmp_path / "model.safetensors")
    state = {key: each.clone() for key, each in state.items() if not key.endswith(tuple(lost))}
    save_file(state, file, {"format": "pt"})
    with pytest.raises(RuntimeError, match=f'{lost[0]}", but not its values'):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_pruned_language_model_exports():
    config = transformers.GPT2Config(n_layer=1, n_embd=24, vocab_size=64, use_cache=False)
    model, ids = prune_(transformers.GPT2LMHeadModel(config).eval(), 0.5), torch.randint(64, (2, 7))
    assert_close(torch.export.export(model, (ids,)).module()(ids).logits, model(ids).logits)


def test_another_loader_in_a_part_of_the_config_is_refused_and_kept(tmp_path):
    vision = TINY | {"image_size": 8, "patch_size": 4}
    config = transformers.CLIPConfig(text_config=TINY | WORDS, vision_config=vision)
    model = prune_(transformers.CLIPModel(config), 0.6)
    model.config.text_config.quantization_config = {"quant_method": "gptq"}
    with pytest.raises(NotImplementedError, match="only one loader"):
        model.save_pretrained(tmp_path)
    assert model.config.text_config.quantization_config == {"quant_method": "gptq"}
