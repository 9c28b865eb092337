"""Finds the peers that are installed, and times the candidates that they offer."""

import importlib
from collections.abc import Callable, Collection, Iterator, Mapping
from types import ModuleType
from typing import Any

MODULES = {
    "deepgemm": "deep_gemm",
    "vllm": "vllm.third_party.deep_gemm",
    "sglang": "sglang.kernels.ops.attention.dsv4.topk",
    "flashmla": "flash_mla",
    "flashinfer": "flashinfer",
    "fa3": "sgl_kernel.flash_attn",
    "cudnn": "torch.nn.attention",
}

Modules = Mapping[str, ModuleType]
# A stage takes the number of the copy, and for top-k that copy's scores. Each candidate has a name and a set-up.
Stage = Callable[..., Any]
Candidates = Iterator[tuple[str, Callable[[], Stage]]]


def load(names: Collection[str]) -> tuple[dict[str, ModuleType], dict[str, str]]:
    """The peers that import, and for each of `names` its version or why it does not."""
    modules, status = {}, {}
    for name in names:
        package = MODULES[name].partition(".")[0]
        try:
            modules[name] = importlib.import_module(MODULES[name])
            status[name] = str(getattr(importlib.import_module(package), "__version__", "installed"))
        except Exception as error:  # vendor libraries fail to load in many ways, and each is reported
            missing = isinstance(error, ModuleNotFoundError) and error.name == package
            status[name] = "not installed" if missing else first_line(error)
    return modules, status


class Contest:
    """Each stage's candidates with their microseconds, and those that failed."""

    def __init__(self, *stages: str) -> None:
        self.times: dict[str, dict[str, float]] = {stage: {} for stage in stages}
        self.failures: dict[str, str] = {}

    def fastest(self, stage: str, candidates: Candidates, time: Callable[[Stage], float]) -> Stage | None:
        """`time` checks a candidate's result first."""
        runs, times = {}, self.times[stage]
        for name, prepare in candidates:
            try:
                runs[name] = prepare()
                times[name] = time(runs[name])
            except Exception as error:  # a peer that fails or is wrong is reported, and never counted
                self.failures[f"{stage} {name}"] = first_line(error)
        return runs[min(times, key=times.__getitem__)] if times else None

    def result(self, **more_us: float | None) -> dict[str, Any]:
        best = {stage: min(times, key=times.__getitem__, default=None) for stage, times in self.times.items()}
        us = {stage: name and self.times[stage][name] for stage, name in best.items()}
        return {"providers": best, "us": us | more_us, "candidates": self.times, "failures": self.failures}


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
