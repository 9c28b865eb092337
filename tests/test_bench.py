"""The benchmark measures what it says, and refuses to time a wrong result."""

import dataclasses
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

import portable_nsa as nsa
from portable_nsa.bench import floor, overheads, peers, report, suite, summary, workloads
from portable_nsa.bench import providers as bench_providers
from portable_nsa.bench.data import SharedCaches, WorkloadData
from portable_nsa.bench.stages import Stages
from portable_nsa.bench.workloads import WORKLOADS, Workload
from portable_nsa.cli import main
from portable_nsa.ops import Kernel
from portable_nsa.reference import compare, formats
from portable_nsa.reference import provider as reference
from portable_nsa.runtime import providers

RESULTS = Path(__file__).parents[1] / "docs/results"
CPU = torch.device("cpu")
H100 = floor._RECORDED["NVIDIA H100 80GB HBM3"]
VERIFY = Workload("verify", "small", nsa.Config(8, 4, 0.0625, topk=32), (300, 20, 129), 2)
PREFILL = dataclasses.replace(VERIFY, name="prefill", contexts=(192,), new=70)
FULL_BF16 = dataclasses.replace(VERIFY, name="bf16", contexts=(128, 128), latent_format="plain")


@pytest.fixture(scope="module")
def pool():
    return SharedCaches(CPU, pages=24)


def checked(workload, pool):
    stages = Stages(WorkloadData(workload, pool, copies=2), "reference")
    stages.check()
    return stages


def mock_peers(data, topk_sign=1):
    """The peers' entry points in plain torch, with the argument orders of the real ones."""
    config = data.config

    def logits(q, keys, weights):
        return weights @ (q.float() @ keys.T).relu()

    def paged_logits(q, cache, weights, lengths, table, schedule, width, clean):
        assert cache.shape[1:] == (64, 1, 132) and lengths.shape == q.shape[:2] and len(table) == len(q)
        slots = (table[:, :, None] * 64 + torch.arange(64)).flatten(1).repeat_interleave(q.shape[1], 0)
        keys = (formats.read_index(data.cache, row[:width]) for row in slots)
        return torch.stack([logits(*row) for row in zip(q.flatten(0, 1), keys, weights, strict=True)])

    def ragged_logits(q, keys, weights, starts, stops, clean):
        values = keys[0].float() * keys[1][:, None]
        return torch.stack([logits(row, values, weight) for row, weight in zip(q, weights, strict=True)])

    def topk(scores, lengths, table, out, page_size, schedule, deterministic):
        out.fill_(-1)
        for row, length in enumerate(lengths.tolist()):
            best = (topk_sign * scores[row, :length]).topk(min(length, out.shape[1])).indices
            out[row, : len(best)] = table[row, best // page_size] * page_size + best % page_size

    def attend(q, picks, read):
        rows = [read(own[own >= 0].long()).float() for own in picks]
        return torch.stack(
            [(a.float() @ b.T * config.scale).softmax(1) @ b[:, :512] for a, b in zip(q, rows, strict=True)]
        )

    def decode(q, cache, table, lengths, width, schedule, softmax_scale, is_fp8_kvcache, indices, use_legacy=False):
        assert use_legacy and q.shape[1:] == (1, 64, 576) and cache.shape[1:] == (64, 1, 656)
        return attend(q[:, 0], indices[:, 0], lambda slots: formats.read_latent(data.cache, slots))[:, None], None

    class Wrapper:
        def __init__(self, workspace, backend):
            self.picks = None

        def plan(self, q_starts, starts, picks, *rest):
            self.picks = picks.view(len(starts) - 1, -1)

        def run(self, q_nope, q_rope, nope, rope):
            rows = torch.cat([nope, rope], -1)[:, 0]
            return attend(torch.cat([q_nope, q_rope], -1), self.picks, rows.__getitem__)

    def flashinfer_topk(scores, table, lengths, k, dsa_graph_safe, page_size, out):
        topk(scores, lengths, table, out, page_size, None, False)

    return {
        "deepgemm": SimpleNamespace(
            get_num_sms=lambda: 2,
            get_paged_mqa_logits_metadata=lambda *_: None,
            fp8_paged_mqa_logits=paged_logits,
            fp8_mqa_logits=ragged_logits,
        ),
        "sglang": SimpleNamespace(plan_topk_v2=lambda lengths: None, topk_transform_paged_v2=topk),
        "flashmla": SimpleNamespace(
            get_mla_metadata=lambda: (None, None),
            flash_mla_with_kvcache=decode,
            flash_mla_sparse_fwd=lambda q, kv, picks, sm_scale: [attend(q, picks[:, 0], kv[:, 0].__getitem__)],
        ),
        "flashinfer": SimpleNamespace(
            top_k_page_table_transform=flashinfer_topk, mla=SimpleNamespace(BatchMLAPagedAttentionWrapper=Wrapper)
        ),
    }


@pytest.mark.parametrize(
    ("name", "expected"), list(enumerate([7, 24, 95, 232, 59, 134, 1389, 100, 361, 4276], start=1))
)
def test_floors_of_the_ten_workloads(name, expected):
    workload = WORKLOADS[str(name)]
    context, requests = workload.contexts[0], len(workload.contexts)
    data = SimpleNamespace(
        workload=workload,
        config=workload.config,
        cache=nsa.Cache.allocate(workload.config, 1, latent_format=workload.latent_format, device=CPU),
        visible=torch.arange(context - workload.new + 1, context + 1).repeat(requests),
    )
    independent = requests * context * (1 - (1 - 2048 / context) ** workload.new)
    assert floor.floor_us(data, round(independent), H100) == pytest.approx(expected, rel=0.005, abs=0.6)


def test_rows_by_name_and_group():
    assert [row.name for row in workloads.named(["3", "ragged", "main"])][:4] == ["3", "ragged", "1", "2"]
    assert (min(WORKLOADS["ragged"].contexts), max(WORKLOADS["ragged"].contexts)) == (1024, 131072)
    with pytest.raises(nsa.InputError, match=r"rows: expected one of main, .* got '11'"):
        workloads.named(["11"])


def test_copies_read_other_pages(pool):
    tables = WorkloadData(VERIFY, pool, copies=2).page_tables
    used = [page for table in tables for row, n in zip(table.tolist(), VERIFY.pages, strict=True) for page in row[:n]]
    assert len(set(used)) == 2 * sum(VERIFY.pages)


@pytest.mark.parametrize("change", [{"slot_table": True}, {"capacity": 1 << 12}])
def test_the_tables_form_changes_no_result(pool, change):
    plain, changed = checked(VERIFY, pool), checked(dataclasses.replace(VERIFY, **change), pool)
    assert plain.data.batches[0]._table.shape != changed.data.batches[0]._table.shape
    assert torch.equal(plain.picks[1], changed.picks[1]) and torch.equal(plain.outs[1], changed.outs[1])


def test_shared_picks_are_mostly_shared(pool):
    def distinct(shared):
        stages = checked(dataclasses.replace(VERIFY, contexts=(768,), new=4, shared_picks=shared), pool)
        return floor.distinct_rows(stages.data, stages.picks[0]) / stages.picks[0].numel()

    assert distinct(True) < 0.5 and distinct(False) > 0.75


def test_timing_a_layer_leaves_the_shared_cache_as_it_was(pool):
    stages = checked(VERIFY, pool)
    cache = stages.data.cache
    latent, index = cache.latent.clone(), cache.index.clone()
    assert stages._eager_host_us(2) > 0
    assert torch.equal(cache.latent, latent) and torch.equal(cache.index, index)


@pytest.mark.parametrize("fault", ["worst", "repeat", "unseen", "missing", "zero", "nan", "two percent"])
def test_the_checks_catch(pool, fault):
    stages = checked(VERIFY, pool)
    picks, out = stages.picks[0][0], stages.outs[0][0]
    if fault in ("zero", "nan", "two percent"):
        out *= {"zero": 0, "nan": torch.nan, "two percent": 1.02}[fault]
    else:
        worst = int(stages.data.samples[0].scores.argmin())
        picks[-1] = {"worst": worst, "repeat": int(picks[0]), "unseen": 299, "missing": -1}[fault]
    with pytest.raises(compare.Mismatch, match="of token 0"):
        stages._errors()


def test_a_wrong_kernel_gets_no_time(monkeypatch):
    monkeypatch.setattr(Stages, "attend", lambda self, copy: self.outs[copy].zero_())
    (row,) = suite.measure([VERIFY], CPU, {"reference": "reference", "hopper": "hopper"}, {}, None)
    assert row["results"]["reference"] == {"error": "output of token 0: the error is 1, but at most 0.01 is allowed"}
    assert "serves sm_90, not cpu" in row["results"]["hopper"]["error"]
    assert all("FAILED" in line for line in report.lines(row))


@pytest.mark.parametrize(
    ("workload", "scorers", "attenders"),
    [
        (VERIFY, ["deepgemm x1", "deepgemm x2"], ["flashmla fp8"]),
        (PREFILL, ["deepgemm"], ["flashmla bf16"]),
        (FULL_BF16, ["deepgemm x1", "deepgemm x2"], ["flashmla bf16", "flashinfer bf16"]),
    ],
)
def test_peers_are_checked_and_the_fastest_counts(pool, workload, scorers, attenders):
    data = WorkloadData(workload, pool, copies=1 if workload.prefill else 2)
    result = peers.Peers(data, mock_peers(data), None).measure(allowance_us=1e9)
    assert result["failures"] == {}
    assert [list(times) for times in result["candidates"].values()] == [scorers, ["sglang", "flashinfer"], attenders]
    assert all(result["us"][stage] == min(times.values()) for stage, times in result["candidates"].items())
    assert result["us"]["total"] > 1e9


@pytest.mark.parametrize(("totals", "counted"), [((9, 5), 4), ((5, 9), 3), ((5, None), 3)])
def test_odd_drafts_are_padded_where_the_peers_gain_by_it(pool, monkeypatch, totals, counted):
    by_drafts = dict(zip((3, 4), totals, strict=True))
    monkeypatch.setattr(peers.Peers, "measure", lambda self, _: {"us": {"total": by_drafts[self.data.workload.new]}})
    result = suite._peers(WorkloadData(dataclasses.replace(VERIFY, new=3), pool, copies=1), {}, None, H100)
    assert result == {"us": {"total": by_drafts[counted]}, "new_tokens": counted}


def test_a_wrong_peer_is_reported_and_not_counted(pool):
    stages = checked(VERIFY, pool)
    result = peers.Peers(stages.data, mock_peers(stages.data, topk_sign=-1), stages.picks).measure(2.0)
    assert result["failures"]["topk sglang"].startswith("Mismatch: picks of token 0")
    assert result["us"]["topk"] is None and result["us"]["total"] is None and result["us"]["attend"] > 0


def test_a_broken_peer_shows_its_error(tmp_path, monkeypatch):
    (tmp_path / "broken_peer.py").write_text("raise OSError('libcudart.so.12: no such file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(peers, "MODULES", {"broken": "broken_peer", "absent": "absent_peer.topk"})
    status = {"broken": "OSError: libcudart.so.12: no such file", "absent": "not installed"}
    assert peers.load(["broken", "absent"]) == ({}, status)


def test_mean_speedups_need_every_workload():
    def row(name, theirs):
        return {"name": name, "results": {"native": {"us": {"total": 10.0}}}, "peers": {"us": {"total": theirs}}}

    rows = [row("1", 99.0), row("8", 10.0), row("9", 20.0), row("10", 40.0)]
    assert report.mean_speedups(rows, "native") == {"8-10": pytest.approx(2.0)}


def test_every_provider_of_a_stage_is_checked_and_compared_with_auto(pool, monkeypatch):
    right = reference.load(None)
    added = {
        "slow": {"attend": Kernel(lambda call: (time.sleep(0.3), right["attend"].run(call)))},
        "wrong": {"topk": Kernel(lambda call: call.out.zero_())},
        "picky": {"score": Kernel(right["score"].run, lambda problem: ["no"])},
    }
    for name, kernels in added.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(load=lambda target, kernels=kernels: kernels))
    others = [providers.Provider(name, name, native=False) for name in added]
    monkeypatch.setattr(providers, "PROVIDERS", [*others, providers.find("reference")])
    score, topk, attend = bench_providers.compare(WorkloadData(VERIFY, pool, copies=1)).values()
    assert score["refused"] == ["picky"] and list(score["us"]) == list(topk["us"]) == ["reference"]
    assert topk["failures"]["wrong"].startswith("Mismatch: picks of token")
    assert attend["auto"] == "reference" and attend["us"]["slow"] > 3e5
    assert not bench_providers.compare(WorkloadData(VERIFY, pool, copies=1), ["picky"])["topk"]["failures"]
    assert report.over_fastest(attend) == 1 and report.over_fastest(attend | {"auto": "slow"}) > 1


def test_the_summary_compares_rows():
    def row(name, us, scratch, **stages):
        result = {"us": {"total": us}, "scratch_bytes": scratch << 20}
        return report.describe(WORKLOADS[name]) | {"results": {"native": result}, "peers": None, "providers": stages}

    rows = [
        row("narrow-decode", 40.0, 1, topk={"auto": "a", "us": {"a": 11.0, "b": 10.0}}),
        row("wide-decode", 50.0, 1, attend={"auto": "a", "us": {"a": 9.0, "b": 10.0}}),
        row("wide-prefill", 1.0, 1),
        row("verify-32k", 10.0, 4),
        row("verify-320k", 70.0, 40),
    ]
    launches, cold = {"native": {"2": {"store": 1, "select": 3}}}, {"native": {"seconds": 7.0}}
    assert list(summary.lines({"rows": rows, "kernels": ["native"], "launches": launches, "cold": cold})) == [
        "native, decode in a table of 2^20 positions: 1.25 times the narrow table's",
        "native, verify-32k to verify-320k: 10.0 times the context takes 7.00 times as long, "
        "in at most 40.0 MiB of scratch",
        "auto takes at most 1.10 times as long as a stage's fastest provider (topk of row narrow-decode)",
        "native, launches in row 2: store 1, select 3",
        "native, first plan and layer with empty compiler caches: 7.0 s",
    ]


def test_the_first_call_is_timed_in_a_process_of_its_own():
    assert 0 < overheads.first_call(CPU, "reference")["seconds"] < 60
    with pytest.raises(compare.Mismatch, match="hopper: serves sm_90, not cpu"):
        overheads.first_call(CPU, {"attend": "hopper"})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_planning_and_storing_are_one_launch_each(device):
    for counts in overheads.launches(device, "native").values():
        assert (counts["plan.update"], counts["store"]) == (1, 1)


def test_a_measurement_that_crashes_leaves_the_others_in_the_report(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(WORKLOADS, "verify", VERIFY)
    monkeypatch.setattr(overheads, "launches", lambda *_: 1 / 0)
    monkeypatch.setattr(providers, "PROVIDERS", [providers.find("reference")])
    saved = tmp_path / "report.json"
    assert main(["bench", "--device", "cpu", "--rows", "verify,launches", "--providers", "--json", str(saved)]) == 1
    table = capsys.readouterr().out
    assert "launches: FAILED: ZeroDivisionError" in table and table.count("(auto)") == 3
    assert json.loads(saved.read_text())["rows"][0]["results"]["reference"]["us"]["total"] > 0


def test_command_writes_a_report_that_loads_and_draws(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.setitem(WORKLOADS, "verify", VERIFY)
    saved, picture = tmp_path / "report.json", tmp_path / "chart.svg"
    assert main(["bench", "--device", "cpu", "--rows", "verify,accept", "--json", str(saved)]) == 0
    table, results = capsys.readouterr().out, json.loads(saved.read_text())
    assert results["version"] == 1 and results["rows"][0]["results"]["reference"]["us"]["total"] > 0
    assert results["accept"]["reference"]["rows"][0]["mode"] == "greedy" and "torch.argmax" in table
    assert main(["bench", "--load", str(saved), "--chart", str(picture)]) == 0
    assert capsys.readouterr().out == table and "verify: small" in picture.read_text()
    assert sorted(tmp_path.iterdir()) == [picture, saved]
    saved.write_text(json.dumps({**results, "version": 2}))
    assert main(["bench", "--load", str(saved)]) == 2
    assert "expected report version 1, got 2" in capsys.readouterr().err
    saved.write_text(json.dumps({**results, "rows": [{}]}))
    assert main(["bench", "--load", str(saved)]) == 2
    assert "the report is incomplete" in capsys.readouterr().err


@pytest.mark.parametrize("path", sorted(RESULTS.glob("*.json")), ids=lambda path: path.name)
def test_published_reports_load_whole(path, tmp_path, capsys):
    assert main(["bench", "--load", str(path), "--json", str(tmp_path / "copy.json")]) == 0
    results, table = json.loads(path.read_text()), capsys.readouterr().out
    assert json.loads((tmp_path / "copy.json").read_text()) == results
    assert all(report.label(row) in table for row in results["rows"])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda row: row["results"]["native"]["us"].update(total="27"), "rows.0.results.native.us.total: expected"),
        (lambda row: row["peers"]["us"].update(score=-1), "rows.0.peers.us.score: expected"),
        (lambda row: row.update(floor_us=float("nan")), "rows.0.floor_us: expected"),
        (lambda row: row.update(distinct_picks="most"), "damaged"),
        (lambda row: row.update(results=[]), "damaged"),
    ],
)
def test_a_damaged_report_gets_one_line_and_replaces_nothing(tmp_path, capsys, spoil, cause):
    results = json.loads((RESULTS / "h100.json").read_text())
    spoil(results["rows"][0])
    (tmp_path / "report.json").write_text(json.dumps(results))
    assert main(["bench", "--load", str(tmp_path / "report.json"), "--json", str(tmp_path / "copy.json")]) == 2
    out, error = capsys.readouterr()
    assert not out and cause in error and error.count("\n") == 1 and not (tmp_path / "copy.json").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_the_chart_is_drawn_with_any_text_even_if_the_json_is_lost(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    results = json.loads((RESULTS / "h100.json").read_text())
    results["rows"] = [results["rows"][0] | {"title": "$\\wrong$ \uffff"}]
    saved, picture = tmp_path / "report.json", tmp_path / "chart.svg"
    saved.write_text(json.dumps(results))
    assert main(["bench", "--load", str(saved), "--json", "/dev/full", "--chart", str(picture)]) == 2
    out, error = capsys.readouterr()
    assert "floor" in out and error == "portable-nsa: error: /dev/full: cannot be written: No space left on device\n"
    assert ElementTree.parse(picture).getroot().tag.endswith("svg") and r"$\wrong$ \uffff" in picture.read_text()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_graph_timing_on_a_gpu():
    workload = dataclasses.replace(WORKLOADS["2"], contexts=(4096, 3000))
    result = Stages(WorkloadData(workload, SharedCaches(torch.device("cuda", 0), pages=1024)), "native").measure()
    assert 0 < result["us"]["attend"] < result["us"]["total"] < 10_000
    assert 0 < result["scratch_bytes"] < 256 << 20
