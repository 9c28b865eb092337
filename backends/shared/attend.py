"""One launch before a library's sparse attention and one after it. Each token goes in as a sequence of its own.

`stage` lays the queries out as the library wants them, and turns picks into rows of the cache, which it has checked.
`deliver` writes the contract's outputs, whatever the library made of a token without picks.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...kernels import fp8, visibility
from ...kernels.launch import blocks, launchable
from ...ops import AttendCall, Kernel, Problem
from . import vendor

NOPE, ROPE = 512, 64
MOST_HEADS = 128
_NOPE, _ROPE, _HEADS = tl.constexpr(NOPE), tl.constexpr(ROPE), tl.constexpr(8)  # a program takes that many heads
_PICKS, _COMPACTED_PICKS = 512, 2048  # in one step of a program


class Addressing(NamedTuple):
    """How the library's rows follow from slots or, with `starts`, from positions."""

    page_step: int
    slot_step: int = 1
    starts: Tensor | None = None  # [tokens]: the row of each one's position 0


class Staged(NamedTuple):
    q: Tensor  # [tokens, heads, 576]
    rows: Tensor  # int32 [tokens, width], with -1 for no row
    counts: Tensor | None  # if compacted: each token's rows, which then come first
    lengths: Tensor | None  # the same but at least 1, since libraries fail on an empty list. Such a list has row 0


def kernel(run: Callable[[AttendCall], None], objections: Callable[[Problem], list[str]], fp8_queries: bool) -> Kernel:
    formats = ("fp8_raw",) if fp8_queries else ("plain", "fp8_raw")
    return Kernel(run, objections, rounds_queries=fp8_queries, latent_formats=formats)


def common_objections(problem: Problem) -> list[str]:
    config, cache, placement = problem.config, problem.cache, problem.placement
    assert config and cache and placement
    native = cache.latent_format == "plain" or cache.fp8 == problem.target.fp8
    return vendor.unmet(
        [
            (native, f"needs {problem.target.fp8}, not {cache.fp8}"),
            ((config.latent_dim, config.rope_dim) == (NOPE, ROPE), f"needs rows of {NOPE} + {ROPE} values"),
            (config.heads <= MOST_HEADS, f"needs at most {MOST_HEADS} heads"),
            (problem.dtype == torch.bfloat16, "needs bf16 queries"),
            (placement.latent_alignment == 16, "needs rows on 16-byte boundaries"),
        ]
    )


def flat_objections(problem: Problem) -> list[str]:
    """For a library that takes the cache as one array of rows."""
    assert problem.placement
    return common_objections(problem) + vendor.unmet(
        [
            (problem.placement.latent_contiguous, "needs a contiguous cache"),
            (not problem.batch_invariant, "splits a token's picks by the size of the batch"),
        ]
    )


def objections(fp8_queries: bool, problem: Problem) -> list[str]:
    """For one that computes in the cache's own type, so that raw fp8 rows have a provider of their own."""
    assert problem.cache
    rounding = "would round queries to fp8 for 'fp8_raw' rows; to allow that, add '-fp8' to its name"
    return flat_objections(problem) + vendor.unmet(
        [
            (fp8_queries or problem.cache.latent_format == "plain", rounding),
            (not (problem.sink or problem.lse), "takes no sink and gives no lse"),
        ]
    )


def exact_in_bf16(problem: Problem) -> bool:
    """Whether the rows lose nothing when a library widens them to bf16, as it must for the 1% bound."""
    assert problem.cache
    return problem.cache.latent_format != "fp8" or problem.power_of_two_scales


def rows(call: AttendCall) -> Tensor:
    """The cache's pages, typed as the library expects."""
    pages = call.cache.latent_pages
    assert pages is not None
    return pages.view(call.cache.layout.fp8) if call.cache.layout.latent_format == "fp8_raw" else pages


def stage(
    call: AttendCall,
    which: slice,
    heads: int,
    width: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    addressing: Addressing | None = None,
    compact: bool = False,
    overlap: bool = False,
    zeroed: Tensor | None = None,
) -> Staged:
    """Heads past the model's are zero or, with `overlap`, the next tokens' own, which spares writing them.

    The cast to an fp8 `dtype` saturates. `zeroed` is any contiguous int32 tensor that the library wants cleared.
    """
    nope, rope, picks = call.q_nope[which], call.q_rope[which], call.picks[which]
    (count, real_heads, _), whole, new = nope.shape, NOPE + ROPE, picks.new_empty
    stored = real_heads if overlap else heads
    strides, copied = (stored * whole, whole, 1), (count - 1) * stored + heads
    joined = rope.untyped_storage() is nope.untyped_storage() and rope.storage_offset() == nope.storage_offset() + NOPE
    if joined and heads == real_heads and dtype == nope.dtype and nope.stride() == rope.stride() == strides:
        memory, copied = nope, 0
    else:
        memory = nope.new_empty((copied, whole), dtype=dtype)
    listed, (counts, lengths) = new((count, width)), (new(count), new(count)) if compact else (None, None)
    parts = 1 if compact else blocks(width, _PICKS)
    _stage[(count * parts + blocks(copied, stored) * blocks(stored, _HEADS.value),)](
        *(nope, *nope.stride()[:2], rope, *rope.stride()[:2], real_heads),
        *(memory if dtype == nope.dtype else memory.view(torch.uint8), stored, copied),
        *(picks, picks.stride(0), picks.shape[1], listed, width, counts, lengths, parts),
        *(zeroed, 0 if zeroed is None else zeroed.numel()),
        *(visibility.facts_of(call.tokens, call.cache.num_slots), which.start, count),
        *(call.cache.page_size, *(addressing or Addressing(call.cache.page_size))),
        BLOCK=_COMPACTED_PICKS if compact else _PICKS,
        FNUZ=dtype == torch.float8_e4m3fnuz,
    )
    return Staged(memory.as_strided((count, heads, whole), strides), listed, counts, lengths)


def destination(call: AttendCall, which: slice, heads: int) -> Tensor:
    """Contiguous [tokens, heads, 512] for a library to write: the call's own output, if that will do."""
    own = call.out[which]
    return own if own.shape[1] == heads and own.is_contiguous() else own.new_empty((len(own), heads, NOPE))


def deliver(
    call: AttendCall, which: slice, results: Tensor, *, lse: Tensor | None = None, counts: Tensor | None = None
) -> None:
    """Writes the tokens' outputs from contiguous `results`, and after the last of them the padding rows'.

    A token without picks is known by its count, or by an infinite `lse` [tokens, heads], which is without the sink.
    """
    if call.may_replace_out and results.shape == call.out.shape:  # copying 128 heads takes a tenth of attention's time
        call.out = results.detach()
    out = call.out[which.start : None if which.stop == call.limit else which.stop]
    _deliver[(len(out) * blocks(out.shape[1], _HEADS.value),)](
        *(results, *results.shape[:2], lse, *((0, 0) if lse is None else lse.stride()[:2]), counts),
        *(out, *out.stride()[:2], out.shape[1], None if call.lse is None else call.lse[which.start :], call.sink),
        IN_PLACE=results.data_ptr() == out.data_ptr() and call.sink is None,
    )


@launchable("nope", "nope_token", "nope_head", "rope", "rope_token", "rope_head", "q_out")
def _stage(
    nope: tl.tensor,
    nope_token: tl.int64,
    nope_head: tl.int64,
    rope: tl.tensor,
    rope_token: tl.int64,
    rope_head: tl.int64,
    real_heads: tl.int32,
    q_out: tl.tensor,
    stored_heads: tl.int32,
    q_rows: tl.int32,
    picks: tl.tensor,
    picks_stride: tl.int64,
    given: tl.int32,
    rows_out: tl.tensor,
    width: tl.int32,
    counts_out: tl.tensor,
    lengths_out: tl.tensor,
    parts: tl.int32,
    zeroed: tl.tensor,
    zeroed_size: tl.int32,
    facts: tl.tuple,
    first: tl.int32,
    count: tl.int32,
    cache_page: tl.int32,
    page_step: tl.int32,
    slot_step: tl.int32,
    starts: tl.tensor,
    BLOCK: tl.constexpr,
    FNUZ: tl.constexpr,
) -> None:
    """The first programs each take a share of one token's picks, and the others _HEADS of its query."""
    program, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    if program < count * parts:
        local, found = (program // parts).to(tl.int64), 0
        listed = rows_out + local * width
        for start in range(program % parts * BLOCK, width, parts * BLOCK):
            column = start + lanes
            pick = tl.load(picks + local * picks_stride + column, column < given, -1)
            slot = visibility.locate_picks(facts, first + local, True, pick)
            if starts is None:
                row = slot // cache_page * page_step + slot % cache_page * slot_step
            else:
                row = tl.load(starts + first + local) + pick
            if counts_out is None:
                tl.store(listed + column, tl.where(slot < 0, -1, row), column < width)
            else:
                tl.store(listed + found + tl.cumsum((slot >= 0).to(tl.int32), 0) - 1, row, slot >= 0)
                found += tl.sum((slot >= 0).to(tl.int32), 0)
        if counts_out is not None:
            for start in range(found, width, BLOCK):
                tl.store(listed + start + lanes, tl.where(start + lanes == 0, 0, -1), start + lanes < width)
            tl.store(counts_out + local, found)
            tl.store(lengths_out + local, tl.maximum(found, 1))
        if zeroed is not None:
            for start in range(program * BLOCK, zeroed_size, count * parts * BLOCK):
                tl.store(zeroed + start + lanes, 0, start + lanes < zeroed_size)
    else:
        shares = tl.cdiv(stored_heads, _HEADS)
        token = ((program - count * parts) // shares).to(tl.int64)
        head = ((program - count * parts) % shares * _HEADS + tl.arange(0, _HEADS)[:, None]).to(tl.int64)
        index = token * stored_heads + head
        real, kept = (token < count) & (head < real_heads), (head < stored_heads) & (index < q_rows)
        target = q_out + index * (_NOPE + _ROPE)
        # A library's rounding can depend on the heads beside a token's, so a padding token's junk must not be there.
        live = visibility.seen_length(facts, first + token, token < count) > 0
        wide, narrow = tl.arange(0, _NOPE)[None, :], tl.arange(0, _ROPE)[None, :]
        latent = tl.where(live, tl.load(nope + token * nope_token + head * nope_head + wide, real, 0.0), 0.0)
        rotary = tl.where(live, tl.load(rope + token * rope_token + head * rope_head + narrow, real, 0.0), 0.0)
        if q_out.dtype.element_ty == tl.uint8:
            latent, rotary = fp8.encode(latent.to(tl.float32), FNUZ), fp8.encode(rotary.to(tl.float32), FNUZ)
        tl.store(target + wide, latent, kept)
        tl.store(target + _NOPE + narrow, rotary, kept)


@launchable("results", "out", "out_token", "out_head")
def _deliver(
    results: tl.tensor,
    count: tl.int32,
    padded_heads: tl.int32,
    sums: tl.tensor,
    sums_token: tl.int64,
    sums_head: tl.int64,
    counts: tl.tensor,
    out: tl.tensor,
    out_token: tl.int64,
    out_head: tl.int64,
    heads: tl.int32,
    lse_out: tl.tensor,
    sink: tl.tensor,
    IN_PLACE: tl.constexpr,
) -> None:
    """A program takes _HEADS of one token. They go from the last, whose results are still in L2."""
    program, shares = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(heads, _HEADS)
    token, head = (program // shares).to(tl.int64), (program % shares * _HEADS + tl.arange(0, _HEADS)).to(tl.int64)
    real, column = head < heads, tl.arange(0, _NOPE)
    computed, target = real & (token < count), out + token * out_token + head[:, None] * out_head + column
    if not IN_PLACE:
        values = tl.load(results + (token * padded_heads + head[:, None]) * _NOPE + column, computed[:, None], 0.0)
    if sums is None:
        attended = computed & (tl.load(counts + token, token < count, 0) > 0)
    else:
        lse = tl.load(sums + token * sums_token + head * sums_head, computed, float("inf"))
        attended = tl.abs(lse) != float("inf")
        if sink is not None:
            share = tl.where(attended, tl.sigmoid(lse - tl.load(sink + head, real, 0.0)), 0.0)
            values = (values.to(tl.float32) * share[:, None]).to(values.dtype)
        if lse_out is not None:
            tl.store(lse_out + token * heads + head, tl.where(attended, lse, float("-inf")), real)
    if IN_PLACE:
        tl.store(target, 0.0, (real & ~attended)[:, None])
    else:
        tl.store(target, tl.where(attended[:, None], values, 0.0), real[:, None])
