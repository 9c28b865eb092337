"""Prefills whose requests all fit within top-k, which SGLang's own backend serves with dense attention."""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend as SGLangsBackend
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

from .backend import Backend


def offer(runner: Any, backends: list[Backend]) -> None:
    """A dense step's bits differ from a sparse one's, so deterministic inference has none. Nor has a CPU."""
    for backend in backends:
        if backend.attn.device.type == "cuda" and not backend.batch_invariant:
            backend.dense = SGLangsBackend(runner)


def store_latent(
    original: Callable[..., None], attention: Any, latent_cache: Tensor, kv_a: Tensor, k_pe: Tensor, forward_batch: Any
) -> None:
    """The model stores a dense step's rows itself. The library must, for their scales to be powers of two."""
    backend = get_attn_backend().get_indexer_metadata(attention.layer_id, forward_batch) if attention.use_dsa else None
    if isinstance(backend, Backend):
        backend.store_latent(attention.attn_mha.layer_id, kv_a, k_pe)
    else:
        original(attention, latent_cache, kv_a, k_pe, forward_batch)
