"""Launch settings of the Hopper kernels, measured on an H100."""

from typing import NamedTuple


class Score(NamedTuple):
    blocks: int  # for each multiprocessor
    stages: int


class Topk(NamedTuple):
    threads: int
    loads: int  # of four scores, that a thread has in flight twice over
    shared_row: int = 16384  # the longest row that a cluster leaves to one block


class Narrow(NamedTuple):
    teams: int
    team_warps: int
    stages: int
    bulk: bool = True


OVERLAP = {"quantise": True, "score": True, "topk": True, "attend": True}
PREFETCH = True
TOPK_FEW_ROWS, TOPK_MANY_ROWS = Topk(1024, 4), Topk(512, 4)


def score(columns: int) -> Score:
    """For a group whose tokens have this many index heads in all."""
    return Score(4, 4) if columns <= 64 else Score(3, 5) if columns <= 128 else Score(2, 6)


def topk(rows: int, units: int) -> tuple[Topk, int]:
    """The settings, and the blocks that share a row."""
    if rows > units:
        return TOPK_MANY_ROWS, 1
    return TOPK_FEW_ROWS, _cluster(rows, units * 7 // 8, most=8)


def narrow(heads: int, fp8: bool) -> Narrow:
    if heads <= 8:
        return Narrow(4, 1, 2) if fp8 else Narrow(3, 1, 2)
    return Narrow(2, 2, 4 if fp8 else 3)


def narrow_cluster(units_of_work: int, units: int) -> int:
    """The blocks that share one token's picks. Two blocks fit on a multiprocessor."""
    return _cluster(units_of_work, 2 * units, most=16)


def prefers_wide(heads: int, tokens: int | None, units: int) -> bool:
    """`tokens` is None where the choice may not depend on the batch."""
    return heads > 32 and (tokens is None or tokens * -(-heads // 16) > 3 * units // 2)


def _cluster(items: int, blocks: int, most: int) -> int:
    return min(most, 1 << max(0, (blocks // items).bit_length() - 1))
