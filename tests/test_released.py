"""What commit ed579df documented and stored still works. Never edit released/ to make a test pass.

It holds the manual's `python` blocks verbatim, the reports of these commands on a CPU, and the published H100 report
cut to its first row.
"""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

import portable_nsa as nsa
from portable_nsa.bench.workloads import WORKLOADS, Workload
from portable_nsa.cli import main
from portable_nsa.conformance.report import Report

RELEASED = Path(__file__).parent / "released"
PAGES = "README", "architecture", "cache", "conformance", "engines", "interface", "overlap", "speculation"
EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMANDS = {
    "bench": "--rows small --providers reference --json report.json",
    "conformance": "--kernels reference -k topk/ties --json report.json",
    "info": "--json",
    "run": "--requests 1 --context 128 --new-tokens 8 --json",
}
SMALL = Workload("small", "small", nsa.Config(8, 4, 0.0625, topk=32), (300, 20), 2)


def stored(name):
    return json.loads((RELEASED / f"{name}.json").read_text())


def fields(value, path=""):
    """The path and type of everything in a report. Null, which means unknown, has no type."""
    found = {path} if value is None else {path, f"{path}: {type(value).__name__}"}
    if isinstance(value, dict):
        return found.union(*(fields(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return found.union(*(fields(item, f"{path}[]") for item in value))
    return found


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run_unchanged(page, forget, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "sorting", None)  # an example registers this provider, which must not outlive it
    torch.manual_seed(0)
    file, namespace = RELEASED / "examples" / f"{page}.txt", {"__name__": "example"}
    text = file.read_text()
    blocks = list(EXAMPLE.finditer(text))
    assert blocks
    for block in blocks:
        above = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback has the file's line numbers
        exec(compile(above + block[1], str(file), "exec"), namespace)


def test_a_stored_conformance_report_loads_whole():
    again, old = json.loads(Report.read(RELEASED / "conformance.json").to_json()), stored("conformance")
    (result,), (old_result,) = again.pop("results"), old.pop("results")
    assert again.items() >= old.items() and result.items() >= old_result.items()


@pytest.mark.parametrize(("name", "kernels"), [("bench", "reference"), ("bench-h100", "native")])
def test_a_stored_bench_report_is_shown_and_saved_whole(name, kernels, tmp_path, capsys):
    copy, old = tmp_path / "copy.json", stored(name)
    assert main(["bench", "--load", str(RELEASED / f"{name}.json"), "--json", str(copy)]) == 0
    assert f"{old['rows'][0]['results'][kernels]['us']['total']:.1f}" in capsys.readouterr().out
    assert json.loads(copy.read_text()) == old


@pytest.mark.parametrize("command", COMMANDS)
def test_a_new_report_has_every_field_of_the_stored_one(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(WORKLOADS, SMALL.name, SMALL)
    assert main([command, "--device", "cpu", *COMMANDS[command].split()]) == 0
    saved, old = tmp_path / "report.json", stored(command)
    new = json.loads(saved.read_text() if saved.exists() else capsys.readouterr().out)
    assert (new["format"], new["version"]) == (old["format"], 1)
    # These are null where Triton is missing, and where the interpreter makes the portable kernels usable.
    assert fields(old) - fields(new) <= {".environment.triton: str", ".providers.portable.reason: str"}
