"""Each row's exact top-k and top-p cut-off, in one more read of the logits and without a sort.

`bracket` guesses two bounds from a sample of the row. `gather` lists the few logits between them. `resolve` proves
that the cut-off is in that list and bisects it, or else bisects the whole row: a bad guess costs time, never accuracy.
"""

import torch
import triton
import triton.language as tl

from .accept_rows import INF, load_chunks, load_logits, locate_row, row_mass, weight
from .launch import launchable

RUN = tl.constexpr(8)  # neighbours sampled together, since memory is read by sectors
SIGMAS = tl.constexpr(4.5)  # a bracket's margin, in standard errors of the sample's estimate
UNSEEN = tl.constexpr(12.0)  # more margin, in sampled tokens, for a tail of which the sample holds next to nothing
LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
GUESS_STEPS = tl.constexpr(20)
# The list's order varies from run to run, so it is summed in fixed point: 2^22 weights of at most 1 fit an int64.
UNIT = tl.constexpr(2.0**40)


@triton.jit
def _key(value: tl.tensor) -> tl.tensor:
    """An int32 that is ordered like the float, and is 0 for both zeros."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _value(key: tl.tensor) -> tl.tensor:
    size = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -size, size)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Rounded up, without overflow."""
    return (low >> 1) + (high >> 1) + ((low | high) & 1)


@triton.jit
def _row_facts(
    summary: tl.tuple, row: tl.tensor, request: tl.tensor, chunks: tl.tensor, CHUNKS: tl.constexpr
) -> tl.tuple:
    """Its request's scale, rank and share, and its top logit and total weight."""
    scale = tl.load(summary.scales + request)
    top, total = row_mass(summary.maxima, summary.sums, row, chunks, scale, CHUNKS)
    return scale, tl.load(summary.ranks + request), tl.load(summary.shares + request), top, total


@triton.jit
def _is_cut(scale: tl.tensor, rank: tl.tensor, share: tl.tensor) -> tl.tensor:
    return (scale > 0) & ((rank > 0) | (share < 1))


@triton.jit
def _around_rank(sample: tl.tensor, rank: tl.tensor, low: tl.tensor, high: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Close keys on either side of the sample's rank-th best."""
    for _ in range(GUESS_STEPS):
        middle = _middle(low, high)
        enough = tl.sum((sample >= _value(middle)).to(tl.float32)) >= rank
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    return low, high


@triton.jit
def _tail(sample: tl.tensor, weights: tl.tensor, bound: tl.tensor, heaviest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sample's weight below `bound`, and the margin of that estimate."""
    below = tl.where(sample < bound, weights, 0.0)
    return tl.sum(below), SIGMAS * tl.sqrt(tl.sum(below * below)) + UNSEEN * heaviest


@triton.jit
def _around_tail(
    sample: tl.tensor, dropped: tl.tensor, top: tl.tensor, scale: tl.tensor, least: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Bounds on the value below which the row has the weight `dropped`, counted in samples.

    The tail is estimated rather than the nucleus, as no token that the sample misses there can weigh much.
    """
    weights = weight(sample, top, scale)
    low, high = least, _key(top)
    for _ in range(GUESS_STEPS):
        middle = _middle(low, high)
        tail, margin = _tail(sample, weights, _value(middle), weight(_value(middle), top, scale))
        safe = tail + margin <= dropped
        low, high = tl.where(safe, middle, low), tl.where(safe, high, middle)
    lightest = weight(_value(low), top, scale)
    tail, margin = _tail(sample, weights, _value(low), lightest)
    # Enough of the next tokens, even at the lightest weight, to pass `dropped` by a margin again.
    above = tl.sum((sample >= _value(low)).to(tl.float32)) - (dropped - tail + 1.2 * margin) / lightest
    upper = tl.full((), INF, tl.float32)
    if above >= 1:
        upper = _value(_around_rank(sample, above, low, _key(top))[1])
    return tl.where(low > least, _value(low), -INF), upper


@launchable()
def bracket(
    logits: tl.tuple,
    nodes: tl.int32,
    chunks: tl.int32,
    summary: tl.tuple,
    bounds: tl.tensor,
    lengths: tl.tensor,
    CHUNKS: tl.constexpr,
    SAMPLE: tl.constexpr,
) -> None:
    """One program per row: its `bounds` (lower, upper, top logit), and an empty list. Top-k has no upper bound."""
    row = tl.program_id(0)
    scale, rank, share, top, total = _row_facts(summary, row, row // nodes, chunks, CHUNKS)
    lower, upper = tl.full((), -INF, tl.float32), tl.full((), INF, tl.float32)
    if _is_cut(scale, rank, share) & (top > -INF):
        # One run from each stratum of the row, at a hashed place so that no period in the logits can mislead it.
        runs, stratum = tl.cdiv(logits.vocabulary, RUN), tl.arange(0, SAMPLE // RUN)
        jitter = ((stratum * stratum * 1021 + stratum * 40503) & 0x7FFFFFFF) % runs
        token = ((stratum * runs + jitter) // (SAMPLE // RUN) * RUN)[:, None] + tl.arange(0, RUN)[None, :]
        start = locate_row(logits, row // nodes, row % nodes)
        sample = tl.reshape(load_logits(start + token, token < logits.vocabulary), (SAMPLE,), can_reorder=True)
        sampled = SAMPLE / (runs * RUN).to(tl.float32)
        least = _key(tl.min(tl.where(sample > -INF, sample, top)))
        if rank > 0:
            root = SIGMAS / 2 + tl.sqrt(SIGMAS * SIGMAS / 4 + rank * sampled)
            low = _around_rank(sample, root * root, least, _key(top))[0]
            lower = tl.where(low > least, _value(low), -INF)
        else:
            lower, upper = _around_tail(sample, (1 - share) * total * sampled, top, scale, least)
    else:
        top = tl.full((), -INF, tl.float32)
    tl.store(bounds + 3 * row, lower)
    tl.store(bounds + 3 * row + 1, upper)
    tl.store(bounds + 3 * row + 2, top)
    tl.store(lengths + row, 0)


@launchable()
def gather(
    logits: tl.tuple,
    nodes: tl.int32,
    maxima: tl.tensor,
    scales: tl.tensor,
    bounds: tl.tensor,
    lengths: tl.tensor,
    lists: tl.tensor,
    capacity: tl.int32,
    heads: tl.tensor,
    CHUNK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program per row and chunk: appends its logits within the bounds to the row's list, and weighs those above."""
    row, chunk = tl.program_id(0), tl.program_id(1)
    request, place = row // nodes, row * tl.num_programs(1) + chunk
    lower, upper, top = tl.load(bounds + 3 * row), tl.load(bounds + 3 * row + 1), tl.load(bounds + 3 * row + 2)
    head = tl.zeros((), tl.float32)
    if (top > -INF) & (tl.load(maxima + place) >= lower):
        # Each lane appends its own column, so only the columns' totals are scanned across threads.
        token, scale = chunk * CHUNK + tl.arange(0, LANES), tl.load(scales + request)
        start = locate_row(logits, request, row % nodes)
        lower = tl.maximum(lower, -LARGEST)  # masked logits are never listed
        lines = ()  # type: tuple[tl.tensor, ...]
        counts, above = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.float32)
        for line in tl.static_range(0, CHUNK, LANES):
            lines += (tl.load(start + token + line, mask=token + line < logits.vocabulary, other=-INF).to(tl.float32),)
        for line in tl.static_range(CHUNK // LANES):
            counts += ((lines[line] >= lower) & (lines[line] <= upper)).to(tl.int32)
            above += tl.where(lines[line] > upper, weight(lines[line], top, scale), 0.0)
        head, added = tl.sum(above), tl.sum(counts)
        first = tl.atomic_add(lengths + row, added, sem="relaxed")
        if (added > 0) & (first + added <= capacity):
            listed, entry = lists + row.to(tl.int64) * capacity, first + tl.cumsum(counts) - counts
            for line in tl.static_range(CHUNK // LANES):
                inside = (lines[line] >= lower) & (lines[line] <= upper)
                tl.store(listed + entry, lines[line], mask=inside)
                entry += inside.to(tl.int32)
    tl.store(heads + place, head)


@triton.jit
def _measure(
    values: tl.tensor,
    length: tl.tensor,
    pivot: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The number or the weight of the values from `pivot` up, and each lane's nearest values on either side."""
    amount = tl.zeros((TILE,), tl.int32 if COUNT else tl.int64)
    over, under = tl.full((TILE,), INF, tl.float32), tl.full((TILE,), -INF, tl.float32)
    for first in range(0, length, TILE):
        entry = first + tl.arange(0, TILE)
        tile = load_logits(values + entry, entry < length)
        kept = tile >= pivot
        if COUNT:
            amount += kept.to(tl.int32)
        else:
            amount += tl.where(kept, weight(tile, top, scale) * UNIT, 0.0).to(tl.int64)
        over, under = tl.minimum(over, tl.where(kept, tile, INF)), tl.maximum(under, tl.where(kept, -INF, tile))
    return tl.sum(amount).to(tl.int64), over, under


@triton.jit
def _bisect(
    values: tl.tensor,
    length: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    needed: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The greatest value in `lower..upper` from which up there is the `needed` amount, or else `lower`."""
    low, high = _key(lower), _key(upper)
    while low < high:
        middle = _middle(low, high)
        amount, over, under = _measure(values, length, _value(middle), top, scale, COUNT, TILE)
        # Moving to a value that exists ends the search in about log2(length) steps, however many of them tie.
        if amount >= needed:
            low = tl.maximum(middle, _key(tl.min(over)))
        else:
            high = tl.minimum(middle - 1, _key(tl.max(under)))
    return _value(low)


@triton.jit
def _cut(
    values: tl.tensor,
    length: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    head: tl.tensor,
    total: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    rank: tl.tensor,
    share: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The cut-off, the weight that it keeps, and whether `values` held it.

    `values` are all of the row's in `lower..upper`. Those above weigh `head`, and the whole row weighs `total`.
    """
    found, reaches_bottom = length >= rank, lower == -INF
    if rank > 0:
        lower = _bisect(values, length, lower, upper, rank, top, scale, True, TILE)
    kept = _measure(values, length, lower, top, scale, False, TILE)[0]
    head = (head * UNIT).to(tl.int64)
    if share < 1:
        whole = tl.where((rank > 0) | reaches_bottom, head + kept, (total * UNIT).to(tl.int64))
        needed = tl.maximum((share.to(tl.float64) * whole.to(tl.float64)).to(tl.int64), 1) - head
        found = (found | reaches_bottom) & (needed > 0) & (needed <= kept)
        lower = _bisect(values, length, lower, upper, needed, top, scale, False, TILE)
        kept = _measure(values, length, lower, top, scale, False, TILE)[0]
    else:
        found |= reaches_bottom
    return lower, (head + kept).to(tl.float32) * (1 / UNIT), found


@launchable()
def resolve(
    logits: tl.tuple,
    nodes: tl.int32,
    chunks: tl.int32,
    summary: tl.tuple,
    bounds: tl.tensor,
    lengths: tl.tensor,
    lists: tl.tensor,
    capacity: tl.int32,
    heads: tl.tensor,
    cuts: tl.tensor,
    CHUNKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program per row: its `cuts`, the least logit that it keeps and the weight that it keeps."""
    row = tl.program_id(0)
    scale, rank, share, top, total = _row_facts(summary, row, row // nodes, chunks, CHUNKS)
    bottom = tl.full((), -INF, tl.float32)
    cutoff, kept = bottom, total
    if _is_cut(scale, rank, share) & (top > -INF):
        found = row < 0
        if lists is not None:
            length = tl.load(lengths + row)
            if length <= capacity:
                lower, upper = tl.load(bounds + 3 * row), tl.minimum(tl.load(bounds + 3 * row + 1), top)
                head = tl.sum(load_chunks(heads, row, chunks, 0.0, CHUNKS))
                listed = lists + row.to(tl.int64) * capacity
                cutoff, kept, found = _cut(listed, length, lower, upper, head, total, top, scale, rank, share, TILE)
        if not found:
            start = locate_row(logits, row // nodes, row % nodes)
            nothing, whole = tl.zeros((), tl.float32), logits.vocabulary
            cutoff, kept, found = _cut(start, whole, bottom, top, nothing, total, top, scale, rank, share, TILE)
    tl.store(cuts + 2 * row, cutoff)
    tl.store(cuts + 2 * row + 1, kept)
