"""A picture of a sparsity pattern."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from sparsemod._ops.operands import matrix_parts
from sparsemod._pattern.formats import require
from sparsemod._tensor import Sparse

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def spy(W: Any, ax: Axes | None = None) -> Axes:
    """Draw the stored entries of a matrix, coloured by magnitude, and return the axes.

    Where the matrix has more rows or columns than the axes have pixels, a cell shows the largest
    magnitude of the block that it covers.

    Args:
        W: A sparse matrix, or anything that `Sparse` takes.
        ax: The matplotlib axes to draw on. By default, those of a new figure.
    """
    values, pattern = matrix_parts(Sparse(W), "spy")
    if ax is None:
        _, ax = require("matplotlib.pyplot", "plot").subplots()
    rows, columns = (max(size, 1) for size in pattern.shape)
    # Fewer cells than pixels, or resampling would drop lone entries.
    limit = max(1, int(0.75 * min(ax.bbox.width, ax.bbox.height)))
    height, width = -(-rows // limit), -(-columns // limit)
    grid = -(-rows // height), -(-columns // width)

    cells = (pattern.along(0).long() // height) * grid[1] + pattern.along(1) // width
    magnitudes = values.detach()
    magnitudes = (magnitudes.abs() if magnitudes.is_complex() else magnitudes).float().abs()
    finite = magnitudes.nan_to_num(0, 0)
    top = float(finite.max()) if finite.any() else 1.0
    image = torch.full((grid[0] * grid[1],), torch.nan, device=cells.device)
    # NaN marks an empty cell, so a stored NaN or inf is drawn as the largest magnitude.
    image.scatter_reduce_(0, cells, magnitudes.nan_to_num(top, top), "amax", include_self=False)

    drawn = ax.imshow(
        image.view(grid).cpu().numpy(),
        vmin=0,
        vmax=top,
        interpolation="nearest",
        extent=(-0.5, grid[1] * width - 0.5, grid[0] * height - 0.5, -0.5),
        aspect="equal" if 0.1 <= rows / columns <= 10 else "auto",
    )
    ax.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    ax.locator_params(integer=True)
    ax.set_title(f"{pattern.shape[0]:,} x {pattern.shape[1]:,}, {pattern.nnz:,} entries")
    ax.figure.colorbar(drawn, ax=ax, label="magnitude")
    return ax
