"""The plugin's switch and its refusals, which need no SGLang. `make matrix TARGET=sglang` tests the rest."""

import contextlib
import sys
import types

import pytest
from support.plugins import GLM, needless_imports

import portable_nsa as nsa
from portable_nsa.cli.common import kernel_choice
from portable_nsa.integrations import plugins
from portable_nsa.integrations.sglang import kernels, options, register, releases

FLASH = {"architectures": ["Glm5NextForConditionalGeneration"], "index_kpool": 4, "qk_rope_head_dim": 0}


def model(**changes):
    return types.SimpleNamespace(**(GLM | changes), to_dict=lambda: GLM | changes)


def test_switched_off_it_imports_nothing_beyond_torch():
    assert needless_imports("sglang") == []


@pytest.mark.parametrize(
    ("switch", "version", "named"),
    [
        ("true", "1.0.1", "expected PORTABLE_NSA to be 1 or 0, got 'true'"),
        ("1", "0.5.11", "but this is 0.5.11"),
        ("1", "1.0.1+rocm", "cannot take over SGLang's DSA: No module named 'sglang.srt"),
    ],
)
def test_a_failure_is_not_an_exception_that_sglang_would_swallow(monkeypatch, switch, version, named):
    monkeypatch.setenv("PORTABLE_NSA", switch)
    monkeypatch.setitem(sys.modules, "sglang", types.SimpleNamespace(__version__=version))
    with pytest.raises(SystemExit, match=named):
        register()


def test_one_refusal_names_all_that_is_unsupported():
    options.check({"attention_backend": "dsa", "dcp_size": 1, "speculative_algorithm": None}, model())
    with pytest.raises(nsa.UnsupportedError) as refusal:
        options.check({"speculative_eagle_topk": 4, "enable_hisparse": True}, model(index_kpool=4))
    assert str(refusal.value).splitlines()[1:] == [
        "  the model's index_kpool asks for pooled index keys",
        "  --speculative-eagle-topk 4 asks for draft trees",
        "  --enable-hisparse asks for a cache on the host",
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_nvidia_megakernel", True),
        ("enable_amd_monokernel", True),
        ("cuda_graph_persistence", "load"),
        ("speculative_draft_kv_cache_dtype", "fp8_e5m2"),
    ],
)
def test_an_option_that_would_bypass_or_break_the_backend_is_refused(name, value):
    with pytest.raises(nsa.UnsupportedError, match=f"--{name.replace('_', '-')}"):
        options.check({name: value}, model())


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, "is a LlamaForCausalLM, not one of"),
        ({"architectures": ["DeepseekV4ForCausalLM"]}, "DeepSeek-V4's family"),
        ({"architectures": ["Dots3NoteForCausalLM"]}, "a backend of its own"),
        ({"architectures": ["Ernie5_5_MoeForCausalLM"]}, "a backend of its own"),
        ({"index_topk": None}, "has no indexer"),
        ({"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
        (FLASH | {"qk_rope_head_dim": 64}, "RoPE beside pooled index keys"),
        (FLASH | {"index_local_tokens": 8}, "index_local_tokens asks for forced picks"),
    ],
)
def test_a_model_that_it_cannot_serve_is_refused(changes, named):
    with pytest.raises(nsa.UnsupportedError, match=named):
        options.check({}, model(**changes))


def test_only_pooled_keys_rule_out_separate_servers():
    options.check({"disaggregation_mode": "decode"}, model())
    options.check({"disaggregation_mode": "null"}, model(**FLASH))
    with pytest.raises(nsa.UnsupportedError, match=r"--disaggregation-mode decode .* unfinished group"):
        options.check({"disaggregation_mode": "decode"}, model(**FLASH))


def test_a_multimodal_host_goes_by_its_language_model():
    host = {"architectures": ["PixtralForConditionalGeneration"]}
    mistral = model(architectures=["MistralLarge4ForCausalLM"], indexer_ssmax_scaling=True)
    options.check({}, types.SimpleNamespace(**host, text_config=mistral))
    with pytest.raises(nsa.UnsupportedError, match="indexer_ssmax_scaling asks for SSMax"):
        options.check({}, types.SimpleNamespace(**host, text_config=model(indexer_ssmax_scaling=True)))


@pytest.mark.parametrize(
    ("version", "switch", "accepted"),
    [
        ("0.5.17.post2", "", True),
        ("1.0.1.post1+rocm724", "0", True),
        ("0.5.17.dev20260820+g47fc97d754", "", False),
        ("0.5.17.dev20260820+g47fc97d754", "1", True),
        ("0.5.170", "", False),
        ("1.0.1", "yes", False),
    ],
)
def test_other_versions_need_the_switch(monkeypatch, version, switch, accepted):
    monkeypatch.setenv("PORTABLE_NSA_ANY_SGLANG", switch)
    monkeypatch.setitem(sys.modules, "sglang", types.SimpleNamespace(__version__=version))
    with contextlib.nullcontext() if accepted else pytest.raises(nsa.UnsupportedError, match="PORTABLE_NSA_ANY_SGLANG"):
        releases.check()


@pytest.mark.parametrize("text", ["portable", "auto,attend=trtllm", "score=deepgemm, native", "topk=flashinfer"])
def test_kernels_are_named_as_on_the_command_line(monkeypatch, text):
    monkeypatch.setenv("PORTABLE_NSA_KERNELS", text)
    assert len(plugins.named_kernels()) == 5 and plugins.named_kernels().items() <= kernel_choice(text).items()


@pytest.mark.parametrize(("text", "named"), [("fastest", "'fastest'"), ("a=auto", "'a'"), ("auto,native", "one name")])
def test_unknown_kernels_are_refused(monkeypatch, text, named):
    monkeypatch.setenv("PORTABLE_NSA_KERNELS", text)
    with pytest.raises(nsa.UnsupportedError, match=f"PORTABLE_NSA_KERNELS: .*{named}"):
        plugins.named_kernels()


@pytest.mark.parametrize(
    ("rows", "sglangs", "serves", "expected"),
    [
        ("fp8_raw", "trtllm", True, {"attend": "trtllm-fp8"}),
        ("fp8_raw", "trtllm", False, {}),
        ("plain", "trtllm", True, {}),
        ("fp8_raw", "tilelang", True, {}),
    ],
)
def test_attention_is_in_fp8_only_where_sglangs_would_be(monkeypatch, rows, sglangs, serves, expected):
    monkeypatch.delenv("PORTABLE_NSA_KERNELS", raising=False)
    if serves:  # as on a B200
        monkeypatch.setattr(plugins, "_try", lambda *_, **__: None)
    assert kernels.choose(nsa.Config.preset("glm-5", tp=8), {"latent_format": rows}, sglangs, device="cpu") == expected


def test_an_unknown_way_of_sharing_is_refused(monkeypatch):
    monkeypatch.setenv("PORTABLE_NSA_SHARE", "1")
    with pytest.raises(nsa.UnsupportedError, match="one of auto, always, never, got '1'"):
        plugins.sharing()
