"""SGLang's fused kernels on ROCm, kept as far as the library can take their output."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from sglang.kernels.ops.quantization.fp8_kernel import fp8_dtype
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

import portable_nsa as nsa

from .backend import Backend

_MODELS = "sglang.srt.models.deepseek_common.attention_forward_methods."
_ROW_WRITERS = "fused_qk_rope_cat_and_cache_mla", "fused_fp8_bmm_rope_cat_and_cache_mla"


def row_writers() -> list[str]:
    """The paths of aiter's kernels that apply RoPE and store the rows. SGLang's model imports them only on gfx950."""
    modules = _MODELS + "forward_mla", _MODELS + "forward_mla_rocm"
    return [f"{name}:{each}" for name in modules for each in _ROW_WRITERS if hasattr(sys.modules.get(name), each)]


def fuses_row_write(original: Callable[..., bool], attention: Any) -> bool:
    """Those kernels divide the rows by the checkpoint's `k_scale`, which nothing else here writes or reads with."""
    layer = attention.attn_mqa
    return (not attention.use_dsa or layer.k_scale is None or layer.k_scale_float == 1) and original(attention)


def write_rows(original: Callable[..., Any], q_nope: Tensor, *args: Any, **kwargs: Any) -> Any:
    """On an fp8 cache SGLang asks for fp8 queries. The library takes them unrounded."""
    if isinstance(get_attn_backend().get_indexer_metadata(0, None), Backend):  # a draft model need not have DSA
        kwargs["q_out_dtype"] = q_nope.dtype
    return original(q_nope, *args, **kwargs)


def prologue(
    indexer: Any, x: Any, q_lora: Tensor, positions: Tensor, forward_batch: Any, cache: nsa.Cache
) -> tuple[Tensor, Tensor] | None:
    """Stores the keys, and gives the index queries and weights that hold their scales. None if no fused kernel serves.

    The queries are fp8 values, rotated as the keys are. The library scales them by a power of two, which is exact.
    """
    if not (indexer.use_gfx950_fused_indexer or indexer.use_aiter_fused_fp8_writer):
        return None
    if any(getattr(getattr(indexer, name, None), "set_lora", False) for name in ("wq_b", "wk", "weights_proj")):
        return None
    if indexer.use_gfx950_fused_indexer:
        assert cache.index is not None
        found = _gfx950(indexer, x, q_lora, positions, forward_batch, cache.index)
    else:
        found = indexer._aiter_fused_fp8_prepare_and_store(x, q_lora, positions, forward_batch, indexer.layer_id)
    return None if found is None else (found[0].bfloat16(), found[1].flatten(1))


def _gfx950(
    indexer: Any, x: Any, q_lora: Tensor, positions: Tensor, forward_batch: Any, keys: Tensor
) -> tuple[Tensor, Tensor] | None:
    """The first two of that indexer's four kernels. The others are a scorer and a top-k, which the library replaces."""
    from sglang.srt.layers.attention.dsa import gfx950_fused_indexer as gfx950

    hidden, mode, rows = x if isinstance(x, Tensor) else x[-1], forward_batch.forward_mode, len(q_lora)
    if rows > gfx950.MAX_ROWS or hidden.dtype != torch.bfloat16 or not (mode.is_decode() or mode.is_target_verify()):
        return None
    slots, heads, dim = forward_batch.out_cache_loc, indexer.n_heads, indexer.head_dim
    if len(slots) != rows or keys.shape[1] != gfx950.PAGE_SIZE * gfx950.CACHE_TOK_STRIDE:
        return None
    projections, kernel = gfx950.loader.modules()[:2]
    query_weight, key_weight, *norm, cos, sin = indexer._gfx950_fused._constants()
    if query_weight is None:  # an fp8 checkpoint
        query, key, weights = indexer.wq_b(q_lora)[0], indexer.wk(x)[0], indexer._project_head_gates(x)
    else:
        query, both = q_lora.new_empty(rows, heads * dim), q_lora.new_empty(rows, dim + heads)
        projections.dual_gemv_bf16(q_lora, query_weight, query, hidden, key_weight, both)
        key, weights = both.split([dim, heads], dim=1)
    codes = query.new_empty(rows, heads, dim, dtype=fp8_dtype)
    scaled = query.new_empty(rows, heads, dtype=torch.float32)
    kernel.indexer_qk_rope_hadamard_quant_and_cache(
        *(query.view_as(codes), codes, weights, scaled),
        *(key, keys.view(fp8_dtype).view(len(keys), gfx950.PAGE_SIZE, -1), slots.long().contiguous(), *norm),
        *(positions.long().contiguous(), cos, sin),
        *(float(indexer.k_norm.variance_epsilon), float(indexer._gfx950_fused.weights_scale)),
    )
    return codes, scaled
