"""A table's rules, and how they are looked up. docs/tuning.md describes their JSON."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from .shape import Shape

Launch = Mapping[str, int]  # one kernel's launch settings, in its provider's own terms
Launches = Callable[[Shape], Launch | None]  # None leaves the provider's own choice


class Rule(NamedTuple):
    when: Mapping[str, Any]  # facts of a Shape: each a value, or the least and the most, of which None is no bound
    providers: Mapping[str, Launch | None]  # the fastest first
    units: int  # of the card that was measured. Bounds on tokens follow the waves that they make, and scale with it
    source: str  # its file

    @classmethod
    def parse(cls, entry: Any, units: int, source: str) -> "Rule":
        when, providers = dict(entry["when"]), dict(entry["providers"])
        if unknown := set(when) - set(Shape._fields):
            raise ValueError(f"a rule has the unknown fact {min(unknown)!r}")
        return cls(when, providers, units, source)

    def covers(self, shape: Shape, units: int) -> bool:
        for fact, wanted in self.when.items():
            value = getattr(shape, fact)
            if fact == "tokens":
                value = -(-value * self.units // units)
            if not isinstance(wanted, list):
                if value != wanted:
                    return False
            elif value < wanted[0] or (wanted[1] is not None and value > wanted[1]):
                return False
        return True


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Of the rules that cover a shape, the first holds."""

    rules: tuple[Rule, ...]
    units: int  # of the card in use
    batch_invariant: bool = False

    def rule(self, shape: Shape | None) -> Rule | None:
        return next(self._covering(shape), None) if shape else None

    def launches(self, provider: str) -> Launches:
        """A rule that gives the provider no settings leaves them to the later ones."""

        @functools.lru_cache(maxsize=4096)
        def launch(shape: Shape) -> Launch | None:
            return next(filter(None, (rule.providers.get(provider) for rule in self._covering(shape))), None)

        return launch

    def has_launches(self, provider: str) -> bool:
        return any(rule.providers.get(provider) for rule in self.rules)

    def leaders(self, operation: str) -> set[str]:
        """The providers that are the fastest at some shape."""
        return {next(iter(rule.providers), "") for rule in self.rules if rule.when.get("operation") == operation}

    def _covering(self, shape: Shape) -> Iterator[Rule]:
        shape = shape.unbatched() if self.batch_invariant else shape
        return (rule for rule in self.rules if rule.covers(shape, self.units))
