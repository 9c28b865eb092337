"""The `forward` of DeepSeek-V4's attention: a window of tokens' own rows, and compressed rows beside it."""

from typing import Any

import torch
from torch import Tensor

import portable_nsa as nsa

from . import modules
from .latent import Latent
from .step import Forward, Prepared


class Compressed(Latent):
    since = (5, 27)
    rules = ("stride", "overlap", "window")

    def serves(self, layer: nsa.Layer) -> bool:
        return True

    def indexer(self, module: Any) -> Any:
        return module.compressor and module.compressor.indexer

    def skipped(self, module: Any) -> dict[str, Any]:
        indexer = self.indexer(module)
        return {"compressor": module.compressor, "indexer": indexer, "scorer": indexer and indexer.scorer}

    def position_ids(self, layers: list[nsa.Layer], mask: Tensor) -> Tensor | None:
        compresses = any(layer.config and layer.config.stride > 1 for layer in layers)
        return (mask.cumsum(1) - 1).clamp(min=0) if compresses else None

    def forward(self, module: Any, hidden: Tensor, angles: Any, step: Forward, options: dict[str, Any]) -> Any:
        cos, sin = angles[module.rope_layer_type]
        low_rank = module.q_a_norm(module.q_a_proj(hidden))
        q = _rotate(module.q_b_norm(module.q_b_proj(low_rank).unflatten(2, (module.num_heads, -1))), cos, sin)
        own = _rotate(module.kv_norm(module.kv_proj(hidden)).unsqueeze(2), cos, sin).squeeze(2)
        layer = step.prepare(module.layer_idx, q.device, q.dtype)
        attn, plan, cache, window = layer

        def pack(values: Tensor) -> Tensor:
            return step.pack(values).to(q.dtype)

        own_plan, own_cache = window or (plan, cache)
        attn.store(own_plan, own_cache, pack(own), None)
        picks = keys = None
        if (indexer := self.indexer(module)) is not None:
            keys = pack(_compress(indexer, hidden, step, layer, "keys"))
        if module.compressor is not None:
            attn.store(plan, cache, pack(_compress(module.compressor, hidden, step, layer, "rows")), keys)
        if indexer is not None:
            turns = indexer.rotary_emb(hidden, position_ids=options["position_ids"], layer_type="compress")
            index_q = _rotate(indexer.q_b_proj(low_rank).unflatten(2, (indexer.num_heads, -1)), *turns)
            picks = attn.select(plan, cache, pack(index_q), step.pack(indexer.scorer.weights_proj(hidden)))
        out = step.unpack(attn.attend(plan, cache, pack(q), picks, window=window, sink=module.sinks.float()))
        groups = _rotate(out, cos, -sin).reshape(*out.shape[:2], module.config.o_groups, -1)
        return module.o_b_proj(module.o_a_proj(groups).flatten(2)), None


def _compress(compressor: Any, hidden: Tensor, step: Forward, layer: Prepared, name: str) -> Tensor:
    """A row for each token, which counts only if the token finishes a group. RoPE is that of the group's first."""
    values, gates = compressor.kv_proj(hidden), compressor.gate_proj(hidden)
    with modules.loaded(compressor):
        pooled = step.pool(compressor.layer_idx, name, values, gates, compressor.position_bias)
    rows = compressor.kv_norm(step.unpack(pooled))
    first = step.unpack(layer.plan.positions - (layer.attn.config.stride - 1)).clamp(min=0).long()
    return _rotate(rows.unsqueeze(2), *compressor.rotary_emb(rows, position_ids=first, layer_type="compress")).squeeze(
        2
    )


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on each head's last values, in adjacent pairs. `cos` and `sin` hold each angle twice."""
    rest, turned = x.split([x.shape[-1] - cos.shape[-1], cos.shape[-1]], dim=-1)
    across = torch.stack([-turned[..., 1::2], turned[..., 0::2]], dim=-1).flatten(-2)
    return torch.cat(
        [rest, (turned.float() * cos.unsqueeze(2) + across.float() * sin.unsqueeze(2)).to(x.dtype)], dim=-1
    )
