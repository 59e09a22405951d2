"""Routes around __torch_function__, with nnz == M == N, where a vector passes for the matrix."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jacrev, vjp, vmap
from torch.testing import assert_close

from sparsemod import PatternMismatchError, Sparse, SparseBuffer, SparseParameter
from tests.helpers import Layer, assert_holds, holder, ring

X = torch.arange(25.0, dtype=torch.float64).sin().view(5, 5)
STORED = ring() != 0


def loss(W, x):
    return (W @ x).sin().sum()


class Product(nn.Module):
    def forward(self, W, x):
        return W @ x


def first_product(operands: list[torch.Tensor], x):
    return operands[0] @ x


@pytest.mark.parametrize("role", [SparseParameter, SparseBuffer, Sparse])
@pytest.mark.torchscript
def test_scripting_the_owner_raises(role):
    with pytest.raises(NotImplementedError, match=r"Layer\.W.*dense_state_dict"):
        torch.jit.script(nn.Sequential(Layer(role(ring()))))


@pytest.mark.parametrize(
    "call",
    [
        lambda W: torch.jit.script(loss)(W, X),
        lambda W: torch.jit.script(loss)(x=X, W=W),
        lambda W: torch.jit.script(first_product)([W], X),
        lambda W: torch.jit.script(Product())(W, X),
        lambda W: torch.jit.trace(loss, (X, X))(W, X),
    ],
)
@pytest.mark.torchscript
def test_scripted_code_refuses_a_sparse_argument(call):
    with pytest.raises(NotImplementedError, match="TorchScript.*sparse tensor.*to_dense"):
        call(Sparse(ring()))
    assert call(ring()).isfinite().all()


@pytest.mark.torchscript
def test_tracing_raises():
    with pytest.raises(NotImplementedError, match="sparse tensor.*dense_state_dict"):
        torch.jit.trace(Layer(SparseParameter(ring())), (X,))


def test_func_gradients():
    W, expected = SparseParameter(ring()), grad(loss)(ring(), X)[STORED]
    assert_close(grad(loss)(W, X).values(), expected)
    assert_close(vjp(loss, W, X)[1](torch.tensor(1.0).double())[0].values(), expected)
    assert_close(grad(loss, 1)(W, X), grad(loss, 1)(ring(), X))
    assert_close(jacrev(lambda x: W @ x)(X[0]), ring())


def test_per_sample_gradients():
    def gradients(model):
        def sample_loss(parameters, x):
            return functional_call(model, parameters, (x,)).sum()

        return vmap(grad(sample_loss), (None, 0))(dict(model.named_parameters()), X)["W"]

    expected = gradients(Layer(nn.Parameter(ring()))) * STORED
    assert_close(gradients(Layer(SparseParameter(ring()))).to_dense(), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda W: vmap(torch.dot)(W, X),
        lambda W: torch.func.functionalize(loss)(W, X),
    ],
)
def test_transform_that_would_drop_the_pattern_raises(call):
    with pytest.raises(NotImplementedError, match="sparse tensor.*with_values"):
        call(Sparse(ring()))


def test_transforms_return_sparse_results():
    def results(W):
        result, pull_back = vjp(lambda x: W * x.sum(), X)
        return vmap(lambda x: W * x.sum())(X), result, *pull_back(X)

    assert_close([each.to_dense() for each in results(Sparse(ring()))], results(ring()))


def test_forward_mode():
    W = Sparse(ring())
    expected = torch.func.jvp(lambda W: W @ X, (ring(),), (ring(),))
    values = (W.values(),)
    assert_close(torch.func.jvp(lambda v: W.with_values(v) @ X, values, values), expected)
    with pytest.raises(NotImplementedError):
        torch.func.jvp(lambda W: W @ X, (W,), values)


def test_functional_call_with_a_state_dict():
    model, other = Layer(SparseParameter(ring())), Layer(SparseParameter(ring(shift=2)))
    assert_close(functional_call(model, other.state_dict(), (X,)), other(X))
    with pytest.raises(ValueError, match="`W`.*with_values"):
        functional_call(model, {"W": other.W.values()}, (X,))
    assert_holds(model.W, ring())


def test_full_backward_hook_with_a_sparse_input():
    module, W, seen = Product(), SparseParameter(ring()), []
    module.register_full_backward_hook(lambda module, inputs, outputs: seen.append(inputs[0]))
    module(W, X).sin().sum().backward()
    assert_close([W.grad.values(), seen[0].values()], [grad(loss)(ring(), X)[STORED]] * 2)
    assert_holds(module(W, W), ring() @ ring())


class OwnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, W, x):
        ctx.save_for_backward(W)
        return W @ x

    @staticmethod
    def backward(ctx, gradient):
        return None, ctx.saved_tensors[0].t() @ gradient


@pytest.mark.parametrize("product", [torch.matmul, OwnProduct.apply])
@pytest.mark.parametrize(
    "hooks",
    [
        torch.autograd.graph.save_on_cpu,
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone),
    ],
)
def test_saved_tensor_hooks(product, hooks):
    x = X.clone().requires_grad_()
    with hooks():
        product(SparseParameter(ring()), x).sin().sum().backward()
    assert_close(x.grad, grad(loss, 1)(ring(), X))


def test_data_of_a_dense_tensor_takes_no_sparse_one():
    dense = nn.Parameter(X.clone())
    with pytest.raises(NotImplementedError, match="sparse tensor.*to_dense"):
        dense.data = Sparse(ring())
    assert_close(dense, X)


def test_parameter_put_straight_into_the_module():
    model = nn.Module()
    model._parameters["W"] = SparseParameter(ring())
    other = holder(W=SparseParameter(ring(shift=2)))
    state = copy.deepcopy(model.state_dict())
    model.load_state_dict(other.state_dict())
    other.load_state_dict(state)
    assert_holds(model.W, ring(shift=2))
    assert_holds(other.W, ring())


def product_with_gradient(gradient_of):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, scale, x, W):
            ctx.W = W
            return W @ x

        @staticmethod
        def backward(ctx, gradient):
            return None, None, gradient_of(gradient @ X.T, ctx.W)

    return lambda W, x: Custom.apply(1.0, x, W)


@pytest.mark.parametrize("factor", [None, 2])
@pytest.mark.parametrize(
    "form",
    [
        lambda dense, W: dense,
        lambda dense, W: torch.stack([dense, dense]) / 2,
        lambda dense, W: W.with_values(dense[STORED]),
        lambda dense, W: dense.sparse_mask(W),
    ],
)
def test_custom_function_returns_the_gradient_in_any_form(form, factor):
    W = SparseParameter(ring())
    product_with_gradient(form)(W * factor if factor else W, X).sin().sum().backward()
    assert_close(W.grad.values(), grad(lambda W: loss(W * (factor or 1), X))(ring())[STORED])


@pytest.mark.parametrize("form", [lambda dense, W: dense[:2], lambda dense, W: W.detach().t()])
def test_custom_function_with_a_gradient_that_does_not_fit_raises(form):
    with pytest.raises((RuntimeError, ValueError), match="CustomBackward"):
        product_with_gradient(form)(SparseParameter(ring()), X).sum().backward()


def test_gradient_hook_cannot_return_another_pattern():
    W = SparseParameter(ring())
    W.register_hook(lambda gradient: gradient.t())
    with pytest.raises(PatternMismatchError, match="register_hook"):
        loss(W, X).backward()


@pytest.mark.parametrize("change", [torch.t, lambda W: W + W.t()])
def test_parametrization_that_changes_the_pattern(change):
    class Change(nn.Module):
        def forward(self, W):
            return change(W)

    model = Layer(SparseParameter(ring()))
    nn.utils.parametrize.register_parametrization(model, "W", Change())
    assert_close(model(X), Layer(change(ring()))(X))
    nn.utils.parametrize.remove_parametrizations(model, "W")
    assert_holds(model.W, change(ring()))
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        model.W.detach().set_(torch.ones(2))
