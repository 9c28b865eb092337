"""An enabled transformers model against the unmodified one. Every prompt is longer than top-k."""

import copy
import functools
import pickle

import pytest
import torch

import portable_nsa as nsa

transformers = pytest.importorskip("transformers", minversion="5.17")

from ci.small_models import ARCHITECTURES, TOPK, YARN, assert_close, cache_of, left_padded, small_model, tokens  # noqa: E402
from portable_nsa.integrations.transformers import enable  # noqa: E402

GREEDY = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # the name that every version takes
both = pytest.mark.parametrize("name", ARCHITECTURES)


@functools.cache
def pair(name):
    """The unmodified model, and a copy that is enabled with the default options, in fp32."""
    stock = small_model(name, layers=3 if name == "glm" else 2).requires_grad_(False)
    ours = copy.deepcopy(stock)
    enable(ours)
    return stock, ours


@both
def test_logits_match_and_depend_on_the_selection(name):
    stock, ours = pair(name)
    ids = tokens(2, 130)
    expected = stock(ids).logits
    assert_close(ours(ids).logits, expected)
    assert_close(ours(inputs_embeds=ours.get_input_embeddings()(ids), use_cache=False).logits, expected)
    dense = small_model(name, layers=len(stock.model.layers), index_topk=130)
    assert (dense(ids).logits - expected).abs().max() > 0.1


@both
def test_a_cache_continues_as_it_grows_and_after_a_crop(name):
    stock, ours = pair(name)
    ids = tokens(1, 200)
    cache = cache_of(ours(ids[:, :40]))  # two pages, which the next call outgrows
    ours(torch.cat([ids[:, 40:150], tokens(1, 9, seed=1)], dim=1), past_key_values=cache)
    cache.crop(-9)
    steps = [ours(part, past_key_values=cache).logits for part in ids[:, 150:].split([1, 4, 45], dim=1)]
    assert_close(torch.cat(steps, dim=1), stock(ids).logits[:, 150:])
    assert cache.get_seq_length() == 200


@both
def test_left_padded_batches_generate_the_same_tokens(name):
    stock, ours = pair(name)
    inputs = left_padded(TOPK + 60, TOPK + 5, 3)
    expected, got = (
        model.generate(**inputs, **GREEDY, output_logits=True, return_dict_in_generate=True) for model in (stock, ours)
    )
    assert torch.equal(got.sequences, expected.sequences)
    assert_close(torch.stack(got.logits), torch.stack(expected.logits))


def test_padding_may_be_anywhere():
    stock, ours = pair("glm")
    ids, mask = tokens(3, 100), torch.ones(3, 100, dtype=torch.long)
    mask[0, 80:], mask[1, 20:30], mask[2] = 0, 0, 0
    got = ours(ids, attention_mask=mask).logits
    assert_close(got[mask == 1], stock(ids, attention_mask=mask).logits[mask == 1])
    assert got.isfinite().all()


@both
def test_prompt_lookup_accepts_and_rejects_drafts(name):
    stock, ours = pair(name)
    # A bias steers the model along the prompt and then away from it, so that both happen.
    prompt = torch.cat([tokens(1, 70), torch.tensor([[7, 8, 9, 10, 11, 12, 13, 7]])], dim=1)
    options = GREEDY | {"sequence_bias": [[[7, 8], 50.0], [[8, 9], 50.0], [[9, 10], 50.0]]}
    widths = []
    hook = ours.lm_head.register_forward_hook(lambda module, inputs, out: widths.append(out.shape[1]))
    got = ours.generate(prompt, prompt_lookup_num_tokens=5, **options)
    hook.remove()
    assert torch.equal(got, stock.generate(prompt, **options))
    assert len(widths) < GREEDY["max_new_tokens"] < sum(widths)


def test_beam_search_matches():
    stock, ours = pair("deepseek")
    inputs, options = left_padded(TOPK + 10, TOPK + 3), GREEDY | {"num_beams": 3, "num_return_sequences": 2}
    assert torch.equal(ours.generate(**inputs, **options), stock.generate(**inputs, **options))


def test_a_copy_of_a_cache_or_of_a_model_is_its_own():
    stock, ours = pair("deepseek")
    ids = tokens(1, 90)
    cache = cache_of(ours(ids[:, :80]))
    branch, twin = copy.deepcopy(cache), copy.deepcopy(ours)
    ours(ids[:, 80:85], past_key_values=cache)
    twin.model.layers[0].self_attn.o_proj.weight.zero_()
    twin(ids[:, 80:], past_key_values=branch)
    assert_close(ours(ids[:, 85:], past_key_values=cache).logits, stock(ids).logits[:, 85:])
    assert not torch.allclose(twin(ids).logits, ours(ids).logits, atol=0.1)


def test_a_call_that_fails_leaves_the_cache_as_it_was():
    stock, ours = pair("deepseek")
    ids = tokens(1, 200)
    cache = cache_of(ours(ids[:, :70]))
    hook = ours.model.layers[0].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ours(ids[:, 70:], past_key_values=cache)  # only the first layer has grown
    hook.remove()
    assert_close(ours(ids[:, 70:72], past_key_values=cache).logits, stock(ids[:, :72]).logits[:, 70:])


def test_a_pickled_model_is_still_enabled():
    stock, ours = pair("glm")
    ours(tokens(1, 4))
    got = pickle.loads(pickle.dumps(ours))(tokens(1, 70))
    assert_close(got.logits, stock(tokens(1, 70)).logits)
    assert type(cache_of(got).layers[0]) is type(cache_of(ours(tokens(1, 4))).layers[0])


@pytest.mark.parametrize("indices", [[1], (2, 0), [-1, 0, 0], slice(1, 3), torch.tensor([True, False, True])], ids=str)
def test_a_caches_sequences_are_selected_as_in_the_unmodified_cache(indices):
    stock, ours = pair("glm")
    ids = tokens(3, 80)
    cache = cache_of(ours(ids[:, :75]))
    cache.batch_select_indices(indices)
    cache.batch_repeat_interleave(2)
    kept = ids[indices, ...].repeat_interleave(2, dim=0)
    assert_close(ours(kept[:, 75:], past_key_values=cache).logits, stock(kept).logits[:, 75:])


@both
def test_the_scale_and_top_k_are_each_modules_own(name):
    stock = small_model(name, rope_parameters=YARN | {"attention_factor": 1.25}).requires_grad_(False)
    ours, ids = copy.deepcopy(stock), tokens(1, 80)
    enable(ours)
    assert_close(ours(ids).logits, stock(ids).logits)
    for model in (stock, ours):
        model.model.layers[1].self_attn.scaling *= 3
        model.model.layers[0].self_attn.indexer.index_topk = 40
    assert_close(ours(ids).logits, stock(ids).logits)


def test_a_config_key_that_transformers_ignores_is_refused():
    with pytest.raises(nsa.InputError, match="index_local_tokens"):
        enable(small_model("deepseek", layers=1, index_local_tokens=8))


def bounds(*values):
    return torch.tensor(values, dtype=torch.int32)


def restarting(*rows):
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])


@both
@pytest.mark.parametrize(
    ("rows", "packing"),
    [
        ([[18, 22]], {"cu_seq_lens_q": bounds(0, 18, 40)}),
        ([[70, 1, 1, 90]], {"position_ids": restarting([70, 1, 1, 90])}),
        ([[70, 80]], {"cu_seq_lens_q": bounds(0, 70, 70, 150), "cu_seq_lens_k": bounds(0, 70, 70, 150)}),
        ([[5, 75], [80]], {"cu_seq_lens_q": bounds(0, 5, 80, 160), "position_ids": restarting([5, 75], [80])}),
        ([[5, 75], [70, 10]], {"position_ids": restarting([5, 75], [70, 10]), "use_cache": False}),
    ],
)
def test_each_packed_document_is_as_if_alone(name, rows, packing):
    stock, ours = pair(name)
    ids = tokens(len(rows), sum(rows[0]))
    alone = [stock(part[None]).logits[0] for row, lengths in zip(ids, rows, strict=True) for part in row.split(lengths)]
    assert_close(ours(ids, **packing).logits.flatten(0, 1), torch.cat(alone))


@pytest.mark.parametrize(
    "packing",
    [
        {"cu_seq_lens_q": bounds(0, 10, 80)},
        {"cu_seq_lens_q": bounds(0, 14, 86)},
        {"position_ids": restarting([2, 10, 4, 70])},
    ],
)
def test_packed_documents_may_be_padded(packing):
    stock, ours = pair("deepseek")
    ids, mask = tokens(1, 86), torch.ones(1, 86, dtype=torch.long)
    mask[0, :2], mask[0, 12:16] = 0, 0
    alone = torch.cat([stock(part).logits[0] for part in (ids[:, 2:12], ids[:, 16:])])
    assert_close(ours(ids, mask, **packing).logits[mask == 1], alone)


@pytest.mark.parametrize("values", [(1, 8), (0, 7), (0, 4, 2, 8), (0, 3, 8), (0,)])
def test_bounds_that_do_not_describe_the_batch_are_refused(values):
    with pytest.raises(nsa.InputError, match="cu_seq_lens_q: expected"):
        pair("deepseek")[1](tokens(2, 4), cu_seq_lens_q=bounds(*values))


@both
def test_autocast_is_as_near_to_fp32_as_the_unmodified_models(name):
    """Top-k covers the context here, so that rounding swaps no pick."""
    stock, inputs = small_model(name, index_topk=128).requires_grad_(False), left_padded(90, 70)
    ours, real = copy.deepcopy(stock), inputs["attention_mask"] == 1
    enable(ours)
    exact = stock(**inputs).logits
    with torch.autocast("cpu", torch.bfloat16):
        expected, got = stock(**inputs).logits, ours(**inputs)
    assert got.logits.dtype == expected.dtype
    assert (got.logits - exact)[real].norm() < 1.25 * (expected - exact)[real].norm()

    cache_of(got).crop(-5)  # and its cache serves a call in fp32
    rest = ours(inputs["input_ids"][:, -5:], inputs["attention_mask"], past_key_values=cache_of(got)).logits
    assert (rest - exact[:, -5:]).norm() < (expected - exact)[:, -5:].norm()


def test_a_fault_on_the_device_stops_the_model_and_names_the_sequence(monkeypatch, device):
    ours = copy.deepcopy(pair("deepseek")[1]).to(device, torch.bfloat16)
    ids, extend = tokens(2, 4).to(device), nsa.Batch.extend

    def without_a_page(table, *args, **options):
        table[1, 0] = -1
        return extend(table, *args, **options)

    with pytest.raises(nsa.CapacityError, match=r"^sequence 1 of the batch: .*outside the cache") as raised:
        with monkeypatch.context() as patch:
            patch.setattr(nsa.Batch, "extend", without_a_page)
            ours(ids).logits.cpu()
        ours(ids)
    assert raised.value.row == 1


def test_one_sparse_attention_serves_every_call(monkeypatch):
    ours, planners, plan = pair("glm")[1], [], nsa.SparseAttention.plan
    monkeypatch.setattr(nsa.SparseAttention, "plan", lambda attn, batch: planners.append(attn) or plan(attn, batch))
    ours(tokens(1, 4))
    ours(tokens(2, 5))
    assert len(planners) == 2 and planners[0] is planners[1]


@both
@pytest.mark.parametrize(("latent_format", "index_format"), [("plain", "plain"), ("fp8", "fp8"), ("fp8_raw", "fp8")])
def test_bf16_stays_near_in_each_format(name, latent_format, index_format, device):
    """Rounding swaps a few picks, which random weights magnify. So the yardstick is how far dense attention lies."""
    stock, inputs = pair(name)[0], left_padded(160, 120)
    ours = copy.deepcopy(stock).to(device, torch.bfloat16)
    enable(ours, latent_format=latent_format, index_format=index_format)
    on_device = {key: value.to(device) for key, value in inputs.items()}
    cache = cache_of(ours(*(value[:, :150] for value in on_device.values())))
    got = ours(on_device["input_ids"][:, 150:], on_device["attention_mask"], past_key_values=cache).logits.float().cpu()
    expected = stock(**inputs).logits[:, 150:]
    dense = small_model(name, layers=len(stock.model.layers), index_topk=160)(**inputs).logits[:, 150:]
    assert (got - expected).norm() < 0.5 * (dense - expected).norm()
    assert ours.generate(**on_device, **GREEDY).shape == (2, 168)


def test_only_that_model_changes():
    stock, ours = pair("glm")
    assert type(cache_of(stock(tokens(1, 4))).layers[0]) is not type(cache_of(ours(tokens(1, 4))).layers[0])
    assert ours.state_dict().keys() == stock.state_dict().keys()


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda model, ids: copy.deepcopy(model).train()(ids), "training"),
        (
            lambda model, ids: model(inputs_embeds=torch.ones(1, 4, 256).requires_grad_())[0].sum().backward(),
            "gradients",
        ),
        (lambda model, ids: copy.deepcopy(model).requires_grad_()(ids, labels=ids).loss.backward(), "gradients"),
        (lambda model, ids: model(ids, output_attentions=True), "output_attentions"),
        (lambda model, ids: model(ids, attention_mask=torch.ones(1, 1, 4, 4)), "custom attention_mask"),
        (lambda model, ids: model(ids, position_ids=torch.tensor([[0, 1, 1, 2]])), "position_ids"),
        (lambda model, ids: model(ids, cu_seq_lens_q=bounds(0, 2, 4), cu_seq_lens_k=bounds(0, 1, 4)), "cu_seq_lens_k"),
        (
            lambda model, ids: model(ids, past_key_values=cache_of(model(ids, cu_seq_lens_q=bounds(0, 2, 4)))),
            "continuing a cache of packed sequences",
        ),
        (
            lambda model, ids: model(ids, cu_seq_lens_q=bounds(0, 2, 4), past_key_values=cache_of(model(ids))),
            "packed sequences on a cache",
        ),
        (lambda model, ids: model.generate(ids, cache_implementation="static", **GREEDY), "StaticCache"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(call, named):
    with pytest.raises(nsa.UnsupportedError, match=named):
        call(pair("deepseek")[1], tokens(1, 4))


def test_a_cache_that_does_not_fit_the_call_is_refused():
    stock, ours = pair("deepseek")
    ids = tokens(1, 4)
    cache = cache_of(ours(ids))
    for named, call in {
        "one that this model filled": lambda: ours(ids, past_key_values=cache_of(stock(ids))),
        "only a model that was enabled": lambda: stock(ids, past_key_values=cache),
        "expected one of 2 sequences": lambda: ours(tokens(2, 4), past_key_values=cache),
        r"expected shape \[1, 8\]": lambda: ours(ids, torch.ones(1, 4), past_key_values=cache),
        "masked as they were": lambda: ours(ids, (torch.arange(8) > 0)[None], past_key_values=cache),
    }.items():
        with pytest.raises(nsa.InputError, match=named):
            call()


@pytest.mark.parametrize("option", ["latent_format", "index_format", "kernels"])
def test_a_bad_option_changes_nothing(option):
    model = copy.deepcopy(pair("deepseek")[0])
    with pytest.raises(nsa.InputError, match=option):
        enable(model, **{option: "int4"})
    assert not any("forward" in vars(module) for module in model.modules())


def test_another_model_is_refused():
    with pytest.raises(nsa.InputError, match="got Linear"):
        enable(torch.nn.Linear(1, 1))


def test_the_transformers_that_sglang_pins_is_refused_by_its_version(monkeypatch):
    """The extra allows it, so as not to replace it."""
    model = pair("glm")[0]
    monkeypatch.setattr("portable_nsa.integrations.transformers.model.transformers.__version__", "5.12.1")
    with pytest.raises(nsa.UnsupportedError, match=r"transformers: expected 5\.17 or later, got 5\.12\.1"):
        enable(model)
