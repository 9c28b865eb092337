"""Counts what a launch executes, and estimates its issue cycles."""

import math
import random
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from triton.compiler import CompiledKernel

from portable_nsa.devices.target import Target

from . import costs, machine

SIMDS = 4  # of a compute unit


class Counts(NamedTuple):
    """Of a whole launch. An instruction is one wave's."""

    name: str
    instructions: dict[str, float]  # by unit
    unit_cycles: dict[str, float]  # by unit, summed over the waves
    cycles: float  # of one SIMD: its even share of all the waves' cycles, or the longest wave's if that is more
    bytes: float  # read and written in global memory and scratch
    occupancy: float  # waves that a SIMD holds at once


def count(
    card: Target, kernel: CompiledKernel, grid: Sequence[int], arguments: Sequence[Any], sample: int | None = None
) -> Counts:
    """Runs the launch. With `sample`, only so many workgroups run, and their counts are scaled to the grid."""
    workgroups = math.prod(grid)
    chosen = _spread(workgroups, sample or workgroups)
    meters = machine.run(kernel, grid, arguments, chosen, metered=True)
    waves, scale = np.concatenate([meter.tallies for meter in meters]), workgroups / len(chosen)
    instructions, cycles = scale * waves.sum(0)
    return Counts(
        kernel.name,
        dict(zip(costs.UNITS, instructions.tolist(), strict=True)),
        dict(zip(costs.UNITS, cycles.tolist(), strict=True)),
        float(max(cycles.sum() / (SIMDS * card.units), waves[:, 1].sum(1).max())),
        scale * sum(meter.bytes for meter in meters),
        min(_resident(card, kernel), math.ceil(workgroups / card.units)) * kernel.metadata.num_warps / SIMDS,
    )


def _spread(workgroups: int, sample: int) -> list[int]:
    """One from each of `sample` equal runs, at random, since a fixed stride can fall in step with the grid."""
    if sample >= workgroups:
        return list(range(workgroups))
    draw = random.Random(0).randrange
    return [draw(run * workgroups // sample, (run + 1) * workgroups // sample) for run in range(sample)]


def _resident(card: Target, kernel: CompiledKernel) -> int:
    """The workgroups that a compute unit's registers and LDS hold."""
    waves = SIMDS * int(re.findall(r"; Occupancy: (\d+)", kernel.asm["amdgcn"])[0])
    return min(waves // kernel.metadata.num_warps, card.shared_memory // max(1, kernel.metadata.shared))
