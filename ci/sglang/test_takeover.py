"""What the plugin accepts and refuses, and that it reads SGLang's pools as SGLang lays them out."""

import importlib
import importlib.metadata
import itertools
import tomllib
from types import SimpleNamespace

import pytest
import sglang
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from sglang.srt.environ import envs
from sglang.srt.mem_cache import memory_pool
from sglang.srt.runtime_context import get_context, get_exec, get_parallel
from transformers import AutoConfig

import portable_nsa as nsa
from portable_nsa.integrations.sglang import dense, indexer, options, pools, register, takeover

from ..engines import ROOT
from . import launches
from .stand_ins import IS_OLD, PLATFORM

DEVICE = PLATFORM["device"]


def load(folder, command, *more, **model_settings):
    """What a scheduler does from its arguments up to reading the weights."""
    arguments, loaded = launches.publish(command, folder, *more, **model_settings), []
    model = SimpleNamespace(hf_config=AutoConfig.from_pretrained(folder))
    runner = SimpleNamespace(is_draft_worker=False, model_config=model, server_args=arguments, device=DEVICE)
    with get_parallel().override(**{"attn_tp_size": 8} if IS_OLD else {}):  # 0.5.17 would ask the ranks
        takeover._load_model(loaded.append, runner)
    return loaded


@pytest.mark.parametrize("launch", launches.documented())
def test_the_documented_launches_are_accepted(plugin, tmp_path, launch):
    command = launches.documented()[launch]
    assert command[0] == "PORTABLE_NSA=1" and load(tmp_path, command)
    resolved = get_context().resolved_server_args_dict()
    assert (resolved["tp_size"], resolved["speculative_num_draft_tokens"]) == (8, 4)


@pytest.mark.parametrize("named", [False, True])
def test_prefill_graphs_stay_where_they_have_run_or_are_asked_for(plugin, tmp_path, named):
    flag = (
        "--cuda-graph-backend-prefill=breakable"
        if named
        else '--cuda-graph-config={"prefill": {"backend": "breakable"}}'
    )
    load(tmp_path, launches.documented()["context limit"], flag)
    assert get_exec().graph.cuda_graph_config.prefill.backend == ("breakable" if IS_OLD or named else "disabled")


def test_kernels_that_cannot_serve_stop_the_launch_before_the_weights(plugin, tmp_path, monkeypatch):
    monkeypatch.setenv("PORTABLE_NSA_KERNELS", "auto,attend=aiter")
    with pytest.raises(nsa.UnsupportedError, match=r"attend=aiter cannot serve this launch: no kernel serves 'attend'"):
        load(tmp_path, launches.documented()["context limit"])


@pytest.mark.parametrize(
    ("more", "latent_format", "promised"),
    [
        (["--kv-cache-dtype=bfloat16"], "plain", True),
        (["--kv-cache-dtype=fp8_e4m3"], "fp8", True),
        (["--kv-cache-dtype=fp8_e4m3", "--dsa-prefill-backend=trtllm", "--dsa-decode-backend=trtllm"], "fp8_raw", True),
        (["--kv-cache-dtype=fp8_e4m3", "--disaggregation-mode=decode"], "fp8", False),
    ],
)
def test_the_layout_is_known_before_the_pool_exists(tmp_path, more, latent_format, promised):
    launches.publish(launches.documented()["context limit"], tmp_path, *more)
    layout = pools.expected_layout(AutoConfig.from_pretrained(tmp_path))
    assert (layout["latent_format"], layout["power_of_two_scales"]) == (latent_format, promised)


@pytest.mark.parametrize(
    ("more", "model", "named"),
    [
        (["--attention-backend=triton"], {}, "--attention-backend triton"),
        (["--cuda-graph-backend-prefill=full"], {}, "prefill graphs that hold"),
        (['--cuda-graph-config={"decode": {"backend": "breakable"}}'], {}, "decode graphs in pieces"),
        ([], {"index_local_tokens": 8}, "index_local_tokens asks for forced picks"),
        ([], {"index_novelty": 8}, "index_novelty: unknown"),
    ],
)
def test_an_unsupported_launch_is_refused_by_name(plugin, tmp_path, more, model, named):
    with pytest.raises(nsa.UnsupportedError, match=named):
        load(tmp_path, launches.documented()["context limit"], *more, **model)


def test_a_scale_on_which_engines_disagree_is_left_to_sglang(plugin, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 2048.0, "mscale_all_dim": 1.0, "attention_factor": 1.0}
    rope = yarn | {"rope_theta": 1e4, "original_max_position_embeddings": 4096}
    assert load(tmp_path, launches.documented()["context limit"], rope_parameters=rope)
    with pytest.raises(nsa.InputError, match="attention_factor"):
        nsa.Config.from_pretrained(tmp_path)


def test_no_extra_would_replace_a_package_that_sglang_pins():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ours = map(Requirement, itertools.chain(project["dependencies"], *project["optional-dependencies"].values()))
    theirs = map(Requirement, importlib.metadata.requires("sglang"))
    bounds = [(canonicalize_name(each.name), bound) for each in theirs for bound in each.specifier]
    pins = {name: bound.version for name, bound in bounds if bound.operator == "=="}
    pinned = [(each, pins[name]) for each in ours if (name := canonicalize_name(each.name)) in pins]
    assert {"flashinfer-python", "torch", "transformers"} <= {each.name for each, _ in pinned}
    assert [(str(each), pin) for each, pin in pinned if pin not in each.specifier] == []


def test_every_refused_option_is_one_of_sglangs(tmp_path):
    """A misspelt name would never refuse anything."""
    launches.publish(launches.documented()["ragged"], tmp_path)
    later = {"enable_kv_cache_sharding", "enable_fp4_indexer", "enable_dsa_fp4_indexer", "enable_flashindexer"}
    later |= {"enable_nvidia_megakernel", "enable_amd_monokernel"}
    later |= {"cuda_graph_persistence", "speculative_draft_kv_cache_dtype"}
    missing = (options._OPTIONS | options._WITH_POOLED_KEYS).keys() - get_context().resolved_server_args_dict().keys()
    assert missing == (later if IS_OLD else {"enable_pdmux"})


def test_a_takeover_that_cannot_finish_replaces_nothing(plugin, monkeypatch):
    from sglang.srt.batch_overlap import two_batch_overlap
    from sglang.srt.layers.attention import dsa_backend

    monkeypatch.setenv("PORTABLE_NSA", "1")
    monkeypatch.setattr(dsa_backend, "DeepseekSparseAttnBackend", object)
    monkeypatch.delattr(two_batch_overlap, "split_spec_info")
    with pytest.raises(SystemExit, match=r"this SGLang has no .*split_spec_info"):
        register()
    assert dsa_backend.DeepseekSparseAttnBackend is object


def test_another_version_is_let_in_only_with_the_known_signatures(plugin, monkeypatch):
    from sglang.srt.layers.attention import dsa_backend

    monkeypatch.setenv("PORTABLE_NSA", "1")
    monkeypatch.setenv("PORTABLE_NSA_ANY_SGLANG", "1")
    monkeypatch.setattr(sglang, "__version__", "1.0.2.dev20270101")
    monkeypatch.setattr(dsa_backend, "DeepseekSparseAttnBackend", dense.SGLangsBackend)
    monkeypatch.setattr(memory_pool.ReqToTokenPool, "alloc", lambda self, reqs, priority: None)
    with pytest.raises(SystemExit, match=r"ReqToTokenPool.alloc takes \(reqs, priority\), not \(reqs\)"):
        register()
    assert dsa_backend.DeepseekSparseAttnBackend is dense.SGLangsBackend


def test_sglangs_loader_does_not_swallow_a_refusal(installed, monkeypatch):
    from sglang.srt import plugins

    monkeypatch.syspath_prepend(installed)
    monkeypatch.setenv("PORTABLE_NSA", "1")
    monkeypatch.setattr(sglang, "__version__", "1.0.2")
    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    with pytest.raises(SystemExit, match=r"supports SGLang 0.5.17 and 1.0.1, but this is 1.0.2"):
        plugins.load_plugins()


def test_another_backend_in_its_place_stops_start_up():
    with pytest.raises(nsa.UnsupportedError, match="SGLang built object"):
        takeover._init_attention_backends(id, SimpleNamespace(is_draft_worker=False, attn_backend=object()))


def test_the_model_applies_rope_although_a_b200s_kernels_would(plugin, tmp_path):
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
    from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

    launches.publish(launches.documented()["context limit"], tmp_path, "--dsa-decode-backend=trtllm")
    fuses = DeepseekV2AttentionMLA._fuse_rope_for_trtllm_mla
    attention = SimpleNamespace(use_dsa=True, rotary_emb=object(), current_attention_backend="dsa")
    with forward_context(ForwardContext(attn_backend=SimpleNamespace(kv_cache_dtype=torch.float8_e4m3fn))):
        assert fuses.__wrapped__(attention, None) and not fuses(attention, None)


def test_the_indexer_takes_gfx950s_quantised_input():
    x, scales = torch.arange(512.0).view(2, 256).remainder(8).bfloat16(), torch.tensor([[1.0, 2.0], [4.0, 8.0]])
    codes = (x / scales.repeat_interleave(128, dim=1)).to(torch.float8_e4m3fn)
    assert torch.equal(indexer._unquantised((codes, scales)), x) and indexer._unquantised((codes, scales, x)) is x


def test_picks_from_a_prefill_server_stay_positions(plugin, monkeypatch):
    """A draft that reuses a selection gets its first one from the other server."""
    from sglang.srt.layers.attention.dsa import utils

    assert not envs.SGLANG_DSA_FUSE_TOPK.get()
    if not IS_OLD:  # 0.5.17 never maps them
        monkeypatch.setattr(utils, "is_cuda", lambda: True)
        monkeypatch.setattr(utils, "get_disagg", lambda: SimpleNamespace(disaggregation_mode="decode"))
        monkeypatch.setattr(utils, "get_memory", lambda: SimpleNamespace(enable_hisparse=False))
        monkeypatch.setattr(utils, "get_parallel", lambda: SimpleNamespace(dcp_enabled=False))
        assert not utils.should_remap_pd_dsa_seed_to_local_slots()
        with envs.SGLANG_DSA_FUSE_TOPK.override(True):  # SGLang's default
            assert utils.should_remap_pd_dsa_seed_to_local_slots()


@pytest.mark.skipif(DEVICE != "cpu", reason="SGLang's writer runs in Triton's interpreter")
@pytest.mark.parametrize(
    ("page_size", "preshuffled", "fp8"),
    [
        (64, False, torch.float8_e4m3fn),
        (64, True, torch.float8_e4m3fn),
        (16, True, torch.float8_e4m3fnuz),
        (1, False, torch.float8_e4m3fnuz),
    ],
    ids=["cuda", "gfx950", "gfx942", "gfx942-without-aiter"],
)
def test_it_writes_the_bytes_that_sglangs_pool_would(tmp_path, monkeypatch, page_size, preshuffled, fp8):
    """SGLang's pool and index writer are told that they are on each platform. Latent rows are raw fp8, as on ROCm."""
    launches.publish(launches.documented()["ragged"], tmp_path)
    rocm = page_size != 64 or preshuffled
    writer = importlib.import_module(
        "sglang.kernels.ops." + ("attention.dsa.index_buf_accessor" if IS_OLD else "kvcache.dsa_index_k_cache")
    )
    for module, facts in {
        writer: {"_is_hip": rocm, "_use_aiter_preshuffle": preshuffled},
        memory_pool: {"_is_hip": rocm, "aiter_can_use_preshuffle_paged_mqa": lambda: preshuffled},
        pools: {"fp8_dtype": fp8, "aiter_can_use_preshuffle_paged_mqa": lambda: preshuffled},
    }.items():
        for name, value in facts.items():
            monkeypatch.setattr(module, name, value)
    ours, theirs = (memory_pool.DSATokenToKVPool(128, page_size, 512, fp8, 64, 1, "cpu", 128, False, 576) for _ in "ab")

    torch.manual_seed(0)
    slots, latent, keys = torch.randperm(128)[:20], torch.randn(20, 576).bfloat16(), torch.randn(20, 128).bfloat16()
    scales = (keys.float().abs().amax(1, keepdim=True) / torch.finfo(fp8).max).log2().ceil().exp2()
    codes = (keys / scales).to(fp8).view(torch.float8_e4m3fn)  # it only copies them, and only ROCm's Triton has fnuz
    theirs.set_index_k_scale_buffer(0, slots, codes, scales)

    attn = nsa.SparseAttention(nsa.Config.preset("glm-5"), device="cpu")
    plan = attn.plan(nsa.Batch.extend(slots[None], [0], [20], page_size=1))
    wrapped = pools.Pools(attn.config, ours, model=None)
    attn.store(plan, wrapped.index(0, hadamard=False), None, keys)
    attn.store(plan, wrapped.latent(0), latent, None)
    assert torch.equal(ours.get_index_k_with_scale_buffer(0), theirs.get_index_k_with_scale_buffer(0))
    assert torch.equal(ours.get_key_buffer(0).float()[slots, 0], latent.to(fp8).float())
