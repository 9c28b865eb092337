"""Attends to the picked rows: `softmax(scale * q . latent)` over their latent values.

A program takes HEADS heads of one token, and one split of the picks. It turns its picks into slots, then streams their
rows KEYS at a time through an online softmax. With few heads, keys are the rows of both matrix products, so that no
head is padding; with many, heads are; with AS_COLUMNS, heads are the first product's rows and dims the second's. Rows
are handled in tiles of one scale each. fp8 values enter the products exact, as fp16. The scales go on the logits and
the probabilities, unless they are powers of two that can be folded in. Raw rows have none, and with AS_COLUMNS
they take the cheaper softmax of `attend_lazy`.

A small batch is split to fill the device (split-K), and `merge` joins the parts. In a prefill, a first launch tries
TOKENS neighbours to a program. It serves them if each one's slots are the start of one list, as in a short prompt.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from ..contract.formats import SCALE_TILE
from ..ops import AttendCall, Problem
from . import attend_lazy, attend_slots, fp8
from . import attend_operands as operands
from .launch import blocks, launchable, padded, strided
from .merge import FP16_PART_SCALE, MAX_SPLITS, finish, merge
from .settings import Settings, Tiling
from .visibility import facts_of

MAX_LATENT_DIM = 512
MAX_ROPE_DIM = 128
_LEAST_SPLIT = 64  # picks
_MANY_HEADS = 64
_PROMPT_TOKENS = 32  # of a request, on average
_INF = tl.constexpr(float("inf"))
_FOLD = tl.constexpr(128.0)  # a row's largest scale, once folded: it leaves the largest code inside fp16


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
    tiling = settings.attend(padded(heads, 8), layout.latent_format)
    head_blocks = blocks(heads, tiling.heads)
    room = settings.units * tiling.occupancy / (call.limit * head_blocks)
    wanted = 1 if call.batch_invariant else min(int(room), math.ceil(room * settings.split_fill))
    split = blocks(width, tiling.keys * max(1, min(wanted, MAX_SPLITS, width // _LEAST_SPLIT))) * tiling.keys
    if (splits := blocks(width, split)) > 1:
        in_fp16 = settings.fp16_parts and layout.latent_format == "fp8_raw"
        parts = call.out.new_empty((call.limit, heads, splits, dim), dtype=torch.float16 if in_fp16 else torch.float32)
        part_sums = parts.new_empty((call.limit, heads, splits), dtype=torch.float32)
        _launch(settings, call, tiling, (call.limit * head_blocks, splits), split, parts=parts, part_sums=part_sums)
        merge(settings, call, parts, part_sums)
        return
    served, many = None, settings.attend(_MANY_HEADS, layout.latent_format)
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
    as_columns, native = tiling.as_columns and tiling.head_rows, layout.fp8 == settings.native_fp8
    # Once a tile has four times as many dims as heads, each of four warps takes its own, so none is widened twice.
    tile = max(SCALE_TILE, 4 * tiling.heads) if as_columns and layout.latent_format == "fp8_raw" else SCALE_TILE
    tile = min(padded(dim, 16), tile)
    # Shared memory is transposed 16 bits at a time, so codes on their way to a product's left side go in pairs.
    in_pairs = latent.dtype == torch.uint8 and dim % 32 == 0 and cache.placement.latent_alignment > 1
    in_pairs = in_pairs and native and settings.widen_pairs is not None and not tiling.head_rows
    widens_once = tiling.head_rows and not tiling.as_columns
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
        AS_COLUMNS=as_columns,
        DIM=dim,
        TILE=tile,
        TILES=blocks(dim, tile),
        ROPE_DIM=cache.config.rope_dim,
        CACHE_PAGE=0 if latent.stride(0) == cache.page_size * latent.stride(1) else cache.page_size,
        FORMAT=layout.latent_format,
        FNUZ=layout.fp8 == torch.float8_e4m3fnuz,
        NATIVE=native,
        FOLDED=layout.latent_format == "fp8" and cache.power_of_two_scales and widens_once,
        WAYS=2 if in_pairs else 1,
        WIDEN_PAIRS=settings.widen_pairs,
        READS_AHEAD=tiling.reads_ahead and in_pairs,  # single bytes would each wait in a register of their own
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
    AS_COLUMNS: tl.constexpr,  # whether rows are read as columns, and the sums are [dims, heads] whatever KEY_AXIS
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
    READS_AHEAD: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL_WAIT: tl.constexpr,
) -> None:
    if PDL_WAIT is not None:
        PDL_WAIT()
    HEAD_AXIS: tl.constexpr = 1 - KEY_AXIS
    SCALED: tl.constexpr = FORMAT == "fp8" and not FOLDED
    LAZY: tl.constexpr = AS_COLUMNS and FORMAT == "fp8_raw"
    # Whether the rotary part is one more tile, under the same scale as the others.
    ROPE_TILE: tl.constexpr = ROPE_DIM > 0 and (FORMAT == "plain" or LAZY)
    head_blocks, part, splits = tl.cdiv(heads, HEADS), tl.program_id(1), tl.num_programs(1)
    group, lanes = (tl.program_id(0) // head_blocks).to(tl.int64), tl.arange(0, TOKENS * HEADS)
    head = (tl.program_id(0) % head_blocks * HEADS + lanes % HEADS).to(tl.int64)
    # Every head block of a token writes the same slots here, and reads them only after its own writes.
    found += (group * splits + part) * (split // KEYS) * KEYS
    if TOKENS > 1:
        token = group * TOKENS + lanes // HEADS
        counts, agree = attend_slots.find_together(
            facts, picks, pick_stride, group * TOKENS, limit, width, split, found, TOKENS
        )
        counts = tl.reshape(tl.broadcast_to(counts[:, None], (TOKENS, HEADS)), (TOKENS * HEADS,))
        if not agree:
            tl.store(served + token, 0, token < limit)
            return
        count = tl.max(counts, 0)
    else:
        token = group
        if served is not None and tl.load(served + token, token < limit, 0) != 0:
            return
        own = picks + token * pick_stride
        count, unbroken = attend_slots.find(facts, own, token, limit, width, part * split, split, found)

    real = (token < limit) & (head < heads)
    starts = q_nope[0] + token * q_nope[1] + head * q_nope[2]
    AS_FP16: tl.constexpr = FORMAT != "plain" and starts.dtype.element_ty != tl.float16
    exponent, queries, sums = 0, (), ()
    if ROPE_TILE and AS_FP16:
        rope_query = operands.load_rope_query(q_rope, token, head, real, ROPE_DIM, KEY_AXIS)
        exponent = operands.exponent_of(rope_query, KEY_AXIS)
    for tile in tl.static_range(TILES * AS_FP16):
        exponent = tl.maximum(
            exponent,
            operands.exponent_of(
                operands.load_query(starts, real, operands.dims_of(tile, TILE, 1), DIM, KEY_AXIS), KEY_AXIS
            ),
        )
    if ROPE_TILE and AS_FP16:
        rope_query = operands.to_fp16(rope_query, exponent)
    for way in tl.static_range(TILES * WAYS):
        query = operands.load_query(starts, real, operands.dims_of(way, TILE, WAYS), DIM, KEY_AXIS)
        queries += (operands.to_fp16(query, exponent) if AS_FP16 else query,)
        sums += (tl.zeros((TILE, TOKENS * HEADS) if AS_COLUMNS else query.shape, tl.float32),)
    nope_scale = scale * tl.cast(exponent << 23, tl.float32, bitcast=True) if AS_FP16 else scale
    rope_scale = scale
    if ROPE_DIM > 0 and not (ROPE_TILE and AS_FP16):
        rope_query = operands.load_rope_query(q_rope, token, head, real, ROPE_DIM, KEY_AXIS)
        if AS_FP16 and FORMAT == "fp8_raw":
            exponent = operands.exponent_of(rope_query, KEY_AXIS)
            rope_query, rope_scale = (
                operands.to_fp16(rope_query, exponent),
                scale * tl.cast(exponent << 23, tl.float32, bitcast=True),
            )
    tl.debug_barrier()

    # A weight is exp2(logit + log2(its row's largest scale) - base), since it is that product which must fit fp16.
    base = tl.full((TOKENS * HEADS,), -3e38, tl.float32)
    # Along the keys' rows a sum would cross warps, so there it waits for the end.
    totals = tl.zeros((TOKENS * HEADS, KEYS if AS_COLUMNS else 1) if KEY_AXIS else (KEYS, TOKENS * HEADS), tl.float32)
    # An ignored pick reads a row that is picked anyway, which costs less than masking each load.
    stand_in = tl.load(found + count - 1, count > 0, 0) if AS_COLUMNS else None
    if READS_AHEAD:
        slot = tl.load(found + tl.arange(0, KEYS), count > 0, -1)
        ahead = operands.fetch(latent, slot, None, DIM, TILE, WAYS, ROPE_DIM, CACHE_PAGE, FORMAT, FOLDED)[0]
        later = tl.load(found + KEYS + tl.arange(0, KEYS), count > KEYS, -1)
    for first in tl.range(0, count, KEYS, num_stages=STAGES):
        place = first + tl.arange(0, KEYS)
        slot = tl.load(found + place)
        stored, scales, rope, largest = operands.fetch(
            latent, slot, stand_in, DIM, TILE, WAYS, ROPE_DIM, CACHE_PAGE, FORMAT, FOLDED
        )
        if READS_AHEAD:
            stored = ahead
            ahead = operands.fetch(latent, later, None, DIM, TILE, WAYS, ROPE_DIM, CACHE_PAGE, FORMAT, FOLDED)[0]
            later = tl.load(found + place + 2 * KEYS, first + 2 * KEYS < count, -1)
        tiles = ()
        for way in tl.static_range(TILES * WAYS):
            codes = stored[way // WAYS]
            values = WIDEN_PAIRS(codes, way % 2) if WAYS == 2 else operands.widen(codes, FNUZ, NATIVE)
            if FOLDED:
                values *= (scales[way] * operands.inverse(operands.largest_of(scales), True) * _FOLD).to(tl.float16)[
                    :, None
                ]
            tiles += (values,)

        # Products with one scale add up in the matrix unit.
        logits, dots = 0.0, None
        for way in tl.static_range(TILES * WAYS):
            dots = operands.dot(tiles[way], queries[way], dots, KEY_AXIS)
            if SCALED and way % WAYS == WAYS - 1:
                logits, dots = logits + dots * tl.expand_dims(scales[way // WAYS], HEAD_AXIS), None
        if ROPE_TILE:
            dots = operands.dot(operands.widen(rope, FNUZ, NATIVE), rope_query, dots, KEY_AXIS)
        if FOLDED:
            dots *= tl.expand_dims(largest * (1 / _FOLD), HEAD_AXIS)
        if LAZY:
            logits = dots * nope_scale
            if TOKENS == 1 and first + KEYS > unbroken:
                logits = tl.where(tl.load(found + place)[None, :] >= 0, logits, -_INF)
        else:
            rest = tl.expand_dims(tl.where(slot >= 0, tl.log2(largest) if FORMAT == "fp8" else 0.0, -_INF), HEAD_AXIS)
            if ROPE_DIM > 0 and not ROPE_TILE:
                rest += operands.rope_dot(operands.widen(rope, FNUZ, NATIVE), rope_query, KEY_AXIS) * rope_scale
            logits = tl.fma(logits if SCALED else dots, nope_scale, rest)
        if TOKENS > 1:
            logits = tl.where(tl.expand_dims(place, HEAD_AXIS) < tl.expand_dims(counts, KEY_AXIS), logits, -_INF)

        if LAZY:
            weights, base, totals, sums = attend_lazy.weigh(logits, base, totals, sums)
            decay = tl.full((1, 1), 1.0, tl.float32)
        else:
            peak = tl.reduce(logits, KEY_AXIS, operands.larger) if AS_COLUMNS else tl.max(logits, KEY_AXIS)
            moved = operands.raised(base, peak, operands.FP16_PEAK)
            decay, base = tl.expand_dims(tl.exp2(base - moved), KEY_AXIS), moved
            weights = tl.exp2(logits - tl.expand_dims(base, KEY_AXIS))
            bare = weights
            if FORMAT == "fp8":
                bare *= tl.expand_dims(operands.inverse(largest, FOLDED), HEAD_AXIS)
            totals = totals * decay + (tl.sum(bare, 1, keep_dims=True) if KEY_AXIS and not AS_COLUMNS else bare)
        updated = ()
        for way in tl.static_range(TILES * WAYS):
            scaled = bare * tl.expand_dims(scales[way // WAYS], HEAD_AXIS) if SCALED else weights
            if AS_COLUMNS:
                columns = operands.widen(tl.trans(stored[way]), FNUZ, NATIVE)
                updated += (tl.dot(columns, tl.trans(scaled.to(columns.dtype)), sums[way] * tl.trans(decay)),)
            else:
                columns = tl.trans(tiles[way])
                updated += (operands.dot(columns, scaled.to(columns.dtype), sums[way] * decay, KEY_AXIS),)
        sums = updated

    total = tl.sum(totals, KEY_AXIS)
    if TOKENS > 1:
        lanes += count >> 31  # an unseen zero, so that these are worked out afresh: the loop has no spare register
        token, head = group * TOKENS + lanes // HEADS, (lanes % HEADS).to(tl.int64)
        # A weight of 0 does not cancel a NaN in a neighbour's row. Such tokens are left to the next launch.
        spoilt = 0
        for way in tl.static_range(TILES * WAYS):
            spoilt |= tl.max((sums[way] != sums[way]).to(tl.int32))
        tl.store(served + token, 1 - spoilt, token < limit)
        if spoilt:
            return
    written = (head < heads) & (token < limit) if TOKENS > 1 else head < heads
    log_sum = base + tl.log2(total)
    share = tl.where(total == 0, 0.0, (1 / _FOLD if FOLDED else 1.0) / total)
    if parts is None:
        share *= finish(log_sum, lse, sink, token, tl.where(written, head, heads), heads)
        starts = out[0] + token * out[1] + head * out[2]
    else:
        entry = (token * heads + head) * splits + part
        tl.store(part_sums + entry, log_sum, written)
        starts = parts + entry * DIM
        if parts.dtype.element_ty == tl.float16:
            share *= FP16_PART_SCALE
    for way in tl.static_range(TILES * WAYS):
        dims = tl.expand_dims(operands.dims_of(way, TILE, WAYS), HEAD_AXIS)
        values = (tl.trans(sums[way]) if AS_COLUMNS else sums[way]) * tl.expand_dims(share, KEY_AXIS)
        values = fp8.narrowed(values, out[0].dtype.element_ty) if parts is None else values.to(parts.dtype.element_ty)
        tl.store(tl.expand_dims(starts, KEY_AXIS) + dims, values, tl.expand_dims(written, KEY_AXIS) & (dims < DIM))
