"""The `forward` of multi-head latent attention, which calls the module's own projections, in the batch's shape.

transformers expands each cached token into every head's key and value. Here `kv_b_proj` is absorbed into the query and
the output instead, so attention reads the shared latent row.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import portable_nsa as nsa

from .step import Forward


class Call(NamedTuple):
    """One call of an attention module. Tensors are [sequences, new, ...]."""

    module: Any
    hidden: Tensor
    cos: Tensor
    sin: Tensor
    step: Forward
    options: dict[str, Any]  # its other arguments

    def rotate(self, x: Tensor, interleaved: bool = True) -> Tensor:
        """RoPE on each head's leading values. As in transformers, the pairs' first members come out first."""
        cos, sin, half = self.cos, self.sin, self.cos.shape[-1]
        turned, rest = x[..., : 2 * half], x[..., 2 * half :]
        first, second = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


class Queries(NamedTuple):
    heads: Tensor  # [sequences, new, heads, nope + rope], before RoPE
    low_rank: Tensor  # what the indexer makes its queries from
    gate: Tensor | None = None  # its sigmoid multiplies each head's values


class Latent:
    """DeepSeek-V3.2. The other architectures override what they do differently."""

    since = (5, 17)  # the oldest transformers whose modules are as this expects
    rules: tuple[str, ...] = ()  # the keyword-only fields of Config that transformers implements for it
    returns_picks = False
    rotates_index_in_pairs = False

    def serves(self, layer: nsa.Layer) -> bool:
        """Other layers keep transformers' own attention and cache."""
        return layer.picks is not None

    def indexer(self, module: Any) -> Any:
        return module.indexer

    def skipped(self, module: Any) -> dict[str, Any]:
        """The modules whose parts are called, though they are not."""
        return {"indexer": module.indexer}

    def position_ids(self, layers: list[nsa.Layer], mask: Tensor) -> Tensor | None:
        """For all of `mask`'s columns, where the decoder would work them out from masks that are not built."""
        return None

    def forward(self, module: Any, hidden: Tensor, angles: Any, step: Forward, options: dict[str, Any]) -> Any:
        angles = angles or (hidden, hidden)  # without RoPE, none of their columns is taken
        cos, sin = (part[..., : module.qk_rope_head_dim // 2].unsqueeze(2) for part in angles)
        call = Call(module, hidden, cos, sin, step, options)
        queries, index = self.queries(call), module.layer_idx
        q_nope, q_rope = queries.heads.split([module.qk_nope_head_dim, module.qk_rope_head_dim], dim=3)
        layer = step.prepare(index, q_nope.device, q_nope.dtype)  # under autocast, not the weights' dtype
        attn, plan, sink = layer.attn, layer.plan, self.sink(module)

        def pack(values: Tensor) -> Tensor:
            return step.pack(values).to(q_nope.dtype)

        source = step.runtime.layers[index].rows
        latent, k_rope = self.rows(call) if source == index else (step.shared_rows[source], None)
        shared = source in step.runtime.shared_sources
        if shared:
            step.shared_rows[source] = latent
        projection, latent, misfits = step.runtime.projections.absorb(
            index, module.kv_b_proj, latent, q_nope.dtype, may_shift=not shared, may_have_bias=sink is None
        )
        if misfits is not None:
            step.misfits[index] = step.pack(misfits).any()
        rows = None if k_rope is None else (pack(latent), pack(call.rotate(k_rope.unsqueeze(2)).squeeze(2)))

        if module.indexer is None:
            picks = options["prev_topk_indices"]
            if rows is not None:
                attn.store(plan, layer.cache, rows, None)
        else:
            index_q, index_k = self.index(call, queries.low_rank)
            attn.store(plan, layer.cache, rows, self.keys(call, index_k).to(q_nope.dtype))
            # transformers multiplies the scores by a positive constant too, which changes no pick.
            weights = module.indexer.weights_proj(hidden.to(module.indexer.weights_proj.weight.dtype))
            picks = attn.select(plan, layer.cache, pack(index_q), step.pack(weights))

        cache = layer.cache if source == index else step.prepare(source, q_nope.device, q_nope.dtype).cache
        q = pack(projection.to_latent(q_nope)), pack(call.rotate(q_rope))
        values = projection.to_values(step.unpack(attn.attend(plan, cache, q, picks, sink=sink)), module.v_head_dim)
        if queries.gate is not None:
            values = (values * queries.gate.float().sigmoid()).to(values.dtype)
        return (module.o_proj(values.flatten(2)), None, picks)[: 2 + self.returns_picks]

    def queries(self, call: Call) -> Queries:
        module = call.module
        low_rank = module.q_a_layernorm(module.q_a_proj(call.hidden))
        return Queries(module.q_b_proj(low_rank).unflatten(2, (module.num_heads, -1)), low_rank)

    def rows(self, call: Call) -> tuple[Tensor, Tensor]:
        """The latent values, and the rotary ones before RoPE."""
        module = call.module
        latent, k_rope = module.kv_a_proj_with_mqa(call.hidden).split([module.kv_lora_rank, module.qk_rope_head_dim], 2)
        return module.kv_a_layernorm(latent), k_rope

    def index(self, call: Call, low_rank: Tensor) -> tuple[Tensor, Tensor]:
        """The indexer's queries and keys."""
        index_q, index_k = self.index_queries(call, low_rank), self.index_keys(call).unsqueeze(2)
        return self.rotate_index(call, index_q), self.rotate_index(call, index_k).squeeze(2)

    def index_queries(self, call: Call, low_rank: Tensor) -> Tensor:
        return call.module.indexer.wq_b(low_rank).unflatten(2, (call.module.indexer.n_heads, -1))

    def index_keys(self, call: Call) -> Tensor:
        return call.module.indexer.k_norm(call.module.indexer.wk(call.hidden))

    def rotate_index(self, call: Call, x: Tensor) -> Tensor:
        return call.rotate(x, self.rotates_index_in_pairs)

    def keys(self, call: Call, index_k: Tensor) -> Tensor:
        """What the cache takes for the real tokens."""
        return call.step.pack(index_k)

    def sink(self, module: Any) -> Tensor | None:
        return None
