"""Prefills whose requests all fit within top-k, which vLLM's own code serves with dense attention."""

from typing import Any

from vllm.model_executor.layers.attention import sparse_mla_attention as stock
from vllm.platforms import current_platform
from vllm.v1.attention.backend import max_decode_query_len


class Builder(stock.SparseMLACommonMetadataBuilder):
    """vLLM's own, asked only for the steps that it would serve densely."""

    metadata_cls = stock.SparseMLACommonMetadata

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        heads = vllm_config.model_config.get_num_attention_heads(vllm_config.parallel_config)
        self.reorder_batch_threshold = max(_longest_sparse(heads, self.topk_tokens), max_decode_query_len(vllm_config))
        self.topk_mask_workspace = None

    def split(self, step: Any) -> dict[str, Any]:
        """The fields that tell the model which requests are dense, after the sparse ones. Empty if none are."""
        if step.max_query_len <= self.reorder_batch_threshold:
            return {}
        new_lens, lengths = step.query_start_loc_cpu.diff().tolist(), step.seq_lens_cpu_upper_bound.tolist()
        first = next((at for at, new in enumerate(new_lens) if new > self.reorder_batch_threshold), None)
        padded = sum(new_lens) != step.num_actual_tokens or 0 in new_lens  # for a full graph, which is always sparse
        if first is None or padded or max(lengths[first:]) > self.topk_tokens:
            return {}
        built = self.build(0, step)
        return {name: getattr(built, name) for name in ("num_decodes", "num_decode_tokens", "num_prefills", "prefill")}

    def _build_req_id_per_token(self, common_attn_metadata: Any) -> None:
        """Only vLLM's sparse kernels read it."""


def _longest_sparse(heads: int, topk: int) -> int:
    """New tokens, up to which a request is cheaper to attend sparsely. At a top-k of 2048 they are those of stock."""
    if current_platform.is_rocm():
        return 1
    if current_platform.is_device_capability_family(100):
        return topk // (16 if heads <= 32 else 8 if heads == 64 else 2)
    return topk // (16 if 16 <= heads <= 32 else 8)
