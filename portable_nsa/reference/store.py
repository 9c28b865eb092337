"""Stores a step's rows."""

from ..ops import StoreCall
from ..tokens import Fault
from . import formats
from .visibility import live


def store(call: StoreCall) -> None:
    slots = call.tokens.slots[: call.limit]
    call.tokens.faults[Fault.SLOT] |= (slots >= call.cache.num_slots).any()
    which = live(call.tokens, slice(call.limit), call.cache.num_slots).nonzero().squeeze(1)
    if not len(which):
        return
    if call.nope is not None and call.rope is not None:
        formats.write_latent(call.cache, slots[which], call.nope[which], call.rope[which])
    if call.index_k is not None:
        formats.write_index(call.cache, slots[which], call.index_k[which])
