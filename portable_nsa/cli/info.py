"""`portable-nsa info`."""

import argparse
import json

from ..devices import hip, target
from ..devices.target import current
from ..inputs import arguments
from ..ops import OPERATIONS
from ..runtime import dispatch, providers
from . import common

FORMAT, VERSION = "portable-nsa-info", 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_device(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    device = arguments.resolve_device(args.device)
    card, environment, listed = target.of(device), common.environment(device), {}
    lines = [common.headline(environment), "", "Providers, in the order in which they are tried:"]
    for provider in providers.every():
        with current(device):
            kernels = providers.load(provider, card)
        reason = kernels if isinstance(kernels, str) else None
        operations = [] if isinstance(kernels, str) else [name for name in OPERATIONS if name in kernels]
        listed[provider.name] = {"usable": reason is None, "operations": operations, "reason": reason}
        status = f"usable for {', '.join(operations)}" if reason is None else f"not usable: {' '.join(reason.split())}"
        if reason is None and (exclusion := dispatch.exclusion(provider, "auto", card)):
            status += f" ({exclusion})"
        lines.append(f"  {provider.name:<12}{status}")
    report = {"format": FORMAT, "version": VERSION, "environment": environment, "providers": listed}
    if advice := hip.advice():
        report["advice"] = advice
        lines.insert(1, advice)
    print(json.dumps(report, indent=1) if args.json else "\n".join(lines))
    return 0
