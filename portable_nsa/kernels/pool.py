"""Pools each group that a step finishes: for each channel, `sum_i softmax_i(gate[i] + bias[i]) * value[i]`.

A program takes one token and CHANNELS channels, and holds the whole span at once. It reads a token of the span from the
step if it is there, and from the request's ring if not. A second launch then writes the step's last tokens to the ring,
where they may replace what the first one read.
"""

import triton
import triton.language as tl

from ..contract.faults import Fault
from ..ops import PoolCall
from .launch import blocks, launchable, padded
from .visibility import raise_fault

_STATE_FAULT = tl.constexpr(Fault.STATE.value)
_VALUES = 4096  # that a program holds


def pool(call: PoolCall) -> None:
    tokens, state, (rows, dim), width = call.tokens, call.state, call.out.shape, call.values.shape[1]
    span = call.ratio * (1 + call.overlap)
    step = tokens.slots, tokens.rows, tokens.positions, call.limit
    inputs = call.values, call.values.stride(0), call.gates, call.gates.stride(0)
    ring = state, *state.stride()[:2], state.shape[1]
    channels = min(padded(dim), _VALUES // padded(span))
    _pool[(rows, blocks(dim, channels))](
        *(*step, *inputs, *ring, call.bias, call.out, tokens.faults),
        RATIO=call.ratio,
        SPAN=span,
        ENTRIES=padded(span),
        DIM=dim,
        WIDTH=width,
        CHANNELS=channels,
    )
    channels = min(padded(width), _VALUES)
    _keep[(call.limit, blocks(width, channels))](*step, *inputs, *ring, WIDTH=width, CHANNELS=channels)


@launchable("values", "value_stride", "gates", "gate_stride", "bias", "out")
def _pool(
    slots: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    limit: tl.int32,
    values: tl.tensor,
    value_stride: tl.int64,
    gates: tl.tensor,
    gate_stride: tl.int64,
    state: tl.tensor,
    row_stride: tl.int64,
    entry_stride: tl.int64,
    ring: tl.int32,
    bias: tl.tensor,
    out: tl.tensor,
    faults: tl.tensor,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    ENTRIES: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    token, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    position = tl.load(positions + token, token < limit, 0)
    pooled = tl.zeros((CHANNELS,), tl.float32)
    if (tl.load(slots + token, token < limit, -1) >= 0) & ((position + 1) % RATIO == 0):
        row, member = tl.load(rows + token), tl.arange(0, ENTRIES)
        source, place = token + member - (SPAN - 1), position + member - (SPAN - 1)
        exists = (member < SPAN) & (place >= 0)
        fresh = _is_at(slots, rows, positions, source, exists & (source >= 0), row, place)
        kept = exists & ~fresh
        entry = state + row.to(tl.int64) * row_stride + (tl.maximum(place, 0) % ring).to(tl.int64) * entry_stride
        lost = kept & (tl.load(entry + 2 * WIDTH, kept, 0.0) != (place + 1).to(tl.float32))
        raise_fault(faults, _STATE_FAULT, lost, row)

        # With overlap, the group before gives the first half of its channels, and this one the second.
        column = (member // RATIO * DIM)[:, None] + dims[None, :]
        from_step, from_ring = fresh[:, None] & (dims < DIM)[None, :], kept[:, None] & (dims < DIM)[None, :]
        value = tl.load(values + source[:, None] * value_stride + column, from_step, 0.0).to(tl.float32)
        gate = tl.load(gates + source[:, None] * gate_stride + column, from_step, 0.0).to(tl.float32)
        value = tl.where(from_ring, tl.load(entry[:, None] + column, from_ring, 0.0), value)
        gate = tl.where(from_ring, tl.load(entry[:, None] + WIDTH + column, from_ring, 0.0), gate)
        if bias is not None:
            gate += tl.load(bias + (member % RATIO * WIDTH)[:, None] + column, from_step | from_ring, 0.0).to(
                tl.float32
            )
        gate = tl.where(exists[:, None], gate, -float("inf"))
        weight = tl.exp(gate - tl.max(gate, 0)[None, :])
        pooled = tl.sum(weight * value, 0) / tl.sum(weight, 0)
        pooled = tl.where(tl.max(lost.to(tl.int32), 0) > 0, float("nan"), pooled)
    tl.store(out + token * DIM + dims, pooled.to(out.dtype.element_ty), dims < DIM)


@launchable("values", "value_stride", "gates", "gate_stride")
def _keep(
    slots: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    limit: tl.int32,
    values: tl.tensor,
    value_stride: tl.int64,
    gates: tl.tensor,
    gate_stride: tl.int64,
    state: tl.tensor,
    row_stride: tl.int64,
    entry_stride: tl.int64,
    ring: tl.int32,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    token, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    row, position = tl.load(rows + token), tl.load(positions + token)
    replaced = _is_at(slots, rows, positions, token + ring, token + ring < limit, row, position + ring)
    if (tl.load(slots + token) >= 0) & ~replaced:
        entry, real = (
            state + row.to(tl.int64) * row_stride + (position % ring).to(tl.int64) * entry_stride,
            dims < WIDTH,
        )
        tl.store(entry + dims, tl.load(values + token * value_stride + dims, real).to(tl.float32), real)
        tl.store(entry + WIDTH + dims, tl.load(gates + token * gate_stride + dims, real).to(tl.float32), real)
        tl.store(entry + 2 * WIDTH, (position + 1).to(tl.float32))


@triton.jit
def _is_at(
    slots: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    token: tl.tensor,
    given: tl.tensor,
    row: tl.tensor,
    position: tl.tensor,
) -> tl.tensor:
    """Whether the step's token is the one at this position of the request in this row."""
    same = (tl.load(rows + token, given, 0) == row) & (tl.load(positions + token, given, 0) == position)
    return same & (tl.load(slots + token, given, -1) >= 0)
