"""Verifies drafts by rejection sampling, in fp64."""

import dataclasses

import torch
from torch import Tensor

from ..contract.faults import Fault
from ..ops import AcceptCall, reads
from .visibility import by_node, raise_fault

_MOST_PROBABILITIES = 1 << 21  # held at once
# SplitMix64's constants, and the bits of a coin, all of which an fp32 holds.
GOLDEN, MIXERS, COIN_BITS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB), 24


@reads("min_p", "seeds", "new_lens")
def accept(call: AcceptCall) -> None:
    (requests, nodes), vocabulary, device = call.drafts.shape, call.logits.shape[-1], call.logits.device
    chain = torch.arange(-1, nodes - 1, device=device).expand(requests, nodes)
    parents = chain if call.parents is None else by_node(call.parents, requests, nodes)
    stored = torch.ones_like(chain, dtype=torch.bool)
    if call.slots is not None:
        stored = _of_nodes(call, call.slots) >= 0
    if call.seeds is not None and call.plan is not None:
        call = dataclasses.replace(call, uniforms=_coins(call.seeds, _of_nodes(call, call.plan.positions)))
    offered = stored & (call.drafts >= 0) & (call.drafts < vocabulary)
    call.tokens.fill_(-1)
    call.path.fill_(-1)
    for request in torch.arange(requests, device=device).split(max(1, _MOST_PROBABILITIES // vocabulary)):
        _walk(call, request, parents[request], offered[request])
    _cut(call, stored[:, 0])


def distribution(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor | None = None
) -> Tensor:
    """fp64 [n, V]: what the target samples from, for `logits` [n, V] and settings [n]. All 0 if it has nothing."""
    logits = logits.double().masked_fill(logits.isnan(), -torch.inf)
    top, best = logits.max(1, keepdim=True)
    temperature, top_k, top_p = temperature[:, None], top_k[:, None], top_p[:, None]
    sampled = (temperature > 0) & (top_k != 1) & (top > -torch.inf)
    greedy = torch.zeros_like(logits).scatter_(1, best, (top > -torch.inf).double())
    if not sampled.any():
        return greedy
    weights = ((logits - top) / temperature).exp().nan_to_num(0.0).masked_fill(logits == top, 1.0)
    if ((top_k > 0) | (top_p < 1)).any():
        # Both cuts are values, so a token that ties with the last one kept is kept too.
        ranked, order = logits.sort(1, descending=True)
        kept = torch.where(top_k > 0, top_k, logits.shape[1]).clamp(max=logits.shape[1])
        weights = weights * (logits >= ranked.gather(1, kept - 1))
        mass = weights.gather(1, order).cumsum(1)
        last = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp(max=logits.shape[1] - 1)
        weights = weights * ((logits >= ranked.gather(1, last)) | ~(top_p < 1))
    if min_p is not None:
        weights = weights.masked_fill(weights < min_p[:, None].clamp(max=1), 0.0)  # the best token weighs 1
    return torch.where(sampled, weights / weights.sum(1, keepdim=True), greedy)


def _walk(call: AcceptCall, request: Tensor, parents: Tensor, offered: Tensor) -> None:
    """Writes the uncut tokens and paths. Parents come before children, so one pass tries them in node order."""
    reals = call.temperature, call.top_p, call.min_p
    temperature, top_p, min_p = (_setting(value, request, torch.float32) for value in reals)
    settings = temperature, _setting(call.top_k, request, torch.int64), top_p, min_p
    uniforms = torch.zeros_like(parents) if call.uniforms is None else call.uniforms[request]
    uniforms = uniforms.double().nan_to_num(0.0).clamp(0, 1 - 2**-24)
    at, depth = torch.zeros_like(request), torch.zeros_like(request)
    p = distribution(_logits(call, request, 0), *settings)
    call.path[request, 0] = 0
    for node in range(1, parents.shape[1]):
        trying = (offered[:, node] & (parents[:, node] == at)).nonzero().squeeze(1)
        token = call.drafts[request[trying], node, None].long()
        if call.draft_probs is None:
            q = torch.zeros_like(p[trying]).scatter_(1, token, 1.0)
        else:
            q = call.draft_probs[request[trying], node - 1].double().nan_to_num(0.0).clamp(0, 1)
        passes = uniforms[trying, node] < (p[trying].gather(1, token) / q.gather(1, token)).squeeze(1)

        rejected = trying[~passes]
        p[rejected] = _residual(p[rejected], q[~passes], token[~passes])

        moved = trying[passes]
        call.tokens[request[moved], depth[moved]] = token[passes, 0].to(call.tokens.dtype)
        at[moved], depth[moved] = node, depth[moved] + 1
        call.path[request[moved], depth[moved]] = node
        p[moved] = distribution(_logits(call, request[moved], node), *(setting[moved] for setting in settings))
    cdf = p.cumsum(1)
    last = ((cdf > uniforms[:, :1] * cdf[:, -1:]) & (p > 0)).byte().argmax(1)
    call.tokens[request, depth] = torch.where(p.any(1), last, -1).to(call.tokens.dtype)


def _residual(p: Tensor, q: Tensor, token: Tensor) -> Tensor:
    rest = (p - q).clamp(min=0)
    total = rest.sum(1, keepdim=True)
    # Only a q that was rounded up can leave nothing. Then it is as good as p, and its token stands if p allows it.
    stand_in = torch.where(p.gather(1, token) > 0, token, p.argmax(1, keepdim=True))
    certain = torch.zeros_like(p).scatter_(1, stand_in, p.any(1, keepdim=True).double())
    return torch.where(total > 0, rest / total, certain)


def _cut(call: AcceptCall, real: Tensor) -> None:
    requests, nodes = call.tokens.shape
    place = torch.arange(nodes, device=real.device)
    budget = _setting(call.max_new, torch.arange(requests, device=real.device), torch.int64)
    kept = (call.path >= 0) & real[:, None] & (place < budget[:, None])
    if call.stop_tokens is not None:
        stops = (call.tokens[:, :, None] == call.stop_tokens[:, None, :]).any(2).long()
        kept &= stops.cumsum(1) == stops
    barren = kept & (call.tokens < 0)
    if call.plan is not None:
        raise_fault(call.plan.faults, Fault.LOGITS, barren, _of_nodes(call, call.plan.rows)[:, :1])
    kept &= ~barren
    call.tokens.masked_fill_(~kept, -1)
    call.path.masked_fill_(~kept, -1)
    call.counts.copy_(kept.sum(1))


def _logits(call: AcceptCall, request: Tensor, node: int) -> Tensor:
    if call.new_lens is None:
        return call.logits[request, node]
    return call.logits[_packed_tokens(call, call.new_lens)[request, node]]  # any row will do for a missing node


def _of_nodes(call: AcceptCall, facts: Tensor) -> Tensor:
    """[B, D]: one of the plan's facts, and -1 for a node that it lacks."""
    if call.new_lens is None:
        return by_node(facts, *call.drafts.shape)
    return torch.nn.functional.pad(facts.long(), (0, 1), value=-1)[_packed_tokens(call, call.new_lens)]


def _packed_tokens(call: AcceptCall, new_lens: Tensor) -> Tensor:
    """[B, D]: each node's token, or -1."""
    assert call.plan is not None
    (requests, nodes), limit = call.drafts.shape, min(len(call.logits), len(call.plan.slots))
    lengths = torch.nn.functional.pad(new_lens.long().clamp(0, limit), (0, requests - len(new_lens)))[:, None]
    node = torch.arange(nodes, device=lengths.device)
    token = lengths.cumsum(0) - lengths + node
    return torch.where((node < lengths) & (token < limit), token, -1)


def _coins(seeds: Tensor, positions: Tensor) -> Tensor:
    """fp32 [B, D]. An int64 wraps as the unsigned numbers of the definition do."""
    counters = (positions << 32) + torch.arange(1, positions.shape[1] + 1, device=positions.device)
    bits = _mix(_mix(seeds.long())[:, None] + counters * (GOLDEN - 2**64))
    return _shifted(bits, 64 - COIN_BITS).float() * 2.0**-COIN_BITS


def _mix(bits: Tensor) -> Tensor:
    for shift, mixer in zip((30, 27), MIXERS, strict=True):
        bits = (bits ^ _shifted(bits, shift)) * (mixer - 2**64)
    return bits ^ _shifted(bits, 31)


def _shifted(bits: Tensor, shift: int) -> Tensor:
    """To the right, as if unsigned."""
    return bits >> shift & (1 << 64 - shift) - 1


def _setting(value: Tensor | float, request: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value[request].to(dtype)
    return torch.tensor(value, device=request.device, dtype=dtype).expand(len(request))
