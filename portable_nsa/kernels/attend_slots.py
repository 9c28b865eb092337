"""Attention's first step: a program turns its picks into a list of slots, with -1 for a pick that is ignored."""

import triton
import triton.language as tl

from .visibility import locate_picks, seen_length

_PICKS = tl.constexpr(512)  # turned into slots at once


@triton.jit
def find(
    facts: tl.tuple,
    picks: tl.tensor,
    token: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    split: tl.tensor,
    found: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Lists a split's slots. Returns the list's length up to its last real one, and up to its first ignored one."""
    count, gaps = 0, tl.full((_PICKS,), split, tl.int32)
    for first in range(0, tl.where(token < limit, split, 0), _PICKS):
        place = first + tl.arange(0, _PICKS)
        pick = tl.load(picks + start + place, (place < split) & (start + place < width), -1)
        slot = locate_picks(facts, token, True, pick)
        tl.store(found + place, slot, place < split)
        count = tl.maximum(count, tl.max(tl.where(slot >= 0, place + 1, 0), 0))
        gaps = tl.minimum(gaps, tl.where(slot >= 0, split, place))
    return count, tl.min(gaps, 0)


@triton.jit
def find_together(
    facts: tl.tuple,
    picks: tl.tensor,
    pick_stride: tl.tensor,
    first_token: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    split: tl.tensor,
    found: tl.tensor,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Lists the slots of several tokens as one. Returns each one's count, and whether its slots start that list."""
    token = first_token + tl.arange(0, TOKENS)[:, None]
    # Tokens that see more than they pick hardly ever agree.
    differ = (seen_length(facts, first_token, True) > width).to(tl.int32)
    counts, first = tl.zeros((TOKENS,), tl.int32), 0
    while (first < split) & (differ == 0):
        place = first + tl.arange(0, _PICKS)
        pick = tl.load(picks + token * pick_stride + place[None, :], (token < limit) & (place < width)[None, :], -1)
        slots = locate_picks(facts, token, token < limit, pick)
        common = tl.max(slots, 0)
        tl.store(found + place, common, place < split)
        counts += tl.sum((slots >= 0).to(tl.int32), 1)
        expected = tl.where(place[None, :] < counts[:, None], common[None, :], -1)
        differ, first = tl.max((slots != expected).to(tl.int32)), first + _PICKS
    return counts, differ == 0
