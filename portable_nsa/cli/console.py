"""Runs a command so that trouble with its output or its input ends in one line and a status, not a traceback."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, TextIO

from ..errors import InputError, UnsupportedError


def run(program: str, command: Callable[[], int]) -> int:
    """The command's exit status. Lost output turns a success into 2, and leaves a failure's status as it is."""
    out, errors = _Stream(sys.stdout), _Stream(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        try:
            try:
                status = command()
            finally:
                out.flush()
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:  # the reader has left, as `head` does
            return 141
        except (InputError, UnsupportedError, OSError) as error:
            complain(program, str(error))
            return 2
        except SystemExit:  # argparse's, after it has printed the help
            if not out.trouble:
                raise
            status = 0
        if out.trouble:
            complain(program, f"standard output: cannot be written: {out.trouble}")
            return status or 2
        return status


def complain(program: str, *messages: str) -> None:
    for message in messages:
        print(f"{program}: error: {message}", file=sys.stderr)


class _Stream:
    """Drops what a full disk will not take, so that the work goes on and its reports are written."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self.trouble = None if stream else "it is closed"

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        self._attempt(lambda stream: stream.write(text.encode(encoding, "backslashreplace").decode(encoding)))
        return len(text)

    def flush(self) -> None:
        self._attempt(lambda stream: stream.flush())

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, action: Callable[[TextIO], object]) -> None:
        if self._stream is None:
            return
        try:
            action(self._stream)
        except OSError as error:
            self.trouble = error.strerror
            with open(os.devnull, "wb") as nowhere:  # Python flushes again at exit, and workers inherit the stream
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if isinstance(error, BrokenPipeError):
                raise
