"""Refuses a tree's `commit` that would move rows twice, or by another step's path, as far as the host can see."""

import dataclasses
import itertools

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import InputError

now = itertools.count().__next__  # orders updates of plans and verdicts of `accept`


@dataclasses.dataclass(eq=False)
class _Decision:
    version: int  # of its path. With another, the caller has refilled that tensor
    decided_at: int | None  # None until it has met a plan


_verdicts = WeakIdKeyDictionary()


def note_verdict(path: Tensor, planned: bool) -> None:
    """Of an eager `accept`. A captured one has a new verdict at each replay, in the same tensor."""
    _verdicts[path] = _Decision(path._version, now() if planned else None)


class Ledger:
    """A cache's last commit, until rows are stored again."""

    __slots__ = ("_last",)

    def __init__(self) -> None:
        self.stored()

    def stored(self) -> None:
        self._last: tuple[object, ...] | None = None

    def admit(self, path: Tensor, planned_at: int, plans_in_graph: bool, capturing: bool) -> None:
        verdict = None if capturing else _verdicts.get(path)
        verdict = verdict if verdict and verdict.version == path._version else None
        if verdict and verdict.decided_at is not None and verdict.decided_at < planned_at:
            raise InputError("result: expected this step's, got one from before the plan was made or last updated")
        # A replay plans and stores unseen, so only a verdict can then tell one step from the next.
        which = id(path) if capturing else verdict if plans_in_graph else "any"
        if which is not None and self._last == (planned_at, which):
            raise InputError("cache: this step has been committed to it already, and doing so again would spoil it")
        self._last = planned_at, which
        if verdict and verdict.decided_at is None:
            verdict.decided_at = now()
