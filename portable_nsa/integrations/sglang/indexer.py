"""Methods for SGLang's indexers. Their projections, norm, RoPE and CUDA key writers stay. The library selects."""

import functools
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import eager_on_graph
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.context import is_in_breakable_cuda_graph
from sglang.srt.model_executor.runner_backend_utils.tc_piecewise_cuda_graph import get_tc_piecewise_forward_context
from sglang.srt.state_capturer.indexer_topk import get_global_indexer_capturer
from torch import Tensor

import portable_nsa as nsa

from . import fusions, pooled, releases
from .backend import Backend, is_empty

# On gfx950 a fused norm hands over (fp8, scales, bf16).
Hidden = Tensor | tuple[Tensor, ...]
_KNOWS_SSMAX = hasattr(dsa_indexer.Indexer, "_apply_ssmax_to_head_gates")  # from 1.0.1 on
_KNOWS_ROCM_FUSIONS = hasattr(dsa_indexer.Indexer, "_aiter_fused_fp8_prepare_and_store")  # likewise


def forward(
    indexer: Any,
    x: Hidden,
    q_lora: Tensor,
    positions: Tensor,
    forward_batch: Any,
    layer_id: int,
    return_indices: bool = True,
    use_cuda_graph: bool = True,
) -> Tensor | None:
    """Stores the step's keys, and gives each token's picks as positions in its request."""
    if use_cuda_graph and is_in_breakable_cuda_graph():
        picks = q_lora.new_empty((len(q_lora) * return_indices, _width(indexer)), dtype=torch.int32)
        _between_graphs(indexer, *key_and_weights(indexer, x, positions), q_lora, positions, layer_id, picks)
    elif is_empty(forward_batch):
        picks = q_lora.new_full((len(q_lora), _width(indexer)), -1, dtype=torch.int32)
    else:
        backend, cache = _backend_and_cache(indexer, forward_batch, layer_id)
        if not return_indices or backend.within_topk:
            store_keys(indexer, x, positions, forward_batch, layer_id)
            if not return_indices:
                return None
            picks = backend.all_positions(len(q_lora))
        elif _KNOWS_ROCM_FUSIONS and (fused := fusions.prologue(indexer, x, q_lora, positions, forward_batch, cache)):
            picks = backend.select(backend.pools.index(layer_id, False), *fused, indexer.logits_with_pp_recv)
        elif _has_second_stream(indexer, len(q_lora)):
            picks = _on_two_streams(indexer, x, q_lora, positions, forward_batch, layer_id)
        else:
            key, weights = key_and_weights(indexer, x, positions)
            _store(indexer, key, positions, forward_batch, layer_id)
            picks = backend.select(cache, _query(indexer, q_lora, positions), weights, indexer.logits_with_pp_recv)
    if not return_indices:
        return None
    return dsa_indexer.maybe_capture_indexer_topk(layer_id, dsa_indexer._broadcast_indexer_topk_from_rank0(picks))


def store_keys(indexer: Any, x: Hidden, positions: Tensor, forward_batch: Any, layer_id: int) -> None:
    """For a step that selects nothing, such as a draft's prefill in 1.0.1."""
    if not is_empty(forward_batch):
        key = (
            key_and_weights(indexer, x, positions)[0] if indexer.use_dsa_indexer_fusion else _key(indexer, x, positions)
        )
        _store(indexer, key, positions, forward_batch, layer_id)


@eager_on_graph(True)
def _between_graphs(
    indexer: Any, key: Tensor, weights: Tensor, q_lora: Tensor, positions: Tensor, layer_id: int, picks: Tensor
) -> None:
    """A prefill graph stops for this at each replay. The tensors are the graph's own, padded to its size."""
    forward_batch = get_tc_piecewise_forward_context().forward_batch
    if is_empty(forward_batch):
        picks.fill_(-1)
        return
    backend, cache = _backend_and_cache(indexer, forward_batch, layer_id)
    real = slice(forward_batch.extend_num_tokens)
    _store(indexer, key[real], positions[real], forward_batch, layer_id)
    if len(picks) and backend.within_topk:
        picks.copy_(backend.all_positions(len(picks)))
    elif len(picks):
        backend.select(cache, _query(indexer, q_lora, positions), weights, indexer.logits_with_pp_recv, out=picks)


def _width(indexer: Any) -> int:
    width: int = indexer.topk_output_width if isinstance(indexer, pooled.CLASSES) else indexer.index_topk
    return width


def _has_second_stream(indexer: Any, tokens: int) -> bool:
    """SGLang's own rule: in small graphs, where a fork costs the host nothing."""
    small = tokens <= dsa_indexer.DUAL_STREAM_TOKEN_THRESHOLD
    return indexer.alt_stream is not None and small and dsa_indexer.get_is_capture_mode()


def _on_two_streams(
    indexer: Any, x: Hidden, q_lora: Tensor, positions: Tensor, forward_batch: Any, layer_id: int
) -> Tensor:
    """Keys beside queries. If only attention reads the picks, the model's stream goes on until it needs them."""
    backend, cache = _backend_and_cache(indexer, forward_batch, layer_id)
    model, (keys, queries) = torch.cuda.current_stream(), _streams(q_lora.device)
    keys.wait_stream(model)
    queries.wait_stream(model)
    with torch.cuda.stream(keys):
        key, weights = key_and_weights(indexer, x, positions)
        _store(indexer, key, positions, forward_batch, layer_id)
    with torch.cuda.stream(queries):
        query = _query(indexer, q_lora, positions)
        queries.wait_stream(keys)
        picks = backend.select(cache, query, weights, indexer.logits_with_pp_recv)
    read_at_once = envs.SGLANG_DSA_TOPK_BROADCAST.get() or get_global_indexer_capturer() is not None
    if read_at_once or backend.shares or forward_batch.tbo_parent_token_range or not releases.ran_on_a_gpu():
        model.wait_stream(queries)
    else:
        backend.selecting = queries, (x, q_lora, weights)
    return picks


@functools.cache
def _streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """Not SGLang's second stream, on which the indexer would wait for the model's own query."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


def key_and_weights(indexer: Any, x: Hidden, positions: Tensor) -> tuple[Tensor, Tensor]:
    """SGLang multiplies the weights by a positive constant too, which changes no pick."""
    x = _unquantised(x)
    if not indexer.use_dsa_indexer_fusion:
        return _key(indexer, x, positions), _head_weights(indexer, x)
    key, weights = indexer.wk_weights_proj(x)[0].split([indexer.head_dim, indexer.n_heads], dim=1)
    if _KNOWS_SSMAX and indexer.ssmax_scaling_s is not None:  # SGLang has checked that the factor is positive
        weights = weights * torch.addcmul(indexer.ssmax_scaling_b, positions.log1p()[:, None], indexer.ssmax_scaling_s)
    return key if _has_cuda_writer(indexer, key) else _finish_key(indexer, key, positions), weights


def _key(indexer: Any, x: Hidden, positions: Tensor) -> Tensor:
    """What `_store` takes. A pooled key depends on the step's plan, so it is made there, from the hidden states."""
    x = _unquantised(x)
    return x if isinstance(indexer, pooled.CLASSES) else _finish_key(indexer, indexer.wk(x)[0], positions)


def _finish_key(indexer: Any, projected: Tensor, positions: Tensor) -> Tensor:
    key: Tensor = indexer.k_norm(projected.contiguous())
    _apply_rope(indexer, positions, key.unsqueeze(1))
    if _has_cuda_writer(indexer, key):  # the library's `store` would rotate for itself
        key = indexer._maybe_rotate(key)
    return key


def _has_cuda_writer(indexer: Any, key: Tensor) -> bool:
    """SGLang's kernels round keys with free scales, so more finely than `store` does with its powers of two."""
    fits = dsa_indexer._is_cuda and key.dtype == torch.bfloat16 and not isinstance(indexer, pooled.CLASSES)
    return bool(fits and dsa_indexer.can_use_dsa_fused_store(torch.bfloat16, torch.int64, 64))


def _store(indexer: Any, key: Tensor, positions: Tensor, forward_batch: Any, layer_id: int) -> None:
    if not _has_cuda_writer(indexer, key):
        backend, cache = _backend_and_cache(indexer, forward_batch, layer_id)
        key = pooled.keys(indexer, key, backend) if isinstance(indexer, pooled.CLASSES) else key
        backend.attn.store(backend.plan, cache, None, key)
        return
    slots = forward_batch.out_cache_loc[: len(key)].contiguous()
    if indexer.use_dsa_indexer_fusion:  # one kernel takes the projection through the norm and RoPE into the cache
        indexer._fused_k_prepare_and_store(key, positions, forward_batch, layer_id, None, out_cache_loc=slots)
    else:
        indexer._store_index_k_cache(forward_batch, layer_id, key, out_cache_loc=slots)


def _query(indexer: Any, q_lora: Tensor, positions: Tensor) -> Tensor:
    query: Tensor = indexer.wq_b(q_lora)[0].unflatten(1, (indexer.n_heads, indexer.head_dim))
    _apply_rope(indexer, positions, query)
    return query


def _head_weights(indexer: Any, x: Tensor) -> Tensor:
    """By SGLang's own methods, which on CUDA keep the product in fp32 where the module would round it to bf16."""
    if isinstance(indexer, pooled.CLASSES):
        weights: Tensor = indexer._project_head_gates(x)
    elif getattr(indexer.weights_proj, "set_lora", False):  # those methods read only the base weight
        weights = indexer.weights_proj(x)[0]
    elif not hasattr(indexer, "_project_head_gates"):  # 0.5.17
        weights = indexer._weights_proj_bf16_in_fp32_out(x)
    else:
        weights = indexer._bf16_head_gate(x) if indexer.bf16_head_gate else indexer._project_head_gates(x)
    return weights


def _apply_rope(indexer: Any, positions: Tensor, heads: Tensor) -> None:
    """In place, on the first values of each head. SGLang's kernels want a key too, and get a spare one."""
    if width := indexer.rope_head_dim:
        part, spare = heads[..., :width], heads.new_empty(len(heads), 1, indexer.head_dim)[..., :width]
        rotated = indexer.rotary_emb(positions, part, spare)[0]
        if rotated.data_ptr() != part.data_ptr():
            part.copy_(rotated.reshape(part.shape))


def _backend_and_cache(indexer: Any, forward_batch: Any, layer_id: int) -> tuple[Backend, nsa.Cache]:
    backend = get_attn_backend().get_indexer_metadata(layer_id, forward_batch)
    if not isinstance(backend, Backend):
        raise nsa.UnsupportedError(
            f"portable_nsa serves this indexer, but {type(get_attn_backend()).__name__} serves its attention. "
            "Leave --speculative-draft-attention-backend unset"
        )
    return backend, backend.pools.index(layer_id, is_rotated(indexer))


def is_rotated(indexer: Any) -> bool:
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
