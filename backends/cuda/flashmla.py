"""FlashMLA's sparse attention on Hopper and Blackwell.

Its decode kernel reads "fp8" rows, and its prefill kernel bf16 rows. The second is twice as fast, so a prefill over
"fp8" rows widens its contexts first. Both take 64 or 128 heads, and give a token without picks an lse of +inf.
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
from ...kernels import fp8, visibility
from ...kernels.launch import blocks, launchable
from ...ops import AttendCall, Kernel, Kernels, Problem, reads
from ..shared import attend as shared
from ..shared import runs, vendor
from ..shared.attend import NOPE, ROPE, Addressing
from . import toolkit

_HEAD_TILE, _PICK_TILE = 64, 128
_DECODE_TOKENS = 1024  # in one call, which allocates fp32 partial outputs for all of them
_PREFILL_TOKENS = 64  # of a request, on average
_ROWS_PER_TOKEN = 512  # widening that many takes less than the prefill kernel saves on one token
_PROGRAMS_PER_UNIT = 8
_WIDENED = tl.constexpr(8)  # rows in one step of a program


def load(target: Target) -> Kernels:
    attend = reads("may_replace_out")(_Attend(vendor.library("flash_mla"), target.units))  # it allocates its results
    return {"attend": Kernel(attend, objections, shared.exact_in_bf16, latent_formats=("plain", "fp8"))}


def objections(problem: Problem) -> list[str]:
    assert problem.cache and problem.placement
    needs = [(not problem.batch_invariant, "splits a token's picks by the size of the batch")]
    if toolkit.is_blackwell(problem.target):
        needs += [
            (problem.power_of_two_scales, "keeps only the exponent of a scale, so it needs power_of_two_scales"),
            (problem.placement.latent_contiguous, "needs a contiguous cache"),
        ]
    return shared.common_objections(problem) + vendor.unmet(needs if problem.cache.latent_format == "fp8" else [])


class _Attend:
    def __init__(self, library: ModuleType, units: int) -> None:
        options = inspect.signature(library.flash_mla_with_kvcache).parameters
        if "attn_sink" not in options:
            raise UnsupportedError("this FlashMLA is from before 2026, and its lse is in another base")
        # Upstream dropped Hopper and these rows as it added enable_batch_invariant. SGLang's build keeps them.
        if not (library.has_legacy() if "use_legacy" in options else "enable_batch_invariant" not in options):
            cause = getattr(getattr(library, "_loader", None), "_LEGACY_UNAVAILABLE", "sgl-flash-mla keeps them")
            raise UnsupportedError(f"this FlashMLA has no kernels for rows of 512 + 64 values: {cause}")
        flags = {"use_legacy": True} if "use_legacy" in options else {}
        self._decode = functools.partial(library.flash_mla_with_kvcache, is_fp8_kvcache=True, **flags)
        self._prefill = functools.partial(library.flash_mla_sparse_fwd, **flags)
        self._schedules, self._units = _Schedules(library.get_mla_metadata), units

    def __call__(self, call: AttendCall) -> None:
        rows, addressing = _widened(call, self._units) if _worth_widening(call) else _as_rows(call.cache.latent_pages)
        decodes = rows.dtype == torch.uint8
        heads = blocks(call.out.shape[1], _HEAD_TILE) * _HEAD_TILE
        width = blocks(call.picks.shape[1], _PICK_TILE) * _PICK_TILE
        for which in vendor.chunks(call.limit, _DECODE_TOKENS if decodes else call.limit):
            staged = shared.stage(call, which, heads, width, addressing=addressing, overlap=not call.batch_invariant)
            q, picks = staged.q, staged.rows.unsqueeze(1)
            if decodes:
                out, lse = self._schedules.run((q.device, *q.shape, width), self._decoder(call, q, rows, picks))
            else:
                out, _, lse = self._prefill(q, rows, picks, call.scale)
            shared.deliver(call, which, out.view(len(q), heads, NOPE), lse=lse)

    def _decoder(self, call: AttendCall, q: Tensor, rows: Tensor, picks: Tensor) -> Callable[[Any], Any]:
        # Each token is a request, and each row a page.
        pages = rows.as_strided((len(rows), 1, *rows.shape[1:]), (rows.stride(0), rows.shape[2], *rows.stride()[1:]))
        return functools.partial(
            self._decode, q.unsqueeze(1), pages, None, None, NOPE, softmax_scale=call.scale, indices=picks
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


def _as_rows(pages: Tensor | None) -> tuple[Tensor, Addressing]:
    """The cache as [rows, 1, width] with one stride.

    Where pages have gaps between them the view's rows overlap, and only some of them are slots.
    """
    assert pages is not None
    count, size, width = pages.shape
    page_stride, row_stride = pages.stride(0) * (count > 1), pages.stride(1) * (size > 1)
    unit = math.gcd(page_stride, row_stride) or width
    rows = ((count - 1) * page_stride + (size - 1) * row_stride) // unit + 1
    if rows >= 2**31:
        raise UnsupportedError(f"flashmla cannot address this cache: its strides {pages.stride()} need 64-bit rows")
    return pages.as_strided((rows, 1, width), (unit, width, 1)), Addressing(page_stride // unit, row_stride // unit)


def _worth_widening(call: AttendCall) -> bool:
    """Only the device knows the contexts, so it is judged, and sized, by the longest that the table allows."""
    limits = call.tokens.limits
    most_rows = limits.max_requests * limits.capacity
    return (
        call.cache.layout.latent_format == "fp8"
        and call.tokens.memo.tokens_each >= _PREFILL_TOKENS
        and 0 < most_rows <= min(call.limit * _ROWS_PER_TOKEN, limits.workspace_bytes // (2 * (NOPE + ROPE)))
    )


def _widened(call: AttendCall, units: int) -> tuple[Tensor, Addressing]:
    """The requests' contexts end to end in bf16, [rows, 1, 576]."""
    tokens, cache, pages = call.tokens, call.cache, call.cache.latent_pages
    assert pages is not None
    laid = runs.of(tokens, cache.num_slots)
    rows = call.out.new_empty((tokens.limits.max_requests * tokens.limits.capacity, 1, NOPE + ROPE))
    _widen[(len(laid.rows), _PROGRAMS_PER_UNIT * units)](
        *(pages, *pages.stride()[:2], rows, laid.rows, laid.offsets, laid.lengths),
        visibility.facts_of(tokens, cache.num_slots),
        PAGE=cache.page_size,
    )
    return rows, Addressing(0, starts=laid.starts)


@launchable("pages", "page_stride", "slot_stride", "out")
def _widen(
    pages: tl.tensor,
    page_stride: tl.int64,
    slot_stride: tl.int64,
    out: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    facts: tl.tuple,
    PAGE: tl.constexpr,
) -> None:
    """A program takes a share of one run's rows. It skips a slot outside the cache, which `stage` never lists."""
    run, wide, narrow = tl.program_id(0), tl.arange(0, 128)[None, :], tl.arange(0, 64)[None, :]
    row, offset, length = tl.load(rows + run), tl.load(offsets + run), tl.load(lengths + run)
    for first in range(tl.program_id(1) * _WIDENED, length, tl.num_programs(1) * _WIDENED):
        position = first + tl.arange(0, _WIDENED)[:, None]
        slot = visibility.locate(facts, row, position, position < length)
        source, inside = (
            pages + (slot // PAGE).to(tl.int64) * page_stride + (slot % PAGE).to(tl.int64) * slot_stride,
            slot >= 0,
        )
        target = out + (offset + position).to(tl.int64) * 576
        for tile in tl.static_range(4):
            values = fp8.decode(tl.load(source + tile * 128 + wide, inside, 0), False, True).to(tl.float32)
            scale = tl.load((source + 512).to(tl.pointer_type(tl.float32)) + tile, inside, 0.0)
            tl.store(target + tile * 128 + wide, values * scale, inside)
        rotary = tl.load((source + 528).to(tl.pointer_type(tl.bfloat16)) + narrow, inside)
        tl.store(target + 512 + narrow, rotary, inside)
