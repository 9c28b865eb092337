"""Specialises a .cu file into programs, and launches them on torch's current stream."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Mapping
from importlib import resources
from typing import NamedTuple

import torch

from ....errors import UnsupportedError
from . import driver, nvrtc
from .structs import Struct


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """`name`.cu in `package`, whose kernel is `name` and takes the last of `structs`.

    It may include the headers beside it and in include/, "constants.cuh", "params.cuh", and the `generated` ones.
    """

    package: str
    name: str
    structs: tuple[Struct, ...]
    generated: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @functools.cache  # noqa: B019 - sources last as long as the process
    def variant(self, arch: str, **constants: int) -> "Program":
        return Program(self, arch, constants)


# Why a kernel could not be built for an architecture. Its other variants would take seconds each to fail alike.
_broken: dict[tuple[str, str], str] = {}


class Program:
    """A source with its constants fixed."""

    def __init__(self, source: Source, arch: str, constants: dict[str, int]) -> None:
        self.source, self.name, self.arch, self.constants = source, source.name, arch, constants
        self._loaded: dict[int, driver.Function] = {}

    def texts(self) -> tuple[str, dict[str, str]]:
        """The kernel and its headers."""
        own, common = resources.files(self.source.package), resources.files("portable_nsa.backends.cuda") / "include"
        headers = {
            file.name: file.read_text() for file in (*common.iterdir(), *own.iterdir()) if file.name.endswith(".cuh")
        }
        headers["constants.cuh"] = "".join(
            f"constexpr int {key} = {value:d};\n" for key, value in self.constants.items()
        )
        headers["params.cuh"] = '#pragma once\n#include "ptx.cuh"\n' + "".join(
            s.declaration for s in self.source.structs
        )
        return (own / f"{self.name}.cu").read_text(), headers | dict(self.source.generated)

    @functools.cached_property
    def cubin(self) -> bytes:
        if reason := _broken.get((self.name, self.arch)):
            raise UnsupportedError(reason)
        return nvrtc.build(self.name, self.arch, *self.texts())

    @property
    def shared_bytes(self) -> int:
        """What the kernel asks for with `dynamic_shared`, which leaves the size in a symbol's name."""
        found = re.search(rb"shared_bytesILi(\d+)E", self.cubin)
        return int(found[1]) if found else 0

    def load(self, device: int) -> driver.Function:
        if (function := self._loaded.get(device)) is None:
            function = self._loaded[device] = driver.Function(device, self.cubin, self.name, self.shared_bytes)
        return function

    def launch(self, device: int, blocks: int, params: bytes, cluster: int = 1) -> None:
        function = self._loaded.get(device) or self.load(device)
        function.launch(driver.current_stream(device), blocks, cluster, params)

    def clusters_at_once(self, device: int, size: int) -> int:
        return self.load(device).capacity(size)

    def largest_cluster(self, device: int, clusters: int, most: int) -> int:
        """The most blocks that each of `clusters` can have while all run at once, which differs from chip to chip."""
        return next((size for size in range(most, 1, -1) if self.clusters_at_once(device, size) >= clusters), 1)


class Grid(NamedTuple):
    kernel: Program
    blocks: int
    cluster: int  # its size


def build_failures(*programs: Program) -> list[str]:
    """Builds and loads the programs now, so that a broken toolchain is an objection and not a failed step."""
    for program in programs:
        try:
            _ = program.load(torch.cuda.current_device()) if torch.cuda.is_available() else program.cubin
        except RuntimeError as error:
            if (program.name, program.arch) not in _broken:
                _broken[program.name, program.arch] = str(error)
                warnings.warn(
                    f"portable_nsa: {program.name} steps aside for a slower kernel: {error}", RuntimeWarning, 1
                )
            return [str(error)]
    return []


def constants(settings: NamedTuple) -> dict[str, int]:
    return {name.upper(): value for name, value in settings._asdict().items()}
