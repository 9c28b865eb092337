"""The benchmark calls each peer by its conventions, and counts only those whose results are right."""

import functools
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import peers as stand_ins
from support.workloads import BLOCKS, POOLED, VERIFY, WINDOWED, WITHIN

from portable_nsa.bench import floor, peers, report, suite
from portable_nsa.bench.data import SharedCaches, WorkloadData
from portable_nsa.bench.peers import dense, libraries, operands
from portable_nsa.bench.stages import Stages

CPU = torch.device("cpu")
H100 = floor._RECORDED["NVIDIA H100 80GB HBM3"]
PROMPT = replace(VERIFY, name="prompt", config=replace(VERIFY.config, topk=128), contexts=(70,), new=70)
PAIRS = "deepgemm x1, deepgemm x2, vllm x1, vllm x2"
SGLANG = "sglang, sglang any ties"
EVERY_TOPK = f"{SGLANG}, flashinfer"
COUNTED = "flashmla bf16, flashmla bf16 counted"


@pytest.fixture(scope="module")
def pool():
    return SharedCaches(CPU, pages=48)


@pytest.fixture
def modules(monkeypatch):
    monkeypatch.setattr(operands, "target", SimpleNamespace(of=lambda device: SimpleNamespace(arch="sm_90")))
    monkeypatch.setitem(sys.modules, "sglang_ops.candidate_blocks", stand_ins)
    return stand_ins.installed()


def prefill(workload, context):
    return replace(workload, contexts=(context,), new=66)


CANDIDATES = {
    "verify": (VERIFY, PAIRS, EVERY_TOPK, "flashmla fp8, flashinfer fp8"),
    "four tokens of 16 heads": (
        replace(VERIFY, config=replace(VERIFY.config, heads=16), new=4),
        f"{PAIRS}, vllm x4",
        EVERY_TOPK,
        "flashmla fp8, flashinfer fp8",
    ),
    "12 heads": (replace(VERIFY, config=replace(VERIFY.config, heads=12)), PAIRS, EVERY_TOPK, "flashmla fp8"),
    "72 queries": (replace(VERIFY, config=replace(VERIFY.config, heads=96)), PAIRS, EVERY_TOPK, "flashmla fp8"),
    "bf16": (replace(VERIFY, latent_format="plain"), PAIRS, EVERY_TOPK, f"{COUNTED}, flashinfer bf16, fa3 bf16"),
    "prefill": (prefill(VERIFY, 190), "deepgemm, vllm", EVERY_TOPK, "flashmla bf16"),
    "prompt": (PROMPT, "", "", COUNTED),
    "plateau": (replace(VERIFY, keys="plateau"), PAIRS, EVERY_TOPK, "flashmla fp8, flashinfer fp8"),
    "pooled": (POOLED, PAIRS, "sglang pooled", "flashmla fp8"),
    "pooled prefill": (prefill(POOLED, 301), "deepgemm, vllm", "sglang pooled", "flashmla bf16"),
    "windowed": (WINDOWED, PAIRS, EVERY_TOPK, "flashmla v4"),
    "windowed bf16": (replace(WINDOWED, latent_format="plain"), PAIRS, EVERY_TOPK, "flashmla bf16"),
    "windowed prefill": (prefill(WINDOWED, 403), "deepgemm, vllm", EVERY_TOPK, "flashmla bf16"),
    "blocks": (BLOCKS, PAIRS, SGLANG, "flashmla v4"),
    "within": (WITHIN, PAIRS, SGLANG, "flashmla v4"),
}


@pytest.mark.parametrize("case", CANDIDATES)
def test_peers_are_checked_and_the_fastest_counts(pool, modules, case):
    workload, *expected = CANDIDATES[case]
    data = WorkloadData(workload, pool, copies=1 if workload.prefill else 2)
    result = peers.Peers(data, modules, None).measure(allowance_us=1e9)
    assert result["failures"] == {}
    assert [", ".join(times) for times in result["candidates"].values()] == expected
    assert all(
        result["us"][stage] == min(times.values(), default=None) for stage, times in result["candidates"].items()
    )
    assert result["us"]["total"] > 1e9 if workload.selects else result["us"]["total"] == result["us"]["attend"]


def negated(function):
    return lambda *given, **options: -function(*given, **options)


def worst_first(function):
    return lambda scores, *given, **options: function(-scores, *given, **options)


@pytest.mark.parametrize(
    ("case", "path", "spoil", "failure"),
    [
        ("verify", "vllm.fp8_paged_mqa_logits", negated, "score vllm x2"),
        ("verify", "flashinfer.mla.sparse_mla_decode_sm90", negated, "attend flashinfer fp8"),
        ("bf16", "fa3.flash_attn_with_kvcache", negated, "attend fa3 bf16"),
        ("verify", "sglang.topk_transform_paged_v2", worst_first, "topk sglang any ties"),
        ("pooled", "sglang.topk_transform_kpool_v2", worst_first, "topk sglang pooled"),
    ],
)
def test_a_wrong_peer_is_reported_and_not_counted(pool, modules, case, path, spoil, failure):
    name, *parents, function = path.split(".")
    owner = functools.reduce(getattr, parents, modules[name])
    setattr(owner, function, spoil(getattr(owner, function)))
    stages = Stages(WorkloadData(CANDIDATES[case][0], pool, copies=1), "reference")
    stages.check()
    result = peers.Peers(stages.data, modules, stages.picks).measure(2.0)
    stage, candidate = failure.split(maxsplit=1)
    assert result["failures"][failure].startswith("Mismatch: ") and candidate not in result["candidates"][stage]
    assert result["us"]["attend"] > 0 and (result["us"]["total"] is None) == (case == "pooled")


def test_scores_are_not_judged_where_a_token_picks_every_key(pool, modules):
    exact, topk = modules["vllm"].fp8_mqa_logits, VERIFY.config.topk

    def wrong_at_first(*given, **options):
        scores = exact(*given, **options)
        scores[:topk] *= -1
        return scores

    modules["vllm"].fp8_mqa_logits = wrong_at_first
    data = WorkloadData(replace(VERIFY, contexts=(topk + 66,), new=topk + 66), pool)
    result = peers.Peers(data, modules, None).measure(2.0)
    assert not result["failures"] and "vllm" in result["candidates"]["score"]


def test_wrong_blocks_fail_a_peer_whose_picks_are_right(pool, modules, monkeypatch):
    monkeypatch.setattr(stand_ins, "amax_block_keys", worst_first(stand_ins.amax_block_keys))
    result = peers.Peers(WorkloadData(BLOCKS, pool, copies=1), modules, None).measure(2.0)
    assert result["failures"]["topk sglang"].startswith("Mismatch: blocks of token 0")


def test_an_older_flashinfer_offers_only_what_it_has(pool, modules):
    del modules["flashinfer"].mla.sparse_mla_decode_sm90
    result = peers.Peers(WorkloadData(VERIFY, pool, copies=1), modules, None).measure(2.0)
    assert not result["failures"] and list(result["candidates"]["attend"]) == ["flashmla fp8"]


def test_dense_attention_is_checked_and_shown_for_a_short_prompt_only(pool, modules):
    short, longer = suite.measure([PROMPT, prefill(VERIFY, 66)], CPU, {"reference": "reference"}, modules, H100)
    assert list(short["dense"]["candidates"]["attend"]) == ["cudnn", "fa3"] and longer["dense"] is None
    assert report.speedup(short, "reference", "dense") > 0 and "dense" in list(report.lines(short))[2]
    modules["fa3"].flash_attn_varlen_func = lambda *given, **options: stand_ins.fa3_dense(
        *given, **options | {"causal": False}
    )
    result = dense.measure(WorkloadData(replace(PROMPT, head_dims=(192, 128)), pool), modules)
    assert result["providers"] == {"attend": "cudnn"} and result["failures"]["attend fa3"].startswith("Mismatch")


def test_peers_get_their_own_formats_where_they_lack_the_row_s(modules):
    unusual = replace(VERIFY, latent_format="fp8_raw", index_format="plain", dtype=torch.float16)
    (row,) = suite.measure([unusual], CPU, {"reference": "reference"}, modules, H100)
    assert not row["peers"]["failures"] and report.speedup(row, "reference") > 0
    assert "in their own formats" in list(report.lines(row))[1]


def test_peers_that_crash_leave_the_library_s_times(modules, monkeypatch):
    monkeypatch.setattr(peers.Peers, "measure", lambda *_: 1 / 0)
    (row,) = suite.measure([VERIFY], CPU, {"reference": "reference"}, modules, H100)
    ours, theirs, _ = report.lines(row)
    assert "FAILED" not in ours and "FAILED: ZeroDivisionError" in theirs


@pytest.mark.parametrize(("totals", "counted"), [((9, 5), 4), ((5, 9), 3), ((5, None), 3)])
def test_odd_drafts_are_padded_where_the_peers_gain_by_it(pool, monkeypatch, totals, counted):
    by_drafts = dict(zip((3, 4), totals, strict=True))
    monkeypatch.setattr(peers.Peers, "measure", lambda self, _: {"us": {"total": by_drafts[self.data.workload.new]}})
    result = suite._peers(WorkloadData(replace(VERIFY, new=3), pool, copies=1), {}, None, H100)
    assert (result["us"]["total"], result["new_tokens"]) == (by_drafts[counted], counted)


def test_a_broken_peer_shows_its_error(tmp_path, monkeypatch):
    (tmp_path / "broken_peer.py").write_text("raise OSError('libcudart.so.12: no such file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(libraries, "MODULES", {"broken": "broken_peer", "absent": "absent_peer.topk"})
    status = {"broken": "OSError: libcudart.so.12: no such file", "absent": "not installed"}
    assert peers.load(["broken", "absent"]) == ({}, status)
