"""`portable-nsa info`."""

import argparse
import json
from typing import Any

from ..devices import hip, target
from ..devices.target import Target, current
from ..inputs import arguments
from ..ops import OPERATIONS
from ..runtime import dispatch, providers
from ..tables import files
from . import common

FORMAT, VERSION = "portable-nsa-info", 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_device(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    device = arguments.resolve_device(args.device)
    card, environment, listed = target.of(device), common.environment(device), {}
    tuning = _tuning(card)
    lines = [common.headline(environment), tuning["summary"], "", "Providers, in their untuned order:"]
    for provider in dict.fromkeys([*providers.ranked(card), *providers.every()]):
        with current(device):
            kernels = providers.load(provider, card)
        reason = kernels if isinstance(kernels, str) else None
        operations = [] if isinstance(kernels, str) else [name for name in OPERATIONS if name in kernels]
        listed[provider.name] = {"usable": reason is None, "operations": operations, "reason": reason}
        status = f"usable for {', '.join(operations)}" if reason is None else f"not usable: {' '.join(reason.split())}"
        if reason is None and (exclusion := dispatch.exclusion(provider, "auto", card)):
            status += f" ({exclusion})"
        lines.append(f"  {provider.name:<12}{status}")
    report: dict[str, Any] = {"format": FORMAT, "version": VERSION, "environment": environment, "providers": listed}
    report["tuning"] = tuning
    if advice := hip.advice():
        report["advice"] = advice
        lines.insert(1, advice)
    print(json.dumps(report, indent=1) if args.json else "\n".join(lines))
    return 0


def _tuning(card: Target) -> dict[str, Any]:
    stored, shipped = files.stored(card), bool(files.shipped(card.kind))
    followed = bool(stored.rules) and not files.is_ignored()
    if followed:
        summary = f"Tuned by {stored.path}, which has {len(stored.rules)} rules."
    else:
        summary = f"Tuned by the package's table for {card.kind}." if shipped else "Not tuned."
        if stored.path:
            summary += f" {stored.path} is set aside: {stored.trouble or f'{files.TUNING_VARIABLE} is 0'}."
        elif card.vendor != "cpu" and not shipped:
            summary += " `portable-nsa tune` measures this card."
    if card.rehearses:
        summary = f"{target.REHEARSAL_VARIABLE}=1: this card stands in for an unmeasured one. {summary}"
    return {"file": stored.path and str(stored.path), "followed": followed, "shipped": shipped, "summary": summary}
