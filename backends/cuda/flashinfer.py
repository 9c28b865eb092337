"""FlashInfer: its top-k on any card, its scores on sm_100 and sm_103, and its sparse attention on sm_120.

Its sm_90 attention is not offered, as planning that reads lengths on the host. `trtllm.py` has its sm_100 attention.
"""

import functools
import importlib.util
import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...devices.target import Target
from ...errors import UnsupportedError
from ...kernels.launch import padded
from ...ops import AttendCall, Kernel, Kernels, Problem
from ..shared import attend as shared
from ..shared import paged_scores, topk, vendor
from . import toolkit, trtllm

_SHARED_BYTES = 144 << 10  # of its top-k: two lists of 16K candidates, the picks and the histograms
_LOWER_POSITION = 1  # its tie_break
_KEY_PAGES = (32, 64, 128)
_GROUP_HEADS, _MOST_GROUPS = 256, 256
_ATTENTION_CARDS = ("sm_120", "sm_121")
_ROW_PAGE, _PICKS = 64, 2048  # all that both its decode and its prefill kernel are compiled for
_DECODE_TOKENS, _SPLIT_PICKS = 64, 64  # up to that many tokens, it keeps partial outputs for each such share of picks
_MOST_TOKENS = 4096  # in one call, which may copy their queries and outputs


def load(target: Target) -> Kernels:
    library = vendor.library("flashinfer")
    makers = {"topk": _topk}
    if toolkit.is_blackwell(target):
        makers["score"] = _scores
    if target.arch in _ATTENTION_CARDS:
        makers["attend"] = _attention
    kernels, refusals = {}, []
    for operation, make in makers.items():
        try:
            kernels[operation] = make(library, target)
        except UnsupportedError as error:
            refusals.append(str(error))
            kernels[operation] = _refusing(str(error))
    if len(refusals) == len(makers):
        raise UnsupportedError("; ".join(refusals))
    return kernels


def _refusing(reason: str) -> Kernel:
    def run(call: object) -> None:
        raise UnsupportedError(reason)

    return Kernel(run, lambda problem: [reason])


def _require_buildable(what: str, module: Any) -> None:
    """Building takes minutes, so this only asks whether it could be built."""
    if not module.is_aot:
        if os.environ.get("FLASHINFER_DISABLE_JIT"):
            raise UnsupportedError(f"its {what} is not prebuilt, and FLASHINFER_DISABLE_JIT forbids building it")
        toolkit.require_nvcc("FLASHINFER_NVCC")


def _topk(library: ModuleType, target: Target) -> Kernel:
    """With ties broken in order it is slower than the project's own, so it is never preferred."""
    _require_buildable("top-k", library.topk.gen_topk_module())
    transform = library.top_k_ragged_transform
    select = functools.partial(transform, deterministic=True, tie_break=_LOWER_POSITION, dsa_graph_safe=True)
    return Kernel(functools.partial(topk.topk, select), _topk_objections, lambda problem: False)


def _topk_objections(problem: Problem) -> list[str]:
    enough = problem.target.shared_memory >= _SHARED_BYTES
    return topk.objections(problem) + vendor.unmet([(enough, f"needs {_SHARED_BYTES >> 10} KiB of shared memory")])


def _scores(library: ModuleType, target: Target) -> Kernel:
    if not hasattr(library, "compute_paged_mqa_logits_schedule"):
        raise UnsupportedError("this FlashInfer has no fp8_paged_mqa_logits, as 0.7.8 does")
    if importlib.util.find_spec("cutlass") is None:
        raise UnsupportedError("its scores need nvidia-cutlass-dsl")

    def schedule(lengths: Tensor, page: int) -> Tensor:
        made: Tensor = library.compute_paged_mqa_logits_schedule(lengths[:, -1], next_n=lengths.shape[1])
        return made

    def score(
        queries: Tensor, keys: Tensor, weights: Tensor, lengths: Tensor, pages: Tensor, made: Tensor | None, width: int
    ) -> Tensor:
        out = weights.new_empty((len(weights), width))
        library.fp8_paged_mqa_logits(queries, keys, weights, pages, lengths[:, -1], width, schedule_meta=made, out=out)
        return out

    scorer = paged_scores.PagedScorer(
        score, schedule, lambda heads: tuple(range(1, _GROUP_HEADS // heads + 1)), _MOST_GROUPS, target
    )
    return Kernel(scorer, _score_objections, index_formats=("fp8",))


def _score_objections(problem: Problem) -> list[str]:
    assert problem.cache and problem.placement
    return paged_scores.objections(problem) + vendor.unmet(
        [
            (problem.cache.page_size in _KEY_PAGES, "needs a cache with pages of 32, 64 or 128"),
            (problem.placement.index_alignment == 16, "needs pages on 16-byte boundaries"),
        ]
    )


def _attention(library: ModuleType, target: Target) -> Kernel:
    """It rounds queries and probabilities to fp8, and so misses the 1% bound: it serves only when named."""
    decode = vendor.library("flashinfer.mla").trtllm_batch_decode_with_kv_cache_mla
    if "kv_scale_format" not in inspect.signature(decode).parameters:
        raise UnsupportedError("its attention on this card needs FlashInfer 0.6.18 or later")
    run = functools.partial(_attend, decode)
    return Kernel(run, _attention_objections, lambda problem: False, rounds_queries=True, latent_formats=("fp8",))


def _attention_objections(problem: Problem) -> list[str]:
    assert problem.cache
    return shared.flat_objections(problem) + vendor.unmet(
        [
            (problem.cache.page_size % _ROW_PAGE == 0, f"needs a page_size divisible by {_ROW_PAGE}"),
            (problem.width <= _PICKS, f"needs at most {_PICKS} picks"),
            (not (problem.sink or problem.lse), "takes no sink and gives no lse"),
        ]
    )


def _attend(decode: Callable[..., Any], call: AttendCall) -> None:
    pages, heads = shared.rows(call), padded(call.out.shape[1], 8)
    partial_outputs = min(call.limit, _DECODE_TOKENS) * heads * (_PICKS // _SPLIT_PICKS)
    workspace = call.picks.new_empty(partial_outputs * (2 * shared.NOPE + 4), dtype=torch.uint8)
    options = {
        "kv_cache": pages.view(-1, _ROW_PAGE, pages.shape[2]),
        "workspace_buffer": workspace,
        "backend": "sparse",
        "kv_scale_format": "pow2_fp32" if call.cache.power_of_two_scales else "arbitrary_fp32",
    }
    for which in vendor.chunks(call.limit, _MOST_TOKENS):
        trtllm.decode_staged(decode, call, which, shared.stage(call, which, heads, _PICKS, compact=True), **options)
