"""The one way into a backend: check the operands, bring them to one form, and pick it.

Kernels read raw memory, so no size or type is taken on trust. Friendlier checks run earlier, but
operators can be called directly, and a saved tensor can be swapped between forward and backward.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import Protocol

import torch
from torch import Tensor, get_num_threads
from torch._C import DispatchKey, _dispatch_keys

from sparsemod import _native
from sparsemod._kernels import native, portable, triton
from sparsemod._kernels.choice import DENSE, FEW_TOKENS, SWEEP, TILES, is_worth_columns, way_for
from sparsemod._kernels.extent import Extent, extent_of
from sparsemod._kernels.long_rows import LONG, LongRows, long_rows
from sparsemod._kernels.native import sweeps
from sparsemod._kernels.portable import cusparse, dense, pairs, panels
from sparsemod._kernels.windows import VALUES, Operands, Windows, batch_in
from sparsemod._pattern import Pattern
from sparsemod._pattern.caches import is_capturing, lasting
from sparsemod._pattern.core import counts_cheaply
from sparsemod._pattern.derived import resized
from sparsemod._pattern.indices import INTEGER_DTYPES
from sparsemod._precision import HALF_DTYPES, accumulable, summed, widened

_SUMMED_IN_FLOAT32 = (torch.float32, torch.complex64, *HALF_DTYPES)
# PyTorch's routines add the terms of a dot product in turn, so more are taken in several runs.
_MOST_TOKENS = 4 * LONG
_DTYPES = frozenset(
    (
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.complex64, torch.complex128),
        *INTEGER_DTYPES,
    )
)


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

    def extremes(
        self,
        pattern: Pattern,
        values: Tensor,
        x: Tensor,
        extent: Extent,
        largest: bool,
        shape: list[int],
    ) -> tuple[Tensor, Tensor]: ...


with lasting():  # Any other layout, device, wrapper or lazy negation has a key beyond these.
    _PLAIN_KEYS = _dispatch_keys(torch.empty(0, device="cpu"))
    _ODD_KEYS = ~_PLAIN_KEYS.add(DispatchKey.Python).add(DispatchKey.PythonTLSSnapshot).raw_repr()


def _backend(pattern: Pattern, x: Tensor, way: str, times_zeros: Tensor | None) -> Backend:
    """`times_zeros` is the operand that absent entries would multiply, if there is one."""
    if way is DENSE and (times_zeros is None or dense.mends(pattern, x) or is_finite(times_zeros)):
        return dense
    return _sweeper(pattern, x)


def _sweeper(pattern: Pattern, x: Tensor) -> Sweeper:
    if native.covers(pattern, x):
        return sweeps
    return triton.segments if triton.covers(pattern, x) else portable


def product(pattern: Pattern, values: Tensor, x: Tensor, dim: int, transpose: bool) -> Tensor:
    """``op(A)`` applied along `dim` of `x`."""
    values, x = plain(values), plain(x)
    kind = _kind(values.dtype, x, dim, transpose)
    if (multiply := pattern.prepared.get(kind)) and _are_usual(pattern, values, x):
        return multiply(values, x)  # type: ignore[no-any-return]
    check_product(pattern, values, x, dim, transpose)
    shape = resized(x.shape, dim, pattern.shape[transpose])
    if not pattern.nnz or 0 in shape:
        return x.new_zeros(shape)
    extent = extent_of(shape, dim)
    way = way_for(pattern, x, extent, transpose, False)
    if way in (FEW_TOKENS, TILES):
        if not native.covers(pattern, x):
            result = triton.bitmaps.few_tokens(pattern, values, x, extent, transpose, shape)
            return _cast(result, x.dtype)
        if is_worth_columns(pattern, values, extent, transpose):
            sweeps.keep_columns(pattern)
            multiply = sweeps.prepared_product(pattern, x.dtype, extent, transpose, shape)
        else:
            dtypes = values.dtype, x.dtype
            multiply = sweeps.prepared_on_bitmap(way, pattern, dtypes, extent, transpose, shape)
        return pattern.keep_prepared(kind, multiply)(values, x)
    backend = _backend(pattern, x, way, x)
    long = _long_rows(pattern, backend, x, extent, transpose)
    if long is None and _may_prepare(pattern, values, x, way):
        prepare = sweeps.prepared_product if backend is sweeps else portable.prepared_product
        multiply = prepare(pattern, x.dtype, extent, transpose, shape)
        return pattern.keep_prepared(kind, multiply)(values, x)
    result = backend.product(pattern, values, x, extent, transpose, shape)
    if long is not None:
        _redo(long, result, values, x, dim)
    return _cast(result, x.dtype)


def repeated(
    pattern: Pattern, values: Tensor, x: Tensor, dim: int, transpose: bool, widens: bool
) -> Tensor | None:
    """`product` of plain operands in one dtype, if a native kernel is prepared for their kind.

    `values` may be the sparse tensor itself, whose memory another thread may replace at any time.
    So only its storage is checked, held and passed on. With `widens`, half precision gives float32.
    """
    dtype = x.dtype
    if (_dispatch_keys(x).raw_repr() | _dispatch_keys(values).raw_repr()) & _ODD_KEYS:
        return None
    if dtype is not values.dtype or values.storage_offset() or not values.is_contiguous():
        return None
    storage = values.untyped_storage()
    if storage.nbytes() < pattern.nnz * dtype.itemsize or not check_memory(x):
        return None
    if widens and dtype in HALF_DTYPES:
        x = x.float()
    multiply = pattern.prepared.get(_kind(dtype, x, dim, transpose))
    return multiply(storage, x) if multiply and native.covers(pattern, x) else None


def runtime() -> tuple[int, int]:
    """What a prepared call depends on, beside its operands."""
    return id(_native.library), get_num_threads()


def _kind(dtype: torch.dtype, x: Tensor, *options: Hashable) -> Hashable:
    """All that the checks and the choice of a kernel depend on, if the operands `_are_usual`."""
    return dtype, x.dtype, x.shape, options, runtime()


def _are_usual(pattern: Pattern, values: Tensor, x: Tensor) -> bool:
    return values.is_cpu and x.is_cpu and values.shape == (pattern.nnz,)


def _may_prepare(pattern: Pattern, values: Tensor, x: Tensor, way: str) -> bool:
    """Whether one sweep is all that this kind of product takes, whatever its numbers are.

    Checking and choosing cost more than a small product, so they are then done only once.
    """
    is_one_sweep = x.is_cpu and way is SWEEP and values.dtype is x.dtype
    return is_one_sweep and sweeps.keeps_caches(pattern) and not triton.covers(pattern, x)


def _long_rows(
    pattern: Pattern, backend: Backend, x: Tensor, extent: Extent, transpose: bool
) -> LongRows | None:
    """The rows that `backend` would add up too coarsely."""
    if backend is portable:
        adds_one_by_one = panels.routines_for(pattern, x, 1) is not cusparse
    else:
        adds_one_by_one = backend is sweeps and extent != (1, 1)
    is_coarse = adds_one_by_one and x.dtype in _SUMMED_IN_FLOAT32
    return long_rows(pattern, transpose) if is_coarse else None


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
    backend = _backend(pattern, b, way_for(pattern, b, extent, False, True), None)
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
    kind = _kind(values.dtype, x, dim, transpose, grad.shape, grad.dtype, grad.is_cpu)
    if (differentiate := pattern.prepared.get(kind)) and _are_usual(pattern, values, x):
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
    way = way_for(pattern, x, extent, not transpose, True)
    backend = _backend(pattern, x, way, grad)
    long = _long_rows(pattern, backend, x, extent, not transpose)
    is_one_pass = backend is sweeps and extent != (1, 1) and long is None
    if is_one_pass and _may_prepare(pattern, values, x, way):
        differentiate = sweeps.prepared_gradients(pattern, dtype, extent, transpose)
        return pattern.keep_prepared(kind, differentiate)(values, x, grad)
    grad_values, grad_x = backend.gradients(pattern, values, x, grad, extent, transpose)
    if long is not None:
        _redo(long, grad_x, values, grad, dim)
    return _cast(grad_values, dtype), _cast(grad_x, dtype)


def mean(pattern: Pattern, values: Tensor, x: Tensor) -> Tensor:
    """``A @ x`` with the mean for the sum, where Triton covers `x`, which is not empty."""
    check_product(pattern, values, x, -2, False)
    shape = resized(x.shape, -2, pattern.shape[0])
    return triton.segments.mean(pattern, plain(values), plain(x), extent_of(shape, -2), shape)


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
    if not (abc[2].nnz and native.covers(abc[2], first) and counts_cheaply(*abc[:2])):
        return pairs.contraction(abc, first, second, wanted)
    values = [first, second]
    values.insert(wanted, first.new_empty(abc[wanted].nnz))
    matrices = (word for pattern in abc for word in pattern.words())
    addresses = map(Tensor.data_ptr, values)
    _native.call("sparse_product", first.dtype, *_native.pool(), *matrices, wanted, *addresses)
    return values[wanted]


def plain(tensor: Tensor, keeps_strides: bool = False) -> Tensor:
    """`tensor` with its numbers laid out in memory as they read."""
    if _dispatch_keys(tensor).raw_repr() & _ODD_KEYS:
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


def is_finite(x: Tensor) -> bool:
    """Whether `x` is finite. Asking waits for the device, which a CUDA graph cannot record."""
    if is_capturing(x.device):
        return False
    if x.dtype is torch.float16 and x.numel():  # Its sum would soon overflow.
        return all(map(math.isfinite, x.aminmax()))
    return math.isfinite(x.sum())


def check_product(pattern: Pattern, values: Tensor, x: Tensor, dim: int, transpose: bool) -> None:
    _check_alike(pattern, values, x)
    _check_values(pattern, values)
    _check_size(pattern, x, dim, pattern.shape[0 if transpose else 1])


def check_sampled(pattern: Pattern, a: Tensor, b: Tensor, dim: int) -> None:
    _check_alike(pattern, a, b)
    _check_size(pattern, a, dim, pattern.shape[0])
    if list(b.shape) != resized(a.shape, dim, pattern.shape[1]):
        raise RuntimeError(
            f"A product sampled at {pattern.describe()} pairs a tensor of shape {tuple(a.shape)} "
            f"with one of shape {tuple(resized(a.shape, dim, pattern.shape[1]))}, but got "
            f"{tuple(b.shape)}."
        )


def check_gradient(pattern: Pattern, x: Tensor, grad: Tensor, dim: int, transpose: bool) -> None:
    """For an `x` that has passed `check_product`."""
    shape = resized(x.shape, dim, pattern.shape[transpose])
    if list(grad.shape) != shape or grad.dtype is not x.dtype or grad.device != pattern.device:
        raise RuntimeError(
            f"A sparse product gave {tuple(shape)} of {x.dtype} on {pattern.device}, but its "
            f"gradient is {tuple(grad.shape)} of {grad.dtype} on {grad.device}."
        )


def check_contraction(abc: tuple[Pattern, ...], first: Tensor, second: Tensor, wanted: int) -> None:
    for pattern, values in zip(abc[:wanted] + abc[wanted + 1 :], (first, second), strict=True):
        _check_alike(pattern, values, second if values is first else first)
        _check_values(pattern, values)


def check_convolution(weight: Pattern, windows: Windows, given: Operands) -> None:
    batch = batch_in(given)
    dims = {len(weight.shape) - 2, weight.sparse_dim - 2, batch.dim() - 2, *map(len, windows[:4])}
    if (
        len(dims) > 1
        or min(*windows.stride, *windows.dilation, windows.groups) < 1
        or min(*windows.padding, *windows.size) < 0
        or min(windows.counts(weight.shape)) < 1
        or weight.shape[0] % windows.groups
    ):
        raise RuntimeError(
            f"A sparse weight of {weight.describe()} cannot be convolved with a tensor of shape "
            f"{tuple(batch.shape)} in {windows}."
        )
    for role, operand in given.items():
        shape = windows.shape_of(role, weight.shape, weight.nnz, len(batch))
        if role == VALUES:
            _check_values(weight, operand)
        if (list(operand.shape), operand.dtype, operand.device) != (
            shape,
            batch.dtype,
            weight.device,
        ):
            raise RuntimeError(
                f"A convolution with a sparse weight of {weight.describe()} needs {tuple(shape)} "
                f"of {batch.dtype} on {weight.device}, but got {tuple(operand.shape)} of "
                f"{operand.dtype} on {operand.device}."
            )


def _check_values(pattern: Pattern, values: Tensor) -> None:
    if values.shape != (pattern.nnz,):
        raise RuntimeError(
            f"A sparse matrix of {pattern.describe()} needs one value per entry, but got values "
            f"of shape {tuple(values.shape)}. If its pattern has changed since the forward pass, "
            "run that again."
        )


def _check_size(pattern: Pattern, x: Tensor, dim: int, size: int) -> None:
    if dim not in (-1, -2) or x.dim() < -dim or x.shape[dim] != size:
        raise RuntimeError(
            f"A sparse matrix of {pattern.describe()} needs a dense operand of size {size} in "
            f"one of its last two dimensions, but got dimension {dim} of {tuple(x.shape)}."
        )


def _check_alike(pattern: Pattern, a: Tensor, b: Tensor) -> None:
    if not pattern.is_matrix:
        raise RuntimeError(f"A sparse product needs a matrix, but got {pattern.describe()}.")
    # Values in half precision may come with float32, for a result that is not rounded yet.
    is_widening = b.dtype is torch.float32 and a.dtype in HALF_DTYPES
    if (a.dtype is not b.dtype and not is_widening) or a.dtype not in _DTYPES:
        raise RuntimeError(
            "A sparse product needs operands of one dtype (float16, bfloat16, float32, float64, "
            f"complex64, complex128, uint8 or a signed integer), but got {a.dtype} and {b.dtype}. "
            "Convert them with `.to(dtype)`."
        )
    if not pattern.device == a.device == b.device:
        raise RuntimeError(
            f"A sparse product needs everything on one device, but got indices on "
            f"{pattern.device} and operands on {a.device} and {b.device}. Move them with `.to`."
        )


def check_dense(operand: Tensor) -> None:
    if operand.layout != torch.strided:
        raise RuntimeError(
            f"This product needs dense operands, but got the layout {operand.layout}. Convert it "
            "with `.to_dense()`."
        )


def check_memory(operand: Tensor) -> bool:
    """FSDP and offloading free a storage and leave the shape. Returns `is_contiguous()`."""
    is_contiguous, span = operand.is_contiguous(), operand.nbytes
    if not is_contiguous:
        steps = zip(operand.shape, operand.stride(), strict=True)
        span = (1 + sum((size - 1) * stride for size, stride in steps)) * operand.itemsize
    needed = operand.storage_offset() * operand.itemsize + span
    if span and (present := operand.untyped_storage().nbytes()) < needed:
        raise RuntimeError(
            f"An operand of a sparse product has the shape {tuple(operand.shape)} and needs "
            f"{needed} bytes, but its storage was resized to {present}. If FSDP or offloading has "
            "freed it, gather or reload it first."
        )
    return is_contiguous
