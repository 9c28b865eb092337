"""Attends to the picked rows: `softmax(scale * q . latent)` over their latent values.

A program takes one token, HEADS heads and one split of the picks. It turns its picks into slots, then streams their
rows KEYS at a time through an online softmax. Keys are the long side of both matrix products, so few heads cost little.
Rows are handled in tiles of one scale each. fp8 values enter the products unscaled and exact, as fp16, and the scales
go on the logits and the probabilities. A small batch is split to fill the device, and `merge` joins the parts.
"""

import math

import torch
import triton
import triton.language as tl

from ..contract.formats import SCALE_TILE
from ..ops import AttendCall, Problem
from . import fp8
from .launch import blocks, launchable, padded, strided
from .merge import MAX_SPLITS, finish, merge
from .settings import Settings
from .visibility import facts_of, locate_picks

MAX_LATENT_DIM = 512
MAX_ROPE_DIM = 128
_LEAST_SPLIT = 64  # picks
_PICKS = tl.constexpr(512)  # turned into slots at once
_FP16_PEAK = tl.constexpr(14)  # operands are scaled to reach 2 ** this, which leaves the most room below


def objections(problem: Problem) -> list[str]:
    config, found = problem.config, []
    assert config is not None
    if problem.dtype == torch.float32:
        found.append("takes bf16 or fp16, not fp32")
    if config.latent_dim > MAX_LATENT_DIM:
        found.append(f"takes a latent_dim of at most {MAX_LATENT_DIM}, not {config.latent_dim}")
    if config.rope_dim > MAX_ROPE_DIM:
        found.append(f"takes a rope_dim of at most {MAX_ROPE_DIM}, not {config.rope_dim}")
    return found


def attend(settings: Settings, call: AttendCall) -> None:
    tokens, cache, layout, latent = call.tokens, call.cache, call.cache.layout, call.cache.latent_pages
    assert latent is not None and layout.latent_format is not None
    (rows, heads, dim), width, device = call.out.shape, call.picks.shape[1], call.out.device
    head_block, tiling = settings.attend(padded(heads, 8), layout.latent_format)
    head_blocks = blocks(heads, head_block)
    wanted = 1 if call.batch_invariant else settings.units * tiling.occupancy // (call.limit * head_blocks)
    split = blocks(width, tiling.keys * max(1, min(wanted, MAX_SPLITS, width // _LEAST_SPLIT))) * tiling.keys
    splits = blocks(width, split)
    parts = part_sums = None
    if splits > 1:
        parts = torch.empty((call.limit, heads, splits, dim), dtype=torch.float32, device=device)
        part_sums = torch.empty((call.limit, heads, splits), dtype=torch.float32, device=device)
    tile = min(padded(dim, 16), SCALE_TILE)
    _attend[((call.limit if splits > 1 else rows) * head_blocks, splits)](
        strided(call.q_nope, 2),
        strided(call.q_rope, 2),
        strided(latent, 2),
        strided(call.out, 2),
        call.lse,
        call.sink,
        parts,
        part_sums,
        call.picks,
        call.picks.stride(0),
        torch.empty((call.limit, splits * split), dtype=torch.int32, device=device),
        facts_of(tokens, cache.num_slots),
        call.limit,
        heads,
        width,
        split,
        call.scale * math.log2(math.e),
        HEADS=head_block,
        DIM=dim,
        TILE=tile,
        TILES=blocks(dim, tile),
        ROPE_DIM=cache.config.rope_dim,
        ROPE_WIDTH=padded(cache.config.rope_dim, 16),
        CACHE_PAGE=0 if latent.stride(0) == cache.page_size * latent.stride(1) else cache.page_size,
        FORMAT=layout.latent_format,
        FNUZ=layout.fp8 == torch.float8_e4m3fnuz,
        NATIVE=layout.fp8 == settings.native_fp8,
        KEYS=tiling.keys,
        STAGES=tiling.stages,
        num_warps=tiling.warps,
        **tiling.options,
    )
    if parts is not None and part_sums is not None:
        merge(call, parts, part_sums)


@launchable("parts", "found")
def _attend(
    q_nope: tl.tuple,
    q_rope: tl.tuple,
    latent: tl.tuple,
    out: tl.tuple,
    lse: tl.tensor,
    sink: tl.tensor,
    parts: tl.tensor,
    part_sums: tl.tensor,
    picks: tl.tensor,
    pick_stride: tl.int64,
    found: tl.tensor,
    facts: tl.tuple,
    limit: tl.int32,
    heads: tl.int32,
    width: tl.int32,
    split: tl.int32,
    scale: tl.float32,  # to base 2, like every logit here
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    ROPE_WIDTH: tl.constexpr,
    CACHE_PAGE: tl.constexpr,  # 0 where rows are evenly spaced across pages
    FORMAT: tl.constexpr,
    FNUZ: tl.constexpr,
    NATIVE: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    head_blocks, part, splits = tl.cdiv(heads, HEADS), tl.program_id(1), tl.num_programs(1)
    token = (tl.program_id(0) // head_blocks).to(tl.int64)
    head = (tl.program_id(0) % head_blocks * HEADS + tl.arange(0, HEADS)).to(tl.int64)
    given = token < limit

    # Every head block of a token writes the same slots here, and reads them only after its own writes.
    found += (token * splits + part) * (split // KEYS) * KEYS
    count = 0
    for first in range(0, tl.where(given, split, 0), _PICKS):
        place = first + tl.arange(0, _PICKS)
        column = part * split + place
        pick = tl.load(picks + token * pick_stride + column, (place < split) & (column < width), -1)
        located = locate_picks(facts, token, given, pick)
        tl.store(found + place, located, place < split)
        count = tl.maximum(count, tl.max(tl.where(located >= 0, place + 1, 0), 0))

    real = given & (head < heads)
    queries, factors, sums = (), (), ()
    for tile in tl.static_range(TILES):
        starts = q_nope[0] + token * q_nope[1] + head * q_nope[2] + tile * TILE
        query, factor = _query(starts, real, DIM - tile * TILE, TILE, FORMAT != "plain")
        queries, factors = queries + (query,), factors + (factor * scale,)  # noqa: RUF005 - Triton has no unpacking
        sums += (tl.zeros((TILE, HEADS), tl.float32),)
    if ROPE_DIM > 0:
        starts = q_rope[0] + token * q_rope[1] + head * q_rope[2]
        rope_query, rope_factor = _query(starts, real, ROPE_DIM, ROPE_WIDTH, FORMAT == "fp8_raw")
    tl.debug_barrier()

    peak = tl.full((HEADS,), -3e38, tl.float32)
    totals = tl.zeros((KEYS, HEADS), tl.float32)
    for first in tl.range(0, count, KEYS, num_stages=STAGES):
        slot = tl.load(found + first + tl.arange(0, KEYS))
        picked, stored, scales, rope = _fetch(latent, slot, DIM, TILE, ROPE_DIM, ROPE_WIDTH, CACHE_PAGE, FORMAT)
        tiles = ()
        for tile in tl.static_range(TILES):
            tiles += (_operand(stored[tile], FNUZ, NATIVE),)

        logits, largest = tl.zeros((KEYS, HEADS), tl.float32), tl.full((KEYS,), 2.0**-60, tl.float32)
        if ROPE_DIM > 0:
            logits = _rope_dot(_operand(rope, FNUZ, NATIVE), rope_query) * (rope_factor * scale)[None, :]
        for tile in tl.static_range(TILES):
            dots = tl.dot(tiles[tile], queries[tile]) * factors[tile][None, :]
            if FORMAT == "fp8":
                largest = tl.maximum(largest, scales[tile])
                dots *= scales[tile][:, None]
            logits += dots
        logits = tl.where(picked[:, None], logits, -float("inf"))

        # The peak follows probability times scale, which is what must fit fp16.
        lift = tl.log2(largest)[:, None] if FORMAT == "fp8" else 0.0
        new_peak = tl.maximum(peak, tl.max(logits + lift, 0))
        decay = tl.exp2(peak - new_peak)[None, :]
        peak = new_peak
        # The bound acts only on logits so large that adding the lift to them was rounded away.
        weights = tl.exp2(tl.minimum(logits - peak[None, :], 1.0 - lift, tl.PropagateNan.ALL) + _FP16_PEAK)
        totals = totals * decay + weights
        updated = ()
        for tile in tl.static_range(TILES):
            scaled = weights * scales[tile][:, None] if FORMAT == "fp8" else weights
            updated += (tl.dot(tl.trans(tiles[tile]), scaled.to(tiles[tile].dtype), sums[tile] * decay),)
        sums = updated

    total = tl.sum(totals, 0)
    log_sum = peak + (tl.log2(total) - _FP16_PEAK)
    share = tl.where(total == 0, 0.0, 1 / total)
    if parts is None:
        share *= finish(log_sum, lse, sink, token, head, heads)
        starts = out[0] + token * out[1] + head * out[2]
    else:
        entry = (token * heads + head) * splits + part
        tl.store(part_sums + entry, log_sum, head < heads)
        starts = parts + entry * DIM
    for tile in tl.static_range(TILES):
        dims = tile * TILE + tl.arange(0, TILE)[:, None]
        values = fp8.narrowed(sums[tile] * share[None, :], starts.dtype.element_ty)
        tl.store(starts[None, :] + dims, values, (head < heads)[None, :] & (dims < DIM))


@triton.jit
def _query(
    starts: tl.tensor, real: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr, AS_FP16: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[WIDTH, heads] of queries, and for each head the power of two that restores what fitting it to fp16 took."""
    dims = tl.arange(0, WIDTH)[:, None]
    query = tl.load(starts[None, :] + dims, real[None, :] & (dims < DIM), 0.0)
    factor = tl.full(real.shape, 1.0, tl.float32)
    if AS_FP16 and query.dtype != tl.float16:
        wide = query.to(tl.float32)
        exponent = tl.max(wide.to(tl.int32, bitcast=True) & 0x7F800000, 0) >> 23
        exponent = tl.maximum(exponent - _FP16_PEAK, 1)
        factor = (exponent << 23).to(tl.float32, bitcast=True)
        query = (wide * ((254 - exponent) << 23).to(tl.float32, bitcast=True)[None, :]).to(tl.float16)
    return query, factor


@triton.jit
def _fetch(
    pages: tl.tuple,
    slot: tl.tensor,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    ROPE_WIDTH: tl.constexpr,
    CACHE_PAGE: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple, tl.tuple, tl.tensor]:
    """Which slots are real, and their rows as stored: the tiles, any scales, and the rotary part. The rest are zero."""
    latent, page_stride, row_stride = pages
    picked = slot >= 0
    if CACHE_PAGE == 0:
        row = latent + slot.to(tl.int64) * row_stride
    else:
        row = latent + (slot // CACHE_PAGE).to(tl.int64) * page_stride + (slot % CACHE_PAGE).to(tl.int64) * row_stride
    tiles, scales, rope_row = (), (), row + DIM
    for tile in tl.static_range((DIM + TILE - 1) // TILE):
        tiles += (_values(row + tile * TILE, picked, DIM - tile * TILE, TILE),)
        if FORMAT == "fp8":
            scales += (tl.load(rope_row.to(tl.pointer_type(tl.float32)) + tile, picked, 0.0),)
    if FORMAT == "fp8":
        rope_row = (rope_row + DIM // TILE * 4).to(tl.pointer_type(tl.bfloat16))
    return picked, tiles, scales, _values(rope_row, picked, ROPE_DIM, ROPE_WIDTH)


@triton.jit
def _values(rows: tl.tensor, picked: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + dims, picked[:, None] & (dims < DIM), 0)


@triton.jit
def _operand(values: tl.tensor, FNUZ: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    return fp8.decode(values, FNUZ, NATIVE) if values.dtype == tl.uint8 else values


@triton.jit
def _rope_dot(keys: tl.tensor, query: tl.tensor) -> tl.tensor:
    """Keys times queries. Against bf16 keys, an fp16 query is the exact sum of two bf16."""
    if query.dtype == keys.dtype:
        dots = tl.dot(keys, query)
    else:
        high = query.to(tl.float32).to(tl.bfloat16)
        dots = tl.dot(keys, high, tl.dot(keys, (query.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)))
    return dots
