"""The vLLM plugin's switch and its refusals, which need no vLLM. `make matrix TARGET=vllm` tests the rest."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.plugins import GLM, needless_imports

import portable_nsa as nsa
from portable_nsa.backends.shared import vendor
from portable_nsa.integrations import plugins
from portable_nsa.integrations.vllm import libraries, options, register

USUAL = {"cache_config.user_specified_block_size": False, "parallel_config.pipeline_parallel_size": 1}


def objections(settings=(), dtype=torch.bfloat16, **model):
    parts = {}
    for path, value in (dict.fromkeys(options.OPTIONS) | USUAL | dict(settings)).items():
        part, _, field = path.partition(".")
        parts[part] = SimpleNamespace(**vars(parts.get(part, SimpleNamespace())), **{field: value}) if field else value
    parts["model_config"].hf_config = SimpleNamespace(**GLM | model, to_dict=lambda: GLM | model)
    parts["model_config"].dtype = dtype
    return list(options.objections(SimpleNamespace(**parts)))


def test_switched_off_it_imports_nothing_beyond_torch():
    assert needless_imports("vllm") == []


@pytest.mark.parametrize(
    ("switch", "kernels", "version", "named"),
    [
        ("true", "", "0.36.0", "expected PORTABLE_NSA to be 1 or 0, got 'true'"),
        ("1", "", "0.26.0", "but this is 0.26.0"),
        ("1", "fastest", "0.36.0", "PORTABLE_NSA_KERNELS: .*'fastest'"),
        ("1", "", "0.36.0+rocm", "cannot take over vLLM's DSA: cannot import name 'ModelRegistry'"),
    ],
)
def test_a_failure_stops_the_launch(monkeypatch, switch, kernels, version, named):
    monkeypatch.setenv("PORTABLE_NSA", switch)
    monkeypatch.setenv("PORTABLE_NSA_KERNELS", kernels)
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    with pytest.raises(SystemExit, match=named):
        register()


def test_named_kernels_are_tried_at_once_and_fp8_attention_only_where_it_serves(monkeypatch):
    config, layout = nsa.Config(2, 4, 0.1, topk=8), {"latent_format": "fp8_raw"}
    monkeypatch.delenv("PORTABLE_NSA_KERNELS", raising=False)
    assert plugins.in_words(plugins.choose_kernels(config, layout, "reference", device="cpu")) == "attend=reference"
    assert plugins.in_words(plugins.choose_kernels(config, layout, "trtllm-fp8", device="cpu")) == "auto"
    monkeypatch.setenv("PORTABLE_NSA_KERNELS", "reference,attend=flashmla")
    with pytest.raises(
        nsa.UnsupportedError, match="attend=flashmla cannot serve this launch: no kernel serves 'attend'"
    ):
        plugins.choose_kernels(config, layout, None, device="cpu")


@pytest.mark.parametrize(
    ("prefill", "nvlink", "pays"),
    [
        ((2048, 2048), True, False),
        ((65536, 8192), True, True),
        ((65536, 8192), False, False),
        ((65536, 16), True, False),
    ],
)
def test_ranks_share_only_long_prefills_over_fast_links(prefill, nvlink, pays):
    assert plugins.sharing_pays(nsa.Config.preset("glm-5", tp=8), [prefill], 8, nvlink) is pays


@pytest.mark.parametrize("installed", [False, True])
def test_vllms_own_deep_gemm_is_found_unless_one_is_installed(installed):
    bundled, own = (importlib.util.module_from_spec(ModuleSpec(name, None)) for name in ("bundled", "own"))
    modules = {"vllm.third_party.deep_gemm": bundled, "deep_gemm": own if installed else None}
    with mock.patch.dict(sys.modules, modules):
        libraries.offer_deep_gemm()
        assert vendor.library("deep_gemm") is (own if installed else bundled)


def test_all_that_is_unsupported_is_named():
    assert objections({"cache_config.cache_dtype": "fp8_ds_mla", "speculative_config.method": "mtp"}) == []
    settings = {"cache_config.cache_dtype": "nvfp4_ds_mla", "parallel_config.decode_context_parallel_size": 2}
    assert objections(settings | {"lora_config": object()}, torch.float32) == [
        "--dtype float32 asks for values of other than 16 bits",
        "--kv-cache-dtype nvfp4_ds_mla asks for rows other than plain or e4m3",
        "--decode-context-parallel-size 2 asks for context parallelism",
        "--enable-lora asks for LoRA",
    ]
    settings = {"cache_config.user_specified_block_size": True, "cache_config.block_size": 16}
    settings |= {"parallel_config.pipeline_parallel_size": 2, "parallel_config.use_ubatching": True}
    assert [objection.partition(" asks")[0] for objection in objections(settings)] == [
        "--block-size 16",
        "--enable-dbo with --pipeline-parallel-size",
    ]


@pytest.mark.parametrize(
    ("model", "named"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, "is a LlamaForCausalLM"),
        ({"index_topk": None}, "has no indexer"),
        ({"index_kpool": 4}, "index_kpool"),
        ({"use_compressed_indexer": True}, "use_compressed_indexer"),
    ],
)
def test_a_model_that_vllms_dsa_code_does_not_describe_is_refused(model, named):
    (objection,) = objections(**model)
    assert named in objection
