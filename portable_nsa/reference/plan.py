"""Plans a batch."""

import torch
from torch import Tensor

from ..cache import MAX_SLOTS
from ..contract.derived import Keys
from ..contract.faults import Fault, word
from ..contract.schedule import NO_TOKEN, SCORE_TILE
from ..contract.tokens import Tokens
from ..ops import PlanCall
from .visibility import locate, raise_fault


def plan(call: PlanCall) -> None:
    _schedule(call.tokens, call.tokens.limits.capacity, *_place(call))


def plan_keys(call: PlanCall, keys: Keys) -> None:
    tokens, scored = call.tokens, keys.scored
    _schedule(scored, tokens.limits.capacity, *_place(call), ratio=keys.ratio, lag=keys.lag)
    seen, slots = _keys_in(tokens.visible, keys.ratio, keys.lag), tokens.slots // keys.ratio
    for name in ("rows", "parents", "ancestors"):
        getattr(scored, name).copy_(getattr(tokens, name))
    scored.prefixes.copy_(_keys_in(tokens.prefixes, keys.ratio, keys.lag))
    scored.slots.copy_(torch.where(seen > 0, slots, -1))
    keys.stored.slots.copy_(torch.where(tokens.visible % keys.ratio == 0, slots, -1))
    for counted, count in ((scored, seen), (keys.blocks, -(-seen // keys.block_size))):
        counted.visible.copy_(count)
        counted.positions.copy_((count - 1).clamp(min=0))


def _keys_in(tokens: Tensor, ratio: int, lag: int) -> Tensor:
    return (tokens - lag).clamp(min=0) // ratio


def _place(call: PlanCall) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Writes the tokens' facts, and returns what `_schedule` needs of each."""
    tokens, shape = call.tokens, call.tokens.limits
    device, requests = tokens.table.device, len(call.prefix_lens)
    new_lens = torch.as_tensor(call.new_lens, device=device).long().expand(requests)
    rows = call.rows if isinstance(call.rows, Tensor) else torch.arange(requests, device=device) + call.rows
    stops = new_lens.clamp(0, NO_TOKEN).cumsum(0)
    raise_fault(tokens.faults, Fault.NEW_LENS, new_lens < 0, torch.arange(requests, device=device))
    if not call.ends_early and requests > 0 and int(stops[-1]) > call.skipped + call.num_tokens:
        tokens.faults[Fault.NEW_LENS] = word()

    # One more request, a padding one, owns the tokens past the last.
    token = torch.arange(shape.max_tokens, device=device)
    request = torch.searchsorted(stops, token + call.skipped, right=True).masked_fill(
        token >= call.num_tokens, requests
    )
    start = torch.cat([stops.new_zeros(1), stops])[request] - call.skipped
    stop = torch.cat([stops, stops.new_zeros(1)])[request] - call.skipped
    prefix = torch.cat([call.prefix_lens.long().clamp(-1, NO_TOKEN), stops.new_full((1,), -1)])[request]
    row = torch.cat([rows.long(), stops.new_zeros(1)])[request]
    node = token - start
    place = prefix + node

    real = prefix >= 0
    has_row = real & (row >= 0) & (row < tokens.table.shape[0])
    raise_fault(tokens.faults, Fault.ROW, real & ~has_row, request, row.clamp(-1, NO_TOKEN) + 1)
    fits = has_row & (place < shape.capacity)
    raise_fault(tokens.faults, Fault.CAPACITY, has_row & ~fits, row, place.clamp(max=NO_TOKEN) + 1)
    depth, parent, ancestors = node, node - 1, torch.zeros_like(node)
    if call.parents is not None and requests:
        depth, parent, ancestors, rooted = _climb(call.parents.long()[request.clamp(max=requests - 1)], node * fits)
        raise_fault(tokens.faults, Fault.PARENTS, fits & ~rooted, row)
        fits = fits & rooted
    slots = locate(tokens, row * fits, place, fits, MAX_SLOTS)

    kept = slots >= 0
    tokens.slots.copy_(slots)
    tokens.positions.copy_((prefix + depth) * kept)
    tokens.visible.copy_((place + 1) * kept)
    tokens.prefixes.copy_(prefix * kept)
    tokens.parents.copy_(torch.where(kept, parent, -1))
    tokens.ancestors.copy_(ancestors * kept)
    # Padding inside a group keeps the row, since the group's other tokens are scored through it.
    tokens.rows.copy_(row * has_row)
    return has_row, place, start.clamp(min=0), stop.clamp(max=call.num_tokens)


def _climb(parents: Tensor, node: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each token's depth, parent and ancestor bits, and whether its way to the root is well formed."""
    depth, ancestors = torch.zeros_like(node), torch.ones_like(node) << node
    rooted, at = parents[:, 0] == -1, node
    for _ in range(parents.shape[1] - 1):
        above = parents.gather(1, at[:, None]).squeeze(1)
        rooted = rooted & ((at == 0) | ((above >= 0) & (above < at)))
        climbs = rooted & (at > 0)
        depth, at = depth + climbs, above * climbs
        ancestors = ancestors | torch.ones_like(at) << at
    return depth, parents.gather(1, node[:, None]).squeeze(1), ancestors, rooted


def _schedule(
    tokens: Tokens,
    capacity: int,
    has_row: Tensor,
    place: Tensor,
    start: Tensor,
    stop: Tensor,
    ratio: int = 1,
    lag: int = 0,
) -> None:
    """Groups the tokens `start..stop - 1` of each request, and packs their scores into passes."""
    shape, schedule = tokens.limits, tokens.limits.schedule
    token = torch.arange(shape.max_tokens, device=place.device)
    member = (token - start) % schedule.group
    size = (stop - (token - member)).clamp(max=schedule.group)
    first_place = place - member
    keys = _keys_in((first_place + size).clamp(max=capacity), ratio, lag)
    works = has_row & (first_place < capacity) & (keys > shape.topk)
    tiles = (keys + SCORE_TILE - 1) // SCORE_TILE * works
    stops = (tiles * (member == 0)).cumsum(0)
    starts = stops - tiles
    tokens.group_sizes.copy_(size * (works & (member == 0)))
    tokens.tile_starts.copy_(starts)
    tokens.tile_stops.copy_(stops)
    tokens.score_offsets.copy_((starts % max(1, schedule.pass_tiles) * schedule.group + member * tiles) * works)

    passes = torch.arange(schedule.passes + 1, device=place.device)
    firsts = torch.searchsorted(starts, passes * schedule.pass_tiles) if schedule.pass_tiles else passes
    firsts = firsts.clamp(max=shape.max_tokens)
    total = stops[-1:] if shape.max_tokens else stops.new_zeros(1)
    tokens.pass_tokens.copy_(torch.where(firsts < shape.max_tokens, firsts, NO_TOKEN))
    tokens.pass_starts.copy_(torch.cat([starts, total])[firsts])
