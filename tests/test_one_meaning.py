"""A sparse tensor is the matrix, and so is its gradient. Only state acts as under a mask."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from sparsemod import PatternMismatchError, Sparse, SparseBuffer, SparseParameter, prune_
from sparsemod import densify as densify_model
from tests.helpers import Layer, coo, densify, each_kind, entries, holder, masked, ring, scattered

X = torch.arange(25.0, dtype=torch.float64).sin().view(5, 5)
ROW, MASK = torch.arange(1.0, 6, dtype=torch.float64), ring() != 0


def loss(W, x=X):
    return (W @ x).sin().sum()


GRADIENT = torch.func.grad(loss)(ring()) * MASK


def assert_is_gradient(actual, expected=GRADIENT):
    assert_close(entries(actual, Sparse(ring())), expected[MASK])


def huge():
    return Sparse(coo([[0], [3]], [1.0], (10**6, 10**6)))


MEANINGS = {
    "numel": lambda W: torch.tensor([W.numel(), W.nelement(), torch.numel(W)]),
    "flatten": lambda W: W.flatten(),
    "ravel": lambda W: W.ravel(),
    "view": lambda W: W.view(-1)[1:9],
    "view_as": lambda W: W.to_dense().flatten().view_as(W),
    "as_strided": lambda W: W.as_strided((3, 2), (4, 1), 1),
    "zeros_like": lambda W: torch.zeros_like(W, dtype=torch.int32),
    "ones_like": torch.ones_like,
    "full_like": lambda W: torch.full_like(W, 2) + torch.full_like(W, fill_value=0),
    "randn_like": lambda W: torch.manual_seed(0) and torch.randn_like(W),
    "eq": lambda W: W == 0,
    "ne": lambda W: W != 1,
    "le": lambda W: torch.le(W, 0.1),
    "ge of two": lambda W: W >= W * 2,
    "lt of a row": lambda W: torch.ones(W.shape[-1]) > W,
    "isclose": lambda W: W.isclose(W * 2),
    "isfinite": torch.isfinite,
    "not": lambda W: W.logical_not() & ~(W > 0),
    "cat": lambda W: torch.cat([W.flatten(), ROW]),
    "pairs": lambda W: torch.view_as_complex(torch.view_as_real(W * (1 + 2j)) * 2),
}


@each_kind
@pytest.mark.parametrize("call", MEANINGS.values(), ids=MEANINGS)
def test_call_means_the_matrix(source, call):
    assert_close(densify(call(Sparse(source()))), call(densify(source())))


@pytest.mark.parametrize(
    "call", [lambda W: W == 0, torch.ones_like, lambda W: W + torch.ones(10**6), torch.isfinite]
)
def test_a_dense_result_that_does_not_fit_is_refused(call):
    with pytest.raises(NotImplementedError, match="too many for the memory"):
        call(huge())


def test_what_keeps_the_zeros_needs_no_room():
    assert (huge().flatten().nnz(), torch.zeros_like(huge()).numel()) == (1, 10**12)


VECTOR_USES = {
    "mul": lambda W, v: W * v,
    "add": lambda W, v: torch.add(v, W, alpha=2),
    "mul_": lambda W, v: W.mul_(v),
    "masked_fill_": lambda W, v: W.masked_fill_(v > 2, 0),
    "where": lambda W, v: torch.where(v > 2, W, 0),
    "foreach": lambda W, v: torch._foreach_mul([W], [v])[0],
    "foreach_": lambda W, v: (torch._foreach_div_([W], [v]), W)[1],
}


@pytest.mark.parametrize("call", VECTOR_USES.values(), ids=VECTOR_USES)
def test_a_vector_is_a_row_whatever_its_length(call):
    assert_close(densify(call(Sparse(ring()), ROW)), call(ring(), ROW))
    W = Sparse(scattered())
    with pytest.raises(RuntimeError, match="with_values"):
        call(W, W.values().clone())


VALUES_BY_LENGTH = {
    "copy_": lambda W, v: W.copy_(v),
    "add_": lambda W, v: W.data.add_(v),
    "foreach": lambda W, v: torch._foreach_copy_([W], [v]),
    "data": lambda W, v: setattr(W, "data", v),
    "grad": lambda W, v: setattr(W, "grad", v),
    "set_": lambda W, v: W.set_(v),
}


@pytest.mark.parametrize("matrix", [ring, scattered, lambda: ring()[:1, :2]])
@pytest.mark.parametrize("write", VALUES_BY_LENGTH.values(), ids=VALUES_BY_LENGTH)
def test_the_values_of_a_checkpoint_do_not_pass_for_the_matrix(matrix, write, request):
    W = SparseParameter(matrix())
    if W.nnz() == 1 and "add_" in request.node.name:  # One number is a constant.
        return assert_close(write(W, W.values().detach().clone()).to_dense(), 2 * matrix())
    with torch.no_grad(), pytest.raises((RuntimeError, ValueError), match="with_values"):
        write(W, holder(W=SparseParameter(matrix().flip(1))).state_dict()["W"])
    assert_close(W.to_dense(), matrix())
    assert W.grad is None


FILLING = {
    "sigmoid_": lambda W: W.sigmoid_(),
    "add_": lambda W: W.add_(1),
    "fill_": lambda W: W.fill_(2),
    "clamp_": lambda W: W.clamp_(min=0.3),
    "pow_": lambda W: W.pow_(0),
    "div_": lambda W: W.div_(W.clone()),
    "masked_fill_": lambda W: W.masked_fill_(X > 0, 1),
    "threshold": lambda W: F.threshold(W, 0.3, 2, inplace=True),
    "hardtanh_": lambda W: F.hardtanh_(W, 0.3, 1),
    "foreach": lambda W: torch._foreach_exp_([W]),
    "constant_": lambda W: nn.init.constant_(W, 3),
}
RANDOM = [torch.Tensor.normal_, nn.init.uniform_, nn.init.trunc_normal_, nn.init.kaiming_uniform_]


def registered():
    module = nn.Module()
    module.register_buffer("W", Sparse(ring(dtype=torch.float32)))
    return copy.deepcopy(module.double()).W


def gradient():
    W = SparseParameter(ring())
    (W * ring()).sum().backward()
    return W.grad


STATE = {
    "parameter": lambda: SparseParameter(ring()),
    "data": lambda: SparseParameter(ring()).data,
    "detach": lambda: SparseBuffer(ring()).detach().data,
    "cast buffer": registered,
    "gradient": gradient,
}


@pytest.mark.parametrize("write", FILLING.values(), ids=FILLING)
@pytest.mark.parametrize("state", STATE.values(), ids=STATE)
def test_state_acts_as_under_a_mask(state, write):
    W, dense = state(), ring()
    with torch.no_grad():
        write(W), write(dense)
    assert_close(W.to_dense(), dense.where(MASK, 0))


@pytest.mark.parametrize("write", [*FILLING.values(), *RANDOM])
@pytest.mark.parametrize("result", [torch.clone, lambda W: W * 1, lambda W: W.clone().detach()])
def test_a_result_is_not_filled_in_but_left_as_it_was(result, write):
    W = result(SparseParameter(ring(), requires_grad=False))
    with pytest.raises(NotImplementedError, match="zeros"):
        write(W)
    assert_close(W.to_dense(), ring())


@pytest.mark.parametrize(
    "write",
    [
        lambda W: W.clamp_(-0.3, 0.6),
        lambda W: W.add_(W.clone(), alpha=2).pow_(2),
        lambda W: W.add_(3 * ring()).add_(0),
        lambda W: W.addcmul_(W.clone(), X),
        lambda W: W.lerp_(ring() ** 2, X),
    ],
)
def test_a_write_that_keeps_the_zeros_suits_any_tensor(write):
    for W in (Sparse(ring()), SparseBuffer(ring())):
        assert_close(write(W).to_dense(), write(ring()))


@pytest.mark.parametrize("name", ["copy_", "add_", "sub_"])
def test_no_write_drops_the_nonzeros_of_another_tensor(name):
    first, second = SparseBuffer(ring()), SparseBuffer(ring())
    with pytest.raises(PatternMismatchError, match="would be lost"):
        getattr(first, name)(X)
    with pytest.raises(PatternMismatchError, match="would be lost"):
        getattr(torch, f"_foreach_{name}")([first, second], [2 * ring(), X])
    assert_close([first.to_dense(), second.to_dense()], [ring(), ring()])


def test_a_refused_product_leaves_its_dense_target_alone():
    counts = torch.arange(25).view(5, 5)
    with pytest.raises(RuntimeError, match="can't be cast"):
        counts *= Sparse(ring())
    assert counts.flatten().tolist() == [*range(25)]


def test_the_gradient_is_one_object_that_writes_reach():
    W = SparseParameter(ring())
    loss(W).backward()
    assert W.grad is W.grad
    W.grad *= 2
    W.grad.data = W.grad * 2
    loss(W).backward()
    assert_is_gradient(W.grad, 5 * GRADIENT)
    gc.disable()
    try:
        memory = weakref.ref(W.grad.untyped_storage())
        del W.grad
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:Using backward")
def test_zero_grad_after_a_backward_pass_that_was_recorded():
    model = holder(W=SparseParameter(ring()))
    loss(model.W).backward(create_graph=True)
    (second,) = torch.autograd.grad(model.W.grad.square().sum(), model.W)
    expected = torch.func.grad(lambda W: (torch.func.grad(loss)(W) * MASK).square().sum())(ring())
    assert_is_gradient(second, expected)
    model.zero_grad(set_to_none=False)
    assert not model.W.grad.requires_grad and not model.W.grad.any()


def test_assigning_a_gradient_checks_its_pattern():
    W = SparseParameter(ring())
    for given in (GRADIENT, GRADIENT.to_sparse(), Sparse(GRADIENT)):
        W.grad = given
        assert_is_gradient(W.grad)
    for given in (X, Sparse(ring(shift=2))):
        with pytest.raises(PatternMismatchError):
            W.grad = given
        with pytest.raises(PatternMismatchError):
            W.grad.data = given
    assert_is_gradient(W.grad)


@pytest.mark.parametrize("name", ["data", "grad"])
def test_a_part_of_a_flat_buffer_is_refused(name):
    W, flat = SparseParameter(ring()), torch.cat([ring().flatten(), ROW])
    with pytest.raises(NotImplementedError, match="cannot share.*densify"):
        setattr(W, name, flat[:25].view(5, 5))
    setattr(W, name, 2 * flat[:25].view(5, 5))
    assert_close(getattr(W, name).to_dense(), 2 * ring())


def test_a_dense_parameter_gets_the_dense_form_of_a_sparse_gradient():
    W, matrix, vector = Sparse(ring()), nn.Parameter(X.clone()), nn.Parameter(ROW.clone())
    matrix.grad = W
    assert_close(matrix.grad, ring())
    with pytest.raises(RuntimeError, match="needs that shape"):
        vector.grad = W
    assert vector.grad is None


def test_hooks_get_and_give_matrices_across_conversions():
    model, seen = holder(W=nn.Parameter(ring())), []
    model.W.register_hook(lambda gradient: seen.append(gradient) or gradient * ROW)
    for convert in (lambda model: prune_(model, 0.8, filter=lambda *_: True), densify_model):
        convert(model).zero_grad()
        loss(model.W).backward()
        assert_close(densify(model.W.grad) * MASK, GRADIENT * ROW)
    assert_is_gradient(seen[0])
    assert type(seen[1]) is torch.Tensor


def test_the_gradient_of_a_result():
    seen, result = [], SparseParameter(ring()) * 1
    result.retain_grad()
    result.register_hook(seen.append)
    loss(result).backward()
    assert_is_gradient(result.grad)
    assert_is_gradient(seen[0])


def test_backward_hooks_of_a_module():
    class Double(nn.Module):
        def forward(self, W):
            return W * 2

    module, W, seen = Double(), SparseParameter(ring() / 2), []
    module.register_full_backward_pre_hook(lambda _, output: (output[0] * ROW,))
    module.register_full_backward_hook(lambda _, *both: seen.extend(both) or (both[0][0] / ROW,))
    loss(module(W)).backward()
    assert_is_gradient(seen[0][0], 2 * GRADIENT * ROW)
    assert_is_gradient(seen[1][0], GRADIENT * ROW)
    assert_is_gradient(W.grad, 2 * GRADIENT)


def test_a_sparse_output_takes_its_gradient_as_a_matrix():
    W = SparseParameter(ring())
    assert_is_gradient(torch.autograd.grad(W * 2, W, X)[0], 2 * X)
    with pytest.raises(ValueError, match="with_values"):
        (W * 2).backward(ROW)


def test_batches_of_gradients():
    W, seeds = SparseParameter(ring()), torch.stack([X, X.T, X * X])
    expected = seeds @ X.T * MASK
    (batched,) = torch.autograd.grad(W @ X, W, seeds, is_grads_batched=True)
    each = torch.vmap(torch.func.grad(lambda W, seed: (W @ X * seed).sum()), (None, 0))(W, seeds)
    assert isinstance(batched, Sparse) and isinstance(each, Sparse)
    assert_close([batched.to_dense(), each.to_dense()], [expected, expected])


@pytest.mark.parametrize(
    "differentiate",
    [
        torch.func.grad(loss),
        lambda W: torch.func.vjp(loss, W)[1](torch.ones((), dtype=torch.float64))[0],
        lambda W: torch.func.grad(lambda named: loss(named["W"]))({"W": W})["W"],
        lambda W: torch.autograd.functional.vjp(loss, W)[1],
        lambda W: torch.autograd.grad(torch.compile(loss, backend="aot_eager")(W), W)[0],
        torch.compile(lambda W: (loss(W).backward(), W.grad * 1)[1], backend="aot_eager"),
    ],
)
def test_each_way_to_a_gradient_gives_the_matrix(differentiate):
    assert_is_gradient(differentiate(SparseParameter(ring())))


def test_a_compiled_function_reads_the_gradient_as_a_matrix():
    W = SparseParameter(ring())
    function = torch.compile(lambda W: W.grad.sum(0) / W.grad.numel(), backend="aot_eager")
    for passes in (1, 2):
        loss(W).backward()
        assert_close(function(W), passes * GRADIENT.sum(0) / 25)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, W, row):
        ctx.save_for_backward(W, row)
        return W * row

    @staticmethod
    def backward(ctx, gradient):
        W, row = ctx.saved_tensors
        return gradient * row, (gradient * W).sum(0)


class Identity(torch.autograd.Function):
    forward = staticmethod(lambda ctx, W, row: W)
    backward = staticmethod(lambda ctx, gradient: (gradient * ROW, gradient.mean(0)))


class Boxed(Identity):
    """Where PyTorch knows the flag, `backward` takes a list."""

    boxed_grads_call = True

    @staticmethod
    def backward(ctx, given):
        return Identity.backward(ctx, given.pop() if isinstance(given, list) else given)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, W, rounded: rounded)
    backward = staticmethod(lambda ctx, gradient: (gradient, None))


class Unsummed(Scale):
    """Autograd sums the gradient of the row, which has as many numbers as W has entries."""

    @staticmethod
    def backward(ctx, gradient):
        W, row = ctx.saved_tensors
        return gradient * row, gradient * W


class InPlace(torch.autograd.Function):
    forward = staticmethod(lambda ctx, W: ctx.mark_dirty(W) or W.mul_(2))
    backward = staticmethod(lambda ctx, gradient: gradient * ROW)


class ScaleInPlace(torch.autograd.Function):
    """Its sparse input needs no gradient."""

    forward = staticmethod(lambda ctx, W, row: ctx.mark_dirty(W) or W.mul_(row))
    backward = staticmethod(lambda ctx, gradient: (None, (gradient * ring()).sum(0)))


class Spread(torch.autograd.Function):
    """Only its output is sparse."""

    forward = staticmethod(lambda ctx, row, pattern: pattern[0] * row)
    backward = staticmethod(lambda ctx, gradient: (gradient.mean().expand(5), None))


@pytest.mark.parametrize(
    "apply",
    [
        lambda W, row, constant: Scale.apply(Scale.apply(W, row), row),
        lambda W, row, constant: Identity.apply(Identity.apply(W, row), row),
        lambda W, row, constant: Boxed.apply(W * row, row),
        lambda W, row, constant: Unsummed.apply(W, row),
        lambda W, row, constant: InPlace.apply(W * row),
        lambda W, row, constant: ScaleInPlace.apply(constant * 1, row) * W,
        lambda W, row, constant: StraightThrough.apply(W * row, X.clone()),
        lambda W, row, constant: Spread.apply(row, [constant]) * W,
        lambda W, row, constant: StraightThrough.apply(W * row, constant),
    ],
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_custom_function_gets_the_gradient_of_its_output_as_a_matrix(apply, is_compiled):
    results = []
    for W, constant in ((SparseParameter(ring()), Sparse(ring())), (masked(ring()), ring())):

        def function(W, row, constant):
            return (apply(W, row, constant) * ring() @ X).sin().sum()

        if is_compiled and isinstance(W, Sparse):
            function = torch.compile(function, backend="aot_eager")
        function(W, row := ROW.clone().requires_grad_(), constant).backward()
        results.append((densify(W.grad), row.grad))
    assert_close(*results)


def test_the_gradient_follows_a_cast_of_the_module():
    model = holder(W=SparseParameter(ring()))
    loss(model.W).backward()
    loss(model.float().W, X.float()).backward()
    assert_is_gradient(model.W.grad, 2 * GRADIENT.float())


def test_a_custom_function_cannot_return_bare_values():
    class Total(torch.autograd.Function):
        forward = staticmethod(lambda ctx, W: W.sum())
        backward = staticmethod(lambda ctx, gradient: gradient * ROW)

    with pytest.raises(ValueError, match="with_values"):
        Total.apply(SparseParameter(ring())).backward()


def test_the_adjoint_of_an_ode():
    odeint = pytest.importorskip("torchdiffeq").odeint_adjoint

    class Field(Layer):
        def forward(self, t, x):
            return super().forward(x)

    models = Field(SparseParameter(ring())), Field(masked(ring()))
    for model in models:
        odeint(model, X, torch.tensor([0.0, 1]).double())[1].sum().backward()
    assert_is_gradient(models[0].W.grad, models[1].W.grad)


def test_the_general_refusal_names_densify():
    with pytest.raises(NotImplementedError, match=r"densify\(model\)"):
        torch.linalg.det(Sparse(ring()))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="`apply` takes no keywords there")
def test_a_custom_function_takes_a_sparse_input_by_keyword():
    class Product(torch.autograd.Function):
        forward = staticmethod(lambda x, W: W @ x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, gradient: (None, gradient @ X.T))

    Product.apply(X, W=(W := SparseParameter(ring()))).sum().backward()
    assert_close(W.grad.to_dense(), X.sum(1) * MASK)
