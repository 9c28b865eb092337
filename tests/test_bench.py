"""The benchmark measures what it says, and refuses to time a wrong result."""

import dataclasses
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch
from support.workloads import BLOCKS, POOLED, VERIFY, WINDOWED, WITHIN

import portable_nsa as nsa
from portable_nsa.bench import floor, overheads, report, suite, summary, timing, workloads
from portable_nsa.bench import providers as bench_providers
from portable_nsa.bench.data import GPU_PAGES, SharedCaches, WorkloadData
from portable_nsa.bench.stages import Stages
from portable_nsa.bench.workloads import WORKLOADS
from portable_nsa.cli import main
from portable_nsa.ops import Kernel
from portable_nsa.reference import compare
from portable_nsa.reference import provider as reference
from portable_nsa.runtime import providers

RESULTS = Path(__file__).parents[1] / "docs/results"
CPU = torch.device("cpu")
H100 = floor._RECORDED["NVIDIA H100 80GB HBM3"]


@pytest.fixture(scope="module")
def pool():
    return SharedCaches(CPU, pages=48)


def checked(workload, pool):
    stages = Stages(WorkloadData(workload, pool, copies=2), "reference")
    stages.check()
    return stages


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


def test_neighbours_share_about_half_of_their_picks():
    def shared(keys):
        config = dataclasses.replace(WORKLOADS["3"].config, heads=1)
        workload = dataclasses.replace(WORKLOADS["3"], config=config, contexts=(32768,), new=2, keys=keys)
        data = WorkloadData(workload, SharedCaches(CPU, pages=512), copies=1)
        first, second = (sample.scores.topk(2048).indices for sample in data.samples)
        return float(torch.isin(first, second).float().mean())

    assert 0.4 < shared("neighbours") < 0.65 and shared("gaussian") < 0.1


def test_a_plateau_holds_the_cut():
    workload = dataclasses.replace(VERIFY, contexts=(8192,), keys="plateau")
    scores = checked(workload, SharedCaches(CPU, pages=128)).data.samples[0].scores
    assert scores.any() and scores.topk(workload.config.topk).values[-1] == 0


@pytest.mark.parametrize(
    "change",
    [
        {"latent_format": "fp8_raw"},
        {"index_format": "plain"},
        {"dtype": torch.float16},
        {"dtype": torch.float16, "latent_format": "plain"},
        {"batch_invariant": True},
    ],
    ids=str,
)
def test_a_row_runs_in_the_formats_and_the_mode_that_it_names(pool, change):
    workload = dataclasses.replace(VERIFY, **change)
    stages = checked(workload, pool)
    problem = stages.attn._problems(stages.plans[0], stages.data.cache)["attend"]
    seen = {name: getattr(problem.cache, name) for name in ("latent_format", "index_format")}
    assert (seen | {"dtype": problem.dtype, "batch_invariant": problem.batch_invariant}).items() >= change.items()
    assert stages.outs[0].dtype == stages.data.index_q.dtype == stages.data.new_rows()[0].dtype == workload.dtype


def test_every_row_has_one_name_and_fits_the_pool():
    rows = {workload for group in workloads.GROUPS.values() for workload in group}
    assert len(rows) == len(WORKLOADS) and not WORKLOADS.keys() & workloads.GROUPS.keys()
    assert all(sum(row.pages) <= GPU_PAGES and max(row.contexts) <= 1 << 20 for row in rows)
    hard = {row.name for row in workloads.GROUPS["hard"]}
    assert all({name, base} <= hard for name, (base, _) in workloads.BASELINES.items())


@pytest.mark.parametrize("workload", [POOLED, WINDOWED, BLOCKS, WITHIN], ids=lambda workload: workload.name)
def test_newer_models_are_measured_by_stage(workload):
    (row,) = suite.measure([workload], CPU, {"reference": "reference"}, {}, H100)
    assert all(row["results"]["reference"]["us"][stage] > 0 for stage in ("score", "topk", "attend", "total"))
    assert row["floor_us"] > 0


@pytest.mark.parametrize("fault", ["part of a group", "no tail", "no window", "worst block", "outside the blocks"])
def test_the_checks_of_newer_models_catch(pool, fault):
    workload = {"no window": WINDOWED, "worst block": BLOCKS, "outside the blocks": WITHIN}.get(fault, POOLED)
    stages = checked(workload, pool)
    data, picks = stages.data, stages.picks[0][0]
    count = int((picks >= 0).sum())
    if fault == "part of a group":
        picks[0] = next(row for row in range(int(data.visible[0])) if row not in picks)
    elif fault == "no tail":
        picks[count - 1] = -1
    elif fault == "no window":
        data.window_positions[:, -1] = -1
    elif fault == "worst block":
        stages.blocks[0][0, 0] = data.samples[0].scores[:-8].unfold(0, 8, 8).amax(1).argmin()
    else:
        picks[:] = data.samples[0].scores.topk(count).indices
    with pytest.raises(compare.Mismatch, match="of token 0"):
        stages.errors()


def test_a_row_whose_data_cannot_be_made_does_not_end_the_run():
    forced = dataclasses.replace(VERIFY, config=dataclasses.replace(VERIFY.config, local=4))
    failed, measured = suite.measure([forced, VERIFY], CPU, {"reference": "reference"}, {}, None)
    assert "must pick by scores alone" in next(report.lines(failed))
    assert report.total_us(measured["results"]["reference"]) > 0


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
        stages.errors()


def test_a_wrong_kernel_gets_no_time(monkeypatch):
    monkeypatch.setattr(Stages, "attend", lambda self, copy, out: self.outs.update({copy: out.zero_()}))
    (row,) = suite.measure([VERIFY], CPU, {"reference": "reference", "hopper": "hopper"}, {}, None)
    assert row["results"]["reference"] == {"error": "output of token 0: the error is 1, but at most 0.01 is allowed"}
    assert "serves sm_90, not cpu" in row["results"]["hopper"]["error"]
    assert all("FAILED" in line for line in report.lines(row))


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


def test_the_summary_names_every_loss_and_the_cost_of_each_variation():
    def row(name, ours, theirs, **more):
        results = {"native": {"us": {"total": ours, "attend": ours - 10}}}
        return {"name": name, "results": results, "peers": {"us": {"total": theirs}}, "providers": {}, **more}

    rows = [row("3", 50, 49), row("raw-rows", 70, 49), row("short", 100, 110, dense={"us": {"total": 25}})]
    assert list(summary.lines({"rows": rows, "kernels": ["native"], "launches": {}, "cold": {}})) == [
        "native, under 0.95 of the speed of the peers in 1 of 3 rows: raw-rows 0.70",
        "native, under 0.95 of the speed of dense attention in 1 of 1 rows: short 0.25",
        "native, raw-rows: attend takes 1.50 times row 3's",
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


def test_an_interrupted_run_keeps_its_rows_beside_an_earlier_report(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(WORKLOADS, "verify", VERIFY)
    monkeypatch.setattr(overheads, "launches", mock.Mock(side_effect=KeyboardInterrupt))
    (saved := tmp_path / "report.json").write_text("earlier")
    assert main(["bench", "--device", "cpu", "--rows", "verify,launches", "--json", str(saved)]) == 130
    output = capsys.readouterr()
    assert saved.read_text() == "earlier" and "report.partial.json" in output.err
    assert main(["bench", "--load", str(tmp_path / "report.partial.json")]) == 0
    assert capsys.readouterr().out == output.out


def test_some_rows_of_a_saved_report(tmp_path, capsys):
    saved, cut = tmp_path / "whole.json", tmp_path / "cut.json"
    saved.write_bytes(whole := (RESULTS / "h100.json").read_bytes())
    assert main(["bench", "--load", str(saved), "--rows", "9,8,10", "--json", str(cut)]) == 0
    results = json.loads(cut.read_text())
    assert [row["name"] for row in results["rows"]] == ["9", "8", "10"] and not results["accept"]
    assert len(results["mean_speedups"]["native"]) == 1
    assert main(["bench", "--load", str(cut), "--rows", "1"]) == 2
    assert capsys.readouterr().err == f"portable-nsa: error: {cut}: has none of the rows 1\n"
    assert main(["bench", "--load", str(saved), "--rows", "1", "--json", str(saved)]) == 2
    assert saved.read_bytes() == whole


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


@pytest.mark.parametrize(
    ("replay_ms", "rest", "bursts"),
    [(0.1, True, [1, 9]), (2, True, [1, 2, 2, 2, 2, 1]), (50, True, [1] * 10), (50, False, [1, 9])],
)
def test_the_card_rests_after_each_burst_for_three_times_its_length(replay_ms, rest, bursts):
    graph, synchronize = mock.Mock(), mock.Mock()

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.ms = graph.replay.call_count * replay_ms

        def elapsed_time(self, end):
            return end.ms - self.ms

    with (
        mock.patch.multiple(torch.cuda, Event=Event, current_device=int, synchronize=synchronize),
        mock.patch.multiple(timing, capture=lambda _: graph, _flush_buffer=mock.DEFAULT),
        mock.patch.object(time, "sleep") as sleep,
    ):
        assert timing.time_us([print, print], torch.device("cuda"), rest=rest) == pytest.approx(500 * replay_ms)
    assert graph.replay.call_count == 10 and synchronize.call_count == len(bursts)
    assert sleep.call_args_list == [mock.call(pytest.approx(3e-3 * replay_ms * size)) for size in bursts if rest]
