"""SGLang's own call sites of its fused ROCm kernels drive the plugin. Only the kernels are stand-ins, in torch."""

import inspect
import pkgutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.model_executor.forward_batch_info import ForwardMode as Mode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.models import deepseek_v2

import portable_nsa as nsa
from portable_nsa.integrations.sglang import fusions, takeover

from .rank import DEVICE, DRAFTS
from .stack import Stack
from .stand_ins import IS_OLD

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="the stand-ins are for a CPU")
newer = pytest.mark.skipif(IS_OLD, reason="needs SGLang 1.0.1")
FP8, LONG = torch.float8_e4m3fn, 2100
MODEL = "sglang.srt.models.deepseek_common.attention_forward_methods.forward_mla" + ("" if IS_OLD else "_rocm")


def rotated(values, positions, cos, sin):
    """RoPE on neighbouring pairs of [tokens, heads, 64], rounded as SGLang's own is on a CPU."""
    even, odd = values.unflatten(2, (32, 2)).unbind(3)
    cos, sin = (each[positions, None].to(values.dtype) for each in (cos, sin))
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)


def write_rows(q_nope, q_pe, k_nope, k_pe, rows, slots, positions, cos, sin, k_scale, is_neox, q_out_dtype):
    q_pe, k_pe = (rotated(each, positions, cos, sin) for each in (q_pe, k_pe))
    stored = (torch.cat([k_nope, k_pe], dim=2) / (1 if k_scale is None else k_scale)).to(rows.dtype)
    rows.view(torch.uint8)[slots] = stored.view(torch.uint8)
    return torch.cat([q_nope, q_pe], dim=2).to(q_out_dtype), None, k_pe.bfloat16(), None


def absorb_and_write_rows(q_nope, w_k, w_scale, *rest, group_size, k_scale, is_neox, q_out_dtype):
    absorbed = (q_nope.float() @ w_k.float().transpose(1, 2) * w_scale).transpose(0, 1)
    return write_rows(absorbed, *rest, k_scale, is_neox, q_out_dtype)


@pytest.fixture
def gfx950(load, monkeypatch):
    """Gives a stack, and the function that moves its model to gfx950's path with the plugin's wrappers."""

    if IS_OLD:  # which allows that cache only on ROCm
        monkeypatch.setattr("sglang.srt.arg_groups.overrides._check_tilelang_dsa_fp8_kv", lambda *_, **__: None)

    def make(latent):
        cache = "--kv-cache-dtype=" + ("fp8_e4m3" if latent == "raw" else "bfloat16")
        runner = load("glm_moe_dsa", cache, "--dsa-prefill-backend=tilelang", "--dsa-decode-backend=tilelang")
        stack, module = Stack("glm_moe_dsa", runner, latent), pkgutil.resolve_name(MODEL)
        for hook in stack.hooks:  # they expect rows, and a query in two parts
            hook.remove()
        kernels = mock.Mock(rows=mock.Mock(wraps=write_rows), absorb=mock.Mock(wraps=absorb_and_write_rows))

        def move():
            facts = {"_use_aiter_gfx95": True, "fp8_dtype": FP8, "fused_qk_rope_cat_and_cache_mla": kernels.rows}
            facts |= {"fused_fp8_bmm_rope_cat_and_cache_mla": kernels.absorb, "_is_block_scale_fp8": lambda _: False}
            for name, value in facts.items():
                monkeypatch.setattr(module, name, value, raising=False)
            if not IS_OLD:
                rocm = deepseek_v2.AttnForwardMethod.MLA_ROCM
                monkeypatch.setattr(deepseek_v2, "resolve_rocm_forward_method", lambda _: rocm)
            rope = stack.layers[0].rotary_emb
            for name, half in zip(("cos_cache", "sin_cache"), rope.cos_sin_cache.chunk(2, dim=1), strict=True):
                monkeypatch.setattr(rope, name, half, raising=False)
            for path, wrapper in takeover._gfx950_wrappers().items():
                stock = inspect.unwrap(getattr(*(place := takeover._locate(path))))
                monkeypatch.setattr(*place, takeover._around(stock, wrapper))
            return kernels

        return stack, move

    return make


def outputs(stack, steps):
    found = []
    for batch, inputs in steps:
        stack.backend.init_forward_metadata(batch)
        found += stack.forward(stack.backend, batch, inputs)
    return torch.cat(found).float()


def three_steps(stack):
    kinds = (Mode.EXTEND, 0, 50), (Mode.DECODE, 50, 1), (Mode.TARGET_VERIFY, 51, DRAFTS)
    return [(stack.batch(mode, [prefix], [new]), stack.inputs(new)) for mode, prefix, new in kinds]


def forget(stack):
    for layer in range(len(stack.layers)):
        stack.runner.token_to_kv_pool.get_key_buffer(layer).view(torch.uint8).zero_()


def assert_close(got, expected):
    assert ((got - expected).norm(dim=1) <= 0.02 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("latent", ["plain", "raw"])
def test_gfx950_applies_rope_and_stores_rows_in_one_kernel(gfx950, latent):
    stack, move = gfx950(latent)
    steps = three_steps(stack)
    expected, kernels = outputs(stack, steps), move()
    forget(stack)
    with mock.patch.object(stack.backend, "store_latent", side_effect=AssertionError("it stored them again")):
        assert_close(outputs(stack, steps), expected)
    assert [call.kwargs["q_out_dtype"] for call in kernels.rows.call_args_list] == [torch.bfloat16] * 12


@newer
def test_with_fp8_weights_that_kernel_absorbs_the_query_too(gfx950):
    stack, move = gfx950("raw")
    for layer in stack.layers:
        layer.w_kc = layer.w_kc.to(FP8).bfloat16()
    prefill, *steps = three_steps(stack)
    outputs(stack, [prefill])
    expected, kernels = outputs(stack, steps), move()
    for layer in stack.layers:
        layer.w_kc = layer.w_kc.to(FP8)
    values = mock.patch(f"{MODEL}.rocm_absorb_v_bmm", lambda at, out: (out[:, :, None] @ at.w_vc).flatten(1))
    with values:
        assert_close(outputs(stack, steps), expected)
    assert kernels.absorb.call_count == 8 and not kernels.rows.called


def test_a_checkpoints_k_scale_keeps_that_kernel_out(gfx950):
    stack, move = gfx950("raw")
    steps = three_steps(stack)
    expected, kernels = outputs(stack, steps), move()
    for layer in stack.layers:
        layer.attn_mqa.k_scale, layer.attn_mqa.k_scale_float = torch.tensor(0.5), 0.5
    assert_close(outputs(stack, steps), expected)
    assert not kernels.rows.called


def test_another_backend_still_gets_its_fp8_queries():
    kernel, dense = mock.Mock(), SimpleNamespace(get_indexer_metadata=lambda *_: None)
    with forward_context(ForwardContext(attn_backend=dense)):
        fusions.write_rows(kernel, torch.zeros(1).bfloat16(), q_out_dtype=FP8)
    assert kernel.call_args.kwargs == {"q_out_dtype": FP8}


def prologue(q, codes, weights, scaled, key, pages, slots, gain, bias, positions, cos, sin, eps, factor, hadamard):
    """What both indexers' kernels do: the key's norm, RoPE, fp8, the key's store, and the query's scale."""
    key = torch.nn.functional.layer_norm(key.float(), (128,), gain.float(), bias.float(), eps).unsqueeze(1)
    heads = torch.cat([q.float(), key], dim=1)
    heads[..., :64] = rotated(heads[..., :64], positions, cos, sin)
    for bit in range(7 * hadamard):
        low, high = heads.unflatten(2, (-1, 2, 1 << bit)).unbind(3)
        heads = torch.stack([low + high, low - high], dim=3).flatten(2) * 0.5**0.5
    scales = (heads.abs().amax(2) / 448).log2().ceil().exp2()
    rounded = (heads / scales.unsqueeze(2)).to(FP8)
    codes.copy_(rounded[:, :-1])
    scaled.copy_(weights * scales[:, :-1] * factor)
    pages, page, place = pages.view(torch.uint8).flatten(1), slots // 64, slots % 64
    pages[:, :8192].unflatten(1, (64, 128))[page, place] = rounded[:, -1].view(torch.uint8)
    pages[:, 8192:].view(torch.float32)[page, place] = scales[:, -1]


def rope_halves(indexer):
    return indexer.rotary_emb.cos_sin_cache.chunk(2, dim=1)


@newer
def test_aiters_writer_stores_the_keys_and_makes_the_queries(rank_of, monkeypatch):
    rank = rank_of("context limit")
    kernel = mock.Mock(wraps=lambda *given, **_: prologue(*given[:13], given[15], hadamard=False))
    monkeypatch.setattr(dsa_indexer, "aiter_fused_fp8_qk_write", kernel)
    rank.indexer.use_aiter_fused_fp8_writer = True
    rank.indexer._aiter_fused_fp8_rope_caches = lambda *_: rope_halves(rank.indexer)
    rank.fill(LONG, 9)  # the library stores these keys
    with mock.patch.object(rank.indexer.k_norm, "forward", side_effect=AssertionError("it made the keys again")):
        rank.step(rank.batch(Mode.EXTEND, [LONG, 9], [40, 2]))
        rank.step(rank.batch(Mode.DECODE, [LONG + 40, 11, 0], [1, 1, 1], rows=[1, 2, 0]))
    assert kernel.call_count == 2


@newer
@pytest.mark.parametrize("merged", [True, False], ids=["bf16", "fp8-checkpoint"])
def test_gfx950s_indexer_keeps_its_first_two_kernels(rank_of, monkeypatch, merged):
    from sglang.srt.layers.attention.dsa import gfx950_fused_indexer as stock

    def project(q_lora, query_weight, query, x, key_weight, both):
        query.copy_(q_lora @ query_weight.T)
        both.copy_(x @ key_weight.T)

    rank, kernels = rank_of("context limit"), mock.Mock()
    kernels.dual_gemv_bf16.side_effect, kernels.hist_stride.return_value = project, 1
    kernels.indexer_qk_rope_hadamard_quant_and_cache.side_effect = lambda *given: prologue(*given, hadamard=True)
    monkeypatch.setattr(stock.loader, "modules", lambda: [kernels] * 4)
    monkeypatch.setattr(stock, "_rope_2d", lambda *_: rope_halves(rank.indexer))
    rank.indexer.use_gfx950_fused_indexer = True
    fused = rank.indexer._gfx950_fused = stock.Gfx950FusedIndexer(rank.indexer)
    if not merged:
        fused._const = None, None, *fused._constants()[2:]
    rank.step(rank.batch(Mode.EXTEND, rank.fill(LONG, 9), [3, 3]))
    assert not kernels.mock_calls  # as in SGLang, a prefill does not take them
    batch, inputs = rank.batch(Mode.TARGET_VERIFY, [LONG + 3, 12], [DRAFTS] * 2), rank.inputs(2 * DRAFTS)
    rank.backend.init_forward_metadata(batch)
    with mock.patch.object(nsa.SparseAttention, "store", autospec=True, side_effect=nsa.SparseAttention.store) as store:
        rank.check(batch, inputs, *rank.forward(rank.backend, batch, inputs))
    assert [call.args[4] for call in store.call_args_list] == [None]

    # SGLang's own caller hands those kernels the same.
    ours, pages = list(kernels.method_calls), rank.runner.token_to_kv_pool.get_index_k_with_scale_buffer(0).view(FP8)
    fused.workspace = stock._Workspace(device=DEVICE, max_cols=64, fp8_dtype=FP8)
    kernels.reset_mock()
    step = {"x": inputs.x, "q_lora": inputs.q_lora, "positions": batch.positions, "out_cache_loc": batch.out_cache_loc}
    unused = dict.fromkeys(("kv_cache_read", "seqlens_int32", "row_ends_int32"))
    fused.run(**step, **unused, kv_cache=pages.view(-1, 64, 132), page_table_64=torch.zeros(8, 1), rows=8)
    assert len(ours) == 1 + merged
    for (name, given, _), (stock_name, stock_given, _) in zip(ours, kernels.method_calls[:-2], strict=True):
        assert name == stock_name
        torch.testing.assert_close(given, stock_given, rtol=0, atol=0, check_stride=True)
