"""The tolerances, and how far a result lies from the right one. Conformance has an oracle of its own."""

import torch
from torch import Tensor

from ..cache import Cache
from . import formats

ATTENTION_TOLERANCE = 1e-2  # of a token's output, as relative L2 error
FP8_ATTENTION_TOLERANCE = 5e-2  # the same for a kernel that computes in fp8, given the queries as it rounds them
LSE_TOLERANCE = 1e-2  # on the logarithm, which is 1% of the softmax's denominator
SCORE_TOLERANCE = 1e-3  # of a row's largest absolute score, on either side of the cut


class Mismatch(AssertionError):
    """A provider gave a wrong result."""


def relative_errors(got: Tensor, expected: Tensor) -> Tensor:
    """The relative L2 error of each token's output. One that should be zero must be exactly that."""
    errors = (got.to(expected.dtype) - expected).flatten(1).norm(dim=1)
    return torch.where(errors == 0, 0, errors / expected.flatten(1).norm(dim=1))


def cut_errors(scores: Tensor, picked: Tensor, k: int) -> Tensor:
    """How far each of `scores` [rows, n] lies on the wrong side of its row's cut, relative to the row's largest."""
    cut = scores.topk(min(k, scores.shape[1]), dim=1).values[:, -1:]
    largest = scores.masked_fill(~scores.isfinite(), 0).abs().amax(1, keepdim=True)
    wrong = torch.where(picked, scores < cut, scores > cut)
    errors = torch.where(wrong, (scores - cut).abs() / largest, 0)
    return errors.masked_fill(picked & ~(scores > -torch.inf), torch.inf)


def require(what: str, error: float, tolerance: float) -> float:
    if not error <= tolerance:  # NaN fails too
        raise Mismatch(f"{what}: the error is {error:.3g}, but at most {tolerance:g} is allowed")
    return error


def scores(cache: Cache, slots: Tensor, index_q: Tensor, weights: Tensor) -> Tensor:
    """fp32 [slots]: one token's score for each of `slots`, its query quantised as the cache's keys were."""
    queries, weights = index_q.float(), weights.float()
    if cache.layout.index_format != "plain":
        codes, scales = formats.quantise_index(cache, index_q)
        queries, weights = formats.widen(codes, cache.layout.fp8), weights * scales
    return weights @ (queries @ formats.read_index(cache, slots).T).relu_()


def selection_error(scores: Tensor, candidates: Tensor, picks: Tensor, topk: int) -> float:
    """How far from the cut the worst wrong choice lies, relative to the largest score. Infinite for invalid picks.

    `candidates` are the positions or slots that `scores` belong to, and `picks` names some of them.
    """
    count = min(topk, len(candidates))
    chosen = torch.isin(candidates.long(), picks[:count].long())
    if int(chosen.sum()) != count or bool((picks[count:] != -1).any()):
        return torch.inf
    return float(cut_errors(scores[None], chosen[None], topk).max())


def attention_error(cache: Cache, slots: Tensor, q: Tensor, out: Tensor) -> float:
    """The relative L2 error of one token's `out` ([H, 512]), as attention of `q` over `slots`."""
    rows = formats.read_latent(cache, slots)
    expected = (q.float() @ rows.T * cache.config.scale).softmax(1) @ rows[:, : cache.config.latent_dim]
    return float(relative_errors(out[None], expected[None]))
