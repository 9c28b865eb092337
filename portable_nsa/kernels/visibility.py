"""A plan's per-token facts as one kernel argument, and device functions for the rules of `TokenFacts`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..contract.faults import Fault
from ..contract.tokens import TokenFacts

SLOT_FAULT = tl.constexpr(Fault.SLOT.value)


class Facts(NamedTuple):
    table: Tensor
    rows: Tensor
    positions: Tensor
    slots: Tensor
    visible: Tensor
    prefixes: Tensor
    ancestors: Tensor
    faults: Tensor
    # Triton compiles again when an integer in a tuple becomes 1 or a multiple of 16, so these two are 2 * n + 3.
    odd_table_stride: int
    odd_cache_slots: int
    TABLE_PAGE: Any
    TREES: Any


def facts_of(tokens: TokenFacts, cache_slots: int) -> Facts:
    arrays = tokens.table, tokens.rows, tokens.positions, tokens.slots, tokens.visible, tokens.prefixes
    sizes = 2 * tokens.table.stride(0) + 3, 2 * cache_slots + 3
    constants = tl.constexpr(tokens.limits.page_size), tl.constexpr(tokens.limits.trees)
    return Facts(*arrays, tokens.ancestors, tokens.faults, *sizes, *constants)


@triton.jit
def raise_fault(faults: tl.tensor, FAULT: tl.constexpr, where: tl.tensor, who: tl.tensor) -> None:
    """Stores `faults.word(who)` where it holds. If several do, any one stands."""
    tl.store(faults + FAULT + tl.zeros(where.shape, tl.int32), who + 2, where)


@triton.jit
def is_live(slot: tl.tensor, cache_slots: tl.tensor) -> tl.tensor:
    return (slot >= 0) & (slot < cache_slots)


@triton.jit
def cache_slots_of(facts: tl.tuple) -> tl.tensor:
    return ((facts.odd_cache_slots >> 1) - 1).to(tl.int32)


@triton.jit
def seen_length(facts: tl.tuple, token: tl.tensor, given: tl.tensor) -> tl.tensor:
    """A token's `visible`, or 0 if it is not given or not live."""
    live = is_live(tl.load(facts.slots + token, given, -1), cache_slots_of(facts))
    return tl.where(live, tl.load(facts.visible + token, given, 0), 0)


@triton.jit
def scored_length(facts: tl.tuple, token: tl.tensor, given: tl.tensor, topk: tl.tensor) -> tl.tensor:
    """The same, or 0 if it picks all that it sees."""
    return tl.where(tl.load(facts.positions + token, given, 0) >= topk, seen_length(facts, token, given), 0)


@triton.jit
def branch_of(facts: tl.tuple, token: tl.tensor, given: tl.tensor) -> tl.tuple:
    """What `on_branch` takes after the position, or nothing outside a tree."""
    return (
        (tl.load(facts.prefixes + token, given, 0), tl.load(facts.ancestors + token, given, 0)) if facts.TREES else ()
    )


@triton.jit
def on_branch(position: tl.tensor, prefix: tl.tensor, ancestors: tl.tensor) -> tl.tensor:
    """Whether a tree's token sees a position below its `visible`."""
    node = position - prefix
    return (node < 0) | (((ancestors >> (node & 63).to(tl.int64)) & 1) != 0)


@triton.jit
def locate_in(
    table_row: tl.tensor, position: tl.tensor, wanted: tl.tensor, page_size: tl.tensor, cache_slots: tl.tensor
) -> tl.tensor:
    """The int32 slots of the wanted positions, and -1 for the others and for those that lie outside the cache."""
    page = tl.load(table_row + position // page_size, wanted, -1)
    inside = (page >= 0) & (page < cache_slots // page_size)
    return tl.where(inside, page.to(tl.int32) * page_size + position % page_size, -1)


@triton.jit
def locate(facts: tl.tuple, row: tl.tensor, position: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The same, in a row of the plan's table."""
    table_row = facts.table + row.to(tl.int64) * ((facts.odd_table_stride >> 1) - 1)
    return locate_in(table_row, position, wanted, facts.TABLE_PAGE, cache_slots_of(facts))


@triton.jit
def locate_picks(facts: tl.tuple, token: tl.tensor, given: tl.tensor, pick: tl.tensor) -> tl.tensor:
    """The slots of the picks that a token sees, and -1 for the others."""
    wanted, row = (pick >= 0) & (pick < seen_length(facts, token, given)), tl.load(facts.rows + token, given, 0)
    if facts.TREES:
        wanted &= on_branch(pick, tl.load(facts.prefixes + token, given, 0), tl.load(facts.ancestors + token, given, 0))
    slot = locate(facts, row, pick, wanted)
    raise_fault(facts.faults, SLOT_FAULT, wanted & (slot < 0), row)
    return slot
