"""Random-weight DeepSeek-V3.2 and GLM-5 with the real head sizes, but few heads and layers and a small top-k."""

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


def small_config(name, layers=2, **settings):
    """GLM's second layer shares the first one's selection."""
    defaults = {
        "vocab_size": 256,
        "hidden_size": 256,
        "intermediate_size": 256,
        "moe_intermediate_size": 128,
        "num_hidden_layers": layers,
        "first_k_dense_replace": layers,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "q_lora_rank": 128,
        "index_topk": TOPK,
        "max_position_embeddings": 512,
        "initializer_range": 0.05,
        "rope_parameters": dict(YARN),
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if name == "glm":
        defaults["index_topk_pattern"] = "FS".ljust(layers, "F")[:layers]
    return getattr(transformers, f"{ARCHITECTURES[name]}Config")(**(defaults | settings))


def small_model(name, seed=0, **settings):
    """In fp32 and in eval mode."""
    config = small_config(name, **settings)
    torch.manual_seed(seed)
    return getattr(transformers, f"{ARCHITECTURES[name]}ForCausalLM")(config).eval()


def tokens(*shape, seed=0):
    return torch.randint(1, 256, shape, generator=torch.Generator().manual_seed(seed))


def left_padded(*lengths):
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths).unsqueeze(1)).long()
    return {"input_ids": tokens(*mask.shape) * mask, "attention_mask": mask}


def cache_of(output):
    return output.cache if "cache" in output else output.past_key_values


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=0)
