"""Runs the targets of ci/targets.toml that this machine can, or merges reports, and prints one table."""

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from portable_nsa import InputError
from portable_nsa.cli import console, files
from portable_nsa.cli.matrix import add_comparison, show
from portable_nsa.conformance.matrix import merging, targets
from portable_nsa.conformance.matrix.merging import Evidence
from portable_nsa.conformance.matrix.targets import MatrixTarget
from portable_nsa.conformance.matrix.triage import Finding, Kind
from portable_nsa.conformance.matrix.verdicts import Matrix
from portable_nsa.inputs import arguments

from . import running

TARGETS = Path(__file__).with_name("targets.toml")


def main(argv: Sequence[str] | None = None) -> int:
    return console.run("matrix", lambda: _main(argv))


def _main(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.matrix", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TARGET", help="default: all")
    parser.add_argument("--merge", nargs="+", type=Path, metavar="PATH", help="run nothing; read reports or folders")
    parser.add_argument("--out", type=Path, default=running.ROOT / "build/matrix", help="the folder for reports")
    parser.add_argument("--targets", type=Path, default=TARGETS, metavar="FILE", help="default: ci/targets.toml")
    add_comparison(parser)
    args = parser.parse_args(argv)
    listed, known = targets.load(args.targets)
    for name in args.names:
        arguments.one_of("TARGET", name, listed)
    if not args.merge:
        _make_folder(args.out)
    files.check_writable(html=args.html)
    baseline = merging.read(args.baseline, listed)  # before a run can overwrite it
    if args.merge:
        now, shown = merging.read(args.merge, listed), list(listed)
    else:
        now, shown = _run([listed[name] for name in dict.fromkeys(args.names or listed)], args.out), []
    return show(Matrix(now, baseline, listed, known, shown, args.names), args.html)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be written: {error.strerror}") from None


def _run(chosen: Sequence[MatrixTarget], folder: Path) -> Evidence:
    found = Evidence()
    for target in chosen:
        report = running.run(target)
        found.reports[target.name] = [report]
        unwritten = files.write_each([(report.destination(folder / f"{target.name}.json"), report.to_json().encode)])
        found.troubles += [Finding(Kind.INFRASTRUCTURE, target.name, "", line) for line in unwritten]
    return found


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled job stops its target too
    sys.exit(main())
