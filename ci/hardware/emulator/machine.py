"""Launches a kernel: lays out its arguments, starts its waves, and follows their branches."""

import functools
import itertools
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from triton.compiler import CompiledKernel

from . import lanes, packed, scalar, transfers, vector  # noqa: F401 - they fill the table
from .assembly import EXEC, VCC, Instruction, Operand, Program, parse
from .costs import Meter, tally
from .faults import Hang, MemoryFault, UnknownInstruction
from .memory import GlobalMemory, Private
from .table import DEFINITIONS
from .wave import LANE, LANES, U64, Wave

MOST_BLOCKS = 200_000  # that one wave may execute
_GROUPS_AT_ONCE = 32
_SCALARS = {"i1": "?", "u1": "?", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f"}
_BRANCHES = {
    "s_branch": lambda wave: wave.running,
    "s_cbranch_scc0": lambda wave: ~wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_vccz": lambda wave: wave.read(VCC, U64) == 0,
    "s_cbranch_vccnz": lambda wave: wave.read(VCC, U64) != 0,
    "s_cbranch_execz": lambda wave: wave.read(EXEC, U64) == 0,
    "s_cbranch_execnz": lambda wave: wave.read(EXEC, U64) != 0,
}
_CONTROL = {*_BRANCHES, "s_barrier", "s_endpgm"}


class _Block(NamedTuple):
    """Instructions that are always executed together."""

    body: list[Instruction]
    ending: Instruction | None  # a branch, a barrier or the program's end
    stop: int
    tally: np.ndarray


def launch(kernel: CompiledKernel, grid: Sequence[int], arguments: Sequence[Any], assembly: str | None = None) -> None:
    """`arguments` are the kernel's own, constants included. `assembly` replaces its code."""
    run(kernel, grid, arguments, range(math.prod(grid)), assembly)


def run(
    kernel: CompiledKernel,
    grid: Sequence[int],
    arguments: Sequence[Any],
    workgroups: Sequence[int],
    assembly: str | None = None,
    metered: bool = False,
) -> list[Meter]:
    """Runs those workgroups, numbered with x changing fastest. If `metered`, returns each `Wave`'s meter."""
    program, blocks = _load(assembly or kernel.asm["amdgcn"])
    memory, metadata, meters = GlobalMemory(), kernel.metadata, []
    segment = memory.map("the arguments", _argument_segment(kernel, program, grid, arguments, memory))
    with np.errstate(all="ignore"):
        for first in range(0, len(workgroups), _GROUPS_AT_ONCE):
            ids = np.stack(np.unravel_index(workgroups[first : first + _GROUPS_AT_ONCE], grid, order="F"), 1)
            lds, turns = Private("LDS", len(ids), metadata.shared), []
            for number in range(metadata.num_warps):
                scratch = program.directives["private_segment_fixed_size"]
                wave = Wave(metadata.target.arch, len(ids), memory, lds, scratch)
                if metered:
                    wave.meter = Meter(len(ids))
                    meters.append(wave.meter)
                _start(wave, program, segment, ids, number)
                turns.append(_turns(wave, program, blocks, kernel.name))
            for _ in itertools.zip_longest(*turns):
                pass
    return meters


@functools.lru_cache(maxsize=64)
def _load(assembly: str) -> tuple[Program, dict[int, _Block]]:
    program = parse(assembly)
    code = program.instructions
    unknown = {
        step.opcode: step.text
        for step in code
        if step.opcode not in _CONTROL
        and not (step.opcode in DEFINITIONS and step.modifiers.keys() <= DEFINITIONS[step.opcode].modifiers)
    }
    if unknown:
        raise UnknownInstruction("\n".join(unknown.values()))
    after_control = (index + 1 for index, step in enumerate(code) if step.opcode in _CONTROL)
    blocks = {}
    for start, stop in itertools.pairwise(sorted({0, *program.labels.values(), *after_control, len(code)})):
        ending = code[stop - 1] if code[stop - 1].opcode in _CONTROL else None
        blocks[start] = _Block(code[start : stop - (ending is not None)], ending, stop, tally(code[start:stop]))
    return program, blocks


def _argument_segment(
    kernel: CompiledKernel, program: Program, grid: Sequence[int], arguments: Sequence[Any], memory: GlobalMemory
) -> np.ndarray:
    given = []
    for name, kind, value in _flattened(kernel.src.signature.items(), arguments):
        if isinstance(value, torch.Tensor):
            given.append(struct.pack("Q", memory.map_tensor(f"'{name}'", value)))
        elif kind != "constexpr":
            given.append(struct.pack(_SCALARS[kind], value))
    hidden = {f"hidden_block_count_{axis}": size for axis, size in zip("xyz", grid, strict=True)}
    hidden |= {"hidden_group_size_x": kernel.metadata.num_warps * LANES, "hidden_group_size_y": 1}
    hidden |= {"hidden_group_size_z": 1}
    segment = bytearray(program.directives["kernarg_size"] + 64)  # loads are rounded up to whole lines
    for (offset, size, kind), value in itertools.zip_longest(program.arguments, given):
        value = value or hidden.get(kind, 0).to_bytes(size, "little")
        assert len(value) == size, f"an argument of {len(value)} bytes where {kernel.name} takes {size}"
        segment[offset : offset + size] = value
    return np.frombuffer(segment, np.uint8)


def _flattened(signature: Iterable[tuple[str, Any]], arguments: Sequence[Any]) -> Iterator[tuple[str, str, Any]]:
    """A tuple's members are arguments of their own."""
    for (name, kind), value in zip(signature, arguments, strict=False):
        if isinstance(kind, tuple):
            names = getattr(value, "_fields", [name] * len(kind))
            yield from _flattened(zip(names, kind, strict=True), value)
        else:
            yield name, kind, value


def _start(wave: Wave, program: Program, segment: int, ids: np.ndarray, number: int) -> None:
    """Sets the registers that the hardware sets. The code's own first lines load the arguments that it may preload."""
    directives = program.directives
    before = 2 * (directives["user_sgpr_dispatch_ptr"] + directives["user_sgpr_queue_ptr"])
    wave.write(Operand("scalar", before, 2), np.full((1, 1), segment, U64))
    wanted = [axis for axis, name in enumerate("xyz") if directives[f"system_sgpr_workgroup_id_{name}"]]
    for register, axis in enumerate(wanted, directives["user_sgpr_count"]):
        wave.scalars[register, :, 0] = ids[:, axis]
    wave.vectors[0] = number * LANES + LANE


def _turns(wave: Wave, program: Program, blocks: dict[int, _Block], name: str) -> Iterator[None]:
    """Runs a wave, and yields each time that it has reached a barrier in every group where it has not ended."""
    places = np.zeros(len(wave.scc), int)
    alive = np.ones(len(places), bool)
    ready = alive.copy()
    for _ in range(MOST_BLOCKS):
        # The groups that are furthest behind go first, so that those which a branch has parted meet again.
        place = places[ready].min()
        running, block = ready & (places == place), blocks[place]
        wave.run_only(running)
        if wave.meter:
            wave.meter.tallies[running] += block.tally
        for step in block.body:
            try:
                DEFINITIONS[step.opcode].execute(wave, step)
            except (MemoryFault, UnknownInstruction) as fault:
                raise type(fault)(f"{name}: {step.text}: {fault}") from None
        places[running] = block.stop
        if block.ending and block.ending.opcode in _BRANCHES:
            taken = running & _BRANCHES[block.ending.opcode](wave)[:, 0]
            places[taken] = program.labels[block.ending.operands[0].value]
        elif block.ending:
            ready &= ~running
            if block.ending.opcode == "s_endpgm":
                alive &= ~running
        if not alive.any():
            return
        if not ready.any():
            yield
            ready = alive.copy()
    raise Hang(f"{name} has not ended after {MOST_BLOCKS} blocks of instructions")
