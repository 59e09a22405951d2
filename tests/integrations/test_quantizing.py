"""A quantizer that cannot take a sparse model names `densify`, after which it can."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sparsemod import densify, prune_

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def dynamic(model):
    return pytest.importorskip("torch.ao.quantization").quantize_dynamic(model)


def torchao(model):
    ao = pytest.importorskip("torchao.quantization")
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    return model


@pytest.mark.parametrize("quantize", [dynamic, pytest.param(torchao, marks=pytest.mark.slow)])
def test_refusal_leaves_the_model_whole(quantize):
    model, x = prune_(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 4)), 0.5), torch.randn(3, 32)
    expected = model(x)
    with pytest.raises(NotImplementedError, match=r"sparsemod\.densify\(model\)"):
        quantize(model)
    assert torch.equal(model(x), expected)
    assert_close(quantize(densify(model))(x), expected, rtol=0, atol=0.03)


def test_from_pretrained_with_another_quantizer(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    prune_(transformers.ResNetModel(config), 0.5).save_pretrained(tmp_path)
    quantizer = transformers.FineGrainedFP8Config()
    with pytest.raises(ValueError, match=r"sparsemod\.densify\(model\)"):
        transformers.ResNetModel.from_pretrained(tmp_path, quantization_config=quantizer)
