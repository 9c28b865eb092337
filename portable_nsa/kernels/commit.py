"""Moves a tree's accepted rows to consecutive positions. A program takes one request, and copies bytes node by node."""

import triton
import triton.language as tl

from ..ops import CommitCall
from . import fp8
from .launch import launchable, padded, strided
from .settings import Settings
from .visibility import is_live


def commit(settings: Settings, call: CommitCall) -> None:
    cache, layout, config = call.cache, call.cache.layout, call.cache.config
    latent_dim = 0 if cache.latent_pages is None else cache.latent_pages.shape[2]
    _commit[(call.path.shape[0],)](
        call.path,
        call.path.shape[1],
        call.tokens.slots,
        call.tokens.limits.max_tokens,
        cache.num_slots,
        cache.page_size,
        strided(cache.latent_pages, 2),
        strided(cache.index_pages, 2),
        LATENT_DIM=latent_dim,
        LATENT_WIDTH=padded(latent_dim),
        INDEX_FORMAT=layout.index_format,
        INDEX_DIM=config.index_dim,
        INDEX_WIDTH=padded(config.index_dim),
        num_warps=settings.store_warps,
    )


@launchable()
def _commit(
    path: tl.tensor,
    nodes: tl.int32,
    slots: tl.tensor,
    max_tokens: tl.int32,
    cache_slots: tl.int32,
    page_size: tl.int32,
    latent: tl.tuple,
    index: tl.tuple,
    LATENT_DIM: tl.constexpr,
    LATENT_WIDTH: tl.constexpr,
    INDEX_FORMAT: tl.constexpr,
    INDEX_DIM: tl.constexpr,
    INDEX_WIDTH: tl.constexpr,
) -> None:
    root = tl.program_id(0).to(tl.int64) * nodes
    for node in range(nodes):
        accepted = tl.load(path + root + node)
        moves = (accepted > node) & (accepted < nodes) & (root + accepted < max_tokens)
        source, target = tl.load(slots + root + accepted, moves, -1), tl.load(slots + root + node, moves, -1)
        if is_live(source, cache_slots) & is_live(target, cache_slots):
            if latent is not None:
                _copy(latent, source, target, page_size, LATENT_DIM, LATENT_WIDTH)
            if INDEX_FORMAT == "plain":
                _copy(index, source, target, page_size, INDEX_DIM, INDEX_WIDTH)
            elif index is not None:
                dims = tl.arange(0, INDEX_WIDTH)
                old = _key(index, source, page_size, dims, INDEX_DIM, INDEX_FORMAT == "fp8_preshuffled")
                new = _key(index, target, page_size, dims, INDEX_DIM, INDEX_FORMAT == "fp8_preshuffled")
                tl.store(new, tl.load(old, dims[None, :] < INDEX_DIM), dims[None, :] < INDEX_DIM)
                _copy((index[0] + page_size * INDEX_DIM, index[1], 4), source, target, page_size, 4, 4)  # the scale
            tl.debug_barrier()  # a later node may overwrite this source


@triton.jit
def _row(pages: tl.tuple, slot: tl.tensor, page_size: tl.tensor) -> tl.tensor:
    return pages[0] + (slot // page_size).to(tl.int64) * pages[1] + (slot % page_size).to(tl.int64) * pages[2]


@triton.jit
def _key(
    pages: tl.tuple, slot: tl.tensor, page_size: tl.tensor, dims: tl.tensor, DIM: tl.constexpr, SHUFFLED: tl.constexpr
) -> tl.tensor:
    offset = tl.zeros((1,), tl.int32) + slot % page_size
    return pages[0] + (slot // page_size).to(tl.int64) * pages[1] + fp8.key_bytes(offset, dims, DIM, SHUFFLED)


@triton.jit
def _copy(
    pages: tl.tuple, source: tl.tensor, target: tl.tensor, page_size: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    dims = tl.arange(0, WIDTH)
    values = tl.load(_row(pages, source, page_size) + dims, dims < DIM)
    tl.store(_row(pages, target, page_size) + dims, values, dims < DIM)
