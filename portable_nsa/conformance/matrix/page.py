"""The matrix as one HTML page, which loads nothing and has no script. It is built as a tree, so messages stay text."""

import re
from xml.etree.ElementTree import Element, SubElement, tostring

from ..report import Result, Status, printable
from . import triage
from .triage import Kind
from .verdicts import COLUMNS, Matrix

_TITLE = "portable-nsa matrix"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
# A cell's mark and its class, by what became of the case.
_MARKS = {
    "passed": ("✓", "good"),
    "failed": ("✗", "bad"),
    "regressed": ("↓", "bad"),
    "unsupported": ("\N{EN DASH}", "idle"),
    "not run": ("○", "idle"),
    "mocked": ("m", "partial"),
}
_VERDICTS = {"passed": "good", "not run": "idle", "timed": "idle", "failed": "bad", "error": "bad"}
_STYLE = """
:root { color-scheme: light dark; --line: #8885; --good: #2da44e30; --bad: #e5484d48; --partial: #d4a72c40 }
body { font: 14px/1.45 system-ui, sans-serif; margin: 1.5rem auto; padding: 0 1rem; max-width: 84rem }
h2 { margin-top: 2rem } h3, h4 { margin: 1rem 0 .3rem; overflow-wrap: anywhere }
table { border-collapse: collapse; margin: .5rem 0 } .wide { overflow: auto; max-height: 85vh }
th, td { border: 1px solid var(--line); padding: .15rem .5rem; text-align: left }
thead { position: sticky; top: 0; background: Canvas } tbody tr:hover { background: #8882 }
.number { text-align: right } .verdict, .targets th { white-space: nowrap } .cases td { text-align: center }
.cases tbody th { font-weight: normal; white-space: nowrap; min-width: 22rem }
.cases a { display: block; color: inherit }
.good { background: var(--good) } .bad { background: var(--bad) } .partial { background: var(--partial) }
.idle { color: GrayText } .key span { padding: .1rem .5rem; margin-right: .3rem; white-space: nowrap }
pre { background: #8882; padding: .5rem; margin: .3rem 0; white-space: pre-wrap; overflow-wrap: anywhere }
.repeat { user-select: all } summary { cursor: pointer; padding: .15rem 0 } :target { outline: 2px solid #e5484d }
"""

_Column = tuple[str, str]  # a target and its kernels


def html(matrix: Matrix) -> str:
    root = Element("html", lang="en")
    head, body = SubElement(root, "head"), SubElement(root, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY})
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "title", _TITLE)
    _add(head, "style", _STYLE)
    _add(body, "h1", _TITLE)
    _targets(body, matrix)
    _findings(body, matrix)
    results = [(row.name, result) for row in matrix.rows if row.report for result in row.report.results]
    failures = [(name, result) for name, result in results if result.status is Status.FAILED]
    anchors = {(name, result): f"failure-{number}" for number, (name, result) in enumerate(failures)}
    _coverage(body, matrix)
    _cases(body, matrix, [(name, result) for name, result in results if result.ran or result.case != name], anchors)
    _failures(body, anchors)
    return printable(f"<!doctype html>\n{tostring(root, encoding='unicode', method='html')}\n")


def _add(parent: Element, tag: str, text: str = "", style: str = "", **attributes: str) -> Element:
    element = SubElement(parent, tag, attributes | ({"class": style} if style else {}))
    element.text = text
    return element


def _table(parent: Element, style: str) -> tuple[Element, Element]:
    table = _add(_add(parent, "div", style="wide"), "table", style=style)
    return _add(table, "thead"), _add(table, "tbody")


def _targets(body: Element, matrix: Matrix) -> None:
    head, rows = _table(body, "targets")
    titles = _add(head, "tr")
    for column in COLUMNS:
        _add(titles, "th", column)
    for row in matrix.rows:
        line, (name, verdict, *cells) = _add(rows, "tr"), row.cells()
        _add(line, "th", name)
        flagged = any(each.target == name and each.kind is not Kind.KNOWN for each in matrix.findings)
        _add(line, "td", verdict, f"verdict {'bad' if flagged else _VERDICTS.get(verdict, 'partial')}")
        for cell in cells:
            _add(line, "td", cell, "number" * cell.isdecimal())
    if matrix.commits:
        _add(body, "p", f"The reports are of different commits: {matrix.commits}", "partial")
    if not matrix.ran:
        _add(body, "p", "No target ran.", "bad")


def _findings(body: Element, matrix: Matrix) -> None:
    if matrix.findings:
        _add(body, "h2", "Findings")
    for kind in Kind:
        if causes := triage.by_cause(matrix.findings, kind):
            _add(body, "h3", f"{kind} ({sum(map(len, causes))})")
        for cause in causes:
            if len(cause) == 1:
                _add(body, "div", triage.heading(cause))
            else:
                details = _add(body, "details")
                _add(details, "summary", triage.heading(cause))
                _add(details, "p", ", ".join(finding.subject for finding in cause))
            _add(body, "pre", cause[0].detail)


def _coverage(body: Element, matrix: Matrix) -> None:
    _add(body, "h2", "Parts of the contract")
    for row in matrix.rows:
        for each in row.coverage:
            if row.report and each.parts:
                details = _add(body, "details")
                _add(details, "summary", f"{row.name}, {each.kernels}: {each.fraction}")
                lines, survey = _add(details, "ul"), row.report.surveys.get(each.kernels)
                found = [f"cases to which it objects ran at {survey.geometry}"] if survey and survey.geometry else []
                for line in (*found, *each.lines()):
                    _add(lines, "li", line)


def _cases(
    body: Element, matrix: Matrix, results: list[tuple[str, Result]], anchors: dict[tuple[str, Result], str]
) -> None:
    """A table for each group of cases, with the targets that know that group. It is open if it needs attention."""
    _add(body, "h2", "Cases")
    key = _add(body, "p", style="key")
    for state, (mark, style) in _MARKS.items():
        _add(key, "span", f"{mark} {state}", style).tail = " "
    lost = {(name, result.key): result for name, result in matrix.regressed_cases}
    groups: dict[str, dict[str, dict[_Column, Result]]] = {}
    for name, result in (*results, *matrix.regressed_cases):
        cases = groups.setdefault(re.split("/|::", result.case)[0], {})
        cases.setdefault(_label(result), {})[name, result.kernels] = result
    for group, cases in groups.items():
        details = _add(body, "details")
        summary, troubled = _add(details, "summary"), 0
        present = dict.fromkeys(column for cells in cases.values() for column in cells)
        columns = [column for row in matrix.rows for column in present if column[0] == row.name]
        rows = _grid(details, columns)
        for label, cells in cases.items():
            line, states = _add(rows, "tr"), set()
            _add(line, "th", label)
            for column in columns:
                if (found := cells.get(column)) is None:
                    _add(line, "td")
                    continue
                state = "mocked" if found.mocked and found.status is Status.PASSED else found.status.value
                states.add(state := "regressed" if (column[0], found.key) in lost else state)
                _cell(line, state, found, anchors.get((column[0], found)))
            if states & {"failed", "regressed"}:  # these go first
                rows.remove(line)
                rows.insert(troubled, line)
                troubled += 1
        summary.text = f"{group}: {len(cases)}" + (f", of which {troubled} failed or regressed" if troubled else "")
        if troubled:
            details.set("open", "")


def _grid(parent: Element, columns: list[_Column]) -> Element:
    head, rows = _table(parent, "cases")
    targets, kernels, names = _add(head, "tr"), _add(head, "tr"), [name for name, _ in columns]
    _add(targets, "th", "case", rowspan="2")
    for name in dict.fromkeys(names):
        _add(targets, "th", name, colspan=str(names.count(name)))
    for _, provider in columns:
        _add(kernels, "th", provider)
    return rows


def _cell(line: Element, state: str, result: Result, anchor: str | None) -> None:
    (mark, style), reason = _MARKS[state], result.message.partition("\n")[0]
    cell = _add(line, "td", "" if anchor else mark, style, title=f"{state}: {reason}" if reason else state)
    if anchor:
        _add(cell, "a", mark, href=f"#{anchor}")


def _failures(body: Element, anchors: dict[tuple[str, Result], str]) -> None:
    if anchors:
        _add(body, "h2", f"Failures ({len(anchors)})")
    for (name, result), anchor in anchors.items():
        section = _add(body, "section", id=anchor)
        _add(section, "h4", f"{_label(result)} on {name}" + (f" ({result.kernels})" if result.kernels else ""))
        _add(section, "pre", result.message)
        if result.repeat:
            _add(section, "pre", result.repeat, "repeat")


def _label(result: Result) -> str:
    return f"{result.case} at {result.geometry}" if result.geometry else result.case
