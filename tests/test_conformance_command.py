"""`portable-nsa conformance`, as someone who tests their own provider meets it."""

import contextlib
import dataclasses
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch

from portable_nsa import InputError, cli
from portable_nsa.cli import conformance as command_line
from portable_nsa.conformance import runner, survey, worker
from portable_nsa.conformance.case import Case, Size
from portable_nsa.conformance.report import Report, Result, Status, Survey
from portable_nsa.runtime import providers

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "portable_nsa", "conformance"]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
}


def conformance(folder, *words):
    """The finished process, and its report."""
    command = [*COMMAND, "--jobs", "1", "--json", "report.json", *words]
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    return done, Report.read(folder / "report.json")


def statuses(report, kernels):
    return {result.case: result.status for result in report.results if result.kernels.endswith(kernels)}


def test_a_kernel_that_crashes_or_hangs_fails_only_its_case(tmp_path):
    causes = {
        "segfaults": "crashed: Segm",
        "exits": "exited with status 0",
        "hangs": "within 5 s",
        "raises": "KeyError",
        "gives_up": "had no objection, and then gave up: topk.cu does not compile",
    }
    kernels = ",".join(f"module:broken_providers:{name}" for name in causes)
    words = "--device", "cpu", "--kernels", kernels, "-k", "topk/k-*7", "--timeout", "5", "--junit", "report.xml"
    done, report = conformance(tmp_path, *words)
    assert done.returncode == 1
    for name, cause in causes.items():
        assert statuses(report, name) == {"topk/k-77": Status.FAILED, "topk/k-2047": Status.PASSED}
        assert any(cause in result.message for result in report.results if result.kernels.endswith(name))
    assert len(ElementTree.parse(tmp_path / "report.xml").findall("testsuite/testcase/failure")) == len(causes)
    assert all(result.repeat.endswith("--timeout 5") for result in report.results if result.status is Status.FAILED)


def test_the_printed_command_repeats_the_failure(tmp_path, device):
    words = "--device", str(device), "--kernels", "module:broken_providers:all_zeros", "-k", "attend/real"
    done, report = conformance(tmp_path, *words)
    (failure,) = report.results
    assert f"  {failure.message}\n  repeat: {failure.repeat}\n" in done.stdout
    again, second = conformance(tmp_path, *shlex.split(failure.repeat)[2:])
    assert again.returncode == done.returncode == 1
    assert [result.message for result in second.results] == [failure.message]


def test_every_status_and_the_record_of_the_run(tmp_path):
    words = "--kernels", "module:broken_providers:objects,reference", "--jobs", "2", "--junit", "report.xml"
    done, report = conformance(tmp_path, "--device", "cpu", "-k", "topk/[gk]", *words)
    assert done.returncode == 0, done.stderr
    assert statuses(report, "objects") == {
        "topk/k-1": Status.UNSUPPORTED,
        "topk/k-77": Status.UNSUPPORTED,
        "topk/k-2047": Status.UNSUPPORTED,
        "topk/k-5000": Status.PASSED,
        "topk/graph": Status.NOT_RUN,
    }
    assert "3 unsupported: module:broken_providers:objects: needs an even k\n" in done.stdout
    assert "1 not run: needs a GPU\n" in done.stdout
    assert (report.evidence, report.level, report.environment["arch"], report.error) == ("cpu", "quick", "cpu", None)
    assert report.environment["torch"]
    if (ROOT / ".git").exists():
        assert re.fullmatch(r"[0-9a-f]{40}(\+changes)?", report.commit)
    suites = ElementTree.parse(tmp_path / "report.xml").findall("testsuite")
    assert [(suite.get("tests"), suite.get("skipped")) for suite in suites] == [("5", "4"), ("5", "1")]


def test_a_provider_that_ran_nothing_is_an_error_even_beside_one_that_passed(tmp_path):
    done, report = conformance(tmp_path, "--device", "cpu", "--kernels", "reference,module:absent", "-k", "topk/k-1")
    assert done.returncode == 2
    assert "no case ran for module:absent" in done.stderr
    assert [result.status for result in report.results] == [Status.PASSED, Status.NOT_RUN]
    assert "No module named 'absent'" in report.results[1].message


def test_a_provider_of_fixed_geometry_runs_at_one_that_is_found_for_it(tmp_path):
    right, wrong = (f"module:broken_providers:fixed_{name}" for name in ("right_attend", "siblings_are_attended"))
    done, report = conformance(tmp_path, "--device", "cpu", "--kernels", f"{right},{wrong}", "-k", "attend/*tree")
    assert done.returncode == 1
    assert set(statuses(report, right).values()) == {Status.PASSED}
    assert statuses(report, wrong)["attend/ignored-picks-tree"] is Status.FAILED
    place = "glm-5, TP 1, fp8 rows, fp8 keys, pages of 64"
    assert report.surveys[right] == Survey(["attend"], place) and f"2 passed: at {place}\n" in done.stdout
    assert "attend, exercised: picks to ignore, the tree mask\n" in done.stdout and "PASSED IN PART" in done.stdout


def test_a_model_sets_the_geometry_of_each_case_and_of_its_repeat(tmp_path):
    kernels = "--device", "cpu", "--kernels", "module:broken_providers:fixed_two_percent_off,auto"
    done, report = conformance(tmp_path, *kernels, "-k", "attend/ls", "--model", "deepseek-v3.2", "--tp", "2")
    failed, passed = report.results
    assert (done.returncode, failed.status, passed.status) == (1, Status.FAILED, Status.PASSED)
    assert failed.geometry == passed.geometry == "deepseek-v3.2, TP 2, fp8 rows, fp8 keys, pages of 64"
    assert report.surveys["auto"].choices["glm-5-tp-8-decode/attend"] == ["reference"]
    _, again = conformance(tmp_path, *shlex.split(failed.repeat)[2:])
    assert [(result.key, result.message) for result in again.results] == [(failed.key, failed.message)]


def test_a_survey_lists_the_providers_that_could_serve_each_stage(forget, monkeypatch):
    listed = [
        providers.Provider(name, f"broken_providers:{kernel}", native=True)
        for name, kernel in (("narrow", "fixed_right_attend"), ("general", "right_attend"))
    ]
    monkeypatch.setattr(providers, "PROVIDERS", [*listed, providers.REFERENCE])
    choices = survey.survey.__wrapped__("native", torch.device("cpu")).choices
    assert choices["deepseek-v3.2-tp-1-prefill/attend"] == ["narrow", "general"]
    assert (choices["glm-5-tp-8-decode/attend"], choices["glm-5-tp-8-decode/topk"]) == (["general"], [])


def test_passing_a_sliver_is_an_error(tmp_path):
    words = "--device", "cpu", "--kernels", "module:broken_providers:only_77_picks", "-k", "attend/*-picks"
    done, report = conformance(tmp_path, *words)
    assert [result.case for result in report.results if result.ran] == ["attend/77-picks"]
    assert done.returncode == 2 and "too little ran for module:broken_providers:only_77_picks" in done.stderr
    assert "attend, not exercised: picks to ignore, the tree mask (needs 77 picks)\n" in done.stdout
    assert "TOO LITTLE TESTED" in done.stdout


def test_all_requires_the_projects_own_kernels_for_the_card_even_if_they_do_not_load(monkeypatch):
    listed = [
        providers.Provider("own", "absent", native=True, serves=("cpu",)),
        providers.Provider("for-another-card", "absent", native=True, serves=("sm_90",)),
        providers.Provider("vendor", "absent", native=False, serves=("cpu",)),
        providers.find("reference"),
    ]
    monkeypatch.setattr(providers, "PROVIDERS", listed)
    assert command_line._providers("all", torch.device("cpu")) == (["own", "reference"], ["own"])


def test_the_documented_provider_passes_by_module_and_by_entry_point(tmp_path, device):
    page = (ROOT / "docs/writing-a-provider.md").read_text()
    (tmp_path / "torch_attend.py").write_text(re.search(r"```python\n(# torch_attend.py\n.*?)```", page, re.S)[1])
    group, entry = re.search(r'\[project.entry-points."(.+)"\]\n(.+)\n', page).groups()
    installed = tmp_path / "torch_attend-1.2.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: torch-attend\nVersion: 1.2\n")
    (installed / "top_level.txt").write_text("torch_attend\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\n{entry.replace(chr(34), '')}\n")
    words = "--device", str(device), "--kernels", "module:torch_attend,torch-attend", "-k", "attend/plain-*-heads"
    done, report = conformance(tmp_path, *words)
    assert done.returncode == 0, done.stdout + done.stderr
    for kernels in ("module:torch_attend", "torch-attend"):
        assert set(statuses(report, kernels).values()) == {Status.PASSED}
    assert report.environment["torch-attend"] == "1.2"


def signalled_while_hanging(folder, number):
    """The exit status, once the worker, which shares the command's output, has closed it too."""
    kernels = "module:broken_providers:raises,module:broken_providers:hangs"
    words = "--device", "cpu", "--kernels", kernels, "--jobs", "1", "-k", "topk/k-77", "--json", "report.json"
    with subprocess.Popen(
        [*COMMAND, *words],
        cwd=folder,
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        next(line for line in process.stdout if line.startswith("hanging"))
        process.send_signal(number)
        process.communicate(timeout=60)
        return process.returncode


def test_a_worker_that_hangs_does_not_outlive_a_killed_run(tmp_path):
    assert signalled_while_hanging(tmp_path, signal.SIGKILL) == -signal.SIGKILL


def test_an_interrupt_keeps_the_results_so_far(tmp_path):
    assert signalled_while_hanging(tmp_path, signal.SIGINT) == 130
    report = Report.read(tmp_path / "report.json")
    assert (report.error, [result.status for result in report.results]) == ("interrupted", ["failed", "not run"])


@pytest.fixture
def run_with(monkeypatch):
    """Runs the command on two cases, with these outcomes in place of the workers'."""
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def run(outcomes, *words):
        def results(_, tasks):
            for task, outcome in zip(tasks, outcomes, strict=False):
                if isinstance(outcome, BaseException):
                    raise outcome
                yield Result(*task, outcome)

        monkeypatch.setattr(runner.Runner, "run", results)
        return cli.main(["conformance", "--device", "cpu", "-k", "topk/k-*7", *map(str, words)])

    return run


@pytest.mark.parametrize(
    ("outcomes", "status"),
    [
        ([KeyboardInterrupt()], 130),
        ([Status.FAILED, KeyboardInterrupt()], 130),
        ([runner.RunnerError("no worker")], 2),
        ([Status.NOT_RUN] * 2, 2),
    ],
    ids=["at-once", "half-way", "broken", "nothing-ran"],
)
def test_an_earlier_result_goes_only_when_a_new_one_replaces_it(run_with, tmp_path, capsys, outcomes, status):
    paths = tmp_path / "report.json", tmp_path / "report.xml"
    words = "--json", paths[0], "--junit", paths[1]
    assert run_with([Status.PASSED] * 2, *words) == 0
    earlier = [path.read_text() for path in paths]
    assert run_with(outcomes, *words) == status
    assert [path.read_text() for path in paths] == earlier
    assert "report.partial.xml" in capsys.readouterr().err
    assert Report.read(tmp_path / "report.partial.json").results[0].ran == (outcomes[0] is Status.FAILED)
    assert run_with([Status.FAILED] * 2, *words) == 1
    assert all(path.read_text() != text for path, text in zip(paths, earlier, strict=True))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(("lost", "kept"), [("--json", "--junit"), ("--junit", "--json")])
@pytest.mark.parametrize(("outcome", "status"), [(Status.PASSED, 2), (Status.FAILED, 1)])
def test_a_file_that_cannot_be_written_costs_only_itself(run_with, tmp_path, capsys, lost, kept, outcome, status):
    assert run_with([outcome] * 2, lost, "/dev/full", kept, tmp_path / "other") == status
    out, error = capsys.readouterr()
    assert f"2 {outcome}" in out and "topk/k-77" in (tmp_path / "other").read_text()
    assert error == "portable-nsa: error: /dev/full: cannot be written: No space left on device\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_log_on_a_full_disk_costs_no_report(run_with, tmp_path):
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full), contextlib.redirect_stderr(full):
        assert run_with([Status.FAILED, Status.PASSED], "--json", tmp_path / "report.json") == 1
    assert [result.status for result in Report.read(tmp_path / "report.json").results] == ["failed", "passed"]


def test_junit_holds_any_message():
    markup = "a | <float> & __init__ ]]> \r \U0001f600"
    message, spelled = markup + "\uffff\ufffe\ud800\x00\x1b", markup + r"\uffff\ufffe\ud800\x00\x1b"
    results = [Result("auto", "a", status, message) for status in (Status.FAILED, Status.NOT_RUN)]
    root = ElementTree.fromstring(dataclasses.replace(REPORT, results=results, error=message).to_junit().encode())
    assert root.find(".//failure").text.startswith(spelled)
    assert all(root.find(f".//{tag}").get("message").endswith(spelled) for tag in ("failure", "skipped", "error"))


def test_a_worker_that_cannot_start_blames_no_case(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(runner, "_START_SECONDS", 0)
    assert cli.main(["conformance", "--device", "cpu", "-k", "topk/k-1", "--json", str(tmp_path / "report.json")]) == 2
    report = Report.read(tmp_path / "report.json")
    assert "could not start" in report.error
    assert report.error in capsys.readouterr().err
    assert [result.status for result in report.results] == [Status.NOT_RUN]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: out of memory")])
@pytest.mark.parametrize(
    ("size", "free", "status"),
    [
        (Size.SMALL, 1 << 20, "not run"),
        (Size.SMALL, 8 << 30, "failed"),
        (Size.MEDIUM, 8 << 30, "not run"),
        (Size.MEDIUM, 70 << 30, "failed"),
    ],
)
def test_a_full_card_is_not_the_kernels_fault(monkeypatch, error, size, free, status):
    monkeypatch.setattr(worker, "_free_bytes", lambda _: free)
    case = Case("topk/hungry", ("topk",), mock.Mock(side_effect=error), size)
    assert worker.judge(case, torch.device("cpu"), "reference").status == status


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-k", "nothing-like-it"], "no case matches 'nothing-like-it'; --list"),
        (["-k", "serving"], "left out by --level"),
        (["--kernels", "portabel"], "expected one of 'auto', 'native'"),
        (["--kernels", "reference,"], "got ''"),
        (["--model", "glm-4"], "--model: expected deepseek-v3.2, glm-5"),
        (["--model", "glm-5", "--tp", "3"], "tp: expected a divisor"),
        (["--model", "glm-5.3-flash"], "cannot be refitted to pool=4. `-k models/`"),
        (["--page-size", "0"], "--page-size: expected"),
        (["--page-size", "7", "--index-format", "fp8_preshuffled"], "divisible by 16"),
        (["--tp", "8", "-k", "attend/5-heads"], "has a geometry of its own"),
        (["--device", "tpu"], "device: expected"),
        (["--jobs", "0"], "--jobs: expected an integer of at least 1"),
        (["--timeout", "nan"], "--timeout: expected a positive"),
        (["--json", "no/such/folder/report.json"], "cannot be written"),
        (["--json", "same", "--junit", "./same"], "another file"),
    ],
)
def test_bad_options_get_one_line(words, message, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert cli.main(["conformance", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_list_names_the_operations(capsys):
    assert cli.main(["conformance", "--list", "-k", "select/real-k"]) == 0
    assert capsys.readouterr().out.split() == ["select/real-k", "score", "topk"]


REPORT = Report("cpu", {"arch": "cpu"}, None, "2026-01-01T00:00:00+00:00", results=[Result("auto", "a", Status.PASSED)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_reads_back_with_fields_that_came_later(tmp_path, encoding):
    record = json.loads(REPORT.to_json()) | {"added later": 1}
    (tmp_path / "report.json").write_text(json.dumps(record), encoding=encoding)
    assert Report.read(tmp_path / "report.json") == REPORT


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "expected a report of version 1, got 2"),
        ({"format": "portable-nsa-info"}, "not a conformance report"),
        ({"results": [{"kernels": "auto", "case": "a", "status": "fine"}]}, "damaged.*'fine'"),
        ({"results": None}, "damaged"),
        ({"surveys": {"auto": {"operations": [1]}}}, "damaged.*survey"),
        ({"surveys": []}, "damaged"),
        ({"seconds": "1"}, "damaged.*'seconds'"),
        ({"seconds": 10**400}, "damaged"),
        ({"environment": {"device": 5}}, "damaged.*'device'"),
        ({"environment": []}, "damaged.*'environment'"),
    ],
)
def test_a_bad_report_is_refused_by_name(tmp_path, change, message):
    (tmp_path / "report.json").write_text(json.dumps(json.loads(REPORT.to_json()) | change))
    with pytest.raises(InputError, match=f"report.json: .*{message}"):
        Report.read(tmp_path / "report.json")
