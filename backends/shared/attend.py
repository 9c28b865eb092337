"""What goes before and after a library's sparse attention that takes each token as a sequence of listed slots."""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from ...kernels import visibility
from ...kernels.launch import launchable
from ...ops import AttendCall, Kernel, Problem
from . import vendor

NOPE, ROPE = 512, 64
MOST_HEADS = 128
_BLOCK = tl.constexpr(512)


def kernel(run: Callable[[AttendCall], None], objections: Callable[[Problem], list[str]], fp8_queries: bool) -> Kernel:
    formats = ("fp8_raw",) if fp8_queries else ("plain", "fp8_raw")
    return Kernel(run, objections, rounds_queries=fp8_queries, latent_formats=formats)


def objections(fp8_queries: bool, problem: Problem) -> list[str]:
    """Such libraries compute in the cache's own type, so a raw fp8 cache has a provider of its own, to be asked for."""
    config, cache, placement = problem.config, problem.cache, problem.placement
    assert config and cache and placement
    rounding = "would round queries to fp8 for 'fp8_raw' rows; to allow that, add '-fp8' to its name"
    return vendor.unmet(
        [
            (fp8_queries or cache.latent_format == "plain", rounding),
            (not fp8_queries or cache.fp8 == problem.target.fp8, f"needs {problem.target.fp8}, not {cache.fp8}"),
            ((config.latent_dim, config.rope_dim) == (NOPE, ROPE), f"needs rows of {NOPE} + {ROPE} values"),
            (config.heads <= MOST_HEADS, f"needs at most {MOST_HEADS} heads"),
            (problem.dtype == torch.bfloat16, "needs bf16 queries"),
            (
                placement.latent_contiguous and placement.latent_alignment == 16,
                "needs a contiguous cache on a 16-byte boundary",
            ),
            (not (problem.sink or problem.lse), "takes no sink and gives no lse"),
            (not problem.batch_invariant, "splits a token's picks by the size of the batch"),
        ]
    )


def rows(call: AttendCall) -> Tensor:
    """The cache's pages, typed as the library expects."""
    pages = call.cache.latent_pages
    assert pages is not None
    return pages.view(call.cache.layout.fp8) if pages.dtype == torch.uint8 else pages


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
        visibility.facts_of(tokens, call.cache.num_slots),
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
    facts: tl.tuple,
) -> None:
    """A program takes one token."""
    local = tl.program_id(0).to(tl.int64)
    token, count = first + local, 0
    if out is not None:
        out += tl.load(starts + local)
    for start in range(0, width, _BLOCK):
        column = start + tl.arange(0, _BLOCK)
        pick = tl.load(picks + local * pick_stride + column, column < width, -1)
        slot = visibility.locate_picks(facts, token, True, pick)
        found = (slot >= 0).to(tl.int32)
        if out is not None:
            tl.store(out + count + tl.cumsum(found, 0) - 1, slot, slot >= 0)
        count += tl.sum(found, 0)
    tl.store(counts + local, count)
    if out is not None:
        tl.store(out, 0, count == 0)
