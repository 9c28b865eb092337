"""Draws a benchmark report. It needs matplotlib."""

import io
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..conformance.report import printable
from ..errors import InputError
from . import report

_COLOURS = ("#0072b2", "#009e73", "#cc79a7", "#56b4e9")
_SLOWER = "#d55e00"


def render(results: dict[str, Any], file_format: str) -> bytes:
    picture = io.BytesIO()
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):  # names are not formulas
        _draw(results).savefig(picture, format=file_format, dpi=150)
    return picture.getvalue()


def _draw(results: dict[str, Any]) -> Figure:
    """Speed-ups over the peers where they were measured, and otherwise microseconds."""
    kernels, rows = results["kernels"], results["rows"]
    compared = [row for row in rows if any(report.speedup(row, name) for name in kernels)]
    rows = compared or [row for row in rows if any(map(report.total_us, row["results"].values()))]
    if not rows:
        raise InputError("chart: the report has no timed workload")
    figure = Figure(figsize=(9, 1.5 + 0.32 * len(rows) * len(kernels)), layout="constrained")
    axes = figure.subplots()
    for number, name in enumerate(kernels):
        _draw_bars(axes, rows, name, number, len(kernels), bool(compared))
    if compared:
        axes.axvline(1, color="black", linewidth=1, label="peers")
        floors = {p: row["peers"]["us"]["total"] / row["floor_us"] for p, row in enumerate(rows) if row["floor_us"]}
        if floors:
            axes.plot(list(floors.values()), list(floors), "|", color="grey", markersize=14, zorder=3, label="floor")
    axes.set_yticks(
        range(len(rows)), [printable(f"{row['name']}: {row['title']}, {report.label(row)}") for row in rows]
    )
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel("speed-up over the peers (orange: slower than they are)" if compared else "microseconds")
    axes.set_title(printable(f"select + attend, one layer, on {results['environment']['device']}"), loc="left")
    axes.margins(x=0.03)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(kernels) + 2, frameon=False)
    return figure


def _draw_bars(axes: Axes, rows: list[report.Row], name: str, number: int, count: int, compared: bool) -> None:
    colour, height = _COLOURS[number % len(_COLOURS)], 0.8 / count
    axes.plot([], [], "s", color=colour, label=printable(f"kernels={name}"))
    for place, row in enumerate(rows):
        time = report.total_us(row["results"].get(name))
        value = report.speedup(row, name) if compared else time
        if value is None:
            continue
        middle = place - 0.4 + height * (number + 0.5)
        axes.barh(middle, value, height, color=_SLOWER if compared and value < 1 else colour)
        text = f"{value:.2f}x, {time:.0f} us" if compared else f"{time:.0f} us"
        axes.text(1.01, middle, text, transform=axes.get_yaxis_transform(), va="center", fontsize=9)
