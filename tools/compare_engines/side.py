"""One engine of a comparison, in a process of its own, which runs the functions of workload.py that it is sent."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing import connection
from pathlib import Path
from typing import Any

from . import in_sglang, in_vllm, workload

ENGINES: dict[str, Any] = {"sglang": in_sglang, "vllm": in_vllm}
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}


class EngineStoppedError(Exception):
    pass


class Side:
    """`folder` has the model's config, and gets the engine's log."""

    def __init__(self, engine: str, name: str, folder: Path, arguments: dict[str, Any]) -> None:
        self._engine, self.name, self._log = ENGINES[engine], name, folder / name / "log.txt"
        self._log.parent.mkdir(exist_ok=True)
        self._pipe, theirs = connection.Pipe()
        with self._log.open("w") as log, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", __name__, engine, json.dumps(arguments), folder, str(theirs.fileno())],
                env=os.environ | _LOOPBACK | self._engine.ENVIRONMENT | {"PORTABLE_NSA": str(int(name == "plugin"))},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def outputs(self) -> Any:
        """The side starts on these by itself, so several warm up at once."""
        outputs, engine = self._reply(), self._engine.NAME
        if (f"serves DSA in {engine}" in self._log.read_text()) != (self.name == "plugin"):
            raise SystemExit(f"{engine} did not load the plugin. Install this package in its environment")
        return outputs

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(engine, *arguments)`."""
        with contextlib.suppress(ConnectionError):  # it stopped while it waited for its turn
            self._pipe.send((function, arguments))
        return self._reply()

    def close(self) -> None:
        self._pipe.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _reply(self) -> Any:
        with contextlib.suppress(EOFError, ConnectionError):
            while self._process.poll() is None:  # its children may keep the pipe open
                if self._pipe.poll(0.1):
                    return self._pipe.recv()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)  # for its traceback
        print(self._log.read_text()[-3000:], file=sys.stderr)
        raise EngineStoppedError(f"the {self.name} engine stopped. Its whole log is {self._log}")


def main(name: str, arguments: str, folder: str, descriptor: str) -> None:
    pipe = connection.Connection(int(descriptor))
    with contextlib.closing(ENGINES[name].Engine(Path(folder), json.loads(arguments))) as engine:
        pipe.send(workload.outputs(engine))
        while True:
            function, given = pipe.recv()
            pipe.send(function(engine, *given))


if __name__ == "__main__":
    main(*sys.argv[1:])
