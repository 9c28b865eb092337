"""What goes around top-k where not every key competes alike: forced picks, pooled keys and candidate blocks.

`expand` gives a program to each token. `mask` and `rank` edit a pass's scores in place, between scoring and top-k, and
their programs take that pass's rows in turn.
"""

from typing import Any

import triton
import triton.language as tl

from ..contract.schedule import SCORE_TILE
from ..ops import ExpandCall, MaskCall, RankCall, TopkCall
from .launch import blocks, launchable, padded
from .settings import Settings
from .visibility import facts_of, scored_length, seen_length

_TILE = tl.constexpr(SCORE_TILE)
_LARGEST = tl.constexpr(3.4028234663852886e38)
_COLUMNS = 2048  # picks that a program writes at once
_SCORES = 4096  # that a program edits at once
_PROGRAMS = 8  # for each unit


def expand(call: ExpandCall) -> None:
    scored, (rows, width) = call.scored, call.out.shape
    _expand[(rows,)](
        *((None, 0, 0) if scored is None else (scored, scored.stride(0), scored.shape[1])),
        *(call.out, call.out.stride(0), width, call.initial, call.local),
        *(facts_of(call.tokens, call.cache_slots), call.tokens.limits.max_tokens),
        POOL=call.pool,
        COLUMNS=min(padded(width), _COLUMNS),
    )


def mask(settings: Settings, call: MaskCall) -> None:
    within, (programs, scores) = call.within, _pass_of(settings, call.picking)
    assert call.picking.tokens is not None
    length = call.first if within is None else call.picking.tokens.limits.capacity
    parts = max(1, min(blocks(length, _SCORES), settings.units * _PROGRAMS // programs))
    _mask[(programs, parts)](
        *scores,
        *((None, 0, 0) if within is None else (within, within.stride(0), within.shape[1])),
        call.first,
        SIZE=call.block_size,
        BLOCKS=_SCORES // call.block_size,
    )


def rank(settings: Settings, call: RankCall) -> None:
    programs, scores = _pass_of(settings, call.picking)
    _rank[(programs,)](*scores, SIZE=call.block_size, BLOCKS=2 * _SCORES // call.block_size, num_warps=8)


def _pass_of(settings: Settings, call: TopkCall) -> tuple[int, tuple[Any, ...]]:
    """How many programs share the pass's rows, and the arguments by which they find them."""
    assert call.tokens is not None
    rows, index = min(len(call.out), len(call.lengths)), call.pass_index
    if index is None:
        layout: tuple[Any, ...] = None, None, 0, call.scores.stride(0)
    else:
        layout = call.tokens.score_offsets, call.tokens.pass_tokens, index, 0
    found = call.scores, *layout, rows, call.first_token, call.out.shape[1], facts_of(call.tokens, call.cache_slots)
    return max(1, min(rows, settings.units * _PROGRAMS)), found


@launchable()
def _expand(
    scored: tl.tensor,
    scored_stride: tl.int64,
    topk: tl.int32,
    out: tl.tensor,
    out_stride: tl.int64,
    width: tl.int32,
    initial: tl.int32,
    local: tl.int32,
    facts: tl.tuple,
    max_tokens: tl.int32,
    POOL: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    seen = seen_length(facts, token, token < max_tokens)
    tail = tl.maximum(seen - local, 0) // POOL * POOL  # the first row after the keys that may be scored
    takes_all, stop = tail <= initial + topk * POOL, initial
    if scored is not None:
        scored += token * scored_stride
        for first in range(0, topk, COLUMNS):
            key = first + tl.arange(0, COLUMNS)
            stop += POOL * tl.sum((tl.load(scored + key, key < topk, -1) >= 0).to(tl.int32), 0)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        pick = tl.where(column < initial, column, tail + column - stop)
        if scored is not None:
            chosen, member = (column >= initial) & (column < stop), tl.maximum(column - initial, 0)
            pick = tl.where(chosen, tl.load(scored + member // POOL, chosen, 0) * POOL + member % POOL, pick)
        pick = tl.where(takes_all, column, pick)
        tl.store(out + token * out_stride + column, tl.where(pick < seen, pick, -1), column < width)


@triton.jit
def _own_rows(pass_tokens: tl.tensor, pass_index: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's first row, and where the pass ends."""
    start, stop = tl.program_id(0), rows
    if pass_tokens is not None:
        start += tl.load(pass_tokens + pass_index)
        stop = tl.minimum(tl.load(pass_tokens + pass_index + 1), rows)
    return start, stop


@triton.jit
def _row_start(offsets: tl.tensor, stride: tl.tensor, row: tl.tensor) -> tl.tensor:
    return row * stride if offsets is None else tl.load(offsets + row).to(tl.int64) * _TILE


@launchable()
def _mask(
    scores: tl.tensor,
    offsets: tl.tensor,
    pass_tokens: tl.tensor,
    pass_index: tl.int32,
    stride: tl.int64,
    rows: tl.int32,
    first_token: tl.int64,
    topk: tl.int32,
    facts: tl.tuple,
    within: tl.tensor,
    within_stride: tl.int64,
    candidates: tl.int32,
    first_key: tl.int32,
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    start, stop = _own_rows(pass_tokens, pass_index, rows)
    for row in range(start, stop, tl.num_programs(0)):
        own, length = scores + _row_start(offsets, stride, row), scored_length(facts, first_token + row, True, topk)
        if within is None:
            length = tl.minimum(length, first_key)
        for first in range(tl.program_id(1) * BLOCKS, tl.cdiv(length, SIZE), tl.num_programs(1) * BLOCKS):
            block = first + tl.arange(0, BLOCKS)
            key = block[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
            hidden = key < first_key
            if within is not None:
                hidden |= ~_is_listed(within + (first_token + row) * within_stride, candidates, block)[:, None]
            tl.store(own + key, -float("inf"), hidden & (key < length))


@triton.jit
def _is_listed(listed: tl.tensor, count: tl.tensor, block: tl.tensor) -> tl.tensor:
    """By binary search in a list that ascends and then holds -1."""
    below = tl.zeros_like(block)
    span = count
    while span > 0:
        step = (span + 1) // 2
        probe = tl.load(listed + below + step - 1, below + step <= count, -1)
        below += tl.where((probe >= 0) & (probe < block), step, 0)
        span //= 2
    return tl.load(listed + below, below < count, -1) == block


@launchable()
def _rank(
    scores: tl.tensor,
    offsets: tl.tensor,
    pass_tokens: tl.tensor,
    pass_index: tl.int32,
    stride: tl.int64,
    rows: tl.int32,
    first_token: tl.int64,
    topk: tl.int32,
    facts: tl.tuple,
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    start, stop = _own_rows(pass_tokens, pass_index, rows)
    for row in range(start, stop, tl.num_programs(0)):
        own, length = scores + _row_start(offsets, stride, row), scored_length(facts, first_token + row, True, topk)
        count = tl.cdiv(length, SIZE)
        for first in range(0, count, BLOCKS):
            block = first + tl.arange(0, BLOCKS)
            key = block[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
            values = tl.load(own + key, key < length, -float("inf"))
            best = tl.minimum(tl.max(tl.where(values == values, values, -float("inf")), 1), _LARGEST)
            tl.debug_barrier()  # the first blocks' results go where their own scores were
            tl.store(own + block, tl.where(block == count - 1, float("inf"), best), block < count)
