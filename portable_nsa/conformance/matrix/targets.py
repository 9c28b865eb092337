"""What a targets file says: the targets, and the failures that are known."""

import dataclasses
import tomllib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from ...errors import InputError
from ..coverage import PARTS
from ..report import Result

_ON_A_CARD = "-m portable_nsa conformance --device {device} --kernels native,auto,all --level full --json {json}"
_NAMELESS = ("", "AMD Radeon Graphics")  # what ROCm calls a card that is missing from libdrm's table
_Entry = TypeVar("_Entry")


@dataclasses.dataclass(frozen=True)
class MatrixTarget:
    name: str
    vendor: str
    evidence: str = "hardware"
    card: str | None = None  # a word of the device's name
    arch: str | None = None  # the card's, by which it is known if its driver has no name for it
    modules: Sequence[str] = ()
    minutes: float = 30
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    commands: Sequence[str] = (_ON_A_CARD,)
    operations: Sequence[str] = tuple(PARTS)  # whose core its conformance reports must cover, when it is required
    mocks: Sequence[str] = ()  # globs of its tests that run against a stand-in for the vendor's library or card

    @property
    def runs_the_suite(self) -> bool:
        """Whether it runs `portable-nsa conformance`, and not only tests of its own."""
        return any("{json}" in command for command in self.commands)

    def is_card(self, device_name: str, arch: str | None) -> bool:
        """By whole words, so that a GH200 is not taken for an H200."""
        if device_name in _NAMELESS:
            return self.arch is not None and arch == self.arch
        return self.card is not None and self.card.upper() in device_name.upper().replace("-", " ").split()


@dataclasses.dataclass(frozen=True)
class Known:
    target: str
    kernels: str
    case: str
    reason: str

    def covers(self, target: str, result: Result) -> bool:
        pairs = (target, self.target), (result.kernels, self.kernels), (result.case, self.case)
        return all(value == pattern or fnmatchcase(value, pattern) for value, pattern in pairs)


def load(path: Path) -> tuple[dict[str, MatrixTarget], list[Known]]:
    try:
        record = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read: {error}") from None
    if stray := set(record) - {"targets", "known"}:
        raise InputError(f"{path}: expected [targets.NAME] and [[known]], got [{stray.pop()}]")
    targets = {
        name: _entry(MatrixTarget, f"{path}: targets.{name}", {"name": name, **fields})
        for name, fields in record.get("targets", {}).items()
    }
    for target in targets.values():
        for field in ("modules", "commands", "operations", "mocks"):
            if not isinstance(getattr(target, field), list | tuple):
                raise InputError(f"{path}: targets.{target.name}: {field}: expected a list of strings")
        if not target.commands or any(("{json}" in line) == ("{junit}" in line) for line in target.commands):
            raise InputError(f"{path}: targets.{target.name}: expected commands that each write {{json}} or {{junit}}")
    return targets, [_entry(Known, f"{path}: known", fields) for fields in record.get("known", [])]


def _entry(kind: type[_Entry], place: str, fields: dict[str, Any]) -> _Entry:
    try:
        return kind(**fields)
    except TypeError as error:
        raise InputError(f"{place}: {str(error).partition('() ')[2]}") from None
