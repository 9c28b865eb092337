"""One token's right answer in plain torch, and how far a result lies from it. Cheap at any context length."""

import torch
from torch import Tensor

from ..cache import Cache
from ..conformance.case import Mismatch
from ..reference import formats


def require(what: str, error: float, tolerance: float) -> float:
    if not error <= tolerance:  # NaN fails too
        raise Mismatch(f"{what}: the error is {error:.3g}, but at most {tolerance:g} is allowed")
    return error


def scores(cache: Cache, slots: Tensor, index_q: Tensor, weights: Tensor) -> Tensor:
    """fp32 [slots]: one token's score for each of `slots`, its query quantised as the cache's keys were."""
    queries, weights = index_q.float(), weights.float()
    if cache._layout.index_format != "plain":
        codes, scales = formats.quantise_index(cache, index_q)
        queries, weights = formats.widen(codes, cache._layout.fp8), weights * scales
    return weights @ (queries @ formats.read_index(cache, slots).T).relu_()


def selection_error(scores: Tensor, candidates: Tensor, picks: Tensor, topk: int) -> float:
    """How far from the cut the worst wrong choice lies, relative to the largest score. Infinite for invalid picks.

    `candidates` are the positions or slots that `scores` belong to, and `picks` names some of them.
    """
    count = min(topk, len(candidates))
    chosen = torch.isin(candidates.long(), picks[:count].long())
    if int(chosen.sum()) != count or bool((picks[count:] != -1).any()):
        return torch.inf
    cut = scores.topk(count).values[-1]
    return float(torch.where(chosen, cut - scores, scores - cut).max().clamp(min=0) / scores.abs().max().clamp(1e-30))


def attention_error(cache: Cache, slots: Tensor, q: Tensor, out: Tensor) -> float:
    """The relative L2 error of one token's `out` ([H, 512]), as attention of `q` over `slots`."""
    rows = formats.read_latent(cache, slots)
    expected = (q.float() @ rows.T * cache.config.scale).softmax(1) @ rows[:, : cache.config.latent_dim]
    return float((out.float() - expected).norm() / expected.norm())
