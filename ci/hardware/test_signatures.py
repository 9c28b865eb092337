"""The calls that cannot run here bind to the libraries' real signatures, and the adapters' own kernels compile."""

import ast
import importlib.util
import inspect
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import portable_nsa as nsa
from portable_nsa.backends.rocm import aiter
from portable_nsa.backends.shared import vendor

from . import steps
from .cards import CARDS

pytestmark = pytest.mark.usefixtures("forget")


class Signed:
    """Takes the arguments that a function in a source file takes, and does nothing. Importing it would need a GPU."""

    def __init__(self, path: Path, name: str, result=lambda call: None) -> None:
        (found,) = (node for node in ast.parse(path.read_text()).body if getattr(node, "name", None) == name)
        given = found.args
        assert not (given.vararg or given.kwarg or given.posonlyargs)
        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults, given.kw_defaults
        self.__signature__ = inspect.Signature(
            inspect.Parameter(argument.arg, kind, default=default or inspect.Parameter.empty)
            for kind, arguments, own in zip(kinds, (given.args, given.kwonlyargs), defaults, strict=True)
            for argument, default in zip(arguments, own, strict=True)
        )
        self.result = result
        self.calls = []

    def __call__(self, *arguments, **options):
        self.calls.append(self.__signature__.bind(*arguments, **options).arguments)
        return self.result(self.calls[-1])


def attend(provider, rows=None):
    config = nsa.Config.preset("glm-5", tp=8)
    cache = nsa.Cache.allocate(config, 2, latent_format=rows or ("fp8_raw" if provider.endswith("-fp8") else "plain"))
    attn = nsa.SparseAttention(config, kernels={"plan": "reference", "attend": provider})
    plan = attn.plan(nsa.Batch.verify(torch.tensor([[1, 0]]), [70], 3))
    attn.attend(plan, cache, torch.ones(3, 8, 576).bfloat16(), torch.zeros(3, 2048).int())


def select(provider):
    config = nsa.Config.preset("glm-5", tp=8)
    attn = nsa.SparseAttention(config, kernels={"plan": "reference", "score": provider, "topk": "portable"})
    plan = attn.plan(nsa.Batch.verify(torch.arange(128)[None], [70], 3, page_size=1))
    attn.select(plan, nsa.Cache.allocate(config, 2), torch.ones(3, 32, 128).bfloat16(), torch.ones(3, 32))


@pytest.fixture
def flashinfer(monkeypatch):
    if not (spec := importlib.util.find_spec("flashinfer")):
        pytest.skip("needs flashinfer-python")
    folder, name = Path(spec.origin).parent, "trtllm_batch_decode_with_kv_cache_mla"
    library = SimpleNamespace(
        folder=folder,
        topk=SimpleNamespace(gen_topk_module=lambda: SimpleNamespace(is_aot=True)),
        top_k_ragged_transform=Signed(folder / "topk.py", "top_k_ragged_transform"),
        **{name: Signed(folder / "mla" / "_core.py", name)},
    )
    monkeypatch.setattr(vendor, "library", lambda _: library)
    return library


def test_flashinfer_attention(flashinfer):
    steps.compiled(CARDS["sm_120"], attend, "flashinfer", "fp8")
    (call,) = flashinfer.trtllm_batch_decode_with_kv_cache_mla.calls
    shapes = [tuple(call[name].shape) for name in ("query", "kv_cache", "block_tables", "seq_lens", "out")]
    assert shapes == [(3, 1, 8, 576), (2, 64, 656), (3, 1, 2048), (3,), (3, 1, 8, 512)]


def test_flashinfer_scores(flashinfer, monkeypatch):
    if not (source := flashinfer.folder / "attn_scores" / "attn_scores.py").is_file():
        pytest.skip("needs FlashInfer 0.7.8")
    monkeypatch.setitem(sys.modules, "cutlass", SimpleNamespace(__spec__=object()))
    flashinfer.fp8_paged_mqa_logits = Signed(source, "fp8_paged_mqa_logits")
    flashinfer.compute_paged_mqa_logits_schedule = Signed(source, "compute_paged_mqa_logits_schedule")
    steps.compiled(CARDS["sm_100"], select, "flashinfer")
    (call,), (schedule,) = flashinfer.fp8_paged_mqa_logits.calls, flashinfer.compute_paged_mqa_logits_schedule.calls
    shapes = [tuple(call[name].shape) for name in ("q", "kv_fused", "weights", "block_tables", "seq_lens", "out")]
    assert shapes == [(1, 3, 32, 128), (2, 64, 1, 132), (3, 32), (1, 4), (1,), (3, 256)] and schedule["next_n"] == 3


@pytest.mark.parametrize("provider", ["trtllm", "trtllm-fp8"])
def test_trtllm(flashinfer, provider):
    decode = flashinfer.trtllm_batch_decode_with_kv_cache_mla
    assert [kernel.name for kernel in steps.compiled(CARDS["sm_100"], attend, provider)] == ["_stage", "_deliver"]
    (call,) = decode.calls
    assert call["query"].shape == (3, 1, 8, 576) and call["block_tables"].shape == (3, 1, 2048)
    assert call["query"].dtype == call["kv_cache"].dtype and call["bmm1_scale"] == 0.0625


@pytest.fixture
def signed_aiter(aiter_checkout, monkeypatch):
    library = SimpleNamespace(
        mla=SimpleNamespace(mla_decode_fwd=Signed(aiter_checkout / "aiter/mla.py", "mla_decode_fwd")),
        top_k_per_row_decode=Signed(aiter_checkout / "aiter/ops/topk.py", "top_k_per_row_decode"),
    )
    scores = SimpleNamespace(deepgemm_fp8_paged_mqa_logits=None, fp8_mqa_logits=None)
    monkeypatch.setattr(aiter, "_library", lambda: library)
    monkeypatch.setattr(aiter, "_gluon_attention", lambda: None)
    monkeypatch.setattr(aiter, "importlib", SimpleNamespace(import_module=lambda _: scores))
    return library


@pytest.mark.parametrize("arch", ["gfx950", "gfx942"])
@pytest.mark.parametrize("provider", ["aiter", "aiter-fp8"])
def test_aiter_attention(signed_aiter, provider, arch):
    steps.compiled(CARDS[arch], attend, provider)
    (call,) = signed_aiter.mla.mla_decode_fwd.calls
    shapes = {name: tuple(call[name].shape) for name in ("q", "kv_buffer", "o", "kv_indptr", "kv_indices")}
    assert list(shapes.values()) == [(3, 16, 576), (128, 1, 1, 576), (3, 16, 512), (4,), (3 * 2048,)]
    assert (call["qo_indptr"].shape, call["kv_last_page_lens"].shape) == ((4,), (3,))
    assert call["q"].dtype == call["kv_buffer"].dtype == (torch.bfloat16 if provider == "aiter" else CARDS[arch].fp8)


@pytest.mark.parametrize("rows", ["plain", "fp8", "fp8_raw"])
def test_aiter_gluon_attention(signed_aiter, aiter_checkout, monkeypatch, rows):
    if not (source := aiter_checkout / "aiter/ops/triton/attention/sparse_mla.py").is_file():
        pytest.skip("needs an aiter that has sparse_mla.py")
    forward = Signed(source, "sparse_mla_fwd", lambda call: (call["out"], torch.zeros(3, 8)))
    monkeypatch.setattr(aiter, "_gluon_attention", lambda: SimpleNamespace(sparse_mla_fwd=forward))
    steps.compiled(CARDS["gfx950"], attend, "aiter", rows)
    (call,) = forward.calls
    assert call["q"].shape == (3, 8, 576) and call["kv_indptr"].tolist() == [0, 2048, 4096, 6144]
    assert call["kv_indices"].shape == (6144,) and (call["kv_scale"] is None) == (rows != "fp8_raw")


def test_aiter_top_k(signed_aiter):
    steps.compiled(CARDS["gfx950"], nsa.topk, torch.zeros(3, 100), [100] * 3, 7, kernels="aiter")
    (call,) = signed_aiter.top_k_per_row_decode.calls
    assert [call[name] for name in ("next_n", "numRows", "stride0", "stride1", "k", "stable")] == [
        1,
        3,
        100,
        1,
        7,
        True,
    ]
    assert (call["logits"].shape, call["seqLens"].shape, call["indices"].shape) == ((3, 100), (3,), (3, 7))
