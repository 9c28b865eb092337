"""The kernels under test."""

import contextlib
import dataclasses
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..devices import target
from ..errors import UnsupportedError
from ..runtime import dispatch, providers
from .geometry import Geometry

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Subject:
    """What a case is given: the device, a provider for each operation, and random numbers seeded by its name."""

    device: torch.device
    kernels: dict[str, str]
    generator: torch.Generator
    graph: bool
    geometry: Geometry | None = None  # to which each Scene is refitted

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


def is_objection(error: UnsupportedError) -> bool:
    """Whether dispatch raised it, before any kernel ran."""
    *_, (origin, _) = traceback.walk_tb(error.__traceback__)
    return origin.f_globals is vars(dispatch)


def rounds_queries(name: str, device: torch.device) -> bool:
    """Whether this provider declares that its `attend` computes in fp8."""
    provider = providers.find(name)
    kernels = providers.load(provider, target.of(device)) if provider else {}
    return not isinstance(kernels, str) and "attend" in kernels and kernels["attend"].rounds_queries
