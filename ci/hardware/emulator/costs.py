"""What an instruction costs: the unit that takes it, and the cycles for which it holds a SIMD's issue.

The model is gfx950's, and docs/amd-estimates.md gives its sources and what it leaves out.
"""

import re
from collections.abc import Iterable

import numpy as np

from .assembly import Instruction

UNITS = ("matrix", "vector", "lds", "memory", "scalar")
PASS = 4  # cycles in which a SIMD of 16 lanes takes a wave
_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_")
_PRODUCT = re.compile(r"_(\d+)x\d+x\d+_(\w+)")


class Meter:
    """What one wave of several workgroups has executed."""

    def __init__(self, groups: int) -> None:
        self.tallies = np.zeros((groups, 2, len(UNITS)), int)
        self.bytes = 0

    def note_access(self, lanes: np.ndarray, addresses: np.ndarray, size: int) -> None:
        """Lanes of a wave that name one address share one access."""
        ordered = np.sort(np.where(lanes, addresses, -1), axis=1)
        self.bytes += size * np.count_nonzero(np.diff(ordered, axis=1, prepend=-1))


def unit(step: Instruction) -> str:
    if step.opcode.startswith("v_"):
        return "matrix" if step.opcode.startswith("v_mfma") else "vector"
    return {"ds": "lds", "s": "scalar"}.get(step.opcode.partition("_")[0], "memory")


def cycles(step: Instruction) -> int:
    match unit(step):
        case "matrix":
            side, kind = _PRODUCT.findall(step.opcode)[0]
            return PASS * (int(side) // 4) * (2 if kind == "f8f6f4" else 1)
        case "vector":
            return PASS * (4 if _TRANSCENDENTAL.match(step.opcode) else 1)
        case "lds" | "memory":
            return PASS * _words(step.opcode)
    return PASS


def tally(steps: Iterable[Instruction]) -> np.ndarray:
    """int [2, UNITS]: the instructions of each unit, then their cycles."""
    total = np.zeros((2, len(UNITS)), int)
    for step in steps:
        total[:, UNITS.index(unit(step))] += 1, cycles(step)
    return total


def _words(opcode: str) -> int:
    """The registers that a transfer moves for each lane."""
    if several := re.search(r"dwordx(\d)", opcode):
        return int(several[1])
    bits = re.search(r"_b(\d+)", opcode)
    return max(1, int(bits[1]) // 32 if bits else 1) * (2 if re.match(r"ds_(read|write)2", opcode) else 1)
