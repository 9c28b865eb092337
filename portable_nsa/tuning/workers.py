"""Worker processes, so that a kernel which crashes or hangs costs one task and not the run."""

import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import connection
from typing import Any, NamedTuple

import torch

from ..errors import UnsupportedError
from ..runtime.dispatch import SELF_CHECK_VARIABLE
from ..tables.files import TUNING_VARIABLE

Task = tuple[Callable[..., Any], tuple[Any, ...]]  # the function takes the device first


class SetUpError(UnsupportedError):
    """No fault of a candidate's, so it ends the run."""


class Failure(NamedTuple):
    reason: str


class Workers:
    """One whose task has failed is replaced, since its memory and its device may be in any state."""

    def __init__(self, device: torch.device, timeout: float) -> None:
        self._device, self._timeout = device, timeout
        self._idle: list[_Worker] = []
        self._busy: dict[Any, tuple[_Worker, int, float]] = {}
        # The server imports these once, and has never touched the GPU, so its forks start at once.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([f"{__package__}.trials", "portable_nsa.kernels.provider"])

    def run(self, tasks: Iterable[Task], jobs: int) -> Iterator[tuple[int, Any]]:
        """Each task's number, and its result or a `Failure`, as they end."""
        _stop(self._idle[jobs:])
        del self._idle[jobs:]
        for number, task in enumerate(tasks):
            if len(self._busy) == jobs:
                yield self._next()
            worker = self._idle.pop() if self._idle else _Worker(self._context, self._device)
            self._busy[worker.pipe] = worker, number, time.monotonic() + self._timeout
            worker.pipe.send(task)
        while self._busy:
            yield self._next()

    def close(self) -> None:
        _stop([*self._idle, *(worker for worker, _, _ in self._busy.values())])

    def _next(self) -> tuple[int, Any]:
        oldest, (_, _, deadline) = next(iter(self._busy.items()))
        ready = connection.wait(list(self._busy), max(0, deadline - time.monotonic()))
        worker, number, _ = self._busy.pop(ready[0] if ready else oldest)
        try:
            result = worker.pipe.recv() if ready else Failure(f"it took over {self._timeout:g} s")
        except (EOFError, OSError):
            result = Failure(f"its process ended with status {worker.stop()}")
        if isinstance(result, Failure | SetUpError):
            worker.stop()
        else:
            self._idle.append(worker)
        if isinstance(result, SetUpError):
            raise result
        return number, result


class _Worker:
    def __init__(self, context: Any, device: torch.device) -> None:
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, device, dict(os.environ)))
        self.process.start()
        theirs.close()

    def stop(self) -> int | None:
        self.process.kill()
        self.process.join()
        self.pipe.close()
        status: int | None = self.process.exitcode
        return status


def _stop(workers: list[_Worker]) -> None:
    """All at once, since each takes a while to release the GPU."""
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.stop()


def _serve(pipe: connection.Connection, device: torch.device, environment: dict[str, str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops its workers
    # Every result is checked here, and a candidate without settings means the untuned ones.
    os.environ.update(environment | {SELF_CHECK_VARIABLE: "0", TUNING_VARIABLE: "0"})
    warnings.filterwarnings("error", "portable_nsa", RuntimeWarning)  # a kernel that steps aside has failed
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:  # the parent was killed
            return
        try:
            pipe.send(function(device, *arguments))
        except SetUpError as error:
            pipe.send(error)
        except Exception as error:  # compilers and vendor libraries fail in many ways, and each is reported
            pipe.send(Failure(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"))
