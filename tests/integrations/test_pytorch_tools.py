"""Tools of PyTorch that take a weight apart. They work, or name the way out."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter, find_unregistered
from tests.helpers import assert_holds, masked, ring, scattered, with_gaps

X = torch.arange(25.0, dtype=torch.float64).sin().view(5, 5)


def linear(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = weight
    return layer


NORMS = {
    "weight": parametrizations.weight_norm,
    "weight, older": nn.utils.weight_norm,
    "spectral": parametrizations.spectral_norm,
    "spectral, older": nn.utils.spectral_norm,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("matrix", [ring(), scattered(4, 5, density=0.7)])
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_norm_trains_as_on_the_masked_matrix(norm, matrix, dim):
    def build(role, matrix):
        torch.manual_seed(0)
        return norm(linear(role(matrix)), dim=dim)

    ours, theirs = build(SparseParameter, matrix), build(masked, matrix)
    assert not find_unregistered(ours)
    for layer in (ours, theirs):
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            layer(X).sin().sum().backward()
            for parameter in theirs.parameters() if layer is theirs else ():
                parameter.grad *= (matrix != 0) if parameter.shape == matrix.shape else 1
            optimizer.step()
    fresh = build(SparseParameter, matrix.roll(1, 0))
    fresh.load_state_dict(ours.state_dict())
    for layer in (ours, fresh):
        assert_close(layer.eval()(X), theirs.eval()(X))


def test_weight_norm_keeps_an_empty_row_out_of_the_gradients():
    layer = parametrizations.weight_norm(linear(SparseParameter(with_gaps())))
    layer(torch.ones(6).double()).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())
    parametrize.remove_parametrizations(layer, "weight")
    assert_holds(layer.weight, with_gaps())


@pytest.mark.parametrize("fast_mode", [False, True])
def test_gradcheck(fast_mode):
    inputs = SparseParameter(ring()), X.clone().requires_grad_()
    assert torch.autograd.gradcheck(torch.matmul, inputs, fast_mode=fast_mode)
    assert torch.autograd.gradgradcheck(lambda W, x: (W @ x).sin(), inputs, fast_mode=fast_mode)
    with pytest.raises(RuntimeError, match="Jacobian mismatch"):
        torch.autograd.gradcheck(lambda W, x: W.detach() @ (W @ x), inputs, fast_mode=fast_mode)


@pytest.mark.parametrize(
    ("call", "way_out"),
    [
        (lambda W: torch.func.jacfwd(torch.matmul)(W, X), "with_values"),
        (lambda W: torch.func.hessian(lambda W: (W @ X).sin().sum())(W), "with_values"),
    ],
)
def test_refusal_names_the_way_out(call, way_out):
    with pytest.raises(NotImplementedError, match=way_out):
        call(SparseParameter(ring()))


@pytest.mark.parametrize("matrix", [ring(), ring() + ring(shift=2)])
@pytest.mark.parametrize("chunk_size", [None, 1, 2])
def test_jacobian_is_that_of_the_masked_matrix(matrix, chunk_size):
    def jacobian(function, W):
        return torch.func.jacrev(function, chunk_size=chunk_size)(W)

    expected = jacobian(lambda W: (W * (matrix != 0) @ X).sin(), matrix)
    assert_close(jacobian(lambda W: (W @ X).sin(), Sparse(matrix)).to_dense(), expected)


@pytest.mark.parametrize(
    "method",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.9),
        lambda layer: prune.global_unstructured(
            [(layer, "weight")], prune.L1Unstructured, amount=22
        ),
    ],
)
def test_pytorchs_pruning_counts_the_zeros(method):
    layers = linear(SparseParameter(ring())), linear(masked(ring()))
    for layer in layers:
        method(layer)
        layer(X).sin().sum().backward()
        torch.optim.SGD([layer.weight_orig], 0.1).step()
        prune.remove(layer, "weight")
    assert_close(layers[0].weight.to_dense(), layers[1].weight)


def test_state_dicts_of_a_model_that_was_built_on_the_meta_device():
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    real, model = linear(SparseParameter(ring())), linear(SparseParameter(ring().to("meta")))
    assert get_model_state_dict(model).keys() <= real.state_dict().keys()
    state = model.to_empty(device="cpu").state_dict()
    assert state.keys() == real.state_dict().keys() and not any(
        each.is_meta for each in state.values()
    )
    model.load_state_dict(state)
    with pytest.raises(RuntimeError, match="meta device and never loaded"):
        real.load_state_dict(state)
    set_model_state_dict(model, get_model_state_dict(real))
    assert_holds(model.weight, ring())


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, W, x):
        ctx.W = W
        return W @ x

    @staticmethod
    def jvp(ctx, _, tangent):
        return ctx.W @ tangent


@pytest.mark.parametrize(
    "function",
    [
        lambda W, s: W.clone().mul_(s) @ X,
        lambda W, s: W.clone().add_(W * s) @ X,
        lambda W, s: torch.as_tensor(W * s, dtype=torch.float32) @ X.float(),
        lambda W, s: Product.apply(W, X * s),
    ],
)
def test_forward_mode(function):
    with forward_ad.dual_level():
        scale = forward_ad.make_dual(X[0, 1].clone(), X[0, 2].clone())
        assert_close(
            *(forward_ad.unpack_dual(function(W, scale)) for W in (Sparse(ring()), ring()))
        )


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_saved_tensor_hook_that_gives_back_the_values(use_reentrant):
    def pack(tensor):
        return tensor.values() if isinstance(tensor, Sparse) else tensor

    x = X.clone().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = torch.utils.checkpoint.checkpoint(
            lambda W, x: (W * x).to_dense(), Sparse(ring()), x, use_reentrant=use_reentrant
        )
    result.sum().backward()
    assert_close(x.grad, ring())
