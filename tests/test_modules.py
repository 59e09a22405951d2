import pytest
import torch
from torch import nn

from sparsemod import Sparse, SparseBuffer, SparseParameter, find_unregistered, register_sparse
from tests.helpers import assert_holds, holder, ring


def test_native_tensors_are_found_and_converted():
    inner = holder(attribute=ring().to_sparse_csr(), loose=Sparse(ring()))
    inner.weight = nn.Parameter(ring().to_sparse())
    inner.register_buffer("buffer", ring().to_sparse(), persistent=False)
    model = holder(inner=inner, fine=SparseParameter(ring()), dense=ring())
    names = ["weight", "buffer", "attribute", "loose"]
    assert find_unregistered(model) == [f"inner.{name}" for name in names]
    assert register_sparse(model) is model and not find_unregistered(model)
    for name in names:
        assert_holds(getattr(inner, name), ring())
        assert isinstance(
            getattr(inner, name), SparseParameter if name == "weight" else SparseBuffer
        )
    assert "inner.buffer" not in model.state_dict() and "inner.loose" in model.state_dict()


def test_containers_become_modules_and_shared_tensors_stay_shared():
    shared = ring().to_sparse()
    model = holder(graphs=[shared, shared], named={"a": shared, "note": "text"})
    assert find_unregistered(model) == ["graphs.0", "graphs.1", "named.a"]
    register_sparse(model)
    assert model.graphs[0] is model.graphs[1] is model.named["a"]
    assert model.float().graphs[1].dtype == torch.float32 and model.named["note"] == "text"


def test_what_forward_derives_is_not_reported():
    model = holder(W=SparseParameter(ring()))
    model.cache = model.W.t(), 2 * model.W
    assert not find_unregistered(model)


def test_values_tied_to_another_parameter_are_not_cut_loose():
    model = holder(values=nn.Parameter(torch.ones(5)))
    model.W = torch.sparse_coo_tensor(ring().nonzero().T, model.values, (5, 5))
    with pytest.raises(ValueError, match="`W`.*with_values"):
        register_sparse(model)
    assert model.W.is_sparse


@pytest.mark.torch_sparse
def test_sparse_tensors_are_found_and_converted():
    from torch_sparse import SparseTensor

    fixed, trained = SparseTensor.from_dense(ring()), SparseTensor.from_dense(ring())
    model = holder(fixed=fixed, trained=trained.requires_grad_())
    assert find_unregistered(model) == ["fixed", "trained"]
    register_sparse(model)
    assert isinstance(model.fixed, SparseBuffer) and isinstance(model.trained, SparseParameter)
    assert_holds(model.trained, ring())


def test_checkpoint_from_before_the_conversion_loads():
    def model():
        result = holder(graph=ring().to_sparse(), graphs={"a": [Sparse(ring())]})
        result.bias = nn.Parameter(torch.randn(5))
        result.register_buffer("saved", ring().to_sparse())
        return result

    before, after = model(), register_sparse(model(), persistent=False)
    after.graph = after.graph
    assert {key.partition(".")[0] for key in after.state_dict()} == {"bias", "saved"}
    after.load_state_dict(before.state_dict())
    assert torch.equal(after.bias, before.bias)
    assert_holds(after.float().graphs["a"][0], ring())
    assert after.graph.dtype == after.graphs["a"][0].dtype == torch.float32


def test_what_trains_is_saved_whatever_persistent_says():
    model = register_sparse(holder(W=ring().to_sparse().requires_grad_()), persistent=False)
    assert "W" in model.state_dict()
