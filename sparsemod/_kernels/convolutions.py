"""Check the operands of a convolution and pick a way to compute it. No autograd here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparsemod._kernels import costs, native
from sparsemod._kernels.backends import check_convolution, is_finite, plain, runtime
from sparsemod._kernels.native import unfolding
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
_IN_CACHE, _IN_MEMORY = 3.7, 26  # Unfolding a number to a tile, and as a whole, in a sweep's terms.
_PORTABLE_SWEEP = 2.3  # Beside a native one.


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
    kinds = [(role, each.shape, each.dtype, each.is_cpu) for role, each in given.items()]
    kind = windows, *roles, *kinds, *runtime()
    if convolve := weight.prepared.get(kind):
        return convolve(given)  # type: ignore[no-any-return]
    check_convolution(weight, windows, given)
    if not (weight.nnz and len(batch_in(given)) and math.prod(windows.size)):
        results = new_results(weight.shape, weight.nnz, windows, given, roles)
        return {role: result.zero_() for role, result in results.items()}
    if (backend := _backend(weight, windows, given, roles)) is not unfolding:
        return backend.convolve(weight, windows, given, roles)  # type: ignore[no-any-return]
    convolve = unfolding.prepared(weight, windows, batch_in(given), roles)
    return weight.keep_prepared(kind, convolve)(given)


def _backend(weight: Pattern, windows: Windows, given: Operands, roles: Sequence[int]) -> Any:
    """The quickest way, unless it would lose digits, or multiply inf or NaN by zeros of its own."""
    batch = batch_in(given)
    is_spread = _spares_memory(weight, windows, batch, roles)
    backend = dense if is_spread else _quickest(weight, windows, batch, roles)
    if backend is unfolding and unfolding.covers(weight, windows, batch, roles):
        return unfolding
    if backend is not dense:
        return patches
    if is_warm_up(weight.device):
        _rehearse(weight, windows, given, roles)
    times_zeros = [X] if Y in roles else [Y] if X in roles else []
    return dense if all(is_finite(given[role]) for role in times_zeros) else patches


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


def _quickest(weight: Pattern, windows: Windows, batch: Tensor, roles: Sequence[int]) -> Any:
    if not batch.is_floating_point():
        return patches
    outputs, whole = weight.shape[0], math.prod(weight.shape)
    if not batch.is_cpu:
        return dense if weight.nnz >= _SPARSEST_ON_ACCELERATOR * whole else patches
    matrix, table = as_matrix(weight, windows.groups), costs.current()
    density, tokens = weight.nnz / whole, len(batch) * math.prod(windows.counts(weight.shape))
    # For each position of the weight: a term for each number that x unfolds to, and that y has.
    terms = tokens * table.sweep.entry_and_token
    unfolded, results = terms * windows.groups / outputs, terms * outputs / whole
    sweep = table.sweep_for_gradients if len(roles) > 1 else table.sweep
    per_entry = sweep.of(density, tokens)
    times = {dense: len(roles) * table.dense.of(density, tokens)}
    if not native.covers(matrix, batch):
        per_entry *= _PORTABLE_SWEEP
    elif Y in roles:  # Without a bitmap, tiles are wider, and so fewer.
        share = windows.groups / (1 if matrix.is_bitmap else 4)
        times[unfolding] = share * table.tiles.of(density / share, tokens) + _IN_CACHE * unfolded
    else:  # Panels are half as wide there, and folding both reads and writes.
        times[unfolding] = per_entry + 2 * len(roles) * _IN_CACHE * unfolded
    times[patches] = per_entry + len(roles) * _IN_MEMORY * (unfolded + results)
    return min(times, key=times.__getitem__)
