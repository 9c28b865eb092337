"""The record of a run, as JSON and as JUnit XML."""

import contextlib
import dataclasses
import enum
import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ..errors import InputError
from ..inputs import arguments

FORMAT, VERSION = "portable-nsa-conformance", 1
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Status(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNSUPPORTED = "unsupported"  # the provider objected
    NOT_RUN = "not run"  # something was missing


@dataclasses.dataclass(frozen=True)
class Result:
    kernels: str
    case: str
    status: Status
    message: str = ""
    seconds: float = 0.0
    repeat: str = ""  # for a failure, the command that runs it again
    geometry: str = ""  # the one that `--model` asked for
    mocked: bool = False  # whether a stand-in took the place of the vendor's library or card

    @property
    def key(self) -> tuple[str, str, str]:
        """What was tested. Of two results with one key, the later replaces the earlier."""
        return self.kernels, self.case, self.geometry

    @property
    def ran(self) -> bool:
        return self.status in (Status.PASSED, Status.FAILED)

    @property
    def passed(self) -> bool:
        """A mock's pass is none."""
        return self.status is Status.PASSED and not self.mocked


@dataclasses.dataclass(frozen=True)
class Survey:
    """What a provider, or a mix of them, offers on the report's device."""

    operations: list[str]
    geometry: str | None = None  # a common one that it accepts, if it objects to the cases' own
    # Of a mix, by "workload/stage": the providers that could serve it, of which the first does.
    choices: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    measured: list[str] = dataclasses.field(default_factory=list)  # the choices that follow the card's table


@dataclasses.dataclass
class Report:
    evidence: str  # "hardware", "cpu", "interpreter", "emulated" or "compiled"
    environment: dict[str, str | None]  # the device, its architecture and driver, and versions
    commit: str | None
    started: str  # UTC, in ISO 8601
    seconds: float = 0.0
    level: str | None = None
    pattern: str | None = None
    target: str | None = None  # its name in the CI matrix
    error: str | None = None  # why the run itself broke, which says nothing about any kernel
    results: list[Result] = dataclasses.field(default_factory=list)
    surveys: dict[str, Survey] = dataclasses.field(default_factory=dict)  # by kernels

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}, indent=1) + "\n"

    def destination(self, path: Path) -> Path:
        """`path`, or a file beside it if this run broke off or ran nothing, and would erase results that it lacks."""
        ran = {(result.kernels, result.case) for result in self.results if result.ran}
        if (ran and not self.error) or _cases_that_ran(path) <= ran:
            return path
        return path.with_name(f"{path.stem}.partial{path.suffix}")

    @classmethod
    def read(cls, path: Path) -> "Report":
        """Fields that a later release adds within a version are ignored."""
        return cls.parse(arguments.json_file(path), path)

    @classmethod
    def parse(cls, record: object, path: Path) -> "Report":
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise InputError(f"{path}: not a conformance report, whose format is '{FORMAT}'")
        if record.get("version") != VERSION:
            raise InputError(f"{path}: expected a report of version {VERSION}, got {record.get('version')!r}")
        try:
            results = [
                Result(**_fields(Result, item | {"status": Status(item["status"])})) for item in record["results"]
            ]
            surveys = {name: Survey(**_fields(Survey, item)) for name, item in record.get("surveys", {}).items()}
            report = cls(**_fields(cls, record | {"results": results, "surveys": surveys}))
            for name, survey in surveys.items():
                lists = survey.operations, survey.measured, *survey.choices.values()
                if not all(isinstance(each, list) and all(isinstance(word, str) for word in each) for each in lists):
                    raise TypeError(f"the survey of {name!r} is {survey}")
            for name, value in report.environment.items():
                if not isinstance(value, str | None):
                    raise TypeError(f"the environment's {name!r} is {value!r}")
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{path}: a damaged report: {type(error).__name__}: {error}") from None
        return report

    def to_junit(self) -> str:
        root = ElementTree.Element("testsuites", name=FORMAT)
        facts = {"version": VERSION, "evidence": self.evidence, "commit": self.commit, **self.environment}
        for kernels in dict.fromkeys(result.kernels for result in self.results):
            results = [result for result in self.results if result.kernels == kernels]
            suite = ElementTree.SubElement(root, "testsuite", _totals(results), name=kernels, timestamp=self.started)
            properties = ElementTree.SubElement(suite, "properties")
            for name, value in (facts | {"geometry": results[0].geometry or None}).items():
                if value is not None:
                    ElementTree.SubElement(properties, "property", name=name, value=str(value))
            suite.extend(map(_testcase, results))
        if self.error:
            suite = ElementTree.SubElement(root, "testsuite", name="run", tests="1", errors="1")
            ElementTree.SubElement(ElementTree.SubElement(suite, "testcase", name="run"), "error", message=self.error)
        ElementTree.indent(root)
        # A parser would read a bare carriage return as a line feed.
        return printable(ElementTree.tostring(root, encoding="unicode")).replace("\r", "&#13;") + "\n"


def printable(text: str) -> str:
    """Spells the characters that XML cannot hold as Python's escapes."""
    return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], text)


def tally(results: Iterable[Result]) -> str:
    counts = Counter(result.status for result in results)
    return ", ".join(f"{counts[status]} {status}" for status in Status)


def _cases_that_ran(path: Path) -> set[tuple[str, str]]:
    """In a file of either format, or none if it is neither."""
    if not os.path.isfile(path):  # reading a pipe would wait
        return set()
    with contextlib.suppress(InputError):
        return {(result.kernels, result.case) for result in Report.read(path).results if result.ran}
    with contextlib.suppress(OSError, ElementTree.ParseError):
        cases = ElementTree.parse(path).iterfind("testsuite/testcase[@classname]")
        return {(case.get("classname", ""), case.get("name", "")) for case in cases if case.find("skipped") is None}
    return set()


def _fields(kind: type, record: dict[str, Any]) -> dict:
    known = {field.name: field.type for field in dataclasses.fields(kind)}
    for name, annotation in known.items():
        expected = int | float if annotation is float else getattr(annotation, "__origin__", annotation)
        if name in record and not isinstance(record[name], expected):  # type: ignore[arg-type]
            raise TypeError(f"'{name}' is {record[name]!r}")
    return {name: float(value) if known[name] is float else value for name, value in record.items() if name in known}


def _totals(results: list[Result]) -> dict[str, str]:
    return {
        "tests": str(len(results)),
        "failures": str(sum(result.status is Status.FAILED for result in results)),
        "skipped": str(sum(not result.ran for result in results)),
        "time": f"{sum(result.seconds for result in results):.3f}",
    }


def _testcase(result: Result) -> ElementTree.Element:
    case = ElementTree.Element("testcase", classname=result.kernels, name=result.case, time=f"{result.seconds:.3f}")
    if result.status is Status.FAILED:
        failure = ElementTree.SubElement(case, "failure", message=result.message.partition("\n")[0])
        failure.text = f"{result.message}\nrepeat: {result.repeat}"
    elif not result.ran:
        ElementTree.SubElement(case, "skipped", message=f"{result.status}: {result.message}")
    return case
