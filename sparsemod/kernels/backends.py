"""Check the operands, bring them to one form and pick a backend. No autograd here."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Protocol

import torch
from torch import Tensor, get_num_threads
from torch._C import _dispatch_keys

from sparsemod.kernels import choice, native, portable
from sparsemod.kernels.extent import Extent, extent_of
from sparsemod.kernels.long_rows import LONG, LongRows, long_rows
from sparsemod.kernels.native import bitmaps, patterns, sweeps
from sparsemod.kernels.operand_checks import (
    check_contraction,
    check_dense,
    check_gradient,
    check_memory,
    check_product,
    check_sampled,
)
from sparsemod.kernels.portable import cusparse, dense, pairs
from sparsemod.pattern import Pattern
from sparsemod.pattern.caches import lasting
from sparsemod.pattern.derived import resized
from sparsemod.precision import HALF_DTYPES, accumulable, summed, widened


class Backend(Protocol):
    """Operands are checked, contiguous and not empty. `shape` is that of the result.

    Values may be in half precision beside float32. A result may be wider than its operands.
    """

    def product(
        self,
        pattern: Pattern,
        values: Tensor,
        x: Tensor,
        extent: Extent,
        transpose: bool,
        shape: list[int],
    ) -> Tensor: ...

    def sampled(self, pattern: Pattern, a: Tensor, b: Tensor, extent: Extent) -> Tensor: ...

    def gradients(
        self,
        pattern: Pattern,
        values: Tensor,
        x: Tensor,
        grad: Tensor,
        extent: Extent,
        transpose: bool,
    ) -> tuple[Tensor, Tensor]: ...


class Sweeper(Backend, Protocol):
    """A backend that visits the stored entries alone, and so suits any numbers."""

    def prepared_product(
        self,
        pattern: Pattern,
        dtype: torch.dtype,
        extent: Extent,
        transpose: bool,
        shape: list[int],
    ) -> Callable[[Tensor, Tensor], Tensor]: ...

    def extremes(
        self,
        pattern: Pattern,
        values: Tensor,
        x: Tensor,
        extent: Extent,
        largest: bool,
        shape: list[int],
    ) -> tuple[Tensor, Tensor]: ...


with lasting():  # Any other layout, device, wrapper or lazy negation has other keys.
    _PLAIN_KEYS = _dispatch_keys(torch.empty(0, device="cpu"))

_SUMMED_IN_FLOAT32 = (torch.float32, torch.complex64, *HALF_DTYPES)
# PyTorch's routines add the terms of a dot product in turn, so more are taken in several runs.
_MOST_TOKENS = 4 * LONG


def _backend(pattern: Pattern, x: Tensor, way: str, meets_zeros: Tensor | None) -> Backend:
    """`meets_zeros` is the operand that absent entries would multiply, if there is one."""
    if way is choice.DENSE and (meets_zeros is None or choice.may_meet_zeros(meets_zeros)):
        if x.is_cuda:  # A capture that follows this step cannot go this way, nor build caches.
            cusparse.build_caches(pattern)
        return dense
    return _sweeper(pattern, x)


def _sweeper(pattern: Pattern, x: Tensor) -> Sweeper:
    return sweeps if native.covers(pattern, x) else portable


def product(pattern: Pattern, values: Tensor, x: Tensor, dim: int, transpose: bool) -> Tensor:
    """``op(A)`` applied along `dim` of `x`."""
    values, x = plain(values), plain(x)
    kind = _kind(values, x, dim, transpose)
    if multiply := pattern.prepared.get(kind):
        return multiply(values, x)  # type: ignore[no-any-return]
    check_product(pattern, values, x, dim, transpose)
    shape = resized(x.shape, dim, pattern.shape[transpose])
    if not pattern.nnz or 0 in shape:
        return x.new_zeros(shape)
    extent = extent_of(shape, dim)
    way = choice.way_for(pattern, x, extent, transpose, False)
    if way is choice.FEW_TOKENS:
        return bitmaps.few_tokens(pattern, values, x, extent, transpose, shape)
    backend = _backend(pattern, x, way, x)
    long = _long_rows(pattern, backend, x.dtype, extent, transpose)
    if long is None and _may_prepare(pattern, values, x, way):
        multiply = _sweeper(pattern, x).prepared_product(pattern, x.dtype, extent, transpose, shape)
        return pattern.keep_prepared(kind, multiply)(values, x)
    result = backend.product(pattern, values, x, extent, transpose, shape)
    if long is not None:
        _redo(long, result, values, x, dim)
    return _cast(result, x.dtype)


def _kind(values: Tensor, x: Tensor, *options: Hashable) -> Hashable:
    """All that the checks and the choice of a kernel depend on, beside the pattern."""
    is_cpu, runtime = values.is_cpu and x.is_cpu, id(native.library)
    return values.shape, values.dtype, x.shape, x.dtype, is_cpu, runtime, get_num_threads(), options


def _may_prepare(pattern: Pattern, values: Tensor, x: Tensor, way: str) -> bool:
    """Whether one sweep is all that this kind of product takes, whatever its numbers are.

    Checking and choosing cost more than a small product, so they are then done only once.
    """
    is_one_sweep = x.is_cpu and way is choice.SWEEP and values.dtype is x.dtype
    return is_one_sweep and sweeps.keeps_caches(pattern)


def _long_rows(
    pattern: Pattern, backend: Backend, dtype: torch.dtype, extent: Extent, transpose: bool
) -> LongRows | None:
    """The rows that `backend` would add up too coarsely."""
    adds_one_by_one = backend is portable or (backend is sweeps and extent != (1, 1))
    return (
        long_rows(pattern, transpose) if adds_one_by_one and dtype in _SUMMED_IN_FLOAT32 else None
    )


def _redo(long: LongRows, result: Tensor, values: Tensor, x: Tensor, dim: int) -> None:
    pieces = product(long.pieces, values.index_select(0, long.entries), widened(x), dim, False)
    sums = summed(pieces.movedim(dim, 0), long.owners, len(long.rows))
    result.index_copy_(dim, long.rows, sums.movedim(0, dim).to(result.dtype))


def sampled(pattern: Pattern, a: Tensor, b: Tensor, dim: int) -> Tensor:
    """For each entry, the dot product of the slices of `a` at its row and `b` at its column."""
    check_sampled(pattern, a, b, dim)
    if not pattern.nnz or not a.numel():
        return a.new_zeros(pattern.nnz)
    dtype, a, b, extent = a.dtype, plain(a), plain(b), extent_of(a.shape, dim)
    if _has_long_dots(pattern, b, extent):
        total = accumulable(a.new_zeros(pattern.nnz))
        for left, right in _token_runs(extent, a, b):
            total += sampled(pattern, widened(left), widened(right), -2)
        return total.to(dtype)
    backend = _backend(pattern, b, choice.way_for(pattern, b, extent, False, True), None)
    return _cast(backend.sampled(pattern, _cast(a, b.dtype), b, extent), dtype)


def _has_long_dots(pattern: Pattern, x: Tensor, extent: Extent) -> bool:
    is_long = extent[0] * extent[1] > _MOST_TOKENS and x.dtype in _SUMMED_IN_FLOAT32
    return is_long and x.is_cpu and not native.covers(pattern, x)


def _token_runs(extent: Extent, *operands: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views of shape ``(batch, size, width)`` of each operand, with a part of the tokens each."""
    batch, width = extent
    items = (each.view(batch, -1, width).split(max(1, LONG // width)) for each in operands)
    for run in zip(*items, strict=True):
        yield from zip(*(each.split(LONG, 2) for each in run), strict=True)


def gradients(
    pattern: Pattern, values: Tensor, x: Tensor, grad: Tensor, dim: int, transpose: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of `product` for `values` and for `x`, which share much of their work."""
    values, x, grad = plain(values), plain(x), plain(grad)
    kind = _kind(values, x, dim, transpose, grad.shape, grad.dtype, grad.is_cpu)
    if differentiate := pattern.prepared.get(kind):
        return differentiate(values, x, grad)  # type: ignore[no-any-return]
    check_product(pattern, values, x, dim, transpose)
    check_gradient(pattern, x, grad, dim, transpose)
    if not pattern.nnz or not x.numel():
        return values.new_zeros(values.shape), x.new_zeros(x.shape)
    dtype, extent = x.dtype, extent_of(x.shape, dim)
    if _has_long_dots(pattern, x, extent):
        total, grad_x = accumulable(torch.zeros_like(values)), torch.empty_like(x)
        for target, *run in _token_runs(extent, grad_x, x, grad):
            dots, part = gradients(pattern, values, widened(run[0]), widened(run[1]), -2, transpose)
            total += dots
            target.copy_(part)
        return total.to(dtype), grad_x
    if dtype.is_complex:
        values, x = values.conj_physical(), x.conj_physical()
    way = choice.way_for(pattern, x, extent, not transpose, True)
    backend = _backend(pattern, x, way, grad)
    long = _long_rows(pattern, backend, dtype, extent, not transpose)
    is_one_pass = backend is sweeps and extent != (1, 1) and long is None
    if is_one_pass and _may_prepare(pattern, values, x, way):
        differentiate = sweeps.prepared_gradients(pattern, dtype, extent, transpose)
        return pattern.keep_prepared(kind, differentiate)(values, x, grad)
    grad_values, grad_x = backend.gradients(pattern, values, x, grad, extent, transpose)
    if long is not None:
        _redo(long, grad_x, values, grad, dim)
    return _cast(grad_values, dtype), _cast(grad_x, dtype)


def extremes(pattern: Pattern, values: Tensor, x: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """``A @ x`` with max or min for the sum, and the entry that won; nnz in an empty row."""
    check_product(pattern, values, x, -2, False)
    if x.is_complex():
        raise RuntimeError(f"min and max need real operands, but got {x.dtype}. Use sum or mean.")
    shape = resized(x.shape, -2, pattern.shape[0])
    if not pattern.nnz or not x.numel():
        return x.new_zeros(shape), x.new_full(shape, pattern.nnz, dtype=torch.int64)
    dtype, values, x, extent = x.dtype, plain(values), plain(x), extent_of(shape, -2)
    best, winners = _sweeper(pattern, x).extremes(pattern, values, x, extent, largest, shape)
    return _cast(best, dtype), winners


def contraction(abc: tuple[Pattern, ...], first: Tensor, second: Tensor, wanted: int) -> Tensor:
    """For ``C = A @ B``, the derivative of ``sum(A @ B * C)`` by the values of ``abc[wanted]``.

    `first` and `second` are the values of the other two. So a `wanted` of 2 gives the product, and
    0 and 1 give its gradients.
    """
    check_contraction(abc, first, second, wanted)
    first, second = plain(first), plain(second)
    if not (abc[2].nnz and native.covers(abc[2], first) and patterns.counts_cheaply(*abc[:2])):
        return pairs.contraction(abc, first, second, wanted)
    values = [first, second]
    values.insert(wanted, first.new_empty(abc[wanted].nnz))
    matrices = (word for pattern in abc for word in native.matrix(pattern))
    addresses = map(Tensor.data_ptr, values)
    native.call("sparse_product", first.dtype, *native.pool(), *matrices, wanted, *addresses)
    return values[wanted]


def plain(tensor: Tensor, keeps_strides: bool = False) -> Tensor:
    """`tensor` with its numbers laid out in memory as they read."""
    if _dispatch_keys(tensor) != _PLAIN_KEYS:
        tensor = torch._C._functorch.unwrap_if_dead(tensor)
        check_dense(tensor)
        if tensor._is_zerotensor():
            tensor = torch.zeros_like(tensor)
        elif tensor.is_conj() or tensor.is_neg():
            check_memory(tensor)
            tensor = tensor.clone()
    return tensor if check_memory(tensor) or keeps_strides else tensor.contiguous()


def _cast(result: Tensor, dtype: torch.dtype) -> Tensor:
    return result if result.dtype is dtype else result.to(dtype)
