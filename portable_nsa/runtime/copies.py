"""`Cache.copy_from`: its checks, and the choice between one launch and torch."""

import torch
from torch import Tensor

from ..cache import Cache
from ..devices import target
from ..errors import CapacityError, InputError
from ..inputs import arguments, overlaps
from ..reference import copy as reference
from . import providers

_GEOMETRY = {"latent": ("latent_dim", "rope_dim"), "index": ("index_dim",)}


def copy(cache: Cache, source: Cache, src_slots: arguments.Integers, dst_slots: arguments.Integers) -> None:
    _check_caches(cache, source)
    src = arguments.integers("src_slots", src_slots)
    dst = arguments.integers("dst_slots", dst_slots, length=len(src))
    if not len(src):
        return
    for name, slots, holder in (("src_slots", src, source), ("dst_slots", dst, cache)):
        if slots.is_cpu and (last := int(slots.max())) >= holder.num_slots:
            raise CapacityError(f"{name}: slot {last} needs a cache of {last + 1} slots, got {holder.num_slots}")
    if dst.is_cpu:
        _check_distinct(dst[src >= 0] if src.is_cpu else dst)
    with target.current(cache.device):
        if _is_one_launch(cache, source):
            from ..kernels import copy as kernel

            slots_there = (
                arguments.on_device(*each, cache.device) for each in (("src_slots", src), ("dst_slots", dst))
            )
            kernel.copy(cache, source, *slots_there)
        else:
            src, dst = src.cpu().long(), dst.cpu().long()
            real = (src >= 0) & (src < source.num_slots) & (dst >= 0) & (dst < cache.num_slots)
            _check_distinct(dst[real])
            with torch.inference_mode():  # the tensors may have been made in it
                reference.copy(cache, source, src[real], dst[real])


def _check_caches(cache: Cache, source: Cache) -> None:
    arguments.instance("source", source, Cache)
    for tensor, sizes in _GEOMETRY.items():
        if getattr(cache, tensor) is None:
            continue
        if getattr(source, tensor) is None:
            raise InputError(f"source: expected a cache that has the {tensor} tensor, as this one does, got {source}")
        for size in sizes:
            if (got := getattr(source.config, size)) != (expected := getattr(cache.config, size)):
                raise InputError(f"source: expected this cache's {size} of {expected}, got {got}")
    cache._check_unmoved()
    source._check_unmoved()


def _check_distinct(dst: Tensor) -> None:
    ordered = dst[dst >= 0].sort().values
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise InputError(f"dst_slots: expected each slot once, got {int(repeated[0])} again")


def _is_one_launch(cache: Cache, source: Cache) -> bool:
    """The kernel copies bytes, and writes while it still reads."""
    card = target.of(cache.device)
    if source.device != cache.device or card.vendor == "cpu" or not reference.keeps_bytes(cache, source):
        return False
    ours, theirs = ([p for p in (each.latent_pages, each.index_pages) if p is not None] for each in (cache, source))
    if any(overlaps.between(written, read) for written in ours for read in theirs):
        return False
    portable = providers.find("portable")
    return portable is not None and not isinstance(providers.load(portable, card), str)


Cache._copy = copy
