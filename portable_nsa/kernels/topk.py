"""Selects each row's best positions exactly, in ascending order. A program takes whole rows, READ scores at a time.

1. Guess a floor from an eighth of the row, so that between k and BLOCK = 2 k scores reach it.
2. List the positions that do. The scores become a bitmap first, so that the scan which orders the list is over words,
   not scores. Where rows are few, a first launch takes these two steps, with several programs to a row.
3. Search the listed scores, in registers, for the k-th best, and write the positions that make the cut.

If the guess was wrong, the whole row is folded into BLOCK running maxima: a floor that k of them reach is one that k
scores reach. If ties overflow the list even then, the search reads the whole row at each step.
"""

import torch
import triton
import triton.language as tl

from ..contract.schedule import SCORE_TILE
from ..ops import TopkCall
from .launch import launchable, padded
from .settings import Settings
from .visibility import branch_of, facts_of, on_branch, seen_length

_LEAST_BLOCK, _MOST_BLOCK = 2048, 8192
_WORDS = tl.constexpr(2048)  # of a bitmap: a byte holds 4 marks, the scores of one thread's load
_SPAN = tl.constexpr(16 * _WORDS.value)  # positions in a bitmap
_STEP = tl.constexpr(1024)  # of the rare paths, small so that they do not set the kernel's need for registers
_LEAST_PARTS, _MOST_PARTS = 4, tl.constexpr(8)  # programs that list one row
_SAMPLED = tl.constexpr(8)  # one run of scores in this many
_RUN = tl.constexpr(8)  # scores: one sector of memory
_GUESSES = tl.constexpr(12)  # rounds of a search, after which it bisects
_TILE = tl.constexpr(SCORE_TILE)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)  # NaN and -inf are the only scores that do not reach it
_HIDDEN = tl.constexpr(-torch.inf)


def topk(settings: Settings, call: TopkCall) -> None:
    rows, k = call.out.shape
    tokens, packed = call.tokens, call.pass_index is not None
    block = min(padded(2 * k, _LEAST_BLOCK), _MOST_BLOCK)
    tiling = settings.topk(rows <= settings.units)
    programs = min(rows, settings.units * tiling.occupancy)
    width = tokens.limits.capacity if tokens and packed else call.scores.shape[1]
    parts = min(settings.units // rows, _MOST_PARTS.value, width // tiling.keys)
    parts = parts if parts >= _LEAST_PARTS else 0
    arguments = (
        call.scores,
        0 if packed else call.scores.stride(0),
        call.scores.shape[-1],
        call.lengths,
        min(rows, call.lengths.shape[0]),
        call.out,
        call.out.stride(0),
        rows,
        k,
        call.out.new_empty((programs, max(1, parts), block + _WORDS.value)),
        call.out.new_empty((programs, parts)) if parts else None,
        max(1, parts),
        tokens and facts_of(tokens, call.cache_slots),
        tokens.score_offsets if tokens and packed else None,
        tokens and tokens.pass_tokens,
        call.pass_index or 0,
        call.first_token,
    )
    for lists_only in (True, False) if parts else (False,):
        _topk[(programs, parts if lists_only else 1)](
            *arguments,
            LISTS_ONLY=lists_only,
            ALIGNED=packed or (call.scores.stride(0) | call.scores.shape[1]) % 4 == 0,
            BLOCK=block,
            READ=tiling.keys,
            STAGES=tiling.stages,
            num_warps=tiling.warps,
            **tiling.options,
            **settings.pdl,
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
    part_counts: tl.tensor,
    parts: tl.int32,
    facts: tl.tuple,
    score_offsets: tl.tensor,
    pass_tokens: tl.tensor,
    pass_index: tl.int32,
    first_token: tl.int32,
    LISTS_ONLY: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
    READ: tl.constexpr,
    STAGES: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    # Packed scores come from a kernel that started after the plan was whole, so the plan can be read while it runs.
    if PDL_WAIT is not None and score_offsets is None:
        PDL_WAIT()
    first_row, stop_row = 0, rows
    if score_offsets is not None:
        first_row = tl.load(pass_tokens + pass_index)
        stop_row = tl.minimum(tl.load(pass_tokens + pass_index + 1), rows)
    listed = lists + (tl.program_id(0) * parts + tl.program_id(1)) * (BLOCK + _WORDS)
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
            branch = branch_of(facts, token, real)
        if score_offsets is not None:
            start = scores + tl.load(score_offsets + row, real, 0).to(tl.int64) * _TILE
        else:
            start = scores + (row * (score_stride // 4) * 4 if ALIGNED else row * score_stride)
            length = tl.where(takes_all, length, tl.minimum(length, width)).to(tl.int32)

        if PDL_WAIT is not None:
            PDL_WAIT()
        if LISTS_ONLY:
            if (length > 0) & ~takes_all:
                share = tl.cdiv(length, parts * READ) * READ
                floor = _floor(start, length, branch, k, _SAMPLED, ALIGNED, BLOCK)
                first, stop = tl.program_id(1) * share, tl.minimum(length, (tl.program_id(1) + 1) * share)
                count = _list(start, first, stop, branch, floor, listed, ALIGNED, BLOCK, READ, STAGES)
                tl.store(part_counts + tl.program_id(0) * parts + tl.program_id(1), count)
        else:
            count = 0
            if takes_all | (length == 0):
                for first in range(0, length, _STEP):
                    equal = _hide(tl.zeros((_STEP,), tl.float32), first + lanes, length, branch)
                    count, _ = _write(picks, first + lanes, equal, 0.0, count, k - count)
            else:
                entries, floor, stride = tl.arange(0, BLOCK), _LOWEST, _SAMPLED
                if part_counts is not None:
                    entries, count = _join(part_counts + tl.program_id(0) * parts, parts, BLOCK)
                    stride = 1
                while (stride > 0) & ((count < k) | (count > BLOCK)):
                    floor = _floor(start, length, branch, k, stride, ALIGNED, BLOCK)
                    count = _list(start, 0, length, branch, floor, listed, ALIGNED, BLOCK, READ, STAGES)
                    entries, stride = tl.arange(0, BLOCK), stride // _SAMPLED
                if count <= BLOCK:
                    count = _select_listed(start, listed + entries, count, k, picks)
                else:
                    count = _select_unlisted(start, length, branch, k, floor, picks, ALIGNED)
            for first in range(count, k, _STEP):
                tl.store(picks + first + lanes, -1, first + lanes < k)
    if PDL_WAIT is not None:  # no program may end before the previous kernel has
        PDL_WAIT()


@triton.jit
def _floor(
    row: tl.tensor,
    length: tl.tensor,
    branch: tl.tuple,
    k: tl.tensor,
    stride: tl.tensor,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """From one run of scores in `stride`. With a stride of 1, every pick reaches it."""
    floor = tl.full((), _LOWEST, tl.float32)
    if (length > BLOCK) & (k <= BLOCK):
        lanes = tl.arange(0, BLOCK)
        sample = tl.max_contiguous(tl.multiple_of(lanes // _RUN * stride * _RUN + lanes % _RUN, _RUN), _RUN)
        maxima = tl.full((BLOCK,), _HIDDEN, tl.float32)
        for first in range(0, tl.cdiv(length, stride), BLOCK):
            maxima = tl.maximum(maxima, _read(row, first * stride + sample, length, branch, ALIGNED))
        # A little under the middle of k and BLOCK, since a maximum can hide a second score.
        wanted = tl.where(stride == 1, k, (k + BLOCK) * 28 // (64 * _SAMPLED))
        floor = _search(maxima, wanted, wanted // 6)
    return floor


@triton.jit
def _list(
    row: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    branch: tl.tuple,
    floor: tl.tensor,
    listed: tl.tensor,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
    READ: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Returns how many positions from `begin` to `end` reach the floor, and lists them if they are at most BLOCK."""
    bitmap, words, count = listed + BLOCK, tl.arange(0, _WORDS), 0
    for start in range(begin, end, _SPAN):
        span = tl.minimum(end - start, _SPAN)
        tl.debug_barrier()  # the last bitmap and list have been read
        for first in tl.range(0, span, READ, num_stages=STAGES):
            position = tl.multiple_of(start + first, READ) + tl.arange(0, READ)
            reaches = tl.reshape(_read(row, position, end, branch, ALIGNED), (READ // 4, 4)) >= floor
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
def _join(counts: tl.tensor, parts: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where each entry of a row's list lies among the lists of its parts, and the entries' count."""
    lanes = tl.arange(0, BLOCK)
    entries, total = lanes, 0
    for part in tl.static_range(_MOST_PARTS):
        count = tl.load(counts + part, part < parts, 0)
        total += count
        entries += tl.where(lanes >= total, BLOCK + _WORDS - count, 0)
    return entries, total


@triton.jit
def _select_listed(row: tl.tensor, entries: tl.tensor, count: tl.tensor, k: tl.tensor, picks: tl.tensor) -> tl.tensor:
    """Writes the picks, and returns how many there are."""
    real = tl.arange(0, entries.shape[0]) < count
    places = tl.load(entries, real, 0)
    values = tl.load(row + places, real, _HIDDEN)
    cut = _search(values, k, 0)
    written, _ = _write(picks, places, values, cut, 0, k - tl.sum((values > cut).to(tl.int32), 0))
    return written


@triton.jit
def _select_unlisted(
    row: tl.tensor,
    length: tl.tensor,
    branch: tl.tuple,
    k: tl.tensor,
    floor: tl.tensor,
    picks: tl.tensor,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """The same from the whole row. The k-th best is the least score that fewer than k exceed."""
    low, high, above = _rank(floor), _rank(tl.full((), float("inf"), tl.float32)), 0
    while low < high:
        middle = _midpoint(low, high)
        counts = tl.zeros((_STEP,), tl.int32)
        for first in range(0, length, _STEP):
            counts += (_read(row, first + tl.arange(0, _STEP), length, branch, ALIGNED) > _ranked(middle)).to(tl.int32)
        count = tl.sum(counts, 0)
        low, high = tl.where(count < k, low, middle + 1), tl.where(count < k, middle, high)
        above = tl.where(count < k, count, above)
    written, ties = 0, k - above
    for first in range(0, length, _STEP):
        values = _read(row, first + tl.arange(0, _STEP), length, branch, ALIGNED)
        written, ties = _write(picks, first + tl.arange(0, _STEP), values, _ranked(high), written, ties)
    return written


@triton.jit
def _search(values: tl.tensor, k: tl.tensor, slack: tl.tensor) -> tl.tensor:
    """A cut that k to k + slack values reach, or failing that the k-th best, or the lowest if fewer can be picked."""
    real = values >= _LOWEST
    low, high = _rank(tl.min(tl.where(real, values, float("inf")), 0)), _rank(tl.max(values, 0))
    at_low, past_high, steps = tl.sum(real.to(tl.int32), 0), 0, 0
    low = tl.where(at_low <= k, _rank(tl.full((), _LOWEST, tl.float32)), low)
    while (low < high) & (at_low > k + slack):
        # Two probes, on either side of where the count should be if its logarithm is linear in the cut, as in a tail.
        share = (_log(at_low) - _log(k + slack // 2)) / (_log(at_low) - _log(past_high))
        start, span = _ranked(low), _ranked(high) - _ranked(low)
        under, over = _rank(start + 0.75 * share * span), _rank(start + (0.75 * share + 0.25) * span)
        under = tl.where(steps < _GUESSES, tl.minimum(tl.maximum(under, low + 1), high), _midpoint(low, high) + 1)
        over = tl.minimum(tl.maximum(over, under), high)
        counts = tl.sum((values >= _ranked(under)).to(tl.int32) + tl.where(values >= _ranked(over), 1 << 16, 0), 0)
        at_under, at_over = counts & 0xFFFF, counts >> 16
        low, at_low = tl.where(at_under >= k, under, low), tl.where(at_under >= k, at_under, at_low)
        low, at_low = tl.where(at_over >= k, over, low), tl.where(at_over >= k, at_over, at_low)
        high, past_high = tl.where(at_over < k, over - 1, high), tl.where(at_over < k, at_over, past_high)
        high, past_high = tl.where(at_under < k, under - 1, high), tl.where(at_under < k, at_under, past_high)
        steps += 1
    return _ranked(low)


@triton.jit
def _log(count: tl.tensor) -> tl.tensor:
    """A float's bits are nearly linear in its logarithm."""
    return (tl.cast(count, tl.float32) + 0.5).to(tl.int32, bitcast=True)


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
def _read(row: tl.tensor, position: tl.tensor, length: tl.tensor, branch: tl.tuple, ALIGNED: tl.constexpr) -> tl.tensor:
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
