"""What the engine's runs on a CPU do not reach: padded and dummy steps, faults, rebinding, and the options' names."""

import functools
import gc
import types
import weakref
from unittest import mock

import pytest
import torch

import portable_nsa as nsa
from portable_nsa.contract.schedule import MAX_GROUP

CONFIG = nsa.Config(heads=2, index_heads=4, scale=0.1, topk=8)
ENGINE = mock.Mock(speculative_config=None, **{"attention_config.sparse_mla_shard_q": False})


@pytest.fixture
def backend(installed):
    from portable_nsa.integrations.vllm import backend

    return backend


@pytest.fixture
def layer(backend):
    """A layer whose latent row in slot s is all s, and whose picks are positions 0 and 1."""
    with mock.patch.object(backend, "get_current_vllm_config", lambda: ENGINE):
        impl = backend.Impl(CONFIG.heads, 576, CONFIG.scale, "auto", **dict.fromkeys(backend._DENSE_ARGUMENTS))
    impl.passes = backend.Passes(CONFIG, {"latent_format": "plain"}, torch.device("cpu"), False, False)
    impl.leads = True
    rows = torch.arange(256.0).view(4, 64, 1).expand(-1, -1, 576).bfloat16().contiguous()
    picks = torch.tensor([0, 1, *[-1] * 6], dtype=torch.int32).repeat(8, 1)
    return types.SimpleNamespace(impl=impl, kv_cache=rows, topk_indices_buffer=picks, use_shardq=False)


def built(backend, table, starts, seq_lens, slots):
    from vllm.v1.attention.backend import CommonAttentionMetadata

    table, starts, seq_lens = (torch.tensor(values, dtype=torch.int32) for values in (table, starts, seq_lens))
    sizes = {"num_reqs": len(seq_lens), "num_actual_tokens": len(slots), "max_query_len": 1, "max_seq_len": 1}
    common = CommonAttentionMetadata(
        starts, starts, seq_lens, block_table_tensor=table, slot_mapping=torch.tensor(slots), **sizes
    )
    return backend.Builder(types.SimpleNamespace(block_size=64), [], None, "cpu").build(0, common), common


def attended(layer, step):
    """For each token, the mean of the slots that it attends to."""
    q = torch.zeros(step.num_actual_tokens, CONFIG.heads, 576, dtype=torch.bfloat16)
    layer.impl.prepare_for_batch(step)
    return layer.impl.forward_mqa(q.split([512, 64], dim=2), None, step, layer)[0][:, 0, 0].tolist()


def test_metadata_that_was_built_once_follows_vllms_buffers(backend, layer):
    """As a full graph needs. Its padding requests have no tokens and no length, and its padding tokens no slots."""
    step, common = built(backend, [[1], [0], [0]], [0, 2, 2, 2], [2, 0, 0], [64, 65, -1, -1])
    assert attended(layer, step) == [64, 64.5, 0, 0]
    common.block_table_tensor[1] = 1
    common.block_table_tensor[0] = 0
    common.query_start_loc[1:], common.seq_lens[:2] = torch.tensor([1, 3, 3]), torch.tensor([9, 2])
    common.slot_mapping[:3] = torch.tensor([8, 64, 65])
    assert attended(layer, step) == [0.5, 64, 64.5, 0]


def test_a_dummy_run_that_outruns_its_table_is_padding(backend, layer):
    assert attended(layer, built(backend, [[0]], [0, 2], [500], [-1, -1])[0]) == [0, 0]
    backend.plugins.raise_faults()


def test_a_ranks_tokens_keep_their_slots_and_a_dummy_runs_are_padding(backend, layer, monkeypatch):
    """One decode, then chunks of 8 and 4 tokens. The first of two ranks gets each chunk's first and last quarter."""
    from vllm.v1.attention.ops import shardq

    monkeypatch.setattr(shardq, "get_tp_group", lambda: types.SimpleNamespace(world_size=2, rank_in_group=0))
    token_ids, counts = shardq.zigzag_split(torch.tensor([8, 4]).numpy(), 2)
    monkeypatch.setattr(shardq, "build_shardq_split", lambda *step: shardq.ShardQSplit(1, token_ids, counts))
    slots = [5, *range(74, 82), *range(128, 132)]
    for stored, own in ((slots, [74, 75, 80, 81, 128, 131]), ([-1] * 13, [-1] * 6)):
        step, common = built(backend, [[0], [1], [2]], [0, 1, 9, 13], [6, 18, 4], stored)
        shard = backend.shards.of(common, ENGINE, torch.device("cpu"))
        assert (shard.decodes, shard.tokens.tolist(), shard.picks) == (1, [1, 2, 7, 8, 9, 12], slice(1, 7))
        assert layer.impl.passes.attn.plan(step.shard_batch(shard)).slots.tolist() == own


def test_a_half_without_tokens(backend, layer):
    assert attended(layer, built(backend, [[0]], [0, 0], [0], [])[0]) == []


def test_a_fault_is_raised_before_the_next_step_and_before_tokens_leave(backend, layer, monkeypatch):
    from vllm.v1.worker.gpu.async_utils import AsyncOutput

    from . import stand_ins

    stand_ins.register()
    from portable_nsa.integrations.vllm import models

    monkeypatch.setattr(models, "_get_output", lambda output: "tokens")
    build = functools.partial(built, backend, [[0, 0], [7, 1]], [0, 1, 2], [2, 66], [1, 65])
    for following in (build, lambda: AsyncOutput.get_output(None)):
        attended(layer, build()[0])
        with pytest.raises(nsa.CapacityError, match="row 1 uses an entry that is outside the cache"):
            following()
    assert AsyncOutput.get_output(None) == "tokens"


def test_a_cache_that_vllm_replaces_is_freed_and_not_read_again(backend, layer):
    step = built(backend, [[1]], [0, 1], [2], [65])[0]
    assert attended(layer, step) == [64.5]
    memory = weakref.ref(layer.kv_cache.untyped_storage())
    layer.kv_cache = torch.ones_like(layer.kv_cache)
    gc.collect()
    assert memory() is None and attended(layer, step) == [1]


def test_warming_plans_every_group_size_and_leaves_the_caches_alone(backend, layer, monkeypatch):
    attn, rows, sizes = layer.impl.passes.attn, layer.kv_cache.clone(), set()
    plan = nsa.SparseAttention.plan
    monkeypatch.setattr(nsa.SparseAttention, "plan", lambda *call: sizes.add(plan(*call)._tokens.limits) or plan(*call))
    keys = nsa.Cache.allocate(CONFIG, 4, device="cpu")
    caches, table = (keys, layer.impl._cache(layer.kv_cache, None)), torch.zeros(1, 2, dtype=torch.int32)
    backend.warmup.warm(attn, *caches, table, torch.bfloat16, most_requests=3, most_tokens=40)
    assert {each.schedule.group for each in sizes} == set(range(1, MAX_GROUP + 1))
    assert max((each.max_requests, each.max_tokens) for each in sizes) == (3, 40)
    assert torch.equal(layer.kv_cache, rows) and not keys.index.any()


@pytest.mark.parametrize(
    ("family", "requested", "stored"),
    [
        (90, "fp8", "fp8_ds_mla"),
        (90, "auto", "auto"),
        (100, "fp8", "fp8"),
        (120, "auto", "fp8_ds_mla"),
        (0, "fp8", "fp8"),
    ],
)
def test_fp8_rows_get_scales_where_vllms_own_backends_give_them(backend, monkeypatch, family, requested, stored):
    from portable_nsa.integrations.vllm import layers

    card = types.SimpleNamespace(is_cuda=lambda: family > 0, is_device_capability_family=family.__eq__)
    monkeypatch.setattr(layers, "current_platform", card)
    assert layers._as_stock_stores(requested) == stored


def test_every_option_that_is_checked_exists(backend):
    from vllm import config

    holders = {name.lower(): kind for name, kind in vars(config).items() if name.endswith("Config")}
    for path in backend.options.OPTIONS:
        part, _, field = path.partition(".")
        assert part in config.VllmConfig.__dataclass_fields__
        assert not field or field in holders[part.replace("_", "")].__dataclass_fields__, path
