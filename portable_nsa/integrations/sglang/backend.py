"""SGLang's attention backend. Each forward mode becomes a `Batch`, and from there on all modes are alike."""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.attention import base_attn_backend
from sglang.srt.runtime_context import get_exec, get_parallel
from torch import Tensor

import portable_nsa as nsa

from . import faults, options
from .pools import Pools


def to_batch(table: Tensor, forward_batch: Any, draft_step: int | None = None) -> nsa.Batch:
    """Converts SGLang's `seq_lens`, whose meaning changes with the mode. It reads nothing from the device."""
    mode, lengths, rows = forward_batch.forward_mode, forward_batch.seq_lens, forward_batch.req_pool_indices

    def real(prefix_lens: Tensor) -> Tensor:
        return torch.where(rows > 0, prefix_lens, -1)  # SGLang keeps row 0 for the requests that it pads with

    if mode.is_target_verify():  # the drafts are not counted
        return nsa.Batch.verify(table, real(lengths), forward_batch.spec_info.draft_token_num, page_size=1, rows=rows)
    if mode.is_decode_or_idle():  # the new token is counted, but no draft step is
        return nsa.Batch.decode(
            table, real(lengths + (-1 if draft_step is None else draft_step)), page_size=1, rows=rows
        )
    if mode.name not in ("EXTEND", "MIXED", "DRAFT_EXTEND_V2"):
        raise nsa.UnsupportedError(f"portable_nsa does not serve SGLang's forward mode {mode.name}")
    new_lens = torch.as_tensor(forward_batch.extend_seq_lens, device=lengths.device)
    on_host = forward_batch.extend_seq_lens_cpu
    num_tokens = len(forward_batch.positions) if on_host is None else sum(on_host)
    return nsa.Batch.extend(table, real(lengths - new_lens), new_lens, page_size=1, rows=rows, num_tokens=num_tokens)


def is_empty(forward_batch: Any) -> bool:
    """SGLang may not plan such a step, so the backend's plan may be an older step's."""
    return forward_batch.forward_mode.is_idle() or not forward_batch.batch_size


class Backend(base_attn_backend.AttentionBackend):
    """Stands for `DeepseekSparseAttnBackend`."""

    needs_cpu_seq_lens = False
    requires_eager_metadata = True  # or 1.0.1 may capture `init_forward_metadata_out_graph`, and stop calling it
    use_mha = False
    plan: nsa.Plan

    def __init__(
        self,
        model_runner: Any,
        skip_prefill: bool = False,
        speculative_step_id: int | None = None,
        seed_dsa_topk_from_draft_extend: bool = False,
    ) -> None:
        self.req_to_token_pool, self.token_to_kv_pool = model_runner.req_to_token_pool, model_runner.token_to_kv_pool
        self.kv_cache_dtype = model_runner.kv_cache_dtype
        self.runner_ids = getattr(model_runner, "runner_ids", None)
        # 0.5.17 sizes EAGLE's mask by this, and a request can run past the context as far as the table goes.
        self.max_context_len = self.req_to_token_pool.req_to_token.shape[1]
        config = options.config(model_runner.model_config.hf_config, tp=get_parallel().attn_tp_size)
        self._settings: dict[str, Any] = {
            "device": self.req_to_token_pool.req_to_token.device,
            "kernels": options.kernels(),
            "batch_invariant": get_exec().deterministic.enable_deterministic_inference,
        }
        self.attn = nsa.SparseAttention(config, **self._settings)
        self._by_scale = {config.scale: self.attn}
        self.pools = Pools(config, self.token_to_kv_pool)
        self._draft_step = speculative_step_id
        self._graph_plans: dict[tuple[int, int], nsa.Plan] = {}

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self.plan = self._new_plan(self._batch(forward_batch))

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """Runs before each replay. The graph plans for itself, but only the host can raise what it found."""
        faults.check(self.attn)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """The graph plans for itself, from the runner's static buffers."""
        batch = self._batch(forward_batch)
        size = batch.num_requests, batch.num_tokens
        if size in self._graph_plans:
            with faults.naming_the_request():
                self._graph_plans[size].update(batch)
        else:
            self._graph_plans[size] = self._new_plan(batch)
        self.plan = self._graph_plans[size]

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Each graph's plan is made in its warm-up."""

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """A chain's plan does not depend on what was drafted."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def shared_read_ends(self, fm: Any) -> Any:
        """Every layer reads `req_to_token`. Only 1.0.1 asks."""
        return base_attn_backend.SharedReadEnds.UNKNOWN

    def get_indexer_metadata(self, layer_id: int, forward_batch: Any) -> "Backend":
        """How the indexer reaches this backend through SGLang's wrappers."""
        return self

    def forward(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        topk_indices: Tensor | None = None,
        **extras: Any,
    ) -> Tensor:
        """`q` is the absorbed query and `k` the latent. Each may hold its rotary part too."""
        if asked := [name for name, value in extras.items() if value is not None and value is not False]:
            raise nsa.UnsupportedError(f"portable_nsa does not serve attention with {', '.join(asked)}")
        config = self.attn.config
        if is_empty(forward_batch):
            return q.new_zeros(len(q), config.heads, config.latent_dim)
        if topk_indices is None:
            raise nsa.InputError(f"topk_indices: layer {layer.layer_id} has no selection, its own or an earlier one")
        cache = self.pools.latent(layer.layer_id)
        if save_kv_cache and k is not None:
            self.attn.store(self.plan, cache, _rows(k, k_rope), None)
        return self._with_scale(layer.scaling).attend(self.plan, cache, _rows(q, q_rope, config.heads), topk_indices)

    forward_extend = forward_decode = forward

    def _new_plan(self, batch: nsa.Batch) -> nsa.Plan:
        with faults.naming_the_request():
            plan = self.attn.plan(batch)
        faults.watch(self.attn, plan)
        return plan

    def _with_scale(self, scale: float) -> nsa.SparseAttention:
        """The layer's own scale is the authority. `self.attn` still makes every plan, and so hears of every fault."""
        if scale not in self._by_scale:
            config = dataclasses.replace(self.attn.config, scale=scale)
            self._by_scale[scale] = nsa.SparseAttention(config, **self._settings)
        return self._by_scale[scale]

    def _batch(self, forward_batch: Any) -> nsa.Batch:
        return to_batch(self.req_to_token_pool.req_to_token, forward_batch, self._draft_step)


class DraftBackends:
    """Stands for `DeepseekSparseAttnMultiStepBackend`: a backend for each step of EAGLE's draft but the last."""

    needs_cpu_seq_lens = False

    def __init__(
        self, model_runner: Any, topk: int, speculative_num_steps: int, seed_dsa_topk_from_draft_extend: bool = False
    ) -> None:
        self.runner_ids = getattr(model_runner, "runner_ids", None)
        self.attn_backends = [Backend(model_runner, speculative_step_id=i) for i in range(speculative_num_steps - 1)]

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for step in self.attn_backends:
            step.init_forward_metadata(forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        for step in self.attn_backends:
            step.init_forward_metadata_in_graph(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        for step in self.attn_backends:
            step.init_forward_metadata_out_graph(forward_batch, in_capture)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Each graph's plan is made in its warm-up."""


def _rows(nope: Tensor, rope: Tensor | None, *heads: int) -> Tensor | tuple[Tensor, Tensor]:
    """SGLang passes a token's heads flat or apart, and the latent as one head."""
    shape = len(nope), *heads, -1
    return nope.reshape(shape) if rope is None else (nope.reshape(shape), rope.reshape(shape))
