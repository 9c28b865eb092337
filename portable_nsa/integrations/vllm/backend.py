"""vLLM's attention backend. Its fused kernel has written both caches, so a layer only selects and attends.

A plan is made inside each forward pass, by the first layer that needs it, from the buffers that vLLM refills for each
step. So a graph plans for itself, each with a plan of its own size, and a sparse step's metadata launches nothing.
"""

import dataclasses
import shutil
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention.mla_attention import MLAAttention, MLACommonBaseImpl
from vllm.platforms import current_platform
from vllm.utils.flashinfer import has_flashinfer
from vllm.v1.attention import backend
from vllm.v1.attention.ops import shardq
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

import portable_nsa as nsa

from .. import plugins
from . import dense, libraries, options, shards, warmup

WORKSPACE_BYTES = 256 << 20
_DENSE_ARGUMENTS = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "v_head_dim", "kv_b_proj"


@dataclasses.dataclass
class Metadata:
    """Views of vLLM's buffers for one step, or for one half of it."""

    table: Tensor
    query_start_loc: Tensor
    seq_lens: Tensor  # with the step's tokens
    slot_mapping: Tensor
    page_size: int
    num_actual_tokens: int
    prefills: list[tuple[int, int]]  # on the host: the length and the new tokens of each chunk of a prompt
    # The model reads the rest. Its "decodes" are the first requests, which attend sparsely, and usually all.
    num_decodes: int
    num_decode_tokens: int
    num_prefills: int = 0
    prefill: Any = None  # vLLM's own metadata of the others, which attend densely
    shardq: ClassVar[None] = None  # or vLLM's model code would shard the step for its own kernels
    shard: shards.Shard | None = None

    def batch(self, requests: int, tokens: int) -> nsa.Batch:
        """Of the first requests: chunks, decodes, verify and draft steps alike."""
        return nsa.Batch.extend(self.table, *self._lens(requests, tokens), page_size=self.page_size, num_tokens=tokens)

    def shard_batch(self, shard: shards.Shard) -> nsa.Batch:
        cached = self._lens(self.num_decodes, self.num_decode_tokens)[0].index_select(0, shard.rows)
        lens = (cached + shard.offsets).masked_fill_(cached < 0, -1), shard.new_lens
        return nsa.Batch.extend(
            self.table, *lens, rows=shard.rows, page_size=self.page_size, num_tokens=len(shard.tokens)
        )

    def _lens(self, requests: int, tokens: int) -> tuple[Tensor, Tensor]:
        """Of the prefixes and of the new tokens. The host's lengths may be only bounds."""
        starts = self.query_start_loc[:requests]
        new_lens = self.query_start_loc[1 : requests + 1] - starts
        # A dummy run has lengths that need not fit the table, but no slots.
        unstored = self.slot_mapping.index_select(0, starts.clamp(max=tokens - 1)) < 0
        return (self.seq_lens[:requests] - new_lens).masked_fill_(unstored, -1), new_lens


class Builder(backend.AttentionMetadataBuilder):
    _cudagraph_support = backend.AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)  # which is abstract
        self._longest_decode = backend.max_decode_query_len(vllm_config)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        layers = [layer for layer in layers if isinstance(layer, MLAAttention)]  # and not the caches of index keys
        self._shards = any(layer.use_shardq for layer in layers)
        self._dense = None
        if layers and layers[0].prefill_backend is not None:
            self._dense = dense.Builder(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        plugins.raise_faults()  # this runs before a replay too, and only the host can raise what a graph found
        step = common_attn_metadata
        sparse = self._sparse(step, self._prefills(step))
        if sparse.prefills and self._shards and (shard := shards.of(step, self.vllm_config, self.device)):
            return dataclasses.replace(sparse, shard=shard)
        if sparse.prefills and self._dense and (split := self._dense.split(step)):
            return dataclasses.replace(sparse, prefills=[], **split)
        return sparse

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Metadata:
        """A graph serves any lengths, so it is all sparse, and its ranks share nothing."""
        return self._sparse(common_attn_metadata, [])

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """vLLM advances its buffers in place, and each draft step plans from them."""

    def _sparse(self, step: Any, prefills: list[tuple[int, int]]) -> Metadata:
        buffers, tokens = (step.query_start_loc, step.seq_lens, step.slot_mapping), step.num_actual_tokens
        page_size = self.kv_cache_spec.block_size
        return Metadata(step.block_table_tensor, *buffers, page_size, tokens, prefills, step.num_reqs, tokens)

    def _prefills(self, step: Any) -> list[tuple[int, int]]:
        """The host's bounds are exact for these requests."""
        if step.max_query_len <= self._longest_decode or step.seq_lens_cpu_upper_bound is None:
            return []
        requests = zip(step.seq_lens_cpu_upper_bound.tolist(), step.query_start_loc_cpu.diff().tolist(), strict=False)
        return [(length, new) for length, new in requests if new > self._longest_decode]


class Passes:
    """What the layers of one model share: a SparseAttention, and the plans of the forward passes under way."""

    def __init__(
        self, config: nsa.Config, layout: dict[str, Any], device: torch.device, overlapped: bool, sharded: bool
    ) -> None:
        if device.type == "cuda" and current_platform.is_cuda():
            libraries.offer_deep_gemm()
        self.attn, self.kernels = _attention(config, layout, device)
        self.all_heads = self.attn  # for a rank's own tokens
        if sharded:
            config = dataclasses.replace(config, heads=config.heads * get_tp_group().world_size)
            self.all_heads = _attention(config, layout, device)[0]
        # A half's all-gather would run beside the other half's collectives, in an order that ranks need not share.
        self._sharing = "never" if overlapped else plugins.sharing()
        self._plans: dict[int, dict[tuple[object, ...], nsa.Plan]] = {}  # by half, then by table and size
        self.cold = device.type != "cpu"  # where the reference has nothing to compile

    @property
    def ranks(self) -> Any:
        """vLLM's group of the ranks that may share a selection, or None."""
        return None if self._sharing == "never" or get_tp_group().world_size == 1 else get_tp_group()

    def group(self, step: Metadata) -> Any:
        """The process group that shares this step's selection, or None. Every rank decides alike."""
        if not step.prefills or (ranks := self.ranks) is None:
            return None
        # vLLM keeps its own all-reduce only for ranks that are fully linked, or for a pair.
        all_reduce = getattr(ranks.device_communicator, "ca_comm", None)
        nvlink = not getattr(all_reduce, "disabled", True) and getattr(all_reduce, "fully_connected", False)
        pays = plugins.sharing_pays(self.attn.config, step.prefills, ranks.world_size, nvlink)
        return ranks.device_group if pays or self._sharing == "always" else None

    def begin(self) -> None:
        self._plans[dbo_current_ubatch_id()] = {}

    def plan(self, step: Metadata, requests: int, tokens: int) -> nsa.Plan:
        """For the step's first requests."""
        return self._plan(self.attn, step, (requests, tokens), lambda: step.batch(requests, tokens))

    def shard_plan(self, step: Metadata, shard: shards.Shard) -> nsa.Plan:
        return self._plan(self.all_heads, step, "shard", lambda: step.shard_batch(shard))

    def _plan(
        self, attn: nsa.SparseAttention, step: Metadata, part: object, batch: Callable[[], nsa.Batch]
    ) -> nsa.Plan:
        """Layers and indexers share it if vLLM gives them one table."""
        plans, key = self._plans[dbo_current_ubatch_id()], (step.table.data_ptr(), step.page_size, part)
        if key not in plans:
            plans[key] = attn.plan(batch())
            plugins.watch(attn, plans[key])
        return plans[key]


def _attention(config: nsa.Config, layout: dict[str, Any], device: torch.device) -> tuple[nsa.SparseAttention, str]:
    """With its choice of kernels in words."""
    invariant, in_fp8 = bool(envs.VLLM_BATCH_INVARIANT), None
    if layout["latent_format"] == "fp8_raw" and device.type == "cuda" and not invariant:  # as vLLM's own kernels do
        in_fp8 = "aiter-fp8" if current_platform.is_rocm() else "trtllm-fp8"
    settings: dict[str, Any] = {"device": device, "batch_invariant": invariant, "workspace_bytes": WORKSPACE_BYTES}
    choice = plugins.choose_kernels(config, layout, in_fp8, **settings)
    return nsa.SparseAttention(config, kernels=choice, **settings), plugins.in_words(choice)


class Impl(MLACommonBaseImpl):
    """One layer's calls, of which the dense one is inherited. Its model sets `passes`, and which layers `lead` one."""

    is_sparse, supports_pcp, masked_mha_available = True, False, False
    passes: Passes
    leads: bool

    def __init__(self, num_heads: int, head_size: int, scale: float, kv_cache_dtype: str, **others: Any) -> None:
        super().__init__(num_heads, head_size, scale, 1, kv_cache_dtype, *(others[name] for name in _DENSE_ARGUMENTS))
        config = get_current_vllm_config()
        # A dense step's bits differ.
        self.supports_dense_mha_prefill = not (
            envs.VLLM_BATCH_INVARIANT or config.attention_config.sparse_mla_force_mqa
        )
        fits = (num_heads, self.qk_nope_head_dim, self.qk_rope_head_dim) == (128, 128, 64)
        self._use_flashinfer_concat_mla_k = fits and has_flashinfer() and shutil.which("ninja") is not None  # as stock
        self.latent_format = options.LATENT_FORMATS[kv_cache_dtype]
        self.use_shardq = shards.wanted(config, num_heads, self.latent_format)
        self._caches = WeakIdKeyDictionary()  # by vLLM's tensor: it binds others for profiling, and frees them

    def prepare_for_batch(self, attn_metadata: Metadata | None) -> None:
        if self.leads:
            self.passes.begin()

    def record_logical_topk_ready(self) -> None:
        """The picks are read on the stream that wrote them."""

    def select(self, step: Metadata, part: Metadata, index_q: Tensor, weights: Tensor, layer: Any) -> None:
        """For the requests that are sparse in `part`, or this rank's share of them.

        The queries are fp8, with their scales in the weights. Widening and quantising them again changes nothing.
        """
        passes, keys, picks = self.passes, self._keys(layer), layer.topk_indices_buffer
        requests, tokens, group = part.num_decodes, part.num_decode_tokens, None
        if shard := part.shard:
            queries = index_q.view(torch.uint8).index_select(0, shard.tokens).view(index_q.dtype).to(layer.act_dtype)
            plan, own = passes.shard_plan(step, shard), weights.index_select(0, shard.tokens)
            passes.all_heads.select(plan, keys, queries, own, out=picks[shard.picks])
            requests, tokens = shard.decodes, shard.exchange.num_decode_tokens
        else:
            group = passes.group(part)
        if tokens:
            plan, queries = passes.plan(step, requests, tokens), index_q[:tokens].to(layer.act_dtype)
            passes.attn.select(plan, keys, queries, weights[:tokens], out=picks[:tokens], group=group)

    def forward_mqa(
        self, q: tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Metadata, layer: Any
    ) -> tuple[Tensor, None]:
        passes, step = self.passes, attn_metadata
        if not step.num_decode_tokens:
            return q[0].new_empty(q[0].shape), None
        rows, picks = self._cache(layer.kv_cache, None), layer.topk_indices_buffer
        if not (layer.use_shardq and (shard := step.shard)):  # a draft may be handed its target's metadata
            plan = passes.plan(step, step.num_decodes, step.num_decode_tokens)
            return passes.attn.attend(plan, rows, q, picks[: step.num_decode_tokens]), None
        (decode_q, own_q), decoded = shardq.shard_q(q, shard.exchange), None
        if tokens := len(decode_q):
            decoded = passes.attn.attend(passes.plan(step, shard.decodes, tokens), rows, decode_q, picks[:tokens])
        own = passes.all_heads.attend(passes.shard_plan(step, shard), rows, own_q, picks[shard.picks])
        return shardq.unshard_out(own, shard.exchange, decoded), None

    def warm(self, step: Metadata, layer: Any, config: Any) -> None:
        """At a model's first step with caches, which is one of vLLM's own warm-up."""
        self.passes.cold = False
        if config.kernel_config.enable_jit_warmup:
            inputs = self._keys(layer), self._cache(layer.kv_cache, None), step.table, layer.act_dtype
            requests, tokens = config.scheduler_config.max_num_seqs, config.scheduler_config.max_num_batched_tokens
            warmup.warm(self.passes.attn, *inputs, requests, tokens)
            if layer.use_shardq:  # a rank has two runs of each request
                warmup.warm(self.passes.all_heads, *inputs, 2 * requests, shardq.shardq_rank_tokens(config, tokens))

    def reserve(self, tokens: int, like: Tensor) -> None:
        """Shows vLLM's memory profile, which runs no attention, what a layer allocates."""
        config = self.passes.attn.config
        row = config.heads * config.latent_dim + 2 * config.index_heads * config.index_dim + 4 * config.topk
        row += self.use_shardq * 3 * config.heads * (config.latent_dim + config.rope_dim)  # the exchange's copies
        like.new_empty(WORKSPACE_BYTES + tokens * row * like.element_size(), dtype=torch.uint8)
        if self.leads and (ranks := self.passes.ranks) is not None:  # connecting them takes memory too
            torch.distributed.all_reduce(like.new_zeros(1), group=ranks.device_group)

    def _keys(self, layer: Any) -> nsa.Cache:
        keys = layer.indexer.k_cache
        return self._cache(keys.kv_cache, "fp8_preshuffled" if keys.uses_shuffled_layout else "fp8")

    def _cache(self, tensor: Tensor, index_format: str | None) -> nsa.Cache:
        """Latent rows, or with a format index keys. vLLM never rotates those, and its scales are powers of two."""
        if tensor not in self._caches:
            alias = tensor.detach()  # the tensor itself would keep its own entry alive
            self._caches[tensor] = nsa.Cache.wrap(
                self.passes.attn.config,
                *((None, alias) if index_format else (alias, None)),
                page_size=tensor.shape[1],
                latent_format=self.latent_format,
                index_format=index_format or "fp8",
                hadamard=False,
                fp8=current_platform.fp8_dtype(),
                power_of_two_scales=True,
            )
        return self._caches[tensor]


class Backend(backend.AttentionBackend):
    """For the latent rows and for the index keys."""

    supported_kv_cache_dtypes: ClassVar = list(options.LATENT_FORMATS)

    @staticmethod
    def get_name() -> str:
        return "PORTABLE_NSA"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [options.PAGE_SIZE]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
