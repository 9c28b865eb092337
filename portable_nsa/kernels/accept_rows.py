"""The one full read of the logits, and the arithmetic that all of accept's kernels share.

A *row* is one node's logits, cut into *chunks*. A token's *weight* is its probability over that of the row's best
token, `exp2((logit - top) * scale)`. Chunks do not depend on the batch, so neither do a request's bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .launch import launchable

INF = tl.constexpr(float("inf"))
NOWHERE = tl.constexpr(2**31 - 1)
LOG2_E = tl.constexpr(1.4426950408889634)


class Rows(NamedTuple):
    """Logits or probabilities, [requests, nodes, vocabulary]. Triton specialises on whether rows load as vectors."""

    start: Tensor
    request_stride: int
    node_stride: int
    vocabulary: int


class PackedRows(NamedTuple):
    """Logits, [tokens, vocabulary]. It is a type of its own because Triton cannot carry a None in a tuple."""

    start: Tensor
    request_stride: int
    node_stride: int
    vocabulary: int
    firsts: Tensor  # each request's first row, which stands for its number


@triton.jit
def locate_row(rows: tl.tuple, request: tl.int32, node: tl.int32) -> tl.tensor:
    if len(rows) == 5:
        request = tl.load(rows.firsts + request)
    return rows.start + request.to(tl.int64) * rows.request_stride + node.to(tl.int64) * rows.node_stride


@triton.jit
def load_logits(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As fp32, with -inf for NaN and for what is masked."""
    logits = tl.load(pointers, mask=mask, other=-INF).to(tl.float32)
    return tl.where(logits > -INF, logits, -INF)


@triton.jit
def weight(logits: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    # The comparison also serves a top of +inf and a scale that overflowed.
    return tl.where(logits == top, 1.0, tl.exp2((logits - top) * scale))


@triton.jit
def setting(per_request: tl.tensor, for_all: tl.tensor, request: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.full((), for_all, dtype) if per_request is None else tl.load(per_request + request).to(dtype)


@triton.jit
def was_stored(slots: tl.tensor, num_slots: tl.tensor, row: tl.tensor) -> tl.tensor:
    return row >= 0 if slots is None else tl.load(slots + row, mask=row < num_slots, other=-1) >= 0


@triton.jit
def load_chunks(
    values: tl.tensor, row: tl.tensor, chunks: tl.tensor, other: tl.float32, CHUNKS: tl.constexpr
) -> tl.tensor:
    chunk = tl.arange(0, CHUNKS)
    return tl.load(values + row * chunks + chunk, mask=chunk < chunks, other=other)


@triton.jit
def row_mass(
    maxima: tl.tensor, sums: tl.tensor, row: tl.tensor, chunks: tl.tensor, scale: tl.tensor, CHUNKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A row's top logit, and the sum of its weights."""
    tops = load_chunks(maxima, row, chunks, -INF, CHUNKS)
    top = tl.max(tops)
    return top, tl.sum(load_chunks(sums, row, chunks, 0.0, CHUNKS) * weight(tops, top, scale))


@launchable()
def summarise(
    logits: tl.tuple,
    nodes: tl.int32,
    slots: tl.tensor,
    num_slots: tl.int32,
    temperatures: tl.tensor,
    temperature: tl.float32,
    top_ks: tl.tensor,
    top_k: tl.int32,
    top_ps: tl.tensor,
    top_p: tl.float32,
    maxima: tl.tensor,
    leaders: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    ranks: tl.tensor,
    shares: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """One program per row and chunk: its maximum, the first token that has it, and with `sums` its weights' sum.

    It also settles each request's settings for the later kernels: a scale of 0 is greedy, a rank of 0 turns top-k off,
    and a share of 1 turns top-p off.
    """
    row, chunk = tl.program_id(0), tl.program_id(1)
    request, node = row // nodes, row % nodes
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    start = locate_row(logits, request, node)
    values = load_logits(start + token, (token < logits.vocabulary) & was_stored(slots, num_slots, row))
    top = tl.max(values)
    place = row * tl.num_programs(1) + chunk
    tl.store(maxima + place, top)
    tl.store(leaders + place, tl.min(tl.where(values == top, token, NOWHERE)))
    if sums is not None:
        heat = setting(temperatures, temperature, request, tl.float32)
        rank = setting(top_ks, top_k, request, tl.int64)
        scale = tl.where((heat > 0) & (rank != 1), tl.maximum(LOG2_E / heat, 1e-37), 0.0)
        tl.store(sums + place, tl.sum(weight(values, top, scale)))
        if (node == 0) & (chunk == 0):
            share = setting(top_ps, top_p, request, tl.float32)
            tl.store(scales + request, scale)
            tl.store(ranks + request, tl.where((rank > 0) & (rank < logits.vocabulary), rank, 0).to(tl.int32))
            tl.store(shares + request, tl.where(share < 1, tl.maximum(share, 0.0), 1.0))
