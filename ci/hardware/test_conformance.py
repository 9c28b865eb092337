"""Conformance cases through the public interface, the ROCm dispatch and the compiled kernels, on the emulator."""

import dataclasses
import math
import os

import pytest
import torch

import portable_nsa as nsa
from portable_nsa.conformance.case import Case, Size
from portable_nsa.conformance.cases import CASES
from portable_nsa.conformance.execution import execute
from portable_nsa.conformance.scene import Scene
from portable_nsa.conformance.spec import Setup, Step
from portable_nsa.devices import target
from portable_nsa.ops import OPERATIONS
from portable_nsa.runtime import dispatch

from .cards import CARDS

# Every operation, cache format and kind of batch. EMULATE_ALL=1 takes every small case instead.
CHOSEN = """
    plan/mixed plan/tree plan/outruns-table
    store/fp8 store/plain store/raw-and-preshuffled store/rounding store/slot-outside-cache store/copy-to-preshuffled
    topk/k-77 topk/narrower-than-k
    select/verify select/plain select/preshuffled select/tree select/real-k
    attend/verify attend/raw attend/plain-64-heads attend/sink-and-lse-fp8-8-heads attend/ignored-picks-tree
    attend/plain-128-heads attend/short-prompts attend/pages-outside-cache
    accept/greedy-trees accept/draft-probs accept/top-p accept/seeds accept/packed-settings-by-request
    commit/fp8 commit/plain commit/raw-and-preshuffled
    layer/one-call faults/far-index-page-select faults/far-plain-page-attend
""".split()  # noqa: SIM905
SMALL = [name for name, case in CASES.items() if case.size is Size.SMALL and not case.graph]


@pytest.mark.parametrize("case", SMALL if os.environ.get("EMULATE_ALL") == "1" else CHOSEN, ids="rocm-{}".format)
def test_case(emulated, case):
    try:
        execute(CASES[case], "cpu", "rocm")
    except nsa.UnsupportedError as objection:
        if case in CHOSEN:
            raise
        pytest.skip(f"unsupported: {objection}")
    assert emulated, "no kernel was launched"


@pytest.mark.parametrize("case", ["attend/real-k", "attend/sink-and-lse-plain-8-heads", "select/decode"])
def test_a_small_batch_is_spread_over_a_whole_card(emulated, monkeypatch, case):
    monkeypatch.setattr(target, "CPU", CARDS[target.CPU.arch])
    execute(CASES[case], "cpu", "rocm")
    grids = {kernel.name: grid for kernel, grid, _ in emulated}
    if case.startswith("attend"):
        assert grids["_attend"][1] > 1 and "_merge" in grids
    else:
        assert grids["_score"][0] >= target.CPU.units


@pytest.mark.parametrize("case", ["extreme-logits", "ignored-picks", "short-prompts", "fp16", "peaked-fp8-64-heads"])
def test_attention_over_raw_rows(emulated, monkeypatch, case):
    """gfx950 gives those a softmax of their own, and the cases have few of them."""
    if target.CPU.arch != "gfx950":
        pytest.skip("it treats raw rows as it does the others")
    make = Scene.__init__

    def raw(scene, subject, setup, *steps):
        make(scene, subject, dataclasses.replace(setup, latent="fp8_raw"), *steps)

    monkeypatch.setattr(Scene, "__init__", raw)
    execute(CASES[f"attend/{case}"], "cpu", "rocm")


def weights_at_both_ends_of_fp16(subject):
    """The first pick is a row of zeros, so the others make the output. Each token's weigh 2 ** rise times as much."""
    rises, step = torch.tensor([-22.5, -12, 7.8, 8.1, 9]), Step([255], 5)
    scene = Scene(subject, Setup(index=None, latent="fp8_raw"), step)
    q, positions = scene.stored(step).q.zero_(), torch.arange(256)
    slots = scene.facts(step).locate(subject.tensor([0]), positions)
    rows = scene.pool.decode_latent(scene.pool.latent_bytes(slots))
    rows[0], rows[1:, -1] = 0, 1
    rows[64:128, 0] = 448  # a whole part of the largest value
    scene.pool.put_latent_bytes(slots, scene.pool.encode_latent(rows.bfloat16()))
    q[..., -1] = rises[:, None] * math.log(2) / scene.setup.scale
    picks = positions.int().repeat(5, 1)
    picks[2:, 1:64] = -1  # so that the rise comes after the first step
    scene.check_output(step, q, picks, scene.attn.attend(scene.plan(step), scene.cache, q, picks.clone()))


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
def test_weights_at_both_ends_of_fp16(emulated, monkeypatch, split):
    if split:
        monkeypatch.setattr(target, "CPU", CARDS[target.CPU.arch])
    execute(Case("attend/weights", ("attend",), weights_at_both_ends_of_fp16), "cpu", "rocm")
    assert split == any(kernel.name == "_merge" for kernel, _, _ in emulated)


def test_auto_takes_the_rocm_kernels_and_leaves_the_other_flavour_to_the_portable_ones(emulated):
    config, native = nsa.Config.preset("glm-5", tp=8), target.CPU.fp8
    assert native == {"gfx950": torch.float8_e4m3fn, "gfx942": torch.float8_e4m3fnuz}[target.CPU.arch]
    attn, cache = nsa.SparseAttention(config), nsa.Cache.allocate(config, 1)
    plan = attn.plan(nsa.Batch.verify(torch.zeros(1, 1).int(), [3], 2, parents=[-1, 0]))
    chosen = [line for line in attn.explain(plan, cache).splitlines() if not line.startswith(" ")]
    assert chosen == [f"{operation}: rocm" for operation in OPERATIONS if operation != "accept"]
    (other,) = {torch.float8_e4m3fn, torch.float8_e4m3fnuz} - {native}
    foreign, reason = nsa.Cache.allocate(config, 1, fp8=other), f"reads {native}, but the cache holds {other}"
    assert "store: portable" in attn.explain(plan, foreign).splitlines()
    with pytest.raises(nsa.UnsupportedError, match=f"rocm: {target.CPU.arch} {reason}"):
        nsa.SparseAttention(config, kernels="rocm").store(plan, foreign, torch.ones(2, 576).bfloat16(), None)


@pytest.mark.filterwarnings("error:portable_nsa")
def test_set_up_checks_every_operation_and_passes(emulated, forget, monkeypatch):
    monkeypatch.delenv(dispatch.SELF_CHECK_VARIABLE)
    nsa.SparseAttention(nsa.Config(heads=8, index_heads=32, scale=0.0625, topk=64))
    launched = {kernel.name for kernel, _, _ in emulated}
    assert launched >= {"_plan", "_store", "_score", "_topk", "_attend", "draw", "_commit"}
