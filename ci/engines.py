"""What the engines' tests share: a plugin declared in a bare checkout, and engines that run beside the other tests."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[1]
ENTRY_POINTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]


class Run(NamedTuple):
    status: int
    log: str
    found: Any  # what the engine's `serve` wrote, or None
    expected: dict


def declare(folder: Path, groups: Mapping[str, Mapping[str, str]]) -> Path:
    """Makes `folder` one for `sys.path` that has these entry points."""
    record = folder / "portable_nsa-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: portable-nsa\nVersion: 0\n")
    lines = (line for name, points in groups.items() for line in (f"[{name}]", *map(" = ".join, points.items())))
    (record / "entry_points.txt").write_text("\n".join(lines))
    return folder


@contextlib.contextmanager
def started(
    request: pytest.FixtureRequest, serve: str, launches: Mapping[str, dict], variables: Callable[[str], dict[str, str]]
) -> Iterator[dict[str, Future[Run]]]:
    """Runs the module `serve` for each launch that a selected test names, as many at once as the cores allow.

    A launch's name starts with that of its checkpoint, and `variables` gives its environment beyond the switches.
    """
    folder, engines = request.getfixturevalue("tmp_path_factory").mktemp("runs"), []

    def run(name: str, checkpoints: Path) -> Run:
        model, log, result = checkpoints / name.partition("-")[0], folder / f"{name}.log", folder / f"{name}.json"
        command = [sys.executable, "-m", serve, model, result, json.dumps(launches[name])]
        # These prompts are too short for sharing to pay.
        environment = os.environ | {"PORTABLE_NSA": "1", "PORTABLE_NSA_SHARE": "always"} | variables(name)
        with log.open("w") as output:
            engine = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output, process_group=0)
        engines.append(engine)
        status = engine.wait()
        found = json.loads(result.read_text()) if result.exists() else None
        return Run(status, log.read_text(), found, json.loads((model / "expected.json").read_text()))

    selected = {item.callspec.params.get("name") for item in request.session.items if hasattr(item, "callspec")}
    names, pool = [name for name in launches if name in selected], ThreadPoolExecutor(os.cpu_count())
    try:
        yield {name: pool.submit(run, name, request.getfixturevalue("checkpoints")) for name in names}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for engine in engines:
            if engine.poll() is None:
                os.killpg(engine.pid, signal.SIGKILL)
