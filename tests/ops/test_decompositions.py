"""Decompositions, against PyTorch's on the dense matrix; and solves, by torchsparsegradutils."""

import pytest
import torch
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter
from tests.helpers import assert_like_dense, ring, scattered

SOURCES = {
    "ring": ring,
    "tall": lambda: scattered(12, 7),
    "wide": lambda: scattered(7, 12),
    "batch": lambda: torch.stack([scattered(8, 9), scattered(8, 9, seed=1)]),
}
each_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


def approximation(decompose, *args, **kwargs):
    """The product of the factors, in which their signs cancel."""
    torch.manual_seed(0)
    U, S, V = decompose(*args, **kwargs)
    return (U * S[..., None, :]) @ V.mH


@each_source
@pytest.mark.parametrize("options", [{"q": 3}, {"q": 4, "niter": 0}, {"q": 2, "center": False}])
def test_pca_lowrank(source, options):
    assert_like_dense(lambda A: approximation(torch.pca_lowrank, A, **options), source())


@each_source
@pytest.mark.parametrize("part", [..., (..., slice(1), slice(None)), (..., slice(1))])
@pytest.mark.parametrize("sparse", [(0,), (1,), (0, 1)])
def test_svd_lowrank_of_a_difference(source, part, sparse):
    def operation(A, M):
        return approximation(torch.svd_lowrank, A, 3, M=M)

    assert_like_dense(operation, source(), source().flip(-1)[part] / 3, sparse=sparse)


@pytest.mark.parametrize(
    "dense", [scattered(9, 12, dtype=torch.cdouble), torch.zeros(7, 8), ring()]
)
@pytest.mark.parametrize("decompose", [torch.svd_lowrank, torch.pca_lowrank])
def test_lowrank_with_default_arguments(dense, decompose):
    assert_close(approximation(decompose, Sparse(dense)), approximation(decompose, dense))


def test_a_matrix_too_large_to_be_dense():
    size, values = 300_000, torch.tensor([1.0, 50, 20], dtype=torch.float64)
    A = SparseParameter.from_indices(torch.tensor([[0, 7, size - 1]] * 2), values, (size, size))
    assert_close(torch.pca_lowrank(A, 2)[1].tolist(), [50.0, 20.0], rtol=1e-4, atol=0)
    torch.lobpcg(A)[0].backward()
    assert_close(A.grad.values().tolist(), [0.0, 1.0, 0.0], rtol=0, atol=1e-6)


def test_arguments_are_checked():
    A = Sparse(scattered())
    with pytest.raises(ValueError, match="from 0 to 5"):
        torch.pca_lowrank(A, 6)
    with pytest.raises(RuntimeError, match="cannot broadcast"):
        torch.svd_lowrank(A, M=torch.ones(5))
    with pytest.raises(RuntimeError, match="floating values"):
        torch.svd_lowrank(A.long())
    with pytest.raises(RuntimeError, match="square"):
        torch.lobpcg(A)


def definite(size=30, seed=0):
    half = scattered(size, size, 0.1, seed)
    return half + half.T + torch.diag(torch.linspace(8, 20, size, dtype=torch.float64))


def spectrum(E, U):
    """The eigenvalues, and a function of the eigenvectors in which their signs cancel."""
    return torch.cat([E[..., None, :], U * U[..., :1, :]], dim=-2)


def extreme_pairs(A, k, largest):
    E, U = torch.linalg.eigh((A + A.mT) / 2)
    return (E.flip(-1)[..., :k], U.flip(-1)[..., :k]) if largest else (E[..., :k], U[..., :k])


SYMMETRIC = {
    "diagonal": (lambda: ring(6, shift=0), 1),  # nnz == M == N
    "definite": (definite, 3),
    "tiny": (lambda: definite() * 1e-4, 2),
    "batch": (lambda: torch.stack([definite(), definite(seed=1)]), 2),
}


@pytest.mark.parametrize(("source", "k"), SYMMETRIC.values(), ids=SYMMETRIC)
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("with_vectors", [False, True])
def test_lobpcg_and_its_gradients_are_those_of_eigh(source, k, largest, with_vectors):
    if with_vectors:
        pytest.importorskip("torchsparsegradutils")
    measure = spectrum if with_vectors else lambda E, U: E
    assert_like_dense(
        lambda A: measure(*torch.lobpcg(A, k, largest=largest, tol=1e-13)),
        source(),
        reference=lambda A: measure(*extreme_pairs(A, k, largest)),
    )


@pytest.mark.parametrize("sparse", [(0,), (1,), (0, 1)])
def test_lobpcg_of_two_matrices(sparse):
    def reference(A, B):
        whitening = torch.linalg.cholesky((B + B.T) / 2).inverse()
        return extreme_pairs(whitening @ A @ whitening.T, 2, True)[0]

    def operation(A, B):
        return torch.lobpcg(A, 2, B, iK=Sparse(torch.eye(30).double()), tol=1e-12)[0]

    assert_like_dense(operation, definite(), definite(seed=1), reference=reference, sparse=sparse)


def test_lobpcg_refuses_the_derivatives_that_it_lacks():
    A = SparseParameter(definite())
    with pytest.raises(NotImplementedError, match="eigenvectors with `B`"):
        torch.lobpcg(A, B=definite(seed=1))[1].sum().backward()
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(torch.lobpcg(A)[0], A, create_graph=True)


@pytest.fixture
def solvers():
    return pytest.importorskip("torchsparsegradutils")


def right_side(size, *columns):
    return torch.randn(size, *columns, dtype=torch.float64)


@pytest.mark.parametrize("source", [definite, lambda: ring(shift=0).abs()])
@pytest.mark.parametrize("columns", [(), (3,)])
def test_symmetric_solve(solvers, source, columns):
    def solve(A, b):
        settings = solvers.utils.MINRESSettings(minres_tolerance=1e-12)
        return solvers.sparse_generic_solve(A, b, settings=settings)

    assert_like_dense(
        solve, source(), right_side(len(source()), *columns), reference=torch.linalg.solve
    )


def test_general_solve(solvers):
    def bicgstab(A, b):
        return solvers.utils.bicgstab(
            A, b, settings=solvers.utils.BICGSTABSettings(reltol=1e-12, abstol=0)
        )

    def solve(A, b):
        return solvers.sparse_generic_solve(A, b, bicgstab, lambda A, b: bicgstab(A.T, b))

    assert_like_dense(solve, definite().triu(-5), right_side(30), reference=torch.linalg.solve)


@pytest.mark.parametrize("source", [lambda: definite().triu(), lambda: ring(shift=0)])
def test_triangular_solve(solvers, source):
    assert_like_dense(
        lambda A, b: solvers.sparse_triangular_solve(A.to_sparse_csr(), b),
        source(),
        right_side(len(source()), 2),
        reference=torch.linalg.solve,
    )


def test_least_squares(solvers):
    A, b = torch.cat([definite(10), scattered(4, 10)]), right_side(14, 2)
    ours, theirs = SparseParameter(A), A.clone().requires_grad_()
    actual, expected = solvers.sparse_generic_lstsq(ours, b), torch.linalg.lstsq(theirs, b)[0]
    actual.sum().backward(), expected.sum().backward()
    wanted = expected, theirs.grad[A != 0]
    assert_close((actual, ours.grad.values()), wanted, atol=1e-5, rtol=1e-4)
