"""What a case is, and the ways in which one can end."""

import dataclasses
import enum
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from .geometry import is_usual
from .spec import Setup
from .subject import Subject

_Check = TypeVar("_Check", bound=Callable[..., None])

SELECT = ("score", "topk")
LAYER = ("plan", "store", "score", "topk", "attend")


class NotRun(Exception):
    """The machine lacks something that the case needs."""


class Size(enum.IntEnum):
    SMALL = 0  # the quick level: bearable in an interpreter, an emulator or a sanitizer
    MEDIUM = 1
    LARGE = 2  # only on a GPU


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    operations: tuple[str, ...]  # those under test
    check: Callable[[Subject], None]
    size: Size = Size.SMALL
    graph: bool = False  # whether it captures a graph and forbids synchronisation
    refits: bool = False  # whether it can run at any Geometry


@dataclasses.dataclass
class Group:
    """The cases whose names start with `name/`. Unless they say otherwise, they test `operations`."""

    name: str
    operations: tuple[str, ...]
    cases: list[Case] = dataclasses.field(default_factory=list)
    refits: bool = False  # for the cases whose checks take no `setup`

    def add(
        self, name: str, check: Callable[..., None], *arguments: Any, operations: tuple[str, ...] = (), **traits: Any
    ) -> None:
        """Adds the case `check(subject, *arguments)`. `traits` are a Case's `size`, `graph` and `refits`.

        A check that takes a `setup` refits unless that sets a geometry, so it must read its sizes from its scene.
        """
        setup = inspect.signature(check).bind_partial(None, *arguments).arguments.get("setup")
        traits.setdefault("refits", is_usual(setup) if isinstance(setup, Setup) else self.refits)
        tested = operations or self.operations
        self.cases.append(Case(f"{self.name}/{name}", tested, lambda subject: check(subject, *arguments), **traits))

    def case(self, *operations: str, **traits: Any) -> Callable[[_Check], _Check]:
        """Adds a function as a case of the same name."""

        def add(check: _Check) -> _Check:
            self.add(check.__name__.replace("_", "-"), check, operations=operations, **traits)
            return check

        return add
