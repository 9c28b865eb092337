"""A small configuration of each architecture, as its checkpoints spell it, and SGLang's own attention layers for it."""

import json
import pkgutil
from types import SimpleNamespace

from . import launches

TOPK, CONTEXT, WINDOW = 32, 512, 20
_SIZES = {"vocab_size": 256, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 128}
_SIZES |= {"kv_lora_rank": 512, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}
_SIZES |= {"num_hidden_layers": 2, "max_position_embeddings": CONTEXT, "dtype": "bfloat16"}
_SMALL = _SIZES | {"index_topk": TOPK, "index_n_heads": 8, "index_head_dim": 128}
_LINEAR = {"kda_layers": [3], "full_attn_layers": [1, 2], "head_dim": 32, "num_heads": 2, "short_conv_kernel_size": 4}
_KIMI = _SIZES | {"architectures": ["KimiLinearForCausalLM"], "mla_use_nope": True}
_KIMI_INDEXER = {"index_topk": TOPK, "index_num_heads": 8, "index_head_dim": 128, "dsa_layers": [1, 2]}

# By `model_type`: the architecture, and the rest of config.json.
CONFIGS = {
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", _SMALL | {"num_hidden_layers": 4, "index_topk_pattern": "FSFS"}),
    "glm5_next": (
        "Glm5NextForConditionalGeneration",
        {
            "text_config": _SMALL
            | {"qk_rope_head_dim": 0, "index_kpool": 4, "index_kpool_compress": True, "num_hidden_layers": 3}
            | {"index_kpool_always_select_tail": True, "indexer_types": ["full", "shared", "full"]}
            | {"layer_types": ["deepseek_sparse_attention"] * 3}
        },
    ),
    "longcat_flash": (
        "LongcatFlashForCausalLM",
        _SMALL | {"index_init_tokens": 4, "index_local_tokens": 9, "cli_factor": 2},
    ),
    "hy_v4": ("HYV4ForCausalLM", _SMALL | {"indexer_types": ["full", "shared"]}),
    "hy_v4_flash": (
        "HYV4FlashForConditionalGeneration",
        {
            "text_config": _SMALL
            | {"compressed_indexer_group_topk": TOPK // 4, "compressed_indexer_num_attention_heads": 2}
            | {"sliding_window": WINDOW, "swa_num_attention_heads": 2}
            | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}}
            | {"layer_types": ["deepseek_sparse_attention", "sliding_attention"]}
        },
    ),
    "kimi_k31": (
        "KimiK31ForConditionalGeneration",
        {"text_config": _KIMI | {"linear_attn_config": _LINEAR, "dsa_config": _KIMI_INDEXER}},
    ),
    "gigachat4": ("GigaChat4ForCausalLM", _SMALL),
    "xing4_0": ("Xing4_0ForCausalLM", _SMALL | {"rope_scaling": {"rope_type": "default"}}),
}
# Mistral's checkpoints have a params.json. Layers 1 and 3 read the rows before them, and the last two have no RoPE.
_MISTRAL = _SIZES | {"q_lora_rank": None, "num_hidden_layers": 4, "norm_eps": 1e-6, "rope_theta": 1e4}
_MISTRAL |= {"moe": {"num_shared_experts": 1, "num_experts": 4}, "ssmax_scaling": True, "lerope": False}
_MISTRAL |= {"nope": "rope,rope,nope,nope", "kv_sharing": {"source_layers_str": "0,0,2,2"}}
_MISTRAL["dsa"] = {"topk": TOPK, "n_heads": 8, "head_dim": 128, "match_nope": True, "ssmax_scaling": True}
_MISTRAL["dsa"] |= {"norm_eps": 1e-5, "sharing": "full,full,full,shared", "fp8_indexer": True}
NAMES = (*CONFIGS, "mistral_large_4")

_OWN_CLASSES = {
    "hy_v4": "hunyuan_v4:HYV4Attention",
    "hy_v4_flash": "hunyuan_v4_flash:HYV4FlashAttention",
    "kimi_k31": "kimi_k3:KimiK3MLAAttention",
    "gigachat4": "gigachat35:GigaChat35AttentionMLA",
    "mistral_large_4": "mistral_large_4:MistralLarge4AttentionMLA",
}


def runner(name, folder, *more):
    """Publishes a launch of that model, and gives what a scheduler has before it loads the weights."""
    from sglang.srt.configs.model_config import ModelConfig

    if name == "mistral_large_4":
        (folder / "params.json").write_text(json.dumps(_MISTRAL))
        more = *more, "--model-config-parser=mistral"
    else:
        architecture, settings = CONFIGS[name]
        settings = {"model_type": name, "architectures": [architecture]} | settings
        (folder / "config.json").write_text(json.dumps(settings))
    arguments = launches.resolve(["python", "-m", "sglang.launch_server"], folder, *more)
    config = ModelConfig.from_server_args(arguments)
    return SimpleNamespace(is_draft_worker=False, model_config=config, server_args=arguments, device="cpu")


def attention(name, config, layer_id, **own):
    """As that architecture's decoder layer builds it."""
    kind = pkgutil.resolve_name("sglang.srt.models." + _OWN_CLASSES.get(name, "deepseek_v2:DeepseekV2AttentionMLA"))
    if name.startswith(("hy_v4", "kimi")):
        return kind(config, layer_id, None, prefix="", alt_stream=None, **own)
    sizes = ("hidden_size", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "q_lora_rank", "kv_lora_rank")
    given = {size: getattr(config, size) for size in sizes} | ({"skip_rope": True} if name == "glm5_next" else {})
    return kind(config, num_heads=config.num_attention_heads, layer_id=layer_id, reduce_results=False, **given)
