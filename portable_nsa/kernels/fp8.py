"""Device functions for the fp8 formats. Encoding is integer arithmetic, so every device writes the same bytes."""

import triton
import triton.language as tl

from ..contract.formats import SHUFFLE_TILE
from ..reference.formats import AMAX_FLOOR, FP16_MAX, FP16_SLACK

_AMAX_FLOOR = tl.constexpr(AMAX_FLOOR)
_FP16_MAX, _FP16_SLACK = tl.constexpr(FP16_MAX), tl.constexpr(FP16_SLACK)
_SHUFFLE = tl.constexpr(SHUFFLE_TILE)
_INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def _limit_bits(FNUZ: tl.constexpr) -> tl.tensor:
    return tl.full((), 240.0 if FNUZ else 448.0, tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def encode(values: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """The bytes of the fp8 values nearest to fp32 `values`, ties to even, clamped to the finite range."""
    BIAS: tl.constexpr = 8 if FNUZ else 7
    bits = values.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, _limit_bits(FNUZ))
    normal = (size + (0x7FFFF - ((127 - BIAS) << 23)) + ((size >> 20) & 1)) >> 20
    # A float whose last place is fp8's least subnormal: adding it does the rounding.
    subnormal = (size.to(tl.float32, bitcast=True) + 2.0 ** (21 - BIAS)).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(size < ((128 - BIAS) << 23), subnormal, normal)
    sign = (bits >> 24) & 0x80
    is_nan = (bits & 0x7FFFFFFF) > _INFINITY_BITS
    if FNUZ:
        sign = tl.where(code == 0, 0, sign)  # it has no negative zero
    return tl.where(is_nan, 0x80 if FNUZ else sign | 0x7F, code | sign).to(tl.uint8)


@triton.jit
def quantise(rows: tl.tensor, FNUZ: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The bytes of fp32 `rows`, and for each innermost row the least power of two that brings it into range."""
    floor = tl.full((), _AMAX_FLOOR, tl.float32).to(tl.int32, bitcast=True)
    amax = tl.maximum(tl.max(rows.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1), floor)
    exponent = (amax - _limit_bits(FNUZ) + 0x7FFFFF) >> 23
    inverse = ((127 - exponent) << 23).to(tl.float32, bitcast=True)
    return encode(rows * tl.expand_dims(inverse, -1), FNUZ), ((127 + exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def as_native(codes: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    return codes.to(tl.float8e4b8 if FNUZ else tl.float8e4nv, bitcast=True)


@triton.jit
def decode(codes: tl.tensor, FNUZ: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """fp8 bytes as fp16, which holds each exactly."""
    if NATIVE:
        values = as_native(codes, FNUZ).to(tl.float16)
    else:
        wide = codes.to(tl.uint16)
        bits = ((wide & 0x7F) << 7) | ((wide & 0x80) << 8)
        is_nan = wide == 0x80 if FNUZ else (wide & 0x7F) == 0x7F
        values = tl.where(is_nan, 0x7E00, bits).to(tl.uint16).to(tl.float16, bitcast=True)
        values *= 128.0 if FNUZ else 256.0  # the difference of the exponents' biases
    return values


@triton.jit
def narrowed(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Attention's fp32 output as `dtype`. Quantising rounds fp16's largest values up to 2^16, which is past them."""
    if dtype == tl.float16:
        values = tl.where(tl.abs(values) < _FP16_SLACK, tl.clamp(values, -_FP16_MAX, _FP16_MAX), values)
    return values.to(dtype)


@triton.jit
def _butterflies(values: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    pairs = tl.reshape(values, (values.shape[0], values.shape[1] // (2 * STRIDE), 2, STRIDE))
    # A wrapping sum less one term is the other term: an exchange that needs no change of layout.
    bits = pairs.to(tl.int32, bitcast=True)
    partners = (tl.sum(bits, 2, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    signs = tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)
    return tl.reshape(partners + pairs * signs[None, None, :, None], values.shape)


@triton.jit
def quantise_index(rows: tl.tensor, HADAMARD: tl.constexpr, FNUZ: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Index keys or queries, [n, width], as the fp8 formats hold them. The rotation does the reference's sums."""
    values = rows.to(tl.float32)
    if HADAMARD:
        for step in tl.static_range(16):
            if (1 << step) < rows.shape[1]:
                values = _butterflies(values, 1 << step)
        values *= rows.shape[1] ** -0.5
        rounded = values.to(rows.dtype).to(tl.float32)
        values = tl.where(tl.abs(rounded) == float("inf"), values, rounded) if rows.dtype == tl.float16 else rounded
    return quantise(values, FNUZ)


@triton.jit
def key_bytes(offsets: tl.tensor, dims: tl.tensor, DIM: tl.constexpr, SHUFFLED: tl.constexpr) -> tl.tensor:
    """[offsets, dims]: where each value of an fp8 index key lies in its page."""
    if SHUFFLED:
        starts = offsets // _SHUFFLE * (_SHUFFLE * DIM) + offsets % _SHUFFLE * _SHUFFLE
        places = starts[:, None] + (dims // _SHUFFLE * (_SHUFFLE * _SHUFFLE) + dims % _SHUFFLE)[None, :]
    else:
        places = (offsets * DIM)[:, None] + dims[None, :]
    return places
