"""The adapters of NVIDIA's vendor libraries, interpreted around mocks. test_conformance.py runs the real ones."""

import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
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
    assert defined and set(defined) <= set(compiled)


def compile_adapters():
    """Nothing runs, so the libraries need only return tensors of the right shape."""
    LIBRARIES["flash_mla"].flash_mla_sparse_fwd = lambda q, *_, **__: (
        q[..., :512].contiguous(),
        None,
        q[..., 0].float(),
    )
    LIBRARIES["deep_gemm"].fp8_fp4_paged_mqa_logits = lambda q, *others: torch.empty(len(q[0]), others[-1])
    LIBRARIES["flashinfer"].top_k_ragged_transform = lambda scores, *others, **_: torch.empty(
        len(scores), others[2]
    ).int()
    vendor.library = LIBRARIES.__getitem__
    kernels = {"plan": "reference", "score": "deepgemm", "topk": "flashinfer", "attend": "flashmla"}
    for heads, parents, sink in ((8, [-1, 0], torch.zeros(8)), (64, None, None)):
        config = nsa.Config(heads, 32, 0.1)
        attn, cache = nsa.SparseAttention(config, kernels=kernels), nsa.Cache.allocate(config, 1, latent_format="plain")
        plan = attn.plan(nsa.Batch.verify(torch.zeros(1, 1).int(), [3], 2, parents=parents))
        picks = attn.select(plan, cache, torch.zeros(2, 32, 128).bfloat16(), torch.zeros(2, 32))
        attn.attend(plan, cache, torch.zeros(2, heads, 576).bfloat16(), picks, sink=sink, return_lse=sink is not None)
    nsa.topk(torch.zeros(1, 9), [9], 4, kernels="flashinfer")


if __name__ == "__main__":
    from ci.hardware import cards, steps
    from portable_nsa.backends.cuda import flashmla
    from portable_nsa.backends.shared import scores, topk

    sources = "".join(Path(module.__file__).read_text() for module in (flashmla, scores, topk))
    defined = [name for name in re.findall(r"^def (\w+)", sources, re.MULTILINE) if f" {name}[" in sources]
    print(json.dumps([defined, [kernel.name for kernel in steps.compiled(cards.CARDS["sm_90"], compile_adapters)]]))
