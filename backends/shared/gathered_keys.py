"""A prefill's index keys, copied end to end for a library's ragged scoring kernel."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...kernels import visibility
from ...kernels.launch import blocks, launchable
from ...ops import ScoreCall
from . import runs
from .paged_scores import DIM, MOST_SCORES, SPLIT, read_keys

_PREFILL_TOKENS = 32  # of a request, on average
_PROGRAMS_PER_UNIT = 4
_DIM, _KEYS = tl.constexpr(DIM), tl.constexpr(64)


class Keys(NamedTuple):
    codes: Tensor  # fp8 [n, 128]
    scales: Tensor  # NaN for a slot outside the cache
    starts: Tensor  # [tokens]: the range of those that each token scores
    stops: Tensor


def width(call: ScoreCall) -> int:
    return max(1, blocks(call.tokens.limits.capacity, SPLIT)) * SPLIT


def spare_bytes(call: ScoreCall) -> int:
    """The workspace that the copy leaves. It is 0 unless the step is a prefill and the longest contexts would fit."""
    limits, memo = call.tokens.limits, call.tokens.memo
    needed = limits.max_requests * width(call) * (DIM + 4)
    prefill = memo.tokens_each >= _PREFILL_TOKENS and not (limits.trees or memo.batch_invariant)
    return limits.workspace_bytes - needed if prefill and needed <= min(limits.workspace_bytes // 2, MOST_SCORES) else 0


def gather(call: ScoreCall, units: int) -> Keys:
    tokens, cache, index = call.tokens, call.cache, call.cache.index_pages
    assert index is not None
    laid, count = runs.of(tokens, cache.num_slots, tokens.limits.topk), tokens.limits.max_requests * width(call)
    codes, scales = index.new_empty((count, DIM)), index.new_empty(count, dtype=torch.float32)
    _copy_keys[(len(laid.rows), _PROGRAMS_PER_UNIT * units)](
        *(index, index.stride(0), codes, scales, laid.rows, laid.offsets, laid.lengths),
        visibility.facts_of(tokens, cache.num_slots),
        PAGE=cache.page_size,
        SHUFFLED=cache.layout.index_format == "fp8_preshuffled",
    )
    return Keys(codes.view(cache.layout.fp8), scales, laid.starts, laid.stops)


@launchable("index", "page_stride", "codes_out")
def _copy_keys(
    index: tl.tensor,
    page_stride: tl.int64,
    codes_out: tl.tensor,
    scales_out: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    facts: tl.tuple,
    PAGE: tl.constexpr,
    SHUFFLED: tl.constexpr,
) -> None:
    """A program takes a share of one run's keys."""
    run = tl.program_id(0)
    row, offset, length = tl.load(rows + run), tl.load(offsets + run), tl.load(lengths + run)
    for first in range(tl.program_id(1) * _KEYS, length, tl.num_programs(1) * _KEYS):
        position = first + tl.arange(0, _KEYS)
        wanted = position < length
        slot = visibility.locate(facts, row, position, wanted)
        visibility.raise_fault(facts.faults, visibility.SLOT_FAULT, wanted & (slot < 0), row)
        codes, scales = read_keys(index, page_stride, tl.maximum(slot, 0), PAGE, SHUFFLED)
        tl.store(codes_out + (offset + position)[:, None] * _DIM + tl.arange(0, _DIM)[None, :], codes, wanted[:, None])
        tl.store(scales_out + offset + position, tl.where(slot < 0, float("nan"), scales), wanted)
