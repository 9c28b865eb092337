"""FlashMLA's sparse attention on Hopper: its decode kernel for "fp8" rows, and its prefill kernel for bf16 rows.

It takes 64 or 128 heads and cache rows that it does not check, and gives a token without picks an lse of +inf. So one
launch before it pads the queries and turns picks into checked rows, and one after it writes the contract's outputs.
"""

import functools
import inspect
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ...devices.target import Target
from ...errors import UnsupportedError
from ...kernels import visibility
from ...kernels.launch import blocks, launchable, strided
from ...ops import AttendCall, Kernel, Kernels, Problem
from ..shared import vendor

_NOPE, _ROPE = 512, 64
_HEAD_TILE, _PICK_TILE = 64, 128
_DECODE_TOKENS = 1024  # in one call, which allocates fp32 partial outputs for all of them
_PARTS = 8  # programs that share a token, before and after


def load(target: Target) -> Kernels:
    attend = _Attend(vendor.library("flash_mla"))
    return {"attend": Kernel(attend, objections, latent_formats=("plain", "fp8"))}


def objections(problem: Problem) -> list[str]:
    config, cache, placement = problem.config, problem.cache, problem.placement
    assert config and cache and placement
    fp8 = cache.latent_format == "fp8"
    return vendor.unmet(
        [
            ((config.latent_dim, config.rope_dim) == (_NOPE, _ROPE), "needs rows of 512 + 64 values"),
            (config.heads <= 2 * _HEAD_TILE, "needs at most 128 heads"),
            (problem.dtype == torch.bfloat16, "needs bf16 queries"),
            (not fp8 or cache.fp8 == torch.float8_e4m3fn, "needs e4m3fn"),
            (placement.latent_alignment == 16, "needs rows on 16-byte boundaries"),
            (not (fp8 and problem.batch_invariant), "splits a token's picks by the size of the batch"),
        ]
    )


class _Attend:
    def __init__(self, library: ModuleType) -> None:
        options = inspect.signature(library.flash_mla_with_kvcache).parameters
        if "attn_sink" not in options:
            raise UnsupportedError("this FlashMLA is from before 2026, and its lse is in another base")
        # Upstream dropped Hopper when it added enable_batch_invariant. SGLang's build keeps it behind a flag.
        if not (library.has_legacy() if "use_legacy" in options else "enable_batch_invariant" not in options):
            cause = getattr(getattr(library, "_loader", None), "_LEGACY_UNAVAILABLE", "sgl-flash-mla keeps them")
            raise UnsupportedError(f"this FlashMLA has no Hopper kernels: {cause}")
        flags = {"use_legacy": True} if "use_legacy" in options else {}
        self._decode = functools.partial(library.flash_mla_with_kvcache, is_fp8_kvcache=True, **flags)
        self._prefill = functools.partial(library.flash_mla_sparse_fwd, **flags)
        self._schedules = _Schedules(library.get_mla_metadata)

    def __call__(self, call: AttendCall) -> None:
        rows, page_step, row_step = _as_rows(call.cache.latent_pages)
        fp8 = rows.dtype == torch.uint8
        step = _DECODE_TOKENS if fp8 else call.limit
        for first in range(0, call.limit, step):
            stop = min(first + step, call.limit)
            q, picks = _prepare(call, first, stop, page_step, row_step)
            if fp8:
                out, lse = self._schedules.run(
                    (q.device, *q.shape, picks.shape[2]), self._decoder(call, q, rows, picks)
                )
            else:
                out, _, lse = self._prefill(q, rows, picks, call.scale)
            _finish(call, first, len(call.out) if stop == call.limit else stop, out.view(len(q), -1, _NOPE), lse)

    def _decoder(self, call: AttendCall, q: Tensor, rows: Tensor, picks: Tensor) -> Callable[[Any], Any]:
        # Each token is a request, and each row a page.
        pages = rows.as_strided((len(rows), 1, *rows.shape[1:]), (rows.stride(0), rows.shape[2], *rows.stride()[1:]))
        return functools.partial(
            self._decode, q.unsqueeze(1), pages, None, None, _NOPE, softmax_scale=call.scale, indices=picks
        )


class _Schedules:
    """The decode kernel's schedules. They depend on shapes alone, are slow to make, and must outlive any graph."""

    def __init__(self, make: Callable[[], tuple[Any, None]]) -> None:
        self._make = make
        self._filled: dict[tuple[Any, ...], tuple[Any, torch.cuda.Event]] = {}

    def run(self, shapes: tuple[Any, ...], decode: Callable[[Any], Any]) -> Any:
        eager = shapes[0].type == "cuda" and not torch.cuda.is_current_stream_capturing()
        if shapes in self._filled:
            schedule, ready = self._filled[shapes]
            if eager:
                ready.wait()  # it may have been filled on another stream
            return decode(schedule)
        schedule = self._make()[0]
        result = decode(schedule)  # the first call fills it, but under capture only when the graph is replayed
        if eager:
            self._filled.setdefault(shapes, (schedule, torch.cuda.current_stream().record_event()))
        return result


def _as_rows(pages: Tensor | None) -> tuple[Tensor, int, int]:
    """The cache as [rows, 1, width] with one stride, and the rows from page to page and from slot to slot.

    Where pages have gaps between them the view's rows overlap, and only some of them are slots.
    """
    assert pages is not None
    count, size, width = pages.shape
    page_stride, row_stride = pages.stride(0) * (count > 1), pages.stride(1) * (size > 1)
    unit = math.gcd(page_stride, row_stride) or width
    rows = ((count - 1) * page_stride + (size - 1) * row_stride) // unit + 1
    if rows >= 2**31:
        raise UnsupportedError(f"flashmla cannot address this cache: its strides {pages.stride()} need 64-bit rows")
    return pages.as_strided((rows, 1, width), (unit, width, 1)), page_stride // unit, row_stride // unit


def _prepare(call: AttendCall, first: int, stop: int, page_step: int, row_step: int) -> tuple[Tensor, Tensor]:
    """The padded queries [tokens, heads, 576], and the rows that they attend to [tokens, 1, width]."""
    tokens, nope, rope, picks = call.tokens, call.q_nope[first:stop], call.q_rope[first:stop], call.picks[first:stop]
    heads, width = blocks(nope.shape[1], _HEAD_TILE) * _HEAD_TILE, blocks(picks.shape[1], _PICK_TILE) * _PICK_TILE
    whole = rope.stride() == nope.stride() and rope.data_ptr() == nope.data_ptr() + _NOPE * nope.element_size()
    usable = whole and heads == nope.shape[1] and rope.untyped_storage() is nope.untyped_storage()
    shape = len(nope), heads, _NOPE + _ROPE
    q = nope.as_strided(shape, nope.stride()) if usable and min(nope.stride()) > 0 else nope.new_empty(shape)
    rows = picks.new_empty((len(nope), 1, width))
    _gather_inputs[(len(nope), _PARTS)](
        *(strided(nope, 2), strided(rope, 2), q, nope.shape[1]),
        *(picks, picks.stride(0), picks.shape[1], rows, width, first),
        *(visibility.facts_of(tokens, call.cache.num_slots), call.cache.page_size, page_step, row_step),
        HEADS=0 if q.data_ptr() == nope.data_ptr() else heads // _PARTS,
    )
    return q, rows


def _finish(call: AttendCall, first: int, stop: int, results: Tensor, sums: Tensor) -> None:
    """Writes rows `first` to `stop` of the call's outputs. Those past `results` are padding."""
    out, (count, heads, _) = call.out[first:stop], results.shape
    _write_outputs[(len(out), blocks(out.shape[1], _PARTS))](
        *(results, sums, *sums.stride()[:2], count, heads),
        *(strided(out, 2), out.shape[1], None if call.lse is None else call.lse[first:], call.sink),
        HEADS=_PARTS,
    )


@launchable("q")
def _gather_inputs(
    nope: tl.tuple,
    rope: tl.tuple,
    q: tl.tensor,
    heads: tl.int32,
    picks: tl.tensor,
    picks_stride: tl.int64,
    given: tl.int32,
    rows_out: tl.tensor,
    width: tl.int32,
    first: tl.int32,
    facts: tl.tuple,
    cache_page: tl.int32,
    page_step: tl.int32,
    row_step: tl.int32,
    HEADS: tl.constexpr,
) -> None:
    """A program takes a share of one token's picks, and HEADS of its padded heads."""
    local, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    for start in range(part * 256, width, parts * 256):
        column = start + tl.arange(0, 256)
        pick = tl.load(picks + local * picks_stride + column, column < given, -1)
        slot = visibility.locate_picks(facts, first + local, True, pick)
        row = slot // cache_page * page_step + slot % cache_page * row_step
        tl.store(rows_out + local * width + column, tl.where(slot < 0, -1, row), column < width)
    if HEADS > 0:
        head = (part * HEADS + tl.arange(0, HEADS))[:, None].to(tl.int64)
        target, wide, narrow = q + (local * parts * HEADS + head) * 576, tl.arange(0, 512), tl.arange(0, 64)
        tl.store(target + wide, tl.load(nope[0] + local * nope[1] + head * nope[2] + wide, head < heads, 0.0))
        tl.store(target + 512 + narrow, tl.load(rope[0] + local * rope[1] + head * rope[2] + narrow, head < heads, 0.0))


@launchable("results")
def _write_outputs(
    results: tl.tensor,
    sums: tl.tensor,
    sums_token: tl.int64,
    sums_head: tl.int64,
    count: tl.int32,
    padded_heads: tl.int32,
    out: tl.tuple,
    heads: tl.int32,
    lse_out: tl.tensor,
    sink: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    """A program takes HEADS of one token."""
    token, head = tl.program_id(0).to(tl.int64), (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)
    real, column = head < heads, tl.arange(0, 512)
    lse = tl.load(sums + token * sums_token + head * sums_head, real & (token < count), float("inf"))
    attended = lse != float("inf")
    values = tl.load(results + (token * padded_heads + head[:, None]) * 512 + column, attended[:, None], 0.0)
    if sink is not None:
        share = tl.where(attended, tl.sigmoid(lse - tl.load(sink + head, real, 0.0)), 0.0)
        values = (values.to(tl.float32) * share[:, None]).to(values.dtype)
    tl.store(out[0] + token * out[1] + head[:, None] * out[2] + column, values, real[:, None])
    if lse_out is not None:
        tl.store(lse_out + token * heads + head, tl.where(attended, lse, float("-inf")), real)
