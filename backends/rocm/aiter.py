"""AMD's aiter: its scores, its per-row top-k, and its sparse attention in assembly."""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...devices.target import Target
from ...errors import UnsupportedError
from ...ops import AttendCall, Kernel, Kernels, Problem
from ..shared import attend as shared
from ..shared import topk, vendor
from . import aiter_scores, tuned

_FEW_HEADS = 16  # both cards have kernels for this many heads and for MOST_HEADS, in bf16 and in fp8
_MOST_TOKENS = 2048  # in one call, so that offsets into its fp32 partial outputs fit 32 bits
_MOST_SPLITS, _LEAST_SPLIT = 8, 128  # with 16 splits it is reported to return NaN at random on gfx950


class Adapter(NamedTuple):
    fp8_queries: bool

    def load(self, target: Target) -> Kernels:
        aiter, kernels = _library(), {}
        # Under AITER_TRITON_ONLY=1 it has neither its assembly nor its HIP operations.
        if hasattr(aiter, "mla"):
            run = functools.partial(attend, aiter.mla.mla_decode_fwd, target.units)
            kernels["attend"] = shared.kernel(run, self.objections, self.fp8_queries)
        if hasattr(aiter, "top_k_per_row_decode"):
            stable = "stable" in inspect.signature(aiter.top_k_per_row_decode).parameters
            select = functools.partial(topk.topk, functools.partial(_select, aiter.top_k_per_row_decode))
            unstable = ["this aiter's top-k has no `stable`, so it breaks ties at random"]
            kernels["topk"] = Kernel(select, topk.objections if stable else lambda _: unstable)
        scorer = aiter_scores.Scorer(
            importlib.import_module("aiter.ops.triton.attention.pa_mqa_logits").deepgemm_fp8_paged_mqa_logits,
            importlib.import_module("aiter.ops.triton.attention.fp8_mqa_logits").fp8_mqa_logits,
            tuned.settings(target),
        )
        return kernels | {"score": Kernel(scorer, aiter_scores.objections, index_formats=("fp8", "fp8_preshuffled"))}

    def objections(self, problem: Problem) -> list[str]:
        assert problem.placement
        near = "latent" not in problem.placement.far, "needs latent rows within 2 GiB, as its offsets are 32-bit"
        return shared.objections(self.fp8_queries, problem) + vendor.unmet([near])


BF16, FP8 = Adapter(fp8_queries=False), Adapter(fp8_queries=True)


def _library() -> ModuleType:
    spec = importlib.util.find_spec("aiter")
    if spec and not any(Path(folder, "ops").is_dir() for folder in spec.submodule_search_locations or ()):
        raise UnsupportedError(
            "the installed 'aiter' is not AMD's: PyPI's package of that name is a library of async iterators. "
            "AMD's is at github.com/ROCm/aiter"
        )
    try:
        return vendor.library("aiter")
    except RuntimeError as error:
        raise UnsupportedError(f"aiter cannot start, as happens without ROCm: {error}") from error


def _select(per_row: Callable[..., None], scores: Tensor, starts: Tensor, lengths: Tensor, k: int) -> Tensor:
    picks = lengths.new_empty((len(scores), k))
    for rows in vendor.chunks(len(scores), max(1, aiter_scores.MOST_SCORES // scores.shape[1])):
        per_row(scores[rows], 1, lengths[rows], picks[rows], rows.stop - rows.start, *scores.stride(), k=k, stable=True)
    return picks


def attend(decode: Callable[..., Any], units: int, call: AttendCall) -> None:
    """Sparsity is a page size of 1, with each token a sequence of its own."""
    rows, width = shared.rows(call).view(-1, 1, 1, shared.NOPE + shared.ROPE), call.picks.shape[1]
    heads = _FEW_HEADS if call.out.shape[1] <= _FEW_HEADS else shared.MOST_HEADS
    unit_scale = None if rows.dtype == torch.bfloat16 else rows.new_ones(1, dtype=torch.float32)
    # In fp8, aiter allows no more splits than a list has blocks, and only the device knows the lists' lengths.
    most_splits = min(width // _LEAST_SPLIT, _MOST_SPLITS) if rows.dtype == torch.bfloat16 else 1
    for which in vendor.chunks(call.limit, _MOST_TOKENS):
        q, counts = shared.queries(call, which, heads, rows.dtype), shared.list_slots(call, which)
        starts = torch.nn.functional.pad(counts.clamp(min=1), (1, 0)).cumsum(0, dtype=torch.int32)
        slots, out = counts.new_zeros(len(q) * width), call.out.new_empty((len(q), heads, shared.NOPE))
        shared.list_slots(call, which, slots, starts)
        sequences = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
        # Left to aiter, the splits' offsets would come from a cache that can free them under a captured graph.
        splits = max(1, min(units // len(q), most_splits))
        decode(
            *(q, rows, out, sequences, starts, slots, torch.ones_like(counts)),
            max_seqlen_q=1,
            sm_scale=call.scale,
            num_kv_splits=splits,
            num_kv_splits_indptr=sequences * splits,
            q_scale=unit_scale,
            kv_scale=unit_scale,
        )
        shared.deliver(call, which, out, counts)
