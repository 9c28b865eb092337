"""Writes reports, so that a file is replaced whole or not at all."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from ..errors import InputError


def check_writable(**options: Path | None) -> None:
    """Refuses a bad output path before the work, not after it."""
    taken: dict[str, str] = {}
    for option, path in options.items():
        if path is None:
            continue
        if os.path.isdir(path):
            raise InputError(f"{path}: cannot be written: it is a folder")
        if not os.path.isdir(path.parent) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
            raise InputError(f"{path}: cannot be written: its folder is missing, or it is read-only")
        if (other := taken.setdefault(os.path.realpath(path), option)) != option:
            raise InputError(f"--{option}: expected another file than that of --{other}, got {path} for both")


def write_each(contents: Iterable[tuple[Path | None, Callable[[], bytes]]]) -> list[str]:
    """Returns a line for each file that could not be written. Such a file does not cost the others."""
    troubles = []
    for path, content in contents:
        if path is None:
            continue
        try:
            _write(path, content())
        except OSError as error:
            troubles.append(f"{path}: cannot be written: {error.strerror}")
        except InputError as error:
            troubles.append(str(error))
    return troubles


def _write(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # a device or a pipe
        path.write_bytes(content)
        return
    final = Path(os.path.realpath(path))
    staged = final.with_name(f".portable-nsa-{os.getpid()}.tmp")
    try:
        with staged.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # some file systems admit only now that they are full
        staged.replace(final)
    finally:
        with contextlib.suppress(OSError):
            staged.unlink()
