"""The matrix as text: one table, which is also valid Markdown, and then the findings."""

from collections import Counter
from collections.abc import Mapping, Sequence

from portable_nsa.conformance.report import Report, Status

from . import markdown
from .targets import Known
from .triage import Finding, Kind

_HEADER = ("target", "result", "evidence", *Status, "seconds", "note")


def table(names: Sequence[str], reports: Mapping[str, Report], known: Sequence[Known]) -> str:
    rows = [_HEADER, *(_cells(*_row(name, reports.get(name), known)) for name in names)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def sections(findings: Sequence[Finding]) -> list[str]:
    paragraphs = []
    for kind in Kind:
        own = [finding for finding in findings if finding.kind is kind]
        alike: dict[object, list[Finding]] = {}
        for finding in own:
            cause = finding.where, finding.detail.partition("\n")[0]
            alike.setdefault(cause if finding.where else finding, []).append(finding)
        if own:
            paragraphs.append("\n".join([f"{kind} ({len(own)}):", *(_item(*group) for group in alike.values())]))
    return paragraphs


def _item(first: Finding, *others: Finding) -> str:
    """One cause, however many cases it fails."""
    more, place = f" and {len(others)} more" if others else "", f" on {first.where}" if first.where else ""
    return f"- {markdown.inline(first.subject + more + place)}\n{markdown.block(first.detail, '  ')}"


def _cells(*texts: str) -> tuple[str, ...]:
    return tuple(text if text.isdecimal() else markdown.cell(text) for text in texts)


def _row(name: str, report: Report | None, known: Sequence[Known]) -> tuple[str, ...]:
    blanks = [""] * (len(Status) + 2)
    if report is None:
        return name, "not run", *blanks, "no report"
    if not any(result.ran for result in report.results):
        reason = next((result.message for result in report.results), "no cases")
        return (name, "error", *blanks, "") if report.error else (name, "not run", *blanks, reason)
    failures = [result for result in report.results if result.status is Status.FAILED]
    absent = [f"in part: {result.message}" for result in report.results if result.case == name and not result.ran]
    if any(not any(entry.covers(name, result) for entry in known) for result in failures):
        verdict = "failed"
    elif report.error:
        verdict = "error"
    else:
        verdict = "known failures" if failures else "passed in part" if absent else "passed"
    counts = Counter(result.status for result in report.results)
    card = report.environment.get("device") if report.evidence == "hardware" else None
    scope = "quick level" if report.level == "quick" else None, report.pattern and f"only {report.pattern}"
    note = ", ".join(filter(None, (card, *scope, *absent)))
    return name, verdict, report.evidence, *(str(counts[status]) for status in Status), f"{report.seconds:.0f}", note
