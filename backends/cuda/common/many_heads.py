"""Chooses among the variants of an architecture's kernels whose block takes up to 64 heads."""

import math
from typing import NamedTuple

from ....devices.target import Target
from ....tables.shape import Shape
from ..jit.program import Grid, Program, Source
from . import unions

_HEADS = _TILE = 64
_MOST_SPLITS, _SPLIT_WAVES = 8, 3  # past that many waves, the last one matters little
_START_TILES, _JOIN_TILES = 2.5, 2.0  # what a block's start and a cluster's joining cost, in tiles of picks


class ManyHeads(NamedTuple):
    """Those for 16-bit and fp8 rows, and those that list and widen rows. `common` is a cache's and plan's constants."""

    attend: Source
    attend_fp8: Source
    unite: Source
    widen: Source

    def kernel(
        self,
        arch: str,
        common: dict[str, int],
        heads: int = _HEADS,
        *,
        tokens: int = 1,
        clustered: bool = False,
        widened: bool = False,
    ) -> Program:
        rows = _rows(common, widened)
        source, queries = (self.attend_fp8, _fp8_queries(heads)) if rows["FP8"] else (self.attend, _HEADS)
        tasks = {"TOKENS": tokens, "QUERIES": queries, "HEAD_BLOCKS": _head_blocks(heads)}
        return source.variant(arch, CLUSTERED=clustered, **tasks, **rows)

    def sharing(self, arch: str, common: dict[str, int], tokens: int, widened: bool) -> list[Program]:
        """The kernels, if any, that first serve those groups of `tokens` neighbours whose picks overlap enough."""
        if tokens == 1:
            return []
        sizes = {"TOKENS": tokens, "SPAN": unions.SPAN, "MOST_ROWS": unions.MOST_ROWS}
        unite = self.unite.variant(arch, **sizes, **_rows(common, widened))
        return [unite, self.kernel(arch, common, tokens=tokens, widened=widened)]

    def grid(self, target: Target, common: dict[str, int], shape: Shape, picks: int, device: int | None) -> Grid:
        """That of one token, with the size of cluster that ends first."""
        clustered = self.kernel(target.arch, common, shape.heads, clustered=True)
        head_blocks = _head_blocks(shape.heads)
        tasks = shape.tokens * head_blocks

        def tiles_in_turn(size: int) -> float:
            at_once = target.units // size if size == 1 or device is None else clustered.clusters_at_once(device, size)
            own = -(-picks // (_TILE * size)) + _START_TILES + _JOIN_TILES * (size > 1)
            return -(-tasks // at_once) * own if at_once else math.inf

        size = min(range(1, _MOST_SPLITS + 1), key=tiles_in_turn) if tasks < _SPLIT_WAVES * target.units else 1
        return Grid(clustered if size > 1 else self.kernel(target.arch, common, shape.heads), head_blocks * size, size)


def _head_blocks(heads: int) -> int:
    return -(-heads // _HEADS)


def _fp8_queries(heads: int) -> int:
    """On fp8 rows the heads are an MMA's columns, so a block can take fewer than 64, in steps of 16."""
    return -(-heads // (16 * _head_blocks(heads))) * 16


def _rows(common: dict[str, int], widened: bool) -> dict[str, int]:
    return common | {"WIDENED": widened} | ({"FP8": False, "RAW": False} if widened else {})
