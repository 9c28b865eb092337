"""The right results for models that extend DeepSeek-V3.2's rules: one token at a time, in fp64, from the rules alone.

Each function takes what a request's tokens were given, from position 0 to the token's own. None reads a plan, a cache
or a state.
"""

import torch
from torch import Tensor

from ...config import Config
from ...reference.compare import SCORE_TOLERANCE, Mismatch, cut_errors


def pooled(config: Config, values: Tensor, gates: Tensor, bias: Tensor) -> Tensor:
    ratio, dim = config.ratio, values.shape[1] // (1 + config.overlap)
    if len(values) % ratio:
        return values.new_zeros(dim, dtype=torch.float64)
    parts = [(values[-ratio:, -dim:], gates[-ratio:, -dim:].double() + bias[:, -dim:])]
    if config.overlap and len(values) > ratio:
        before = slice(-2 * ratio, -ratio)
        parts.append((values[before, :dim], gates[before, :dim].double() + bias[:, :dim]))
    members, logits = (torch.cat(each) for each in zip(*parts, strict=True))
    return (logits.softmax(0) * members).sum(0)


def scores(config: Config, keys: Tensor, index_q: Tensor, weights: Tensor) -> Tensor:
    """Of the keys that end before the forced rows. A group's key is the one that its last token was given."""
    count = max(len(keys) // config.stride - config.local, 0) // config.pool
    own = keys[config.ratio - 1 :: config.ratio][:count].double()
    return weights.double() @ (index_q.double() @ own.T).relu()


def check_picks(who: str, config: Config, tokens: int, scores: Tensor, picks: Tensor, within: Tensor | None) -> float:
    """`picks` are the token's valid ones. Returns how far the worst lies on the wrong side of the cut."""
    rows, size = tokens // config.stride, config.pool
    picked = _marked(f"picks of {who}", picks, rows)
    forced = torch.arange(rows, device=picks.device)
    forced = (forced < config.initial) | (forced >= len(scores) * size)
    if len(scores) <= config.topk + config.initial // size:
        forced[:] = True
    if (missing := forced & ~picked).any():
        raise Mismatch(f"picks of {who}: row {int(missing.nonzero()[0])} needs no score, and was left out")
    if forced.all():
        return 0.0
    groups = picked[: len(scores) * size].view(-1, size)
    if (torn := groups.any(1) != groups.all(1)).any():
        raise Mismatch(f"picks of {who}: only some rows of key {int(torn.nonzero()[0])} were picked")
    if within is not None:
        blocks = torch.arange(len(scores), device=picks.device) // config.block_size
        scores = scores.masked_fill(~torch.isin(blocks, within), -torch.inf)
    first = config.initial // size
    return _check_cut(f"picks of {who}", scores[first:], groups[first:, 0], config.topk)


def check_blocks(who: str, config: Config, scores: Tensor, blocks: Tensor) -> None:
    """`blocks` are the token's valid ones."""
    count = -(-len(scores) // config.block_size)
    picked = _marked(f"blocks of {who}", blocks, count)
    if (blocks.diff() < 0).any():
        raise Mismatch(f"blocks of {who}: they do not ascend")
    if count and not (picked[-1] if count > config.blocks else picked.all()):
        raise Mismatch(f"blocks of {who}: one that needs no score was left out")
    if count > config.blocks:
        best = scores[: (count - 1) * config.block_size].view(-1, config.block_size).amax(1)
        _check_cut(f"blocks of {who}", best, picked[:-1], config.blocks - 1)


def attention(
    config: Config, latent: Tensor, window: Tensor, q: Tensor, picks: Tensor | None, sink: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output and the lse. A compressed row is the one that its group's last token was given."""
    rows = latent[config.stride - 1 :: config.stride]
    if picks is not None:
        rows = rows[picks.long()]
    elif config.stride == 1:
        rows, window = rows[:0], latent
    rows = torch.cat([rows, window[max(len(window) - config.window, 0) :]]).double()
    logits = q.double() @ rows.T * config.scale
    lse = logits.logsumexp(1)
    total = lse if sink is None else torch.logaddexp(lse, sink.double())
    return (logits - total[:, None]).exp() @ rows[:, : config.latent_dim], lse


def _marked(what: str, picks: Tensor, count: int) -> Tensor:
    if (picks >= count).any():
        raise Mismatch(f"{what}: got {int(picks.max())}, but the token sees only {count}")
    return torch.zeros(count, dtype=torch.bool, device=picks.device).index_fill_(0, picks.long(), True)


def _check_cut(what: str, scores: Tensor, picked: Tensor, k: int) -> float:
    eligible = scores > -torch.inf
    if (picked & ~eligible).any() or int(picked.sum()) != min(k, int(eligible.sum())):
        raise Mismatch(f"{what}: {int(picked.sum())} were chosen by score, expected {k} of those that are eligible")
    if not (error := float(cut_errors(scores[None], picked[None], k).max())) <= SCORE_TOLERANCE:
        raise Mismatch(f"{what}: one lies {error:.3g} of the largest score on the wrong side of the cut")
    return error
