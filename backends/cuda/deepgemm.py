"""DeepGEMM's scores on Hopper and Blackwell: from the pages, or for a prefill from a gathered copy of the keys."""

import functools
import os
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from ...devices.target import Target
from ...errors import UnsupportedError
from ...kernels.launch import padded
from ...kernels.quantise import quantise_queries
from ...kernels.settings import Settings
from ...ops import Kernel, Kernels, Problem, ScoreCall, TopkCall
from ..shared import gathered_keys, paged_scores, vendor
from . import toolkit

_MOST_GROUPS = 256  # in one call: on Hopper it compiles its scheduler again for each multiple of 32
_BLOCK_HEADS = 128  # the query heads that its ragged kernel gives one multiprocessor, with all of their keys
_SHORT_TABLE = 4096  # positions, whose scores take that kernel little longer than its launch


def load(target: Target) -> Kernels:
    library = vendor.library("deep_gemm")
    if not hasattr(library, "fp8_fp4_paged_mqa_logits"):
        raise UnsupportedError("this DeepGEMM has no fp8_fp4_paged_mqa_logits")
    if os.environ.get("DG_JIT_USE_NVRTC", "0") == "0":
        toolkit.require_nvcc("DG_JIT_NVCC_COMPILER")
    sizes = tuple(range(1, 9)) if toolkit.is_blackwell(target) else (1, 2)
    calls = functools.partial(_from_pages, library), functools.partial(_schedule, library)
    paged = paged_scores.PagedScorer(*calls, lambda heads: sizes, _MOST_GROUPS, target)
    return {"score": Kernel(functools.partial(score, library, paged), objections, index_formats=("fp8",))}


def objections(problem: Problem) -> list[str]:
    assert problem.cache and problem.placement
    pages = (32, 64) if toolkit.is_blackwell(problem.target) else (64,)
    return paged_scores.objections(problem) + vendor.unmet(
        [
            (problem.cache.page_size in pages, f"needs a cache with pages of {' or '.join(map(str, pages))}"),
            (problem.placement.index_alignment == 16, "needs pages on 16-byte boundaries"),
        ]
    )


def score(library: ModuleType, paged: paged_scores.PagedScorer, call: ScoreCall) -> Iterator[TopkCall]:
    heads, width = padded(call.index_q.shape[1], paged_scores.LEAST_HEADS), gathered_keys.width(call)
    block = _BLOCK_HEADS // heads
    room, wave = gathered_keys.spare_bytes(call) // (4 * width) // block * block, paged.target.units * block
    # The ragged kernel does not split a token's keys, so it needs tokens enough to fill the card.
    if not room or (width > _SHORT_TABLE and 4 * min(room, call.num_tokens) < 3 * wave):
        return paged(call)
    step = room if room < wave or room >= call.num_tokens else room // wave * wave
    return _from_copy(library, paged.target.units, call, heads, width, step)


def _schedule(library: ModuleType, lengths: Tensor, page: int) -> Tensor:
    schedule: Tensor = library.get_paged_mqa_logits_metadata(lengths, page, library.get_num_sms())
    return schedule


def _from_pages(
    library: ModuleType,
    queries: Tensor,
    keys: Tensor,
    weights: Tensor,
    lengths: Tensor,
    pages: Tensor,
    schedule: Tensor | None,
    width: int,
) -> Tensor:
    assert schedule is not None
    if len(schedule) != library.get_num_sms() + 1:  # an engine has since set some multiprocessors aside
        schedule = _schedule(library, lengths, keys.shape[1])
    scores: Tensor = library.fp8_fp4_paged_mqa_logits((queries, None), keys, weights, lengths, pages, schedule, width)
    return scores


def _from_copy(
    library: ModuleType, units: int, call: ScoreCall, heads: int, width: int, step: int
) -> Iterator[TopkCall]:
    """It multiplies by a key's scale last, so a slot outside the cache scores NaN, which is never picked."""
    codes, weights = quantise_queries(Settings(units), call, heads)
    queries, keys = codes.view(torch.float8_e4m3fn), gathered_keys.gather(call, units)
    for rows in vendor.chunks(call.num_tokens, step):
        scores = library.fp8_fp4_mqa_logits(
            *((queries[rows], None), (keys.codes, keys.scales), weights[rows], keys.starts[rows], keys.stops[rows]),
            clean_logits=False,
            max_seqlen_k=width,
        )
        done = paged_scores.last_takes_padding(call, scores, rows.start)
        del scores
        yield done
        done.scores = weights  # frees them, so that its next scores take their place
