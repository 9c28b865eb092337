"""aiter's scores: from the pages for a few tokens a request, and from a gathered copy of the keys for a prefill."""

from collections.abc import Callable, Iterator
from typing import Any

import triton.language as tl
from torch import Tensor

from ...devices.target import Target
from ...kernels.launch import launchable, padded
from ...kernels.quantise import quantise_queries
from ...kernels.settings import Settings
from ...ops import Problem, ScoreCall, TopkCall
from ..shared import gathered_keys, paged_scores, vendor
from ..shared.paged_scores import MOST_SCORES

_SHUFFLED_PAGES = (16, 32, 64, 128, 256)
_PARTS = 16  # programs that share a row of scores
_SCORES = tl.constexpr(1024)  # copied at once


def objections(problem: Problem) -> list[str]:
    cache, placement = problem.cache, problem.placement
    assert cache and placement
    shuffled = cache.index_format == "fp8_preshuffled"
    return paged_scores.objections(problem) + vendor.unmet(
        [
            (
                cache.index_format != "fp8" or cache.page_size == 1,
                f"would misread unshuffled pages of {cache.page_size}: use 'fp8_preshuffled', or a page_size of 1",
            ),
            (not shuffled or cache.page_size in _SHUFFLED_PAGES, "needs a page_size that is a power of two"),
            (not shuffled or placement.index_alignment == 16, "needs pages on 16-byte boundaries"),
            (not problem.batch_invariant, "chooses its kernel by the size of the batch"),
            ("index" not in placement.far, "needs index keys within 2 GiB, as its offsets are 32-bit"),
        ]
    )


class Scorer:
    def __init__(
        self, paged: Callable[..., Any], ragged: Callable[..., Tensor], target: Target, settings: Settings
    ) -> None:
        self._paged_kernel, self._ragged_kernel, self._settings = paged, ragged, settings
        # It reads the keys again for each token of a request, so groups would gain nothing.
        self._paged = paged_scores.PagedScorer(self._from_pages, None, lambda heads: (1,), MOST_SCORES, target)

    def __call__(self, call: ScoreCall) -> Iterator[TopkCall]:
        room = gathered_keys.spare_bytes(call)
        return self._from_copy(call, room) if room else self._paged(call)

    def _from_pages(
        self, queries: Tensor, keys: Tensor, weights: Tensor, lengths: Tensor, pages: Tensor, _: object, width: int
    ) -> Tensor:
        scores, page = weights.new_empty((len(weights), width)), keys.shape[1]
        self._paged_kernel(
            *(queries, keys, weights, scores, lengths.view(-1), pages, width),
            Preshuffle=page > 1,
            KVBlockSize=page,
            ChunkK=paged_scores.SPLIT,
            TotalCuCount=self._settings.units,
        )
        return scores

    def _from_copy(self, call: ScoreCall, room: int) -> Iterator[TopkCall]:
        codes, weights = quantise_queries(self._settings, call, padded(call.index_q.shape[1], paged_scores.LEAST_HEADS))
        queries, keys = codes.view(call.cache.layout.fp8), gathered_keys.gather(call, self._settings.units)
        width = gathered_keys.width(call)
        step = max(1, min(room // 4, MOST_SCORES) // (len(keys.codes) + width))
        scratch = weights.new_empty((min(step, call.num_tokens), width))
        for rows in vendor.chunks(call.num_tokens, step):
            ranges = keys.starts[rows], keys.stops[rows]
            wide = self._ragged_kernel(queries[rows], *keys[:2], weights[rows], *ranges, clean_logits=False)
            scores = scratch[: len(wide)]
            _align[(len(wide), _PARTS)](wide, wide.stride(0), *ranges, keys.scales, scores, width)
            del wide  # so that its next scores take their place
            yield paged_scores.last_takes_padding(call, scores, rows.start)


@launchable()
def _align(
    wide: tl.tensor,
    wide_stride: tl.int64,
    starts: tl.tensor,
    stops: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    out_stride: tl.int64,
) -> None:
    """A program takes a share of one token's scores, and moves them from its request's columns to the first ones."""
    token = tl.program_id(0).to(tl.int64)
    start, stop = tl.load(starts + token), tl.load(stops + token)
    for first in range(start + tl.program_id(1) * _SCORES, stop, tl.num_programs(1) * _SCORES):
        column = first + tl.arange(0, _SCORES)
        scores, scale = (
            tl.load(wide + token * wide_stride + column, column < stop),
            tl.load(scales + column, column < stop),
        )
        tl.store(
            out + token * out_stride + column - start, tl.where(scale == scale, scores, float("-inf")), column < stop
        )
