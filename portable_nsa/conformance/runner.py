"""Shares cases among worker processes, and replaces any worker that crashes or hangs."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing.connection import wait

import torch

from . import worker
from .geometry import Geometry
from .report import Result, Status, Survey
from .worker import Task

_START_SECONDS = 300
_EXIT_SECONDS = 10
_BYTES_PER_JOB = 8 << 30  # the largest case, with room to spare
_MOST_JOBS = 8


class RunnerError(RuntimeError):
    """No case is to blame: a worker could not start."""


def default_jobs(device: torch.device) -> int:
    """On a GPU most of the time goes on compiling, which takes a core for each process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if device.type == "cpu":
        return min(cores, _MOST_JOBS)
    return max(1, min(cores, _MOST_JOBS, torch.cuda.mem_get_info(device)[0] // _BYTES_PER_JOB))


@dataclasses.dataclass
class Runner:
    device: torch.device
    jobs: int
    timeout: float  # seconds for one case, compiling included
    fenced: bool = True
    geometry: Geometry | None = None
    modules: set[str] = dataclasses.field(default_factory=set)  # the top-level packages that providers imported
    surveys: dict[str, Survey] = dataclasses.field(default_factory=dict)  # by kernels

    def run(self, tasks: Sequence[Task]) -> Generator[Result, None, None]:
        """Yields each task's result as it comes."""
        count = min(self.jobs, len(tasks))
        # Neighbouring cases share kernels, so each worker gets a run of them and compiles what the others do not.
        queues = [deque(tasks[len(tasks) * job // count : len(tasks) * (job + 1) // count]) for job in range(count)]
        workers: dict[int, _Worker] = {}
        try:
            while any(queues) or any(process.task for process in workers.values()):
                for job, queue in enumerate(queues):
                    if any(queues) and job not in workers:
                        workers[job] = _Worker(self)
                    elif any(queues) and workers[job].idle:
                        workers[job].give(queue.popleft() if queue else max(queues, key=len).pop(), self.timeout)
                busy = {job: process for job, process in workers.items() if not process.idle}
                patience = min(process.deadline for process in busy.values()) - time.monotonic()
                # The poll is for a dead worker whose pipes are held open by a child of its own.
                wait([process.connection for process in busy.values()], min(max(patience, 0), 1))
                for job, process in busy.items():
                    result = process.collect()
                    if process.stopped:
                        del workers[job]
                    if result:
                        yield result
        finally:
            for process in workers.values():
                process.connection.close()
            for process in workers.values():
                process.stop(_EXIT_SECONDS if process.idle else 0)


class _Worker:
    def __init__(self, runner: Runner) -> None:
        context = multiprocessing.get_context("spawn")  # a GPU's state does not survive a fork
        self.connection, theirs = context.Pipe()
        self._runner = runner
        self._process = context.Process(
            target=worker.serve, args=(theirs, runner.device, runner.fenced, runner.geometry)
        )
        self._process.start()
        theirs.close()
        self.task: Task | None = None
        self.idle = self.stopped = False
        self._since = time.monotonic()
        self.deadline = self._since + _START_SECONDS

    def give(self, task: Task, timeout: float) -> None:
        self.task, self.idle, self._since = task, False, time.monotonic()
        self.deadline = self._since + timeout
        with contextlib.suppress(OSError):  # `collect` reports a dead process
            self.connection.send(task)

    def collect(self) -> Result | None:
        """The task's result, if it has one by now."""
        if not self.connection.poll() and self._process.is_alive():
            late = time.monotonic() > self.deadline
            return self._lost(f"hung: no result within {self.deadline - self._since:g} s") if late else None
        try:
            if not self.connection.poll():
                raise EOFError
            reply = self.connection.recv()
        except (EOFError, OSError):
            self.stop(_EXIT_SECONDS)
            code = self._process.exitcode or 0
            ending = signal.strsignal(-code) if code < 0 else f"the process exited with status {code}"
            return self._lost(f"crashed: {ending}")
        self.task, self.idle = None, True
        if reply is None:
            return None
        self._runner.modules |= reply.modules
        if reply.survey:
            self._runner.surveys[reply.result.kernels] = reply.survey
        if not reply.healthy:
            self.stop(0)
        result: Result = reply.result
        return result

    def stop(self, patience: float) -> None:
        self.connection.close()
        self._process.join(patience)
        self._process.kill()
        self._process.join(_EXIT_SECONDS)
        self.stopped = True

    def _lost(self, cause: str) -> Result:
        self.stop(0)
        if self.task is None:
            raise RunnerError(f"a worker could not start on {self._runner.device}: it {cause}")
        return Result(*self.task, Status.FAILED, cause, round(time.monotonic() - self._since, 3))
