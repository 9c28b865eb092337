"""Starts SGLang with and without the plugin on loopback, checks that the outputs agree, and writes the table."""

import argparse
import contextlib
import importlib.metadata
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from . import models, report

_CACHES = {"bf16": "bfloat16", "fp8": "fp8_e4m3"}
_LOOPBACK = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


class Side:
    def __init__(self, name: str, folder: Path, arguments: dict[str, Any]) -> None:
        self._name, self._folder = name, folder / name
        self._folder.mkdir(exist_ok=True)
        for stale in self._folder.glob("*.json"):
            stale.unlink()
        launch = json.dumps(arguments | {"model_path": str(folder), "nccl_port": _free_port()})
        with (self._folder / "log.txt").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", f"{__package__}.side", launch, self._folder],
                env=os.environ | _LOOPBACK | {"PORTABLE_NSA": str(int(name == "plugin"))},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def outputs(self) -> Any:
        outputs = self._wait_for("outputs.json")
        if ("serves DSA in SGLang" in (self._folder / "log.txt").read_text()) != (self._name == "plugin"):
            raise SystemExit("SGLang did not load the plugin. Install this package in its environment")
        return outputs

    def timings(self) -> Any:
        assert self._process.stdin
        os.write(self._process.stdin.fileno(), b"\n")
        return self._wait_for("timings.json")

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _wait_for(self, name: str) -> Any:
        while self._process.poll() is None and not (self._folder / name).exists():
            time.sleep(0.1)
        if not (self._folder / name).exists():
            log = self._folder / "log.txt"
            raise SystemExit(f"{log.read_text()[-3000:]}\nThe {self._name} engine stopped. Its whole log is {log}")
        return json.loads((self._folder / name).read_text())


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def compare(options: argparse.Namespace, model: str, cache: str) -> dict[str, Any]:
    layers = options.layers or models.MODELS[model]["num_hidden_layers"]
    folder = options.out.resolve() / f"{model}-{cache}"
    folder.mkdir(parents=True, exist_ok=True)
    models.write_config(folder, model, layers)
    launches: dict[str, dict[str, Any]] = {"plugin": {}, "stock": {}}
    if cache == "fp8" and torch.cuda.get_device_capability() == (9, 0):  # faster for long prompts, but no default
        launches["stock-q8"] = {"dsa_prefill_backend": "flashmla_sparse_q8"}
    outputs, timings, common = {}, {}, {"kv_cache_dtype": _CACHES[cache]} | options.engine
    for names in [list(launches)] if options.together else [[name] for name in launches]:
        with contextlib.ExitStack() as stack:
            sides = {n: stack.enter_context(contextlib.closing(Side(n, folder, common | launches[n]))) for n in names}
            outputs |= {name: side.outputs() for name, side in sides.items()}
            for name, side in sides.items():
                timings[name] = side.timings()
                side.close()
    distances = {row: report.disagreement(stock, outputs["plugin"][row]) for row, stock in outputs["stock"].items()}
    return {"model": model, "layers": layers, "cache": cache, "disagreement": distances, "timings": timings}


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--caches", nargs="+", choices=_CACHES, default=list(_CACHES))
    parser.add_argument("--layers", type=int, help="fewer than the model's, for a smaller card")
    parser.add_argument("--together", action="store_true", help="start the engines at once, if the card holds them all")
    parser.add_argument("--engine", type=json.loads, default={}, help="JSON of further arguments for every engine")
    parser.add_argument("--out", type=Path, default=Path("build/compare-sglang"), help="for the table, JSON and logs")
    options = parser.parse_args()
    if options.layers is not None and options.layers < 1:
        parser.error(f"--layers: expected at least 1, got {options.layers}")
    if not torch.cuda.is_available():
        parser.error("SGLang's own DSA backend needs a GPU")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the engines are closed
    versions = {name: importlib.metadata.version(name) for name in ("sglang", "torch")}
    done: list[dict[str, Any]] = []
    heading = f"{torch.cuda.get_device_name()}, SGLang {versions['sglang']}, torch {versions['torch']}"
    print(heading, flush=True)
    for model, cache in itertools.product(options.models, options.caches):
        done.append(comparison := compare(options, model, cache))
        (options.out / "results.json").write_text(json.dumps({"setting": heading, "comparisons": done}, indent=1))
        if wrong := {row: d for row, d in comparison["disagreement"].items() if d > report.MOST_DISAGREEMENT}:
            raise SystemExit(f"{model}, {cache} cache: the outputs disagree in {wrong}")
        print(f"\n{report.table(comparison)}", flush=True)
        (options.out / "table.md").write_text("\n\n".join([heading, *map(report.table, done)]) + "\n")


if __name__ == "__main__":
    main()
