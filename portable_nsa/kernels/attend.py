"""Attends to the picked rows: `softmax(scale * q . latent)` over their latent values.

A program takes HEADS heads of one token, and one split of the picks. It turns its picks into slots, then streams their
rows KEYS at a time through an online softmax. With few heads, keys are the rows of both matrix products, so that no
head is padding; with many, heads are. Rows are handled in tiles of one scale each. fp8 values enter the products exact,
as fp16. The scales go on the logits and the probabilities, unless they are powers of two that can be folded in.

A small batch is split to fill the device (split-K), and `merge` joins the parts. In a prefill, a first launch tries
TOKENS neighbours to a program. It serves them if each one's slots are the start of one list, as in a short prompt.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract.formats import SCALE_TILE
from ..ops import AttendCall, Problem
from . import fp8
from .launch import blocks, launchable, padded, strided
from .merge import MAX_SPLITS, finish, merge
from .settings import Settings, Tiling
from .visibility import facts_of, locate_picks

MAX_LATENT_DIM = 512
MAX_ROPE_DIM = 128
_LEAST_SPLIT = 64  # picks
_MANY_HEADS = 64
_CROWD = 4  # tokens for each unit of the device
_PROMPT_TOKENS = 32  # of a request, on average
_PICKS = tl.constexpr(512)  # turned into slots at once
_INF = tl.constexpr(float("inf"))
_LEAST_SCALE = tl.constexpr(2.0**-60)  # keeps the sum of the bare weights finite
_FOLD = tl.constexpr(128.0)  # a row's largest scale, once folded: it leaves the largest code inside fp16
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
    layout, limits = call.cache.layout, call.tokens.limits
    assert layout.latent_format is not None
    (rows, heads, dim), width = call.out.shape, call.picks.shape[1]
    crowded = not call.batch_invariant and call.limit > _CROWD * settings.units
    tiling = settings.attend(padded(heads, 8), layout.latent_format, crowded)
    head_blocks = blocks(heads, tiling.heads)
    wanted = 1 if call.batch_invariant else settings.units * tiling.occupancy // (call.limit * head_blocks)
    split = blocks(width, tiling.keys * max(1, min(wanted, MAX_SPLITS, width // _LEAST_SPLIT))) * tiling.keys
    if (splits := blocks(width, split)) > 1:
        parts = call.out.new_empty((call.limit, heads, splits, dim), dtype=torch.float32)
        part_sums = parts.new_empty((call.limit, heads, splits))
        _launch(settings, call, tiling, (call.limit * head_blocks, splits), split, parts=parts, part_sums=part_sums)
        merge(settings, call, parts, part_sums)
        return
    served, many = None, settings.attend(_MANY_HEADS, layout.latent_format, True)
    together = many.heads // padded(heads, 8)
    is_prefill = limits.max_tokens >= _PROMPT_TOKENS * limits.max_requests and call.limit >= 2 * settings.units
    if together > 1 and is_prefill and not call.batch_invariant:
        served, whole = call.picks.new_empty(call.limit), blocks(width, many.keys) * many.keys
        _launch(settings, call, many, (blocks(call.limit, together), 1), whole, served=served, together=together)
    _launch(settings, call, tiling, (rows * head_blocks, 1), split, served=served)


def _launch(
    settings: Settings,
    call: AttendCall,
    tiling: Tiling,
    grid: tuple[int, int],
    split: int,
    *,
    parts: Tensor | None = None,
    part_sums: Tensor | None = None,
    served: Tensor | None = None,
    together: int = 1,
) -> None:
    cache, layout, latent, (_, heads, dim) = call.cache, call.cache.layout, call.cache.latent_pages, call.out.shape
    assert latent is not None
    tile, native = min(padded(dim, 16), SCALE_TILE), layout.fp8 == settings.native_fp8
    # Shared memory is transposed 16 bits at a time, so codes on their way to a product's left side go in pairs.
    in_pairs = latent.dtype == torch.uint8 and dim % 32 == 0 and cache.placement.latent_alignment > 1
    in_pairs = in_pairs and native and settings.widen_pairs is not None and not tiling.head_rows
    _attend[grid](
        strided(call.q_nope, 2),
        strided(call.q_rope, 2),
        strided(latent, 2),
        strided(call.out, 2),
        call.lse,
        call.sink,
        parts,
        part_sums,
        served,
        call.picks,
        call.picks.stride(0),
        call.picks.new_empty((blocks(call.limit, together), grid[1] * split)),
        facts_of(call.tokens, cache.num_slots),
        call.limit,
        heads,
        call.picks.shape[1],
        split,
        call.scale * math.log2(math.e),
        TOKENS=together,
        HEADS=tiling.heads // together,
        KEY_AXIS=int(tiling.head_rows),
        DIM=dim,
        TILE=tile,
        TILES=blocks(dim, tile),
        ROPE_DIM=cache.config.rope_dim,
        CACHE_PAGE=0 if latent.stride(0) == cache.page_size * latent.stride(1) else cache.page_size,
        FORMAT=layout.latent_format,
        FNUZ=layout.fp8 == torch.float8_e4m3fnuz,
        NATIVE=native,
        FOLDED=layout.latent_format == "fp8" and cache.power_of_two_scales and tiling.head_rows,
        WAYS=2 if in_pairs else 1,
        WIDEN_PAIRS=settings.widen_pairs,
        KEYS=tiling.keys,
        STAGES=tiling.stages,
        num_warps=tiling.warps,
        **tiling.options,
        **settings.pdl,
    )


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
    served: tl.tensor,  # for each token, whether the launch of TOKENS > 1 has written its output
    picks: tl.tensor,
    pick_stride: tl.int64,
    found: tl.tensor,
    facts: tl.tuple,
    limit: tl.int32,
    heads: tl.int32,
    width: tl.int32,
    split: tl.int32,
    scale: tl.float32,  # to base 2, like every logit here
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_AXIS: tl.constexpr,  # of the logits; heads lie along the other
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    CACHE_PAGE: tl.constexpr,  # 0 where rows are evenly spaced across pages
    FORMAT: tl.constexpr,
    FNUZ: tl.constexpr,
    NATIVE: tl.constexpr,
    FOLDED: tl.constexpr,  # whether a row's scales, over their largest, go into its values
    WAYS: tl.constexpr,  # 2 where a tile is taken as its even values and its odd ones
    WIDEN_PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    if PDL_WAIT is not None:
        PDL_WAIT()
    HEAD_AXIS: tl.constexpr = 1 - KEY_AXIS
    SCALED: tl.constexpr = FORMAT == "fp8" and not FOLDED
    head_blocks, part, splits = tl.cdiv(heads, HEADS), tl.program_id(1), tl.num_programs(1)
    group, lanes = (tl.program_id(0) // head_blocks).to(tl.int64), tl.arange(0, TOKENS * HEADS)
    head = (tl.program_id(0) % head_blocks * HEADS + lanes % HEADS).to(tl.int64)
    # Every head block of a token writes the same slots here, and reads them only after its own writes.
    found += (group * splits + part) * (split // KEYS) * KEYS
    if TOKENS > 1:
        token = group * TOKENS + lanes // HEADS
        counts, agree = _find_together(facts, picks, pick_stride, group * TOKENS, limit, width, split, found, TOKENS)
        counts = tl.reshape(tl.broadcast_to(counts[:, None], (TOKENS, HEADS)), (TOKENS * HEADS,))
        if not agree:
            tl.store(served + token, 0, token < limit)
            return
        count, written = tl.max(counts, 0), (head < heads) & (token < limit)
    else:
        token, written = group, head < heads
        if served is not None and tl.load(served + token, token < limit, 0) != 0:
            return
        count = _find(facts, picks + token * pick_stride, token, limit, width, part * split, split, found)

    real = (token < limit) & (head < heads)
    starts = q_nope[0] + token * q_nope[1] + head * q_nope[2]
    AS_FP16: tl.constexpr = FORMAT != "plain" and starts.dtype.element_ty != tl.float16
    exponent, queries, sums = 0, (), ()
    for tile in tl.static_range(TILES * AS_FP16):
        exponent = tl.maximum(exponent, _exponent(_query(starts, real, _dims(tile, TILE, 1), DIM, KEY_AXIS), KEY_AXIS))
    for way in tl.static_range(TILES * WAYS):
        query = _query(starts, real, _dims(way, TILE, WAYS), DIM, KEY_AXIS)
        queries += (_to_fp16(query, exponent) if AS_FP16 else query,)
        sums += (tl.zeros(query.shape, tl.float32),)
    nope_scale = scale * tl.cast(exponent << 23, tl.float32, bitcast=True) if AS_FP16 else scale
    rope_scale = scale
    if ROPE_DIM > 0:
        starts = q_rope[0] + token * q_rope[1] + head * q_rope[2]
        rope_query = _query(starts, real, tl.arange(0, _padded(ROPE_DIM)), ROPE_DIM, KEY_AXIS)
        if AS_FP16 and FORMAT == "fp8_raw":
            exponent = _exponent(rope_query, KEY_AXIS)
            rope_query, rope_scale = (
                _to_fp16(rope_query, exponent),
                scale * tl.cast(exponent << 23, tl.float32, bitcast=True),
            )
    tl.debug_barrier()

    # A weight is exp2(logit + log2(its row's largest scale) - base), since it is that product which must fit fp16.
    base = tl.full((TOKENS * HEADS,), -3e38, tl.float32)
    # Along the keys' rows a sum would cross warps, so there it waits for the end.
    totals = tl.zeros((TOKENS * HEADS, 1) if KEY_AXIS else (KEYS, TOKENS * HEADS), tl.float32)
    for first in tl.range(0, count, KEYS, num_stages=STAGES):
        place = first + tl.arange(0, KEYS)
        slot = tl.load(found + place)
        stored, scales, rope, largest = _fetch(latent, slot, DIM, TILE, WAYS, ROPE_DIM, CACHE_PAGE, FORMAT, FOLDED)
        tiles = ()
        for way in tl.static_range(TILES * WAYS):
            codes = stored[way // WAYS]
            values = WIDEN_PAIRS(codes, way % 2) if WAYS == 2 else _operand(codes, FNUZ, NATIVE)
            if FOLDED:
                values *= (scales[way] * _inverse(_largest(scales), True) * _FOLD).to(tl.float16)[:, None]
            tiles += (values,)

        # Products with one scale add up in the matrix unit.
        logits, dots = 0.0, None
        for way in tl.static_range(TILES * WAYS):
            dots = _dot(tiles[way], queries[way], dots, KEY_AXIS)
            if SCALED and way % WAYS == WAYS - 1:
                logits, dots = logits + dots * tl.expand_dims(scales[way // WAYS], HEAD_AXIS), None
        if FORMAT == "plain" and ROPE_DIM > 0:
            dots = _dot(rope, rope_query, dots, KEY_AXIS)
        if FOLDED:
            dots *= tl.expand_dims(largest * (1 / _FOLD), HEAD_AXIS)
        rest = tl.expand_dims(tl.where(slot >= 0, tl.log2(largest) if FORMAT == "fp8" else 0.0, -_INF), HEAD_AXIS)
        if FORMAT != "plain" and ROPE_DIM > 0:
            rest += _rope_dot(_operand(rope, FNUZ, NATIVE), rope_query, KEY_AXIS) * rope_scale
        logits = tl.fma(logits if SCALED else dots, nope_scale, rest)
        if TOKENS > 1:
            logits = tl.where(tl.expand_dims(place, HEAD_AXIS) < tl.expand_dims(counts, KEY_AXIS), logits, -_INF)

        # So large a logit leaves no bits for the room below it, and rounding could double that.
        peak = tl.max(logits, KEY_AXIS)
        moved = tl.maximum(base, tl.where(tl.abs(peak) < 2.0**20, peak - _FP16_PEAK, peak))
        decay, base = tl.expand_dims(tl.exp2(base - moved), KEY_AXIS), moved
        weights = tl.exp2(logits - tl.expand_dims(base, KEY_AXIS))
        bare = weights * tl.expand_dims(_inverse(largest, FOLDED), HEAD_AXIS) if FORMAT == "fp8" else weights
        totals = totals * decay + (tl.sum(bare, 1, keep_dims=True) if KEY_AXIS else bare)
        updated = ()
        for way in tl.static_range(TILES * WAYS):
            scaled = bare * tl.expand_dims(scales[way // WAYS], HEAD_AXIS) if SCALED else weights
            updated += (_dot(tl.trans(tiles[way]), scaled.to(tiles[way].dtype), sums[way] * decay, KEY_AXIS),)
        sums = updated

    total = tl.sum(totals, KEY_AXIS)
    if TOKENS > 1:
        # A weight of 0 does not cancel a NaN in a neighbour's row. Such tokens are left to the next launch.
        spoilt = 0
        for way in tl.static_range(TILES * WAYS):
            spoilt |= tl.max((sums[way] != sums[way]).to(tl.int32))
        tl.store(served + token, 1 - spoilt, token < limit)
        if spoilt:
            return
    log_sum = base + tl.log2(total)
    share = tl.where(total == 0, 0.0, (1 / _FOLD if FOLDED else 1.0) / total)
    if parts is None:
        share *= finish(log_sum, lse, sink, token, tl.where(written, head, heads), heads)
        starts = out[0] + token * out[1] + head * out[2]
    else:
        entry = (token * heads + head) * splits + part
        tl.store(part_sums + entry, log_sum, written)
        starts = parts + entry * DIM
    for way in tl.static_range(TILES * WAYS):
        dims = tl.expand_dims(_dims(way, TILE, WAYS), HEAD_AXIS)
        values = fp8.narrowed(sums[way] * tl.expand_dims(share, KEY_AXIS), starts.dtype.element_ty)
        tl.store(tl.expand_dims(starts, KEY_AXIS) + dims, values, tl.expand_dims(written, KEY_AXIS) & (dims < DIM))


@triton.jit
def _find(
    facts: tl.tuple,
    picks: tl.tensor,
    token: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    split: tl.tensor,
    found: tl.tensor,
) -> tl.tensor:
    """Lists the slots of a split's picks, and returns the list's length up to its last real one."""
    count = 0
    for first in range(0, tl.where(token < limit, split, 0), _PICKS):
        place = first + tl.arange(0, _PICKS)
        pick = tl.load(picks + start + place, (place < split) & (start + place < width), -1)
        slot = locate_picks(facts, token, True, pick)
        tl.store(found + place, slot, place < split)
        count = tl.maximum(count, tl.max(tl.where(slot >= 0, place + 1, 0), 0))
    return count


@triton.jit
def _find_together(
    facts: tl.tuple,
    picks: tl.tensor,
    pick_stride: tl.tensor,
    first_token: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    split: tl.tensor,
    found: tl.tensor,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Lists the slots of several tokens as one. Returns each one's count, and whether its slots start that list."""
    token = first_token + tl.arange(0, TOKENS)[:, None]
    counts, first, differ = tl.zeros((TOKENS,), tl.int32), 0, 0
    while (first < split) & (differ == 0):
        place = first + tl.arange(0, _PICKS)
        pick = tl.load(picks + token * pick_stride + place[None, :], (token < limit) & (place < width)[None, :], -1)
        slots = locate_picks(facts, token, token < limit, pick)
        common = tl.max(slots, 0)
        tl.store(found + place, common, place < split)
        counts += tl.sum((slots >= 0).to(tl.int32), 1)
        expected = tl.where(place[None, :] < counts[:, None], common[None, :], -1)
        differ, first = tl.max((slots != expected).to(tl.int32)), first + _PICKS
    return counts, differ == 0


@triton.jit
def _dims(way: tl.constexpr, TILE: tl.constexpr, WAYS: tl.constexpr) -> tl.tensor:
    return way // WAYS * TILE + tl.arange(0, TILE // WAYS) * WAYS + way % WAYS


@triton.jit
def _query(starts: tl.tensor, real: tl.tensor, dims: tl.tensor, DIM: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """Those values of each head's query, along AXIS."""
    dims = tl.expand_dims(dims, 1 - AXIS)
    return tl.load(tl.expand_dims(starts, AXIS) + dims, tl.expand_dims(real, AXIS) & (dims < DIM), 0.0)


@triton.jit
def _exponent(query: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """For each head, the fp32 exponent of the power of two that fitting its query to fp16 takes out."""
    largest = tl.max(query.to(tl.float32).to(tl.int32, bitcast=True) & 0x7F800000, AXIS, keep_dims=True)
    return tl.maximum((largest >> 23) - _FP16_PEAK, 1)


@triton.jit
def _to_fp16(query: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return (query.to(tl.float32) * ((254 - exponent) << 23).to(tl.float32, bitcast=True)).to(tl.float16)


@triton.jit
def _dot(rows: tl.tensor, by_head: tl.tensor, sums: tl.tensor, KEY_AXIS: tl.constexpr) -> tl.tensor:
    """`rows @ by_head + sums`, where all but `rows` are transposed if heads are the product's rows."""
    return tl.dot(by_head, tl.trans(rows), sums) if KEY_AXIS else tl.dot(rows, by_head, sums)


@triton.jit
def _fetch(
    pages: tl.tuple,
    slot: tl.tensor,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    WAYS: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    CACHE_PAGE: tl.constexpr,
    FORMAT: tl.constexpr,
    FOLDED: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple, tl.tensor, tl.tensor]:
    """The slots' rows as stored, or zeros: the tiles, any scales, the rotary part, and each row's largest scale."""
    latent, page_stride, row_stride = pages
    picked = slot >= 0
    if CACHE_PAGE == 0:
        row = latent + slot.to(tl.int64) * row_stride
    else:
        row = latent + (slot // CACHE_PAGE).to(tl.int64) * page_stride + (slot % CACHE_PAGE).to(tl.int64) * row_stride
    tiles, scales, rope_row = (), (), row + DIM
    for tile in tl.static_range((DIM + TILE - 1) // TILE):
        start = (row + tile * TILE).to(tl.pointer_type(tl.uint16)) if WAYS == 2 else row + tile * TILE
        tiles += (_values(start, picked, (DIM - tile * TILE) // WAYS, TILE // WAYS),)
        if FORMAT == "fp8":
            scales += (tl.load(rope_row.to(tl.pointer_type(tl.float32)) + tile, picked, 0.0),)
    largest = _largest(scales)
    if FOLDED:  # by a load of its own, or Triton would load every scale again in the layout of the logits
        largest = tl.max(_values(rope_row.to(tl.pointer_type(tl.float32)), picked, DIM // TILE, 4), 1)
        largest = tl.maximum(largest, _LEAST_SCALE)
    if FORMAT == "fp8":
        rope_row = (rope_row + DIM // TILE * 4).to(tl.pointer_type(tl.bfloat16))
    return tiles, scales, _values(rope_row, picked, ROPE_DIM, _padded(ROPE_DIM)), largest


@triton.constexpr_function
def _padded(size: int) -> int:
    return 1 << (max(size, 16) - 1).bit_length()


@triton.jit
def _largest(scales: tl.tuple) -> tl.tensor:
    largest = _LEAST_SCALE
    for tile in tl.static_range(len(scales)):
        largest = tl.maximum(largest, scales[tile])
    return largest


@triton.jit
def _inverse(scales: tl.tensor, POWERS_OF_TWO: tl.constexpr) -> tl.tensor:
    return (
        ((254 << 23) - scales.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True) if POWERS_OF_TWO else 1 / scales
    )


@triton.jit
def _values(rows: tl.tensor, picked: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + dims, picked[:, None] & (dims < DIM), 0)


@triton.jit
def _operand(values: tl.tensor, FNUZ: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    return fp8.decode(values, FNUZ, NATIVE) if values.dtype == tl.uint8 else values


@triton.jit
def _rope_dot(keys: tl.tensor, query: tl.tensor, KEY_AXIS: tl.constexpr) -> tl.tensor:
    """Keys times queries. Against bf16 keys, an fp16 query is the exact sum of two bf16."""
    if query.dtype == keys.dtype:
        dots = _dot(keys, query, None, KEY_AXIS)
    else:
        high = query.to(tl.float32).to(tl.bfloat16)
        low = (query.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)
        dots = _dot(keys, high, _dot(keys, low, None, KEY_AXIS), KEY_AXIS)
    return dots
