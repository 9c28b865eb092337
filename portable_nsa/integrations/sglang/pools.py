"""SGLang's token pool as the library's caches. Nothing is copied."""

from typing import Any

import torch
from sglang.kernels.ops.quantization.fp8_kernel import fp8_dtype
from sglang.srt.layers.attention.dsa.utils import aiter_can_use_preshuffle_paged_mqa
from torch import Tensor

import portable_nsa as nsa


class Pools:
    """Asks the pool for a buffer at each use, since that is where a hierarchical cache waits for the layer to load."""

    def __init__(self, config: nsa.Config, pool: Any) -> None:
        self._config, self._pool = config, pool
        self._caches: dict[tuple[int, int], nsa.Cache] = {}
        if pool.dtype in (torch.bfloat16, torch.float16):
            self.latent_format = "plain"
        else:
            self.latent_format = "fp8" if pool.dsa_kv_cache_store_fp8 else "fp8_raw"
        self.index_format = "fp8_preshuffled" if aiter_can_use_preshuffle_paged_mqa() else "fp8"

    def latent(self, layer: int) -> nsa.Cache:
        rows = self._pool.get_key_buffer(layer)
        return self._wrap(rows, latent=rows, index=None, hadamard=False)  # latent rows carry their fp8 as their dtype

    def index(self, layer: int, hadamard: bool) -> nsa.Cache:
        keys = self._pool.get_index_k_with_scale_buffer(layer)
        return self._wrap(keys, latent=None, index=keys, hadamard=hadamard, fp8=fp8_dtype)

    def _wrap(self, buffer: Tensor, **arguments: Any) -> nsa.Cache:
        memory = buffer.data_ptr(), buffer.shape[0]
        if memory not in self._caches:
            arguments |= {"latent_format": self.latent_format, "index_format": self.index_format}
            self._caches[memory] = nsa.Cache.wrap(self._config, page_size=self._pool.page_size, **arguments)
        return self._caches[memory]
