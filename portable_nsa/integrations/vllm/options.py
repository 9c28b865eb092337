"""Which of vLLM's models and launch options the plugin can serve."""

import functools
from collections.abc import Iterator
from typing import Any

from .. import plugins

ARCHITECTURES, DRAFT = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"), "DeepseekV32MTPModel"
PAGE_SIZE = 64
LATENT_FORMATS = {
    **dict.fromkeys(("auto", "bfloat16", "float16"), "plain"),
    **dict.fromkeys(("fp8", "fp8_e4m3"), "fp8_raw"),
    "fp8_ds_mla": "fp8",
}

# By its place in VllmConfig: an option's flag, its supported values besides None, and what any other value asks for.
OPTIONS: dict[str, tuple[str, tuple[object, ...], str]] = {
    "model_config.model_impl": ("--model-impl", ("auto", "vllm"), "other model code"),
    "model_config.model_class_overrides": ("--model-class-overrides", ({},), "other model code"),
    "attention_config.backend": ("--attention-backend", (), "another attention backend"),
    "attention_config.backend_per_kind": ("--attention-config.backend_per_kind", ({},), "another attention backend"),
    "attention_config.hisparse_config": ("--attention-config.hisparse_config", (), "a cache on the host"),
    "attention_config.indexer_kv_dtype": ("--attention-config.indexer_kv_dtype", ("auto", "fp8"), "other index keys"),
    "attention_config.sparse_mla_shard_q_mode": (
        "--attention-config.sparse_mla_shard_q_mode",
        ("default",),
        "projections that are sharded by token",
    ),
    "attention_config.use_non_causal": ("--attention-config.use_non_causal", (False,), "attention to later tokens"),
    "cache_config.cache_dtype": ("--kv-cache-dtype", tuple(LATENT_FORMATS), "rows other than plain or e4m3"),
    "parallel_config.decode_context_parallel_size": ("--decode-context-parallel-size", (1,), "context parallelism"),
    "parallel_config.prefill_context_parallel_size": ("--prefill-context-parallel-size", (1,), "context parallelism"),
    "speculative_config.method": ("--speculative-config.method", ("mtp",), "speculation other than MTP"),
    "speculative_config.attention_backend": ("--speculative-config.attention_backend", (), "another attention backend"),
    "speculative_config.kv_cache_dtype": (
        "--speculative-config.kv_cache_dtype",
        tuple(LATENT_FORMATS),
        "rows other than plain or e4m3",
    ),
    "speculative_config.parallel_drafting": ("--speculative-config.parallel_drafting", (False,), "all drafts at once"),
    "compilation_config.mode": ("--compilation-config.mode", (0, 2, 3), "torch.compile of the whole model"),
    "kv_transfer_config.kv_connector": ("--kv-transfer-config", (), "a KV connector"),
    "lora_config": ("--enable-lora", (), "LoRA"),
}


def objections(config: Any) -> Iterator[str]:
    """All that is unsupported in a VllmConfig."""
    model = config.model_config.hf_config
    if model.architectures != [DRAFT]:
        yield from plugins.model_objections(model, ARCHITECTURES)
    if (dtype := str(config.model_config.dtype).removeprefix("torch.")) not in ("bfloat16", "float16"):
        yield f"--dtype {dtype} asks for values of other than 16 bits"
    cache, ranks = config.cache_config, config.parallel_config
    if cache.user_specified_block_size and cache.block_size != PAGE_SIZE:
        yield f"--block-size {cache.block_size} asks for pages of other than {PAGE_SIZE} tokens"
    if ranks.pipeline_parallel_size > 1 and ranks.use_ubatching:
        yield "--enable-dbo with --pipeline-parallel-size asks for each half's shared picks to pass between stages"
    for path, (flag, supported, feature) in OPTIONS.items():
        value = functools.reduce(lambda part, name: part and getattr(part, name), path.split("."), config)
        if value not in (None, *supported):
            shown = getattr(value, "name", value)  # of an enum
            yield f"{flag}{f' {shown}' if type(shown) in (str, int) else ''} asks for {feature}"
