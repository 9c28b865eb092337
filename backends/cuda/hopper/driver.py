"""The CUDA driver's calls, through ctypes: kernels, graphs of them, and tensor maps."""

import contextlib
import ctypes
import functools
import struct
import weakref
from collections.abc import Iterable
from typing import Any

import torch

MAP_BYTES = 128
_INVALID_CONTEXT = 201
_MAX_THREADS_PER_BLOCK, _ALLOW_LARGE_CLUSTERS = 0, 14  # function attributes
_CLUSTER_DIMENSION, _OVERLAP_PREDECESSOR = 4, 6  # launch attributes
_BYTES, _SWIZZLE_128, _PROMOTE_256 = 0, 3, 3  # of tensor maps
_NON_BLOCKING_STREAM, _RELAXED_CAPTURE = 1, 2


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid_and_block", ctypes.c_uint * 6),
        ("dynamic_shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_char_p),
        ("attribute_count", ctypes.c_uint),
    )


class Function:
    """A kernel that is loaded on one device. It takes one struct, and its launch bounds state its block's size."""

    def __init__(self, device: int, cubin: bytes, name: str) -> None:
        module, self._handle, threads = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
        _call(device, "cuModuleLoadData", ctypes.byref(module), cubin)
        _call(device, "cuModuleGetFunction", ctypes.byref(self._handle), module, name.encode())
        _call(device, "cuFuncSetAttribute", self._handle, _ALLOW_LARGE_CLUSTERS, 1)
        _call(device, "cuFuncGetAttribute", ctypes.byref(threads), _MAX_THREADS_PER_BLOCK, self._handle)
        self._device, self._threads = device, threads.value
        self._capacities: dict[int, int] = {}

    def launch(self, stream: int, blocks: int, cluster: int, params: bytes, overlap: bool = True) -> None:
        """With `overlap`, the blocks may start before the stream's previous kernel ends. Each kernel waits for it."""
        config = _launch_config(blocks, self._threads, cluster, stream, overlap)
        _call(self._device, "cuLaunchKernelEx", config, self._handle, ctypes.byref(ctypes.c_char_p(params)), None)

    def capacity(self, cluster: int) -> int:
        """How many clusters of this size run at once: 0 if the chip refuses the size."""
        if cluster not in self._capacities:
            count, config = ctypes.c_int(), _launch_config(cluster, self._threads, cluster, 0, True)
            with contextlib.suppress(RuntimeError):
                _call(self._device, "cuOccupancyMaxActiveClusters", ctypes.byref(count), self._handle, config)
            self._capacities[cluster] = count.value
        return self._capacities[cluster]


class Graph:
    """Launches in a row, each a function, its blocks, its cluster's size and its parameters.

    They are captured on a private stream. One of torch's comes from a pool, so another thread could be using it.
    """

    def __init__(self, device: int, launches: Iterable[tuple[Function, int, int, bytes]]) -> None:
        stream, graph, self._handle, self._device = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p(), device
        with contextlib.ExitStack() as cleanup:
            _call(device, "cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING_STREAM)
            cleanup.callback(_driver().cuStreamDestroy_v2, stream)
            cleanup.callback(_driver().cuGraphDestroy, graph)
            _call(device, "cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
            try:
                for index, (function, blocks, cluster, params) in enumerate(launches):
                    function.launch(stream.value or 0, blocks, cluster, params, overlap=index > 0)
            finally:
                _call(device, "cuStreamEndCapture", stream, ctypes.byref(graph))
            _call(device, "cuGraphInstantiateWithFlags", ctypes.byref(self._handle), graph, ctypes.c_uint64(0))
        # The driver keeps a graph until its replays have ended.
        weakref.finalize(self, _driver().cuGraphExecDestroy, self._handle).atexit = False

    def launch(self, stream: int) -> None:
        _call(self._device, "cuGraphLaunch", self._handle, ctypes.c_void_p(stream))


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


@functools.lru_cache(maxsize=4096)
def tensor_map(device: int, address: int, page_stride: int, slots: int, rows: int, box_rows: int) -> bytes:
    """The `TensorMap` of pages that start with rows of 128 bytes. Its boxes land `swizzled`."""
    buffer = ctypes.create_string_buffer(MAP_BYTES + 64)
    start, pages = -ctypes.addressof(buffer) % 64, slots // rows
    # A single page's stride is never used, and torch leaves it arbitrary.
    sizes = struct.pack("3q", 128, rows, pages)
    strides = struct.pack("2q", 128, page_stride if pages > 1 else 128 * rows)
    box, steps = struct.pack("3I", 128, box_rows, 1), struct.pack("3I", 1, 1, 1)
    layout = _BYTES, 3, ctypes.c_void_p(address), sizes, strides, box, steps
    _call(device, "cuTensorMapEncodeTiled", ctypes.byref(buffer, start), *layout, 0, _SWIZZLE_128, _PROMOTE_256, 0)
    return buffer.raw[start : start + MAP_BYTES]


@functools.lru_cache(maxsize=4096)
def _launch_config(blocks: int, threads: int, cluster: int, stream: int, overlap: bool) -> Any:
    attributes = [(_CLUSTER_DIMENSION, cluster, 1, 1)] * (cluster > 1) + [(_OVERLAP_PREDECESSOR, 1, 0, 0)] * overlap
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
