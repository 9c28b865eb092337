"""Scores positions: `sum_h weight[t, h] * relu(index_q[t, h] . index_k[s])`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..ops import ScoreCall, TopkCall
from . import formats
from .visibility import live, locate, sees

_MOST_DOTS = 1 << 21  # per-head products held at once
_MOST_TOKENS = 256


def score(call: ScoreCall) -> Iterator[TopkCall]:
    shape = call.tokens.limits
    width = max(1, int(call.tokens.visible[: call.num_tokens].max()))
    step = min(max(1, shape.workspace_bytes // (4 * width)), _MOST_TOKENS)
    scratch = torch.empty((min(step, len(call.out)), width), dtype=torch.float32, device=call.out.device)
    for first in range(0, len(call.out), step):
        scores = scratch[: len(call.out) - first].fill_(-torch.inf)
        token = torch.arange(first, max(first, min(first + step, call.num_tokens)), device=scores.device)
        token = token[live(call.tokens, token, call.cache.num_slots) & (call.tokens.positions[token] >= shape.topk)]
        rows = call.tokens.rows[token]
        for row in rows.unique():
            _score_request(call, token[rows == row], row, scores, first)
        yield call.dense(scores, first)


def _score_request(call: ScoreCall, token: Tensor, row: Tensor, scores: Tensor, first: int) -> None:
    # In fp64, the order of summation, which follows the batch's shape, leaves no trace in fp32.
    queries, weights = call.index_q[token], call.weights[token].double()
    if call.cache.layout.index_format != "plain":
        codes, scales = formats.quantise_index(call.cache, queries)
        queries, weights = formats.widen(codes, call.cache.layout.fp8), weights * scales
    queries = queries.double()
    length, block = int(call.tokens.visible[token].max()), max(1, min(_MOST_DOTS // weights.numel(), 1 << 14))
    for start in range(0, length, block):
        positions = torch.arange(start, min(start + block, length), device=scores.device)
        seen = sees(call.tokens, token, positions)
        slots = locate(call.tokens, row, positions, seen.any(0), call.cache.num_slots)
        keys = formats.read_index(call.cache, slots.clamp(min=0)).double()
        sums = (weights.unsqueeze(1) @ (queries @ keys.T).relu_()).squeeze(1).float()
        scores[token - first, start : start + len(positions)] = sums.masked_fill(~seen | (slots < 0), -torch.inf)
