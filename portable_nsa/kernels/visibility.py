"""Device functions for the rules of `Tokens`: what a token sees, and where those positions are stored."""

import triton
import triton.language as tl

from ..faults import Fault

SLOT_FAULT = tl.constexpr(Fault.SLOT.value)


@triton.jit
def raise_fault(faults: tl.tensor, FAULT: tl.constexpr, where: tl.tensor, who: tl.tensor) -> None:
    """Stores `faults.word(who)` where it holds. If several do, any one stands."""
    tl.store(faults + FAULT + tl.zeros(where.shape, tl.int32), who + 2, where)


@triton.jit
def is_live(slot: tl.tensor, cache_slots: tl.tensor) -> tl.tensor:
    return (slot >= 0) & (slot < cache_slots)


@triton.jit
def on_branch(position: tl.tensor, prefix: tl.tensor, ancestors: tl.tensor) -> tl.tensor:
    """Whether a tree's token sees a position below its `visible`."""
    node = position - prefix
    return (node < 0) | (((ancestors >> (node & 63).to(tl.int64)) & 1) != 0)


@triton.jit
def locate(
    table_row: tl.tensor, position: tl.tensor, wanted: tl.tensor, page_size: tl.tensor, cache_slots: tl.tensor
) -> tl.tensor:
    """The int32 slots of the wanted positions, and -1 for the others and for those that lie outside the cache."""
    page = tl.load(table_row + position // page_size, wanted, -1)
    inside = (page >= 0) & (page < cache_slots // page_size)
    return tl.where(inside, page.to(tl.int32) * page_size + position % page_size, -1)


@triton.jit
def locate_picks(
    pick: tl.tensor,
    token: tl.tensor,
    length: tl.tensor,
    prefixes: tl.tensor,
    ancestors: tl.tensor,
    table_row: tl.tensor,
    page_size: tl.tensor,
    cache_slots: tl.tensor,
    faults: tl.tensor,
    row: tl.tensor,
) -> tl.tensor:
    """The slots of the picks that a token sees, and -1 for the others. `ancestors` is None unless it is in a tree."""
    wanted = (pick >= 0) & (pick < length)
    if ancestors is not None:
        wanted &= on_branch(pick, tl.load(prefixes + token), tl.load(ancestors + token))
    slot = locate(table_row, pick, wanted, page_size, cache_slots)
    raise_fault(faults, SLOT_FAULT, wanted & (slot < 0), row)
    return slot
