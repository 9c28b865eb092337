"""Walks each request's drafts over the rows' summaries, and draws the last token from the row where the walk ends."""

import triton
import triton.language as tl

from ..batch import MAX_TREE_NODES
from ..contract.faults import Fault
from .accept_rows import INF, NOWHERE, load_chunks, load_logits, locate_row, row_mass, setting, was_stored, weight
from .launch import launchable
from .visibility import raise_fault

SIBLINGS = tl.constexpr(MAX_TREE_NODES)
STOP_TILE = tl.constexpr(32)
# An *ending* tells the draw about a walk: its last node (-1 if nothing is to be drawn), how many children that
# rejected, and then their tokens.
ENDING = tl.constexpr(2 + MAX_TREE_NODES)
_LOGITS_FAULT = tl.constexpr(Fault.LOGITS.value)
BELOW_ONE = tl.constexpr(1 - 2**-24)


@triton.jit
def _load_unit(pointers: tl.tensor, mask: tl.tensor, most: tl.constexpr) -> tl.tensor:
    """Probabilities or uniforms, forced into `0..most`, with 0 for NaN."""
    values = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    return tl.where(values > 0, tl.minimum(values, most), 0.0)


@triton.jit
def _is_stop(
    stops: tl.tensor, stop_stride: tl.int64, num_stops: tl.int32, request: tl.tensor, token: tl.tensor
) -> tl.tensor:
    found = token < 0
    if stops is not None:
        for first in range(0, num_stops, STOP_TILE):
            entry = first + tl.arange(0, STOP_TILE)
            listed = tl.load(stops + request.to(tl.int64) * stop_stride + entry, mask=entry < num_stops, other=-1)
            found |= tl.max((listed == token).to(tl.int32)) > 0
    return found


@triton.jit
def _greedy(
    maxima: tl.tensor, leaders: tl.tensor, row: tl.tensor, chunks: tl.tensor, CHUNKS: tl.constexpr
) -> tl.tensor:
    """The row's best token, or -1 if it has nothing but NaN and -inf."""
    tops, tokens = load_chunks(maxima, row, chunks, -INF, CHUNKS), load_chunks(leaders, row, chunks, NOWHERE, CHUNKS)
    top = tl.max(tops)
    return tl.where(top > -INF, tl.min(tl.where(tops == top, tokens, NOWHERE)), -1)


@triton.jit
def _target(
    maxima: tl.tensor,
    sums: tl.tensor,
    cuts: tl.tensor,
    row: tl.tensor,
    chunks: tl.tensor,
    scale: tl.tensor,
    CHUNKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row's top logit, the least logit that it keeps, and the weight that it keeps."""
    top, total = row_mass(maxima, sums, row, chunks, scale, CHUNKS)
    cutoff = tl.full((), -INF, tl.float32)
    if cuts is not None:
        cutoff, total = tl.load(cuts + 2 * row), tl.load(cuts + 2 * row + 1)
    return top, cutoff, total


@launchable()
def walk(
    logits: tl.tuple,
    nodes: tl.int32,
    chunks: tl.int32,
    maxima: tl.tensor,
    leaders: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    cuts: tl.tensor,
    probs: tl.tuple,
    uniforms: tl.tensor,
    drafts: tl.tensor,
    parents: tl.tensor,
    slots: tl.tensor,
    num_slots: tl.int32,
    stops: tl.tensor,
    stop_stride: tl.int64,
    num_stops: tl.int32,
    budgets: tl.tensor,
    budget: tl.int32,
    tokens: tl.tensor,
    counts: tl.tensor,
    path: tl.tensor,
    endings: tl.tensor,
    table_rows: tl.tensor,
    faults: tl.tensor,
    CHUNKS: tl.constexpr,
) -> None:
    """One program per request: the whole result. A sampled request's last token is provisional until `draw`.

    Parents come before their children, so one pass over the nodes tries each child of the current node in order.
    """
    request = tl.program_id(0)
    root = request * nodes
    room = setting(budgets, budget, request, tl.int64)
    going = was_stored(slots, num_slots, root) & (room > 0)
    at, count = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    last = _greedy(maxima, leaders, root, chunks, CHUNKS)
    if sums is not None:
        scale = tl.load(scales + request)
        top, cutoff, left = _target(maxima, sums, cuts, root, chunks, scale, CHUNKS)
        sibling = tl.arange(0, SIBLINGS)
        rejected, rejections = tl.full((SIBLINGS,), -1, tl.int32), tl.zeros((), tl.int32)

    for node in range(1, nodes):
        draft, stored = tl.load(drafts + root + node), was_stored(slots, num_slots, root + node)
        parent = node - 1 if parents is None else tl.load(parents + root + node, mask=stored, other=-1)
        if going & stored & (parent == at) & (draft >= 0) & (draft < logits.vocabulary):
            token = draft.to(tl.int32)
            passes = token == last
            if sums is not None:  # noqa: SIM102
                if (scale > 0) & (top > -INF):
                    logit = load_logits(locate_row(logits, request, at) + token, True)
                    fresh = tl.max((rejected == token).to(tl.int32)) == 0
                    own = tl.where(fresh & (logit >= cutoff), weight(logit, top, scale), 0.0)
                    bar = _load_unit(uniforms + root + node, True, BELOW_ONE) * left
                    if probs is not None:
                        bar *= _load_unit(locate_row(probs, request, at) + token, True, 1.0)
                    passes = (own > 0) & (bar < own)
                    rejected = tl.where(sibling == rejections, token, rejected)
                    rejections += 1
                    left -= own
                    last = tl.where(own > 0, token, last)  # stands only if rounding leaves nothing to draw from
            if passes:
                tl.store(tokens + root + count, token)
                tl.store(path + root + count, at)
                at, count = tl.full((), node, tl.int32), count + 1
                going = (count < room) & ~_is_stop(stops, stop_stride, num_stops, request, token)
                last = _greedy(maxima, leaders, root + at, chunks, CHUNKS)
                if sums is not None:
                    top, cutoff, left = _target(maxima, sums, cuts, root + at, chunks, scale, CHUNKS)
                    rejected, rejections = tl.full((SIBLINGS,), -1, tl.int32), tl.zeros((), tl.int32)

    if faults is not None:
        barren = going & (last < 0)
        raise_fault(faults, _LOGITS_FAULT, barren, tl.load(table_rows + root, barren, 0))
    going &= last >= 0
    if going:
        tl.store(tokens + root + count, last)
        tl.store(path + root + count, at)
        count += 1
    tl.store(counts + request, count)
    for first in range(count, nodes, SIBLINGS):
        place = first + tl.arange(0, SIBLINGS)
        tl.store(tokens + root + place, -1, mask=place < nodes)
        tl.store(path + root + place, -1, mask=place < nodes)
    if sums is not None:
        ending = endings + request.to(tl.int64) * ENDING
        tl.store(ending, tl.where(going & (scale > 0) & (top > -INF), at, -1))
        tl.store(ending + 1, rejections)
        tl.store(ending + 2 + sibling, rejected)


@triton.jit
def _residual(
    logits: tl.tuple, probs: tl.tuple, request: tl.tensor, token: tl.tensor, ending: tl.tensor, target: tl.tuple
) -> tl.tensor:
    """The weights that the tokens have left after the walk's rejections."""
    top, cutoff, total, scale = target
    at, exists = tl.load(ending), token < logits.vocabulary
    values = load_logits(locate_row(logits, request, at) + token, exists)
    weights = tl.where(values >= cutoff, weight(values, top, scale), 0.0)
    rejections = tl.load(ending + 1)
    if probs is None:
        for rejection in range(rejections):
            weights = tl.where(token == tl.load(ending + 2 + rejection), 0.0, weights)
    else:
        proposed = _load_unit(locate_row(probs, request, at) + token, exists & (rejections > 0), 1.0)
        weights = tl.maximum(weights - proposed * total, 0.0)
    return weights


@launchable()
def weigh(
    logits: tl.tuple,
    nodes: tl.int32,
    chunks: tl.int32,
    summary: tl.tuple,
    cuts: tl.tensor,
    probs: tl.tuple,
    endings: tl.tensor,
    residuals: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """One program per request and chunk of its last row: the weight left there. Only a changed chunk is read again."""
    request, chunk, maxima, sums = tl.program_id(0), tl.program_id(1), summary.maxima, summary.sums
    ending = endings + request.to(tl.int64) * ENDING
    at = tl.load(ending)
    if at >= 0:
        row, scale = request * nodes + at, tl.load(summary.scales + request)
        top, cutoff, total = _target(maxima, sums, cuts, row, chunks, scale, CHUNKS)
        peak = tl.load(maxima + row * chunks + chunk)
        left = tl.where(peak >= cutoff, tl.load(sums + row * chunks + chunk) * weight(peak, top, scale), 0.0)
        rejected = tl.load(ending + 2 + tl.arange(0, SIBLINGS))
        touched = rejected >= 0
        if probs is None:
            touched &= rejected // CHUNK == chunk
        if (left > 0) & ((cutoff > -INF) | (tl.max(touched.to(tl.int32)) > 0)):
            token = chunk * CHUNK + tl.arange(0, CHUNK)
            left = tl.sum(_residual(logits, probs, request, token, ending, (top, cutoff, total, scale)))
        tl.store(residuals + request * chunks + chunk, left)


@triton.jit
def _first_past(weights: tl.tensor, place: tl.tensor, point: tl.tensor) -> tl.tensor:
    """The first place with weight whose running sum exceeds `point`; or the last with weight; or -1."""
    first = tl.min(tl.where((weights > 0) & (tl.cumsum(weights) > point), place, NOWHERE))
    return tl.minimum(first, tl.max(tl.where(weights > 0, place, -1)))


@launchable()
def draw(
    logits: tl.tuple,
    nodes: tl.int32,
    chunks: tl.int32,
    summary: tl.tuple,
    cuts: tl.tensor,
    probs: tl.tuple,
    endings: tl.tensor,
    residuals: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    counts: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """One program per request: inverts the CDF of what is left, first over the chunks and then within one."""
    request = tl.program_id(0)
    ending = endings + request.to(tl.int64) * ENDING
    at = tl.load(ending)
    if at >= 0:
        root, scale = request * nodes, tl.load(summary.scales + request)
        top, cutoff, total = _target(summary.maxima, summary.sums, cuts, root + at, chunks, scale, CHUNKS)
        left = load_chunks(residuals, request, chunks, 0.0, CHUNKS)
        point = _load_unit(uniforms + root, True, BELOW_ONE) * tl.sum(left)
        chunk = _first_past(left, tl.arange(0, CHUNKS), point)
        point -= tl.sum(tl.where(tl.arange(0, CHUNKS) < chunk, left, 0.0))
        token = tl.maximum(chunk, 0) * CHUNK + tl.arange(0, CHUNK)
        weights = _residual(logits, probs, request, token, ending, (top, cutoff, total, scale))
        drawn = _first_past(weights, token, point)
        tl.store(tokens + root + tl.load(counts + request) - 1, drawn, mask=drawn >= 0)
