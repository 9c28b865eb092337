"""Launch settings of the Hopper kernels, measured on an H100."""

from typing import NamedTuple


class Score(NamedTuple):
    stages: int
    read_once: bool  # whether no other group needs a group's keys


class Topk(NamedTuple):
    threads: int
    stages: int
    blocks: int  # for each multiprocessor
    shared_row: int = 40960  # the longest row that a cluster leaves to one block


class FewHeads(NamedTuple):
    octets: int  # of heads, that a block takes
    teams: int
    stages: int
    blocks: int  # for each multiprocessor


MAX_CLUSTER = 16
TOPK_FEW_ROWS, TOPK_MANY_ROWS = Topk(512, 2, 1), Topk(256, 2, 2)


def score(read_once: bool) -> Score:
    return Score(3, read_once)


def topk(rows: int, units: int) -> tuple[Topk, int]:
    """The settings, and the most blocks that may share a row."""
    if rows > units:
        return TOPK_MANY_ROWS, 1
    return TOPK_FEW_ROWS, min(8, units // rows)


def few_heads(heads: int, fp8: bool, tokens: int | None, units: int) -> tuple[FewHeads, int]:
    """The settings, and the most blocks that may share a token's picks."""
    one_wave = tokens is not None and tokens <= units
    if heads > 8:
        settings = FewHeads(2, 3, 3, 1) if fp8 else FewHeads(2, 2 if one_wave else 3, 2, 1)
    elif one_wave:
        settings = FewHeads(1, 4 if fp8 else 3, 2, 1)
    else:  # two blocks hide each other's start and end; deep rings help only a prefill, whose rows are in L2
        prefill = tokens is None or tokens > 8 * units
        settings = FewHeads(1, 2, 4 if fp8 and prefill else 2, 2)
    clusters = units if tokens is None else tokens * -(-heads // (8 * settings.octets))
    return settings, min(MAX_CLUSTER, units // clusters)


def prefers_many_heads(heads: int, tokens: int | None, units: int) -> bool:
    """`tokens` is None where the choice may not depend on the batch."""
    return heads > 32 and (tokens is None or tokens * -(-heads // 16) > 3 * units // 2)
