"""Moves a tree's accepted rows to consecutive positions."""

import torch

from ..ops import CommitCall
from .visibility import by_node


def commit(call: CommitCall) -> None:
    requests, nodes = call.path.shape
    slots = by_node(call.tokens.slots, requests, nodes)
    slots = slots.masked_fill(slots >= call.cache.num_slots, -1)
    moves = (call.path > torch.arange(nodes, device=slots.device)) & (call.path < nodes)
    sources = slots.gather(1, call.path.long() * moves).masked_fill(~moves, -1)
    call.cache.move(sources.flatten(), slots.flatten())
