"""The kernels without wgmma compile for Blackwell, fit its shared memory, and are right wherever they can run."""

import dataclasses
import functools
import itertools
import re

import pytest
import torch

pytest.importorskip("cuda.bindings")

import portable_nsa as nsa
from portable_nsa.backends.cuda import blackwell
from portable_nsa.backends.cuda.common import attend, store, topk
from portable_nsa.backends.cuda.jit import nvrtc
from portable_nsa.contract.formats import LATENT_FORMATS
from portable_nsa.devices import target
from portable_nsa.devices.target import Target
from portable_nsa.runtime import selfcheck
from portable_nsa.tables import shape

CARDS = {
    "sm_100": Target("cuda", "sm_100", 148, 227 << 10),
    "sm_103": Target("cuda", "sm_103", 148, 227 << 10),
    "sm_120": Target("cuda", "sm_120", 170, 99 << 10),
}
CONFIG = nsa.Config.preset("glm-5", tp=8)
TOKENS = 1, 100, 300, shape.LARGEST


@functools.cache
def layout(latent_format):
    return nsa.Cache.allocate(CONFIG, 1, device="cpu", latent_format=latent_format).layout


def calls(latent_formats=LATENT_FORMATS):
    """Of attention: one for each untuned launch setting, and more."""
    for latent_format, heads, tokens in itertools.product(latent_formats, (8, 16), TOKENS):
        yield shape.of_attend(CONFIG, layout(latent_format), torch.bfloat16, tokens)._replace(heads=heads)


def programs(card, latent_formats):
    kernels = blackwell.load(card)
    attention, picking = (kernels[operation].run.__self__ for operation in ("attend", "topk"))
    batch = nsa.Batch.decode(torch.zeros(1, 1, dtype=torch.int32), [0])
    limits = nsa.SparseAttention(CONFIG, device="cpu").plan(batch)._tokens.limits
    found = [
        attention.grid(call, 64, limits, layout(call.format), batch_invariant, None).kernel
        for call in calls(latent_formats)
        for batch_invariant in {False, call.tokens == shape.LARGEST}
    ]
    found += [store._program(card.arch, 64, layout(latent_format), torch.bfloat16) for latent_format in latent_formats]
    launches = [picking._launches(shape.of_topk(2048, True, rows, 1 << 17)) for rows in TOKENS]
    return dict.fromkeys(found + [topk.program(card.arch, topk.Settings(**launch), False) for launch in launches])


@pytest.mark.parametrize(
    ("arch", "latent_formats"), [("sm_100", LATENT_FORMATS), ("sm_103", ["fp8_raw"]), ("sm_120", LATENT_FORMATS)]
)
def test_every_untuned_setting_compiles_without_spills_and_fits(arch, latent_formats):
    if arch == "sm_103" and nvrtc.version() == "12.8":
        pytest.skip("CUDA 12.8 does not know sm_103")
    for program in programs(CARDS[arch], latent_formats):
        cubin, log = nvrtc.compile_source(program.name, arch, *program.texts(), "--ptxas-options=-v")
        assert not re.search(r"warning|ignored|[1-9]\d* bytes (stack frame|spill|smem)", log), (program.constants, log)
        assert b"syscall" not in cubin  # which is how sm_120 does a TMA copy that could cross a cluster
        shared = int(found[1]) if (found := re.search(rb"shared_bytesILi(\d+)E", cubin)) else 0
        assert shared * program.constants.get("BLOCKS", 1) <= CARDS[arch].shared_memory, program.constants
        if program.name == "attend_few_heads":
            given = program.constants
            settings = attend.FewHeads(*(given[field.upper()] for field in attend.FewHeads._fields))
            latent_format = "fp8_raw" if given["RAW"] else "fp8" if given["FP8"] else "plain"
            assert 0 <= settings.shared_bytes(latent_format, given["CLUSTERED"]) - shared < 1024


def test_many_heads_are_left_to_the_tensor_cores_unless_a_table_says_otherwise():
    def preferred(kernels, heads):
        attn = nsa.SparseAttention(config := nsa.Config.preset("glm-5", tp=64 // heads), device="cpu")
        plan = attn.plan(nsa.Batch.decode(torch.zeros(1, 1, dtype=torch.int32), [0]))
        return kernels["attend"].preferred(attn._problems(plan, nsa.Cache.allocate(config, 1, device="cpu"))["attend"])

    untuned, tuned = blackwell.load(CARDS["sm_100"]), blackwell.tuned(CARDS["sm_100"], lambda _: {"octets": 2})
    assert [preferred(untuned, 32), preferred(untuned, 64), preferred(tuned, 64)] == [True, False, True]


def settings(arch):
    """Each untuned launch setting of that architecture, with an operation and the heads that get it."""
    kernels = blackwell.load(CARDS[arch])
    shapes = [*calls(), *(shape.of_topk(2048, True, rows, 1 << 17) for rows in TOKENS)]
    found = {}
    for each in shapes:
        launch = kernels[each.operation].run.__self__._launches(each)
        formats = found.setdefault((each.operation, each.heads or 8, tuple(launch.items())), set())
        formats.add(each.format)
    return [
        pytest.param(*key, formats, id=f"{arch}-{key[0]}-{[*dict(key[2]).values()]}") for key, formats in found.items()
    ]


@pytest.mark.parametrize(("operation", "heads", "launch", "formats"), settings("sm_100") + settings("sm_120"))
def test_every_untuned_setting_is_right_on_this_gpu(device, operation, heads, launch, formats):
    card = target.of(device)
    if card.arch not in ("sm_90", "sm_100", "sm_103"):
        pytest.skip("needs a GPU with clusters and 227 KiB of shared memory")
    kernel = blackwell.tuned(card, lambda _: dict(launch))[operation]
    if operation == "attend":
        kernel = dataclasses.replace(kernel, latent_formats=tuple(formats))
    assert selfcheck.failure(operation, kernel, card, dataclasses.replace(CONFIG, heads=heads), device) is None
