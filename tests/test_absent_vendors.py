"""The adapters of aiter and TensorRT-LLM, interpreted around stand-ins. ci/hardware has what touches the real ones."""

import dataclasses
import functools
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from support import vendors

import portable_nsa as nsa
from ci.hardware import aiter_cases
from portable_nsa import UnsupportedError
from portable_nsa.conformance import cases
from portable_nsa.conformance.cases.attend import attends
from portable_nsa.conformance.execution import execute
from portable_nsa.conformance.spec import Setup, Step
from portable_nsa.devices import target
from portable_nsa.runtime import dispatch, providers, selfcheck

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")

from portable_nsa.backends.cuda import trtllm  # noqa: E402
from portable_nsa.backends.rocm import aiter  # noqa: E402
from portable_nsa.kernels.settings import Settings  # noqa: E402

CASES = cases.CASES | aiter_cases.CASES
SERVED = {
    "trtllm": "attend/plain-8-heads attend/plain-128-heads",
    "trtllm-fp8": "attend/raw",
    "aiter": "attend/plain-8-heads attend/plain-64-heads topk/ties topk/not-finite topk/k-77 "
    + " ".join(aiter_cases.CASES),
    "aiter-fp8": "attend/raw",
}


@pytest.fixture
def installed(forget, monkeypatch):
    """Makes the adapters providers of a CPU."""
    dispatch.operations("portable", target.CPU)  # prepares the interpreter
    monkeypatch.setattr(providers, "PROVIDERS", [provider._replace(serves=()) for provider in providers.PROVIDERS])
    monkeypatch.setattr(trtllm.vendor, "library", lambda _: vendors)
    library = SimpleNamespace(mla=vendors, top_k_per_row_decode=vendors.top_k_per_row_decode)
    monkeypatch.setattr(aiter, "_library", lambda: library)
    monkeypatch.setattr(trtllm, "_WORKSPACE_BYTES", 16)
    # The interpreter's time goes by programs.
    monkeypatch.setattr(aiter.tuned, "settings", lambda card: Settings(card.units, quantise_rows=1024))
    monkeypatch.setattr(aiter.aiter_scores, "_PARTS", 2)
    for name in ("pa_mqa_logits", "fp8_mqa_logits"):
        monkeypatch.setitem(sys.modules, f"aiter.ops.triton.attention.{name}", vendors)
    return library


@pytest.mark.parametrize(("provider", "case"), [(name, case) for name in SERVED for case in SERVED[name].split()])
def test_the_adapter_keeps_the_contract(installed, provider, case):
    execute(CASES[case], "cpu", provider)


@pytest.fixture
def gluon(installed, monkeypatch):
    cards = dict.fromkeys(("SUPPORTED_ARCHS", "FP8_ARCHS", "FP8_SCALAR_ARCHS"), ("cpu",))
    module = SimpleNamespace(sparse_mla_fwd=vendors.sparse_mla_fwd, **cards)
    monkeypatch.setitem(sys.modules, "aiter.ops.triton.attention.sparse_mla", module)
    return module


@pytest.mark.parametrize(
    "case", ["mixed", "raw", "slot-table", "5-heads", "77-picks", "sink-and-lse-plain-8-heads", "paired-and-strided"]
)
def test_aiters_gluon_attention_serves_every_format(gluon, monkeypatch, case):
    monkeypatch.setattr(aiter.aiter_attention, "_MOST_TOKENS", 3)
    execute(CASES[f"attend/{case}"], "cpu", "aiter")


@pytest.mark.parametrize(
    ("cards", "formats"), [("FP8_ARCHS", "'plain' or 'fp8_raw'"), ("SUPPORTED_ARCHS", "'plain' or")]
)
def test_aiters_gluon_attention_serves_only_where_it_says(gluon, cards, formats):
    setattr(gluon, cards, ("gfx950",))
    with pytest.raises(UnsupportedError, match=f"takes {formats}.*not 'fp8'"):
        execute(CASES["attend/verify"], "cpu", "aiter")


@pytest.mark.parametrize(("provider", "latent"), [("aiter", "plain"), ("aiter-fp8", "fp8_raw")])
def test_a_small_batch_on_a_whole_card_is_split_only_as_aiter_allows(installed, monkeypatch, provider, latent):
    monkeypatch.setattr(target, "CPU", target.CPU._replace(units=256))
    check = functools.partial(attends, setup=Setup(topk=2048, latent=latent), step=Step([3000, 100], 1))
    execute(dataclasses.replace(CASES["attend/real-k"], check=check), "cpu", provider)


@pytest.mark.parametrize("provider", ["trtllm", "aiter"])
def test_padding_trees_and_junk_picks_in_several_calls(installed, monkeypatch, provider):
    monkeypatch.setattr(trtllm, "_MOST_TOKENS", 4)
    monkeypatch.setattr(aiter.aiter_attention, "_MOST_TOKENS", 4)
    config, random = nsa.Config(5, 32, 0.1), torch.Generator().manual_seed(0)
    cache = nsa.Cache.allocate(config, 3, page_size=96, latent_format="plain")
    cache.latent.normal_(generator=random)[0] = torch.nan  # slot 0 stands in for an empty list
    table = torch.tensor([[2, 1], [9, 1], [1, 1]])
    batch = nsa.Batch.verify(table, [150, 100, -1], 3, parents=[-1, 0, 0], page_size=96)
    q = torch.randn(11, 5, 576, generator=random).bfloat16()
    picks = torch.stack([torch.randperm(170, generator=random) - 9 for _ in q])
    picks[1] = -1
    outputs = []
    for kernels in (provider, "reference"):
        attn = nsa.SparseAttention(config, kernels={"attend": kernels})
        plan = attn.plan(batch)
        outputs.append(attn.attend(plan, cache, q, picks).float().flatten(1))
        with pytest.raises(nsa.CapacityError, match="outside the cache"):
            plan.check()
    assert ((outputs[0] - outputs[1]).norm(dim=1) <= 1e-2 * outputs[1].norm(dim=1)).all()


@pytest.mark.parametrize(
    ("provider", "case", "reason"),
    [
        ("aiter", "select/verify", "would misread unshuffled pages of 64"),
        ("aiter", "select/plain", "index keys, not 'plain'"),
        ("aiter", "select/page-size-48-preshuffled", "power of two"),
        ("aiter", "select/fnuz", "needs torch.float8_e4m3fn, not torch.float8_e4m3fnuz"),
        ("aiter", "faults/far-index-page-select", "within 2 GiB"),
        ("aiter", "faults/far-plain-page-attend", "within 2 GiB"),
        ("aiter", "attend/raw", "would round queries to fp8.*add '-fp8'"),
        ("aiter", "attend/verify", "latent rows, not 'fp8'"),
        ("aiter", "attend/sink-and-lse-plain-8-heads", "takes no sink"),
        ("aiter-fp8", "attend/fnuz-raw", "needs torch.float8_e4m3fn"),
        ("trtllm", "attend/raw", "would round queries to fp8"),
        ("trtllm", "attend/fp16-plain", "needs bf16 queries"),
    ],
)
def test_the_adapter_objects_to_what_its_library_would_misread(installed, provider, case, reason):
    with pytest.raises(UnsupportedError, match=f"{provider}: .*{reason}"):
        execute(CASES[case], "cpu", provider)


def test_trtllm_objects_to_odd_pages_with_gaps(installed):
    config, rows = nsa.Config.preset("glm-5", tp=8), torch.zeros(4, 7, 576, dtype=torch.bfloat16)[::2]
    cache = nsa.Cache.wrap(config, rows, None, page_size=7, latent_format="plain", index_format="fp8", hadamard=True)
    attn = nsa.SparseAttention(config, device="cpu", kernels={"attend": "trtllm"})
    plan = attn.plan(nsa.Batch.decode(torch.tensor([[0]]), [0], page_size=7))
    assert re.search("not trtllm: needs a contiguous cache.*divisible by 32", attn.explain(plan, cache))


@pytest.mark.parametrize(
    ("provider", "operation"), [("aiter", "score"), ("aiter", "topk"), ("aiter", "attend"), ("trtllm-fp8", "attend")]
)
def test_the_self_check_reaches_the_library(installed, forget, monkeypatch, provider, operation):
    def check():
        forget()
        kernel = providers.load(providers.find(provider), target.CPU)[operation]
        return selfcheck.failure(operation, kernel, target.CPU, nsa.Config(8, 32, 0.0625, topk=32), torch.device("cpu"))

    assert check() is None
    monkeypatch.setattr(vendors, "attend_rows", lambda q, rows, scale: rows[0, :512].float())
    monkeypatch.setattr(vendors, "score_keys", lambda q, keys, scales, weights: scales)
    installed.top_k_per_row_decode = lambda *given, k, stable: given[3].fill_(-1)
    assert re.search("relative error|other positions|differ", check())


def test_an_aiter_whose_top_k_is_unstable_is_refused(installed):
    installed.top_k_per_row_decode = lambda logits, next_n, seqLens, indices, numRows, stride0, stride1: None
    with pytest.raises(UnsupportedError, match="no `stable`"):
        nsa.topk(torch.zeros(1, 4), [4], 2, kernels="aiter")


@pytest.mark.parametrize(
    ("folder", "code", "reason"),
    [
        ("aiter", "raise AssertionError('imported')", "not AMD's: PyPI's package"),
        ("aiter/ops", "raise RuntimeError('rocminfo is missing')", "cannot start.*without ROCm: rocminfo is missing"),
    ],
)
def test_an_unusable_aiter_gives_its_reason(tmp_path, monkeypatch, folder, code, reason):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "aiter" / "__init__.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UnsupportedError, match=reason):
        aiter.BF16.load(target.CPU)
