"""The pool of cache rows and index keys that all workloads read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..cache import Cache
from ..config import Config
from ..reference import formats
from .workloads import PAGE_SIZE, Workload

GPU_PAGES = 1 << 17  # 8M slots: more than any workload, and far more than any L2
_LATENT_PERIOD = 251  # distinct pages of latent rows; a prime, so that a wrong address finds other values
_CHUNK_PAGES = 1 << 13
_KEPT = 3  # tensors: all of one workload's, or those of the reference workloads together
_PAGE_WEIGHT = 1.5  # of the vector that a page's keys have in common, against their own
_RARE = 3.1  # one Gaussian value in a thousand is larger


class SharedCaches:
    """Caches full of random rows, filled at first use and shared by all workloads. Its pages are of 64 tokens."""

    def __init__(self, device: torch.device, pages: int = GPU_PAGES) -> None:
        self.device, self.pages = device, pages
        self.generator = torch.Generator(device).manual_seed(0)
        self._filled: dict[tuple[Any, ...], Tensor] = {}

    def randn(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self.generator)

    def cache(self, config: Config, latent_format: str) -> Cache:
        """With Gaussian fp8 keys, for bf16 inputs. A page holds 64 keys, however many tokens they stand for."""
        return self._cache(config, latent_format)

    def cache_for(self, workload: Workload) -> Cache:
        given, changes = (workload.config, workload.latent_format), workload.changed("keys", "index_format", "dtype")
        return self._cache(*given, **changes) if changes else self.cache(*given)

    def window(self, config: Config, latent_format: str) -> Cache:
        """Other rows, one for each token, in pages of as many tokens as `cache` has."""
        size = PAGE_SIZE * config.ratio
        latent = self._rows(config, latent_format, torch.bfloat16, "window", size, config.ratio)
        return _wrap(config.sliding, latent, None, size, latent_format, "plain", torch.bfloat16)

    def _cache(
        self,
        config: Config,
        latent_format: str,
        *,
        keys: str = "gaussian",
        index_format: str = "fp8",
        dtype: torch.dtype = torch.bfloat16,
    ) -> Cache:
        index = self._shared(self._fill_index, config.index_dim, keys, dtype if index_format == "plain" else None)
        latent = self._rows(config, latent_format, dtype, "picked", PAGE_SIZE * config.pool, config.ratio)
        return _wrap(config, latent, index[: len(latent)], PAGE_SIZE * config.ratio, latent_format, index_format, dtype)

    def _rows(self, config: Config, latent_format: str, dtype: torch.dtype, use: str, size: int, ratio: int) -> Tensor:
        stored = dtype if latent_format == "plain" else torch.bfloat16
        rows = self._shared(self._fill_latent, config.latent_dim, config.rope_dim, latent_format, stored, use)
        return rows.flatten(0, 1)[: self.pages // ratio * size].unflatten(0, (-1, size))

    def _shared(self, fill: Callable[..., Tensor], *kind: Any) -> Tensor:
        tensor = self._filled.pop(kind, None)
        if len(self._filled) == _KEPT:
            del self._filled[next(iter(self._filled))]
        self._filled[kind] = fill(*kind) if tensor is None else tensor
        return self._filled[kind]

    def _fill_index(self, dim: int, keys: str, plain: torch.dtype | None) -> Tensor:
        """Gaussian keys never repeat, since ties would change top-k's work. They need no rotation."""
        self.generator.manual_seed(0)
        config = Config(1, 1, 1, index_dim=dim)
        stored: dict[str, Any] = {"index_format": "plain", "dtype": plain} if plain else {}
        sample = Cache.allocate(config, 1, device=self.device, **stored)
        assert sample.index is not None
        index = sample.index.new_empty(self.pages, *sample.index.shape[1:])
        for pages in index.split(_CHUNK_PAGES):
            values = self.randn(len(pages), PAGE_SIZE, dim)
            if keys == "neighbours":
                values += _PAGE_WEIGHT * self.randn(len(pages), 1, dim)
            elif keys == "plateau":
                values *= self.randn(len(pages), PAGE_SIZE, 1) > _RARE
            if plain:
                pages.copy_(values)
            else:
                codes, scales = formats.quantise(values, sample.layout.fp8)
                torch.cat([codes.flatten(1), scales.view(torch.uint8)], dim=1, out=pages)
        return index

    def _fill_latent(self, dim: int, rope_dim: int, latent_format: str, dtype: torch.dtype, use: str) -> Tensor:
        config, pages = Config(1, 1, 1, latent_dim=dim, rope_dim=rope_dim), min(self.pages, _LATENT_PERIOD)
        period = Cache.allocate(config, pages, latent_format=latent_format, dtype=dtype, device=self.device)
        slots = torch.arange(period.num_slots, device=self.device)
        formats.write_latent(period, slots, *(self.randn(len(slots), n, dtype=dtype) for n in (dim, rope_dim)))
        assert period.latent is not None
        return torch.cat([period.latent] * -(-self.pages // pages))[: self.pages]


def _wrap(
    config: Config,
    latent: Tensor,
    index: Tensor | None,
    page_size: int,
    latent_format: str,
    index_format: str,
    dtype: torch.dtype,
) -> Cache:
    layout: dict[str, Any] = {"page_size": page_size, "latent_format": latent_format, "index_format": index_format}
    layout["dtype"] = None if dtype == torch.bfloat16 else dtype  # which decides the providers that are reported
    return Cache(config, latent, index, hadamard=True, fp8=None, power_of_two_scales=True, **layout)
