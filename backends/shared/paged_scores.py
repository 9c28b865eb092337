"""Scores from a library's paged kernel, which takes *groups*: a few tokens that share one read of one list of pages.

A library trusts its pages, and knows nothing of trees. A plan's requests can change under a captured graph, and a slot
table promises no whole pages. So the groups are cut at fixed tokens, and a pass has three launches:

1. `_stage` quantises the queries and lists each group's pages. It flags the tokens that those pages do not serve: one
   in another row of the table than its group's, and one whose pages are broken up or lie outside the cache.
2. The library scores every token.
3. `_mend` scores the flagged tokens again, slot by slot, and hides the other branches of a tree.
"""

import dataclasses
from collections.abc import Callable, Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...contract.tokens import Tokens
from ...devices.target import Target
from ...kernels import fp8, visibility
from ...kernels.launch import blocks, launchable, padded
from ...ops import Problem, ScoreCall, TopkCall
from . import vendor

DIM, LEAST_HEADS, MOST_HEADS = 128, 32, 64
SPLIT = 256  # libraries write whole blocks of this many scores
MOST_SCORES = 1 << 28  # in one call, since some have 32-bit offsets into them
_LONG_REQUEST = 16  # tokens, from which it pays to group them even though some groups will span two requests
_PROGRAMS_PER_UNIT = 3  # as many as its registers hold at once, since most launches of `_mend` have nothing to do
_PAGE_ENTRIES, _SLOT_ENTRIES = 128, 2048  # of a table, in one step of a program
_DIM, _QUERY_ROWS = tl.constexpr(DIM), tl.constexpr(16)
_KEYS, _FLAGS = tl.constexpr(64), tl.constexpr(1024)


@dataclasses.dataclass(frozen=True, eq=False)
class PagedScorer:
    """`lengths` is int32 [groups, size]. A row counts up by one, as a chain's does, but is never below 1."""

    # From queries [groups, size, heads, 128], keys, weights, lengths, pages, the schedule and the width: the scores.
    score: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, int], Tensor]
    schedule: Callable[[Tensor, int], Tensor] | None  # from the lengths and the page size
    sizes: Callable[[int], tuple[int, ...]]  # from the padded heads: the tokens that a group may have, ascending
    most_groups: int  # in one call
    target: Target

    def __call__(self, call: ScoreCall) -> Iterator[TopkCall]:
        tokens, cache, count = call.tokens, call.cache, call.num_tokens
        heads, page, index = padded(call.index_q.shape[1], LEAST_HEADS), cache.page_size, cache.index_pages
        assert index is not None
        size = self._group_size(tokens, heads)
        width = max(1, blocks(tokens.limits.capacity + size - 1, SPLIT)) * SPLIT
        room = min(tokens.limits.workspace_bytes // 4, MOST_SCORES) // (size * width + width // page)
        if not room and size > 1:
            size, width = 1, max(1, blocks(tokens.limits.capacity, SPLIT)) * SPLIT
        step = size * blocks(blocks(count, size), blocks(count, size * max(1, min(room, self.most_groups))))
        kept = None
        # A plan that serves many sizes of call would have to keep a schedule for each.
        if self.schedule and count == tokens.limits.max_tokens:
            kept = tokens.memo.get(tokens, self._schedules, cache.num_slots, page, size, step)
        for number, rows in enumerate(vendor.chunks(count, step)):
            queries, weights, lengths, pages, flags = self._stage(call, rows, heads, size, width)
            schedule = kept[number] if kept else self.schedule and self.schedule(lengths, page)
            codes, keys = queries.view(cache.layout.fp8), index.unflatten(1, (page, 1, -1))
            scores = self.score(codes, keys, weights, lengths, pages, schedule, width)[: len(flags)]
            self._mend(call, rows.start, scores, queries, weights, flags)
            done = last_takes_padding(call, scores, rows.start)
            del scores
            yield done
            done.scores = weights  # frees them, so that the library's next scores take their place

    def _group_size(self, tokens: Tokens, heads: int) -> int:
        """Any size is right. The best is one that the requests' tokens fill."""
        if tokens.memo.batch_invariant:
            return 1
        each, sizes = tokens.memo.tokens_each, self.sizes(heads)
        if each >= _LONG_REQUEST:
            return max(size for size in sizes if size * heads <= 128)
        return max(size for size in sizes if size == 1 or (each and each % size == 0))

    def _schedules(self, tokens: Tokens, cache_slots: int, page: int, size: int, step: int) -> tuple[Tensor, ...]:
        assert self.schedule
        count = tokens.limits.max_tokens
        lengths = tokens.slots.new_empty((blocks(count, size), size))
        facts = visibility.facts_of(tokens, cache_slots)
        _measure[(len(lengths),)](lengths, facts, count, tokens.limits.topk, SIZE=size, LANES=padded(size), num_warps=1)
        return tuple(self.schedule(part, page) for part in lengths.split(step // size))

    def _stage(self, call: ScoreCall, rows: slice, heads: int, size: int, width: int) -> tuple[Tensor, ...]:
        tokens, layout, count = call.tokens, call.cache.layout, rows.stop - rows.start
        groups = blocks(count, size)
        columns = _SLOT_ENTRIES // layout.page_size if tokens.limits.page_size == 1 else _PAGE_ENTRIES
        parts = max(
            1, min(blocks(width // layout.page_size, columns), _PROGRAMS_PER_UNIT * self.target.units // groups)
        )
        new = tokens.slots.new_empty
        queries = new((groups, size, heads, DIM), dtype=torch.uint8)
        weights, flags = new((groups * size, heads), dtype=torch.float32), new((count, parts), dtype=torch.int8)
        lengths, pages = new((groups, size)), new((groups, width // layout.page_size))
        _stage[(groups * parts + groups * size * heads // _QUERY_ROWS.value,)](
            *(call.index_q, *call.index_q.stride()[:2], call.weights, *call.weights.stride(), call.index_q.shape[1]),
            *(queries, weights, lengths, pages, pages.stride(0), flags, parts),
            *(visibility.facts_of(tokens, call.cache.num_slots), rows.start, rows.stop, tokens.limits.topk),
            SIZE=size,
            LANES=padded(size),
            HEADS=heads,
            PAGE=layout.page_size,
            COLUMNS=columns,
            HADAMARD=layout.hadamard,
            FNUZ=layout.fp8 == torch.float8_e4m3fnuz,
        )
        return queries, weights, lengths, pages, flags

    def _mend(
        self, call: ScoreCall, first: int, scores: Tensor, queries: Tensor, weights: Tensor, flags: Tensor
    ) -> None:
        index, layout = call.cache.index_pages, call.cache.layout
        assert index is not None
        _mend[(_PROGRAMS_PER_UNIT * self.target.units,)](
            *(scores, scores.stride(0), flags, *flags.shape, queries, weights, index, index.stride(0)),
            *(visibility.facts_of(call.tokens, call.cache.num_slots), first, call.tokens.limits.topk),
            HEADS=weights.shape[1],
            PAGE=layout.page_size,
            SHUFFLED=layout.index_format == "fp8_preshuffled",
            FNUZ=layout.fp8 == torch.float8_e4m3fnuz,
        )


def objections(problem: Problem) -> list[str]:
    config, cache, plan = problem.config, problem.cache, problem.plan
    assert config and cache and plan
    whole_pages = plan.page_size == cache.page_size
    return vendor.unmet(
        [
            (cache.fp8 == problem.target.fp8, f"needs {problem.target.fp8}, not {cache.fp8}"),
            (config.index_dim == DIM, f"needs an index_dim of {DIM}"),
            (config.index_heads <= MOST_HEADS, f"needs at most {MOST_HEADS} index heads"),
            (whole_pages or not problem.batch_invariant, "is batch-invariant only with a table of the cache's pages"),
        ]
    )


def last_takes_padding(call: ScoreCall, scores: Tensor, first: int) -> TopkCall:
    """The pass that holds the scores of the tokens from `first` on. The last pass takes the padding rows too."""
    dense = call.dense(scores, first)
    return dataclasses.replace(dense, out=call.out[first:]) if first + len(scores) == call.num_tokens else dense


@triton.jit
def _group(
    facts: tl.tuple, first: tl.tensor, stop: tl.tensor, topk: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A group follows the row of its longest token, which is its length. Also, by lane: the length that the library
    gets, whether the token needs scores, and whether it is in another row."""
    lane = tl.arange(0, LANES)
    given = (lane < SIZE) & (first + lane < stop)
    needed, rows = (
        visibility.scored_length(facts, first + lane, given, topk),
        tl.load(facts.rows + first + lane, given, 0),
    )
    longest = tl.max(needed)
    row = tl.max(tl.where(needed == longest, rows, 0))
    scored, later = needed > 0, SIZE - 1 - lane
    last = tl.max(tl.where(scored & (rows == row), needed + later, 1))
    return row, longest, tl.maximum(last - later, 1), scored, rows != row


@launchable()
def _measure(
    lengths_out: tl.tensor, facts: tl.tuple, stop: tl.int32, topk: tl.int32, SIZE: tl.constexpr, LANES: tl.constexpr
) -> None:
    """A program takes one group."""
    first, lane = tl.program_id(0) * SIZE, tl.arange(0, LANES)
    _row, _longest, lengths, _scored, _stray = _group(facts, first, stop, topk, SIZE, LANES)
    tl.store(lengths_out + first + lane, lengths, lane < SIZE)


@launchable("queries", "token_stride", "head_stride", "codes_out")
def _stage(
    queries: tl.tensor,
    token_stride: tl.int64,
    head_stride: tl.int64,
    weights: tl.tensor,
    weight_token_stride: tl.int64,
    weight_head_stride: tl.int64,
    real_heads: tl.int32,
    codes_out: tl.tensor,
    weights_out: tl.tensor,
    lengths_out: tl.tensor,
    pages_out: tl.tensor,
    pages_stride: tl.int64,
    flags_out: tl.tensor,
    parts: tl.int32,
    facts: tl.tuple,
    first: tl.int32,
    stop: tl.int32,
    topk: tl.int32,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    COLUMNS: tl.constexpr,
    HADAMARD: tl.constexpr,
    FNUZ: tl.constexpr,
) -> None:
    """The first programs each take a share of one group's pages, and the others some query heads."""
    listers = tl.cdiv(stop - first, SIZE) * parts
    if tl.program_id(0) < listers:
        group, part, lane = tl.program_id(0) // parts, tl.program_id(0) % parts, tl.arange(0, LANES)
        row, longest, lengths, scored, stray = _group(facts, first + group * SIZE, stop, topk, SIZE, LANES)
        pages, listed = pages_out + group.to(tl.int64) * pages_stride, tl.cdiv(tl.max(lengths * (lane < SIZE)), PAGE)
        flaws = tl.zeros((COLUMNS,), tl.int32)
        for start in range(part * COLUMNS, listed, parts * COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            seen = column * PAGE < longest
            slot = visibility.locate(facts, row, column * PAGE, seen)
            flaws |= (seen & ((slot < 0) | (slot % PAGE != 0))).to(tl.int32)
            if facts.TABLE_PAGE != PAGE:
                offset = tl.arange(0, PAGE)[None, :]
                position = column[:, None] * PAGE + offset
                broken = visibility.locate(facts, row, position, position < longest) != slot[:, None] + offset
                flaws |= tl.max((broken & (position < longest)).to(tl.int32), 1)
            tl.store(pages + column, tl.maximum(slot, 0) // PAGE, column < listed)
        local = group * SIZE + lane
        tl.store(lengths_out + local, lengths, (lane < SIZE) & (part == 0))
        flagged = scored & tl.where(stray, part == 0, tl.max(flaws) > 0)
        tl.store(flags_out + local * parts + part, flagged.to(tl.int8), (lane < SIZE) & (first + local < stop))
    else:
        index = (tl.program_id(0) - listers).to(tl.int64) * _QUERY_ROWS + tl.arange(0, _QUERY_ROWS)
        token, head, dims = first + index // HEADS, index % HEADS, tl.arange(0, _DIM)[None, :]
        real = (token < stop) & (head < real_heads)
        values = tl.load(queries + (token * token_stride + head * head_stride)[:, None] + dims, real[:, None], 0.0)
        weight = tl.load(weights + token * weight_token_stride + head * weight_head_stride, real, 0.0)
        codes, scales = fp8.quantise_index(values, HADAMARD, FNUZ)
        tl.store(codes_out + index[:, None] * _DIM + dims, codes)
        tl.store(weights_out + index, weight.to(tl.float32) * scales)


@launchable("codes", "index", "page_stride")
def _mend(
    scores: tl.tensor,
    scores_stride: tl.int64,
    flags: tl.tensor,
    count: tl.int32,
    parts: tl.int32,
    codes: tl.tensor,
    weights: tl.tensor,
    index: tl.tensor,
    page_stride: tl.int64,
    facts: tl.tuple,
    first: tl.int32,
    topk: tl.int32,
    HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    SHUFFLED: tl.constexpr,
    FNUZ: tl.constexpr,
) -> None:
    """All programs share each flagged token, _KEYS keys at a time. Usually there is none."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    if facts.TREES:
        for own in range(program, count, programs):
            prefix = tl.load(facts.prefixes + first + own)
            node = prefix + tl.arange(0, 64)
            hidden = ~visibility.on_branch(node, prefix, tl.load(facts.ancestors + first + own))
            hidden &= node < visibility.scored_length(facts, first + own, True, topk)
            tl.store(scores + own * scores_stride + node, float("-inf"), hidden)
    for start in range(0, count * parts, _FLAGS):
        entry = start + tl.arange(0, _FLAGS)
        flagged, done = tl.load(flags + entry, entry < count * parts, 0) != 0, -1
        for _ in range(tl.sum(flagged.to(tl.int32))):  # several parts may have flagged one token
            local = tl.min(tl.where(flagged & (entry >= (done + 1) * parts), entry, count * parts)) // parts
            done, given = local, local < count
            token, head, dims = first + local, local * HEADS + tl.arange(0, HEADS), tl.arange(0, _DIM)
            length, row = visibility.scored_length(facts, token, given, topk), tl.load(facts.rows + token, given, 0)
            query = fp8.decode(tl.load(codes + head[None, :] * _DIM + dims[:, None], given, 0), FNUZ, True)
            weight, branch = tl.load(weights + head, given, 0.0), visibility.branch_of(facts, token, given)
            # Short contexts start at different programs.
            for block in range((program + local * 61) % programs * _KEYS, length, programs * _KEYS):
                position = block + tl.arange(0, _KEYS)
                wanted = position < length
                if facts.TREES:
                    wanted &= visibility.on_branch(position, branch[0], branch[1])
                slot = visibility.locate(facts, row, position, wanted)
                visibility.raise_fault(facts.faults, visibility.SLOT_FAULT, wanted & (slot < 0), row)
                keys, scales = read_keys(index, page_stride, tl.maximum(slot, 0), PAGE, SHUFFLED)
                products = tl.dot(fp8.decode(keys, FNUZ, True), query)
                sums = tl.where(
                    slot < 0, float("-inf"), tl.sum(tl.maximum(products, 0.0) * weight[None, :], 1) * scales
                )
                tl.store(scores + local * scores_stride + position, sums, position < length)


@triton.jit
def read_keys(
    index: tl.tensor, page_stride: tl.tensor, slot: tl.tensor, PAGE: tl.constexpr, SHUFFLED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The codes [slots, 128] and the scales of slots inside the cache."""
    pages = index + (slot // PAGE).to(tl.int64) * page_stride
    codes = tl.load(pages[:, None] + fp8.key_bytes(slot % PAGE, tl.arange(0, _DIM), _DIM, SHUFFLED))
    return codes, tl.load((pages + PAGE * _DIM).to(tl.pointer_type(tl.float32)) + slot % PAGE)
