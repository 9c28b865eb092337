"""Which tokens are live, what each sees, and where those positions are stored."""

import torch
from torch import Tensor

from ..contract.faults import Fault, word
from ..contract.tokens import Tokens


def raise_fault(faults: Tensor, fault: Fault, where: Tensor, who: Tensor | int, size: Tensor | int = 0) -> None:
    """Of the elements `where` it holds, reports the one with the largest size."""
    if where.any():
        words = torch.zeros_like(where, dtype=torch.int64) + size << 32
        faults[fault] = int((words + who + word(0))[where].max())


def by_node(values: Tensor, requests: int, nodes: int) -> Tensor:
    values = values[: requests * nodes].long()
    return torch.nn.functional.pad(values, (0, requests * nodes - len(values)), value=-1).view(requests, nodes)


def live(tokens: Tokens, which: Tensor | slice, cache_slots: int) -> Tensor:
    slots = tokens.slots[which]
    return (slots >= 0) & (slots < cache_slots)


def sees(tokens: Tokens, which: Tensor | slice, positions: Tensor) -> Tensor:
    """bool [tokens, n], for `positions` of shape [n] or [tokens, n]."""
    seen = (positions >= 0) & (positions < tokens.visible[which, None])
    if not tokens.limits.trees:
        return seen
    node = positions.long() - tokens.prefixes[which, None]
    return seen & ((node < 0) | (tokens.ancestors[which, None] >> node.clamp(0, 63) & 1).bool())


def locate(tokens: Tokens, rows: Tensor, positions: Tensor, wanted: Tensor, cache_slots: int) -> Tensor:
    """The slots of the wanted positions, and -1 for the others and for those that lie outside the cache."""
    if not tokens.table.numel():
        return torch.full_like(positions, -1, dtype=torch.int64)
    page_size = tokens.limits.page_size
    positions = torch.where(wanted, positions, 0).long()
    pages = tokens.table[rows.long(), positions // page_size].long()
    inside = (pages >= 0) & (pages < cache_slots // page_size)
    raise_fault(tokens.faults, Fault.SLOT, wanted & ~inside, rows)
    return torch.where(wanted & inside, pages * page_size + positions % page_size, -1)
