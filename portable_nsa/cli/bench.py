"""`portable-nsa bench`."""

import argparse
import contextlib
import importlib.util
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..bench import accept, floor, overheads, peers, report, suite, summary, workloads
from ..devices.target import current
from ..errors import InputError
from ..inputs import arguments
from ..runtime import dispatch, providers
from . import common, console, files

_CHART_SUFFIXES = (".svg", ".png", ".pdf")
# Launches come last: once the profiler has started, it slows the host's side of every launch.
_OTHER_ROWS = ("accept", "cold", "launches")
_Measure = Callable[[torch.device, dispatch.Choice], dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    rows = f"1 to 10, other rows by name, the groups {', '.join([*workloads.GROUPS, *_OTHER_ROWS])}, or all"
    parser.add_argument("--rows", nargs="+", metavar="ROW", help=f"{rows} (default: main, or with --load all)")
    kernels = f"one or more choices to compare: {common.KERNELS_HELP} (default: native, or reference on a CPU)"
    parser.add_argument("--kernels", nargs="+", metavar="K", help=kernels)
    others = f"of {', '.join(peers.MODULES)}, or none (default: all that are installed)"
    parser.add_argument("--peers", nargs="+", default=list(peers.MODULES), metavar="PEER", help=others)
    compared = "also time each stage with these providers, or without names with all that are usable"
    parser.add_argument("--providers", nargs="*", metavar="NAME", help=compared)
    common.add_device(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report to FILE")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw it as .svg, .png or .pdf; needs matplotlib")
    parser.add_argument("--load", type=Path, metavar="FILE", help="show a saved report instead of measuring")


def run(args: argparse.Namespace) -> int:
    files.check_writable(json=args.json, chart=args.chart)
    if args.chart and args.chart.suffix.lower() not in _CHART_SUFFIXES:
        raise InputError(f"chart: expected a name that ends in {', '.join(_CHART_SUFFIXES)}, got {args.chart}")
    if args.chart and not importlib.util.find_spec("matplotlib"):
        raise InputError("chart: needs matplotlib, which the extra portable-nsa[chart] installs")
    if not args.load:
        return _finish(_measure(args), [], args)
    results = report.read(args.load)
    try:
        if args.rows:
            _keep_rows(results, args)
        table = [line for row in results["rows"] for line in report.lines(row)]
        return _finish(results, [*_heading(results, with_columns=bool(results["rows"])), *table], args)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(
            f"{args.load}: the report is incomplete or damaged ({type(error).__name__}: {error})"
        ) from None


def _row_names(words: list[str]) -> list[str]:
    return [name for word in _split(words) for name in ([*workloads.GROUPS, *_OTHER_ROWS] if word == "all" else [word])]


def _keep_rows(results: dict[str, Any], args: argparse.Namespace) -> None:
    if args.json and args.json.resolve() == args.load.resolve():
        raise InputError("--json: expected another file than that of --load, which would lose its other rows")
    names, saved = _row_names(args.rows), {row["name"]: row for row in results["rows"]}
    chosen = workloads.named(name for name in names if name not in _OTHER_ROWS)
    results["rows"] = [saved[workload.name] for workload in chosen if workload.name in saved]
    results.update({name: {} for name in _OTHER_ROWS if name not in names})
    if not any(results[name] for name in ("rows", *_OTHER_ROWS)):
        raise InputError(f"{args.load}: has none of the rows {', '.join(args.rows)}")
    _add_means(results)


def _add_means(results: dict[str, Any]) -> None:
    results["mean_speedups"] = {name: report.mean_speedups(results["rows"], name) for name in results["kernels"]}


def _as_json(results: dict[str, Any]) -> bytes:
    return (json.dumps(results, indent=1) + "\n").encode()


@contextlib.contextmanager
def _saved_if_interrupted(results: dict[str, Any], path: Path | None) -> Iterator[None]:
    """Beside `path`, which may hold a whole report."""
    try:
        yield
    except KeyboardInterrupt:
        if path and results["rows"]:
            _add_means(results)
            partial = path.with_name(f"{path.stem}.partial{path.suffix}")
            troubles = files.write_each([(partial, lambda: _as_json(results))])
            console.complain(common.PROGRAM, *troubles or [f"interrupted. The rows so far are in {partial}"])
        raise


def _finish(results: dict[str, Any], unshown: list[str], args: argparse.Namespace) -> int:
    """The files come before the last lines, whose reader may have left."""
    lines, failed = [*unshown, *_ending(results)], _has_failures(results)
    as_json = args.json, lambda: _as_json(results)
    troubles = files.write_each([as_json, (args.chart, lambda: _chart(results, args.chart))])
    for line in lines:
        print(line)
    console.complain(common.PROGRAM, *troubles)
    return 1 if failed else 2 if troubles else 0


def _chart(results: dict[str, Any], path: Path) -> bytes:
    from ..bench import chart  # it needs matplotlib

    return chart.render(results, path.suffix[1:].lower())


def _has_failures(results: dict[str, Any]) -> bool:
    outcomes = [*(results[name] for name in _OTHER_ROWS), *(row["results"] for row in results["rows"])]
    if any("error" in result for by_kernels in outcomes for result in by_kernels.values()):
        return True
    return any(stage["failures"] for row in results["rows"] for stage in row["providers"].values())


def _measure(args: argparse.Namespace) -> dict[str, Any]:
    names = _row_names(args.rows or ["main"])
    chosen = workloads.named(name for name in names if name not in _OTHER_ROWS)
    device = arguments.resolve_device(args.device)
    on_gpu = device.type == "cuda"
    kernels = {text: common.kernel_choice(text) for text in args.kernels or ["native" if on_gpu else "reference"]}
    wanted = [name for name in _split(args.peers) if name != "none"]
    for name in wanted:
        arguments.one_of("peers", name, peers.MODULES)
    compared = None if args.providers is None else _split(args.providers)
    for name in compared or ():
        arguments.one_of("providers", name, [provider.name for provider in providers.every()])
    if not on_gpu and args.device is None:
        raise InputError("bench needs a GPU, and torch sees none. To time the reference, try --device cpu --rows 1")
    with current(device), torch.no_grad():
        modules, status = peers.load(wanted if on_gpu else ())
        limits = floor.ceilings(device)
        results: dict[str, Any] = {
            "format": report.FORMAT,
            "version": report.VERSION,
            "environment": common.environment(device),
            "peers": status,
            "ceilings_per_us": limits and limits._asdict(),
            "picks": report.PICKS,
            "kernels": list(kernels),
            "rows": [],
            **{name: {} for name in _OTHER_ROWS},
        }
        print(*_heading(results, with_columns=bool(chosen)), sep="\n")
        measures: dict[str, _Measure] = {
            "accept": lambda device, choice: {"rows": accept.measure(device, choice, "flashinfer" in modules)},
            "cold": overheads.first_call,
            "launches": overheads.launches,
        }
        with _saved_if_interrupted(results, args.json):
            for row in suite.measure(chosen, device, kernels, modules, limits, compared):
                results["rows"].append(row)
                print(*report.lines(row), sep="\n", flush=True)
            for name in _OTHER_ROWS:
                for label, choice in kernels.items() if name in names else ():
                    try:
                        results[name][label] = measures[name](device, choice)
                    except Exception as error:  # the rows that were measured before must still be written
                        results[name][label] = report.failure(error)
    _add_means(results)
    return results


def _heading(results: dict[str, Any], with_columns: bool) -> Iterator[str]:
    yield common.headline(results["environment"])
    yield "Peers: " + ("; ".join(f"{name} {status}" for name, status in results["peers"].items()) or "none")
    if with_columns:
        yield from (results["picks"], "", report.HEADER.rstrip())


def _ending(results: dict[str, Any]) -> Iterator[str]:
    if lines := list(summary.lines(results)):
        yield from ("", *lines)
    for kernels, result in results["accept"].items():
        yield f"\nkernels={kernels}"
        yield f"accept FAILED: {result['error']}" if "error" in result else accept.table(result["rows"])


def _split(words: list[str]) -> list[str]:
    return [name for word in words for name in word.split(",") if name]
