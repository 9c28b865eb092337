"""What is particular to each of transformers' architectures, by the `model_type` of its decoder."""

from typing import Any

import torch
from torch import Tensor

from . import modules
from .compressed import Compressed
from .latent import Call, Latent, Queries


class Glm(Latent):
    returns_picks = rotates_index_in_pairs = True


class Glm5Next(Glm):
    """No RoPE, and one index key for a group of tokens."""

    since = (5, 27)
    rules = ("pool",)

    def keys(self, call: Call, index_k: Tensor) -> Tensor:
        indexer = call.module.indexer
        if indexer.index_kpool == 1:
            return super().keys(call, index_k)
        with modules.loaded(indexer):
            gates = torch.nn.functional.linear(call.hidden, indexer.index_kpool_compress_gate)
            return call.step.pool(indexer.layer_idx, "keys", index_k, gates, indexer.index_kpool_compress_ape)


class HyV4(Glm):
    """A sink, a gate on the output, and an indexer in fp32 whose rotary values come last."""

    since = (5, 27)

    def queries(self, call: Call) -> Queries:
        gate = call.module.gate_proj(call.hidden).unflatten(2, (call.module.num_heads, -1))
        return super().queries(call)._replace(gate=gate)

    def index_keys(self, call: Call) -> Tensor:
        indexer = call.module.indexer
        return indexer.k_norm(indexer.wk(call.hidden).to(indexer.k_norm.weight.dtype)).to(call.hidden.dtype)

    def rotate_index(self, call: Call, x: Tensor) -> Tensor:
        start = x.shape[-1] - call.module.qk_rope_head_dim
        return torch.cat([x[..., :start], call.rotate(x[..., start:])], dim=-1)

    def sink(self, module: Any) -> Tensor | None:
        return module.sinks.float()


class MistralLarge4(Glm):
    """Full-rank queries, which SSMax multiplies by a factor of their position."""

    since = (5, 27)

    def queries(self, call: Call) -> Queries:
        module = call.module
        heads = module.q_proj(call.hidden).unflatten(2, (module.num_heads, -1))
        scaled = module.softmax_scaling(heads.transpose(1, 2), call.options["position_ids"], head_dim_first=True)
        return Queries(scaled.transpose(1, 2), call.hidden)

    def index_queries(self, call: Call, low_rank: Tensor) -> Tensor:
        indexer = call.module.indexer
        heads = super().index_queries(call, indexer.q_input_norm(low_rank))
        return indexer.softmax_scaling(heads, call.options["position_ids"], head_dim_first=False)


class AxK2(Latent):
    """One projection makes the queries and a gate on the output."""

    since = (5, 27)

    def queries(self, call: Call) -> Queries:
        module = call.module
        raw = module.q_a_proj(call.hidden)
        low_rank = module.q_a_layernorm(raw)
        both = module.q_gate_proj(torch.cat([low_rank, raw], dim=2)).unflatten(2, (module.num_heads, -1))
        heads, gate = both.split([module.qk_head_dim, module.v_head_dim], dim=3)
        return Queries(heads, low_rank, gate)


class Dots3Note(Latent):
    """Rescaled low-rank values, a norm on the rotary ones, and one gate for each head."""

    since = (5, 27)
    rotates_index_in_pairs = True

    def queries(self, call: Call) -> Queries:
        module = call.module
        low_rank = module.q_a_layernorm(module.q_a_proj(call.hidden)) * module.q_lora_scale
        heads = module.q_b_proj(low_rank).unflatten(2, (module.num_heads, -1))
        return Queries(heads, low_rank, module.g_proj(call.hidden).unsqueeze(3))

    def rows(self, call: Call) -> tuple[Tensor, Tensor]:
        latent, k_rope = super().rows(call)
        return latent * call.module.kv_lora_scale, call.module.k_rope_only_layernorm(k_rope)


ARCHITECTURES: dict[str, Latent] = {
    "deepseek_v32": Latent(),
    "deepseek_v4": Compressed(),
    "glm_moe_dsa": Glm(),
    "glm5_next_text": Glm5Next(),
    "hy_v4": HyV4(),
    "hy_v4_vl_text": HyV4(),
    "mistral_large4_text": MistralLarge4(),
    "axk2": AxK2(),
    "dots3_note_text": Dots3Note(),
}
