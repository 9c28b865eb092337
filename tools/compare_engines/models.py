"""One rank's attention of a real model, with random weights, a small MLP and a small vocabulary."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch

VOCABULARY = 4096
# The largest weights recur every few layers, too seldom to stay in L2. Each is multiplied by one that does not, so the
# layers' outputs stay independent.
_SHARED, _PERIOD = ("o_proj.weight", "q_b_proj.weight", "gate_up_proj.weight"), 4

_COMMON = {
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "intermediate_size": 1536,
    "hidden_act": "silu",
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "bos_token_id": None,
    "eos_token_id": None,
    # No layer has experts, but the engines read these.
    "moe_intermediate_size": 256,
    "moe_layer_freq": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_GLM = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 78,
    "hidden_size": 6144,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "indexer_rope_interleave": True,
    "max_position_embeddings": 202752,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
_DEEPSEEK = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "max_position_embeddings": 163840,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
MODELS: dict[str, dict[str, Any]] = {
    "glm-5-tp8": _GLM | {"num_attention_heads": 8},
    "deepseek-v3.2-tp8": _DEEPSEEK | {"num_attention_heads": 16},
    "deepseek-v3.2-dp": _DEEPSEEK | {"num_attention_heads": 128},  # DP attention gives a rank every head
}


def write_config(folder: Path, name: str, layers: int) -> None:
    model = MODELS[name]
    depth = {"num_hidden_layers": layers, "first_k_dense_replace": layers}
    config = _COMMON | model | depth | {"num_key_value_heads": model["num_attention_heads"]}
    (folder / "config.json").write_text(json.dumps(config))


def share_weights(decoder_layer: Any, number_attribute: str) -> None:
    """Makes that class reuse earlier layers' memory for its largest weights, so that deep engines fit on one card."""
    build, earlier = decoder_layer.__init__, dict[int, torch.nn.Module]()

    def build_shared(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        build(layer, *args, **kwargs)
        if number := getattr(layer, number_attribute):  # the first layer has a gain of its own
            source = earlier.setdefault(number % _PERIOD, layer)
            for name, weight in layer.named_parameters():
                if name.endswith(_SHARED):
                    weight.data = source.get_parameter(name).data

    decoder_layer.__init__ = build_shared


def draw_weights(model: torch.nn.Module, *_: object, **__: object) -> None:
    """In place of an engine's dummy weights, which are too small for the index scores to differ.

    The first layer's attention is made to weigh on the output, and the MLPs not to drown it. Attention over thousands
    of random rows is otherwise so near zero that a wrong one would go unseen.
    """
    layers = sum(name.endswith("down_proj.weight") for name, _ in model.named_parameters())
    gains = {"layers.0.self_attn.o_proj": 32.0, "down_proj": layers**-0.5}
    for name, weight in model.named_parameters():
        if weight.dim() < 2:
            weight.data.fill_("bias" not in name)
            continue
        gain = next((gain for part, gain in gains.items() if part in name), 1.0)
        deviation = 1.0 if "embed_tokens" in name else gain / weight.shape[-1] ** 0.5
        weight.data.normal_(
            0, deviation, generator=torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        )
