"""Compiles CUDA C++ for sm_90a with the NVRTC that torch's CUDA build brings. It needs no GPU."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from portable_nsa.errors import UnsupportedError

OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17", "--device-as-default-execution-space", "--generate-line-info")


def build(name: str, source: str, headers: Mapping[str, str]) -> bytes:
    """The cubin, from the disk cache if it is there."""
    digest = hashlib.sha256(repr((version(), OPTIONS, source, sorted(headers.items()))).encode()).hexdigest()
    path = _cache_folder() / f"{name}-{digest[:32]}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[:-32]).digest() == stored[-32:]:
            return stored[:-32]
    cubin = compile_source(name, source, headers)[0]
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        # Unlike a temporary file, one in a temporary folder gets the usual permissions, so other users can read it.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            draft.write_bytes(cubin + hashlib.sha256(cubin).digest())
            draft.replace(path)
    return cubin


def compile_source(name: str, source: str, headers: Mapping[str, str], *options: str) -> tuple[bytes, str]:
    """The cubin and the compiler's log."""
    nvrtc, program = _library(), ctypes.c_void_p()
    texts, names, flags = _strings(*headers.values()), _strings(*headers), _strings(*OPTIONS, *options)
    if nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), f"{name}.cu".encode(), len(names), texts, names
    ):
        raise UnsupportedError(f"NVRTC could not start on {name}.cu")
    try:
        failed = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _result(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise UnsupportedError(f"{name}.cu does not compile with NVRTC {version()}: {log.strip()}")
        return _result(program, "CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@functools.cache
def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def _result(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{kind}")(program, buffer)
    return buffer.raw


def _strings(*items: str) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(items))(*(item.encode() for item in items))


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "portable_nsa"
    return Path(os.environ.get("PORTABLE_NSA_CACHE_DIR") or default)


@functools.cache
def _library() -> ctypes.CDLL:
    major = (torch.version.cuda or "13").partition(".")[0]
    name = f"libnvrtc.so.{major}"
    for folder in _wheel_folders():
        if (folder / name).exists():
            # NVRTC opens its built-ins by name, which finds them only once they are loaded.
            for builtins in folder.glob(f"libnvrtc-builtins.so.{major}.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(folder / name))
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise UnsupportedError(f"needs NVRTC, which torch's CUDA builds bring: {error}") from None


def _wheel_folders() -> Iterator[Path]:
    package = importlib.util.find_spec("nvidia")
    for root in (package and package.submodule_search_locations) or ():
        yield from sorted(Path(root).glob("*/lib"))
