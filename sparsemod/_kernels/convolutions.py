"""Check the operands of a convolution and pick a way to compute it. No autograd here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparsemod._kernels import native
from sparsemod._kernels.backends import check_convolution, is_finite, plain
from sparsemod._kernels.native import shifts
from sparsemod._kernels.native.shifts import grid_for
from sparsemod._kernels.portable import dense, patches
from sparsemod._kernels.windows import (
    VALUES,
    Operands,
    Windows,
    X,
    Y,
    as_matrix,
    batch_in,
    new_results,
    others,
)
from sparsemod._pattern import Pattern
from sparsemod._pattern.caches import is_warm_up

_SPARSEST_ON_ACCELERATOR = 0.01  # A guess, and the scratch is then at most 100 times the values.


def convolution(
    weight: Pattern, first: Tensor, second: Tensor, wanted: int, *windows: Any
) -> Tensor:
    """The operand in the role `wanted`, from the other two. `windows` describes the roles."""
    given = dict(zip(others(wanted), (first, second), strict=True))
    return _convolve(weight, windows, given, [wanted])[wanted]


def gradients(
    weight: Pattern, values: Tensor, x: Tensor, grad: Tensor, *windows: Any
) -> tuple[Tensor, Tensor]:
    """The gradients of a convolution for `values` and for `x`, which share much of their work."""
    given = {VALUES: values.conj(), X: x.conj(), Y: grad}
    results = _convolve(weight, windows, given, [VALUES, X])
    return results[VALUES], results[X]


def _convolve(weight: Pattern, fields: Any, given: Operands, roles: Sequence[int]) -> Operands:
    windows = Windows._make([*map(tuple, fields[:4]), fields[4]])  # Hashable, for the caches.
    given = {role: plain(operand, keeps_strides=role != VALUES) for role, operand in given.items()}
    check_convolution(weight, windows, given)
    if not (weight.nnz and len(batch_in(given)) and math.prod(windows.size)):
        results = new_results(weight.shape, weight.nnz, windows, given, roles)
        return {role: result.zero_() for role, result in results.items()}
    return _backend(weight, windows, given, roles).convolve(weight, windows, given, roles)


def _backend(weight: Pattern, windows: Windows, given: Operands, roles: Sequence[int]) -> Any:
    """The quickest way, unless it would lose digits, or multiply inf or NaN by zeros of its own."""
    batch = batch_in(given)
    is_spread = _spares_memory(weight, windows, batch, roles)
    backend = dense if is_spread else _quickest(weight, windows, batch)
    if backend is shifts and shifts.has_long_rows(weight, windows, roles):
        return patches
    if backend is dense:
        if is_warm_up(weight.device):
            _rehearse(weight, windows, given, roles)
        times_zeros = [X] if Y in roles else [Y] if X in roles else []
    else:
        times_zeros = [VALUES, X] if backend is shifts and Y not in roles else []
    is_safe = all(is_finite(given[role]) for role in times_zeros if role in given)
    return backend if is_safe else patches


def _rehearse(weight: Pattern, windows: Windows, given: Operands, roles: Sequence[int]) -> None:
    """A capture cannot ask what is finite, so it takes patches. Nor can it build their caches,
    load their kernels or start cuBLAS, so they run once before it.
    """
    batch = batch_in(given)
    kind = "rehearsed", windows, len(batch), batch.dtype, *roles
    weight.cached(kind, lambda: bool(patches.convolve(weight, windows, given, roles)))


def _spares_memory(weight: Pattern, windows: Windows, batch: Tensor, roles: Sequence[int]) -> bool:
    """Whether the other ways would keep a second, larger form of a full weight's pattern."""
    if VALUES in roles or (windows.groups == 1 and Y in roles) or not batch.is_floating_point():
        return False
    return 4 * weight.nnz >= math.prod(weight.shape) and as_matrix(weight, 1).is_bitmap


def _quickest(weight: Pattern, windows: Windows, batch: Tensor) -> Any:
    """By costs in nanoseconds, as in `choice.way_for`."""
    if not batch.is_floating_point():
        return patches
    (outputs, inputs), whole = weight.shape[:2], math.prod(weight.shape)
    if not batch.is_cpu:
        return dense if weight.nnz >= _SPARSEST_ON_ACCELERATOR * whole else patches
    is_native = native.covers(as_matrix(weight, windows.groups), batch)
    count, per_entry = (
        len(batch) * math.prod(windows.counts(weight.shape)),
        0.026 if is_native else 0.06,
    )
    unfolded = windows.groups * whole // outputs
    costs = {
        dense: whole * (0.6 + 0.009 * count),
        patches: count * (per_entry * weight.nnz + 0.7 * (unfolded + outputs)),
    }
    if is_native:
        grid = grid_for(weight.shape, windows)
        count, lines = (
            len(batch) * math.prod(grid.size),
            outputs + inputs * windows.groups * len(grid.of_x),
        )
        costs[shifts] = count * (per_entry * weight.nnz + 0.35 * lines)
    return min(costs, key=costs.__getitem__)
