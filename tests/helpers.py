"""Matrices to test on, and the comparison with dense that most tests rest on."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import scipy.io
import scipy.sparse
import torch
from torch import nn
from torch.testing import assert_close

from sparsemod import Sparse, SparseParameter

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared" / "data"

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the real matrices are not in ../shared")

# What the real matrices exercise: the field and symmetry of the file, the shape and the density.
STAND_INS = {
    "symmetric": ("real", "symmetric", (300, 300), 0.05),
    "explicit_zeros": ("real", "general", (200, 200), 0.05),
    "pattern_with_empty_rows": ("pattern", "symmetric", (150, 150), 0.01),
    "complex": ("complex", "general", (120, 120), 0.04),
    "wide": ("real", "general", (60, 170), 0.05),
    "tall_integers": ("integer", "general", (90, 24), 0.05),
}


def matrix_market_file(name, folder):
    """One of the real matrices, or a generated stand-in, which is written into `folder`."""
    if name not in STAND_INS:
        return DATA / "mtx" / f"{name}.mtx"
    field, symmetry, shape, density = STAND_INS[name]
    dense = scattered(*shape, density, dtype=torch.cdouble if field == "complex" else torch.double)
    dense = (dense * 9).long() if field == "integer" else dense
    dense = dense + dense.T if symmetry == "symmetric" else dense
    matrix = scipy.sparse.coo_array(dense.numpy())
    if name == "explicit_zeros":
        matrix.data[matrix.data < 1] = 0
    scipy.io.mmwrite(folder / f"{name}.mtx", matrix, field=field, symmetry=symmetry)
    return folder / f"{name}.mtx"


def ring(size=5, shift=1, dtype=torch.float64):
    """nnz == M == N: code that mistakes the values for the matrix gets no shape error here."""
    values = torch.arange(1, size + 1) * (-1) ** torch.arange(size)
    return torch.diag(values).roll(shift, 1).to(dtype) * (0.25 if dtype.is_floating_point else 1)


def scattered(rows=5, columns=7, density=0.4, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    mask = torch.rand(rows, columns, generator=generator, device="cpu") < density
    values = torch.randn(rows, columns, generator=generator, dtype=dtype, device="cpu")
    return values.where(mask, 0)


def with_gaps():
    """An empty row, an empty column, and a row that is full but for that column."""
    dense = scattered(5, 6, seed=3)
    dense[3] = -torch.arange(1.0, 7) / 7
    dense[1], dense[:, 2] = 0, 0
    return dense


def coo(indices, values, shape):
    """A native COO tensor that PyTorch has not checked."""
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def cube():
    """Three sparse dimensions."""
    return torch.stack([ring(), ring(shift=2)]).to_sparse()


def vector_valued():
    return torch.stack([ring(), 2 * ring(), 3 * ring()], dim=2).to_sparse(2)


each_kind = pytest.mark.parametrize("source", [ring, scattered, cube, vector_valued])

MATRICES = {
    "ring": ring,
    "scattered": scattered,
    "gaps": with_gaps,
    "full": lambda: scattered(4, 4, density=2),
    "no_entries": lambda: torch.zeros(4, 5, dtype=torch.float64),
}
each_matrix = pytest.mark.parametrize("matrix", MATRICES.values(), ids=MATRICES)


def densify(result):
    return result.to_dense() if result.layout != torch.strided else result


def assert_holds(tensor, source):
    """`tensor` is sparse, and stores just the entries of `source`."""
    assert isinstance(tensor, Sparse)
    assert_close(tensor.indices().cpu(), Sparse(source).indices().cpu())
    assert_close(tensor.to_dense().cpu(), densify(source).cpu(), check_dtype=False)


def entries(gradient, W):
    """The values of a gradient, which has to be sparse with the pattern of `W`."""
    assert isinstance(gradient, Sparse) and gradient.shape == W.shape
    assert torch.equal(gradient.indices(), W.indices())
    return gradient.values()


def holder(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        setattr(module, name, tensor)
    return module


def assert_like_dense(operation, *operands, reference=None, sparse=(0,), stays_sparse=None):
    """Compare values and gradients, with the operands at `sparse` first sparse and then dense."""
    ours = [
        SparseParameter(operand) if at in sparse else operand.clone().requires_grad_()
        for at, operand in enumerate(operands)
    ]
    theirs = [operand.clone().requires_grad_() for operand in operands]
    actual, expected = operation(*ours), (reference or operation)(*theirs)
    if stays_sparse is not None:
        assert isinstance(actual, Sparse) == stays_sparse
    assert actual.shape == expected.shape
    assert_close(densify(actual), expected, equal_nan=True)
    if not expected.requires_grad:
        return
    seed = torch.randn_like(expected)
    options = {"allow_unused": True, "materialize_grads": True}
    gradients = torch.autograd.grad(densify(actual), ours, seed, **options)
    references = torch.autograd.grad(expected, theirs, seed, **options)
    for operand, gradient, wanted in zip(ours, gradients, references, strict=True):
        if isinstance(operand, Sparse):
            gradient, wanted = entries(gradient, operand), wanted[tuple(operand.indices())]
        assert type(gradient) is torch.Tensor
        assert_close(gradient, wanted, equal_nan=True)


class Layer(nn.Module):
    """``tanh(x @ W.T + bias)``, for a W of any kind."""

    def __init__(self, weight):
        super().__init__()
        self.W = weight
        self.bias = nn.Parameter(torch.linspace(-1, 1, weight.shape[0], dtype=weight.dtype))

    def forward(self, x):
        return nn.functional.linear(x, self.W, self.bias).tanh()


def masked(dense):
    """The dense parameter that trains as a sparse one does: absent entries get no gradient."""
    parameter, mask = nn.Parameter(dense.clone()), dense != 0
    parameter.register_hook(lambda gradient: gradient * mask)
    return parameter


def train(model, optimizer, steps=1):
    for step in range(steps):
        generator = torch.Generator().manual_seed(step)
        x = torch.randn(6, model.W.shape[1], dtype=model.W.dtype, generator=generator)

        def closure(x=x):
            optimizer.zero_grad()
            loss = model(x).abs().square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)


def run_python(*arguments, timeout=240, cwd=ROOT, **environment):
    """Run a fresh interpreter, which must succeed, and return what it printed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result.stdout
