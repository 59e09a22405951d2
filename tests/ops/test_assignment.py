"""`W[key] = value` does what it does to the dense matrix, if that keeps the zeros outside W."""

import pytest
import torch
from torch.testing import assert_close

from sparsemod import PatternMismatchError, Sparse, SparseParameter
from tests.helpers import coo, each_matrix, ring

INDEX = torch.tensor([3, 0, 1])
KEYS = {
    "element": (1, 2),
    "negative": (-1, 0),
    "row": 1,
    "column": (slice(None), 2),
    "part of a row": (3, slice(1, None, 2)),
    "block": (slice(1, 3), slice(1, 4)),
    "all": ...,
    "rows": INDEX,
    "columns": (slice(1, None), [2, 0]),
    "pairs": (INDEX, torch.tensor([2, 1, -1])),
    "grid": (INDEX[:, None], INDEX),
    "no pairs": (INDEX[:0], INDEX[:0]),
}


def values_for(dense, key):
    """Those that fit the pattern, and some that may not."""
    selected = dense[key]
    yield from (
        0,
        7.0,
        torch.tensor(0.0).double(),
        selected * 3,
        selected + 1,
        (selected * 2)[None],
    )
    if selected.dim():
        yield from (selected[:1], selected[..., :1], Sparse(selected * 3), Sparse(selected + 1))


@each_matrix
@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_assignment_is_like_dense_or_changes_nothing(matrix, key):
    for value in values_for(matrix(), key):
        W, expected = Sparse(matrix()), matrix()
        expected[key] = value.to_dense() if isinstance(value, Sparse) else value
        if expected[matrix() == 0].any():
            with pytest.raises(PatternMismatchError, match="set_pattern_"):
                W[key] = value
            expected = matrix()
        else:
            W[key] = value
        assert_close(W.to_dense(), expected)


def test_masks():
    W, expected = Sparse(ring()), ring()
    for tensor in (W, expected):
        tensor[tensor > 0.3] = 9
        tensor[ring() < 0] = torch.tensor([1.0, 2]).double()
    assert_close(W.to_dense(), expected)


def test_gradients_reach_the_value_and_the_other_entries():
    W, value = SparseParameter(ring()), torch.tensor(3.0, requires_grad=True)
    changed = W * 2
    changed[1, 2] = value
    (changed * changed).sum().backward()
    assert value.grad == 6
    assert_close(W.grad.values(), (8 * W.values().detach()).index_fill(0, torch.tensor(1), 0))


def test_what_raises():
    with pytest.raises(RuntimeError, match="leaf"):
        SparseParameter(ring())[0, 1] = 2
    with pytest.raises(NotImplementedError, match="cannot write through"):
        Sparse(ring()).t()[1, 0] = 2
    with pytest.raises(IndexError, match="out of range"):
        Sparse(ring())[5, 0] = 0
    with pytest.raises(RuntimeError, match="must broadcast"):
        Sparse(ring())[0] = torch.zeros(4)


def test_huge_block_costs_only_its_entries():
    W = Sparse(coo([[1, 7], [2, 9]], [1.0, 2.0], (10**9, 10**9)))
    W[5:] = 0
    assert W.values().tolist() == [1, 0]


def test_into_a_dense_tensor():
    dense = torch.ones(2, 5, 5, dtype=torch.float64)
    dense[1] = Sparse(ring())
    assert_close(dense[1], ring())
