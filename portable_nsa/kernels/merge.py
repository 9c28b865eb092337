"""Joins the parts of a split attention, each weighted by its share of the softmax. A program takes one token's head."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..ops import AttendCall
from . import fp8
from .launch import launchable, padded, strided
from .settings import Settings

MAX_SPLITS = 32
FP16_PART_SCALE = tl.constexpr(128.0)  # a mean of fp8 values still fits fp16 after it, with the most room below
_MAX_SPLITS = tl.constexpr(MAX_SPLITS)
_STEP = tl.constexpr(8)  # parts read at once
_LN_2 = tl.constexpr(math.log(2))


def merge(settings: Settings, call: AttendCall, parts: Tensor, part_sums: Tensor) -> None:
    """`parts` is [limit, heads, splits, dim], each normalised, and `part_sums` their denominators' log2.

    Parts are fp32, or fp16 times FP16_PART_SCALE.
    """
    rows, heads, dim = call.out.shape
    _merge[(rows * heads,)](
        parts,
        part_sums,
        strided(call.out, 2),
        call.lse,
        call.sink,
        call.limit,
        heads,
        parts.shape[2],
        DIM=dim,
        WIDTH=padded(dim),
        **settings.pdl,
    )


@triton.jit
def finish(
    log_sum: tl.tensor, lse: tl.tensor, sink: tl.tensor, token: tl.tensor, head: tl.tensor, heads: tl.tensor
) -> tl.tensor:
    """Writes the lse from the denominator's log2, and returns the share of the output that the sink leaves."""
    if lse is not None:
        tl.store(lse + token * heads + head, log_sum * _LN_2, head < heads)
    share = tl.full(log_sum.shape, 1.0, tl.float32)
    if sink is not None:
        share = tl.sigmoid(log_sum * _LN_2 - tl.load(sink + head, head < heads, 0.0))
        share = tl.where(log_sum == -float("inf"), 0.0, share)
    return share


@launchable(
    "parts",
)
def _merge(
    parts: tl.tensor,
    part_sums: tl.tensor,
    out: tl.tuple,
    lse: tl.tensor,
    sink: tl.tensor,
    limit: tl.int32,
    heads: tl.int32,
    splits: tl.int32,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    if PDL_WAIT is not None:
        PDL_WAIT()
    entry = tl.program_id(0).to(tl.int64)
    token, head, dims = entry // heads, entry % heads, tl.arange(0, WIDTH)
    count = tl.where(token < limit, splits, 0)
    every = tl.arange(0, _MAX_SPLITS)
    logs = tl.load(part_sums + entry * splits + every, every < count, -float("inf"))
    peak = tl.maximum(tl.max(logs, 0), -3e38)
    total = tl.sum(tl.exp2(logs - peak), 0)
    sums = tl.zeros((_STEP, WIDTH), tl.float32)
    for first in range(0, count, _STEP):
        part = first + tl.arange(0, _STEP)[:, None]
        weights = tl.exp2(tl.load(part_sums + entry * splits + part, part < count, -float("inf")) - peak)
        sums += weights * tl.load(parts + (entry * splits + part) * DIM + dims, (part < count) & (dims < DIM), 0.0)
    share = tl.where(total == 0, 0.0, 1 / total) * finish(peak + tl.log2(total), lse, sink, token, head, heads)
    if parts.dtype.element_ty == tl.float16:
        share *= 1 / FP16_PART_SCALE
    values = fp8.narrowed(tl.sum(sums, 0) * share, out[0].dtype.element_ty)
    tl.store(out[0] + token * out[1] + head * out[2] + dims, values, dims < DIM)
