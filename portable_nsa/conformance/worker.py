"""The process in which cases run, so that a kernel that crashes or hangs takes only its own case down."""

import contextlib
import dataclasses
import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from ..errors import UnsupportedError
from ..reference.compare import FP8_ATTENTION_TOLERANCE, Mismatch
from ..runtime.dispatch import SELF_CHECK_VARIABLE
from .case import Case, NotRun, Size
from .cases import CASES
from .execution import execute
from .geometry import Geometry
from .report import Result, Status, Survey
from .subject import rounds_queries
from .survey import accepted_geometry, survey

_TRACE_FRAMES = 6
_AMPLE_BYTES = {Size.SMALL: 4 << 30, Size.MEDIUM: 16 << 30, Size.LARGE: 16 << 30}
_NO_MEMORY = "needs more free memory on the device"


class Task(NamedTuple):
    kernels: str
    case: str


class Reply(NamedTuple):
    result: Result
    healthy: bool  # whether the process can take another case
    modules: frozenset[str]  # the top-level packages that providers have imported
    survey: Survey | None  # of the task's kernels


def serve(connection: Connection, device: torch.device, fenced: bool, geometry: Geometry | None) -> None:
    """Sends None once it is ready, and then a Reply for each Task."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the runner decides what an interrupt ends
    faulthandler.enable()
    threading.Thread(target=_end_with_runner, daemon=True).start()
    os.environ[SELF_CHECK_VARIABLE] = "0"  # a wrong kernel must fail its cases, not step aside from them
    torch.set_num_threads(1)  # the cores go to processes, and idle threads would spin on a busy machine
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.zeros(1, device=device).item()
    known = _packages()
    with contextlib.suppress(EOFError, ConnectionError):  # the run is over
        connection.send(None)
        while True:
            task = connection.recv()
            case = CASES[task.case]
            result = judge(case, device, task.kernels, fenced, geometry)
            broke_off = result.status is Status.FAILED or result.message == _NO_MEMORY
            healthy = not broke_off or _survived(case, device)
            surveyed = _survey(task.kernels, device, geometry) if healthy else None
            connection.send(Reply(result, healthy, _packages() - known, surveyed))


def judge(
    case: Case, device: torch.device, kernels: str, fenced: bool = True, geometry: Geometry | None = None
) -> Result:
    """Unless a geometry is asked for, a case that the provider objects to runs again at one that it accepts."""
    result = _attempt(case, device, kernels, fenced, geometry)
    if geometry or result.status is not Status.UNSUPPORTED or not case.refits:
        return result
    if not (accepted := _accepted(kernels, device)):
        return result
    result = _attempt(case, device, kernels, fenced, accepted)
    place = [f"at {accepted}"] if result.ran else []
    return dataclasses.replace(result, message="\n".join(filter(None, [result.message, *place])))


def _accepted(kernels: str, device: torch.device) -> Geometry | None:
    try:
        return accepted_geometry(kernels, device)
    except Exception:  # a provider whose objections raise fails its cases, which say so
        return None


def _survey(kernels: str, device: torch.device, asked: Geometry | None) -> Survey | None:
    accepted = None if asked else _accepted(kernels, device)
    try:
        return dataclasses.replace(survey(kernels, device), geometry=str(accepted) if accepted else None)
    except UnsupportedError:  # it does not load
        return None


def _attempt(case: Case, device: torch.device, kernels: str, fenced: bool, geometry: Geometry | None) -> Result:
    start, status, message = time.perf_counter(), Status.PASSED, ""
    try:
        execute(case, device, kernels, fenced=fenced, geometry=geometry)
        if "attend" in case.operations and rounds_queries(kernels, device):
            message = f"within {FP8_ATTENTION_TOLERANCE:.0%}, the tolerance for attention in fp8"
    except Mismatch as mismatch:
        status, message = Status.FAILED, str(mismatch)
    except NotRun as missing:
        status, message = Status.NOT_RUN, str(missing)
    except UnsupportedError as refusal:
        # In one line, and without the providers that were not asked.
        reasons = [line.strip() for line in str(refusal).splitlines()[1:] if not line.endswith("rules it out")]
        status, message = Status.UNSUPPORTED, "; ".join(reasons) or str(refusal)
    except Exception as error:
        if _lacks_memory(error, case, device):
            status, message = Status.NOT_RUN, _NO_MEMORY
        else:
            frames = "".join(traceback.format_tb(error.__traceback__, limit=-_TRACE_FRAMES))
            status, message = Status.FAILED, f"{type(error).__name__}: {error}\n{frames}".rstrip()
    return Result(kernels, case.name, status, message, round(time.perf_counter() - start, 3))


def _lacks_memory(error: Exception, case: Case, device: torch.device) -> bool:
    """Whether the machine is to blame. A case that exhausts a card with room to spare is the kernel's fault."""
    # The driver's own refusal, unlike that of torch's allocator, has no class.
    if not isinstance(error, torch.OutOfMemoryError) and "error: out of memory" not in str(error):
        return False
    return _free_bytes(device) < _AMPLE_BYTES[case.size]


def _free_bytes(device: torch.device) -> int:
    """What other processes have left to this one."""
    try:
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) if device.type == "cuda" else 0
    except RuntimeError:
        return 0


def _end_with_runner() -> None:
    """If the runner is killed, a worker that hangs would otherwise hold the card for good."""
    if runner := multiprocessing.parent_process():
        runner.join()
        os._exit(1)


def _survived(case: Case, device: torch.device) -> bool:
    if case.graph:
        return False  # a capture that broke off leaves streams and generators in doubt
    try:
        return bool(torch.ones(1, device=device).item())
    except RuntimeError:  # after an illegal access, every call to the device fails
        return False


def _packages() -> frozenset[str]:
    return frozenset(name.partition(".")[0] for name in list(sys.modules)) - sys.stdlib_module_names
