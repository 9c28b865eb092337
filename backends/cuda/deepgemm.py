"""DeepGEMM's paged scores on Hopper.

A plan's requests can change under a captured graph, so each token goes in as a request of its own. DeepGEMM trusts its
table, reads out of bounds when every length is 0, and knows nothing of trees. So one launch before it copies the
checked pages, and one after it hides what a token may not see.
"""

import functools
from collections.abc import Iterator
from types import ModuleType

import torch
import triton.language as tl
from torch import Tensor

from ...errors import UnsupportedError
from ...kernels import visibility
from ...kernels.launch import blocks, launchable, padded
from ...kernels.quantise import quantise_queries
from ...kernels.settings import Settings
from ...ops import Kernel, Kernels, Problem, ScoreCall, TopkCall
from ...target import Target
from . import vendor

_PAGE, _DIM = 64, 128
_SPLIT = 256  # it writes whole blocks of this many scores
_MOST_TOKENS = 128  # in one call: it compiles its scheduler again for each multiple of 32


def load(target: Target) -> Kernels:
    library = vendor.library("deep_gemm")
    if not hasattr(library, "fp8_fp4_paged_mqa_logits"):
        raise UnsupportedError("this DeepGEMM has no fp8_fp4_paged_mqa_logits")
    return {"score": Kernel(functools.partial(score, library, Settings(target.units)), objections, vendor.never)}


def objections(problem: Problem) -> list[str]:
    config, cache, plan = problem.config, problem.cache, problem.plan
    assert config is not None and cache is not None and plan is not None
    return vendor.unmet(
        [
            (cache.index_format == "fp8" and cache.fp8 == torch.float8_e4m3fn, "needs 'fp8' index keys in e4m3fn"),
            (config.index_dim == _DIM, f"needs an index_dim of {_DIM}"),
            (config.index_heads <= 64, "needs at most 64 index heads"),
            (cache.page_size == plan.page_size == _PAGE, f"needs a cache and a table with pages of {_PAGE}"),
            (cache.index_alignment == 16, "needs pages on 16-byte boundaries"),
        ]
    )


def score(library: ModuleType, settings: Settings, call: ScoreCall) -> Iterator[TopkCall]:
    tokens, index, heads = call.tokens, call.cache._index, padded(call.index_q.shape[1], 32)
    assert index is not None
    codes, weights = quantise_queries(settings, call, heads)
    queries = codes.view(torch.float8_e4m3fn).unsqueeze(1)
    keys = index.as_strided((len(index), _PAGE, 1, _DIM + 4), (index.stride(0), _DIM + 4, _DIM + 4, 1))
    width = max(1, blocks(tokens.shape.capacity, _SPLIT)) * _SPLIT
    # DeepGEMM allocates the scores, so two passes' are alive at once.
    step = max(1, min(_MOST_TOKENS, tokens.shape.workspace_bytes // (2 * 4 * (width + width // _PAGE))))
    for first in range(0, call.num_tokens, step):
        rows = slice(first, min(first + step, call.num_tokens))
        pages, lengths = _checked_pages(call, rows, width)
        schedule = library.get_paged_mqa_logits_metadata(lengths, _PAGE, library.get_num_sms())
        scores = library.fp8_fp4_paged_mqa_logits(
            (queries[rows], None), keys, weights[rows], lengths, pages, schedule, width
        )
        _hide[(len(scores),)](
            *(scores, scores.stride(0), lengths, first, tokens.table, tokens.table.stride(0), tokens.rows),
            *(tokens.prefixes, tokens.ancestors, tokens.faults, call.cache.num_slots),
            TREES=tokens.shape.trees,
        )
        dense = call.dense(scores, first)
        yield dense._replace(out=call.out[first:]) if rows.stop == call.num_tokens else dense


def _checked_pages(call: ScoreCall, rows: slice, width: int) -> tuple[Tensor, Tensor]:
    """Each token's pages, all inside the cache, and its length: 1 if it needs no scores."""
    tokens, count = call.tokens, rows.stop - rows.start
    pages, lengths = (tokens.slots.new_empty((count, columns)) for columns in (width // _PAGE, 1))
    _copy_pages[(count,)](
        *(pages, pages.stride(0), lengths, rows.start, tokens.table, tokens.table.stride(0), tokens.rows),
        *(tokens.slots, tokens.positions, tokens.visible, tokens.shape.topk, call.cache.num_slots),
    )
    return pages, lengths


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
) -> None:
    """A program takes one token."""
    local = tl.program_id(0).to(tl.int64)
    token = first + local
    scored = visibility.is_live(tl.load(slots + token), cache_slots) & (tl.load(positions + token) >= topk)
    length = tl.where(scored, tl.load(visible + token), 1)
    tl.store(lengths_out + local, length)
    table_row = table + tl.load(table_rows + token).to(tl.int64) * table_stride
    for start in range(0, tl.cdiv(length, 64), 1024):
        column = start + tl.arange(0, 1024)
        used = column * 64 < length
        slot = visibility.locate(table_row, column * 64, used & scored, 64, cache_slots)
        tl.store(pages_out + local * pages_stride + column, tl.maximum(slot, 0) // 64, used)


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
    TREES: tl.constexpr,
) -> None:
    """A program takes one token, and writes -inf over pages outside the cache and over other branches of its tree."""
    local = tl.program_id(0).to(tl.int64)
    token, row, length = first + local, scores + local * scores_stride, tl.load(lengths + local)
    length = tl.where(length > 1, length, 0)
    table_row = table + tl.load(table_rows + token).to(tl.int64) * table_stride
    for start in range(0, length, 1024 * 64):
        position = start + tl.arange(0, 1024) * 64
        lost = (position < length) & (visibility.locate(table_row, position, position < length, 64, cache_slots) < 0)
        if tl.max(lost.to(tl.int32)) > 0:
            visibility.raise_fault(faults, visibility.SLOT_FAULT, lost)
            for offset in range(64):
                tl.store(row + position + offset, float("-inf"), lost)
    if TREES:
        prefix = tl.load(prefixes + token)
        node = prefix + tl.arange(0, 64)
        off_branch = ~visibility.on_branch(node, prefix, tl.load(ancestors + token))
        tl.store(row + node, float("-inf"), (node < length) & off_branch)
