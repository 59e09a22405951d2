import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter
from tests.helpers import assert_like_dense, each_matrix, ring, scattered

INDEX = torch.tensor([3, 0, 3, 1])

OPERATIONS = {
    "t": lambda W: W.t().mT.transpose(0, 1).permute(1, 0).T,
    "diagonal": lambda W: torch.cat([W.diagonal(), W.diagonal(1), W.diagonal(-2), W.diag(9)]),
    "trace": torch.trace,
    "triangles": lambda W: W.triu(1) - W.tril(-1),
    "cat rows": lambda W: torch.cat([W, 2 * W[:2]]),
    "cat columns": lambda W: torch.cat([W, W.relu()], dim=-1),
    "stack": lambda W: torch.stack([W, -W], dim=1),
    "element": lambda W: W[0, 1] + W[-1, 0] + W[1, 1],
    "row": lambda W: W[3],
    "column": lambda W: W[..., -1],
    "slices": lambda W: W[1:, :-1:2],
    "empty slice": lambda W: W[3:1],
    "rows": lambda W: W[INDEX],
    "columns": lambda W: W[1:, [-1, 0, 0]],
    "pairs": lambda W: W[INDEX, INDEX.flip(0)],
    "outer": lambda W: W[INDEX[:, None], INDEX],
    "row mask": lambda W: W[torch.arange(len(W)) % 2 == 0],
    "column mask": lambda W: W[:, torch.arange(W.shape[1]) > 1],
    "whole mask": lambda W: W[scattered(*W.shape, seed=4) > 0],
    "index_select": lambda W: W.index_select(0, INDEX).index_select(1, INDEX),
    "narrow": lambda W: W.narrow(1, 1, 2),
    "chunk": lambda W: torch.cat(W.chunk(3)[::-1]),
    "embedding": lambda W: F.embedding(INDEX.view(2, 2), W, padding_idx=1),
}


@each_matrix
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_operation_is_like_dense(matrix, operation):
    assert_like_dense(operation, matrix())


bounds = st.none() | st.integers(-7, 7)
keys = (
    st.integers(-5, 4)
    | st.builds(slice, bounds, bounds, st.integers(1, 4))
    | st.lists(st.integers(-5, 4), min_size=3, max_size=3)
)


@given(keys, keys, st.sampled_from([ring, scattered]))
def test_random_index_is_like_dense(row, column, matrix):
    assert_like_dense(lambda W: W[row, column], matrix())


@pytest.mark.parametrize("key", [5, (0, -6), [0, 9], (0, 0, 0), torch.ones(4, dtype=torch.bool)])
def test_index_out_of_range_raises(key):
    with pytest.raises(IndexError):
        Sparse(ring())[key]


def test_large_matrix_is_never_densified():
    size = 10**6
    entries = torch.tensor([[0, size - 1], [size - 1, 0]]), torch.tensor([2.0, 3.0])
    W = SparseParameter(torch.sparse_coo_tensor(*entries, (size, size)))
    degree = W.sum(1) + 1
    A = degree[:, None] * (W + W.t()) / degree[None, :]
    result = torch.sparse.softmax(torch.cat([A @ A, A])[::3, [0, size - 1]], 1)
    (result.sum() + W.to_sparse_csr().values().sum() + W.amax(0).sum()).backward()
    assert_close(W.grad.values(), torch.tensor([2.0, 2.0]))


@each_matrix
def test_sparse_mask(matrix):
    def mask(W, x):
        return x.sparse_mask(W)

    def reference(W, x):
        return x * (W != 0)

    x = torch.randn_like(matrix())
    assert_like_dense(mask, matrix(), x, reference=reference, stays_sparse=True)


def test_native_spellings():
    W, native = SparseParameter(ring()), ring().to_sparse()
    assert W.coalesce() is W and (W._nnz(), len(W), W.size(1)) == (5, 5, 5)
    assert_close((W._indices(), W._values()), (native._indices(), native._values()))


def test_equal_compares_matrices():
    W = Sparse(ring())
    assert torch.equal(W, ring()) and torch.equal(W, W + 0 * Sparse(ring(shift=2)))
    assert not torch.equal(W, Sparse(ring(shift=2))) and not torch.equal(W, W.values())
    assert torch.allclose(W, W * (1 + 1e-9)) and not torch.allclose(W, Sparse(ring(shift=2)))


def test_assert_close_compares_matrices():
    W = Sparse(ring())
    assert_close(W, W.clone())
    assert_close(W, ring().to_sparse_csr())
    assert_close(W, ring(), check_layout=False)
    for other in (Sparse(ring(shift=2)), 2 * W, W.values()):
        with pytest.raises(AssertionError):
            assert_close(W, other)


@pytest.mark.parametrize(
    "write",
    [
        lambda W: W[0].data.zero_(),
        lambda W: W.t().data.mul_(2),
        lambda W: W.T.detach().mul_(2),
        lambda W: W[:2].data.zero_(),
        lambda W: W.diagonal().detach().fill_(0),
        lambda W: W[0][1:].zero_(),
        lambda W: W[0].view(-1).chunk(2)[0].zero_(),
        lambda W: torch._foreach_zero_([W[0]]),
    ],
)
def test_write_through_an_alias_of_a_copy_raises(write):
    with pytest.raises(NotImplementedError, match="those are copies"):
        write(Sparse(ring()))


def test_copies_that_a_module_registers_load_and_train():
    model, W = torch.nn.Module(), Sparse(ring())
    model.register_buffer("transpose", W.t())
    model.register_buffer("diagonal", W.diagonal(1))
    model.row = torch.nn.Parameter(W[0])
    model.load_state_dict({key: value.clone() for key, value in model.state_dict().items()})
    model.row.sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert type(model.row) is torch.nn.Parameter
    assert_close([model.row, model.transpose.to_dense()], [ring()[0] - 1, ring().T])
