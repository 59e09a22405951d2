"""Random programs that write to sparse tensors end alike, compiled and eager."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter
from tests.helpers import Layer, densify, ring

X = torch.arange(25.0, dtype=torch.float64).sin().view(5, 5)

STEPS = [
    *("W = W.clone()", "W = W * scale", "W = W.t()", "W = W.detach()", "W = W.relu()", "W = W[:]"),
    *("W.mul_(scale)", "W *= scale", "W.div_(x[:1] + 2)", "W.add_(W, alpha=0.5)", "W.neg_()"),
    *("W.copy_(W * 3)", "W.lerp_(W * 2, scale)", "W.data.mul_(scale)", "W.values().add_(scale)"),
    *("torch._foreach_mul_([W], scale)", "torch.mul(W, scale, out=W)", "W.detach_()"),
    *("W.requires_grad_(False)", "F.relu(W, inplace=True)", "W[0, 1] = scale", "W[0, 2] = scale"),
    *("W.diagonal(1).zero_()", "W[0].mul_(scale)", "W[:, 1][:2].add_(1)", "W.t().mul_(scale)"),
    *(
        "W.diagonal(1)[0] = 3",
        "W.diagonal(1).view(2, 2).T.zero_()",
        "W.diagonal().unbind()[0].add_(1)",
    ),
    *("x = x + W.diagonal(1)[[0, 1]].mul_(2).sum()", "x = x + W.diagonal().clone().add_(1)"),
    *("x = W @ x", "x = x @ W", "x = x * W.dim() + W.mean() + W.min()", "x = x + W.sum(0)"),
    *(
        "W.diagonal().contiguous().zero_()",
        "W.diagonal().double().zero_()",
        "W.diagonal().data.zero_()",
    ),
    *("W.diagonal().split_with_sizes([1, 4])[0].zero_()", "x = x + W.diagonal().float().add_(1)"),
    "torch._dynamo.graph_break()",
]


def outcome(program):
    W = Sparse(ring())
    try:
        results = program(W, X.clone(), torch.tensor(0.5, dtype=torch.float64))
    except RuntimeError as error:
        return type(error)
    return [densify(each) for each in (W, *results)]


def assert_compiled_like_eager(steps):
    lines = ["def program(W, x, scale):", *steps, "return W, W @ x, W.mean()"]
    names = {"torch": torch, "F": torch.nn.functional}
    exec("\n    ".join(lines), names)
    torch.compiler.reset()
    expected = outcome(names["program"])
    actual = outcome(torch.compile(names["program"], backend="aot_eager"))
    if isinstance(expected, type) or isinstance(actual, type):
        assert actual is expected
    else:
        assert_close(actual, expected)


@pytest.mark.parametrize("step", STEPS[6:])
def test_each_step(step):
    assert_compiled_like_eager([step])


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(st.sampled_from(STEPS), min_size=2, max_size=5))
@example(["W = W.clone()", "W.diagonal(1).zero_()"])
def test_random_program(steps):
    assert_compiled_like_eager(steps)


def test_hook_keeps_the_matrix():
    def program(W):
        doubled = W * 2
        doubled.register_hook(lambda gradient: gradient * 3)
        return (doubled @ X).sum() * doubled.dim()

    torch.compiler.reset()
    ours, theirs = SparseParameter(ring()), ring().requires_grad_()
    torch.compile(program, backend="aot_eager")(ours).backward()
    program(theirs).backward()
    assert_close(ours.grad.values(), theirs.grad[ring() != 0])


class Scaled(Layer):
    def forward(self, x):
        return super().forward(x) * self.W.dim()


@pytest.mark.parametrize("constant", ["freezing", "static address"])
def test_parameter_that_the_compiler_would_make_a_constant(constant):
    model = Scaled(SparseParameter(ring()))
    if constant == "static address":
        torch._dynamo.mark_static_address(model.W, guard=True)
    torch.compiler.reset()
    with torch.no_grad(), torch._inductor.config.patch(freezing=constant == "freezing"):
        backend = "inductor" if constant == "freezing" else "aot_eager"
        compiled = torch.compile(model, backend=backend, fullgraph=torch.__version__ >= "2.13")
        for matrix in (ring(), ring(shift=2)):
            model.W.data = Sparse(matrix)
            assert_close(compiled(X), Scaled(matrix)(X))


def test_code_with_dispatch_turned_off_trips_as_in_eager():
    def program(W):
        with torch._C.DisableTorchFunctionSubclass():
            return W * X

    torch.compiler.reset()
    with pytest.raises(NotImplementedError, match="values alone"):
        torch.compile(program, backend="eager")(Sparse(ring()))


def test_values_made_trainable():
    W = Sparse(ring())
    values = W.storage.value().requires_grad_()
    torch.compiler.reset()
    for product in (torch.matmul, torch.compile(torch.matmul, backend="aot_eager")):
        assert_close(torch.autograd.grad(product(W, X).sum(), values)[0], X.sum(1).roll(-1))
