"""The CI matrix merges reports, sorts their failures, and shows them."""

import dataclasses
import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support.matrix import FAILED, LISTED, PASSED, Output, report, runner

from ci import matrix
from portable_nsa import cli
from portable_nsa.conformance.cases import CASES
from portable_nsa.conformance.coverage import PARTS
from portable_nsa.conformance.report import Result, Status, Survey

RELEASED = Path(__file__).parent / "released"


def known(target, case):
    return f'[[known]]\ntarget = "{target}"\nkernels = "*"\ncase = "{case}"\nreason = "a driver bug"\n'


@pytest.fixture
def run_matrix(tmp_path, capsys):
    return runner(tmp_path, capsys)


@pytest.fixture
def merge(tmp_path, run_matrix):
    def saved(name, reports):
        for number, each in enumerate(reports):
            folder = tmp_path / name / str(number)
            folder.mkdir(parents=True)
            (folder / "report.json").write_text(each if isinstance(each, str) else each.to_json())
        return str(tmp_path / name)

    def run(*reports, listed=LISTED, required=(), baseline=()):
        words = ["--baseline", saved("baseline", baseline)] if baseline else []
        words += ["--html", str(tmp_path / "matrix.html")]
        return run_matrix(listed, *required, "--merge", saved("reports", reports), *words)

    return run


def test_failures_are_sorted_by_what_they_point_to(merge):
    output = merge(
        report("cpu", {"split": FAILED, "fnuz": PASSED, "ties": PASSED, "fine": PASSED, "graph": Status.NOT_RUN}),
        report("h100", {"split": FAILED, "fnuz": PASSED, "ties": FAILED, "fine": PASSED, "graph": FAILED}),
        report("mi355x", {"split": FAILED, "fnuz": FAILED, "ties": FAILED, "graph": Status.UNSUPPORTED}),
    )
    assert output.findings == {
        "Shared code": ["split on cpu (native), h100 (native), mi355x (native)"],
        "One vendor": ["fnuz on mi355x (native)"],
        "Several vendors": ["ties on h100 (native), mi355x (native)"],
        "Not run by another vendor": ["graph on h100 (native)"],
    }
    assert output.results == {"cpu": "failed", "h100": "failed", "h200": "not run", "mi355x": "failed"}
    assert [output.rows["mi355x"][status] for status in Status] == ["0", "3", "1", "0"]
    assert output.status == 1


def test_cases_that_fail_alike_are_listed_once(merge):
    output = merge(report("h100", dict.fromkeys("abc", FAILED)), report("cpu", dict.fromkeys("abc", PASSED)))
    assert output.findings == {"One vendor": ["a and 2 more on h100 (native)"]}


def test_two_cards_of_one_vendor_do_not_make_a_fault_shared(merge):
    output = merge(report("h100", {"a": FAILED}), report("h200", {"a": FAILED}), report("cpu", {"a": PASSED}))
    assert output.findings == {"One vendor": ["a on h100 (native), h200 (native)"]}


def test_a_known_failure_is_excused_only_where_it_is_listed(merge):
    output = merge(report("h100", {"a": FAILED}), report("h200", {"a": FAILED}), listed=LISTED + known("h100", "a"))
    assert (output.results["h100"], output.results["h200"], output.status) == ("known failures", "failed", 1)
    assert output.findings["Known failure"] == ["a on h100 (native)"]


@pytest.mark.parametrize(
    ("status", "headings", "exit_status"),
    [(FAILED, ["Known failure"], 0), (PASSED, ["Known failure that now passes"], 1), (Status.NOT_RUN, [], 0)],
)
def test_a_known_failure_is_flagged_once_it_passes(merge, status, headings, exit_status):
    output = merge(report("h100", {"topk/ties": status, "b": PASSED}), listed=LISTED + known("h*", "topk/*"))
    assert (list(output.findings), output.status) == (headings, exit_status)


def test_a_broken_run_or_report_blames_no_kernel(merge):
    output = merge(report("cpu", {"a": PASSED}), report("h100", {}, error="no driver"), '{"form', required=["h200"])
    assert output.findings == {"Infrastructure error": ["h100", "report.json", "h200"]}
    assert (output.results["cpu"], output.results["h100"], output.status) == ("passed", "error", 2)


def test_the_later_report_wins_but_never_one_from_a_machine_without_the_card(merge):
    output = merge(
        report("h100", {"a": PASSED}, started="2026-01-02"),
        report("h100", {"a": FAILED}, started="2026-01-01"),
        report("h100", {"h100": Status.NOT_RUN}, started="2026-01-03"),
        report("cpu", {"a": PASSED}, commit="def"),
    )
    assert (output.results["h100"], output.status) == ("passed", 0)
    assert "different commits: cpu def, h100 abc" in output.text


@pytest.mark.parametrize("later", [{"b": PASSED}, {"a": Status.NOT_RUN, "b": PASSED}], ids=["left-out", "not-run"])
def test_a_later_report_clears_only_the_failures_that_it_ran_again(merge, later):
    output = merge(report("h100", {"a": FAILED, "b": FAILED}), report("h100", later, started="2026-01-02"))
    assert (output.results["h100"], output.status) == ("failed", 1)
    assert output.findings == {"Not run by another vendor": ["a on h100 (native)"]}
    assert [output.rows["h100"][status] for status in Status] == ["1", "1", "0", "0"]


def test_plain_reports_find_their_rows_and_show_their_scope(merge):
    output = merge(
        report(None, {"a": FAILED}, environment={"device": "AMD Instinct MI355X", "hip": "7.0"}, level="quick"),
        report(None, {"a": PASSED}, environment={"device": "NVIDIA GH200 480GB"}, pattern="a"),
    )
    assert output.rows["mi355x"]["note"] == "AMD Instinct MI355X, quick level"
    assert output.rows["NVIDIA GH200 480GB"]["note"].endswith("only a")
    assert (output.results["h200"], list(output.findings)) == ("not run", ["One vendor"])


ATTEND = [name for name, case in CASES.items() if "attend" in case.operations]
LATER = {"started": "2026-01-02"}


def suite(target="h100", cases=CASES, operations=PARTS, choices=None, **fields):
    """A run of the whole suite in which `cases` passed."""
    statuses = {name: PASSED if name in cases else Status.UNSUPPORTED for name in CASES}
    return report(target, statuses, surveys={"native": Survey(list(operations), None, choices or {})}, **fields)


def test_a_row_names_its_kernels_and_their_coverage(merge):
    output = merge(suite(), suite("h200", set(ATTEND) - {"attend/decode"}, ["attend"]), required=["h100"])
    parts, attend = sum(map(len, PARTS.values())), len(PARTS["attend"])
    cells = [output.rows[name]["kernels (parts exercised)"] for name in ("h100", "h200")]
    assert cells == [f"native ({parts}/{parts})", f"native ({attend - 1}/{attend})"]
    assert (output.results["h100"], output.results["h200"], output.status) == ("passed", "passed", 0)


@pytest.mark.parametrize("left", [["attend/77-picks"], []], ids=["one-case", "none"])
@pytest.mark.parametrize("as_baseline", [False, True])
def test_coverage_that_collapses_is_a_regression(merge, left, as_baseline):
    before, now = suite(cases=ATTEND, operations=["attend"]), suite(cases=left, operations=["attend"], **LATER)
    output = merge(now, baseline=[before]) if as_baseline else merge(before, now)
    assert (output.results["h100"], output.status) == ("regressed", 1)
    assert f"Regression ({len(ATTEND) - len(left)}):" in output.text
    assert "passed before, and now is unsupported" in output.text


def test_a_sliver_is_flagged_without_a_baseline(merge):
    output = merge(suite(cases=["attend/77-picks"], operations=["attend"]))
    assert (output.results["h100"], output.status) == ("too little tested", 2)
    assert "not exercised: attend (padding, every pick, picks to ignore, extreme values)" in output.text


@pytest.mark.parametrize(
    "only",
    [
        report("h100", {"topk/ties": PASSED}, pattern="topk/ties"),
        report("h100", {"a": PASSED}),
        suite(cases=ATTEND, operations=["attend"]),
    ],
    ids=["one-case", "no-case-of-the-suite", "one-operation"],
)
def test_part_of_the_suite_does_not_satisfy_a_required_target(merge, only):
    output = merge(only, required=["h100"])
    assert (output.results["h100"], output.status) == ("too little tested", 2)


def test_runs_of_one_commit_add_up(merge):
    whole = suite()
    halves = [dataclasses.replace(whole, results=whole.results[half::2], pattern=str(half)) for half in (0, 1)]
    output = merge(*halves, required=["h100"])
    assert (output.results["h100"], output.rows["h100"]["passed"], output.status) == ("passed", str(len(CASES)), 0)


def test_a_pass_of_another_commit_does_not_stand_in(merge):
    output = merge(report("h100", {"a": PASSED, "b": PASSED}), report("h100", {"b": PASSED}, commit="def", **LATER))
    assert (output.rows["h100"]["passed"], output.findings) == ("1", {"Regression": ["a on h100 (native)"]})


def test_a_run_at_another_geometry_clears_no_failure(merge):
    other = report("h100", {}, **LATER)
    other.results.append(Result("native", "a", PASSED, geometry="glm-5, TP 1"))
    row = merge(report("h100", {"a": FAILED}), other).rows["h100"]
    assert (row["result"], row["passed"], row["note"]) == ("failed", "1", "at glm-5, TP 1")


@pytest.mark.parametrize(("required", "status"), [([], 1), (["h100"], 0)])
def test_a_target_that_the_baseline_has_must_come_again_unless_others_are_named(merge, required, status):
    output = merge(suite(), baseline=[suite(), suite("h200")], required=required)
    assert (output.results["h200"], output.status) == ("regressed" if status else "not run", status)


def test_a_known_entry_excuses_a_regression(merge):
    before, now = report("h100", {"a": PASSED, "b": PASSED}), report("h100", {"b": PASSED})
    output = merge(now, baseline=[before], listed=LISTED + known("h100", "a"))
    assert (output.findings, output.status) == ({"Known failure": ["a on h100 (native)"]}, 0)


@pytest.mark.parametrize(
    ("old", "new", "measured", "flagged"),
    [
        ("hopper cuda", "cuda", False, "now goes to cuda, as hopper no longer serves it"),
        ("hopper cuda", "cuda", True, "now goes to cuda, as hopper no longer serves it"),
        ("cuda", "", False, "now goes to no provider"),
        ("hopper cuda", "cuda hopper", False, "now goes to cuda, which it outranked"),
        ("hopper cuda", "cuda hopper", True, None),
        ("cuda", "hopper cuda", False, None),
        ("hopper cuda", "hopper", False, None),
    ],
)
def test_a_stage_that_falls_to_a_slower_provider_is_a_regression(merge, old, new, measured, flagged):
    before, now = (suite(choices={"decode/attend": able.split()}) for able in (old, new))
    now.surveys["native"].measured.extend(["decode/attend"] * measured)
    output = merge(now, baseline=[before])
    assert output.findings == ({"Regression": ["choice/decode/attend on h100 (native)"]} if flagged else {})
    assert output.status == bool(flagged) and (flagged or "") in output.text


def benchmark(ours=1, peers=1, device="NVIDIA H100 80GB HBM3", attend="hopper"):
    """The released report of one row, with its times scaled."""
    record = json.loads((RELEASED / "bench-h100.json").read_text())
    (row,), record["environment"]["device"] = record["rows"], device
    for result, factor in ((row["results"]["native"], ours), (row["peers"], peers)):
        result["us"] = {name: time * factor for name, time in result["us"].items()}
    row["results"]["native"]["providers"]["attend"] = attend
    row["peers"] = row["peers"] if peers else None
    return json.dumps(record)


@pytest.mark.parametrize(
    ("changes", "flagged"),
    [
        ({"ours": 1.1}, "bench/1 on"),
        ({"peers": 0.9}, "bench/1 on"),
        ({"peers": 0}, "bench/1 on"),
        ({"ours": 2, "peers": 2, "attend": "cuda"}, "bench/1/attend on"),
        ({"ours": 1.02}, None),
        ({"ours": 1.3, "peers": 1.3}, None),
        ({"ours": 0.9, "attend": "flashmla"}, None),
        ({"ours": 2, "device": "NVIDIA H200"}, None),
    ],
    ids=str,
)
def test_a_benchmark_row_is_flagged_if_it_has_slowed_against_its_peers(merge, changes, flagged):
    output = merge(benchmark(**changes), baseline=[benchmark()])
    assert output.findings == ({"Regression": [f"{flagged} h100 (native)"]} if flagged else {})
    assert output.status == bool(flagged)


@pytest.mark.parametrize("text", ['"rows": [{', '"version": 1', '"total": '])
def test_a_damaged_benchmark_is_an_infrastructure_error(merge, text):
    damage = {'"rows": [{': '"rows": [1, {', '"version": 1': '"version": 2', '"total": ': '"total": -'}[text]
    output = merge(suite(), benchmark().replace(text, damage))
    assert (output.findings, output.status) == ({"Infrastructure error": ["report.json"]}, 2)


def test_a_vendors_library_on_a_cpu_is_a_mock_and_vouches_for_nothing(merge):
    mocked = report("cpu", {}, evidence="cpu")
    mocked.results.append(Result("flashmla", "a", PASSED))
    output = merge(mocked, report("h100", {"a": FAILED}))
    assert [output.rows["cpu"][column] for column in ("result", "passed", "mocked")] == ["only mocks", "0", "1"]
    assert list(output.findings) == ["Not run by another vendor"]


def as_released(whole):
    """With only the fields and the cases that the first release had."""
    record, old = json.loads(whole.to_json()), json.loads((RELEASED / "conformance.json").read_text())
    results = [each for each in record["results"] if "every-pick" not in each["case"]]
    record["results"] = [{name: each[name] for name in old["results"][0]} for each in results]
    return json.dumps({name: record[name] for name in old})


def test_released_reports_merge_whole_and_serve_as_a_baseline(merge):
    old = as_released(suite())
    reports = (RELEASED / "conformance.json").read_text(), old, suite("h200")
    output = merge(*reports, baseline=[as_released(suite("h200"))], required=["h100", "h200"])
    assert [output.results[name] for name in ("cpu", "h100", "h200")] == ["passed in part", "passed", "passed"]
    assert (output.rows["cpu"]["passed"], output.status) == ("1", 0)
    assert output.rows["h100"]["passed"] == str(len(json.loads(old)["results"]))


@pytest.mark.parametrize(("card", "status"), [("B200", 0), ("H100", 2)])
def test_the_installed_command_needs_no_targets_file(tmp_path, capsys, card, status):
    own = suite(None, ATTEND, ["attend"], environment={"device": "NVIDIA B200"})
    (tmp_path / "own.json").write_text(own.to_json())
    output = Output(cli.main(["matrix", str(tmp_path), "--require", card]), capsys.readouterr())
    assert (output.results[card], output.status) == ("not run" if status else "passed", status)


def test_a_baseline_that_is_missing_or_empty_is_an_error(merge, run_matrix, tmp_path):
    merge(suite())
    (tmp_path / "empty").mkdir()
    for name in ("empty", "missing"):
        output = run_matrix(LISTED, "--merge", str(tmp_path / "reports"), "--baseline", str(tmp_path / name))
        assert (list(output.findings), output.status) == (["Infrastructure error"], 2)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_shows_each_failure_as_text_and_loads_nothing(merge, tmp_path):
    text = '"></pre><script src=x></script><img src=x> &amp; \ud800'
    failing = report(text, {"attend/tree": PASSED}, commit=text, pattern=text)
    failing.results += [
        Result(text, text, FAILED, f"{text}\n{n}", repeat=f"again {n} {text}", geometry=n) for n in "12"
    ]
    merge(failing, report("h100", {"attend/tree": PASSED}), baseline=[report("h100", {"attend/gone": PASSED})])
    page, shown = Page(tmp_path / "matrix.html"), text.replace("\ud800", r"\ud800")
    assert {f"{shown}\n1", f"{shown}\n2", f"again 1 {shown}", f"again 2 {shown}", "attend/gone"} <= set(page.texts)
    assert not [tag for tag, attributes in page.elements if tag in ("script", "img", "link") or "src" in attributes]
    links = [attributes["href"] for _, attributes in page.elements if "href" in attributes]
    assert links == [f"#{attributes['id']}" for tag, attributes in page.elements if tag == "section"] and links
    titles = [attributes.get("title") for tag, attributes in page.elements if tag == "td"]
    assert titles.count("passed") == 2 and "regressed: passed before, and now is not in the report" in titles


@pytest.mark.parametrize(
    "text",
    [
        "a | b",
        r"a \| b",
        "<float>",
        "__init__",
        "`a` ``` b",
        "a *b* ~~c~~ &amp; [d](e)",
        "# a",
        "1. a",
        "a\uffff\ud800",
    ],
)
def test_messages_stay_text_in_markdown(tmp_path, capsys, text):
    reports = [
        report("h100", {}, commit=text, error=f"{text}\n\n```\n{text}"),
        report("h200", {}),
        report("cpu", {}),
    ]
    reports[1].results.append(Result("", "h200", Status.NOT_RUN, text))
    reports[2].results.append(Result("", text, FAILED, text, repeat=text))
    for each in reports:
        (tmp_path / f"{each.target}.json").write_text(each.to_json())
    assert matrix.main(["--merge", str(tmp_path)]) == 1
    html = MarkdownIt().enable(["table", "strikethrough"]).render(capsys.readouterr().out)
    page, shown = ElementTree.fromstring(f"<body>{html}</body>"), text.encode("ascii", "backslashreplace").decode()
    rows = {row[0].text: "".join(row[-1].itertext()) for row in page.iter("tr")}
    assert rows["h200"] == shown
    assert [code.text for code in page.iterfind(".//pre/code")] == [
        f"{shown}\nrepeat: {shown}\n",
        f"{shown}\n\n```\n{shown}\n",
    ]
    assert "".join(page.find(".//li").itertext()).startswith(f"{shown} on cpu")
    assert "".join(page[-1].itertext()).endswith(f"h100 {shown}")
