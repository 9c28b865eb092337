"""What an enabled model keeps from call to call."""

import dataclasses
import math
from typing import Any

import torch

import portable_nsa as nsa

from .cache import Formats
from .projection import Projections

_PAGE_SIZE = 64
_MAX_PAGE_SIZE = 256  # where tokens are grouped, so that a page still holds many rows


class Runtime:
    """`served` are the layers that run on the library."""

    def __init__(
        self, layers: list[nsa.Layer], served: list[int], formats: tuple[str, str], kernels: str | dict[str, str]
    ) -> None:
        self.layers, self.served, self._formats, self._kernels = layers, served, formats, kernels
        self._configs = {index: config for index in served if (config := layers[index].config)}
        self.shared_sources = {layers[index].rows for index in served if layers[index].rows != index}
        ratio = math.lcm(*(config.ratio for config in self._configs.values()))
        self.page_size = _PAGE_SIZE if ratio == 1 else max(ratio, _MAX_PAGE_SIZE // ratio * ratio)
        self.window = max(config.window for config in self._configs.values())
        self.has_rings = ratio > 1 or self.window > 0
        self._layer_formats: dict[tuple[int, float, int | None], Formats] = {}
        self._attentions: dict[tuple[nsa.Config, torch.device], nsa.SparseAttention] = {}
        self.projections = Projections()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy finds its own kernels and projections.
        return Runtime, (self.layers, self.served, self._formats, self._kernels)

    def formats(self, index: int, scale: float, indexer: Any) -> Formats:
        """With the scale and the top-k that the layer's modules have now."""
        key = index, scale, indexer and indexer.index_topk
        if key not in self._layer_formats:
            config, layer = self._configs[index], self.layers[index]
            config = dataclasses.replace(config, scale=scale, topk=key[2] // config.pool if key[2] else config.topk)
            latent = self._formats[0] if layer.rows == index else None
            keys = self._formats[1] if layer.keys == index else None
            self._layer_formats[key] = Formats(config, self.page_size, latent, keys)
        return self._layer_formats[key]

    def attention(self, config: nsa.Config, device: torch.device) -> nsa.SparseAttention:
        """The same one in every call, since it is what raises an earlier call's fault."""
        if (config, device) not in self._attentions:
            self._attentions[config, device] = nsa.SparseAttention(config, device=device, kernels=self._kernels)
        return self._attentions[config, device]
