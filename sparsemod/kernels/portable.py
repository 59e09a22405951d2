"""Products from PyTorch's own operators, for any device.

Dense operands are ``(batch, rows, width)``, contiguous and not empty. The routines in `csr` and
`gather` take matrices, so a batch is folded into their width, a panel of several items at a time.
"""

from __future__ import annotations

from types import ModuleType

import torch.nn.functional as F
from torch import Tensor

from sparsemod.kernels import csr, gather
from sparsemod.pattern import Pattern

_LINE = 16  # float32 elements in a cache line.
_PANEL_WIDTH = 32  # Narrow enough for the CPU to transpose and gather a panel within its cache.
_PANEL_WORK = 1 << 22  # The multiplications that make the Python around a panel negligible.


def product(pattern: Pattern, values: Tensor, x: Tensor, transpose: bool) -> Tensor:
    if transpose and _is_cpu_vector(x):
        return gather.vector_gradients(pattern, values, x.view(-1), None)[1]
    if transpose:
        pattern, values = _transposed(pattern, values)
    panels = _Panels(pattern, x)
    for items in panels.slices:
        panels.collect(panels.routines.product(pattern, values, panels.fold(x[items])), items)
    return panels.result


def sampled(pattern: Pattern, a: Tensor, b: Tensor) -> Tensor:
    panels = _Panels(pattern, a)
    for items in panels.slices:
        panels.add(panels.routines.sampled(pattern, panels.fold(a[items]), panels.fold(b[items])))
    return panels.total


def gradients(
    pattern: Pattern, values: Tensor, x: Tensor, grad: Tensor, transpose: bool
) -> tuple[Tensor, Tensor]:
    """Both gradients of `product`, with each panel of `grad` folded once."""
    if not transpose and _is_cpu_vector(x):
        return gather.vector_gradients(pattern, values, grad.view(-1), x.view(-1))
    back, values = (pattern, values) if transpose else _transposed(pattern, values)
    panels = _Panels(pattern, x)
    for items in panels.slices:
        panel, partner = panels.fold(grad[items]), panels.fold(x[items])
        panels.collect(panels.routines.product(back, values, panel), items)
        a, b = (partner, panel) if transpose else (panel, partner)
        panels.add(panels.routines.sampled(pattern, a, b))
    return panels.total, panels.result


def extremes(pattern: Pattern, values: Tensor, x: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    batch, _, width = x.shape
    routines = csr if x.is_cpu and csr.covers(pattern, x, batch * width) else gather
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
            columns = _PANEL_WIDTH * max(1, _PANEL_WORK // (_PANEL_WIDTH * pattern.nnz))
            step = min(step, max(1, columns // self.width))
        self.slices = [slice(start, start + step) for start in range(0, self.batch, step)]
        covered = csr.covers(pattern, x, step * self.width + _LINE)
        self.routines: ModuleType = csr if covered else gather
        # Whole cache lines and vectors repay a copy, if each row is then used many times.
        self.pads = x.is_cpu and covered and pattern.nnz >= 8 * sum(pattern.shape)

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
        target = self.result[items].transpose(0, 1)
        target.copy_(panel[:, : target.shape[1] * self.width].view(target.shape))

    def add(self, dots: Tensor) -> None:
        self.total = self.total.add_(dots) if hasattr(self, "total") else dots


def _fold(items: Tensor) -> Tensor:
    """``(batch, rows, width)`` as a contiguous ``(rows, batch * width)``."""
    return items.transpose(0, 1).contiguous().flatten(1)


def _transposed(pattern: Pattern, values: Tensor) -> tuple[Pattern, Tensor]:
    transposed, order = pattern.transposed()
    return transposed, values.index_select(0, order)


def _is_cpu_vector(x: Tensor) -> bool:
    """For one column, reordering the values would cost more than the product."""
    return x.is_cpu and x.numel() == x.shape[1]
