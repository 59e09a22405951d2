"""What release 93d3bd9 wrote opens, and so does all that stored data names.

Checkpoints and optimizer state have their fixtures in the tests of their formats.
"""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sparsemod import Sparse, SparseBuffer, SparseParameter
from tests.helpers import ROOT, assert_holds, masked
from tests.stored import IDS, Mixed, language_model, stripes, trained

FIXTURES = ROOT / "tests" / "fixtures"
SCHEMAS = {
    "product": "(Tensor values, Tensor indices, SymInt[] shape, Tensor x, SymInt dim, "
    "bool transpose) -> Tensor",
    "sampled": "(Tensor indices, SymInt[] shape, Tensor a, Tensor b, SymInt dim) -> Tensor",
    "extremes": "(Tensor values, Tensor indices, SymInt[] shape, Tensor x, bool largest) -> "
    "(Tensor, Tensor)",
    "convolution": "(Tensor indices, SymInt[] shape, Tensor first, Tensor second, SymInt wanted, "
    "SymInt[] size, SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups) -> Tensor",
    "rows": "(Tensor values, Tensor indices, SymInt[] shape, Tensor index) -> Tensor",
    "rows_backward": "(Tensor table, Tensor indices, SymInt[] shape, Tensor index) -> Tensor",
    "transposed_indices": "(Tensor indices, SymInt rows, SymInt columns) -> "
    "(Tensor, Tensor, Tensor)",
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_operator_keeps_its_schema(name):
    schema = getattr(torch.ops.sparsemod, name).default._schema
    assert str(schema) == f"sparsemod::{name}{SCHEMAS[name]}"


def test_pickles_name_the_released_function():
    rebuild, _ = Sparse(torch.eye(2)).__reduce_ex__(2)
    assert (rebuild.__module__, rebuild.__qualname__) == ("sparsemod.serialization", "rebuild")


def test_pickled_model():
    with torch.serialization.safe_globals([nn.Module, set]):
        model = torch.load(FIXTURES / "format2_model.pt")
    assert isinstance(model.W, SparseParameter) and isinstance(model.A, SparseBuffer)
    assert_holds(model.W, stripes(5, 5))
    assert_holds(model.A, stripes(5, 5).T)
    assert model.W.note == "kept" and "A" not in model.state_dict()


def test_exported_program():
    module = torch.export.load(FIXTURES / "format2_program.pt2").module()
    result, expected = module(IDS), (reference := Mixed(masked))(IDS)
    assert_close(result, expected)
    (result.sum() + expected.sum()).backward()
    for name, dense in reference.named_parameters():
        assert_close(module.get_parameter(name).grad, dense.grad[dense != 0])


def test_pretrained_folder():
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "format2_pretrained")
    assert isinstance(model.lm_head.weight, SparseParameter)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_close(model(IDS[None]).logits, language_model(transformers)(IDS[None]).logits)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_of_two_shards_resumes():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model = Mixed(lambda weight: SparseParameter(torch.ones_like(weight).triu()))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=FIXTURES / "format2_distributed")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    reference = Mixed(masked)
    trained(reference, torch.optim.Adam(reference.parameters(), 0.01), steps=4)
    trained(model, optimizer, steps=2)
    for W, dense in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(W.to_dense(), dense)
