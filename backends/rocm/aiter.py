"""AMD's aiter: its scores, its per-row top-k, and its sparse attention."""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from ...devices.target import Target
from ...errors import UnsupportedError
from ...ops import Kernel, Kernels
from ..shared import paged_scores, topk, vendor
from . import aiter_attention, aiter_scores, tuned

_GLUON_ATTENTION = "aiter.ops.triton.attention.sparse_mla"


class Adapter(NamedTuple):
    fp8_queries: bool

    def load(self, target: Target) -> Kernels:
        aiter, kernels = _library(), {}
        # Under AITER_TRITON_ONLY=1 it has neither its assembly nor its HIP operations.
        if hasattr(aiter, "mla"):
            kernels["attend"] = aiter_attention.assembly(aiter.mla.mla_decode_fwd, target, self.fp8_queries)
        if not self.fp8_queries and (gluon := _gluon_attention()) and aiter_attention.gluon_serves(gluon, target):
            kernels["attend"] = aiter_attention.gluon(gluon, target)
        if hasattr(aiter, "top_k_per_row_decode"):
            stable = "stable" in inspect.signature(aiter.top_k_per_row_decode).parameters
            select = functools.partial(topk.topk, functools.partial(_select, aiter.top_k_per_row_decode))
            unstable = ["this aiter's top-k has no `stable`, so it breaks ties at random"]
            kernels["topk"] = Kernel(select, topk.objections if stable else lambda _: unstable)
        scorer = aiter_scores.Scorer(
            importlib.import_module("aiter.ops.triton.attention.pa_mqa_logits").deepgemm_fp8_paged_mqa_logits,
            importlib.import_module("aiter.ops.triton.attention.fp8_mqa_logits").fp8_mqa_logits,
            target,
            tuned.settings(target),
        )
        return kernels | {"score": Kernel(scorer, aiter_scores.objections, index_formats=("fp8", "fp8_preshuffled"))}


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


def _gluon_attention() -> ModuleType | None:
    try:
        return importlib.import_module(_GLUON_ATTENTION)
    except ImportError:  # an earlier aiter, or a Triton without the Gluon that it needs
        return None


def _select(per_row: Callable[..., None], scores: Tensor, starts: Tensor, lengths: Tensor, k: int) -> Tensor:
    picks = lengths.new_empty((len(scores), k))
    for rows in vendor.chunks(len(scores), max(1, paged_scores.MOST_SCORES // scores.shape[1])):
        per_row(scores[rows], 1, lengths[rows], picks[rows], rows.stop - rows.start, *scores.stride(), k=k, stable=True)
    return picks
