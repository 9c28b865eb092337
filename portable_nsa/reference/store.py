"""Stores a step's rows."""

from ..contract.faults import Fault
from ..ops import StoreCall
from . import formats
from .visibility import live, raise_fault


def store(call: StoreCall) -> None:
    slots = call.tokens.slots[: call.limit]
    raise_fault(call.tokens.faults, Fault.SLOT, slots >= call.cache.num_slots, call.tokens.rows[: call.limit])
    which = live(call.tokens, slice(call.limit), call.cache.num_slots).nonzero().squeeze(1)
    if not len(which):
        return
    if call.nope is not None and call.rope is not None:
        formats.write_latent(call.cache, slots[which], call.nope[which], call.rope[which])
    if call.index_k is not None:
        formats.write_index(call.cache, slots[which], call.index_k[which])
