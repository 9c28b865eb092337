"""The comparison as Markdown."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from portable_nsa.bench.workloads import Workload

from .comparison import Side

BOUND = 1.1
TITLES = {"score": "Scores, against aiter", "attend": "Attention, against SGLang"}
_UNITS = {"matrix": "Matrix", "vector": "Vector", "lds": "LDS", "memory": "Memory"}


class Row(NamedTuple):
    workload: Workload
    stage: str
    ours: Side
    theirs: Side

    @property
    def cycles(self) -> float:
        return self.ours.cycles / self.theirs.cycles

    @property
    def bytes(self) -> float:
        return self.ours.bytes / self.theirs.bytes


def markdown(rows: Sequence[Row]) -> str:
    header = "Row", "Step", "Kilocycles", "Ratio", "MB", "Ratio", *_UNITS.values(), "Waves"
    tables = []
    for stage, title in TITLES.items():
        lines = [_line(header), "|---" * len(header) + "|", *(_line(_cells(row)) for row in rows if row.stage == stage)]
        tables.append("\n".join([f"### {title}", "", *lines]))
    return "\n\n".join(tables)


def _cells(row: Row) -> list[str]:
    workload, sides = row.workload, (row.ours, row.theirs)
    return [
        workload.name,
        "prefill" if workload.prefill else "decode" if workload.new == 1 else "verify",
        _pair(side.cycles / 1e3 for side in sides),
        _ratio(row.cycles),
        _pair(side.bytes / 1e6 for side in sides),
        _ratio(row.bytes),
        *(_pair(side.instructions(unit) / 1e6 for side in sides) for unit in _UNITS),
        " / ".join(f"{side.occupancy:g}" for side in sides),
    ]


def _pair(values: Iterable[float]) -> str:
    return " / ".join(f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values)


def _ratio(ratio: float) -> str:
    return f"**{ratio:.2f}**" if ratio > BOUND else f"{ratio:.2f}"


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
