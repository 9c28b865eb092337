"""Exact top-k from a library's, which ranks raw bits and fills every row.

One launch before it copies the scores with NaN as -inf and -0.0 as 0.0, and one after it drops the picks of -inf.
"""

from collections.abc import Callable

import triton.language as tl
from torch import Tensor

from ...kernels import visibility
from ...kernels.launch import blocks, launchable
from ...ops import Problem, TopkCall
from . import vendor

MOST_PICKS = 2048
_BLOCK, _MOST_PARTS = 2048, 16

# From contiguous scores, each row's start (always 0) and length, and k: ascending picks, ties to the lower position.
Select = Callable[[Tensor, Tensor, Tensor, int], Tensor]


def objections(problem: Problem) -> list[str]:
    return vendor.unmet(
        [
            (not problem.packed, "does not read packed scores"),
            (problem.width <= MOST_PICKS, f"needs a k of at most {MOST_PICKS}"),
        ]
    )


def topk(select: Select, call: TopkCall) -> None:
    tokens, k = call.tokens, call.out.shape[1]
    rows, width = min(len(call.lengths), len(call.out)), call.scores.shape[1]
    if not rows:
        call.out.fill_(-1)
        return
    # Whole vectors in each row let it use its widest loads.
    scores = call.scores.new_empty((rows, blocks(width, 4) * 4))
    lengths, offsets = call.lengths.new_empty(rows), call.lengths.new_empty(rows)
    facts = tokens and visibility.facts_of(tokens, call.cache_slots)
    _clean[(rows, min(blocks(width, _BLOCK), _MOST_PARTS))](
        *(call.scores, call.scores.stride(0), width, call.lengths, scores, scores.stride(0), lengths, offsets),
        *(facts, call.first_token, k),
        TREES=tokens is not None and tokens.limits.trees,
        BLOCK=_BLOCK,
    )
    picks = select(scores, offsets, lengths, k)
    _compact[(len(call.out),)](picks, rows, k, scores, scores.stride(0), call.out, call.out.stride(0), K=MOST_PICKS)


@launchable("scores_out", "out_stride")
def _clean(
    scores: tl.tensor,
    stride: tl.int64,
    width: tl.int32,
    lengths: tl.tensor,
    scores_out: tl.tensor,
    out_stride: tl.int64,
    lengths_out: tl.tensor,
    offsets_out: tl.tensor,
    facts: tl.tuple,
    first_token: tl.int32,
    k: tl.int32,
    TREES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes a share of one row's blocks."""
    row = tl.program_id(0).to(tl.int64)
    length, token = tl.minimum(tl.maximum(tl.load(lengths + row), 0), width), first_token + row
    readable = length
    if facts is not None:
        length = tl.where(visibility.seen_length(facts, token, True) > 0, length, 0)
        readable = tl.where(tl.load(facts.positions + token) < k, 0, length)
    if tl.program_id(1) == 0:
        tl.store(lengths_out + row, length)
        tl.store(offsets_out + row, 0)
    for start in range(tl.program_id(1) * BLOCK, length, tl.num_programs(1) * BLOCK):
        position = start + tl.arange(0, BLOCK)
        values = tl.load(scores + row * stride + position, position < readable, 0.0)
        allowed = values == values
        if TREES:
            allowed &= visibility.on_branch(position, tl.load(facts.prefixes + token), tl.load(facts.ancestors + token))
        values = tl.where(values.to(tl.int32, bitcast=True) << 1 == 0, 0.0, values)
        tl.store(scores_out + row * out_stride + position, tl.where(allowed, values, float("-inf")), position < length)


@launchable()
def _compact(
    picks: tl.tensor,
    rows: tl.int32,
    k: tl.int32,
    scores: tl.tensor,
    scores_stride: tl.int64,
    out: tl.tensor,
    out_stride: tl.int64,
    K: tl.constexpr,
) -> None:
    """A program takes one row of ascending picks."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, K)
    position = tl.load(picks + row * k + column, (row < rows) & (column < k), -1)
    kept = tl.load(scores + row * scores_stride + position, position >= 0, float("-inf")) > float("-inf")
    tl.store(out + row * out_stride + tl.cumsum(kept.to(tl.int32), 0) - 1, position, kept)
    tl.store(out + row * out_stride + column, -1, (column >= tl.sum(kept.to(tl.int32))) & (column < k))
