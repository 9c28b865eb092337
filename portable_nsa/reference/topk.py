"""Selects each row's best positions exactly."""

import torch
from torch import Tensor

from ..contract.schedule import SCORE_TILE
from ..ops import TopkCall
from .visibility import live, sees

_MOST_SCORES = 1 << 22  # held at once


def topk(call: TopkCall) -> None:
    start, stop = 0, len(call.out)
    if call.tokens is not None and call.pass_index is not None:
        bounds = call.tokens.pass_tokens[call.pass_index : call.pass_index + 2].clamp(max=stop)
        start, stop = bounds.tolist()
    call.out[start:stop] = -1
    stop = min(stop, len(call.lengths))
    if start >= stop:
        return
    width = int(call.lengths[start:stop].max())
    if call.tokens is None:
        width = min(width, call.scores.shape[1])
    if width <= 0:
        return
    step = max(1, _MOST_SCORES // width)
    for first in range(start, stop, step):
        rows = slice(first, min(first + step, stop))
        chosen = _best(_row_scores(call, rows, width), call.out.shape[1])
        row, position = chosen.nonzero(as_tuple=True)
        call.out[first + row, chosen.cumsum(1)[row, position] - 1] = position.int()


def _row_scores(call: TopkCall, rows: slice, width: int) -> Tensor:
    """[rows, width], with -inf for whatever may not be picked."""
    positions = torch.arange(width, device=call.out.device)
    if call.tokens is not None and call.pass_index is not None:
        offsets = call.tokens.score_offsets[rows, None].long() * SCORE_TILE
        scores = call.scores[(offsets + positions).clamp(max=len(call.scores) - 1)]
    else:
        scores = call.scores[rows, :width]
    allowed = positions < call.lengths[rows, None]
    if call.tokens is not None:
        token = slice(call.first_token + rows.start, call.first_token + rows.stop)
        allowed = sees(call.tokens, token, positions) & live(call.tokens, token, call.cache_slots).unsqueeze(1)
        scores = scores.masked_fill(call.tokens.positions[token, None] < call.out.shape[1], 0.0)
    return scores.masked_fill(~allowed | scores.isnan(), -torch.inf)


def _best(scores: Tensor, k: int) -> Tensor:
    """Marks the scores above the k-th best, and the first of those equal to it."""
    cut = scores.topk(min(k, scores.shape[1]), sorted=False).values.amin(1, keepdim=True)
    above, tied = scores > cut, (scores == cut) & (cut > -torch.inf)
    return above | (tied & (tied.cumsum(1) <= k - above.sum(1, keepdim=True)))
