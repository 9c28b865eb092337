"""`portable-nsa matrix`: merges conformance and benchmark reports into one table, and compares them with a baseline."""

import argparse
from pathlib import Path

from ..conformance.matrix import merging, page, table, targets
from ..conformance.matrix.targets import MatrixTarget
from ..conformance.matrix.verdicts import Matrix
from ..inputs import arguments
from . import common, console, files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", type=Path, metavar="PATH", help="reports, or folders of them")
    parser.add_argument("--require", nargs="+", default=[], metavar="TARGET", help="targets that must have run")
    parser.add_argument("--targets", type=Path, metavar="FILE", help="the targets and known failures, in TOML")
    add_comparison(parser)


def add_comparison(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--baseline", nargs="+", default=[], type=Path, metavar="PATH", help="earlier reports")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the matrix as a page")


def run(args: argparse.Namespace) -> int:
    files.check_writable(html=args.html)
    if args.targets:
        listed, known = targets.load(args.targets)
        for name in args.require:
            arguments.one_of("--require", name, listed)
    else:
        listed, known = {name: MatrixTarget(name, vendor="", card=name, operations=()) for name in args.require}, []
    now, baseline = (merging.read(paths, listed) for paths in (args.reports, args.baseline))
    return show(Matrix(now, baseline, listed, known, list(listed), args.require), args.html)


def show(matrix: Matrix, html: Path | None) -> int:
    """Prints the table, writes the page, and returns the exit status."""
    troubles = files.write_each([(html, lambda: page.html(matrix).encode())])
    print(table.text(matrix))
    console.complain(common.PROGRAM, *troubles)
    return matrix.exit_status or 2 * bool(troubles)
