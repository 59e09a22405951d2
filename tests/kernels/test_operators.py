"""Compilers and tracers see the products as operators, and get the eager result."""

import pytest
import torch

from sparsemod import _kernels
from tests.kernels.oracle import (
    assert_like_dense,
    at_entries,
    dense,
    dense_reduce,
    draw,
    linear,
    ring,
    scattered,
)

ops = torch.ops.sparsemod


@pytest.fixture(params=[lambda: scattered(6, 4), ring], ids=["scattered", "ring"])
def pattern(request):
    torch.compiler.reset()
    return request.param()


class Everything(torch.nn.Module):
    def __init__(self, pattern):
        super().__init__()
        self.pattern = pattern

    def forward(self, values, x):
        hidden = _kernels.matmul(self.pattern, values, x)
        values = values + _kernels.sampled(self.pattern, hidden, x)
        x = linear(self.pattern, values, hidden.T, transpose=True).T.tanh()
        mean, top = (_kernels.reduce_matmul(self.pattern, values, x, r) for r in ("mean", "max"))
        return mean + top

    def reference(self, values, x):
        hidden = dense(self.pattern, values) @ x
        values = values + at_entries(self.pattern, hidden @ x.T)
        x = (hidden.T @ dense(self.pattern, values)).T.tanh()
        return sum(dense_reduce(self.pattern, values, x, r) for r in ("mean", "max"))


def operands(pattern, width=3, dtype=torch.float64):
    return draw(pattern.nnz, dtype=dtype), draw(pattern.shape[1], width, dtype=dtype)


def test_compiles_as_one_graph_and_follows_a_new_pattern(pattern):
    model = Everything(pattern)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_like_dense(compiled, model.reference, *operands(pattern))
    with torch.compiler.set_stance("fail_on_recompile"):
        model.pattern = pattern.transposed()[0] if pattern.nnz == pattern.shape[0] else pattern
        assert_like_dense(compiled, model.reference, *operands(model.pattern))
    model.pattern = scattered(5, 7, seed=1)
    assert_like_dense(compiled, model.reference, *operands(model.pattern, width=2))


def test_compiled_complex_gradients_are_conjugated():
    pattern = ring()
    compiled = torch.compile(
        lambda v, x: _kernels.matmul(pattern, v, x), fullgraph=True, backend="aot_eager"
    )
    assert_like_dense(
        compiled, lambda v, x: dense(pattern, v) @ x, *operands(pattern, dtype=torch.complex128)
    )


@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.jacrev])
def test_a_transform_inside_a_compiled_function(transform):
    pattern = ring()
    values, x = operands(pattern)
    ours = transform(lambda v, x: _kernels.matmul(pattern, v, x))
    expected = transform(lambda v, x: dense(pattern, v) @ x)(values, x)
    compiled = torch.compile(ours, backend="aot_eager")
    if torch.__version__ < "2.13":  # Where any graph break inside `jacrev` gives zeros.
        with pytest.raises(NotImplementedError, match="Leave it uncompiled"):
            compiled(values, x)
    else:
        torch.testing.assert_close(compiled(values, x), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.torchscript
def test_jit_trace(pattern):
    model = Everything(pattern)
    traced = torch.jit.trace(model, operands(pattern))
    assert "sparsemod::product" in str(traced.graph)
    assert_like_dense(traced, model.reference, *operands(pattern, width=2))


@pytest.mark.parametrize("strict", [False, True])
def test_export(pattern, strict):
    model = Everything(pattern)
    program = torch.export.export(model, operands(pattern), strict=strict)
    assert ops.product.default in [node.target for node in program.graph.nodes]
    assert_like_dense(program.module(), model.reference, *operands(pattern))


def test_forward_mode_through_an_exported_product_raises():
    inputs = operands(ring())
    module = torch.export.export(Everything(ring()), inputs).module()
    with pytest.raises(NotImplementedError, match="original module"):
        torch.func.jvp(module, inputs, inputs)


@pytest.mark.parametrize("name", ["product", "sampled", "extremes"])
def test_opcheck(name):
    pattern = ring()
    values, x = (t.requires_grad_(name != "extremes") for t in operands(pattern, 5, torch.float32))
    where = pattern.indices, list(pattern.shape)
    arguments = {
        "product": (values, *where, x, -1, True),
        "sampled": (*where, draw(5, 5).requires_grad_(), x, -2),
        "extremes": (values, *where, x, True),
    }
    report = torch.library.opcheck(getattr(ops, name).default, arguments[name])
    assert set(report.values()) == {"SUCCESS"}


def test_operators_take_indices_that_belong_to_no_pattern(pattern):
    indices = pattern.indices.long()
    assert_like_dense(
        lambda v, x: ops.product(v, indices, pattern.shape, x, -2, False),
        lambda v, x: dense(pattern, v) @ x,
        *operands(pattern),
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": draw(4)}, "one value per entry"),
        ({"values": draw(5, 1)}, "one value per entry"),
        ({"values": draw(5).double()}, "one dtype"),
        ({"values": draw(5).bool(), "x": draw(5, 2).bool()}, "one dtype"),
        ({"x": draw(4, 5)}, "operand of size 5"),
        ({"x": draw(5)}, "operand of size 5"),
        ({"dim": 0}, "last two dimensions"),
        ({"shape": [4, 5]}, "out of range"),
        ({"shape": [5, 5, 5]}, "needs a matrix"),
        ({"indices": ring().indices.flip(1)}, "sorted"),
    ],
)
def test_operators_refuse_what_does_not_fit(change, message):
    arguments = {"values": draw(5), "indices": ring().indices, "shape": [5, 5], "x": draw(5, 2)}
    with pytest.raises((RuntimeError, ValueError), match=message):
        ops.product(**{**arguments, "dim": -2, "transpose": False, **change})


def test_sampled_operator_refuses_unequal_widths():
    with pytest.raises(RuntimeError, match=r"\(5, 2\), but got \(5, 3\)"):
        ops.sampled(ring().indices, [5, 5], draw(5, 2), draw(5, 3), -2)
