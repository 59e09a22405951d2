"""The methods that build and cut graphs."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sparsemod._errors import DeviceMismatchWarning, PatternMismatchError, unsupported, warn_caller
from sparsemod._kernels import heads, sampled
from sparsemod._pattern import Pattern
from sparsemod._pattern.axes import lines_along, with_vectors, without_vectors
from sparsemod._pattern.core import compact
from sparsemod._pattern.derived import coalesce, with_slots
from sparsemod._pattern.indices import check_coordinates
from sparsemod._precision import in_one_dtype, summed, widened
from sparsemod._torch_sparse import sources

if TYPE_CHECKING:
    from typing_extensions import Self

_REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


class GraphMethods:
    """A base class of `Sparse`."""

    if TYPE_CHECKING:
        _pattern: Pattern

        def values(self) -> Tensor: ...
        @classmethod
        def _from_parts(cls, values: Tensor, pattern: Pattern) -> Self: ...

    @classmethod
    def from_indices(
        cls, indices: Tensor, values: Tensor, shape: Sequence[int], reduce: str = "sum"
    ) -> Self:
        """From ``(sparse_dim, E)`` positions in any order, and a value or a vector for each.

        Equal positions are joined by "sum", "prod", "mean", "amax" or "amin", as in
        `scatter_reduce`. The values are copied, and gradients flow back to them.
        """
        if reduce not in _REDUCTIONS:
            raise ValueError(f"`reduce` must be one of {[*_REDUCTIONS]}, but got {reduce!r}.")
        _require_dense("from_indices", "values", values)
        shape = tuple(map(operator.index, shape))
        check_coordinates(indices, shape)
        indices = indices[:]  # PyG's `EdgeIndex` would pass its type on to the pattern.
        dims, count = indices.shape
        if values.shape[:1] != (count,) or shape[dims:] not in ((), values.shape[1:]):
            raise ValueError(
                f"{count} indices into the shape {shape} need values of shape "
                f"{(count, *shape[dims:])}, but got {tuple(values.shape)}."
            )
        shape = (*shape[:dims], *values.shape[1:])
        if not values.is_meta:
            indices = indices.to(values.device)
        if reduce == "sum":
            values, pattern = coalesce(indices, values.contiguous(), shape)
        else:
            pattern, slots = with_slots([indices], shape)
            values = _reduced(values, slots.to(values.device), pattern.nnz, reduce)
        # `SparseParameter.from_indices` gives a parameter.
        return cls(cls._from_parts(values, pattern))  # type: ignore[call-arg]

    def keep(self, mask: Tensor) -> Self:
        """The entries where `mask` holds: one bool for each, or a comparison such as ``W > 0``."""
        pattern = _whole_pattern("keep", self._pattern)
        if isinstance(mask, GraphMethods):
            if not without_vectors(pattern).matches(mask._pattern):
                raise PatternMismatchError(
                    f"`keep` got a sparse mask of {mask._pattern.describe()} on another pattern "
                    f"than that of {pattern.describe()}. Use `W * mask`, or one bool per entry."
                )
            mask = mask.values()
        _require_dense("keep", "mask", mask)
        if mask.dtype != torch.bool:
            raise TypeError(
                f"`keep` takes a mask of bools, such as `W.values() > 0`, but got {mask.dtype}."
            )
        if mask.shape != (pattern.nnz,):
            raise ValueError(
                f"`keep` needs one bool per entry of a sparse tensor of {pattern.describe()}, but "
                f"got the shape {tuple(mask.shape)}. For a mask of the whole matrix, pass "
                "`mask[tuple(W.indices())]`."
            )
        values, entries = self.values(), mask.to(pattern.device).nonzero()[:, 0]
        kept = compact(pattern.coordinates().index_select(1, entries), pattern.shape)
        entries = entries.to(values.device)
        return sources.inherit(self._from_parts(values.index_select(0, entries), kept), self)

    def keep_topk(self, k: int, dim: int = 1) -> Self:
        """The `k` largest stored values along `dim`: by default, of each row.

        Absent entries do not compete. A tie goes to the first, and NaN is largest, as in `topk`.
        """
        pattern, values = _whole_pattern("keep_topk", self._pattern), self.values().detach()
        k, dim, ndim = operator.index(k), operator.index(dim), len(pattern.shape)
        if k < 0:
            raise ValueError(f"`keep_topk` needs a `k` of at least 0, but got {k}.")
        if not -ndim <= dim < ndim:
            raise IndexError(
                f"Dimension {dim} is out of range: it must be in [{-ndim}, {ndim - 1}]."
            )
        if values.dim() > 1 or values.is_complex():
            raise unsupported(
                "keep_topk",
                f"ranks real numbers, but got {values.dtype} values of shape {tuple(values.shape)}",
                "Rank a score for each entry, `top = W.with_values(scores).keep_topk(k)`, and take "
                "`W.keep(top.index_of(W.indices()) >= 0)`.",
            )
        lines, _ = lines_along(pattern, dim % ndim)
        return self.keep(_ranks(values, lines) < min(k, pattern.nnz))

    def sddmm(self, q: Tensor, k: Tensor) -> Self:
        """The dot product of ``q[i]`` and ``k[j]`` at each entry, whatever its value.

        `q` and `k` are ``(M, D)`` and ``(N, D)``; or ``(M, H, D)`` and ``(N, H, D)`` for H heads,
        which gives the shape ``(M, N, H)`` with values of shape ``(nnz, H)``.
        """
        pattern = without_vectors(_whole_pattern("sddmm", self._pattern))
        _require_dense("sddmm", "q", q)
        _require_dense("sddmm", "k", k)
        if pattern.sparse_dim != 2:
            raise unsupported("sddmm", f"needs two sparse dimensions, not {pattern.sparse_dim}")
        rows, columns = pattern.shape
        if q.dim() < 2 or len(q) != rows or k.shape != (columns, *q.shape[1:]):
            raise RuntimeError(
                f"`sddmm` on {pattern.describe()} takes `q` and `k` of shapes ({rows}, D) and "
                f"({columns}, D), or ({rows}, H, D) and ({columns}, H, D), but got "
                f"{tuple(q.shape)} and {tuple(k.shape)}."
            )
        if (device := self.values().device) != q.device:
            warn_caller(
                f"A sparse tensor of {pattern.describe()} is on {device}, but `q` is on "
                f"{q.device}, so its indices are copied there. Move it with `.to('{q.device}')`.",
                DeviceMismatchWarning,
            )
            pattern = pattern.replica(q.device)
        q, k = in_one_dtype("sddmm", q, k)
        if q.dim() == 2:
            result = self._from_parts(sampled(pattern, q, k), pattern)
        else:
            sizes = q.shape[1:-1]
            scores = heads.sampled(pattern, q.flatten(1, -2), k.flatten(1, -2))
            result = self._from_parts(scores.unflatten(1, sizes), with_vectors(pattern, sizes))
        return sources.inherit(result, self, has_value=True, is_copy=True)


def _require_dense(operation: str, name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        came = "a sparse tensor" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise TypeError(f"`{operation}` takes a dense tensor for `{name}`, but got {came}.")
    if hasattr(type(value), "device_mesh"):
        way_out = "Pass `full_tensor()`, or build a sharded tensor with `distributed.from_local`."
        raise unsupported(operation, f"takes no DTensor for `{name}`", way_out)


def _whole_pattern(operation: str, pattern: Pattern) -> Pattern:
    if pattern.is_sharded:
        way_out = "For the whole tensor on every rank, use `W.full_tensor()`."
        raise unsupported(operation, "does not cover a tensor that is sharded over ranks", way_out)
    return pattern


def _reduced(values: Tensor, slots: Tensor, count: int, reduce: str) -> Tensor:
    """``scatter_reduce`` into `count` slots, none of which stays empty."""
    slots = slots.long()
    column = slots.view(-1, *[1] * (values.dim() - 1))
    is_inexact = values.is_floating_point() or values.is_complex()
    if reduce == "mean" and is_inexact:  # PyTorch's adds one by one, which loses digits.
        sizes = torch.bincount(slots, minlength=count).view(-1, *column.shape[1:])
        return (summed(widened(values), slots, count) / sizes).to(values.dtype)
    # A start that ties with an extreme would take a share of its gradient.
    fill = math.nan if is_inexact and reduce != "prod" else 1
    start = values.new_full((count, *values.shape[1:]), fill)
    return start.scatter_reduce(0, column.expand_as(values), values, reduce, include_self=False)


def _ranks(values: Tensor, lines: Tensor) -> Tensor:
    """For each value, how many of those in its line come before it, from the largest down."""
    order = values.argsort(descending=True, stable=True)
    lines, by_line = lines[order].sort(stable=True)
    counts = torch.bincount(lines)
    ranks = torch.arange(len(lines), device=lines.device) - (counts.cumsum(0) - counts)[lines]
    return torch.empty_like(ranks).index_put_((order[by_line],), ranks)
