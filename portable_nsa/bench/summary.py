"""The figures that compare rows of a report with each other."""

from collections.abc import Iterator
from typing import Any

from .report import Row, mean_speedups, over_fastest, speedup, total_us
from .workloads import BASELINES, GROUPS

_SLOWER = 0.95  # ratios nearer to 1 are within the spread of runs


def lines(results: dict[str, Any]) -> Iterator[str]:
    rows = results["rows"]
    for kernels in results["kernels"]:
        measured = {row["name"]: row for row in rows if total_us(row["results"].get(kernels))}
        for span, mean in mean_speedups(rows, kernels).items():
            yield f"{kernels}, workloads {span}: {mean:.2f} times as fast as the peers (geometric mean)"
        yield from (f"{kernels}, {line}" for line in (*_losses(rows, kernels), *_changes(measured, kernels)))
        for kind in ("decode", "verify", "prefill"):
            if (wide := measured.get(f"wide-{kind}")) and (narrow := measured.get(f"narrow-{kind}")):
                ratio = _ratio(wide, narrow, kernels)
                yield f"{kernels}, {kind} in a table of 2^20 positions: {ratio:.2f} times the narrow table's"
        yield from (f"{kernels}, {line}" for line in _growth(measured, kernels))
    yield from _worst_choice(rows)
    for kernels, result in results["launches"].items():
        if "error" in result:
            yield f"{kernels}, launches: FAILED: {result['error']}"
            continue
        for name, counts in result.items():
            yield f"{kernels}, launches in row {name}: {', '.join(f'{call} {count}' for call, count in counts.items())}"
    for kernels, result in results["cold"].items():
        outcome = f"FAILED: {result['error']}" if "error" in result else f"{result['seconds']:.1f} s"
        yield f"{kernels}, first plan and layer with empty compiler caches: {outcome}"


def _ratio(row: Row, base: Row, kernels: str, stage: str = "total") -> float:
    return float(row["results"][kernels]["us"][stage] / base["results"][kernels]["us"][stage])


def _losses(rows: list[Row], kernels: str) -> Iterator[str]:
    for over, name in (("peers", "the peers"), ("dense", "dense attention")):
        ratios = sorted((ratio, row["name"]) for row in rows if (ratio := speedup(row, kernels, over)))
        if ratios:
            lost = [f"{row} {ratio:.2f}" for ratio, row in ratios if ratio < _SLOWER]
            count = f"under {_SLOWER} of the speed of {name} in {len(lost)} of {len(ratios)} rows"
            yield f"{count}: {', '.join(lost)}" if lost else count


def _changes(rows: dict[str, Row], kernels: str) -> Iterator[str]:
    for name, (base, stage) in BASELINES.items():
        if name in rows and base in rows:
            yield f"{name}: {stage} takes {_ratio(rows[name], rows[base], kernels, stage):.2f} times row {base}'s"


def _growth(rows: dict[str, Row], kernels: str) -> Iterator[str]:
    for kind in ("verify", "prefill"):
        series = [rows[row.name] for row in GROUPS["scaling"] if row.name.startswith(kind) and row.name in rows]
        if len(series) < 2:
            continue
        first, last = series[0], series[-1]
        scratch = max(row["results"][kernels]["scratch_bytes"] or 0 for row in series)
        yield (
            f"{first['name']} to {last['name']}: {last['context'][1] / first['context'][1]:.1f} times the context "
            f"takes {_ratio(last, first, kernels):.2f} times as long"
            + (f", in at most {scratch / 2**20:.1f} MiB of scratch" if scratch else "")
        )


def _worst_choice(rows: list[Row]) -> Iterator[str]:
    ratios = [
        (ratio, stage, row["name"])
        for row in rows
        for stage, result in row["providers"].items()
        if (ratio := over_fastest(result))
    ]
    if ratios:
        ratio, stage, name = max(ratios)
        where = f" ({stage} of row {name})" if ratio > 1 else ""
        yield f"auto takes at most {ratio:.2f} times as long as a stage's fastest provider{where}"
