"""A wrap sees the same call however its arguments are passed, and whatever name it is called by."""

import itertools

import pytest
import safetensors.torch
import torch
from torch import nn

from sparsemod import Sparse, SparseParameter, compact_state_dict
from tests.helpers import assert_holds, ring, run_python


@pytest.fixture(autouse=True)
def wraps():
    Sparse(ring())


def layer(weight):
    model = nn.Sequential(nn.Linear(5, 5, bias=False))
    model[0].weight = weight
    return model


def orders(**keywords):
    return map(dict, itertools.permutations(keywords.items()))


@pytest.mark.parametrize("kind", [nn.Parameter, SparseParameter])
def test_keywords_in_any_order(kind):
    hooks = pytest.importorskip("accelerate.hooks")
    model = layer(kind(ring()))
    for keywords in orders(module=model, tensor_name="0.weight", device="cpu", value=2 * ring()):
        model[0].weight = kind(ring())
        hooks.set_module_tensor_to_device(**keywords)
        assert torch.equal(model[0].weight, 2 * ring())
        assert isinstance(model[0].weight, Sparse) == (kind is SparseParameter)


def test_self_as_a_keyword():
    model = layer(nn.Parameter(ring()))[0]
    for keywords in orders(self=model, destination={}, prefix="", keep_vars=False):
        nn.Module._save_to_state_dict(**keywords)
        assert list(keywords["destination"]) == ["weight"]


def test_bad_dense_call_gets_the_error_of_the_original():
    hooks, model = pytest.importorskip("accelerate.hooks"), layer(nn.Parameter(ring()))
    with pytest.raises(TypeError, match="missing 2 required"):
        hooks.set_module_tensor_to_device(model)
    with pytest.raises(TypeError, match="missing 1 required"):
        hooks.set_module_tensor_to_device(device="cpu", module=model)
    with pytest.raises(ValueError, match="does not have a parameter"):
        hooks.set_module_tensor_to_device(model, "0.wait", "cpu")


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("digest", [torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("save", [nn.Module.state_dict, compact_state_dict])
@pytest.mark.parametrize("module", ["", ".utils", ".utils.modeling", ".big_modeling"])
def test_accelerates_loader_under_each_name(module, save, digest, dtype, tmp_path):
    load = pytest.importorskip(f"accelerate{module}").load_checkpoint_in_model
    state, file = save(layer(SparseParameter(ring(shift=2)))), str(tmp_path / "model.safetensors")
    state["0.weight.digest"] = state["0.weight.digest"].to(digest)
    safetensors.torch.save_file(state, file, {"format": "pt"})
    by_position, by_keyword = (layer(SparseParameter(ring())) for _ in range(2))
    load(by_position, file, {"": "cpu"}, None, dtype)
    load(dtype=dtype, device_map={"": "cpu"}, checkpoint=file, model=by_keyword)
    for model in (by_position, by_keyword):
        assert_holds(model[0].weight, ring(shift=2))
        assert model[0].weight.dtype is (dtype or torch.float64)


def test_accelerates_loader_imported_before_the_first_sparse_tensor(tmp_path):
    pytest.importorskip("accelerate")
    torch.save(layer(SparseParameter(ring(shift=2))).state_dict(), tmp_path / "model.bin")
    program = """
import sys
from accelerate import load_checkpoint_in_model
from tests.integrations.test_keywords import *

model = layer(SparseParameter(ring()))
load_checkpoint_in_model(model, sys.argv[1], device_map={"": "cpu"})
assert_holds(model[0].weight, ring(shift=2))
"""
    run_python("-c", program, tmp_path / "model.bin")


def test_accelerates_loader_past_its_wrap_leaves_the_model_as_it_was(tmp_path):
    load = pytest.importorskip("accelerate").load_checkpoint_in_model.__wrapped__
    torch.save(layer(SparseParameter(2 * ring(shift=2))).state_dict(), tmp_path / "model.bin")
    model = layer(SparseParameter(ring()))
    with pytest.raises(ValueError, match="shape"):
        load(model, str(tmp_path / "model.bin"), device_map={"": "cpu"})
    assert_holds(model[0].weight, ring())
