"""Encodes and decodes the cache formats."""

import functools

import torch
from torch import Tensor

from ..cache import Cache
from ..contract.formats import SCALE_TILE

AMAX_FLOOR = 1e-4
FP16_MAX, FP16_SLACK = 65504.0, 66000.0  # an output between the two is within 1% of the first


def hadamard(rows: Tensor) -> Tensor:
    """Rotates by the normalised Sylvester matrix in fp32, and rounds to the rows' dtype where that holds the value.

    Kernels give the same bits by doing the same sums: butterflies of stride 1, 2, 4, ..., then one multiplication.
    """
    values, width = rows.float(), rows.shape[-1]
    for step in range(width.bit_length() - 1):
        low, high = values.unflatten(-1, (-1, 2, 1 << step)).unbind(-2)
        values = torch.stack([low + high, low - high], dim=-2).flatten(-3)
    values = values * width**-0.5
    rounded = values.to(rows.dtype).float()
    return torch.where(rounded.isinf(), values, rounded)  # a rotation can carry fp16 values out of their range


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Attention's fp32 output as `dtype`. Quantising rounds fp16's largest values up to 2^16, which is past them."""
    if dtype == torch.float16:
        values = torch.where(values.abs() < FP16_SLACK, values.clamp(-FP16_MAX, FP16_MAX), values)
    return values.to(dtype)


def saturate(values: Tensor, fp8: torch.dtype) -> Tensor:
    """The bytes of the nearest fp8 values, ties to even, clamped to the finite range."""
    limit = torch.finfo(fp8).max
    return values.float().clamp(-limit, limit).to(fp8).view(torch.uint8)


def quantise(rows: Tensor, fp8: torch.dtype) -> tuple[Tensor, Tensor]:
    """fp8 bytes, and for each innermost row the least power of two that brings it into range."""
    values = rows.float()
    amax = values.abs().amax(-1, keepdim=True).clamp(min=AMAX_FLOOR)
    # Rounding up on the bits is exact, which ceil(log2(...)) in floating point is not.
    limit_bits = int(torch.tensor(torch.finfo(fp8).max, dtype=torch.float32, device="cpu").view(torch.int32))
    exponent = (amax.view(torch.int32) - limit_bits + 0x7FFFFF >> 23) + 127
    scales = (exponent << 23).view(torch.float32)
    return saturate(values / scales, fp8), scales.squeeze(-1)


def widen(codes: Tensor, fp8: torch.dtype) -> Tensor:
    """fp8 bytes as fp32."""
    return _code_values(fp8, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


@functools.cache
def _code_values(fp8: torch.dtype, device: torch.device) -> Tensor:
    # On a CPU a look-up is several times faster than torch's cast.
    return torch.arange(256, dtype=torch.uint8, device=device).view(fp8).float()


def quantise_index(cache: Cache, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Index keys or queries as the fp8 formats hold them."""
    return quantise(hadamard(rows) if cache.layout.hadamard else rows, cache.layout.fp8)


def write_latent(cache: Cache, slots: Tensor, nope: Tensor, rope: Tensor) -> None:
    layout = cache.layout
    if layout.latent_format == "fp8":
        codes, scales = quantise(nope.unflatten(-1, (-1, SCALE_TILE)), layout.fp8)
        rows = torch.cat([codes.flatten(1), _bytes(scales), _bytes(rope.bfloat16())], dim=1)
    else:
        rows = torch.cat([nope, rope], dim=1)
        rows = rows if layout.latent_format == "plain" else saturate(rows, layout.fp8)
    field = cache._fields()[0]
    field[_address(cache, field, slots)] = rows


def read_latent(cache: Cache, slots: Tensor) -> Tensor:
    """fp32 [n, latent_dim + rope_dim]."""
    layout, dim, field = cache.layout, cache.config.latent_dim, cache._fields()[0]
    rows = field[_address(cache, field, slots)]
    if layout.latent_format != "fp8":
        return rows.float() if layout.latent_format == "plain" else widen(rows, layout.fp8)
    tiles = dim // SCALE_TILE
    scales = rows.view(torch.float32)[:, dim // 4 : dim // 4 + tiles]
    rope = rows.view(torch.bfloat16)[:, dim // 2 + 2 * tiles :]
    nope = widen(rows[:, :dim], layout.fp8).unflatten(1, (tiles, SCALE_TILE)) * scales.unsqueeze(-1)
    return torch.cat([nope.flatten(1), rope.float()], dim=1)


def write_index(cache: Cache, slots: Tensor, keys: Tensor) -> None:
    parts = [keys]
    if cache.layout.index_format != "plain":
        codes, scales = quantise_index(cache, keys)
        parts = [codes, _bytes(scales.unsqueeze(-1))]
    for field, part in zip(cache._index_fields(), parts, strict=True):
        field[_address(cache, field, slots)] = part.reshape(len(slots), *field.shape[3:])


def read_index(cache: Cache, slots: Tensor) -> Tensor:
    """fp32 [n, index_dim], still rotated if the cache rotates."""
    keys, *scales = (field[_address(cache, field, slots)].flatten(1) for field in cache._index_fields())
    return widen(keys, cache.layout.fp8) * scales[0].view(torch.float32) if scales else keys.float()


def _address(cache: Cache, field: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    slots, tile = slots.long(), field.shape[2]
    return slots // cache.page_size, slots % cache.page_size // tile, slots % tile


def _bytes(values: Tensor) -> Tensor:
    if not values.numel():
        return values.new_empty(values.shape[0], values.shape[1] * values.element_size(), dtype=torch.uint8)
    return values.clone(memory_format=torch.contiguous_format).view(torch.uint8)
