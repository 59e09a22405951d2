"""Products of any batch, a panel at a time.

Dense operands are contiguous and not empty, and are read as ``(batch, rows, width)``. The routines
in `csr` and `gather` take matrices, so a batch is folded into their width, a panel of several items
at a time.
"""

from __future__ import annotations

from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod._kernels.extent import Extent
from sparsemod._kernels.portable import csr, cusparse, gather
from sparsemod._pattern import Pattern

PREFERRED: dict[str, ModuleType] = {"cpu": csr, "cuda": cusparse}

_LINE = 16  # float32 elements in a cache line.
# Narrow enough for the CPU to gather a panel within its cache. Vectors must be folded in any case.
_PANEL_WIDTH, _PANEL_VECTORS = 32, 64
_PANEL_WORK = 1 << 22  # The multiplications that make the Python around a panel negligible.


def routines_for(pattern: Pattern, x: Tensor, width: int) -> ModuleType:
    """The module that multiplies matrices of `width` columns and of the kind of `x`."""
    preferred = PREFERRED.get(x.device.type)
    return preferred if preferred and preferred.covers(pattern, x, width) else gather


def product(pattern: Pattern, values: Tensor, x: Tensor, extent: Extent, transpose: bool) -> Tensor:
    if transpose and _is_cpu_vector(x, extent):
        return gather.vector_gradients(pattern, values, x.view(-1), None)[1]
    if transpose:
        pattern, values = _transposed(pattern, values)
    if routines := _for_one_panel(pattern, x, extent):
        return routines.product(pattern, values, x)
    x = _batched(x, extent)
    panels = _Panels(pattern, x)
    for items in panels.slices:
        panels.collect(panels.routines.product(pattern, values, panels.fold(x[items])), items)
    return panels.result


def sampled(pattern: Pattern, a: Tensor, b: Tensor, extent: Extent) -> Tensor:
    if routines := _for_one_panel(pattern, a, extent):
        return routines.sampled(pattern, a, b)
    a, b = _batched(a, extent), _batched(b, extent)
    panels = _Panels(pattern, a)
    for items in panels.slices:
        panels.add(panels.routines.sampled(pattern, panels.fold(a[items]), panels.fold(b[items])))
    return panels.total


def gradients(
    pattern: Pattern, values: Tensor, x: Tensor, grad: Tensor, extent: Extent, transpose: bool
) -> tuple[Tensor, Tensor]:
    """Both gradients of `product`, with each panel of `grad` folded once."""
    if not transpose and _is_cpu_vector(x, extent):
        return gather.vector_gradients(pattern, values, grad.view(-1), x.view(-1))
    back, values = (pattern, values) if transpose else _transposed(pattern, values)
    if routines := _for_one_panel(pattern, x, extent):
        a, b = (x, grad) if transpose else (grad, x)
        return routines.sampled(pattern, a, b), routines.product(back, values, grad)
    x, grad = _batched(x, extent), _batched(grad, extent)
    panels = _Panels(pattern, x)
    for items in panels.slices:
        panel, partner = panels.fold(grad[items]), panels.fold(x[items])
        panels.collect(panels.routines.product(back, values, panel), items)
        a, b = (partner, panel) if transpose else (panel, partner)
        panels.add(panels.routines.sampled(pattern, a, b))
    return panels.total, panels.result


def extremes(
    pattern: Pattern, values: Tensor, x: Tensor, extent: Extent, largest: bool
) -> tuple[Tensor, Tensor]:
    (batch, width), x = extent, _batched(x, extent)
    routines = csr if routines_for(pattern, x, batch * width) is csr else gather
    best, winners = (
        panel.view(-1, batch, width).transpose(0, 1).contiguous()
        for panel in routines.extremes(pattern, values, _fold(x), largest)
    )
    return best, winners


class _Panels:
    """Cuts a batch into panels, and puts their results together."""

    result: Tensor
    total: Tensor

    def __init__(self, pattern: Pattern, x: Tensor) -> None:
        self.batch, _, self.width = x.shape
        step = self.batch
        if x.is_cpu:
            columns = _PANEL_VECTORS if self.width == 1 else _PANEL_WIDTH
            columns *= max(1, _PANEL_WORK // (columns * pattern.nnz))
            step = min(step, max(1, columns // self.width))
        self.slices = [slice(start, start + step) for start in range(0, self.batch, step)]
        self.routines = routines_for(pattern, x, step * self.width + _LINE)
        self.pads = self.routines is csr and _repays_padding(pattern, x)

    def fold(self, items: Tensor) -> Tensor:
        panel = _fold(items)
        padding = -panel.shape[1] % _LINE
        return F.pad(panel, (0, padding)) if self.pads and padding and panel.shape[1] > 2 else panel

    def collect(self, panel: Tensor, items: slice) -> None:
        """Unfold the `panel` that belongs to `items` into `result`."""
        if self.batch == 1 and panel.shape[1] == self.width:
            self.result = panel
            return
        if not items.start:
            self.result = panel.new_empty(self.batch, len(panel), self.width)
        target = self.result[items]
        if self.width == 1:
            target[..., 0].copy_(_transposed_copy(panel)[: len(target)])
        else:
            target = target.transpose(0, 1)
            target.copy_(panel[:, : target.shape[1] * self.width].view(target.shape))

    def add(self, dots: Tensor) -> None:
        self.total = self.total.add_(dots) if hasattr(self, "total") else dots


def _fold(items: Tensor) -> Tensor:
    """``(batch, rows, width)`` as a contiguous ``(rows, batch * width)``."""
    if items.shape[2] == 1:
        return _transposed_copy(items[..., 0])
    return items.transpose(0, 1).contiguous().flatten(1)


def _transposed_copy(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    if not matrix.is_cpu or matrix.dtype is not torch.float32 or 1 in (rows, columns):
        return matrix.t().contiguous()
    # Shuffling the channels of one pixel is PyTorch's only vectorised transpose: 3 times as fast.
    pixel = matrix.reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(pixel, rows).view(columns, rows)


def _repays_padding(pattern: Pattern, x: Tensor) -> bool:
    """Whole cache lines and vectors repay a copy of narrow rows that are used many times."""
    return x.is_cpu and x.shape[-1] < 4 * _LINE and pattern.nnz >= 8 * sum(pattern.shape)


def _for_one_panel(pattern: Pattern, x: Tensor, extent: Extent) -> ModuleType | None:
    """The routines that take `x` as it is, if any. Small products then skip most of the Python."""
    width = extent[1]
    if width == 1 or x.dim() != 2 or (width % _LINE and _repays_padding(pattern, x)):
        return None
    return routines_for(pattern, x, width)


def _batched(x: Tensor, extent: Extent) -> Tensor:
    return x.view(extent[0], -1, extent[1])


def _transposed(pattern: Pattern, values: Tensor) -> tuple[Pattern, Tensor]:
    transposed, order = pattern.transposed()
    return transposed, values.index_select(0, order)


def _is_cpu_vector(x: Tensor, extent: Extent) -> bool:
    """For one column, reordering the values would cost more than the product."""
    return x.is_cpu and extent == (1, 1)
