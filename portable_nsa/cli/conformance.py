"""`portable-nsa conformance`."""

import argparse
import contextlib
import dataclasses
import math
import os
import shlex
import sys
import textwrap
import time
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from ..conformance import coverage, provenance
from ..conformance.case import Case, Size
from ..conformance.cases import CASES
from ..conformance.coverage import Coverage
from ..conformance.geometry import Geometry
from ..conformance.report import Report, Result, Status, tally
from ..conformance.runner import Runner, RunnerError, default_jobs
from ..conformance.worker import Task
from ..contract.formats import INDEX_FORMATS, LATENT_FORMATS
from ..devices import target
from ..devices.target import current
from ..errors import InputError
from ..inputs import arguments
from ..runtime import dispatch, providers
from . import common, console, files

_TIMEOUT_SECONDS = 300
_PROGRESS_SECONDS = 10  # between lines, where the output is not a terminal
_INTERRUPTED = "interrupted"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_device(parser)
    parser.add_argument(
        "--kernels",
        default="auto",
        help="what to test, joined by commas: auto (the default), native, a provider's name, module:PATH, "
        "or all for every usable provider",
    )
    parser.add_argument("--level", choices=("quick", "full"), default="quick", help="default: quick")
    parser.add_argument("-k", dest="pattern", metavar="PATTERN", help="a case's name, a part of one, or a glob")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report")
    parser.add_argument("--junit", type=Path, metavar="FILE", help="write the report as JUnit XML")
    parser.add_argument("--jobs", type=int, metavar="N", help="worker processes (default: by cores and memory)")
    parser.add_argument(
        "--timeout", type=float, default=_TIMEOUT_SECONDS, metavar="SECONDS", help="for one case (default: %(default)s)"
    )
    parser.add_argument("--sanitizer", action="store_true", help="for compute-sanitizer: no guard bytes or graphs")
    parser.add_argument("--list", action="store_true", help="print the cases and the operations that they test")
    add = parser.add_argument_group(
        "geometry", "Any of these runs the cases at one geometry. With none, one is found for a provider that needs it."
    ).add_argument
    add("--model", help=f"{common.MODELS_HELP} (default: glm-5)")
    add("--tp", type=int, metavar="N", help="tensor-parallel ranks, of which this is one (default: 1)")
    add("--latent-format", dest="latent", choices=LATENT_FORMATS, help="(default: fp8)")
    add("--index-format", dest="index", choices=INDEX_FORMATS, help="(default: fp8)")
    add("--page-size", type=int, metavar="N", help="(default: 64)")


def run(args: argparse.Namespace) -> int:
    geometry = _geometry(args)
    cases = _cases(args.level, args.pattern, args.sanitizer, geometry)
    if args.list:
        print("\n".join(f"{case.name:<56}{' '.join(case.operations)}" for case in cases))
        return 0
    device, runner = _prepare(args, geometry)
    names, required = _providers(args.kernels, device)
    environment = common.environment(device)
    started = provenance.now()
    report = Report(_evidence(names, device), environment, provenance.commit(), started, 0, args.level, args.pattern)
    print(common.headline(environment))
    print(f"cases: {len(cases)}; kernels: {', '.join(names)}; evidence: {report.evidence}")
    if geometry:
        print(f"geometry: {geometry}; {geometry.config.heads} heads, top-k {geometry.config.topk}")
    # Providers share kernels, so one worker takes a case for all of them and compiles those kernels once.
    _run_all(runner, [Task(name, case.name) for case in cases for name in names], report)
    report.results.sort(key=lambda result: names.index(result.kernels))
    report.surveys = {name: runner.surveys[name] for name in names if name in runner.surveys}
    imported = provenance.versions(runner.modules)
    report.environment = environment | {"driver": provenance.driver() if device.type == "cuda" else None} | imported
    as_json = _destination(args.json, report), lambda: report.to_json().encode()
    as_junit = _destination(args.junit, report), lambda: report.to_junit().encode()
    troubles = files.write_each([as_json, as_junit])
    print(_summary(report, names))
    return _exit_status(report, required, troubles)


def _destination(path: Path | None, report: Report) -> Path | None:
    chosen = path and report.destination(path)
    if chosen != path:
        print(f"{path} keeps an earlier run's results, and this run's go to {chosen}", file=sys.stderr)
    return chosen


def _geometry(args: argparse.Namespace) -> Geometry | None:
    layout = {name: value for name in ("latent", "index", "page_size") if (value := getattr(args, name)) is not None}
    if args.model is None and args.tp is None and not layout:
        return None
    if "page_size" in layout:
        arguments.size("--page-size", args.page_size, 1)
    model, tp = "glm-5" if args.model is None else args.model, 1 if args.tp is None else args.tp
    return Geometry(model, tp, common.model_config(model, tp), **layout)


def _cases(level: str, pattern: str | None, sanitizer: bool, geometry: Geometry | None) -> list[Case]:
    """A case's whole name selects it alone, at either level."""
    if pattern in CASES:
        matching = cases = [CASES[pattern]]
    else:
        matching = [case for case in CASES.values() if fnmatchcase(case.name, f"*{pattern or ''}*")]
        cases = [case for case in matching if level == "full" or case.size is Size.SMALL]
        cases = [case for case in cases if not (sanitizer and case.graph)]
    if not cases:
        hint = f"{len(matching)} are left out by --level or --sanitizer" if matching else "--list prints their names"
        raise InputError(f"-k: no case matches {pattern!r}; {hint}")
    # `accept` has no geometry.
    cases = [case for case in cases if not geometry or case.refits or case.operations == ("accept",)]
    if not cases:
        raise InputError(f"-k: what {pattern!r} matches has a geometry of its own, so it cannot run at {geometry}")
    return cases


def _prepare(args: argparse.Namespace, geometry: Geometry | None) -> tuple[torch.device, Runner]:
    files.check_writable(json=args.json, junit=args.junit)
    if not 0 < args.timeout < math.inf:
        raise InputError(f"--timeout: expected a positive number of seconds, got {args.timeout}")
    device = arguments.resolve_device(args.device)
    jobs = default_jobs(device) if args.jobs is None else arguments.integer("--jobs", args.jobs, 1)
    # Workers inherit these.
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    if args.sanitizer:
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # so that each tensor ends where its allocation does
    if providers.MODULE_PREFIX in args.kernels and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return device, Runner(device, jobs, args.timeout, fenced=not args.sanitizer, geometry=geometry)


def _providers(text: str, device: torch.device) -> tuple[list[str], list[str]]:
    """All that are to be tested, and those among them that must run a case."""
    asked = [name.strip() for name in text.split(",")]
    required = [name for name in asked if name != "all"]
    for name in required:
        dispatch.normalise(name)
    usable, card = [], target.of(device)
    if "all" in asked:
        with current(device):
            usable = providers.usable(card)
        # If the project's own kernels for this card do not load, the others must not pass in their place.
        required += [own.name for own in providers.PROVIDERS if own.native and {card.arch, card.vendor} & {*own.serves}]
    # As everywhere, a GPU uses the reference only when it is named.
    usable = [name for name in usable if name != "reference" or device.type == "cpu"]
    return list(dict.fromkeys(required + usable)), required


def _evidence(names: list[str], device: torch.device) -> str:
    if device.type == "cpu":
        native = any(name == "native" or getattr(providers.find(name), "native", False) for name in names)
        return "interpreter" if native else "cpu"
    return "interpreter" if os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on") else "hardware"


def _run_all(runner: Runner, tasks: list[Task], report: Report) -> None:
    """Fills in the report's results, in the order of `tasks`, even if the run is cut short."""
    done: dict[Task, Result] = {}
    start = shown = time.monotonic()
    terminal = sys.stderr.isatty()
    erase = "\r\x1b[K" if terminal else ""
    try:
        with contextlib.closing(runner.run(tasks)) as results:
            for result in results:
                if result.status is Status.FAILED:
                    result = dataclasses.replace(result, repeat=_repeat(result, runner))
                    print(erase, end="", file=sys.stderr, flush=True)
                    details = textwrap.indent(f"{result.message}\nrepeat: {result.repeat}", "  ")
                    print(f"FAILED {result.kernels} {result.case}\n{details}", flush=True)
                done[Task(result.kernels, result.case)] = result
                if terminal or time.monotonic() > shown + _PROGRESS_SECONDS:
                    shown = time.monotonic()
                    line = f"{erase}[{len(done)}/{len(tasks)}] {shown - start:.0f} s: {tally(done.values())}"
                    print(line, end="" if terminal else "\n", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        report.error = _INTERRUPTED
    except RunnerError as error:
        report.error = str(error)
    print(erase, end="", file=sys.stderr, flush=True)
    report.seconds = round(time.monotonic() - start, 1)
    report.results = [done.get(task) or Result(*task, Status.NOT_RUN, "the run was cut short") for task in tasks]
    if runner.geometry:
        report.results = [dataclasses.replace(result, geometry=str(runner.geometry)) for result in report.results]


def _repeat(result: Result, runner: Runner) -> str:
    words = ["--device", str(runner.device), "--kernels", result.kernels, "-k", result.case]
    if runner.timeout != _TIMEOUT_SECONDS:
        words += ["--timeout", f"{runner.timeout:g}"]
    if not runner.fenced:
        words.append("--sanitizer")
    return shlex.join(["portable-nsa", "conformance", *words, *(runner.geometry.options if runner.geometry else ())])


def _summary(report: Report, names: list[str]) -> str:
    lines = [""]
    for name in names:
        results = [result for result in report.results if result.kernels == name]
        covered = Coverage(report, name)
        lines.append(f"{name}: {tally(results)}")
        noted = (result for result in results if result.message and result.status is not Status.FAILED)
        reasons = Counter((result.status, " ".join(result.message.split())) for result in noted)
        lines += [f"  {count:>4} {status}: {reason}" for (status, reason), count in reasons.most_common()]
        if covered.ran:
            lines += [f"  {line}" for line in (*covered.lines(), _verdict(covered, results))]
    return "\n".join([*lines, f"{tally(report.results)}, in {report.seconds:.0f} s"])


def _verdict(covered: Coverage, results: list[Result]) -> str:
    exercised = f"{covered.fraction} parts of the contract were exercised"
    if any(result.status is Status.FAILED for result in results):
        return f"FAILED; {exercised}"
    if covered.whole:
        return f"PASSED; {exercised}, the core ones among them"
    return f"{'TOO LITTLE TESTED' if covered.declined else 'PASSED IN PART'}; {exercised}, and not all the core ones"


def _exit_status(report: Report, required: list[str], unwritten: list[str]) -> int:
    ran = {result.kernels for result in report.results if result.ran}
    idle = [name for name in dict.fromkeys(required) if name not in ran]
    trouble = report.error or (f"no case ran for {', '.join(idle) or 'any provider'}" if idle or not ran else None)
    troubles = [*unwritten, trouble] if trouble else unwritten
    for covered in (Coverage(report, name) for name in dict.fromkeys(required) if name in ran and not report.error):
        if covered.declined:
            troubles = [
                *troubles,
                f"too little ran for {covered.kernels}, which lacks {coverage.named(covered.declined)}",
            ]
    console.complain(common.PROGRAM, *troubles)
    if report.error == _INTERRUPTED:
        return 130
    return 1 if any(result.status is Status.FAILED for result in report.results) else 2 if troubles else 0
