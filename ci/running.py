"""Runs one target on this machine, and makes one report of what its commands wrote."""

import contextlib
import dataclasses
import importlib.util
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from fnmatch import fnmatchcase
from pathlib import Path
from xml.etree import ElementTree

import torch

from portable_nsa.cli import common
from portable_nsa.conformance import provenance
from portable_nsa.conformance.matrix.merging import is_vendor_library
from portable_nsa.conformance.matrix.targets import MatrixTarget
from portable_nsa.conformance.report import Report, Result, Status

from .packages import NOT_RUN

ROOT = Path(__file__).resolve().parents[1]
_GRACE_SECONDS = 15
_CASE_ID = re.compile(r"\[(?P<kernels>[^/\]]+)-(?P<case>[a-z]+/[^\]]+)\]$")


class Absent(Exception):
    """This machine lacks what the target needs."""


class Broken(Exception):
    """A command gave no verdict."""


def run(target: MatrixTarget) -> Report:
    """A command that cannot run here gets one result, "not run", under the target's own name."""
    environment = common.environment(torch.device("cpu"))
    report = Report(target.evidence, environment, provenance.commit(), provenance.now(), target=target.name)
    start = time.monotonic()
    try:
        for command in target.commands:
            try:
                _run_command(target, command, _device(target), start + 60 * target.minutes, report)
            except Absent as absent:
                report.results.append(Result("", target.name, Status.NOT_RUN, str(absent)))
    except (Broken, OSError) as broken:  # a full disk leaves no room for the command's own report
        report.error = str(broken)
    report.seconds = round(time.monotonic() - start, 1)
    return report


def _device(target: MatrixTarget) -> str:
    for module in target.modules:
        if importlib.util.find_spec(module) is None:
            raise Absent(f"{module} is not installed")
    if target.card is None:
        return "cpu"
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        if target.is_card(card.name, getattr(card, "gcnArchName", "").partition(":")[0]):
            return f"cuda:{index}"
    raise Absent(f"no {target.card} here")


def _run_command(target: MatrixTarget, command: str, device: str, deadline: float, report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        written = Path(folder, "report")
        words = [re.sub("{json}|{junit}", lambda _: str(written), word) for word in shlex.split(command)]
        status, last_line = _execute(target, [word.replace("{device}", device) for word in words], deadline)
        if status == NOT_RUN:
            raise Absent(last_line)
        ending = f"was stopped after {target.minutes:g} minutes" if status is None else f"exited with status {status}"
        try:
            results, error = _read_junit(written) if "{junit}" in command else _read_json(written, report)
        except (ValueError, OSError, ElementTree.ParseError):
            raise Broken(f"`{command}` {ending} and left no report: {last_line}") from None
    settings = [f"{name}={value}" for name, value in target.environment.items()]
    again = shlex.join([*settings, "python", *shlex.split(command)]).replace("'{junit}'", "report.xml")
    for result in results:
        repeat = result.repeat or again if result.status is Status.FAILED else ""
        report.results.append(dataclasses.replace(result, repeat=repeat, mocked=_is_mocked(result, target)))
    # A failed case explains the status 1, and no other.
    explained = status == 0 or (status == 1 and any(result.status is Status.FAILED for result in results))
    if error or not explained or not results:
        raise Broken(f"`{command}` {ending}: {error or last_line}")


def _is_mocked(result: Result, target: MatrixTarget) -> bool:
    """Without its card or an emulator of it, only a mock of a vendor's library can have run."""
    without_card = target.card is None and target.evidence != "emulated"
    listed = any(fnmatchcase(result.case, pattern) for pattern in target.mocks)
    return result.ran and (listed or (without_card and is_vendor_library(result.kernels)))


def _execute(target: MatrixTarget, words: list[str], deadline: float) -> tuple[int | None, str]:
    """The exit status, or None past the deadline, and the last line of output."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.Popen(
        [sys.executable, *words],
        cwd=ROOT,
        env={**environment, "PYTHONUNBUFFERED": "1", **target.environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,  # so that its workers can be stopped with it
    )
    last = deque(["no output"], maxlen=1)

    def relay() -> None:
        for line in process.stdout or ():
            print(f"{target.name}| {line}", end="", file=sys.stderr, flush=True)
            last.extend(filter(None, [line.strip()]))

    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    status = None
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = process.wait(max(0, deadline - time.monotonic()))
    finally:
        process.send_signal(signal.SIGINT)  # lets it write the results so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        reader.join(_GRACE_SECONDS)
    return status, last[0]


def _read_json(path: Path, whole: Report) -> tuple[list[Result], str | None]:
    part = Report.read(path)
    whole.environment, whole.level = part.environment, part.level
    whole.surveys |= part.surveys
    if part.evidence != whole.evidence:
        return [], part.error or f"expected the evidence '{whole.evidence}', got '{part.evidence}'"
    return part.results, part.error


def _read_junit(path: Path) -> tuple[list[Result], str | None]:
    """pytest's tests as results. An error outside a test, as in collecting or in a fixture, blames no kernel."""
    results, errors = [], []
    for test in ElementTree.parse(path).iter("testcase"):
        name = test.get("name")
        if name is None:  # an interrupted pytest leaves an empty element
            continue
        case = _CASE_ID.search(name)
        kernels, label = case.groups() if case else ("", f"{test.get('classname', '').rpartition('.')[2]}::{name}")
        status, message = Status.PASSED, ""
        if (failure := test.find("failure")) is not None:
            status, message = Status.FAILED, failure.get("message", "")
        elif (error := test.find("error")) is not None:
            status, message = Status.NOT_RUN, error.get("message", "")
            if "crashed while running" in message:  # how xdist reports a test that took its worker down
                status = Status.FAILED
            else:
                errors.append(f"{name}: {message}")
        elif (skip := test.find("skipped")) is not None:
            reason = skip.get("message", "")
            message = reason.removeprefix("unsupported:").strip()
            status = Status.UNSUPPORTED if reason.startswith("unsupported:") else Status.NOT_RUN
        results.append(Result(kernels, label, status, message, float(test.get("time", 0))))
    return results, errors[0] if errors else None
