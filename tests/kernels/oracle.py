"""Small patterns of every awkward kind, and a comparison of values and gradients with dense."""

from contextlib import contextmanager

import torch

from sparsemod import _native
from sparsemod._kernels import derivatives
from sparsemod._pattern import Pattern

FLOATING = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def from_mask(mask):
    return Pattern.checked(mask.nonzero().t(), mask.shape)


def scattered(rows, columns, density=0.4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return from_mask(torch.rand(rows, columns, generator=generator) < density)


def ring(size=5):
    """nnz == M == N, so that a mix-up of the three goes unnoticed by any size check."""
    return from_mask(torch.eye(size).roll(2, 1))


def lopsided():
    """One full row among empty ones."""
    mask = torch.zeros(6, 9)
    mask[2] = 1
    return from_mask(mask)


PATTERNS = {
    "scattered": lambda: scattered(7, 5),
    "ring": ring,
    "lopsided": lopsided,
    "no entries": lambda: scattered(3, 4, 0),
    "no rows": lambda: scattered(0, 4),
    "no columns": lambda: scattered(3, 0),
}


def draw(*shape, dtype=torch.float32):
    if dtype in INTEGERS:
        return torch.randint(0 if dtype == torch.uint8 else -4, 5, shape, dtype=dtype)
    return torch.randn(shape, dtype=dtype)


def dense(pattern, values):
    return values.new_zeros(pattern.shape).index_put(tuple(pattern.indices.long()), values)


def at_entries(pattern, matrix):
    return matrix[tuple(pattern.indices.long())]


def dense_reduce(pattern, values, x, reduce):
    terms = dense(pattern, values)[:, :, None] * x[..., None, :, :]
    stored = dense(pattern, torch.ones(pattern.nnz)).bool()[:, :, None]
    if reduce == "mean":
        return terms.sum(-2) / stored.sum(-2).clamp(min=1)
    if not pattern.nnz:
        return terms.sum(-2)
    if reduce == "max":
        best = terms.masked_fill(~stored, -torch.inf).max(-2).values
    else:
        best = terms.masked_fill(~stored, torch.inf).min(-2).values
    return best.masked_fill(~stored.any(-2), 0)


def assert_like_dense(function, reference, *operands):
    """`function` has the result and the gradients of `reference` in double precision."""
    dtype = operands[0].dtype
    wide = torch.complex128 if dtype.is_complex else torch.float64
    ours = [operand.detach().requires_grad_() for operand in operands]
    theirs = [operand.detach().cpu().to(wide).requires_grad_() for operand in operands]
    result, expected = function(*ours), reference(*theirs)
    assert result.is_contiguous()
    grad = draw(*expected.shape, dtype=dtype)
    got = result, *torch.autograd.grad(result, ours, grad.to(result.device))
    wanted = expected, *torch.autograd.grad(expected, theirs, grad.to(wide))
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-12 if dtype == wide else 2e-6)
    for tensor, truth in zip(got, wanted, strict=True):
        assert tensor.dtype == dtype
        scale = max(1.0, truth.detach().abs().max().item()) if truth.numel() else 1.0
        torch.testing.assert_close(tensor.cpu().to(wide), truth, rtol=0, atol=tolerance * scale)


def linear(pattern, values, x, transpose=False):
    """``x @ op(A).T``, for `x` of shape ``(..., N)``."""
    return derivatives.product(pattern, values, x, -1, transpose)


@contextmanager
def using(library, threads=2):
    before = _native.library, torch.get_num_threads()
    _native.library = library
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        _native.library = before[0]
        torch.set_num_threads(before[1])
