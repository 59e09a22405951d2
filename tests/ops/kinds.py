"""Sparse tensors of each number of sparse and dense dimensions, and their comparison with dense."""

import math

import pytest
import torch
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter
from tests.helpers import densify, entries, ring, scattered


def tensor(*shape, density=0.5, seed=1):
    return scattered(1, math.prod(shape), density, seed).reshape(shape)


KINDS = {
    "ring": lambda: ring().to_sparse(),
    "vector": lambda: tensor(7).to_sparse(),
    "batch": lambda: tensor(3, 4, 5).to_sparse(),
    "no_entries": lambda: tensor(2, 3, 4, density=0).to_sparse(),
    "vector_valued": lambda: (ring()[..., None] * tensor(3, density=1)).to_sparse(2),
    "whole_rows": lambda: (tensor(7, 1) * tensor(4, density=1)).to_sparse(1),
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def assert_kind_like_dense(operation, source, stays_sparse=None):
    """Like `assert_like_dense`, for a COO tensor, which may have dense dimensions."""
    ours, theirs = SparseParameter(source), source.to_dense().requires_grad_()
    actual, expected = operation(ours), operation(theirs)
    assert stays_sparse in (None, isinstance(actual, Sparse))
    assert_close(densify(actual), expected, equal_nan=True, check_stride=False)
    if expected.requires_grad:
        seed = torch.randn_like(expected)
        (gradient,) = torch.autograd.grad(densify(actual), ours, seed)
        (wanted,) = torch.autograd.grad(expected, theirs, seed)
        assert_close(entries(gradient, ours), wanted[tuple(ours.indices())], equal_nan=True)
