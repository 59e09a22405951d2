"""Convolutions that visit each entry of the weight in turn, and unfold x a tile at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsemod._kernels import native
from sparsemod._kernels.choice import MOST_TILED_TERMS
from sparsemod._kernels.long_rows import LONG, long_rows
from sparsemod._kernels.native import sweeps
from sparsemod._kernels.windows import (
    VALUES,
    Operands,
    Windows,
    X,
    Y,
    as_matrix,
    batch_in,
    format_of,
)
from sparsemod._pattern import Pattern
from sparsemod._pattern.indices import INT32_MAX
from sparsemod._precision import widened

_WIDEST_PANEL = 128


def covers(weight: Pattern, windows: Windows, batch: Tensor, roles: Sequence[int]) -> bool:
    """Whether the kernels can index these images, and would add up each result finely enough."""
    matrix, taps = as_matrix(weight, windows.groups), math.prod(weight.shape[2:])
    if len(windows.size) > 3 or not native.covers(matrix, batch):
        return False
    padded = math.prod(
        size + 2 * each for size, each in zip(windows.size, windows.padding, strict=True)
    )
    images = -(-_WIDEST_PANEL // math.prod(windows.counts(weight.shape)))
    if (images + 2) * padded * matrix.shape[1] // taps >= INT32_MAX:
        return False
    if Y in roles:
        return matrix.shape[1] <= MOST_TILED_TERMS
    return X not in roles or (taps <= LONG and long_rows(matrix, True) is None)


def prepared(
    weight: Pattern, windows: Windows, batch: Tensor, roles: Sequence[int]
) -> Callable[[Operands], Operands]:
    """What gives `roles` from any operands of this kind. It does not refer to `weight`."""
    matrix, counts = as_matrix(weight, windows.groups), windows.counts(weight.shape)
    dtype, extent = batch.dtype, (len(batch), math.prod(counts))
    wide = torch.promote_types(dtype, torch.float32)
    if Y in roles:
        kernel = sweeps.bound("convolve", wide, matrix, matrix.rows(), None, extent)
    else:
        back, order = matrix.transposed()
        rows = sweeps.with_columns(back, is_training=True)
        kernel = sweeps.bound("convolve_back", wide, back, rows, order, extent)
    lacking = [1] * (3 - len(counts))
    geometry = (
        *(*lacking, *windows.size, *lacking, *weight.shape[2:], *lacking, *windows.stride),
        *(*[0] * len(lacking), *windows.padding, *lacking, *windows.dilation, *lacking, *counts),
    )
    shapes = {role: windows.shape_of(role, weight.shape, weight.nnz, len(batch)) for role in roles}

    def run(given: Operands) -> Operands:
        ready = {role: widened(operand).contiguous() for role, operand in given.items()}
        like = batch_in(ready)
        wanted = {role: like.new_empty(*shape) for role, shape in shapes.items()}
        if X in wanted:
            wanted[X].zero_()
        operands: tuple[Tensor | None, ...]
        if Y in wanted:
            operands = ready[X], ready[VALUES], wanted[Y], None, None
        else:
            product = (ready[VALUES], wanted[X]) if X in wanted else (None, None)
            dots = (ready[X], wanted[VALUES]) if VALUES in wanted else (None, None)
            operands = ready[Y], *product, *dots
        kernel(*[0 if each is None else each.data_ptr() for each in operands], *geometry)
        if like is batch_in(given):
            return wanted
        images = format_of(batch_in(given))
        formats = {VALUES: torch.contiguous_format, X: images, Y: images}
        return {role: each.to(dtype, memory_format=formats[role]) for role, each in wanted.items()}

    return run
