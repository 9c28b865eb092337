"""The `portable-nsa` command. Each subcommand is a module with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import torch

from .. import __version__
from ..errors import UnsupportedError
from . import common, console

_COMMANDS = {
    "run": "serve a batch of requests from prefill to the last token, checked against the reference",
    "info": "show the device, the versions, and which providers are usable",
    "bench": "time the kernels beside the floor and the installed peers",
    "tune": "measure providers and launch settings on this card, and store the fastest",
    "conformance": "hold a provider's kernels to the contract",
    "matrix": "merge reports into one table, and compare them with a baseline",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 1 for a wrong result, and 2 for a request that cannot be served."""
    return console.run(common.PROGRAM, lambda: _run(_parse(sys.argv[1:] if argv is None else argv)))


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=common.PROGRAM, description="DeepSeek Sparse Attention for CUDA and ROCm.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in argv[:1]:
            module = importlib.import_module(f".{name}", __name__)
            module.add_arguments(command)
            command.set_defaults(command=module.run)
    return parser.parse_args(argv)


def _run(args: argparse.Namespace) -> int:
    try:
        return int(args.command(args))
    except torch.OutOfMemoryError as error:
        message = f"the device is out of memory: {'. '.join(str(error).split('. ')[1:3])}"
    except (MemoryError, RuntimeError) as error:
        # torch has no class for the host's running out.
        _, found, detail = str(error).partition("can't allocate memory: ")
        if not found and not isinstance(error, MemoryError):
            raise
        message = f"the host is out of memory: {detail.partition('. ')[0] or 'an allocation failed'}"
    raise UnsupportedError(message)
