"""``scaled_dot_product_attention`` under a sparse mask of bools.

The mask becomes one matrix, with the items of its own batch on the diagonal. The heads and items
that share it take turns, several at once if it is small. For each of them, the backward pass keeps
one number per entry.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsemod import _kernels
from sparsemod._errors import unsupported
from sparsemod._kernels.reductions import line_sums, spread
from sparsemod._ops.broadcasting import expanded, regrouped
from sparsemod._ops.operands import broadcasts_to, parts_on
from sparsemod._pattern import Pattern, formats
from sparsemod._pattern.core import compact
from sparsemod._precision import in_one_dtype, widened, without_autocast
from sparsemod._tensor import Sparse
from sparsemod._tensor.handlers import implements
from sparsemod._tensor.sparse import describe, is_dtensor, is_plain, wrap

_NAME = "scaled_dot_product_attention"

# The kernel of PyTorch itself, whatever a library has put under its name in `F`.
_dense_attention = torch._C._nn.scaled_dot_product_attention

# That kernel is quicker for a mask with at most this many positions for each entry, beside those
# that it covers in the time that our calls take to start. Memory still grows with the entries.
_POSITIONS_PER_ENTRY, _FREE_POSITIONS = 4, 1 << 14

# The entries that make a turn worth its calls.
_TURN_ON_CPU, _TURN_ON_ACCELERATOR = 1 << 17, 1 << 22

# The compiler unrolls the turns, and would take minutes over hundreds of them.
_MOST_TURNS_COMPILED = 32


@implements(_dense_attention)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    _check_kinds(query, key, value, attn_mask)
    assert isinstance(attn_mask, Sparse)
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"`dropout_p` must be between 0 and 1, but got {dropout_p}.")
    query, key = in_one_dtype(_NAME, query, key)
    query, value = in_one_dtype(_NAME, query, value)
    if enable_gqa:
        key, value = _for_each_head(query, key), _for_each_head(query, value)
    batch = _batch_shape(query, key, value, attn_mask)
    allowed, pattern = parts_on(attn_mask, query.device)
    shape = (*pattern.shape[:-2], query.shape[-2], key.shape[-2])
    with without_autocast(query):
        if query.is_meta or _suits_dense(pattern, shape):
            dense = torch.atleast_2d(formats.to_dense(allowed, pattern))
            dense = dense.expand(shape).tril() if is_causal else dense
            return _dense_attention(query, key, value, dense, dropout_p, scale=scale)
        mask: Any = expanded(_NAME, wrap(allowed, pattern), shape)
        scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
        operands = [widened(query) * scale, widened(key), widened(value)]
        result = _over_batch(operands, batch, mask.tril() if is_causal else mask, dropout_p)
        return result.to(query.dtype)


def _suits_dense(pattern: Pattern, shape: Sequence[int]) -> bool:
    """For a mask with this pattern, once it has been broadcast to `shape`."""
    positions = math.prod(shape)
    entries = math.prod(pattern.values_shape) * (positions // max(1, math.prod(pattern.shape)))
    return positions <= _POSITIONS_PER_ENTRY * entries + _FREE_POSITIONS


def _check_kinds(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    for name, each in (("query", query), ("key", key), ("value", value)):
        if not is_plain(each) or each.is_nested or is_dtensor(each):
            came = "a nested tensor" if each.is_nested else describe(each)
            problem = f"takes a sparse `attn_mask` beside plain tensors, but `{name}` is {came}"
            raise unsupported(_NAME, problem, "Make it a dense tensor first.")
        if not each.is_floating_point():
            raise RuntimeError(f"`{_NAME}` needs a floating `{name}`, but got {each.dtype}.")
        if each.device != query.device:
            raise RuntimeError(
                f"`{_NAME}` needs its operands on one device, but `query` is on {query.device} and "
                f"`{name}` on {each.device}."
            )
    if mask is not None and mask.dtype != torch.bool:
        raise unsupported(
            _NAME,
            f"adds a mask of {mask.dtype} to the scores, so absent entries would mask nothing",
            "To attend to the nonzeros alone, pass `W.bool()`. To add the whole matrix, or for "
            "`nn.MultiheadAttention`, which turns any mask into such a term, pass `W.to_dense()`.",
        )


def _for_each_head(query: Tensor, shared: Tensor) -> Tensor:
    """The keys or values of grouped-query attention, with a head for each of the query's."""
    if min(query.dim(), shared.dim()) < 3 or query.shape[-3] % max(shared.shape[-3], 1):
        raise RuntimeError(
            "With `enable_gqa`, the heads of `key` and `value`, in dimension -3, must divide those "
            f"of `query`, but got the shapes {tuple(query.shape)} and {tuple(shared.shape)}."
        )
    if shared.shape[-3] in (0, 1, query.shape[-3]):
        return shared
    return shared.repeat_interleave(query.shape[-3] // shared.shape[-3], dim=-3)


def _batch_shape(query: Tensor, key: Tensor, value: Tensor, mask: Sparse) -> Sequence[int]:
    q, k, v, m = map(tuple, (query.shape, key.shape, value.shape, mask._pattern.shape))
    if min(len(q), len(k), len(v)) >= 2 and q[-1] == k[-1] and k[-2] == v[-2]:
        batch = torch.broadcast_shapes(q[:-2], k[:-2], v[:-2])
        if broadcasts_to(m, (*torch.broadcast_shapes(q[:-2], k[:-2]), q[-2], k[-2])):
            return batch  # type: ignore[no-any-return]
    raise RuntimeError(
        f"`{_NAME}` takes the shapes (..., L, E), (..., S, E) and (..., S, V), and a mask that "
        f"broadcasts to (..., L, S), but got {q}, {k}, {v} and a mask of {m}."
    )


def _over_batch(operands: list[Tensor], batch: Sequence[int], mask: Sparse, p: float) -> Tensor:
    """Attention for the query, which is scaled already, the key and the value."""
    sizes = mask._pattern.shape[:-2]
    last, offset = len(sizes), len(batch) - len(sizes)
    items = [dim for dim, size in enumerate(sizes) if size != 1]
    allowed, pattern = regrouped(mask.values(), mask._pattern, [[*items, last], [*items, last + 1]])

    own = [dim + offset for dim in items]
    shared = [dim for dim in range(len(batch)) if dim not in own]
    order, copies = (*shared, *own, -2, -1), math.prod([batch[dim] for dim in shared])
    moved = [each.expand(*batch, -1, -1).permute(order) for each in operands]
    lengths = pattern.shape[0], pattern.shape[1], pattern.shape[1]
    q, k, v = (x.reshape(copies, n, x.shape[-1]) for x, n in zip(moved, lengths, strict=True))
    if not copies:  # A turn on zeros gives the result its shape and its history.
        q, k, v = (each.sum(0, keepdim=True) for each in (q, k, v))

    bias = torch.where(allowed, q.new_zeros(()), -math.inf)  # A stored False masks too.
    counts = _turns(pattern, q.shape[0])
    results = [
        _attend(_repeated(pattern, count), bias, parts, p)
        for count, *parts in zip(counts, *[x.split(counts) for x in (q, k, v)], strict=True)
    ]
    result = torch.cat(results)[: copies * lengths[0]].view(*moved[0].shape[:-1], v.shape[-1])
    return result.movedim(tuple(range(len(order))), order).contiguous()


def _turns(pattern: Pattern, copies: int) -> list[int]:
    """How many copies of the mask each turn takes: powers of two, so that few patterns serve."""
    if torch.compiler.is_compiling():  # It cannot build a pattern.
        if torch.compiler.is_dynamo_compiling() and copies > _MOST_TURNS_COMPILED:
            torch._dynamo.graph_break()
        return [1] * copies
    entries = _TURN_ON_CPU if pattern.device.type == "cpu" else _TURN_ON_ACCELERATOR
    bits = (entries // max(1, pattern.nnz, *pattern.shape) >> 1).bit_length()
    return [1 << bits] * (copies >> bits) + [1 << bit for bit in range(bits) if copies >> bit & 1]


def _repeated(pattern: Pattern, count: int) -> Pattern:
    """With `count` copies on the diagonal."""

    def build() -> Pattern:
        indices, (rows, columns) = pattern.coordinates(), pattern.shape
        at = torch.arange(count, device=pattern.device)
        corners = torch.stack([at * rows, at * columns])
        shape = count * rows, count * columns
        return compact((corners[:, :, None] + indices[:, None]).flatten(1), shape)

    return pattern if count == 1 else pattern.cached(("repeated", count), build)


def _attend(pattern: Pattern, bias: Tensor, operands: Sequence[Tensor], p: float) -> Tensor:
    """One turn. A row in which all is masked gives zeros, as it does under a dense mask."""
    q, k, v = (each.flatten(0, 1) for each in operands)
    scores = _kernels.sampled(pattern, q, k)
    scores = (scores.view(-1, len(bias)) + bias).flatten() if len(bias) else scores
    ones = k.new_ones(k.shape[0], 1)
    largest = _kernels.reduce_matmul(pattern, scores.detach(), ones, "max")[:, 0]
    weights = (scores - spread(pattern, largest.nan_to_num(neginf=0), 0)).exp()
    totals = line_sums(pattern, weights, 0)
    sums = _kernels.matmul(pattern, F.dropout(weights, p) if p else weights, v)
    return sums / totals.masked_fill(totals == 0, 1)[:, None]
