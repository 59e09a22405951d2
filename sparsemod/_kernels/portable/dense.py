"""The backend for full matrices: spread a panel of rows out in scratch, and call the dense kernel.

An absent entry becomes a zero there, so whatever it multiplies must be finite. The caller checks.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch._C import _DisableAutocast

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
from sparsemod._precision import HALF_DTYPES, accumulable, widened

PANEL_ELEMENTS = 1 << 20
_ACCELERATOR_PANELS = 16
_MOST_CACHED = 1 << 16  # Adding up a result of so many elements costs next to nothing.


def product(
    pattern: Pattern, values: Tensor, x: Tensor, extent: Extent, transpose: bool, shape: list[int]
) -> Tensor:
    x = _by_token(x, extent)
    result = _new_tokens(x, pattern.shape[transpose], extent)
    with _DisableAutocast():
        panels = _spread_panels(pattern, values, x)
        if transpose:
            _sum_products(((x[:, rows], panel) for rows, panel in panels), x.shape[1], result)
        else:
            for rows, panel in panels:
                _sum_products([(x, panel.t())], x.shape[1], result[:, rows])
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
    wide = torch.float32 if batch.dtype in HALF_DTYPES else batch.dtype
    kernel = batch.new_empty(weight.shape, dtype=wide)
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
        panel = widened(grad_kernel).contiguous().view(matrix.shape)
        _collect(matrix, results[VALUES], rows, panel)
    return results


def _sum_products(factors: Iterable[tuple[Tensor, Tensor]], length: int, result: Tensor) -> None:
    """Put the sum of all ``a @ b``, which have `length` terms together, into `result`.

    For some shapes, the dense kernel of a CPU adds one term after the other. So a long sum is
    taken in runs, and those are added in double precision.
    """
    run, earlier, terms = length, None, 0
    if length > LONG and result.is_cpu:
        run = LONG // 8 if result.numel() <= _MOST_CACHED else LONG
    for a, b in factors:
        for start in range(0, len(b), run):
            if terms >= run:
                earlier = accumulable(result).clone() if earlier is None else earlier.add_(result)
                terms = 0
            part = slice(start, start + run)
            result.addmm_(a[:, part], b[part], beta=1 if terms else 0)
            terms += min(run, len(b) - start)
    if earlier is not None:
        result.copy_(earlier.add_(result))


def _by_token(x: Tensor, extent: Extent) -> Tensor:
    """``(batch, size, width)`` as ``(batch * width, size)``: a view, if either is 1."""
    return widened(x).view(extent[0], -1, extent[1]).transpose(1, 2).flatten(0, 1)


def _new_tokens(x: Tensor, size: int, extent: Extent) -> Tensor:
    return x.new_empty(size, len(x)).t() if extent[0] == 1 else x.new_empty(len(x), size)


def _restored(result: Tensor, extent: Extent, shape: list[int]) -> Tensor:
    return shaped(result.unflatten(0, extent).transpose(1, 2).contiguous(), shape)


def _panels(pattern: Pattern, x: Tensor) -> Iterator[tuple[slice, Tensor]]:
    rows, columns = pattern.shape
    elements = PANEL_ELEMENTS * (1 if x.is_cpu else _ACCELERATOR_PANELS)
    count = -(-rows // max(1, elements // columns))
    step = -(-rows // count)
    scratch = x.new_empty(step, columns)
    for start in range(0, rows, step):
        end = min(start + step, rows)
        yield slice(start, end), scratch[: end - start]


def _spread_panels(pattern: Pattern, values: Tensor, x: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for rows, panel in _panels(pattern, x):
        _spread(pattern, values, rows, panel)
        yield rows, panel


def _spread(pattern: Pattern, values: Tensor, rows: slice, panel: Tensor) -> None:
    if sweeps.covers_bitmap(pattern, panel):
        return sweeps.to_dense_rows(pattern, values, rows, panel)
    entries, places = _places(pattern, rows)
    panel.zero_().view(-1).index_put_((places,), values[entries].to(panel.dtype))


def _collect(pattern: Pattern, values: Tensor, rows: slice, panel: Tensor) -> None:
    if sweeps.covers_bitmap(pattern, panel):
        return sweeps.from_dense_rows(pattern, values, rows, panel)
    entries, places = _places(pattern, rows)
    values[entries] = panel.view(-1).index_select(0, places)


def _places(pattern: Pattern, rows: slice) -> tuple[slice, Tensor]:
    """The entries of `rows`, and where each is in their flattened panel."""

    def find() -> tuple[slice, Tensor]:
        pointers = pattern.row_pointers()[rows.start : rows.stop + 1]
        entries = slice(int(pointers[0]), int(pointers[-1]))
        offsets = torch.repeat_interleave(pointers.diff()) * pattern.shape[1]
        return entries, offsets + pattern.columns()[entries]

    return pattern.cached(("panel", rows.start, rows.stop), find)
