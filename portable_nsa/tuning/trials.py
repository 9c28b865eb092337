"""Runs, checks and times one candidate on one cell. This is what a worker process does."""

import abc
import dataclasses
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..attention import SparseAttention
from ..bench.data import SharedCaches, WorkloadData
from ..bench.timing import Call, host_us, time_us
from ..bench.workloads import PAGE_SIZE, Workload
from ..cache import Cache
from ..config import Config
from ..contract.schedule import SCORE_TILE
from ..devices import target
from ..ops import AttendCall, Kernel, ScoreCall
from ..reference.compare import Mismatch
from ..runtime import dispatch, providers
from ..runtime.providers import Provider
from ..runtime.validation import Layer
from .cells import POOL_PAGES, Cell
from .workers import SetUpError

_HOPELESS, _LONG_US = 2.0, 2000.0  # a long call that takes this many times the best is timed only once
_CHECKED_ROWS = 16


class Candidate(NamedTuple):
    provider: Provider
    launch: tuple[tuple[str, int], ...] = ()  # none means the provider's own settings

    def __str__(self) -> str:
        return " ".join([self.provider.name, *(f"{name}={value}" for name, value in self.launch)])


def rehearse(device: torch.device, candidate: Candidate, cells: list[Cell]) -> bool:
    """Compiles the candidate's kernels into the disk caches, and runs them. False if it declines every cell."""
    ran = False
    for cell in cells:
        workload = cell.miniature()
        trial = _trial(cell, workload, _Caches(device, sum(workload.pages)), copies=1)
        if kernel := trial.offer(candidate):
            _wait(device, functools.partial(trial.run, kernel, 0))  # or a fault would surface in the next set-up
            ran = True
    return ran


def measure(device: torch.device, candidate: Candidate, cell: Cell, best_us: float) -> float | None:
    """Microseconds for a call, or None if the candidate declines the cell. Raises `Mismatch` for a wrong result."""
    trial = _Latest.trial(device, cell)
    if not (kernel := trial.offer(candidate)):
        return None
    calls = [functools.partial(trial.run, kernel, copy) for copy in range(trial.data.copies)]
    trial.check(kernel)
    if cell.workload.prefill and best_us < torch.inf:
        once = host_us(functools.partial(_wait, device, calls[0]), device, repeats=1)
        if once > max(_LONG_US, _HOPELESS * best_us):
            return once
    return time_us(calls, device, rest=False)


class _Caches(SharedCaches):
    index_format = "fp8"

    def cache(self, config: Config, latent_format: str) -> Cache:
        """Random keys are as good in one order of their bytes as in another."""
        usual = super().cache(config, latent_format)
        return Cache.wrap(
            *(config, usual.latent, usual.index),
            page_size=PAGE_SIZE,
            latent_format=latent_format,
            index_format=self.index_format,
            hadamard=True,
            power_of_two_scales=True,
        )


class _Trial(abc.ABC):
    def __init__(self, cell: Cell, data: WorkloadData) -> None:
        self.cell, self.data, self.target = cell, data, target.of(data.device)
        self.choice = "reference" if self.target.vendor == "cpu" else "native"
        self.attn = SparseAttention(data.config, device=data.device, kernels=self.choice)
        self.plans = [self.attn.plan(batch) for batch in data.batches]
        self.layers = [Layer(self.attn._setting, plan, data.cache) for plan in self.plans]
        self.picks = [data.visible.new_empty(data.workload.tokens, data.config.topk) for _ in self.plans]
        self.problem = self.layers[0].problem(torch.bfloat16, width=data.config.topk)

    def offer(self, candidate: Candidate) -> Kernel | None:
        """The candidate's kernel, if "auto" may take it for this call."""
        operation = self.cell.shape.operation
        kernel = _kernel(candidate, operation, self.target)
        declines = kernel.rounds_queries or kernel.refusals(operation, self.problem)
        return None if declines or not kernel.preferred(self.problem) else kernel

    def scoring(self, copy: int) -> ScoreCall:
        return self.layers[copy].score(self.data.index_q, self.data.weights, self.picks[copy])

    @abc.abstractmethod
    def run(self, kernel: Kernel, copy: int) -> None: ...

    @abc.abstractmethod
    def check(self, kernel: Kernel) -> None: ...


class _Score(_Trial):
    def __init__(self, cell: Cell, data: WorkloadData) -> None:
        super().__init__(cell, data)
        self._calls = [self.scoring(copy) for copy in range(data.copies)]

    def run(self, kernel: Kernel, copy: int) -> None:
        for _ in kernel.run(self._calls[copy]):
            pass

    def check(self, kernel: Kernel) -> None:
        topk = dispatch.choose("topk", dispatch.normalise(self.choice), self.problem._replace(packed=kernel.packs))[1]
        for call in self._calls:
            call.out.fill_(-2)
            for scores in kernel.run(call):
                topk.run(scores)
        self.data.check_picks(self.picks)


class _Topk(_Trial):
    """Every pass reads the same Gaussian scores."""

    def __init__(self, cell: Cell, data: WorkloadData) -> None:
        super().__init__(cell, data)
        call, packed, rows = self.scoring(0), cell.shape.format == "packed", data.workload.tokens
        limits, self.problem = call.tokens.limits, self.problem._replace(packed=packed)
        if packed:
            self._scores = data.pool.randn(limits.schedule.scratch, dtype=torch.float32)
            self._calls = [call.packed(self._scores, index) for index in range(call.passes)]
            self._starts = call.tokens.score_offsets.long() * SCORE_TILE
        else:
            step = min(rows, limits.workspace_bytes // (4 * limits.capacity))
            scores = data.pool.randn(step, limits.capacity, dtype=torch.float32)
            self._calls = [call.dense(scores[: rows - first], first) for first in range(0, rows, step)]
            self._scores, self._starts = scores.flatten(), torch.arange(rows) % step * limits.capacity

    @functools.cached_property
    def _expected(self) -> tuple[list[int], Tensor]:
        rows = torch.linspace(0, self.data.workload.tokens - 1, _CHECKED_ROWS).long().unique().tolist()
        starts, lengths = self._starts.tolist(), self.data.visible.tolist()
        ranks = [self._scores[starts[row] :][: lengths[row]].argsort(descending=True, stable=True) for row in rows]
        return rows, torch.stack([rank[: self.data.config.topk].sort().values for rank in ranks]).int()

    def run(self, kernel: Kernel, copy: int) -> None:
        for call in self._calls:
            kernel.run(call)

    def check(self, kernel: Kernel) -> None:
        (rows, expected), picks = self._expected, self.picks[0].fill_(-2)
        self.run(kernel, 0)
        if not torch.equal(picks[rows], expected) or bool((picks < 0).any()):
            raise Mismatch("its picks are not the best positions")


class _Attend(_Trial):
    """A token picks one position from each of top-k equal runs."""

    def __init__(self, cell: Cell, data: WorkloadData) -> None:
        super().__init__(cell, data)
        runs = data.visible[:, None] // data.config.topk
        starts = torch.arange(data.config.topk, device=data.device) * runs
        for picks in self.picks:
            picks.copy_(starts + torch.randint_like(picks, 1 << 30) % runs)
        self._calls: list[AttendCall] = [
            layer.attend(data.q, picks, None, None, False) for layer, picks in zip(self.layers, self.picks, strict=True)
        ]

    def run(self, kernel: Kernel, copy: int) -> None:
        self._attend(kernel, copy, kernel.reads("may_replace_out"))

    def check(self, kernel: Kernel) -> None:
        for may_replace_out in {False, kernel.reads("may_replace_out")}:
            for call in self._calls:
                call.out.fill_(torch.nan)
            outs = [self._attend(kernel, copy, may_replace_out) for copy in range(len(self._calls))]
            self.data.check_outputs(self.picks, outs)
            if not torch.stack([out.amax() for out in outs]).isfinite().all():
                raise Mismatch("it left some of the output unwritten, or not finite")

    def _attend(self, kernel: Kernel, copy: int, may_replace_out: bool) -> Tensor:
        kernel.run(call := dataclasses.replace(self._calls[copy], may_replace_out=may_replace_out))
        return call.out


_TRIALS: dict[str, type[_Trial]] = {"score": _Score, "topk": _Topk, "attend": _Attend}


def _trial(cell: Cell, workload: Workload, pool: _Caches, copies: int | None) -> _Trial:
    pool.index_format = cell.shape.format if cell.shape.operation == "score" else "fp8"
    try:
        return _TRIALS[cell.shape.operation](cell, WorkloadData(workload, pool, copies))
    except Exception as error:
        raise SetUpError(f"the data to measure on could not be made: {type(error).__name__}: {error}") from error


class _Latest:
    """A cell's candidates come one after another, and share its trial."""

    _trial: _Trial | None = None

    @classmethod
    def trial(cls, device: torch.device, cell: Cell) -> _Trial:
        if cls._trial is None or cls._trial.cell != cell:
            cls._trial, workload, on_gpu = None, cell.workload, device.type == "cuda"
            if on_gpu:
                torch.cuda.empty_cache()  # each graph had a memory pool of its own
            pages, config = max(sum(workload.pages), POOL_PAGES * on_gpu), workload.config
            pool = _pool(device, pages, config.latent_dim, config.rope_dim, config.index_dim)
            # Short calls need several in a graph, to hide its launch.
            cls._trial = _trial(cell, workload, pool, 8 if on_gpu and workload.tokens <= 1024 else 1)
        return cls._trial


@functools.lru_cache(maxsize=1)
def _pool(device: torch.device, pages: int, *geometry: int) -> _Caches:
    return _Caches(device, pages)


@functools.cache
def _kernel(candidate: Candidate, operation: str, card: target.Target) -> Kernel:
    if not candidate.launch:
        kernels = providers.load(candidate.provider, card)
        if isinstance(kernels, str):
            raise RuntimeError(kernels)
        return kernels[operation]
    launch, tunable = dict(candidate.launch), providers.resolve(candidate.provider.tunable)
    kernel: Kernel = tunable.tuned(card, lambda shape: launch if shape.operation == operation else None)[operation]
    return kernel


def _wait(device: torch.device, call: Call = lambda: None) -> None:
    call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
