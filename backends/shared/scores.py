"""What goes before and after a library's scores.

A plan's requests can change under a captured graph, so each token goes in as a request of its own. A library trusts its
table and knows nothing of trees. So one launch before it copies the checked pages, and one after it hides what a token
may not see.
"""

import triton.language as tl
from torch import Tensor

from ...kernels import visibility
from ...kernels.launch import launchable
from ...ops import ScoreCall, TopkCall


def checked_pages(call: ScoreCall, rows: slice, width: int) -> tuple[Tensor, Tensor]:
    """Each token's pages, all inside the cache, and its length: 1 if it needs no scores, since 0 is often fatal."""
    tokens, count, page = call.tokens, rows.stop - rows.start, call.tokens.shape.page_size
    pages, lengths = (tokens.slots.new_empty((count, columns)) for columns in (width // page, 1))
    _copy_pages[(count,)](
        *(pages, pages.stride(0), lengths, rows.start, tokens.table, tokens.table.stride(0), tokens.rows),
        *(tokens.slots, tokens.positions, tokens.visible, tokens.shape.topk, call.cache.num_slots),
        PAGE=page,
    )
    return pages, lengths


def finished(call: ScoreCall, scores: Tensor, lengths: Tensor, first: int) -> TopkCall:
    """The pass that holds the scores of the tokens from `first` on. The last pass takes the padding rows too."""
    tokens = call.tokens
    _hide[(len(scores),)](
        *(scores, scores.stride(0), lengths, first, tokens.table, tokens.table.stride(0), tokens.rows),
        *(tokens.prefixes, tokens.ancestors, tokens.faults, call.cache.num_slots),
        PAGE=tokens.shape.page_size,
        TREES=tokens.shape.trees,
    )
    dense = call.dense(scores, first)
    return dense._replace(out=call.out[first:]) if first + len(scores) == call.num_tokens else dense


@launchable()
def _copy_pages(
    pages_out: tl.tensor,
    pages_stride: tl.int64,
    lengths_out: tl.tensor,
    first: tl.int32,
    table: tl.tensor,
    table_stride: tl.int64,
    table_rows: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    visible: tl.tensor,
    topk: tl.int32,
    cache_slots: tl.int32,
    PAGE: tl.constexpr,
) -> None:
    """A program takes one token."""
    local = tl.program_id(0).to(tl.int64)
    token = first + local
    scored = visibility.is_live(tl.load(slots + token), cache_slots) & (tl.load(positions + token) >= topk)
    length = tl.where(scored, tl.load(visible + token), 1)
    tl.store(lengths_out + local, length)
    table_row = table + tl.load(table_rows + token).to(tl.int64) * table_stride
    for start in range(0, tl.cdiv(length, PAGE), 1024):
        column = start + tl.arange(0, 1024)
        used = column * PAGE < length
        slot = visibility.locate(table_row, column * PAGE, used & scored, PAGE, cache_slots)
        tl.store(pages_out + local * pages_stride + column, tl.maximum(slot, 0) // PAGE, used)


@launchable()
def _hide(
    scores: tl.tensor,
    scores_stride: tl.int64,
    lengths: tl.tensor,
    first: tl.int32,
    table: tl.tensor,
    table_stride: tl.int64,
    table_rows: tl.tensor,
    prefixes: tl.tensor,
    ancestors: tl.tensor,
    faults: tl.tensor,
    cache_slots: tl.int32,
    PAGE: tl.constexpr,
    TREES: tl.constexpr,
) -> None:
    """A program takes one token, and writes -inf over pages outside the cache and over other branches of its tree."""
    local = tl.program_id(0).to(tl.int64)
    token, row, length = first + local, scores + local * scores_stride, tl.load(lengths + local)
    length = tl.where(length > 1, length, 0)
    table_row = table + tl.load(table_rows + token).to(tl.int64) * table_stride
    for start in range(0, length, 1024 * PAGE):
        position = start + tl.arange(0, 1024) * PAGE
        lost = (position < length) & (visibility.locate(table_row, position, position < length, PAGE, cache_slots) < 0)
        if tl.max(lost.to(tl.int32)) > 0:
            visibility.raise_fault(faults, visibility.SLOT_FAULT, lost, tl.load(table_rows + token))
            for offset in range(PAGE):
                tl.store(row + position + offset, float("-inf"), lost)
    if TREES:
        prefix = tl.load(prefixes + token)
        node = prefix + tl.arange(0, 64)
        off_branch = ~visibility.on_branch(node, prefix, tl.load(ancestors + token))
        tl.store(row + node, float("-inf"), (node < length) & off_branch)
