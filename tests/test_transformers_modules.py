"""An enabled model computes what its modules compute: with adapters, hooks and quantised weights."""

import copy

import pytest
import torch

import portable_nsa as nsa

pytest.importorskip("transformers", minversion="5.17")
peft = pytest.importorskip("peft")
quantization = pytest.importorskip("torchao.quantization")

from accelerate import cpu_offload  # noqa: E402

from ci.small_models import ARCHITECTURES, assert_close, cache_of, left_padded, small_model, tokens  # noqa: E402
from portable_nsa.integrations.transformers import enable  # noqa: E402

PROJECTIONS = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "wq_b", "wk", "weights_proj"]
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated", "ignore:`lora_bias=True` was passed")
both = pytest.mark.parametrize("name", ARCHITECTURES)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def enabled_copy(stock):
    ours = copy.deepcopy(stock)
    enable(ours)
    return ours


def up_projection(model):
    return model.model.layers[1].self_attn.kv_b_proj


def with_lora(model, targets, names=("default",), **options):
    config = peft.LoraConfig(r=4, target_modules=targets, **options)
    model = peft.get_peft_model(model, config, adapter_name=names[0])
    for name in names[1:]:
        model.add_adapter(name, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.3 if name.endswith("bias") else 0.05)
    return model.eval()


def assert_same_through_a_cache(stock, ours, **options):
    ids, mask = left_padded(80, 70).values()
    expected = stock(input_ids=ids, attention_mask=mask, **options).logits
    first = ours(input_ids=ids[:, :-1], attention_mask=mask[:, :-1], **options)
    last = ours(input_ids=ids[:, -1:], attention_mask=mask, past_key_values=cache_of(first), **options)
    assert_close(torch.cat([first.logits, last.logits], dim=1)[mask == 1], expected[mask == 1])


@both
@pytest.mark.parametrize(
    ("targets", "options"),
    [(["kv_b_proj"], {"lora_bias": True}), (PROJECTIONS, {"use_dora": True})],
    ids=["bias", "dora"],
)
def test_lora_is_applied_while_it_is_on(name, targets, options):
    stock = with_lora(small_model(name), targets, **options)
    ours = enabled_copy(stock)
    assert_same_through_a_cache(stock, ours)
    with stock.disable_adapter(), ours.disable_adapter():
        assert_same_through_a_cache(stock, ours)


@both
@pytest.mark.parametrize("adapter_names", [["one", "two"], ["__base__", "one"]])
def test_each_sequence_gets_the_adapter_that_it_names(name, adapter_names):
    stock = with_lora(small_model(name), PROJECTIONS, names=("one", "two"), lora_bias=True)
    assert_same_through_a_cache(stock, enabled_copy(stock), adapter_names=adapter_names)


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(target_modules=PROJECTIONS, feedforward_modules=[]),
        peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["kv_b_proj", "weights_proj"]),
        peft.LoraConfig(target_modules=[], target_parameters=["kv_b_proj.weight"]),
    ],
    ids=["ia3", "saved-modules", "on-a-parameter"],
)
def test_other_adapters_are_applied(config):
    stock = peft.get_peft_model(small_model("glm"), config).eval()
    for parameter in stock.parameters():
        if parameter.requires_grad:
            parameter.add_(0.1 * torch.randn_like(parameter))
    assert_same_through_a_cache(stock, enabled_copy(stock))


@pytest.mark.parametrize("precision", ["weights", "autocast"])
def test_lora_in_bf16_is_as_near_to_fp32_as_the_unmodified_models(precision):
    stock, ids = with_lora(small_model("glm"), ["kv_b_proj"], lora_bias=True), tokens(2, 40)
    exact = stock(ids).logits
    ours = enabled_copy(stock.bfloat16() if precision == "weights" else stock)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        assert (ours(ids).logits - exact).norm() < 1.25 * (stock(ids).logits - exact).norm()


@pytest.mark.parametrize(
    "change",
    [
        lambda linear: linear.register_forward_hook(lambda module, inputs, out: out * 1.5 + 0.25),
        lambda linear: linear.register_forward_pre_hook(lambda module, inputs: inputs[0].flip(-1)),
        lambda linear: setattr(linear, "forward", lambda x: -x @ linear.weight.T),
        lambda linear: setattr(linear, "bias", torch.nn.Parameter(torch.linspace(-1, 1, linear.out_features))),
        lambda linear: linear.weight.data.mul_(2),
    ],
    ids=["hook", "pre-hook", "forward", "bias", "weights"],
)
def test_a_change_to_the_up_projection_after_a_call_is_followed(change):
    stock = small_model("deepseek")
    ours = enabled_copy(stock)
    ours(tokens(1, 4))
    for model in (stock, ours):
        change(up_projection(model))
    assert_same_through_a_cache(stock, ours)


def test_a_hook_sees_the_batchs_shape_and_its_tensor_is_left_alone():
    stock, seen = small_model("deepseek"), []
    for model in (stock, enabled_copy(stock)):
        model.model.layers[0].self_attn.indexer.wq_b.register_forward_hook(lambda module, inputs, out: seen.append(out))
        model(**left_padded(9, 5))
    assert_close(*seen)


@pytest.mark.parametrize(
    "hook",
    [
        lambda module, inputs, out: out.tanh(),
        lambda module, inputs, out: out + (torch.arange(out.shape[1]) == 3).unsqueeze(1),
        lambda module, inputs, out: out / out.norm(dim=-1, keepdim=True),
    ],
    ids=["curved", "by-position", "undefined-at-zero"],
)
def test_an_up_projection_that_cannot_be_absorbed_is_refused(hook):
    ours = enabled_copy(small_model("deepseek"))
    cache = cache_of(ours(tokens(1, 4)))
    up_projection(ours).register_forward_hook(hook)
    with pytest.raises(nsa.UnsupportedError, match="layer 1's kv_b_proj"):
        ours(tokens(1, 8), past_key_values=cache)
    assert cache.get_seq_length() == 4


def test_code_that_would_be_skipped_is_refused():
    stock = small_model("deepseek")
    ours = enabled_copy(stock)
    ours.model.layers[1].self_attn.indexer.register_forward_hook(lambda module, inputs, picks: picks[..., :1])
    with pytest.raises(nsa.UnsupportedError, match="hook on layer 1's indexer"):
        ours(tokens(1, 4))
    stock.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    with pytest.raises(nsa.UnsupportedError, match="layer 1's self_attn"):
        enable(stock)


def test_offloaded_weights():
    stock = small_model("glm")
    ours = cpu_offload(copy.deepcopy(stock), torch.device("cpu"))
    enable(ours)
    assert_same_through_a_cache(stock, ours)


@both
def test_a_model_that_torchao_quantised(name):
    stock = small_model(name)
    quantization.quantize_(stock, quantization.Int8WeightOnlyConfig())
    assert_same_through_a_cache(stock, enabled_copy(stock))


def test_an_up_projection_that_rounds_its_input():
    """In the first layer only, whose inputs have the same bits in both models, and so round the same way."""
    stock = small_model("deepseek")
    config = quantization.Int8DynamicActivationInt8WeightConfig()
    quantization.quantize_(stock, config, lambda module, name: name.endswith("0.self_attn.kv_b_proj"))
    assert_close(enabled_copy(stock)(tokens(2, 80)).logits, stock(tokens(2, 80)).logits)


def test_a_quantised_up_projection_is_probed_again_only_for_new_weights(monkeypatch):
    stock, other = small_model("deepseek"), small_model("deepseek", seed=1)
    for model in (stock, other):
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    ours, lengths, linear = enabled_copy(stock), [], torch.nn.functional.linear
    ours(tokens(1, 4))
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "linear", lambda x, *rest: lengths.append(x.shape[1]) or linear(x, *rest))
        ours(tokens(1, 4))
    assert set(lengths) == {4}
    ours.load_state_dict(other.state_dict())
    assert_same_through_a_cache(other, ours)
