"""Launch settings of the Hopper kernels, measured on an H100."""

from typing import NamedTuple


class Score(NamedTuple):
    stages: int
    read_once: bool


class Topk(NamedTuple):
    threads: int
    stages: int
    blocks: int  # for each multiprocessor
    read_once: bool = False
    shared_row: int = 32768  # the longest row that a cluster leaves to one block


class Narrow(NamedTuple):
    octets: int  # of heads, that a block takes
    teams: int
    stages: int
    blocks: int  # for each multiprocessor
    read_once: bool = False
    hint: bool = False
    sort: bool = True
    pad: int = 16


MAX_CLUSTER = 16
TOPK_FEW_ROWS, TOPK_MANY_ROWS = Topk(512, 2, 1), Topk(256, 2, 2)


def score(read_once: bool) -> Score:
    return Score(3, read_once)


def topk(rows: int, units: int) -> tuple[Topk, int]:
    """The settings, and the blocks that share a row."""
    if rows > units:
        return TOPK_MANY_ROWS, 1
    return TOPK_FEW_ROWS, min(8, units // rows)


def narrow(heads: int, fp8: bool, tokens: int | None, units: int) -> tuple[Narrow, int]:
    """The settings, and the blocks that share one token's picks."""
    octets = 1 if heads <= 8 else 2
    settings = Narrow(1, 2, 2, 2) if octets == 1 else Narrow(2, 2, 4 if fp8 else 2, 1)
    if octets == 1 and tokens and units // 2 < tokens <= units:
        settings = Narrow(1, 4, 2, 1)
    if tokens is None:
        return settings, 1
    return settings, min(MAX_CLUSTER, settings.blocks * units // (tokens * -(-heads // (8 * octets))))


def prefers_wide(heads: int, tokens: int | None, units: int) -> bool:
    """`tokens` is None where the choice may not depend on the batch."""
    return heads > 32 and (tokens is None or tokens * -(-heads // 16) > 3 * units // 2)
