"""Methods for SGLang's `Indexer`. Its projections, norm and RoPE stay. Storing and selection are the library's."""

from typing import Any

import torch
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

import portable_nsa as nsa

from .backend import Backend, is_empty

# On gfx950 a fused norm hands over (fp8, scales, bf16).
Hidden = Tensor | tuple[Tensor, ...]


def forward(
    indexer: Any,
    x: Hidden,
    q_lora: Tensor,
    positions: Tensor,
    forward_batch: Any,
    layer_id: int,
    return_indices: bool = True,
) -> Tensor | None:
    """Stores the step's keys, and gives each token's picks as positions in its request."""
    if is_empty(forward_batch):
        picks = q_lora.new_full((len(q_lora), indexer.index_topk), -1, dtype=torch.int32)
    else:
        backend, cache = _backend_and_cache(indexer, forward_batch, layer_id)
        query, key, weights = indexer._get_q_k_bf16(q_lora, x, positions, False, forward_batch)
        backend.attn.store(backend.plan, cache, None, key)
        if not return_indices:
            return None
        if weights is None:  # unless one projection made them with the key
            weights = indexer.weights_proj(_unquantised(x))[0]
        # SGLang multiplies the scores by a positive constant too, which changes no pick.
        picks = backend.attn.select(backend.plan, cache, query, weights)
    return dsa_indexer.maybe_capture_indexer_topk(layer_id, dsa_indexer._broadcast_indexer_topk_from_rank0(picks))


def store_keys(indexer: Any, x: Hidden, positions: Tensor, forward_batch: Any, layer_id: int) -> None:
    """For a draft's prefill in 1.0.1, which fills the cache without attending."""
    if not is_empty(forward_batch):
        backend, cache = _backend_and_cache(indexer, forward_batch, layer_id)
        backend.attn.store(backend.plan, cache, None, indexer._get_k_bf16(x, positions))


def unrotated(indexer: Any, x: Tensor) -> Tensor:
    """The library applies the Hadamard rotation as it quantises."""
    return x


def _backend_and_cache(indexer: Any, forward_batch: Any, layer_id: int) -> tuple[Backend, nsa.Cache]:
    backend = get_attn_backend().get_indexer_metadata(layer_id, forward_batch)
    if not isinstance(backend, Backend):
        raise nsa.UnsupportedError(
            f"portable_nsa serves this indexer, but {type(get_attn_backend()).__name__} serves its attention. "
            "Leave --speculative-draft-attention-backend unset"
        )
    return backend, backend.pools.index(layer_id, _is_rotated(indexer))


def _is_rotated(indexer: Any) -> bool:
    """Whether SGLang would rotate this indexer's keys, so that a stored cache means the same without the plugin."""
    if getattr(indexer, "use_aiter_fused_fp8_writer", False) or not getattr(indexer, "apply_hadamard", True):
        return False
    return not indexer.use_dsa_indexer_fusion or getattr(indexer, "fused_indexer_hadamard", False)


def _unquantised(x: Hidden) -> Tensor:
    if isinstance(x, Tensor):
        return x
    if len(x) > 2:
        return x[2]
    codes, scales = x
    return (codes.float().unflatten(1, (scales.shape[1], -1)) * scales.unsqueeze(2)).flatten(1).bfloat16()
