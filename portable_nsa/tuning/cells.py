"""Cuts a model's calls into cells: ranges of shapes, each measured on one workload that lies inside it."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..bench.workloads import PAGE_SIZE, K, Workload
from ..config import Config
from ..contract.formats import Layout
from ..devices.target import Target
from ..ops import OPERATIONS
from ..tables import shape
from ..tables.shape import Shape

POOL_PAGES = 1 << 15  # 2M slots, whose keys alone fill the largest last-level cache
BATCH_FACTS = ("tokens", "drafts", "positions")
_DRAFTS, _PREFILL, _CONTEXT = 4, 4096, 32 * K


class Cell(NamedTuple):
    shape: Shape  # the workload's
    ranges: dict[str, list[int | None]]  # of its BATCH_FACTS
    workload: Workload

    @property
    def family(self) -> Shape:
        """The cells of a family differ only in their batch."""
        return self.shape._replace(tokens=0, drafts=0, positions=0)

    @property
    def when(self) -> dict[str, Any]:
        return {fact: value for fact, value in self.family._asdict().items() if value} | self.ranges

    def miniature(self) -> Workload:
        """A workload that compiles the same kernels, and needs little memory or time."""
        whole = self.workload
        new = min(whole.new, max(512, 64 * K // whole.config.heads))
        context = min(whole.contexts[0], _least_pages(whole.config, new) * PAGE_SIZE)
        return dataclasses.replace(
            whole, contexts=(context,) * len(whole.contexts), new=new, capacity=whole.contexts[0]
        )


def cells(
    target: Target, configs: Iterable[Config], latent_formats: Sequence[str], index_formats: Sequence[str]
) -> list[Cell]:
    """Models that share a family share its cells."""
    found: dict[Shape, Cell] = {}
    for config in configs:
        own = itertools.chain(
            *(_score(target, config, index_format) for index_format in index_formats),
            _topk(target, config),
            *(_attend(target, config, latent_format) for latent_format in latent_formats),
        )
        found |= {cell.shape: cell for cell in own}
    return sorted(found.values(), key=lambda cell: (OPERATIONS.index(cell.shape.operation), cell.shape))


def _score(target: Target, config: Config, index_format: str) -> Iterator[Cell]:
    """A request's tokens size the matrix product, in powers of two."""
    config, layout = dataclasses.replace(config, heads=1), _layout(target, None, index_format)
    family = shape.scoring(config, layout, torch.bfloat16)
    for drafts, span in _axis({1: 1, 2: 2, 4: 4, 8: 15}, _PREFILL):
        sizes = _axis({}, 1) if drafts == _PREFILL else _axis({1: 64 * K, 4: 256 * K, 16: 1024 * K}, 64)
        for requests, positions in sizes:
            workload = _workload(config, requests, drafts, _CONTEXT)
            facts = family._replace(drafts=drafts, positions=sum(workload.contexts))
            yield Cell(facts, {"drafts": span, "positions": positions}, workload)


def _topk(target: Target, config: Config) -> Iterator[Cell]:
    config = dataclasses.replace(config, heads=1, index_heads=1)
    for packed, (tokens, span) in itertools.product((True, False), _batches(target)):
        lengths = _axis({}, _CONTEXT) if tokens == _PREFILL else _axis({8 * K: 16 * K, 32 * K: 64 * K}, 128 * K)
        for context, positions in lengths:
            workload = _workload(config, 1, tokens, context)
            facts = shape.of_topk(config.topk, packed, tokens, workload.contexts[0])
            yield Cell(facts, {"tokens": span, "positions": positions}, workload)


def _attend(target: Target, config: Config, latent_format: str) -> Iterator[Cell]:
    for tokens, span in _batches(target):
        new = tokens if tokens == _PREFILL else _DRAFTS
        facts = shape.of_attend(config, _layout(target, latent_format, None), torch.bfloat16, tokens)
        yield Cell(facts, {"tokens": span}, _workload(config, tokens // new, new, _CONTEXT, latent_format))


def _batches(target: Target) -> Iterator[tuple[int, list[int | None]]]:
    """Kernels change their ways where a batch fills the card's units, so the cells follow those."""
    units = max(target.units, 48)
    wave = units // _DRAFTS * _DRAFTS
    quarter = units // (4 * _DRAFTS) * _DRAFTS
    return _axis({_DRAFTS: max(_DRAFTS, units // 12), quarter: units // 2, wave: units, 2 * wave: 8 * units}, _PREFILL)


def _axis(bounded: dict[int, int], last: int) -> Iterator[tuple[int, list[int | None]]]:
    """From points and the most that each stands for: each point and its range. Together they cover everything."""
    least = 1
    for point, most in bounded.items():
        yield point, [least, most]
        least = most + 1
    yield last, [least, None]


def _workload(config: Config, requests: int, new: int, context: int, latent_format: str = "fp8_raw") -> Workload:
    """Raw rows are the smallest, and suit any model."""
    pages = max(min(context // PAGE_SIZE, POOL_PAGES // requests), _least_pages(config, new))
    return Workload("", "", config, (pages * PAGE_SIZE,) * requests, new, latent_format)


def _least_pages(config: Config, new: int) -> int:
    """Every token sees more than top-k positions."""
    return (config.topk + new) // PAGE_SIZE + 2


def _layout(target: Target, latent_format: str | None, index_format: str | None) -> Layout:
    return Layout(PAGE_SIZE, latent_format, index_format, torch.bfloat16, target.fp8, hadamard=True)
