"""Compiles every candidate in parallel, times them one at a time, and turns the times into rules."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..devices.target import Target
from ..runtime import dispatch, providers
from ..tables.shape import Shape
from ..tables.table import Launch, Rule
from . import trials
from .cells import Cell
from .trials import Candidate
from .workers import Failure, Workers

# The untuned choice stays unless another is this much faster. It is the better tested, and timings are noisy.
_MARGIN = 1.025


class Outcome(NamedTuple):
    cell: Cell
    times: dict[Candidate, float]  # microseconds of those that were right, in the untuned order
    failed: list[str]  # providers of which a candidate failed

    @property
    def untuned(self) -> Candidate | None:
        """What serves without a table."""
        return next((candidate for candidate in self.times if not candidate.launch), None)

    @property
    def ranking(self) -> list[Candidate]:
        """Each provider's best candidate, the fastest first."""
        bests: dict[str, Candidate] = {}
        for candidate in sorted(self.times, key=lambda each: self.times[each] * (_MARGIN if each.launch else 1)):
            bests.setdefault(candidate.provider.name, candidate)
        ranking = sorted(bests.values(), key=self.times.__getitem__)
        if (usual := self.untuned) in ranking and self.times[usual] <= _MARGIN * min(self.times.values()):
            ranking.sort(key=lambda candidate: candidate != usual)
        return ranking

    def rule(self, target: Target) -> Rule:
        ranked: dict[str, Launch | None] = {each.provider.name: dict(each.launch) or None for each in self.ranking}
        last = dict.fromkeys(name for name in self.failed if name not in ranked)
        return Rule(self.cell.when, ranked | last, target.units, "")


class Search:
    def __init__(self, target: Target, cells: Sequence[Cell], workers: Workers) -> None:
        self._target, self._cells, self._workers = target, cells, workers
        self._candidates = [list(_candidates(target, cell.shape)) for cell in cells]
        self._declined: set[tuple[Shape, Candidate]] = set()
        self.failures: dict[tuple[Shape, Candidate], str] = {}  # by family: one failure drops it from all of that

    def compile(self, jobs: int, progress: Callable[[int, int], None]) -> None:
        work: dict[tuple[Shape, Candidate], list[Cell]] = {}
        for cell, candidates in zip(self._cells, self._candidates, strict=True):
            for candidate in candidates:
                work.setdefault((cell.family, candidate), []).append(cell)
        keys = sorted(work, key=lambda key: key[1].provider.native)  # the libraries take the longest
        tasks = ((trials.rehearse, (candidate, work[family, candidate])) for family, candidate in keys)
        for done, (number, result) in enumerate(self._workers.run(tasks, jobs), 1):
            if isinstance(result, Failure):
                self.failures[keys[number]] = result.reason
            elif not result:
                self._declined.add(keys[number])
            progress(done, len(keys))

    def measure(self) -> Iterator[Outcome]:
        """A family's outcomes come together, once it is known which of its candidates never failed."""
        for family in dict.fromkeys(cell.family for cell in self._cells):
            own = [pair for pair in zip(self._cells, self._candidates, strict=True) if pair[0].family == family]
            timed = [(cell, self._times(cell, candidates)) for cell, candidates in own]
            failed = [candidate for where, candidate in self.failures if where == family]
            for cell, times in timed:
                right = {candidate: us for candidate, us in times.items() if candidate not in failed}
                yield Outcome(cell, right, [candidate.provider.name for candidate in failed])

    def _times(self, cell: Cell, candidates: list[Candidate]) -> dict[Candidate, float]:
        times: dict[Candidate, float] = {}
        for candidate in candidates:
            if (key := (cell.family, candidate)) in self.failures or key in self._declined:
                continue
            task = trials.measure, (candidate, cell, min(times.values(), default=math.inf))
            ((_, result),) = self._workers.run([task], jobs=1)
            if isinstance(result, Failure):
                self.failures[key] = result.reason
            elif result is not None:
                times[candidate] = result
        return times


def _candidates(target: Target, shape: Shape) -> Iterator[Candidate]:
    for provider in providers.ranked(target):
        if dispatch.exclusion(provider, "auto", target):
            continue
        if not isinstance(kernels := providers.load(provider, target), str) and shape.operation in kernels:
            yield Candidate(provider)
            for launch in providers.resolve(provider.tunable).candidates(target, shape) if provider.tunable else ():
                yield Candidate(provider, tuple(launch.items()))
