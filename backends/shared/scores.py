"""What goes before and after a library's scores.

A plan's requests can change under a captured graph, so each token goes in as a request of its own. A library trusts its
table and knows nothing of trees. So one launch before it copies the checked pages, and one after it hides what a token
may not see.
"""

from dataclasses import replace

import triton.language as tl
from torch import Tensor

from ...kernels import visibility
from ...kernels.launch import launchable
from ...ops import ScoreCall, TopkCall


def checked_pages(call: ScoreCall, rows: slice, width: int) -> tuple[Tensor, Tensor]:
    """Each token's pages, all inside the cache, and its length: 1 if it needs no scores, since 0 is often fatal."""
    tokens, count, page = call.tokens, rows.stop - rows.start, call.tokens.limits.page_size
    pages, lengths = (tokens.slots.new_empty((count, columns)) for columns in (width // page, 1))
    facts = visibility.facts_of(tokens, call.cache.num_slots)
    _copy_pages[(count,)](pages, pages.stride(0), lengths, rows.start, facts, tokens.limits.topk)
    return pages, lengths


def finished(call: ScoreCall, scores: Tensor, lengths: Tensor, first: int) -> TopkCall:
    """The pass that holds the scores of the tokens from `first` on. The last pass takes the padding rows too."""
    facts = visibility.facts_of(call.tokens, call.cache.num_slots)
    _hide[(len(scores),)](scores, scores.stride(0), lengths, first, facts)
    dense = call.dense(scores, first)
    return replace(dense, out=call.out[first:]) if first + len(scores) == call.num_tokens else dense


@launchable()
def _copy_pages(
    pages_out: tl.tensor,
    pages_stride: tl.int64,
    lengths_out: tl.tensor,
    first: tl.int32,
    facts: tl.tuple,
    topk: tl.int32,
) -> None:
    """A program takes one token."""
    local = tl.program_id(0).to(tl.int64)
    PAGE: tl.constexpr = facts.TABLE_PAGE
    scored, table_row = visibility.scored_length(facts, first + local, True, topk), tl.load(facts.rows + first + local)
    length = tl.maximum(scored, 1)
    tl.store(lengths_out + local, length)
    for start in range(0, tl.cdiv(length, PAGE), 1024):
        column = start + tl.arange(0, 1024)
        used = column * PAGE < length
        slot = visibility.locate(facts, table_row, column * PAGE, used & (scored > 0))
        tl.store(pages_out + local * pages_stride + column, tl.maximum(slot, 0) // PAGE, used)


@launchable()
def _hide(
    scores: tl.tensor,
    scores_stride: tl.int64,
    lengths: tl.tensor,
    first: tl.int32,
    facts: tl.tuple,
) -> None:
    """A program takes one token, and writes -inf over pages outside the cache and over other branches of its tree."""
    local = tl.program_id(0).to(tl.int64)
    token, row, length = first + local, scores + local * scores_stride, tl.load(lengths + local)
    length = tl.where(length > 1, length, 0)
    table_row = tl.load(facts.rows + token)
    PAGE: tl.constexpr = facts.TABLE_PAGE
    for start in range(0, length, 1024 * PAGE):
        position = start + tl.arange(0, 1024) * PAGE
        lost = (position < length) & (visibility.locate(facts, table_row, position, position < length) < 0)
        if tl.max(lost.to(tl.int32)) > 0:
            visibility.raise_fault(facts.faults, visibility.SLOT_FAULT, lost, table_row)
            for offset in range(PAGE):
                tl.store(row + position + offset, float("-inf"), lost)
    if facts.TREES:
        prefix = tl.load(facts.prefixes + token)
        node = prefix + tl.arange(0, 64)
        off_branch = ~visibility.on_branch(node, prefix, tl.load(facts.ancestors + token))
        tl.store(row + node, float("-inf"), (node < length) & off_branch)
