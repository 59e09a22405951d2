"""The examples of pretrained models, on tiny stand-ins."""

import importlib.util
import re

import numpy as np
import pytest

from tests.helpers import ROOT, run_python

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

pytestmark = pytest.mark.slow  # Each form is measured in a process of its own.

WORDS = "a sparse model needs fewer weights than one that is dense".split()


def table_of(example, *arguments):
    output = run_python(ROOT / "examples" / example, *arguments, "--sparsities", 0.8)
    rows = re.findall(r"^((?:dense|80%|int8)[^:\n]*?)((?: +-?[\d.]+%?){4,})$", output, re.MULTILINE)
    table = {label: [float(cell.rstrip("%")) for cell in cells.split()] for label, cells in rows}
    assert ("int8, torchao" in table) == bool(importlib.util.find_spec("torchao"))
    return table, output


def test_language_model_learns_reopens_and_is_smaller(tmp_path):
    vocabulary = {word: at for at, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    sizes = {"vocab_size": len(WORDS), "n_positions": 40, "n_embd": 128, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(WORDS * 60))

    options = "--text", tmp_path / "text", "--length", 16, "--steps", 100
    table, output = table_of("prune_language_model.py", tmp_path, *options)
    (_, dense_file, *_), (perplexity, file, *_) = table["dense"], table["80% sparse"]
    assert file < 0.3 * dense_file and perplexity < len(WORDS) / 2
    assert re.search(r"80% sparse: '(\w+ ){31}\w+'", output)


def test_vision_model_is_compared_with_the_dense_one(tmp_path):
    image = pytest.importorskip("PIL.Image")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[128], depths=[2])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    settings = '{"image_processor_type": "ConvNextImageProcessor", "size": 32}'
    (tmp_path / "preprocessor_config.json").write_text(settings)
    for at, pixels in enumerate(np.random.default_rng(0).integers(256, size=(2, 40, 50, 3))):
        image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{at}.png")

    table, _ = table_of("prune_vision_model.py", tmp_path, "--images", tmp_path, "--crops", 9)
    assert table["dense"][:2] == [100, 100] and table["80% sparse"][1] == 100
    assert table["80% sparse"][2] < 0.6 * table["dense"][2]
