"""How tools/compare_engines judges outputs and timings. Running it needs an engine and a GPU."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tools.compare_engines import __main__ as command
from tools.compare_engines import report, side, workload


def test_only_outputs_of_the_same_context_agree():
    torch.manual_seed(0)
    token, contexts, noise = torch.randn(512), torch.randn(2, 3, 512), torch.randn(2, 3, 512)
    stock = token + contexts
    one_bad_step, not_a_number = stock.clone(), stock.clone()
    one_bad_step[1, 2], not_a_number[0, 0, 0] = stock[0, 2], torch.nan
    assert report.disagreement(stock.tolist(), (stock + 0.2 * noise - 5).tolist()) < report.MOST_DISAGREEMENT
    for wrong in (token.expand(2, 3, -1), token + noise, one_bad_step, not_a_number):
        assert report.disagreement(stock.tolist(), wrong.tolist()) > report.MOST_DISAGREEMENT
    blind = token.expand(2, 3, -1).tolist()  # a model that ignores its context could show nothing
    assert report.disagreement(blind, blind) == pytest.approx(torch.inf)


def test_stock_has_its_best_launch_in_each_row():
    timings = {
        "plugin": {"a": [10, 10, 99], "b": [100]},
        "stock": {"a": [12], "b": [300]},
        "q8": {"a": [15], "b": [90]},
    }
    table = report.table({"model": "m", "layers": 2, "cache": "fp8", "timings": timings, "disagreement": {"a": 0.1}})
    assert "| a | 12.00 | 10.00 | 1.20 |\n| b | 90 | 100 | 0.90 |" in table


@pytest.mark.parametrize(
    ("times", "count"), [([2000, 2010], 2), ([100, 100], 7), ([20, 20], 11), ([96, 104], 18), ([50, 150], 40)]
)
def test_a_noisy_row_gets_more_rounds_within_a_bound(times, count):
    rounds = times * 50
    assert next(each for each in range(len(rounds)) if workload.are_enough(rounds[:each])) == count


def test_the_sides_take_turns_until_the_noisiest_has_enough_rounds():
    turns = []

    def engine(name, times):
        def run(function, shape, number):
            turns.append((name, function.__name__, shape, number))
            return times[number % 2]

        return run

    found = workload.timings({"plugin": engine("plugin", [100, 100]), "stock": engine("stock", [96, 104])})
    assert found["plugin"]["First token, 1 x 1K"] == [100] * 18 and found["stock"].keys() == found["plugin"].keys()
    assert [name for name, *_ in turns] == ["plugin", "stock"] * (len(turns) // 2)
    assert ("plugin", "_decode_steps", (32, 2048), 17) in turns


def test_a_side_runs_what_it_is_sent_and_its_end_names_the_log(tmp_path, capsys):
    fake = (
        "import sys; from unittest import mock; from tools.compare_engines import side;"
        "side.ENGINES['vllm'] = mock.Mock(); side.workload.outputs = lambda engine: 'odds'; side.main(*sys.argv[1:])"
    )

    def start(command, start=subprocess.Popen, **options):
        return start([sys.executable, "-c", fake, *command[4:]], **options, cwd=os.path.dirname(__file__) + "/..")

    with mock.patch.object(subprocess, "Popen", start):
        stock = side.Side("vllm", "stock", tmp_path, {})
    with contextlib.closing(stock):
        assert stock.outputs() == "odds" and stock.run(workload._first_token, (1, 8), 0) > 0
        for _ in range(2):
            with pytest.raises(side.EngineStoppedError, match=r"the stock engine stopped.*stock/log.txt"):
                stock.run(divmod, 0)
    assert "TypeError" in capsys.readouterr().err


def test_a_failed_comparison_does_not_end_the_others(monkeypatch, tmp_path):
    def compare(options, model, cache):
        if model == "stops":
            raise command.EngineStoppedError("the stock engine stopped")
        timings, distances = {"plugin": {"a": [1]}, "stock": {"a": [2]}}, {"a": float(model == "differs")}
        return {"model": model, "layers": 2, "cache": cache, "timings": timings, "disagreement": distances}

    monkeypatch.setattr(command, "compare", compare)
    options = argparse.Namespace(models=["stops", "differs", "agrees"], caches=["fp8"], out=tmp_path)
    failures = ["stops, fp8 cache: the stock engine stopped", "differs, fp8 cache: the outputs disagree in {'a': 1.0}"]
    assert command.compare_all(options, "A card") == failures
    sound = report.table(compare(options, "agrees", "fp8"))
    assert (tmp_path / "table.md").read_text() == "\n\n".join(["A card", *failures, sound]) + "\n"
    results = json.loads((tmp_path / "results.json").read_text())
    assert [each["model"] for each in results["comparisons"]] == ["differs", "agrees"]
