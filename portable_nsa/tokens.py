"""The per-token facts that the planner writes and every kernel reads."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from .config import Config
from .faults import FaultRecord

SCORE_TILE = 128  # keys in one unit of scoring work
MAX_GROUP = 8
MAX_GROUP_HEADS = 256  # a group's index heads are one side of one matrix product
NO_TOKEN = 1 << 30


class Schedule(NamedTuple):
    """How scoring is cut up, fixed for a plan's life so that a captured graph serves any batch.

    A *group* is up to `group` consecutive tokens of one request, scored in one read of its keys. Its work is one *tile*
    per SCORE_TILE keys up to its last token's position, or none if that position is below topk. Tiles are numbered
    through the step, so kernels share them out evenly whatever the lengths. Scores are packed by those live lengths: a
    *pass* takes the groups whose first tile is in `[pass * pass_tiles, (pass + 1) * pass_tiles)`. A call launches
    enough passes for its rows at the longest contexts that the table allows, and those without work return at once.
    With room for less than two rows of scores, `pass_tiles` is 0, and pass `t` takes token `t` alone.
    """

    group: int
    pass_tiles: int
    passes: int  # for all of the plan's tokens
    scratch: int  # fp32 values that one pass may write

    @classmethod
    def fit(
        cls, config: Config, capacity: int, max_requests: int, max_tokens: int, workspace_bytes: int, invariant: bool
    ) -> "Schedule":
        """The schedule for these limits. `scratch` is at least one row of whole tiles."""
        requests = max(1, min(max_requests, max_tokens))
        row_tiles = tiles_in_row(capacity)
        room = workspace_bytes // (4 * SCORE_TILE)
        # One group size for every batch is one order of summation.
        wanted = MAX_GROUP // 2 if invariant else -(-max_tokens // requests)
        heads = 1 << (config.index_heads - 1).bit_length()
        group = max(1, min(wanted, MAX_GROUP, MAX_GROUP_HEADS // heads, room // (2 * row_tiles)))
        most_tiles = _most_groups(max_requests, max_tokens, group) * row_tiles
        if most_tiles * group <= room:
            return cls(group, most_tiles + 1, 1, most_tiles * group * SCORE_TILE)
        if room < 2 * row_tiles:
            return cls(1, 0, max(1, max_tokens), row_tiles * SCORE_TILE)
        pass_tiles = room // group - row_tiles + 1
        return cls(group, pass_tiles, most_tiles // pass_tiles + 1, (pass_tiles - 1 + row_tiles) * group * SCORE_TILE)


class Shape(NamedTuple):
    """What a plan fixes."""

    max_requests: int
    max_tokens: int
    page_size: int  # the table's: the cache's, or 1
    capacity: int  # positions that one request can hold
    table_dtype: torch.dtype
    trees: bool
    topk: int
    workspace_bytes: int
    schedule: Schedule

    def passes(self, tokens: int) -> int:
        """The passes that cover the first `tokens` of any batch."""
        group, pass_tiles, passes, _ = self.schedule
        if tokens >= self.max_tokens:
            return passes
        if not pass_tiles:
            return max(1, tokens)
        return _most_groups(self.max_requests, tokens, group) * tiles_in_row(self.capacity) // pass_tiles + 1


def tiles_in_row(capacity: int) -> int:
    return max(1, -(-capacity // SCORE_TILE))


def _most_groups(max_requests: int, tokens: int, group: int) -> int:
    requests = max(1, min(max_requests, tokens))
    return max(1, requests + (tokens - requests) // group)


@dataclasses.dataclass(frozen=True, eq=False)
class Tokens:
    """Device arrays with one int32 entry per token up to `max_tokens`, rewritten in place by each update.

    Kernels follow these rules:
    - A token is *live* if `0 <= slots[t] < cache.num_slots`. Any other is padding, as is any row past `max_tokens`.
    - It sees the positions below `visible[t]`; in a tree, of those from `prefixes[t]` on, only the ones whose bit
      `position - prefixes[t]` is set in `ancestors[t]`. That makes `positions[t] + 1` in all.
    - The table is read live. An entry outside the cache hides its positions and raises `Fault.SLOT`.
    """

    shape: Shape
    table: Tensor
    rows: Tensor  # its request's row of the table, always in range; 0 for a padding request
    positions: Tensor  # its RoPE position; 0 for padding
    slots: Tensor  # -1 for padding
    visible: Tensor  # 0 for padding
    prefixes: Tensor  # its request's prefix; 0 for padding
    parents: Tensor  # its parent node, in a chain the one before; -1 for a root and for padding
    ancestors: Tensor  # int64; in a tree, a bit for each ancestor and for the node itself; otherwise 0
    group_sizes: Tensor  # for the first token of a group with work, the group's tokens; otherwise 0
    tile_starts: Tensor  # the first tile of its group; never decreases, and is the step's total past the last request
    tile_stops: Tensor  # the tile after its group's last
    score_offsets: Tensor  # where its scores start in its pass's scratch, in units of SCORE_TILE
    pass_tokens: Tensor  # [passes + 1]: each pass's first token, or NO_TOKEN
    pass_starts: Tensor  # [passes + 1]: each pass's first tile, or the step's total
    request_stops: Tensor  # int64 [max_requests], the planner's own: the running sum of new_lens
    record: FaultRecord

    @property
    def faults(self) -> Tensor:
        """int64 [len(Fault)], in host memory that the device can write. It takes plain stores, and no atomics."""
        return self.record.words

    @classmethod
    def allocate(cls, shape: Shape, table: Tensor, record: FaultRecord) -> "Tokens":
        tokens, bounds = shape.max_tokens, shape.schedule.passes + 1
        sizes = {field.name: tokens for field in dataclasses.fields(cls) if field.type is Tensor}
        sizes.update(pass_tokens=bounds, pass_starts=bounds)
        sizes.update(ancestors=2 * tokens, request_stops=2 * shape.max_requests)
        del sizes["table"]
        # One allocation, with every array on a 16-byte boundary and never at a null address.
        spans = [size // 4 * 4 + 4 for size in sizes.values()]
        with torch.inference_mode(False):  # a plan made in inference mode can still be updated outside it
            parts = torch.zeros(sum(spans), dtype=torch.int32, device=table.device).split(spans)
            arrays = {name: part[:size] for (name, size), part in zip(sizes.items(), parts, strict=True)}
            for name in ("ancestors", "request_stops"):
                arrays[name] = arrays[name].view(torch.int64)
        return cls(shape, table, **arrays, record=record)
