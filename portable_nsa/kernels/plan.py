"""Plans a batch in one program: it sums the requests' lengths, walks the tokens in blocks, then finds the passes."""

import collections

import triton
import triton.language as tl
from torch import Tensor

from ..cache import MAX_SLOTS
from ..contract.derived import Keys
from ..contract.faults import Fault
from ..contract.schedule import NO_TOKEN, SCORE_TILE
from ..contract.tokens import ARRAYS
from ..ops import PlanCall
from .launch import launchable
from .settings import Settings
from .visibility import SLOT_FAULT, locate_in, raise_fault

_MAX_SLOTS = tl.constexpr(MAX_SLOTS)
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_TILE = tl.constexpr(SCORE_TILE)
_CAPACITY_FAULT = tl.constexpr(Fault.CAPACITY.value)
_ROW_FAULT = tl.constexpr(Fault.ROW.value)
_NEW_LENS_FAULT = tl.constexpr(Fault.NEW_LENS.value)
_PARENTS_FAULT = tl.constexpr(Fault.PARENTS.value)
_Arrays = collections.namedtuple("_Arrays", [*ARRAYS, "faults"])  # type: ignore[misc]
_Counting = collections.namedtuple("_Counting", "stored_slots block_positions block_visible RATIO LAG BLOCK_SIZE")


def plan(settings: Settings, call: PlanCall, keys: Keys | None = None) -> None:
    """With `keys`, it writes those in place of the call's tokens."""
    tokens, shape = call.tokens if keys is None else keys.scored, call.tokens.limits
    schedule, counting = tokens.limits.schedule, None
    if keys is not None:
        rules = map(tl.constexpr, (keys.ratio, keys.lag, keys.block_size))
        counting = _Counting(keys.stored.slots, keys.blocks.positions, keys.blocks.visible, *rules)
    _plan[(1,)](
        call.prefix_lens,
        call.prefix_lens.stride(0),
        *_array_or_value(call.new_lens),
        *_array_or_value(call.rows),
        call.parents,
        *((0, 0) if call.parents is None else call.parents.stride()),
        call.prefix_lens.shape[0],
        call.skipped,
        call.num_tokens,
        int(call.ends_early),
        tokens.table,
        tokens.table.stride(0),
        tokens.table.shape[0],
        shape.page_size,
        shape.capacity,
        shape.max_tokens,
        tokens.limits.topk,
        schedule.group,
        schedule.pass_tiles,
        schedule.passes,
        _Arrays._make(getattr(tokens, name) for name in (*ARRAYS, "faults")),
        counting,
        BLOCK=settings.plan_tokens,
        num_warps=settings.plan_warps,
    )


def _array_or_value(value: Tensor | int) -> tuple[Tensor | None, int]:
    """An array and its stride, or None and the value."""
    return (value, value.stride(0)) if isinstance(value, Tensor) else (None, value)


@launchable()
def _plan(
    prefix_lens: tl.tensor,
    prefix_stride: tl.int64,
    new_lens: tl.tensor,
    new_stride_or_len: tl.int64,
    request_rows: tl.tensor,
    row_stride_or_first: tl.int64,
    trees: tl.tensor,
    tree_stride: tl.int64,
    node_stride: tl.int64,
    requests: tl.int32,
    skipped: tl.int64,
    num_tokens: tl.int32,
    ends_early: tl.int32,
    table: tl.tensor,
    table_stride: tl.int64,
    table_rows: tl.int64,
    page_size: tl.int32,
    capacity: tl.int32,
    max_tokens: tl.int32,
    topk: tl.int64,
    group: tl.int32,
    pass_tiles: tl.int32,
    passes: tl.int32,
    out: tl.tuple,
    counting: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    if new_lens is None:
        each = tl.minimum(new_stride_or_len, _NO_TOKEN).to(tl.int64)
        total = each * requests
    else:
        total = _sum_lengths(new_lens, new_stride_or_len, requests, out.request_stops, out.faults, BLOCK)
    tl.store(out.faults + _NEW_LENS_FAULT, 1, (ends_early == 0) & (total > skipped + num_tokens))

    tiles_before, stray, too_long = 0, tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    for first in range(0, max_tokens, BLOCK):
        token = first + tl.arange(0, BLOCK)
        index = token.to(tl.int64) + skipped
        owned = (token < num_tokens) & (index < total)
        if new_lens is None:
            request = index // tl.maximum(each, 1)
            start, stop = request * each, (request + 1) * each
        else:
            request = _count_below(out.request_stops, requests, index + 1).to(tl.int64)
            start = tl.load(out.request_stops + request - 1, owned & (request > 0), 0)
            stop = tl.load(out.request_stops + request, owned, 0)
        prefix = tl.load(prefix_lens + request * prefix_stride, owned, -1)
        prefix = tl.minimum(tl.maximum(prefix, -1), _NO_TOKEN).to(tl.int32)
        if request_rows is None:
            row = request + row_stride_or_first
        else:
            row = tl.load(request_rows + request * row_stride_or_first, owned, 0).to(tl.int64)
        node = tl.where(owned, index - start, 0).to(tl.int32)
        place = prefix + node

        has_row = (prefix >= 0) & (row >= 0) & (row < table_rows)
        fits = has_row & (place < capacity)
        if tl.max(((prefix >= 0) & ~fits).to(tl.int32), 0) > 0:
            rows_needed = tl.minimum(tl.maximum(row, -1), _NO_TOKEN) + 1
            stray = _worst_fault(stray, (prefix >= 0) & ~has_row, request, rows_needed)
            too_long = _worst_fault(too_long, has_row & ~fits, row, tl.minimum(place, _NO_TOKEN) + 1)
        if trees is None:
            depth, parent, lineage = node, node - 1, tl.zeros_like(index)
        else:
            depth, parent, lineage, rooted = _climb(trees + request * tree_stride, node_stride, node, fits)
            raise_fault(out.faults, _PARENTS_FAULT, fits & ~rooted, row)
            fits &= rooted
        slot = locate_in(table + row * table_stride, place, fits, page_size, _MAX_SLOTS)
        raise_fault(out.faults, SLOT_FAULT, fits & (slot < 0), row)

        kept, exists = slot >= 0, token < max_tokens
        position, seen = tl.where(kept, prefix + depth, 0), tl.where(kept, place + 1, 0)
        if counting is not None:
            slot, position, seen = _count_keys(counting, token, exists, slot, seen)
        tl.store(out.slots + token, slot, exists)
        tl.store(out.positions + token, position, exists)
        tl.store(out.visible + token, seen, exists)
        tl.store(out.prefixes + token, _keys_in(tl.where(kept, prefix, 0), counting), exists)
        tl.store(out.parents + token, tl.where(kept, parent, -1), exists)
        tl.store(out.ancestors + token, tl.where(kept, lineage, 0), exists)
        tl.store(out.rows + token, tl.where(has_row, row, 0), exists)

        member = (token - tl.maximum(start - skipped, 0).to(tl.int32)) % group
        size = tl.minimum(tl.minimum(stop - skipped, num_tokens).to(tl.int32) - (token - member), group)
        keys = _keys_in(tl.minimum(place - member + size, capacity), counting)
        works = has_row & (place - member < capacity) & (keys > topk)
        leads = works & (member == 0)
        tiles = tl.where(works, (keys + _TILE - 1) // _TILE, 0)
        stops = tiles_before + tl.cumsum(tl.where(leads, tiles, 0), 0)
        tiles_before = tl.max(stops, 0)
        tl.store(out.group_sizes + token, tl.where(leads, size, 0), exists)
        tl.store(out.tile_starts + token, stops - tiles, exists)
        tl.store(out.tile_stops + token, stops, exists)
        offset = (stops - tiles) % tl.maximum(pass_tiles, 1) * group + member * tiles
        tl.store(out.score_offsets + token, tl.where(works, offset, 0), exists)

    tl.store(out.faults + _ROW_FAULT, stray, stray > 0)
    tl.store(out.faults + _CAPACITY_FAULT, too_long, too_long > 0)
    tl.debug_barrier()
    _find_passes(out.tile_starts, max_tokens, tiles_before, pass_tiles, passes, out.pass_tokens, out.pass_starts, BLOCK)


@triton.jit
def _keys_in(tokens: tl.tensor, counting: tl.tuple) -> tl.tensor:
    if counting is not None:
        tokens = tl.maximum(tokens - counting.LAG, 0) // counting.RATIO
    return tokens


@triton.jit
def _count_keys(
    counting: tl.tuple, token: tl.tensor, exists: tl.tensor, slot: tl.tensor, seen: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A token's slot, position and visible, counted in keys. It writes what `Keys.stored` and `Keys.blocks` add."""
    keys, slot = _keys_in(seen, counting), slot // counting.RATIO
    blocks = tl.cdiv(keys, counting.BLOCK_SIZE)
    tl.store(counting.stored_slots + token, tl.where((seen > 0) & (seen % counting.RATIO == 0), slot, -1), exists)
    tl.store(counting.block_positions + token, tl.maximum(blocks - 1, 0), exists)
    tl.store(counting.block_visible + token, blocks, exists)
    return tl.where(keys > 0, slot, -1), tl.maximum(keys - 1, 0), keys


@triton.jit
def _worst_fault(worst: tl.tensor, where: tl.tensor, who: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The largest `faults.word(who, size)` so far, which names the size that would do for all."""
    return tl.maximum(worst, tl.max(tl.where(where, (size.to(tl.int64) << 32) + who + 2, 0), 0))


@triton.jit
def _sum_lengths(
    lengths: tl.tensor, stride: tl.tensor, count: tl.tensor, stops: tl.tensor, faults: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Writes the running sum of the lengths to `stops`, and returns their total."""
    total = tl.zeros((), tl.int64)
    for first in range(0, count, BLOCK):
        request = first + tl.arange(0, BLOCK)
        length = tl.load(lengths + request.to(tl.int64) * stride, request < count, 0).to(tl.int64)
        raise_fault(faults, _NEW_LENS_FAULT, length < 0, request)
        sums = total + tl.cumsum(tl.minimum(tl.maximum(length, 0), _NO_TOKEN), 0)
        tl.store(stops + request, sums, request < count)
        total = tl.max(sums, 0)
    tl.debug_barrier()
    return total


@triton.jit
def _count_below(ascending: tl.tensor, count: tl.tensor, bounds: tl.tensor) -> tl.tensor:
    """How many of the first `count` entries are below each bound, by binary search."""
    found = tl.zeros(bounds.shape, tl.int32)
    span = count
    while span > 0:
        step = (span + 1) // 2
        inside = found + step <= count
        found += tl.where(inside & (tl.load(ascending + found + step - 1, inside, 0) < bounds), step, 0)
        span //= 2
    return found


@triton.jit
def _climb(
    tree: tl.tensor, stride: tl.tensor, node: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each token's depth, parent and ancestor bits, and whether its way to the root is well formed."""
    rooted = tl.load(tree, wanted, 0) == -1
    at = tl.where(rooted, node, 0)
    one = tl.full(node.shape, 1, tl.int64)
    depth, lineage = tl.zeros_like(node), one << at.to(tl.int64)
    parent = tl.load(tree + at.to(tl.int64) * stride, rooted, -1).to(tl.int32)
    while tl.max(at, 0) > 0:
        above = tl.load(tree + at.to(tl.int64) * stride, at > 0, 0)
        rooted &= (at == 0) | ((above >= 0) & (above < at))
        depth += (at > 0).to(tl.int32)
        at = tl.where(rooted, above, 0).to(tl.int32)
        lineage |= one << at.to(tl.int64)
    return depth, parent, lineage, rooted


@triton.jit
def _find_passes(
    tile_starts: tl.tensor,
    tokens: tl.tensor,
    tiles: tl.tensor,
    pass_tiles: tl.tensor,
    passes: tl.tensor,
    pass_tokens: tl.tensor,
    pass_starts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    searched = tl.where(tiles < pass_tiles, 0, tokens)  # most steps have one pass, and need no search
    for first in range(0, passes + 1, BLOCK):
        index = first + tl.arange(0, BLOCK)
        bound = index.to(tl.int64) * pass_tiles
        token = tl.where(bound > tiles, tokens, _count_below(tile_starts, searched, bound))
        token = tl.where(pass_tiles == 0, index, token)
        start = tl.load(tile_starts + token, token < tokens, 0)
        tl.store(pass_tokens + index, tl.where(token < tokens, token, _NO_TOKEN), index <= passes)
        tl.store(pass_starts + index, tl.where(token < tokens, start, tiles), index <= passes)
