"""The vector instructions that work on two values at once, or on mixed precisions."""

from collections.abc import Callable

import numpy as np

from . import numbers, operands
from .assembly import Instruction, Operand
from .table import instruction
from .wave import F16, F32, TYPES, U32, Wave

_SELECTORS = ("op_sel", "op_sel_hi")
_NEGATIONS = ("neg_lo", "neg_hi")


def _define(stem: str, types: str, function: Callable[..., np.ndarray]) -> None:
    for name in types.split():

        @instruction(f"v_pk_{stem}_{name}", modifiers=(*_SELECTORS, *_NEGATIONS))
        def execute(wave: Wave, step: Instruction, dtype: np.dtype = TYPES[name]) -> None:
            halves = (function(*_sources(wave, step, half, dtype)) for half in (0, 1))
            wave.write(step.operands[0], numbers.pair(*halves))


def _sources(wave: Wave, step: Instruction, half: int, dtype: np.dtype) -> list[np.ndarray]:
    """The sources of the result's low or high half."""
    picked, negated = step.modifiers.get(_SELECTORS[half], [half] * 3), step.modifiers.get(_NEGATIONS[half], [0] * 3)
    return [
        _half(wave, source._replace(negate=bool(negate)), which, dtype)
        for source, which, negate in zip(step.operands[1:], picked, negated, strict=False)
    ]


def _half(wave: Wave, source: Operand, which: int, dtype: np.dtype) -> np.ndarray:
    if which and source.kind == "constant" and isinstance(source.value, float):
        return np.zeros((1, 1), dtype)  # an inline constant fills only the low half
    if dtype.itemsize == 2:
        return operands.read_field(wave, source, "WORD_1", dtype) if which else wave.read(source, dtype)
    if which and source.kind == "constant":
        source = source._replace(value=source.value >> 32)
    return wave.read(source.part(which), dtype)


_define("add", "f32 f16 u16 i16", np.add)
_define("sub", "u16 i16", np.subtract)
_define("mul", "f32 f16", np.multiply)
_define("mul_lo", "u16", np.multiply)
_define("mad", "u16", lambda a, b, c: a * b + c)
_define("fma", "f32 f16", numbers.fma)
_define("max", "f16 u16 i16", numbers.larger)
_define("min", "f16 u16 i16", numbers.smaller)
_define("lshlrev", "b16", lambda a, b: numbers.shift_left(b, a))
_define("lshrrev", "b16", lambda a, b: numbers.shift_right(b, a))
_define("ashrrev", "i16", lambda a, b: numbers.shift_right(b, a))


@instruction("v_pk_mov_b32", modifiers=["op_sel"])
def _move(wave: Wave, step: Instruction) -> None:
    picked = step.modifiers.get("op_sel", [0, 0])
    halves = (_half(wave, source, which, U32) for source, which in zip(step.operands[1:], picked, strict=True))
    wave.write(step.operands[0], numbers.pair(*halves))


@instruction("v_fma_mix_f32", "v_fma_mixlo_f16", "v_fma_mixhi_f16", modifiers=_SELECTORS)
def _mixed(wave: Wave, step: Instruction) -> None:
    """op_sel_hi marks the sources that are fp16, and op_sel their half."""
    picked, narrow = (step.modifiers.get(name, [0] * 3) for name in _SELECTORS)
    values = (
        _half(wave, source, which, F16).astype(F32) if is_narrow else wave.read(source, F32)
        for source, which, is_narrow in zip(step.operands[1:], picked, narrow, strict=True)
    )
    result = numbers.fma(*values)
    if step.opcode == "v_fma_mix_f32":
        wave.write(step.operands[0], result)
    else:
        placed = step._replace(modifiers={"op_sel": [int("mixhi" in step.opcode)]})
        operands.deliver(wave, placed, result.astype(F16), keeps_other_half=True)
