"""Arithmetic on arrays, as the hardware defines it where NumPy's differs."""

import functools

import numpy as np
import torch

from .wave import F16, F32, U32, U64, as_bits

_FP8 = {"gfx950": torch.float8_e4m3fn, "gfx942": torch.float8_e4m3fnuz}


def shift_left(values: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    return values << (amounts & 8 * values.itemsize - 1).astype(values.dtype)


def shift_right(values: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    return values >> (amounts & 8 * values.itemsize - 1).astype(values.dtype)


def widen(values: np.ndarray) -> np.ndarray:
    return values.astype(f"{values.dtype.kind}8")


def multiply_high(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (widen(left) * widen(right) >> 32).astype(left.dtype)


def bit_field(values: np.ndarray, first: np.ndarray, width: np.ndarray) -> np.ndarray:
    """Sign-extended if `values` are signed."""
    bits = 8 * values.itemsize
    spare = np.where(width < bits, bits - width, 0).astype(values.dtype)
    return np.where(width == 0, 0, shift_right(values, first) << spare >> spare)


def low_24(values: np.ndarray) -> np.ndarray:
    return values << 8 >> 8


def reverse_bits(values: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(np.ascontiguousarray(values)[..., None].view(np.uint8), axis=-1, bitorder="little")
    return np.packbits(bits[..., ::-1], axis=-1, bitorder="little").view(values.dtype)[..., 0]


def count_bits(values: np.ndarray) -> np.ndarray:
    return np.bitwise_count(as_bits(values)).astype(U32)


def lowest_bit(values: np.ndarray) -> np.ndarray:
    """Its index, or -1."""
    return np.where(values == 0, 0xFFFFFFFF, count_bits((values & -values) - 1))


def leading_zeros(values: np.ndarray) -> np.ndarray:
    return lowest_bit(reverse_bits(values))


def fma(left: np.ndarray, right: np.ndarray, addend: np.ndarray) -> np.ndarray:
    return (left.astype(np.float64) * right + addend).astype(left.dtype)


def larger(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """It skips NaN, and puts 0.0 above -0.0."""
    return np.where(left == right, (as_bits(left) & as_bits(right)).view(left.dtype), np.fmax(left, right))


def smaller(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.where(left == right, (as_bits(left) | as_bits(right)).view(left.dtype), np.fmin(left, right))


def median(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> np.ndarray:
    """Beside a NaN, it is the least of the others."""
    middle = larger(smaller(first, second), smaller(larger(first, second), third))
    return np.where(
        np.isnan(first) | np.isnan(second) | np.isnan(third), smaller(smaller(first, second), third), middle
    )


def flush(values: np.ndarray) -> np.ndarray:
    """The transcendental unit has no subnormals."""
    return np.where(abs(values) < np.finfo(F32).tiny, values * 0, values)


def to_integer(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.nan_to_num(values.astype(np.float64)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def to_f16_toward_zero(values: np.ndarray) -> np.ndarray:
    nearest = values.astype(F16)
    return (as_bits(nearest) - (abs(nearest.astype(F32)) > abs(values))).view(F16)


def to_bf16_bits(values: np.ndarray) -> np.ndarray:
    bits = values.view(U32)
    return np.where(np.isnan(values), bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16


def to_e4m3_bits(values: np.ndarray, saturates: bool) -> np.ndarray:
    """What does not fit becomes NaN, or if it is finite and `saturates`, the largest value."""
    too_large = np.isinf(values) if saturates else abs(values) > 464
    fitted = np.where(too_large, np.nan, values.clip(-448, 448)).astype(F32)
    return torch.from_numpy(fitted).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


def from_bf16_bits(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(U32) << 16).view(F32)


@functools.cache
def fp8_values(arch: str) -> np.ndarray:
    """What each byte means. The two architectures differ."""
    return torch.arange(256, dtype=torch.uint8).view(_FP8[arch]).float().numpy()


def pair(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Two values as one of twice the width."""
    wide = U32 if low.itemsize == 2 else U64
    return as_bits(low).astype(wide) | as_bits(high).astype(wide) << 8 * low.itemsize
