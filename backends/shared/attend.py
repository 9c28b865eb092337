"""What goes before and after a library's sparse attention that takes each token as a sequence of listed slots."""

import torch
import triton.language as tl
from torch import Tensor

from ...kernels import visibility
from ...kernels.launch import launchable
from ...ops import AttendCall, Problem
from . import vendor

NOPE, ROPE = 512, 64
MOST_HEADS = 128
_BLOCK = tl.constexpr(512)


def objections(fp8_queries: bool, problem: Problem) -> list[str]:
    """Such libraries compute in the cache's own type, so a raw fp8 cache has a provider of its own, to be asked for."""
    config, cache = problem.config, problem.cache
    assert config is not None and cache is not None
    if fp8_queries:
        stored = cache.latent_format == "fp8_raw", f"reads 'fp8_raw' rows, not '{cache.latent_format}'"
    elif cache.latent_format == "fp8_raw":
        stored = False, "would round queries to fp8 for 'fp8_raw' rows; to allow that, add '-fp8' to its name"
    else:
        stored = cache.latent_format == "plain", f"reads 'plain' rows, not '{cache.latent_format}'"
    return vendor.unmet(
        [
            stored,
            (not fp8_queries or cache.fp8 == problem.target.fp8, f"needs {problem.target.fp8}, not {cache.fp8}"),
            ((config.latent_dim, config.rope_dim) == (NOPE, ROPE), f"needs rows of {NOPE} + {ROPE} values"),
            (config.heads <= MOST_HEADS, f"needs at most {MOST_HEADS} heads"),
            (problem.dtype == torch.bfloat16, "needs bf16 queries"),
            (
                cache.latent_contiguous and cache.latent_alignment == 16,
                "needs a contiguous cache on a 16-byte boundary",
            ),
            (not (problem.sink or problem.lse), "takes no sink and gives no lse"),
            (not problem.batch_invariant, "splits a token's picks by the size of the batch"),
        ]
    )


def rows(call: AttendCall) -> Tensor:
    """The cache's pages, typed as the library expects."""
    pages = call.cache._latent
    assert pages is not None
    return pages.view(call.cache._layout.fp8) if pages.dtype == torch.uint8 else pages


def queries(call: AttendCall, which: slice, heads: int, dtype: torch.dtype) -> Tensor:
    """Contiguous [tokens, heads, 576], with zeros for the extra heads. The cast to fp8 saturates."""
    nope, rope = call.q_nope[which], call.q_rope[which]
    whole = nope.new_zeros((len(nope), heads, NOPE + ROPE))
    whole[:, : nope.shape[1], :NOPE], whole[:, : nope.shape[1], NOPE:] = nope, rope
    return whole if dtype == whole.dtype else whole.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def list_slots(call: AttendCall, which: slice, out: Tensor | None = None, starts: Tensor | None = None) -> Tensor:
    """Counts the slots that each token attends to, and lists them in the flat `out` from its entry of `starts`.

    Libraries fail on an empty list, so a token with a count of 0 lists slot 0.
    """
    tokens, picks = call.tokens, call.picks[which]
    counts = picks.new_empty(len(picks))
    _list_slots[(len(picks),)](
        *(picks, picks.stride(0), picks.shape[1], which.start, counts, out, starts),
        *(tokens.table, tokens.table.stride(0), tokens.shape.page_size, tokens.rows, tokens.slots, tokens.visible),
        *(tokens.prefixes, tokens.ancestors if tokens.shape.trees else None, tokens.faults, call.cache.num_slots),
    )
    return counts


def deliver(call: AttendCall, which: slice, results: Tensor, counts: Tensor) -> None:
    """Writes the tokens' outputs, and after the last of them the padding rows'."""
    call.out[which] = results[:, : call.out.shape[1]].masked_fill_(counts[:, None, None] == 0, 0)
    if which.stop == call.limit:
        call.out[call.limit :].zero_()


@launchable()
def _list_slots(
    picks: tl.tensor,
    pick_stride: tl.int64,
    width: tl.int32,
    first: tl.int32,
    counts: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    table_stride: tl.int64,
    table_page: tl.int32,
    table_rows: tl.tensor,
    slots: tl.tensor,
    visible: tl.tensor,
    prefixes: tl.tensor,
    ancestors: tl.tensor,
    faults: tl.tensor,
    cache_slots: tl.int32,
) -> None:
    """A program takes one token."""
    local = tl.program_id(0).to(tl.int64)
    token, count = first + local, 0
    length = tl.where(visibility.is_live(tl.load(slots + token), cache_slots), tl.load(visible + token), 0)
    request_row = tl.load(table_rows + token)
    table_row = table + request_row.to(tl.int64) * table_stride
    if out is not None:
        out += tl.load(starts + local)
    for start in range(0, width, _BLOCK):
        column = start + tl.arange(0, _BLOCK)
        pick = tl.load(picks + local * pick_stride + column, column < width, -1)
        slot = visibility.locate_picks(
            pick, token, length, prefixes, ancestors, table_row, table_page, cache_slots, faults, request_row
        )
        found = (slot >= 0).to(tl.int32)
        if out is not None:
            tl.store(out + count + tl.cumsum(found, 0) - 1, slot, slot >= 0)
        count += tl.sum(found, 0)
    tl.store(counts + local, count)
    if out is not None:
        tl.store(out, 0, count == 0)
