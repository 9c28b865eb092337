"""Hy4-Flash's two indexers, which its model file defines for itself. Their projections, norms and RoPE stay."""

import sys
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

import portable_nsa as nsa

from .backend import Backend, is_empty

MODULE = "sglang.srt.models.hunyuan_v4_flash"


def select(
    indexer: Any,
    x: Tensor,
    q_lora: Tensor,
    positions: Tensor,
    forward_batch: Any,
    layer_id: int,
    return_indices: bool = True,
) -> Tensor:
    """`FlashIndexPool.forward`."""
    if is_empty(forward_batch):
        return q_lora.new_full((len(q_lora), indexer.index_topk), -1, dtype=torch.int32)
    backend = get_attn_backend().get_indexer_metadata(layer_id, forward_batch)
    projected, weights = indexer._project_key_and_head_weights(x)
    keys = cache(indexer, backend)
    backend.attn.store(backend.plan, keys, None, _keys(indexer, projected, forward_batch.out_cache_loc, backend))
    if backend.within_topk:
        return backend.all_positions(len(q_lora))
    query, weights = _rotated(indexer, indexer.query_projection(q_lora)[0], positions.t(), weights)
    return backend.select(keys, query.bfloat16(), weights, receiving=False)


def window(
    indexer: Any,
    x: Tensor,
    q_lora: Tensor,
    positions: Tensor,
    forward_batch: Any,
    layer_id: int,
    return_indices: bool = True,
) -> Tensor:
    """`FlashWindowIndexer.forward`: a window is a selection too, and the same in every layer."""
    if is_empty(forward_batch):
        return q_lora.new_full((len(q_lora), indexer.index_topk), -1, dtype=torch.int32)
    made = forward_batch.hy4f_layouts  # which the model empties for each step
    if "window" not in made:
        last = get_attn_backend().get_indexer_metadata(layer_id, forward_batch).last_positions(len(q_lora))
        columns = torch.arange(indexer.index_topk, dtype=torch.int32, device=last.device)
        picks = (last - (indexer.window - 1)).clamp(min=0) + columns
        made["window"] = torch.where(picks <= last, picks, -1)
    found: Tensor = made["window"]
    return found


def cache(indexer: Any, backend: Backend) -> nsa.Cache:
    """SGLang has room for a key in every slot. The library's keys, one for a group, fill the start of each page."""
    return backend.pools.index(indexer.layer_id, False, spare=indexer.ratio)


def instances(model: torch.nn.Module, name: str) -> list[Any]:
    kind = getattr(sys.modules.get(MODULE), name, ())
    return [module for module in model.modules() if isinstance(module, kind)]


def warm(backend: Backend, model: torch.nn.Module, rows: nsa.Cache, tokens: int) -> None:
    """What the other layers' warm-up leaves out, with an empty plan."""
    zeros = torch.zeros(tokens, backend.attn.config.index_dim, dtype=torch.bfloat16, device=rows.device)
    for indexer in instances(model, "FlashIndexPool"):
        _keys(indexer, zeros, zeros[:, 0].long(), backend)
    for layer in [each for each in instances(model, "HYV4FlashAttention") if each.is_window_layer][:1]:
        attn = backend.variant(layer.scaling, layer.num_local_heads)
        q = zeros.new_zeros(tokens, layer.num_local_heads, layer.attn_mqa.head_dim)
        picks = backend.plan.slots.new_full((tokens, layer.indexer.index_topk), -1)
        while tokens:
            attn.attend(backend.plan, rows, q[:tokens], picks[:tokens], sink=layer.learnable_sink_param)
            tokens = tokens * 7 // 8


def _keys(indexer: Any, projected: Tensor, slots: Tensor, backend: Backend) -> Tensor:
    """For each token that finishes a group, that group's key, at the position of its first token."""
    raw, back = indexer.token_key_norm(projected).float(), indexer.ratio - 1
    values, gates = indexer.key_value_projection(raw), indexer.key_gating(raw)
    pooled = backend.pool(indexer.layer_id, values, gates, indexer.intra_group_ape)
    pooled = torch.nn.functional.rms_norm(pooled, pooled.shape[1:], indexer.key_norm, indexer.eps).bfloat16()
    if indexer.rope_store is None or indexer.rope_store.buffer is None:
        first = backend.last_positions(len(raw)).squeeze(1) - back
    else:  # an image's tokens have three positions, which the model keeps by slot
        first = indexer.rope_store.buffer[(slots[: len(raw)] - back).clamp(min=0)]
    # The kernel multiplies each scale by a weight, over the root of the width. Rounding to bf16 makes that exact.
    codes, scales = _rotated(indexer, pooled, first, raw.new_full((len(raw), 1), raw.shape[1] ** 0.5))
    return (codes.squeeze(1).float() * scales).bfloat16()


def _rotated(indexer: Any, heads: Tensor, positions: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """SGLang's kernel for RoPE, the Hadamard rotation and fp8. Each head's scale goes into its weight."""
    kernel = sys.modules[MODULE].indexpool_kernels.indexpool_query
    codes, scaled = kernel(heads, positions, weights, indexer.inv_freq, weights.shape[1], indexer.mrope_section)
    return codes, scaled
