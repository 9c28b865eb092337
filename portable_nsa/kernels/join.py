"""Joins two attentions into one softmax, each weighted by its lse. A program takes HEADS heads of one token."""

import triton.language as tl

from ..ops import JoinCall
from . import fp8
from .launch import blocks, launchable, padded
from .visibility import SLOT_FAULT

_VALUES = 4096  # of each attention, in one program


def join(call: JoinCall) -> None:
    tokens, (rows, heads, dim) = call.tokens, call.out.shape
    held = max(1, min(padded(heads), _VALUES // padded(dim)))
    _join[(rows, blocks(heads, held))](
        *(call.out, *call.out.stride()[:2], call.out_lse, call.other, call.other_lse, call.sink, call.lse, heads),
        *(tokens.slots, tokens.rows, tokens.faults, tokens.limits.max_tokens, call.cache_slots),
        HEADS=held,
        DIM=dim,
        WIDTH=padded(dim),
    )


@launchable("out", "token_stride", "head_stride", "other")
def _join(
    out: tl.tensor,
    token_stride: tl.int64,
    head_stride: tl.int64,
    out_lse: tl.tensor,
    other: tl.tensor,
    other_lse: tl.tensor,
    sink: tl.tensor,
    lse: tl.tensor,
    heads: tl.int32,
    slots: tl.tensor,
    rows: tl.tensor,
    faults: tl.tensor,
    max_tokens: tl.int32,
    cache_slots: tl.int32,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    entry, real, dims = token * heads + head, head < heads, tl.arange(0, WIDTH)[None, :]
    first, second = tl.load(out_lse + entry, real, 0.0), tl.load(other_lse + entry, real, 0.0)
    peak = tl.maximum(tl.maximum(first, second), -3e38)
    first, second = tl.exp(first - peak), tl.exp(second - peak)
    total = first + second
    if lse is not None:
        tl.store(lse + entry, peak + tl.log(total), real)
    share = 1 / (total if sink is None else total + tl.exp(tl.load(sink + head, real, 0.0) - peak))
    share = tl.where(total == 0, 0.0, share)

    own, wanted = out + token * token_stride + head[:, None] * head_stride + dims, real[:, None] & (dims < DIM)
    values = tl.load(own, wanted, 0.0).to(tl.float32) * (first * share)[:, None]
    values += tl.load(other + entry[:, None] * DIM + dims, wanted, 0.0).to(tl.float32) * (second * share)[:, None]
    tl.debug_barrier()  # in a small tile, several threads read the value that one of them replaces
    tl.store(own, fp8.narrowed(values, out.dtype.element_ty), wanted)

    outside = tl.load(slots + token, token < max_tokens, -1) >= cache_slots
    tl.store(faults + SLOT_FAULT, tl.load(rows + token, outside, 0) + 2, outside)
