"""Speculative verify without a softmax in memory.

Greedy is two launches and one read of the logits. Sampling adds two, which read parts of one row per request. Top-k and
top-p add three, which read the logits once more. Min-p adds two. Packed logits and seeds add a small one each.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import AcceptCall, reads
from . import accept_cutoff, accept_min_p, accept_nodes, accept_rows, accept_walk
from .launch import blocks, padded
from .settings import AcceptSettings

_LEAST_CHUNKS = 64  # holds every vocabulary in use, so that they share compiled kernels
_LISTED_SHARE = 8  # a row's list has room for one logit in this many


class _Summary(NamedTuple):
    """What `summarise` writes. All but the first two are None if every request is greedy."""

    maxima: Tensor  # [rows, chunks]
    leaders: Tensor
    sums: Tensor | None = None
    scales: Tensor | None = None  # [requests]
    ranks: Tensor | None = None
    shares: Tensor | None = None


class _Nodes(NamedTuple):
    """The plan's facts. Node i of request b is entry b * D + i."""

    slots: Tensor
    positions: Tensor
    rows: Tensor


@dataclasses.dataclass(kw_only=True, slots=True)
class _Call(AcceptCall):
    """A call whose `slots` go by node, and whose seeds have become `uniforms`."""

    firsts: Tensor | None = None
    table_rows: Tensor | None = None


@reads("min_p", "seeds", "new_lens")
def accept(tuning: AcceptSettings, given: AcceptCall) -> None:
    call, requests = _settle_nodes(given), len(given.drafts)
    summary = _summarise(call, tuning)
    chunks = summary.maxima.shape[1]
    cuts = endings = None
    if call.uniforms is not None:
        endings = _empty(call, torch.int32, requests, accept_walk.ENDING.value)
        if isinstance(call.top_k, Tensor) or isinstance(call.top_p, Tensor) or call.top_k or call.top_p < 1:
            cuts = _cut_rows(call, summary, tuning)
        if isinstance(call.min_p, Tensor) or call.min_p > 0:
            cuts = _raise_cuts(call, summary, cuts, tuning)
    probs = None if call.uniforms is None or call.draft_probs is None else _rows(call.draft_probs)
    stops = call.stop_tokens
    accept_walk.walk[(requests,)](
        *_logits(call),
        chunks,
        *summary[:4],
        cuts,
        probs,
        call.uniforms,
        call.drafts,
        call.parents,
        *_slots(call),
        *((None, 0, 0) if stops is None else (stops, stops.shape[1] * (len(stops) > 1), stops.shape[1])),
        *_setting(call.max_new, 0),
        call.tokens,
        call.counts,
        call.path,
        endings,
        call.table_rows,
        None if call.plan is None else call.plan.faults,
        CHUNKS=padded(chunks, _LEAST_CHUNKS),
        num_warps=1,
    )
    if endings is not None:
        last_rows = *_summarised(call, summary), cuts, probs, endings, _empty(call, torch.float32, requests, chunks)
        options = {"CHUNK": tuning.chunk, "CHUNKS": padded(chunks, _LEAST_CHUNKS), "num_warps": tuning.chunk_warps}
        accept_walk.weigh[(requests, chunks)](*last_rows, **options)
        accept_walk.draw[(requests,)](*last_rows, call.uniforms, call.tokens, call.counts, **options)


def _settle_nodes(given: AcceptCall) -> _Call:
    call = _Call(**{name: getattr(given, name) for name in AcceptCall.__dataclass_fields__})
    if call.plan is None:
        return call
    (requests, nodes), facts = call.drafts.shape, _Nodes(call.plan.slots, call.plan.positions, call.plan.rows)
    if call.new_lens is not None:
        planned, facts = facts, _Nodes(*(_empty(call, torch.int32, requests * nodes) for _ in facts))
        call.firsts, call.slots = _empty(call, torch.int32, requests), facts.slots
        sizes = len(call.new_lens), nodes, min(len(call.logits), len(planned.slots))
        accept_nodes.unpack[(requests,)](call.new_lens, *sizes, planned, call.firsts, facts)
    if call.seeds is not None:
        call.uniforms, rows = _empty(call, torch.float32, requests, nodes), requests * nodes
        grid = (blocks(rows, accept_nodes.TILE.value),)
        accept_nodes.toss[grid](call.seeds, facts.positions, len(facts.positions), nodes, rows, call.uniforms)
    call.table_rows = facts.rows
    return call


def _summarise(call: _Call, tuning: AcceptSettings) -> _Summary:
    (requests, nodes), vocabulary = call.drafts.shape, call.logits.shape[-1]
    grid = requests * nodes, blocks(vocabulary, tuning.chunk)
    arrays = [_empty(call, torch.float32, *grid), _empty(call, torch.int32, *grid)]
    settings: tuple[Any, ...] = (None, 0.0, None, 0, None, 1.0)
    if call.uniforms is not None:
        arrays.append(_empty(call, torch.float32, *grid))
        arrays += [_empty(call, dtype, requests) for dtype in (torch.float32, torch.int32, torch.float32)]
        settings = (*_setting(call.temperature, 0.0), *_setting(call.top_k, 0), *_setting(call.top_p, 1.0))
    summary = _Summary(*arrays)
    accept_rows.summarise[grid](
        *_logits(call), *_slots(call), *settings, *summary, CHUNK=tuning.chunk, num_warps=tuning.chunk_warps
    )
    return summary


def _cut_rows(call: _Call, summary: _Summary, tuning: AcceptSettings) -> Tensor:
    """[rows, 2]: the least logit that top-k and top-p keep, and the weight that they keep."""
    (rows, chunks), vocabulary = summary.maxima.shape, call.logits.shape[-1]
    listed: tuple[Any, ...] = (None, None, None, 0, None)
    if vocabulary > tuning.sample:
        capacity = blocks(vocabulary, _LISTED_SHARE * tuning.tile) * tuning.tile
        lists, heads = _empty(call, call.logits.dtype, rows, capacity), _empty(call, torch.float32, rows, chunks)
        listed = *_bracket(call, summary, tuning), lists, capacity, heads
        accept_cutoff.gather[(rows, chunks)](
            *_logits(call),
            summary.maxima,
            summary.scales,
            *listed,
            CHUNK=tuning.chunk,
            LANES=tuning.gather_lanes,
            num_warps=tuning.gather_warps,
        )
    cuts = _empty(call, torch.float32, rows, 2)
    accept_cutoff.resolve[(rows,)](
        *_summarised(call, summary),
        *listed,
        cuts,
        CHUNKS=padded(chunks, _LEAST_CHUNKS),
        TILE=tuning.tile,
        num_warps=tuning.tile_warps,
    )
    return cuts


def _raise_cuts(call: _Call, summary: _Summary, earlier: Tensor | None, tuning: AcceptSettings) -> Tensor:
    """The same after min-p."""
    rows, chunks = summary.maxima.shape
    shared = *_summarised(call, summary), *_setting(call.min_p, 0.0), _empty(call, torch.float32, rows, chunks)
    cuts, width = _empty(call, torch.float32, rows, 2), padded(chunks, _LEAST_CHUNKS)
    accept_min_p.weigh_likely[(rows, chunks)](*shared, CHUNK=tuning.chunk, CHUNKS=width, num_warps=tuning.chunk_warps)
    accept_min_p.raise_cuts[(rows,)](*shared[1:], earlier, cuts, CHUNKS=width, num_warps=1)
    return cuts


def _bracket(call: _Call, summary: _Summary, tuning: AcceptSettings) -> tuple[Tensor, Tensor]:
    """Each row's guessed bounds, and the length of its list."""
    rows, chunks = summary.maxima.shape
    guess = _empty(call, torch.float32, rows, 3), _empty(call, torch.int32, rows)
    accept_cutoff.bracket[(rows,)](
        *_summarised(call, summary),
        *guess,
        CHUNKS=padded(chunks, _LEAST_CHUNKS),
        SAMPLE=tuning.sample,
        num_warps=tuning.sample_warps,
    )
    return guess


def _summarised(call: _Call, summary: _Summary) -> tuple[Any, ...]:
    return *_logits(call), summary.maxima.shape[1], summary


def _logits(call: _Call) -> tuple[Any, ...]:
    return _rows(call.logits, call.firsts), call.drafts.shape[1]


def _rows(values: Tensor, firsts: Tensor | None = None) -> accept_rows.Rows | accept_rows.PackedRows:
    rows = values, values.stride(0), values.stride(-2), values.shape[-1]
    return accept_rows.Rows(*rows) if firsts is None else accept_rows.PackedRows(*rows, firsts)


def _slots(call: _Call) -> tuple[Tensor | None, int]:
    return call.slots, 0 if call.slots is None else len(call.slots)


def _setting(value: Tensor | float, unused: float) -> tuple[Tensor | None, float]:
    return (value, unused) if isinstance(value, Tensor) else (None, value)


def _empty(call: _Call, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=call.drafts.device)
