"""Conformance cases through the public interface, the ROCm dispatch and the compiled kernels, on the emulator."""

import os

import pytest
import torch

import portable_nsa as nsa
from portable_nsa.conformance.case import Size
from portable_nsa.conformance.cases import CASES
from portable_nsa.conformance.execution import execute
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
