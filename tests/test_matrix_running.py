"""The CI matrix runs its targets, and never passes one that did not run."""

import contextlib
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.matrix import FAILED, LISTED, PASSED, report, runner

from ci import running
from portable_nsa.conformance.report import Report, Status

PASSES = """open(sys.argv[1], "w").write('<testsuite><testcase name="a"/></testsuite>')"""


@pytest.fixture
def run_matrix(tmp_path, capsys):
    return runner(tmp_path, capsys)


def script(folder, name, code, placeholder="{junit}", more=""):
    """A target that runs `code`, with the path of its report in sys.argv[1]."""
    (folder / f"{name}.py").write_text(f"import os, subprocess, sys, time\n{textwrap.dedent(code)}")
    return f'[targets.{name}]\nvendor = "{name}"\ncommands = ["{folder / name}.py {placeholder}"]\n{more}\n'


def test_a_target_that_cannot_run_here_never_passes(run_matrix, tmp_path):
    listed = (
        '[targets.card]\nvendor = "nvidia"\ncard = "Z9000"\n'
        + script(tmp_path, "library", "", more='modules = ["no_such_library"]')
        + script(tmp_path, "declines", "print('needs a compiler\\n'); sys.exit(77)")
    )
    output = run_matrix(listed)
    assert set(output.results.values()) == {"not run"}
    notes = [row["note"] for row in output.rows.values()]
    assert notes == ["no Z9000 here", "no_such_library is not installed", "needs a compiler"]
    assert (output.status, output.findings) == (2, {"No target ran.": []})


def test_a_target_that_was_named_must_run_even_beside_one_that_passed(run_matrix, tmp_path):
    listed = '[targets.card]\nvendor = "nvidia"\ncard = "Z9000"\n' + script(tmp_path, "fine", PASSES)
    output = run_matrix(listed, "fine", "card")
    assert (output.results, output.status) == ({"fine": "passed", "card": "not run"}, 2)
    assert run_matrix(listed).status == 0


def test_a_command_that_cannot_run_leaves_a_note_and_the_next_still_runs(run_matrix, tmp_path):
    script(tmp_path, "first", "print('no Triton 3.9'); sys.exit(77)")
    listed = script(tmp_path, "both", PASSES).replace("commands = [", f'commands = ["{tmp_path}/first.py {{junit}}", ')
    row = run_matrix(listed).rows["both"]
    assert (row["passed"], row["not run"]) == ("1", "1") and row["note"].endswith("in part: no Triton 3.9")
    assert row["result"] == "passed in part"


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ('card = "H200"', ["NVIDIA GH200", "NVIDIA H200 NVL"]),
        ('card = "MI355X"\narch = "gfx950"', ["AMD Radeon Graphics"] * 2),
    ],
    ids=["by-name", "nameless"],
)
def test_a_cards_target_gets_that_cards_device(run_matrix, tmp_path, monkeypatch, fields, names):
    arches = "gfx1036", "gfx950:sramecc+:xnack-"
    cards = [SimpleNamespace(name=name, gcnArchName=arch) for name, arch in zip(names, arches, strict=True)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    listed = script(tmp_path, "card", "print(sys.argv[2]); sys.exit(77)", "{json} {device}", fields)
    assert run_matrix(listed).rows["card"]["note"] == "cuda:1"


def test_a_command_without_a_verdict_is_an_infrastructure_error(run_matrix, tmp_path):
    mislabelled = f"open(sys.argv[1], 'w').write({report(None, {'a': PASSED}, evidence='cpu').to_json()!r})"
    output = run_matrix(
        script(tmp_path, "silent", "")
        + script(tmp_path, "crashes", "import no_such_library")
        + script(tmp_path, "dies-later", f"{PASSES}; sys.exit(1)")
        + script(tmp_path, "empty", "open(sys.argv[1], 'w').write('<testsuite/>')")
        + script(tmp_path, "mislabelled", mislabelled, "{json}")
        + script(tmp_path, "fine", PASSES)
    )
    broken = ["silent", "crashes", "dies-later", "empty", "mislabelled"]
    assert output.results == dict.fromkeys(broken, "error") | {"fine": "passed"}
    assert (output.status, output.findings) == (2, {"Infrastructure error": broken})
    assert "No module named 'no_such_library'" in output.text


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_target_past_its_limit_is_stopped_with_its_children(run_matrix, tmp_path):
    code = "print(subprocess.Popen(['sleep', '600']).pid); time.sleep(600)"
    output = run_matrix(script(tmp_path, "hangs", code, more="minutes = 0.05"))
    assert "was stopped after 0.05 minutes" in output.text
    child = Path("/proc", output.errors.split()[1], "cmdline")
    assert not child.exists() or not child.read_bytes()  # a zombie has none


def test_an_interrupt_keeps_the_earlier_reports(run_matrix, tmp_path, monkeypatch):
    listed = script(tmp_path, "first", PASSES) + script(tmp_path, "second", PASSES)
    run_matrix(listed)
    earlier = {path: path.read_text() for path in (tmp_path / "out").iterdir()}
    monkeypatch.setattr(running, "_execute", mock.Mock(side_effect=KeyboardInterrupt))
    assert run_matrix(listed).status == 130
    assert {path: path.read_text() for path in (tmp_path / "out").iterdir()} == earlier and len(earlier) == 2


@pytest.mark.parametrize(("code", "now", "merged"), [("sys.exit(77)", "not run", "passed"), ("", "error", "error")])
def test_a_run_without_results_keeps_the_earlier_ones(run_matrix, tmp_path, code, now, merged):
    run_matrix(script(tmp_path, "one", PASSES))
    earlier = Report.read(tmp_path / "out/one.json")
    listed = script(tmp_path, "one", code)
    assert run_matrix(listed).results == {"one": now}
    assert Report.read(tmp_path / "out/one.json") == earlier
    assert run_matrix(listed, "--merge", str(tmp_path / "out")).results == {"one": merged}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_costs_only_what_goes_there(run_matrix, tmp_path):
    listed = script(tmp_path, "first", PASSES) + script(tmp_path, "second", PASSES)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/first.json").symlink_to("/dev/full")
    output = run_matrix(listed)
    assert (output.status, output.findings) == (2, {"Infrastructure error": ["first"]})
    assert set(output.results.values()) == {"passed"} and Report.read(tmp_path / "out/second.json").results
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        output = run_matrix(listed, "second")
    assert output.status == 2 and "standard output: cannot be written" in output.errors.splitlines()[-1]


@pytest.mark.parametrize(("test", "more"), [("a[flashmla-attend/tree]", ""), ("a", 'mocks = ["*::a"]')])
def test_a_target_that_ran_only_mocks_has_not_passed(run_matrix, tmp_path, test, more):
    output = run_matrix(script(tmp_path, "vendor", PASSES.replace('"a"', f'"{test}"'), more=more), "vendor")
    assert [output.rows["vendor"][column] for column in ("passed", "mocked")] == ["0", "1"]
    assert (output.results["vendor"], output.status) == ("too little tested", 2)


def test_pytests_outcomes_become_results(run_matrix, tmp_path):
    tests = """
        import os, pytest

        @pytest.mark.parametrize("name", ["aiter-fp8-attend/fp8-8-heads"])
        def test_case(name): assert 1 == 2
        def test_environment(): assert os.environ["ARCH"] == "gfx950" and "TRITON_INTERPRET" not in os.environ
        def test_objects(): pytest.skip("unsupported: no fnuz")
        def test_lacks(): pytest.skip("no aiter")
    """
    (tmp_path / "test_some.py").write_text(textwrap.dedent(tests))
    listed = f"""
        [targets.emulated]
        vendor = "amd"
        evidence = "emulated"
        environment = {{ ARCH = "gfx950", PYTEST_DISABLE_PLUGIN_AUTOLOAD = "1" }}
        commands = ["-m pytest -p no:cacheprovider {tmp_path / "test_some.py"} --junitxml {{junit}}"]
    """
    output = run_matrix(listed, "emulated")
    written = Report.read(tmp_path / "out/emulated.json")
    assert [(result.kernels, result.case, result.status, result.message) for result in written.results] == [
        ("aiter-fp8", "attend/fp8-8-heads", FAILED, "assert 1 == 2"),
        ("", "test_some::test_environment", PASSED, ""),
        ("", "test_some::test_objects", Status.UNSUPPORTED, "no fnuz"),
        ("", "test_some::test_lacks", Status.NOT_RUN, "no aiter"),
    ]
    assert (output.status, written.target, written.evidence, written.error) == (1, "emulated", "emulated", None)
    assert "repeat: ARCH=gfx950 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest" in output.text
    assert run_matrix(listed, "--merge", str(tmp_path / "out")).text == output.text


@pytest.mark.parametrize(
    ("listed", "words", "message"),
    [
        (LISTED, ["h10"], "TARGET: expected one of 'cpu', 'h100'"),
        ("[targets", [], "cannot be read"),
        ("[target.cpu]", [], "got [target]"),
        ("[targets.cpu]", [], "targets.cpu: missing 1 required positional argument: 'vendor'"),
        ('[targets.cpu]\nvendor = "cpu"\nminute = 1', [], "unexpected keyword argument 'minute'"),
        ('[targets.cpu]\nvendor = "cpu"\ncommands = ["-m pytest"]', [], "each write {json} or {junit}"),
        ('[[known]]\ntarget = "*"\nkernels = "*"\ncase = "*"', [], "'reason'"),
    ],
)
def test_bad_input_gets_one_line(run_matrix, listed, words, message):
    output = run_matrix(listed, *words)
    (line,) = output.errors.splitlines()
    assert message in line
    assert output.status == 2
