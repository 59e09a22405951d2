"""Reductions, conditions, joins and losses, for every kind of sparse tensor."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from sparsemod import Sparse, SparseParameter
from tests.helpers import assert_like_dense, coo, densify, each_matrix, ring
from tests.ops.kinds import assert_kind_like_dense, each_kind, tensor

REDUCTIONS = {
    **{name: getattr(torch, name) for name in "sum nansum mean amax amin var std any all".split()},
    "norm": torch.linalg.vector_norm,
    "biased": lambda W, **options: torch.var_mean(W, correction=0, **options)[0],
    "std_mean": lambda W, **options: torch.std_mean(W, **options)[1],
}


@each_kind
@pytest.mark.parametrize("reduce", REDUCTIONS.values(), ids=REDUCTIONS)
def test_reduction_is_like_dense(kind, reduce):
    ndim = kind().dim()
    for at, dim in enumerate([None, *range(ndim), tuple({0, ndim - 1})]):
        options = {} if dim is None else {"dim": dim, "keepdim": at % 2 == 0}
        assert_kind_like_dense(lambda W, options=options: reduce(W, **options), kind())


def test_sum_of_matrices_is_sparse_and_sums_of_rows_are_dense():
    W = Sparse(tensor(3, 4, 5))
    assert [isinstance(W.sum(dim), Sparse) for dim in range(3)] == [True, False, False]


def test_variance_far_from_zero_is_accurate():
    dense = (1e4 + tensor(3, 500, density=1)).float()
    assert_close(Sparse(dense).var(1), dense.double().var(1).float())


@each_kind
def test_sparse_sum_is_like_pytorchs(kind):
    for dim in range(kind().dim() if kind()._nnz() else 0):
        ours, theirs = torch.sparse.sum(Sparse(kind()), dim), torch.sparse.sum(kind(), dim)
        assert_close(densify(ours), densify(theirs))
        assert ours.sparse_dim() == theirs.sparse_dim()


@given(st.floats(0, 1), st.integers(0, 99), st.integers(0, 2), st.sampled_from(["max", "min"]))
def test_first_extreme_wins_ties(density, seed, dim, name):
    dense = tensor(3, 2, 4, density=density, seed=seed).round()
    assert_like_dense(lambda W: getattr(W, name)(dim).values, dense)
    assert_like_dense(lambda W: getattr(W, name)(dim, keepdim=True).indices, dense)
    assert_like_dense(lambda W: getattr(W, f"arg{name}")(), dense)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    ("shape", "dim"), [((3000, 7), 1), ((7, 3000), 0), ((50, 7, 60), 1), ((20000,), 0), ((5, 5), 1)]
)
@pytest.mark.parametrize(("k", "density"), [(0, 0.1), (2, 0), (2, 0.2), (5, 0.2)])
def test_topk_counts_absent_zeros(shape, dim, k, density, largest):
    dense = tensor(*shape, density=density)
    assert_like_dense(lambda W: W.topk(k, dim, largest).values, dense, stays_sparse=False)
    values, places = Sparse(dense).topk(k, dim, largest)
    assert_close(dense.gather(dim, places), values)
    assert places.sort(dim).values.diff(dim=dim).all()


def ramp(W):
    """A dense tensor in the shape of W, between 0 and 1."""
    return torch.sigmoid(3 * tensor(*W.shape, density=1, seed=7))


STAY_SPARSE = {
    "normalize": lambda W: F.normalize(W, dim=0) + F.normalize(W, 1, -1),
    "where": lambda W: torch.where(W > 0, W, 0) + W.where(ramp(W) > 0.5, 2 * W.flip(0)),
    "where of dense": lambda W: torch.where(W < 0, ramp(W), W),
    "masked_fill": lambda W: W.masked_fill(W > 0, 3).masked_fill(ramp(W) > 0.5, 0),
    "maximum": lambda W: torch.maximum(W, 2 * W.roll(1, 0)) + torch.min(W, ramp(W)[:1]),
    "logic": lambda W: (W > 0) & (W.flip(-1) != 0) | (W.roll(1, -1) > W),
    "flip": lambda W: W.flip(0).roll((2, -9), (0, -1)).roll(3),
    "pad": lambda W: F.pad(W, (2, -1)),
    "repeat": lambda W: W.repeat(2, *[3] * W.dim()) + W.tile(*[3] * W.dim()),
    "expand": lambda W: W.unsqueeze(1).expand(2, -1, 3, *W.shape[1:]),
    "stack": lambda W: torch.stack([W, W.flip(0)], -1),
    "cat": lambda W: torch.cat([W, -W], -1),
    "stacks": lambda W: torch.dstack([torch.vstack([torch.hstack([W, W])] * 2)] * 2),
    "kron": lambda W: torch.kron(W, W),
    "triangles": lambda W: W[None].triu(1) - W[None].tril(),
    "diagonal": lambda W: torch.stack([W, -W])[None].diagonal(1, 1, -1),
    "broadcast": lambda W: W * torch.stack([ramp(W), -ramp(W)]) + W[None],
    "sparse broadcast": lambda W: W.unsqueeze(0) * W.unsqueeze(1) * W[:1],
    "mse": lambda W: F.mse_loss(W, W.flip(0), reduction="none"),
}
ARE_DENSE = {
    "nonzero": lambda W: (W.relu()).nonzero(),
    "where alone": lambda W: torch.stack(torch.where(W > 0)),
    "where": lambda W: torch.where(W > 0, W, ramp(W)) + torch.where(W != 0, 0.0, -9.0),
    "masked_fill": lambda W: W.masked_fill(ramp(W) > 0.5, 2) + ramp(W).masked_fill(W > 0, 0),
    "masked_select": lambda W: W.masked_select(W > 0).sum() + W.masked_select(ramp(W) > 0.5),
    "maximum": lambda W: torch.maximum(W, ramp(W) - 0.5),
    "comparison": lambda W: (ramp(W) > W) & torch.isclose(W, ramp(W)),
    "gather": lambda W: W.gather(-1, (3 * ramp(W)).long()[:2]),
    "inner": lambda W: torch.inner(W, ramp(W)),
    "tensordot": lambda W: torch.tensordot(ramp(W), W, W.dim()) + torch.tensordot(W, W, W.dim()),
    "huber": lambda W: F.huber_loss(W, W.flip(0), delta=0.3) + F.l1_loss(W, 2 * W, reduction="sum"),
}


@each_kind
@pytest.mark.parametrize("operation", STAY_SPARSE.values(), ids=STAY_SPARSE)
def test_operation_stays_sparse(kind, operation):
    assert_kind_like_dense(operation, kind(), stays_sparse=True)


@each_kind
@pytest.mark.parametrize("operation", ARE_DENSE.values(), ids=ARE_DENSE)
def test_operation_is_dense_by_nature(kind, operation):
    assert_kind_like_dense(operation, kind(), stays_sparse=False)


@each_matrix
@pytest.mark.parametrize("sparse", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("join", [torch.kron, torch.block_diag])
def test_blocks_are_sparse_and_differentiate_dense_zeros(matrix, sparse, join):
    assert_like_dense(join, matrix(), tensor(2, 3), sparse=sparse, stays_sparse=True)


def test_kron_with_the_identity_stores_no_zeros():
    assert torch.kron(torch.eye(100), Sparse(ring().float())).nnz() == 500


@pytest.mark.parametrize("sparse", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("product", [torch.dot, torch.vdot, torch.inner, torch.outer])
def test_products_of_vectors(sparse, product):
    assert_like_dense(product, tensor(9) * (1 + 2j), tensor(9, seed=2) * 1j, sparse=sparse)


@pytest.mark.parametrize("offset", [0, 2, -1])
def test_diag_of_a_vector_is_sparse(offset):
    assert_like_dense(lambda v: v.diag(offset), tensor(6), stays_sparse=True)


@pytest.mark.parametrize("n", [1, 2, 7])
def test_matrix_power(n):
    for dense in (ring(), tensor(2, 4, 4)):
        assert_like_dense(lambda W: torch.linalg.matrix_power(W, n), dense, stays_sparse=True)


def test_column_broadcasts_against_a_vector():
    column, row = Sparse(ring()[:, :1]), torch.ones(3, dtype=torch.float64)
    for other in (row[None], row):
        assert_close((column * other).to_dense(), ring()[:, :1] * row)


def test_zero_that_trains_gets_its_whole_gradient():
    zero = torch.tensor(0.0, dtype=torch.float64)
    assert_like_dense(lambda W, zero: torch.where(W > 0, W, zero), ring(), zero)


def test_comparison_that_would_fill_in_raises():
    W, row = Sparse(ring()), torch.ones(5, dtype=torch.float64)
    with pytest.raises(NotImplementedError, match="fill in the zeros"):
        torch.maximum(W, row[None])
    assert_close(torch.minimum(W, row).to_dense(), torch.minimum(ring(), row))


LOSSES = """
    mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits
    cross_entropy poisson_nll_loss multilabel_soft_margin_loss cosine_similarity
""".split()


@each_matrix
@pytest.mark.parametrize("name", LOSSES)
def test_loss_with_a_sparse_target(matrix, name):
    target = matrix().abs().tanh()
    assert_like_dense(getattr(F, name), ramp(target), target, sparse=(1,), stays_sparse=False)


def test_loss_does_not_densify_beside_something_small():
    with pytest.raises(NotImplementedError, match="as large"):
        F.cross_entropy(Sparse(ring()), torch.arange(5))


@pytest.mark.parametrize("workers", [0, 1])
def test_data_loader_stacks_sparse_samples(workers):
    dense = torch.stack([ring(), ring(shift=2), 0 * ring()])
    samples = [{"graph": Sparse(each), "label": at} for at, each in enumerate(dense)]
    (batch,) = DataLoader(samples, batch_size=3, num_workers=workers)
    assert isinstance(batch["graph"], Sparse)
    assert_close(batch["graph"].to_dense(), dense)
    for source in (dense, ring()):
        ((batch,),) = DataLoader(TensorDataset(Sparse(source)), batch_size=9, num_workers=workers)
        assert_close(densify(batch), source)


def test_huge_tensor_is_never_densified():
    size, last = 10**9, 10**9 - 1
    W = SparseParameter(coo([[0, last], [last, 5]], torch.tensor([2.0, -3.0]), (size, size)))
    batch = torch.stack([W, F.normalize(W)], 2)
    assert batch.sum(2).values().tolist() == [3, -4]
    assert batch.permute(2, 0, 1).amax(0).values().tolist() == [2, -1]
    assert torch.where(W > 0, W, 0).masked_fill(W < 0, 7).values().tolist() == [2, 7]
    assert torch.kron(W, W).nonzero()[-1].tolist() == [size**2 - 1, 5 * size + 5]
    assert torch.block_diag(W, W).nonzero()[-1].tolist() == [size + last, size + 5]
    assert W.argmin() == last * size + 5 and W.reshape(size**2).topk(2)[1].tolist() == [last, 0]
    assert_close([W.var(), F.mse_loss(W, 2 * W)], [torch.tensor(13e-18)] * 2, atol=0, rtol=1e-6)
    with pytest.raises(NotImplementedError, match="too many for the memory"):
        torch.where(W > 0, W, 1.0)
    with pytest.raises(MemoryError, match="entries"):
        W.repeat(10**6, 10**6)
    with pytest.raises(OverflowError, match="no further"):
        torch.kron(torch.kron(W, W), W)
