"""aiter's scores: from the pages for a few tokens a request, and from a gathered copy of the keys for a prefill."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ...contract.formats import INDEX_FORMATS
from ...kernels import fp8, visibility
from ...kernels.launch import blocks, launchable, padded
from ...kernels.quantise import quantise_queries
from ...kernels.settings import Settings
from ...ops import Problem, ScoreCall, TopkCall
from ..shared import vendor
from ..shared.scores import checked_pages, finished

MOST_SCORES = 1 << 28  # in one call, since its offsets into them, and into the table, are 32-bit
_DIM = 128
_CHUNK = 256  # it writes whole blocks of this many scores
_SHUFFLED_PAGES = (16, 32, 64, 128, 256)
_LEAST_HEADS = 32
_PREFILL_TOKENS = 32  # of a request, on average
_PARTS = 16  # programs that share a row of keys or of scores
_KEYS, _SCORES = tl.constexpr(64), tl.constexpr(1024)  # copied at once


def objections(problem: Problem) -> list[str]:
    config, cache, plan, placement = problem.config, problem.cache, problem.plan, problem.placement
    assert config and cache and plan and placement
    shuffled = cache.index_format == "fp8_preshuffled"
    return vendor.unmet(
        [
            (cache.fp8 == problem.target.fp8, f"needs {problem.target.fp8}, not {cache.fp8}"),
            (
                cache.index_format != "fp8" or cache.page_size == 1,
                f"would misread unshuffled pages of {cache.page_size}: use 'fp8_preshuffled', or a page_size of 1",
            ),
            (not shuffled or cache.page_size in _SHUFFLED_PAGES, "needs a page_size that is a power of two"),
            (not shuffled or placement.index_alignment == 16, "needs pages on 16-byte boundaries"),
            (plan.page_size == cache.page_size, "needs a table of the cache's pages, not of slots"),
            (config.index_dim == _DIM, f"needs an index_dim of {_DIM}"),
            (config.index_heads <= 64, "needs at most 64 index heads"),
            (not problem.batch_invariant, "chooses its kernel by the size of the batch"),
            ("index" not in placement.far, "needs index keys within 2 GiB, as its offsets are 32-bit"),
        ]
    )


@dataclasses.dataclass(frozen=True)
class Scorer:
    paged: Callable[..., Any]
    ragged: Callable[..., Tensor]
    settings: Settings

    def __call__(self, call: ScoreCall) -> Iterator[TopkCall]:
        codes, weights = quantise_queries(self.settings, call, padded(call.index_q.shape[1], _LEAST_HEADS))
        width = max(1, blocks(call.tokens.limits.capacity, _CHUNK)) * _CHUNK
        passes = self._from_copy if _gathers(call, width) else self._from_pages
        return passes(call, codes.view(call.cache.layout.fp8), weights, width)

    def _from_pages(self, call: ScoreCall, queries: Tensor, weights: Tensor, width: int) -> Iterator[TopkCall]:
        index, page = call.cache.index_pages, call.cache.page_size
        assert index is not None
        keys = index.unflatten(1, (page, 1, -1))
        step = _tokens_that_fit(call.tokens.limits.workspace_bytes, width + 2 * width // page)
        scratch = weights.new_empty((min(step, call.num_tokens), width))
        for rows in vendor.chunks(call.num_tokens, step):
            pages, lengths = checked_pages(call, rows, width)
            scores = scratch[: len(pages)]
            self.paged(
                *(queries[rows].unsqueeze(1), keys, weights[rows], scores, lengths.view(-1), pages, width),
                Preshuffle=page > 1,
                KVBlockSize=page,
                ChunkK=_CHUNK,
                TotalCuCount=self.settings.units,
            )
            yield finished(call, scores, lengths, rows.start)

    def _from_copy(self, call: ScoreCall, queries: Tensor, weights: Tensor, width: int) -> Iterator[TopkCall]:
        keys, scales, starts, lengths = _gather(call, width)
        # aiter allocates its scores, so two passes' are alive at once.
        step = _tokens_that_fit(call.tokens.limits.workspace_bytes - keys.nbytes - scales.nbytes, 2 * len(keys) + width)
        scratch, stops = weights.new_empty((min(step, call.num_tokens), width)), starts + lengths
        for rows in vendor.chunks(call.num_tokens, step):
            wide = self.ragged(
                queries[rows], keys, scales, weights[rows], starts[rows], stops[rows], clean_logits=False
            )
            scores = scratch[: len(wide)]
            _align[(len(wide), _PARTS)](wide, wide.stride(0), starts[rows], lengths[rows], scores, width)
            yield finished(call, scores, lengths[rows], rows.start)


def _gathers(call: ScoreCall, width: int) -> bool:
    """Whether the plan is for prefills, with room for the longest keys that its table allows."""
    shape, key_bytes = call.tokens.limits, INDEX_FORMATS["fp8"].width(call.cache.config)
    room = min(shape.workspace_bytes // 4, MOST_SCORES)
    is_prefill = shape.max_tokens >= _PREFILL_TOKENS * shape.max_requests
    return is_prefill and shape.max_requests * width * key_bytes <= room


def _tokens_that_fit(room: int, words_each: int) -> int:
    return max(1, min(room // 4, MOST_SCORES) // words_each)


def _gather(call: ScoreCall, width: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The requests' keys and scales end to end, and for each token where its own start and how many it scores."""
    tokens, cache, count, index = call.tokens, call.cache, call.num_tokens, call.cache.index_pages
    assert index is not None
    rows, slots, requests = tokens.rows[:count], tokens.slots[:count], tokens.limits.max_requests
    scored = (slots >= 0) & (slots < cache.num_slots) & (tokens.positions[:count] >= tokens.limits.topk)
    lengths = tokens.visible[:count] * scored
    # A run of tokens with one row of the table shares its keys. Padding after the last request may be one run more.
    run = (rows.diff(prepend=rows[:1]) != 0).cumsum(0).clamp_(max=requests)
    run_rows = rows.new_zeros(requests + 1).scatter_reduce_(0, run, rows, "amax")
    run_lengths = rows.new_zeros(requests + 1).scatter_reduce_(0, run, lengths, "amax")
    run_starts = run_lengths.cumsum(0, dtype=torch.int32) - run_lengths
    keys, scales = index.new_empty((requests * width, _DIM)), index.new_empty(requests * width, dtype=torch.float32)
    _copy_keys[(requests + 1, _PARTS)](
        *(index, index.stride(0), keys, scales, run_rows, run_starts, run_lengths),
        visibility.facts_of(tokens, cache.num_slots),
        PAGE=cache.page_size,
        DIM=_DIM,
    )
    return keys.view(cache.layout.fp8), scales, run_starts[run] * scored, lengths.clamp(min=1)


@launchable("index", "page_stride", "keys_out")
def _copy_keys(
    index: tl.tensor,
    page_stride: tl.int64,
    keys_out: tl.tensor,
    scales_out: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    facts: tl.tuple,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A program takes a share of one run's keys. For a page outside the cache it copies slot 0, to be hidden later."""
    run, dims = tl.program_id(0), tl.arange(0, DIM)
    table_row = tl.load(rows + run)
    start, length = tl.load(starts + run), tl.load(lengths + run)
    for first in range(tl.program_id(1) * _KEYS, length, tl.num_programs(1) * _KEYS):
        position = first + tl.arange(0, _KEYS)
        wanted = position < length
        slot = tl.maximum(visibility.locate(facts, table_row, position, wanted), 0)
        pages = index + (slot // PAGE).to(tl.int64) * page_stride
        keys = tl.load(pages[:, None] + fp8.key_bytes(slot % PAGE, dims, DIM, PAGE > 1))
        scales = tl.load((pages + PAGE * DIM).to(tl.pointer_type(tl.float32)) + slot % PAGE)
        tl.store(keys_out + (start + position)[:, None] * DIM + dims[None, :], keys, wanted[:, None])
        tl.store(scales_out + start + position, scales, wanted)


@launchable()
def _align(
    wide: tl.tensor, wide_stride: tl.int64, starts: tl.tensor, lengths: tl.tensor, out: tl.tensor, out_stride: tl.int64
) -> None:
    """A program takes a share of one token's scores, and moves them from its request's columns to the first ones."""
    token = tl.program_id(0).to(tl.int64)
    source, length = wide + token * wide_stride + tl.load(starts + token), tl.load(lengths + token)
    for first in range(tl.program_id(1) * _SCORES, length, tl.num_programs(1) * _SCORES):
        position = first + tl.arange(0, _SCORES)
        tl.store(out + token * out_stride + position, tl.load(source + position, position < length), position < length)
