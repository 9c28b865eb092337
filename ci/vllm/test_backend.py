"""What the engine's runs on a CPU do not reach: padded and dummy steps, faults, rebinding, and the options' names."""

import functools
import gc
import types
import weakref

import pytest
import torch

import portable_nsa as nsa

CONFIG = nsa.Config(heads=2, index_heads=4, scale=0.1, topk=8)


@pytest.fixture
def backend(installed):
    from portable_nsa.integrations.vllm import backend

    return backend


@pytest.fixture
def layer(backend):
    """A layer whose latent row in slot s is all s, and whose picks are positions 0 and 1."""
    impl = backend.Impl(CONFIG.heads, 576, CONFIG.scale, "auto")
    impl.passes, impl.leads = backend.Passes(CONFIG, {"latent_format": "plain"}, torch.device("cpu"), False), True
    rows = torch.arange(256.0).view(4, 64, 1).expand(-1, -1, 576).bfloat16().contiguous()
    picks = torch.tensor([0, 1, *[-1] * 6], dtype=torch.int32).repeat(8, 1)
    return types.SimpleNamespace(impl=impl, kv_cache=rows, topk_indices_buffer=picks)


def built(backend, table, starts, seq_lens, slots):
    from vllm.v1.attention.backend import CommonAttentionMetadata

    table, starts, seq_lens = (torch.tensor(values, dtype=torch.int32) for values in (table, starts, seq_lens))
    sizes = {"num_reqs": len(seq_lens), "num_actual_tokens": len(slots), "max_query_len": 1, "max_seq_len": 1}
    common = CommonAttentionMetadata(
        starts, None, seq_lens, block_table_tensor=table, slot_mapping=torch.tensor(slots), **sizes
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
