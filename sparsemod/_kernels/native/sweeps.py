"""The kernels that visit each entry in turn, or read a bitmap as it is. See `Backend`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from sparsemod import _native
from sparsemod._kernels import native
from sparsemod._kernels.extent import Extent
from sparsemod._pattern import Pattern
from sparsemod._pattern.caches import lasting
from sparsemod._pattern.core import new_transpose
from sparsemod._pattern.encodings import BITMAP, Rows, column_bytes, new_columns

_VECTOR = (1, 1)


def product(
    pattern: Pattern, values: Tensor, x: Tensor, extent: Extent, transpose: bool, shape: list[int]
) -> Tensor:
    return prepared_product(pattern, x.dtype, extent, transpose, shape)(values.to(x.dtype), x)


def prepared_product(
    pattern: Pattern, dtype: torch.dtype, extent: Extent, transpose: bool, shape: list[int]
) -> Callable[[Tensor, Tensor], Tensor]:
    """`product` of any values and x of this kind. It does not refer to `pattern`."""
    if extent != _VECTOR or transpose:
        return _multiplier(_sweep(pattern, dtype, extent, transpose, False), shape)
    matvec = bound("matvec", dtype, pattern, with_columns(pattern), None, extent)
    with lasting():
        blocks = torch.zeros(pattern.shape[0] // 2 + 1, dtype=torch.uint8, device="cpu")
    return _multiplier(lambda *operands: matvec(*operands, blocks.data_ptr()), shape)


def _multiplier(
    kernel: Callable[..., None], shape: list[int], *options: bool
) -> Callable[[Tensor, Tensor], Tensor]:
    def multiply(values: Tensor, x: Tensor) -> Tensor:
        result = x.new_empty(*shape)
        kernel(x.data_ptr(), values.data_ptr(), result.data_ptr(), 0, 0, *options)
        return result

    return multiply


def sampled(pattern: Pattern, a: Tensor, b: Tensor, extent: Extent) -> Tensor:
    dots, is_vector = a.new_empty(pattern.nnz), extent == _VECTOR
    x, partner = (a, b) if is_vector else (b, a)
    sweep = _sweep(pattern, a.dtype, extent, is_vector, True)
    sweep(x.data_ptr(), 0, 0, partner.data_ptr(), dots.data_ptr())
    return dots


def gradients(
    pattern: Pattern, values: Tensor, x: Tensor, grad: Tensor, extent: Extent, transpose: bool
) -> tuple[Tensor, Tensor]:
    """Both gradients of `product`, from one pass over the entries."""
    if extent == _VECTOR and transpose:
        grad_x = product(pattern, values, grad, extent, False, list(x.shape))
        return sampled(pattern, x, grad, extent), grad_x
    return prepared_gradients(pattern, x.dtype, extent, transpose)(values.to(x.dtype), x, grad)


def prepared_gradients(
    pattern: Pattern, dtype: torch.dtype, extent: Extent, transpose: bool
) -> Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Like `prepared_product`."""
    sweep = _sweep(pattern, dtype, extent, not transpose, True)

    def differentiate(values: Tensor, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        grad_values, grad_x = torch.empty_like(values), torch.empty_like(x)
        sweep(*map(Tensor.data_ptr, (grad, values, grad_x, x, grad_values)))
        return grad_values, grad_x

    return differentiate


def extremes(
    pattern: Pattern, values: Tensor, x: Tensor, extent: Extent, largest: bool, shape: list[int]
) -> tuple[Tensor, Tensor]:
    values, rows = values.to(x.dtype), with_columns(pattern)
    best, winners = x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)
    operands = x.data_ptr(), values.data_ptr(), best.data_ptr(), 0, 0, largest, winners.data_ptr()
    bound("extremes", x.dtype, pattern, rows, None, extent)(*operands)
    return best, winners


def keeps_caches(pattern: Pattern) -> bool:
    """A bitmap is chosen to save memory, so it keeps no other form until it is trained."""
    return not pattern.is_bitmap or "is_trained" in pattern._caches


def with_columns(pattern: Pattern, is_training: bool = False) -> Rows:
    if not pattern.is_bitmap:
        return pattern.rows()
    if is_training and not keeps_caches(pattern):
        pattern.cached("is_trained", lambda: True)
        pattern.prepared.clear()  # With caches, other ways may be quicker.
    is_kept = keeps_caches(pattern) or "with_columns" in pattern._caches
    return keep_columns(pattern) if is_kept else columns_of_bitmap(pattern)


def keep_columns(pattern: Pattern) -> Rows:
    return pattern.cached("with_columns", lambda: columns_of_bitmap(pattern))


def columns_of_bitmap(pattern: Pattern) -> Rows:
    size = column_bytes(pattern.shape[1])
    columns = new_columns(pattern.nnz, size)
    _native.call("decode", None, *_native.pool(), *pattern.words(), 0, columns.data_ptr(), size)
    return Rows(pattern.row_pointers(), columns, size)


def _sweep(
    pattern: Pattern, dtype: torch.dtype, extent: Extent, transpose: bool, has_dots: bool
) -> Callable[..., None]:
    """A pass over ``op(A)``, which takes the addresses of x, values, result, partner and dots."""
    if not transpose:
        name = "matmul"
    elif extent == _VECTOR:
        name = "vecmat"
    elif 1 in extent and _suits_scatter(pattern, dtype, extent[0] * extent[1]):
        name = "scatter"
    else:
        if has_dots:
            with_columns(pattern, is_training=True)
        is_kept = keeps_caches(pattern) or "transposed" in pattern._caches
        back, order = pattern.transposed() if is_kept else new_transpose(pattern)
        return bound("matmul", dtype, back, with_columns(back, has_dots), order, extent)
    return bound(name, dtype, pattern, with_columns(pattern, has_dots), None, extent)


def _suits_scatter(pattern: Pattern, dtype: torch.dtype, width: int) -> bool:
    answer = ctypes.c_bool()
    question = *_native.pool(), *pattern.shape, pattern.nnz, width
    _native.call("scatter_suits", dtype, *question, ctypes.addressof(answer))
    return answer.value


def bound(
    name: str,
    dtype: torch.dtype,
    pattern: Pattern,
    rows: Rows,
    order: Tensor | None,
    extent: Extent,
) -> Callable[..., None]:
    """`_native.call`, with all that stays the same from call to call looked up once."""
    assert _native.library is not None
    kernel, head = _native.library[name, dtype], (*_native.pool(), *pattern.shape)
    pointers, columns, column_bytes = rows

    def sweep(*operands: int) -> None:
        matrix = pointers.data_ptr(), columns.data_ptr(), column_bytes
        words = *head, *matrix, 0 if order is None else order.data_ptr(), *extent, *operands
        if not kernel(_native.PACKERS[len(words)](*words)):
            raise _native.out_of_memory(name)

    return sweep


def covers_bitmap(pattern: Pattern, x: Tensor) -> bool:
    rows = pattern.encoding
    return rows is not None and rows.column_bytes == BITMAP and native.covers(pattern, x)


def prepared_on_bitmap(
    name: str,
    pattern: Pattern,
    dtypes: tuple[torch.dtype, torch.dtype],
    extent: Extent,
    transpose: bool,
    shape: list[int],
) -> Callable[[Tensor, Tensor], Tensor]:
    """`prepared_product` by "tiles", or by "few_tokens" if the batch or the width is 1."""
    kernel = bound(name, dtypes[0], pattern, pattern.rows(), None, extent)
    return _multiplier(kernel, shape, transpose, dtypes[0] is not dtypes[1])


def to_dense_rows(pattern: Pattern, values: Tensor, rows: slice, panel: Tensor) -> None:
    _convert("to_dense_rows", pattern, values, rows, panel)


def from_dense_rows(pattern: Pattern, values: Tensor, rows: slice, panel: Tensor) -> None:
    _convert("from_dense_rows", pattern, values, rows, panel)


def _convert(name: str, pattern: Pattern, values: Tensor, rows: slice, panel: Tensor) -> None:
    operands = rows.start, rows.stop, values.data_ptr(), panel.data_ptr()
    _native.call(name, values.dtype, *_native.pool(), *pattern.words(), *operands)
