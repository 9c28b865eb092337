"""`python -m ci.hardware.estimates --aiter PATH` writes the tables of docs/amd-estimates.md to standard output."""

import argparse
import contextlib
import os
import subprocess
import sys
from pathlib import Path

from portable_nsa.bench.workloads import GROUPS

from ... import packages
from .. import with_package

_SGLANG = "1.0.1"
_ROWS = {workload.name: workload for workload in GROUPS["main"]}


def main() -> int:
    options = _options()
    try:
        sglang = sglang_folder()
        if triton := with_package.folder_of("triton", options.triton):
            sys.path.insert(0, triton)
    except subprocess.CalledProcessError:
        print(f"pip could not install Triton {options.triton} or SGLang {_SGLANG}", file=sys.stderr)
        return packages.NOT_RUN
    os.environ.update(PORTABLE_NSA_SELF_CHECK="0", CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    from . import comparison, peers, tables  # they import Triton

    rows = []
    with contextlib.redirect_stdout(sys.stderr), peers.imported(comparison.CARD, options.aiter, sglang):
        for name in options.rows:
            both = comparison.Comparison(_ROWS[name], options.sample)
            for stage in comparison.STAGES:
                rows.append(tables.Row(_ROWS[name], stage, both.ours(stage), both.theirs(stage)))
                print(
                    f"row {name}, {stage}: {rows[-1].cycles:.2f} of their cycles, {rows[-1].bytes:.2f} of their bytes"
                )
    print(tables.markdown(rows))
    return 0


def sglang_folder() -> Path:
    """The one that the `sglang` target uses."""
    name = f"sglang/{_SGLANG}-{sys.implementation.cache_tag}"
    return Path(packages.installed(name, "--no-compile", "--no-deps", f"sglang=={_SGLANG}"))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m ci.hardware.estimates", description=__doc__)
    parser.add_argument("--aiter", type=Path, default=os.environ.get("AITER_CHECKOUT"), help="a clone of ROCm/aiter")
    parser.add_argument("--rows", nargs="+", choices=_ROWS, default=list(_ROWS), help="of the benchmark (default: all)")
    parser.add_argument("--sample", type=int, default=16, help="workgroups to run of each launch (default: 16)")
    parser.add_argument("--triton", choices=["3.7", "3.8"], default="3.7", help="compiles both sides (default: 3.7)")
    options = parser.parse_args()
    if not options.aiter or not (options.aiter / "aiter" / "ops" / "triton").is_dir():
        parser.error("--aiter, or AITER_CHECKOUT, must be the path of a clone of github.com/ROCm/aiter")
    if options.sample < 1:
        parser.error("--sample must be at least 1")
    return options


if __name__ == "__main__":
    sys.exit(main())
