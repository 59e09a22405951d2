"""Tensors of any number of sparse and dense dimensions."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter
from tests.helpers import assert_like_dense, coo, ring, scattered
from tests.ops.kinds import KINDS, assert_kind_like_dense, each_kind, tensor

SHAPES = {
    "transpose": lambda W: W.transpose(0, -1),
    "permute": lambda W: W.permute(*range(1, W.dim()), 0),
    "movedim": lambda W: W.movedim(-1, 0),
    "unsqueeze": lambda W: W.unsqueeze(0).unsqueeze(2).unsqueeze(-1),
    "squeeze": lambda W: W[None, :, None].squeeze(0).squeeze(),
    "reshape": lambda W: W.reshape(-1, len(W)),
    "reshape to a vector": lambda W: W.reshape(math.prod(W.shape)),
    "view": lambda W: W.view(1, -1, W.shape[-1]),
    "flatten": lambda W: W[None].flatten(0, 1),
    "unflatten": lambda W: W.unflatten(0, (1, -1)),
    "atleast_3d": torch.atleast_3d,
    "index_select": lambda W: W.index_select(-1, torch.tensor([2, 0, 2])),
    "chunk": lambda W: W.chunk(2, -1)[1],
    "unbind": lambda W: W[None, None].unbind(1)[0],
}


@each_kind
@pytest.mark.parametrize("operation", SHAPES.values(), ids=SHAPES)
def test_shape_is_like_dense(kind, operation):
    assert_kind_like_dense(operation, kind(), stays_sparse=True)


@given(st.permutations([2, 3, 4, 1]), st.permutations([6, 2, 2, 1]), st.permutations(range(4)))
def test_random_reshape_and_permute_are_like_dense(old, new, dims):
    assert_like_dense(lambda W: W.reshape(new).permute(dims), tensor(*old), stays_sparse=True)


bounds = st.none() | st.integers(-4, 4)
keys = (
    st.integers(-3, 2)
    | st.builds(slice, bounds, bounds, st.integers(1, 3))
    | st.sampled_from([[0, 2], [-1, 1], torch.tensor([[1], [0], [1]]), slice(None)])
)


@st.composite
def whole_keys(draw):
    key = draw(st.lists(keys, min_size=1, max_size=4))
    for extra in draw(st.sets(st.sampled_from([None, Ellipsis]))):
        key.insert(draw(st.integers(0, len(key))), extra)
    return tuple(key)


@given(whole_keys(), st.integers(1, 4))
def test_random_index_is_like_dense(key, sparse_dim):
    assert_kind_like_dense(lambda W: W[key], tensor(3, 4, 3, 5).to_sparse(sparse_dim))


@given(whole_keys(), st.integers(1, 4))
def test_random_assignment_is_like_dense(key, sparse_dim):
    dense = tensor(3, 4, 3, 5)
    W = Sparse(dense.to_sparse(sparse_dim))
    W[key], dense[key] = 2 * W[key], 2 * dense[key]
    assert_close(W.to_dense(), dense)


@each_kind
def test_sparse_mask_as_an_index(kind):
    assert_kind_like_dense(lambda W: W[W > 0], kind(), stays_sparse=False)
    assert_kind_like_dense(lambda W: torch.ones(W.shape).cumsum(0)[W > 0], kind())


@pytest.mark.parametrize(
    "view", [lambda W: W[1], lambda W: W.mT, lambda W: W.reshape(4, 6), lambda W: W.unsqueeze(0)]
)
def test_what_would_be_a_view_is_read_only(view):
    with pytest.raises(NotImplementedError, match="cannot write through"):
        view(Sparse(tensor(2, 3, 4))).zero_()


def test_a_batch_iterates_but_a_matrix_does_not():
    assert_close([each.to_dense() for each in Sparse(tensor(2, 3, 4))], [*tensor(2, 3, 4)])
    for source in (ring(), coo([[0], [0], [0]], [1.0], (10**9, 2, 2))):
        with pytest.raises(NotImplementedError, match=r"W\[i\]"):
            iter(Sparse(source))


def test_every_expert_keeps_its_pattern():
    W = SparseParameter(tensor(40, 3, 4))
    first = [W[index]._pattern for index in range(40)]
    assert all(W[index]._pattern is first[index] for index in torch.arange(40))
    x = torch.randn(2, 4, dtype=torch.float64)
    assert_like_dense(lambda W: F.linear(x, W[3]) + F.linear(x, W[-1]), tensor(40, 3, 4))


PRODUCTS = [
    ((4,), (4,)),
    ((4,), (4, 3)),
    ((3, 4), (4,)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4,)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((2, 3, 4), (2, 4, 5)),
    ((1, 3, 4), (2, 4, 5)),
    ((2, 1, 3, 4), (3, 4, 2)),
    ((2, 3, 2, 4), (2, 1, 4, 3)),
    ((0, 3, 4), (0, 4, 5)),
    ((2, 3, 0), (2, 0, 5)),
]


@pytest.mark.parametrize("shapes", PRODUCTS, ids=str)
@pytest.mark.parametrize("sparse", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("density", [0, 0.5])
def test_matmul_is_like_dense(shapes, sparse, density):
    operands = [
        tensor(*shape, density=density if at in sparse else 1) for at, shape in enumerate(shapes)
    ]
    stays_sparse = len(sparse) == 2 and shapes != ((4,), (4,))
    assert_like_dense(torch.matmul, *operands, sparse=sparse, stays_sparse=stays_sparse)


@pytest.mark.parametrize("sparse", [(0,), (1,), (2,), (1, 2), (0, 1, 2)])
def test_batched_products_of_rings(sparse):
    batches = [torch.stack([ring(shift=shift), ring(shift=3)]) for shift in range(3)]
    assert_like_dense(lambda *all: torch.baddbmm(*all, beta=2, alpha=3), *batches, sparse=sparse)
    assert_like_dense(lambda a, b, c: a.bmm(b.mT).bmm(c), *batches, sparse=sparse)


@each_kind
def test_every_kind_multiplies(kind):
    x = scattered(kind().shape[-1], 3, density=1)
    mixes_vectors = kind is KINDS["vector_valued"]
    assert_kind_like_dense(lambda W: W @ x, kind(), stays_sparse=mixes_vectors)
    assert_kind_like_dense(lambda W: F.linear(W, x.T, x[0]), kind(), stays_sparse=False)


def test_huge_shapes_do_not_overflow():
    size = 10**9
    indices = torch.tensor([[1, size - 1], [2, size - 2]])
    W = Sparse(coo(indices, torch.tensor([2.0, 3.0]), (size, size)))
    cube = W.unsqueeze(1).reshape(10**6, 10**6, 10**6).permute(2, 0, 1)
    assert cube.nonzero().tolist() == [[2, 0, 1000], [10**6 - 2, 10**6 - 1, 10**6 - 1]]
    assert torch.equal(cube.permute(1, 2, 0).reshape(size, size), W)
    batch = torch.stack([W, W.t()])
    assert (batch @ batch.mT)[1].values().tolist() == [4, 9]
    assert (W @ W.t().reshape(size**2)[:size]).shape == (size,)
    with pytest.raises(OverflowError, match="no further"):
        torch.stack([W] * 10).flatten(0, 2)
