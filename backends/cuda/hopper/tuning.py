"""Launch settings of the Hopper kernels, measured on an H100."""

from typing import NamedTuple


class Score(NamedTuple):
    stages: int
    read_once: bool
    from_registers: bool = False
    relu_max: bool = False


class Topk(NamedTuple):
    threads: int
    stages: int
    blocks: int  # for each multiprocessor
    shared_row: int = 16384  # the longest row that a cluster leaves to one block


class Narrow(NamedTuple):
    octets: int  # of heads, that a block takes
    teams: int
    stages: int
    blocks: int  # for each multiprocessor
    read_once: bool = False


OVERLAP = {"quantise": True, "score": True, "topk": True, "attend": True}
PREFETCH = False
TOPK_FEW_ROWS, TOPK_MANY_ROWS = Topk(512, 2, 1), Topk(256, 2, 2)
SCORE_BLOCKS = 0


def score(columns: int, read_once: bool) -> Score:
    """For a group whose tokens have this many index heads in all."""
    return Score(3, read_once)


def topk(rows: int, units: int) -> tuple[Topk, int]:
    """The settings, and the blocks that share a row."""
    if rows > units:
        return TOPK_MANY_ROWS, 1
    return TOPK_FEW_ROWS, _cluster(rows, units * 7 // 8, most=8)


def narrow(heads: int, fp8: bool, tokens: int | None, units: int) -> tuple[Narrow, int]:
    """The settings, and the blocks that share one token's picks."""
    octets = 1 if heads <= 8 else 2
    settings = Narrow(octets, 2, 4 if fp8 else 2, 2) if octets == 1 else Narrow(octets, 2, 4 if fp8 else 3, 1)
    if tokens is None:
        return settings, 1
    return settings, _cluster(tokens * -(-heads // (8 * octets)), settings.blocks * units, most=16)


def prefers_wide(heads: int, tokens: int | None, units: int) -> bool:
    """`tokens` is None where the choice may not depend on the batch."""
    return heads > 32 and (tokens is None or tokens * -(-heads // 16) > 3 * units // 2)


def _cluster(items: int, blocks: int, most: int) -> int:
    return min(most, 1 << max(0, (blocks // items).bit_length() - 1))
