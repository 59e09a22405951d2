"""How the windows of a convolution lie on its input, and its weight as a matrix.

For a weight of `values`, the sum of ``conv(x) * y`` is linear in each of values, x and y. Its
derivative by y is the convolution, and those by the other two are its gradients. So a backend
is given two of these roles and asked for the third, or given all and asked for both gradients.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsemod._pattern import Pattern
from sparsemod._pattern.core import compact, from_rows
from sparsemod._pattern.encodings import matrix_shape

VALUES, X, Y = range(3)
Operands = dict[int, Tensor]  # By these roles.

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

_CHUNK_ELEMENTS = 1 << 20
_ACCELERATOR_CHUNKS = 64  # There, a chunk costs a dozen launches and need not fit a cache.


class Windows(NamedTuple):
    """All but `groups` have a number for each spatial dimension."""

    size: Sequence[int]  # Of x.
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def counts(self, weight: Sequence[int]) -> list[int]:
        """The spatial size of y, for a weight of this shape."""
        dimensions = zip(weight[2:], *self[:4], strict=True)
        return [
            (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
            for taps, size, stride, padding, dilation in dimensions
        ]

    def shape_of(self, role: int, weight: Sequence[int], nnz: int, batch: int) -> list[int]:
        if role == VALUES:
            return [nnz]
        if role == X:
            return [batch, weight[1] * self.groups, *self.size]
        return [batch, weight[0], *self.counts(weight)]

    def taps(self, weight: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """Where each tap of the first window lies in the padded x, in the weight's order."""
        dimensions = zip(weight[2:], self.dilation, strict=True)
        return itertools.product(*(range(0, taps * step, step) for taps, step in dimensions))


def batch_in(given: Operands) -> Tensor:
    """The operand whose batch size and memory format the results follow."""
    return given[X] if X in given else given[Y]


def format_of(batch: Tensor) -> torch.memory_format:
    last = _CHANNELS_LAST.get(batch.dim())
    if last is not None and batch.is_contiguous(memory_format=last) and not batch.is_contiguous():
        return last
    return torch.contiguous_format


def new_results(
    weight: Sequence[int], nnz: int, windows: Windows, given: Operands, roles: Sequence[int]
) -> Operands:
    batch = batch_in(given)
    return {
        role: torch.empty(
            windows.shape_of(role, weight, nnz, batch.shape[0]),
            dtype=batch.dtype,
            device=batch.device,
            memory_format=torch.contiguous_format if role == VALUES else format_of(batch),
        )
        for role in roles
    }


def others(role: int) -> list[int]:
    return [each for each in (VALUES, X, Y) if each != role]


def as_matrix(weight: Pattern, groups: int) -> Pattern:
    """The same entries in the same order, with a column for each tap of each channel of x."""

    def build() -> Pattern:
        shape = weight.shape[0], groups * math.prod(weight.shape[1:])
        if weight.compact_form is not None and matrix_shape(weight.shape) == shape:
            return from_rows(weight.compact_form, shape, weight.nnz)
        rows, *rest = weight.coordinates().long()
        columns = rows // (weight.shape[0] // groups)
        for index, size in zip(rest, weight.shape[1:], strict=True):
            columns = columns * size + index
        return compact(torch.stack([rows, columns]), shape)

    return weight.cached(("as_matrix", groups), build)


def chunks(batch: Tensor, scratch_per_item: int) -> list[slice]:
    """Equal runs of a batch, each of which needs little scratch."""
    elements = _CHUNK_ELEMENTS * (1 if batch.is_cpu else _ACCELERATOR_CHUNKS)
    count = -(-len(batch) // max(1, elements // scratch_per_item))
    step = -(-len(batch) // count)
    return [slice(start, min(start + step, len(batch))) for start in range(0, len(batch), step)]
