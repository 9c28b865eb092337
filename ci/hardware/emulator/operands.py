"""How a vector instruction's modifiers pick its sources and place its result: SDWA, op_sel and DPP."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .assembly import Instruction, Operand
from .faults import UnknownInstruction
from .wave import I32, LANE, U32, Wave, as_bits, signed

_WITHIN_ROWS = ("quad_perm", "row_shl", "row_shr", "row_ror", "row_mirror", "row_half_mirror", "row_newbcast")
_SHUFFLES = (*_WITHIN_ROWS, "row_bcast", "wave_shl", "wave_shr")
MODIFIERS = ("src0_sel", "src1_sel", "dst_sel", "dst_unused", *_SHUFFLES, "row_mask", "bank_mask", "bound_ctrl")
# The first bit and the width.
_FIELDS = {f"BYTE_{n}": (8 * n, 8) for n in range(4)} | {"WORD_0": (0, 16), "WORD_1": (16, 16), "DWORD": (0, 32)}


def sources(wave: Wave, step: Instruction, operands: Sequence[Operand], dtypes: Sequence[np.dtype]) -> list[np.ndarray]:
    modifiers, values = step.modifiers, []
    for number, (operand, dtype) in enumerate(zip(operands, dtypes, strict=True)):
        field = modifiers.get(f"src{number}_sel", "DWORD")
        if "op_sel" in modifiers and modifiers["op_sel"][number]:
            field = "WORD_1"
        values.append(wave.read(operand, dtype) if field == "DWORD" else read_field(wave, operand, field, dtype))
    if "row_mask" in modifiers:
        origins, exists = _origins(step)
        values[0] = np.where(exists & wave.active[:, origins], values[0][:, origins], 0)
    return values


def read_field(wave: Wave, operand: Operand, field: str, dtype: np.dtype) -> np.ndarray:
    first, width = _FIELDS[field]
    word = wave.read(operand._replace(negate=False, absolute=False), I32 if operand.sign_extend else U32)
    return signed(operand, (word << 32 - first - width >> 32 - width).astype(f"u{dtype.itemsize}").view(dtype))


def deliver(wave: Wave, step: Instruction, result: np.ndarray, keeps_other_half: bool = False) -> None:
    target, modifiers, where = step.operands[0], step.modifiers, wave.active
    if wave.saturates and "_f16" in step.opcode:
        raise UnknownInstruction("fp16 that saturates")
    if "row_mask" in modifiers:
        origins, exists = _origins(step)
        enabled = modifiers["row_mask"] >> (LANE >> 4) & modifiers["bank_mask"] >> (LANE >> 2 & 3) & 1 != 0
        where = where & enabled & ("bound_ctrl" in modifiers or exists & where[:, origins])
    field, unused = modifiers.get("dst_sel", "DWORD"), modifiers.get("dst_unused", "UNUSED_PAD")
    if keeps_other_half:
        field, unused = f"WORD_{modifiers.get('op_sel', [0])[-1]}", "UNUSED_PRESERVE"
    if field != "DWORD":
        first, width = _FIELDS[field]
        mask = np.uint32((1 << width) - 1 << first)
        result = as_bits(result).astype(U32) << first & mask
        if unused == "UNUSED_PRESERVE":
            result = result | wave.read(target) & ~mask
        elif unused != "UNUSED_PAD":
            raise UnknownInstruction(unused)
    wave.write(target, result, where)


def _origins(step: Instruction) -> tuple[np.ndarray, np.ndarray]:
    """The lane from which each lane takes its first source, and whether there is one. A row is 16 lanes."""
    ((kind, amount),) = (item for item in step.modifiers.items() if item[0] in _SHUFFLES)
    return _shuffle(kind, tuple(amount) if kind == "quad_perm" else amount)


@functools.cache
def _shuffle(kind: str, amount: Any) -> tuple[np.ndarray, np.ndarray]:
    row, exists = LANE & ~15, LANE >= 0
    match kind:
        case "quad_perm":
            origins = LANE & ~3 | np.array(amount)[LANE & 3]
        case "row_shl" | "row_shr":
            origins = LANE + (amount if kind == "row_shl" else -amount)
            exists = origins & ~15 == row
        case "wave_shl" | "wave_shr":
            origins = LANE + (amount if kind == "wave_shl" else -amount)
            exists = origins & ~63 == 0
        case "row_ror":
            origins = row | LANE - amount & 15
        case "row_mirror" | "row_half_mirror":
            origins = LANE ^ (15 if kind == "row_mirror" else 7)
        case "row_newbcast":
            origins = row | amount
        case _:
            origins, exists = row - 1 if amount == 15 else np.full_like(LANE, 31), amount < LANE
    return origins % len(LANE), exists
