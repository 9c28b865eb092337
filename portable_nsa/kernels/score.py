"""Scores positions, `sum_h weight[t, h] * relu(index_q[t, h] . index_k[s])`, packed by the plan's schedule.

A pass's tiles are shared evenly among a fixed number of programs. A program keeps one group's queries, all heads of all
its tokens, as the columns of PARTS matrix products, and streams that group's keys through as the rows, KEYS at a time.
The tokens of a product take its columns in turns of RUN, so that a token's heads are summed within few lanes.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from ..contract.formats import Layout
from ..contract.schedule import SCORE_TILE
from ..ops import Problem, ScoreCall, TopkCall
from . import fp8
from .launch import launchable, padded, strided
from .quantise import quantise_queries
from .settings import Settings
from .visibility import SLOT_FAULT, branch_of, facts_of, locate, on_branch, raise_fault, scored_length

MAX_HEADS = 128
MAX_DIM = 256
_TILE = tl.constexpr(SCORE_TILE)
_PROBES = tl.constexpr(256)  # in one step of the search for a tile's group


def objections(settings: Settings, problem: Problem) -> list[str]:
    config, shape, layout, target = problem.config, problem.plan, problem.cache, problem.target
    assert config is not None and shape is not None and layout is not None
    found = []
    if problem.dtype == torch.float32 and layout.index_format == "plain":
        found.append("takes plain index keys of bf16 or fp16, not fp32")
    if config.index_heads > MAX_HEADS:
        found.append(f"takes at most {MAX_HEADS} index heads, not {config.index_heads}")
    if config.index_dim > MAX_DIM:
        found.append(f"takes an index_dim of at most {MAX_DIM}, not {config.index_dim}")
    columns = padded(shape.schedule.group) * padded(config.index_heads, 16)
    held = columns * _key_bytes(settings, layout, config.index_dim)
    if target.vendor != "cpu" and held > target.shared_memory:
        found.append(f"needs {held >> 10} KiB of shared memory for these queries, not {target.shared_memory >> 10}")
    return found


def score(settings: Settings, call: ScoreCall) -> Iterator[TopkCall]:
    tokens, cache, layout, shape = call.tokens, call.cache, call.cache.layout, call.tokens.limits
    schedule, index, heads, dim = shape.schedule, cache.index_pages, *call.index_q.shape[1:]
    assert index is not None
    plain = layout.index_format == "plain"
    queries, weights = (call.index_q, call.weights) if plain else quantise_queries(settings, call)
    group, head_columns, width = padded(schedule.group), padded(heads, 16), padded(dim, 32)
    tiling = settings.score(group * head_columns, _key_bytes(settings, layout, dim))
    members = max(1, min(group, tiling.heads // head_columns))
    scratch = torch.empty(schedule.scratch, dtype=torch.float32, device=call.out.device)
    for pass_index in range(call.passes):
        _score[(settings.units * tiling.occupancy,)](
            strided(queries, 2),
            weights,
            *weights.stride(),
            strided(index, 2),
            scratch,
            facts_of(tokens, cache.num_slots),
            (tokens.group_sizes, tokens.tile_starts, tokens.tile_stops, tokens.score_offsets, tokens.pass_starts),
            pass_index,
            call.num_tokens,
            shape.topk,
            heads,
            HEADS=head_columns,
            MEMBERS=members,
            PARTS=group // members,
            RUN=max(1, 4 * settings.lane_columns // members),
            DIM=dim,
            WIDTH=width,
            CACHE_PAGE=cache.page_size,
            FORMAT=layout.index_format,
            FNUZ=layout.fp8 == torch.float8_e4m3fnuz,
            NATIVE=_is_native(settings, layout),
            KEYS=tiling.keys,
            STAGES=tiling.stages,
            num_warps=tiling.warps,
            **tiling.options,
            **settings.pdl,
        )
        yield call.packed(scratch, pass_index)


def _is_native(settings: Settings, layout: Layout) -> bool:
    return layout.index_format != "plain" and layout.fp8 == settings.native_fp8


def _key_bytes(settings: Settings, layout: Layout, dim: int) -> int:
    """Of a key or a query, as it enters the matrix product."""
    return padded(dim, 32) * (1 if _is_native(settings, layout) else 2)


@launchable("scratch")
def _score(
    queries: tl.tuple,
    weights: tl.tensor,
    weight_token_stride: tl.int64,
    weight_head_stride: tl.int64,
    index: tl.tuple,
    scratch: tl.tensor,
    facts: tl.tuple,
    schedule: tl.tuple,
    pass_index: tl.int32,
    num_tokens: tl.int32,
    topk: tl.int64,
    heads: tl.int32,
    HEADS: tl.constexpr,
    MEMBERS: tl.constexpr,  # tokens of one product
    PARTS: tl.constexpr,
    RUN: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CACHE_PAGE: tl.constexpr,
    FORMAT: tl.constexpr,
    FNUZ: tl.constexpr,
    NATIVE: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    # After the launch that quantises the queries the plan is whole, so it can be read while that launch runs.
    if PDL_WAIT is not None and FORMAT == "plain":
        PDL_WAIT()
    group_sizes, tile_starts, tile_stops, score_offsets, pass_starts = schedule
    # Queries may cover fewer tokens than the plan holds.
    pass_stop = tl.minimum(tl.load(pass_starts + pass_index + 1), tl.load(tile_stops + num_tokens - 1))
    pass_start = tl.load(pass_starts + pass_index)
    pass_tiles = tl.maximum(pass_stop - pass_start, 0).to(tl.int64)
    tile = pass_start + (pass_tiles * tl.program_id(0) // tl.num_programs(0)).to(tl.int32)
    last_tile = pass_start + (pass_tiles * (tl.program_id(0) + 1) // tl.num_programs(0)).to(tl.int32)
    dims = tl.arange(0, WIDTH)
    while tile < last_tile:
        leader = _first_above(tile_stops, num_tokens, tile)
        size = tl.minimum(tl.load(group_sizes + leader), num_tokens - leader)
        first_tile, stop_tile = tl.load(tile_starts + leader), tl.minimum(tl.load(tile_stops + leader), last_tile)
        row = tl.load(facts.rows + leader)
        # Here and in the search, a zero that the compiler cannot see keeps it from hoisting what would then spill.
        members, columns = tl.arange(0, MEMBERS) + (leader >> 31), tl.arange(0, MEMBERS * HEADS) + (leader >> 31)
        column_member, head = columns // RUN % MEMBERS, columns // (RUN * MEMBERS) * RUN + columns % RUN

        if PDL_WAIT is not None:
            PDL_WAIT()
        reach, parts = 0, ()
        for part in tl.static_range(PARTS):
            token, member = leader + part * MEMBERS + members, part * MEMBERS + members < size
            seen = scored_length(facts, token, member, topk)
            reach = tl.maximum(reach, tl.max(seen, 0))
            outputs = scratch + tl.load(score_offsets + token, member, 0).to(tl.int64) * _TILE
            owner = (leader + part * MEMBERS + column_member).to(tl.int64)
            real = (part * MEMBERS + column_member < size) & (head < heads)
            weight = tl.load(weights + owner * weight_token_stride + head.to(tl.int64) * weight_head_stride, real, 0.0)
            starts = queries[0] + owner * queries[1] + head.to(tl.int64) * queries[2]
            query = _load(starts[None, :] + dims[:, None], real[None, :] & (dims < DIM)[:, None], FORMAT, FNUZ, NATIVE)
            parts += ((query, weight.to(tl.float32), seen, outputs, branch_of(facts, token, member)),)

        lost = tl.zeros((KEYS,), tl.int1)
        for first in tl.range((tile - first_tile) * _TILE, (stop_tile - first_tile) * _TILE, KEYS, num_stages=STAGES):
            position = first + tl.arange(0, KEYS)
            stored, page, offset = _find_keys(facts, row, first, reach, CACHE_PAGE, KEYS)
            lost |= (position < reach) & ~stored
            pages = index[0] + page.to(tl.int64) * index[1]
            if FORMAT == "plain":
                places = (offset.to(tl.int64) * index[2])[:, None] + dims[None, :]
            else:
                places = fp8.key_bytes(offset, dims, DIM, FORMAT == "fp8_preshuffled")
            keys = _load(pages[:, None] + places, (dims < DIM)[None, :], FORMAT, FNUZ, NATIVE)
            scales = 1.0
            if FORMAT != "plain":
                scales = tl.load((pages + CACHE_PAGE * DIM).to(tl.pointer_type(tl.float32)) + offset)[:, None]
            for part in tl.static_range(PARTS):
                _score_part(parts[part], keys, scales, position[:, None], stored[:, None], MEMBERS, RUN)
        raise_fault(facts.faults, SLOT_FAULT, lost, row)
        tile = stop_tile
    if PDL_WAIT is not None:  # no program may end before the previous kernel has
        PDL_WAIT()


@triton.jit
def _score_part(
    part: tl.tuple,
    keys: tl.tensor,
    scales: tl.tensor,
    position: tl.tensor,
    stored: tl.tensor,
    MEMBERS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    query, weight, seen, outputs, branch = part
    terms = tl.maximum(tl.dot(keys, query), 0.0, tl.PropagateNan.ALL) * weight[None, :]
    terms = tl.reshape(terms, (keys.shape[0], query.shape[1] // (MEMBERS * RUN), MEMBERS, RUN))
    sums = tl.sum(tl.sum(terms, 1), 2) * scales
    shown = stored & (position < seen[None, :])
    if len(branch) > 0:
        shown &= on_branch(position, branch[0][None, :], branch[1][None, :])
    tl.store(outputs[None, :] + position, tl.where(shown, sums, -float("inf")), seen[None, :] > 0)


@triton.jit
def _first_above(ascending: tl.tensor, count: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """The index of the first entry above `bound`. Wide steps, because each costs a wait for memory."""
    start, stop = 0, count
    while start < stop:
        step = tl.cdiv(stop - start, _PROBES)
        probe = start + (tl.arange(0, _PROBES) + 1 + (bound >> 31)) * step - 1
        start += step * tl.sum((tl.load(ascending + probe, probe < stop, bound + 1) <= bound).to(tl.int32), 0)
        stop = tl.minimum(stop, start + step - 1)
    return start


@triton.jit
def _find_keys(
    facts: tl.tuple,
    row: tl.tensor,
    first: tl.tensor,
    reach: tl.tensor,
    CACHE_PAGE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Whether each of KEYS positions is in the cache, and its page and offset, which are safe to read if it is not."""
    steps = tl.arange(0, KEYS)
    if facts.TABLE_PAGE % KEYS == 0:
        slot = locate(facts, row, first, first < reach) + tl.zeros_like(steps)
        offset = first % CACHE_PAGE + steps
    else:
        slot = locate(facts, row, first + steps, first + steps < reach)
        offset = tl.maximum(slot, 0) % CACHE_PAGE
    return slot >= 0, tl.maximum(slot, 0) // CACHE_PAGE, offset


@triton.jit
def _load(at: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr, FNUZ: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Keys or queries, as they enter the matrix product."""
    if FORMAT == "plain":
        operand = tl.load(at, mask, 0)
    elif NATIVE:
        operand = tl.load(at.to(tl.pointer_type(tl.float8e4b8 if FNUZ else tl.float8e4nv)), mask, 0.0)
    else:
        operand = fp8.decode(tl.load(at, mask, 0), FNUZ, False)
    return operand
