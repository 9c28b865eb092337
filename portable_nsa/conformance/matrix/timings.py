"""What the matrix takes from a report of `portable-nsa bench`."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError

FORMAT, _VERSION = "portable-nsa-bench", 1


class Stage(NamedTuple):
    provider: str
    us: dict[str, float]  # its time, and that of each provider that was timed beside it


class Workload(NamedTuple):
    """One row of the benchmark, under one choice of kernels."""

    us: float | None
    peers_us: float | None
    stages: dict[str, Stage]
    error: str = ""


class Timings(NamedTuple):
    device: str
    arch: str
    workloads: dict[tuple[str, str], Workload]  # by kernels and row

    @classmethod
    def parse(cls, record: dict[str, Any], path: Path) -> "Timings":
        if record.get("version") != _VERSION:
            raise InputError(f"{path}: expected a benchmark of version {_VERSION}, got {record.get('version')!r}")
        try:
            workloads = {key: workload for row in record["rows"] for key, workload in _workloads(row).items()}
            return cls(str(record["environment"]["device"]), str(record["environment"]["arch"]), workloads)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{path}: a damaged report: {type(error).__name__}: {error}") from None


def _workloads(row: dict[str, Any]) -> dict[tuple[str, str], Workload]:
    name, peers_us = str(row["name"]), _times((row["peers"] or {}).get("us", {})).get("total")
    compared = {stage: Stage(str(each["auto"]), _times(each["us"])) for stage, each in row["providers"].items()}
    found = {("auto", name): Workload(None, None, compared)} if compared else {}
    for kernels, result in row["results"].items():
        times, stages = _times(result.get("us", {})), {}
        for stage, provider in result.get("providers", {}).items():
            own = {provider: times[stage]} if stage in times else {}
            stages[stage] = Stage(str(provider), own | (compared[stage].us if stage in compared else {}))
        found[kernels, name] = Workload(times.get("total"), peers_us, stages, str(result.get("error", "")))
    return found


def _times(us: dict[str, Any]) -> dict[str, float]:
    """Those that were measured."""
    if wrong := [time for time in us.values() if time is not None and not 0 <= time < math.inf]:
        raise ValueError(f"{wrong[0]!r} is no number of microseconds")
    return {name: float(time) for name, time in us.items() if time}
