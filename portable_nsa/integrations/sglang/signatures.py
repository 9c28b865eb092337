"""The parameters of the functions of SGLang's that the plugin replaces, wraps or calls past their public surface."""

import inspect
import pkgutil

from portable_nsa import UnsupportedError

_BACKEND = "layers.attention.dsa_backend:DeepseekSparseAttnBackend."
_INDEXER = "layers.attention.dsa.dsa_indexer:Indexer."
_POOLED = "layers.attention.dsa.dsa_indexer_kpool:IndexerKPool."
_MLA = "models.deepseek_v2:DeepseekV2AttentionMLA."
_TBO = "batch_overlap.two_batch_overlap:"
_ATTEND = (
    "q k v layer forward_batch save_kv_cache q_rope k_rope topk_indices cos_sin_cache is_neox llama_4_scaling"
    " | attn_sink asm_q8"
)
_DRAFT = "topk speculative_num_steps seed_dsa_topk_from_draft_extend"

# Those after a bar came with 1.0.1, as did a function whose parameters start with one.
KNOWN = {
    _BACKEND + "__init__": f"model_runner skip_prefill speculative_step_id {_DRAFT}",
    _BACKEND + "forward_extend": _ATTEND,
    _BACKEND + "forward_decode": _ATTEND,
    _BACKEND + "set_dsa_prefill_impl": "forward_batch",
    _BACKEND + "init_forward_metadata": "forward_batch",
    _BACKEND + "init_forward_metadata_out_graph": "forward_batch in_capture",
    _BACKEND + "init_forward_metadata_in_graph": "forward_batch",
    _BACKEND + "init_cuda_graph_state": "max_bs max_num_tokens",
    _BACKEND + "get_indexer_metadata": "layer_id forward_batch",
    "layers.attention.dsa_backend:DeepseekSparseAttnMultiStepBackend.__init__": f"model_runner {_DRAFT}",
    _INDEXER + "forward_cuda": "x q_lora positions forward_batch layer_id return_indices | use_cuda_graph",
    _INDEXER + "forward_k_only": "| x positions forward_batch layer_id",
    _POOLED + "forward_cuda": "| x q_lora positions forward_batch layer_id return_indices use_cuda_graph",
    _POOLED + "forward_k_only": "| x positions forward_batch layer_id",
    _INDEXER + "_fused_k_prepare_and_store": "key_raw positions forward_batch layer_id act_quant out_cache_loc",
    _INDEXER + "_store_index_k_cache": "forward_batch layer_id key act_quant out_cache_loc",
    _INDEXER + "_maybe_rotate": "x",
    _INDEXER + "_aiter_fused_fp8_prepare_and_store": "| x q_lora positions forward_batch layer_id num_tokens",
    "layers.attention.dsa.gfx950_fused_indexer:Gfx950FusedIndexer._constants": "|",
    "layers.attention.dsa.dsa_indexer:can_use_dsa_fused_store": "key_dtype indices_dtype page_size",
    _MLA + "_fuse_rope_for_trtllm_mla": "forward_batch",
    _MLA + "_skip_rope_for_dsa_tilelang_fused": "",
    _MLA + "_set_mla_kv_buffer": "latent_cache kv_a k_pe forward_batch",
    _MLA + "forward_core": "intermediate_state",
    _MLA + "op_prepare": "state",
    "arg_groups.model_hook:_validate_dsa_tbo_index_sharing": "| server_args hf_config",
    "layers.deep_gemm_wrapper:configure_deep_gemm_num_sms": "num_sms",
    "model_executor.model_runner:ModelRunner.load_model": "",
    "model_executor.model_runner:ModelRunner.init_attention_backends": "",
    _TBO + "split_spec_info": "spec_info start_seq_index end_seq_index start_token_index end_token_index",
    _TBO + "TboForwardBatchPreparer.prepare_raw": (
        "batch tbo_children_num_token_non_padded | tbo_children_num_token_non_padded_cpu"
    ),
    "layers.attention.tbo_backend:TboAttnBackend._dispatch_children_from_replay_view": "fb_view",
    "mem_cache.memory_pool:ReqToTokenPool.alloc": "reqs",
    "managers.scheduler_components.output_streamer:SchedulerOutputStreamer.stream_output": (
        "reqs return_logprob skip_req"
    ),
}
HY4_FLASH = {
    f"models.hunyuan_v4_flash:{name}.forward": "x q_lora positions forward_batch layer_id return_indices"
    for name in ("FlashIndexPool", "FlashWindowIndexer")
}


def check(functions: dict[str, str] = KNOWN) -> None:
    """Raises with every function that this SGLang lacks, or gives other parameters."""
    changed = []
    for path, known in functions.items():
        old, _, added = (part.split() for part in known.partition("|"))
        try:
            function = pkgutil.resolve_name(f"sglang.srt.{path}")
        except (AttributeError, ModuleNotFoundError):
            changed += [] if known.startswith("|") else [f"{path} is missing"]
            continue
        found = [name for name in inspect.signature(function).parameters if name != "self"]
        if found not in (old, old + added):
            changed.append(f"{path} takes ({', '.join(found)}), not ({', '.join(old + added)})")
    if changed:
        raise UnsupportedError(f"in this SGLang, {'; '.join(changed)}")
