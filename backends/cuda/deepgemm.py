"""DeepGEMM's paged scores on Hopper."""

import functools
import os
from collections.abc import Iterator
from types import ModuleType

import torch

from ...devices.target import Target
from ...errors import UnsupportedError
from ...kernels.launch import blocks, padded
from ...kernels.quantise import quantise_queries
from ...kernels.settings import Settings
from ...ops import Kernel, Kernels, Problem, ScoreCall, TopkCall
from ..shared import vendor
from ..shared.scores import checked_pages, finished
from . import toolkit

_PAGE, _DIM = 64, 128
_SPLIT = 256  # it writes whole blocks of this many scores
_MOST_TOKENS = 128  # in one call: it compiles its scheduler again for each multiple of 32


def load(target: Target) -> Kernels:
    library = vendor.library("deep_gemm")
    if not hasattr(library, "fp8_fp4_paged_mqa_logits"):
        raise UnsupportedError("this DeepGEMM has no fp8_fp4_paged_mqa_logits")
    if os.environ.get("DG_JIT_USE_NVRTC", "0") == "0":
        toolkit.require_nvcc("DG_JIT_NVCC_COMPILER")
    return {
        "score": Kernel(functools.partial(score, library, Settings(target.units)), objections, index_formats=("fp8",))
    }


def objections(problem: Problem) -> list[str]:
    config, cache, plan, placement = problem.config, problem.cache, problem.plan, problem.placement
    assert config and cache and plan and placement
    return vendor.unmet(
        [
            (cache.fp8 == torch.float8_e4m3fn, "needs e4m3fn"),
            (config.index_dim == _DIM, f"needs an index_dim of {_DIM}"),
            (config.index_heads <= 64, "needs at most 64 index heads"),
            (cache.page_size == plan.page_size == _PAGE, f"needs a cache and a table with pages of {_PAGE}"),
            (placement.index_alignment == 16, "needs pages on 16-byte boundaries"),
        ]
    )


def score(library: ModuleType, settings: Settings, call: ScoreCall) -> Iterator[TopkCall]:
    tokens, index, heads = call.tokens, call.cache.index_pages, padded(call.index_q.shape[1], 32)
    assert index is not None
    codes, weights = quantise_queries(settings, call, heads)
    queries = codes.view(torch.float8_e4m3fn).unsqueeze(1)
    keys = index.unflatten(1, (_PAGE, 1, -1))
    width = max(1, blocks(tokens.limits.capacity, _SPLIT)) * _SPLIT
    # DeepGEMM allocates the scores, so two passes' are alive at once.
    step = max(1, min(_MOST_TOKENS, tokens.limits.workspace_bytes // (2 * 4 * (width + width // _PAGE))))
    for rows in vendor.chunks(call.num_tokens, step):
        pages, lengths = checked_pages(call, rows, width)
        schedule = library.get_paged_mqa_logits_metadata(lengths, _PAGE, library.get_num_sms())
        scores = library.fp8_fp4_paged_mqa_logits(
            (queries[rows], None), keys, weights[rows], lengths, pages, schedule, width
        )
        yield finished(call, scores, lengths, rows.start)
