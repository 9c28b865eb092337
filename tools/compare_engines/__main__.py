"""Starts an engine with and without the plugin on loopback, checks that the outputs agree, and writes the table."""

import argparse
import contextlib
import importlib.metadata
import itertools
import json
import signal
import sys
from pathlib import Path
from typing import Any

import torch

from . import models, report, workload
from .side import ENGINES, EngineStoppedError, Side

_CACHES = "bf16", "fp8"


def compare(options: argparse.Namespace, model: str, cache: str) -> dict[str, Any]:
    layers = options.layers or models.MODELS[model]["num_hidden_layers"]
    folder = options.out.resolve() / f"{model}-{cache}"
    folder.mkdir(parents=True, exist_ok=True)
    models.write_config(folder, model, layers)
    launches, outputs, timings = ENGINES[options.engine].launches(cache, layers, options.arguments), {}, {}
    for names in [list(launches)] if options.together else [[name] for name in launches]:
        with contextlib.ExitStack() as stack:
            started = (Side(options.engine, name, folder, launches[name]) for name in names)
            sides = {side.name: stack.enter_context(contextlib.closing(side)) for side in started}
            outputs |= {name: side.outputs() for name, side in sides.items()}
            timings |= workload.timings({name: side.run for name, side in sides.items()})
    distances = {row: report.disagreement(stock, outputs["plugin"][row]) for row, stock in outputs["stock"].items()}
    return {"model": model, "layers": layers, "cache": cache, "disagreement": distances, "timings": timings}


def compare_all(options: argparse.Namespace, heading: str) -> list[str]:
    """Writes the results as they come, and returns the failures. None of those ends the other comparisons."""
    done, tables, failures = [], [], []
    for model, cache in itertools.product(options.models, options.caches):
        try:
            done.append(comparison := compare(options, model, cache))
            wrong = {row: d for row, d in comparison["disagreement"].items() if d > report.MOST_DISAGREEMENT}
            cause = f"the outputs disagree in {wrong}" if wrong else None
        except EngineStoppedError as error:
            cause = str(error)
        if cause:
            failures.append(f"{model}, {cache} cache: {cause}")
        tables.append(failures[-1] if cause else report.table(comparison))
        print(f"\n{tables[-1]}", flush=True)
        (options.out / "results.json").write_text(json.dumps({"setting": heading, "comparisons": done}, indent=1))
        (options.out / "table.md").write_text("\n\n".join([heading, *tables]) + "\n")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--engine", choices=ENGINES, required=True)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--caches", nargs="+", choices=_CACHES, default=list(_CACHES))
    parser.add_argument("--layers", type=int, help="fewer than the model's, for a smaller card")
    parser.add_argument("--together", action="store_true", help="alternate the rounds, if the card holds all engines")
    parser.add_argument("--arguments", type=json.loads, default={}, help="JSON of more arguments for each engine")
    parser.add_argument("--out", type=Path, help="for the table, JSON and logs; build/compare-ENGINE by default")
    options = parser.parse_args()
    if options.layers is not None and options.layers < 1:
        parser.error(f"--layers: expected at least 1, got {options.layers}")
    if not isinstance(options.arguments, dict):
        parser.error(f"--arguments: expected a JSON object, got {json.dumps(options.arguments)}")
    name, options.out = ENGINES[options.engine].NAME, options.out or Path(f"build/compare-{options.engine}")
    if not torch.cuda.is_available():
        parser.error(f"{name}'s own DSA backend needs a GPU")
    try:
        version = importlib.metadata.version(options.engine)
    except importlib.metadata.PackageNotFoundError:
        parser.error(f"{name} is not installed")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the engines are closed
    heading = f"{torch.cuda.get_device_name()}, {name} {version}, torch {importlib.metadata.version('torch')}"
    print(heading, flush=True)
    if failures := compare_all(options, heading):
        raise SystemExit("\n".join(["\nThese comparisons failed:", *failures]))


if __name__ == "__main__":
    main()
