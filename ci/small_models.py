"""Random-weight models with few heads and layers and a small top-k.

DeepSeek-V3.2 and GLM-5 have the real head sizes. The newer architectures are tiny, since there are many.
"""

import torch
import transformers

ARCHITECTURES = {"deepseek": "DeepseekV32", "glm": "GlmMoeDsa"}
TOPK = 64
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_SMALL = {
    **{"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128},
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    **{"num_attention_heads": 8, "num_key_value_heads": 8, "q_lora_rank": 128, "index_topk": TOPK},
    **{"max_position_embeddings": 512, "initializer_range": 0.05, "bos_token_id": None, "eos_token_id": None},
}


def small_config(name, layers=2, **settings):
    """GLM's second layer shares the first one's selection."""
    defaults = _SMALL | {"num_hidden_layers": layers, "first_k_dense_replace": layers, "rope_parameters": dict(YARN)}
    if name == "glm":
        defaults["index_topk_pattern"] = "FS".ljust(layers, "F")[:layers]
    return getattr(transformers, f"{ARCHITECTURES[name]}Config")(**(defaults | settings))


def small_model(name, seed=0, **settings):
    """In fp32 and in eval mode."""
    config = small_config(name, **settings)
    torch.manual_seed(seed)
    return getattr(transformers, f"{ARCHITECTURES[name]}ForCausalLM")(config).eval()


def small_glm_flash(layer_types, seed=0, **settings):
    """GLM-5.3-Flash at its real head sizes, as the multimodal model that its checkpoints hold."""
    text = _SMALL | {"num_hidden_layers": len(layer_types), "layer_types": layer_types}
    text |= {"index_kpool": 4, "linear_num_heads": 1, "linear_head_dim": 32, "pad_token_id": None} | settings
    vision = {"depth": 1, "hidden_size": 64, "num_heads": 1, "intermediate_size": 64}
    vision |= {"projection_intermediate_size": 64, "out_hidden_size": text["hidden_size"]}
    torch.manual_seed(seed)
    config = transformers.Glm5NextConfig(text_config=text, vision_config=vision)
    return randomised(transformers.Glm5NextForConditionalGeneration(config))


_TINY = {
    **{"vocab_size": 256, "hidden_size": 64, "moe_intermediate_size": 16, "num_hidden_layers": 3},
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "num_attention_heads": 4, "initializer_range": 0.1},
    **{"index_topk": 16, "index_n_heads": 16, "index_head_dim": 32},
    **{"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None},
}
_LATENT = _TINY | {
    **{"intermediate_size": 32, "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32},
    **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "mlp_layer_types": ["dense"] * 3},
}
_WINDOW_SIZES = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 48}
_WINDOW_SIZES |= {"head_dim": 24, "qk_nope_head_dim": 16, "v_head_dim": 16}
# The prefix of each one's classes, and the settings of its decoder. Each has every kind of layer that it can.
NEWER = {
    "Glm5Next": _LATENT
    | {"qk_rope_head_dim": 0, "index_kpool": 4, "linear_head_dim": 8, "linear_num_heads": 2}
    | {"layer_types": ["linear_attention", *["indexed_attention"] * 2], "indexer_types": ["full", "full", "shared"]},
    "DeepseekV4": _TINY
    | {"head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16, "index_topk": 4}
    | {"sliding_window": 8, "compress_ratios": [0, 4, 128], "compress_rate_hca": 16, "num_hash_layers": 0},
    "MistralLarge4": {key: value for key, value in _LATENT.items() if key != "q_lora_rank"}
    | {"num_hidden_layers": 5, "mlp_layer_types": ["dense"] * 5, "kv_source_layers": [0, 0, 0, 3, 4]}
    | {"indexer_types": ["full", "full", "shared", "full", "shared"]},
    "HYV4": _LATENT,
    "HYV4VL": _LATENT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "AXK2": _LATENT,
    "Dots3Note": _LATENT
    | {"head_dim": 24, "sliding_window": 8, **{f"swa_{key}": value for key, value in _WINDOW_SIZES.items()}},
}


def newer_model(name, **settings):
    """A bare decoder in fp32. Gates, biases, sinks and SSMax's factors are random too, or they would test nothing."""
    prefix = f"{name}Text" if hasattr(transformers, f"{name}TextConfig") else name
    torch.manual_seed(0)
    config = getattr(transformers, f"{prefix}Config")(**NEWER[name] | settings)
    return randomised(getattr(transformers, f"{prefix}Model")(config))


def randomised(model):
    model.eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if any(part in name for part in ("sinks", "position_bias", "kpool", "softmax_scaling")):
            parameter.normal_(std=0.3 if "scaling" in name or "gate" in name else 1.0)
    return model


def tokens(*shape, seed=0):
    return torch.randint(1, 256, shape, generator=torch.Generator().manual_seed(seed))


def left_padded(*lengths):
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths).unsqueeze(1)).long()
    return {"input_ids": tokens(*mask.shape) * mask, "attention_mask": mask}


def cache_of(output):
    return output.cache if "cache" in output else output.past_key_values


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=0)
