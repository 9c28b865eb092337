"""Reads reports, and makes one of all that a target has."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ...errors import InputError
from ...inputs import arguments
from ...runtime import providers
from ..report import Report, Result, Status
from .targets import MatrixTarget
from .timings import FORMAT, Timings
from .triage import Finding, Kind


@dataclasses.dataclass
class Evidence:
    """Reports by the name of their row, earliest first."""

    reports: dict[str, list[Report]] = dataclasses.field(default_factory=dict)
    timings: dict[str, list[Timings]] = dataclasses.field(default_factory=dict)
    troubles: list[Finding] = dataclasses.field(default_factory=list)


def read(paths: Iterable[Path], listed: Mapping[str, MatrixTarget]) -> Evidence:
    """Benchmark reports have no date, so they stay in the order of `paths`."""
    found = Evidence()
    for path in paths:
        files = sorted(path.rglob("*.json")) if path.is_dir() else [path]
        if not files:
            found.troubles.append(Finding(Kind.INFRASTRUCTURE, str(path), "", "this folder holds no report"))
        for file in files:
            try:
                _read_file(file, listed, found)
            except InputError as error:
                found.troubles.append(Finding(Kind.INFRASTRUCTURE, file.name, "", str(error)))
    for reports in found.reports.values():
        reports.sort(key=lambda report: (not _lacked_the_card(report), report.started))
    return found


def merged(reports: Sequence[Report]) -> Report:
    """The last report, with what it leaves standing of those before it."""
    whole = reports[0]
    for later in reports[1:]:
        whole = later if _lacked_the_card(whole) else _updated(whole, later)
    return whole


def tried(report: Report) -> bool:
    return bool(report.error) or any(result.ran for result in report.results)


def is_vendor_library(kernels: str) -> bool:
    return any(each.name == kernels and each.serves and not each.native for each in providers.PROVIDERS)


def _read_file(file: Path, listed: Mapping[str, MatrixTarget], found: Evidence) -> None:
    record = arguments.json_file(file)
    if isinstance(record, dict) and record.get("format") == FORMAT:
        timings = Timings.parse(record, file)
        name = "cpu" if timings.arch == "cpu" else _card_row(timings.device, timings.arch, listed)
        found.timings.setdefault(name, []).append(timings)
        return
    report = Report.parse(record, file)
    if report.evidence not in ("hardware", "emulated"):  # no vendor's library runs there
        report.results = [_as_mocked(each) if is_vendor_library(each.kernels) else each for each in report.results]
    card = _card_row(report.environment.get("device"), report.environment.get("arch"), listed)
    name = report.target or (card if report.evidence == "hardware" else report.evidence)
    found.reports.setdefault(name, []).append(report)


def _as_mocked(result: Result) -> Result:
    return dataclasses.replace(result, mocked=result.ran)


def _card_row(device: str | None, arch: str | None, listed: Mapping[str, MatrixTarget]) -> str:
    """A card that is not listed gets a row of its own."""
    names = (name for name, target in listed.items() if target.is_card(device or "", arch))
    return next(names, device or "unknown card")


def _lacked_the_card(report: Report) -> bool:
    """Such a report never displaces one from a machine that tried."""
    return not tried(report) and all(result.case == report.target for result in report.results)


def _updated(earlier: Report, later: Report) -> Report:
    """A failure stays until its case runs again. Runs of the same code add up, and a pass of other code is dropped."""
    same_code = _code(earlier) == _code(later)
    results = {result.key: result for result in later.results}
    kept = {}
    for old in earlier.results:
        new = results.get(old.key)
        still_open = old.status is Status.FAILED and not (new and new.ran and new.mocked <= old.mocked)
        if still_open or (same_code and new is None and old.case != earlier.target):
            kept[old.key] = old
    whole = dataclasses.replace(later, results=[each for each in later.results if each.key not in kept])
    whole.results += [each for each in earlier.results if kept.get(each.key) is each]
    if same_code and kept:
        whole.surveys = earlier.surveys | later.surveys
        whole.level = "full" if earlier.level == "full" and not earlier.pattern else later.level
        patterns = dict.fromkeys((earlier.pattern, later.pattern))
        whole.pattern = None if None in patterns else ", ".join(map(str, patterns))
    return whole


def _code(report: Report) -> tuple[str | None, str | None]:
    return report.commit, report.environment.get("portable_nsa")
