"""vLLM's attention modules for CUDA and for ROCm. Their projections and fused kernels stay as they are."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer, should_skip_indexer_scoring
from vllm.models.deepseek_v32 import attention as cuda_code
from vllm.models.deepseek_v32.common.kernels import fused_q
from vllm.platforms import current_platform
from vllm.v1.worker.ubatching import dbo_current_ubatch_token_offset

import portable_nsa as nsa

from .backend import Backend


class _NoIndexerOp(SparseAttnIndexer):
    """The stock one demands DeepGEMM and warms its own kernels. Nothing calls this one."""

    def __init__(self, k_cache: Any, *args: Any, **kwargs: Any) -> None:
        torch.nn.Module.__init__(self)
        self.k_cache = k_cache


SparseAttnIndexer.register_oot(_NoIndexerOp)


class Attention(cuda_code.DeepseekV32Attention):
    """The base of both vendors'. As in vLLM, ROCm's code derives from CUDA's."""

    drafts = False  # whether it is a draft's

    def __init__(self, vllm_config: Any, *args: Any, attn_backend: Any = None, **kwargs: Any) -> None:
        cache = vllm_config.cache_config
        cache.cache_dtype = _as_stock_stores(cache.cache_dtype)
        super().__init__(vllm_config, *args, attn_backend=Backend, **kwargs)
        if self.indexer is not None:
            self.indexer.k_cache.get_attn_backend = self.get_attn_backend

    @property
    def topk_indices_buffer(self) -> Tensor:
        """The rows of the half that is running. Otherwise each would overwrite the picks that layers share."""
        offset = dbo_current_ubatch_token_offset()
        return self._picks[offset:] if offset else self._picks

    @topk_indices_buffer.setter
    def topk_indices_buffer(self, buffer: Tensor) -> None:
        self._picks = buffer

    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        if self.impl.latent_format == "fp8_raw" and self._k_scale_float != 1:
            raise nsa.UnsupportedError(
                f"portable_nsa does not serve {self.layer_name}, whose fp8 rows have a k_scale of "
                f"{self._k_scale_float}. Pass --kv-cache-dtype fp8_ds_mla"
            )

    def _select(self, index_q: Tensor, weights: Tensor) -> None:
        if (step := get_attention_context(self.indexer.k_cache.prefix)[0]) is None:
            self.impl.reserve(len(index_q), self.kv_a_layernorm.weight)
            return
        if self.impl.passes.cold:
            self.impl.warm(step, self, self._vllm_config)
        # A dense request needs no picks, but a draft's later steps may reuse them.
        part = step if self.drafts else get_attention_context(self.layer_name)[0]
        self.impl.select(step, part, index_q, weights, self)

    @eager_break_during_capture
    def _sparse_indexer_and_attn(
        self,
        positions: Tensor,
        q_c: Tensor,
        q_nope: Tensor,
        q_pe: Tensor,
        index_q_fp8: Tensor,
        index_k: Tensor | None,
        index_weights_out: Tensor,
        kv_c: Tensor,
        k_pe: Tensor,
        ql_nope: Tensor,
        mqa_q: Tensor,
        output: Tensor,
        layer_name: str,
    ) -> None:
        step = get_attention_context(layer_name)[0]
        self.impl.prepare_for_batch(step)  # `forward` does so too, but a breakable graph replays only this method
        # A short prompt has no graph and waits for the host, so a step that is all dense goes there directly.
        all_dense = step is not None and step.prefill is not None and not step.num_decode_tokens
        needs_picks = not all_dense or self.drafts or self.impl.passes.cold
        if needs_picks and self.indexer is not None and not self.skip_topk:
            self._select(index_q_fp8, index_weights_out)
        if step is None or not (tokens := step.num_actual_tokens):
            output.zero_()
            return
        if step.prefill is not None:
            given = torch.cat((q_nope, mqa_q), 2), kv_c, k_pe.unsqueeze(1), self.kv_cache, step
            if all_dense and tokens == output.shape[0] and self.impl.latent_format != "fp8_raw":  # which needs a view
                self.impl.forward_mha(*given, self._k_scale, output=output)
            else:
                self.forward_impl(*given, output)
            return
        latent, _ = self.impl.forward_mqa((ql_nope[:tokens], mqa_q[:tokens]), self.kv_cache, step, self)
        heads = output[:tokens].unflatten(1, (self.num_local_heads, self.v_head_dim))
        torch.bmm(latent.transpose(0, 1), self.W_UV, out=heads.transpose(0, 1))


class CudaAttention(Attention):
    """Skips a dense step's index query, as vLLM's code for ROCm does by itself."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.indexer is not None:
            self.indexer.wq_b.forward = functools.partial(self._index_query, self.indexer.wq_b.forward)

    def _index_query(self, project: Callable[[Tensor], Any], q_c: Tensor) -> Any:
        """No rows in a step that is all dense."""
        step, mode = get_attention_context(self.layer_name)[0], get_forward_context().cudagraph_runtime_mode
        if not self.drafts and should_skip_indexer_scoring(step, mode):
            return q_c.new_empty(0, self.indexer.n_head * self.indexer.head_dim), None
        return project(q_c)


def _fused_q(positions: Tensor, q_pe: Tensor, angles: Tensor, index_q: Any, *rest: Any, **options: Any) -> Any:
    """Leaves out the indexer's part of vLLM's kernel where `CudaAttention._index_query` gave no rows."""
    options["has_indexer"] = index_q is not None and len(index_q) > 0
    return fused_q(positions, q_pe, angles, index_q, *rest, **options)


cuda_code.fused_q = _fused_q


def for_rocm(stock: Any) -> type:
    """ROCm's class names aiter's backend outright. `Attention` follows it among the bases, and overrides that."""

    class RocmAttention(stock, Attention):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._fp8_kv = False  # all that it still decides is whether queries are rounded to fp8

        def _run_indexer(self, q_c: Tensor, index_q_fp8: Tensor, index_k: Tensor | None, weights: Tensor) -> None:
            self._select(index_q_fp8, weights)

    return RocmAttention


def _as_stock_stores(cache_dtype: str) -> str:
    """vLLM gives "fp8" rows their scales for some of its backends only, which it knows by name."""
    if not current_platform.is_cuda() or current_platform.is_device_capability_family(100):
        return cache_dtype
    always = cache_dtype == "auto" and current_platform.is_device_capability_family(120)
    return "fp8_ds_mla" if always or cache_dtype in ("fp8", "fp8_e4m3") else cache_dtype
