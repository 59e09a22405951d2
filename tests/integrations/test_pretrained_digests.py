"""``from_pretrained`` casts a digest of floats with the weights, and still checks it."""

import copy

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from sparsemod import dense_state_dict, prune_, rewire_

transformers = pytest.importorskip("transformers")
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])


@pytest.fixture
def model():
    config = transformers.GPT2Config(n_layer=1, n_embd=24, n_head=2, vocab_size=50, n_positions=16)
    return prune_(transformers.GPT2LMHeadModel(config), 0.5)


def save(model, folder, change):
    model.save_pretrained(folder)
    state = safetensors.torch.load_file(folder / "model.safetensors")
    state = {key: change(key, part).clone() for key, part in state.items()}
    safetensors.torch.save_file(state, folder / "changed", {"format": "pt"})
    (folder / "changed").replace(folder / "model.safetensors")


@each_dtype
@pytest.mark.parametrize("stored", [torch.int64, torch.float32, torch.bfloat16])
def test_either_kind_opens_in_any_dtype(stored, dtype, model, tmp_path):
    save(model, tmp_path, lambda key, part: part.to(stored) if key.endswith(".digest") else part)
    opened = type(model).from_pretrained(tmp_path, dtype=dtype)
    assert_close(dense_state_dict(opened), dense_state_dict(model.to(dtype)), rtol=0, atol=0)


@each_dtype
def test_average_of_different_patterns_is_refused(dtype, model, tmp_path):
    other = rewire_(copy.deepcopy(model), 0.3).state_dict()
    save(model, tmp_path, lambda key, x: (x + other[key]) / 2 if x.is_floating_point() else x)
    with pytest.raises(RuntimeError, match="different patterns"):
        type(model).from_pretrained(tmp_path, dtype=dtype)
