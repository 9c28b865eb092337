"""Specialises this folder's kernels and launches them through the CUDA driver, on torch's current stream."""

import contextlib
import ctypes
import functools
import struct
import weakref
from importlib import resources
from typing import Any, NamedTuple

import torch

from portable_nsa.tokens import SCORE_TILE, Fault, Tokens

from . import nvrtc, wgmma

_INVALID_CONTEXT = 201
_MAX_THREADS_PER_BLOCK, _ALLOW_LARGE_CLUSTERS = 0, 14  # function attributes
_CLUSTER_DIMENSION, _OVERLAP_PREDECESSOR = 4, 6  # launch attributes
_HEADERS = ("ptx.cuh", "tokens.cuh", "attend.cuh", "quantise.cuh")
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
_MAP_BYTES = 128
TOKENS, TENSOR_MAP = f"{8 * (len(_TOKEN_ARRAYS) + 3)}s", f"{_MAP_BYTES}s"
_BYTES, _SWIZZLE_128, _PROMOTE_256 = 0, 3, 3  # of tensor maps


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid_and_block", ctypes.c_uint * 6),
        ("dynamic_shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_char_p),
        ("attribute_count", ctypes.c_uint),
    )


class Program:
    """`name`.cu with its constants fixed. The file's kernel is `name`, and takes one struct."""

    def __init__(self, name: str, constants: dict[str, int]) -> None:
        self.name, self.constants = name, constants
        self._loaded: dict[int, tuple[ctypes.c_void_p, int]] = {}
        self._capacities: dict[tuple[int, int], int] = {}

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

    def launch(self, device: int, blocks: int, params: bytes, cluster: int = 1) -> None:
        """The blocks may start before the stream's previous kernel ends. Each kernel waits for it."""
        function, threads = self._loaded.get(device) or self._load(device)
        stream = torch._C._cuda_getCurrentRawStream(device)
        config = _launch_config(blocks, threads, cluster, stream)
        _call(device, "cuLaunchKernelEx", config, function, ctypes.byref(ctypes.c_char_p(params)), None)

    def largest_cluster(self, device: int, clusters: int, most: int) -> int:
        """The most blocks that each of `clusters` can have while all run at once, which differs from chip to chip."""
        function, threads = self._loaded.get(device) or self._load(device)
        for size in range(most, 1, -1):
            if (device, size) not in self._capacities:
                count, config = ctypes.c_int(), _launch_config(size, threads, size, 0)
                with contextlib.suppress(RuntimeError):  # a size that this chip refuses has a capacity of 0
                    _call(device, "cuOccupancyMaxActiveClusters", ctypes.byref(count), function, config)
                self._capacities[device, size] = count.value
            if self._capacities[device, size] >= clusters:
                return size
        return 1

    def _load(self, device: int) -> tuple[ctypes.c_void_p, int]:
        module, function, threads = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
        _call(device, "cuModuleLoadData", ctypes.byref(module), self.cubin)
        _call(device, "cuModuleGetFunction", ctypes.byref(function), module, self.name.encode())
        _call(device, "cuFuncSetAttribute", function, _ALLOW_LARGE_CLUSTERS, 1)
        # Launch bounds state the block's size.
        _call(device, "cuFuncGetAttribute", ctypes.byref(threads), _MAX_THREADS_PER_BLOCK, function)
        self._loaded[device] = function, threads.value
        return self._loaded[device]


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


@functools.lru_cache(maxsize=4096)
def tensor_map(device: int, address: int, page_stride: int, slots: int, rows: int, box_rows: int) -> bytes:
    """The `TensorMap` of pages that start with rows of 128 bytes. Its boxes land `swizzled`."""
    buffer = ctypes.create_string_buffer(_MAP_BYTES + 64)
    start, pages = -ctypes.addressof(buffer) % 64, slots // rows
    # A single page's stride is never used, and torch leaves it arbitrary.
    sizes = struct.pack("3q", 128, rows, pages)
    strides = struct.pack("2q", 128, page_stride if pages > 1 else 128 * rows)
    box, steps = struct.pack("3I", 128, box_rows, 1), struct.pack("3I", 1, 1, 1)
    layout = _BYTES, 3, ctypes.c_void_p(address), sizes, strides, box, steps
    _call(device, "cuTensorMapEncodeTiled", ctypes.byref(buffer, start), *layout, 0, _SWIZZLE_128, _PROMOTE_256, 0)
    return buffer.raw[start : start + _MAP_BYTES]


@functools.lru_cache(maxsize=4096)
def _launch_config(blocks: int, threads: int, cluster: int, stream: int) -> Any:
    attributes = [(_CLUSTER_DIMENSION, cluster, 1, 1)] * (cluster > 1) + [(_OVERLAP_PREDECESSOR, 1, 0, 0)]
    packed = b"".join(struct.pack("i4x3I52x", *attribute) for attribute in attributes)
    return ctypes.pointer(_LaunchConfig((blocks, 1, 1, threads, 1, 1), 0, stream, packed, len(attributes)))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(device: int, name: str, *args: Any) -> None:
    driver = _driver()
    status = getattr(driver, name)(*args)
    if status == _INVALID_CONTEXT:  # a thread gets its context only with its first runtime call
        context = ctypes.c_void_p()
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        driver.cuCtxSetCurrent(context)
        status = getattr(driver, name)(*args)
    if status:
        text = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"{name} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")
