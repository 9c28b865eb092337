"""SGLang's own batches, pools, indexer and TBO preparer drive the plugin, on one rank of each documented launch."""

import copy
import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.batch_overlap import two_batch_overlap as tbo
from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.model_executor.forward_batch_info import ForwardMode as Mode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.context import enable_breakable_cuda_graph
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from sglang.srt.runtime_context import get_parallel
from torch.nn.functional import pad

import portable_nsa as nsa
from portable_nsa.integrations.sglang import indexer as plugin_indexer
from portable_nsa.integrations.sglang import table

from .rank import DEVICE, DRAFTS, LATENT_ROWS, PAGE, SLOTS, verify_input
from .stand_ins import IS_OLD
from .steps import Graph, finish_step, padding, split

LONG = 2100  # a prefix longer than top-k


def step_in_halves(rank, batch, backend):
    backend.init_forward_metadata(batch)
    for child, half in zip(backend.children, batch.tbo_children, strict=True):
        if len(half.positions):  # the model skips an empty half
            rank.step(half, child, planned=True)


@pytest.mark.parametrize("latent", LATENT_ROWS)
def test_a_graph_verifies_past_the_context_limit(rank_of, latent):
    """The first report: GLM-5's graph was made for a context of 202752, and verify needed 202754."""
    rank = rank_of("context limit", latent)
    assert (rank.heads, rank.model.max_position_embeddings) == (8, 202752)
    graph = Graph(rank, rank.backend, padding(rank, Mode.TARGET_VERIFY, 3, DRAFTS))
    graph.replay(rank.batch(Mode.TARGET_VERIFY, [*rank.fill(202750, 30), 1], [DRAFTS] * 3, rows=[1, 2, 0]))
    rank.backend.plan.check()


@pytest.mark.parametrize("kind", [list, torch.tensor], ids=["list", "tensor"])
def test_draft_extend_takes_ragged_lengths(rank_of, kind):
    """The second report. SGLang now extends by a fixed width, so this batch is built by hand."""
    rank = rank_of("ragged")
    batch = rank.batch(Mode.DRAFT_EXTEND_V2, rank.fill(LONG, 70, 2047), [1, 4, 2])
    batch.extend_seq_lens, batch.extend_seq_lens_cpu, batch.seq_lens_cpu = kind([1, 4, 2]), None, None
    rank.step(batch)


def test_tbo_splits_a_verify_step_without_host_lengths(rank_of):
    """The third report, which SGLang's own `split_spec_info` still has."""
    rank = rank_of("overlap")
    backend, batch = rank.new_tbo_backend(), rank.batch(Mode.TARGET_VERIFY, rank.fill(LONG, 70, 9), [DRAFTS] * 3)
    with pytest.raises(AttributeError, match="'NoneType' object has no attribute 'shape'"):
        tbo.split_spec_info.__wrapped__(batch.spec_info, 0, 1, 0, DRAFTS)
    halves = split(backend, batch).tbo_children
    assert [half.spec_info.draft_token.tolist() for half in halves] == [[0, 1, 2, 3], [*range(4, 12)]]
    assert batch.seq_lens_cpu is None and batch.spec_info.custom_mask is not None
    step_in_halves(rank, batch, backend)


def test_a_tbo_graph_replays_without_host_lengths(rank_of):
    rank = rank_of("overlap")
    backend = rank.new_tbo_backend()
    graph = Graph(rank, backend, split(backend, padding(rank, Mode.TARGET_VERIFY, 3, DRAFTS)))
    graph.replay(rank.batch(Mode.TARGET_VERIFY, [*rank.fill(70, LONG), 1], [DRAFTS] * 3, rows=[1, 2, 0]))


def test_with_host_lengths_the_tree_mask_is_still_split(plugin):
    spec_info = verify_input(2, torch.arange(2 * DRAFTS))
    spec_info.seq_lens_cpu = torch.tensor([10, 20])
    assert len(tbo.split_spec_info(spec_info, 0, 1, 0, DRAFTS).custom_mask) == DRAFTS * (10 + DRAFTS)


@pytest.mark.parametrize(
    ("mode", "new_lens", "first_half"),
    [
        (Mode.EXTEND, [3, 20, 5], 14),  # a request is cut
        (Mode.EXTEND, [3, 4], 3),  # and leaves the first half one with no tokens
        (Mode.EXTEND, [1], 0),
        (Mode.MIXED, [20, 1, 1], 11),  # SGLang alone gives these halves wrong lengths
        (Mode.DECODE, [1, 1, 1], 1),
    ],
)
def test_tbo_halves(rank_of, mode, new_lens, first_half):
    rank = rank_of("overlap")
    backend, batch = rank.new_tbo_backend(), rank.batch(mode, rank.fill(*[LONG, 2040, 9][: len(new_lens)]), new_lens)
    halves = split(backend, batch).tbo_children
    assert [(half.forward_mode, len(half.positions)) for half in (batch, halves[0])] == [
        (mode, sum(new_lens)),
        (mode, first_half),
    ]
    step_in_halves(rank, batch, backend)


@pytest.mark.parametrize(("mode", "width"), [(Mode.DECODE, 1), (Mode.DRAFT_EXTEND_V2, DRAFTS)])
def test_graphs_of_two_sizes_replay_between_eager_steps(rank_of, mode, width):
    rank = rank_of("context limit", "fp8")
    large, small = (Graph(rank, rank.backend, padding(rank, mode, requests, width)) for requests in (3, 1))
    large.replay(rank.batch(mode, [*rank.fill(LONG, 5), 0], [width] * 3, rows=[1, 2, 0]))
    rank.step(rank.batch(Mode.MIXED, [LONG + width, 0], [1, 9], rows=[1, 3]))
    small.replay(rank.batch(mode, [LONG + width + 1], [width]))


def test_each_draft_step_sees_the_steps_before_it(rank_of):
    rank = rank_of("ragged")
    drafts, prefixes = dsa_backend.DeepseekSparseAttnMultiStepBackend(rank.runner, 1, 3), rank.fill(LONG, 3)
    steps = [rank.batch(Mode.DECODE, [prefix + i for prefix in prefixes], [1, 1]) for i in range(2)]
    for batch in steps:
        batch.seq_lens = torch.tensor(prefixes, device=DEVICE)  # SGLang leaves them as they were before the draft
    drafts.init_forward_metadata(steps[0])
    for backend, batch in zip(drafts.attn_backends, steps, strict=True):
        rank.step(batch, backend, planned=True)


@pytest.mark.parametrize("planned_before_padding", [False, True])
def test_tokens_that_dp_attention_pads_with_are_inert(rank_of, planned_before_padding):
    rank = rank_of("ragged")
    batch = rank.batch(Mode.DRAFT_EXTEND_V2, rank.fill(LONG), [DRAFTS])
    if planned_before_padding:
        rank.backend.init_forward_metadata(batch)
    batch.lora_ids = []
    batch._pad_inputs_to_size(SimpleNamespace(attn_backend=rank.backend), 8, 2)
    assert len(batch.positions) == 8
    rank.step(batch, planned=planned_before_padding)


def test_an_idle_rank_does_not_repeat_its_last_step(rank_of):
    rank = rank_of("ragged")
    rank.step(rank.batch(Mode.DECODE, rank.fill(5, 9), [1, 1]))
    pool = rank.runner.token_to_kv_pool
    buffers = pool.get_key_buffer(0), pool.get_index_k_with_scale_buffer(0)
    before = [buffer.clone() for buffer in buffers]
    rank.step(padding(rank, Mode.IDLE, 2, 1), planned=True)  # SGLang does not plan it
    assert all(map(torch.equal, buffers, before))


def test_keys_and_head_weights_may_come_from_one_projection(rank_of):
    """As SGLang builds GLM's indexer on CUDA, where it stores keys without the Hadamard rotation."""
    rank = rank_of("context limit")
    if not (indexer := rank.indexer).use_dsa_indexer_fusion:
        indexer.use_dsa_indexer_fusion, indexer.wk_weights_proj = True, indexer.wk
        indexer.wk.weight.data = torch.cat([indexer.wk.weight, indexer.weights_proj.weight])
        del indexer.wk, indexer.weights_proj
    batch = rank.batch(Mode.DECODE, rank.fill(LONG), [1])
    rank.step(batch)
    page, offset = divmod(int(batch.out_cache_loc), 64)
    stored = rank.runner.token_to_kv_pool.get_index_k_with_scale_buffer(0)[page, 128 * offset :][:128]
    assert torch.cosine_similarity(stored.view(torch.float8_e4m3fn).float(), rank.keys[batch.out_cache_loc]) > 0.99


def as_on_cuda(rank, monkeypatch):
    """On a CPU, moves the indexer to SGLang's CUDA path, with torch for its kernels."""

    def rotate(rows):
        matrix = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]]) / 2**0.5] * 7)
        return (rows.float() @ matrix).to(rows.dtype)

    def write(keys, pages, slots, page_size):
        assert (keys.dtype, slots.dtype, keys.shape) == (torch.bfloat16, torch.int64, (len(slots), 128))
        scales, place = keys.float().abs().amax(1).clamp(min=1e-4) / 448, (slots // page_size, slots % page_size)
        codes = (keys / scales.unsqueeze(1)).to(torch.float8_e4m3fn).view(torch.uint8)
        pages[:, : 128 * page_size].unflatten(1, (-1, 128))[place] = codes
        pages[:, 128 * page_size :].view(torch.float32)[place] = scales

    if DEVICE == "cpu":  # whose mm has no out_dtype
        monkeypatch.setattr(torch, "mm", lambda a, b, out_dtype=torch.bfloat16: (a.float() @ b.float()).to(out_dtype))
        facts = {"_is_cuda": True, "can_use_dsa_fused_store": lambda *_: True}
        for name, value in (facts | {"rotate_activation": rotate, "fused_store_index_k_cache": write}).items():
            monkeypatch.setattr(dsa_indexer, name, value)
    return rank


@pytest.mark.parametrize("kind", ["prefill graph", "halves"])
def test_on_cuda_sglang_rounds_deepseeks_keys_with_its_free_scales(rank_of, monkeypatch, kind):
    rank = as_on_cuda(rank_of("overlap"), monkeypatch)
    # All are stored, so that keys with the wrong rotation change the picks.
    batch = rank.batch(Mode.EXTEND, rank.fill(LONG, 9, last=LONG), [9, 4])
    if kind == "halves":
        step_in_halves(rank, split(backend := rank.new_tbo_backend(), batch), backend)
    else:
        replay_prefill(rank, batch)
    pages, slots = rank.runner.token_to_kv_pool.get_index_k_with_scale_buffer(0), batch.out_cache_loc
    codes = pages[:, : 128 * PAGE].unflatten(1, (PAGE, 128))[slots // PAGE, slots % PAGE]
    assert (codes.view(torch.float8_e4m3fn).float().abs().amax(1) == 448).all()


@pytest.mark.parametrize("variant", ["fp32", "lora", *([] if IS_OLD else ["bf16_head_gate"])])
def test_head_weights_are_those_of_stock_on_cuda(rank_of, monkeypatch, variant):
    rank = as_on_cuda(rank_of("ragged"), monkeypatch)
    indexer, batch, inputs = rank.indexer, rank.batch(Mode.EXTEND, [LONG], [5]), rank.inputs(5)
    indexer.bf16_head_gate = variant == "bf16_head_gate"
    expected = indexer._project_and_scale_head_gates(inputs.x)
    if variant == "lora":
        indexer.weights_proj.set_lora = True
        indexer.weights_proj.register_forward_hook(lambda module, x, out: (out[0] + 1, None))
        expected = indexer.weights_proj(inputs.x)[0].float()
    rank.backend.init_forward_metadata(batch)
    select = nsa.SparseAttention.select
    with mock.patch.object(nsa.SparseAttention, "select", autospec=True, side_effect=select) as spy:
        rank.forward(rank.backend, batch, inputs)
    ratios = (spy.call_args.args[4].float() / expected)[expected != 0]  # a positive constant changes no pick
    assert ratios.min() > 0 and ratios.max() / ratios.min() < 1 + 1e-5


@pytest.fixture
def unseen_lengths(monkeypatch):
    """As on a GPU. On a CPU the host would read the lengths, and refuse them before any kernel ran."""
    monkeypatch.setattr(nsa.Plan, "_check_host_inputs", lambda *_: None)


def rid_of_row_2(rank):
    """Has SGLang's pool give rows to requests."""
    held = {"req_pool_idx": None, "holds_kv": False}
    requests = [SimpleNamespace(rid=f"id-{n}", kv=SimpleNamespace(**held), **held) for n in range(4)]
    return requests[rank.runner.req_to_token_pool.alloc(requests).index(2)].rid


def spoiled(rank, mode, width, cause):
    """A step whose second request runs past the table, or has a slot outside the pool, and the message for it."""
    batch = rank.batch(mode, rank.fill(70, 9), [width] * 2)
    if cause == "positions":
        batch.seq_lens[1] = rank.table.shape[1] + PAGE + width
    else:
        rank.table[2, 0] = 2 * SLOTS
    message = f"req_pool_idx 2, last given to rid {rid_of_row_2(rank)}: .*{cause}"
    return batch, pytest.raises(nsa.CapacityError, match=message)


@pytest.mark.parametrize("cause", ["positions", "outside the cache"])
@pytest.mark.parametrize("then", ["next step", "output"])
def test_a_fault_in_an_eager_step_stops_the_engine(rank_of, unseen_lengths, cause, then):
    """It is the backend's first attention, at a scale that is not the config's."""
    rank = rank_of("ragged")
    batch, stops = spoiled(rank, Mode.DECODE, 1, cause)
    assert rank.layer.scaling != rank.backend.attn.config.scale
    rank.backend.init_forward_metadata(batch)
    rank.forward(rank.backend, batch, rank.inputs(2))
    torch.cuda.synchronize()
    with stops as raised:
        finish_step() if then == "output" else rank.backend.init_forward_metadata(padding(rank, Mode.DECODE, 1, 1))
    assert raised.value.row == 2


@pytest.mark.parametrize("tbo_halves", [False, True], ids=["whole", "tbo"])
def test_a_fault_in_a_graph_stops_the_next_replay(rank_of, tbo_halves):
    rank = rank_of("overlap")
    backend, static = rank.backend, padding(rank, Mode.TARGET_VERIFY, 2, DRAFTS)
    if tbo_halves:
        static = split(backend := rank.new_tbo_backend(), static)
    graph = Graph(rank, backend, static)
    batch, stops = spoiled(rank, Mode.TARGET_VERIFY, DRAFTS, "outside the cache")  # only the layers find this one
    graph.load(batch)
    graph.run()
    torch.cuda.synchronize()
    with stops, mock.patch.object(torch.cuda, "synchronize", side_effect=AssertionError("it waited")):
        graph.load(batch)


def test_a_fault_in_a_later_draft_step_stops_the_next_replay(rank_of, unseen_lengths):
    rank = rank_of("ragged")
    drafts = dsa_backend.DeepseekSparseAttnMultiStepBackend(rank.runner, 1, 3)
    batch = padding(rank, Mode.DECODE, 1, 1)
    drafts.init_forward_metadata_out_graph(batch, in_capture=True)
    drafts.init_forward_metadata_in_graph(batch)
    capacity = -(-rank.table.shape[1] // PAGE) * PAGE
    batch.req_pool_indices[0], batch.seq_lens[0] = 2, capacity - 1  # the first step still fits
    drafts.init_forward_metadata_out_graph(batch)
    drafts.init_forward_metadata_in_graph(batch)
    torch.cuda.synchronize()
    with pytest.raises(nsa.CapacityError, match=f"rid {rid_of_row_2(rank)}: .* {capacity + 1} positions"):
        drafts.init_forward_metadata_out_graph(batch)


@pytest.mark.skipif(IS_OLD, reason="0.5.17 never captures that hook")
def test_the_hook_before_a_replay_is_never_captured(rank_of):
    from sglang.srt.model_executor.runner.metadata_glue_graph import MetadataGlueGraph

    rank, glue = rank_of("ragged"), MetadataGlueGraph(DEVICE)
    for _ in range(glue.NUM_WARMUP + 2):
        glue.run(rank.backend, padding(rank, Mode.DECODE, 1, 1), "key")
    assert glue.eager == glue.NUM_WARMUP + 2


def test_what_attention_cannot_do_is_refused(rank_of):
    rank = rank_of("ragged")
    batch, inputs = rank.batch(Mode.DECODE, [0], [1]), rank.inputs(1)
    arguments = inputs.q, inputs.k, inputs.k, rank.layer, batch
    with pytest.raises(nsa.UnsupportedError, match="cos_sin_cache"):
        rank.backend.forward(*arguments, cos_sin_cache=inputs.x)
    with pytest.raises(nsa.InputError, match="layer 0 has no selection"):
        rank.backend.forward(*arguments)
    batch.forward_mode = Mode.DLLM_EXTEND
    with pytest.raises(nsa.UnsupportedError, match="DLLM_EXTEND"):
        rank.backend.init_forward_metadata(batch)


def test_the_scheduler_may_rewrite_its_table_once_a_replay_is_loaded(rank_of):
    rank = rank_of("context limit")
    graph = Graph(rank, rank.backend, padding(rank, Mode.DECODE, 2, 1))
    graph.load(rank.batch(Mode.DECODE, rank.fill(LONG, 70), [1, 1]))
    before = rank.table.clone()
    rank.table.fill_(-1)
    graph.run()
    rank.table.copy_(before)
    rank.check(graph.static, *graph.inputs, *graph.results[0])
    assert not envs.SGLANG_FORCE_COARSE_WAR_BARRIER.get()
    assert IS_OLD or rank.backend.shared_read_ends(Mode.DECODE).name == "PRE_REPLAY"


def test_a_table_of_single_slots_is_read_live_behind_a_barrier(plugin):
    slots = torch.zeros(2, 8, dtype=torch.int32)
    with envs.SGLANG_ENABLE_WAR_BARRIER.override(False), envs.SGLANG_FORCE_COARSE_WAR_BARRIER.override(False):
        assert table.PageTable(slots, 1).pages is slots
        assert envs.SGLANG_ENABLE_WAR_BARRIER.get() and envs.SGLANG_FORCE_COARSE_WAR_BARRIER.get()


@pytest.mark.parametrize(("prefix", "queried"), [(2040, False), (2041, True)])
def test_a_prefill_within_top_k_has_no_index_query(rank_of, prefix, queried):
    rank, queries = rank_of("context limit"), []
    batch = rank.batch(Mode.EXTEND, [*rank.fill(prefix), 0, 0], [8, 3, 2], rows=[1, 2, 0])
    rank.indexer.wq_b.register_forward_hook(lambda *_: queries.append(1))
    rank.step(batch)
    assert bool(queries) == queried
    rank.step(rank.batch(Mode.EXTEND, [prefix + 8], [30]))  # which scores the keys that the first step stored


@pytest.mark.parametrize("prefix", [100, LONG])
def test_a_prefill_graph_gets_its_picks_at_each_replay(rank_of, prefix):
    rank = rank_of("context limit")
    replay_prefill(rank, rank.batch(Mode.EXTEND, [*rank.fill(prefix), 0], [9, 4]))


def replay_prefill(rank, batch):
    """As SGLang's runner does, it pads 13 tokens to 16, and gives the real batch to what runs between the graphs."""
    static, inputs = copy.copy(batch), rank.inputs(16)
    static.positions, static.out_cache_loc = (pad(each, (0, 3)) for each in (batch.positions, batch.out_cache_loc))
    rank.backend.init_forward_metadata(batch)
    with (
        enable_breakable_cuda_graph(),
        mock.patch.object(
            plugin_indexer, "get_tc_piecewise_forward_context", lambda: SimpleNamespace(forward_batch=static)
        ),
    ):
        picks, out = rank.forward(rank.backend, SimpleNamespace(**vars(static) | {"out_cache_loc": None}), inputs)
    assert (picks[13:] == -1).all()
    rank.check(batch, SimpleNamespace(**{name: rows[:13] for name, rows in vars(inputs).items()}), picks, out)


def test_a_dense_step_is_sglangs_but_its_rows_are_the_librarys(rank_of):
    rank = rank_of("context limit", "fp8")
    rank.backend.dense = sglangs = mock.Mock(use_mha=True)
    batch, inputs = rank.batch(Mode.EXTEND, [0], [5]), rank.inputs(5)
    rank.backend.init_forward_metadata(batch)
    assert rank.backend.use_mha and rank.backend.forward_metadata is sglangs.forward_metadata
    attention = SimpleNamespace(use_dsa=True, layer_id=0, attn_mha=rank.layer)
    with forward_context(ForwardContext(attn_backend=rank.backend)):
        DeepseekV2AttentionMLA._set_mla_kv_buffer(attention, None, inputs.k[:, 0] / 3, inputs.k_rope, batch)
    scales = rank.runner.token_to_kv_pool.get_key_buffer(0).view(torch.float32)[batch.out_cache_loc, 0, 128:132]
    assert (scales.frexp().mantissa == 0.5).all() and rank.backend.pools.latent(0).power_of_two_scales
    assert rank.backend.forward(inputs.q, None, None, rank.layer, batch) is sglangs.forward_extend.return_value
    rank.step(rank.batch(Mode.DECODE, [0], [1], rows=[2]))
    assert not rank.backend.use_mha


@pytest.mark.parametrize(
    ("asked", "nvlink", "mode", "prefix", "new", "shared"),
    [
        ("", True, Mode.EXTEND, 24576, 8192, True),
        ("", False, Mode.EXTEND, 24576, 8192, False),
        ("", True, Mode.EXTEND, 0, 8192, False),
        ("", True, Mode.EXTEND, 131072, 16, False),
        ("", True, Mode.DECODE, 131072, 1, False),
        ("always", False, Mode.DECODE, 131072, 1, True),
        ("never", True, Mode.EXTEND, 24576, 8192, False),
    ],
)
def test_ranks_share_a_selection_where_it_pays(rank_of, monkeypatch, asked, nvlink, mode, prefix, new, shared):
    monkeypatch.setenv("PORTABLE_NSA_SHARE", asked)
    rank, ranks = rank_of("context limit"), get_parallel().attn_tp_group
    ranks.device_group, ranks.ca_comm = object(), SimpleNamespace(disabled=not nvlink)
    rank.backend.init_forward_metadata(rank.batch(mode, [prefix], [new]))
    with mock.patch.object(nsa.SparseAttention, "select") as select:
        rank.backend.select(None, None, None, receiving=False)
    assert select.call_args.kwargs["group"] is (ranks.device_group if shared else None)


def test_kernels_leave_sglang_its_multiprocessors(rank_of, monkeypatch):
    """Two-batch overlap limits DeepGEMM in this way, and a stage of a pipeline needs one to receive."""
    rank, reserved, make = rank_of("overlap"), [], nsa.SparseAttention
    batch = rank.batch(Mode.EXTEND, rank.fill(LONG), [3])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132))
    monkeypatch.setattr(
        nsa, "SparseAttention", lambda *a, reserved_units, **k: reserved.append(reserved_units) or make(*a, **k)
    )
    rank.indexer.logits_with_pp_recv = True
    with deep_gemm_wrapper.configure_deep_gemm_num_sms(112):
        rank.step(batch)
    rank.step(rank.batch(Mode.DECODE, [LONG + 3], [1]))
    assert reserved == [21, 20, 1, 0]  # of select and attend, in each step
