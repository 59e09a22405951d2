import operator

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sparsemod import PatternMismatchError, Sparse, SparseBuffer, SparseParameter
from sparsemod._ops.elementwise import PREDICATES, ZERO_FILLING, ZERO_PRESERVING
from tests.helpers import assert_holds, assert_like_dense, each_matrix, ring, scattered


@pytest.mark.parametrize("matrix", [ring, scattered])
@pytest.mark.parametrize("name", ZERO_PRESERVING)
def test_zero_preserving_function(matrix, name):
    assert_like_dense(getattr(torch, name), matrix(), stays_sparse=True)
    assert_like_dense(operator.methodcaller(name), matrix(), stays_sparse=True)


@each_matrix
@pytest.mark.parametrize(
    "operation",
    [
        *(abs, operator.neg, F.relu, F.gelu, F.silu, F.elu, F.hardtanh, torch.nn.LeakyReLU(0.3)),
        *(lambda W: W.clamp(-0.3, 0.6), lambda W: W.clamp(min=0), lambda W: W.clamp_max(0.4)),
        *(lambda W: W**2, lambda W: W.abs().pow(1.5), lambda W: W > 0.1, lambda W: W != 0),
        *(lambda W: 3 * W, lambda W: W / 4, lambda W: W * torch.tensor(2.0), lambda W: W + 0),
        *(lambda W: W * 1j, lambda W: W.div(0.3, rounding_mode="floor"), lambda W: sum([W, W])),
    ],
)
def test_function_that_keeps_zero(matrix, operation):
    assert_like_dense(operation, matrix(), stays_sparse=True)


@pytest.mark.parametrize(
    "operation",
    [
        *(getattr(torch, name) for name in ZERO_FILLING if name not in PREDICATES),
        *(F.softplus, lambda W: W + 1, lambda W: 1 - W, lambda W: 1 / W, lambda W: W / W),
        *(lambda W: W.clamp(min=1), lambda W: W**0, lambda W: W**-1),
    ],
)
def test_function_that_fills_zeros_names_the_way_out(operation):
    with pytest.raises(NotImplementedError, match=r"dense.*W\.with_values\(.*W\.to_dense\(\)"):
        operation(Sparse(ring()))


def test_dropout():
    W = Sparse(scattered(60, 60))
    ratios = F.dropout(W, 0.5).values() / W.values()
    assert set(ratios.tolist()) == {0, 2} and 0.9 < ratios.mean() < 1.1
    assert_holds(F.dropout(W, 0.5, training=False), W)


@each_matrix
@pytest.mark.parametrize("operation", [operator.mul, operator.truediv, lambda W, x: x * W])
@pytest.mark.parametrize("shape", ["column", "row", "matrix", "scalar"])
def test_scaling(matrix, operation, shape):
    rows, columns = matrix().shape
    sizes = {"column": (rows, 1), "row": (1, columns), "matrix": (rows, columns), "scalar": ()}
    factor = torch.rand(sizes[shape], dtype=torch.float64) + 1
    assert_like_dense(operation, matrix(), factor, stays_sparse=True)
    if operation in (operator.mul, operator.truediv):
        in_place = getattr(operator, f"i{operation.__name__}")
        assert_like_dense(lambda W, x: in_place(W.clone(), x), matrix(), factor, stays_sparse=True)


@each_matrix
@pytest.mark.parametrize(
    "operation", [operator.add, operator.sub, operator.mul, lambda a, b: torch.add(a, b, alpha=3)]
)
def test_two_patterns_and_dense_operands(matrix, operation):
    other = scattered(*matrix().shape, seed=9)
    assert_like_dense(operation, matrix(), other, sparse=(0, 1), stays_sparse=True)
    assert_like_dense(operation, matrix(), other, sparse=(0,))
    assert_like_dense(operation, matrix(), other, sparse=(1,))
    for native in (other.to_sparse(), other.to_sparse_csr()):
        assert_close(operation(native, Sparse(matrix())).to_dense(), operation(other, matrix()))


def test_equal_nnz_is_not_the_same_pattern():
    assert_like_dense(operator.add, ring(), ring(shift=2), sparse=(0, 1))
    assert (Sparse(ring()) * Sparse(ring(shift=2))).nnz() == 0


@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul, operator.truediv])
@pytest.mark.parametrize("matrix", [ring, scattered, lambda: ring()[:1, :2]])
def test_a_vector_is_a_row(operation, matrix):
    assert_like_dense(operation, matrix(), torch.rand(matrix().shape[1]).double() + 1)


@pytest.mark.parametrize(
    "operation",
    [
        *(lambda t: t.add_(1), lambda t: t.clamp_(min=0.5), lambda t: t.fill_(3), torch.exp_),
        *(lambda t: t.mul_(torch.arange(5.0)), lambda t: F.relu(t, inplace=True)),
        lambda t: torch._foreach_addcmul_([t], [torch.arange(5.0).double()], [t]),
    ],
)
def test_in_place_a_buffer_acts_as_under_a_mask(operation):
    W, expected = SparseBuffer(ring()), ring()
    operation(W), operation(expected)
    assert_close(W.values(), expected[ring() != 0])


@pytest.mark.parametrize(
    "operation",
    [
        *(torch.Tensor.t_, lambda W: W.resize_(25), lambda W: W.fill_diagonal_(1)),
        *(
            lambda W: W.index_fill_(0, torch.tensor([0]), 1),
            lambda W: W.put_(torch.tensor([0]), torch.ones(1)),
        ),
        *(lambda W: W.add_(ring().T), lambda W: W.t().mul_(2), lambda W: W[0].zero_()),
        *(lambda W: W[:2].zero_(), lambda W: W.diagonal().add_(1), lambda W: W.unsqueeze_(0)),
    ],
)
def test_other_in_place_operations_raise(operation):
    W = Sparse(ring())
    with pytest.raises(NotImplementedError):
        operation(W)
    assert_holds(W, ring())


@pytest.mark.parametrize(
    "operation",
    [
        *(operator.iadd, operator.imul, torch.Tensor.copy_, lambda a, b: a.lerp_(b, 0.5)),
        *(lambda a, b: torch._foreach_add_([a], [b]), lambda a, b: torch._foreach_copy_([a], [b])),
        *(lambda a, b: torch.neg(b, out=a), lambda a, b: torch.add(a, b, out=a)),
        *(lambda a, b: a.copy_(b.to_dense()), lambda a, b: setattr(a, "grad", b)),
    ],
)
def test_values_never_land_on_another_pattern(operation):
    W = Sparse(ring())
    with pytest.raises(PatternMismatchError):
        operation(W, Sparse(ring(shift=2)))
    assert_holds(W, ring())


@each_matrix
@pytest.mark.parametrize(
    "operation",
    [operator.iadd, operator.isub, operator.imul, torch.Tensor.copy_],
)
def test_dense_target_gets_the_matrix(matrix, operation):
    assert_like_dense(lambda W, x: operation(x.clone(), W), matrix(), torch.randn_like(matrix()))


def test_out():
    W, dense, sparse = Sparse(ring()), torch.empty(0, dtype=torch.float64), Sparse(ring())
    assert_close(torch.matmul(W, ring(), out=dense), ring() @ ring())
    assert_holds(torch.mul(W, 2, out=sparse), 2 * ring())
    with pytest.raises(NotImplementedError, match="sparse `out`"):
        torch.neg(torch.ones(5, dtype=torch.float64), out=W)


def test_in_place_on_a_trained_leaf_raises_as_for_dense():
    with pytest.raises(RuntimeError, match="leaf"):
        SparseParameter(ring()).mul_(2)


def test_a_view_with_the_sizes_of_the_values_names_them():
    W = Sparse(scattered())
    with pytest.raises(RuntimeError, match=r"W\.values\(\)"):
        W.view(W.nnz(), 1)


@pytest.mark.parametrize(
    "operation",
    [
        lambda W: W % 0.3,
        lambda W: W.fmod(0.3),
        lambda W: W.detach() // 0.3,
        lambda W: W.copysign(-1.0),
        lambda W: torch.xlogy(W, 3.0),
        lambda W: torch.maximum(W, torch.tensor(-0.3)),
        lambda W: W.minimum(torch.tensor(0.0)),
    ],
)
def test_function_of_a_scalar_that_keeps_zero(operation):
    assert_like_dense(operation, ring(), stays_sparse=True)


@pytest.mark.parametrize("slopes", [1, 5])
def test_prelu(slopes):
    assert_like_dense(torch.prelu, ring(), torch.rand(slopes).double(), stays_sparse=True)


def test_comparing_with_what_is_no_number():
    W = Sparse(ring())
    assert None not in [W] and W != "text"


@pytest.mark.parametrize("view", [torch.conj, torch.real, torch.positive, lambda W: W.flatten(1)])
def test_view_of_a_transpose_is_read_only_too(view):
    with pytest.raises(NotImplementedError, match="cannot write through"):
        view(Sparse(ring()).t()).zero_()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("operation", [torch.add, torch.sub, lambda W, v: v - W, torch.mul])
def test_a_vector_of_one_number_broadcasts_beside_a_single_entry(operation):
    assert_like_dense(operation, torch.tensor([[0.0, 2], [0, 0]]), torch.tensor([5.0]))
