"""The right results, in fp64, from the bytes that the cache holds. Nothing here is shared with any provider."""

from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor

from ..reference.compare import SCORE_TOLERANCE, Mismatch, cut_errors
from . import checks
from .facts import Facts
from .pool import Pool


def topk(scores: Tensor, lengths: Tensor, k: int) -> Tensor:
    """The positions that a stable sort puts first, ascending, then -1."""
    beyond = torch.arange(scores.shape[1], device=scores.device) >= lengths[:, None]
    values = scores.double().masked_fill(beyond | scores.isnan(), -torch.inf) + 0.0  # the sum turns -0.0 into 0.0
    best, positions = values.sort(dim=1, descending=True, stable=True)
    picks = checks.in_order(positions[:, :k].masked_fill(best[:, :k] == -torch.inf, -1))
    return torch.nn.functional.pad(picks, (0, k - picks.shape[1]), value=-1)


def attention(pool: Pool, facts: Facts, q: Tensor, picks: Tensor, sink: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output and the lse."""
    setup = pool.setup
    out = torch.zeros(len(q), setup.heads, setup.latent_dim, dtype=torch.float64, device=q.device)
    lse = torch.full(out.shape[:2], -torch.inf, dtype=torch.float64, device=q.device)
    step = max(1, (1 << (16 if q.is_cuda else 11)) // picks.shape[1])
    for start in range(0, len(q), step):
        which = slice(start, start + step)
        slots = facts.locate(facts.rows[which, None], picks[which])
        used = facts.sees(which, picks[which].long()) & (slots >= 0)
        rows = pool.decode_latent(pool.latent_bytes(slots.clamp(min=setup.first_page * setup.page_size).flatten()))
        rows = rows.double().unflatten(0, slots.shape).masked_fill_(~used[..., None], 0)
        logits = (q[which].double() @ rows.mT * setup.scale).masked_fill(~used[:, None], -torch.inf)
        lse[which] = total = logits.logsumexp(2)
        total = total if sink is None else torch.logaddexp(total, sink.double())
        weights = (logits - total[..., None]).exp().masked_fill(~used[:, None], 0)
        out[which] = weights @ rows[..., : setup.latent_dim]
    return out, lse


def check_selection(pool: Pool, facts: Facts, index_q: Tensor, weights: Tensor, picks: Tensor) -> None:
    """Raises unless `picks` are each token's best positions, up to scores within SCORE_TOLERANCE of the cut."""
    k = pool.setup.topk
    checks.picks_form(picks, len(index_q), k, ascending=pool.setup.batch_invariant)
    if at := checks.first((picks >= 0) & ~facts.sees(slice(None), picks.long())):
        raise Mismatch(f"picks{list(at)}: got {picks[at].item()}, a position that this token does not see")
    for which, scores in _scores(pool, facts, index_q, weights):
        seen = facts.sees(which, torch.arange(scores.shape[1], device=scores.device))
        scores = scores.masked_fill(seen.sum(1, keepdim=True) <= k, 0.0)  # such a token takes them all, unscored
        _check_cut(scores.masked_fill(~seen | scores.isnan(), -torch.inf), picks[which], which.start)


def _scores(pool: Pool, facts: Facts, index_q: Tensor, weights: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Runs of tokens of one request, with their scores. A position whose page is outside the cache scores -inf."""
    setup, start = pool.setup, 0
    visible = facts.visible.tolist()
    for row, run in groupby(facts.rows.tolist()):
        stop = start + len(list(run))
        positions = torch.arange(max(1, *visible[start:stop]), device=index_q.device)
        slots = facts.locate(torch.full_like(positions, row), positions)
        keys = pool.decode_index(pool.index_bytes(slots.clamp(min=setup.first_page * setup.page_size))).double()
        step = max(1, (1 << (26 if keys.is_cuda else 21)) // (len(keys) * setup.index_heads))
        for low in range(start, stop, step):
            which = slice(low, min(low + step, stop))
            queries = pool.decode_index(pool.encode_index(index_q[which].flatten(0, 1))).double()
            dots = (queries @ keys.T).relu_().unflatten(0, (-1, setup.index_heads))
            yield which, (weights[which, None].double() @ dots).squeeze(1).masked_fill(slots < 0, -torch.inf)
        start = stop


def _check_cut(scores: Tensor, picks: Tensor, first_token: int) -> None:
    eligible, k = scores > -torch.inf, picks.shape[1]
    wanted, counts = eligible.sum(1).clamp(max=k), (picks >= 0).sum(1)
    if at := checks.first(counts != wanted):
        raise Mismatch(f"picks[{first_token + at[0]}]: got {counts[at].item()} positions, expected {wanted[at].item()}")
    picked = torch.zeros(len(scores), scores.shape[1] + 1, dtype=torch.bool, device=scores.device)
    picked = picked.scatter_(1, picks.long() + 1, True)[:, 1:]
    errors = cut_errors(scores, picked, k)
    if at := checks.first(~(errors <= SCORE_TOLERANCE)):
        raise Mismatch(
            f"picks[{first_token + at[0]}]: position {at[1]} was {'picked' if picked[at] else 'left out'}, scoring "
            f"{scores[at].item():.6g}, which is {errors[at].item():.3g} of the largest score beyond the cut"
        )
