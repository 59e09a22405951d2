"""Decompositions that only multiply by the matrix: ``svd_lowrank``, ``pca_lowrank``, ``lobpcg``."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from sparsemod._errors import unsupported
from sparsemod._ops.operands import broadcasts_to, colocate, densified
from sparsemod._tensor.handlers import implements, implements_unary, without_dispatch
from sparsemod._tensor.sparse import describe

Factors = tuple[Tensor, Tensor, Tensor]

_MOST_ITERATIONS = 10_000


def _require_matrices(name: str, A: Tensor) -> None:
    if A.dim() < 2:
        raise RuntimeError(f"`{name}` takes a matrix or a batch of them, but got {describe(A)}.")
    if not (A.is_floating_point() or A.is_complex()):
        raise RuntimeError(f"`{name}` needs floating values, not {A.dtype}. Use `.float()`.")


@implements(torch.svd_lowrank)
def svd_lowrank(
    A: Tensor, q: int | None = 6, niter: int | None = 2, M: Tensor | None = None
) -> Factors:
    """Algorithm 5.1 of Halko et al. (2009) for ``A - M``, with the random draws of PyTorch's.

    PyTorch's own expands `M`, which for a row of means would be the dense matrix.
    """
    _require_matrices("svd_lowrank", A)
    A, M = colocate(A, M)
    if M is not None and not broadcasts_to(M.shape, A.shape):
        raise RuntimeError(f"`svd_lowrank` cannot broadcast {describe(M)} to {describe(A)}.")
    if M is not None and M.shape[-2:] != A.shape[-2:]:
        M = torch.atleast_2d(densified(M))
    is_wide = A.shape[-2] < A.shape[-1]

    def times(x: Tensor, adjoint: bool) -> Tensor:
        product = (x.mH @ A).mH if adjoint else A @ x
        if M is None:
            return product
        if M.shape[-2 if adjoint else -1] == 1:
            x = x.sum(-2, keepdim=True)
        return product - ((x.mH @ M).mH if adjoint else M @ x)

    start = torch.randn(min(A.shape[-2:]), 6 if q is None else q, dtype=A.dtype, device=A.device)
    basis = torch.linalg.qr(times(start, is_wide)).Q
    for adjoint in [not is_wide, is_wide] * (2 if niter is None else niter):
        basis = torch.linalg.qr(times(basis, adjoint)).Q
    U, S, Vh = torch.linalg.svd(times(basis, not is_wide).mH, full_matrices=False)
    return (Vh.mH, S, basis @ U) if is_wide else (basis @ U, S, Vh.mH)


@implements_unary(torch.pca_lowrank)
def pca_lowrank(A: Tensor, q: int | None = None, center: bool = True, niter: int = 2) -> Factors:
    _require_matrices("pca_lowrank", A)
    most = min(A.shape[-2:])
    q = min(6, most) if q is None else q
    if not 0 <= q <= most or niter < 0:
        raise ValueError(
            f"`pca_lowrank` of {describe(A)} needs a `q` from 0 to {most} and a `niter` of at "
            f"least 0, but got {q} and {niter}."
        )
    rows = A.shape[-2]
    means = torch.ones(1, rows, dtype=A.dtype, device=A.device) @ A / rows if center else None
    return svd_lowrank(A, q, niter, means)


# PyTorch's iteration only multiplies by its operands. Its backward pass builds dense matrices.
_iterate = without_dispatch(torch.lobpcg)


@implements(torch.lobpcg)
def lobpcg(
    A: Tensor, B: Tensor | None = None, X: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    _require_matrices("lobpcg", A)
    A, B = colocate(A, B)
    if A.shape[-2] != A.shape[-1] or (B is not None and B.shape != A.shape):
        came = describe(A) if B is None else f"{describe(A)} and {describe(B)}"
        raise RuntimeError(f"`lobpcg` takes square matrices of one shape, but got {came}.")
    if A.requires_grad or (B is not None and B.requires_grad):  # For a symmetric gradient.
        A, B = (A + A.mT) / 2, None if B is None else (B + B.mT) / 2
    with torch.no_grad():
        start, metric = None if X is None else densified(X), None if B is None else B.detach()
        E, U = _iterate(A.detach(), B=metric, X=start, **options)
    E, U = E.detach(), U.detach()
    residual = A @ U - (U if B is None else B @ U) * E[..., None, :]
    return _Eigenpairs.apply(residual, E, U, A.detach() if B is None else None)  # type: ignore[no-any-return]


class _Eigenpairs(torch.autograd.Function):
    """To first order, the pairs depend on the matrices only through ``A @ U - B @ U * E``.

    So that product takes the gradient on to their entries, and nothing is N x N.
    """

    @staticmethod
    def forward(ctx: Any, residual: Tensor, E: Tensor, U: Tensor, A: Tensor | None) -> Any:
        ctx.set_materialize_grads(False)
        ctx.operands = E, U, A
        return E.clone(), U.clone()

    @staticmethod
    def backward(ctx: Any, grad_E: Tensor | None, grad_U: Tensor | None) -> Any:
        E, U, A = ctx.operands
        if torch.is_grad_enabled():
            raise unsupported("lobpcg", "has no second derivative", "Use `torch.linalg.eigh`.")
        grad = torch.zeros_like(U) if grad_E is None else U * grad_E[..., None, :]
        if grad_U is not None and grad_U.any():
            if A is None:
                way_out = "Detach the eigenvectors; the eigenvalues have one."
                raise unsupported("lobpcg", "has no gradient of eigenvectors with `B`", way_out)
            gaps = E[..., None, :] - E[..., :, None]
            gaps.diagonal(dim1=-2, dim2=-1).fill_(math.inf)
            grad = grad + U @ (U.mT @ grad_U / gaps) - _solved_outside(A, E, U, grad_U)
        return grad, None, None, None


def _solved_outside(A: Tensor, E: Tensor, U: Tensor, target: Tensor) -> Tensor:
    """``(A - E[i]) z[i] = target[i]`` for each column, in the space that is orthogonal to `U`."""
    try:
        from torchsparsegradutils.utils import MINRESSettings, minres
    except ImportError as missing:
        raise ImportError(
            "The gradient of the eigenvectors of `lobpcg` takes a sparse solve. Install "
            "torchsparsegradutils, or detach them: that of the eigenvalues needs none."
        ) from missing

    def outside(z: Tensor) -> Tensor:
        return z - U @ (U.mT @ z)

    def shifted(z: Tensor) -> Tensor:
        within = outside(z)
        return outside(A @ within - within * E[..., None, :]) / scale + (z - within)

    # The solver has absolute thresholds, and we need more digits than float32 leaves it.
    dtype, A, E, U, target = U.dtype, A.double(), E.double(), U.double(), target.double()
    scale, size = A.abs().max(), target.norm()
    target = outside(target / size)
    settings = MINRESSettings(max_cg_iterations=_MOST_ITERATIONS, minres_tolerance=1e-10)
    solution = minres(shifted, target, settings=settings)
    if not (error := float((shifted(solution) - target).norm())) < 1e-4:
        raise RuntimeError(
            f"The gradient of the eigenvectors of `lobpcg` leaves a residual of {error:.1e}. "
            "It exists only if the last eigenvalue differs from the next: try another `k`."
        )
    return (solution * (size / scale)).to(dtype)  # type: ignore[no-any-return]
