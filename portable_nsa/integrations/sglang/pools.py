"""SGLang's token pool as the library's caches. Nothing is copied."""

from typing import Any

import torch
from sglang.kernels.ops.quantization.fp8_kernel import fp8_dtype
from sglang.srt.layers.attention.dsa.utils import aiter_can_use_preshuffle_paged_mqa
from sglang.srt.runtime_context import get_context
from torch import Tensor

import portable_nsa as nsa

# With any of these, latent rows can arrive from a server that wrote them with SGLang's own scales.
_OTHER_WRITERS = "hicache_storage_backend", "enable_lmcache", "enable_flexkv"


def expected_layout() -> dict[str, Any]:
    """That of the pool which SGLang will allocate once the weights have loaded."""
    arguments = get_context().resolved_server_args_dict()
    kernels = {arguments["dsa_prefill_backend"], arguments["dsa_decode_backend"]}
    raw = torch.version.hip or kernels & {"trtllm", "prims_ts"} or kernels == {"tilelang"}
    fp8 = arguments["kv_cache_dtype"].startswith("fp8")
    return _layout(arguments["page_size"], "plain" if not fp8 else "fp8_raw" if raw else "fp8")


def _layout(page_size: int, latent_format: str) -> dict[str, Any]:
    arguments = get_context().resolved_server_args_dict()
    other_writers = arguments["disaggregation_mode"] == "decode" or any(map(arguments.get, _OTHER_WRITERS))
    return {
        "page_size": page_size,
        "latent_format": latent_format,
        "index_format": "fp8_preshuffled" if aiter_can_use_preshuffle_paged_mqa() else "fp8",
        "power_of_two_scales": not other_writers,
    }


class Pools:
    """Asks the pool for a buffer at each use, since that is where a hierarchical cache waits for the layer to load."""

    def __init__(self, config: nsa.Config, pool: Any) -> None:
        self._config, self._pool = config, pool
        self._caches: dict[tuple[int, int], nsa.Cache] = {}
        if pool.dtype in (torch.bfloat16, torch.float16):
            self.latent_format = "plain"
        else:
            self.latent_format = "fp8" if pool.dsa_kv_cache_store_fp8 else "fp8_raw"
        self.layout = _layout(pool.page_size, self.latent_format)

    def latent(self, layer: int) -> nsa.Cache:
        rows = self._pool.get_key_buffer(layer)
        return self._wrap(rows, latent=rows, index=None, hadamard=False)  # latent rows carry their fp8 as their dtype

    def index(self, layer: int, hadamard: bool) -> nsa.Cache:
        keys = self._pool.get_index_k_with_scale_buffer(layer)
        return self._wrap(keys, latent=None, index=keys, hadamard=hadamard, fp8=fp8_dtype)

    def _wrap(self, buffer: Tensor, **arguments: Any) -> nsa.Cache:
        memory = buffer.data_ptr(), buffer.shape[0]
        if memory not in self._caches:
            self._caches[memory] = nsa.Cache.wrap(self._config, **self.layout, **arguments)
        return self._caches[memory]
