"""Sorts the failures in several targets' reports by what they point to."""

import enum
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..report import Report, Result, Status
from .targets import Known


class Kind(enum.StrEnum):
    SHARED = "Shared code"
    ONE_VENDOR = "One vendor"
    SEVERAL_VENDORS = "Several vendors"
    UNCOMPARED = "Not run by another vendor"
    REGRESSION = "Regression"
    SLIVER = "Too little tested"
    KNOWN = "Known failure"
    FIXED = "Known failure that now passes"
    INFRASTRUCTURE = "Infrastructure error"


class Finding(NamedTuple):
    kind: Kind
    subject: str  # a case, or else a target or a file
    where: str
    detail: str
    target: str = ""  # the row that it is about, if no failed case shows that


class _Outcome(NamedTuple):
    target: str
    vendor: str
    result: Result


def findings(reports: Mapping[str, Report], vendors: Mapping[str, str], known: Sequence[Known]) -> list[Finding]:
    """`reports` and `vendors` are keyed by target."""
    found = [Finding(Kind.INFRASTRUCTURE, name, "", report.error) for name, report in reports.items() if report.error]
    outcomes = [
        _Outcome(name, vendors[name], result)
        for name, report in reports.items()
        for result in report.results
        if result.status is Status.FAILED or (result.ran and not result.mocked)
    ]
    excused = set()
    for entry in known:
        covered = [outcome for outcome in outcomes if entry.covers(outcome.target, outcome.result)]
        failed = _failed(covered)
        excused.update(failed)
        if failed:
            found.append(Finding(Kind.KNOWN, entry.case, _where(failed), entry.reason))
        still_failing = {outcome.target for outcome in failed}
        if fixed := [outcome for outcome in covered if outcome.target not in still_failing]:
            found.append(Finding(Kind.FIXED, entry.case, _where(fixed), entry.reason))
    by_case = defaultdict(list)
    for outcome in outcomes:
        if outcome not in excused:
            by_case[outcome.result.case].append(outcome)
    for case, ran in by_case.items():
        if failed := _failed(ran):
            first = failed[0].result
            detail = first.message.partition("\n")[0] + (f"\nrepeat: {first.repeat}" if first.repeat else "")
            found.append(Finding(_blame(failed, ran), case, _where(failed), detail))
    return found


def _blame(failed: list[_Outcome], ran: list[_Outcome]) -> Kind:
    if len({outcome.vendor for outcome in ran}) == 1:
        return Kind.UNCOMPARED
    if len({outcome.vendor for outcome in failed}) == 1:
        return Kind.ONE_VENDOR
    everywhere = {outcome.target for outcome in failed} == {outcome.target for outcome in ran}
    return Kind.SHARED if everywhere else Kind.SEVERAL_VENDORS


def _failed(outcomes: list[_Outcome]) -> list[_Outcome]:
    return [outcome for outcome in outcomes if outcome.result.status is Status.FAILED]


def _where(outcomes: list[_Outcome]) -> str:
    kernels: dict[str, dict[str, None]] = defaultdict(dict)
    for outcome in outcomes:
        kernels[outcome.target][outcome.result.kernels] = None
    return ", ".join(target + (f" ({', '.join(names)})" if any(names) else "") for target, names in kernels.items())


def by_cause(found: Sequence[Finding], kind: Kind) -> list[list[Finding]]:
    """The findings of a kind, with those together that have one message on the same targets."""
    alike: dict[object, list[Finding]] = {}
    for finding in found:
        if finding.kind is kind:
            cause = finding.where, finding.detail.partition("\n")[0]
            alike.setdefault(cause if finding.where else finding, []).append(finding)
    return list(alike.values())


def heading(cause: Sequence[Finding]) -> str:
    first, *others = cause
    return (
        first.subject + (f" and {len(others)} more" if others else "") + (f" on {first.where}" if first.where else "")
    )
