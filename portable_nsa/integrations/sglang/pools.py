"""SGLang's token pool as the library's caches. Nothing is copied."""

import weakref
from typing import Any

import torch
from sglang.kernels.ops.quantization.fp8_kernel import fp8_dtype
from sglang.srt.layers.attention.dsa.utils import aiter_can_use_preshuffle_paged_mqa
from sglang.srt.runtime_context import get_context
from torch import Tensor

import portable_nsa as nsa

from . import architectures

# With any of these, latent rows can arrive from a server that wrote them with SGLang's own scales.
_OTHER_WRITERS = "hicache_storage_backend", "enable_lmcache", "enable_flexkv"
# By pool and layer, since the backends of a draft's steps, or of a step's halves, continue each other's groups.
_STATES: weakref.WeakKeyDictionary[Any, dict[int, Tensor]] = weakref.WeakKeyDictionary()


def expected_layout(model: Any) -> dict[str, Any]:
    """That of the pool which SGLang will allocate once the weights have loaded."""
    arguments = get_context().resolved_server_args_dict()
    kernels = {arguments["dsa_prefill_backend"], arguments["dsa_decode_backend"]}
    by_rocm = torch.version.hip and not architectures.of(model).scaled_rows_on_rocm
    by_q8 = kernels == {"flashmla_sparse_q8", "tilelang"} and architectures.pools_keys(model)
    raw = by_rocm or by_q8 or kernels & {"trtllm", "prims_ts"} or kernels == {"tilelang"}
    fp8 = arguments["kv_cache_dtype"].startswith("fp8")
    return _layout(arguments["page_size"], "plain" if not fp8 else "fp8_raw" if raw else "fp8", model)


def _layout(page_size: int, latent_format: str, model: Any) -> dict[str, Any]:
    arguments = get_context().resolved_server_args_dict()
    other_writers = arguments["disaggregation_mode"] == "decode" or any(map(arguments.get, _OTHER_WRITERS))
    return {
        "page_size": page_size,
        "latent_format": latent_format,
        "index_format": "fp8_preshuffled" if aiter_can_use_preshuffle_paged_mqa() else "fp8",
        "power_of_two_scales": not other_writers and not architectures.of(model).writes_rows,
    }


class Pools:
    """Asks the pool for a buffer at each use, since that is where a hierarchical cache waits for the layer to load."""

    def __init__(self, config: nsa.Config, pool: Any, model: Any) -> None:
        self._config, self._pool = config, pool
        self._caches: dict[tuple[int, int, bool], nsa.Cache] = {}
        if pool.dtype in (torch.bfloat16, torch.float16):
            self.latent_format = "plain"
        else:
            self.latent_format = "fp8" if pool.dsa_kv_cache_store_fp8 else "fp8_raw"
        self.layout = _layout(pool.page_size, self.latent_format, model)

    def latent(self, layer: int) -> nsa.Cache:
        rows = self._pool.get_key_buffer(layer)
        return self._wrap(rows, latent=rows, index=None, hadamard=False)  # latent rows carry their fp8 as their dtype

    def index(self, layer: int, hadamard: bool, spare: int = 1) -> nsa.Cache:
        """A page may be `spare` times as large as its keys."""
        keys = self._pool.get_index_k_with_scale_buffer(layer)
        keys = keys if spare == 1 else keys[:, : keys.shape[1] // spare]
        return self._wrap(keys, latent=None, index=keys, hadamard=hadamard, fp8=fp8_dtype)

    def state(self, layer: int, attn: nsa.SparseAttention, rows: int) -> Tensor:
        """The layer's unfinished groups. A prefix hit needs none of them, since it ends with a page."""
        states = _STATES.setdefault(self._pool, {})
        if layer not in states:
            drafts = max(self._pool.tail_extra_slots, 1)
            with torch.inference_mode(False):
                states[layer] = attn.pool_state(rows, self._config.index_dim, num_draft_tokens=drafts)
        return states[layer]

    def _wrap(self, buffer: Tensor, hadamard: bool, **arguments: Any) -> nsa.Cache:
        memory = buffer.data_ptr(), buffer.shape[0], hadamard
        if memory not in self._caches:
            self._caches[memory] = nsa.Cache.wrap(self._config, **self.layout, hadamard=hadamard, **arguments)
        return self._caches[memory]
