"""Compiles CUDA C++ with the NVRTC that torch's CUDA build brings, and keeps the result on disk. It needs no GPU."""

import contextlib
import functools
import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path

from cuda.bindings import nvrtc

from ....devices.folder import cache_folder
from ....errors import UnsupportedError

_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--generate-line-info")


def build(name: str, arch: str, source: str, headers: Mapping[str, str]) -> bytes:
    """The cubin, from the disk cache if it is there."""
    digest = hashlib.sha256(repr((version(), arch, _OPTIONS, source, sorted(headers.items()))).encode()).hexdigest()
    path = cache_folder() / f"{name}-{digest[:32]}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[:-32]).digest() == stored[-32:]:
            return stored[:-32]
    cubin = compile_source(name, arch, source, headers)[0]
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        # Unlike a temporary file, one in a temporary folder gets the usual permissions, so other users can read it.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            draft.write_bytes(cubin + hashlib.sha256(cubin).digest())
            draft.replace(path)
    return cubin


def compile_source(name: str, arch: str, source: str, headers: Mapping[str, str], *options: str) -> tuple[bytes, str]:
    """The cubin, with the instructions that only `arch` has, and the compiler's log."""
    texts, names = [text.encode() for text in headers.values()], [header.encode() for header in headers]
    flags = [flag.encode() for flag in (f"--gpu-architecture={arch}a", *_OPTIONS, *options)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), len(names), texts, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        nvrtc.nvrtcGetProgramLog(program, raw_log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise UnsupportedError(f"{name}.cu does not compile with NVRTC {version()}: {log.strip() or status.name}")
        nvrtc.nvrtcGetCUBIN(program, cubin := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return bytes(cubin), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def version() -> str:
    return ".".join(map(str, nvrtc.nvrtcVersion()[1:]))
