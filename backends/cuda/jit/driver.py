"""The CUDA driver's calls: kernels, graphs of them, and TMA descriptors."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from cuda.bindings import driver as cu

_FUNCTION, _LAUNCH = cu.CUfunction_attribute, cu.CUlaunchAttributeID


class Function:
    """A kernel that is loaded on one device. It takes one struct, and its launch bounds state its block's size."""

    def __init__(self, device: int, cubin: bytes, name: str, shared_bytes: int) -> None:
        self._device, self._shared_bytes = device, shared_bytes
        call = functools.partial(_call, device)
        self._handle = call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, cubin), name.encode())
        call(cu.cuFuncSetAttribute, self._handle, _FUNCTION.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        call(
            cu.cuFuncSetAttribute, self._handle, _FUNCTION.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes
        )
        self._threads = call(cu.cuFuncGetAttribute, _FUNCTION.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, self._handle)
        self.capacity = functools.cache(self._capacity)

    def launch(self, stream: int, blocks: int, cluster: int, params: bytes, pdl: bool = True) -> None:
        """With `pdl`, programmatic dependent launch, it may start before the stream's previous kernel has ended."""
        config = _launch_config(blocks, self._threads, self._shared_bytes, cluster, stream, pdl)
        first = ctypes.c_char_p(params)
        _call(self._device, cu.cuLaunchKernelEx, config, self._handle, ctypes.addressof(first), 0)

    def _capacity(self, cluster: int) -> int:
        """How many clusters of this size run at once: 0 if the chip refuses the size."""
        config = _launch_config(cluster, self._threads, self._shared_bytes, cluster, 0, True)
        with contextlib.suppress(RuntimeError):
            return int(_call(self._device, cu.cuOccupancyMaxActiveClusters, self._handle, config))
        return 0


class Graph:
    """Launches in a row, each a function, its blocks, its cluster's size and its parameters.

    They are captured on a private stream. One of torch's comes from a pool, so another thread could be using it.
    """

    def __init__(self, device: int, launches: Iterable[tuple[Function, int, int, bytes]]) -> None:
        with contextlib.ExitStack() as cleanup:
            stream = _call(device, cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            cleanup.callback(cu.cuStreamDestroy, stream)
            _call(device, cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                for index, (function, blocks, cluster, params) in enumerate(launches):
                    function.launch(int(stream), blocks, cluster, params, pdl=index > 0)
            finally:
                graph = _call(device, cu.cuStreamEndCapture, stream)
                cleanup.callback(cu.cuGraphDestroy, graph)
            self._device, self._handle = device, _call(device, cu.cuGraphInstantiate, graph, 0)
        # The driver keeps a graph until its replays have ended.
        weakref.finalize(self, cu.cuGraphExecDestroy, self._handle).atexit = False

    def launch(self, stream: int) -> None:
        _call(self._device, cu.cuGraphLaunch, self._handle, stream)


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


@functools.lru_cache(maxsize=4096)
def tensor_map(
    device: int, address: int, row_bytes: int, row_stride: int, page_stride: int, slots: int, rows: int, tile_rows: int
) -> bytes:
    """The TMA descriptor of pages that start with rows. Its tiles are 128 bytes wide, and land `swizzled`."""
    pages = slots // rows
    # A single page's stride is never used, and torch leaves it arbitrary.
    sizes, strides = (row_bytes, rows, pages), (row_stride, page_stride if pages > 1 else row_stride * rows)
    descriptor = _call(
        *(device, cu.cuTensorMapEncodeTiled, cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, address),
        *([cu.cuuint64_t(each) for each in values] for values in (sizes, strides)),
        *([cu.cuuint32_t(each) for each in values] for values in ((128, tile_rows, 1), (1, 1, 1))),
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(descriptor.getPtr(), 128)


@functools.lru_cache(maxsize=4096)
def _launch_config(blocks: int, threads: int, shared_bytes: int, cluster: int, stream: int, pdl: bool) -> Any:
    config, clustered, early = cu.CUlaunchConfig(), cu.CUlaunchAttribute(), cu.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    clustered.id, size = _LAUNCH.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, clustered.value.clusterDim
    size.x, size.y, size.z = cluster, 1, 1
    early.id = _LAUNCH.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    attributes = [clustered] * (cluster > 1) + [early] * pdl
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _call(device: int, function: Callable[..., tuple[Any, ...]], *args: Any) -> Any:
    """What the driver returns after its status, if anything."""
    result = function(*args)
    # A thread has no context until its first call of the runtime.
    if result[0] and result[0] == cu.CUresult.CUDA_ERROR_INVALID_CONTEXT:
        cu.cuCtxSetCurrent(cu.cuDevicePrimaryCtxRetain(device)[1])
        result = function(*args)
    if result[0]:
        raise RuntimeError(f"{function.__name__} failed with {result[0].name}")
    return result[-1]
