"""Moves a tree's accepted rows to consecutive positions. A program takes one request, and copies bytes node by node."""

import triton
import triton.language as tl
from torch import Tensor

from ..ops import CommitCall
from . import fp8
from .launch import launchable, padded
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
        *_with_strides(cache.latent_pages),
        *_with_strides(cache.index_pages),
        LATENT_DIM=latent_dim,
        LATENT_WIDTH=padded(latent_dim),
        INDEX_FORMAT=layout.index_format,
        INDEX_DIM=config.index_dim,
        INDEX_WIDTH=padded(config.index_dim),
        num_warps=settings.store_warps,
    )


def _with_strides(pages: Tensor | None) -> tuple[Tensor | None, int, int]:
    return (None, 0, 0) if pages is None else (pages, pages.stride(0), pages.stride(1))


@launchable("latent", "latent_page_stride", "latent_row_stride")
def _commit(
    path: tl.tensor,
    nodes: tl.int32,
    slots: tl.tensor,
    max_tokens: tl.int32,
    cache_slots: tl.int32,
    page_size: tl.int32,
    latent: tl.tensor,
    latent_page_stride: tl.int64,
    latent_row_stride: tl.int64,
    index: tl.tensor,
    index_page_stride: tl.int64,
    index_row_stride: tl.int64,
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
                _copy(
                    _row(latent, latent_page_stride, latent_row_stride, source, page_size),
                    _row(latent, latent_page_stride, latent_row_stride, target, page_size),
                    LATENT_DIM,
                    LATENT_WIDTH,
                )
            if INDEX_FORMAT == "plain":
                _copy(
                    _row(index, index_page_stride, index_row_stride, source, page_size),
                    _row(index, index_page_stride, index_row_stride, target, page_size),
                    INDEX_DIM,
                    INDEX_WIDTH,
                )
            elif index is not None:
                dims = tl.arange(0, INDEX_WIDTH)
                SHUFFLED: tl.constexpr = INDEX_FORMAT == "fp8_preshuffled"
                old = _key(index, index_page_stride, source, page_size, dims, INDEX_DIM, SHUFFLED)
                new = _key(index, index_page_stride, target, page_size, dims, INDEX_DIM, SHUFFLED)
                tl.store(new, tl.load(old, dims[None, :] < INDEX_DIM), dims[None, :] < INDEX_DIM)
                scales = index + page_size * INDEX_DIM
                _copy(
                    _row(scales, index_page_stride, 4, source, page_size),
                    _row(scales, index_page_stride, 4, target, page_size),
                    4,
                    4,
                )
            tl.debug_barrier()  # a later node may overwrite this source


@triton.jit
def _row(
    pages: tl.tensor, page_stride: tl.tensor, row_stride: tl.tensor, slot: tl.tensor, page_size: tl.tensor
) -> tl.tensor:
    return pages + (slot // page_size).to(tl.int64) * page_stride + (slot % page_size).to(tl.int64) * row_stride


@triton.jit
def _key(
    pages: tl.tensor,
    page_stride: tl.tensor,
    slot: tl.tensor,
    page_size: tl.tensor,
    dims: tl.tensor,
    DIM: tl.constexpr,
    SHUFFLED: tl.constexpr,
) -> tl.tensor:
    offset = tl.zeros((1,), tl.int32) + slot % page_size
    return pages + (slot // page_size).to(tl.int64) * page_stride + fp8.key_bytes(offset, dims, DIM, SHUFFLED)


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    dims = tl.arange(0, WIDTH)
    tl.store(target + dims, tl.load(source + dims, dims < DIM), dims < DIM)
