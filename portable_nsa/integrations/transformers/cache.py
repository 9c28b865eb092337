"""The paged cache that stands behind a transformers `Cache` object."""

import dataclasses
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

import portable_nsa as nsa

PAGE_SIZE = 64


@dataclasses.dataclass(frozen=True)
class Formats:
    config: nsa.Config
    latent_format: str
    index_format: str

    def allocate(self, pages: int, has_index: bool, device: torch.device, dtype: torch.dtype) -> nsa.Cache:
        formats: dict[str, Any] = {"latent_format": self.latent_format, "index_format": self.index_format}
        cache = nsa.Cache.allocate(self.config, pages, page_size=PAGE_SIZE, dtype=dtype, device=device, **formats)
        return cache if has_index else self.wrap(cache.latent, None)

    def wrap(self, latent: Tensor | None, index: Tensor | None) -> nsa.Cache:
        formats: dict[str, Any] = {"latent_format": self.latent_format, "index_format": self.index_format}
        return nsa.Cache.wrap(self.config, latent, index, page_size=PAGE_SIZE, hadamard=True, **formats)


class PagedLayer(CacheLayerMixin):
    """One layer's rows. Sequence `b` owns the pages from `b * width` on, and holds its real tokens only.

    transformers counts padding as part of a sequence, so `mask` remembers which of its columns were real.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, formats: Formats, has_index: bool) -> None:
        super().__init__()
        self.formats, self._has_index = formats, has_index
        self.reset()

    def reset(self) -> None:
        self.mask = torch.ones(0, 0, dtype=torch.bool)  # on the host
        self.width = 0
        self.packed = False  # whether a row holds several documents
        self._dtype: torch.dtype | None = None
        self._pages: list[Tensor | None] = []  # latent and index, each [sequences, width, ...]
        self._cache: nsa.Cache | None = None

    def reserve(self, sequences: int, width: int, device: torch.device, dtype: torch.dtype) -> nsa.Cache:
        """The layer's cache, made anew if need be: with `width` pages a sequence, for inputs of `dtype`."""
        if (width, dtype) != (self.width, self._dtype):
            grown = self.formats.allocate(sequences * width, self._has_index, device, dtype)
            pages = [
                None if rows is None else rows.unflatten(0, (sequences, width)) for rows in (grown.latent, grown.index)
            ]
            for old, new in zip(self._pages, pages, strict=False):
                if old is not None and new is not None:
                    new[:, : self.width] = old[:, :width]
            self._pages, self._cache, self.width, self._dtype = pages, grown, width, dtype
        if self._cache is None:
            self._cache = self.formats.wrap(*(None if rows is None else rows.flatten(0, 1) for rows in self._pages))
        return self._cache

    def get_seq_length(self) -> int:
        return self.mask.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers, a negative number of tokens is removed and a positive one is kept."""
        if tokens_to_remove:
            self.mask = self.mask[:, : int(tokens_to_remove)]

    def batch_select_indices(self, indices: Any) -> None:
        """As in transformers, `indices` is anything that indexes a tensor's first dimension."""
        if self._pages:
            chosen = torch.arange(len(self.mask))[indices.cpu() if isinstance(indices, Tensor) else indices, ...]
            chosen = chosen.reshape(-1)
            self.mask = self.mask[chosen]
            self._pages = [None if rows is None else _select(rows, chosen) for rows in self._pages]
            self._cache = None

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.mask)).repeat_interleave(repeats))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": None}  # a copy wraps its own pages

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise nsa.InputError("this cache holds portable_nsa's latent rows, so it serves only a model that was enabled")

    lazy_initialization = update


def _select(rows: Tensor, indices: Tensor) -> Tensor:
    return rows.view(torch.uint8)[indices.to(rows.device)].view(rows.dtype)  # fp8 cannot be indexed everywhere
