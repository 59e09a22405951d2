"""The backend for full matrices: spread a panel of rows out in scratch, and call the dense kernel.

An absent entry becomes a zero there, so whatever it multiplies must be finite, unless this backend
`mends` its result. The caller checks. An accelerator multiplies in the dtype of the operands.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch._C import _DisableAutocast

from sparsemod._kernels import triton
from sparsemod._kernels.extent import Extent
from sparsemod._kernels.long_rows import LONG
from sparsemod._kernels.native import sweeps
from sparsemod._kernels.portable import shaped
from sparsemod._kernels.windows import (
    VALUES,
    Operands,
    Windows,
    X,
    Y,
    as_matrix,
    batch_in,
    format_of,
    new_results,
)
from sparsemod._pattern import Pattern
from sparsemod._pattern.encodings import BITMAP, Rows, decode
from sparsemod._precision import accumulable, widened

PANEL_ELEMENTS = 1 << 20
# On an accelerator a panel costs launches, and need not fit a cache. Without a kernel of ours, it
# also needs many times its own size for indices.
_ACCELERATOR_PANELS, _TRITON_PANELS = 4, 64
_MOST_CACHED = 1 << 16  # Adding up a result of so many elements costs next to nothing.


def mends(pattern: Pattern, x: Tensor) -> bool:
    """Whether Triton spreads this matrix out, and rights a product that has met inf or NaN."""
    return pattern.is_bitmap and triton.covers(pattern, x)


def product(
    pattern: Pattern, values: Tensor, x: Tensor, extent: Extent, transpose: bool, shape: list[int]
) -> Tensor:
    if transpose and x.dtype is torch.float16 and _panel_height(pattern, x) < pattern.shape[0]:
        x = widened(x)  # One panel's share of a sum may overflow where the whole does not.
    x = _by_token(x, extent)
    result = _new_tokens(x, pattern.shape[transpose], extent)
    with _DisableAutocast():
        panels = _spread_panels(pattern, values, x)
        if transpose:
            _sum_products(((x[:, rows], panel) for rows, panel in panels), x.shape[1], result)
        else:
            for rows, panel in panels:
                _sum_products([(x, panel.t())], x.shape[1], result[:, rows])
    if mends(pattern, x):
        triton.bitmaps.mend(pattern, values, x, result, transpose)
    return _restored(result, extent, shape)


def sampled(pattern: Pattern, a: Tensor, b: Tensor, extent: Extent) -> Tensor:
    dots, a, b = a.new_empty(pattern.nnz), _by_token(a, extent), _by_token(b, extent)
    with _DisableAutocast():
        for rows, panel in _panels(pattern, a):
            _collect(pattern, dots, rows, torch.mm(a[:, rows].t(), b, out=panel))
    return dots


def gradients(
    pattern: Pattern, values: Tensor, x: Tensor, grad: Tensor, extent: Extent, transpose: bool
) -> tuple[Tensor, Tensor]:
    grad_x = product(pattern, values, grad, extent, not transpose, list(x.shape))
    return sampled(pattern, *((x, grad) if transpose else (grad, x)), extent), grad_x


def convolve(weight: Pattern, windows: Windows, given: Operands, roles: Sequence[int]) -> Operands:
    """A weight is small beside what it is applied to, so it is spread out as a whole."""
    matrix, batch, rows = as_matrix(weight, 1), batch_in(given), slice(0, weight.shape[0])
    options = *windows[1:4], False, [0] * len(windows.size), windows.groups
    kernel = _as_factor(batch.new_empty(0)).new_empty(weight.shape)
    if VALUES in given:
        _spread(matrix, given[VALUES], rows, kernel.view(matrix.shape))
    kernel = kernel.to(batch.dtype)
    with _DisableAutocast():
        if Y in roles:
            y = torch.convolution(batch, kernel, None, *options)
            return {Y: y.contiguous(memory_format=format_of(batch))}
        x = given[X] if X in given else new_results(weight.shape, 0, windows, given, [X])[X]
        grad_x, grad_kernel, _ = torch.ops.aten.convolution_backward.default(
            given[Y], x, kernel, None, *options, [X in roles, VALUES in roles, False]
        )
    results = {X: grad_x.contiguous(memory_format=format_of(batch))} if X in roles else {}
    if VALUES in roles:
        results[VALUES] = batch.new_empty(weight.nnz)
        panel = _as_factor(grad_kernel).contiguous().view(matrix.shape)
        _collect(matrix, results[VALUES], rows, panel)
    return results


def _sum_products(factors: Iterable[tuple[Tensor, Tensor]], length: int, result: Tensor) -> None:
    """Put the sum of all ``a @ b``, which have `length` terms together, into `result`.

    For some shapes, the dense kernel of a CPU adds one term after the other. So a long sum is
    taken in runs, and those are added in double precision. Panels in bfloat16 are
    added in float32.
    """
    if result.is_mps and (result.storage_offset() or not result.is_contiguous()):
        # On macOS 14, a product into such a view is never written.
        _sum_products(factors, length, own := result.new_empty(result.shape))
        result.copy_(own)
        return
    run, earlier, terms = length, None, 0
    is_half = result.itemsize < 4
    if length > LONG and result.is_cpu:
        run = LONG // 8 if result.numel() <= _MOST_CACHED else LONG
    for a, b in factors:
        for start in range(0, len(b), run):
            if terms >= (1 if is_half else run):
                wider = widened if is_half else accumulable
                earlier = wider(result).clone() if earlier is None else earlier.add_(result)
                terms = 0
            part = slice(start, start + run)
            result.addmm_(a[:, part], b[part], beta=1 if terms else 0)
            terms += min(run, len(b) - start)
    if earlier is not None:
        result.copy_(earlier.add_(result))


def _as_factor(x: Tensor) -> Tensor:
    """Few CPUs have a quick dense kernel for half precision."""
    return widened(x) if x.is_cpu else x


def _by_token(x: Tensor, extent: Extent) -> Tensor:
    """``(batch, size, width)`` as ``(batch * width, size)``: a view, if either is 1."""
    return _as_factor(x).view(extent[0], -1, extent[1]).transpose(1, 2).flatten(0, 1)


def _new_tokens(x: Tensor, size: int, extent: Extent) -> Tensor:
    return x.new_empty(size, len(x)).t() if extent[0] == 1 else x.new_empty(len(x), size)


def _restored(result: Tensor, extent: Extent, shape: list[int]) -> Tensor:
    return shaped(result.unflatten(0, extent).transpose(1, 2).contiguous(), shape)


def _panel_height(pattern: Pattern, x: Tensor) -> int:
    rows, columns = pattern.shape
    elements = PANEL_ELEMENTS
    if not x.is_cpu:
        elements *= _TRITON_PANELS if mends(pattern, x) else _ACCELERATOR_PANELS
    count = -(-rows // max(1, elements // columns))
    step = -(-rows // count)
    is_aligned = not x.is_cpu and 64 < step < rows  # For tensor cores.
    return step + -step % 64 if is_aligned else step


def _panels(pattern: Pattern, x: Tensor) -> Iterator[tuple[slice, Tensor]]:
    (rows, columns), step = pattern.shape, _panel_height(pattern, x)
    scratch = x.new_empty(step, columns)
    for start in range(0, rows, step):
        end = min(start + step, rows)
        yield slice(start, end), scratch[: end - start]


def _spread_panels(pattern: Pattern, values: Tensor, x: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for rows, panel in _panels(pattern, x):
        _spread(pattern, values, rows, panel)
        yield rows, panel


class _Exchanger(Protocol):
    """Kernels that move values between a bitmap and a panel."""

    def to_dense_rows(
        self, pattern: Pattern, values: Tensor, rows: slice, panel: Tensor
    ) -> None: ...

    def from_dense_rows(
        self, pattern: Pattern, values: Tensor, rows: slice, panel: Tensor
    ) -> None: ...


def _exchanger(pattern: Pattern, panel: Tensor) -> _Exchanger | None:
    if sweeps.covers_bitmap(pattern, panel):
        return sweeps
    return triton.bitmaps if mends(pattern, panel) else None


def _spread(pattern: Pattern, values: Tensor, rows: slice, panel: Tensor) -> None:
    if kernels := _exchanger(pattern, panel):
        return kernels.to_dense_rows(pattern, values, rows, panel)
    values = values[_entries(pattern, rows)].to(panel.dtype)
    if pattern.is_bitmap and not panel.is_cpu:  # Far fewer steps than finding the places.
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=panel.device)
        is_stored = (pattern.rows().data[rows, :, None] & bits).flatten(1)[:, : panel.shape[1]] != 0
        panel.zero_().masked_scatter_(is_stored, values)
    else:
        panel.zero_().view(-1).index_put_((_places(pattern, rows),), values)


def _collect(pattern: Pattern, values: Tensor, rows: slice, panel: Tensor) -> None:
    if kernels := _exchanger(pattern, panel):
        return kernels.from_dense_rows(pattern, values, rows, panel)
    values[_entries(pattern, rows)] = panel.view(-1).index_select(0, _places(pattern, rows))


def _entries(pattern: Pattern, rows: slice) -> slice:
    pointers, ends = pattern.row_pointers(), (rows.start, rows.stop)
    return pattern.cached(("entries", *ends), lambda: slice(*(int(pointers[at]) for at in ends)))


def _places(pattern: Pattern, rows: slice) -> Tensor:
    """Where each entry of `rows` is in their flattened panel."""

    def find() -> Tensor:
        pointers, entries = (
            pattern.row_pointers()[rows.start : rows.stop + 1],
            _entries(pattern, rows),
        )
        count = entries.stop - entries.start
        if pattern.is_bitmap:
            part = Rows(pointers - entries.start, pattern.rows().data[rows], BITMAP)
            columns = decode(part, (len(part.data), pattern.shape[1]), count, (1,))[0]
        else:
            columns = pattern.columns()[entries]
        lines = torch.repeat_interleave(pointers.diff(), output_size=count)
        return torch.add(columns, lines, alpha=pattern.shape[1])

    # An accelerator has less memory to spare, and finds them quickly.
    is_kept = pattern.device.type == "cpu"
    return pattern.cached(("panel", rows.start, rows.stop), find) if is_kept else find()
