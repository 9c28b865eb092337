"""An attention module's `forward`, on the module's own weights.

transformers expands each cached token into every head's key and value. Here `kv_b_proj` is absorbed into the query and
the output instead, so attention reads the shared latent row.
"""

from typing import Any

import torch
from torch import Tensor

from .step import Step


def deepseek_forward(
    module: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Step, **_: Any
) -> tuple[Tensor, None]:
    return _attend(module, attention_mask, hidden_states, position_embeddings, None, interleaved_index=False)[0], None


def glm_forward(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Step,
    prev_topk_indices: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None, Tensor]:
    out, picks = _attend(
        module, attention_mask, hidden_states, position_embeddings, prev_topk_indices, interleaved_index=True
    )
    return out, None, picks


def _attend(
    module: Any,
    step: Step,
    hidden: Tensor,
    angles: tuple[Tensor, Tensor],
    picks: Tensor | None,
    interleaved_index: bool,
) -> tuple[Tensor, Tensor]:
    attn, plan, cache = step.prepare(module.layer_idx, hidden.device)
    config, x = attn.config, step.pack(hidden)
    cos, sin = (step.pack(part[..., : config.rope_dim // 2]).unsqueeze(1) for part in angles)

    q_low_rank = module.q_a_layernorm(module.q_a_proj(x))
    q = module.q_b_proj(q_low_rank).unflatten(1, (config.heads, -1))
    q_nope, q_rope = q.split([module.qk_nope_head_dim, config.rope_dim], dim=2)
    latent, k_rope = module.kv_a_proj_with_mqa(x).split([config.latent_dim, config.rope_dim], dim=1)
    rows = module.kv_a_layernorm(latent), _rotate(k_rope.unsqueeze(1), cos, sin, interleaved=True).squeeze(1)

    if (indexer := module.indexer) is None:
        assert picks is not None  # `enable` checked that an earlier layer selects
        attn.store(plan, cache, rows, None)
    else:
        index_q = indexer.wq_b(q_low_rank).unflatten(1, (config.index_heads, -1))
        index_k = indexer.k_norm(indexer.wk(x)).unsqueeze(1)
        for part in (index_q[..., : config.rope_dim], index_k[..., : config.rope_dim]):
            part.copy_(_rotate(part, cos, sin, interleaved_index))
        attn.store(plan, cache, rows, index_k.squeeze(1))
        # transformers multiplies the scores by a positive constant too, which changes no pick.
        picks = attn.select(plan, cache, index_q, indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype)))

    to_keys, to_values = (
        _up_projection(module.kv_b_proj, x)
        .unflatten(0, (config.heads, -1))
        .split([module.qk_nope_head_dim, module.v_head_dim], dim=1)
    )
    absorbed = torch.bmm(q_nope.transpose(0, 1), to_keys).transpose(0, 1)
    out = attn.attend(plan, cache, (absorbed, _rotate(q_rope, cos, sin, interleaved=True)), picks)
    values = torch.bmm(out.transpose(0, 1), to_values.transpose(1, 2)).transpose(0, 1)
    return step.unpack(module.o_proj(values.flatten(1))), picks


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """RoPE. Like transformers, it returns the pairs' first members and then their second ones."""
    first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _up_projection(linear: Any, like: Tensor) -> Tensor:
    """`kv_b_proj` as a matrix. One that is quantised, adapted or offloaded shows its matrix when applied to I."""
    if type(linear) is torch.nn.Linear and (linear.weight.dtype, linear.weight.device) == (like.dtype, like.device):
        return linear.weight
    return linear(torch.eye(linear.in_features, dtype=like.dtype, device=like.device)).T
