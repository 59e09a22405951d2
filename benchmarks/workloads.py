"""The problems that are timed, and their answers in float64."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse
import torch
from torch import Tensor

REAL_MATRICES = Path(__file__).resolve().parents[2] / "shared" / "data" / "mtx"

Matrix = scipy.sparse.csr_array


@dataclass
class Workload:
    """``W @ x``, or with `is_linear` ``F.linear(x, W)``, in float32."""

    matrix: Matrix
    x_shape: tuple[int, ...]
    is_linear: bool = False
    device: str = "cpu"

    def __post_init__(self) -> None:
        self.shape, self.nnz = self.matrix.shape, self.matrix.nnz
        self.dim = -1 if self.is_linear or len(self.x_shape) == 1 else -2
        y_shape = list(self.x_shape)
        y_shape[self.dim] = self.shape[0]
        generator = torch.Generator().manual_seed(0)
        self.x = torch.randn(self.x_shape, generator=generator).to(self.device)
        self.grad = torch.randn(y_shape, generator=generator).to(self.device)
        self.width = self.x.numel() // self.shape[1]
        self.values = torch.tensor(self.matrix.data, dtype=torch.float32, device=self.device)
        self.pointers = torch.tensor(self.matrix.indptr, dtype=torch.int64, device=self.device)
        self.columns = torch.tensor(self.matrix.indices, dtype=torch.int64, device=self.device)
        self.rows = torch.repeat_interleave(self.pointers.diff())

    def describe(self) -> str:
        call = "F.linear(x, W)" if self.is_linear else "W @ x"
        size, x = (" x ".join(f"{n:,}" for n in shape) for shape in (self.shape, self.x_shape))
        return f"`{call}`; W is {size} with {self.nnz:,} entries; x is {x}"

    def flatten(self, tensor: Tensor) -> Tensor:
        """An operand or a result as a contiguous matrix with `width` columns."""
        if tensor.dim() == 2 and not self.is_linear:
            return tensor
        return tensor.movedim(self.dim, 0).contiguous().view(-1, self.width)

    def unflatten(self, matrix: Tensor) -> Tensor:
        if len(self.x_shape) == 2 and not self.is_linear:
            return matrix
        others = list(self.x_shape)
        del others[self.dim]
        return matrix.reshape(-1, *others).movedim(0, self.dim).contiguous()

    @cached_property
    def answers(self) -> tuple[Tensor, Tensor, Tensor]:
        """The result and the gradients of the values and of x, from SciPy and NumPy."""
        matrix = self.matrix.astype(np.float32).astype(np.float64)
        x, grad = (self.flatten(t).cpu().double().numpy() for t in (self.x, self.grad))
        rows, dots = self.rows.cpu().numpy(), np.empty(self.nnz)
        step = max(1, 2**17 // self.width)
        for start in range(0, self.nnz, step):
            run = slice(start, start + step)
            dots[run] = np.einsum("ij,ij->i", grad[rows[run]], x[matrix.indices[run]])
        y, grad_x = (self.unflatten(torch.from_numpy(a)) for a in (matrix @ x, matrix.T @ grad))
        return y, torch.from_numpy(dots), grad_x


def uniform(rows: int, columns: int, density: float) -> Matrix:
    """Every position holds an entry with the same chance, so the gaps are geometric."""
    random = np.random.default_rng(0)
    nnz = round(rows * columns * density)
    positions = random.geometric(density, nnz).cumsum() - 1
    return _from_positions(positions[positions < rows * columns], rows, columns)


def power_law(nodes: int, edges: int, exponent: float) -> Matrix:
    """A Chung-Lu graph: a few hubs, many nodes with few edges, and no locality in their numbers."""
    random = np.random.default_rng(0)
    weights = random.permutation(np.arange(1.0, nodes + 1) ** (1 / (1 - exponent)))
    positions = np.empty(0, dtype=np.int64)
    while missing := edges - len(positions):
        sources, targets = (
            random.permutation(np.arange(nodes).repeat(counts))
            for counts in random.multinomial(missing, weights / weights.sum(), size=2)
        )
        positions = np.sort(np.concatenate([positions, sources * nodes + targets]), kind="stable")
        positions = positions[np.diff(positions, prepend=-1) > 0]
    return _from_positions(positions, nodes, nodes)


def _from_positions(positions: np.ndarray, rows: int, columns: int) -> Matrix:
    values = np.random.default_rng(1).standard_normal(len(positions), dtype=np.float32)
    pointers = np.searchsorted(positions, np.arange(rows + 1) * columns)
    return Matrix((values, positions % columns, pointers), shape=(rows, columns))


def _spread(*x_shape: int, scale: int = 1, device: str) -> Workload:
    return Workload(uniform(10_000 * scale, 20_000, 0.01), x_shape, device=device)


def _graph(width: int, scale: int = 1, *, device: str) -> Workload:
    nodes = 170_000 * scale
    return Workload(power_law(nodes, 1_200_000 * scale, 2.5), (nodes, width), device=device)


def _cora(width: int, *, device: str) -> Workload:
    return Workload(power_law(2708, 13_264, 3.0), (2708, width), device=device)


def layer(density: float, batch: int = 512, *, device: str) -> Workload:
    return Workload(uniform(3072, 768, density), (batch, 768), True, device)


def _real(path: Path, *, device: str) -> Workload:
    matrix = Matrix(scipy.io.mmread(path).real, dtype=np.float64)
    matrix.sum_duplicates()
    return Workload(matrix, (matrix.shape[1], 32), device=device)


Builders = dict[str, Callable[..., Workload]]

MAIN: Builders = {
    "uniform": partial(_spread, 20_000, 30),
    "graph": partial(_graph, 128),
    "cora": partial(_cora, 16),
    "linear90": partial(layer, 0.10),
    "linear98": partial(layer, 0.02),
    "matvec": partial(_spread, 20_000),
    "batched": partial(_spread, 8, 20_000, 32),
}

OTHER_SHAPES: Builders = {
    "uniform, width 7": partial(_spread, 20_000, 7),
    "uniform, width 200": partial(_spread, 20_000, 200),
    "graph, width 7": partial(_graph, 7),
    "graph, width 200": partial(_graph, 200),
    "cora, width 7": partial(_cora, 7),
    "cora, width 200": partial(_cora, 200),
    "cora, 100 items of width 16": lambda device: Workload(
        power_law(2708, 13_264, 3.0), (100, 2708, 16), device=device
    ),
    "linear90, batch 7": partial(layer, 0.10, 7),
    "linear90, batch 100": partial(layer, 0.10, 100),
    "linear98, batch 100": partial(layer, 0.02, 100),
}

SCALED: Builders = {
    "uniform": MAIN["uniform"],
    "uniform, 10 times the rows": partial(_spread, 20_000, 30, scale=10),
    "graph, width 32": partial(_graph, 32),
    "graph, width 32, 10 times the nodes": partial(_graph, 32, 10),
}

REAL: Builders = {path.stem: partial(_real, path) for path in sorted(REAL_MATRICES.glob("*.mtx"))}
