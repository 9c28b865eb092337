"""The kernels under test, and the running of one case on them."""

import contextlib
import dataclasses
import traceback
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import arguments, dispatch, target
from ..attention import SparseAttention
from ..config import Config
from ..errors import UnsupportedError
from ..ops import OPERATIONS
from ..plan import current
from .case import SELECT, Case, Mismatch, NotRun, Size
from .guards import HUGE_BYTE, NAN_BYTE, Guards

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Subject:
    """What a case is given: the device, a provider for each operation, and random numbers seeded by its name."""

    device: torch.device
    kernels: dict[str, str]
    generator: torch.Generator
    graph: bool

    def attention(self, config: Config, **options: Any) -> SparseAttention:
        return SparseAttention(config, device=self.device, kernels=self.kernels, **options)

    def tensor(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def integers(self, low: int, stop: int, *shape: int) -> Tensor:
        return torch.randint(low, stop, shape, generator=self.generator, device=self.device)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device=self.device)

    @contextlib.contextmanager
    def never_waiting(self) -> Iterator[None]:
        """In a graph case, makes it an error to wait for the device."""
        if not self.graph:
            yield
            return
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def replayable(self, step: Callable[[], _Result]) -> Callable[[], _Result]:
        """In a graph case, `step` warmed and captured as an engine would. Otherwise `step` itself."""
        if not self.graph:
            return step
        step()
        with self.never_waiting():
            step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(self.device)):
            result = step()

        def replay() -> _Result:
            graph.replay()
            return result

        return replay


def execute(case: Case, device: torch.device | str, kernels: str, *, fenced: bool = True) -> None:
    """Returns if the case passes. UnsupportedError and NotRun say why it has no verdict; anything else is a failure.

    Under a sanitizer, turn `fenced` off: guard bytes would hide the end of a buffer from it.
    """
    device = arguments.resolve_device(device)
    with current(device):
        choices = _assign(case, device, kernels)
        if device.type == "cpu" and (case.graph or case.size is Size.LARGE):
            raise NotRun("needs a GPU")
        if case.graph and kernels == "reference":
            raise UnsupportedError("the reference reads lengths on the host, so it cannot be captured")
        if device.type == "cuda":
            torch.cuda.empty_cache()  # other processes may share the card
        seed = zlib.crc32(case.name.encode())
        subject = Subject(device, choices, torch.Generator(device).manual_seed(seed), case.graph)
        # A NaN score is never picked, so stale scores must be attractive to be noticed.
        guards = Guards(device, HUGE_BYTE if set(case.operations) <= set(SELECT) else NAN_BYTE, fenced)
        with guards, _only_objections():
            case.check(subject)
        guards.check()


def rounds_queries(name: str, device: torch.device) -> bool:
    """Whether this provider declares that its `attend` computes in fp8."""
    provider = dispatch.find(name)
    kernels = dispatch.load(provider, target.of(device)) if provider else {}
    return not isinstance(kernels, str) and "attend" in kernels and kernels["attend"].rounds_queries


@contextlib.contextmanager
def _only_objections() -> Iterator[None]:
    """A kernel that takes a call and then gives up, as one that does not compile does, has failed."""
    try:
        yield
    except UnsupportedError as error:
        *_, (origin, _) = traceback.walk_tb(error.__traceback__)
        if origin.f_globals is vars(dispatch):
            raise
        raise Mismatch(f"the provider had no objection, and then gave up: {error}") from error


def _assign(case: Case, device: torch.device, kernels: str) -> dict[str, str]:
    """A provider for each operation. Those not under test go to the reference, so that a failure has one suspect."""
    try:
        offered = dispatch.operations(kernels, target.of(device))
    except UnsupportedError as unusable:
        raise NotRun(str(unusable)) from None
    tested = [operation for operation in case.operations if operation in offered]
    if not tested:
        raise UnsupportedError(f"{kernels} has no {' or '.join(map(repr, case.operations))} kernel")
    return dict.fromkeys(OPERATIONS, "native" if case.graph else "reference") | dict.fromkeys(tested, kernels)
