"""Which of SGLang's launch options the plugin can serve."""

from collections.abc import Iterator, Mapping
from typing import Any

from .. import plugins
from . import architectures

# Each option's supported values besides None, and what any other value asks for. An option that a version lacks passes.
_Options = dict[str, tuple[tuple[object, ...], str]]
_OPTIONS: _Options = {
    "attention_backend": (("dsa", "nsa"), "another attention backend"),
    "prefill_attention_backend": (("dsa", "nsa"), "another attention backend"),
    "decode_attention_backend": (("dsa", "nsa"), "another attention backend"),
    "speculative_algorithm": (("EAGLE", "EAGLE3", "NEXTN", "STANDALONE"), "speculation other than EAGLE's"),
    "speculative_eagle_topk": ((0, 1), "draft trees"),
    "enable_multi_layer_eagle": ((False,), "a draft model for each step"),
    "attn_cp_size": ((1,), "context parallelism"),
    "dcp_size": ((1,), "context parallelism"),
    "enable_prefill_cp": ((False,), "context parallelism"),
    "enable_dsa_cache_layer_split": ((False,), "a cache split by layer"),
    "enable_kv_cache_sharding": ((False,), "a sharded cache"),
    "enable_unified_memory": ((False,), "virtual slots"),
    "enable_hisparse": ((False,), "a cache on the host"),
    "enable_fp4_indexer": ((False,), "FP4 index keys"),
    "enable_dsa_fp4_indexer": ((False,), "FP4 index keys"),
    "speculative_draft_kv_cache_dtype": (("auto", "bf16", "bfloat16", "fp8_e4m3"), "rows other than bf16 or e4m3"),
    "enable_flashindexer": ((False,), "an approximate selection"),
    "enable_nvidia_megakernel": ((False,), "fused steps with their own attention"),
    "enable_amd_monokernel": ((False,), "fused steps with their own attention"),
    "enable_torch_compile": ((False,), "torch.compile"),
    "enable_pdmux": ((False,), "prefill and decode at once"),
    "cuda_graph_backend_prefill": (("breakable", "disabled"), "prefill graphs that hold the attention"),
    "cuda_graph_backend_decode": (("full", "disabled"), "decode graphs in pieces"),
    "cuda_graph_persistence": ((), "saved graphs, which would outlive their plans"),
}
_WITH_POOLED_KEYS: _Options = {
    "disaggregation_mode": (("null",), "a request's unfinished group of index keys to pass between servers"),
}


def check(arguments: Mapping[str, Any], model: Any) -> None:
    """Raises for all that is unsupported in SGLang's resolved arguments and in the target's transformers config."""
    options = _OPTIONS | (_WITH_POOLED_KEYS if architectures.pools_keys(model) else {})
    plugins.refuse([*architectures.objections(model), *_option_objections(arguments, options)])


def _option_objections(arguments: Mapping[str, Any], options: _Options) -> Iterator[str]:
    values = dict(arguments)
    if graphs := values.get("cuda_graph_config"):  # it overrides the flag
        decode = graphs["decode"]
        values["cuda_graph_backend_decode"] = decode["backend"] if isinstance(decode, Mapping) else decode.backend
    for name, (supported, feature) in options.items():
        if (value := values.get(name)) not in (None, *supported):
            yield f"--{name.replace('_', '-')}{'' if value is True else f' {value}'} asks for {feature}"
