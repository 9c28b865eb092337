"""Runs both sides of a stage on one step, and counts their launches."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.compiler import CompiledKernel

from portable_nsa.bench.workloads import Workload

from .. import cards, emulator
from . import peers
from .step import Step

CARD = cards.CARDS["gfx950"]
STAGES = ("score", "attend")
_AROUND_SCORES = ("_quantise", "_topk")  # aiter's call takes quantised queries, and ends with the scores


class Side(NamedTuple):
    launches: list[emulator.Counts]
    result: Any

    @property
    def cycles(self) -> float:
        return sum(launch.cycles for launch in self.launches)

    @property
    def bytes(self) -> float:
        return sum(launch.bytes for launch in self.launches)

    @property
    def occupancy(self) -> float:
        """That of the longest launch."""
        return max(self.launches, key=lambda launch: launch.cycles).occupancy

    def instructions(self, unit: str) -> float:
        return sum(launch.instructions[unit] for launch in self.launches)


class Comparison:
    """`sample` is the workgroups to run of each launch. Without it all run, and the results are whole."""

    def __init__(self, workload: Workload, sample: int | None) -> None:
        with cards.pretend(CARD, emulator.launch):
            self.step = step = Step(workload)
        config, self._sample = workload.config, sample
        self.q, self.picks = step.queries(config.heads, config.latent_dim + config.rope_dim), step.picks()
        self.index_q = step.queries(config.index_heads, config.index_dim)
        self.weights = step.queries(config.index_heads, 1)[..., 0].float()

    def ours(self, stage: str) -> Side:
        attn, plan, cache = self.step.attn, self.step.plan, self.step.cache
        if stage == "score":
            return self._counted(lambda: attn.select(plan, cache, self.index_q, self.weights))
        return self._counted(lambda: attn.attend(plan, cache, self.q, self.picks))

    def theirs(self, stage: str) -> Side:
        """Call it under `peers.imported`. Of an autotuner's candidates, the one with the fewest cycles stands."""
        if stage == "score":
            return self._counted(lambda: peers.scores(CARD, self.step, self.index_q, self.weights))
        sides = []
        for attention in peers.attentions(CARD, self.step, self.q, self.picks):
            with contextlib.suppress(triton.OutOfResources):
                sides.append(self._counted(attention))
        return min((side for side in sides if side.launches), key=lambda side: side.cycles)

    def _counted(self, work: Callable[[], Any]) -> Side:
        launches = []

        def launch(kernel: CompiledKernel, grid: Sequence[int], arguments: Sequence[Any]) -> None:
            if kernel.name not in _AROUND_SCORES:
                launches.append(emulator.count(CARD, kernel, grid, arguments, self._sample))
            elif not self._sample:
                emulator.launch(kernel, grid, arguments)

        with cards.pretend(CARD, launch), _zeroed():
            return Side(launches, work())


@contextlib.contextmanager
def _zeroed() -> Iterator[None]:
    """Attention's first launch marks the tokens that it has served. Those outside a sample must read as unserved."""
    with mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros):
        yield
