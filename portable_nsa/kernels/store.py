"""Stores a step's rows, rotated and quantised on the way. A program takes one kind of row for TOKENS tokens."""

import torch
import triton
import triton.language as tl

from ..contract.formats import SCALE_TILE
from ..ops import StoreCall
from . import fp8
from .launch import blocks, launchable, padded, strided
from .settings import Settings
from .visibility import SLOT_FAULT, is_live, raise_fault

_SCALE_TILE = tl.constexpr(SCALE_TILE)


def store(settings: Settings, call: StoreCall) -> None:
    cache, layout, config = call.cache, call.cache.layout, call.cache.config
    _store[(blocks(call.limit, settings.store_tokens), 2)](
        call.tokens.slots,
        call.tokens.rows,
        call.tokens.faults,
        call.limit,
        cache.num_slots,
        cache.page_size,
        *(strided(rows, 1) for rows in (call.nope, call.rope, call.index_k)),
        strided(None if call.nope is None else cache.latent_pages, 2),
        strided(None if call.index_k is None else cache.index_pages, 2),
        LATENT_FORMAT=layout.latent_format,
        LATENT_DIM=config.latent_dim,
        LATENT_WIDTH=padded(config.latent_dim),
        ROPE_DIM=config.rope_dim,
        ROPE_WIDTH=padded(config.rope_dim),
        INDEX_FORMAT=layout.index_format,
        INDEX_DIM=config.index_dim,
        INDEX_WIDTH=padded(config.index_dim),
        HADAMARD=layout.hadamard,
        FNUZ=layout.fp8 == torch.float8_e4m3fnuz,
        TOKENS=settings.store_tokens,
        num_warps=settings.store_warps,
    )


@launchable()
def _store(
    slots: tl.tensor,
    table_rows: tl.tensor,
    faults: tl.tensor,
    limit: tl.int32,
    cache_slots: tl.int32,
    page_size: tl.int32,
    nope: tl.tuple,
    rope: tl.tuple,
    keys: tl.tuple,
    latent: tl.tuple,
    index: tl.tuple,
    LATENT_FORMAT: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    LATENT_WIDTH: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    ROPE_WIDTH: tl.constexpr,
    INDEX_FORMAT: tl.constexpr,
    INDEX_DIM: tl.constexpr,
    INDEX_WIDTH: tl.constexpr,
    HADAMARD: tl.constexpr,
    FNUZ: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    given = token < limit
    slot = tl.load(slots + token, given, -1)
    live = is_live(slot, cache_slots)
    page, offset = (slot // page_size).to(tl.int64), slot % page_size
    if tl.program_id(1) == 0:
        if latent is not None:
            row = latent[0] + page * latent[1] + offset.to(tl.int64) * latent[2]
            values = _read(nope, token, given, LATENT_DIM, LATENT_WIDTH)
            if ROPE_DIM > 0:
                rotary = _read(rope, token, given, ROPE_DIM, ROPE_WIDTH)
            if LATENT_FORMAT == "fp8":
                TILES: tl.constexpr = LATENT_DIM // _SCALE_TILE
                tiled = tl.reshape(values.to(tl.float32), (TOKENS, LATENT_WIDTH // _SCALE_TILE, _SCALE_TILE))
                codes, scales = fp8.quantise(tiled, FNUZ)
                _write(row, tl.reshape(codes, values.shape), live, LATENT_DIM)
                _write(row + LATENT_DIM, scales, live, TILES)
                if ROPE_DIM > 0:
                    _write(row + LATENT_DIM + 4 * TILES, rotary.to(tl.float32).to(tl.bfloat16), live, ROPE_DIM)
            else:
                _write(row, _unscaled(values, LATENT_FORMAT, FNUZ), live, LATENT_DIM)
                if ROPE_DIM > 0:
                    _write(row + LATENT_DIM, _unscaled(rotary, LATENT_FORMAT, FNUZ), live, ROPE_DIM)
        outside = slot >= cache_slots
        raise_fault(faults, SLOT_FAULT, outside, tl.load(table_rows + token, outside, 0))
    elif index is not None:
        key = _read(keys, token, given, INDEX_DIM, INDEX_WIDTH)
        base = index[0] + page * index[1]
        if INDEX_FORMAT == "plain":
            _write(base + offset.to(tl.int64) * index[2], key, live, INDEX_DIM)
        else:
            key_codes, key_scales = fp8.quantise_index(key, HADAMARD, FNUZ)
            dims = tl.arange(0, INDEX_WIDTH)
            places = fp8.key_bytes(offset, dims, INDEX_DIM, INDEX_FORMAT == "fp8_preshuffled")
            tl.store(base[:, None] + places, key_codes, live[:, None] & (dims < INDEX_DIM)[None, :])
            _write(base + page_size * INDEX_DIM + 4 * offset, key_scales[:, None], live, 1)


@triton.jit
def _read(rows: tl.tuple, token: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[0] + token[:, None] * rows[1] + dims, wanted[:, None] & (dims < DIM), 0.0)


@triton.jit
def _write(rows: tl.tensor, values: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr) -> None:
    """Writes the first DIM values of each row, in their own type whatever the pointers'."""
    dims = tl.arange(0, values.shape[1])[None, :]
    tl.store(rows.to(tl.pointer_type(values.dtype))[:, None] + dims, values, wanted[:, None] & (dims < DIM))


@triton.jit
def _unscaled(values: tl.tensor, FORMAT: tl.constexpr, FNUZ: tl.constexpr) -> tl.tensor:
    return values if FORMAT == "plain" else fp8.encode(values.to(tl.float32), FNUZ)
