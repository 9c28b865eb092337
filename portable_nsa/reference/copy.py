"""Copies rows and keys between caches, and converts them with the least loss that the two layouts allow."""

from typing import Any

import torch
from torch import Tensor

from ..cache import Cache
from ..contract.formats import INDEX_FORMATS, LATENT_FORMATS, SCALE_TILE, Layout
from ..inputs import arguments
from . import formats

_ROWS_AT_ONCE = 1 << 14  # in fp32
_MANTISSA = (1 << 23) - 1


def keeps_bytes(cache: Cache, source: Cache) -> bool:
    """Whether each row and key has the same bytes in both. Page sizes and shuffles only place those bytes."""
    ours, theirs = cache.layout, source.layout
    rows = cache.latent is None or (_same_rows(ours, theirs) and not _may_break_promise(cache, source))
    return rows and (cache.index is None or _same_keys(ours, theirs))


def copy(cache: Cache, source: Cache, src: Tensor, dst: Tensor) -> None:
    """The slots are int64 on the host and inside their caches. Everything is read before anything is written."""
    if not len(src):
        return
    staged = _stage(cache, source, arguments.on_device("src_slots", src, source.device))
    dst = arguments.on_device("dst_slots", dst, cache.device)
    for own in torch.arange(len(dst), device=cache.device).split(_ROWS_AT_ONCE):
        if cache.latent is not None:
            _copy_rows(cache, dst[own], staged, own)
        if cache.index is not None:
            _copy_keys(cache, dst[own], staged, own)


def _stage(cache: Cache, source: Cache, slots: Tensor) -> Cache:
    """The source's bytes on the cache's device, in pages of one. They travel before they are widened."""
    layout, rows, keys = source.layout, None, None
    if cache.latent is not None:
        rows = arguments.on_device("source", _read(source, source._fields()[:1], slots), cache.device)
    if cache.index is not None:
        keys = arguments.on_device("source", _read(source, source._index_fields(), slots), cache.device)
    names = {"latent_format": layout.latent_format or "plain", "index_format": "fp8" if _fp8_keys(layout) else "plain"}
    described: dict[str, Any] = {**layout._asdict(), **names, "page_size": 1}
    return Cache(source.config, rows, keys, power_of_two_scales=source.power_of_two_scales, **described)


def _copy_rows(cache: Cache, dst: Tensor, staged: Cache, src: Tensor) -> None:
    ours, theirs, dim = cache.layout, staged.layout, cache.config.latent_dim
    same, field = _same_rows(ours, theirs), cache._fields()[:1]
    keeps_codes = same or ours.latent_format == theirs.latent_format == "fp8"
    if not keeps_codes or _may_break_promise(cache, staged):
        values = formats.read_latent(staged, src)
        values = _as_plain(values, ours) if ours.latent_format == "plain" else values
        formats.write_latent(cache, dst, values[:, :dim], values[:, dim:])
    if keeps_codes:
        rows = _read(staged, staged._fields()[:1], src)
        if not same:
            _change_flavour(rows, dim, SCALE_TILE, theirs.fp8, ours.fp8)
        if _may_break_promise(cache, staged):  # a row with a free scale stays as it was quantised above
            free = (_scales(rows, dim, SCALE_TILE).view(torch.int32) & _MANTISSA).any(1, keepdim=True)
            rows = torch.where(free, _read(cache, field, dst), rows)
        _write(cache, field, dst, rows)


def _copy_keys(cache: Cache, dst: Tensor, staged: Cache, src: Tensor) -> None:
    ours, theirs, dim = cache.layout, staged.layout, cache.config.index_dim
    keys = _read(staged, staged._index_fields(), src)
    if _same_keys(ours, theirs):
        pass
    elif _fp8_keys(ours) and _fp8_keys(theirs) and ours.hadamard == theirs.hadamard:
        _change_flavour(keys, dim, dim, theirs.fp8, ours.fp8)
    else:
        # Plain keys stay in their dtype, so that they are rounded as `store` rounds them.
        values = formats.read_index(staged, src) if _fp8_keys(theirs) else keys
        values = formats.hadamard(values) if theirs.hadamard else values  # it is its own inverse
        formats.write_index(cache, dst, values if _fp8_keys(ours) else _as_plain(values, ours))
        return
    _write(cache, cache._index_fields(), dst, keys)


def _change_flavour(rows: Tensor, dim: int, tile: int, old: torch.dtype, new: torch.dtype) -> None:
    """In place, on rows that start with `dim` codes and then a scale for each `tile` of them.

    The flavours' ranges are about a factor of two apart. The scale takes that, so that nothing is rounded again.
    """
    values, limit = formats.widen(rows[:, :dim], old).unflatten(1, (-1, tile)), torch.finfo(new).max
    amax = values.abs().amax(2)
    halved = (amax > 0) & (2 * amax <= limit) & (torch.finfo(old).max < limit)
    factors = torch.where(amax > limit, 2.0, torch.where(halved, 0.5, 1.0))
    rows[:, :dim] = formats.saturate(values / factors[..., None], new).flatten(1)
    _scales(rows, dim, tile).mul_(factors)


def _scales(rows: Tensor, dim: int, tile: int) -> Tensor:
    return rows[:, dim : dim + 4 * (dim // tile)].view(torch.float32)


def _as_plain(values: Tensor, layout: Layout) -> Tensor:
    assert layout.dtype is not None
    limit = torch.finfo(layout.dtype).max
    return values.float().clamp(-limit, limit).to(layout.dtype)


def _read(cache: Cache, fields: list[Tensor], slots: Tensor) -> Tensor:
    """[slots, elements]: the fields side by side, in new memory."""
    parts = [field[formats._address(cache, field, slots)].flatten(1) for field in fields]
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def _write(cache: Cache, fields: list[Tensor], slots: Tensor, rows: Tensor) -> None:
    for field, part in zip(fields, rows.split([field[0, 0, 0].numel() for field in fields], dim=1), strict=True):
        field[formats._address(cache, field, slots)] = part.unflatten(1, field.shape[3:])


def _same_rows(ours: Layout, theirs: Layout) -> bool:
    if ours.latent_format is None or ours.latent_format != theirs.latent_format:
        return False
    return ours.fp8 == theirs.fp8 if LATENT_FORMATS[ours.latent_format].fp8 else ours.dtype == theirs.dtype


def _same_keys(ours: Layout, theirs: Layout) -> bool:
    if _fp8_keys(ours) and _fp8_keys(theirs):
        return (ours.fp8, ours.hadamard) == (theirs.fp8, theirs.hadamard)
    return ours.index_format == theirs.index_format and ours.dtype == theirs.dtype


def _may_break_promise(cache: Cache, source: Cache) -> bool:
    return cache.layout.latent_format == "fp8" and cache.power_of_two_scales and not source.power_of_two_scales


def _fp8_keys(layout: Layout) -> bool:
    return layout.index_format is not None and INDEX_FORMATS[layout.index_format].fp8
