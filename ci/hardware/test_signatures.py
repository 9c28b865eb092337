"""The calls that cannot run here bind to the libraries' real signatures, and the adapters' own kernels compile."""

import ast
import importlib.util
import inspect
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

    def __init__(self, path: Path, name: str) -> None:
        (found,) = (node for node in ast.parse(path.read_text()).body if getattr(node, "name", None) == name)
        given = found.args
        assert not (given.vararg or given.kwarg or given.kwonlyargs or given.posonlyargs)
        defaults = [inspect.Parameter.empty] * (len(given.args) - len(given.defaults)) + given.defaults
        self.__signature__ = inspect.Signature(
            inspect.Parameter(argument.arg, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
            for argument, default in zip(given.args, defaults, strict=True)
        )
        self.calls = []

    def __call__(self, *arguments, **options):
        self.calls.append(self.__signature__.bind(*arguments, **options).arguments)


def attend(provider):
    config = nsa.Config.preset("glm-5", tp=8)
    cache = nsa.Cache.allocate(config, 2, latent_format="fp8_raw" if provider.endswith("-fp8") else "plain")
    attn = nsa.SparseAttention(config, kernels={"plan": "reference", "attend": provider})
    plan = attn.plan(nsa.Batch.verify(torch.tensor([[1, 0]]), [70], 3))
    attn.attend(plan, cache, torch.ones(3, 8, 576).bfloat16(), torch.zeros(3, 2048).int())


@pytest.mark.parametrize("provider", ["trtllm", "trtllm-fp8"])
def test_trtllm(monkeypatch, provider):
    if not (spec := importlib.util.find_spec("flashinfer")):
        pytest.skip("needs flashinfer-python")
    name = "trtllm_batch_decode_with_kv_cache_mla"
    decode = Signed(Path(spec.origin).parent / "mla" / "_core.py", name)
    monkeypatch.setattr(vendor, "library", lambda _: SimpleNamespace(**{name: decode}))
    assert [kernel.name for kernel in steps.compiled(CARDS["sm_100"], attend, provider)] == ["_list_slots"]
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
    monkeypatch.setattr(aiter, "importlib", SimpleNamespace(import_module=lambda _: scores))
    return library


@pytest.mark.parametrize("arch", ["gfx950", "gfx942"])
@pytest.mark.parametrize("provider", ["aiter", "aiter-fp8"])
def test_aiter_attention(signed_aiter, provider, arch):
    steps.compiled(CARDS[arch], attend, provider)
    (call,) = signed_aiter.mla.mla_decode_fwd.calls
    shapes = {name: tuple(call[name].shape) for name in ("q", "kv_buffer", "o", "kv_indptr", "kv_indices")}
    assert list(shapes.values()) == [(3, 16, 576), (128, 1, 1, 576), (3, 16, 512), (4,), (3 * 2048,)]
    assert call["qo_indptr"].tolist() == [0, 1, 2, 3] and call["kv_last_page_lens"].tolist() == [1, 1, 1]
    assert call["q"].dtype == call["kv_buffer"].dtype == (torch.bfloat16 if provider == "aiter" else CARDS[arch].fp8)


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
