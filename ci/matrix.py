"""Runs the targets of ci/targets.toml that this machine can, or merges reports, and prints one table."""

import argparse
import dataclasses
import signal
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from portable_nsa import InputError
from portable_nsa.cli import console, files
from portable_nsa.conformance.report import Report, Status
from portable_nsa.inputs import arguments

from . import markdown, running, table, targets, triage
from .targets import Known, MatrixTarget
from .triage import Finding, Kind


def main(argv: Sequence[str] | None = None) -> int:
    return console.run("matrix", lambda: _main(argv))


def _main(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.matrix", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TARGET", help="default: all")
    parser.add_argument("--merge", nargs="+", type=Path, metavar="PATH", help="run nothing; read reports or folders")
    parser.add_argument("--out", type=Path, default=running.ROOT / "build/matrix", help="the folder for reports")
    parser.add_argument("--targets", type=Path, default=targets.FILE, metavar="FILE", help="default: ci/targets.toml")
    args = parser.parse_args(argv)
    listed, known = targets.load(args.targets)
    for name in args.names:
        arguments.one_of("TARGET", name, listed)
    if args.merge:
        reports, troubles = _merge(args.merge, listed, args.names)
        return _show(list({**listed, **reports}), reports, listed, known, troubles)
    reports, troubles = _run([listed[name] for name in dict.fromkeys(args.names or listed)], args.out)
    return _show(list(reports), reports, listed, known, troubles + _missing(args.names, reports))


def _run(chosen: Sequence[MatrixTarget], folder: Path) -> tuple[dict[str, Report], list[Finding]]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be written: {error.strerror}") from None
    reports, troubles = {}, []
    for target in chosen:
        reports[target.name] = report = running.run(target)
        unwritten = files.write_each([(report.destination(folder / f"{target.name}.json"), report.to_json().encode)])
        troubles += [Finding(Kind.INFRASTRUCTURE, target.name, "", line) for line in unwritten]
    return reports, troubles


def _merge(
    paths: Iterable[Path], listed: Mapping[str, MatrixTarget], required: Sequence[str]
) -> tuple[dict[str, Report], list[Finding]]:
    """Each target's latest report. One that only says "not run" never displaces one from a machine that tried."""
    found, troubles = [], []
    for path in paths:
        for file in sorted(path.rglob("*.json")) if path.is_dir() else [path]:
            try:
                found.append(Report.read(file))
            except InputError as error:
                troubles.append(Finding(Kind.INFRASTRUCTURE, file.name, "", str(error)))
    found.sort(key=lambda report: (_tried(report), report.started))
    reports: dict[str, Report] = {}
    for report in found:
        name = report.target or _name(report, listed)
        reports[name] = _with_open_failures(report, reports[name]) if name in reports else report
    return reports, troubles + _missing(required, reports)


def _missing(required: Sequence[str], reports: Mapping[str, Report]) -> list[Finding]:
    return [
        Finding(Kind.INFRASTRUCTURE, name, "", "it was required, but no report shows that it ran")
        for name in dict.fromkeys(required)
        if name not in reports or not _tried(reports[name])
    ]


def _with_open_failures(later: Report, earlier: Report) -> Report:
    """A run of other cases or other kernels clears no failure."""
    rerun = {(result.kernels, result.case) for result in later.results if result.ran}
    failures = {(result.kernels, result.case): result for result in earlier.results if result.status is Status.FAILED}
    still_open = {key: result for key, result in failures.items() if key not in rerun}
    others = [result for result in later.results if (result.kernels, result.case) not in still_open]
    return dataclasses.replace(later, results=[*others, *still_open.values()])


def _tried(report: Report) -> bool:
    return bool(report.error) or any(result.ran for result in report.results)


def _name(report: Report, listed: Mapping[str, MatrixTarget]) -> str:
    """The row for a report of plain `portable-nsa conformance`. A card that is not listed gets one of its own."""
    if report.evidence != "hardware":
        return report.evidence
    device, arch = report.environment.get("device") or "", report.environment.get("arch")
    return next((name for name, target in listed.items() if target.is_card(device, arch)), device or "unknown card")


def _vendor(report: Report) -> str:
    if report.evidence != "hardware":
        return report.evidence
    return "amd" if report.environment.get("hip") else "nvidia"


def _show(
    names: Sequence[str],
    reports: Mapping[str, Report],
    listed: Mapping[str, MatrixTarget],
    known: Sequence[Known],
    troubles: list[Finding],
) -> int:
    vendors = {name: listed[name].vendor if name in listed else _vendor(report) for name, report in reports.items()}
    findings = triage.findings(reports, vendors, known) + troubles
    paragraphs = [table.table(names, reports, known), *table.sections(findings)]
    commits = {name: report.commit for name, report in sorted(reports.items()) if _tried(report)}
    if len(set(commits.values())) > 1:
        each = ", ".join(f"{name} {commit or 'unknown'}" for name, commit in commits.items())
        paragraphs.append(f"Warning: the reports are of different commits: {markdown.inline(each)}")
    if not commits:
        paragraphs.append("No target ran.")
    print("\n\n".join(paragraphs))
    kinds = {finding.kind for finding in findings} - {Kind.KNOWN}
    return 1 if kinds - {Kind.INFRASTRUCTURE} else 2 if kinds or not commits else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled job stops its target too
    sys.exit(main())
