"""An attention module's `forward`, which calls the module's own projections, in the batch's shape.

transformers expands each cached token into every head's key and value. Here `kv_b_proj` is absorbed into the query and
the output instead, so attention reads the shared latent row.
"""

from typing import Any

import torch
from torch import Tensor

from .step import Forward


def deepseek_forward(
    module: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Forward, **_: Any
) -> tuple[Tensor, None]:
    return glm_forward(module, hidden_states, position_embeddings, attention_mask, interleaved_index=False)[:2]


def glm_forward(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Forward,
    prev_topk_indices: Tensor | None = None,
    interleaved_index: bool = True,
    **_: Any,
) -> tuple[Tensor, None, Tensor]:
    step, hidden, picks = attention_mask, hidden_states, prev_topk_indices
    cos, sin = (part[..., : module.qk_rope_head_dim // 2].unsqueeze(2) for part in position_embeddings)
    q_low_rank = module.q_a_layernorm(module.q_a_proj(hidden))
    q = module.q_b_proj(q_low_rank).unflatten(2, (module.num_heads, -1))
    q_nope, q_rope = q.split([module.qk_nope_head_dim, module.qk_rope_head_dim], dim=3)
    attn, plan, cache = step.prepare(module.layer_idx, q.device, q.dtype)  # under autocast, not the weights' dtype

    def pack(values: Tensor) -> Tensor:
        return step.pack(values).to(q.dtype)

    latent, k_rope = module.kv_a_proj_with_mqa(hidden).split([module.kv_lora_rank, module.qk_rope_head_dim], dim=2)
    projection, latent, misfits = step.runtime.projections.absorb(
        module.layer_idx, module.kv_b_proj, module.kv_a_layernorm(latent), q.dtype
    )
    if misfits is not None:
        step.misfits[module.layer_idx] = step.pack(misfits).any()
    rows = pack(latent), pack(_rotate(k_rope.unsqueeze(2), cos, sin, interleaved=True).squeeze(2))

    if (indexer := module.indexer) is None:
        assert picks is not None  # `enable` checked that an earlier layer selects
        attn.store(plan, cache, rows, None)
    else:
        index_q = indexer.wq_b(q_low_rank).unflatten(2, (attn.config.index_heads, -1))
        index_k = indexer.k_norm(indexer.wk(hidden)).unsqueeze(2)
        index_q, index_k = (pack(_rotate(part, cos, sin, interleaved_index)) for part in (index_q, index_k))
        attn.store(plan, cache, rows, index_k.squeeze(1))
        # transformers multiplies the scores by a positive constant too, which changes no pick.
        weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
        picks = attn.select(plan, cache, index_q, step.pack(weights))

    queries = pack(projection.to_latent(q_nope)), pack(_rotate(q_rope, cos, sin, interleaved=True))
    out = step.unpack(attn.attend(plan, cache, queries, picks))
    return module.o_proj(projection.to_values(out, module.v_head_dim).flatten(2)), None, picks


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """RoPE on the leading values. Like transformers, it returns the pairs' first members and then their second ones."""
    turned, rest = x[..., : 2 * cos.shape[-1]], x[..., 2 * cos.shape[-1] :]
    first, second = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
