"""Verifies drafts by rejection sampling, in fp64."""

import torch
from torch import Tensor

from ..contract.faults import Fault
from ..ops import AcceptCall
from .visibility import by_node, raise_fault

_MOST_PROBABILITIES = 1 << 21  # held at once


def accept(call: AcceptCall) -> None:
    requests, nodes, vocabulary = call.logits.shape
    device = call.logits.device
    chain = torch.arange(-1, nodes - 1, device=device).expand(requests, nodes)
    parents = chain if call.parents is None else by_node(call.parents, requests, nodes)
    stored = torch.ones_like(chain, dtype=torch.bool)
    if call.slots is not None:
        stored = by_node(call.slots, requests, nodes) >= 0
    offered = stored & (call.drafts >= 0) & (call.drafts < vocabulary)
    call.tokens.fill_(-1)
    call.path.fill_(-1)
    for request in torch.arange(requests, device=device).split(max(1, _MOST_PROBABILITIES // vocabulary)):
        _walk(call, request, parents[request], offered[request])
    _cut(call, stored[:, 0])


def distribution(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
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
    return torch.where(sampled, weights / weights.sum(1, keepdim=True), greedy)


def _walk(call: AcceptCall, request: Tensor, parents: Tensor, offered: Tensor) -> None:
    """Writes the uncut tokens and paths. Parents come before children, so one pass tries them in node order."""
    temperature = _setting(call.temperature, request, torch.float32)
    top_k, top_p = _setting(call.top_k, request, torch.int64), _setting(call.top_p, request, torch.float32)
    uniforms = torch.zeros_like(parents) if call.uniforms is None else call.uniforms[request]
    uniforms = uniforms.double().nan_to_num(0.0).clamp(0, 1 - 2**-24)
    at, depth = torch.zeros_like(request), torch.zeros_like(request)
    p = distribution(call.logits[request, 0], temperature, top_k, top_p)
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
        p[moved] = distribution(call.logits[request[moved], node], temperature[moved], top_k[moved], top_p[moved])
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
        raise_fault(call.plan.faults, Fault.LOGITS, barren, by_node(call.plan.rows, requests, nodes)[:, :1])
    kept &= ~barren
    call.tokens.masked_fill_(~kept, -1)
    call.path.masked_fill_(~kept, -1)
    call.counts.copy_(kept.sum(1))


def _setting(value: Tensor | float, request: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value[request].to(dtype)
    return torch.tensor(value, device=request.device, dtype=dtype).expand(len(request))
