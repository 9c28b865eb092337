"""The paged cache that stands behind a transformers `Cache` object."""

import dataclasses
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

import portable_nsa as nsa

MOST_DRAFTS = 64  # so all but one of that many tokens can be taken back from a window or an unfinished group


@dataclasses.dataclass(frozen=True)
class Formats:
    """A format is None where the layer stores nothing of that kind."""

    config: nsa.Config
    page_size: int
    latent_format: str | None
    index_format: str | None

    def allocate(self, pages: int, device: torch.device, dtype: torch.dtype) -> nsa.Cache:
        stored: dict[str, Any] = {"latent_format": self.latent_format or "plain", "index_format": self.index_format}
        cache = nsa.Cache.allocate(self.config, pages, page_size=self.page_size, dtype=dtype, device=device, **stored)
        return cache if self.latent_format else self.wrap(None, cache.index)

    def wrap(self, latent: Tensor | None, index: Tensor | None) -> nsa.Cache:
        stored: dict[str, Any] = {
            "latent_format": self.latent_format or "plain",
            "index_format": self.index_format or "plain",
        }
        return nsa.Cache.wrap(self.config, latent, index, page_size=self.page_size, hadamard=True, **stored)


class Pages:
    """One cache. Sequence `b` owns `width` pages from `b * width` on. A window goes round them, as a ring."""

    def __init__(self, formats: Formats) -> None:
        self.formats, self.width = formats, 0
        self._dtype: torch.dtype | None = None
        self._pages: list[Tensor | None] = []  # latent and index, each [sequences, width, ...]
        self._cache: nsa.Cache | None = None

    def reserve(self, lengths: Tensor, width: int, device: torch.device, dtype: torch.dtype) -> nsa.Cache:
        """The cache, made anew if need be: for inputs of `dtype`, and keeping the latest of `lengths` tokens."""
        if (width, dtype) != (self.width, self._dtype):
            grown = self.formats.allocate(len(lengths) * width, device, dtype)
            pages = [None if rows is None else rows.unflatten(0, (-1, width)) for rows in (grown.latent, grown.index)]
            kept = -(-lengths[:, None] // self.formats.page_size) - 1 - torch.arange(min(width, self.width))
            sequence, page = (kept >= 0).nonzero()[:, 0].to(device), kept[kept >= 0].to(device)
            for old, new in zip(self._pages, pages, strict=False):
                if old is not None and new is not None:
                    _bytes(new)[sequence, page % width] = _bytes(
                        _select(old, sequence, page % self.width).to(new.dtype)
                    )
            self._pages, self._cache, self.width, self._dtype = pages, grown, width, dtype
        if self._cache is None:
            self._cache = self.formats.wrap(*(None if rows is None else rows.flatten(0, 1) for rows in self._pages))
        return self._cache

    def select(self, sequences: Tensor) -> None:
        self._pages = [None if rows is None else _select(rows, sequences.to(rows.device)) for rows in self._pages]
        self._cache = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": None}  # a copy wraps its own pages


class PagedLayer(CacheLayerMixin):
    """One layer's rows, which are those of the real tokens only.

    transformers counts padding as part of a sequence, so `mask` remembers which of its columns were real.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, formats: Formats) -> None:
        super().__init__()
        self.formats = formats
        self.reset()

    def reset(self) -> None:
        config = self.formats.config
        self.mask = torch.ones(0, 0, dtype=torch.bool)  # on the host
        self.packed = False  # whether a row holds several documents
        self.written = 0  # the most columns that it has had, in a call that failed too
        self.pages, self.window = Pages(self.formats), None
        if config.window and config != config.sliding:
            self.window = Pages(dataclasses.replace(self.formats, config=config.sliding, index_format=None))
        self.states: dict[str, Tensor] = {}  # of pooling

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
        if len(self.mask):
            chosen = torch.arange(len(self.mask))[indices.cpu() if isinstance(indices, Tensor) else indices, ...]
            chosen = chosen.reshape(-1)
            self.mask = self.mask[chosen]
            self.states = {name: state[chosen.to(state.device)] for name, state in self.states.items()}
            for pages in filter(None, (self.pages, self.window)):
                pages.select(chosen)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.mask)).repeat_interleave(repeats))

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise nsa.InputError("this cache holds portable_nsa's latent rows, so it serves only a model that was enabled")

    lazy_initialization = update_compressed_states = update


def _bytes(rows: Tensor) -> Tensor:
    return rows.view(torch.uint8)  # fp8 cannot be indexed everywhere


def _select(rows: Tensor, *indices: Tensor) -> Tensor:
    return _bytes(rows)[indices].view(rows.dtype)
