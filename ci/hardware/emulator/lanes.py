"""The instructions that cross lanes: matrix products and exchanges."""

import re

import numpy as np

from . import numbers
from .assembly import Instruction, Operand
from .faults import UnknownInstruction
from .table import instruction
from .wave import F16, F32, LANE, LANES, U16, U32, Wave

_UNIT_SCALE = 127
_PRODUCTS = [
    f"v_mfma_{scaled}f32_{side}x{side}x{depth * 32 // side}_{kind}"
    for side in (16, 32)
    for scaled, depth, kind in (
        *(("", depth, kind) for depth in (8, 16) for kind in ("f16", "bf16")),
        ("", 16, "fp8_fp8"),
        ("", 64, "f8f6f4"),
        ("scale_", 64, "f8f6f4"),
    )
]


@instruction(*_PRODUCTS, modifiers=["op_sel_hi"])
def _matrix_product(wave: Wave, step: Instruction) -> None:
    """`left @ right.T + addend`, whatever EXEC holds."""
    target, left, right, addend, *scales = step.operands
    side, kind = re.findall(r"_(\d+)x\d+x\d+_(\w+)", step.opcode)[0]
    if any((wave.running & (wave.read(scale) & 0xFF != _UNIT_SCALE)).any() for scale in scales):
        raise UnknownInstruction("scales other than 1")
    product = _matrix(wave, left, int(side), kind) @ _matrix(wave, right, int(side), kind).transpose(0, 2, 1)
    # A lane holds one column, and of it runs of four rows.
    register = np.arange(target.count)[:, None]
    rows = 8 * (register // 4) + 4 * (LANE // int(side)) + register % 4
    before = wave.read(addend, F32) if addend.kind == "constant" else wave.registers(addend).view(F32)
    result = product[:, rows, LANE % int(side)].transpose(1, 0, 2) + before
    np.copyto(wave.registers(target).view(F32), result, where=wave.running)


def _matrix(wave: Wave, operand: Operand, side: int, kind: str) -> np.ndarray:
    """fp32 [groups, side, depth]. Lane `l` holds a run of row `l % side`."""
    words = np.ascontiguousarray(wave.registers(operand).transpose(1, 2, 0))
    if kind == "bf16":
        values = numbers.from_bf16_bits(words.view(U16))
    else:
        values = words.view(F16).astype(F32) if kind == "f16" else numbers.fp8_values(wave.arch)[words.view(np.uint8)]
    return values.reshape(len(words), LANES // side, side, -1).transpose(0, 2, 1, 3).reshape(len(words), side, -1)


def _from_lanes(values: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, lanes.astype(np.intp) % LANES, axis=1)


@instruction("v_readlane_b32")
def _read_lane(wave: Wave, step: Instruction) -> None:
    target, source, lane = step.operands
    wave.write(target, _from_lanes(wave.read(source), wave.read(lane)))


@instruction("v_readfirstlane_b32")
def _read_first_lane(wave: Wave, step: Instruction) -> None:
    wave.write(step.operands[0], _from_lanes(wave.read(step.operands[1]), wave.active.argmax(1, keepdims=True)))


@instruction("v_writelane_b32")
def _write_lane(wave: Wave, step: Instruction) -> None:
    target, source, lane = step.operands
    wave.write(target, wave.read(source), wave.running & (wave.read(lane) % LANES == LANE))


@instruction("v_permlane16_swap_b32", "v_permlane32_swap_b32")
def _swap_rows(wave: Wave, step: Instruction) -> None:
    """The odd runs of 16 or 32 lanes of the first register change places with the even runs of the second."""
    run = 16 if "16" in step.opcode else 32
    first, second = (wave.read(operand)[:, LANE ^ run] for operand in step.operands)
    wave.write(step.operands[0], second, wave.active & (LANE & run != 0))
    wave.write(step.operands[1], first, wave.active & (LANE & run == 0))


@instruction("v_swap_b32")
def _swap(wave: Wave, step: Instruction) -> None:
    first, second = (wave.read(operand).copy() for operand in step.operands)
    wave.write(step.operands[0], second)
    wave.write(step.operands[1], first)


@instruction("ds_bpermute_b32", modifiers=["offset"])
def _gather(wave: Wave, step: Instruction) -> None:
    target, address, source = step.operands
    lanes = wave.read(address) + step.modifiers.get("offset", 0) >> 2
    wave.write(target, _from_lanes(wave.read(source) * wave.active, lanes))


@instruction("ds_permute_b32")
def _scatter(wave: Wave, step: Instruction) -> None:
    """Where several lanes send to one, the highest wins. A lane that none sends to gets 0."""
    target, address, source = step.operands
    received, lanes = np.zeros(wave.active.shape, U32), (wave.read(address) >> 2) % LANES
    received[wave.active.nonzero()[0], lanes[wave.active]] = wave.read(source)[wave.active]
    wave.write(target, received)


@instruction("ds_swizzle_b32", modifiers=["offset"])
def _swizzle(wave: Wave, step: Instruction) -> None:
    if not (swap := re.fullmatch(r"swizzle\(SWAP,(\d+)\)", str(step.modifiers["offset"]))):
        raise UnknownInstruction("this pattern")
    wave.write(step.operands[0], (wave.read(step.operands[1]) * wave.active)[:, LANE ^ int(swap[1])])
