"""Judges a comparison's outputs, and writes its table."""

import statistics
from typing import Any

import torch

# fp8 scores swap a few picks near the cut. No attention at all would give about 0.7, and a wrong one 1.
MOST_DISAGREEMENT = 0.25


def disagreement(stock: Any, plugin: Any) -> float:
    """The sides' distance at their worst step, over the distance that another context makes in stock."""
    theirs, ours = (torch.tensor(side, dtype=torch.float64) for side in (stock, plugin))  # [2, steps, tokens]
    ratios = (ours - theirs).std(2) / (theirs[0] - theirs[1]).std(1)
    return float(ratios.nan_to_num(torch.inf, torch.inf).max())


def table(comparison: dict[str, Any]) -> str:
    """In each row, stock has the best of its launches."""
    sides = dict(comparison["timings"])
    plugin = sides.pop("plugin")
    lines = [
        f"{comparison['model']}, {comparison['layers']} layers, {comparison['cache']} cache",
        "",
        "| ms | Stock | Plugin | Speed-up |",
        "|---|---|---|---|",
    ]
    for row, rounds in plugin.items():
        stock, ours = min(statistics.median(side[row]) for side in sides.values()), statistics.median(rounds)
        digits = 2 if ours < 20 else 0
        lines.append(f"| {row} | {stock:,.{digits}f} | {ours:,.{digits}f} | {stock / ours:.2f} |")
    worst = max(comparison["disagreement"].values())
    return "\n".join([*lines, "", f"The outputs disagree by at most {worst:.2f}, of {MOST_DISAGREEMENT} allowed."])
