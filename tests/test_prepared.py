"""A call that skips its checks launches the very bytes that a first call would, and keeps no tensor alive."""

import copy
import dataclasses
import functools
import gc
import sys
import types
import weakref
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

pytest.importorskip("cuda.bindings")

from support.hopper import H100, KERNELS, launches

import portable_nsa as nsa
from portable_nsa.backends.cuda.hopper import provider as hopper
from portable_nsa.backends.cuda.jit.program import Program
from portable_nsa.ops import Kernel, Relaunch

CONFIG = nsa.Config.preset("glm-5", tp=8)
METHODS = {
    "store": ("latent", "index_k"),
    "select": ("index_q", "index_weights", "picks out"),
    "attend": ("q", "picks", "sink", "out", "return_lse"),
    "__call__": ("q", "latent", "index_q", "index_k", "index_weights", "sink", "out", "return_lse"),
}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def plan(attn, requests=2, width=64, **limits):
    return attn.plan(nsa.Batch.verify(torch.zeros(requests, width, dtype=torch.int32), [9] * requests, 4), **limits)


def updated(attn, requests):
    whole = plan(attn, 3)
    whole.update(nsa.Batch.verify(whole._tokens.table, [9] * requests, 4))
    return whole


def cache(config=CONFIG, pages=2, **formats):
    return nsa.Cache.allocate(config, pages, device="cpu", **formats)


def spaced(field, step=2):
    tensors = {"latent": cache().latent, "index": cache().index, field: getattr(cache(pages=2 * step), field)[::step]}
    return nsa.Cache.wrap(CONFIG, **tensors, page_size=64, latent_format="fp8", index_format="fp8", hadamard=True)


def arguments(attn, rows=8):
    shapes = {"q": (8, 576), "latent": (576,), "index_q": (32, 128), "index_k": (128,), "index_weights": (32,)}
    tensors = {name: empty(rows, *shape) for name, shape in shapes.items()}
    return {"plan": plan(attn), "cache": cache(), "picks": empty(rows, 2048, dtype=torch.int32), **tensors}


CHANGES = {
    "more rows": lambda attn: arguments(attn, 9),
    "too few rows": lambda attn: arguments(attn, 7),
    "pairs": lambda _: {"q": (empty(8, 8, 512), empty(8, 8, 64)), "latent": [empty(8, 512), empty(8, 64)]},
    "pairs with a copied part": lambda _: {"q": (empty(8, 8, 512), empty(8, 8, 65)[..., 1:])},
    "strides": lambda _: {"q": empty(8, 8, 576).transpose(0, 1), "index_k": empty(8, 256)[:, :128]},
    "other strides": lambda _: {"latent": empty(16, 576)[::2], "index_q": empty(8, 64, 128)[:, ::2]},
    "unaligned q and keys": lambda _: {
        "q": empty(8 * 8 * 576 + 1)[1:].view(8, 8, 576),
        "index_k": empty(8, 129)[:, 1:],
    },
    "unaligned others": lambda _: {"latent": empty(8, 577)[:, 1:], "index_q": empty(8, 32, 129)[..., 1:]},
    "fp16": lambda _: {"q": empty(8, 8, 576).half(), "index_k": empty(8, 128).half()},
    "another device": lambda _: {"q": empty(8, 8, 576).to("meta"), "index_k": empty(8, 128).to("meta")},
    "not tensors": lambda _: {"q": 3, "latent": "rows", "index_weights": [1.0]},
    "fp32 weights": lambda _: {"index_weights": empty(8, 32, dtype=torch.float32)},
    "no latent": lambda _: {"latent": None},
    "no keys": lambda _: {"index_k": None},
    "int64 picks": lambda _: {"picks": empty(8, 2048, dtype=torch.int64)},
    "fewer picks": lambda _: {"picks": empty(8, 2048, dtype=torch.int32)[:, :77]},
    "sink": lambda _: {"sink": empty(8, dtype=torch.float32)},
    "strided sink": lambda _: {"sink": empty(16, dtype=torch.float32)[::2]},
    "lse": lambda _: {"return_lse": True},
    "out": lambda _: {"out": empty(8, 8, 528)[..., :512]},
    "unaligned out": lambda _: {"out": empty(8, 8, 513)[..., 1:]},
    "picks out": lambda _: {"picks out": empty(8, 2050, dtype=torch.int32)[:, 2:]},
    "strided picks out": lambda _: {"picks out": empty(2048, 8, dtype=torch.int32).T},
    "more pages": lambda _: {"cache": cache(pages=3)},
    "plain rows": lambda _: {"cache": cache(latent_format="plain")},
    "spaced latent pages": lambda _: {"cache": spaced("latent")},
    "spaced index pages": lambda _: {"cache": spaced("index")},
    "index pages further apart": lambda _: {"cache": spaced("index", 3)},
    "another model's cache": lambda _: {"cache": cache(dataclasses.replace(CONFIG, rope_dim=0))},
    "a wide table": lambda attn: {"plan": plan(attn, width=1 << 14, max_tokens=512, max_requests=512)},
    "a plan of 8 of 12 tokens": lambda attn: {"plan": updated(attn, 2)},
    "a plan of all 12 tokens": lambda attn: {"plan": updated(attn, 3)},
}


class SameMemory(TorchFunctionMode):
    """Gives a call's new tensors the addresses that the last call's had."""

    def __init__(self):
        super().__init__()
        self.memory = {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.__name__ in ("empty", "new_empty", "clone", "contiguous", "int") and result is not args[0]:
            return self.memory.setdefault((result.shape, result.dtype), result)
        return result


def outcome(attn, method, given):
    """Its launches, and where its results are or why it was refused."""
    with mock.patch.object(Program, "launch", autospec=True) as launched:
        try:
            options = {name.split()[-1]: given[name] for name in METHODS[method] if name in given}
            result = getattr(attn, method)(given["plan"], given["cache"], **options)
        except nsa.InputError as error:
            return launched.call_args_list, str(error)
    results = result if isinstance(result, tuple) else (result,)
    return launched.call_args_list, [(each.data_ptr(), each.shape) for each in results if each is not None]


def attention(config=CONFIG):
    return nsa.SparseAttention(config, device="cpu", kernels=KERNELS)


@pytest.mark.parametrize("method", METHODS)
def test_no_call_depends_on_those_before_it(method):
    with launches():
        attn = attention()
        for name, change in [("nothing", lambda _: {}), *CHANGES.items()] * 2:
            given = arguments(attn) | change(attn)
            with SameMemory():
                assert outcome(attn, method, given) == outcome(attention(), method, given), name


@pytest.fixture
def served_by(forget, monkeypatch):
    """Makes a SparseAttention over these kernels."""

    def make(kernels):
        forget()
        monkeypatch.setitem(sys.modules, "under_test", types.SimpleNamespace(load=lambda _: kernels))
        choice = {"plan": "reference"} | dict.fromkeys(kernels, "module:under_test")
        return nsa.SparseAttention(CONFIG, device="cpu", kernels=choice)

    return make


def counted(kernels, runs):
    """The kernels, noting in `runs` each call that is no relaunch."""

    @functools.cache  # score and top-k fuse only if they share one `select`
    def noting(function):
        return function and (lambda call: runs.append(type(call).__name__) or function(call))

    return {
        operation: dataclasses.replace(kernel, run=noting(kernel.run), select=noting(kernel.select))
        for operation, kernel in kernels.items()
    }


@pytest.mark.parametrize("method", METHODS)
def test_a_later_layer_is_only_relaunched_and_the_first_leaves_no_tensor_behind(served_by, method):
    with launches():
        runs = []
        attn = served_by(counted(hopper.load(H100), runs))
        given = arguments(attn)
        first = outcome(attn, method, given)[0]
        others = (
            given["plan"]._tokens.table,
            given["plan"].slots,
            given["cache"].latent_pages,
            given["cache"].index_pages,
        )
        watched = [weakref.ref(each) for each in (*given.values(), *others)]
        del given, others
        gc.collect()
        assert not any(each() is not None for each in watched)
        first_runs = list(runs)
        assert len(outcome(attn, method, arguments(attn))[0]) == len(first) > 0
        assert runs == first_runs != []
        outcome(copy.deepcopy(attn), method, arguments(attn))  # a copy starts afresh
        assert runs == first_runs * 2


class StrideReads(TorchFunctionMode):
    """Counts them. A signature holds every argument's strides."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ == "stride"
        return func(*args, **(kwargs or {}))


def test_kernels_that_cannot_be_relaunched_do_not_pay_for_a_signature(served_by):
    def reads(result):
        attn = served_by({"store": Kernel(lambda call: result)})
        given = arguments(attn)
        for _ in range(2):
            with StrideReads() as mode:
                attn.store(given["plan"], given["cache"], given["latent"], None)
            yield mode.count

    (first, later), (with_signature, _) = reads(None), reads(Relaunch(lambda *_: None))
    assert later <= first < with_signature
