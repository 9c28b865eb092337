"""Each newer architecture, enabled, against the unmodified model in fp32. Contexts are several times its top-k."""

import copy
import functools
import pickle

import pytest
import torch

import portable_nsa as nsa

transformers = pytest.importorskip("transformers", minversion="5.27")

from ci.small_models import NEWER, assert_close, left_padded, newer_model, randomised, tokens  # noqa: E402
from portable_nsa.integrations.transformers import enable  # noqa: E402

# The padding token's embedding is zero, so all its scores tie, and transformers breaks ties in no fixed way.
GREEDY = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0, "suppress_tokens": [0]}
every = pytest.mark.parametrize("name", NEWER)
grouping = pytest.mark.parametrize("name", ["Glm5Next", "DeepseekV4"])


def enabled(stock, **options):
    ours = copy.deepcopy(stock)
    enable(ours, **options)
    return ours


@functools.cache
def pair(name):
    stock = newer_model(name)
    return stock, enabled(stock)


@every
def test_unaligned_chunks_with_rejected_drafts_match_one_pass(name):
    stock, ours = pair(name)
    ids, cache, got = tokens(2, 70), transformers.DynamicCache(config=stock.config), []
    cache.activate_past_recording(**{"recurrent_states_to_keep": 7} if name == "Glm5Next" else {})
    for chunk, rejected in zip(ids.split([21, 1, 29, 1, 18], dim=1), (0, 3, 6, 1, 0), strict=True):
        drafted = torch.cat([chunk, tokens(2, rejected, seed=rejected)], dim=1)
        got.append(ours(drafted, cache=cache)[0][:, : chunk.shape[1]])
        cache.crop(-rejected)
    expected = stock(ids)[0]
    assert_close(torch.cat(got, dim=1), expected)
    assert_close(ours(ids, use_cache=False)[0], expected)
    assert (newer_model(name, index_topk=128)(ids)[0] - expected).abs().max() > 0.05


@every
def test_a_padded_batch_matches(name):
    stock, ours = pair(name)
    ids, mask = left_padded(61, 38, 3).values()
    first = ours(ids[:, :-2], mask[:, :-2])
    got = torch.cat([first[0], ours(ids[:, -2:], mask, cache=first.cache)[0]], dim=1)
    assert_close(got[mask == 1], stock(ids, mask)[0][mask == 1])


def with_head(name):
    """The multimodal model where there is one. It is given only text, so its towers are left out."""
    text = newer_model(name).config
    if not hasattr(transformers, f"{name}ForConditionalGeneration"):
        return randomised(getattr(transformers, f"{name}ForCausalLM")(text))
    towers = {key: {"adapter_out_dim": 64} for key in ("vision_config", "audio_config") if name == "Dots3Note"}
    config = getattr(transformers, f"{name}Config")(text_config=text.to_dict(), **towers)
    with torch.device("meta"):
        model = getattr(transformers, f"{name}ForConditionalGeneration")(config)
    for part, _ in list(model.model.named_children()):
        setattr(model.model, part, newer_model(name) if part == "language_model" else None)
    model.lm_head = torch.nn.Linear(text.hidden_size, text.vocab_size, bias=False)
    return model.eval().requires_grad_(False)


@every
def test_a_whole_model_generates_the_same_tokens(name):
    stock = with_head(name)
    ours, inputs = enabled(stock), left_padded(40, 23)
    assert torch.equal(ours.generate(**inputs, **GREEDY), stock.generate(**inputs, **GREEDY))


@grouping
def test_prompt_lookup_and_beam_search_match(name):
    stock = with_head(name)
    ours = enabled(stock)
    prompt = torch.cat([tokens(1, 30), torch.tensor([[7, 8, 9, 10, 11, 12, 13, 7]])], dim=1)
    steered = GREEDY | {"sequence_bias": [[[7, 8], 50.0], [[8, 9], 50.0]]}
    assert torch.equal(ours.generate(prompt, prompt_lookup_num_tokens=5, **steered), stock.generate(prompt, **steered))
    uncached = stock.generate(prompt, num_beams=3, use_cache=False, **GREEDY)
    assert torch.equal(ours.generate(prompt, num_beams=3, **GREEDY), uncached)


def test_a_window_keeps_few_pages_however_long_the_context():
    stock, ours = pair("DeepseekV4")
    ids, mask = left_padded(800, 530).values()
    cache, start = transformers.DynamicCache(), 0
    for stop in (500, 511, 513, 790, 800):  # the ring shrinks, and grows again
        got, start = ours(ids[:, start:stop], mask[:, :stop], cache=cache)[0], stop
    assert_close(got, stock(ids, mask)[0][:, 790:])
    assert cache.layers[0].pages.width == cache.layers[1].window.width == 2 < cache.layers[1].pages.width


@grouping
def test_a_pickled_model_and_cache_continue(name):
    stock, ours = pair(name)
    ids = tokens(1, 40)
    ours, cache = pickle.loads(pickle.dumps((ours, ours(ids[:, :30]).cache)))
    assert_close(ours(ids[:, 30:], cache=cache)[0], stock(ids)[0][:, 30:])


@grouping
def test_offloaded_weights(name):
    stock, ids = pair(name)[0], tokens(1, 40)
    ours = pytest.importorskip("accelerate").cpu_offload(copy.deepcopy(stock), torch.device("cpu"))
    enable(ours)
    assert_close(ours(ids)[0], stock(ids)[0])


@every
def test_bf16_is_as_near_to_fp32_as_the_unmodified_model(name, device):
    """Top-k covers the context, so that rounding swaps no pick."""
    stock, ids = newer_model(name, index_topk=64), tokens(2, 40)
    exact = stock(ids)[0]
    stock, ids = stock.to(device, torch.bfloat16), ids.to(device)
    errors = [(model(ids)[0].cpu() - exact).norm(dim=2).median() for model in (enabled(stock), stock)]
    assert errors[0] < 1.5 * errors[1]


def test_what_these_models_cannot_do_is_refused_by_name():
    ours, ids = pair("DeepseekV4")[1], tokens(1, 80)
    with pytest.raises(nsa.UnsupportedError, match="packed sequences in a model with pooling"):
        ours(ids, cu_seq_lens_q=torch.tensor([0, 30, 80]))
    with pytest.raises(nsa.UnsupportedError, match="padding between a sequence's tokens"):
        ours(ids, (torch.arange(80) != 40)[None])
    cache = ours(ids).cache
    cache.crop(-64)
    with pytest.raises(nsa.InputError, match="64 tokens were taken back"):
        ours(ids[:, 16:], cache=cache)
    hooked = copy.deepcopy(ours)
    hooked.layers[2].self_attn.compressor.register_forward_hook(lambda *_: None)
    with pytest.raises(nsa.UnsupportedError, match="hook on layer 2's compressor"):
        hooked(ids)


def test_a_bias_beside_a_sink_is_refused():
    ours = copy.deepcopy(pair("HYV4")[1])
    projection = ours.layers[1].self_attn.kv_b_proj
    projection.bias = torch.nn.Parameter(torch.ones(projection.out_features), requires_grad=False)
    with pytest.raises(nsa.UnsupportedError, match=r"layer 1's kv_b_proj.*Beside a sink"):
        ours(tokens(1, 4))


def test_a_config_that_the_modules_do_not_follow_is_refused():
    with pytest.raises(nsa.InputError, match="disagree on whose rows or picks layer 1 uses"):
        enable(newer_model("AXK2", index_topk_pattern="FSF"))
    with pytest.raises(nsa.UnsupportedError, match="gives layer 4 a later layer's rows"):
        enable(newer_model("MistralLarge4", kv_source_layers=[0, 1, 1, 3, 0]))
    with pytest.raises(nsa.InputError, match="index_kpool_always_select_tail=False is not implemented"):
        enable(newer_model("Glm5Next", index_kpool_always_select_tail=False))
