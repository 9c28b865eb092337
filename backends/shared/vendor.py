"""Finding a library, and stating what it needs."""

import importlib
import importlib.util
from collections.abc import Iterable, Iterator
from types import ModuleType

from ...errors import UnsupportedError


def library(name: str) -> ModuleType:
    """The imported library. One that is present but broken raises its own error, which `info` shows."""
    if importlib.util.find_spec(name) is None:
        raise UnsupportedError(f"{name} is not installed")
    return importlib.import_module(name)


def unmet(needs: Iterable[tuple[bool, str]]) -> list[str]:
    return [reason for met, reason in needs if not met]


def chunks(count: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, count)) for first in range(0, count, step))
