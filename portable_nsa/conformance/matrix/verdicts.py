"""Judges each target's reports, which gives the rows and findings that the table and the page show."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from .. import coverage
from ..coverage import Coverage
from ..report import Report, Result, Status
from . import merging, regressions, triage
from .merging import Evidence
from .targets import Known, MatrixTarget
from .triage import Finding, Kind

COLUMNS = ("target", "result", "evidence", *Status, "mocked", "seconds", "kernels (parts exercised)", "note")


@dataclasses.dataclass
class Row:
    name: str
    report: Report | None
    timed: int = 0  # rows of the benchmark
    verdict: str = "not run"

    def __post_init__(self) -> None:
        names = dict.fromkeys(result.kernels for result in self.report.results if result.kernels) if self.report else {}
        self.coverage = [Coverage(self.report, name) for name in names] if self.report else []

    @property
    def absences(self) -> list[str]:
        """Why some of the target's commands could not run."""
        results = self.report.results if self.report else []
        return [result.message for result in results if result.case == self.name and not result.ran]

    def cells(self) -> list[str]:
        """One for each of COLUMNS."""
        report, timed = self.report, f"{self.timed} benchmark rows" if self.timed else None
        if report is None or not any(result.ran for result in report.results):
            reason = next((result.message for result in report.results), "no cases") if report else timed or "no report"
            return [self.name, self.verdict, *[""] * (len(COLUMNS) - 3), "" if self.verdict == "error" else reason]
        counts = Counter(
            "mocked" if each.status is Status.PASSED and each.mocked else each.status for each in report.results
        )
        kernels = (
            f"{each.kernels} ({each.fraction})" if each.parts else each.kernels for each in self.coverage if each.ran
        )
        notes = (
            report.environment.get("device") if report.evidence == "hardware" else None,
            "quick level" if report.level == "quick" else None,
            report.pattern and f"only {report.pattern}",
            *(f"at {geometry}" for geometry in dict.fromkeys(each.geometry for each in report.results) if geometry),
            timed,
            *(f"in part: {reason}" for reason in self.absences),
        )
        numbers = [*(str(counts[kind]) for kind in (*Status, "mocked")), f"{report.seconds:.0f}"]
        return [self.name, self.verdict, report.evidence, *numbers, ", ".join(kernels), ", ".join(filter(None, notes))]


class Matrix:
    """`names` are the rows that are shown even without a report, and `required` those that must have run."""

    def __init__(
        self,
        now: Evidence,
        baseline: Evidence,
        listed: Mapping[str, MatrixTarget],
        known: Sequence[Known],
        names: Sequence[str],
        required: Sequence[str],
    ) -> None:
        self._known = known
        self.regressed_cases: list[tuple[str, Result]] = []  # each with its target
        reports = {name: merging.merged(each) for name, each in now.reports.items()}
        vendors = {name: (name in listed and listed[name].vendor) or _vendor(each) for name, each in reports.items()}
        self.findings = [*triage.findings(reports, vendors, known), *now.troubles, *baseline.troubles]
        self.rows = []
        # Where the caller names the targets, the baseline's others were left out on purpose.
        for name in dict.fromkeys([*names, *reports, *now.timings, *(required or baseline.reports)]):
            timed = {row for timings in now.timings.get(name, []) for _, row in timings.workloads}
            row = Row(name, reports.get(name), len(timed))
            self.findings += self._regressions(row, now, baseline, name in required or not required)
            self.findings += self._slivers(row, listed[name] if name in required else None)
            row.verdict = self._verdict(row)
            self.rows.append(row)
        self._commits = {name: report.commit for name, report in sorted(reports.items()) if merging.tried(report)}
        self.ran = bool(self._commits or now.timings)

    @property
    def commits(self) -> str | None:
        """Each target's commit, if they differ."""
        each = ", ".join(f"{name} {commit or 'unknown'}" for name, commit in self._commits.items())
        return each if len(set(self._commits.values())) > 1 else None

    @property
    def exit_status(self) -> int:
        kinds = {finding.kind for finding in self.findings} - {Kind.KNOWN}
        return 1 if kinds - {Kind.INFRASTRUCTURE, Kind.SLIVER} else 2 if kinds or not self.ran else 0

    def _regressions(self, row: Row, now: Evidence, baseline: Evidence, expected: bool) -> Iterator[Finding]:
        name, report = row.name, row.report
        before = [*baseline.reports.get(name, []), *now.reports.get(name, [])]
        found = list(regressions.speeds(baseline.timings.get(name, []), now.timings.get(name, [])))
        if not report.error if report else expected:  # a run that broke off is reported as that
            lost = list(regressions.cases(before, report))
            self.regressed_cases += [(name, result) for result in lost]
            found += lost
        if report:
            found += regressions.choices(before, report)
        for result in found:
            where = f"{name} ({result.kernels})" if result.kernels else name
            if entry := next((entry for entry in self._known if entry.covers(name, result)), None):
                yield Finding(Kind.KNOWN, result.case, where, entry.reason, name)
            else:
                yield Finding(Kind.REGRESSION, result.case, where, result.message, name)

    def _slivers(self, row: Row, required: MatrixTarget | None) -> Iterator[Finding]:
        name, report = row.name, row.report
        if required and not (report and merging.tried(report)):
            yield Finding(Kind.INFRASTRUCTURE, name, "", "it was required, but no report shows that it ran", name)
            return
        if report is None or report.error:
            return
        for each in row.coverage:
            declined = [
                gap for gap in each.declined if not any(entry.covers(name, gap.results[0]) for entry in self._known)
            ]
            if each.ran and declined and not any(result.mocked for gap in declined for result in gap.results):
                detail = f"not exercised: {coverage.named(declined)}\n{declined[0].obstacle}"
                yield Finding(Kind.SLIVER, each.kernels, name, detail, name)
        if required and (lack := _lack(row, report, required)):
            yield Finding(Kind.SLIVER, name, "", f"it was required, but {lack}", name)

    def _verdict(self, row: Row) -> str:
        results = row.report.results if row.report else []
        failures = [result for result in results if result.status is Status.FAILED]
        kinds = {finding.kind for finding in self.findings if finding.target == row.name}
        passed = any(result.passed for result in results)
        in_part = row.absences or any(each.parts and not each.whole for each in row.coverage)
        verdicts = {
            "failed": any(not any(entry.covers(row.name, each) for entry in self._known) for each in failures),
            "error": row.report and row.report.error,
            "regressed": Kind.REGRESSION in kinds,
            "too little tested": Kind.SLIVER in kinds,
            "known failures": failures or Kind.KNOWN in kinds,
            "passed in part": passed and in_part,
            "passed": passed,
            "only mocks": any(result.ran for result in results),
            "timed": row.timed,
        }
        return next((verdict for verdict, holds in verdicts.items() if holds), "not run")


def _lack(row: Row, report: Report, target: MatrixTarget) -> str | None:
    """What a required target's report must hold and does not."""
    if not target.runs_the_suite:
        real = any(result.ran and not result.mocked for result in report.results)
        return None if real else "its tests ran only against mocks"
    covered = {operation for each in row.coverage if each.whole for operation in each.operations}
    if missing := [operation for operation in target.operations if operation not in covered]:
        return f"no provider ran all the core cases of {', '.join(missing)}"
    return None if covered else "no provider ran all of its core cases"


def _vendor(report: Report) -> str:
    if report.evidence != "hardware":
        return report.evidence
    return "amd" if report.environment.get("hip") else "nvidia"
