"""Defines pooling, forced picks, candidate blocks and the joining of two attentions."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..contract.faults import Fault
from ..contract.schedule import SCORE_TILE
from ..ops import ExpandCall, JoinCall, MaskCall, PoolCall, RankCall, TopkCall
from . import formats
from .visibility import live, raise_fault


def pool(call: PoolCall) -> None:
    tokens, state, ratio, limit = call.tokens, call.state, call.ratio, call.limit
    (ring, width), dim, device = (state.shape[1], call.values.shape[1]), call.out.shape[1], state.device
    rows, positions, real = tokens.rows[:limit].long(), tokens.positions[:limit].long(), tokens.slots[:limit] >= 0
    fresh = torch.cat([call.values[:limit].float(), call.gates[:limit].float(), positions[:, None] + 1.0], 1)

    def in_step(token: Tensor, offset: Tensor | int) -> Tensor:
        """Whether the token `offset` places on is that of the same request, `offset` positions on."""
        other = (token + offset).clamp(0, limit - 1)
        same = real[other] & (rows[other] == rows[token]) & (positions[other] == positions[token] + offset)
        return same & (other == token + offset)

    last = (real & ((positions + 1) % ratio == 0)).nonzero()  # [groups, 1]
    offsets = torch.arange(1 - ratio * (1 + call.overlap), 1, device=device)
    places = positions[last] + offsets
    kept = state[rows[last], places % ring, : 2 * width + 1]
    entries = torch.where(in_step(last, offsets)[..., None], fresh[(last + offsets).clamp(min=0)], kept).double()
    lost = ((places >= 0) & (entries[..., -1] != places + 1)).any(1)
    raise_fault(tokens.faults, Fault.STATE, lost, rows[last[:, 0]])
    values, gates = entries[..., :width], entries[..., width:-1]
    if call.bias is not None:
        gates = gates + call.bias.repeat(1 + call.overlap, 1)
    if call.overlap:
        values, gates = (torch.cat([each[:, :ratio, :dim], each[:, ratio:, dim:]], 1) for each in (values, gates))
    absent = (places < 0)[..., None]
    pooled = (gates.masked_fill(absent, -torch.inf).softmax(1) * values.masked_fill(absent, 0)).sum(1)
    call.out.zero_()
    call.out[last[:, 0]] = pooled.masked_fill(lost[:, None], torch.nan).to(call.out.dtype)

    latest = real & ~in_step(torch.arange(limit, device=device), ring)
    state[rows[latest], positions[latest] % ring, : 2 * width + 1] = fresh[latest]


def expand(call: ExpandCall) -> None:
    tokens, size, count = call.tokens, call.pool, min(len(call.out), call.tokens.limits.max_tokens)
    seen = (tokens.visible[:count] * live(tokens, slice(count), call.cache_slots))[:, None]
    scored = call.out.new_empty(count, 0) if call.scored is None else call.scored[:count]
    column = torch.arange(call.out.shape[1], dtype=torch.int32, device=call.out.device)
    tail = (seen - call.local).clamp(min=0) // size * size  # the first row after the keys that may be scored
    chosen = (scored[..., None] * size + column[:size]).flatten(1)
    chosen = torch.nn.functional.pad(chosen, (call.initial, len(column) - call.initial - chosen.shape[1]))
    stop = call.initial + (scored >= 0).sum(1, keepdim=True) * size
    picks = torch.where(column < call.initial, column, torch.where(column < stop, chosen, tail + column - stop))
    picks = torch.where(tail <= call.initial + scored.shape[1] * size, column, picks)
    call.out[:count] = picks.masked_fill(picks >= seen, -1)
    call.out[count:] = -1


def mask(call: MaskCall) -> None:
    for token, scores in _scored_rows(call.picking):
        scores[: call.first] = -torch.inf
        if call.within is not None:
            blocks = torch.arange(len(scores), device=scores.device) // call.block_size
            scores.masked_fill_(~torch.isin(blocks, call.within[token]), -torch.inf)


def rank(call: RankCall) -> None:
    for _, scores in _scored_rows(call.picking):
        padded = torch.nn.functional.pad(scores, (0, -len(scores) % call.block_size), value=-torch.inf)
        best = padded.nan_to_num(-torch.inf, neginf=-torch.inf).view(-1, call.block_size).amax(1)
        best[-1] = torch.inf
        scores[: len(best)] = best


def join(call: JoinCall) -> None:
    slots = call.tokens.slots[: len(call.out)]
    raise_fault(call.tokens.faults, Fault.SLOT, slots >= call.cache_slots, call.tokens.rows[: len(slots)])
    own, other = call.out_lse.double(), call.other_lse.double()
    lse = torch.logaddexp(own, other)
    total = lse if call.sink is None else torch.logaddexp(lse, call.sink.double())
    own, other = ((each - total).exp().masked_fill(each == -torch.inf, 0).float()[..., None] for each in (own, other))
    call.out.copy_(formats.narrowed(call.out * own + call.other * other, call.out.dtype))
    if call.lse is not None:
        call.lse.copy_(lse)


def _scored_rows(call: TopkCall) -> Iterator[tuple[int, Tensor]]:
    """The tokens of this pass that have scores, each with a view of them."""
    tokens = call.tokens
    assert tokens is not None
    start, stop = 0, min(len(call.out), len(call.lengths))
    if call.pass_index is not None:
        start, stop = tokens.pass_tokens[call.pass_index : call.pass_index + 2].clamp(max=stop).tolist()
    which = slice(call.first_token + start, call.first_token + stop)
    lengths = tokens.visible[which] * live(tokens, which, call.cache_slots)
    for row, length in enumerate(lengths.tolist(), start):
        if length > call.out.shape[1]:
            packed = call.pass_index is not None
            scores = call.scores[int(tokens.score_offsets[row]) * SCORE_TILE :] if packed else call.scores[row]
            yield call.first_token + row, scores[:length]
