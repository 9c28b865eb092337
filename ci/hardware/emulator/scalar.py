"""The scalar unit."""

from collections.abc import Callable

import numpy as np

from . import numbers
from .assembly import EXEC, Instruction
from .faults import UnknownInstruction
from .table import COMPARISONS, instruction
from .wave import I16, I32, TYPES, U16, U32, U64, Wave

Function = Callable[..., np.ndarray]

_BITWISE: dict[str, Function] = {
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}


def _nonzero(result: np.ndarray, *sources: np.ndarray) -> np.ndarray:
    return result != 0


def _define(stem: str, types: str, function: Function, scc: Function | None = None, counts: bool = False) -> None:
    """`scc` gives the condition code from the result and the sources. With `counts`, the last source is 32-bit."""
    for name in types.split():

        @instruction(f"s_{stem}_{name}")
        def execute(wave: Wave, step: Instruction, dtype: np.dtype = TYPES[name]) -> None:
            target, *sources, last = step.operands
            values = [wave.read(source, dtype) for source in sources] + [wave.read(last, U32 if counts else dtype)]
            result = function(*values)
            if scc:
                wave.set_scc(scc(result, *values))
            wave.write(target, result)


for _stem, _function in _BITWISE.items():
    _define(_stem, "b32 b64", _function, _nonzero)
_define("mov", "b32 b64", lambda a: a)
_define("not", "b32 b64", np.invert, _nonzero)
_define("brev", "b32 b64", numbers.reverse_bits)
_define("abs", "i32", np.abs, _nonzero)
_define("bcnt1_i32", "b32 b64", numbers.count_bits, _nonzero)
_define("ff1_i32", "b32 b64", numbers.lowest_bit)
_define("flbit_i32", "b32 b64", numbers.leading_zeros)
_define("flbit", "i32", lambda a: numbers.leading_zeros((a ^ a >> 31).view(U32)))
_define("lshl", "b32 b64", numbers.shift_left, _nonzero, counts=True)
_define("lshr", "b32 b64", numbers.shift_right, _nonzero, counts=True)
_define("ashr", "i32 i64", numbers.shift_right, _nonzero, counts=True)
_define("bfe", "u32 i32 u64 i64", lambda a, b: numbers.bit_field(a, b, b >> 16 & 127), _nonzero, counts=True)
_define("bfm", "b32", lambda a, b: numbers.shift_left(numbers.shift_left(np.ones_like(a), a) - 1, b))
_define("mul", "i32", np.multiply)
_define("mul_hi", "u32 i32", numbers.multiply_high)
_define("min", "u32 i32", np.minimum, lambda _, a, b: a < b)
_define("max", "u32 i32", np.maximum, lambda _, a, b: a > b)
# The condition code is the carry, the borrow or the overflow: whether the result is not the true one.
_define("add", "u32 i32", np.add, lambda result, a, b: result != a.astype(np.int64) + b)
_define("sub", "u32 i32", np.subtract, lambda result, a, b: result != a.astype(np.int64) - b)
for _by in range(1, 5):
    _define(
        f"lshl{_by}_add",
        "u32",
        lambda a, b, by=_by: (a << by) + b,
        lambda result, a, b, by=_by: result != (a.astype(np.int64) << by) + b,
    )
_define("sext_i32", "i16", lambda a: a.astype(I32))
_define("pack_ll_b32", "b16", numbers.pair)


@instruction("s_pack_lh_b32_b16", "s_pack_hh_b32_b16")
def _pack_high(wave: Wave, step: Instruction) -> None:
    low, high = map(wave.read, step.operands[1:])
    wave.write(step.operands[0], (low >> 16 if "_hh_" in step.opcode else low & 0xFFFF) | high & 0xFFFF0000)


@instruction("s_setreg_imm32_b32")
def _set_mode(wave: Wave, step: Instruction) -> None:
    field, value = step.operands
    if field.value != "hwreg(HW_REG_MODE,23,1)":
        raise UnknownInstruction("this field")
    wave.saturates = bool(value.value)


@instruction("s_sext_i32_i8")
def _extend_byte(wave: Wave, step: Instruction) -> None:
    wave.write(step.operands[0], wave.read(step.operands[1], I32) << 24 >> 24)


@instruction("s_addc_u32", "s_subb_u32")
def _add_with_carry(wave: Wave, step: Instruction) -> None:
    left, right = (wave.read(source).astype(np.int64) for source in step.operands[1:])
    exact = left + right + wave.scc if step.opcode == "s_addc_u32" else left - right - wave.scc
    wave.write(step.operands[0], exact.astype(U32))
    wave.set_scc(exact >> 32 != 0)


@instruction("s_cselect_b32", "s_cselect_b64")
def _select(wave: Wave, step: Instruction) -> None:
    sources = (wave.read(source, TYPES[step.opcode[-3:]]) for source in step.operands[1:])
    wave.write(step.operands[0], np.where(wave.scc, *sources))


@instruction("s_movk_i32", "s_addk_i32", "s_mulk_i32")
def _with_short_constant(wave: Wave, step: Instruction) -> None:
    target = step.operands[0]
    old, constant = wave.read(target, I32).astype(np.int64), wave.read(step.operands[1], I16).astype(np.int64)
    exact = {"s_movk_i32": constant, "s_addk_i32": old + constant, "s_mulk_i32": old * constant}[step.opcode]
    wave.write(target, exact.astype(I32))
    if step.opcode == "s_addk_i32":
        wave.set_scc(exact != exact.astype(I32))


_CONDITIONS = COMPARISONS | {"lg": COMPARISONS["ne"]}


@instruction(*(f"s_{form}_{name}_{kind}" for form in ("cmp", "cmpk") for name in _CONDITIONS for kind in TYPES))
def _compare(wave: Wave, step: Instruction) -> None:
    _, form, name, kind = step.opcode.split("_")
    second = TYPES[kind] if form == "cmp" else I16 if kind == "i32" else U16
    wave.set_scc(_CONDITIONS[name](wave.read(step.operands[0], TYPES[kind]), wave.read(step.operands[1], second)))


@instruction("s_bitcmp0_b32", "s_bitcmp1_b32", "s_bitcmp0_b64", "s_bitcmp1_b64")
def _test_bit(wave: Wave, step: Instruction) -> None:
    shifted = numbers.shift_right(wave.read(step.operands[0], TYPES[step.opcode[-3:]]), wave.read(step.operands[1]))
    wave.set_scc(shifted & 1 == int(step.opcode[-5]))


@instruction("s_bitset0_b32", "s_bitset1_b32")
def _set_bit(wave: Wave, step: Instruction) -> None:
    old, index = map(wave.read, step.operands)
    bit = numbers.shift_left(np.ones_like(index), index)
    wave.write(step.operands[0], old | bit if step.opcode == "s_bitset1_b32" else old & ~bit)


@instruction(*(f"s_{stem}_saveexec_b64" for stem in _BITWISE))
def _save_exec(wave: Wave, step: Instruction) -> None:
    old = wave.read(EXEC, U64)
    new = _BITWISE[step.opcode.split("_")[1]](wave.read(step.operands[1], U64), old)
    wave.write(step.operands[0], old)
    wave.write(EXEC, new)
    wave.set_scc(new != 0)
