"""Building and cutting graphs, and attention along their edges."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sparsemod import PatternMismatchError, Sparse, SparseBuffer, SparseParameter
from tests.helpers import (
    assert_like_dense,
    cube,
    each_kind,
    each_matrix,
    ring,
    scattered,
    vector_valued,
)

REDUCTIONS = ["sum", "prod", "mean", "amax", "amin"]


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_same_with_gradients(actual, expected, inputs):
    seed = torch.randn_like(expected)
    assert_close(*((each, torch.autograd.grad(each, inputs, seed)) for each in (actual, expected)))


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("count", [0, 1, 5, 60])
@pytest.mark.parametrize("sizes", [(7,), (5, 5), (2, 3, 4)])
@pytest.mark.parametrize("vector", [(), (3,)])
def test_from_indices_is_scatter_reduce(reduce, count, sizes, vector):
    flat = torch.randint(torch.Size(sizes).numel(), (count,))
    indices = torch.stack(torch.unravel_index(flat, sizes))
    values = randn(count, *vector).round().detach().requires_grad_()  # With ties and zeros.
    W = Sparse.from_indices(indices, values, sizes, reduce)
    start = values.new_full((torch.Size(sizes).numel(), *vector), 0.5)
    index = flat.view(-1, *[1] * len(vector)).expand_as(values)
    expected = start.scatter_reduce(0, index, values, reduce, include_self=False)[flat.unique()]
    assert W.shape == (*sizes, *vector)
    assert_close(W.indices(), torch.stack(torch.unravel_index(flat.unique(), sizes)))
    assert_same_with_gradients(W.values(), expected, [values])


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_from_indices_copies_what_it_is_given(reduce):
    indices, values = ring().nonzero().T.int().contiguous(), torch.arange(1, 6)
    W = Sparse.from_indices(indices, values, (5, 5), reduce)
    indices.zero_(), values.zero_()
    assert_close(W.to_dense(), (4 * ring()).abs().long())


def test_from_indices_of_a_role_has_that_role():
    arguments = ring().nonzero().T, torch.ones(5), (5, 5)
    assert isinstance(SparseParameter.from_indices(*arguments), nn.Parameter)
    assert isinstance(SparseBuffer.from_indices(*arguments), nn.Buffer)
    W = Sparse.from_indices(*arguments).requires_grad_()
    W.sum().backward()
    assert not isinstance(W, nn.Parameter) and W.grad.values().tolist() == [1] * 5


def test_from_indices_takes_an_edge_index():
    edges = pytest.importorskip("torch_geometric").EdgeIndex(ring().nonzero().T.contiguous())
    for reduce in ("sum", "amax"):
        W = Sparse.from_indices(edges, torch.ones(5), (5, 5), reduce)
        assert type(W.indices()) is torch.Tensor
        assert_close(W @ torch.eye(5), ring().ne(0).float())


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_from_indices_adds_many_halves_accurately(reduce):
    values = torch.ones(4096, dtype=torch.bfloat16)
    W = Sparse.from_indices(torch.zeros(2, 4096, dtype=torch.int64), values, (1, 1), reduce)
    assert W.values().tolist() == [getattr(values, reduce)()]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": torch.tensor([[0, 5], [0, 1]])}, ValueError, "out of range"),
        ({"indices": torch.tensor([[0, -1], [0, 1]])}, ValueError, "out of range"),
        ({"indices": torch.zeros(2, 2)}, TypeError, "integers"),
        ({"indices": torch.tensor([0, 1])}, ValueError, "one row per sparse dimension"),
        ({"values": torch.ones(3)}, ValueError, r"values of shape \(2,\)"),
        ({"values": torch.ones(2, 4), "shape": (5, 5, 3)}, ValueError, r"shape \(2, 3\)"),
        ({"values": None}, TypeError, "dense tensor"),
        ({"shape": (5, -5)}, ValueError, "negative"),
        ({"reduce": "median"}, ValueError, "amax"),
    ],
)
def test_from_indices_checks_its_arguments(change, error, message):
    good = {"indices": torch.tensor([[0, 1], [0, 1]]), "values": torch.ones(2), "shape": (5, 5)}
    with pytest.raises(error, match=message):
        Sparse.from_indices(**good | change)


@each_matrix
@pytest.mark.parametrize("mask", [lambda W: W > 0, lambda W: W.values() > 0])
def test_keep_is_a_masked_matrix(matrix, mask):
    assert_like_dense(lambda W: W.keep(mask(W)), matrix(), reference=torch.relu, stays_sparse=True)
    W = Sparse(matrix())
    assert W.keep(mask(W)).nnz() == (matrix() > 0).sum()


@each_kind
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_keep_copies_the_chosen_entries(source, share):
    W = Sparse(source())
    mask = torch.rand(W.nnz()) < share
    kept = W.keep(mask)
    assert kept.shape == W.shape
    assert_close((kept.indices(), kept.values()), (W.indices()[:, mask], W.values()[mask]))
    kept.zero_()
    assert W.values().all()


def test_keep_checks_its_mask():
    W = Sparse(ring())
    with pytest.raises(TypeError, match="bools"):
        W.keep(torch.arange(5))
    with pytest.raises(ValueError, match="one bool per entry"):
        W.keep(ring() > 0)
    with pytest.raises(PatternMismatchError):
        W.keep(Sparse(ring(shift=2)) > 0)


def dense_topk(dense, k, dim):
    order = dense.masked_fill(dense == 0, -torch.inf).argsort(dim=dim, descending=True, stable=True)
    return dense * (order.argsort(dim) < k)


@each_matrix
@pytest.mark.parametrize("k", [0, 1, 2, 10**12])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_keep_topk_ranks_stored_values(matrix, k, dim):
    assert_like_dense(
        lambda W: W.keep_topk(k, dim), matrix(), reference=lambda W: dense_topk(W, k, dim)
    )


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_keep_topk_in_three_dimensions_with_ties(dim):
    dense = torch.randint(-2, 3, (4, 30, 6)).float()
    assert_close(Sparse(dense).keep_topk(2, dim).to_dense(), dense_topk(dense, 2, dim))


def test_keep_topk_takes_nan_as_largest():
    W = Sparse(torch.tensor([[1, torch.inf, -torch.nan, 2]]))
    assert W.keep_topk(2).indices()[1].tolist() == [1, 2]


def test_keep_topk_checks_its_arguments():
    with pytest.raises(ValueError, match="at least 0"):
        Sparse(ring()).keep_topk(-1)
    with pytest.raises(IndexError, match="out of range"):
        Sparse(ring()).keep_topk(1, 2)
    for source in (vector_valued(), ring() * 1j):
        with pytest.raises(NotImplementedError, match="real numbers"):
            Sparse(source).keep_topk(1)


def test_cost_does_not_grow_with_the_shape():
    size, values = 10**12, torch.tensor([[1.0, 1], [2, 1], [3, 1]])
    indices = torch.tensor([[size - 1, 0, size - 1], [4, 4, size - 1]])
    W = Sparse.from_indices(indices, values[:, 0], (size, size), "amax")
    assert W.keep_topk(1).values().tolist() == W.keep_topk(1, 0).values().tolist() == [2, 3]
    assert torch.sparse.softmax(W, 1).values()[0] == 1
    shares = torch.sparse.softmax(Sparse.from_indices(indices, values, (size, size)), 1)
    assert shares.values()[:, 1].tolist() == [1, 0.5, 0.5]


@each_matrix
@pytest.mark.parametrize("heads", [(), (0,), (1,), (5,), (2, 3)])
def test_sddmm_samples_the_dense_product(matrix, heads):
    dense = matrix()
    q, k = (randn(size, *heads, 4) for size in dense.shape)
    scores = Sparse(dense != 0).sddmm(q, k)
    assert scores.shape == (*dense.shape, *heads)
    assert_close(scores.indices(), dense.nonzero().T)
    expected = torch.einsum("i...d,j...d->ij...", q, k)[dense != 0]
    assert_same_with_gradients(scores.values(), expected, [q, k])
    assert_close(scores.sddmm(q, k).values(), expected)


def test_sddmm_checks_its_operands():
    W, x = Sparse(scattered(5, 7)), torch.ones(7, 2, 3)
    for q, k in [(x, x), (x[:5], x[:, :1]), (x[:5, 0, 0], x[:, 0, 0])]:
        with pytest.raises(RuntimeError, match=r"\(5, H, D\) and \(7, H, D\)"):
            W.sddmm(q, k)
    with pytest.raises(RuntimeError, match="same dtype"):
        W.sddmm(x[:5], x.double())
    with pytest.raises(TypeError, match="dense tensor"):
        W.sddmm(W, x)
    with pytest.raises(NotImplementedError, match="two sparse dimensions"):
        Sparse(cube()).sddmm(x, x)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("sparse_dim", [1, 2, 3, 4])
@pytest.mark.parametrize("dim", range(4))
def test_softmax_of_any_dimensions(name, sparse_dim, dim):
    shape = 3, 4, 5, 2
    mask = torch.rand(shape[:sparse_dim]) < 0.7
    values = randn(int(mask.sum()), *shape[sparse_dim:])
    W = Sparse.from_indices(mask.nonzero().T, 300 * values, shape)
    dense = values.new_full(shape, -1e30).index_put((mask,), 300 * values)
    actual, expected = getattr(torch.sparse, name)(W, dim), getattr(torch, name)(dense, dim)
    assert_same_with_gradients(actual.values(), expected[mask], [values])


def attend(A, q, k, v):
    return torch.einsum("ijh,jhd->ihd", torch.sparse.softmax(A.sddmm(q, k), 1), v)


def attend_densely(dense, q, k, v):
    is_absent = (dense == 0)[..., None]
    scores = torch.einsum("ihd,jhd->ijh", q, k).masked_fill(is_absent, -1e30)
    return torch.einsum("ijh,jhd->ihd", scores.softmax(1).masked_fill(is_absent, 0), v)


def operands_for(dense, heads=3, width=4):
    return [randn(dense.shape[side], heads, width) for side in (0, 1, 1)]


@each_matrix
@pytest.mark.parametrize("heads", [1, 5])
def test_attention_is_masked_dense_attention(matrix, heads):
    operands = operands_for(matrix(), heads)
    actual, expected = attend(Sparse(matrix()), *operands), attend_densely(matrix(), *operands)
    assert_same_with_gradients(actual, expected, operands)


def test_attention_has_higher_and_forward_derivatives():
    A, operands = Sparse(scattered()), operands_for(scattered(), 2, 2)
    assert torch.autograd.gradcheck(lambda *xs: attend(A, *xs), operands, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda *xs: attend(A, *xs), operands, fast_mode=True)


def test_attention_under_vmap_of_grad():
    def gradients(function, matrix):
        return torch.vmap(torch.func.grad(lambda x: function(matrix, x, x, x).square().sum()))(x)

    x, dense = randn(2, 5, 3, 4), ring() + ring(shift=2)
    assert_close(gradients(attend, Sparse(dense)), gradients(attend_densely, dense))


def test_attention_under_autocast():
    operands = [each.float() for each in operands_for(scattered())]
    with torch.autocast("cpu"):
        actual = attend(Sparse(scattered()), *operands)
    assert actual.dtype == torch.bfloat16
    assert_close(actual.float(), attend_densely(scattered(), *operands), atol=0.1, rtol=0.05)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the compiler breaks its graph")
def test_attention_compiles_whole_and_follows_the_pattern():
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for dense in (ring(), ring() + ring(shift=2), ring() + ring(shift=3)):
        operands = operands_for(dense, heads=2)
        actual, expected = compiled(Sparse(dense), *operands), attend_densely(dense, *operands)
        assert_same_with_gradients(actual, expected, operands)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.size = max([self.size, *sizes])
        return result


def test_attention_holds_no_vector_for_each_edge():
    dense = scattered(200, 200, density=0.2)
    A, operands = Sparse(dense), operands_for(dense, heads=4, width=16)
    with LargestTensor() as largest:
        attend(A, *operands).sum().backward()
    assert largest.size == A.nnz() * 4


def test_attention_leaves_no_reference_cycle():
    gc.disable()
    try:
        A, (q, k, v) = Sparse(scattered()), operands_for(scattered())
        attend(A, q, k, v)
        scores, pattern = A.sddmm(q.detach(), k.detach()), weakref.ref(A._pattern)
        del A
        assert pattern() is None
    finally:
        gc.enable()
    actual = torch.einsum("ijh,jhd->ihd", torch.sparse.softmax(scores, 1), v)
    assert_close(actual, attend_densely(scattered(), q, k, v))
