"""A plan's limits, and how its scoring is shared out within them."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from ..config import Config

SCORE_TILE = 128  # keys in one unit of scoring work
SCORE_RUN, LONG_ROW = 16, 32768  # beside longer rows, a provider may keep the maximum of each run of scores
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
        cls,
        config: Config,
        capacity: int,
        max_requests: int,
        max_tokens: int,
        workspace_bytes: int,
        invariant: bool,
        uniform: bool,
    ) -> "Schedule":
        """The schedule for these limits. `scratch` is at least one row of whole tiles."""
        requests = max(1, min(max_requests, max_tokens))
        row_tiles = tiles_in_row(capacity)
        room = workspace_bytes // (4 * SCORE_TILE)
        # One group size for every batch is one order of summation.
        wanted = MAX_GROUP // 2 if invariant else -(-max_tokens // requests)
        heads = 1 << (config.index_heads - 1).bit_length()
        group = max(1, min(wanted, MAX_GROUP, MAX_GROUP_HEADS // heads, room // (2 * row_tiles)))
        if uniform and not invariant and group < wanted <= min(2 * group, MAX_GROUP):
            group = -(-wanted // 2)  # two even groups, since a part of a group takes as long as a whole one
        most_tiles = _most_groups(max_requests, max_tokens, group) * row_tiles
        if most_tiles * group <= room:
            return cls(group, most_tiles + 1, 1, most_tiles * group * SCORE_TILE)
        if room < 2 * row_tiles:
            return cls(1, 0, max(1, max_tokens), row_tiles * SCORE_TILE)
        if capacity > LONG_ROW:
            room = max(room * SCORE_RUN // (SCORE_RUN + 1), 2 * row_tiles * group)  # the rest is for maxima
        pass_tiles = room // group - row_tiles + 1
        return cls(group, pass_tiles, most_tiles // pass_tiles + 1, (pass_tiles - 1 + row_tiles) * group * SCORE_TILE)


class PlanLimits(NamedTuple):
    """What a plan fixes."""

    max_requests: int
    max_tokens: int
    page_size: int  # the table's: the cache's, or 1
    capacity: int  # positions that one request can hold
    table_dtype: torch.dtype
    trees: bool
    uniform: bool  # whether it was made for a decode or verify batch, with room for just that many tokens a request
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
class ScoreSchedule:
    """One step's groups, tiles and passes: int32 device arrays, most with an entry for each token."""

    group_sizes: Tensor  # for the first token of a group with work, the group's tokens; otherwise 0
    tile_starts: Tensor  # the first tile of its group; never decreases, and is the step's total past the last request
    tile_stops: Tensor  # the tile after its group's last
    score_offsets: Tensor  # where its scores start in its pass's scratch, in units of SCORE_TILE
    pass_tokens: Tensor  # [passes + 1]: each pass's first token, or NO_TOKEN
    pass_starts: Tensor  # [passes + 1]: each pass's first tile, or the step's total
