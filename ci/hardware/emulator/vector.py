"""The vector unit's instructions that work on each lane alone."""

import functools
from collections.abc import Callable

import numpy as np

from . import numbers, operands
from .assembly import Instruction
from .faults import UnknownInstruction
from .numbers import fma, larger, low_24, pair, shift_left, shift_right, smaller
from .table import COMPARISONS, instruction
from .wave import F16, F32, I32, I64, LANE, TYPES, U16, U32, U64, Wave, as_bits

Function = Callable[..., np.ndarray]

_LANES_BELOW = (np.uint64(1) << LANE.astype(U64)) - np.uint64(1)


def _define(opcode: str, sources: str, function: Function, clamps: bool = False) -> None:
    """`sources` names their types. With `clamps`, the `clamp` modifier makes an integer result saturate."""
    dtypes = [TYPES[name] for name in sources.split()]
    # Only the 16-bit instructions that came with op_sel leave the other half of their target alone.
    selects_halves = len(dtypes) == 3 and dtypes[0].itemsize == 2
    extra = ["op_sel"] * (selects_halves or opcode == "v_pack_b32_f16") + ["clamp"] * clamps

    @instruction(opcode, modifiers=(*operands.MODIFIERS, *extra))
    def execute(wave: Wave, step: Instruction) -> None:
        values = operands.sources(wave, step, step.operands[1:], dtypes)
        if "clamp" in step.modifiers:
            result = numbers.to_integer(function(*(value.astype(I64) for value in values)), dtypes[0])
        else:
            result = function(*values)
        operands.deliver(wave, step, result, selects_halves and result.itemsize == 2)


def _family(stem: str, types: str, count: int, function: Function, clamps: bool = False) -> None:
    """Instructions whose `count` sources all have the type that ends their name."""
    for name in types.split():
        _define(f"v_{stem}_{name}", f"{name} " * count, function, clamps)


def _permute_bytes(high: np.ndarray, low: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    both, result = pair(low, high), np.uint32(0)
    for first in range(0, 32, 8):
        selector = selectors >> first & 0xFF
        if ((selector > 7) & (selector < 12)).all():
            raise UnknownInstruction("a selector of sign bits")
        byte = shift_right(both, 8 * selector).astype(U32) & 0xFF
        result = result | np.where(selector < 8, byte, (selector > 12) * np.uint32(0xFF)) << first
    return result


for _stem in ("mov", "accvgpr_mov", "accvgpr_read", "accvgpr_write"):
    _family(_stem, "b32", 1, lambda a: a)
_family("mov", "b64", 1, lambda a: a)

_family("not", "b32", 1, np.invert)
_family("and", "b32", 2, np.bitwise_and)
_family("or", "b32", 2, np.bitwise_or)
_family("xor", "b32", 2, np.bitwise_xor)
_family("xnor", "b32", 2, lambda a, b: ~(a ^ b))
_family("or3", "b32", 3, lambda a, b, c: a | b | c)
_family("and_or", "b32", 3, lambda a, b, c: a & b | c)
_family("bfi", "b32", 3, lambda a, b, c: a & b | ~a & c)
_family("bfe", "u32 i32", 3, lambda a, b, c: numbers.bit_field(a, b, c & 31))
_family("bfrev", "b32", 1, numbers.reverse_bits)
_family("perm", "b32", 3, _permute_bytes)
_family("alignbit", "b32", 3, lambda a, b, c: shift_right(pair(b, a), c & 31).astype(U32))
_family("ffbh", "u32", 1, numbers.leading_zeros)
_family("ffbl", "b32", 1, numbers.lowest_bit)
_family("bcnt_u32", "b32", 2, lambda a, b: numbers.count_bits(a) + b)
_family("mbcnt_lo_u32", "b32", 2, lambda a, b: numbers.count_bits(a & _LANES_BELOW) + b)
_family("mbcnt_hi_u32", "b32", 2, lambda a, b: numbers.count_bits(a & _LANES_BELOW >> 32) + b)
for _bits in (16, 32, 64):
    _amount = f"u{min(_bits, 32)}"
    _define(f"v_lshlrev_b{_bits}", f"{_amount} u{_bits}", lambda a, b: shift_left(b, a))
    _define(f"v_lshrrev_b{_bits}", f"{_amount} u{_bits}", lambda a, b: shift_right(b, a))
    _define(f"v_ashrrev_i{_bits}", f"{_amount} i{_bits}", lambda a, b: shift_right(b, a))

_family("add", "u16 u32 i32", 2, np.add, clamps=True)
_family("sub", "u16 u32 i32", 2, np.subtract, clamps=True)
_family("subrev", "u16 u32", 2, lambda a, b: b - a, clamps=True)
_family("add3", "u32", 3, lambda a, b, c: a + b + c)
_family("xad", "u32", 3, lambda a, b, c: (a ^ b) + c)
_family("lshl_or", "b32", 3, lambda a, b, c: shift_left(a, b) | c)
_family("lshl_add", "u32", 3, lambda a, b, c: shift_left(a, b) + c)
_family("add_lshl", "u32", 3, lambda a, b, c: shift_left(a + b, c))
_define("v_lshl_add_u64", "u64 u32 u64", lambda a, b, c: shift_left(a, b & 7) + c)
_family("mul_lo", "u16 u32", 2, np.multiply)
_family("mul_hi", "u32 i32", 2, numbers.multiply_high)
_family("mad_legacy", "u16", 3, lambda a, b, c: (a * b + c).astype(U32))
_family("mad", "u16", 3, lambda a, b, c: a * b + c)
for _kind in "ui":
    _two = f"{_kind}32 {_kind}32"
    _define(f"v_mul_{_kind}32_{_kind}24", _two, lambda a, b: low_24(a) * low_24(b))
    _define(f"v_mul_hi_{_kind}32_{_kind}24", _two, lambda a, b: numbers.multiply_high(low_24(a), low_24(b)))
    _define(f"v_mad_{_kind}32_{_kind}24", f"{_two} {_kind}32", lambda a, b, c: low_24(a) * low_24(b) + c)

_ORDERED = "u16 i16 u32 i32 f16 f32"
_family("max", _ORDERED, 2, larger)
_family("min", _ORDERED, 2, smaller)
_family("max3", _ORDERED, 3, lambda a, b, c: larger(larger(a, b), c))
_family("min3", _ORDERED, 3, lambda a, b, c: smaller(smaller(a, b), c))
_family("med3", "u32 i32 f32", 3, numbers.median)
_family("maximum3", "f32", 3, lambda a, b, c: np.maximum(np.maximum(a, b), c))
_family("minimum3", "f32", 3, lambda a, b, c: np.minimum(np.minimum(a, b), c))

_family("add", "f16 f32 f64", 2, np.add)
_family("sub", "f16 f32", 2, np.subtract)
_family("subrev", "f16 f32", 2, lambda a, b: b - a)
_family("mul", "f16 f32 f64", 2, np.multiply)
for _stem in ("fma", "fmaak", "fmamk", "div_fmas"):
    _family(_stem, "f32", 3, fma)
_family("div_fixup", "f32", 3, lambda _, divisor, dividend: dividend / divisor)  # the last step of a division
_family("exp", "f32", 1, lambda a: numbers.flush(np.exp2(a)))
_family("log", "f32", 1, lambda a: np.log2(numbers.flush(a)))
_family("sqrt", "f32", 1, lambda a: np.sqrt(numbers.flush(a)))
for _stem in ("rcp", "rcp_iflag"):
    _family(_stem, "f32", 1, lambda a: numbers.flush(1 / numbers.flush(a)))
for _stem, _rounding in {"trunc": np.trunc, "floor": np.floor, "ceil": np.ceil, "rndne": np.rint}.items():
    _family(_stem, "f32 f64", 1, _rounding)
_define("v_ldexp_f32", "f32 i32", np.ldexp)
_define("v_ldexp_f64", "f64 i32", np.ldexp)

_family("cvt_f32", "u32 i32 f16 f64", 1, lambda a: a.astype(F32))
_family("cvt_f16", "f32 u16 i16", 1, lambda a: a.astype(F16))
_family("cvt_f64", "f32 u32 i32", 1, lambda a: a.astype(np.float64))
_family("cvt_u32", "f32 f64", 1, lambda a: numbers.to_integer(a, U32))
_family("cvt_i32", "f32 f64", 1, lambda a: numbers.to_integer(a, I32))
_family("cvt_pk_f16", "f32", 2, lambda a, b: pair(a.astype(F16), b.astype(F16)))
_family("cvt_pkrtz_f16", "f32", 2, lambda a, b: pair(*map(numbers.to_f16_toward_zero, (a, b))))
_family("cvt_pk_bf16", "f32", 2, lambda a, b: numbers.to_bf16_bits(a) | numbers.to_bf16_bits(b) << 16)
_family("pack_b32", "f16", 2, pair)
_define("v_cvt_f32_bf16", "u16", numbers.from_bf16_bits)
for _byte in range(4):
    _define(f"v_cvt_f32_ubyte{_byte}", "u32", lambda a, first=8 * _byte: (a >> first & 0xFF).astype(F32))


@instruction("v_cvt_f32_fp8", "v_cvt_pk_f32_fp8", modifiers=["src0_sel"])
def _from_fp8(wave: Wave, step: Instruction) -> None:
    (codes,), values = operands.sources(wave, step, step.operands[1:], [U32]), numbers.fp8_values(wave.arch)
    low, high = values[codes & 0xFF], values[codes >> 8 & 0xFF]
    wave.write(step.operands[0], pair(low, high) if "_pk_" in step.opcode else low)


@instruction("v_cvt_scalef32_pk_f16_fp8", "v_cvt_scalef32_pk_f32_fp8", modifiers=["op_sel"])
def _from_scaled_fp8(wave: Wave, step: Instruction) -> None:
    codes, scale = operands.sources(wave, step, step.operands[1:], [U32, U32])
    power, dtype = (scale & 0x7F800000).view(F32), TYPES[step.opcode.split("_")[-2]]
    values = ((numbers.fp8_values(wave.arch)[codes >> first & 0xFF] * power).astype(dtype) for first in (0, 8))
    wave.write(step.operands[0], pair(*values))


@instruction("v_cvt_scalef32_pk_fp8_f32", modifiers=["op_sel"])
def _to_scaled_fp8(wave: Wave, step: Instruction) -> None:
    low, high, scale = operands.sources(wave, step, step.operands[1:], [F32, F32, U32])
    codes = (numbers.to_e4m3_bits(value / (scale & 0x7F800000).view(F32), wave.saturates) for value in (low, high))
    operands.deliver(wave, step, next(codes).astype(U16) | next(codes).astype(U16) << 8, keeps_other_half=True)


@instruction("v_fmac_f32", "v_fmac_f64")
def _accumulate(wave: Wave, step: Instruction) -> None:
    total, left, right = (wave.read(operand, TYPES[step.opcode[-3:]]) for operand in step.operands)
    wave.write(step.operands[0], fma(left, right, total))


@instruction("v_div_scale_f32")
def _start_division(wave: Wave, step: Instruction) -> None:
    """`v_div_fixup_f32` does the whole division here, so the steps before it need no scaling."""
    wave.write(step.operands[0], wave.read(step.operands[2]))
    wave.write_mask(step.operands[1], np.False_)


@instruction("v_cndmask_b32", modifiers=operands.MODIFIERS)
def _select(wave: Wave, step: Instruction) -> None:
    otherwise, chosen = operands.sources(wave, step, step.operands[1:3], [U32, U32])
    operands.deliver(wave, step, np.where(wave.read_mask(step.operands[3]), chosen, otherwise))


@instruction("v_bitop3_b32", "v_bitop3_b16", modifiers=["bitop3"])
def _truth_table(wave: Wave, step: Instruction) -> None:
    dtype = TYPES[step.opcode[-3:]]
    a, b, c = (wave.read(source, dtype) for source in step.operands[1:])
    rows = [row for row in range(8) if step.modifiers.get("bitop3", 0) >> row & 1]
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
    operands.deliver(wave, step, functools.reduce(np.bitwise_or, terms, np.zeros_like(a)), dtype == U16)


@instruction(
    *(f"v_{stem}_co_u32" for stem in ("add", "sub", "subrev", "addc", "subb", "subbrev")),
    modifiers=["src0_sel", "src1_sel", "dst_sel", "dst_unused"],
)
def _add_with_carry(wave: Wave, step: Instruction) -> None:
    left, right = (value.astype(I64) for value in operands.sources(wave, step, step.operands[2:4], [U32, U32]))
    left, right = (right, left) if "rev" in step.opcode else (left, right)
    if len(step.operands) == 5:
        right = right + wave.read_mask(step.operands[4])
    exact = left + right if step.opcode.startswith("v_add") else left - right
    operands.deliver(wave, step, exact.astype(U32))
    wave.write_mask(step.operands[1], exact >> 32 != 0)


@instruction("v_mad_u64_u32", "v_mad_i64_i32")
def _multiply_wide(wave: Wave, step: Instruction) -> None:
    target, carry, left, right, addend = step.operands
    factors = (numbers.widen(wave.read(factor, TYPES[step.opcode[-3:]])) for factor in (left, right))
    product = as_bits(np.multiply(*factors))
    total = product + wave.read(addend, U64)
    wave.write(target, total)
    wave.write_mask(carry, total < product)


_FLOAT_COMPARISONS = COMPARISONS | {"lg": lambda a, b: (a < b) | (a > b), "o": lambda a, b: (a == a) & (b == b)}
_NEGATIONS = {f"n{name}": name for name in _FLOAT_COMPARISONS} | {"u": "o"}


@instruction(
    *(f"v_cmp_{name}_{kind}" for name in (*_FLOAT_COMPARISONS, *_NEGATIONS) for kind in TYPES),
    modifiers=["src0_sel", "src1_sel"],
)
def _compare(wave: Wave, step: Instruction) -> None:
    _, _, name, kind = step.opcode.split("_")
    values = operands.sources(wave, step, step.operands[1:], [TYPES[kind]] * 2)
    holds = ~_FLOAT_COMPARISONS[_NEGATIONS[name]](*values) if name in _NEGATIONS else _FLOAT_COMPARISONS[name](*values)
    wave.write_mask(step.operands[0], holds)


@instruction("v_cmp_class_f32")
def _classify(wave: Wave, step: Instruction) -> None:
    """The mask's bits are: signalling NaN, quiet NaN, then -inf, -normal, -subnormal, -0, and back up to +inf."""
    value = wave.read(step.operands[1], F32)
    size = (value != 0).astype(U32) + (abs(value) >= np.finfo(F32).tiny) + np.isinf(value)
    kind = np.where(np.isnan(value), as_bits(value) >> 22 & 1, np.where(np.signbit(value), 5 - size, 6 + size))
    wave.write_mask(step.operands[0], wave.read(step.operands[2]) >> kind & 1 != 0)
