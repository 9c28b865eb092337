"""The operands of attention's matrix products: queries, and the cache's rows, both exact in 16 bits."""

import triton
import triton.language as tl

from . import fp8

FP16_PEAK = tl.constexpr(14)  # operands are scaled to reach 2 ** this, which leaves the most room below
_LEAST_SCALE = tl.constexpr(2.0**-60)  # keeps the sum of the bare weights finite


@triton.jit
def dims_of(way: tl.constexpr, TILE: tl.constexpr, WAYS: tl.constexpr) -> tl.tensor:
    return way // WAYS * TILE + tl.arange(0, TILE // WAYS) * WAYS + way % WAYS


@triton.jit
def load_query(starts: tl.tensor, real: tl.tensor, dims: tl.tensor, DIM: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """Those values of each head's query, along AXIS."""
    dims = tl.expand_dims(dims, 1 - AXIS)
    return tl.load(tl.expand_dims(starts, AXIS) + dims, tl.expand_dims(real, AXIS) & (dims < DIM), 0.0)


@triton.jit
def load_rope_query(
    q_rope: tl.tuple, token: tl.tensor, head: tl.tensor, real: tl.tensor, DIM: tl.constexpr, AXIS: tl.constexpr
) -> tl.tensor:
    return load_query(q_rope[0] + token * q_rope[1] + head * q_rope[2], real, tl.arange(0, width_of(DIM)), DIM, AXIS)


@triton.jit
def exponent_of(query: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """For each head, the fp32 exponent of the power of two that fitting its query to fp16 takes out."""
    largest = tl.max(query.to(tl.float32).to(tl.int32, bitcast=True) & 0x7F800000, AXIS, keep_dims=True)
    return tl.maximum((largest >> 23) - FP16_PEAK, 1)


@triton.jit
def to_fp16(query: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return (query.to(tl.float32) * ((254 - exponent) << 23).to(tl.float32, bitcast=True)).to(tl.float16)


@triton.jit
def dot(rows: tl.tensor, by_head: tl.tensor, sums: tl.tensor, KEY_AXIS: tl.constexpr) -> tl.tensor:
    """`rows @ by_head + sums`, where all but `rows` are transposed if heads are the product's rows."""
    return tl.dot(by_head, tl.trans(rows), sums) if KEY_AXIS else tl.dot(rows, by_head, sums)


@triton.jit
def fetch(
    pages: tl.tuple,
    slot: tl.tensor,
    stand_in: tl.tensor,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    WAYS: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    CACHE_PAGE: tl.constexpr,
    FORMAT: tl.constexpr,
    FOLDED: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple, tl.tensor, tl.tensor]:
    """The slots' rows as stored: the tiles, any scales, the rotary part, and each row's largest scale.

    A negative slot gives zeros. With `stand_in` it gives that slot's row, and the tiles are read as columns.
    """
    latent, page_stride, row_stride = pages
    if stand_in is not None:
        slot = tl.where(slot >= 0, slot, stand_in)
    picked = slot >= 0 if stand_in is None else tl.full(slot.shape, True, tl.int1)
    if CACHE_PAGE == 0:
        row = latent + slot.to(tl.int64) * row_stride
    else:
        row = latent + (slot // CACHE_PAGE).to(tl.int64) * page_stride + (slot % CACHE_PAGE).to(tl.int64) * row_stride
    tiles, scales, rope_row = (), (), row + DIM
    for tile in tl.static_range((DIM + TILE - 1) // TILE):
        start = (row + tile * TILE).to(tl.pointer_type(tl.uint16)) if WAYS == 2 else row + tile * TILE
        if stand_in is None:
            tiles += (_values(start, picked, (DIM - tile * TILE) // WAYS, TILE // WAYS),)
        else:
            dims = tl.arange(0, TILE)[:, None]
            tiles += (tl.trans(tl.load(start[None, :] + dims, dims < DIM - tile * TILE, 0)),)
        if FORMAT == "fp8":
            scales += (tl.load(rope_row.to(tl.pointer_type(tl.float32)) + tile, picked, 0.0),)
    largest = largest_of(scales)
    if FOLDED:  # by a load of its own, or Triton would load every scale again in the layout of the logits
        largest = tl.max(_values(rope_row.to(tl.pointer_type(tl.float32)), picked, DIM // TILE, 4), 1)
        largest = tl.maximum(largest, _LEAST_SCALE)
    if FORMAT == "fp8":
        rope_row = (rope_row + DIM // TILE * 4).to(tl.pointer_type(tl.bfloat16))
    return tiles, scales, _values(rope_row, picked, ROPE_DIM, width_of(ROPE_DIM)), largest


@triton.constexpr_function
def width_of(size: int) -> int:
    return 1 << (max(size, 16) - 1).bit_length()


@triton.jit
def largest_of(scales: tl.tuple) -> tl.tensor:
    largest = _LEAST_SCALE
    for tile in tl.static_range(len(scales)):
        largest = tl.maximum(largest, scales[tile])
    return largest


@triton.jit
def larger(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """One instruction on gfx950, where a maximum that skips NaN takes three."""
    return tl.maximum(left, right, tl.PropagateNan.ALL)


@triton.jit
def raised(base: tl.tensor, peak: tl.tensor, ROOM: tl.constexpr) -> tl.tensor:
    """The softmax's base, such that the logit `peak` weighs at most 2 ** ROOM."""
    # So large a logit leaves no bits for the room below it, and rounding could double that.
    return tl.maximum(base, tl.where(tl.abs(peak) < 2.0**20, peak - ROOM, peak))


@triton.jit
def inverse(scales: tl.tensor, POWERS_OF_TWO: tl.constexpr) -> tl.tensor:
    return (
        ((254 << 23) - scales.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True) if POWERS_OF_TWO else 1 / scales
    )


@triton.jit
def _values(rows: tl.tensor, picked: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + dims, picked[:, None] & (dims < DIM), 0)


@triton.jit
def widen(values: tl.tensor, FNUZ: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    return fp8.decode(values, FNUZ, NATIVE) if values.dtype == tl.uint8 else values


@triton.jit
def rope_dot(keys: tl.tensor, query: tl.tensor, KEY_AXIS: tl.constexpr) -> tl.tensor:
    """Keys times queries. Against bf16 keys, an fp16 query is the exact sum of two bf16."""
    if query.dtype == keys.dtype:
        dots = dot(keys, query, None, KEY_AXIS)
    else:
        high = query.to(tl.float32).to(tl.bfloat16)
        low = (query.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)
        dots = dot(keys, high, dot(keys, low, None, KEY_AXIS), KEY_AXIS)
    return dots
