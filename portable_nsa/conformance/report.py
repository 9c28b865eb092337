"""The record of a run, as JSON and as JUnit XML."""

import dataclasses
import enum
import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

from .. import arguments
from ..errors import InputError

FORMAT, VERSION = "portable-nsa-conformance", 1
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]")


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

    @property
    def ran(self) -> bool:
        return self.status in (Status.PASSED, Status.FAILED)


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

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}, indent=1) + "\n"

    @classmethod
    def read(cls, path: Path) -> "Report":
        """Fields that a later release adds within a version are ignored."""
        record = arguments.json_file(path)
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise InputError(f"{path}: not a conformance report, whose format is '{FORMAT}'")
        if record.get("version") != VERSION:
            raise InputError(f"{path}: expected a report of version {VERSION}, got {record.get('version')!r}")
        try:
            results = [
                Result(**_fields(Result, item | {"status": Status(item["status"])})) for item in record["results"]
            ]
            return cls(**_fields(cls, record | {"results": results}))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path}: a damaged report: {type(error).__name__}: {error}") from None

    def to_junit(self) -> str:
        root = ElementTree.Element("testsuites", name=FORMAT)
        facts = {"version": VERSION, "evidence": self.evidence, "commit": self.commit, **self.environment}
        for kernels in dict.fromkeys(result.kernels for result in self.results):
            results = [result for result in self.results if result.kernels == kernels]
            suite = ElementTree.SubElement(root, "testsuite", _totals(results), name=kernels, timestamp=self.started)
            properties = ElementTree.SubElement(suite, "properties")
            for name, value in facts.items():
                if value is not None:
                    ElementTree.SubElement(properties, "property", name=name, value=str(value))
            suite.extend(map(_testcase, results))
        if self.error:
            suite = ElementTree.SubElement(root, "testsuite", name="run", tests="1", errors="1")
            ElementTree.SubElement(ElementTree.SubElement(suite, "testcase", name="run"), "error", message=self.error)
        ElementTree.indent(root)
        return _NOT_XML.sub("?", ElementTree.tostring(root, encoding="unicode")) + "\n"


def tally(results: Iterable[Result]) -> str:
    counts = Counter(result.status for result in results)
    return ", ".join(f"{counts[status]} {status}" for status in Status)


def _fields(kind: type, record: dict[str, object]) -> dict:
    known = {field.name: field.type for field in dataclasses.fields(kind)}
    for name, annotation in known.items():
        expected = int | float if annotation is float else getattr(annotation, "__origin__", annotation)
        if name in record and not isinstance(record[name], expected):  # type: ignore[arg-type]
            raise TypeError(f"'{name}' is {record[name]!r}")
    return {name: value for name, value in record.items() if name in known}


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
