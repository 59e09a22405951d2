import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sparsemod import PatternMismatchError, Sparse, SparseBuffer, SparseParameter
from tests.helpers import Layer, assert_holds, each_kind, holder, ring, scattered


@pytest.fixture(params=["set_data", "swap_tensors", "overwrite"])
def conversion_mode(request):
    torch.__future__.set_swap_module_params_on_conversion(request.param == "swap_tensors")
    torch.__future__.set_overwrite_module_params_on_conversion(request.param == "overwrite")
    yield request.param
    torch.__future__.set_swap_module_params_on_conversion(False)
    torch.__future__.set_overwrite_module_params_on_conversion(False)


MOVES = {
    "float": nn.Module.float,
    "double": nn.Module.double,
    "half": lambda module: module.half().to(torch.float16),
    "cpu": nn.Module.cpu,
    "type": lambda module: module.type(torch.float32),
    "share_memory": nn.Module.share_memory,
    "meta": lambda module: module.to("meta"),
    "to_empty": lambda module: module.to("meta").to_empty(device="cpu"),
}


@each_kind
@pytest.mark.parametrize("move", MOVES)
def test_module_moves_as_with_dense(source, move, conversion_mode):
    dense = nn.Parameter(Sparse(source()).values())
    module = holder(W=SparseParameter(source()), A=SparseBuffer(source()), dense=dense)
    W, indices = module.W, module.W.indices()
    W.grad, dense.grad = W.with_values(torch.ones_like(dense)), torch.ones_like(dense)
    MOVES[move](module)
    assert (module.W is W) == (module.dense is dense)
    assert isinstance(module.W, SparseParameter) and module.W.requires_grad
    assert module.W.grad.dtype == module.dense.grad.dtype
    for tensor in (module.W, module.A):
        assert (tensor.dtype, tensor.device) == (module.dense.dtype, module.dense.device)
        assert tensor.is_shared() == module.dense.is_shared()
        assert tensor.shape == source().shape
        assert_close(tensor.indices(), indices)
        if move not in ("meta", "to_empty"):
            assert_close(tensor.values(), module.dense)


def test_indices_survive_half_precision():
    dense = torch.zeros(3, 70_001)
    dense[2, 70_000] = 2
    assert holder(W=SparseParameter(dense)).half().W.indices().tolist() == [[2], [70_000]]


def test_loading_follows_the_conversion_mode(conversion_mode):
    module = Layer(SparseParameter(ring()))
    W = module.W
    for source in (2 * ring(), scattered(5, 5)):
        module.load_state_dict(Layer(SparseParameter(source)).state_dict())
        assert module.W is W and isinstance(W, SparseParameter)
        assert_holds(W, source)


def test_forward_on_meta_gives_shapes():
    model = Layer(SparseParameter(scattered())).to("meta")
    model(torch.empty(3, 7, dtype=torch.float64, device="meta")).sum().backward()
    assert (model.W.grad.shape, model.W.grad.nnz()) == (model.W.shape, model.W.nnz())


def test_tied_weights_stay_tied():
    W = SparseParameter(ring())
    model = copy.deepcopy(nn.Sequential(Layer(W), Layer(W))).float()
    assert model[0].W is model[1].W is not W
    assert len(list(model.parameters())) == 3


def test_parameter_containers():
    weights = nn.ParameterList([SparseParameter(ring()), Sparse(scattered())])
    model = holder(items=weights, named=nn.ParameterDict({"a": SparseParameter(ring())})).float()
    assert [isinstance(W, SparseParameter) for W in model.parameters()] == [True] * 3
    assert "5x7" in repr(model)
    assert_holds(model.items[1], scattered().float())


@each_kind
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_is_independent_and_keeps_roles(source, duplicate):
    module = holder(W=SparseParameter(source()), A=SparseBuffer(source(), persistent=False))
    module.frozen = SparseParameter(source(), requires_grad=False)
    module.W.note = "mine"
    other = duplicate(module)
    nn.init.zeros_(module.W)
    assert_holds(other.W, source())
    assert isinstance(other.W, SparseParameter) and isinstance(other.A, SparseBuffer)
    assert (other.W.requires_grad, other.frozen.requires_grad) == (True, False)
    assert other.W.note == "mine" and "A" not in other.state_dict()


def test_shallow_copy_shares_the_values():
    W = SparseParameter(ring())
    other = copy.copy(W)
    nn.init.ones_(W)
    assert_holds(other, (ring() != 0).double())


def test_detach_data_and_clone_keep_the_matrix():
    W = SparseParameter(ring())
    for result in (W.detach(), W.data, W.clone(), W.to(torch.float32), W.contiguous()):
        assert_holds(result, ring())
    assert isinstance(torch.empty_like(W), Sparse)
    assert W.to("cpu") is W


def test_data_assignment_adopts_the_pattern():
    W = SparseParameter(ring())
    stale = (W @ ring()).sum()
    W.data = Sparse(scattered(5, 5))
    assert_holds(W, scattered(5, 5))
    (W @ ring()).sum().backward()
    assert torch.equal(W.grad.indices(), W.indices())
    with pytest.raises((PatternMismatchError, RuntimeError), match="pattern"):
        stale.backward()
    with pytest.raises(PatternMismatchError, match=r"Sparse\(dense\)"):
        W.data = ring()
