"""Specialises this folder's kernels, and launches them on torch's current stream."""

import functools
import struct
import weakref
from importlib import resources
from typing import NamedTuple

from portable_nsa.faults import Fault
from portable_nsa.tokens import SCORE_TILE, Tokens

from . import driver, nvrtc, wgmma

_HEADERS = ("ptx.cuh", "tokens.cuh", "attend.cuh", "quantise.cuh", "passes.cuh")
# As in tokens.cuh.
_TOKEN_ARRAYS = [
    "rows",
    "positions",
    "slots",
    "visible",
    "prefixes",
    "ancestors",
    "group_sizes",
    "tile_starts",
    "tile_stops",
    "score_offsets",
    "pass_tokens",
    "pass_starts",
    "faults",
]
# The `struct` formats of Tokens and TensorMap. Packing b"" gives zeros, which stand for none.
TOKENS, TENSOR_MAP = f"{8 * (len(_TOKEN_ARRAYS) + 3)}s", f"{driver.MAP_BYTES}s"


class Program:
    """`name`.cu with its constants fixed. The file's kernel is `name`, and takes one struct."""

    def __init__(self, name: str, constants: dict[str, int]) -> None:
        self.name, self.constants = name, constants
        self._loaded: dict[int, driver.Function] = {}

    def sources(self) -> tuple[str, dict[str, str]]:
        """The kernel's text and its headers."""
        files = resources.files(__package__)
        constants = {"SCORE_TILE": SCORE_TILE, "SLOT_FAULT": Fault.SLOT, **self.constants}
        headers = {name: (files / name).read_text() for name in _HEADERS}
        headers["constants.cuh"] = "".join(f"constexpr int {key} = {value:d};\n" for key, value in constants.items())
        headers["wgmma.cuh"] = wgmma.header()
        return (files / f"{self.name}.cu").read_text(), headers

    @functools.cached_property
    def cubin(self) -> bytes:
        return nvrtc.build(self.name, *self.sources())

    @property
    def relayed(self) -> "Program":
        """The variant that reads its parameters from a mailbox. See passes.py."""
        return program(self.name, **self.constants | {"RELAYED": True})

    def load(self, device: int) -> driver.Function:
        if (function := self._loaded.get(device)) is None:
            function = self._loaded[device] = driver.Function(device, self.cubin, self.name)
        return function

    def launch(self, device: int, blocks: int, params: bytes, cluster: int = 1) -> None:
        function = self._loaded.get(device) or self.load(device)
        function.launch(driver.current_stream(device), blocks, cluster, params)

    def largest_cluster(self, device: int, clusters: int, most: int) -> int:
        """The most blocks that each of `clusters` can have while all run at once, which differs from chip to chip."""
        return next((size for size in range(most, 1, -1) if self.load(device).capacity(size) >= clusters), 1)


class Grid(NamedTuple):
    kernel: Program
    blocks: int
    cluster: int  # its size


@functools.cache
def program(name: str, **constants: int) -> Program:
    return Program(name, constants)


def constants(settings: NamedTuple) -> dict[str, int]:
    return {name.upper(): value for name, value in settings._asdict().items()}


_packed_tokens: weakref.WeakKeyDictionary[Tokens, bytes] = weakref.WeakKeyDictionary()


def pack_tokens(tokens: Tokens) -> bytes:
    """The `Tokens` struct. A plan's arrays never move, so it is packed once."""
    if (packed := _packed_tokens.get(tokens)) is None:
        arrays = (getattr(tokens, name).data_ptr() for name in _TOKEN_ARRAYS)
        fields = tokens.table.data_ptr(), tokens.table.stride(0), *arrays, tokens.shape.max_tokens
        packed = _packed_tokens[tokens] = struct.pack(f"{len(fields)}q", *fields)
    return packed
