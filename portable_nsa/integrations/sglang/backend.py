"""SGLang's attention backend. Each forward mode becomes a `Batch`, and from there on all modes are alike."""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.attention import base_attn_backend
from sglang.srt.runtime_context import get_context, get_exec, get_parallel
from torch import Tensor

import portable_nsa as nsa

from .. import plugins
from . import architectures, faults, kernels, table, units
from .pools import Pools

_GROUP = 8  # the most tokens that the library scores in one read of their keys


def settings(config: nsa.Config, layout: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """This launch's options of `SparseAttention`. It raises if the chosen kernels cannot serve."""
    fixed = {"device": device, "batch_invariant": get_exec().deterministic.enable_deterministic_inference}
    sglangs = get_context().resolved_server_args_dict()["dsa_decode_backend"]
    return fixed | {"kernels": kernels.choose(config, layout, sglangs, **fixed)}


def is_empty(forward_batch: Any) -> bool:
    """SGLang may not plan such a step, so the backend's plan may be an older step's."""
    return forward_batch.forward_mode.is_idle() or not forward_batch.batch_size


def _nvlink(ranks: Any) -> bool:
    """SGLang keeps its own all-reduce only for ranks that are fully linked, or for a pair."""
    all_reduce = getattr(ranks, "ca_comm", None)
    return not getattr(all_reduce, "disabled", True) and getattr(all_reduce, "full_nvlink", True)


class Backend(base_attn_backend.AttentionBackend):
    """Stands for `DeepseekSparseAttnBackend`."""

    needs_cpu_seq_lens = False
    requires_eager_metadata = True  # or 1.0.1 may capture `init_forward_metadata_out_graph`, and stop calling it
    dense: Any = None  # SGLang's own backend, where it has dense attention
    # Of the current step:
    plan: nsa.Plan
    use_mha = False  # whether `dense` serves it. The model asks
    within_topk = False  # whether the host knows that every token picks all that it sees
    shares = False  # whether `ranks` share its selection
    selecting: tuple[torch.cuda.Stream, object] | None = None  # where a selection still runs, and what it reads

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
        model = model_runner.model_config.hf_config
        config = architectures.config(model, get_parallel().attn_tp_size)
        self.pools = Pools(config, self.token_to_kv_pool, model)
        self.max_picks, self._has_rope = config.max_picks, config.rope_dim > 0  # without it, SGLang passes empty parts
        self.table = table.of(self.req_to_token_pool, self.token_to_kv_pool.page_size)
        self._settings = settings(config, self.pools.layout, self.table.pages.device)
        self.batch_invariant = self._settings["batch_invariant"]
        self.attn = nsa.SparseAttention(config, **self._settings)
        self._variants = {(config.scale, 0, config.heads): self.attn}
        can_share = get_parallel().attn_tp_size > 1 and config.max_picks == config.topk  # no pooled or forced picks
        self._sharing = plugins.sharing() if can_share else "never"
        self._draft_step = speculative_step_id
        self._graph_plans: dict[tuple[int, int], nsa.Plan] = {}
        self._all_positions: Tensor | None = None

    @property
    def ranks(self) -> Any:
        """SGLang's group of the ranks that may share a selection, or None."""
        return None if self._sharing == "never" else get_parallel().attn_tp_group

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._begin_step()
        lengths = forward_batch.seq_lens_cpu if forward_batch.forward_mode.name in ("EXTEND", "MIXED") else None
        lengths = [] if lengths is None else lengths.tolist()
        pages = self.table.refresh(forward_batch.req_pool_indices, max(lengths, default=None))
        batch = self.to_batch(forward_batch, pages)
        # With room for whole groups, one kernel scores every prefill, however short its requests.
        prefill = forward_batch.forward_mode.is_extend_without_speculative()
        self.plan = self._new_plan(batch, max(batch.num_tokens, _GROUP * batch.num_requests + 1) if prefill else None)
        if lengths:
            self._choose_prefill(forward_batch, lengths)

    def _begin_step(self) -> None:
        self.use_mha = self.within_topk = False
        self.shares, self._all_positions = self._sharing == "always", None

    def _choose_prefill(self, forward_batch: Any, lengths: list[int]) -> None:
        self.within_topk = max(lengths) <= self.max_picks
        if self._sharing == "auto" and not self.within_topk:
            prefills = list(zip(lengths, forward_batch.extend_seq_lens_cpu, strict=True))
            self.shares = plugins.sharing_pays(self.attn.config, prefills, self.ranks.world_size, _nvlink(self.ranks))
        # Under two-batch overlap, the model would dequantise a half's prefix by the whole step's table.
        if self.dense and not (forward_batch.tbo_children and self.pools.latent_format != "plain"):
            self.dense.set_dsa_prefill_impl(forward_batch)
            if self.dense.use_mha:
                self.dense.init_forward_metadata(forward_batch)
                self.use_mha, self.forward_metadata = True, self.dense.forward_metadata

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """Runs before each replay. The graph plans for itself, but only the host can raise what it found."""
        faults.check(self.attn)
        self._begin_step()
        if not self._draft_step:  # the later steps of a draft have the same requests
            self.table.refresh(forward_batch.req_pool_indices)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """The graph plans for itself, from the runner's static buffers."""
        self._begin_step()
        batch = self.to_batch(forward_batch)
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
        """Where a graph's step last reads `req_to_token`. Only 1.0.1 asks."""
        ends = base_attn_backend.SharedReadEnds
        return ends.PRE_REPLAY if self.table.is_copy and (fm.is_decode() or fm.is_target_verify()) else ends.UNKNOWN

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
        attn_sink: Tensor | None = None,
        **extras: Any,
    ) -> Tensor:
        """`q` is the absorbed query and `k` the latent. Each may hold its rotary part too."""
        if self.use_mha and topk_indices is None:
            dense: Tensor = self.dense.forward_extend(q, k, v, layer, forward_batch, save_kv_cache, **extras)
            return dense
        if extras and (asked := [name for name, value in extras.items() if value is not None and value is not False]):
            raise nsa.UnsupportedError(f"portable_nsa does not serve attention with {', '.join(asked)}")
        heads = layer.tp_q_head_num
        if is_empty(forward_batch):
            return q.new_zeros(len(q), heads, self.attn.config.latent_dim)
        if topk_indices is None:
            raise nsa.InputError(f"topk_indices: layer {layer.layer_id} has no selection, its own or an earlier one")
        if save_kv_cache and k is not None:
            self.store_latent(layer.layer_id, k, k_rope)
        if self.selecting:
            torch.cuda.current_stream().wait_stream(self.selecting[0])
            self.selecting = None
        attn, cache = self.variant(layer.scaling, heads), self.pools.latent(layer.layer_id)
        query = _rows(q, q_rope if self._has_rope else None, heads)
        return attn.attend(self.plan, cache, query, topk_indices, sink=attn_sink)

    forward_extend = forward_decode = forward

    def store_latent(self, layer_id: int, latent: Tensor, rope: Tensor | None) -> None:
        self.attn.store(self.plan, self.pools.latent(layer_id), _rows(latent, rope if self._has_rope else None), None)

    def select(
        self, cache: nsa.Cache, query: Tensor, weights: Tensor, receiving: bool, out: Tensor | None = None
    ) -> Tensor:
        """While a stage of a pipeline is `receiving` its next input, that takes a multiprocessor."""
        config, group = self.attn.config, self.ranks.device_group if self.shares else None
        attn = self.variant(config.scale, config.heads, receiving)
        return attn.select(self.plan, cache, query, weights, out=out, group=group)

    def all_positions(self, rows: int) -> Tensor:
        """The picks of a step that is `within_topk`, which are the same in every layer."""
        if self._all_positions is None or len(self._all_positions) != rows:
            last = self.last_positions(rows)
            positions = torch.arange(self.max_picks, dtype=torch.int32, device=last.device)
            self._all_positions = torch.where(positions <= last, positions, -1)
        return self._all_positions

    def last_positions(self, rows: int) -> Tensor:
        """[rows, 1]: each token's own, or -1 for padding."""
        last = torch.where(self.plan.slots >= 0, self.plan.positions, -1)[:rows]
        return torch.nn.functional.pad(last, (0, rows - len(last)), value=-1).unsqueeze(1)

    def pool(self, layer_id: int, values: Tensor, gates: Tensor, bias: Tensor) -> Tensor:
        state = self.pools.state(layer_id, self.attn, len(self.table.pages))
        return self.attn.pool(self.plan, state, values, gates, bias)

    def to_batch(self, forward_batch: Any, pages: Tensor | None = None) -> nsa.Batch:
        """Converts SGLang's `seq_lens`, whose meaning changes with the mode. It reads nothing from the device."""
        mode, lengths, rows = forward_batch.forward_mode, forward_batch.seq_lens, forward_batch.req_pool_indices
        pages = self.table.pages if pages is None else pages
        paging: dict[str, Any] = {"page_size": self.table.page_size, "rows": rows}

        def real(prefix_lens: Tensor) -> Tensor:
            return torch.where(rows > 0, prefix_lens, -1)  # SGLang keeps row 0 for the requests that it pads with

        if mode.is_target_verify():  # the drafts are not counted
            return nsa.Batch.verify(pages, real(lengths), forward_batch.spec_info.draft_token_num, **paging)
        if mode.is_decode_or_idle():  # the new token is counted, but no draft step is
            step = -1 if self._draft_step is None else self._draft_step
            return nsa.Batch.decode(pages, real(lengths + step), **paging)
        if mode.name not in ("EXTEND", "MIXED", "DRAFT_EXTEND_V2"):
            raise nsa.UnsupportedError(f"portable_nsa does not serve SGLang's forward mode {mode.name}")
        new_lens = torch.as_tensor(forward_batch.extend_seq_lens, device=lengths.device)
        on_host = forward_batch.extend_seq_lens_cpu
        num_tokens = len(forward_batch.positions) if on_host is None else sum(on_host)
        return nsa.Batch.extend(pages, real(lengths - new_lens), new_lens, **paging, num_tokens=num_tokens)

    def _new_plan(self, batch: nsa.Batch, max_tokens: int | None = None) -> nsa.Plan:
        with faults.naming_the_request():
            plan = self.attn.plan(batch, max_tokens=max_tokens)
        plugins.watch(self.attn, plan)
        return plan

    def variant(self, scale: float, heads: int, more_reserved: int = 0) -> nsa.SparseAttention:
        """A layer has its own scale and heads. `self.attn` still makes every plan, and so hears of every fault."""
        key = scale, units.reserved(self.attn.device) + more_reserved, heads
        if key not in self._variants:
            config = dataclasses.replace(self.attn.config, scale=scale, heads=heads)
            self._variants[key] = nsa.SparseAttention(config, **self._settings, reserved_units=key[1])
        return self._variants[key]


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
