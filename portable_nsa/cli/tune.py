"""`portable-nsa tune`."""

import argparse
import contextlib
import math
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator

import torch

from ..config import _EXTENDED_PRESETS, _PRESETS, Config
from ..contract.formats import INDEX_FORMATS, LATENT_FORMATS
from ..devices import target
from ..devices.target import Target, current
from ..errors import InputError
from ..inputs import arguments
from ..tables import files as tables
from ..tables.shape import Shape
from ..tables.table import Rule
from ..tuning import cells
from ..tuning.search import Outcome, Search
from ..tuning.workers import Workers
from . import common, console, files

_INDEX_FORMATS = [name for name, each in INDEX_FORMATS.items() if each.fp8]
_MODELS = f"{', '.join(_PRESETS | _EXTENDED_PRESETS)}, a checkpoint folder or a config.json"
_WORKER_BYTES, _MOST_JOBS = 2 << 30, 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    models = f"{_MODELS} (default: {' and '.join(_PRESETS)})"
    add("--model", nargs="+", default=list(_PRESETS), metavar="M", help=models)
    add("--tp", nargs="+", type=int, metavar="N", help="for one of N tensor-parallel ranks (default: 8 and 1)")
    add("--latent-format", nargs="+", choices=LATENT_FORMATS, help="(default: all that the model allows)")
    add("--index-format", nargs="+", choices=_INDEX_FORMATS, help="(default: fp8, and on ROCm both)")
    add("--jobs", type=int, metavar="N", help="processes that compile (default: one for each core, as memory allows)")
    add("--timeout", type=float, default=900, metavar="SECONDS", help="for one candidate's turn (default: 900)")
    common.add_device(parser)


def run(args: argparse.Namespace) -> int:
    configs, device = list(_configs(args)), arguments.resolve_device(args.device)
    if not 0 < args.timeout < math.inf:
        raise InputError(f"--timeout: expected a positive number of seconds, got {args.timeout}")
    if (card := target.of(device)).vendor == "cpu":
        raise InputError(f"tune needs a GPU, and {'torch sees none' if args.device is None else 'got the CPU'}")
    jobs = _default_jobs(device) if args.jobs is None else arguments.integer("--jobs", args.jobs, 1)
    latent = args.latent_format or [name for name in LATENT_FORMATS if _suits(name, configs)]
    for name, config in ((name, config) for name in latent for config in configs):
        LATENT_FORMATS[name].check(config)
    index = args.index_format or (_INDEX_FORMATS if card.vendor == "rocm" else ["fp8"])
    path, start = tables.path(card), time.monotonic()
    path.parent.mkdir(parents=True, exist_ok=True)
    files.check_writable(tuning=path)
    print(common.headline(common.environment(device)), flush=True)

    outcomes: list[Outcome] = []
    with current(device), _without_stale_warning(), contextlib.closing(Workers(device, args.timeout)) as workers:
        search = Search(card, cells.cells(card, configs, latent, index), workers)
        search.compile(jobs, _progress())
        for outcome in search.measure():
            if not outcomes or outcomes[-1].cell.family != outcome.cell.family:
                print(f"\n{_title(outcome.cell.family):<34}{'untuned us':>22}{'tuned us':>10}{'gain':>7}  choice")
            outcomes.append(outcome)
            print(_line(outcome), flush=True)

    rules = [outcome.rule(card) for outcome in outcomes if outcome.times]
    troubles = files.write_each([(path, lambda: tables.encode(card, _with_earlier(card, rules)))]) if rules else []
    print("", *_summary(outcomes, search), sep="\n")
    if rules and not troubles:
        print(f"Stored in {path}, after {time.monotonic() - start:.0f} s.")
    console.complain(common.PROGRAM, *troubles)
    return 1 if len(rules) < len(outcomes) else 2 if troubles else 0


def _configs(args: argparse.Namespace) -> Iterator[Config]:
    """Each kind of layer, as the kernels see it."""
    for name in args.model:
        if name.lower() in _PRESETS | _EXTENDED_PRESETS:
            kinds = [Config.preset(name.lower())]
        elif name and os.path.lexists(os.path.expanduser(name)):
            kinds = [layer.config for layer in Config.layers(name) if layer.config]
        else:
            raise InputError(f"--model: expected {_MODELS}, got {name!r}")
        for whole in dict.fromkeys(kind._basic() for kind in kinds):
            yield from (whole._shard(tp) for tp in args.tp or (math.gcd(8, whole.heads), 1))


def _suits(latent_format: str, configs: list[Config]) -> bool:
    with contextlib.suppress(InputError):
        for config in configs:
            LATENT_FORMATS[latent_format].check(config)
        return True
    return False


def _default_jobs(device: torch.device) -> int:
    return max(1, min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info(device)[0] // _WORKER_BYTES, _MOST_JOBS))


@contextlib.contextmanager
def _without_stale_warning() -> Iterator[None]:
    """A stale file is about to be replaced."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "portable_nsa: .* is set aside")
        yield


def _with_earlier(card: Target, rules: list[Rule]) -> list[Rule]:
    """What was measured for other models and formats stays."""

    def family(rule: Rule) -> dict[str, object]:
        return {fact: value for fact, value in rule.when.items() if fact not in cells.BATCH_FACTS}

    measured = [family(rule) for rule in rules]
    return rules + [rule for rule in tables.stored(card).rules if family(rule) not in measured]


def _progress() -> Callable[[int, int], None]:
    """A terminal gets one line that counts, and a log a line for each tenth."""

    def show(done: int, total: int) -> None:
        if sys.stderr.isatty():
            print(f"\rCompiled {done} of {total} candidates", end="\n" * (done == total), file=sys.stderr, flush=True)
        elif 10 * done // total > 10 * (done - 1) // total:
            print(f"Compiled {done} of {total} candidates", file=sys.stderr, flush=True)

    return show


def _title(family: Shape) -> str:
    return ", ".join([family.operation, *[f"{family.heads} heads"] * bool(family.heads), family.format])


def _line(outcome: Outcome) -> str:
    workload, times, usual = outcome.cell.workload, outcome.times, outcome.untuned
    batch = f"  {len(workload.contexts)} x {workload.new} tokens at {workload.contexts[0] >> 10}K"
    if not times:
        return f"{batch:<34}no candidate was right"
    best = outcome.ranking[0]
    before = f"{usual.provider.name} {times[usual]:.1f}" if usual else "none"
    gain = f"{times[usual] / times[best]:.2f}" if usual else ""
    return f"{batch:<34}{before:>22}{times[best]:>10.1f}{gain:>7}  {best}"


def _summary(outcomes: list[Outcome], search: Search) -> Iterator[str]:
    for (family, candidate), reason in search.failures.items():
        yield f"Left out of {_title(family)}: {candidate}: {reason}"
    gains: dict[str, list[float]] = {}
    for each in outcomes:
        if usual := each.untuned:
            gains.setdefault(each.cell.shape.operation, []).append(each.times[usual] / each.times[each.ranking[0]])
    means = ", ".join(f"{operation} {statistics.geometric_mean(values):.2f}" for operation, values in gains.items())
    yield f"Timed {sum(len(each.times) for each in outcomes)} calls. Gains in geometric mean: {means or 'none'}."
