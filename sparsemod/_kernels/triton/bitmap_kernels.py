"""Kernels that read a bitmap as it lies: `words` of 32 bits, and the `starts` of their entries.

A thread takes `BITS` neighbouring positions of a row. Loads have one dimension, with `LANES`
elements, because releases of Triton disagree on how to spread a gather of more over the threads.
"""

import triton
import triton.language as tl


@triton.jit
def _locate(
    pointers: tl.tensor, words: tl.tensor, starts: tl.tensor, row: tl.tensor, column: tl.tensor,
    width: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """The bits from `column` on, and the entry of the first that is set."""
    line, at = tl.cast(row, tl.int64) * (2 * ((width + 63) // 64)), column >> 5
    word = tl.load(words + line + at, column < width, 0).to(tl.uint32, bitcast=True)
    shift = (column & 31).to(tl.uint32)
    # The compiler knows this way to count bits, and makes one instruction of it.
    count = word & ((1 << shift) - 1)
    count -= (count >> 1) & 0x55555555
    count = (count & 0x33333333) + ((count >> 2) & 0x33333333)
    count = (((count + (count >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24
    start = tl.load(pointers + row) + tl.load(starts + line + at, column < width, 0)
    return word >> shift, start.to(tl.uint32) + count


@triton.jit
def _add_row(
    sums: tl.tensor, pointers: tl.tensor, words: tl.tensor, starts: tl.tensor, values: tl.tensor,
    x: tl.tensor, row: tl.tensor, column: tl.tensor, height: tl.tensor, sum_of_row: tl.tensor,
    width: tl.tensor,
    TRANSPOSE: tl.constexpr, TOKENS: tl.constexpr, BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add the terms of one row to `sums`, which has `TOKENS` lines for each row or each bit."""
    line = tl.arange(0, sums.shape[0])[:, None]
    bits, entry = _locate(pointers, words, starts, tl.minimum(row, height - 1), column, width)
    if TRANSPOSE:
        bits = tl.where(row < height, bits, 0)
    for bit in tl.static_range(BITS):
        has = (bits & (1 << bit)) != 0
        value = tl.load(values + entry.to(tl.int64), has).to(sums.dtype)
        entry = tl.where(has, entry + 1, entry)
        for token in tl.static_range(TOKENS):
            if TRANSPOSE:
                factor = tl.load(x + token * tl.cast(height, tl.int64) + row, row < height)
            else:
                start = token * tl.cast(width, tl.int64)
                factor = tl.load(x + start + column + bit, column + bit < width)
            is_own = line == (bit if TRANSPOSE else sum_of_row) * TOKENS + token
            sums = tl.where(is_own & has, sums + value * factor.to(sums.dtype), sums)
    return sums


@triton.jit
def few_tokens(
    pointers: tl.tensor, words: tl.tensor, starts: tl.tensor, values: tl.tensor, x: tl.tensor,
    result: tl.tensor, height: tl.tensor, width: tl.tensor,
    WIDE: tl.constexpr, TOKENS: tl.constexpr, ROOM: tl.constexpr, ROWS: tl.constexpr,
    LANES: tl.constexpr, BITS: tl.constexpr,
) -> None:  # fmt: skip
    """``x @ A.T``. `ROOM` is the power of two that holds `TOKENS`."""
    first_row = tl.program_id(0) * ROWS
    sums = tl.zeros((ROWS * ROOM, LANES), WIDE)
    first = 0
    while first < width:
        column = first + tl.arange(0, LANES) * BITS
        for at in tl.static_range(ROWS):
            sums = _add_row(
                sums, pointers, words, starts, values, x, first_row + at, column, height, at,
                width, False, TOKENS, BITS,
            )  # fmt: skip
        first += LANES * BITS
    line = tl.arange(0, ROWS * ROOM)
    row, token = first_row + line // TOKENS, line % TOKENS
    is_stored = (line < ROWS * TOKENS) & (row < height)
    tl.store(result + token.to(tl.int64) * height + row, tl.sum(sums, 1), is_stored)


@triton.jit
def few_tokens_transposed(
    pointers: tl.tensor, words: tl.tensor, starts: tl.tensor, values: tl.tensor, x: tl.tensor,
    partials: tl.tensor, height: tl.tensor, run: tl.tensor, width: tl.tensor,
    WIDE: tl.constexpr, TOKENS: tl.constexpr, ROOM: tl.constexpr, ROWS: tl.constexpr,
    LANES: tl.constexpr, BITS: tl.constexpr,
) -> None:  # fmt: skip
    """``x @ A``, as a partial result for each `run` of rows, which is a multiple of `ROWS`."""
    column = (tl.program_id(0) * LANES + tl.arange(0, LANES)) * BITS
    sums = tl.zeros((BITS * ROOM, LANES), WIDE)
    row = tl.program_id(1) * run
    end = tl.minimum(row + run, height)
    while row < end:
        for at in tl.static_range(ROWS):
            sums = _add_row(
                sums, pointers, words, starts, values, x, row + at, column, height, at,
                width, True, TOKENS, BITS,
            )  # fmt: skip
        row += ROWS
    line = tl.arange(0, BITS * ROOM)[:, None]
    target, token = column + line // TOKENS, tl.program_id(1).to(tl.int64) * TOKENS + line % TOKENS
    tl.store(partials + token * width + target, sums, (line < BITS * TOKENS) & (target < width))


@triton.jit
def exchange(
    pointers: tl.tensor, words: tl.tensor, starts: tl.tensor, values: tl.tensor, panel: tl.tensor,
    first_row: tl.tensor, width: tl.tensor,
    COLLECTS: tl.constexpr, LANES: tl.constexpr, BITS: tl.constexpr,
) -> None:  # fmt: skip
    """Spread rows out in the dense `panel`, or collect their values from it."""
    blocks = tl.cdiv(width, LANES * BITS)
    row = tl.program_id(0) // blocks
    column = (tl.program_id(0) % blocks * LANES + tl.arange(0, LANES)) * BITS
    bits, entry = _locate(pointers, words, starts, first_row + row, column, width)
    offset = tl.arange(0, BITS)[None, :]
    places = panel + row.to(tl.int64) * width + (column[:, None] + offset)
    is_inside = column[:, None] + offset < width
    tile = (
        tl.load(places, is_inside) if COLLECTS else tl.zeros((LANES, BITS), panel.dtype.element_ty)
    )
    for bit in tl.static_range(BITS):
        has = (bits & (1 << bit)) != 0
        if COLLECTS:
            wide = tile if tile.dtype == tl.float64 else tile.to(tl.float32)
            tl.store(values + entry.to(tl.int64), tl.sum(tl.where(offset == bit, wide, 0), 1), has)
        else:
            value = tl.load(values + entry.to(tl.int64), has, 0).to(tile.dtype)
            tile = tl.where(offset == bit, value[:, None], tile)
        entry = tl.where(has, entry + 1, entry)
    if not COLLECTS:
        tl.store(places, tile, is_inside)


@triton.jit
def mend(
    pointers: tl.tensor, words: tl.tensor, starts: tl.tensor, values: tl.tensor, x: tl.tensor,
    result: tl.tensor, height: tl.tensor, tokens: tl.tensor, x_token_step: tl.tensor,
    x_step: tl.tensor, result_token_step: tl.tensor, result_step: tl.tensor, width: tl.tensor,
    WIDE: tl.constexpr, TRANSPOSE: tl.constexpr, TOKENS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply again, by the stored entries alone, where a dense product has met inf or NaN.

    Such a number spoils every output of its token, so a program looks at one of each.
    """
    inputs, outputs = (height, width) if TRANSPOSE else (width, height)
    blocks = tl.cdiv(outputs, LANES)
    first = tl.program_id(0) % blocks * LANES
    token = (tl.program_id(0) // blocks).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    x, result = x + token * x_token_step, result + token * result_token_step
    sample = tl.load(result + first.to(tl.int64) * result_step, token < tokens, 0).to(WIDE)
    if tl.sum((sample * 0 != 0).to(tl.int32)) > 0:
        output = first + tl.arange(0, LANES)
        inside = tl.minimum(output, outputs - 1)
        sums = tl.zeros((TOKENS, LANES), WIDE)
        at = tl.zeros((), tl.int32)
        while at < inputs:
            same = tl.zeros_like(inside) + at
            row, column = (same, inside) if TRANSPOSE else (inside, same)
            bits, entry = _locate(pointers, words, starts, row, column, width)
            has = (bits & 1) != 0
            value = tl.load(values + entry.to(tl.int64), has, 0).to(WIDE)
            factor = tl.load(x + at.to(tl.int64) * x_step, token < tokens, 0).to(WIDE)
            sums = tl.where(has[None, :], sums + factor[:, None] * value[None, :], sums)
            at += 1
        tl.debug_barrier()  # No thread may write before all have looked.
        places = result[:, None] + output.to(tl.int64)[None, :] * result_step
        tl.store(places, sums, (token < tokens)[:, None] & (output < outputs)[None, :])
