"""Kernels that visit each entry in turn. A program takes some segments of a `Level`.

Its tile has the shape ``(SEGMENTS, ENTRIES, TOKENS)``. Dense operands have a row of `tokens` for
each row or column of the matrix. Offsets are products in int64, and sums are in `WIDE`.
"""

import triton
import triton.language as tl


@triton.jit
def _segments(
    table: tl.tensor, count: tl.tensor, block: tl.tensor,
    SEGMENTS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    at = block.to(tl.int64) * SEGMENTS + tl.arange(0, SEGMENTS)[:, None, None]
    is_live = at < count
    start = tl.load(table + 4 * at, is_live, 0)
    length = tl.load(table + 4 * at + 1, is_live, 0)
    row = tl.load(table + 4 * at + 2, is_live, 0).to(tl.int64)
    slot = tl.load(table + 4 * at + 3, is_live, 0).to(tl.int64)
    longest = tl.load(table + 4 * SEGMENTS * block.to(tl.int64) + 1)
    return is_live, start, length, row, slot, longest


@triton.jit
def _column(columns: tl.tensor, entry: tl.tensor, has: tl.tensor) -> tl.tensor:
    """Without `columns`, the entries are partial results, which lie in their order."""
    column = entry if columns is None else tl.load(columns + entry, has, 0)
    return column.to(tl.int64)


@triton.jit
def product(
    table: tl.tensor, count: tl.tensor, columns: tl.tensor, order: tl.tensor, values: tl.tensor,
    x: tl.tensor, result: tl.tensor, partials: tl.tensor, pointers: tl.tensor, partner: tl.tensor,
    dots: tl.tensor, tokens: tl.tensor,
    WIDE: tl.constexpr, SEGMENTS: tl.constexpr, ENTRIES: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """``A @ x``, whose entries have their values at `order`. With `pointers`, the mean.

    With `dots`, also `sampled` of `partner` and `x`; then one tile has to hold all tokens.
    """
    blocks = tl.cdiv(count, SEGMENTS)
    block = tl.program_id(0) % blocks
    is_live, start, length, row, slot, longest = _segments(table, count, block, SEGMENTS)
    first = (tl.program_id(0) // blocks).to(tl.int64) * TOKENS
    token = first + tl.arange(0, TOKENS)[None, None, :]
    is_token = token < tokens
    if dots is not None:
        own = tl.load(partner + row * tokens + token, is_live & is_token, 0).to(WIDE)
    sums = tl.zeros((SEGMENTS, ENTRIES, TOKENS), WIDE)
    done = 0
    while done < longest:  # Triton's interpreter has no `range` up to a number that was loaded.
        rank = done + tl.arange(0, ENTRIES)[None, :, None]
        entry, has = start + rank, rank < length
        terms = tl.load(x + _column(columns, entry, has) * tokens + token, has & is_token, 0)
        terms = terms.to(WIDE)
        if order is not None:
            entry = tl.load(order + entry, has, 0)
        if dots is not None:
            tl.store(dots + entry, tl.sum(terms * own, 2, keep_dims=True), has)
        if values is not None:
            terms *= tl.load(values + entry, has, 0).to(WIDE)
        sums += terms
        done += ENTRIES
    total, is_stored = tl.sum(sums, 1, keep_dims=True), is_live & is_token
    if partials is not None:
        tl.store(partials + slot * tokens + token, total, is_stored & (slot >= 0))
    if pointers is not None:
        size = tl.load(pointers + row + 1, is_live, 0) - tl.load(pointers + row, is_live, 0)
        total /= tl.maximum(size, 1).to(WIDE)
    tl.store(result + row * tokens + token, total, is_stored & (slot < 0))


@triton.jit
def sampled(
    table: tl.tensor, count: tl.tensor, columns: tl.tensor, a: tl.tensor, b: tl.tensor,
    dots: tl.tensor, tokens: tl.tensor,
    WIDE: tl.constexpr, SEGMENTS: tl.constexpr, ENTRIES: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """For each entry, the dot product of `a` at its row and `b` at its column."""
    _, start, length, row, _, longest = _segments(table, count, tl.program_id(0), SEGMENTS)
    done = 0
    while done < longest:
        rank = done + tl.arange(0, ENTRIES)[None, :, None]
        entry, has = start + rank, rank < length
        column = _column(columns, entry, has)
        sums = tl.zeros((SEGMENTS, ENTRIES, TOKENS), WIDE)
        first = tl.zeros((), tl.int64)
        while first < tokens:
            token = tl.multiple_of(first, TOKENS) + tl.arange(0, TOKENS)[None, None, :]
            left = tl.load(a + row * tokens + token, (done < length) & (token < tokens), 0)
            right = tl.load(b + column * tokens + token, has & (token < tokens), 0)
            sums += left.to(WIDE) * right.to(WIDE)
            first += TOKENS
        tl.store(dots + entry, tl.sum(sums, 2, keep_dims=True), has)
        done += ENTRIES


@triton.jit
def extremes(
    table: tl.tensor, count: tl.tensor, columns: tl.tensor, values: tl.tensor, x: tl.tensor,
    entries: tl.tensor, best: tl.tensor, winners: tl.tensor, partials: tl.tensor,
    partial_winners: tl.tensor, tokens: tl.tensor, nnz: tl.tensor, sign: tl.tensor,
    WIDE: tl.constexpr, SEGMENTS: tl.constexpr, ENTRIES: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's largest term, or with a `sign` of -1 its smallest, and the first entry with it.

    NaN beats every number. If `x` holds partial results, `entries` holds their winners.
    """
    blocks = tl.cdiv(count, SEGMENTS)
    block = tl.program_id(0) % blocks
    is_live, start, length, row, slot, longest = _segments(table, count, block, SEGMENTS)
    first = (tl.program_id(0) // blocks).to(tl.int64) * TOKENS
    token = first + tl.arange(0, TOKENS)[None, None, :]
    is_token, lane = token < tokens, tl.arange(0, ENTRIES)[None, :, None]
    tops = tl.full((SEGMENTS, ENTRIES, TOKENS), float("-inf"), WIDE)
    ranks = tl.zeros((SEGMENTS, ENTRIES, TOKENS), tl.int32) + lane
    done = 0
    while done < longest:
        rank = done + lane
        entry, has = start + rank, rank < length
        terms = tl.load(x + _column(columns, entry, has) * tokens + token, has & is_token, 0)
        terms = terms.to(WIDE) * sign
        if values is not None:
            terms *= tl.load(values + entry, has, 0).to(WIDE)
        wins = has & (tops == tops) & ((terms > tops) | (terms != terms))
        tops, ranks = tl.where(wins, terms, tops), tl.where(wins, rank, ranks)
        done += ENTRIES

    is_nan = tops != tops
    has_nan = tl.max(is_nan.to(tl.int32), 1, keep_dims=True) > 0
    top = tl.max(tl.where(is_nan, float("-inf"), tops), 1, keep_dims=True)
    attains = tl.where(has_nan, is_nan, tops == top)
    winner = start + tl.min(tl.where(attains, ranks, 1 << 30), 1, keep_dims=True).to(tl.int64)
    is_stored = is_live & is_token
    if entries is not None:
        winner = tl.load(entries + winner * tokens + token, is_stored, 0)
    top = tl.where(has_nan, float("nan"), top * sign)
    if partials is not None:
        tl.store(partials + slot * tokens + token, top, is_stored & (slot >= 0))
        tl.store(partial_winners + slot * tokens + token, winner, is_stored & (slot >= 0))
    is_stored &= slot < 0
    tl.store(best + row * tokens + token, tl.where(length > 0, top, 0), is_stored)
    tl.store(winners + row * tokens + token, tl.where(length > 0, winner, nnz), is_stored)
