"""The kernels as ``torch.library`` operators, for compilers, tracers and tensor subclasses.

Their `indices` and `shape` stand for a pattern; see Note [Patterns in graphs]. The derivatives of
the products are registered in `derivatives`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sparsemod._kernels import backends, convolutions
from sparsemod._kernels.windows import Windows, new_results, others
from sparsemod._pattern import Pattern
from sparsemod._pattern.caches import UNCAPTURABLE
from sparsemod._pattern.derived import resized, rows_at
from sparsemod._pattern.packing import pattern_of, shape_and_nnz
from sparsemod._precision import summed


@torch.library.custom_op("sparsemod::product", mutates_args=(), tags=UNCAPTURABLE)
def product(
    values: Tensor, indices: Tensor, shape: Sequence[int], x: Tensor, dim: int, transpose: bool
) -> Tensor:
    return backends.product(live_pattern(indices, shape), values, x, dim, transpose)


@torch.library.custom_op("sparsemod::sampled", mutates_args=(), tags=UNCAPTURABLE)
def sampled(indices: Tensor, shape: Sequence[int], a: Tensor, b: Tensor, dim: int) -> Tensor:
    return backends.sampled(live_pattern(indices, shape), a, b, dim)


@torch.library.custom_op("sparsemod::extremes", mutates_args=(), tags=UNCAPTURABLE)
def extremes(
    values: Tensor, indices: Tensor, shape: Sequence[int], x: Tensor, largest: bool
) -> tuple[Tensor, Tensor]:
    return backends.extremes(live_pattern(indices, shape), values, x, largest)


@torch.library.custom_op("sparsemod::convolution", mutates_args=(), tags=UNCAPTURABLE)
def convolution(
    indices: Tensor,
    shape: Sequence[int],
    first: Tensor,
    second: Tensor,
    wanted: int,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    windows = size, stride, padding, dilation, groups
    return convolutions.convolution(live_pattern(indices, shape), first, second, wanted, *windows)


def live_pattern(indices: Tensor, shape: Sequence[int]) -> Pattern:
    # PyTorch would silently take the derivative of an operator in forward mode to be zero.
    if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        raise NotImplementedError(
            "Forward-mode differentiation cannot pass through a traced or exported sparse "
            "product. Apply it to the original module, or use reverse mode."
        )
    return pattern_of(indices, shape)


@product.register_fake
def _fake_product(
    values: Tensor, indices: Tensor, shape: Sequence[int], x: Tensor, dim: int, transpose: bool
) -> Tensor:
    return x.new_empty(resized(x.shape, dim, shape[transpose]))


@sampled.register_fake
def _fake_sampled(indices: Tensor, shape: Sequence[int], a: Tensor, b: Tensor, dim: int) -> Tensor:
    return a.new_empty(shape_and_nnz(indices, shape)[1])


@extremes.register_fake
def _fake_extremes(
    values: Tensor, indices: Tensor, shape: Sequence[int], x: Tensor, largest: bool
) -> tuple[Tensor, Tensor]:
    sizes = resized(x.shape, -2, shape[0])
    return x.new_empty(sizes), x.new_empty(sizes, dtype=torch.int64)


@convolution.register_fake
def _fake_convolution(
    indices: Tensor, shape: Sequence[int], first: Tensor, second: Tensor, wanted: int, *windows: Any
) -> Tensor:
    given = dict(zip(others(wanted), (first, second), strict=True))
    return new_results(*shape_and_nnz(indices, shape), Windows(*windows), given, [wanted])[wanted]


def _find(
    indices: Tensor, shape: Sequence[int], index: Tensor
) -> tuple[tuple[Tensor, ...], Tensor]:
    """Where the entries of the rows at `index` are in those rows, and among the values."""
    if index.dtype not in (torch.int32, torch.int64):
        raise IndexError(f"An index must hold int32 or int64, but got {index.dtype}.")
    for extreme in map(int, index.aminmax() if len(index) else ()):
        if not 0 <= extreme < shape[0]:
            raise IndexError(f"Index {extreme} is out of range for a table of {shape[0]} rows.")
    taken, entries = rows_at(live_pattern(indices, shape), index.long())
    return tuple(taken.coordinates()), entries


# How many entries some rows have depends on the data, so a graph cannot take them step by step.
# Each of these two is the other's derivative.
@torch.library.custom_op("sparsemod::rows", mutates_args=(), tags=UNCAPTURABLE)
def rows(values: Tensor, indices: Tensor, shape: Sequence[int], index: Tensor) -> Tensor:
    places, entries = _find(indices, shape, index)
    return values.new_zeros(len(index), shape[1]).index_put_(places, values[entries])


@torch.library.custom_op("sparsemod::rows_backward", mutates_args=(), tags=UNCAPTURABLE)
def _entries(table: Tensor, indices: Tensor, shape: Sequence[int], index: Tensor) -> Tensor:
    places, entries = _find(indices, shape, index)
    return summed(table[places], entries, shape_and_nnz(indices, shape)[1])


@rows.register_fake
def _fake_rows(values: Tensor, indices: Tensor, shape: Sequence[int], index: Tensor) -> Tensor:
    return values.new_empty(index.shape[0], shape[1])


@_entries.register_fake
def _fake_entries(table: Tensor, indices: Tensor, shape: Sequence[int], index: Tensor) -> Tensor:
    return table.new_empty(shape_and_nnz(indices, shape)[1])


def _differentiate(operator: Any, adjoint: Any) -> None:
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, indices, ctx.shape, index = inputs
        ctx.save_for_backward(indices, index)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        indices, index = ctx.saved_tensors
        return adjoint(grad, indices, ctx.shape, index), None, None, None

    operator.register_autograd(backward, setup_context=setup_context)


_differentiate(rows, _entries)
_differentiate(_entries, rows)
