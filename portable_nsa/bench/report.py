"""The benchmark's JSON report, and its text form."""

import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError, UnsupportedError
from ..inputs import arguments
from ..reference.compare import Mismatch
from .workloads import K, Workload

FORMAT, VERSION = "portable-nsa-bench", 1
PICKS = (
    "Each contender attends to its own exact top-k of the same Gaussian index queries and keys, on pages scattered "
    "over one shared cache. Tokens pick independently, except in the rows shared-picks, near-* and plateau-*."
)
_MEANS = {"1-7": ["1", "2", "3", "4", "5", "6", "7"], "8-10": ["8", "9", "10"]}
_LABELS = "{:<19}{:<26}{:<10}"
_COLUMNS = _LABELS + " {:>7} {:>7} {:>7} {:>8} {:>8}  {}"
HEADER = _COLUMNS.format("row", "workload", "", "score", "top-k", "attend", "total us", "speed-up", "")

Row = dict[str, Any]


def describe(workload: Workload) -> Row:
    config = workload.config
    return {
        "name": workload.name,
        "title": workload.title,
        "heads": config.heads,
        "index_heads": config.index_heads,
        "requests": len(workload.contexts),
        "new_tokens": workload.new,
        "context": [min(workload.contexts), max(workload.contexts)],
        "capacity": workload.capacity or max(workload.contexts),
        "latent_format": workload.latent_format,
        "index_format": workload.index_format,
        "dtype": str(workload.dtype).removeprefix("torch."),
        "batch_invariant": workload.batch_invariant,
        "keys": workload.keys,
    }


def failure(error: Exception) -> Row:
    """What stands in the report instead of a measurement."""
    kind = "" if isinstance(error, UnsupportedError | Mismatch) else f"{type(error).__name__}: "
    return {"error": kind + " ".join(str(error).split())}


def label(row: Row) -> str:
    context = "-".join(str(size) if size % K else f"{size // K}K" for size in dict.fromkeys(row["context"]))
    plain = "fp16" if row.get("dtype") == "float16" else "bf16"
    cache = plain if row["latent_format"] == "plain" else row["latent_format"]
    return f"{row['requests']}x{row['new_tokens']} {context} {cache} h{row['heads']}"


def total_us(result: Row | None) -> float | None:
    return result["us"]["total"] if result and "us" in result else None


def speedup(row: Row, kernels: str, over: str = "peers") -> float | None:
    """`over` may also be "dense", which only rows of short prompts have."""
    ours, theirs = total_us(row["results"].get(kernels)), total_us(row.get(over))
    return theirs / ours if ours and theirs else None


def mean_speedups(rows: list[Row], kernels: str) -> dict[str, float]:
    """Geometric means, for each set of reference workloads that was measured whole."""
    ratios = {row["name"]: ratio for row in rows if (ratio := speedup(row, kernels))}
    whole = {span: names for span, names in _MEANS.items() if ratios.keys() >= set(names)}
    return {span: statistics.geometric_mean(ratios[name] for name in names) for span, names in whole.items()}


def over_fastest(stage: Row) -> float | None:
    """How many times as long auto's provider of a stage takes as the fastest."""
    times = stage["us"]
    return times[stage["auto"]] / min(times.values()) if stage["auto"] in times else None


def lines(row: Row) -> Iterator[str]:
    """A line for each choice of kernels, the peers, dense attention, the floor, and each stage's providers."""
    head = [row["name"], label(row)]
    for name, result in [*row["results"].items(), *((name, row[name]) for name in ("peers", "dense") if row.get(name))]:
        if "error" in result:
            yield _COLUMNS.format(*head, name, *[""] * 5, "").rstrip() + f" FAILED: {result['error']}"
        else:
            times = (_number(result["us"].get(stage), ".1f") for stage in ("score", "topk", "attend", "total"))
            yield _COLUMNS.format(*head, name, *times, _number(speedup(row, name), ".2f"), _notes(result))
        head = ["", ""]
    if row["floor_us"] is not None:
        note = f"{row['distinct_picks']:.0%} of the picks are distinct rows"
        yield _COLUMNS.format(*head, "floor", "", "", "", f"{row['floor_us']:.1f}", "", note)
    for stage, result in row["providers"].items():
        yield _LABELS.format(*head, stage) + _providers(result)


def read(path: Path) -> dict[str, Any]:
    report = arguments.json_file(path)
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise InputError(f"{path}: expected a report of `portable-nsa bench --json`")
    if report.get("version") != VERSION:
        raise InputError(f"{path}: expected report version {VERSION}, got {report.get('version')!r}")
    for place, time in _times(report.get("rows"), "rows"):
        if time is not None and not (type(time) in (int, float) and 0 <= time <= sys.float_info.max):
            raise InputError(f"{path}: {place}: expected a number of microseconds, got {time!r}")
    return report


def _times(value: object, place: str) -> Iterator[tuple[str, Any]]:
    """Each time in a part of a report, with the keys that lead to it."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        if place.endswith(".us") or str(key).endswith("_us"):
            yield f"{place}.{key}", item
        else:
            yield from _times(item, f"{place}.{key}")


def _notes(result: Row) -> str:
    notes = [" / ".join(name or "none" for name in result["providers"].values())]
    if result.get("scratch_bytes") is not None:
        notes.append(f"scratch {result['scratch_bytes'] / 2**20:.1f} MiB")
    if result.get("eager_host_us") is not None:
        first = f", {result['first_host_us']:.0f} the first time" if result.get("first_host_us") else ""
        notes.append(
            f"eager layer {result['eager_host_us']:.0f} us on the host ({result['lone_host_us']:.0f} alone{first})"
        )
    if result["us"].get("allowance"):
        notes.append(f"allowance {result['us']['allowance']:.1f} us")
    if result.get("own_formats"):
        notes.append("in their own formats, and not batch invariant")
    return "; ".join([*notes, *(f"{name} failed: {why}" for name, why in result.get("failures", {}).items())])


def _providers(stage: Row) -> str:
    times = sorted(stage["us"].items(), key=lambda item: item[1])
    notes = [", ".join(f"{name} {time:.1f}{' (auto)' * (name == stage['auto'])}" for name, time in times)]
    notes += [f"{name} objects" for name in stage["refused"]]
    return "; ".join([*notes, *(f"{name} FAILED: {why}" for name, why in stage["failures"].items())])


def _number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
