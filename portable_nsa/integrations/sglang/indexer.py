"""Methods for SGLang's `Indexer`. Its projections, norm and RoPE stay. Storing and selection are the library's."""

from typing import Any

import sglang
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
        query = indexer.wq_b(q_lora)[0].unflatten(1, (indexer.n_heads, indexer.head_dim))
        key, weights = _key_and_weights(indexer, _unquantised(x))
        _apply_rope(indexer, positions, query, key)
        backend.attn.store(backend.plan, cache, None, key)
        if not return_indices:
            return None
        # SGLang multiplies the scores by a positive constant too, which changes no pick.
        picks = backend.attn.select(backend.plan, cache, query, weights)
    return dsa_indexer.maybe_capture_indexer_topk(layer_id, dsa_indexer._broadcast_indexer_topk_from_rank0(picks))


def store_keys(indexer: Any, x: Hidden, positions: Tensor, forward_batch: Any, layer_id: int) -> None:
    """For a draft's prefill in 1.0.1, which fills the cache without attending."""
    if not is_empty(forward_batch):
        backend, cache = _backend_and_cache(indexer, forward_batch, layer_id)
        key, _ = _key_and_weights(indexer, _unquantised(x))
        _apply_rope(indexer, positions, torch.empty_like(key).unsqueeze(1), key)
        backend.attn.store(backend.plan, cache, None, key)


def _key_and_weights(indexer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    if indexer.use_dsa_indexer_fusion:
        key, weights = indexer.wk_weights_proj(x)[0].split([indexer.head_dim, indexer.n_heads], dim=1)
    else:
        key, weights = indexer.wk(x)[0], _head_weights(indexer, x)
    return indexer.k_norm(key.contiguous()), weights


def _head_weights(indexer: Any, x: Tensor) -> Tensor:
    """By SGLang's own methods, which on CUDA keep the product in fp32 where the module would round it to bf16."""
    if getattr(indexer.weights_proj, "set_lora", False):  # those methods read only the base weight
        weights: Tensor = indexer.weights_proj(x)[0]
    elif sglang.__version__.startswith("0."):
        weights = indexer._weights_proj_bf16_in_fp32_out(x)
    else:
        weights = indexer._bf16_head_gate(x) if indexer.bf16_head_gate else indexer._project_head_gates(x)
    return weights


def _apply_rope(indexer: Any, positions: Tensor, query: Tensor, key: Tensor) -> None:
    """In place, on the first values of each head. Only some of SGLang's RoPE kernels work in place themselves."""
    if width := indexer.rope_head_dim:
        parts = query[..., :width], key[:, None, :width]
        for part, rotated in zip(parts, indexer.rotary_emb(positions, *parts), strict=True):
            if rotated.data_ptr() != part.data_ptr():
                part.copy_(rotated.reshape(part.shape))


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
