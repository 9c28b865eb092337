"""What an enabled model keeps from call to call."""

import dataclasses
from typing import Any

import torch

import portable_nsa as nsa

from .cache import Formats
from .projection import Projections


class Runtime:
    def __init__(self, formats: Formats, kernels: str | dict[str, str]) -> None:
        self._formats, self._kernels = formats, kernels
        self._layer_formats: dict[tuple[float, int], Formats] = {}
        self._attentions: dict[tuple[nsa.Config, torch.device], nsa.SparseAttention] = {}
        self.projections = Projections()

    def __reduce__(self) -> tuple[Any, ...]:
        return Runtime, (self._formats, self._kernels)  # a copy finds its own kernels and projections

    def formats(self, module: Any) -> Formats:
        """With the scale and the top-k that this attention module has now."""
        config = self._formats.config
        scale, topk = key = module.scaling, config.topk if module.indexer is None else module.indexer.index_topk
        if key not in self._layer_formats:
            config = dataclasses.replace(config, scale=scale, topk=topk)
            self._layer_formats[key] = dataclasses.replace(self._formats, config=config)
        return self._layer_formats[key]

    def attention(self, config: nsa.Config, device: torch.device) -> nsa.SparseAttention:
        """The same one in every call, since it is what raises an earlier call's fault."""
        if (config, device) not in self._attentions:
            self._attentions[config, device] = nsa.SparseAttention(config, device=device, kernels=self._kernels)
        return self._attentions[config, device]
