"""The adapters of NVIDIA's vendor libraries, interpreted around mocks. test_conformance.py runs the real ones."""

import json
import os
import re
import subprocess
import sys
import types
from collections import Counter
from pathlib import Path

import pytest
import torch
from support import vendors
from support.vendors import LIBRARIES

import portable_nsa as nsa
from portable_nsa import UnsupportedError
from portable_nsa.backends.shared import vendor
from portable_nsa.conformance.cases import CASES
from portable_nsa.conformance.execution import execute
from portable_nsa.devices import target
from portable_nsa.runtime import dispatch, providers

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")

ADAPTERS = ("flashmla", "deepgemm", "flashinfer")
SERVED = {
    "flashmla": """
        attend/mixed attend/tree attend/slot-table attend/int64-table attend/page-size-7 attend/page-stride
        attend/77-picks attend/96-heads attend/sink-and-lse-plain-64-heads attend/sink-and-lse-fp8-8-heads
        attend/ignored-picks-tree attend/ignored-picks-plain attend/paired-and-strided attend/pages-outside-cache
        attend/plan-larger-than-batch
    """,
    "deepgemm": """
        select/mixed select/tree select/tree-64-heads select/24-heads select/int64-table select/page-stride
        select/many-passes select/workspace-of-one-row select/strided-with-out select/pages-outside-cache
        select/plan-larger-than-batch faults/only-padding select/slot-table select/slots-that-nearly-make-pages
        select/3-drafts select/batch-invariant select/equal-scores
    """,
    "flashinfer": """
        topk/ties topk/close topk/not-finite topk/k-77 topk/lengths-around-k topk/narrower-than-k topk/unaligned-rows
        topk/negative-length select/mixed select/tree select/strided-with-out select/pages-outside-cache
    """,
}


@pytest.fixture(autouse=True)
def libraries(forget, monkeypatch):
    """Makes the adapters providers of a CPU with Hopper's shared memory."""
    dispatch.operations("portable", target.CPU)  # prepares the interpreter
    installed = dict(LIBRARIES)
    listed = [
        provider._replace(serves=()) if provider.name in ADAPTERS else provider for provider in providers.PROVIDERS
    ]
    monkeypatch.setattr(providers, "PROVIDERS", listed)
    monkeypatch.setattr(target, "CPU", target.CPU._replace(shared_memory=227 << 10))
    monkeypatch.setattr(vendor, "library", installed.__getitem__)
    monkeypatch.setenv("DG_JIT_USE_NVRTC", "1")  # so that the mock needs no nvcc
    return installed


@pytest.mark.parametrize(("provider", "case"), [(name, case) for name in SERVED for case in SERVED[name].split()])
def test_the_adapter_keeps_the_contract(provider, case):
    execute(CASES[case], "cpu", provider)


@pytest.fixture
def on_card(libraries, monkeypatch):
    """Makes the CPU another NVIDIA card, with the libraries that it would have."""

    def become(arch):
        monkeypatch.setattr(target, "CPU", target.CPU._replace(arch=arch))
        libraries.update({"deep_gemm": vendors.deep_gemm(most_drafts=8, pages=(32, 64)), "flashinfer.mla": vendors})
        monkeypatch.setitem(sys.modules, "cutlass", types.SimpleNamespace(__spec__=object()))

    return become


@pytest.mark.parametrize(
    ("arch", "provider", "case"),
    [
        ("sm_100", "deepgemm", "select/3-drafts"),
        ("sm_103", "deepgemm", "select/tree"),
        ("sm_100", "flashinfer", "select/verify"),
        ("sm_100", "flashinfer", "select/tree-64-heads"),
        ("sm_100", "flashinfer", "select/slot-table-page-size-128"),
        ("sm_100", "flashmla", "attend/verify"),
        ("sm_120", "flashinfer", "attend/mixed"),
        ("sm_120", "flashinfer", "attend/free-scales"),
        ("sm_120", "flashinfer", "attend/5-heads"),
    ],
)
def test_the_adapter_keeps_the_contract_on_blackwell(on_card, arch, provider, case):
    on_card(arch)
    execute(CASES[case], "cpu", provider)


@pytest.mark.parametrize(
    ("arch", "provider", "case", "reason"),
    [
        ("sm_100", "flashmla", "attend/free-scales", "keeps only the exponent of a scale"),
        ("sm_100", "flashmla", "attend/page-stride", "needs a contiguous cache"),
        ("sm_100", "flashinfer", "select/page-size-7", "pages of 32, 64 or 128"),
        ("sm_120", "flashinfer", "attend/lse", "gives no lse"),
        ("sm_90", "flashinfer", "attend/verify", "has no 'attend' kernel"),
    ],
)
def test_blackwells_kernels_have_needs_of_their_own(on_card, arch, provider, case, reason):
    on_card(arch)
    with pytest.raises(UnsupportedError, match=reason):
        execute(CASES[case], "cpu", provider)


def test_an_earlier_flashinfer_keeps_its_top_k_and_says_why_it_has_no_scores(on_card, libraries, monkeypatch):
    on_card("sm_100")
    monkeypatch.delattr(libraries["flashinfer"], "compute_paged_mqa_logits_schedule")
    assert nsa.topk(torch.tensor([[1.0, 3, 2]]), [3], 1, kernels="flashinfer").tolist() == [[1]]
    with pytest.raises(UnsupportedError, match="has no fp8_paged_mqa_logits"):
        execute(CASES["select/verify"], "cpu", "flashinfer")


@pytest.mark.parametrize(
    ("provider", "operation", "rows", "promised", "preferred"),
    [
        ("flashmla", "attend", "fp8", True, True),
        ("flashmla", "attend", "fp8", False, False),
        ("flashmla", "attend", "plain", False, True),
        ("flashinfer", "attend", "fp8", True, False),
        ("flashinfer", "topk", "fp8", True, False),
    ],
)
def test_only_what_is_fast_and_keeps_the_bound_is_preferred(on_card, provider, operation, rows, promised, preferred):
    on_card("sm_120")
    config = nsa.Config(8, 32, 0.1)
    attn, cache = (
        nsa.SparseAttention(config),
        nsa.Cache.allocate(config, 1, latent_format=rows, power_of_two_scales=promised),
    )
    problem = attn._problems(attn.plan(nsa.Batch.decode(torch.tensor([[0]]), [0])), cache)[operation]
    assert providers.load(providers.find(provider), target.CPU)[operation].preferred(problem) == preferred


def test_flashmla_takes_a_long_step_in_parts(monkeypatch):
    monkeypatch.setattr("portable_nsa.backends.cuda.flashmla._DECODE_TOKENS", 3)
    for case in ("attend/tree", "attend/paired-and-strided", "attend/sink-and-lse-fp8-8-heads", "attend/lse"):
        execute(CASES[case], "cpu", "flashmla")


@pytest.mark.parametrize(
    ("provider", "case", "reason"),
    [
        ("flashmla", "attend/fp16", "needs bf16 queries"),
        ("flashmla", "attend/raw", "not 'fp8_raw'"),
        ("flashmla", "attend/fnuz", "needs torch.float8_e4m3fn"),
        ("flashmla", "attend/no-rope", r"needs rows of 512 \+ 64 values"),
        ("flashmla", "attend/page-stride-unaligned", "needs rows on 16-byte boundaries"),
        ("flashmla", "attend/batch-invariant", "splits a token's picks"),
        ("deepgemm", "select/preshuffled", "takes 'fp8' index keys"),
        ("deepgemm", "select/slot-table-page-size-128", "needs a cache with pages of 64"),
        ("deepgemm", "select/128-heads", "needs at most 64 index heads"),
        ("flashinfer", "topk/k-5000", "needs a k of at most 2048"),
    ],
)
def test_the_adapter_objects_to_what_it_cannot_serve(provider, case, reason):
    with pytest.raises(UnsupportedError, match=f"{provider}: .*{reason}"):
        execute(CASES[case], "cpu", provider)


@pytest.mark.parametrize(
    ("decode", "reason"),
    [
        (lambda q, indices: None, "from before 2026"),
        (lambda q, attn_sink, enable_batch_invariant: None, "no kernels for rows"),
        (lambda q, attn_sink, enable_batch_invariant, use_legacy: None, "no kernels for rows"),
    ],
)
def test_other_builds_of_flashmla_are_refused(libraries, decode, reason):
    libraries["flash_mla"] = types.SimpleNamespace(flash_mla_with_kvcache=decode, has_legacy=lambda: False)
    with pytest.raises(UnsupportedError, match=reason):
        dispatch.operations("flashmla", target.CPU)


@pytest.mark.parametrize(
    ("provider", "variables", "reason"),
    [
        ("deepgemm", {"DG_JIT_USE_NVRTC": "0"}, "there is no /nowhere/bin/nvcc"),
        ("flashinfer", {}, "there is no /nowhere/bin/nvcc"),
        ("flashinfer", {"FLASHINFER_DISABLE_JIT": "1"}, "its top-k is not prebuilt"),
    ],
)
def test_a_library_that_cannot_build_its_kernels_is_unusable(libraries, monkeypatch, provider, variables, reason):
    monkeypatch.setattr(libraries["flashinfer"].topk, "gen_topk_module", lambda: types.SimpleNamespace(is_aot=False))
    monkeypatch.setattr(os, "environ", {"CUDA_HOME": "/nowhere", **variables})
    with pytest.raises(UnsupportedError, match=reason):
        dispatch.operations(provider, target.CPU)


def test_the_adapters_own_kernels_compile_for_sm_90():
    paths = os.pathsep.join([str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    defined, compiled = json.loads(done.stdout)
    assert defined and not Counter(defined) - Counter(compiled)


def compile_adapters():
    """Nothing runs, so the libraries need only return tensors of the right shape."""
    flash_mla, deep_gemm = LIBRARIES["flash_mla"], LIBRARIES["deep_gemm"]
    flash_mla.flash_mla_sparse_fwd = lambda q, *_, **__: (q[..., :512].contiguous(), None, q[..., 0].float())
    deep_gemm.fp8_fp4_paged_mqa_logits = lambda q, keys, weights, *others: torch.empty(len(weights), others[-1])
    deep_gemm.fp8_fp4_mqa_logits = lambda q, *_, max_seqlen_k, **__: torch.empty(len(q[0]), max_seqlen_k)
    LIBRARIES["flashinfer"].top_k_ragged_transform = lambda scores, *rest, **_: torch.empty(len(scores), rest[2]).int()
    vendor.library = LIBRARIES.__getitem__
    kernels = {"plan": "reference", "score": "deepgemm", "topk": "flashinfer", "attend": "flashmla"}
    for heads, new, rows, parents, sink in ((8, 2, "plain", [-1, 0], torch.zeros(8)), (64, 64, "fp8", None, None)):
        config = nsa.Config(heads, 32, 0.1)
        attn, cache = nsa.SparseAttention(config, kernels=kernels), nsa.Cache.allocate(config, 1, latent_format=rows)
        plan = attn.plan(nsa.Batch.verify(torch.arange(64)[None], [0], new, parents=parents, page_size=1))
        picks = attn.select(plan, cache, torch.zeros(new, 32, 128).bfloat16(), torch.zeros(new, 32))
        q = torch.zeros(new, heads, 576).bfloat16()
        attn.attend(plan, cache, q, picks, sink=sink, return_lse=sink is not None)


if __name__ == "__main__":
    from ci.hardware import cards, steps
    from portable_nsa.backends.cuda import flashmla
    from portable_nsa.backends.shared import attend, gathered_keys, paged_scores, topk

    modules = flashmla, attend, gathered_keys, paged_scores, topk
    sources = "".join(Path(module.__file__).read_text() for module in modules)
    defined = [name for name in re.findall(r"^def (\w+)", sources, re.MULTILINE) if f" {name}[" in sources]
    print(json.dumps([defined, [kernel.name for kernel in steps.compiled(cards.CARDS["sm_90"], compile_adapters)]]))
