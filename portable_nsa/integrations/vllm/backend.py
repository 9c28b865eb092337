"""vLLM's attention backend. Its fused kernel has written both caches, so a layer only selects and attends.

A plan is made inside each forward pass, by the first layer that needs it, from the buffers that vLLM refills for each
step. So a graph plans for itself, each with a plan of its own size, and building the metadata launches nothing.
"""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform
from vllm.v1.attention import backend
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

import portable_nsa as nsa

from .. import plugins
from . import libraries, options

WORKSPACE_BYTES = 256 << 20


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
    # The model reads these. Every token takes the sparse path, with its rank's own heads.
    prefill: ClassVar[None] = None
    shardq: ClassVar[None] = None

    def batch(self) -> nsa.Batch:
        """Chunks, decodes, verify and draft steps alike. The host's lengths may be only bounds, so none is used."""
        new_lens, tokens = self.query_start_loc.diff(), self.num_actual_tokens
        # A dummy run has lengths that need not fit the table, but no slots.
        unstored = self.slot_mapping.index_select(0, self.query_start_loc[:-1].clamp(max=tokens - 1)) < 0
        prefix_lens = (self.seq_lens - new_lens).masked_fill_(unstored, -1)
        return nsa.Batch.extend(self.table, prefix_lens, new_lens, page_size=self.page_size, num_tokens=tokens)


class Builder(backend.AttentionMetadataBuilder):
    _cudagraph_support = backend.AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)  # which is abstract
        self._longest_decode = backend.max_decode_query_len(vllm_config)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        plugins.raise_faults()  # this runs before a replay too, and only the host can raise what a graph found
        step, requests = common_attn_metadata, common_attn_metadata.num_reqs
        lengths = step.query_start_loc[: requests + 1], step.seq_lens[:requests]
        sizes = self.kv_cache_spec.block_size, step.num_actual_tokens
        return Metadata(step.block_table_tensor, *lengths, step.slot_mapping, *sizes, self._prefills(step))

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Metadata:
        """A graph serves any lengths, so its ranks share nothing."""
        return dataclasses.replace(self.build(0, common_attn_metadata), prefills=[])

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """vLLM advances its buffers in place, and each draft step plans from them."""

    def _prefills(self, step: Any) -> list[tuple[int, int]]:
        """The host's bounds are exact for these requests."""
        if step.max_query_len <= self._longest_decode or step.seq_lens_cpu_upper_bound is None:
            return []
        requests = zip(step.seq_lens_cpu_upper_bound.tolist(), step.query_start_loc_cpu.diff().tolist(), strict=False)
        return [(length, new) for length, new in requests if new > self._longest_decode]


class Passes:
    """What the layers of one model share: a SparseAttention, and the plans of the forward passes under way."""

    def __init__(self, config: nsa.Config, layout: dict[str, Any], device: torch.device, overlapped: bool) -> None:
        # On a B200, vLLM's own kernel for these rows computes in fp8 too.
        rounds = layout["latent_format"] == "fp8_raw" and current_platform.is_cuda() and not envs.VLLM_BATCH_INVARIANT
        settings: dict[str, Any]
        settings = {"batch_invariant": bool(envs.VLLM_BATCH_INVARIANT), "workspace_bytes": WORKSPACE_BYTES}
        if device.type == "cuda" and current_platform.is_cuda():
            libraries.offer_deep_gemm()
        choice = plugins.choose_kernels(config, layout, "trtllm-fp8" if rounds else None, device=device, **settings)
        self.attn = nsa.SparseAttention(config, device=device, kernels=choice, **settings)
        self.kernels = plugins.in_words(choice)
        # A half's all-gather would run beside the other half's collectives, in an order that ranks need not share.
        self._sharing = "never" if overlapped else plugins.sharing()
        self._plans: dict[int, dict[tuple[int, int], nsa.Plan]] = {}  # by half, then by table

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

    def plan(self, step: Metadata) -> nsa.Plan:
        """Layers and their indexers have a plan in common wherever vLLM gives them one table."""
        plans, key = self._plans[dbo_current_ubatch_id()], (step.table.data_ptr(), step.page_size)
        if key not in plans:
            plans[key] = self.attn.plan(step.batch())
            plugins.watch(self.attn, plans[key])
        return plans[key]


class Impl(backend.MLAAttentionImpl):
    """One layer's calls. Its model sets `passes`, and says which layers `lead` a forward pass."""

    is_sparse, supports_dense_mha_prefill, supports_pcp = True, False, False
    passes: Passes
    leads: bool

    def __init__(self, num_heads: int, head_size: int, scale: float, kv_cache_dtype: str, **others: Any) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.latent_format = options.LATENT_FORMATS[kv_cache_dtype]
        self._caches = WeakIdKeyDictionary()  # by vLLM's tensor: it binds others for profiling, and frees them

    def prepare_for_batch(self, attn_metadata: Metadata | None) -> None:
        if self.leads:
            self.passes.begin()

    def record_logical_topk_ready(self) -> None:
        """The picks are read on the stream that wrote them."""

    def select(self, step: Metadata, keys: Any, index_q: Tensor, weights: Tensor, layer: Any) -> None:
        """The queries are fp8, with their scales in the weights. Widening and quantising them again changes nothing."""
        if tokens := step.num_actual_tokens:
            cache = self._cache(keys.kv_cache, "fp8_preshuffled" if keys.uses_shuffled_layout else "fp8")
            queries, picks = index_q[:tokens].to(layer.act_dtype), layer.topk_indices_buffer[:tokens]
            plan, group = self.passes.plan(step), self.passes.group(step)
            self.passes.attn.select(plan, cache, queries, weights[:tokens], out=picks, group=group)

    def forward_mqa(
        self, q: tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Metadata, layer: Any
    ) -> tuple[Tensor, None]:
        if not attn_metadata.num_actual_tokens:
            return q[0].new_empty(q[0].shape), None
        plan, picks = self.passes.plan(attn_metadata), layer.topk_indices_buffer[: attn_metadata.num_actual_tokens]
        return self.passes.attn.attend(plan, self._cache(layer.kv_cache, None), q, picks), None

    def reserve(self, tokens: int, like: Tensor) -> None:
        """Shows vLLM's memory profile, which runs no attention, what a layer allocates."""
        config = self.passes.attn.config
        row = config.heads * config.latent_dim + 2 * config.index_heads * config.index_dim + 4 * config.topk
        like.new_empty(WORKSPACE_BYTES + tokens * row * like.element_size(), dtype=torch.uint8)
        if self.leads and (ranks := self.passes.ranks) is not None:  # connecting them takes memory too
            torch.distributed.all_reduce(like.new_zeros(1), group=ranks.device_group)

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
