"""Raises each row's cut-off to min-p's, which follows from its top logit. Only chunks that reach it are read again."""

import triton
import triton.language as tl

from .accept_rows import INF, load_chunks, load_logits, locate_row, row_mass, setting, weight
from .launch import launchable


@triton.jit
def _floor(top: tl.tensor, scale: tl.tensor, share: tl.tensor) -> tl.tensor:
    """The logit whose weight is `share`, or -inf where min-p is off."""
    applies = (scale > 0) & (share > 0) & (top > -INF)
    return tl.where(applies, top + tl.minimum(tl.log2(tl.minimum(share, 1.0)) / scale, 0.0), -INF)


@launchable()
def weigh_likely(
    logits: tl.tuple,
    nodes: tl.int32,
    chunks: tl.int32,
    summary: tl.tuple,
    min_ps: tl.tensor,
    min_p: tl.float32,
    likely: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """One program per row and chunk: the weight of its logits from the floor up."""
    row, chunk = tl.program_id(0), tl.program_id(1)
    request, place = row // nodes, row * chunks + chunk
    top, scale = tl.max(load_chunks(summary.maxima, row, chunks, -INF, CHUNKS)), tl.load(summary.scales + request)
    floor, kept = _floor(top, scale, setting(min_ps, min_p, request, tl.float32)), tl.zeros((), tl.float32)
    if (floor > -INF) & (tl.load(summary.maxima + place) >= floor):
        token = chunk * CHUNK + tl.arange(0, CHUNK)
        values = load_logits(locate_row(logits, request, row % nodes) + token, token < logits.vocabulary)
        kept = tl.sum(tl.where(values >= floor, weight(values, top, scale), 0.0))
    tl.store(likely + place, kept)


@launchable()
def raise_cuts(
    nodes: tl.int32,
    chunks: tl.int32,
    summary: tl.tuple,
    min_ps: tl.tensor,
    min_p: tl.float32,
    likely: tl.tensor,
    earlier: tl.tensor,
    cuts: tl.tensor,
    CHUNKS: tl.constexpr,
) -> None:
    """One program per row: the higher of the floor and the `earlier` cut-off, and the weight that it keeps."""
    row = tl.program_id(0)
    scale = tl.load(summary.scales + row // nodes)
    top, kept = row_mass(summary.maxima, summary.sums, row, chunks, scale, CHUNKS)
    cutoff = tl.full((), -INF, tl.float32)
    if earlier is not None:
        cutoff, kept = tl.load(earlier + 2 * row), tl.load(earlier + 2 * row + 1)
    floor = _floor(top, scale, setting(min_ps, min_p, row // nodes, tl.float32))
    tl.store(cuts + 2 * row, tl.where(floor > cutoff, floor, cutoff))
    tl.store(cuts + 2 * row + 1, tl.where(floor > cutoff, tl.sum(load_chunks(likely, row, chunks, 0.0, CHUNKS)), kept))
