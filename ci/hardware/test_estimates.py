"""Our gfx950 kernels keep to their published estimates, and both sides of the comparison compute the same thing."""

import dataclasses
import itertools
import re
from pathlib import Path

import pytest
import torch
import triton

import portable_nsa as nsa
from portable_nsa.bench.workloads import WORKLOADS
from portable_nsa.reference import compare

from . import cards, emulator
from .estimates import peers, tables
from .estimates.__main__ import sglang_folder
from .estimates.comparison import CARD, STAGES, Comparison

pytestmark = pytest.mark.skipif(not triton.__version__.startswith("3.7."), reason="the estimates are Triton 3.7's")
PAGE = Path(__file__).parents[2] / "docs" / "amd-estimates.md"


def published(stage, row):
    """The peer's cycles and bytes."""
    table = PAGE.read_text().partition(tables.TITLES[stage])[2]
    cells = re.search(rf"^\| {row} \|.*", table, re.MULTILINE)[0].replace(",", "").split("|")
    return [float(cells[column].split("/")[1]) * unit for column, unit in ((3, 1e3), (5, 1e6))]


@pytest.mark.parametrize(("row", "stage"), [*itertools.product("23", STAGES), ("1", "attend"), ("9", "attend")])
def test_ours_stay_within_the_bound_of_the_published_peers(row, stage):
    ours, (cycles, moved) = Comparison(WORKLOADS[row], sample=16).ours(stage), published(stage, row)
    assert 0 < ours.cycles <= tables.BOUND * cycles
    assert 0 < ours.bytes <= tables.BOUND * moved


def test_the_largest_tile_of_attention_is_right():
    """No other release of Triton uses it."""
    config = dataclasses.replace(WORKLOADS["9"].config, topk=300)
    both = Comparison(dataclasses.replace(WORKLOADS["9"], config=config, contexts=(1200,), new=1), sample=None)
    with cards.pretend(CARD._replace(units=1), emulator.launch):
        attn = nsa.SparseAttention(config, device="cpu", kernels="rocm")
        plan = attn.plan(nsa.Batch.verify(both.step.table, both.step.lengths - 1, 1))
        (out,) = attn.attend(plan, both.step.cache, both.q, both.picks)
    (slots,) = both.step.slots(both.picks)
    assert compare.attention_error(both.step.cache, slots, both.q[0], out) <= compare.ATTENTION_TOLERANCE


@pytest.mark.parametrize("new", [1, 2, 65], ids=["decode", "verify", "prefill"])
def test_both_sides_compute_the_same(aiter_checkout, new):
    config = dataclasses.replace(WORKLOADS["1"].config, topk=64)
    both = Comparison(dataclasses.replace(WORKLOADS["1"], config=config, contexts=(320,), new=new), sample=None)
    with peers.imported(CARD, aiter_checkout, sglang_folder()):
        scores, theirs = (both.theirs(stage).result[-1] for stage in STAGES)
    picks, ours = (both.ours(stage).result[-1] for stage in STAGES)
    cache, positions = both.step.cache, torch.arange(320)
    assert compare.selection_error(scores[:320], positions, picks, 64) <= compare.SCORE_TOLERANCE
    slots, q = both.step.slots(both.picks)[-1], both.q[-1]
    assert compare.attention_error(cache, slots, q, ours) <= compare.ATTENTION_TOLERANCE
    # Theirs multiplies in fp8, which is outside our bound.
    assert compare.ATTENTION_TOLERANCE < compare.attention_error(cache, slots, q, theirs) <= 0.1
