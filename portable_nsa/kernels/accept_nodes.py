"""What is settled for each node before any logit is read: its row among packed logits, and its coin from a seed."""

import triton
import triton.language as tl

from ..reference.accept import COIN_BITS, GOLDEN, MIXERS
from .launch import launchable

TILE = tl.constexpr(256)
_GOLDEN, _COIN_BITS = tl.constexpr(GOLDEN), tl.constexpr(COIN_BITS)
_FIRST_MIXER, _SECOND_MIXER = tl.constexpr(MIXERS[0]), tl.constexpr(MIXERS[1])


@launchable()
def unpack(
    lengths: tl.tensor,
    requests: tl.int32,
    nodes: tl.int32,
    num_tokens: tl.int32,
    planned: tl.tuple,
    firsts: tl.tensor,
    by_node: tl.tuple,
) -> None:
    """One program per request: its first token, and its tokens' slots, positions and table rows, with -1 after them."""
    request = tl.program_id(0)
    before = tl.zeros((TILE,), tl.int64)
    for start in range(0, tl.minimum(request, requests), TILE):
        other = start + tl.arange(0, TILE)
        earlier = tl.load(lengths + other, other < tl.minimum(request, requests), 0)
        before += tl.minimum(tl.maximum(earlier, 0), num_tokens)
    first = tl.minimum(tl.sum(before), num_tokens).to(tl.int32)
    length = tl.load(lengths + request, request < requests, 0)
    tl.store(firsts + request, first)
    for start in range(0, nodes, TILE):
        node = start + tl.arange(0, TILE)
        own, place = (node < length) & (node < num_tokens - first), request * nodes + node
        tl.store(by_node.slots + place, tl.load(planned.slots + first + node, own, -1), node < nodes)
        tl.store(by_node.positions + place, tl.load(planned.positions + first + node, own, -1), node < nodes)
        tl.store(by_node.rows + place, tl.load(planned.rows + first + node, own, -1), node < nodes)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 30)) * _FIRST_MIXER
    bits = (bits ^ (bits >> 27)) * _SECOND_MIXER
    return bits ^ (bits >> 31)


@launchable()
def toss(
    seeds: tl.tensor, positions: tl.tensor, num_positions: tl.int32, nodes: tl.int32, rows: tl.int32, coins: tl.tensor
) -> None:
    """One program per tile of nodes: the coins that docs/speculation.md defines."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    seed = tl.load(seeds + row // nodes, row < rows, 0).to(tl.int64).to(tl.uint64)
    position = tl.load(positions + row, (row < rows) & (row < num_positions), 0)
    counter = (position.to(tl.uint64) << 32) + (row % nodes + 1).to(tl.uint64)
    bits = _mix(_mix(seed) + counter * _GOLDEN) >> (64 - _COIN_BITS)
    tl.store(coins + row, bits.to(tl.int32).to(tl.float32) * 2.0**-_COIN_BITS, row < rows)
