"""Copies rows and keys, byte for byte, between two caches on one device. A program takes one pair of slots.

The caches may differ in page size, strides and shuffle. They share no memory, so the programs need no order.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..cache import Cache
from . import fp8
from .launch import launchable, padded
from .visibility import is_live


class _Pages(NamedTuple):
    """Triton specialises on whether rows load as vectors."""

    start: Tensor
    page_stride: int
    row_stride: int
    page_size: int


def copy(cache: Cache, source: Cache, src: Tensor, dst: Tensor) -> None:
    """A pair with a slot outside its cache is skipped."""
    row_size = 0 if cache.latent_pages is None else cache.latent_pages.shape[2]
    _copy[(len(src),)](
        src,
        src.stride(0),
        source.num_slots,
        _pages(source, None if cache.latent is None else source.latent_pages),
        _pages(source, None if cache.index is None else source.index_pages),
        dst,
        dst.stride(0),
        cache.num_slots,
        _pages(cache, cache.latent_pages),
        _pages(cache, cache.index_pages),
        ROW=row_size,
        ROW_WIDTH=padded(row_size),
        KEY=cache.config.index_dim,
        KEY_WIDTH=padded(cache.config.index_dim),
        OLD_KEYS=source.layout.index_format,
        NEW_KEYS=cache.layout.index_format,
        num_warps=1,
    )


def _pages(cache: Cache, pages: Tensor | None) -> _Pages | None:
    return None if pages is None else _Pages(pages, pages.stride(0), pages.stride(1), cache.page_size)


@launchable()
def _copy(
    src: tl.tensor,
    src_stride: tl.int64,
    source_slots: tl.int32,
    old_rows: tl.tuple,
    old_keys: tl.tuple,
    dst: tl.tensor,
    dst_stride: tl.int64,
    cache_slots: tl.int32,
    new_rows: tl.tuple,
    new_keys: tl.tuple,
    ROW: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    KEY: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    OLD_KEYS: tl.constexpr,
    NEW_KEYS: tl.constexpr,
) -> None:
    old, new = tl.load(src + tl.program_id(0) * src_stride), tl.load(dst + tl.program_id(0) * dst_stride)
    if is_live(old, source_slots) & is_live(new, cache_slots):
        old_slot, new_slot = old.to(tl.int32), new.to(tl.int32)
        if new_rows is not None:
            _copy_row(old_rows, old_slot, new_rows, new_slot, ROW, ROW_WIDTH)
        if NEW_KEYS == "plain":
            _copy_row(old_keys, old_slot, new_keys, new_slot, KEY, KEY_WIDTH)
        elif new_keys is not None:
            dims = tl.arange(0, KEY_WIDTH)
            old_codes, old_scale = _key(old_keys, old_slot, dims, KEY, OLD_KEYS == "fp8_preshuffled")
            new_codes, new_scale = _key(new_keys, new_slot, dims, KEY, NEW_KEYS == "fp8_preshuffled")
            tl.store(new_codes, tl.load(old_codes, dims[None, :] < KEY), dims[None, :] < KEY)
            tl.store(new_scale, tl.load(old_scale))


@triton.jit
def _page(pages: tl.tuple, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The slot's page, and its offset there."""
    return pages.start + (slot // pages.page_size).to(tl.int64) * pages.page_stride, slot % pages.page_size


@triton.jit
def _copy_row(
    old: tl.tuple, old_slot: tl.tensor, new: tl.tuple, new_slot: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    dims = tl.arange(0, WIDTH)
    old_page, old_offset = _page(old, old_slot)
    new_page, new_offset = _page(new, new_slot)
    row = tl.load(old_page + old_offset.to(tl.int64) * old.row_stride + dims, dims < SIZE)
    tl.store(new_page + new_offset.to(tl.int64) * new.row_stride + dims, row, dims < SIZE)


@triton.jit
def _key(
    pages: tl.tuple, slot: tl.tensor, dims: tl.tensor, DIM: tl.constexpr, SHUFFLED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of an fp8 key's codes, and of its scale's bytes."""
    page, offset = _page(pages, slot)
    codes = page + fp8.key_bytes(tl.zeros((1,), tl.int32) + offset, dims, DIM, SHUFFLED)
    return codes, page + pages.page_size * DIM + 4 * offset + tl.arange(0, 4)
