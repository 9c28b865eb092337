"""What a target did before and no longer does. Each is a Result, so that a known entry can excuse it."""

import dataclasses
from collections.abc import Iterator, Sequence

from ..report import Report, Result, Status
from .timings import Stage, Timings, Workload

_NOISE = 1.05  # a time must grow by more than this factor


def cases(before: Sequence[Report], now: Report | None) -> Iterator[Result]:
    """Cases that passed, and now do not run."""
    results = {result.key: result for result in now.results} if now else {}
    passed = {each.key: each for report in before for each in report.results if each.passed}
    for key, old in passed.items():
        new = results.get(key)
        if new is None:
            state = "is not in the report" if now else "the target has no report"
        elif new.status is Status.FAILED or new.passed:
            continue
        else:
            state = "ran only against a mock" if new.mocked else f"is {new.status}: {new.message}"
        place = f" at {old.geometry}" if old.geometry else ""
        yield dataclasses.replace(old, status=Status.NOT_RUN, message=f"passed before{place}, and now {state}")


def choices(before: Sequence[Report], now: Report) -> Iterator[Result]:
    """Stages that have fallen to a slower provider. Dispatch tries the fastest first."""
    for kernels, survey in now.surveys.items():
        earlier = [report.surveys[kernels].choices for report in before if kernels in report.surveys]
        for stage, able in survey.choices.items():
            new = able[0] if able else "no provider"
            for old, *slower in filter(None, (each.get(stage) for each in earlier)):
                if old not in able or (new in slower and stage not in survey.measured):
                    cause = "which it outranked" if old in able else f"as {old} no longer serves it"
                    yield _regression(kernels, f"choice/{stage}", f"went to {old}, and now goes to {new}, {cause}")
                    break


def speeds(before: Sequence[Timings], now: Sequence[Timings]) -> Iterator[Result]:
    """Each row's last measurement in `now`, against its first. Of reports of `now`, the earlier count as before."""
    for kernels, row in dict.fromkeys(key for timings in now for key in timings.workloads):
        old, new = (
            [each.workloads[kernels, row] for each in some if (kernels, row) in each.workloads]
            for some in (before, now)
        )
        if slowdown := _against_peers(old, new):
            yield _regression(kernels, f"bench/{row}", slowdown)
        first = next((each.stages for each in (*old, *new) if each.stages), {})
        for name, stage in new[-1].stages.items():
            if name in first and (slowdown := _slower_provider(first[name], stage)):
                yield _regression(kernels, f"bench/{row}/{name}", slowdown)


def _against_peers(old: list[Workload], new: list[Workload]) -> str | None:
    """Ratios within a report are compared, since two machines with one card differ in speed."""
    if new[-1].error and any(each.us for each in (*old, *new)):
        return f"was timed before, and now fails: {new[-1].error}"
    then, since = ([each.peers_us / each.us for each in some if each.us and each.peers_us] for some in (old, new))
    if not since:
        return "was timed beside its peers before, and now without them" if then and new[-1].us else None
    first, last = [*then, *since][0], since[-1]
    return f"was {first:.2f} times as fast as its peers, and is now {last:.2f}" if first > last * _NOISE else None


def _slower_provider(old: Stage, new: Stage) -> str | None:
    """Times from one report are preferred."""
    for then, since in ((new.us, new.us), (old.us, old.us), (old.us, new.us)):
        if old.provider != new.provider and old.provider in then and new.provider in since:
            was, takes = then[old.provider], since[new.provider]
            change = f"went to {old.provider} ({was:.1f} us), and now goes to {new.provider} ({takes:.1f} us)"
            return change if takes > was * _NOISE else None
    return None


def _regression(kernels: str, name: str, message: str) -> Result:
    return Result(kernels, name, Status.NOT_RUN, message)
