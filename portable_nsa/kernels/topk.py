"""Selects each row's best positions exactly, in ascending order. A program takes whole rows, READ scores at a time.

1. Fold the row into BLOCK running maxima. A floor that k of them reach is one that k scores reach.
2. List the positions at or above that floor. With BLOCK = 2 k they are about 1.4 k, however long the row.
   The scores become a bitmap first, so that the scan which orders the list is over words, not scores.
3. Bisect among the listed scores, in registers, for the k-th best, and write the positions that make the cut.

If ties overflow the list, the bisection reads the whole row at each step instead.
"""

import torch
import triton
import triton.language as tl

from ..contract.schedule import SCORE_TILE
from ..ops import TopkCall
from .launch import launchable, padded
from .settings import Settings
from .visibility import facts_of, on_branch, seen_length

_LEAST_BLOCK, _MOST_BLOCK = 1024, 8192
_WORDS = tl.constexpr(2048)  # of a bitmap: a byte holds 4 marks, the scores of one thread's load
_SPAN = tl.constexpr(16 * _WORDS.value)  # positions in a bitmap
_STEP = tl.constexpr(1024)  # of the rare paths, small so that they do not set the kernel's need for registers
_TILE = tl.constexpr(SCORE_TILE)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)  # NaN and -inf are the only scores that do not reach it
_HIDDEN = tl.constexpr(-torch.inf)


def topk(settings: Settings, call: TopkCall) -> None:
    rows, k = call.out.shape
    tokens, packed = call.tokens, call.pass_index is not None
    block = min(padded(2 * k, _LEAST_BLOCK), _MOST_BLOCK)
    tiling = settings.topk(rows > settings.units)
    programs = min(rows, settings.units * tiling.occupancy)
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
        torch.empty((programs, block + _WORDS.value), dtype=torch.int32, device=call.out.device),
        tokens and facts_of(tokens, call.cache_slots),
        tokens.score_offsets if tokens and packed else None,
        tokens and tokens.pass_tokens,
        call.pass_index or 0,
        call.first_token,
        ALIGNED=packed or (call.scores.stride(0) | call.scores.shape[1]) % 4 == 0,
        BLOCK=block,
        READ=max(tiling.keys, block),
        STAGES=tiling.stages,
        num_warps=tiling.warps,
        **tiling.options,
    )


@launchable("scores")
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
    facts: tl.tuple,
    score_offsets: tl.tensor,
    pass_tokens: tl.tensor,
    pass_index: tl.int32,
    first_token: tl.int32,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
    READ: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    first_row, stop_row = 0, rows
    if score_offsets is not None:
        first_row = tl.load(pass_tokens + pass_index)
        stop_row = tl.minimum(tl.load(pass_tokens + pass_index + 1), rows)
    listed = lists + tl.program_id(0) * (BLOCK + _WORDS)
    lanes = tl.arange(0, _STEP)
    for index in tl.range(first_row + tl.program_id(0), stop_row, tl.num_programs(0), disable_licm=True):
        row = tl.cast(index, tl.int64)
        token, real = first_token + row, row < scored_rows
        picks = out + row * out_stride
        length = tl.maximum(tl.load(lengths + row, real, 0), 0)
        takes_all, branch = False, ()
        if facts is not None:
            length = tl.where(seen_length(facts, token, real) > 0, length, 0)
            takes_all = tl.load(facts.positions + token, real, 0) < k
            if facts.TREES:
                branch = (tl.load(facts.prefixes + token, real, 0), tl.load(facts.ancestors + token, real, 0))
        if score_offsets is not None:
            start = scores + tl.load(score_offsets + row, real, 0).to(tl.int64) * _TILE
        else:
            start = scores + (row * (score_stride // 4) * 4 if ALIGNED else row * score_stride)
            length = tl.where(takes_all, length, tl.minimum(length, width)).to(tl.int32)

        if takes_all | (length == 0):
            count = 0
            for first in range(0, length, _STEP):
                equal = _hide(tl.zeros((_STEP,), tl.float32), first + lanes, length, branch)
                count, _ = _write(picks, first + lanes, equal, 0.0, count, k - count)
        else:
            floor, best = _bounds(start, length, branch, k, ALIGNED, BLOCK, READ, STAGES)
            count = _list(start, length, branch, floor, listed, ALIGNED, BLOCK, READ, STAGES)
            if count <= BLOCK:
                count = _select_listed(start, listed, count, k, floor, best, picks, BLOCK)
            else:
                count = _select_unlisted(start, length, branch, k, floor, best, picks, ALIGNED)
        for first in range(count, k, _STEP):
            tl.store(picks + first + lanes, -1, first + lanes < k)


@triton.jit
def _bounds(
    row: tl.tensor,
    length: tl.tensor,
    branch: tl.tuple,
    k: tl.tensor,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
    READ: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A floor that every pick reaches, and the best score."""
    maxima = tl.full((READ,), _LOWEST, tl.float32)
    for first in tl.range(0, length, READ, num_stages=STAGES):
        maxima = tl.maximum(maxima, _read(row, first, length, branch, ALIGNED, READ))
    folded = tl.max(tl.reshape(maxima, (READ // BLOCK, BLOCK)), 0)
    floor, best = tl.full((), _LOWEST, tl.float32), tl.max(folded, 0)
    if (length > BLOCK) & (k <= BLOCK):
        floor = _bisect(folded, tl.min(folded, 0), best, k, k // 8)
    return floor, best


@triton.jit
def _list(
    row: tl.tensor,
    length: tl.tensor,
    branch: tl.tuple,
    floor: tl.tensor,
    listed: tl.tensor,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
    READ: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Returns how many positions reach the floor, and lists them if they are at most BLOCK."""
    bitmap, words, count = listed + BLOCK, tl.arange(0, _WORDS), 0
    for start in range(0, length, _SPAN):
        span = tl.minimum(length - start, _SPAN)
        tl.debug_barrier()  # the last bitmap and list have been read
        for first in tl.range(0, span, READ, num_stages=STAGES):
            reaches = tl.reshape(_read(row, start + first, length, branch, ALIGNED, READ), (READ // 4, 4)) >= floor
            nibbles = tl.sum(tl.where(reaches, 1 << tl.arange(0, 4)[None, :], 0), 1)
            tl.store(bitmap.to(tl.pointer_type(tl.int8)) + first // 4 + tl.arange(0, READ // 4), nibbles)
        tl.debug_barrier()
        marks = tl.load(bitmap + words, words * 16 < span, 0)
        pairs = marks - ((marks >> 1) & 0x05050505)
        sizes = ((pairs & 0x03030303) + ((pairs >> 2) & 0x03030303)) * 0x01010101 >> 24
        place = count + tl.cumsum(sizes, 0) - sizes
        count += tl.sum(sizes, 0)
        for _ in range(tl.where(count <= BLOCK, tl.max(sizes, 0), 0)):
            lowest = marks & -marks
            bit = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            tl.store(listed + place, start + words * 16 + (bit >> 3) * 4 + (bit & 3), marks != 0)
            marks, place = marks - lowest, place + 1
    tl.debug_barrier()
    return count


@triton.jit
def _select_listed(
    row: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    picks: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Writes the picks, and returns how many there are."""
    lanes = tl.arange(0, BLOCK)
    places = tl.load(listed + lanes, lanes < count, 0)
    values = tl.load(row + places, lanes < count, _HIDDEN)
    cut = _bisect(values, floor, best, k, 0)
    written, _ = _write(picks, places, values, cut, 0, k - tl.sum((values > cut).to(tl.int32), 0))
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
) -> tl.tensor:
    """The same from the whole row. The k-th best is the least score that fewer than k exceed."""
    low, high, above = _rank(floor), _rank(best), 0
    while low < high:
        middle = _midpoint(low, high)
        counts = tl.zeros((_STEP,), tl.int32)
        for first in range(0, length, _STEP):
            counts += (_read(row, first, length, branch, ALIGNED, _STEP) > _ranked(middle)).to(tl.int32)
        count = tl.sum(counts, 0)
        low, high = tl.where(count < k, low, middle + 1), tl.where(count < k, middle, high)
        above = tl.where(count < k, count, above)
    written, ties = 0, k - above
    for first in range(0, length, _STEP):
        values = _read(row, first, length, branch, ALIGNED, _STEP)
        written, ties = _write(picks, first + tl.arange(0, _STEP), values, _ranked(high), written, ties)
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
    row: tl.tensor, first: tl.tensor, length: tl.tensor, branch: tl.tuple, ALIGNED: tl.constexpr, READ: tl.constexpr
) -> tl.tensor:
    position = first + tl.arange(0, READ)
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
