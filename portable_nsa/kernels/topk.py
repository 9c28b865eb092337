"""Selects each row's best positions exactly, in ascending order. A program takes whole rows, BLOCK scores at a time.

1. Fold the row into BLOCK running maxima. A floor that k of them reach is one that k scores reach.
2. List the positions at or above that floor. With BLOCK = 2 k they are about 1.4 k, however long the row.
3. Bisect among the listed scores, in registers, for the k-th best, and write the positions that make the cut.

A row of one block skips to 3. If ties overflow the list, the bisection reads the whole row at each step instead.
"""

import torch
import triton
import triton.language as tl

from ..ops import TopkCall
from ..tokens import SCORE_TILE
from .launch import launchable, padded
from .settings import Settings
from .visibility import is_live, on_branch

_LEAST_BLOCK, _MOST_BLOCK = 1024, 8192
_TILE = tl.constexpr(SCORE_TILE)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)  # NaN and -inf are the only scores that do not reach it
_HIDDEN = tl.constexpr(-torch.inf)


def topk(settings: Settings, call: TopkCall) -> None:
    rows, k = call.out.shape
    tokens, packed = call.tokens, call.pass_index is not None
    block = min(padded(2 * k, _LEAST_BLOCK), _MOST_BLOCK)
    warps, occupancy = settings.topk(rows > settings.units)
    programs = min(rows, settings.units * occupancy)
    _topk[(programs,)](
        call.scores,
        0 if packed else call.scores.stride(0),
        call.scores.shape[-1],
        call.lengths,
        min(rows, call.lengths.shape[0]),
        call.out,
        call.out.stride(0),
        rows,
        k,
        torch.empty((programs, block), dtype=torch.int32, device=call.out.device),
        tokens and tokens.slots,
        tokens and tokens.positions,
        tokens and tokens.prefixes,
        tokens.ancestors if tokens and tokens.shape.trees else None,
        tokens.score_offsets if tokens and packed else None,
        tokens and tokens.pass_tokens,
        call.pass_index or 0,
        call.first_token,
        call.cache_slots,
        ALIGNED=packed or (call.scores.stride(0) | call.scores.shape[1]) % 4 == 0,
        BLOCK=block,
        num_warps=warps,
    )


@launchable("scores", "lists")
def _topk(
    scores: tl.tensor,
    score_stride: tl.int64,
    width: tl.int64,
    lengths: tl.tensor,
    scored_rows: tl.int32,
    out: tl.tensor,
    out_stride: tl.int64,
    rows: tl.int32,
    k: tl.int32,
    lists: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    prefixes: tl.tensor,
    ancestors: tl.tensor,
    score_offsets: tl.tensor,
    pass_tokens: tl.tensor,
    pass_index: tl.int32,
    first_token: tl.int32,
    cache_slots: tl.int32,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first_row, stop_row = 0, rows
    if score_offsets is not None:
        first_row = tl.load(pass_tokens + pass_index)
        stop_row = tl.minimum(tl.load(pass_tokens + pass_index + 1), rows)
    listed = lists + tl.program_id(0) * BLOCK
    lanes = tl.arange(0, BLOCK)
    for index in range(first_row + tl.program_id(0), stop_row, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        token, real = first_token + row, row < scored_rows
        picks = out + row * out_stride
        length = tl.maximum(tl.load(lengths + row, real, 0), 0)
        takes_all = False
        if slots is not None:
            length = tl.where(is_live(tl.load(slots + token, real, -1), cache_slots), length, 0)
            takes_all = tl.load(positions + token, real, 0) < k
        if ancestors is None:
            branch = ()
        else:
            branch = (tl.load(prefixes + token, real, 0), tl.load(ancestors + token, real, 0))
        if score_offsets is not None:
            start = scores + tl.load(score_offsets + row, real, 0).to(tl.int64) * _TILE
        else:
            start = scores + (row * (score_stride // 4) * 4 if ALIGNED else row * score_stride)
            length = tl.where(takes_all, length, tl.minimum(length, width)).to(tl.int32)

        if takes_all | (length == 0):
            count = 0
            for first in range(0, length, BLOCK):
                equal = _hide(tl.zeros((BLOCK,), tl.float32), first + lanes, length, branch)
                count, _ = _write(picks, first + lanes, equal, 0.0, count, k - count)
        else:
            count = _select(start, length, branch, k, listed, picks, ALIGNED, BLOCK)
        for first in range(count, k, BLOCK):
            tl.store(picks + first + lanes, -1, first + lanes < k)


@triton.jit
def _select(
    row: tl.tensor,
    length: tl.tensor,
    branch: tl.tuple,
    k: tl.tensor,
    listed: tl.tensor,
    picks: tl.tensor,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Writes a row's picks, and returns how many there are."""
    lanes = tl.arange(0, BLOCK)
    values, places, count = _read(row, 0, length, branch, ALIGNED, BLOCK), lanes, length
    floor, best = tl.full((), _LOWEST, tl.float32), tl.full((), _LOWEST, tl.float32)
    if length > BLOCK:
        for first in tl.range(BLOCK, length, BLOCK, loop_unroll_factor=2):
            values = tl.maximum(values, _read(row, first, length, branch, ALIGNED, BLOCK))
        best = tl.max(tl.maximum(values, _LOWEST), 0)
        if k <= BLOCK:
            floor = _bisect(values, tl.min(tl.maximum(values, _LOWEST), 0), best, k, k // 8)
        tl.debug_barrier()  # the last row's list has been read
        count = 0
        upcoming = _read(row, 0, length, branch, ALIGNED, BLOCK)
        for first in range(0, length, BLOCK):
            reaches = upcoming >= floor
            upcoming = _read(row, first + BLOCK, length, branch, ALIGNED, BLOCK)
            place = count + tl.cumsum(reaches.to(tl.int32), 0)
            tl.store(listed + place - 1, first + lanes, reaches & (place <= BLOCK))
            count += tl.sum(reaches.to(tl.int32), 0)
        tl.debug_barrier()
        places = tl.load(listed + lanes, lanes < count, 0)
        values = tl.load(row + places, lanes < count, _HIDDEN)
    else:
        best = tl.max(tl.maximum(values, _LOWEST), 0)

    if count <= BLOCK:
        cut = _bisect(values, floor, best, k, 0)
        written, _ = _write(picks, places, values, cut, 0, k - tl.sum((values > cut).to(tl.int32), 0))
    else:
        written = _select_unlisted(row, length, branch, k, floor, best, picks, ALIGNED, BLOCK)
    return written


@triton.jit
def _select_unlisted(
    row: tl.tensor,
    length: tl.tensor,
    branch: tl.tuple,
    k: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    picks: tl.tensor,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Finds the least score that fewer than k exceed, which is the k-th best, and writes the picks."""
    low, high, above = _rank(floor), _rank(best), 0
    while low < high:
        middle = _midpoint(low, high)
        counts = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, length, BLOCK):
            counts += (_read(row, first, length, branch, ALIGNED, BLOCK) > _ranked(middle)).to(tl.int32)
        count = tl.sum(counts, 0)
        low, high = tl.where(count < k, low, middle + 1), tl.where(count < k, middle, high)
        above = tl.where(count < k, count, above)
    written, ties = 0, k - above
    for first in range(0, length, BLOCK):
        values = _read(row, first, length, branch, ALIGNED, BLOCK)
        written, ties = _write(picks, first + tl.arange(0, BLOCK), values, _ranked(high), written, ties)
    return written


@triton.jit
def _bisect(values: tl.tensor, floor: tl.tensor, best: tl.tensor, k: tl.tensor, slack: tl.tensor) -> tl.tensor:
    """A cut that k to k + slack values reach, or failing that the k-th best, or `floor` if fewer than k reach it."""
    low, high = _rank(floor), _rank(best)
    while low < high:
        middle = _midpoint(low, high) + 1
        count = tl.sum((values >= _ranked(middle)).to(tl.int32), 0)
        low = tl.where(count >= k, middle, low)
        high = tl.where(count < k, middle - 1, tl.where(count <= k + slack, middle, high))
    return _ranked(low)


@triton.jit
def _write(
    picks: tl.tensor, places: tl.tensor, values: tl.tensor, cut: tl.tensor, written: tl.tensor, ties: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Appends the places above the cut and the first `ties` at it. Returns the new `written` and the ties left."""
    above, tied = values > cut, values == cut
    marks = above.to(tl.int32) + (tied.to(tl.int32) << 16)  # two counts in one scan
    counts, totals = tl.cumsum(marks, 0), tl.sum(marks, 0)
    place = written + (counts & 0xFFFF) + tl.minimum(counts >> 16, ties)
    tl.store(picks + place - 1, places, above | (tied & (counts >> 16 <= ties)))
    taken = tl.minimum(totals >> 16, ties)
    return written + (totals & 0xFFFF) + taken, ties - taken


@triton.jit
def _read(
    row: tl.tensor, first: tl.tensor, length: tl.tensor, branch: tl.tuple, ALIGNED: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    position = first + tl.arange(0, BLOCK)
    stop = (length + 3) // 4 * 4 if ALIGNED else length  # whole vectors, where the row has room for them
    return _hide(tl.load(row + position, position < stop), position, length, branch)


@triton.jit
def _hide(values: tl.tensor, position: tl.tensor, length: tl.tensor, branch: tl.tuple) -> tl.tensor:
    seen = position < length
    if len(branch) > 0:
        seen &= on_branch(position, branch[0], branch[1])
    return tl.where(seen, values, _HIDDEN)


@triton.jit
def _rank(value: tl.tensor) -> tl.tensor:
    """An integer that orders as the float does."""
    bits = value.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _ranked(rank: tl.tensor) -> tl.tensor:
    return (rank ^ ((rank >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (low & high) + ((low ^ high) >> 1)  # rounds down, and cannot overflow
